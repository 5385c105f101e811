// Turns each query's list of blocks into each block's list of queries, in order of query.
//
// kMark sets a bit for each visit. kCount gives each bucket a place for its visits, and cuts them
// into items. kPlace writes each visit at the rank of its bit. Only the places of whole buckets
// depend on which thread runs first.
#pragma once

#include "selection/rows.cuh"
#include "tile/scan.cuh"

namespace treadle::selection {

/// Among those of its batch entry and group. No two sequences share one.
__forceinline__ i32 first_bucket(const Sequence& sequence, i32 block_size) {
  return sequence.first_key / block_size + sequence.number;
}

/// A thread takes a choice.
__forceinline__ void mark_or_place(const AttentionParameters& p) {
  const Operands& o = p.operands;
  const VisitLists& lists = p.lists;
  const i32 rows = o.chunk.end - o.chunk.begin;
  if (grid_thread() >= i64{o.chunk.batches} * rows * o.groups * o.columns) return;
  const auto choice = static_cast<i32>(grid_thread());
  const i32 slot = choice % o.columns;
  const i32 group = choice / o.columns % o.groups;
  const i32 token = choice / o.columns / o.groups;
  const i32 row = o.chunk.begin + token % rows;
  const Sequence sequence = o.sequences.of_query(o.chunk.first_batch + token / rows, row);
  const auto block_in = [&](i32 at) { return *o.indices.at<i32>(sequence.batch, row, group, at); };
  const i32 block = block_in(slot);
  const i64 visible = sequence.visible(row) - i64{block} * p.block_size;
  if (p.step == ListStep::kMark) {
    bool is_visit = block >= 0 && visible > 0;
    for (i32 earlier = 0; earlier < slot; ++earlier) is_visit &= block_in(earlier) != block;
    lists.is_visit[choice] = is_visit;
  }
  if (!lists.is_visit[choice]) return;
  const i64 bucket = (i64{token / rows} * o.groups + group) * lists.buckets +
                     first_bucket(sequence, p.block_size) + block;
  const i64 word = bucket * lists.words + token % rows / 32;
  const u32 bit = 1U << token % rows % 32;
  if (p.step == ListStep::kMark) {
    tile::atomic_add(lists.marks + word, static_cast<i32>(bit));
  } else {
    const i32 rank = tile::count_set_bits(lists.marks[word] & (bit - 1));
    lists.visits[lists.starts[word] + rank] = {row, choice, static_cast<i32>(visible)};
  }
}

/// A warp takes a bucket.
__forceinline__ void count_visits(const AttentionParameters& p) {
  const Operands& o = p.operands;
  const VisitLists& lists = p.lists;
  const int lane = tile::thread_index() % 32;
  const i64 bucket = grid_thread() / 32;
  if (bucket >= i64{o.chunk.batches} * o.groups * lists.buckets) return;
  const i32* const marks = lists.marks + bucket * lists.words;
  u32 own = 0;
  u32 last_row = 0;
  for (i32 word = lane; word < lists.words; word += 32) {
    own += tile::count_set_bits(marks[word]);
    if (marks[word] != 0) last_row = 32 * word + 31 - tile::count_leading_zeros(marks[word]);
  }
  const auto visits = static_cast<i32>(tile::warp_sum(own));
  if (visits == 0) return;
  const i32 runs = tile::ceil_div(visits, lists.item_visits);
  const auto head = static_cast<i32>(bucket / lists.buckets);
  i32 taken = 0;
  if (lane == 0) taken = tile::atomic_add(&lists.counts[head].visits, visits);
  if (lane == 1) taken = tile::atomic_add(&lists.counts[head].items, runs * p.pieces);
  const i32 first_visit =
      head * (o.chunk.end - o.chunk.begin) * o.columns + tile::shuffle(taken, 0);
  const i32 first_item = head * lists.item_room + tile::shuffle(taken, 1);

  i32 next = first_visit;
  for (i32 word = lane; word - lane < lists.words; word += 32) {
    const i32 count = word < lists.words ? tile::count_set_bits(marks[word]) : 0;
    const i32 through = tile::warp_running_sum(count);
    if (count > 0) lists.starts[bucket * lists.words + word] = next + through - count;
    next += tile::shuffle(through, 31);
  }

  const Sequence sequence = o.sequences.of_query(o.chunk.first_batch + head / o.groups,
                                                 o.chunk.begin + tile::warp_maximum(last_row));
  const i32 block = static_cast<i32>(bucket % lists.buckets) - first_bucket(sequence, p.block_size);
  const i32 keys = tile::lesser(sequence.keys - block * p.block_size, p.block_size);
  for (i32 i = lane; i < runs * p.pieces; i += 32) {
    const i32 piece = i % p.pieces;
    const i32 skipped = i / p.pieces * lists.item_visits;
    lists.items[first_item + i] = {
        .batch = sequence.batch,
        .group = head % o.groups,
        .piece = piece,
        .first_key = sequence.first_key + block * p.block_size + piece * kTileRows,
        .keys = keys - piece * kTileRows,
        .first_visit = first_visit + skipped,
        .visits = tile::lesser(visits - skipped, lists.item_visits)};
  }
}

__forceinline__ void list_visits(const AttentionParameters& p) {
  tile::wait_for_previous_grid();
  tile::allow_next_grid();
  if (p.step == ListStep::kCount) {
    count_visits(p);
  } else {
    mark_or_place(p);
  }
}

}  // namespace treadle::selection
