// What a team adds up along its row.
#pragma once

#include "norm/row.cuh"
#include "pointwise/reduce.cuh"

namespace treadle::norm {

/// Combines the values of the lanes of a warp whose indices differ in the bits from `kLow` to below
/// `kHigh`, which are powers of two.
template <int kLow, int kHigh, class T>
__forceinline__ T across_lanes(Fold fold, T value) {
#pragma unroll
  for (int mask = kLow; mask < kHigh; mask *= 2) {
    value = accumulate(fold, value, pointwise::from_partner(value, mask));
  }
  return value;
}

/// `total` with all the values of a unit, if the unit counts.
template <class T, int kWidth>
__forceinline__ T with_unit(Fold fold, T total, const T (&values)[kWidth], bool counts) {
  T sum = total;
#pragma unroll
  for (const T value : values) sum = accumulate(fold, sum, value);
  return counts ? sum : total;
}

template <class Program, Config kConfig>
class Totals : public pointwise::Results<typename Program::Outputs, 1> {
 public:
  /// Rows take turns with the two halves of the exchange, so one barrier a stage is enough.
  template <int kStage = 0, class Place>
  __forceinline__ void gather(Row<Program, kConfig>& row, const Place& place, int turn,
                              int columns) {
    for_each<kStage>([](auto /*access*/, Fold fold, auto& total) {
      total = pointwise::empty_total<decltype(+total)>(fold);
    });
#pragma unroll
    for (int unit = 0; unit < kConfig.units; ++unit) {
      auto results = row.evaluate(place, unit, *this);
      for_each<kStage>([&](auto access, Fold fold, auto& total) {
        total = with_unit(fold, total, results.of(access), row.has(unit));
      });
    }
    for_each<kStage>([](auto /*access*/, Fold fold, auto& total) {
      total = across_lanes<1, tile::lesser(kConfig.lanes, 32)>(fold, total);
    });
    if constexpr (kConfig.lanes > 32) across_warps<kStage>(turn);
    for_each<kStage>([&]<class A, class T>(A, Fold /*fold*/, T& total) {
      if constexpr (A::kConfig.fold == Fold::kMean) total /= static_cast<T>(columns);
      if constexpr (A::kConfig.fold == Fold::kRootOfSum) total = pointwise::sqrt(total);
    });
    if constexpr (kStage < kConfig.stage_of[kConfig.totals - 1]) {
      gather<kStage + 1>(row, place, turn, columns);
    }
  }

 private:
  template <int kStage, class Body>
  __forceinline__ void for_each(const Body& body) {
    Program::Outputs::for_each([&]<class A>(A access) {
      if constexpr (A::kConfig.slot < kConfig.totals) {
        if constexpr (kConfig.stage_of[A::kConfig.slot] == kStage) {
          body(access, A::kConfig.fold, this->of(access)[0]);
        }
      }
    });
  }

  template <int kStage>
  __forceinline__ void across_warps(int turn) {
    constexpr int kWarps = kConfig.lanes / 32;
    const unsigned thread = tile::thread_index();
    const int team = kConfig.lanes == kConfig.threads ? 0 : thread / kConfig.lanes;
    const auto by_warp = [turn]<class A>(A) {
      const int offset = (turn * kMostTotals + A::kConfig.slot) * 32 * 8;
      return reinterpret_cast<typename A::Value*>(tile::shared_memory() + offset);
    };
    for_each<kStage>([&](auto access, Fold /*fold*/, auto& total) {
      if (thread % 32 == 0) by_warp(access)[thread / 32] = total;
    });
    if constexpr (kConfig.lanes == kConfig.threads) {
      tile::sync_block();
    } else {
      tile::named_barrier_sync(1 + team, kConfig.lanes);
    }
    for_each<kStage>([&](auto access, Fold fold, auto& total) {
      const auto* const values = by_warp(access) + team * kWarps;
      total = values[0];
#pragma unroll
      for (int warp = 1; warp < kWarps; ++warp) total = accumulate(fold, total, values[warp]);
    });
  }
};

}  // namespace treadle::norm
