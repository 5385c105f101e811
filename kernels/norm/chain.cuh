// Norms, forward and backward, with whatever is fused to them. A team of threads holds a row, takes
// its totals stage by stage, and then writes the results, so that every element moves once.
//
// A team that has one row loads it into registers. A persistent team has every n-th row of its
// group, and copies them ahead into a ring; it refills each unit's place as soon as that unit is
// done. Nothing is atomic, so every run gives the same bits.
//
// Shared memory: the exchange of totals between warps, then the ring.
// Barriers: 1 + team, once for each stage, if a block has several teams of several warps.
#pragma once

#include "norm/carried.cuh"

namespace treadle::norm {

/// Many rows share what is prefetched, so one block in so many does it.
inline constexpr int kBlocksForPrefetch = 32;

/// An output with one element for each row is written by the thread that has the row's first.
template <class Program, class Results, class Place>
__forceinline__ void store_unit(const Nest& nest, const Operand* operands, Results& results,
                                const Place& place, bool is_first) {
  Program::Outputs::for_each([&]<class A>(A access) {
    if constexpr (A::kConfig.pattern == Pattern::kUniform) {
      if (is_first) pointwise::Output<A, 1>{{results.of(access)[0]}}.store(nest, operands, place);
    } else {
      static_cast<pointwise::Output<A, Program::kConfig.width>&>(results).store(nest, operands,
                                                                                place);
    }
  });
}

template <class Program, Config kConfig, int kOperands>
__forceinline__ void run_chain(const Parameters<kOperands>& parameters) {
  using Place = typename Row<Program, kConfig>::Place;
  using Index = typename Place::Index;
  constexpr int kTeams = kConfig.threads / kConfig.lanes;
  constexpr int kTeamsInWarp = tile::greater(32 / kConfig.lanes, 1);
  const Nest& nest = parameters.nest;
  const Operand* const operands = parameters.operands;
  const auto columns = static_cast<int>(nest.reduced);
  const auto rows = static_cast<Index>(parameters.group_rows);
  const auto parts = static_cast<int>(parameters.parts.size);

  const unsigned thread = tile::thread_index();
  const int team = kTeams == 1 ? 0 : thread / kConfig.lanes;
  const int lane = kTeams == 1 ? thread : thread % kConfig.lanes;
  const int group = kConfig.group_loops < Program::kConfig.kept_loops
                        ? quotient(tile::block_index(), parameters.parts)
                        : 0;
  const Index first = Index{tile::block_index() - group * parts} * kTeams + team;
  const Index step = Index{parts} * kTeams;
  // A team past the last row has to shuffle along with the others of its warp.
  const auto place_of = [&](Index index) {
    return Place::of_kept(nest,
                          group * rows + (kTeams == 1 ? index : tile::lesser(index, rows - 1)));
  };

  Row<Program, kConfig> row(nest, operands, lane);
  Carried<Program, kConfig> carried;
  tile::wait_for_previous_grid();
  if (parameters.joins_early) tile::allow_next_grid();
#pragma unroll
  for (int slot = 0; slot < kConfig.slots; ++slot) {
    if (first + slot * step < rows) {
#pragma unroll
      for (int unit = 0; unit < kConfig.units; ++unit) {
        row.stage(place_of(first + slot * step), unit, slot);
      }
    }
    tile::copy_commit();
  }
  if constexpr (kConfig.is_persistent) row.load_fixed(place_of(first));

  int slot = 0;
  int turn = 0;
#pragma unroll 1
  for (Index index = first; index - team % kTeamsInWarp < rows; index += step) {
    const Place place = place_of(index);
    row.load_direct(place);
    if constexpr (!kConfig.is_persistent) {
      row.load_fixed(place);
      if (tile::block_index() % kBlocksForPrefetch == 0) row.prefetch_late(place);
    }
    if constexpr (kConfig.slots > 0) tile::copy_wait<kConfig.slots - 1>();
    row.enter(slot);
    Totals<Program, kConfig> totals = {};
    totals.gather(row, place, turn, columns);

    if (kTeamsInWarp == 1 || index < rows) {
      const Index ahead = index + kConfig.slots * step;
#pragma unroll
      for (int unit = 0; unit < kConfig.units; ++unit) {
        auto results = row.evaluate(place, unit, totals);
        carried.add(results, unit, row.has(unit));
        if (row.has(unit)) {
          store_unit<Program>(nest, operands, results, row.locate(place, unit),
                              unit == 0 && lane == 0);
        }
        if (kConfig.is_persistent && ahead < rows) row.stage(place_of(ahead), unit, slot);
      }
    }
    if constexpr (!kConfig.is_persistent) break;
    if constexpr (kConfig.slots > 0) tile::copy_commit();
    slot = slot + 1 < kConfig.slots ? slot + 1 : 0;
    turn ^= 1;
  }
  carried.store(operands, columns);
}

}  // namespace treadle::norm
