// A consumer's main loop: the sums of one tile, over its stages.
#pragma once

#include "matmul/stages.cuh"
#include "tile/ptx/wgmma_float8.cuh"
#include "tile/tile.cuh"

namespace treadle::matmul {

template <bool kIsBFloat16>
struct Half {
  using Type = tile::Float16;
};
template <>
struct Half<true> {
  using Type = tile::BFloat16;
};

/// The operand of one of a stage's four steps, for `kLines` rows or columns of the tile.
template <bool kAlongDepth, int kLines>
__forceinline__ tile::u64 descriptor_of(u32 address, int step) {
  if constexpr (kAlongDepth) {
    return tile::SharedTile<tile::Float16, kLines, kDepth>{address}.descriptor_along_columns(step);
  } else {
    return tile::SharedTile<tile::Float16, kDepth, kLines>{address}.descriptor_along_rows(step);
  }
}

template <Config kConfig, class Sums>
__forceinline__ void multiply_stage(Sums& sums, u32 left, u32 right, bool accumulate) {
  using Element = typename Half<kConfig.left_format == Format::kBFloat16>::Type;
  tile::wgmma_fence();
#pragma unroll
  for (int step = 0; step < kDepth / 16; ++step) {
#pragma unroll
    for (int block = 0; block < kConfig.row_blocks; ++block) {
      const u32 rows = left + block * kConfig.left().slab_bytes();
      tile::Wgmma<kConfig.columns>::template from_shared<Element, !kConfig.left_along_depth,
                                                         !kConfig.right_along_depth>(
          sums[block].values, descriptor_of<kConfig.left_along_depth, 64>(rows, step),
          descriptor_of<kConfig.right_along_depth, kConfig.columns>(right, step),
          accumulate || step > 0);
    }
  }
  tile::wgmma_commit();
}

/// The sums come in undefined, and the loop always runs. Else the compiler may copy them at its
/// end, while they are in flight.
template <Config kConfig, class Sums, class Position>
__forceinline__ void sum_halves(Sums& sums, u32 own_rows, int stages, Position& at) {
  using Shared = Stages<kConfig>;
  Position previous;
  int done = 0;
#pragma unroll 1
  do {
    Shared::ring().wait_full(at);
    multiply_stage<kConfig>(sums, Shared::left(at) + own_rows, Shared::right(at), done > 0);
    tile::wgmma_wait<1>();
    if (done > 0) Shared::release(previous);
    previous = at;
    at.advance();
  } while (++done < stages);
  tile::wgmma_wait<0>();
#pragma unroll
  for (auto& block : sums) tile::pin(block);
  Shared::release(previous);
}

/// The tensor cores would lose what is small beside a long sum, so each stage's is added in fp32.
/// One consumer adds while another multiplies.
template <Config kConfig, class Sums, class Position>
__forceinline__ void sum_float8(Sums& sums, u32 own_rows, int stages, Position& at) {
  using Shared = Stages<kConfig>;
  constexpr int kColumns = kConfig.float8_columns();
#pragma unroll
  for (auto& block : sums) block = {};
#pragma unroll 1
  for (int done = 0; done < stages; ++done, at.advance()) {
    Shared::ring().wait_full(at);
#pragma unroll
    for (int block = 0; block < kConfig.row_blocks; ++block) {
#pragma unroll
      for (int first = 0; first < kConfig.columns; first += kColumns) {
        const u32 rows = Shared::left(at) + own_rows + block * kConfig.left().slab_bytes();
        tile::u64 left[4];
        tile::u64 right[4];
#pragma unroll
        for (int step = 0; step < 4; ++step) {
          left[step] = descriptor_of<true, 64>(rows, step);
          right[step] =
              descriptor_of<true, kColumns>(Shared::right(at) + first * tile::kPanelRowBytes, step);
        }
        tile::Accumulator<kColumns> part;
        tile::wgmma_fence();
        tile::WgmmaFloat8<kColumns>::template four_from_shared<
            kConfig.left_format == Format::kE5M2, kConfig.right_format == Format::kE5M2>(
            part.values, left, right);
        tile::wgmma_commit();
        tile::wgmma_wait<0>();
        tile::pin(part);
        if (block == kConfig.row_blocks - 1 && first + kColumns == kConfig.columns)
          Shared::release(at);
#pragma unroll
        for (int i = 0; i < part.kCount; ++i) sums[block].values[first / 2 + i] += part.values[i];
      }
    }
  }
}

}  // namespace treadle::matmul
