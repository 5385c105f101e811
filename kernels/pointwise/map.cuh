// A region that reduces nothing. The loops are taken as one run of elements, so short and odd rows
// idle no thread. A block does `threads * unroll` consecutive units.
#pragma once

#include "pointwise/unit.cuh"

namespace treadle::pointwise {

template <class Program>
__forceinline__ void map(const Nest& nest, const Operand* operands) {
  constexpr Config kConfig = Program::kConfig;
  using Index = IndexOf<kConfig>;
  constexpr Index kStride = kConfig.threads * kConfig.width;
  const auto locate = [&](Index flat) { return Position<Program::kConfig>::of_kept(nest, flat); };
  const auto count = static_cast<Index>(nest.kept);
  const Index in_units = nest.pass == Pass::kUnits ? count & -kConfig.width : 0;

  for_each_block<kConfig>(nest, [&](Index block) {
    const Index start = block * (kStride * kConfig.unroll);
    run_units<Program, kConfig.width, kConfig.unroll, Index>(
        nest, operands, start + tile::thread_index() * kConfig.width, kStride, in_units, locate,
        Discard{});
    if constexpr (kConfig.width > 1) {
      const Index end = tile::lesser<Index>(start + kStride * kConfig.unroll, count);
#pragma unroll 1
      for (Index flat = tile::greater(start, in_units) + tile::thread_index(); flat < end;
           flat += kConfig.threads) {
        run_units<Program, 1, 1, Index>(nest, operands, flat, 0, end, locate, Discard{});
      }
    }
  });
}

}  // namespace treadle::pointwise
