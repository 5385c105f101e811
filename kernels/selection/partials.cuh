// The work of selected attention that is done query by query.
#pragma once

#include "selection/rows.cuh"
#include "tile/warp.cuh"

namespace treadle::selection {

/// Joins a query's partial results in order of slot: outputs by their LSE, or gradients by adding.
/// A thread takes eight columns of one head.
template <class Element, int kHeads, int kSize, bool kIsOutput>
__forceinline__ void join_partials(const AttentionParameters& p) {
  constexpr int kUnits = partial_pitch(kSize) / 8;
  constexpr int kAtOnce = 8;
  tile::wait_for_previous_grid();
  tile::allow_next_grid();
  const Operands& o = p.operands;
  const i32 rows = o.chunk.end - o.chunk.begin;
  const i32 lists = o.chunk.batches * rows * o.groups;
  const auto place = static_cast<int>(grid_thread() % (kUnits * kHeads));
  const int head = place / 4 % kHeads;
  const int unit = place / 4 / kHeads * 4 + place % 4;
  const auto list = static_cast<i32>(grid_thread() / (kUnits * kHeads));
  const i32 slots = list < lists ? o.columns : 0;

  float sums[8] = {};
  float peak = attention::kLowestFloat;
  float total = 0;
  for (i32 first = 0; first < slots; first += kAtOnce) {
    bool is_visit[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      is_visit[i] = first + i < slots && p.lists.is_visit[list * slots + first + i];
    }
    for (i32 piece = 0; piece < p.pieces; ++piece) {
      Pack<Element, 8> parts[kAtOnce] = {};
      float lse[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        lse[i] = minus_infinity();
        if (!is_visit[i]) continue;
        const i64 visit = (list * slots + first + i) * p.pieces + piece;
        parts[i] = Pack<Element, 8>::at(p.partials, (visit * kHeads * kUnits + place) * 8);
        if constexpr (kIsOutput) lse[i] = p.partial_lse[visit * kHeads + head];
      }
      if constexpr (kIsOutput) {
        const float before = peak;
#pragma unroll
        for (const float one : lse) peak = tile::maximum(peak, one);
        const float shrink = tile::fast_exp2((before - peak) * kLog2E);
        total *= shrink;
#pragma unroll
        for (float& sum : sums) sum *= shrink;
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const float weight = kIsOutput ? tile::fast_exp2((lse[i] - peak) * kLog2E) : 1;
        total += weight;
#pragma unroll
        for (int j = 0; j < 8; ++j) sums[j] += weight * parts[i].value(j);
      }
    }
  }
  if constexpr (kIsOutput) {
#pragma unroll
    for (float& sum : sums) sum *= total == 0 ? 0 : tile::fast_reciprocal(total);
  }
  auto pack = Pack<Element, 8>::of(sums);
  tile::transpose_in_quad(pack.words);
  if (list >= lists || 8 * unit >= kSize) return;
  const i32 batch = o.chunk.first_batch + list / o.groups / rows;
  const i32 row = o.chunk.begin + list / o.groups % rows;
  const i32 own_head = list % o.groups * kHeads + head;
  const Strided& result = kIsOutput ? p.output : p.q_gradient;
  Pack<Element, 8>::at(result.data, result.offset(batch, row, own_head, 8 * unit)) = pack;
  if (kIsOutput && unit == 0) {
    *p.lse.at<float>(batch, row, own_head) = peak + tile::fast_log2(total) * attention::kLn2;
  }
}

/// A quad takes one head of one query.
template <class Element, int kHeads, int kSize>
__forceinline__ void find_deltas(const AttentionParameters& p) {
  tile::wait_for_previous_grid();
  tile::allow_next_grid();
  const Operands& o = p.operands;
  const i32 heads = o.groups * kHeads;
  const i64 tasks = i64{o.chunk.batches} * o.sequences.queries * heads;
  const auto task = static_cast<i32>(tile::lesser(grid_thread() / 4, tasks - 1));
  const i32 batch = task / heads / o.sequences.queries;
  const i32 row = task / heads % o.sequences.queries;
  const int lane = tile::thread_index() % 4;
  float sum = 0;
#pragma unroll
  for (int first = 0; first < kSize; first += 32) {
    const int column = first + 8 * lane;
    if (column >= kSize) break;
    const auto load = [&](const Strided& from) {
      return Pack<Element, 8>::at(from.data, from.offset(batch, row, task % heads, column));
    };
    const auto output = load(p.output);
    const auto gradient = load(p.gradient);
#pragma unroll
    for (int i = 0; i < 8; ++i) sum += output.value(i) * gradient.value(i);
  }
  sum = tile::quad_sum(sum);
  if (lane == 0 && grid_thread() / 4 < tasks) *p.deltas.at<float>(batch, row, task % heads) = sum;
}

}  // namespace treadle::selection
