// Matmul for every GPU since Ampere. A block computes one tile, and all its warps do alike.
//
// Shared memory is a ring of stages, each with 64 or 128 bytes of every line of both sides. While
// the warps multiply one stage, cp.async fills the others. A stage is multiplied in steps, and each
// step's registers are loaded during the step before. So the one barrier of a stage comes before
// its last step: by then every warp has read all of it, and needs the next.
//
// For a side that a prologue makes, the ring holds its inputs, one stage early. Each warp reads
// back what it copied, and writes the results to one of two slots while the other is multiplied.
//
// The largest tile is 128 by 256. Each of its 8 warps has 64 by 64 sums in 128 registers, and 64
// more for two steps. Three stages take 144 KB, and the sums 132 KB of that afterwards.
#pragma once

#include "matmul_sm80/epilogue.cuh"
#include "matmul_sm80/prologue.cuh"
#include "matmul_sm80/scalar_products.cuh"
#include "matmul_sm80/tensor_products.cuh"
#include "matmul_sm80/window_loader.cuh"

namespace treadle::matmul_sm80 {

template <Config kConfig, class Sum>
__forceinline__ auto make_products() {
  if constexpr (kConfig.uses_tensor_cores()) {
    return TensorProducts<kConfig, Sum>();
  } else {
    return ScalarProducts<kConfig, Sum>();
  }
}

template <Config kConfig, bool kIsLeft, class Program, int kOperands, int kBatchDims>
__forceinline__ auto make_loader(const Launch<kOperands>& parameters, const Tile<kBatchDims>& at) {
  if constexpr ((kIsLeft ? kConfig.left : kConfig.right).is_computed) {
    using Places = MatrixPlaces<kConfig, kIsLeft, kBatchDims>;
    return Prologue<kConfig, kIsLeft, Program, Places>(parameters.operands, Places(at));
  } else {
    return Loader<kConfig, kIsLeft>(parameters, at);
  }
}

template <Config kConfig, bool kIsLeft, class Program, int kOperands, int kBatchDims, class Walk>
__forceinline__ auto make_loader(const Launch<kOperands>& parameters, const Tile<kBatchDims>& at,
                                 const Walk& walk) {
  if constexpr (!kIsLeft && kConfig.scatters) {
    return PhaseFilterLoader<kConfig, Walk>(parameters, at, walk);
  } else if constexpr (!kIsLeft) {
    return Loader<kConfig, false>(parameters, at);
  } else if constexpr (kConfig.left.is_computed) {
    using Places = WindowPlaces<kConfig, Walk>;
    return Prologue<kConfig, kIsLeft, Program, Places>(parameters.operands, Places(walk, at));
  } else {
    return WindowLoader<kConfig, Walk>(parameters, at, walk);
  }
}

/// Left, Right and Epilogue are Programs, or void for a side without a prologue. A convolution
/// passes its WindowWalk too.
template <Config kConfig, class Sum, class Left, class Right, class Epilogue, int kOperands,
          class... Optional>
__forceinline__ void multiply_tile(const Launch<kOperands>& parameters, Optional... walk) {
  constexpr bool kHasPhases = kConfig.scatters && sizeof...(walk) > 0;
  constexpr u32 kStage = kConfig.stage_bytes();
  constexpr u32 kLastStage = (kConfig.stages - 1) * kStage;
  constexpr u32 kLeftSlot = kConfig.bytes(kConfig.left);
  constexpr u32 kRightSlot = kConfig.bytes(kConfig.right);

  tile::wait_for_previous_grid();
  auto at = own_tile<kConfig, Epilogue::kConfig.kept_loops - 2>(parameters);
  if (at.left.count == 0 || at.right.count == 0) return;
  if constexpr (kHasPhases) at.depth.count = (walk.enter_phase(at.batch[1]), ...);
  auto left = make_loader<kConfig, true, Left>(parameters, at, walk...);
  auto right = make_loader<kConfig, false, Right>(parameters, at, walk...);
  auto products = make_products<kConfig, Sum>();
  constexpr int kSteps = decltype(products)::kSteps;

  // A computed side is in the slot of this parity, and its inputs were in the stage before.
  const auto compute = [&](u32 inputs, u32 parity, int part, int parts) {
    if constexpr (kConfig.left.is_computed) left.compute(inputs, parity * kLeftSlot, part, parts);
    if constexpr (kConfig.right.is_computed)
      right.compute(inputs, parity * kRightSlot, part, parts);
  };
  const auto load = [&](u32 stage, u32 parity, int step) {
    products.load(kConfig.left.is_computed ? parity * kLeftSlot : stage,
                  kConfig.right.is_computed ? parity * kRightSlot : stage, step);
  };

  if constexpr (kConfig.left.is_computed) left.fill(kLastStage, 0, 1);
  if constexpr (kConfig.right.is_computed) right.fill(kLastStage, 0, 1);
#pragma unroll 1
  for (int stage = 0; stage + 1 < kConfig.stages; ++stage) {
    left.fill(stage * kStage, 0, 1);
    right.fill(stage * kStage, 0, 1);
    tile::copy_commit();
  }
  tile::copy_wait<kConfig.stages - 2>();
  tile::sync_warp();
  compute(kLastStage, 0, 0, 1);
  tile::sync_block();
  load(0, 0, 0);

  u32 previous = kLastStage;
  u32 current = 0;
  u32 parity = 0;
#pragma unroll 1
  for (i32 remaining = at.depth.count; remaining > 0; remaining -= kConfig.depth()) {
#pragma unroll
    for (int step = 0; step + 1 < kSteps; ++step) {
      load(current, parity, step + 1);
      left.fill(previous, step, kSteps - 1);
      right.fill(previous, step, kSteps - 1);
      compute(current, parity ^ 1, step, kSteps - 1);
      products.multiply(step);
    }
    tile::copy_commit();
    tile::copy_wait<kConfig.stages - 2>();
    tile::sync_block();
    previous = current;
    current = current == kLastStage ? 0 : current + kStage;
    parity ^= 1;
    load(current, parity, 0);
    products.multiply(kSteps - 1);
  }

  tile::allow_next_grid();
  // The zeros for stages past the end must not land on the sums.
  tile::copy_wait<0>();
  tile::sync_block();
  share_sums<kConfig>(products);
  tile::sync_block();
  if constexpr (kHasPhases) {
    run_epilogue<kConfig, Epilogue, Sum>(parameters, at, walk...);
  } else {
    run_epilogue<kConfig, Epilogue, Sum>(parameters, at, parameters.scatter);
  }
}

}  // namespace treadle::matmul_sm80
