// A team of warps that streams every `teams`-th block of a piece's keys through its own stages.
#pragma once

#include "attention/decode_loader.cuh"
#include "attention/decode_products.cuh"
#include "attention/mask.cuh"
#include "attention/score.cuh"
#include "attention/softmax.cuh"
#include "tile/pipeline.cuh"

namespace treadle::attention {

/// A warp's place in its team, and what the team keeps from piece to piece.
template <DecodeConfig kConfig>
struct Team {
  int index, member;
  u32 barriers;
  tile::RingPosition<kConfig.stages> at;

  __forceinline__ Team(int teams, int warp)
      : index(warp / kConfig.team_warps),
        member(warp % kConfig.team_warps),
        barriers(tile::shared_address(tile::shared_memory()) + teams * kConfig.team_bytes() +
                 kDestinationBytes + 8 * kConfig.stages * index) {
    if (member == 0 && tile::lane_index() < kConfig.stages) {
      tile::mbarrier_init(barriers + 8 * tile::lane_index(), DecodeLoader<kConfig>::kArrivals);
      tile::fence_mbarrier_init();
    }
    sync();
  }

  __forceinline__ void sync() const {
    if constexpr (kConfig.team_warps == 1) {
      tile::sync_warp();
    } else {
      tile::named_barrier_sync(1 + index, 32 * kConfig.team_warps);
    }
  }

  [[nodiscard]] __forceinline__ tile::u8* memory() const {
    return tile::shared_memory() + index * kConfig.team_bytes();
  }

  [[nodiscard]] __forceinline__ DecodeStage<kConfig> stage(int number) const {
    const u32 keys = tile::shared_address(memory()) + number * kConfig.stage_bytes();
    return {{keys}, {keys + decltype(DecodeStage<kConfig>::keys)::kBytes}, barriers + 8 * number};
  }
};

/// One warp's part in one piece.
template <DecodeConfig kConfig>
class TeamWarp {
  using Products = DecodeProducts<kConfig>;
  using Scores = typename Products::Scores;
  static constexpr int kBlock = kConfig.key_block;

 public:
  /// Starts the loads.
  __forceinline__ TeamWarp(const DecodeParameters& parameters, const Piece& piece,
                           Team<kConfig>& team)
      : parameters_(parameters),
        piece_(piece),
        team_(team),
        loader_(parameters, piece, team.member, first_key()),
        rows_(parameters.shares.group, piece.rows.first + 16 * team.member),
        visibility_(
            Visibility::of(parameters.band, piece.sequence.q_length, piece.sequence.kv_length)) {
    auto ahead = team.at;
    const auto fill = [&](int stages) {
#pragma unroll 1
      for (int i = 0; i < stages && loader_.has_more(); ++i, ahead.advance()) {
        loader_.send(team.stage(ahead.stage));
      }
    };
    // Q would arrive behind all that is sent before it. With FP8 the warp waits to scale it.
    constexpr int kBefore = Products::kFloat8 ? kConfig.stages : 1;
    fill(kBefore);
    start_rows();
    fill(kConfig.stages - kBefore);
  }

  /// Leaves the team's partial rows at the start of its shared memory.
  __forceinline__ void run() {
    const ColumnRange unmasked = visibility_.all(parameters_.band, 0, piece_.sequence.q_length);
    const bool has_rows = kConfig.team_warps == 1 || 16 * team_.member < piece_.rows.count;
#pragma unroll 1
    for (int key = first_key(); key < piece_.keys.end; key += kBlock * parameters_.teams) {
      const DecodeStage<kConfig> stage = team_.stage(team_.at.stage);
      tile::mbarrier_wait(stage.full, team_.at.parity);
      team_.at.advance();
      if (has_rows) attend(key, key < unmasked.begin || key + kBlock > unmasked.end, stage);
      if (loader_.has_more()) {
        if constexpr (kConfig.loader != Loader::kRows) tile::fence_async_shared();
        team_.sync();
        loader_.send(stage);
      }
    }
    team_.sync();
    store_partial_rows();
  }

 private:
  [[nodiscard]] __forceinline__ int first_key() const {
    return piece_.keys.begin + kBlock * team_.index;
  }

  [[nodiscard]] __forceinline__ int own_row(int half) const {
    return 16 * team_.member + tile::fragment_row(half);
  }

  __forceinline__ void start_rows() {
    const ScoreParameters& score = parameters_.score;
    const RowLayout& q = parameters_.layout.q;
    const TileRows& tile = piece_.rows;
    policy_.move_to(score, visibility_, tile.batch, tile.first_head, rows_);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const i64 at = piece_.sequence.q_start +
                     (tile.first_head + rows_.head[half]) * q.head_stride +
                     rows_.token[half] * q.row_stride;
      const auto* const row = static_cast<const typename Products::Element*>(parameters_.q_data);
      const float lacking = Products::load_query(q_, half, row + at, own_row(half) < tile.count);
      if constexpr (Products::kFloat8) policy_.descale_row(half, lacking);
      if constexpr (kConfig.score.dropout) {
        dropout_[half] = dropout_row_of(score, tile.batch, tile.first_head, rows_, half);
      }
    }
    if constexpr (kConfig.query_bytes() > 0) {
#pragma unroll
      for (int step = 0; step < Products::kDepth / 16; ++step) {
        parked_query(step) = Products::fragment(q_, step);
      }
    }
  }

  /// Only this thread reads it.
  [[nodiscard]] __forceinline__ auto& parked_query(int step) const {
    tile::u8* const own = team_.memory() + kConfig.stages * kConfig.stage_bytes() +
                          team_.member * kConfig.query_bytes();
    return reinterpret_cast<typename Products::Fragment*>(own)[32 * step + tile::lane_index()];
  }

  __forceinline__ void attend(int key, bool masked, const DecodeStage<kConfig>& stage) {
    const ScoreParameters& score = parameters_.score;
    Scores scores;
    const auto queries = [this](int step) {
      return kConfig.query_bytes() > 0 ? parked_query(step) : Products::fragment(q_, step);
    };
    Products::multiply_keys(scores, queries, stage.keys);
    policy_.template cap<kBlock>(scores, score);
    if constexpr (kConfig.score.function.present) {
      ScoreFunction<kConfig.score.function>(parameters_, visibility_, piece_.rows.batch,
                                            piece_.rows.first_head, rows_, key)
          .template apply<kBlock>(scores, scores);
    }
    policy_.template add_terms<kBlock>(scores, score, visibility_, key);
    if (masked) {
      RunMask<kBlock>::template of_band<false>(parameters_.band, visibility_, rows_, key)
          .apply(scores, hidden_score<kConfig.score>());
    }
    float rescale[2];
    softmax_.template raise_peak<kBlock>(scores, score.to_log2, rescale);
    softmax_.template exponentiate<kBlock, 0, kBlock / 2>(scores, score.to_log2);
    if constexpr (kConfig.score.dropout) drop_weights<kBlock>(scores, dropout_, score, key);
    if constexpr (kConfig.keeps_remainders) {
      Products::keep_remainders(scores);
      rescale[1] = rescale[0];
    }
    if (key != first_key() && tile::any_lane(rescale[0] != 1 || rescale[1] != 1)) {
#pragma unroll
      for (int i = 0; i < output_.kCount; ++i) output_.values[i] *= rescale[output_.half(i)];
    }
    Products::multiply_values(output_, scores, stage.values);
  }

  __forceinline__ void store_partial_rows() const {
#pragma unroll
    for (int half = 0; half < (kConfig.keeps_remainders ? 1 : 2); ++half) {
      const float sum = tile::quad_sum(softmax_.sum[half]);
      if (own_row(half) >= piece_.rows.count) continue;
      float* const row =
          reinterpret_cast<float*>(team_.memory()) + own_row(half) * kConfig.pooled_row_floats();
      Products::store_row(row, output_, half);
      *reinterpret_cast<tile::Floats<2>*>(row + kConfig.v_size) = {{softmax_.peak[half], sum}};
    }
  }

  const DecodeParameters& parameters_;
  const Piece& piece_;
  Team<kConfig>& team_;
  DecodeLoader<kConfig> loader_;
  const ThreadRows rows_;
  const Visibility visibility_;

  ScorePolicy<kConfig.score, kBlock> policy_;
  DropoutRow dropout_[2];
  typename Products::Queries q_;
  Normaliser<kConfig.score> softmax_;
  typename Products::Output output_ = {};
};

}  // namespace treadle::attention
