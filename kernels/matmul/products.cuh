// A consumer's main loop: the sums of one tile, over its stages.
#pragma once

#include "matmul/stages.cuh"
#include "matmul/sums.h"
#include "matmul/unset_sums.cuh"
#include "tile/ptx/wgmma_float8.cuh"
#include "tile/ptx/wgmma_int8_tf32.cuh"
#include "tile/tile.cuh"

namespace treadle::matmul {

/// The operand of one of a stage's four steps, for `kLines` rows or columns of the tile.
template <bool kAlongDepth, int kLines, int kRowBytes = tile::kPanelRowBytes>
__forceinline__ tile::u64 descriptor_of(u32 address, int step) {
  if constexpr (kAlongDepth) {
    return tile::SharedTile<tile::Float16, kLines, kDepth>{address}.descriptor_along_columns(step);
  } else {
    return tile::SharedTile<tile::Float16, kDepth, kLines>{address}
        .template descriptor_along_rows<kRowBytes>(step);
  }
}

template <Config kConfig, class Sum>
__forceinline__ void multiply_step(Sum* sums, tile::u64 left, tile::u64 right, bool accumulate) {
  if constexpr (kConfig.is_integer()) {
    tile::WgmmaKMajor<kConfig.columns>::template of_integers<kConfig.left_format == Format::kInt8,
                                                             kConfig.right_format == Format::kInt8>(
        sums, left, right, accumulate);
  } else if constexpr (kConfig.left_format == Format::kTf32) {
    tile::WgmmaKMajor<kConfig.columns>::of_tf32(sums, left, right, accumulate);
  } else {
    using Element = Either<kConfig.left_format == Format::kBFloat16, tile::BFloat16, tile::Float16>;
    tile::Wgmma<kConfig.columns>::template from_shared<Element, !kConfig.left_along_depth,
                                                       !kConfig.right_along_depth>(
        sums, left, right, accumulate);
  }
}

template <Config kConfig>
__forceinline__ void multiply_stage(Sums<kConfig>& sums, u32 left, u32 right, bool accumulate) {
  tile::wgmma_fence();
#pragma unroll
  for (int step = 0; step < kDepth / 16; ++step) {
#pragma unroll
    for (int block = 0; block < kConfig.row_blocks; ++block) {
      const u32 rows = left + block * kConfig.left().slab_bytes();
      multiply_step<kConfig>(
          sums[block], descriptor_of<kConfig.left_along_depth, 64>(rows, step),
          descriptor_of<kConfig.right_along_depth, kConfig.columns, kConfig.right().row_bytes>(
              right, step),
          accumulate || step > 0);
    }
  }
  tile::wgmma_commit();
}

/// The sums come in undefined, and the loop always runs. Else the compiler may copy them at its
/// end, while they are in flight. `issued` is called once the last product is under way.
template <Config kConfig, class Position, class Issued>
__forceinline__ void sum_in_place(Sums<kConfig>& sums, u32 own_rows, int stages, Position& at,
                                  Issued issued) {
  using Shared = Stages<kConfig>;
  Position previous;
  int done = 0;
#pragma unroll
  for (auto& block : sums) define_if_needed(block);
#pragma unroll 1
  do {
    Shared::acquire(at);
    multiply_stage<kConfig>(sums, Shared::left(at) + own_rows, Shared::right(at), done > 0);
    tile::wgmma_wait<1>();
    if (done > 0) Shared::release(previous);
    previous = at;
    at.advance();
  } while (++done < stages);
  issued();
  tile::wgmma_wait<0>();
#pragma unroll
  for (int block = 0; block < kConfig.row_blocks; ++block) {
#pragma unroll
    for (int i = 0; i < kConfig.columns / 2; ++i) tile::pin(sums[block][i]);
  }
  Shared::release(previous);
}

/// The multipliers that a thread needs for a stage's products.
template <Config kConfig>
class StageScales {
  static constexpr int kRun = kConfig.right_scale_run;
  static constexpr int kRuns = kRun > 1 ? kConfig.columns / kRun : 1;
  using Part = tile::Accumulator<kConfig.float8_columns()>;

 public:
  /// A scale for each column would take too many registers to be read ahead.
  static constexpr bool kReadsLate = kRun == 1;

  template <class Position>
  __forceinline__ void read(Position at, int row) {
    address_ = Stages<kConfig>::right_scales(at);
#pragma unroll
    for (int i = 0; i < kRuns; ++i)
      right_[i] = kRun > 1 ? tile::shared_object<float>(address_ + 4 * i) : 1;
#pragma unroll
    for (int i = 0; i < 2 * kConfig.row_blocks; ++i) {
      const u32 own =
          Stages<kConfig>::left_scales(at) + 4 * (row + i / 2 * kConfig.left().lines + i % 2 * 8);
      left_[i] = kConfig.left_scale_run > 0 ? tile::shared_object<float>(own) : 1;
    }
  }

  /// The part has the block's columns from `first`.
  __forceinline__ void add(Sums<kConfig>& sums, const Part& part, int block, int first) const {
#pragma unroll
    for (int i = 0; i < Part::kCount; ++i) {
      const int column = first + Part::column(i);
      float scale = right_[kRun > 1 ? column / kRun : 0];
      if constexpr (kReadsLate) {
        const u32 pair = address_ + tile::thread_index() % 4 * 8 + column / 2 * 8;
        scale = tile::shared_object<tile::Floats<2>>(pair).values[i % 2];
      }
      float& sum = sums[block][first / 2 + i];
      sum = tile::multiply_add(part.values[i], left_[2 * block + Part::half(i)] * scale, sum);
    }
  }

 private:
  u32 address_;
  float left_[2 * kConfig.row_blocks], right_[kRuns];
};

/// The tensor cores would lose what is small beside a long sum, so each stage's is added in fp32.
/// One consumer adds while another multiplies, which leaves it no time for anything else. So it
/// awaits the next stage, and reads its scales, while its last product runs.
template <Config kConfig, class Position>
__forceinline__ void sum_float8(Sums<kConfig>& sums, u32 own_rows, int stages, Position& at) {
  using Shared = Stages<kConfig>;
  constexpr int kColumns = kConfig.float8_columns();
  const int own_row = tile::thread_index() / 32 * 16 - 64 + tile::fragment_row(0);
#pragma unroll
  for (auto& block : sums) {
#pragma unroll
    for (float& sum : block) sum = 0;
  }
  StageScales<kConfig> coming;
  Shared::acquire(at);
  coming.read(at, own_row);
#pragma unroll 1
  for (int done = 0; done < stages; ++done, at.advance()) {
    const StageScales<kConfig> scales = coming;
    // The last stage looks at itself again, as a branch here would serialise the products.
    Position next = at;
    if (done + 1 < stages) next.advance();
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
        const bool is_last = block == kConfig.row_blocks - 1 && first + kColumns == kConfig.columns;
        if (is_last) {
          Shared::acquire(next);
          coming.read(next, own_row);
        }
        tile::wgmma_wait<0>();
        tile::pin(part);
        if (is_last && !scales.kReadsLate) Shared::release(at);
        scales.add(sums, part, block, first);
        if (is_last && scales.kReadsLate) {
          tile::sync_warp();
          Shared::release(at);
        }
      }
    }
  }
}

}  // namespace treadle::matmul
