// Shares rows out among warps, and moves their columns between memory and floats.
#pragma once

#include "pointwise/float8_pair.cuh"
#include "rowwise/rows.h"
#include "tile/ptx/math.cuh"
#include "tile/ptx/thread.cuh"

namespace treadle::rowwise {

using tile::BFloat16;
using tile::Float16;
using tile::Float8E4M3;
using tile::Float8E5M2;
using tile::u16;
using tile::u32;

/// Calls `body(task)` for this warp's share of the tasks below `count`.
template <class Body>
__forceinline__ void for_each_task(i64 count, Body body) {
  constexpr int kWarps = kBlockThreads / kWarpThreads;
  const i64 first = i64{tile::block_index()} * kWarps + tile::thread_index() / kWarpThreads;
  for (i64 task = first; task < count; task += i64{tile::block_count()} * kWarps) body(task);
}

/// Calls `body(head, unit of that head)` for this thread's share of one slab of a row.
template <class Body>
__forceinline__ void for_each_unit(const Slabs& slabs, i32 slab, Body body) {
  const i32 first = slab * slabs.slab_units;
  const i32 end = tile::lesser(first + slabs.slab_units, slabs.row_units);
#pragma unroll 1
  for (i32 unit = first + tile::thread_index() % kWarpThreads; unit < end; unit += kWarpThreads) {
    body(slabs.head_units.divide(unit), slabs.head_units.remainder(unit));
  }
}

/// Calls `write(head, unit, read(head, unit))` for the same units. Memory stays busy only if
/// several reads are under way, and the compiler will not move one above a write.
template <int kAhead, class Read, class Write>
__forceinline__ void copy_units(const Slabs& slabs, i32 slab, Read read, Write write) {
  const i32 first = slab * slabs.slab_units + tile::thread_index() % kWarpThreads;
  const i32 end = tile::lesser((slab + 1) * slabs.slab_units, slabs.row_units);
  const tile::Divisor& head = slabs.head_units;
#pragma unroll 1
  for (i32 start = first; start < end; start += kAhead * kWarpThreads) {
    decltype(read(0, 0)) held[kAhead] = {};
#pragma unroll
    for (int i = 0; i < kAhead; ++i) {
      const i32 unit = start + i * kWarpThreads;
      if (unit < end) held[i] = read(head.divide(unit), head.remainder(unit));
    }
#pragma unroll
    for (int i = 0; i < kAhead; ++i) {
      const i32 unit = start + i * kWarpThreads;
      if (unit < end) write(head.divide(unit), head.remainder(unit), held[i]);
    }
  }
}

template <int kWidth>
struct Values {
  float at[kWidth];
};

/// Adjacent elements as they lie in memory. Whole words make the compiler use wide accesses.
template <class T, int kWidth>
struct alignas(tile::lesser<int>(sizeof(T) * kWidth, 16)) Columns {
  u32 words[sizeof(T) * kWidth / 4];

  [[nodiscard]] __forceinline__ float value(int i) const {
    if constexpr (sizeof(T) == 4) {
      return tile::float_from_bits(words[i]);
    } else {
      return tile::to_float(T{static_cast<u16>(words[i / 2] >> i % 2 * 16)});
    }
  }

  __forceinline__ static Columns of(const Values<kWidth>& values) {
    Columns columns;
#pragma unroll
    for (int i = 0; i < static_cast<int>(sizeof(columns) / 4); ++i) {
      const float* from = values.at + i * 4 / sizeof(T);
      if constexpr (sizeof(T) == 4) {
        columns.words[i] = tile::bits_of(from[0]);
      } else if constexpr (sizeof(T) == 2) {
        columns.words[i] = tile::pack<T>(from[0], from[1]);
      } else {
        columns.words[i] = pointwise::float8_pair<T>(from[0], from[1]) |
                           u32{pointwise::float8_pair<T>(from[2], from[3])} << 16;
      }
    }
    return columns;
  }
};

template <class T>
struct Columns<T, 1> {
  T element;

  [[nodiscard]] __forceinline__ float value(int /*i*/) const {
    if constexpr (sizeof(T) == 4) {
      return element;
    } else {
      return tile::to_float(element);
    }
  }

  __forceinline__ static Columns of(const Values<1>& values) {
    if constexpr (sizeof(T) == 4) {
      return {values.at[0]};
    } else if constexpr (sizeof(T) == 2) {
      return {{static_cast<u16>(tile::pack<T>(values.at[0], 0))}};
    } else {
      return {{static_cast<tile::u8>(pointwise::float8_pair<T>(values.at[0], 0))}};
    }
  }
};

template <class T, int kWidth>
__forceinline__ Values<kWidth> values_of(const Columns<T, kWidth>& columns) {
  Values<kWidth> values;
#pragma unroll
  for (int i = 0; i < kWidth; ++i) values.at[i] = columns.value(i);
  return values;
}

template <class T, int kWidth>
__forceinline__ Columns<T, kWidth> load(const void* data, i64 offset) {
  return *reinterpret_cast<const Columns<T, kWidth>*>(static_cast<const T*>(data) + offset);
}

template <class T, int kWidth>
__forceinline__ void store(void* data, i64 offset, const Values<kWidth>& values) {
  *reinterpret_cast<Columns<T, kWidth>*>(static_cast<T*>(data) + offset) =
      Columns<T, kWidth>::of(values);
}

/// From a row's head 0 to one of its columns.
template <int kWidth>
__forceinline__ i64 column_offset(const Rows& rows, i32 head, i32 column) {
  return head * rows.layout.head_stride + (kWidth > 1 ? column : column * rows.column_stride);
}

}  // namespace treadle::rowwise
