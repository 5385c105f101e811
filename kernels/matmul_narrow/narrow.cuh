// Few rows of 16-bit A by 4- or 8-bit weights, widened in registers: one block for each SM.
//
//   a warpgroup   loads the stages, running on into the next item                    loader.cuh
//   1 to 3 teams  share an item's tiles. Each of a team's four warps has a quarter
//                 of every stage's depth, so the SM's schedulers have equal work     products.cuh
//                 and they add their sums and write them                             epilogue.cuh
//
// A stage is filled by one TMA thread and the copies of all the loaders, and emptied by every
// consumer warp. Named barrier 1 joins the consumers. The loaders keep from 40 to 80 registers, by
// the addresses that they hold, and the teams share the rest. Shared memory: config.h.
#pragma once

#include "matmul_narrow/epilogue.cuh"
#include "matmul_narrow/loader.cuh"
#include "matmul_narrow/products.cuh"

namespace treadle::narrow {

template <Config kConfig, class Program>
__forceinline__ void multiply_items(const Parameters& p, const pointwise::Operand* operands,
                                    const Consumer<kConfig>& own) {
  using Writer = Epilogue<kConfig, Program>;
  Products<kConfig>::fill_table(own);
  tile::RingPosition<kConfig.stages> at;
  for_each_item<kConfig, Writer::kBatchDims>(p, [&](const auto& item) {
    const Writer epilogue(p, operands, item, own);
    Sums<kConfig> sums = {};
    Products<kConfig>(p, item, own).sum(sums, at);
    epilogue.write(sums);
  });
}

template <Config kConfig, class Program, int kOperands>
__forceinline__ void multiply(const Launch<kOperands>& parameters) {
  constexpr int kRegisters = kConfig.consumer_registers();
  const u32 thread = tile::thread_index();
  const int warp = tile::shuffle(static_cast<int>(thread / 32), 0);
  if (warp == 0 && tile::elect_one()) tile::prefetch_tensor_map(parameters.weight_map);
  if (warp == 1 && tile::elect_one()) {
    ring<kConfig>().initialise(kConfig.teams * kSlices, kLoaderThreads + 1);
    tile::fence_mbarrier_init();
  }
  tile::sync_block();
  tile::wait_for_previous_grid();
  tile::allow_next_grid();

  if (warp < 4) {
    if constexpr (kConfig.teams > 1) {
      tile::shrink_registers<tile::spare_registers(kConfig.teams, kRegisters)>();
    }
    load_items<kConfig, Epilogue<kConfig, Program>::kBatchDims>(parameters, warp);
  } else {
    if constexpr (kConfig.teams > 1) tile::grow_registers<kRegisters>();
    multiply_items<kConfig, Program>(parameters, parameters.operands,
                                     {(warp >> 2) - 1, warp & 3, static_cast<int>(thread % 32)});
  }
}

}  // namespace treadle::narrow
