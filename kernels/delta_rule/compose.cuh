// Carries a sequence's state through its segments' transitions, S = M S + U, in fp32, and leaves
// each segment the state that it starts from. A block has four columns, and a thread one channel.
#pragma once

#include "delta_rule/rows.cuh"

namespace treadle::delta_rule {

template <Config kConfig>
__forceinline__ void compose(const ComposeParameters& parameters) {
  using Row = tile::Floats<kComposeColumns>;
  constexpr int kKeySize = kConfig.key_size;
  constexpr int kGroups = kConfig.value_size / kComposeColumns;
  const Segments& segments = parameters.segments;
  const int channel = tile::thread_index();
  const int first_column = tile::block_index() % kGroups * kComposeColumns;
  const i32 head = tile::block_index() / kGroups % segments.value_heads;
  const Sequence sequence =
      segments.batch.sequence(tile::block_index() / kGroups / segments.value_heads);

  Row state = {};
  const States& first = segments.first;
  if (const i32 index = segments.state_index(sequence.index); first.data != nullptr && index >= 0) {
#pragma unroll
    for (int i = 0; i < kComposeColumns; ++i) {
      state.values[i] = first.data[index * first.index + head * first.head +
                                   channel * first.channel + (first_column + i) * first.column];
    }
  }

  Row* const rows = shared_pointer<Row>(0);
  const States& all = segments.transitions;
  const i32 count = sequence.pieces(segments.span);
#pragma unroll 1
  for (i32 turn = 0; turn < count; ++turn) {
    const i32 slot = segments.batch.first_slot(sequence, segments.span) +
                     (parameters.is_reverse ? count - 1 - turn : turn);
    float* const transition = all.data + slot * all.index + head * all.head + channel;
    const Row start = state;
    if (turn + 1 < count) {
      tile::sync_block();
      rows[channel] = start;
#pragma unroll
      for (int i = 0; i < kComposeColumns; ++i) {
        state.values[i] = transition[(first_column + i) * kKeySize];
      }
      tile::sync_block();
      // Many loads are in flight at once, so that a turn seldom waits for memory.
      constexpr int kAtOnce = part_of_keys(kKeySize);
#pragma unroll 1
      for (int part = 0; part < kKeySize; part += kAtOnce) {
        float weights[kAtOnce];
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) {
          weights[i] = transition[(kConfig.identity_column() + part + i) * kKeySize];
        }
        // Keeps the loads ahead of the sums.
#pragma unroll
        for (float& weight : weights) tile::pin(weight);
#pragma unroll
        for (int from = 0; from < kAtOnce; ++from) {
          const Row row = rows[part + from];
#pragma unroll
          for (int i = 0; i < kComposeColumns; ++i) {
            state.values[i] += weights[from] * row.values[i];
          }
        }
      }
    }
#pragma unroll
    for (int i = 0; i < kComposeColumns; ++i) {
      transition[(first_column + i) * kKeySize] = start.values[i];
    }
  }
}

}  // namespace treadle::delta_rule
