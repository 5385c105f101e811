// A team of warps that streams every `teams`-th block of a piece's keys through its own stages.
#pragma once

#include "attention/cache_copy.cuh"
#include "attention/decode_pieces.cuh"
#include "attention/decode_products.cuh"
#include "attention/mask.cuh"
#include "attention/score.cuh"
#include "attention/softmax.cuh"

namespace treadle::attention {

/// One warp's part in one piece.
template <DecodeConfig kConfig>
class TeamWarp {
  using Products = DecodeProducts<kConfig>;
  using Stored = typename Products::Stored;
  using Scores = typename Products::Scores;
  static constexpr int kBlock = kConfig.key_block;
  static constexpr int kCopiedRows = kBlock / kConfig.team_warps;
  static constexpr int kValuesAt = kBlock * Products::kKeyPitch;

 public:
  __forceinline__ TeamWarp(const DecodeParameters& parameters, const Piece& piece,
                           const Sequence& sequence, int warp)
      : parameters_(parameters),
        piece_(piece),
        sequence_(sequence),
        team_(warp / kConfig.team_warps),
        member_(warp % kConfig.team_warps),
        k_(parameters.k,
           sequence.k_start +
               parameters.heads_per_k.divide(piece.rows.first_head) * parameters.k.head_stride,
           sequence.batch),
        v_(parameters.v,
           sequence.v_start +
               parameters.heads_per_v.divide(piece.rows.first_head) * parameters.v.head_stride,
           sequence.batch),
        rows_(parameters.shares.group, piece.rows.first + 16 * member_),
        visibility_(Visibility::of(parameters.band, sequence.q_length, sequence.kv_length)) {}

  /// Leaves the team's partial rows at the start of its shared memory.
  __forceinline__ void run() {
    const int stride = kBlock * parameters_.teams;
    const int first_key = piece_.keys.begin + kBlock * team_;
    if (first_key < piece_.keys.end) look_up(first_key);
#pragma unroll 1
    for (int stage = 0; stage < kConfig.stages - 1; ++stage) {
      copy_block(first_key + stage * stride, stride, stage);
    }
    start_rows();
    const ColumnRange unmasked = visibility_.all(parameters_.band, 0, sequence_.q_length);
    const bool has_rows = kConfig.team_warps == 1 || 16 * member_ < piece_.rows.count;
    int free_stage = kConfig.stages - 1;
#pragma unroll 1
    for (int key = first_key; key < piece_.keys.end; key += stride) {
      tile::copy_wait<kConfig.stages - 2>();
      sync_team();
      copy_block(key + (kConfig.stages - 1) * stride, stride, free_stage);
      free_stage = free_stage == kConfig.stages - 1 ? 0 : free_stage + 1;
      if (has_rows) attend(key, key < unmasked.begin || key + kBlock > unmasked.end, free_stage);
    }
    sync_team();
    store_partial_rows();
  }

 private:
  [[nodiscard]] __forceinline__ tile::u8* memory() const {
    return tile::shared_memory() + team_ * kConfig.team_bytes();
  }
  [[nodiscard]] __forceinline__ u32 stage_address(int stage) const {
    return tile::shared_address(memory()) + stage * kConfig.stage_bytes();
  }

  __forceinline__ void sync_team() const {
    if constexpr (kConfig.team_warps == 1) {
      tile::sync_warp();
    } else {
      tile::named_barrier_sync(1 + team_, 32 * kConfig.team_warps);
    }
  }

  __forceinline__ void look_up(int key) {
    const int own = key + member_ * kCopiedRows + tile::lane_index() % kCopiedRows;
    const int row = sequence_.kv_first + tile::lesser(own, piece_.keys.end - 1);
    k_.look_up(row);
    v_.look_up(row);
  }

  __forceinline__ void copy_block(int key, int stride, int stage) {
    if (key < piece_.keys.end) {
      const Stored* const k_row = static_cast<const Stored*>(parameters_.k_data) + k_.found();
      const Stored* const v_row = static_cast<const Stored*>(parameters_.v_data) + v_.found();
      look_up(key + stride);
      const int first = member_ * kCopiedRows;
      const int real_rows = piece_.keys.end - key - first;
      constexpr int kPerChunk = 16 / sizeof(Stored);
      const u32 keys = stage_address(stage) + first * Products::kKeyPitch;
      copy_rows<kCopiedRows, kConfig.qk_size / kPerChunk, Products::kDepth / kPerChunk>(
          k_row, real_rows,
          [&](int row, int chunk) { return keys + row * Products::kKeyPitch + 16 * chunk; });
      const u32 values = stage_address(stage) + kValuesAt + first * Products::kValuePitch;
      copy_rows<kCopiedRows, kConfig.v_size / kPerChunk, kConfig.v_size / kPerChunk>(
          v_row, real_rows,
          [&](int row, int chunk) { return values + row * Products::kValuePitch + 16 * chunk; });
    }
    tile::copy_commit();
  }

  [[nodiscard]] __forceinline__ int own_row(int half) const {
    return 16 * member_ + tile::fragment_row(half);
  }

  __forceinline__ void start_rows() {
    const ScoreParameters& score = parameters_.score;
    const RowLayout& q = parameters_.layout.q;
    const TileRows& tile = piece_.rows;
    policy_.move_to(score, visibility_, tile.batch, tile.first_head, rows_);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const i64 at = sequence_.q_start + (tile.first_head + rows_.head[half]) * q.head_stride +
                     rows_.token[half] * q.row_stride;
      const auto* const row = static_cast<const typename Products::Element*>(parameters_.q_data);
      const float lacking = Products::load_query(q_, half, row + at, own_row(half) < tile.count);
      if constexpr (Products::kFloat8) policy_.descale_row(half, lacking);
      if constexpr (kConfig.score.dropout) {
        dropout_[half] = dropout_row_of(score, tile.batch, tile.first_head, rows_, half);
      }
    }
  }

  __forceinline__ void attend(int key, bool masked, int stage) {
    const ScoreParameters& score = parameters_.score;
    Scores scores;
    Products::multiply_keys(scores, q_, stage_address(stage));
    policy_.template cap<kBlock>(scores, score);
    policy_.template add_terms<kBlock>(scores, score, visibility_, key);
    if (masked) {
      RunMask<kBlock>::template of_band<false>(parameters_.band, visibility_, rows_, key)
          .apply(scores, minus_infinity());
    }
    float rescale[2];
    softmax_.template raise_peak<kBlock>(scores, score.to_log2, rescale);
    softmax_.template exponentiate<kBlock, 0, kBlock / 2>(scores, score.to_log2);
    if constexpr (kConfig.score.dropout) drop_weights<kBlock>(scores, dropout_, score, key);
    if (tile::any_lane(rescale[0] != 1 || rescale[1] != 1)) {
#pragma unroll
      for (int i = 0; i < output_.kCount; ++i) output_.values[i] *= rescale[output_.half(i)];
    }
    Products::multiply_values(output_, scores, stage_address(stage) + kValuesAt);
  }

  __forceinline__ void store_partial_rows() const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float sum = tile::quad_sum(softmax_.sum[half]);
      if (own_row(half) >= piece_.rows.count) continue;
      float* const row =
          reinterpret_cast<float*>(memory()) + own_row(half) * partial_row_floats(kConfig.v_size);
      Products::store_row(row, output_, half);
      *reinterpret_cast<tile::Floats<2>*>(row + kConfig.v_size) = {{softmax_.peak[half], sum}};
    }
  }

  const DecodeParameters& parameters_;
  const Piece& piece_;
  const Sequence& sequence_;
  const int team_, member_;
  RowFinder<kConfig.paged> k_, v_;
  const ThreadRows rows_;
  const Visibility visibility_;

  ScorePolicy<kConfig.score, kBlock> policy_;
  DropoutRow dropout_[2];
  typename Products::Queries q_;
  Softmax<kConfig.score.additive_bias()> softmax_;
  typename Products::Output output_ = {};
};

}  // namespace treadle::attention
