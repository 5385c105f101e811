// A region that reduces nothing. The loops are taken as one run of elements, so short and odd rows
// idle no thread. A block does `threads * unroll` consecutive units. Or else, if the columns are
// held, a thread's units are whole rows apart, and it loads what each column has only once.
#pragma once

#include "pointwise/unit.cuh"

namespace treadle::pointwise {

template <class Program>
__forceinline__ void map(const Nest& nest, const Operand* operands) {
  using Index = typename Position<Program::kConfig>::Index;
  constexpr int kThreads = Program::kConfig.threads;
  constexpr int kWidth = Program::kConfig.width;
  constexpr int kUnroll = Program::kConfig.unroll;
  constexpr Index kStride = kThreads * kWidth;
  const auto locate = [&](Index flat) { return Position<Program::kConfig>::of_kept(nest, flat); };
  const auto count = static_cast<Index>(nest.kept);
  const Index in_units = nest.pass == Pass::kUnits ? count & -kWidth : 0;

  tile::wait_for_previous_grid();
  for_each_block<Program::kConfig>(nest, [&](Index block) {
    const Index start = block * (kStride * kUnroll);
    Index first = start + tile::thread_index() * kWidth;
    Index stride = kStride;
    if constexpr (Program::kConfig.held_loops != 0) {
      stride = static_cast<Index>(nest.period.size);
      first = block * kStride + tile::thread_index() * kWidth;
      first += quotient(first, nest.period) * stride * (kUnroll - 1);
    }
    run_units<Program, kWidth, kUnroll, Index>(nest, operands, first, stride, in_units, locate,
                                               Discard{});
    if constexpr (kWidth > 1) {
      const Index end = tile::lesser<Index>(start + kStride * kUnroll, count);
#pragma unroll 1
      for (Index flat = tile::greater(start, in_units) + tile::thread_index(); flat < end;
           flat += kThreads) {
        run_units<Program, 1, 1, Index>(nest, operands, flat, 0, end, locate, Discard{});
      }
    }
  });
}

}  // namespace treadle::pointwise
