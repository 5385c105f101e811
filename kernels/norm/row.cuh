// One thread's units of a row: where their inputs wait, and the expression on them.
#pragma once

#include "norm/parameters.h"
#include "norm/staging.cuh"

namespace treadle::norm {

using pointwise::Fold;
using pointwise::Nest;
using pointwise::Pattern;
using tile::u8;

template <class Program, Config kConfig>
class Row {
 public:
  using Place = pointwise::Position<Program::kConfig>;
  using Index = typename Place::Index;
  static constexpr int kWidth = Program::kConfig.width;

  __forceinline__ Row(const Nest& nest, const Operand* operands, int lane)
      : nest_(nest), operands_(operands), lane_(lane) {}

  [[nodiscard]] __forceinline__ bool has(int unit) const {
    return unit + 1 < kConfig.units || column(unit) < static_cast<int>(nest_.reduced);
  }

  /// A unit past the end repeats the row's first columns, so that no load needs a branch.
  [[nodiscard]] __forceinline__ Place locate(Place row, int unit) const {
    row.at[Place::kColumns] = has(unit) ? column(unit) : 0;
    return row;
  }

  __forceinline__ void load_fixed(const Place& row) { load<kConfig.fixed_inputs>(row); }

  __forceinline__ void load_direct(const Place& row) {
    load<~(kConfig.fixed_inputs | kConfig.late_inputs | kConfig.staged_inputs)>(row);
  }

  /// Brings the late inputs into L2. Rows would otherwise wait for memory once for each unit.
  __forceinline__ void prefetch_late(const Place& row) const {
    for_each<kConfig.late_inputs>([&]<class A>(A) {
      if constexpr (A::kConfig.pattern == Pattern::kVector && !pointwise::kIsBits<A>) {
#pragma unroll
        for (int unit = 0; unit < kConfig.units; ++unit) tile::prefetch(&source<A>(row, unit));
      }
    });
  }

  /// Starts the copies of one unit. Each thread reads back what it copied itself, except that one
  /// lane copies a uniform element for its warp: lanes that copy the same address take turns.
  __forceinline__ void stage(const Place& row, int unit, int slot) const {
    for_each<kConfig.staged_inputs>([&]<class A>(A) {
      if (is_uniform<A>() ? unit > 0 || lane_ % 32 != 0 : !has(unit)) return;
      start_copy<A>(staged<A>(unit, slot), operands_, locate(row, unit));
    });
  }

  /// Once the slot's copies have landed. The whole warp takes part.
  __forceinline__ void enter(int slot) {
    slot_ = slot;
    if constexpr (kConfig.staged_inputs != 0) tile::sync_warp();
    for_each<kConfig.staged_inputs>([&]<class A>(A) {
      if constexpr (is_uniform<A>()) input<A>(units_[0]).pack() = staged<A>(0, slot);
    });
    if constexpr (kConfig.staged_inputs != 0) tile::sync_warp();
    // Keeps the compiler from unpacking them before the loop, into twice the registers.
    if constexpr (kConfig.is_persistent) {
      for_each<kConfig.fixed_inputs>([&]<class A>(A) {
        if constexpr (sizeof(typename A::Stored) < 4 && sizeof(Elements<A>) >= 4) {
#pragma unroll
          for (Unit& unit : units_) {
#pragma unroll
            for (auto& word : input<A>(unit).pack().words) tile::make_opaque(word);
          }
        }
      });
    }
  }

  /// Every result of the expression. The compiler drops what the caller does not use, so that the
  /// totals of later stages may hold anything.
  template <class Totals>
  [[nodiscard]] __forceinline__ auto evaluate(const Place& row, int index, const Totals& totals) {
    Unit unit = units_[index];
    Program::Inputs::for_each([&]<class A>(A) {
      if constexpr (is_uniform<A>()) {
        input<A>(unit) = input<A>(units_[0]);
      } else if constexpr (is_among<A>(kConfig.staged_inputs)) {
        input<A>(unit).pack() = copied<A>(staged<A>(index, slot_), operands_, locate(row, index));
      } else if constexpr (is_among<A>(kConfig.late_inputs)) {
        input<A>(unit).load(nest_, operands_, locate(row, index));
      }
    });
    return unit.apply([&]<class Slot>(Slot slot, int /*k*/) {
      if constexpr (Slot::kValue < kConfig.totals) {
        return totals.value(slot, 0);
      } else {
        return 0.0F;
      }
    });
  }

 private:
  using Unit = pointwise::Unit<Program, kWidth>;
  template <class A>
  using Elements = pointwise::Pack<typename A::Stored, pointwise::kPackWidth<A, kWidth>>;

  template <class A>
  static constexpr bool is_among(int inputs) {
    return (inputs >> A::kConfig.slot & 1) != 0;
  }
  template <class A>
  static constexpr bool is_uniform() {
    return A::kConfig.pattern == Pattern::kUniform;
  }

  template <int kInputs, class Body>
  static __forceinline__ void for_each(const Body& body) {
    Program::Inputs::for_each([&]<class A>(A access) {
      if constexpr (is_among<A>(kInputs)) body(access);
    });
  }

  template <class A>
  static __forceinline__ auto& input(Unit& unit) {
    return static_cast<pointwise::Input<A, kWidth>&>(unit);
  }

  template <class A>
  static __forceinline__ Elements<A>& staged(int unit, int slot) {
    u8* const start = tile::shared_memory() + kExchangeBytes + A::kConfig.shared_offset;
    const int thread =
        tile::thread_index() & -(is_uniform<A>() ? tile::lesser(kConfig.lanes, 32) : 1);
    return reinterpret_cast<Elements<A>*>(
        start + slot * kConfig.slot_bytes)[unit * kConfig.threads + thread];
  }

  template <class A>
  [[nodiscard]] __forceinline__ Elements<A>& source(const Place& row, int unit) const {
    const Operand& operand = operands_[A::kConfig.operand];
    return Elements<A>::at(operand.address, locate(row, unit).template offset<A::kConfig>(operand));
  }

  [[nodiscard]] __forceinline__ int column(int unit) const {
    return (unit * kConfig.lanes + lane_) * kWidth;
  }

  template <int kInputs>
  __forceinline__ void load(const Place& row) {
    for_each<kInputs>([&]<class A>(A) {
#pragma unroll
      for (int unit = 0; unit < (is_uniform<A>() ? 1 : kConfig.units); ++unit) {
        input<A>(units_[unit]).load(nest_, operands_, locate(row, unit));
      }
    });
  }

  const Nest& nest_;
  const Operand* operands_;
  int lane_;
  int slot_ = 0;
  Unit units_[kConfig.units] = {};
};

}  // namespace treadle::norm
