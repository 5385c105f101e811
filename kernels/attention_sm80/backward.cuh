// One pass of attention backward on Ampere and later GPUs. Blocks are persistent, and none waits
// for another. All warps do the same, with a barrier after each line:
//
//   the step's streamed rows land, and the next step's are requested    backward_loader.cuh
//   scores and dP; P and dS go to shared memory                         backward_terms.cuh
//   the gradients of the held rows, and perhaps dQ                      backward_gradients.cuh
//
// Passing P and dS through shared memory lets each product have the squarest pieces that the
// registers allow. mma.sync is bound by what it reads from there, and square pieces read least.
//
// With one stage, the next rows are requested only once this step's are free, and arrive under the
// product for dQ. Shared memory: backward_config.h.
#pragma once

#include "attention_sm80/backward_gradients.cuh"
#include "attention_sm80/backward_loader.cuh"
#include "attention_sm80/backward_terms.cuh"
#include "attention_sm80/backward_walk.cuh"

namespace treadle::attention::sm80_backward {

template <Config kConfig>
__forceinline__ void backward(const Parameters& p) {
  using Memory = Shared<kConfig>;
  using Load = Loader<kConfig>;
  tile::wait_for_previous_grid();
  tile::allow_next_grid();
  const u32 warp = tile::warp_index();
  Terms<kConfig> terms(p, warp);
  Gradients<kConfig> gradients;

  for (int last = -1;;) {
    const int slot = last == 0 ? 1 : 0;
    Work& work = Memory::work(slot);
    if (warp == 0) describe_tile<kConfig>(p, last < 0 ? nullptr : &Memory::work(last), work);
    tile::sync_block();
    Step step = Steps<kConfig>::first(p, work);
    if (step.column >= 0) {
      Load::held(p, work);
      Load::streamed(p, work, step, 0);
    }
    // The last tile is written while this one's rows arrive.
    if (last >= 0) gradients.write(p, Memory::work(last));
    last = slot;
    if (work.finished) break;
    gradients.clear();
    terms.start_tile(work);
    // Any step's barriers would do as well to keep warp 0 off the last tile's description.
    if (step.column < 0) tile::sync_block();

    for (int stage = 0; step.column >= 0; stage ^= kConfig.stages - 1) {
      const Step next = Steps<kConfig>::after(p, work, step);
      tile::copy_wait<0>();
      tile::sync_block();
      terms.write(work, step, stage, [&] {
        if constexpr (kConfig.stages == 2) Load::streamed(p, work, next, stage ^ 1);
      });
      tile::sync_block();
      gradients.add(warp, stage);
      if constexpr (kConfig.stages == 1) {
        tile::sync_block();
        Load::streamed(p, work, next, 0);
      }
      if constexpr (kConfig.sums_queries) add_to_query_sums<kConfig>(p, work, step, warp);
      step = next;
    }
    tile::copy_wait<0>();
  }
  terms.finish();
}

}  // namespace treadle::attention::sm80_backward
