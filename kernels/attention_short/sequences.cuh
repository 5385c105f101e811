// Tells a block where its sequence lies.
//
// In a ragged batch that is a chain of loads and 64-bit divisions, as long as the block's other
// work. So there a kernel first writes a table, once for all the heads.
#pragma once

#include "attention_short/strip.cuh"

namespace treadle::attention {

__forceinline__ Sequence describe(const BatchLayout& layout, int index) {
  return describe_sequence(layout, index);
}
__forceinline__ BackwardSequence describe(const BackwardLayout& layout, int index) {
  return describe_backward_sequence(layout, index);
}

template <class Parameters>
__forceinline__ void write_short_table(const Parameters& p) {
  tile::allow_next_grid();
  const int index = tile::block_index() * kShortTableThreads + tile::thread_index();
  if (index < p.layout.sequence_count()) p.table[index] = describe(p.layout, index);
}

/// Shows the compiler that the code for offsets is not needed.
__forceinline__ BatchLayout without_offsets(BatchLayout layout) {
  layout.q.offsets = layout.k.offsets = layout.v.offsets = {};
  layout.output.offsets = layout.lse.offsets = layout.kv_starts = {};
  return layout;
}
__forceinline__ BackwardLayout without_offsets(BackwardLayout layout) {
  layout.forward = without_offsets(layout.forward);
  layout.output_gradient.offsets = layout.lse_gradient.offsets = {};
  layout.q_gradient.offsets = layout.k_gradient.offsets = layout.v_gradient.offsets = {};
  return layout;
}

/// The whole block calls it, and then finds the description at `p.at.sequence`.
template <class Parameters>
__forceinline__ void share_sequence(const Parameters& p, int index) {
  using Description = decltype(describe(p.layout, 0));
  constexpr int kWords = sizeof(Description) / sizeof(u64);
  static_assert(kWords <= 32);
  const int thread = tile::thread_index();
  if (p.table != nullptr) {
    tile::wait_for_previous_grid();
    if (thread < kWords) {
      tile::shared_object<u64>(shared_at(p.at.sequence) + thread * sizeof(u64)) =
          reinterpret_cast<const u64*>(p.table + index)[thread];
    }
  } else if (thread == 0) {
    tile::shared_object<Description>(shared_at(p.at.sequence)) =
        describe(without_offsets(p.layout), index);
  }
  tile::sync_block();
}

}  // namespace treadle::attention
