// The Multiplier of products.cuh for the engine sm80: each warp multiplies its 16 rows by mma.sync.
#pragma once

#include "attention_sm80/backward_products.cuh"
#include "selection/rows.cuh"

namespace treadle::selection {

template <class Element>
struct WarpMultiplier {
  template <class Issue, class... Tiles>
  static __forceinline__ void run(const Issue& issue, Tiles&... /*tiles*/) {
    issue();
  }

  template <int kColumns, class Left, int kDepth>
  static __forceinline__ void transposed(tile::Accumulator<kColumns>& d, const Left& a,
                                         tile::SharedTile<Element, kColumns, kDepth> b) {
    d = {};
    add_transposed(d, a, b);
  }

  /// With an odd number of eights, it also reads the eight rows that follow `b`.
  template <int kColumns, class Left, int kDepth>
  static __forceinline__ void add_transposed(tile::Accumulator<kColumns>& d, const Left& a,
                                             tile::SharedTile<Element, kColumns, kDepth> b) {
    tile::Accumulator<tile::round_up(kColumns, 16)> whole = {};
#pragma unroll
    for (int i = 0; i < d.kCount; ++i) whole.values[i] = d.values[i];
    by_warp<kDepth>(whole, left(a), Operand<Side::kRight, Over::kColumns, whole.kCount / 8>(b, 0));
#pragma unroll
    for (int i = 0; i < d.kCount; ++i) d.values[i] = whole.values[i];
  }

  template <int kColumns>
  static __forceinline__ void accumulate(tile::Accumulator<kColumns>& d,
                                         const tile::RegisterTile<Element, kTileRows>& a,
                                         tile::SharedTile<Element, kTileRows, kColumns> b,
                                         bool adds = true) {
    if (!adds) d = {};
    by_warp<kTileRows>(d, left(a), Operand<Side::kRight, Over::kRows, kColumns / 16>(b, 0));
  }

  template <class Square>
  static __forceinline__ void along_rows(tile::Accumulator<kTileRows>& d, Square a, Square b) {
    d = {};
    by_warp<kTileRows>(d, Operand<Side::kLeft, Over::kRows, 1>(a, first_row()),
                       Operand<Side::kRight, Over::kRows, kTileRows / 16>(b, 0));
  }

  /// Each warp writes its rows, for a later product to read.
  template <class Square>
  static __forceinline__ void store(Square to, const tile::RegisterTile<Element, kTileRows>& from) {
#pragma unroll
    for (int i = 0; i < from.kCount; ++i) {
      tile::shared_object<u32>(to.chunk(held_row(i % 2), i / 2 * 8) + 2 * held_column()) =
          from.values[i];
    }
  }

 private:
  using Side = attention::sm80_backward::Side;
  using Over = attention::sm80_backward::Over;
  /// Tiles count their columns in 16 bits.
  template <Side kSide, Over kOver, int kCount>
  using Operand = attention::sm80_backward::Operand<tile::u16, kSide, kOver, kCount>;

  static __forceinline__ u32 first_row() { return held_row(0) & 48; }

  template <int kDepth>
  static __forceinline__ auto left(tile::SharedTile<Element, kTileRows, kDepth> a) {
    return Operand<Side::kLeft, Over::kColumns, 1>(a, first_row());
  }
  template <int kDepth>
  static __forceinline__ auto left(const tile::RegisterTile<Element, kDepth>& a) {
    return attention::sm80_backward::HeldOperand{a.values};
  }

  template <int kDepth, int kColumns, class Left, class Right>
  static __forceinline__ void by_warp(tile::Accumulator<kColumns>& d, const Left& a,
                                      const Right& b) {
    attention::sm80_backward::multiply<Element, kDepth>(a, b,
                                                        attention::sm80_backward::squares_of(d));
  }
};

#ifdef TREADLE_BY_WARPS
template <class Element>
using Multiplier = WarpMultiplier<Element>;
#endif

}  // namespace treadle::selection
