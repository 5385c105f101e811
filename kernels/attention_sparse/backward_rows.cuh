// The memory-bound kernels of sparse attention's backward pass. Each gives a warp a row at a time.
#pragma once

#include "attention/backward_rows.cuh"
#include "attention_sparse/backward_parameters.h"

namespace treadle::attention::sparse_backward {

template <class Visit>
__forceinline__ void for_each_row(i64 rows, Visit visit) {
  constexpr int kWarps = kRowThreads / 32;
  for (i64 row = i64{tile::block_index()} * kWarps + tile::warp_index(); row < rows;
       row += i64{tile::block_count()} * kWarps) {
    visit(row);
  }
}

__forceinline__ float sum_over_warp(float value) {
#pragma unroll
  for (int step = 1; step < 32; step *= 2) value += tile::shuffle_xor(value, step);
  return value;
}

/// In base 2.
__forceinline__ float sink_of(const StatisticsParameters& p, int head) {
  return p.sinks.data == nullptr ? minus_infinity() : head_value(p.sinks, 0, head) * kLog2E;
}

/// Writes the LSE and delta of each head of each query, and clears the marks.
template <Config kConfig>
__forceinline__ void write_statistics(const StatisticsParameters& p) {
  using Element = typename ScalarType<kConfig.element>::Type;
  const int lane = tile::thread_index() % 32;
  for_each_row(tile::ceil_div<i64>(p.mark_count, 32), [&](i64 row) {
    if (32 * row + lane < p.mark_count) p.marks[32 * row + lane] = {};
  });
  for_each_row(i64{p.tokens} * kConfig.heads, [&](i64 row) {
    const i64 token = row / kConfig.heads;
    const int head = static_cast<int>(row % kConfig.heads);
    QueryStatistics query = {-minus_infinity(), 0};
    if (head < p.heads) {
      const float lse = p.lse[token * p.lse_token_stride + head * p.lse_head_stride] * kLog2E;
      const auto* const output = reinterpret_cast<const Eight*>(p.output.at(token, head));
      const auto* const gradient =
          reinterpret_cast<const Eight*>(p.output_gradient.at(token, head));
      float delta = 0;
#pragma unroll
      for (int first = 0; first < kConfig.v_size / 8; first += 32) {
        const int i = first + lane;
        if (i < kConfig.v_size / 8) delta += dot<Element>(Eight(output[i]), Eight(gradient[i]));
      }
      delta = sum_over_warp(delta);
      const float sink = sink_of(p, head);
      if (tile::absolute(lse) != -minus_infinity() && sink != -minus_infinity()) {
        const float lesser_share = tile::fast_exp2(-tile::absolute(lse - sink));
        query = {tile::maximum(lse, sink) + tile::fast_log2(1 + lesser_share), delta};
      }
    }
    if (lane == 0) p.statistics[row] = query;
  });
}

/// One block for each head, summing in a fixed order.
template <Config kConfig>
__forceinline__ void write_sink_gradient(const StatisticsParameters& p) {
  const int head = tile::block_index();
  const float sink = sink_of(p, head);
  float sum = 0;
  for (i64 token = tile::thread_index(); token < p.tokens; token += kRowThreads) {
    const QueryStatistics query = p.statistics[token * kConfig.heads + head];
    if (query.lse != -minus_infinity()) sum -= tile::fast_exp2(sink - query.lse) * query.delta;
  }
  float* const sums = reinterpret_cast<float*>(tile::shared_memory());
  sums[tile::warp_index()] = sum_over_warp(sum);
  tile::sync_block();
  if (tile::thread_index() != 0) return;
  for (int warp = 1; warp < kRowThreads / 32; ++warp) sums[0] += sums[warp];
  store_value(p.sinks_gradient, p.sinks.type, head * p.sinks_gradient_stride, sums[0]);
}

/// One row of dKV in a warp's registers. A lane has runs of four columns, 128 apart.
template <Config kConfig>
class KeySum {
  using Element = typename ScalarType<kConfig.element>::Type;
  static constexpr int kRuns = tile::ceil_div(kConfig.qk_size, 128);
  /// Terms whose loads are in flight together.
  static constexpr int kBatch = 4;

  struct alignas(8) Run {
    Element values[4];
  };

 public:
  __forceinline__ KeySum(const KeysParameters& parameters, i64 key) : p_(parameters), key_(key) {}

  __forceinline__ void add_round() {
    Mark* const marks = p_.marks.data + key_ * p_.marks.pitch;
    const auto mark_at = [&](int token) {
      return token < p_.selection.tokens ? marks[token] : Mark{};
    };
    Mark next = mark_at(lane_);
    for (int first = 0; first < p_.selection.tokens; first += 32) {
      const Mark mark = next;
      next = mark_at(first + 32 + lane_);
      if (mark.count > 0) marks[first + lane_] = {};
      for (u32 tokens = tile::ballot(mark.count > 0); tokens != 0;) add_batch(tokens, mark, first);
    }
    if (p_.is_last) {
      open();
      write_gradient();
    } else if (p_.is_first || is_open_) {
      for_each_run([&](int run, int column) { *carried(column) = sums_[run]; });
    }
  }

 private:
  template <class Visit>
  __forceinline__ void for_each_run(Visit visit) const {
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const int column = 128 * run + 4 * lane_;
      if (128 * (run + 1) <= kConfig.qk_size || column < kConfig.qk_size) visit(run, column);
    }
  }

  [[nodiscard]] __forceinline__ Four* carried(int column) const {
    return reinterpret_cast<Four*>(p_.sums + key_ * kConfig.qk_size + column);
  }

  /// The sums of earlier rounds are read only if they are needed.
  __forceinline__ void open() {
    if (!is_open_ && !p_.is_first) {
      for_each_run([&](int run, int column) { sums_[run] = *carried(column); });
    }
    is_open_ = true;
  }

  /// Takes the first few of `tokens`, which has a bit for each lane whose `mark` counts.
  __forceinline__ void add_batch(u32& tokens, const Mark& mark, int first_token) {
    Run terms[kBatch][kRuns];
    float counts[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i, tokens &= tokens - 1) {
      counts[i] = 0;
      if (tokens == 0) continue;
      const int lane = tile::count_set_bits(~tokens & (tokens - 1));
      counts[i] = static_cast<float>(tile::shuffle(mark.count, lane));
      const i64 row = i64{first_token + lane} * p_.selection.tiles() * kTileRows +
                      tile::shuffle(mark.slot, lane);
      const tile::u16* const term = p_.terms + row * kConfig.qk_size;
      for_each_run([&](int run, int column) {
        terms[i][run] = *reinterpret_cast<const Run*>(term + column);
      });
    }
    open();
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (counts[i] == 0) continue;
      for_each_run([&](int run, int /*column*/) {
        for (int j = 0; j < 4; ++j) {
          float& sum = sums_[run].values[j];
          sum = tile::multiply_add(counts[i], widen(terms[i][run].values[j]), sum);
        }
      });
    }
  }

  __forceinline__ void write_gradient() const {
    for_each_run([&](int run, int column) {
      const float* const four = sums_[run].values;
      *reinterpret_cast<tile::u64*>(p_.gradient.at(key_) + column) =
          tile::u64{tile::pack<Element>(four[2], four[3])} << 32 |
          tile::pack<Element>(four[0], four[1]);
    });
  }

  const KeysParameters& p_;
  const i64 key_;
  const int lane_ = tile::thread_index() % 32;
  Four sums_[kRuns] = {};
  bool is_open_ = false;
};

/// Adds a round's terms to each key's sum, and clears the marks. The last round writes dKV.
template <Config kConfig>
__forceinline__ void sum_terms(const KeysParameters& p) {
  tile::wait_for_previous_grid();
  tile::allow_next_grid();
  for_each_row(p.selection.keys, [&](i64 key) { KeySum<kConfig>(p, key).add_round(); });
}

}  // namespace treadle::attention::sparse_backward
