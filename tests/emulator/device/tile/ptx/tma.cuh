// The emulator's version of kernels/tile/ptx/tma.cuh.
#pragma once

#include "instructions.h"
#include "tile/scalars.h"
#include "tile/tensor_map.h"

namespace treadle::tile {

using emulator::fence_async_shared;
using emulator::tma_store_commit;

inline void prefetch_tensor_map(const TensorMap& map) { emulator::check_tensor_map(&map); }

inline void tma_load(u32 destination, const TensorMap& map, const int (&at)[5], u32 barrier) {
  emulator::tma_load(destination, &map, at, barrier);
}
inline void tma_load_once(u32 destination, const TensorMap& map, const int (&at)[5], u32 barrier) {
  tma_load(destination, map, at, barrier);
}
inline void tma_multicast(u32 destination, const TensorMap& map, const int (&at)[5], u32 barrier,
                          u16 blocks) {
  emulator::tma_multicast(destination, &map, at, barrier, blocks);
}
inline void tma_prefetch(const TensorMap& map, const int (&at)[5]) {
  emulator::tma_prefetch(&map, at);
}
inline void tma_store(const TensorMap& map, const int (&at)[5], u32 source) {
  emulator::tma_store(&map, at, source, false);
}
inline void tma_store_add(const TensorMap& map, const int (&at)[5], u32 source) {
  emulator::tma_store(&map, at, source, true);
}

template <int kPending>
void tma_store_wait_read() {
  emulator::tma_store_wait_read(kPending);
}

}  // namespace treadle::tile
