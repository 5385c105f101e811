// Shares a batch's keys evenly among the blocks, from the lengths on the device.
//
// A unit's rows are its tokens by its heads, and are cut into tiles. All tiles' keys are laid end
// to end, and each worker takes an equal share of that line. A worker is several blocks, its lanes,
// which run neighbouring units over the same keys, so that together they read whole rows of a
// token-major cache. Every warp finds its own place: there is no table and no barrier.
#pragma once

#include "attention/decode_parameters.h"
#include "tile/warp.cuh"

namespace treadle::attention {

template <DecodeConfig kConfig>
__forceinline__ Sequence decode_sequence(const DecodeParameters& parameters, i32 index) {
  // The code for offsets is long, and a short launch pays for fetching it.
  BatchLayout layout = parameters.layout;
  if constexpr (!kConfig.ragged) {
    layout.q.offsets = layout.k.offsets = layout.v.offsets = {};
    layout.output.offsets = layout.lse.offsets = {};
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
  u32 first_slot, second_slot, slot_step;

  [[nodiscard]] __forceinline__ u32 slot(i32 part) const {
    return part == 0 ? first_slot : second_slot + (part - 1) * slot_step;
  }
};

/// A run of one tile's keys.
struct Piece {
  TileRows rows;
  ColumnRange keys;
  Parts parts;
};

/// The pieces of one block, in order. A whole warp calls it.
template <DecodeConfig kConfig>
class PieceSource {
 public:
  __forceinline__ explicit PieceSource(const DecodeParameters& parameters)
      : parameters_(parameters), shares_(parameters.shares) {
    const int lane = tile::lane_index();
    const i32 batch = parameters.layout.batch;
    // Each round narrows the search to the run of sequences that one lane has summed.
    for (i32 run = batch; share_ == 0 || run > 1;) {
      const i32 end = tile::lesser(batch_ + run, batch);
      run = tile::ceil_div(run, 32);
      u32 cost = 0;
#pragma unroll 1
      for (i32 i = batch_ + lane * run; i < tile::lesser(batch_ + (lane + 1) * run, end); ++i) {
        cost += load_of(decode_sequence<kConfig>(parameters, i)).cost();
      }
      const u32 reached = sequence_at_ + tile::warp_running_sum(cost);
      if (share_ == 0) take_share(tile::shuffle(reached, 31));
      const int passed = tile::count_set_bits(tile::ballot(reached <= begin_));
      sequence_at_ = tile::shuffle(reached - cost, passed % 32);
      batch_ = passed == 32 ? batch : batch_ + passed * run;
      if (passed == 32) return;
    }
  }

  /// Also gives the piece's sequence.
  __forceinline__ bool next(Piece& piece, Sequence& sequence) {
    while (batch_ < parameters_.layout.batch && sequence_at_ < end()) {
      sequence = decode_sequence<kConfig>(parameters_, batch_);
      const Load load = load_of(sequence);
      if (slice_ < 0) slice_ = static_cast<i32>((begin_ - sequence_at_) / load.slice_cost);
      const u32 slice_at = sequence_at_ + slice_ * load.slice_cost;
      if (slice_at >= end()) break;
      const i32 slice = slice_++;
      if (slice_ >= load.slices) {
        sequence_at_ += load.cost();
        slice_ = 0;
        ++batch_;
      }
      if (slice >= load.slices) continue;
      const bool found = shares_.most_fixed_parts > 0
                             ? take_fixed_part(piece, sequence, load, slice, slice_at)
                             : take_shared_part(piece, sequence, load, slice, slice_at);
      if (found) return true;
    }
    return false;
  }

 private:
  /// A sequence is a row of equal slices: its tiles, or their fixed parts.
  struct Load {
    ColumnRange keys;
    i32 parts, part_keys;
    i32 slices;
    u32 slice_cost;

    /// Never 0, so that a long run of empty sequences is shared out too.
    [[nodiscard]] __forceinline__ u32 cost() const {
      return tile::greater(slices * slice_cost, 1U);
    }
  };

  [[nodiscard]] __forceinline__ Load load_of(const Sequence& sequence) const {
    const Band& band = parameters_.band;
    const i32 tokens = sequence.q_length > shares_.most_tokens ? 0 : sequence.q_length;
    ColumnRange keys = Visibility::of(band, tokens, sequence.kv_length).any(band, 0, tokens);
    // An even start lets the bias be read in pairs.
    if constexpr (kConfig.score.bias != Scalar::kNone) keys.begin &= ~1;
    const u32 span = tile::greater(keys.end - keys.begin, 1);
    u32 part_keys = span;
    u32 parts = 1;
    if (shares_.most_fixed_parts > 1) {
      const u32 even = tile::ceil_div<u32>(span, shares_.most_fixed_parts);
      part_keys = tile::greater<u32>(tile::round_up<u32>(even, kFixedPartStep), kLeastFixedPart);
      parts = tile::ceil_div(span, part_keys);
    }
    const u32 tiles = tile::ceil_div<u32>(tokens * shares_.group.value, kConfig.tile_rows());
    const u32 granules = ((tile::lesser(part_keys, span) - 1) >> shares_.granule_shift) + 1;
    return {keys, static_cast<i32>(parts), static_cast<i32>(part_keys),
            static_cast<i32>(tiles * shares_.lane_units.value * parts),
            granules + shares_.overhead};
  }

  [[nodiscard]] __forceinline__ i32 worker() const {
    return shares_.lanes.divide(tile::block_index());
  }
  [[nodiscard]] __forceinline__ i32 lane() const {
    return shares_.lanes.remainder(tile::block_index());
  }
  [[nodiscard]] __forceinline__ u32 end() const { return begin_ + share_; }

  __forceinline__ void take_share(u32 total) {
    const i32 even = shares_.workers.divide(static_cast<i32>(total) + shares_.workers.value - 1);
    share_ = tile::greater(even, shares_.least_share);
    begin_ = worker() * share_;
  }

  /// `index` counts through this lane's tiles of the sequence.
  [[nodiscard]] __forceinline__ TileRows rows_of(const Sequence& sequence, i32 index) const {
    const i32 unit = shares_.lane_units.remainder(index) * shares_.lanes.value + lane();
    const i32 first = shares_.lane_units.divide(index) * kConfig.tile_rows();
    return {sequence.output_start,
            sequence.lse_start,
            sequence.batch,
            unit * shares_.group.value,
            first,
            tile::lesser(sequence.q_length * shares_.group.value - first, kConfig.tile_rows()),
            sequence.output_rows,
            sequence.lse_rows};
  }

  /// The keys of a tile that lie in this share. Only a worker's first and last piece can be parts,
  /// so two slots for each block are enough.
  __forceinline__ bool take_shared_part(Piece& piece, const Sequence& sequence, const Load& load,
                                        i32 slice, u32 slice_at) const {
    const u32 first = slice_at + shares_.overhead;
    const u32 last = slice_at + load.slice_cost;
    const u32 from = tile::greater(begin_, first);
    const u32 to = tile::lesser(end(), last);
    if (from >= to) return false;
    const auto key_at = [&](u32 at) {
      return load.keys.begin + static_cast<i32>((at - first) << shares_.granule_shift);
    };
    piece.rows = rows_of(sequence, slice);
    piece.keys = {key_at(from), tile::lesser(key_at(to), load.keys.end)};
    const u32 first_worker = first / share_;
    const u32 lanes = shares_.lanes.value;
    const u32 first_slot = (2 * first_worker + 1) * lanes + lane();
    piece.parts = {static_cast<i32>((last - 1) / share_ - first_worker + 1),
                   static_cast<i32>(worker() - first_worker), first_slot, first_slot + lanes,
                   2 * lanes};
    return true;
  }

  /// A fixed part belongs to the share in which it starts.
  __forceinline__ bool take_fixed_part(Piece& piece, const Sequence& sequence, const Load& load,
                                       i32 slice, u32 slice_at) const {
    if (slice_at < begin_) return false;
    const u32 index = static_cast<u32>(slice) / load.parts;
    const i32 part = slice - static_cast<i32>(index) * load.parts;
    const i32 first_key = load.keys.begin + part * load.part_keys;
    piece.rows = rows_of(sequence, static_cast<i32>(index));
    piece.keys = {first_key, tile::lesser(first_key + load.part_keys, load.keys.end)};
    const u32 tile = sequence.batch * shares_.most_tiles * shares_.lane_units.value + index;
    const u32 first_slot = (tile * shares_.lanes.value + lane()) * shares_.most_fixed_parts;
    piece.parts = {load.parts, part, first_slot, first_slot + 1, 1};
    return true;
  }

  const DecodeParameters& parameters_;
  const DecodeShares& shares_;
  u32 begin_ = 0;
  u32 share_ = 0;
  /// The next slice, with where its sequence starts on the line. The first is found by division.
  i32 batch_ = 0;
  i32 slice_ = -1;
  u32 sequence_at_ = 0;
};

}  // namespace treadle::attention
