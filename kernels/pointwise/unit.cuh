// One unit of a region in registers: load its inputs, apply the expression, store its results.
//
// A Program is generated. It has the expression's `apply`, `kConfig`, and the lists `Inputs` and
// `Outputs`. Another kernel can run a Unit too: see `embedded_program` on the host.
#pragma once

#include "pointwise/pack.cuh"
#include "pointwise/position.cuh"

namespace treadle::pointwise {

/// `Value` is the type that the expression takes or gives.
template <class StoredType, class ValueType, AccessConfig kAccess>
struct Access {
  using Stored = StoredType;
  using Value = ValueType;
  static constexpr AccessConfig kConfig = kAccess;
};

template <class... Accesses>
struct List {
  /// Calls `body(Access{})` for each.
  template <class Body>
  static __forceinline__ void for_each(const Body& body) {
    (body(Accesses{}), ...);
  }
};

template <class A>
__forceinline__ auto& staged_element(int row, int column) {
  return Pack<typename A::Stored, 1>::at(tile::shared_memory() + A::kConfig.shared_offset,
                                         column * staged_pitch(sizeof(typename A::Stored)) + row);
}

template <class A, int kWidth>
inline constexpr int kPackWidth =
    A::kConfig.pattern == Pattern::kLinear || A::kConfig.pattern == Pattern::kVector ? kWidth : 1;

template <class A, int kWidth>
class Input {
 public:
  template <class Place>
  __forceinline__ void load(const Nest& nest, const Operand* operands, const Place& place) {
    const Operand& operand = operands[kAccess.operand];
    if constexpr (kIsByRow)
      in_first_row_ = tile::lesser<typename Place::Index>(
          static_cast<typename Place::Index>(nest.loops[0].size) - place.at[0], kWidth);
#pragma unroll
    for (int k = 0; k < kPacks; ++k) {
      const auto offset =
          place.element(nest, kIsByRow ? k * (kWidth - 1) : k).template offset<kAccess>(operand);
      if constexpr (kAccess.pattern == Pattern::kHost) {
        packs_[k].words[0] = static_cast<typename Elements::Word>(operand.bits);
      } else if constexpr (kAccess.pattern == Pattern::kPosition) {
        packs_[k].words[0] = operand.bits + offset;
      } else if constexpr (kAccess.pattern == Pattern::kStaged) {
        packs_[k] = staged_element<A>(place.at[1] & (kTileSide - 1),
                                      (place.at[0] & (kTileSide - kWidth)) + k);
      } else if constexpr (kAccess.pattern != Pattern::kRegister) {
        packs_[k] = Elements::at(operand.address, offset);
      }
    }
  }

  /// For a kernel that brings a vector or a uniform element by another way.
  __forceinline__ auto& pack() { return packs_[0]; }

  template <class Given>
  [[nodiscard]] __forceinline__ auto read(Slot<A::kConfig.slot> /*slot*/, int k,
                                          Given given) const {
    if constexpr (kAccess.pattern == Pattern::kRegister) {
      return given;
    } else if constexpr (kIsByRow) {
      return choose(packs_[0].value(0), packs_[1].value(0), k == 0 || k < in_first_row_);
    } else {
      return packs_[k % kPacks].value(k % kPackWidth<A, kWidth>);
    }
  }

 private:
  static constexpr AccessConfig kAccess = A::kConfig;
  static constexpr bool kIsByRow = kAccess.pattern == Pattern::kByRow;
  static constexpr int kPacks = kIsByRow ? 2
                                : kAccess.pattern == Pattern::kScattered ||
                                        kAccess.pattern == Pattern::kPosition ||
                                        kAccess.pattern == Pattern::kStaged
                                    ? kWidth
                                    : 1;
  using Elements = Pack<typename A::Stored, kPackWidth<A, kWidth>>;

  Elements packs_[kPacks];
  int in_first_row_ = 0;
};

template <class A, int kWidth>
struct Output {
  typename A::Value values[kWidth];

  __forceinline__ void write(Slot<A::kConfig.slot> /*slot*/, int k, typename A::Value value) {
    values[k] = value;
  }
  [[nodiscard]] __forceinline__ auto value(Slot<A::kConfig.slot> /*slot*/, int k) const {
    return values[k];
  }

  template <class Place>
  __forceinline__ void store(const Nest& nest, const Operand* operands, const Place& place) const {
    constexpr AccessConfig kAccess = A::kConfig;
    if constexpr (kAccess.fold == Fold::kNone && kAccess.pattern != Pattern::kRegister) {
      const Operand& operand = operands[kAccess.operand];
      using Elements = Pack<typename A::Stored, kPackWidth<A, kWidth>>;
#pragma unroll
      for (int k = 0; k < kWidth; k += kPackWidth<A, kWidth>) {
        Elements::at(operand.address, place.element(nest, k).template offset<kAccess>(operand)) =
            Elements::of(values + k);
      }
    }
  }
};

template <class Outputs, int kWidth>
struct Results;

template <class... As, int kWidth>
struct Results<List<As...>, kWidth> : Output<As, kWidth>... {
  using Output<As, kWidth>::write...;
  using Output<As, kWidth>::value...;

  template <class A>
  __forceinline__ auto& of(A /*access*/) {
    return static_cast<Output<A, kWidth>&>(*this).values;
  }

  /// Leaves out those that are folded or stay in registers.
  template <class Place>
  __forceinline__ void store(const Nest& nest, const Operand* operands, const Place& place) const {
    (Output<As, kWidth>::store(nest, operands, place), ...);
  }
};

template <class Program, int kWidth, class Inputs = typename Program::Inputs>
struct Unit;

template <class Program, int kWidth, class... As>
struct Unit<Program, kWidth, List<As...>> : Input<As, kWidth>... {
  using Input<As, kWidth>::read...;

  template <class Place>
  __forceinline__ void load([[maybe_unused]] const Nest& nest,
                            [[maybe_unused]] const Operand* operands,
                            [[maybe_unused]] const Place& place) {
    (Input<As, kWidth>::load(nest, operands, place), ...);
  }

  /// The same, but an input that moves only along the held loops is taken from `other`.
  template <class Place>
  __forceinline__ void load_beside(const Unit& other, const Nest& nest, const Operand* operands,
                                   const Place& place) {
    constexpr int kHeld = Program::kConfig.held_loops;
    List<As...>::for_each([&]<class A>(A) {
      if constexpr (kHeld != 0 && (A::kConfig.loop_mask & ~kHeld) == 0) {
        static_cast<Input<A, kWidth>&>(*this) = other;
      } else {
        static_cast<Input<A, kWidth>&>(*this).load(nest, operands, place);
      }
    });
  }

  /// `given(slot, k)` is element k of an input that is in registers.
  template <class Given>
  [[nodiscard]] __forceinline__ auto apply(const Given& given) const {
    Results<typename Program::Outputs, kWidth> results;
#pragma unroll
    for (int k = 0; k < kWidth; ++k) {
      Program::apply([&](auto slot) { return self(slot).read(slot, k, given(slot, k)); },
                     [&](auto slot, auto value) { results.write(slot, k, value); });
    }
    return results;
  }

  [[nodiscard]] __forceinline__ auto apply() const {
    return apply([](auto /*slot*/, int /*k*/) { return 0.0F; });
  }

 private:
  /// Puts off the look-up of `read`, which a unit without inputs lacks.
  template <class Any>
  [[nodiscard]] __forceinline__ const auto& self(Any /*slot*/) const {
    return *this;
  }
};

/// Does the units at `locate(first + i * stride)` for i below `kUnroll`, all their loads first, and
/// calls `consume(results, is_before_end)` for each. One at or past `end` repeats the first, stores
/// included: given a branch, ptxas would move loads behind it, where they are in flight alone.
/// `kIsWhole` promises that there is no such unit.
template <class Program, int kWidth, int kUnroll, class Index, bool kIsWhole = false, class Locate,
          class Consume>
__forceinline__ void run_units(const Nest& nest, const Operand* operands, Index first, Index stride,
                               Index end, const Locate& locate, const Consume& consume) {
  if (first >= end) return;
  const auto is_before_end = [&](int i) { return kIsWhole || first + i * stride < end; };
  const auto place = [&](int i) { return locate(is_before_end(i) ? first + i * stride : first); };
  Unit<Program, kWidth> units[kUnroll];
  units[0].load(nest, operands, place(0));
#pragma unroll
  for (int i = 1; i < kUnroll; ++i) units[i].load_beside(units[0], nest, operands, place(i));
#pragma unroll
  for (int i = 0; i < kUnroll; ++i) {
    auto results = units[i].apply();
    results.store(nest, operands, place(i));
    consume(results, is_before_end(i));
  }
}

struct Discard {
  template <class Any>
  __forceinline__ void operator()(const Any& /*results*/, bool /*is_before_end*/) const {}
};

}  // namespace treadle::pointwise
