// Where sequences start, as bits: the kernel that writes them, and how the others read them.
#pragma once

#include "causal_conv/patch.cuh"

namespace treadle::causal_conv {

/// A thread for each token, and a warp for each word.
__forceinline__ void write_marks(const Parameters& p, int block_threads) {
  const i64 word = thread_number(block_threads) / kWarpThreads;
  if (word >= i64{p.batch} * p.words()) return;
  const int lane = tile::thread_index() % kWarpThreads;
  const i64 batch = word / p.words();
  const int token = static_cast<int>(word % p.words()) * kWarpThreads + lane;
  bool is_outside = token >= p.tokens;
  i64 start = 0;
  if (p.has_offsets) {
    // The number of offsets that are at most the token.
    int low = 0;
    for (int high = p.sequences + 1; low < high;) {
      const int middle = (low + high) / 2;
      const i64 offset = read_integer(p.indices, 0, middle);
      if (offset <= token) {
        low = middle + 1;
        start = tile::greater<i64>(offset, 0);
      } else {
        high = middle;
      }
    }
    is_outside |= low == 0 || low > p.sequences;
  } else if (p.indices.exists() && token > 0 && !is_outside &&
             read_integer(p.indices, batch, token) != read_integer(p.indices, batch, token - 1)) {
    start = token;
  }
  const bool is_head = p.head_slopes != nullptr && token - start < p.width - 1;
  const Marks marks = {tile::ballot(is_outside || start == token),
                       tile::ballot(is_outside || is_head)};
  if (lane == 0) p.marks[word] = marks;
}

/// Those of the 32 tokens from `place` on. All are set outside the row.
__forceinline__ Marks marks_at(const Parameters& p, Place place) {
  const Marks* const row = p.marks + i64{place.batch} * p.words();
  Marks words[2] = {{~0U, ~0U}, {~0U, ~0U}};
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int word = (place.token >> 5) + i;
    if (word >= 0 && word < p.words()) words[i] = row[word];
  }
  const auto window = [&](u32 low, u32 high) {
    return static_cast<u32>((u64{high} << 32 | low) >> (place.token & 31));
  };
  return {window(words[0].starts, words[1].starts), window(words[0].skipped, words[1].skipped)};
}

/// Which of the `kLags` inputs up to itself each token of a patch uses. Others are left out rather
/// than multiplied by 0, since they may be NaN.
template <int kLags, bool kMarked>
class Links {
 public:
  /// `marks` begins kLags - 1 tokens before the patch.
  __forceinline__ explicit Links(Marks marks) : Links(marks, ~marks.skipped >> (kLags - 1)) {}

  /// For later taps of a wide filter. `linked` has the tokens that reach as far as the first.
  __forceinline__ Links(Marks marks, u32 linked) {
#pragma unroll
    for (int lag = 0; lag <= kLags; ++lag) {
      tokens_[lag] = linked;
      if (lag < kLags) linked &= ~(marks.starts >> (kLags - 1 - lag));
    }
  }

  [[nodiscard]] __forceinline__ bool has(int token, int lag) const {
    return !kMarked || (tokens_[lag] >> token & 1) != 0;
  }
  /// The tokens that reach past these lags.
  [[nodiscard]] __forceinline__ u32 rest() const { return tokens_[kLags]; }

 private:
  u32 tokens_[kLags + 1];
};

}  // namespace treadle::causal_conv
