// A warp's products of two tiles in shared memory, either of which may be read transposed.
#pragma once

#include "attention_sm80/products.cuh"

namespace treadle::attention::sm80_backward {

using tile::u32;

enum class Side { kLeft, kRight };
/// What a product's sums run over.
enum class Over { kColumns, kRows };

/// `kCount` groups of 16 lines, `kApart` lines apart, of a tile. A line is what a product does not
/// sum over: a row or a column. Offsets are added by exclusive or, so `first` may share no bit with
/// a multiple of `kApart`, nor `first_depth` with a depth. If `kLast` is given, a final group that
/// would start past that line starts there.
template <class Element, Side kSide, Over kOver, int kCount, int kApart = 16, int kLast = -1>
class Operand {
  /// 16-bit units to an element.
  static constexpr int kUnits = sizeof(Element) / 2;

 public:
  static constexpr int kGroups = kCount;
  /// Elements that one instruction sums over.
  static constexpr int kStep = 16 / kUnits;

  template <class Tile>
  __forceinline__ Operand(Tile tile, u32 first, u32 first_depth = 0)
      : panel_bytes_(Tile::kPanelBytes),
        first_(moved(tile.address + lane_offset(), first, first_depth)),
        final_(moved(tile.address + lane_offset(),
                     tile::lesser<int>(first + (kCount - 1) * kApart, kLast), first_depth)) {}

  /// The registers of mma.sync: a left operand, or two right ones.
  __forceinline__ void load(u32 (&to)[4], int group, int step) const {
    const u32 from = kLast < 0 || group + 1 < kCount ? moved(first_, group * kApart, step * kStep)
                                                     : moved(final_, 0, step * kStep);
    if constexpr (kOver == Over::kColumns) {
      tile::load_matrices(to, from);
    } else if constexpr (kUnits == 1) {
      tile::load_matrices_transposed(to, from);
    } else {
      // ldmatrix transposes 16-bit elements only.
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        to[i] = tile::shared_object<u32>((from ^ line_of(i) * 4 ^ depth_of(i) * 16) +
                                         depth_of(i) * tile::kPanelRowBytes);
      }
    }
  }

 private:
  static constexpr u32 line_of(u32 matrix) {
    return 8 * (kSide == Side::kLeft ? matrix % 2 : matrix / 2);
  }
  static constexpr u32 depth_of(u32 matrix) {
    return kStep / 2 * (kSide == Side::kLeft ? matrix / 2 : matrix % 2);
  }

  /// Where the lane reads the first step of the tile's first group.
  static __forceinline__ u32 lane_offset() {
    const auto place = [](u32 row, u32 bytes) {
      return row * tile::kPanelRowBytes + (bytes ^ row % 8 * 16);
    };
    const u32 lane = tile::thread_index() % 32U;
    if constexpr (kOver == Over::kColumns) {
      return place(line_of(lane / 8) + lane % 8, depth_of(lane / 8) * sizeof(Element));
    } else if constexpr (kUnits == 1) {
      return place(depth_of(lane / 8) + lane % 8, line_of(lane / 8) * 2);
    } else {
      return place(lane % 4, lane / 4 * 4);
    }
  }

  [[nodiscard]] __forceinline__ u32 moved(u32 from, u32 lines, u32 depths) const {
    const u32 rows = kOver == Over::kColumns ? lines : depths;
    const u32 bytes = (kOver == Over::kColumns ? depths : lines) * sizeof(Element);
    return (from ^ bytes % tile::kPanelRowBytes) + bytes / tile::kPanelRowBytes * panel_bytes_ +
           rows * tile::kPanelRowBytes;
  }

  const int panel_bytes_;
  const u32 first_, final_;
};

/// A right operand of which each of `kWarps` warps takes every `kWarps`-th 16 columns.
template <class Element, int kSize, int kWarps>
using ColumnShare =
    Operand<Element, Side::kRight, Over::kRows, tile::ceil_div(kSize, 16 * kWarps), 16 * kWarps,
            tile::ceil_div(kSize, 16) % kWarps == 0 ? -1 : (kSize - 1) / 16 * 16>;

/// A left operand of 16 rows: the values of a RegisterTile.
struct HeldOperand {
  static constexpr int kGroups = 1;
  static constexpr int kStep = 16;
  const u32* values;

  __forceinline__ void load(u32 (&to)[4], int /*group*/, int step) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) to[i] = values[4 * step + i];
  }
};

/// The `sums` of a product of 16 rows.
template <int kColumns>
__forceinline__ auto squares_of(tile::Accumulator<kColumns>& sums) {
  return [&sums](int /*row*/, int column) { return sums.values + 8 * column; };
}

/// Writes one of the thread's two rows of `kCount` squares, which start at column `first` and lie
/// `kApart` columns apart. The row has `size` columns.
template <int kCount, int kApart, class Stored>
__forceinline__ void store_squares(Stored* row, int first, int size, const float* values, int half,
                                   float scale, bool wanted) {
#pragma unroll
  for (int index = 0; index < kCount; ++index) {
    const int column = first + kApart * index;
    tile::Accumulator<16> square;
#pragma unroll
    for (int i = 0; i < 8; ++i) square.values[i] = values[8 * index + i];
    if constexpr (sizeof(Stored) == 2) {
      // Odd lanes write the second eight columns.
      const bool exists = column + tile::lane_index() % 2 * 8 < size;
      tile::store_scaled_row(row + column, square, half, {scale, scale}, wanted && exists);
    } else {
#pragma unroll
      for (int i = 2 * half; i < 8; i += 4) {
        const int own = column + tile::fragment_column() + square.column(i);
        tile::store_global_if(wanted && own < size, row + own,
                              tile::bits_of(square.values[i] * scale),
                              tile::bits_of(square.values[i + 1] * scale));
      }
    }
  }
}

/// d += a * b, for the registers that an `Operand` loads.
template <class Element>
__forceinline__ void add_product(float* d, const u32* a, const u32* b) {
  if constexpr (sizeof(Element) == 2) {
    tile::mma<Element>(d, a, b);
  } else if constexpr (sizeof(Element) == 1) {
    // Each register holds two pairs. Both sides take them in the same order, which is all it needs.
#pragma unroll
    for (int shift = 0; shift < 32; shift += 16) {
      u32 wide[6];
#pragma unroll
      for (int i = 0; i < 6; ++i) {
        wide[i] = tile::to_float16_pair<Element>((i < 4 ? a[i] : b[i - 4]) >> shift & 0xffff);
      }
      tile::mma<tile::Float16>(d, wide, wide + 4);
    }
  } else {
    // The tensor cores round towards zero, which would drift in a long sum.
    float terms[4] = {};
    mma_float32(terms, a, b);
#pragma unroll
    for (int i = 0; i < 4; ++i) d[i] += terms[i];
  }
}

/// Adds a product `kDepth` deep to `sums(left group, right group)`, each the eight values that an
/// accumulator has in 16 columns. `chore(i)` is called for each i below `kChores`, at even
/// intervals: ptxas keeps accesses to shared memory in order, and so runs the chores under the
/// products.
template <class Element, int kDepth, int kChores = 0, class Left, class Right, class Sums,
          class Chore = int>
__forceinline__ void multiply(const Left& left, const Right& right, Sums sums, Chore chore = {}) {
  constexpr int kSteps = tile::ceil_div(kDepth, Left::kStep);
  // A step in float32 is ten times the instructions.
  constexpr int kUnrolled = sizeof(Element) == 4 ? 1 : kSteps;
  const auto do_chores = [&](int step) {
    if constexpr (kChores > 0) {
#pragma unroll
      for (int i = 0; i < kChores; ++i) {
        if ((2 * i + 1) * kUnrolled / (2 * kChores) == step) chore(i);
      }
    }
  };
  if constexpr (kUnrolled == 1) do_chores(0);
#pragma unroll kUnrolled
  for (int step = 0; step < kSteps; ++step) {
    u32 a[Left::kGroups][4];
#pragma unroll
    for (int row = 0; row < Left::kGroups; ++row) left.load(a[row], row, step);
#pragma unroll
    for (int column = 0; column < Right::kGroups; ++column) {
      u32 b[4];
      right.load(b, column, step);
#pragma unroll
      for (int i = 0; i < 2 * Left::kGroups; ++i) {
        const int row = i % Left::kGroups;
        const int half = i / Left::kGroups;
        add_product<Element>(sums(row, column) + 4 * half, a[row], b + 2 * half);
      }
    }
    if constexpr (kUnrolled > 1) do_chores(step);
  }
}

}  // namespace treadle::attention::sm80_backward
