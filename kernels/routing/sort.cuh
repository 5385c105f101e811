// A stable counting sort. Each warp has a run of the choices and its own counts in shared memory,
// which running sums turn into its next row in each bucket. Atomics only count, so no result
// depends on their order. Several blocks learn each other's counts from a launch before.
#pragma once

#include "routing/elements.cuh"
#include "tile/scan.cuh"

namespace treadle::routing {

template <class Index, class Score, SortConfig kConfig>
class Sort {
 public:
  __forceinline__ explicit Sort(const SortParameters& parameters) : p_(parameters) {
    const i64 first = (i64{tile::block_index()} * kWarps + warp()) * p_.warp_choices;
    begin_ = warp() < kWarps ? static_cast<i32>(tile::lesser<i64>(first, p_.choices)) : p_.choices;
    end_ = begin_ + tile::lesser(p_.warp_choices, p_.choices - begin_);
  }

  __forceinline__ void run() const {
#pragma unroll 1
    for (i32 i = tile::thread_index(); i < (kWarps + 2) * kPitch / 4; i += kSortThreads) {
      reinterpret_cast<Four*>(table(0))[i] = {};
    }
    tile::sync_block();
    follow_previous_grid();
    const Batch held = load(begin_);
    if (p_.counts != nullptr && !p_.only_counts) add_up_blocks();
    for_each_choice(held, [](i32 /*choice*/, i32 bucket, Bits /*score*/) {
      if (bucket >= 0) tile::atomic_add(table(kFirstWarp + warp()) + bucket, 1);
    });
    tile::sync_block();
    if (p_.only_counts) {
#pragma unroll 1
      for (i32 bucket = tile::thread_index(); bucket < kPitch; bucket += kSortThreads) {
        p_.counts[tile::block_index() * kPitch + bucket] = count_in_block(bucket);
      }
      return;
    }
    find_first_rows();
    tile::sync_block();
    for_each_choice(held,
                    [this](i32 choice, i32 bucket, Bits score) { place(choice, bucket, score); });
  }

 private:
  /// The rows of shared memory: counts in all blocks, in earlier blocks, and in each warp.
  static constexpr int kAllBlocks = 0, kEarlierBlocks = 1, kFirstWarp = 2;
  static constexpr int kWarps = kConfig.warps(), kPitch = kConfig.pitch();
  static constexpr int kBatch = 4;
  using Bits = decltype(pointwise::unsigned_value<sizeof(Score)>());

  /// A lane's choices, 32 apart. A bucket is -1 past the end of the run.
  struct Batch {
    i32 buckets[kBatch];
    Bits scores[kBatch];
  };
  struct alignas(16) Four {
    i32 counts[4];
  };

  static __forceinline__ int warp() { return tile::thread_index() / 32; }
  static __forceinline__ int lane() { return tile::thread_index() % 32; }

  static __forceinline__ i32* table(int row) {
    return reinterpret_cast<i32*>(tile::shared_memory()) + row * kPitch;
  }

  template <class T>
  [[nodiscard]] __forceinline__ T& entry(const Matrix& matrix, i32 choice) const {
    if constexpr (kConfig.is_compact) return static_cast<T*>(matrix.data)[choice];
    return matrix.at<T>(p_.k.divide(choice), p_.k.remainder(choice));
  }

  template <class T>
  static __forceinline__ T& element(const Matrix& vector, i32 index) {
    return kConfig.is_compact ? static_cast<T*>(vector.data)[index] : vector.at<T>(index);
  }

  [[nodiscard]] __forceinline__ Batch load(i32 first) const {
    Batch batch = {};
    Index experts[kBatch] = {};
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const i32 choice = first + 32 * i + lane();
      if (choice < end_) experts[i] = entry<Index>(p_.experts, choice);
      if (kIsGiven<Score> && choice < end_) batch.scores[i] = entry<Bits>(p_.scores, choice);
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const bool is_kept = experts[i] >= 0 && experts[i] < kConfig.experts;
      batch.buckets[i] = is_kept ? static_cast<i32>(experts[i]) : kConfig.experts;
      if (first + 32 * i + lane() >= end_) batch.buckets[i] = -1;
    }
    return batch;
  }

  /// In order, with the whole warp in each call. A short launch spends its time fetching
  /// instructions, so the body is there once.
  template <class Body>
  __forceinline__ void for_each_choice(Batch batch, Body body) const {
    Batch next = {};
#pragma unroll 1
    for (i32 first = begin_, round = 0; first < end_; first += 32, round = (round + 1) % kBatch) {
      if (round == 0 && first > begin_) batch = next;
      if (round == 0 && first + 32 * kBatch < end_) next = load(first + 32 * kBatch);
      body(first + lane(), batch.buckets[0], batch.scores[0]);
#pragma unroll
      for (int i = 1; i < kBatch; ++i) {
        batch.buckets[i - 1] = batch.buckets[i];
        batch.scores[i - 1] = batch.scores[i];
      }
    }
  }

  /// Threads share out the buckets in fours, and then the blocks, so that few loads wait for
  /// others.
  __forceinline__ void add_up_blocks() const {
    const i32 fours = kPitch / 4;
    const i32 teams = tile::greater(kSortThreads / fours, 1);
#pragma unroll 1
    for (i32 task = tile::thread_index(); task < teams * fours; task += kSortThreads) {
      const i32 four = task % fours;
      Four all = {};
      Four earlier = {};
      constexpr int kAhead = 10;
#pragma unroll 1
      for (i32 first = task / fours; first < tile::block_count(); first += kAhead * teams) {
        Four read[kAhead] = {};
#pragma unroll
        for (int j = 0; j < kAhead; ++j) {
          const i32 block = first + j * teams;
          if (block < tile::block_count()) {
            read[j] = reinterpret_cast<const Four*>(p_.counts)[block * fours + four];
          }
        }
#pragma unroll
        for (int j = 0; j < kAhead; ++j) {
#pragma unroll
          for (int i = 0; i < 4; ++i) {
            all.counts[i] += read[j].counts[i];
            if (first + j * teams < tile::block_index()) earlier.counts[i] += read[j].counts[i];
          }
        }
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        tile::atomic_add(table(kAllBlocks) + 4 * four + i, all.counts[i]);
        tile::atomic_add(table(kEarlierBlocks) + 4 * four + i, earlier.counts[i]);
      }
    }
  }

  static __forceinline__ i32 count_in_block(i32 bucket) {
    i32 count = 0;
#pragma unroll
    for (int other = 0; other < kWarps; ++other) count += table(kFirstWarp + other)[bucket];
    return count;
  }

  /// Replaces each warp's counts by the rows at which its choices start.
  __forceinline__ void find_first_rows() const {
    u32* const scratch = reinterpret_cast<u32*>(table(kFirstWarp + kWarps));
    i32 rows_before = 0;
#pragma unroll 1
    for (i32 first = 0; first <= kConfig.experts; first += kSortThreads) {
      const i32 bucket = first + tile::thread_index();
      const bool is_real = bucket <= kConfig.experts;
      i32 counts[kWarps] = {};
      i32 count = 0;
#pragma unroll
      for (int other = 0; other < kWarps; ++other) {
        if (is_real) counts[other] = table(kFirstWarp + other)[bucket];
        count += counts[other];
      }
      if (is_real && p_.counts != nullptr) count = table(kAllBlocks)[bucket];
      const tile::Scanned sums = tile::block_running_sum<kSortThreads>(count, scratch);
      i32 row = rows_before + static_cast<i32>(sums.own) - count;
      rows_before += static_cast<i32>(sums.total);
      if (!is_real) continue;
      if (tile::block_index() == 0) element<i32>(p_.offsets, bucket) = row;
      row += table(kEarlierBlocks)[bucket];
#pragma unroll
      for (int other = 0; other < kWarps; ++other) {
        table(kFirstWarp + other)[bucket] = row;
        row += counts[other];
      }
    }
  }

  __forceinline__ void place(i32 choice, i32 bucket, Bits score) const {
    u32 peers = tile::ballot(bucket >= 0);
#pragma unroll
    for (int bit = 0; kConfig.experts >> bit != 0; ++bit) {
      const bool is_set = (bucket >> bit & 1) != 0;
      const u32 set = tile::ballot(is_set);
      peers &= is_set ? set : ~set;
    }
    i32* const next_rows = table(kFirstWarp + warp());
    const i32 rank = tile::count_set_bits(peers & ((1U << lane()) - 1));
    const i32 row = bucket >= 0 ? next_rows[bucket] + rank : -1;
    tile::sync_warp();
    if (bucket >= 0 && rank == 0) next_rows[bucket] = row + tile::count_set_bits(peers);
    tile::sync_warp();
    if (bucket < 0) return;
    const bool is_kept = bucket < kConfig.experts;
    element<i32>(p_.tokens, row) = is_kept ? p_.k.divide(choice) : -1;
    entry<i32>(p_.rows, choice) = is_kept ? row : -1;
    if constexpr (kIsGiven<Score>) element<Bits>(p_.sorted_scores, row) = is_kept ? score : 0;
  }

  const SortParameters& p_;
  i32 begin_, end_;
};

}  // namespace treadle::routing
