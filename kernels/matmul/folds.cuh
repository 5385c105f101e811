// The epilogue's reductions, as far as one warp's strip of a tile takes them. Each strip stores its
// totals, and a later kernel joins those, so that no result depends on the order of the tiles.
#pragma once

#include "matmul/parameters.h"
#include "pointwise/unit.cuh"
#include "tile/tile.cuh"

namespace treadle::matmul {

/// `value` folded over the lanes that differ in the bits from `kLow` to below `kHigh`.
template <int kLow, int kHigh>
__forceinline__ float fold_lanes(pointwise::Fold fold, float value) {
#pragma unroll
  for (int mask = kLow; mask < kHigh; mask *= 2) {
    value = pointwise::combine(fold, value, tile::shuffle_xor(value, mask));
  }
  return value;
}

/// Along an axis that is folded, the place of a total counts strips.
template <Config kConfig, class Program>
class StripTotals {
  static constexpr int kWidth = Program::kConfig.width;

  template <class Body>
  static __forceinline__ void for_each_fold(const Body& body) {
    Program::Outputs::for_each([&]<class A>(A access) {
      if constexpr (A::kConfig.fold != pointwise::Fold::kNone) body(access, A::kConfig);
    });
  }

 public:
  explicit __forceinline__ StripTotals(const pointwise::Operand* operands) : operands_(operands) {
    for_each_fold([&](auto /*access*/, pointwise::AccessConfig output) {
      for (auto& of_half : totals_[output.slot]) {
        for (float& total : of_half) total = pointwise::empty_total<float>(output.fold);
      }
    });
  }

  /// The unit starts at the first or second of a thread's two neighbouring columns.
  template <class Results>
  __forceinline__ void add(Results& results, bool counts, int half, int column) {
    for_each_fold([&](auto access, pointwise::AccessConfig output) {
#pragma unroll
      for (int k = 0; k < kWidth; ++k) {
        float& total = totals_[output.slot][kConfig.folds_rows ? 0 : half]
                              [kConfig.folds_columns ? 0 : column + k];
        const float value = results.of(access)[k];
        total = pointwise::combine(output.fold, total,
                                   counts ? value : pointwise::empty_total<float>(output.fold));
      }
    });
  }

  /// Stores the totals of a thread's row or column, and starts them anew. All lanes take part.
  template <class Place>
  __forceinline__ void store(int half, int column, const Place& place, bool exists) {
    constexpr int kLow = kConfig.folds_columns ? 1 : 4;
    constexpr int kHigh = kConfig.folds_rows ? 32 : 4;
    for_each_fold([&]<class A>(A /*access*/, pointwise::AccessConfig output) {
      float& total = totals_[output.slot][half][column];
      const float folded = fold_lanes<kLow, kHigh>(output.fold, total);
      const pointwise::Operand& operand = operands_[output.operand];
      if (exists && (tile::thread_index() & (kHigh - kLow)) == 0) {
        static_cast<float*>(operand.address)[place.template offset<A::kConfig>(operand)] = folded;
      }
      total = pointwise::empty_total<float>(output.fold);
    });
  }

 private:
  const pointwise::Operand* operands_;
  /// By output, half and column.
  float totals_[8][2][2];
};

}  // namespace treadle::matmul
