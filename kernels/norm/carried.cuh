// What a block adds up over all its rows: the gradient of a scale, or an amax.
#pragma once

#include "norm/totals.cuh"

namespace treadle::norm {

template <class Program, Config kConfig>
class Carried {
 public:
  __forceinline__ Carried() {
    for_each([](auto /*access*/, Fold fold, int /*unit*/, auto& totals) {
#pragma unroll
      for (auto& total : totals) total = pointwise::empty_total<decltype(+total)>(fold);
    });
  }

  template <class Results>
  __forceinline__ void add(Results& results, int unit, bool is_in_row) {
    for_each_output([&](auto access, Fold fold) {
      const auto& values = results.of(access);
      auto& totals = units_[unit % kUnits].of(access);
      if constexpr (kConfig.carries_scalars) {
        totals[0] = with_unit(fold, totals[0], values, is_in_row);
      } else {
#pragma unroll
        for (int k = 0; k < kWidth; ++k) totals[k] = accumulate(fold, totals[k], values[k]);
      }
    });
  }

  /// Combines the teams' totals in the shared memory that the ring had, and writes the block's
  /// share. Every thread of the block takes part.
  __forceinline__ void store(const Operand* operands, int columns) {
    constexpr int kLanes = kConfig.carries_scalars ? 1 : kConfig.lanes;
    constexpr int kCopies = kConfig.threads / tile::greater(kLanes, 32);
    const int thread = tile::thread_index();
    const int count = kConfig.carries_scalars ? 1 : columns;
    for_each([&]<class A, class T>(A, Fold fold, int unit, T(&totals)[kWidth]) {
      T* const shared = reinterpret_cast<T*>(tile::shared_memory() + kExchangeBytes);
      tile::sync_block();
#pragma unroll
      for (int k = 0; k < kWidth; ++k) {
        shared[thread * kWidth + k] = across_lanes<kLanes, 32>(fold, totals[k]);
      }
      tile::sync_block();
      T* const share = static_cast<T*>(operands[A::kConfig.operand].address) +
                       tile::i64{tile::block_index()} * count + unit * kLanes * kWidth;
      const int end = tile::lesser(kLanes * kWidth, count - unit * kLanes * kWidth);
#pragma unroll 1
      for (int column = thread; column < end; column += kConfig.threads) {
        T total = shared[column];
#pragma unroll
        for (int copy = 1; copy < kCopies; ++copy) {
          total =
              accumulate(fold, total, shared[copy * (kConfig.threads / kCopies) * kWidth + column]);
        }
        share[column] = total;
      }
    });
  }

 private:
  static constexpr int kUnits = kConfig.carries_scalars ? 1 : kConfig.units;
  static constexpr int kWidth = kConfig.carries_scalars ? 1 : Program::kConfig.width;

  template <class Body>
  static __forceinline__ void for_each_output(const Body& body) {
    Program::Outputs::for_each([&]<class A>(A access) {
      if constexpr (A::kConfig.slot >= kConfig.totals && A::kConfig.fold != Fold::kNone) {
        body(access, A::kConfig.fold);
      }
    });
  }

  template <class Body>
  __forceinline__ void for_each(const Body& body) {
    for_each_output([&](auto access, Fold fold) {
#pragma unroll
      for (int unit = 0; unit < kUnits; ++unit) body(access, fold, unit, units_[unit].of(access));
    });
  }

  pointwise::Results<typename Program::Outputs, kWidth> units_[kUnits];
};

}  // namespace treadle::norm
