// A block's share of a scan.
#pragma once

#include "delta_rule/rows.cuh"

namespace treadle::delta_rule {

static_assert(sizeof(ScanFactors) <= kScanFactorBytes);

/// The part of `ScanFactors` that is in use.
constexpr int used_factor_bytes(const Config& config) {
  return sizeof(ScanFactors) - 4 * (kMostKeySize - (config.channel_decay ? config.key_size : 4));
}

/// Some value columns of one head, over one segment.
struct ScanWork {
  Sequence sequence;
  i32 segment_slot, head, first_column;
  /// The segment's chunks within the sequence, and the slot of the sequence's first.
  i32 first_chunk, chunks, first_slot;
  bool is_reverse;
  /// Whether the scan of the sequence ends with this segment.
  bool is_last;
  bool exists;

  template <class Parameters>
  static __forceinline__ ScanWork of(const Parameters& parameters, bool is_reverse) {
    const Segments& segments = parameters.segments;
    const i32 unit = tile::block_index() / parameters.column_groups;
    const i32 slot = unit / segments.value_heads;
    const Piece piece = segments.batch.piece_at(slot, segments.span);
    const i32 most_chunks = segments.span / kChunk;
    const i32 first_chunk = piece.exists ? piece.index * most_chunks : 0;
    const bool is_last = piece.index == (is_reverse ? 0 : piece.sequence.pieces(segments.span) - 1);
    return {
        .sequence = piece.sequence,
        .segment_slot = slot,
        .head = unit % segments.value_heads,
        .first_column = tile::block_index() % parameters.column_groups * parameters.consumers * 64,
        .first_chunk = first_chunk,
        .chunks =
            tile::lesser(tile::ceil_div(piece.sequence.steps, kChunk) - first_chunk, most_chunks),
        .first_slot = segments.batch.first_slot(piece.sequence, kChunk),
        .is_reverse = is_reverse,
        .is_last = is_last,
        .exists = piece.exists && !(is_last && parameters.finds_transitions)};
  }

  /// The chunk of the scan's `turn`-th turn.
  [[nodiscard]] __forceinline__ i32 chunk_at(i32 turn) const {
    return first_chunk + (is_reverse ? chunks - 1 - turn : turn);
  }
  /// Its place in the workspace's arrays.
  [[nodiscard]] __forceinline__ i64 index_at(i32 turn, i32 heads) const {
    return i64{first_slot + chunk_at(turn)} * heads + head;
  }
};

}  // namespace treadle::delta_rule
