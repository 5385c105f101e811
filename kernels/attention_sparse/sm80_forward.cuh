// Sparse attention's forward pass on Ampere and later GPUs. A block holds up to 64 heads of one
// query, and gathers its rows by cp.async, or through registers if they are FP8.
//
// A warp has 16 heads. Their Q and O are too wide for its registers, so several warps each keep a
// share of the columns, and add up their parts of the scores through shared memory.
//
// Where queries are few, several blocks share out one's slots; see sm80_results.cuh.
#pragma once

#include "attention_sm80/backward_products.cuh"
#include "attention_sm80/copies.cuh"
#include "attention_sparse/sm80_results.cuh"

namespace treadle::attention::sparse_forward {

template <Config kConfig>
class Kernel {
  using Element = typename ScalarType<kConfig.element>::Type;
  using Heads = RowTile<Element, 16 * kConfig.head_warps, kConfig.qk_size>;
  using Keys = RowTile<Element, kBlock, kConfig.qk_size>;
  static constexpr int kApart = 16 * kConfig.column_warps;
  static constexpr int kSquares = tile::ceil_div(kConfig.v_size, kApart);
  static constexpr int kOwnDepth = 16 * tile::ceil_div(kConfig.qk_size, kApart);
  using Scores = tile::Accumulator<kBlock>;

 public:
  __forceinline__ explicit Kernel(const Parameters& p) : p_(p) {}

  __forceinline__ void run() {
    copy_tile<kConfig.threads(), kConfig.qk_size>(heads(), p_.heads - first_head_, [&](int head) {
      return p_.q.at(token_, first_head_ + head);
    });
    tile::copy_commit();
    const int steps = tile::ceil_div(length_ + (length_ > p_.indexer_slots ? gap_ : 0), kBlock);
    const int first = tile::ceil_div(steps, p_.parts) * part_;
    const int end = tile::lesser(first + tile::ceil_div(steps, p_.parts), steps);
    i32 own_key = key_of(first);
    i32 next_key = key_of(first + 1);
    hold_queries();
    gather(keys(first), own_key);
#pragma unroll 1
    for (int step = first; step < end; ++step) {
      if (step * kBlock == p_.indexer_slots + gap_) write_indexer_lse();
      const i32 later_key = key_of(step + 2);
      tile::copy_wait<0>();
      tile::sync_block();
      if (step + 1 < end) gather(keys(step + 1), next_key);
      attend(keys(step), tile::ballot(p_.selection.has(own_key)));
      own_key = next_key;
      next_key = later_key;
    }
    tile::copy_wait<0>();
    if (end * kBlock <= p_.indexer_slots + gap_) write_indexer_lse();
#pragma unroll
    for (int half = 0; half < 2; ++half) write(half);
  }

 private:
  static __forceinline__ Heads heads() { return {tile::shared_address(tile::shared_memory())}; }
  static __forceinline__ Keys keys(int step) { return Keys{heads().address}[step & 1]; }

  /// Of the columns that a product sums over, every `column_warps`-th 16.
  template <sm80_backward::Side kSide, int kCount>
  struct DepthShare
      : sm80_backward::Operand<Element, kSide, sm80_backward::Over::kColumns, kCount> {
    using Whole = sm80_backward::Operand<Element, kSide, sm80_backward::Over::kColumns, kCount>;
    using Whole::Whole;
    __forceinline__ void load(u32 (&to)[4], int group, int step) const {
      Whole::load(to, group, step * kConfig.column_warps);
    }
  };

  __forceinline__ void hold_queries() {
    tile::copy_wait<0>();
    tile::sync_block();
    const DepthShare<sm80_backward::Side::kLeft, 1> own(heads(), own_heads(), own_column());
#pragma unroll
    for (int step = 0; step < kOwnDepth / 16; ++step) {
      u32 four[4] = {};
      const bool is_whole = (step + 1) * kApart <= kConfig.qk_size;
      if (is_whole || step * kApart + own_column() < kConfig.qk_size) own.load(four, 0, step);
#pragma unroll
      for (int i = 0; i < 4; ++i) queries_.values[4 * step + i] = four[i];
    }
    tile::sync_block();
  }

  /// Lane i has that of the step's slot i. A gap after the indexer's slots lets them end a step.
  [[nodiscard]] __forceinline__ i32 key_of(int step) const {
    const int place = step * kBlock + tile::lane_index();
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

  /// All of the heads' warps add in one order, and so get the same bits.
  __forceinline__ void add_up(Scores& scores) const {
    using Four = tile::Floats<4>;
    constexpr int kFours = Scores::kCount / 4;
    const auto part_of = [](u32 thread) {
      return reinterpret_cast<Four*>(tile::shared_memory() + kConfig.row_bytes()) + thread;
    };
    const u32 thread = tile::thread_index();
#pragma unroll
    for (int i = 0; i < kFours; ++i) {
      const float* const own = scores.values + 4 * i;
      part_of(thread)[i * kConfig.threads()] = {{own[0], own[1], own[2], own[3]}};
    }
    tile::named_barrier_sync(1 + own_heads() / 16, 32 * kConfig.column_warps);
#pragma unroll
    for (int i = 0; i < kFours; ++i) {
      const auto other = [&](u32 warps) {
        return part_of(thread ^ 32 * warps)[i * kConfig.threads()];
      };
      const Four neighbour = other(1);
#pragma unroll
      for (int j = 0; j < 4; ++j) scores.values[4 * i + j] += neighbour.values[j];
      if constexpr (kConfig.column_warps == 4) {
        const Four pair[2] = {other(2), other(3)};
#pragma unroll
        for (int j = 0; j < 4; ++j)
          scores.values[4 * i + j] += pair[0].values[j] + pair[1].values[j];
      }
    }
  }

  /// `present` has a bit for each slot that counts.
  __forceinline__ void attend(Keys rows, u32 present) {
    using namespace sm80_backward;
    Scores scores = {};
    multiply<Element, kOwnDepth>(HeldOperand{queries_.values},
                                 DepthShare<Side::kRight, kBlock / 16>(rows, 0, own_column()),
                                 squares_of(scores));
    if constexpr (kConfig.column_warps > 1) add_up(scores);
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

  __forceinline__ void write_indexer_lse() const {
    if (p_.indexer_lse == nullptr) return;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int head = first_head_ + own_heads() + tile::fragment_row(half);
      const float lse = softmax_.finish(half).lse;
      if (head >= p_.heads || own_column() + tile::fragment_column() != 0) continue;
      store_bare_statistics(p_.indexer_lse, nullptr, p_.statistic_at(token_, head), lse, 0);
    }
  }

  __forceinline__ void write(int half) const {
    const int head = first_head_ + own_heads() + tile::fragment_row(half);
    const bool exists = head < p_.heads;
    const bool leads = exists && own_column() + tile::fragment_column() == 0;
    if (p_.parts > 1) {
      float* const row = partial_row(p_, part_, token_, head);
      sm80_backward::store_squares<kSquares, kApart>(row, own_column(), kConfig.v_size,
                                                     sums_.values, half, 1, exists);
      tile::store_global_if(leads, row + kConfig.v_size, tile::bits_of(softmax_.peak[half]),
                            tile::bits_of(tile::quad_sum(softmax_.sum[half])));
      return;
    }
    const RowResult bare = softmax_.finish(half);
    sm80_backward::store_squares<kSquares, kApart>(
        reinterpret_cast<Element*>(p_.output.at(token_, head)), own_column(), kConfig.v_size,
        sums_.values, half, exists ? output_factor(p_, bare, head) : 0, exists);
    if (!leads) return;
    store_bare_statistics(p_.lse, p_.row_max, p_.statistic_at(token_, head), bare.lse,
                          softmax_.peak[half] * kLn2);
  }

  [[nodiscard]] __forceinline__ int own_heads() const { return warp_ / kConfig.column_warps * 16; }
  [[nodiscard]] __forceinline__ int own_column() const { return warp_ % kConfig.column_warps * 16; }

  const Parameters& p_;
  const u32 warp_ = tile::warp_index();
  const int groups_ = tile::ceil_div(p_.heads, 16 * kConfig.head_warps);
  const int token_ = tile::block_index() / groups_ / p_.parts;
  const int part_ = tile::block_index() / groups_ % p_.parts;
  const int first_head_ = tile::block_index() % groups_ * 16 * kConfig.head_warps;
  const int length_ = p_.selection.length(token_);
  const int gap_ = -p_.indexer_slots & (kBlock - 1);
  tile::RegisterTile<Element, kOwnDepth> queries_;
  Softmax<false> softmax_;
  tile::Accumulator<16 * kSquares> sums_ = {};
};

}  // namespace treadle::attention::sparse_forward
