// The roles of the two kernels that multiply gathered rows. One persistent block for each SM, whose
// warps all go through the same tiles:
//
//   warpgroup 0        copies rows of KV by cp.async; its first thread also sends for boxes by TMA
//   the other two      64 rows of the tile each
//
// A stage is full once every copying thread's rows and the boxes have landed.
// Registers: 40 + 2 x 232.
#pragma once

#include "attention/values.cuh"
#include "attention_sparse/backward_parameters.h"
#include "attention_wide/backward_stages.cuh"
#include "tile/ptx/copy.cuh"

namespace treadle::attention::sparse_backward {

using wide_backward::kSquareBytes;
using Stages = wide_backward::Stages<wide_backward::kStageBytes>;

/// Calls `produce()` or `consume(warp)`. A second consumer is left out unless `kConsumers` is 2.
template <int kConsumers, class Produce, class Consume>
__forceinline__ void run_roles(Produce produce, Consume consume) {
  const int warp = tile::warp_index();
  if (warp == 0 && tile::elect_one()) {
    Stages::initialise(4 * kConsumers, 128 + 1);
    tile::fence_mbarrier_init();
  }
  tile::sync_block();
  tile::wait_for_previous_grid();
  tile::allow_next_grid();
  if (warp < 4) {
    tile::shrink_registers<40>();
    produce();
    tile::copy_commit();
    tile::copy_wait<0>();
  } else {
    tile::grow_registers<232>();
    if (warp < 4 + 4 * kConsumers) consume(warp - 4);
  }
}

/// A copying thread's share of `kRows` slots: 16 bytes of each panel, in every 16th row.
template <int kRows, int kSize>
class GatheredRows {
 public:
  __forceinline__ GatheredRows(const Selection& selection, int token, int first_slot, int length) {
#pragma unroll
    for (int i = 0; i < kRows / 16; ++i) {
      indices_[i] = selection.index(token, first_slot + 16 * i + tile::thread_index() / 8, length);
    }
  }

  /// The panel that starts at `column`. Rows that are skipped, and columns past the end, get 0.
  __forceinline__ void copy(const Selection& selection, u32 to, int column) const {
    const int own = tile::thread_index() % 8 * 8;
    to = tile::SharedTile<tile::u16, kRows, kStep>{to}.chunk(tile::thread_index() / 8, own);
    const tile::u16* const first = selection.kv.data + column + own;
    const bool exists = kSize % kStep == 0 || column + own < kSize;
#pragma unroll
    for (int i = 0; i < kRows / 16; ++i) {
      // Pinned, or each row's address is kept for all the panels, and spills.
      u32 index = indices_[i];
      tile::pin(index);
      tile::copy_async_or_zeros(to + 16 * i * tile::kPanelRowBytes,
                                first + tile::u64{index} * static_cast<u32>(selection.kv.stride),
                                exists && selection.has(static_cast<i32>(index)));
    }
  }

 private:
  i32 indices_[kRows / 16];
};

/// Follows a thread's copies into a stage. One thread runs `load()`, which must bring `bytes`.
template <class Load>
__forceinline__ void complete(const Stages::Vacant& stage, int bytes, Load load) {
  tile::mbarrier_arrive_after_copies(stage.full);
  if (tile::warp_index() == 0 && tile::elect_one()) {
    tile::mbarrier_arrive_expecting(stage.full, bytes);
    load();
  }
}

/// The copies are not of the proxy that wgmma reads by.
__forceinline__ u32 take_gathered(Stages& stages) {
  const u32 stage = stages.take();
  tile::fence_async_shared();
  return stage;
}

}  // namespace treadle::attention::sparse_backward
