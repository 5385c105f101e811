// Shares a batch's keys evenly among the blocks, from the lengths on the device.
//
// A unit's rows are its tokens by its heads, and are cut into tiles. All tiles' keys are laid end
// to end, and each worker takes an equal share of that line. A worker is several blocks, its lanes,
// which run neighbouring units over the same keys, so that together they read whole rows of a
// token-major cache. Every warp finds its own place: there is no table and no barrier.
//
// Where the lengths are short or much alike, the tiles stay whole: each is one unit of the line.
#pragma once

#include "attention/decode_parameters.h"
#include "tile/warp.cuh"

namespace treadle::attention {

/// Tells the compiler whether an array exists. The reads then need no branch, and overlap.
template <bool kExists>
__forceinline__ void assume_exists(IndexArray& array) {
  if constexpr (!kExists) array = {};
  if constexpr (kExists) tile::assume(array.data != nullptr);
}

/// As `describe_sequence`, without its 64-bit divisions: counted in the units of the offsets, a
/// row's stride is known.
template <PieceConfig kConfig>
__forceinline__ Sequence describe_by_steps(BatchLayout layout, const i64 (&limits)[5], i32 index) {
  constexpr PieceConfig kKnown = kConfig;
  RowLayout* const tensors[] = {&layout.q, &layout.k, &layout.v, &layout.output, &layout.lse};
  i64 units[5];
#pragma unroll
  for (int i = 0; i < 5; ++i) {
    RowLayout& rows = *tensors[i];
    const int step = kKnown.row_steps[i];
    if (step != 0) {
      assume_exists<true>(rows.offsets);
    } else {
      assume_exists<false>(rows.offsets);
    }
    units[i] = step == 1 ? rows.row_stride : 1;
    rows.row_stride = tile::greater(step, 1);
    rows.multiplier = 1;
    rows.limit = rows.last_offset = limits[i];
    if (step == 1) rows.low_bits = 0;
  }
  Sequence s = describe_sequence(layout, index);
  i64* const starts[] = {&s.q_start, &s.k_start, &s.v_start, &s.output_start, &s.lse_start};
#pragma unroll
  for (int i = 0; i < 5; ++i) *starts[i] *= units[i];
  return s;
}

template <PieceConfig kConfig>
__forceinline__ Sequence decode_sequence(const DecodeParameters& parameters, i32 index) {
  BatchLayout layout = parameters.layout;
  if constexpr (!kConfig.ragged) {
    layout.q.offsets = layout.k.offsets = layout.v.offsets = {};
    layout.output.offsets = layout.lse.offsets = {};
    tile::assume(index < layout.batch);
  }
  assume_exists<kConfig.q_lengths>(layout.q_lengths);
  assume_exists<kConfig.kv_lengths>(layout.kv_lengths);
  assume_exists<kConfig.kv_starts>(layout.kv_starts);
  if constexpr (kConfig.knows_steps()) {
    return describe_by_steps<kConfig>(layout, parameters.offset_limits, index);
  }
  return describe_sequence(layout, index);
}

/// Where a tile's rows lie.
struct TileRows {
  i64 output_start, lse_start;
  i32 batch, first_head;
  /// Counted through the unit's rows.
  i32 first, count;
  i32 output_tokens, lse_tokens;
};

/// Where a tile's partial results are.
struct Parts {
  i32 count;
  /// This piece's.
  i32 index;
  /// Part 0 may lie later than the steps would have it.
  u32 first_slot, origin, slot_step;

  [[nodiscard]] __forceinline__ u32 slot(i32 part) const {
    return tile::greater(origin + part * slot_step, first_slot);
  }
};

/// Where a piece's result goes.
struct Destination {
  TileRows rows;
  Parts parts;
};
static_assert(sizeof(Destination) <= kDestinationBytes);

/// A run of one tile's keys.
struct Piece {
  Sequence sequence;
  TileRows rows;
  ColumnRange keys;
};

/// The pieces of one block. A whole warp calls it.
template <PieceConfig kConfig>
class PieceSource {
 public:
  __forceinline__ explicit PieceSource(const DecodeParameters& parameters)
      : parameters_(parameters), shares_(parameters.shares) {
    const int lane = tile::lane_index();
    const u32 batch = parameters.layout.batch;
    if (!kConfig.fixed_parts && shares_.whole.always) {
      take_whole_tiles();
      find_first_whole_tile();
      return;
    }
    // A lone sequence needs no search, and gives the total itself.
    if (batch <= 1) return;
    // Each round narrows the search to the run of sequences that one lane has summed.
    u32 run = batch;
    do {
      const u32 end = tile::lesser(batch_ + run, batch);
      run = (run + 31) / 32;
      u32 cost = 0;
      u32 longest = 0;
#pragma unroll 1
      for (u32 i = batch_ + lane * run; i < tile::lesser(batch_ + (lane + 1) * run, end); ++i) {
        const Load load = load_of(decode_sequence<kConfig>(parameters, static_cast<i32>(i)));
        cost += load.cost();
        longest = tile::greater(longest, load.longest());
      }
      if (share_ == 0) take_share(tile::warp_sum(cost), tile::warp_maximum(longest));
      if (are_whole_) {
        find_first_whole_tile();
        return;
      }
      const u32 reached = sequence_at_ + tile::warp_running_sum(cost);
      const int passed = tile::count_set_bits(tile::ballot(reached <= begin_));
      sequence_at_ = tile::shuffle(reached - cost, passed % 32);
      batch_ = passed == 32 ? batch : batch_ + passed * run;
    } while (run > 1 && batch_ < batch);
  }

  /// A lone sequence is looked at only by `for_each`.
  [[nodiscard]] __forceinline__ bool may_be_cut() const { return !are_whole_; }

  /// Calls `visit(piece, parts)` for each. `parts()` divides, so it is best left until the loads
  /// are under way.
  template <class Visit>
  __forceinline__ void for_each(Visit visit) {
#pragma unroll 1
    while (static_cast<i32>(batch_) < parameters_.layout.batch) {
      const Sequence sequence = decode_sequence<kConfig>(parameters_, static_cast<i32>(batch_));
      Load load = load_of(sequence);
      if (share_ == 0) take_share(load.cost(), load.longest());
      if (are_whole_) load.granules = load.slice_cost = 1;
      u32 slice = 0;
      if (load.slices > 1 && sequence_at_ < begin_)
        slice = (begin_ - sequence_at_) / load.slice_cost;
#pragma unroll 1
      for (u32 at = sequence_at_ + slice * load.slice_cost; slice < load.slices && at < end();
           ++slice, at += load.slice_cost) {
        if constexpr (kConfig.fixed_parts) {
          visit_fixed_part(sequence, load, slice, at, visit);
        } else {
          visit_shared_part(sequence, load, slice, at, visit);
        }
      }
      ++batch_;
      sequence_at_ += are_whole_ ? shares_.whole.slices.value : load.cost();
      if (sequence_at_ >= end()) return;
    }
  }

 private:
  /// A sequence is a row of equal slices: its tiles, or their fixed parts. Each is its keys, and
  /// then the overhead.
  struct Load {
    ColumnRange keys;
    u32 parts, part_keys;
    u32 slices, granules, slice_cost;

    /// Never 0, so that a long run of empty sequences is shared out too.
    [[nodiscard]] __forceinline__ u32 cost() const {
      return tile::greater(slices * slice_cost, 1U);
    }
    [[nodiscard]] __forceinline__ u32 longest() const { return slices == 0 ? 0 : granules; }
  };

  [[nodiscard]] __forceinline__ Load load_of(const Sequence& sequence) const {
    const Band& band = parameters_.band;
    const i32 tokens = sequence.q_length > shares_.most_tokens ? 0 : sequence.q_length;
    const Visibility visibility = Visibility::of(band, tokens, sequence.kv_length);
    const ColumnRange keys = {visibility.begin(band, 0) & shares_.first_key_mask,
                              visibility.end(band, tokens - 1)};
    const u32 span = tile::greater(keys.end - keys.begin, 1);
    u32 part_keys = span;
    u32 parts = 1;
    if constexpr (kConfig.fixed_parts) {
      const u32 even = tile::ceil_div<u32>(span, kMostFixedParts);
      part_keys = tile::greater<u32>(tile::round_up<u32>(even, kFixedPartStep), kLeastFixedPart);
      parts = tile::ceil_div(span, part_keys);
    }
    const u32 tiles = ((tokens * shares_.group.value - 1) >> shares_.tile_shift) + 1;
    const u32 granules = ((tile::lesser(part_keys, span) - 1) >> shares_.granule_shift) + 1;
    const tile::Divisor& step = shares_.cost_step;
    const u32 steps = step.divide(static_cast<i32>(granules) + shares_.overhead + step.value - 1);
    return {keys,      parts,
            part_keys, tiles * shares_.lane_units.value * parts,
            granules,  steps * step.value};
  }

  [[nodiscard]] __forceinline__ i32 worker() const {
    return shares_.lanes.divide(tile::block_index());
  }
  [[nodiscard]] __forceinline__ i32 lane() const {
    return shares_.lanes.remainder(tile::block_index());
  }
  [[nodiscard]] __forceinline__ u32 end() const { return begin_ + share_; }

  __forceinline__ void take_whole_tiles() {
    are_whole_ = true;
    share_ = shares_.whole.run;
    begin_ = worker() * share_;
  }

  __forceinline__ void find_first_whole_tile() {
    batch_ = shares_.whole.slices.divide(static_cast<i32>(begin_));
    sequence_at_ = batch_ * shares_.whole.slices.value;
  }

  __forceinline__ void take_share(u32 total, u32 longest) {
    if (!kConfig.fixed_parts && shares_.whole.suit(total, longest)) {
      take_whole_tiles();
      return;
    }
    const i32 cut = shares_.cuts.divide(static_cast<i32>(total) + shares_.cuts.value - 1);
    share_ = tile::greater(cut * shares_.run, shares_.least_share);
    begin_ = worker() * share_;
  }

  /// `index` counts through this lane's tiles of the sequence.
  [[nodiscard]] __forceinline__ TileRows rows_of(const Sequence& sequence, u32 index) const {
    const i32 tile = static_cast<i32>(index);
    const i32 unit = shares_.lane_units.remainder(tile) * shares_.lanes.value + lane();
    const i32 first = shares_.lane_units.divide(tile) << shares_.tile_shift;
    return {sequence.output_start,
            sequence.lse_start,
            sequence.batch,
            unit * shares_.group.value,
            first,
            tile::lesser(sequence.q_length * shares_.group.value - first, 1 << shares_.tile_shift),
            sequence.output_rows,
            sequence.lse_rows};
  }

  /// The keys of a tile that lie in this share. Only a worker's first and last piece can be parts,
  /// so two slots for each block are enough.
  template <class Visit>
  __forceinline__ void visit_shared_part(const Sequence& sequence, const Load& load, u32 slice,
                                         u32 first, Visit& visit) const {
    const u32 last = first + load.granules;
    const u32 from = tile::greater(begin_, first);
    const u32 to = tile::lesser(end(), last);
    if (from >= to) return;
    const auto key_at = [&](u32 at) {
      return load.keys.begin + static_cast<i32>((at - first) << shares_.granule_shift);
    };
    const ColumnRange keys = {key_at(from), to == last ? load.keys.end : key_at(to)};
    visit(Piece{sequence, rows_of(sequence, slice), keys}, [&] {
      const u32 first_worker = first / share_;
      const u32 lanes = shares_.lanes.value;
      const u32 first_slot = (2 * first_worker + 1) * lanes + lane();
      return Parts{static_cast<i32>((last - 1) / share_ - first_worker + 1),
                   static_cast<i32>(worker() - first_worker), first_slot, first_slot - lanes,
                   2 * lanes};
    });
  }

  /// A fixed part belongs to the share in which it starts.
  template <class Visit>
  __forceinline__ void visit_fixed_part(const Sequence& sequence, const Load& load, u32 slice,
                                        u32 first, Visit& visit) const {
    if (first < begin_) return;
    const u32 index = slice / load.parts;
    const u32 part = slice - index * load.parts;
    const i32 first_key = load.keys.begin + static_cast<i32>(part * load.part_keys);
    const ColumnRange keys = {
        first_key, tile::lesser(first_key + static_cast<i32>(load.part_keys), load.keys.end)};
    visit(Piece{sequence, rows_of(sequence, index), keys}, [&] {
      const u32 tile = sequence.batch * shares_.most_tiles * shares_.lane_units.value + index;
      const u32 first_slot = (tile * shares_.lanes.value + lane()) * kMostFixedParts;
      return Parts{static_cast<i32>(load.parts), static_cast<i32>(part), first_slot, first_slot, 1};
    });
  }

  const DecodeParameters& parameters_;
  const DecodeShares& shares_;
  bool are_whole_ = false;
  u32 begin_ = 0;
  u32 share_ = 0;
  /// The next sequence, and where it starts on the line.
  u32 batch_ = 0;
  u32 sequence_at_ = 0;
};

}  // namespace treadle::attention
