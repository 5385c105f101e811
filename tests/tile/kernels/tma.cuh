// Moves one box of `count` bytes. Shared memory is read from the input, or written to the output,
// byte for byte, so that the host sees the layout.
#include "tile/ptx/mbarrier.cuh"
#include "tile/ptx/thread.cuh"
#include "tile/ptx/tma.cuh"

using namespace treadle::tile;

constexpr int kThreads = 128;

__forceinline__ void copy(void* to, const void* from, int bytes) {
  for (int i = thread_index(); i < bytes / 4; i += kThreads) {
    static_cast<u32*>(to)[i] = static_cast<const u32*>(from)[i];
  }
}

/// With multicast, each of two blocks loads the box `width` rows after the last block's, to both.
__forceinline__ void load(const Parameters& p) {
  const u32 box = shared_address(shared_memory());
  const int bytes = p.count * block_count();
  const u32 barrier = box + bytes;
  if (thread_index() == 0) {
    prefetch_tensor_map(p.maps[0]);
    tma_prefetch(p.maps[0], p.at);
    mbarrier_init(barrier, 1);
    fence_mbarrier_init();
  }
  sync_cluster();
  if (thread_index() == 0) {
    mbarrier_arrive_expecting(barrier, bytes);
    if (p.action == Action::kMulticast) {
      const int at[5] = {p.at[0], p.at[1] + block_index() * p.width, p.at[2], p.at[3], p.at[4]};
      tma_multicast(box + block_index() * p.count, p.maps[0], at, barrier, 0b11);
    } else if (p.action == Action::kLoadOnce) {
      tma_load_once(box, p.maps[0], p.at, barrier);
    } else {
      tma_load(box, p.maps[0], p.at, barrier);
    }
  }
  mbarrier_wait(barrier, 0);
  copy(static_cast<u8*>(p.outputs[0]) + block_index() * bytes, shared_memory(), bytes);
  sync_cluster();
}

__forceinline__ void store(const Parameters& p) {
  copy(shared_memory(), p.inputs[0], p.count);
  fence_async_shared();
  sync_block();
  if (thread_index() != 0) return;
  if (p.action == Action::kStoreAdd) {
    tma_store_add(p.maps[0], p.at, shared_address(shared_memory()));
  } else {
    tma_store(p.maps[0], p.at, shared_address(shared_memory()));
  }
  tma_store_commit();
  tma_store_wait_read<0>();
}

extern "C" __global__ void __launch_bounds__(kThreads) test(const __grid_constant__ Parameters p) {
  if (p.action == Action::kStore || p.action == Action::kStoreAdd) {
    store(p);
  } else {
    load(p);
  }
}
