// A region with reductions. A thread keeps running totals for one item, over its share of the steps
// of one part; the threads of an item then combine theirs. If there are several parts, they leave
// their totals in the workspace and a second launch joins them. Nothing is atomic, so every run
// gives the same bits.
//
// The parts take turns with short runs of steps, from the last to the first. So the grid starts on
// what the kernel before it left in L2, and leaves there what the next one starts on.
//
// Shared memory: 8 bytes for each thread and each element of an item.
#pragma once

#include "pointwise/unit.cuh"

namespace treadle::pointwise {

template <class T>
__forceinline__ T from_partner(T value, int mask) {
  if constexpr (sizeof(T) == 4) {
    return tile::shuffle_xor(value, mask);
  } else {
    const u64 bits = to_bits<T>(value);
    const u64 high = tile::shuffle_xor(static_cast<u32>(bits >> 32), mask);
    return from_bits<T>(high << 32 | tile::shuffle_xor(static_cast<u32>(bits), mask));
  }
}

/// `combine`, in one instruction for the extremes of floats.
template <class T>
__forceinline__ T accumulate(Fold fold, T a, T b) {
  if constexpr (kSameType<T, float>) {
    if (fold == Fold::kMax || fold == Fold::kMaxFromZero) return tile::maximum_or_nan(a, b);
    if (fold == Fold::kMin) return -tile::maximum_or_nan(-a, -b);
  }
  return combine(fold, a, b);
}

/// One thread's part in a block. An item has `kItemWidth` kept elements.
template <class Program, int kItemWidth>
class Reducer {
 public:
  using Place = Position<Program::kConfig>;
  using Index = typename Place::Index;

  __forceinline__ Reducer(const Nest& nest, const Operand* operands, Index block)
      : nest_(nest), operands_(operands), part_(quotient(block, nest.sharing.groups)) {
    const int thread = tile::thread_index();
    const int low = nest.sharing.low_bit;
    const int high = nest.sharing.high_bit;
    lanes_ = 1 << (high - low);
    lane_ = thread >> low & (lanes_ - 1);
    const Index group = block - part_ * static_cast<Index>(nest.sharing.groups.size);
    const int own = (thread >> high << low) + (thread & ((1 << low) - 1));
    in_block_ = (Program::kConfig.threads >> (high - low)) * kItemWidth;
    first_ = group * in_block_;
    item_ = first_ + own * kItemWidth;
    for_each_fold([](auto /*access*/, Fold fold, auto& totals) {
#pragma unroll
      for (auto& total : totals) total = empty_total<decltype(+total)>(fold);
    });
  }

  template <int kWidth, int kUnroll>
  __forceinline__ void add_units() {
    if (!has_item()) return;
    const Place place = Place::of_kept(nest_, item_);
    const auto steps = static_cast<Index>(nest_.reduced);
    if constexpr (Program::kConfig.has_ragged_rows && kWidth > 1) {
      const Index head = tile::lesser<Index>(-start_of(place) & (kWidth - 1), steps);
      const Index body = (steps - head) & -kWidth;
      add_steps<kWidth, kUnroll>(place, head, body);
      const auto locate = [&](Index i) {
        return place.with_reduced(nest_, i < head ? i : i + body);
      };
      const Index edges = part_ == 0 ? steps - body : 0;
#pragma unroll 1
      for (Index i = lane_; i < edges; i += lanes_) {
        run_units<Program, 1, 1, Index>(nest_, operands_, i, 0, edges, locate, adder<1>());
      }
    } else {
      add_steps<kWidth, kUnroll>(place, 0, steps);
    }
  }

  __forceinline__ void add_parts() {
    if (!has_item()) return;
#pragma unroll 1
    for (int part = lane_; part < static_cast<int>(nest_.sharing.parts); part += lanes_) {
      for_each_fold([&](auto access, Fold fold, auto& totals) {
        totals[0] = accumulate(fold, totals[0], part_total(access, part, item_));
      });
    }
  }

  /// Every thread of the block takes part.
  __forceinline__ void finish() {
    for_each_fold([&](auto access, Fold fold, auto& totals) {
      gather_in_warp(fold, totals);
      if (kItemWidth > 1 ||
          nest_.sharing.high_bit > tile::greater(nest_.sharing.low_bit, kWarpBits)) {
        gather_in_block(access, fold, totals);
      } else if (lane_ == 0 && has_item()) {
        store(access, item_, totals[0]);
      }
    });
  }

 private:
  static constexpr int kWarpBits = 5;

  [[nodiscard]] __forceinline__ bool has_item() const {
    return item_ < static_cast<Index>(nest_.kept);
  }

  template <class Body>
  __forceinline__ void for_each_fold(const Body& body) {
    Program::Outputs::for_each([&](auto access) {
      constexpr Fold kFold = decltype(access)::kConfig.fold;
      if constexpr (kFold != Fold::kNone) body(access, kFold, totals_.of(access));
    });
  }

  /// Does `count` steps from `first` on, which fill whole units.
  template <int kWidth, int kUnroll>
  __forceinline__ void add_steps(const Place& place, Index first, Index count) {
    constexpr int kStepWidth = kWidth / kItemWidth;
    const Index stride = lanes_ * kStepWidth;
    const Index leap = static_cast<Index>(nest_.sharing.parts) * stride * kUnroll;
    // A negated step rises to 0, so it cannot overflow.
    const auto locate = [&](Index negated) { return place.with_reduced(nest_, first - negated); };
    Index negated = part_ * stride * kUnroll + (lane_ + 1) * kStepWidth - count;
    // Only the last round pays for masks, and an item's lanes agree on which that is.
    const Index to_last_unit = kUnroll > 1 ? stride * kUnroll - (lane_ + 1) * kStepWidth : 0;
#pragma unroll 1
    for (; negated + to_last_unit <= 0; negated += leap) {
      run_units<Program, kWidth, kUnroll, Index, true>(nest_, operands_, negated, stride, 1, locate,
                                                       adder<kStepWidth>());
    }
    if constexpr (kUnroll > 1) {
      run_units<Program, kWidth, kUnroll, Index>(nest_, operands_, negated, stride, 1, locate,
                                                 adder<kStepWidth>());
    }
  }

  template <int kStepWidth>
  __forceinline__ auto adder() {
    return [this](auto& results, bool is_before_end) {
      for_each_fold([&](auto access, Fold fold, auto& totals) {
        auto& values = results.of(access);
#pragma unroll
        for (int k = 1; k < kStepWidth; ++k) values[0] = accumulate(fold, values[0], values[k]);
#pragma unroll
        for (int k = 0; k < kItemWidth; ++k) {
          totals[k] = choose(accumulate(fold, totals[k], values[k]), totals[k], is_before_end);
        }
      });
    };
  }

  /// The offset of a row's start, in which all vectors agree modulo the width.
  [[nodiscard]] __forceinline__ Index start_of(const Place& row) const {
    Index start = 0;
    const auto look = [&]<class A>(A) {
      if constexpr (A::kConfig.pattern == Pattern::kVector) {
        start = row.template offset<A::kConfig>(operands_[A::kConfig.operand]);
      }
    };
    Program::Inputs::for_each(look);
    Program::Outputs::for_each(look);
    return start;
  }

  template <class A>
  __forceinline__ auto& part_total(A /*access*/, i64 part, Index element) const {
    const i64 slot = A::kConfig.slot;
    auto* const totals = nest_.part_totals + slot * nest_.sharing.parts * nest_.kept;
    return reinterpret_cast<typename A::Value*>(totals)[part * nest_.kept + element];
  }

  template <class T>
  __forceinline__ void gather_in_warp(Fold fold, T (&totals)[kItemWidth]) const {
#pragma unroll 1
    for (int bit = nest_.sharing.low_bit; bit < tile::lesser(nest_.sharing.high_bit, kWarpBits);
         ++bit) {
#pragma unroll
      for (T& total : totals) total = accumulate(fold, total, from_partner(total, 1 << bit));
    }
  }

  /// Each thread gathers and stores single elements, whichever item they are of.
  template <class A, class T>
  __forceinline__ void gather_in_block(A access, Fold fold, const T (&totals)[kItemWidth]) const {
    T* const shared = reinterpret_cast<T*>(tile::shared_memory());
#pragma unroll
    for (int k = 0; k < kItemWidth; ++k) shared[tile::thread_index() * kItemWidth + k] = totals[k];
    tile::sync_block();
    const int low = nest_.sharing.low_bit;
    const int run = kItemWidth << low;
    const int stride = kItemWidth << tile::greater(low, kWarpBits);
    const int count = tile::lesser<Index>(in_block_, static_cast<Index>(nest_.kept) - first_);
#pragma unroll 1
    for (int i = tile::thread_index(); i < count; i += Program::kConfig.threads) {
      const T* const copies = shared + (i & -run) * lanes_ + (i & (run - 1));
      T total = copies[0];
#pragma unroll 1
      for (int other = stride; other < run * lanes_; other += stride) {
        total = accumulate(fold, total, copies[other]);
      }
      store(access, first_ + i, total);
    }
    tile::sync_block();
  }

  template <class A, class T>
  __forceinline__ void store(A access, Index element, T total) const {
    using Stored = typename A::Stored;
    if (nest_.sharing.parts > 1 && nest_.pass != Pass::kJoin) {
      part_total(access, part_, element) = total;
      return;
    }
    if constexpr (A::kConfig.fold == Fold::kMean) total /= static_cast<T>(nest_.reduced);
    if constexpr (A::kConfig.fold == Fold::kRootOfSum) total = sqrt(total);
    const auto value = cast<Held<Stored>>(total);
    const Operand& operand = operands_[A::kConfig.operand];
    const Place place = Place::of_kept(nest_, element);
    Pack<Stored, 1>::at(operand.address, place.template offset<A::kConfig>(operand)) =
        Pack<Stored, 1>::of(&value);
  }

  const Nest& nest_;
  const Operand* operands_;
  Index part_;
  /// The first kept element of the block, and of the item.
  Index first_, item_;
  /// The block's kept elements.
  int in_block_;
  /// The threads that share the item, and this one's place among them.
  int lanes_, lane_;
  Results<typename Program::Outputs, kItemWidth> totals_;
};

template <class Program>
__forceinline__ void reduce(const Nest& nest, const Operand* operands) {
  constexpr int kWidth = Program::kConfig.width;
  constexpr int kItemWidth = Program::kConfig.columns_are_reduced ? 1 : kWidth;
  using Index = typename Position<Program::kConfig>::Index;
  tile::wait_for_previous_grid();
  if (nest.sharing.parts > 1 && nest.pass != Pass::kJoin) tile::allow_next_grid();
  for_each_block<Program::kConfig>(nest, [&](Index turn) {
    const Index block = static_cast<Index>(nest.blocks) - 1 - turn;
    if (nest.pass == Pass::kUnits) {
      Reducer<Program, kItemWidth> reducer(nest, operands, block);
      reducer.template add_units<kWidth, Program::kConfig.unroll>();
      reducer.finish();
      return;
    }
    Reducer<Program, 1> reducer(nest, operands, block);
    if (nest.pass == Pass::kJoin) {
      reducer.add_parts();
    } else if constexpr (kWidth > 1) {
      reducer.template add_units<1, 1>();
    }
    reducer.finish();
  });
}

}  // namespace treadle::pointwise
