// Products or sums along a block's 16 steps, built by doubling: over runs of 1, 2, 4, 8 and 16.
//
// Two different steps lie in sibling runs of exactly one length. The decay between them is the
// earlier one's product to the end of its run, times the later one's from the start of its own. So
// each length is one matrix product of scaled rows, and no factor exceeds 1, whatever the gates.
#pragma once

#include "delta_rule/block.cuh"

namespace treadle::delta_rule {

/// Whether value i of a block of steps by steps pairs sibling runs of `length`.
__forceinline__ bool pairs_siblings(int i, int length) {
  const bool spans_halves = Block::own_row(i) != i / 4;
  if (length == 8 || spans_halves) return length == 8 && spans_halves;
  const int different = lane() / 4 ^ (lane() % 4 * 2 + i % 2);
  return different >= length && different < 2 * length;
}

enum class Steps { kInRows, kInColumns };

template <Steps kSteps, bool kMultiplies>
struct Runs {
  /// Over the steps before and after each one in its run, and over the whole run.
  Block before, after, whole;

  /// Whether the run of `length` that holds value i is the later of two siblings.
  static __forceinline__ bool is_later(int i, int length) {
    if (length == 8) return (kSteps == Steps::kInRows ? Block::own_row(i) : i / 4) == 1;
    if (kSteps == Steps::kInColumns && length == 1) return i % 2 == 1;
    return (lane() & lane_bit(length)) != 0;
  }

  /// From each step to where its run of `length` meets its sibling.
  [[nodiscard]] __forceinline__ Block to_sibling(int length) const {
    return Block::of([&](int i) { return is_later(i, length) ? before[i] : after[i]; });
  }

  /// Joins the runs of `length` in pairs.
  __forceinline__ void join(int length) {
    const Block other = siblings(length);
    before = Block::of(
        [&](int i) { return is_later(i, length) ? combine(before[i], other[i]) : before[i]; });
    after = Block::of(
        [&](int i) { return is_later(i, length) ? after[i] : combine(after[i], other[i]); });
    whole = Block::of([&](int i) { return combine(whole[i], other[i]); });
  }

 private:
  static constexpr int lane_bit(int length) {
    return kSteps == Steps::kInRows ? 4 * length : length / 2;
  }
  static __forceinline__ float combine(float a, float b) { return kMultiplies ? a * b : a + b; }

  [[nodiscard]] __forceinline__ Block siblings(int length) const {
    constexpr bool kInRows = kSteps == Steps::kInRows;
    Block other;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (length == 8) {
        other.values[i] = whole[i ^ (kInRows ? 2 : 4)];
      } else if (!kInRows && length == 1) {
        other.values[i] = whole[i ^ 1];
      } else if (!kInRows && i % 2 == 1) {
        other.values[i] = other[i - 1];
      } else {
        other.values[i] = tile::shuffle_xor(whole[i], lane_bit(length));
      }
    }
    return other;
  }
};

/// A step's own decay comes before its update, and so counts in `before`.
template <Steps kSteps>
__forceinline__ Runs<kSteps, true> single_decays(const Block& factors) {
  return {factors, Block::filled(1), factors};
}

/// Over all 16 columns.
__forceinline__ Runs<Steps::kInColumns, false> running_sums(const Block& terms) {
  Runs<Steps::kInColumns, false> sums = {{}, {}, terms};
#pragma unroll
  for (int length = 1; length < kBlock; length *= 2) sums.join(length);
  return sums;
}

}  // namespace treadle::delta_rule
