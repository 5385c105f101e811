// A norm whose rows no team can hold, or that lie across memory, as a batch norm's do. A strip is a
// few adjacent items, each one row or a unit's width of rows. Its parts, a block each, take turns
// with its rounds of steps.
//
// One launch adds up each part, and a second joins the parts and writes the results. That one
// starts beside the first, and has its ring filled by the time that the first ends. A strip of one
// part needs one launch, whose ring still holds the rounds that it added last. Nothing is atomic,
// so every run gives the same bits.
//
// Shared memory: scratch for the totals and the rows' values, then the ring. A thread reads only
// what it copied itself.
#pragma once

#include "norm/strip_totals.cuh"

namespace treadle::norm {

template <class Program, StripConfig kConfig>
class StripPart {
 public:
  using Place = pointwise::Position<Program::kConfig>;
  using Index = typename Place::Index;
  using Totals = StripTotals<Program, kConfig>;
  using Values = typename Totals::template Values<Totals::kItemWidth>;
  using Unit = pointwise::Unit<Program, Program::kConfig.width>;

  __forceinline__ StripPart(const Nest& nest, const Operand* operands, int strip, int part)
      : nest_(nest), operands_(operands) {
    const unsigned thread = tile::thread_index();
    const Index item =
        (Index{strip} * kConfig.across + thread % kConfig.across) * Totals::kItemWidth;
    const bool has_item = item < static_cast<Index>(nest.kept);
    item_ = Place::of_kept(nest, has_item ? item : 0);
    end_ = has_item ? static_cast<Index>(nest.reduced) : 0;
    whole_end_ = is_aligned() ? end_ : 0;
    first_ = Index{part} * kRound + thread / kConfig.across * kStepWidth;
    leap_ = static_cast<Index>(nest.sharing.parts) * kRound;
    rounds_ = static_cast<int>(
        tile::ceil_div<Index>(static_cast<Index>(nest.reduced) - Index{part} * kRound, leap_));
  }

  /// Goes downwards, to start on what the kernel before left in L2 and leave there what
  /// `write_results` needs first. A second launch fills its ring at once, so those rounds are read
  /// along with it, before the others. Without one, they come last and stay in this ring.
  [[nodiscard]] __forceinline__ Values add_up(bool has_parts) const {
    const int last = has_parts && kConfig.slots < rounds_ ? kConfig.slots : 0;
    const auto round_of = [&](int turn) {
      return turn + last - (turn + last < rounds_ ? 0 : rounds_);
    };
    const auto stage_turn = [&](int turn, int slot) {
      if (kConfig.summed_inputs != kConfig.staged_inputs && !has_parts && turn < kConfig.slots) {
        stage<kConfig.staged_inputs>(round_of(turn), slot, turn >= 0);
      } else {
        stage<kConfig.summed_inputs>(round_of(turn), slot, turn >= 0);
      }
    };
    const auto below = [](int slot) { return (slot > 0 ? slot : kConfig.slots) - 1; };
    int slot = (rounds_ - 1) % kConfig.slots;
#pragma unroll 1
    for (int turn = rounds_ - 1; turn >= rounds_ - kConfig.slots; --turn, slot = below(slot)) {
      stage_turn(turn, slot);
    }
    const Unit held = load_held<Program, kWidth>(nest_, operands_, item_);
    Values totals = Totals::template empty<Totals::kItemWidth>();
#pragma unroll 1
    for (int turn = rounds_ - 1; turn >= 0; --turn, slot = below(slot)) {
      const auto add = [&](auto& results, const Place& /*place*/, bool /*is_aligned*/) {
        Totals::for_each([&](auto access, Fold fold) {
#pragma unroll
          for (int k = 0; k < kWidth; ++k) {
            auto& total = totals.of(access)[k % Totals::kItemWidth];
            total = accumulate(fold, total, results.of(access)[k]);
          }
        });
      };
      evaluate<kConfig.summed_inputs>(round_of(turn), slot, held, Values{}, add);
      stage_turn(turn - kConfig.slots, slot);
    }
    return totals;
  }

  __forceinline__ void fill_ring() const {
#pragma unroll 1
    for (int round = 0; round < kConfig.slots; ++round) {
      stage<kConfig.staged_inputs>(round, round, round < rounds_);
    }
  }

  /// The ring must have the first rounds.
  __forceinline__ void write_results(const Values& values) const {
    const Unit held = load_held<Program, kWidth>(nest_, operands_, item_);
    const auto store = [&](auto& results, const Place& place, bool is_aligned) {
      Program::Outputs::for_each([&]<class A>(A) {
        if constexpr (kMoves<Program, A>) {
          if constexpr (!pointwise::kIsBits<A>) {
            if (!is_aligned) return store_elements<A>(results, place);
          }
          static_cast<pointwise::Output<A, kWidth>&>(results).store(nest_, operands_, place);
        }
      });
    };
    int slot = 0;
#pragma unroll 1
    for (int round = 0; round < rounds_; ++round) {
      evaluate<kConfig.staged_inputs>(round, slot, held, values, store);
      stage<kConfig.staged_inputs>(round + kConfig.slots, slot, round + kConfig.slots < rounds_);
      slot = slot + 1 < kConfig.slots ? slot + 1 : 0;
    }
  }

 private:
  static constexpr int kWidth = Program::kConfig.width;
  static constexpr int kStepWidth = kWidth / Totals::kItemWidth;
  /// The steps from one of a thread's units to the next, and those of a block's round.
  static constexpr int kStride = kConfig.threads / kConfig.across * kStepWidth;
  static constexpr int kRound = kStride * kConfig.units;

  template <class A, tile::i64 kInputs>
  static constexpr bool kIsAmong = (kInputs >> A::kConfig.slot & 1) != 0;

  template <class A>
  static __forceinline__ auto& input(Unit& unit) {
    return static_cast<pointwise::Input<A, kWidth>&>(unit);
  }

  template <class A>
  static __forceinline__ auto& staged(int slot, int unit) {
    u8* const start = tile::shared_memory() + A::kConfig.shared_offset + slot * kConfig.slot_bytes;
    return reinterpret_cast<pointwise::Pack<typename A::Stored, kWidth>*>(
        start)[unit * kConfig.threads + tile::thread_index()];
  }

  [[nodiscard]] __forceinline__ bool is_aligned() const {
    return nest_.pass == pointwise::Pass::kUnits;
  }

  /// Whether this thread has all its units of the round, and may move them as vectors. An SM has
  /// too few warps to hide a branch for each unit, so such a round has none.
  [[nodiscard]] __forceinline__ bool is_whole(int round) const {
    return step_of(round, kConfig.units - 1) < whole_end_;
  }

  [[nodiscard]] __forceinline__ Index step_of(int round, int unit) const {
    return first_ + round * leap_ + unit * kStride;
  }

  [[nodiscard]] __forceinline__ Place locate(int round, int unit) const {
    return item_.with_reduced(nest_, step_of(round, unit));
  }

  template <tile::i64 kInputs>
  __forceinline__ void stage(int round, int slot, bool exists) const {
    const auto stage_unit = [&](int unit, bool is_aligned) {
      const Place place = locate(round, unit);
      Program::Inputs::for_each([&]<class A>(A) {
        if constexpr (kIsAmong<A, kInputs>) {
          if constexpr (!pointwise::kIsBits<A>) {
            if (!is_aligned) return copy_elements<A>(&staged<A>(slot, unit), place);
          }
          start_copy<A>(staged<A>(slot, unit), operands_, place);
        }
      });
    };
    if (exists && is_whole(round)) {
#pragma unroll
      for (int unit = 0; unit < kConfig.units; ++unit) stage_unit(unit, true);
    } else if (exists) {
#pragma unroll 1
      for (int unit = 0; unit < kConfig.units && step_of(round, unit) < end_; ++unit) {
        stage_unit(unit, is_aligned());
      }
    }
    tile::copy_commit();
  }

  /// Calls `body(results, place, is_aligned)` for each unit of the oldest round in the ring.
  template <tile::i64 kInputs, class Body>
  __forceinline__ void evaluate(int round, int slot, const Unit& held, const Values& values,
                                const Body& body) const {
    const auto load = [&](int index) {
      const Place place = locate(round, index);
      Unit unit = held;
      Program::Inputs::for_each([&]<class A>(A) {
        if constexpr (kIsAmong<A, kInputs>) {
          input<A>(unit).pack() = copied<A>(staged<A>(slot, index), operands_, place);
        } else if constexpr (kMoves<Program, A> && !kIsAmong<A, kConfig.staged_inputs>) {
          input<A>(unit).load(nest_, operands_, place);
        }
      });
      return unit;
    };
    tile::copy_wait<kConfig.slots - 1>();
    if (is_whole(round)) {
      Unit units[kConfig.units];
#pragma unroll
      for (int i = 0; i < kConfig.units; ++i) units[i] = load(i);
#pragma unroll
      for (int i = 0; i < kConfig.units; ++i) {
        auto results = Totals::apply(units[i], values);
        body(results, locate(round, i), true);
      }
      return;
    }
#pragma unroll 1
    for (int i = 0; i < kConfig.units && step_of(round, i) < end_; ++i) {
      auto results = Totals::apply(load(i), values);
      body(results, locate(round, i), is_aligned());
    }
  }

  template <class A>
  __forceinline__ void copy_elements(void* destination, const Place& place) const {
    const Operand& operand = operands_[A::kConfig.operand];
    const auto* const from =
        static_cast<const u8*>(operand.address) +
        place.template offset<A::kConfig>(operand) * sizeof(typename A::Stored);
    // As bytes, which may alias the words that are read back.
#pragma unroll 1
    for (unsigned i = 0; i < kWidth * sizeof(typename A::Stored); ++i) {
      static_cast<u8*>(destination)[i] = from[i];
    }
  }

  template <class A, class Results>
  __forceinline__ void store_elements(Results& results, const Place& place) const {
#pragma unroll
    for (int k = 0; k < kWidth; ++k) {
      pointwise::Output<A, 1>{{results.of(A{})[k]}}.store(nest_, operands_,
                                                          place.element(nest_, k));
    }
  }

  const Nest& nest_;
  const Operand* operands_;
  Place item_;
  /// This thread's first step, those from one of its rounds to the next, and their end.
  Index first_, leap_, end_;
  /// The same end, or 0 if addresses do not allow vectors.
  Index whole_end_;
  int rounds_;
};

template <class Program, StripConfig kConfig, int kOperands>
__forceinline__ void run_strips(const StripParameters<kOperands>& parameters) {
  const Nest& nest = parameters.nest;
  // Neighbouring blocks have neighbouring strips, which share pages and may share sectors.
  const int part = quotient(tile::block_index(), nest.sharing.groups);
  const int strip = tile::block_index() - part * static_cast<int>(nest.sharing.groups.size);
  const StripPart<Program, kConfig> block(nest, parameters.operands, strip, part);
  const bool has_parts = nest.sharing.parts > 1;

  if (parameters.joins) {
    // The first launch has waited for whatever wrote the inputs.
    block.fill_ring();
  } else {
    tile::wait_for_previous_grid();
    if (has_parts) tile::allow_next_grid();
  }
  StripTotals<Program, kConfig> totals(nest, parameters.operands, strip, part);
  if (parameters.joins) {
    tile::wait_for_previous_grid();
    totals.add_shares();
  } else {
    totals.add_threads(block.add_up(has_parts));
    if (has_parts) return totals.store_share();
  }
  block.write_results(totals.finish());
}

}  // namespace treadle::norm
