// Adds up the chunks' parts of the gradients of a_log and dt_bias, in a fixed order.
#pragma once

#include "delta_rule/gates.cuh"

namespace treadle::delta_rule {

template <int kCount>
__forceinline__ void gate_sums(const GradientParameters& parameters) {
  constexpr int kGroups = tile::ceil_div(kCount, kGateSumColumns);
  constexpr int kParts = kGateSumThreads / kGateSumColumns;
  const Problem& problem = parameters.problem;
  const int thread = tile::thread_index();
  const i32 head = tile::block_index() / kGroups;
  const int column = tile::block_index() % kGroups * kGateSumColumns + thread % kGateSumColumns;

  float sum = 0;
  const i64 slots = column < kCount ? problem.batch.slots(kChunk) : 0;
  for (i64 slot = thread / kGateSumColumns; slot < slots; slot += kParts) {
    const float* const sums =
        parameters.gate_sums + (slot * problem.value_heads + head) * kChunkBlocks * kCount;
#pragma unroll
    for (int warp = 0; warp < kChunkBlocks; ++warp) sum += sums[warp * kCount + column];
  }
  float* const parts = shared_pointer<float>(0);
  parts[thread] = sum;
  tile::sync_block();

  if (thread >= kGateSumColumns || column >= kCount) return;
  for (int part = 1; part < kParts; ++part) sum += parts[part * kGateSumColumns + thread];
  if (column == kCount - 1) {
    Gate(parameters.gradients.a_log, {0, 0, head}).write(0, sum);
  } else {
    Gate(parameters.gradients.dt_bias, {0, 0, head}).write(column, sum);
  }
}

}  // namespace treadle::delta_rule
