// A region with reductions. A thread keeps running totals for one item, over its share of the steps
// of one part; the threads of an item then combine theirs. If there are several parts, they leave
// their totals in the workspace and a second launch joins them. Nothing is atomic, so every run
// gives the same bits.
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
    item_ = (group * (Program::kConfig.threads >> (high - low)) + own) * kItemWidth;
    for_each_fold([](auto /*access*/, Fold fold, auto& totals) {
#pragma unroll
      for (auto& total : totals) total = empty_total<decltype(+total)>(fold);
    });
  }

  template <int kWidth, int kUnroll>
  __forceinline__ void add_units() {
    if (!has_item()) return;
    constexpr int kStepWidth = kWidth / kItemWidth;
    const Place place = Place::of_kept(nest_, item_);
    const auto locate = [&](Index step) { return place.with_reduced(nest_, step); };
    const auto consume = [&](auto& results, bool is_before_end) {
      for_each_fold([&](auto access, Fold fold, auto& totals) {
        auto& values = results.of(access);
#pragma unroll
        for (int k = 1; k < kStepWidth; ++k) values[0] = combine(fold, values[0], values[k]);
#pragma unroll
        for (int k = 0; k < kItemWidth; ++k) {
          totals[k] = choose(combine(fold, totals[k], values[k]), totals[k], is_before_end);
        }
      });
    };
    const auto steps = static_cast<Index>(nest_.sharing.part_steps);
    const Index start = part_ * steps;
    const Index end = start + tile::lesser(steps, static_cast<Index>(nest_.reduced) - start);
    const Index stride = lanes_ * kStepWidth;
#pragma unroll 1
    for (Index step = start + lane_ * kStepWidth; step < end; step += stride * kUnroll) {
      run_units<Program, kWidth, kUnroll>(nest_, operands_, step, stride, end, locate, consume);
    }
  }

  __forceinline__ void add_parts() {
    if (!has_item()) return;
    for_each_fold([&](auto access, Fold fold, auto& totals) {
#pragma unroll 1
      for (int part = lane_; part < static_cast<int>(nest_.sharing.parts); part += lanes_) {
        totals[0] = combine(fold, totals[0], part_total(access, part, 0));
      }
    });
  }

  /// Every thread of the block takes part.
  __forceinline__ void finish() {
    for_each_fold([&](auto access, Fold fold, auto& totals) {
      gather_in_warp(fold, totals);
      if (nest_.sharing.high_bit > tile::greater(nest_.sharing.low_bit, kWarpBits)) {
        gather_in_block(fold, totals);
      }
      if (lane_ != 0 || !has_item()) return;
#pragma unroll
      for (int k = 0; k < kItemWidth; ++k) {
        if (nest_.sharing.parts > 1 && nest_.pass != Pass::kJoin) {
          part_total(access, part_, k) = totals[k];
        } else {
          store(access, k, totals[k]);
        }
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

  template <class A>
  __forceinline__ auto& part_total(A /*access*/, i64 part, int k) const {
    const i64 slot = A::kConfig.slot;
    auto* const totals = nest_.part_totals + slot * nest_.sharing.parts * nest_.kept;
    return reinterpret_cast<typename A::Value*>(totals)[part * nest_.kept + item_ + k];
  }

  template <class T>
  __forceinline__ void gather_in_warp(Fold fold, T (&totals)[kItemWidth]) const {
#pragma unroll 1
    for (int bit = nest_.sharing.low_bit; bit < tile::lesser(nest_.sharing.high_bit, kWarpBits);
         ++bit) {
#pragma unroll
      for (T& total : totals) total = combine(fold, total, from_partner(total, 1 << bit));
    }
  }

  template <class T>
  __forceinline__ void gather_in_block(Fold fold, T (&totals)[kItemWidth]) const {
    constexpr int kThreads = Program::kConfig.threads;
    T* const own = reinterpret_cast<T*>(tile::shared_memory()) + tile::thread_index();
#pragma unroll
    for (int k = 0; k < kItemWidth; ++k) own[k * kThreads] = totals[k];
    tile::sync_block();
    const int stride = 1 << tile::greater(nest_.sharing.low_bit, kWarpBits);
    const int end = lane_ == 0 ? 1 << nest_.sharing.high_bit : 0;
#pragma unroll 1
    for (int other = stride; other < end; other += stride) {
#pragma unroll
      for (int k = 0; k < kItemWidth; ++k) {
        totals[k] = combine(fold, totals[k], own[k * kThreads + other]);
      }
    }
    tile::sync_block();
  }

  template <class A, class T>
  __forceinline__ void store(A /*access*/, int k, T total) const {
    using Stored = typename A::Stored;
    if constexpr (A::kConfig.fold == Fold::kMean) total /= static_cast<T>(nest_.reduced);
    if constexpr (A::kConfig.fold == Fold::kRootOfSum) total = sqrt(total);
    const auto value = cast<Held<Stored>>(total);
    const Operand& operand = operands_[A::kConfig.operand];
    const Place place = Place::of_kept(nest_, item_).element(nest_, k);
    Pack<Stored, 1>::at(operand.address, place.template offset<A::kConfig>(operand)) =
        Pack<Stored, 1>::of(&value);
  }

  const Nest& nest_;
  const Operand* operands_;
  Index part_;
  /// The first of its kept elements.
  Index item_;
  /// The threads that share the item, and this one's place among them.
  int lanes_, lane_;
  Results<typename Program::Outputs, kItemWidth> totals_;
};

template <class Program>
__forceinline__ void reduce(const Nest& nest, const Operand* operands) {
  constexpr int kWidth = Program::kConfig.width;
  constexpr int kItemWidth = Program::kConfig.columns_are_reduced ? 1 : kWidth;
  for_each_block<Program::kConfig>(nest, [&](typename Position<Program::kConfig>::Index block) {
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
