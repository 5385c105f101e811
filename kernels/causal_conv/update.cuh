// One decoding step. A thread takes one channel of one row, and shifts its state in place.
#pragma once

#include "causal_conv/patch.cuh"

namespace treadle::causal_conv {

/// The state is moved `kColumns` at a time, from the newest. `kWidth` and `kLength` are 0 if they
/// are known only at run time.
template <class Weight, class State, int kColumns, int kWidth, int kLength>
__forceinline__ void update(const Parameters& p, int block_threads) {
  const i64 thread = thread_number(block_threads);
  const i64 row = thread / p.channels;
  if (row >= p.batch) return;
  const auto channel = static_cast<int>(thread - row * p.channels);
  const int width = kWidth > 0 ? kWidth : p.width;
  const int length = kLength > 0 ? kLength : p.state_length;
  const auto tap = [&](int lag) {
    using Tap = pointwise::Pack<Weight, 1>;
    return Tap::at(p.weight.data, p.weight.offset(0, channel, width - 1 - lag)).value(0);
  };

  const i64 slot = p.indices.exists() ? read_integer(p.indices, 0, row) : row;
  float newer = read(p.x, row, channel, 0);
  float y = 0;
  if (slot >= 0 && slot < p.sequences) {
    float sum = multiply_add(tap(0), newer, read_bias(p, channel));
    for (int first = tile::round_up(length, kColumns) - kColumns; first >= 0; first -= kColumns) {
      const Place place = {static_cast<int>(slot), channel, first};
      Patch<State, Config{.along_tokens = true, .tokens = kColumns}> patch;
      patch.load(p.state, place, {p.channels, length});
      float old[kColumns];
      patch.widen(0, old);
      patch.fill([&](int /*channel*/, float* shifted) {
#pragma unroll
        for (int i = kColumns - 1; i >= 0; --i) {
          shifted[i] = newer;
          const int lag = length - first - i;
          if (lag > 0) newer = old[i];
          if (lag > 0 && lag < width) sum = multiply_add(tap(lag), newer, sum);
        }
      });
      patch.store(p.state, place, {p.channels, length});
    }
    y = activate(p.silu, sum);
  }
  if (p.output.exists()) write(p.output, row, channel, 0, y);
}

}  // namespace treadle::causal_conv
