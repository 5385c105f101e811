// Pooling on the device: a thread for each unit of channels of each pixel.
#pragma once

#include "conv/pool.h"
#include "pointwise/pack.cuh"
#include "tile/ptx/thread.cuh"

namespace treadle::conv {

template <class Stored, int kLanes>
struct DeviceLanes {
  using Value = pointwise::Held<Stored>;
  static constexpr int kWidth = kLanes;

  static __forceinline__ Value lowest() { return pointwise::from_bits<float>(0xFF800000U); }

  __forceinline__ void load(const Image& image, i64 offset, Value* values) const {
    read<Stored>(image, offset, values);
  }
  __forceinline__ void load(const Image& image, i64 offset, i32* values) const {
    read<i32>(image, offset, values);
  }
  __forceinline__ void store(const Image& image, i64 offset, const Value* values) const {
    write<Stored>(image, offset, values);
  }
  __forceinline__ void store(const Image& image, i64 offset, const i32* values) const {
    write<i32>(image, offset, values);
  }

 private:
  template <class T>
  static __forceinline__ void read(const Image& image, i64 offset, pointwise::Held<T>* values) {
    const auto pack = pointwise::Pack<T, kWidth>::at(image.data, offset);
#pragma unroll
    for (int k = 0; k < kWidth; ++k) values[k] = pack.value(k);
  }
  template <class T>
  static __forceinline__ void write(const Image& image, i64 offset,
                                    const pointwise::Held<T>* values) {
    pointwise::Pack<T, kWidth>::at(image.data, offset) = pointwise::Pack<T, kWidth>::of(values);
  }
};

template <PoolWork kWork, class Stored, int kWidth>
__forceinline__ void pool_pixels(const PoolParameters& p) {
  const i64 units = p.channels / kWidth;
  // Neighbouring threads write neighbouring elements.
  const bool channels_are_last = p.result.channel_stride <= p.result.strides[2];
  const i64 inner = channels_are_last ? units : p.pixels;
  for (i64 i = i64{tile::block_index()} * kThreads + tile::thread_index(); i < units * p.pixels;
       i += i64{tile::block_count()} * kThreads) {
    const auto slow = static_cast<i32>(i / inner);
    const auto fast = static_cast<i32>(i - slow * inner);
    pool_pixel(p, kWork, channels_are_last ? slow : fast,
               (channels_are_last ? fast : slow) * kWidth, DeviceLanes<Stored, kWidth>());
  }
}

}  // namespace treadle::conv
