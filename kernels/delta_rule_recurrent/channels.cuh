// One row of a tensor as floats, spread over the lanes of a warp.
#pragma once

#include "delta_rule_recurrent/parameters.h"
#include "tile/ptx/thread.cuh"
#include "tile/values.cuh"

namespace treadle::recurrent {

__forceinline__ int lane_index() { return tile::thread_index() % kWarpThreads; }
__forceinline__ int warp_index() { return tile::thread_index() / kWarpThreads; }

/// Keeps the addresses made from `value` out of registers until they are needed.
__forceinline__ i32 unhoisted(i32 value) {
  auto bits = static_cast<tile::u32>(value);
  tile::make_opaque(bits);
  return static_cast<i32>(bits);
}

__forceinline__ float sum_over_warp(float value) {
#pragma unroll
  for (int mask = 1; mask < kWarpThreads; mask *= 2) value += tile::shuffle_xor(value, mask);
  return value;
}

template <Type kType>
__forceinline__ float load_element(const void* data, i64 offset) {
  return kType == Type::kAbsent ? 0 : tile::load_value(data, kType, offset);
}

/// Lane l has channels l, l + 32 and so on. A row of one channel is the same in every lane, and so
/// broadcasts. The channels past the end of any other are loaded as zeros.
template <int kSize>
struct Channels {
  static constexpr int kCount = padded(kSize) / kWarpThreads;
  float held[kCount];

  __forceinline__ static int channel(int i) { return i * kWarpThreads + lane_index(); }
  __forceinline__ float operator[](int i) const { return held[kSize == 1 ? 0 : i]; }

  template <class Value>
  __forceinline__ static Channels of(Value value) {
    Channels row;
#pragma unroll
    for (int i = 0; i < kCount; ++i) row.held[i] = value(i);
    return row;
  }

  template <Type kType, bool kIsDense = false>
  __forceinline__ static Channels load(const View& view, i64 offset) {
    const i64 stride = kIsDense ? 1 : view.strides[3];
    return of([&](int i) {
      if constexpr (kSize == 1) return load_element<kType>(view.data, offset);
      const i64 at = offset + lane_index() * stride + i * kWarpThreads * stride;
      return channel(i) < kSize ? load_element<kType>(view.data, at) : 0.0F;
    });
  }

  template <Type kType>
  __forceinline__ void store(const View& view, i64 offset) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (channel(i) >= kSize) continue;
      tile::store_value(view.data, kType, offset + channel(i) * view.strides[3], held[i]);
    }
  }

  __forceinline__ float sum() const {
    if constexpr (kSize == 1) return held[0];
    float total = 0;
#pragma unroll
    for (int i = 0; i < kCount; ++i) total += channel(i) < kSize ? held[i] : 0;
    return sum_over_warp(total);
  }

  /// The gradient of a gate of kGate channels that was broadcast to these.
  template <int kGate>
  __forceinline__ Channels<kGate> folded() const {
    if constexpr (kGate == kSize) {
      return *this;
    } else {
      return {{sum()}};
    }
  }
};

/// Fills a row of shared memory with `value(i)`, for each of a lane's channels.
template <int kPadded, class Value>
__forceinline__ void stage(float (&row)[kPadded], Value value) {
#pragma unroll
  for (int i = 0; i < kPadded / kWarpThreads; ++i) row[i * kWarpThreads + lane_index()] = value(i);
}

}  // namespace treadle::recurrent
