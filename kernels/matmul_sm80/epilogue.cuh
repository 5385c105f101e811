// Runs the epilogue on a block's sums. They go through shared memory, so that a warp reads and
// writes whole runs of each tensor, and so that the epilogue has the registers to itself.
#pragma once

#include "matmul_sm80/layout.cuh"
#include "matmul_sm80/tiles.cuh"
#include "pointwise/unit.cuh"

namespace treadle::matmul_sm80 {

template <Config kConfig, class Sum>
constexpr i32 sum_offset(i32 outer, i32 inner) {
  return (outer * kConfig.sums_pitch() + inner) * i32{sizeof(Sum)};
}

template <Config kConfig, class Products>
__forceinline__ void share_sums(const Products& products) {
  products.for_each_sum([]<class Sum, int kCount>(i32 left, i32 right, Run<Sum, kCount> run) {
    if constexpr (kConfig.stores_along_left) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        in_shared<Sum>(sum_offset<kConfig, Sum>(right + i, left)) = run.values[i];
      }
    } else {
      in_shared<Run<Sum, kCount>>(sum_offset<kConfig, Sum>(left, right)) = run;
    }
  });
}

/// If the kernel scatters, `targets` gives each row's place, or -1.
template <Config kConfig, class Program, class Sum, int kOperands, int kBatchDims, class Targets>
__forceinline__ void run_epilogue(const Launch<kOperands>& parameters, const Tile<kBatchDims>& at,
                                  const Targets& targets) {
  constexpr Side kInner = kConfig.inner();
  constexpr Side kOuter = kConfig.outer();
  constexpr int kWidth = Program::kConfig.width;
  constexpr u32 kPerRow = kInner.span() / kWidth;
  constexpr int kPassRows = kConfig.threads() / kPerRow;
  constexpr int kUnroll = tile::clamp(kOuter.span() / kPassRows, 1, kConfig.unroll);
  constexpr int kViews = kInner.views * kOuter.views;
  constexpr i32 kSecondView = kInner.views > 1 ? sum_offset<kConfig, Sum>(0, kInner.span())
                                               : sum_offset<kConfig, Sum>(kOuter.span(), 0);

  const pointwise::Operand* const operands = parameters.operands;
  const Range rows = kConfig.stores_along_left ? at.right : at.left;
  const Range columns = kConfig.stores_along_left ? at.left : at.right;
  const i32 column = tile::thread_index() % kPerRow * kWidth;
  if (column >= columns.count) return;
#pragma unroll 1
  for (i32 first = tile::thread_index() / kPerRow; first < rows.count;
       first += kUnroll * kPassRows) {
    pointwise::Unit<Program, kWidth> units[kUnroll];
    pointwise::Position<Program::kConfig> places[kUnroll];
    Run<Sum, kWidth> sums[kUnroll][kViews];
    bool is_stored[kUnroll];
#pragma unroll
    for (int i = 0; i < kUnroll; ++i) {
      // A unit past the edge repeats the first, stores included: see `pointwise::run_units`.
      const i32 row = first + i * kPassRows < rows.count ? first + i * kPassRows : first;
      i32 target = rows.first + row;
      if constexpr (kConfig.scatters) target = targets[target];
      is_stored[i] = !kConfig.scatters || target >= 0;
      places[i] = at.template place<Program>(is_stored[i] ? target : 0, columns.first + column);
      units[i].load({}, operands, places[i]);
#pragma unroll
      for (int view = 0; view < kViews; ++view) {
        sums[i][view] =
            in_shared<Run<Sum, kWidth>>(sum_offset<kConfig, Sum>(row, column) + view * kSecondView);
      }
    }
#pragma unroll
    for (int i = 0; i < kUnroll; ++i) {
      if (!is_stored[i]) continue;
      units[i]
          .apply([&]<int kSlot>(pointwise::Slot<kSlot> /*slot*/, int k) {
            return sums[i][kSlot < kViews ? kSlot : 0].values[k];
          })
          .store({}, operands, places[i]);
    }
  }
}

}  // namespace treadle::matmul_sm80
