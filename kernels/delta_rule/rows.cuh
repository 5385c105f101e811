// Moves one head's rows of a chunk between global memory and blocks or tiles.
#pragma once

#include "delta_rule/block.cuh"
#include "delta_rule/parameters.h"
#include "tile/values.cuh"

namespace treadle::delta_rule {

__forceinline__ u32 shared_at(int offset) {
  return tile::shared_address(tile::shared_memory()) + offset;
}

template <class T>
__forceinline__ T* shared_pointer(int offset) {
  return reinterpret_cast<T*>(tile::shared_memory() + offset);
}

/// Keeps what follows from `value` from being computed any sooner.
__forceinline__ void forget(i32& value) {
  u32 bits = value;
  tile::make_opaque(bits);
  value = static_cast<i32>(bits);
}

using tile::widen;

__forceinline__ void narrow(float& to, float value) { to = value; }
template <class Element>
__forceinline__ void narrow(Element& to, float value) {
  to = {static_cast<tile::u16>(tile::pack<Element>(value, 0))};
}

__forceinline__ Origin at_updates(const Chunk& chunk, i32 head) {
  return {chunk.sequence.batch, chunk.first_update(), head};
}
__forceinline__ Origin at_tokens(const Chunk& chunk, i32 head) {
  return {chunk.sequence.batch, chunk.first_token(), head};
}

/// The rows of a tensor that a thread has in a block of steps by channels.
struct OwnRows {
  i32 rows[2];

  /// `row_of` takes a step of the chunk.
  template <class RowOf>
  static __forceinline__ OwnRows of(int block, RowOf row_of) {
    return {row_of(kBlock * block + Block::row(0)), row_of(kBlock * block + Block::row(2))};
  }
  [[nodiscard]] __forceinline__ i32 row(int i) const { return rows[Block::own_row(i)]; }
  static __forceinline__ int channel(int i) { return Block::column(i); }
  static constexpr int channels_from_first(int i) { return i / 4 * 8 + i % 2; }
};

/// The same in a block of channels by steps.
struct OwnColumns {
  i32 rows[4];

  template <class RowOf>
  static __forceinline__ OwnColumns of(int block, RowOf row_of) {
    const int first = kBlock * block + tile::fragment_column();
    return {row_of(first), row_of(first + 1), row_of(first + 8), row_of(first + 9)};
  }
  [[nodiscard]] __forceinline__ i32 row(int i) const { return rows[Block::own_column(i)]; }
  static __forceinline__ int channel(int i) { return Block::row(i); }
  static constexpr int channels_from_first(int i) { return 8 * Block::own_row(i); }
};

/// Neighbours in a row, read or written in one access.
template <class Element, int kCount>
struct alignas(tile::lesser<int>(kCount * sizeof(Element), 16)) Run {
  Element values[kCount];
};

/// Rows start on 16 bytes. One of -1 reads as zeros, and is not written. Tiles and packed blocks
/// need 16-bit elements.
template <class Element>
struct Rows {
  Element* data;
  i32 stride;

  static __forceinline__ Rows of(const Strided& tensor, const Origin& origin) {
    return {static_cast<Element*>(tensor.data) + tensor.offset(origin),
            static_cast<i32>(tensor.row)};
  }
  /// Tile `index` of the workspace.
  static __forceinline__ Rows of(void* tiles, i64 index, int columns) {
    return {static_cast<Element*>(tiles) + index * kChunk * columns, columns};
  }

  [[nodiscard]] __forceinline__ Element* at(i32 row, int column) const {
    return data + static_cast<u32>(row * stride + column);
  }

  [[nodiscard]] __forceinline__ Block gather(const OwnRows& own, int block) const {
    Run<Element, 2> pairs[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const Element* first = at(tile::greater(own.rows[i % 2], 0), Block::column(0));
      pairs[i] = *reinterpret_cast<const Run<Element, 2>*>(first + kBlock * block + i / 2 * 8);
    }
    return Block::of(
        [&](int i) { return own.row(i) >= 0 ? widen(pairs[i / 2].values[i % 2]) : 0; });
  }
  [[nodiscard]] __forceinline__ Block gather(const OwnColumns& own, int block) const {
    return Block::of([&](int i) {
      const Element* first = at(tile::greater(own.row(i), 0), kBlock * block + Block::row(0));
      const float value = widen(first[8 * Block::own_row(i)]);
      return own.row(i) >= 0 ? value : 0.0F;
    });
  }

  __forceinline__ void scatter(const OwnRows& own, int block, const Block& values) const {
    if constexpr (sizeof(Element) == 2) {
      write(own, block, values);
    } else {
#pragma unroll
      for (int i = 0; i < 8; i += 2) {
        tile::store_global_if(own.row(i) >= 0,
                              at(own.row(i), Block::column(0)) + kBlock * block + i / 4 * 8,
                              tile::bits_of(values[i]), tile::bits_of(values[i + 1]));
      }
    }
  }
  __forceinline__ void scatter(const OwnColumns& own, int block, const Block& values) const {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      Element* first = at(own.row(i), kBlock * block + Block::row(0));
      if (own.row(i) >= 0) narrow(first[8 * Block::own_row(i)], values[i]);
    }
  }

  /// Brings a row into L2. Two neighbouring lanes share it.
  template <int kColumns>
  __forceinline__ void prefetch(i32 row) const {
    constexpr int kEach = 64 / sizeof(Element);
    const Element* first = at(tile::greater(row, 0), lane() % 2 * kEach);
#pragma unroll
    for (int column = 0; column < kColumns; column += 2 * kEach) tile::prefetch(first + column);
  }

  /// Starts to copy eight elements.
  __forceinline__ void copy(u32 destination, i32 row, int column) const {
    tile::copy_async_or_zeros(destination, at(tile::greater(row, 0), column), row >= 0);
  }

  /// A warp starts to copy the rows of one block of steps.
  template <int kColumns, class RowOf>
  __forceinline__ void copy(tile::SharedTile<Element, kChunk, kColumns> to, int block,
                            RowOf row_of) const {
#pragma unroll
    for (int pass = 0; pass < 4; ++pass) {
      const int step = kBlock * block + 4 * pass + lane() / 8;
      const i32 row = row_of(step);
#pragma unroll
      for (int first = 0; first < kColumns; first += 64) {
        const int column = first + lane() % 8 * 8;
        if (first + 64 <= kColumns || column < kColumns) copy(to.chunk(step, column), row, column);
      }
    }
  }

  /// Here a row of -1 reads as the chunk's first.
  [[nodiscard]] __forceinline__ Packed<Element> read(const OwnRows& own, int column_block) const {
    Packed<Element> packed;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const Element* first = at(tile::greater(own.rows[i % 2], 0), Block::column(0));
      packed.words[i] = *reinterpret_cast<const u32*>(first + kBlock * column_block + i / 2 * 8);
    }
    return packed;
  }

  __forceinline__ void write(const OwnRows& own, int column_block, const Block& block) const {
    write(own, column_block, Packed<Element>::of(block));
  }
  /// Neighbouring lanes trade halves first, so that a quad writes a whole 32-byte sector at once.
  __forceinline__ void write(const OwnRows& own, int column_block,
                             const Packed<Element>& packed) const {
    const bool is_odd = lane() % 2 == 1;
    const int column = Block::column(0) + (is_odd ? 6 : 0);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const u32 left = packed.words[half];
      const u32 right = packed.words[half + 2];
      const u32 received = tile::shuffle_xor(is_odd ? left : right, 1);
      tile::store_global_if(own.rows[half] >= 0, at(own.rows[half], column) + kBlock * column_block,
                            is_odd ? received : left, is_odd ? right : received);
    }
  }
};

/// `threads` threads, of which this is `thread`, start to copy `kBytes`.
template <int kBytes, int kThreads>
__forceinline__ void copy_bytes(u32 destination, const void* source, int thread) {
#pragma unroll
  for (int first = 0; first < kBytes; first += 16 * kThreads) {
    const int offset = first + 16 * thread;
    if (first + 16 * kThreads <= kBytes || offset < kBytes) {
      tile::copy_async<16>(destination + offset, static_cast<const char*>(source) + offset);
    }
  }
}

}  // namespace treadle::delta_rule
