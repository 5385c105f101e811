// Finishes the tiles that decode.cuh cut into parts, and writes the rows that have no query.
//
// It has that kernel's grid and runs beside it, finding the same pieces, so that only the reads of
// the parts are left when that kernel ends. The block of each part merges a share of the tile.
#pragma once

#include "attention/decode_partial.cuh"
#include "attention/decode_pieces.cuh"

namespace treadle::attention {

/// With fixed parts, the order of the sums follows from their number alone.
template <PieceConfig kConfig, int kItems>
__forceinline__ void merge_share(const DecodeParameters& parameters, const Destination piece,
                                 int warp) {
  const PartialForm& form = parameters.form;
  using Sums = Partial<kItems>;
  constexpr int kInFlight = 4;
  const Parts& parts = piece.parts;
  const i32 items = piece.rows.count * Sums::apart(form);
  const int warps = parameters.merge_warps * parts.count;
  // Lanes share an item where there are many parts, and lanes to spare.
  int way_bits = tile::lesser(32 - tile::count_leading_zeros((parts.count - 1) / kInFlight), 5);
  if (!kConfig.fixed_parts) way_bits = tile::clamp(spare_bits(32 * warps, items), 0, way_bits);
  const u32 slot_floats = parameters.slot_rows * partial_row_floats(form);
  const int warp_items = 32 >> way_bits;
  const int way = tile::lane_index() >> (5 - way_bits);
#pragma unroll 1
  for (i32 first = (warp * parts.count + parts.index) * warp_items; first < items;
       first += warps * warp_items) {
    const i32 own = first + (tile::lane_index() & (warp_items - 1));
    const i32 row = form.items.divide(own * kItems);
    const i32 item = own - row * Sums::apart(form);
    const i32 count = own < items ? parts.count : 0;
    const float* const first_row = parameters.partials + row * partial_row_floats(form);
    // Late, so that the above runs beside the other kernel.
    tile::wait_for_previous_grid();
    Sums merged;
#pragma unroll 1
    for (int from = way; from < count; from += kInFlight << way_bits) {
      Sums loaded[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const int part = from + (i << way_bits);
        const float* const at = first_row + tile::u64{parts.slot(part)} * slot_floats;
        if (part < count) loaded[i] = Sums::load(form, at, item);
      }
      merged.absorb(form, loaded);
    }
#pragma unroll 1
    for (int mask = warp_items; mask < 32; mask *= 2)
      merged.absorb(form, {merged.of_lane_xor(mask)});
    if (way == 0 && own < items) {
      const ResultRow writer(form, parameters, piece.rows, row);
      const float factor = writer.finish(merged.peak, merged.sum, item == 0);
#pragma unroll
      for (int i = 0; i < kItems; ++i)
        writer.store(item + i * Sums::apart(form), merged.output[i], factor);
    }
  }
}

/// O = 0 and LSE = -inf, in every head.
__forceinline__ void clear_token(const DecodeParameters& parameters, const Sequence& sequence,
                                 i32 token) {
  const int v_size = 4 * parameters.form.items.value;
  const BatchLayout& layout = parameters.layout;
  const int lane = tile::lane_index();
#pragma unroll 1
  for (i32 head = 0; head < parameters.score.heads && token < sequence.output_rows; ++head) {
    auto* const row = static_cast<tile::u16*>(parameters.output_data) + sequence.output_start +
                      layout.output.offset(head, token);
#pragma unroll 1
    for (int column = 0; column < v_size; column += 128) {
      tile::store_global_if(column + 4 * lane < v_size, row + column + 4 * lane, 0, 0);
    }
  }
#pragma unroll 1
  for (i32 head = lane; head < parameters.score.heads && token < sequence.lse_rows; head += 32) {
    const i64 at = sequence.lse_start + layout.lse.offset(head, token);
    parameters.lse_data[at] = minus_infinity();
    if (parameters.form.softmax_terms) RowTerms::of_empty_row().store(parameters.terms, at);
  }
}

/// All warps of the grid share each sequence's unused tokens, which may be many.
template <PieceConfig kConfig>
__forceinline__ void write_padding(const DecodeParameters& parameters, int warp) {
  const i32 count = parameters.layout.sequence_count();
  const u32 warps = parameters.merge_warps * tile::block_count();
  const u32 rank = warp * tile::block_count() + tile::block_index();
  // The start turns with the sequence, or short paddings would all fall to the same warps.
  const auto first_token = [&](const Sequence& sequence, i32 index) {
    return sequence.q_length + static_cast<i32>((rank + 17U * index) % warps);
  };
  for (i32 first = 0; first < count; first += 32) {
    bool has_work = false;
    if (const i32 index = first + tile::lane_index(); index < count) {
      const Sequence own = decode_sequence<kConfig>(parameters, index);
      has_work =
          own.q_length <= parameters.shares.most_tokens && first_token(own, index) < own.rows();
    }
    for (u32 left = tile::ballot(has_work); left != 0;) {
      const int bit = 31 - tile::count_leading_zeros(left);
      left ^= 1U << bit;
      const Sequence sequence = decode_sequence<kConfig>(parameters, first + bit);
#pragma unroll 1
      for (i32 token = first_token(sequence, first + bit); token < sequence.rows();
           token += static_cast<i32>(warps)) {
        clear_token(parameters, sequence, token);
      }
    }
  }
}

template <PieceConfig kConfig, int kItems>
__forceinline__ void merge_decoded(const DecodeParameters& parameters) {
  constexpr int kRoom = kMergeSharedBytes / sizeof(Destination) - 1;
  auto* const waiting = reinterpret_cast<Destination*>(tile::shared_memory());
  int& found = *reinterpret_cast<int*>(waiting + kRoom);
  const int warp = tile::warp_index();
  if (parameters.pads) write_padding<kConfig>(parameters, warp);
  int count = 0;
  const auto merge_waiting = [&] {
#pragma unroll 1
    for (int i = 0; i < count; ++i) merge_share<kConfig, kItems>(parameters, waiting[i], warp);
  };
  const auto add_waiting = [&](const Piece& piece, auto parts) {
    const Destination destination = {piece.rows, parts()};
    if (destination.parts.count == 1) return;
    if (tile::thread_index() == 0) waiting[count] = destination;
    if (++count == kRoom && kConfig.fixed_parts) {
      tile::sync_block();
      merge_waiting();
      tile::sync_block();
      count = 0;
    }
  };
  // Only fixed parts can fill the room. Else one warp looks, and leaves the SM to the other kernel.
  if (parameters.partials != nullptr && (kConfig.fixed_parts || warp == 0)) {
    PieceSource<kConfig> source(parameters);
    if (source.may_be_cut()) source.for_each(add_waiting);
  }
  if (tile::thread_index() == 0) found = count;
  tile::sync_block();
  count = found;
  merge_waiting();
  // One waiting block is enough to keep the next kernel from starting early.
  if (tile::block_index() == 0) tile::wait_for_previous_grid();
}

}  // namespace treadle::attention
