// Matmul for every GPU since Ampere. A block computes one tile, and all its warps do alike.
//
// Shared memory is a ring of stages, each with 64 to 256 bytes of every line of both sides. While
// the warps multiply one stage, cp.async fills the others. A stage is multiplied in steps, and each
// step's registers are loaded during the step before. So the one barrier of a stage comes before
// its last step: by then every warp has read all of it, and needs the next.
//
// The largest tile is 128 by 256. Each of its 8 warps has 64 by 64 sums in 128 registers, and 64
// more for two steps. Three stages take 144 KB, and the sums 132 KB of that afterwards.
#pragma once

#include "matmul_sm80/epilogue.cuh"
#include "matmul_sm80/loader.cuh"
#include "matmul_sm80/scalar_products.cuh"
#include "matmul_sm80/tensor_products.cuh"

namespace treadle::matmul_sm80 {

template <Config kConfig, class Sum>
__forceinline__ auto make_products() {
  if constexpr (kConfig.uses_tensor_cores()) {
    return TensorProducts<kConfig, Sum>();
  } else {
    return ScalarProducts<kConfig, Sum>();
  }
}

template <Config kConfig, class Sum, class Epilogue, int kOperands>
__forceinline__ void multiply_tile(const Launch<kOperands>& parameters) {
  constexpr u32 kStage = kConfig.stage_bytes();
  constexpr u32 kLastStage = (kConfig.stages - 1) * kStage;

  const auto at = own_tile<kConfig, Epilogue::kConfig.kept_loops - 2>(parameters);
  Loader<kConfig, true> left(parameters, at);
  Loader<kConfig, false> right(parameters, at);
  auto products = make_products<kConfig, Sum>();
  constexpr int kSteps = decltype(products)::kSteps;

  tile::wait_for_previous_grid();
#pragma unroll 1
  for (u32 stage = 0; stage < kLastStage; stage += kStage) {
    left.fill(stage, 0, 1);
    right.fill(stage, 0, 1);
    tile::copy_commit();
  }
  tile::copy_wait<kConfig.stages - 2>();
  tile::sync_block();
  products.load(0, 0);

  u32 read = 0;
  u32 written = kLastStage;
#pragma unroll 1
  for (i32 remaining = at.depth.count; remaining > 0; remaining -= kConfig.depth()) {
#pragma unroll
    for (int step = 0; step + 1 < kSteps; ++step) {
      products.load(read, step + 1);
      left.fill(written, step, kSteps - 1);
      right.fill(written, step, kSteps - 1);
      products.multiply(step);
    }
    tile::copy_commit();
    tile::copy_wait<kConfig.stages - 2>();
    tile::sync_block();
    written = read;
    read = read == kLastStage ? 0 : read + kStage;
    products.load(read, 0);
    products.multiply(kSteps - 1);
  }

  tile::allow_next_grid();
  // The zeros for stages past the end must not land on the sums.
  tile::copy_wait<0>();
  tile::sync_block();
  share_sums<kConfig>(products);
  tile::sync_block();
  run_epilogue<kConfig, Epilogue, Sum>(parameters.operands, at);
}

}  // namespace treadle::matmul_sm80
