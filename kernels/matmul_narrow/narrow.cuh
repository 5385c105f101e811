// Few rows of 16-bit A by 4- or 8-bit weights, widened in registers: one block for each SM.
//
//   a warpgroup   loads the stages, running on into the next item                    loader.cuh
//   1 to 3 teams  share an item's tiles, and multiply them by mma.sync               products.cuh
//                 or by wgmma, after one more warpgroup has reordered A    warpgroup_products.cuh
//                 and then write their sums                                          epilogue.cuh
//
// A stage is filled by TMA and the copies of all the loaders, and emptied by every consumer warp.
// Named barrier 1 joins the consumers. With mma.sync the loaders keep from 40 to 80 registers, by
// the addresses that they hold, and the teams share the rest. Three teams with wgmma have
// 64 + 56 + 3 x 120 registers. Shared memory: config.h.
#pragma once

#include "matmul/join.cuh"
#include "matmul_narrow/epilogue.cuh"
#include "matmul_narrow/loader.cuh"
#include "matmul_narrow/products.cuh"
#include "matmul_narrow/warpgroup_products.cuh"

namespace treadle::narrow {

template <Config kConfig>
using Parts = matmul::Joiner<kConfig.join(), kConfig.join_at()>;

template <Config kConfig, class Program>
__forceinline__ void multiply_items(const Parameters& p, const pointwise::Operand* operands,
                                    const Consumer<kConfig>& own) {
  using Writer = Epilogue<kConfig, Program>;
  StageReader<kConfig>::fill_table(own);
  tile::RingPosition<kConfig.stages> at;
  for_each_item<kConfig, Writer::kBatchDims>(p, [&](const auto& item) {
    const Writer epilogue(p, operands, item, own);
    Sums<kConfig> sums = {};
    if constexpr (kConfig.uses_wgmma) {
      WarpgroupProducts<kConfig>(p, item, own).sum(sums, at);
    } else {
      Products<kConfig>(p, item, own).sum(sums, at);
    }
    if constexpr (kConfig.is_joined) {
      if (!Parts<kConfig>::join(p.parts, own.team * kSlices + own.warp, &sums[0][0][0])) return;
    }
    epilogue.write(sums);
  });
}

template <Config kConfig, class Program, int kOperands>
__forceinline__ void multiply(const Launch<kOperands>& parameters) {
  constexpr int kRegisters = kConfig.consumer_registers();
  constexpr int kBatchDims = Epilogue<kConfig, Program>::kBatchDims;
  constexpr int kFirstTeam = kConfig.uses_wgmma ? 2 : 1;
  const u32 thread = tile::thread_index();
  const int warp = tile::warp_index();
  if (warp == 0 && tile::elect_one()) {
    tile::prefetch_tensor_map(parameters.weight_map);
    if constexpr (!kConfig.gathers) tile::prefetch_tensor_map(parameters.row_map);
  }
  if (warp == 1 && tile::elect_one()) {
    ring<kConfig>().initialise(kConfig.teams * kSlices, kLoaderThreads + 1);
    if constexpr (kConfig.uses_wgmma) reordered<kConfig>().initialise(1, kLoaderThreads / 32);
    if constexpr (kConfig.is_joined) Parts<kConfig>::initialise();
    tile::fence_mbarrier_init();
  }
  tile::sync_block();
  tile::wait_for_previous_grid();
  tile::allow_next_grid();

  if (warp < 4) {
    if constexpr (kConfig.moves_registers()) {
      tile::shrink_registers<
          kConfig.uses_wgmma ? 64 : tile::spare_registers(kConfig.teams, kRegisters)>();
    }
    load_items<kConfig, kBatchDims>(parameters, warp);
    if constexpr (kConfig.is_joined) Parts<kConfig>::stand_by();
  } else if (warp >= 4 * kFirstTeam) {
    if constexpr (kConfig.moves_registers()) tile::grow_registers<kRegisters>();
    multiply_items<kConfig, Program>(
        parameters, parameters.operands,
        {(warp >> 2) - kFirstTeam, warp & 3, static_cast<int>(thread % 32)});
  } else if constexpr (kConfig.uses_wgmma) {
    if constexpr (kConfig.moves_registers()) tile::shrink_registers<56>();
    reorder_items<kConfig, kBatchDims>(parameters, thread - kLoaderThreads);
    if constexpr (kConfig.is_joined) Parts<kConfig>::stand_by();
  }
}

}  // namespace treadle::narrow
