// Which tiles a block of the sm80 backward kernel takes, and which steps a tile.
#pragma once

#include "attention_sm80/backward_shared.cuh"

namespace treadle::attention::sm80_backward {

/// Describes the block's tile after `last`, which is null at first. A whole warp calls it.
template <Config kConfig>
__forceinline__ void describe_tile(const Parameters& p, const Work* last, Work& work) {
  const u32 round = last == nullptr ? 0 : last->rounds;
  int entry = last == nullptr ? 0 : last->entry;
  using Next = NextTile<PassSequence>;
  Next next;
  if constexpr (kConfig.device_lengths) {
    u32 index = tile::block_index();
    if (round > 0 && tile::lane_index() == 0) {
      index = tile::block_count() + tile::atomic_add(p.order.table.claimed_tiles, 1);
    }
    index = tile::shuffle(index, 0);
    find_entry(p.order.table, index, entry);
    next = Next::listed(p.order, entry, index);
  } else {
    next =
        Next::dense(p.order, p.order.fixed.place(round, tile::block_index(), tile::block_count()));
  }
  if (tile::lane_index() != 0) return;

  work.rounds = round + 1;
  work.entry = entry;
  constexpr bool kByKeys = kConfig.by_keys;
  work.finished = next.finished;
  // Under a causal mask the last queries and the first keys cost most.
  work.first_token = (kByKeys ? next.rank : next.reverse_rank) * p.order.shape.tokens;
  work.visibility = Visibility::of(p.order.band, next.sequence.rows, next.sequence.columns);
  ColumnRange columns = work.visibility.any(p.order.band, work.first_token, p.order.shape.tokens);
  // An even start lets the bias be read in pairs, and a plan's blocks may not straddle its cells.
  columns.begin &= kConfig.planned() ? -kConfig.block : -2;
  work.column_begin = columns.begin;
  work.column_end = columns.end;
  work.last_column = last_block(columns, kConfig.block);
  describe_places<kByKeys>(p, next, work);
  const int head = work.first_head;
  work.planned.held_qk_start =
      next.sequence.held_qk_start + head_offset(p.held_qk, kByKeys, head, p.heads_per_k);
  work.planned.held_v_start =
      next.sequence.held_v_start + head_offset(p.held_v, kByKeys, head, p.heads_per_v);
  if constexpr (kConfig.planned()) {
    const int own = p.mask.query_heads.divide(head);
    const IndexArray& row_offsets = kByKeys ? p.mask.kv_offsets : p.mask.q_offsets;
    work.cells = p.mask.cells.of(work.batch, own, packed_start(row_offsets, work.batch));
    work.detail = p.mask.detail.start(work.batch, own, packed_start(p.mask.q_offsets, work.batch));
  }
}

/// Blocks are visited from the last to the first, each for every head of the unit in turn.
template <Config kConfig>
struct Steps {
  static __forceinline__ Step first(const Parameters& p, const Work& work) {
    if (work.column_end <= work.column_begin) return {-1, 0};
    return from(p, work, work.last_column);
  }

  static __forceinline__ Step after(const Parameters& p, const Work& work, Step step) {
    if (kConfig.by_keys && step.head + 1 < p.unit_heads) return {step.column, step.head + 1};
    return from(p, work, step.column - kConfig.block);
  }

 private:
  /// Skips the blocks in which a plan shows the tile nothing.
  static __forceinline__ Step from(const Parameters& p, const Work& work, int column) {
    while (kConfig.planned() && column >= work.column_begin) {
      const int word = column / kWordColumns;
      const int end = tile::lesser(work.first_token + p.order.shape.tokens, work.visibility.rows);
      u32 cells = work.cells.at(work.first_token / kCell, word).any;
      if constexpr (kConfig.rows > kCell) cells |= work.cells.at((end - 1) / kCell, word).any;
      cells &= bits_before(column / kCell % 32 + 1, 0);
      const int seen_end = word * kWordColumns + (32 - tile::count_leading_zeros(cells)) * kCell;
      column = tile::lesser(column, seen_end - kConfig.block);
      if (cells != 0) break;
    }
    return {column < work.column_begin ? -1 : column, 0};
  }
};

}  // namespace treadle::attention::sm80_backward
