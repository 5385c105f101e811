// Sparse attention's forward pass on Ampere and later GPUs. A block holds up to 64 heads of one
// query, and gathers its rows by cp.async, or through registers if they are FP8.
//
// A warp has 16 heads. Their O is too wide for its registers, so several warps compute the same
// scores, and each keeps a share of the columns.
#pragma once

#include "attention/softmax.cuh"
#include "attention/values.cuh"
#include "attention_sm80/backward_products.cuh"
#include "attention_sm80/copies.cuh"
#include "attention_sparse/sm80_parameters.h"

namespace treadle::attention::sparse_forward {

template <Config kConfig>
class Kernel {
  using Element = typename ScalarType<kConfig.element>::Type;
  using Heads = RowTile<Element, 16 * kConfig.head_warps, kConfig.qk_size>;
  using Keys = RowTile<Element, kConfig.block, kConfig.qk_size>;
  static constexpr int kBlock = kConfig.block;
  static constexpr int kApart = 16 * kConfig.column_warps;
  static constexpr int kSquares = tile::ceil_div(kConfig.v_size, kApart);

 public:
  __forceinline__ explicit Kernel(const Parameters& p) : p_(p) {}

  __forceinline__ void run() {
    copy_tile<kConfig.threads(), kConfig.qk_size>(heads(), p_.heads - first_head_, [&](int head) {
      return p_.q.at(token_, first_head_ + head);
    });
    const int steps = tile::ceil_div(length_ + (length_ > p_.indexer_slots ? gap_ : 0), kBlock);
    i32 own_key = key_of(0);
    i32 next_key = key_of(1);
    gather(keys(0), own_key);
    float indexer_lse[2] = {minus_infinity(), minus_infinity()};
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      const i32 later_key = key_of(step + 2);
      tile::copy_wait<0>();
      tile::sync_block();
      if (kConfig.stages == 2 && step + 1 < steps) gather(keys(step + 1), next_key);
      attend(keys(step), tile::ballot(p_.selection.has(own_key)));
      if (kConfig.stages == 1 && step + 1 < steps) {
        tile::sync_block();
        gather(keys(0), next_key);
      }
      if (step * kBlock < p_.indexer_slots) {
        for (int half = 0; half < 2; ++half) indexer_lse[half] = softmax_.finish(half).lse;
      }
      own_key = next_key;
      next_key = later_key;
    }
    tile::copy_wait<0>();
#pragma unroll
    for (int half = 0; half < 2; ++half) write(half, indexer_lse[half]);
  }

 private:
  static __forceinline__ Heads heads() { return {tile::shared_address(tile::shared_memory())}; }
  static __forceinline__ Keys keys(int step) {
    return Keys{heads()[1].address}[step & (kConfig.stages - 1)];
  }

  /// Lane i has that of the step's slot i. A gap after the indexer's slots lets them end a step.
  [[nodiscard]] __forceinline__ i32 key_of(int step) const {
    const int place = step * kBlock + tile::lane_index() % kBlock;
    if (place < p_.indexer_slots) return p_.selection.index(token_, place, length_);
    return place - gap_ < p_.indexer_slots ? -1 : p_.selection.index(token_, place - gap_, length_);
  }

  /// Rows that are skipped get zeros, and so does the padding.
  __forceinline__ void gather(Keys to, i32 own_key) const {
    const CopyShare<kConfig.threads()> own;
#pragma unroll
    for (int first = 0; first < kBlock; first += own.kPassRows) {
      const int row = first + own.row;
      const i32 key = tile::shuffle(own_key, row % 32);
      if (row >= kBlock) break;
#pragma unroll
      for (int panel = 0; panel < Keys::kPanels; ++panel) {
        const int column = panel * tile::kPanelColumns + 8 * own.chunk;
        const bool exists = p_.selection.has(key) && column < kConfig.qk_size;
        const u32 place = to.chunk(row, 8 * own.chunk) + panel * Keys::kPanelBytes;
        if (panel * tile::kPanelColumns < kConfig.float8_columns) {
          widen_chunk(place, key, column, exists);
        } else {
          const auto& rows = kConfig.float8_columns > 0 ? p_.tail : p_.selection.kv;
          tile::copy_async_or_zeros(place, rows.at(key) + column - kConfig.float8_columns, exists);
        }
      }
    }
    tile::copy_commit();
  }

  __forceinline__ void widen_chunk(u32 to, i64 key, int column, bool exists) const {
    struct alignas(16) Chunk {
      u32 pairs[4];
    };
    tile::u64 bytes = 0;
    float scale = 1;
    if (exists) {
      const auto* const rows = reinterpret_cast<const char*>(p_.selection.kv.data);
      bytes = *reinterpret_cast<const tile::u64*>(rows + key * p_.selection.kv.stride + column);
      if constexpr (kConfig.scale_columns > 0) {
        scale = p_.scales[key * p_.scale_strides[0] +
                          column / kConfig.scale_columns * p_.scale_strides[1]];
      }
    }
    Chunk chunk;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const u32 pair = tile::to_float16_pair<tile::Float8E4M3>(bytes >> 16 * i & 0xffff);
      const auto value = [&](u32 bits) {
        return widen(tile::Float16{static_cast<tile::u16>(bits)}) * scale;
      };
      chunk.pairs[i] = tile::pack<Element>(value(pair), value(pair >> 16));
    }
    tile::shared_object<Chunk>(to) = chunk;
  }

  /// `present` has a bit for each slot that counts.
  __forceinline__ void attend(Keys rows, u32 present) {
    using namespace sm80_backward;
    tile::Accumulator<kBlock> scores = {};
    multiply<Element, kConfig.qk_size>(
        Operand<Element, Side::kLeft, Over::kColumns, 1>(heads(), own_heads()),
        Operand<Element, Side::kRight, Over::kColumns, kBlock / 16>(rows, 0), squares_of(scores));
    present >>= tile::fragment_column();
#pragma unroll
    for (int i = 0; i < scores.kCount; ++i) {
      const float scaled = scores.values[i] * p_.to_log2;
      scores.values[i] = (present >> scores.column(i) & 1) != 0 ? scaled : minus_infinity();
    }
    float rescale[2];
    softmax_.raise_peak<kBlock>(scores, 1, rescale);
    softmax_.exponentiate<kBlock, 0, kBlock / 2>(scores, 1);
    if (tile::any_lane(rescale[0] != 1 || rescale[1] != 1)) {
#pragma unroll
      for (int i = 0; i < sums_.kCount; ++i) sums_.values[i] *= rescale[sums_.half(i)];
    }
    tile::RegisterTile<Element, kBlock> weights;
    tile::convert<kBlock>(weights, scores);
    multiply<Element, kBlock>(
        HeldOperand{weights.values},
        ColumnShare<Element, kConfig.v_size, kConfig.column_warps>(rows, own_column()),
        squares_of(sums_));
  }

  __forceinline__ void write(int half, float indexer_lse) const {
    const int head = first_head_ + own_heads() + tile::fragment_row(half);
    const bool exists = head < p_.heads;
    const RowResult bare = softmax_.finish(half);
    float scale = bare.normaliser;
    if (p_.sinks.data != nullptr && exists) {
      scale = with_sink(bare, head_value(p_.sinks, 0, head)).normaliser;
    }
    sm80_backward::store_squares<kSquares, kApart>(
        reinterpret_cast<Element*>(p_.output.at(token_, head)), own_column(), kConfig.v_size,
        sums_.values, half, scale, exists);
    if (!exists || own_column() + tile::fragment_column() != 0) return;
    const i64 at = token_ * p_.statistic_strides[0] + head * p_.statistic_strides[1];
    store_bare_statistics(p_.lse, p_.row_max, at, bare.lse, softmax_.peak[half] * kLn2);
    store_bare_statistics(p_.indexer_lse, nullptr, at, indexer_lse, 0);
  }

  [[nodiscard]] __forceinline__ int own_heads() const { return warp_ % kConfig.head_warps * 16; }
  [[nodiscard]] __forceinline__ int own_column() const { return warp_ / kConfig.head_warps * 16; }

  const Parameters& p_;
  const u32 warp_ = tile::warp_index();
  const int groups_ = tile::ceil_div(p_.heads, 16 * kConfig.head_warps);
  const int token_ = tile::block_index() / groups_;
  const int first_head_ = tile::block_index() % groups_ * 16 * kConfig.head_warps;
  const int length_ = p_.selection.length(token_);
  const int gap_ = -p_.indexer_slots & (kBlock - 1);
  Softmax<false> softmax_;
  tile::Accumulator<16 * kSquares> sums_ = {};
};

}  // namespace treadle::attention::sparse_forward
