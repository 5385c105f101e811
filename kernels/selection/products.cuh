// A warpgroup's products of 64 rows. The engine sm80 defines TREADLE_BY_WARPS, as the number of
// stages that selected attention's backward pass has room for.
#pragma once

#include "selection/rows.cuh"

#ifdef TREADLE_BY_WARPS
#include "selection/warp_products.cuh"
#endif

namespace treadle::selection {

#ifdef TREADLE_BY_WARPS

constexpr bool by_warps() { return true; }
constexpr int backward_stages() { return TREADLE_BY_WARPS; }

#else

constexpr bool by_warps() { return false; }
constexpr int backward_stages() { return 2; }

/// The products are those of tile.cuh, and are called from within `run`.
template <class Element>
struct Multiplier {
  template <class Issue, class... Tiles>
  static __forceinline__ void run(const Issue& issue, Tiles&... tiles) {
    multiply(issue, tiles...);
  }

  template <class Left, class Right>
  static __forceinline__ void transposed(tile::Accumulator<kTileRows>& d, const Left& a, Right b) {
    tile::multiply_transposed<kTileRows>(d, a, b);
  }

  template <class Sums, class Left, class Right>
  static __forceinline__ void accumulate(Sums& d, const Left& a, Right b, bool adds = true) {
    tile::multiply_accumulate<kTileRows>(d, a, b, adds);
  }

  template <class Square>
  static __forceinline__ void along_rows(tile::Accumulator<kTileRows>& d, Square a, Square b) {
    tile::multiply_along_rows(d, a, b, false);
  }

  /// Each warp writes its rows, for a later product to read.
  template <class Square>
  static __forceinline__ void store(Square to, const tile::RegisterTile<Element, kTileRows>& from) {
    tile::store(to, tile::thread_index() / 32 * 16, from);
    tile::fence_async_shared();
  }
};

#endif

}  // namespace treadle::selection
