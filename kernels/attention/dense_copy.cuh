// Writes the copy of dense_copy.h, between the sequence table's kernel and the forward one.
//
// Every block lays the batch out for itself, a sequence to a thread. Its warps then take their turn
// of the runs, neighbours taking the same keys of neighbouring heads.
#pragma once

#include "attention/cache_copy.cuh"
#include "attention/dense_copy.h"
#include "attention/values.cuh"
#include "tile/either.h"

namespace treadle::attention {

/// None if too few queries read them.
__forceinline__ ColumnRange keys_worth_copying(const DenseCopyParameters& parameters,
                                               const Sequence& sequence) {
  const i32 queries = sequence.q_length;
  const Visibility visibility = Visibility::of(parameters.band, queries, sequence.kv_length);
  const ColumnRange all = visibility.any(parameters.band, 0, queries);
  const ColumnRange middle = visibility.any(parameters.band, queries / 2, 1);
  const i64 reads = i64{queries} * (middle.end - middle.begin);
  if (all.end <= all.begin || reads < i64{parameters.least_readers} * (all.end - all.begin))
    return {};
  // A tile's keys may start a little early.
  return {all.begin & -kCopyRun, all.end};
}

/// A warp copies the run from `key` of one head. A lane writes 16 bytes at a time.
template <class Stored, class Element, int kSize>
__forceinline__ void copy_run(const CopiedTensor& tensor, i32 copy_rows, const CopyJob& job,
                              i64 start, i32 batch, i32 head, i32 key) {
  constexpr int kPieces = kSize / 8;
  // That puts 64 KB or more in flight on an SM. Twice as many spill at some head sizes.
  constexpr int kAtOnce = 8;
  using Piece = tile::Either<sizeof(Stored) == 1, Float8s<8>, Chunk>;
  const int lane = tile::lane_index();
  const i32 row = job.kv_first + tile::lesser(key + lane, job.copied.keys.end - 1);
  const Stored* const own_row =
      static_cast<const Stored*>(tensor.from) + start + tensor.cache.offset(batch, head, row);
  Chunk* const to = static_cast<Chunk*>(tensor.to) +
                    (i64{head} * copy_rows + job.copied.origin + key) * kPieces + lane;
#pragma unroll
  for (int first = 0; first < kPieces; first += kAtOnce) {
    Piece pieces[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce && first + i < kPieces; ++i) {
      const tile::u32 item = 32 * (first + i) + lane;
      const void* const from = tile::shuffle_pointer(own_row, static_cast<int>(item / kPieces));
      pieces[i] = static_cast<const Piece*>(from)[item % kPieces];
    }
#pragma unroll
    for (int i = 0; i < kAtOnce && first + i < kPieces; ++i) {
      if constexpr (sizeof(Stored) == 1) {
        tile::store_global(to + 32 * (first + i), widened<Stored, Element>(pieces[i].pairs).words);
      } else {
        tile::store_global(to + 32 * (first + i), pieces[i].words);
      }
    }
  }
}

template <class Stored, class Key, class Value, int kKeySize, int kValueSize>
__forceinline__ void write_dense_copy(const DenseCopyParameters& parameters) {
  using tile::u32;
  constexpr int kWarps = kCopyThreads / 32;
  tile::allow_next_grid();
  const int thread = tile::thread_index();
  auto* const jobs = reinterpret_cast<CopyJob*>(tile::shared_memory());
  auto* const ends = reinterpret_cast<u32*>(jobs + kCopyThreads);
  const i32 rows = parameters.copy.rows;
  const u32 room = rows / kCopyRun;
  const u32 heads = parameters.k.heads + parameters.v.heads;

  // These count runs.
  u32 used = 0;
  for (i32 first = 0; first < parameters.layout.batch; first += kCopyThreads) {
    const bool is_real = first + thread < parameters.layout.batch;
    const Sequence own =
        is_real ? describe_sequence(parameters.layout, first + thread) : Sequence{};
    ColumnRange keys = keys_worth_copying(parameters, own);
    const u32 wanted = tile::lesser<u32>(tile::ceil_div(keys.end - keys.begin, kCopyRun), room);
    const tile::Scanned sums = tile::block_running_sum<kCopyThreads>(wanted, ends + kCopyThreads);
    const u32 begin = tile::lesser(used + sums.own - wanted, room);
    const u32 end = tile::lesser(used + sums.own, room);
    keys.end = tile::lesser<i32>(keys.end, keys.begin + (end - begin) * kCopyRun);
    const CopiedKeys copied = {keys, static_cast<i32>(begin) * kCopyRun - keys.begin};
    if (is_real && tile::block_index() == 0) parameters.copy.sequences[first + thread] = copied;
    jobs[thread] = {copied, own.kv_first, own.k_start, own.v_start};
    ends[thread] = end;
    tile::sync_block();

    const u32 total = tile::lesser(used + sums.total, room);
    int index = 0;
    for (u32 turn = used * heads + tile::block_index() * kWarps + tile::warp_index();
         turn < total * heads; turn += tile::block_count() * kWarps) {
      const u32 run = turn / heads;
      const auto head = static_cast<i32>(turn % heads);
      while (ends[index] <= run) ++index;
      const CopyJob& job = jobs[index];
      const i32 key = static_cast<i32>(run) * kCopyRun - job.copied.origin;
      if (head < parameters.k.heads) {
        copy_run<Stored, Key, kKeySize>(parameters.k, rows, job, job.k_start, first + index, head,
                                        key);
      } else {
        copy_run<Stored, Value, kValueSize>(parameters.v, rows, job, job.v_start, first + index,
                                            head - parameters.k.heads, key);
      }
    }
    used = total;
  }
  // The forward kernel waits for this one alone.
  tile::wait_for_previous_grid();
}

}  // namespace treadle::attention
