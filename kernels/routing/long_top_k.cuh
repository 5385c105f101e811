// The k highest of a long row, in order of index. A block takes a row.
//
// A sample of the row gives a floor that somewhat more than k scores reach. One pass copies those
// into shared memory, where a radix select finds the k-th. If they were too few or too many, the
// select reads the row itself, six times at most. Every copy keeps the order, so nothing depends on
// which thread runs first.
#pragma once

#include "routing/top_k.cuh"
#include "tile/ptx/copy.cuh"
#include "tile/scan.cuh"

namespace treadle::routing {

template <class Stored, LongTopKConfig kConfig>
class LongTopK {
 public:
  __forceinline__ explicit LongTopK(const TopKParameters& p) : p_(p) {}

  __forceinline__ void run() {
    follow_previous_grid();
    choose(tile::block_index());
  }

 private:
  static constexpr int kThreads = kConfig.threads;
  static constexpr int kWarps = kThreads / 32;
  static constexpr int kCapacity = kConfig.capacity;
  /// In a round, a warp takes so many runs of 128 scores, and a lane four scores of each.
  static constexpr int kRuns = 4;
  static constexpr int kRound = 4 * kRuns * kThreads;
  static constexpr int kRoundsAhead = 2;
  static constexpr int kDigitsInLane = kRadixDigits / 32;
  static constexpr float kLowest = -3.4028234663852886e38F;

  struct Shared {
    float scores[kCapacity];
    i32 indices[kCapacity];
    /// For each of a key's four digits, the highest first; then the keys that are out already.
    i32 counts[4][kRadixDigits + 1];
    u32 warp_counts[2][32];
    i32 last_tie;
  };
  static_assert(sizeof(Shared) <= kConfig.shared_bytes());

  static __forceinline__ float absent() { return tile::float_from_bits(0xff800000); }
  static __forceinline__ Shared& shared() {
    return *reinterpret_cast<Shared*>(tile::shared_memory());
  }

  // The two sources of scores. What one `holds` can be loaded four at a time.

  /// Places start `skipped` before the row, where an access is aligned.
  struct Row {
    const Stored* start;
    i64 stride;
    i32 skipped, end;

    [[nodiscard]] __forceinline__ float at(i32 place) const {
      return reinterpret_cast<const Pack<Stored, 1>*>(start + place * stride)->value(0);
    }
    [[nodiscard]] __forceinline__ bool holds(i32 place, int count) const {
      return stride == 1 && place >= skipped && place + count <= end;
    }
    __forceinline__ void load_held(i32 place, float (&four)[4]) const {
      const auto pack = *reinterpret_cast<const Pack<Stored, 4>*>(start + place);
#pragma unroll
      for (int i = 0; i < 4; ++i) four[i] = pack.value(i);
    }
    /// Brings a round into L2.
    __forceinline__ void prefetch(i32 round) const {
      const i32 place = round + 4 * kRuns * tile::thread_index();
      if (stride == 1 && place < end) tile::prefetch(start + place);
    }
    [[nodiscard]] __forceinline__ i32 index(i32 place) const { return place - skipped; }
  };

  struct Candidates {
    i32 end;
    i32 skipped = 0;

    [[nodiscard]] __forceinline__ float at(i32 place) const { return shared().scores[place]; }
    [[nodiscard]] __forceinline__ bool holds(i32 place, int count) const {
      return place + count <= end;
    }
    __forceinline__ void load_held(i32 place, float (&four)[4]) const {
      const auto pack = *reinterpret_cast<const tile::Floats<4>*>(shared().scores + place);
#pragma unroll
      for (int i = 0; i < 4; ++i) four[i] = pack.values[i];
    }
    __forceinline__ void prefetch(i32 /*round*/) const {}
    [[nodiscard]] __forceinline__ i32 index(i32 place) const { return shared().indices[place]; }
  };

  /// The four scores from a multiple of 4, `absent` past the ends.
  template <class Source>
  static __forceinline__ void load(const Source& source, i32 place, float (&four)[4]) {
    if (source.holds(place, 4)) return source.load_held(place, four);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const bool exists = place + i >= source.skipped && place + i < source.end;
      four[i] = exists ? source.at(place + i) : absent();
    }
  }

  /// The key of a rank, and how many of the scores with that key are within it.
  struct Cut {
    u32 key;
    i32 ties, wanted_ties;
  };

  /// Calls `take(slot, place, score)` for each score that `wants(place, score)`, with slots in the
  /// order of places. Returns their count.
  template <class Source, class Wants, class Take>
  __forceinline__ i32 compact(const Source& source, const Wants& wants, const Take& take) {
    i32 total = 0;
    for (i32 round = 0; round < source.end; round += kRound) {
      const i32 first = round + warp_ * (128 * kRuns) + 4 * lane_;
      source.prefetch(round + kRoundsAhead * kRound);
      float scores[kRuns][4];
      // Without branches between them, the loads are in flight together.
      if (source.holds(first - 4 * lane_, 128 * kRuns)) {
#pragma unroll
        for (int run = 0; run < kRuns; ++run) source.load_held(first + 128 * run, scores[run]);
      } else {
#pragma unroll
        for (int run = 0; run < kRuns; ++run) load(source, first + 128 * run, scores[run]);
      }
      // A byte for each run.
      u32 own = 0;
#pragma unroll
      for (int i = 0; i < 4 * kRuns; ++i) {
        if (wants(first + i / 4 * 128 + i % 4, scores[i / 4][i % 4])) own += 1U << i / 4 * 8;
      }
      const u32 through = tile::warp_running_sum(own);
      const u32 of_warp = tile::shuffle(through, 31);
      const u32 pairs = (of_warp & 0xff00ff) + (of_warp >> 8 & 0xff00ff);
      u32(&counts)[32] = shared().warp_counts[turn_ ^= 1];
      if (lane_ == 0) counts[warp_] = (pairs & 0xffff) + (pairs >> 16);
      tile::sync_block();
      const u32 count = lane_ < kWarps ? counts[lane_] : 0;
      i32 run_slot = total + tile::warp_sum(lane_ < warp_ ? count : 0);
      total += tile::warp_sum(count);
#pragma unroll
      for (int run = 0; run < kRuns; ++run) {
        i32 slot = run_slot + ((through - own) >> 8 * run & 0xff);
        run_slot += of_warp >> 8 * run & 0xff;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const i32 place = first + 128 * run + i;
          if (wants(place, scores[run][i])) take(slot++, place, scores[run][i]);
        }
      }
    }
    return total;
  }

  /// `rank` counts from 1 at the highest, and is at most `source.end`.
  template <class Source>
  __forceinline__ Cut select(const Source& source, i32 rank) const {
    tile::sync_block();
    for (int i = tile::thread_index(); i < 4 * kRadixDigits; i += kThreads) {
      shared().counts[i / kRadixDigits][i % kRadixDigits] = 0;
    }
    tile::sync_block();
    Cut cut = {0, 0, rank};
#pragma unroll 1
    for (int shift = 24; shift >= 0; shift -= 8) {
      i32* const counts = shared().counts[shift / 8];
#pragma unroll 2
      for (i32 place = 4 * tile::thread_index(); place < source.end; place += 4 * kThreads) {
        float scores[4];
        load(source, place, scores);
#pragma unroll
        for (const float score : scores) {
          const u32 digit = (key_of(score) ^ cut.key) >> shift;
          tile::atomic_add(counts + tile::lesser<u32>(digit ^ (kRadixDigits - 1), kRadixDigits), 1);
        }
      }
      tile::sync_block();
      narrow(cut, counts, shift);
    }
    return cut;
  }

  /// Every warp finds the next digit for itself.
  __forceinline__ void narrow(Cut& cut, const i32* counts, int shift) const {
    const auto find = [&](i32 count) {
      const i32 through = tile::warp_running_sum(count);
      const int found = tile::count_set_bits(tile::ballot(through < cut.wanted_ties));
      cut.ties = tile::shuffle(count, found);
      cut.wanted_ties -= tile::shuffle(through, found) - cut.ties;
      return found;
    };
    i32 sum = 0;
#pragma unroll
    for (int i = 0; i < kDigitsInLane; ++i) {
      // Each lane starts in another bank.
      sum += counts[lane_ * kDigitsInLane + (i + lane_ / 4) % kDigitsInLane];
    }
    const int first = find(sum) * kDigitsInLane;
    const int place = first + find(lane_ < kDigitsInLane ? counts[first + lane_] : 0);
    cut.key |= static_cast<u32>(kRadixDigits - 1 - place) << shift;
  }

  /// The same for one score in each lane of a lone warp, by counting.
  static __forceinline__ Cut select_among_lanes(float score, i32 rank) {
    const u32 own = key_of(score);
    i32 reaching = 0;
#pragma unroll
    for (int lane = 0; lane < 32; ++lane) reaching += tile::shuffle(own, lane) >= own ? 1 : 0;
    const u32 key = tile::warp_maximum(reaching >= rank ? own : 0);
    return {key, tile::count_set_bits(tile::ballot(own == key)),
            rank - tile::count_set_bits(tile::ballot(own > key))};
  }

  /// For a lone warp and a small k: the k-th of the lanes' highest scores. Few others reach it.
  __forceinline__ float floor_from_lanes(const Row& row) const {
    float highest = kLowest;
#pragma unroll 4
    for (i32 place = 4 * lane_; place < row.end; place += 128) {
      float scores[4];
      load(row, place, scores);
#pragma unroll
      for (const float score : scores) highest = tile::maximum(highest, score);
    }
    return logit_of(select_among_lanes(highest, p_.k).key);
  }

  /// A floor that k scores very likely reach, and no more than fit.
  __forceinline__ float estimate_floor(const Row& row) const {
    const i32 length = row.end - row.skipped;
    if (kWarps == 1 && p_.k <= 32) return floor_from_lanes(row);
    if (length <= kCapacity) return kLowest;
    // Runs of 8 use the whole of a sector.
    const i32 runs = tile::clamp(length / 128, kCapacity / 32, kCapacity / 8);
    const i32 step = length / runs / 8 * 8;
    const i32 spare = length / 8 - runs * (step / 8);
    for (i32 i = 4 * tile::thread_index(); i < 8 * runs; i += 4 * kThreads) {
      const i32 run = i / 8;
      tile::Floats<4> four;
      load(row, run * step + run * spare / runs * 8 + i % 8, four.values);
      *reinterpret_cast<tile::Floats<4>*>(shared().scores + i) = four;
    }
    const float share = 8.0F * static_cast<float>(runs) / static_cast<float>(length);
    const float expected = share * static_cast<float>(p_.k);
    const float rank = tile::minimum(expected + 4 * tile::fast_sqrt(expected) + 4,
                                     (expected + share * kCapacity) / 2 + 1);
    const Cut cut = select(Candidates{8 * runs}, tile::lesser(static_cast<i32>(rank), 8 * runs));
    return tile::maximum(logit_of(cut.key), kLowest);
  }

  /// `count` is at least the number of scores that can be chosen.
  template <class Source>
  __forceinline__ void write(const Source& source, i32 count, i32 row) {
    Cut cut = {0, 0, 0};
    if (count > p_.k) {
      if (kWarps == 1 && source.skipped == 0 && source.end <= 32) {
        cut = select_among_lanes(lane_ < source.end ? source.at(lane_) : absent(), p_.k);
      } else {
        cut = select(source, p_.k);
      }
    }
    if (cut.key <= key_of(absent())) cut = {key_of(kLowest), 0, 0};
    i32 last_tie = source.end;
    if (cut.ties > cut.wanted_ties) {
      compact(
          source, [&](i32 /*place*/, float score) { return key_of(score) == cut.key; },
          [&](i32 slot, i32 place, float /*score*/) {
            if (slot + 1 == cut.wanted_ties) shared().last_tie = place;
          });
      tile::sync_block();
      last_tie = shared().last_tie;
    }
    const auto put = [&](i32 slot, i32 index, float score) {
      p_.experts.at<i32>(row, slot) = index;
      unit_at<Stored>(p_.scores, row, slot) = Pack<Stored, 1>::of(&score);
    };
    const i32 chosen = compact(
        source,
        [&](i32 place, float score) {
          return key_of(score) > cut.key - (place <= last_tie ? 1 : 0);
        },
        [&](i32 slot, i32 place, float score) { put(slot, source.index(place), score); });
    for (i32 slot = chosen + tile::thread_index(); slot < p_.k; slot += kThreads) {
      put(slot, -1, absent());
    }
  }

  __forceinline__ void choose(i32 row) {
    i64 length = p_.expert_count;
    if (p_.lengths.data != nullptr) length = tile::clamp<i64>(p_.lengths.at(row), 0, length);
    const Stored* const start = &p_.logits.at<Stored>(row);
    const i64 stride = p_.logits.column_stride;
    const i32 skipped = stride == 1 ? reinterpret_cast<tile::u64>(start) / sizeof(Stored) % 4 : 0;
    const Row scores = {start - skipped, stride, skipped, skipped + static_cast<i32>(length)};

    bool fits = p_.k < kCapacity || length <= kCapacity;
    i32 count = 0;
    if (fits) {
      for (int round = 0; round < kRoundsAhead; ++round) scores.prefetch(round * kRound);
      const float floor = estimate_floor(scores);
      count = compact(
          scores, [floor](i32 /*place*/, float score) { return !(score < floor); },
          [skipped](i32 slot, i32 place, float score) {
            slot = tile::lesser(slot, kCapacity - 1);
            shared().scores[slot] = score;
            shared().indices[slot] = place - skipped;
          });
      fits = count <= kCapacity && (count >= p_.k || floor == kLowest);
      tile::sync_block();
    }
    if (fits) {
      write(Candidates{count}, count, row);
    } else {
      write(scores, static_cast<i32>(length), row);
    }
  }

  const TopKParameters& p_;
  const int lane_ = tile::thread_index() % 32;
  const int warp_ = tile::thread_index() / 32;
  int turn_ = 0;
};

}  // namespace treadle::routing
