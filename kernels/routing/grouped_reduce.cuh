// Reduces each group's rows in two launches. The first folds pieces of a bounded length, so a large
// group is no slower than several small ones. The second joins each group's pieces in a fixed
// order.
#pragma once

#include "pointwise/fold.h"
#include "routing/elements.cuh"

namespace treadle::routing {

using pointwise::Fold;

template <Fold kFold, bool kOverColumns, bool kGathers, class Element, class Weight, class Result,
          int kWidth>
class GroupedReduce {
 public:
  static __forceinline__ void run(const GroupedReduceParameters& p) {
    follow_previous_grid();
#pragma unroll 1
    for (i64 task = tile::block_index(); task < p.tasks; task += tile::block_count()) {
      const auto place = static_cast<i32>(task / p.slabs.count);
      const auto slab = static_cast<i32>(task % p.slabs.count);
      if (p.joins) {
        join(p, place, slab);
      } else {
        fold_piece(p, place, slab);
      }
    }
  }

 private:
  static constexpr int kAhead = 8;

  template <class Stored, int kColumns>
  struct Term {
    Pack<Stored, kColumns> unit;
    float weight;
  };

  static __forceinline__ float combine(float a, float b) { return pointwise::combine(kFold, a, b); }

  /// The last group whose first slot is not past this one. Each round narrows it down 32 times.
  static __forceinline__ i32 group_of(const GroupedReduceParameters& p, i32 slot) {
    i32 low = 0;
    for (i32 count = p.groups; count > 1;) {
      const i32 step = tile::ceil_div(count, 32);
      const i32 distance = tile::thread_index() % 32 * step;
      const i32 group = low + distance;
      const bool is_early =
          distance < count && p.table->runs()[group].begin / p.chunk_rows + group <= slot;
      const i32 passed = tile::greater(tile::count_set_bits(tile::ballot(is_early)) - 1, 0) * step;
      low += passed;
      count = tile::lesser(step, count - passed);
    }
    return low;
  }

  static __forceinline__ void fold_piece(const GroupedReduceParameters& p, i32 slot, i32 slab) {
    const i32 group = group_of(p, slot);
    const matmul::GroupRun run = p.table->runs()[group];
    const i64 chunk_start = i64{slot - group} * p.chunk_rows;
    const i64 begin = tile::greater<i64>(run.begin, chunk_start);
    const i64 end = tile::lesser<i64>(run.end, chunk_start + p.chunk_rows);
    if (begin >= end) return;
    const auto locate = [&](i64 row) { return kGathers ? p.gather[static_cast<i32>(row)] : row; };
    const auto load = [&](i64 row, i64 source, i32 unit) {
      Term<Element, kWidth> term = {{}, 1};
      if (!kGathers || source >= 0) term.unit = unit_at<Element, kWidth>(p.x, source, unit);
      if constexpr (kIsGiven<Weight>) term.weight = value_at<Weight>(p.weights, row);
      return term;
    };
    fold<kWidth>(p.slabs, slab, begin, end, locate, load, [&](i32 column, float total) {
      p.parts[i64{slot} * p.pitch + (kOverColumns ? slab : column)] = total;
    });
  }

  static __forceinline__ void join(const GroupedReduceParameters& p, i32 group, i32 slab) {
    const matmul::GroupRun run = p.table->runs()[group];
    const i64 first = run.begin / p.chunk_rows + group;
    const i64 end = run.begin == run.end ? first : (run.end - 1) / p.chunk_rows + group + 1;
    // Over the columns too, a group's parts are one long column.
    const i32 per_slot = kOverColumns ? p.pitch : 1;
    const Matrix parts = {p.parts, kOverColumns ? 1 : p.pitch, 1};
    const auto load = [&](i64 row, i64 /*source*/, i32 column) {
      return Term<float, 1>{unit_at<float>(parts, row, column), 1};
    };
    const auto store = [&](i32 column, float total) {
      unit_at<Result>(p.result, group, column) = Pack<Result, 1>::of(&total);
    };
    fold<1>(
        p.slabs, slab, first * per_slot, end * per_slot, [](i64 row) { return row; }, load, store);
  }

  /// The whole block folds a slab of some rows, and calls `store(column, total)`.
  template <int kColumns, class Locate, class Load, class Store>
  static __forceinline__ void fold(const Slabs& slabs, i32 slab, i64 begin, i64 end, Locate locate,
                                   Load load, Store store) {
    const int lanes = 1 << slabs.lane_bits;
    const i32 unit = slab * lanes + (tile::thread_index() & (lanes - 1));
    const int step = kReduceThreads >> slabs.lane_bits;
    constexpr int kTotals = kOverColumns ? 1 : kColumns;
    float totals[kTotals];
#pragma unroll
    for (float& total : totals) total = pointwise::empty_total<float>(kFold);

    for (i64 first = begin + (tile::thread_index() >> slabs.lane_bits);
         unit < slabs.units && first < end; first += kAhead * step) {
      // Loads past the end repeat the last row, since unconditional ones stay together.
      const auto row_of = [&](int i) { return tile::lesser(first + i * step, end - 1); };
      decltype(locate(0)) sources[kAhead];
      decltype(load(0, 0, 0)) terms[kAhead];
#pragma unroll
      for (int i = 0; i < kAhead; ++i) sources[i] = locate(row_of(i));
#pragma unroll
      for (int i = 0; i < kAhead; ++i) terms[i] = load(row_of(i), sources[i], unit);
#pragma unroll
      for (int i = 0; i < kAhead; ++i) {
        const bool is_real = first + i * step < end;
#pragma unroll
        for (int column = 0; column < kColumns; ++column) {
          float value = terms[i].unit.value(column) * terms[i].weight;
          if (kFold == Fold::kMaxFromZero) value = pointwise::magnitude(value);
          // A repeated row changes no extreme.
          if (kFold == Fold::kSum && !is_real) value = 0;
          totals[column % kTotals] = combine(totals[column % kTotals], value);
        }
      }
    }

    const int kept_lanes = kOverColumns ? 1 : lanes;
    const int lane = tile::thread_index() % 32;
    float* const shared = reinterpret_cast<float*>(tile::shared_memory());
#pragma unroll
    for (int i = 0; i < kTotals; ++i) {
      for (int mask = kept_lanes; mask < 32; mask *= 2) {
        totals[i] = combine(totals[i], tile::shuffle_xor(totals[i], mask));
      }
      if (lane < kept_lanes) shared[tile::thread_index() * kTotals + i] = totals[i];
    }
    tile::sync_block();
    const i32 column = kOverColumns ? 0 : slab * lanes * kTotals + tile::thread_index();
    if (tile::thread_index() < kept_lanes * kTotals && column < slabs.units * kTotals) {
      float total = shared[tile::thread_index()];
#pragma unroll
      for (int warp = 1; warp < kReduceThreads / 32; ++warp) {
        total = combine(total, shared[warp * 32 * kTotals + tile::thread_index()]);
      }
      store(column, total);
    }
    tile::sync_block();
  }
};

}  // namespace treadle::routing
