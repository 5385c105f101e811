// One warp's products with the rows of a shared tile, by ldmatrix and mma.sync.
//
// A warp has `kStrips` strips of 16 rows. Each is laid out as one warp's part of a wgmma, so the
// masks and score policies of attention/ apply to it. The strips share each read of the tile, and
// those reads are what bounds a warp with only one.
//
// float32 is split into two TF32 parts, whose three larger products keep about 21 bits.
#pragma once

#include "tile/ptx/mma.cuh"
#include "tile/tile.cuh"

namespace treadle::attention {

/// A left operand that is read anew for each product. A step is 32 bytes of each row.
template <class Tile>
class SharedStrips {
 public:
  __forceinline__ SharedStrips(Tile rows, int first_row) : own_(rows.matrix_row(first_row)) {}

  __forceinline__ void load(tile::u32 (&to)[4], int strip, int step) const {
    tile::load_matrices(to, Tile::right_of(own_, 16 * step) + 16 * strip * tile::kPanelRowBytes);
  }

 private:
  tile::u32 own_;
};

/// A left operand that stays in registers.
template <int kStrips, int kSteps>
class HeldStrips {
 public:
  template <class Tile>
  __forceinline__ void take(const SharedStrips<Tile>& from) {
#pragma unroll
    for (int i = 0; i < kStrips * kSteps; ++i) from.load(values_[i], i / kSteps, i % kSteps);
  }

  __forceinline__ void load(tile::u32 (&to)[4], int strip, int step) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) to[i] = values_[strip * kSteps + step][i];
  }

 private:
  tile::u32 values_[kStrips * kSteps][4];
};

/// d += a * b for the bits of floats, the smallest terms first.
__forceinline__ void mma_float32(float* d, const tile::u32* a, const tile::u32* b) {
  tile::u32 high[6];
  tile::u32 low[6];
#pragma unroll
  for (int i = 0; i < 6; ++i) {
    const tile::u32 bits = i < 4 ? a[i] : b[i - 4];
    high[i] = (bits + 0x1000) & 0xffffe000;
    low[i] = tile::bits_of(tile::float_from_bits(bits) - tile::float_from_bits(high[i]));
  }
  tile::mma_tf32(d, low, high + 4);
  tile::mma_tf32(d, high, low + 4);
  tile::mma_tf32(d, high, high + 4);
}

/// d += a * transpose(b), for `kWidth` rows of b from `first_row`, a multiple of 8.
template <int kStrips, int kWidth, class Left, class Element, int kRows, int kColumns>
__forceinline__ void add_dot_products(tile::Accumulator<kWidth> (&d)[kStrips], const Left& a,
                                      tile::SharedTile<Element, kRows, kColumns> b,
                                      int first_row = 0) {
  const tile::u32 lane = tile::lane_index();
  const tile::u32 own =
      b.chunk(lane % 8 + lane / 16 * 8, lane & 8) + first_row * tile::kPanelRowBytes;
#pragma unroll
  for (int step = 0; step < kColumns / 16; ++step) {
    tile::u32 left[kStrips][4];
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) a.load(left[strip], strip, step);
#pragma unroll
    for (int row = 0; row < kWidth; row += 16) {
      tile::u32 right[4];
      tile::load_matrices(right, b.right_of(own, 16 * step) + row * tile::kPanelRowBytes);
#pragma unroll
      for (int i = 0; i < 2 * kStrips; ++i) {
        float* const sums = &d[i / 2].values[row / 2 + i % 2 * 4];
        if constexpr (sizeof(Element) == 4) {
          mma_float32(sums, left[i / 2], &right[i % 2 * 2]);
        } else {
          tile::mma<Element>(sums, left[i / 2], &right[i % 2 * 2]);
        }
      }
    }
  }
}

/// d += weights * b, over `kDepth` rows of b from `first_row`, a multiple of 8.
template <int kStrips, int kSize, int kDepth, class Element, int kRows, int kColumns>
__forceinline__ void add_weighted_rows(
    tile::Accumulator<kSize> (&d)[kStrips],
    const tile::RegisterTile<Element, kDepth> (&weights)[kStrips],
    tile::SharedTile<Element, kRows, kColumns> b, int first_row = 0) {
  const tile::u32 own = b.matrix_row(0) + first_row * tile::kPanelRowBytes;
#pragma unroll
  for (int row = 0; row < kDepth; row += 16) {
#pragma unroll
    for (int column = 0; column < kSize; column += 16) {
      tile::u32 right[4];
      tile::load_matrices_transposed(right, b.right_of(own, column) + row * tile::kPanelRowBytes);
#pragma unroll
      for (int i = 0; i < 2 * kStrips; ++i) {
        if (column + i % 2 * 8 >= kSize) continue;
        tile::mma<Element>(&d[i / 2].values[column / 2 + i % 2 * 4],
                           &weights[i / 2].values[row / 4], &right[i % 2 * 2]);
      }
    }
  }
}

/// The same, with weights that are first rounded to the tile's type.
template <int kStrips, int kSize, int kDepth, class Element, int kRows, int kColumns>
__forceinline__ void add_weighted_rows(tile::Accumulator<kSize> (&d)[kStrips],
                                       const tile::Accumulator<kDepth> (&weights)[kStrips],
                                       tile::SharedTile<Element, kRows, kColumns> b,
                                       int first_row = 0) {
  if constexpr (sizeof(Element) == 2) {
    tile::RegisterTile<Element, kDepth> rounded[kStrips];
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip)
      tile::convert<kDepth>(rounded[strip], weights[strip]);
    add_weighted_rows(d, rounded, b, first_row);
  } else {
    // ldmatrix cannot transpose floats. A lane reads the two rows whose weights it holds.
    const tile::u32 lane = tile::lane_index();
    const auto own = [&](int i) {
      return b.chunk(lane % 4 * 2 + i, lane / 16 * 8) + lane / 4 % 4 * 4 +
             first_row * tile::kPanelRowBytes;
    };
    const tile::u32 pair[2] = {own(0), own(1)};
#pragma unroll
    for (int column = 0; column < kSize; column += 8) {
      // The tensor cores round towards zero, which would drift in a long sum.
      float sums[kStrips][4] = {};
#pragma unroll
      for (int row = 0; row < kDepth; row += 8) {
        const auto read = [&](int i) {
          return tile::shared_object<tile::u32>(b.right_of(pair[i], 2 * column) +
                                                row * tile::kPanelRowBytes);
        };
        const tile::u32 right[2] = {read(0), read(1)};
#pragma unroll
        for (int strip = 0; strip < kStrips; ++strip) {
          const auto bits = [&](int i) {
            return tile::bits_of(weights[strip].values[row / 2 + i]);
          };
          const tile::u32 left[4] = {bits(0), bits(2), bits(1), bits(3)};
          mma_float32(sums[strip], left, right);
        }
      }
#pragma unroll
      for (int i = 0; i < 4 * kStrips; ++i)
        d[i / 4].values[column / 2 + i % 4] += sums[i / 4][i % 4];
    }
  }
}

}  // namespace treadle::attention
