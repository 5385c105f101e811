// Combines what the threads of a block, and then the parts of a strip, have added up. Thread i ends
// with the totals of the strip's row i, and works out what that row's elements have in common.
#pragma once

#include "norm/totals.cuh"

namespace treadle::norm {

/// Whether an access changes from step to step.
template <class Program, class A>
inline constexpr bool kMoves = A::kConfig.loop_mask >> Program::kConfig.kept_loops != 0;

/// Loads the inputs that do not. The compiler drops those that the caller does not use.
template <class Program, int kWidth, class Place>
__forceinline__ auto load_held(const Nest& nest, const Operand* operands, const Place& place) {
  pointwise::Unit<Program, kWidth> unit = {};
  Program::Inputs::for_each([&]<class A>(A) {
    if constexpr (!kMoves<Program, A>) {
      static_cast<pointwise::Input<A, kWidth>&>(unit).load(nest, operands, place);
    }
  });
  return unit;
}

/// Every thread of the block takes part in each function.
template <class Program, StripConfig kConfig>
class StripTotals {
 public:
  static constexpr int kItemWidth = item_width(Program::kConfig);
  template <int kCount>
  using Values = pointwise::Results<typename Program::Outputs, kCount>;

  __forceinline__ StripTotals(const Nest& nest, const Operand* operands, int strip, int part)
      : nest_(nest), operands_(operands), strip_(strip), part_(part) {
    const Index row = Index{strip} * kRows + tile::thread_index();
    has_row_ = tile::thread_index() < kRows && row < static_cast<Index>(nest.kept);
    row_ = Place::of_kept(nest, has_row_ ? row : 0);
    inputs_ = load_held<Program, 1>(nest, operands, row_);
  }

  template <class Body>
  static __forceinline__ void for_each(const Body& body) {
    Program::Outputs::for_each([&]<class A>(A access) {
      if constexpr (A::kConfig.slot < kConfig.totals) body(access, A::kConfig.fold);
    });
  }

  template <int kCount>
  static __forceinline__ Values<kCount> empty() {
    Values<kCount> values;
    for_each([&](auto access, Fold fold) {
#pragma unroll
      for (auto& total : values.of(access)) total = pointwise::empty_total<decltype(+total)>(fold);
    });
    return values;
  }

  /// Every result of the expression, given the totals and the rows' values. The compiler drops what
  /// the caller does not use, so either may hold anything.
  template <class Unit, int kCount>
  static __forceinline__ auto apply(const Unit& unit, const Values<kCount>& values) {
    return unit.apply([&]<class Slot>(Slot slot, int k) {
      constexpr int kValue = Slot::kValue - kConfig.first_value_input;
      if constexpr (Slot::kValue < kConfig.totals) {
        return values.value(slot, k % kCount);
      } else if constexpr (kValue >= 0) {
        return values.value(pointwise::Slot<kConfig.first_value_output + kValue>{}, k % kCount);
      } else {
        return 0.0F;
      }
    });
  }

  __forceinline__ void add_threads(Values<kItemWidth> values) {
    across_block<kConfig.across>(values);
  }

  __forceinline__ void store_share() {
    if (tile::thread_index() >= kRows) return;
    for_each([&](auto access, Fold /*fold*/) {
      share(access, part_, tile::thread_index()) = totals_.of(access)[0];
    });
  }

  __forceinline__ void add_shares() {
    constexpr int kStride = kConfig.threads / kRows;
    constexpr int kAtOnce = tile::ceil_div(kSharesAtOnce / kConfig.threads, kConfig.totals);
    const unsigned thread = tile::thread_index();
    const auto parts = static_cast<int>(nest_.sharing.parts);
    Values<1> values = empty<1>();
#pragma unroll 1
    for (int first = thread / kRows; first < parts; first += kAtOnce * kStride) {
      Values<kAtOnce> shares;
      for_each([&](auto access, Fold /*fold*/) {
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) {
          const int part = tile::lesser(first + i * kStride, parts - 1);
          shares.of(access)[i] = share(access, part, thread % kRows);
        }
      });
      for_each([&](auto access, Fold fold) {
        auto& total = values.of(access)[0];
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) {
          total = pointwise::choose(accumulate(fold, total, shares.of(access)[i]), total,
                                    first + i * kStride < parts);
        }
      });
    }
    across_block<kRows>(values);
  }

  /// Stores the outputs that have one element for each row, and returns the values of the rows of
  /// this thread's item.
  __forceinline__ Values<kItemWidth> finish() {
    if (has_row_) finish_row();
    tile::sync_block();
    const int first = tile::thread_index() % static_cast<unsigned>(kConfig.across) * kItemWidth;
    Values<kItemWidth> values = {};
    Program::Outputs::for_each([&]<class A>(A access) {
      if constexpr (A::kConfig.slot >= kConfig.first_value_output) {
#pragma unroll
        for (int k = 0; k < kItemWidth; ++k) values.of(access)[k] = by_row(access)[first + k];
      }
    });
    return values;
  }

 private:
  using Place = pointwise::Position<Program::kConfig>;
  using Index = typename Place::Index;
  static constexpr int kRows = kConfig.across * kItemWidth;

  template <class A>
  static __forceinline__ auto* by_warp(A /*access*/) {
    constexpr int kOffset = scratch_offset(kConfig, kRows, 0) / kConfig.totals * A::kConfig.slot;
    return reinterpret_cast<typename A::Value*>(tile::shared_memory() + kOffset);
  }

  template <class A>
  static __forceinline__ auto* by_row(A /*access*/) {
    constexpr int kValue = A::kConfig.slot - kConfig.first_value_output;
    return reinterpret_cast<typename A::Value*>(tile::shared_memory() +
                                                scratch_offset(kConfig, kRows, kValue));
  }

  template <class A>
  [[nodiscard]] __forceinline__ auto& share(A /*access*/, int part, int row) const {
    const auto parts = static_cast<int>(nest_.sharing.parts);
    auto* const shares = nest_.part_totals + A::kConfig.slot * nest_.blocks * kRows;
    return reinterpret_cast<typename A::Value*>(shares)[(strip_ * parts + part) * kRows + row];
  }

  __forceinline__ void finish_row() {
    for_each([&]<class A>(A access, Fold /*fold*/) {
      auto& total = totals_.of(access)[0];
      if constexpr (A::kConfig.fold == Fold::kMean)
        total /= static_cast<typename A::Value>(nest_.reduced);
      if constexpr (A::kConfig.fold == Fold::kRootOfSum) total = pointwise::sqrt(total);
    });
    auto results = apply(inputs_, totals_);
    Program::Outputs::for_each([&]<class A>(A access) {
      if constexpr (A::kConfig.slot >= kConfig.first_value_output) {
        by_row(access)[tile::thread_index()] = results.of(access)[0];
      } else if constexpr (!kMoves<Program, A>) {
        if (part_ == 0)
          static_cast<pointwise::Output<A, 1>&>(results).store(nest_, operands_, row_);
      }
    });
  }

  /// Partners swap halves of their values, so each round has half as many to shuffle.
  template <int kMask, int kCount, class T>
  static __forceinline__ void across_warp(Fold fold, T* values, T* destination) {
    if constexpr (kMask >= 32 || kCount == 1) {
#pragma unroll
      for (int k = 0; k < kCount; ++k) destination[k] = across_lanes<kMask, 32>(fold, values[k]);
    } else {
      constexpr int kHalf = kCount / 2;
      const bool is_upper = (tile::thread_index() & kMask) != 0;
#pragma unroll
      for (int k = 0; k < kHalf; ++k) {
        const T low = values[k];
        const T high = values[k + kHalf];
        values[k] = accumulate(fold, is_upper ? high : low,
                               pointwise::from_partner(is_upper ? low : high, kMask));
      }
      across_warp<2 * kMask, kHalf>(fold, values, destination + (is_upper ? kHalf : 0));
    }
  }

  /// Threads that are `kAcross` apart have values of the same rows.
  template <int kAcross>
  __forceinline__ void across_block(Values<kRows / kAcross>& values) {
    constexpr int kCount = kRows / kAcross;
    constexpr unsigned kInCopy = tile::greater(kAcross, 32);
    const unsigned thread = tile::thread_index();
    for_each([&](auto access, Fold fold) {
      across_warp<kAcross, kCount>(
          fold, values.of(access),
          by_warp(access) + thread / kInCopy * kRows + thread % kAcross * kCount);
    });
    tile::sync_block();
    if (thread >= kRows) return;
    for_each([&](auto access, Fold fold) {
      auto& total = totals_.of(access)[0];
      total = by_warp(access)[thread];
#pragma unroll
      for (unsigned copy = 1; copy < kConfig.threads / kInCopy; ++copy) {
        total = accumulate(fold, total, by_warp(access)[copy * kRows + thread]);
      }
    });
  }

  const Nest& nest_;
  const Operand* operands_;
  int strip_, part_;
  bool has_row_;
  Place row_;
  pointwise::Unit<Program, 1> inputs_;
  Values<1> totals_ = {};
};

}  // namespace treadle::norm
