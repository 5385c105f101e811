// Blocks of 16 x 16 numbers in one warp's registers, and their products.
//
// Every product is a * transpose(b). Both operands and the result then have the layout of an
// accumulator, so a result is an operand with no shuffle.
#pragma once

#include "delta_rule/config.h"
#include "tile/ptx/copy.cuh"
#include "tile/ptx/mma.cuh"
#include "tile/ptx/transpose.cuh"
#include "tile/tile.cuh"

namespace treadle::delta_rule {

/// Not `tile::lane_index`: these kernels have registers to keep what follows from it.
__forceinline__ int lane() { return static_cast<int>(static_cast<u32>(tile::thread_index()) % 32); }

/// A thread has two rows by four columns.
struct Block {
  float values[8];

  /// Which of the thread's rows and columns `values[i]` is in.
  static constexpr int own_row(int i) { return i / 2 % 2; }
  static constexpr int own_column(int i) { return i / 4 * 2 + i % 2; }

  static __forceinline__ int row(int i) { return lane() / 4 + 8 * own_row(i); }
  static __forceinline__ int column(int i) { return lane() % 4 * 2 + i / 4 * 8 + i % 2; }

  // The first test is known when compiling.
  static __forceinline__ bool is_on_diagonal(int i) {
    return own_row(i) == i / 4 && row(i % 2) == column(i % 2);
  }
  static __forceinline__ bool is_below_diagonal(int i) {
    return own_row(i) != i / 4 ? own_row(i) == 1 : row(i % 2) > column(i % 2);
  }
  static __forceinline__ bool is_above_diagonal(int i) {
    return own_row(i) != i / 4 ? own_row(i) == 0 : row(i % 2) < column(i % 2);
  }

  __forceinline__ float operator[](int i) const { return values[i]; }

  template <class Value>
  static __forceinline__ Block of(Value value) {
    Block block;
#pragma unroll
    for (int i = 0; i < 8; ++i) block.values[i] = value(i);
    return block;
  }
  static __forceinline__ Block filled(float value) {
    return of([&](int) { return value; });
  }
  static __forceinline__ Block identity() {
    return of([](int i) { return is_on_diagonal(i) ? 1.0F : 0.0F; });
  }
  /// 16 numbers, each repeated along its row or its column.
  static __forceinline__ Block by_row(const float* numbers) {
    const float* const first = numbers + tile::fragment_row(0);
    return of([&](int i) { return first[8 * own_row(i)]; });
  }
  static __forceinline__ Block by_column(const float* numbers) {
    const auto* pairs = reinterpret_cast<const tile::Floats<2>*>(numbers) + lane() % 4;
    const tile::Floats<2> halves[2] = {pairs[0], pairs[4]};
    return of([&](int i) { return halves[i / 4].values[i % 2]; });
  }
};

__forceinline__ Block operator*(const Block& a, const Block& b) {
  return Block::of([&](int i) { return a[i] * b[i]; });
}
__forceinline__ Block operator*(const Block& a, float b) { return a * Block::filled(b); }
__forceinline__ Block operator+(const Block& a, const Block& b) {
  return Block::of([&](int i) { return a[i] + b[i]; });
}
__forceinline__ Block operator-(const Block& a, const Block& b) {
  return Block::of([&](int i) { return a[i] - b[i]; });
}

/// Zeros where `keeps(i)` is false.
template <class Keeps>
__forceinline__ Block masked(const Block& block, Keeps keeps) {
  return Block::of([&](int i) { return keeps(i) ? block[i] : 0.0F; });
}

/// Calls `use(row, value)` in the thread that has each value of the diagonal.
template <class Use>
__forceinline__ void for_diagonal(const Block& block, Use use) {
  if (lane() % 4 != lane() / 8) return;
  const bool is_odd = lane() / 4 % 2 == 1;
  use(Block::row(0), is_odd ? block[1] : block[0]);
  use(Block::row(2), is_odd ? block[7] : block[6]);
}

/// Each row's sum, repeated along it.
__forceinline__ Block row_sums(const Block& block) {
  const float sums[2] = {tile::quad_sum(block[0] + block[1] + block[4] + block[5]),
                         tile::quad_sum(block[2] + block[3] + block[6] + block[7])};
  return Block::of([&](int i) { return sums[Block::own_row(i)]; });
}

/// The sum over the lanes that differ from this one in bits from `first_bit` up.
__forceinline__ float lane_sum(float value, int first_bit = 1) {
#pragma unroll
  for (int bit = first_bit; bit < 32; bit *= 2) value += tile::shuffle_xor(value, bit);
  return value;
}

__forceinline__ Block column_sums(const Block& block) {
  float sums[4];
#pragma unroll
  for (int own = 0; own < 4; ++own) {
    const int i = own / 2 * 4 + own % 2;
    sums[own] = lane_sum(block[i] + block[i + 2], 4);
  }
  return Block::of([&](int i) { return sums[Block::own_column(i)]; });
}

// These undo `Block::by_row` and `Block::by_column`.
__forceinline__ void store_by_row(float* numbers, const Block& block) {
  float* const first = numbers + tile::fragment_row(0);
  if (lane() % 4 != 0) return;
  first[0] = block[0];
  first[8] = block[2];
}
__forceinline__ void store_by_column(float* numbers, const Block& block) {
  if (lane() >= 4) return;
  auto* pairs = reinterpret_cast<tile::Floats<2>*>(numbers) + lane();
  pairs[0] = {block[0], block[1]};
  pairs[4] = {block[4], block[5]};
}

/// For a product in TF32, which has the range of float32 and three more bits than bfloat16. The
/// product truncates, so this adds what that takes on average. It is one instruction, keeps a NaN,
/// and changes no value that TF32 can hold.
__forceinline__ Block rounded(const Block& block) { return block * (1 + 0.72F / 2048); }

/// What a product sees of a rounded block. Any other use of one goes through this.
__forceinline__ Block truncated(const Block& block) {
  return Block::of(
      [&](int i) { return tile::float_from_bits(tile::bits_of(block[i]) & ~0x1fffU); });
}

/// sums + a * transpose(b), of rounded operands. The instruction takes the columns in another order
/// than an accumulator has them, but the same one in both operands.
__forceinline__ Block product(const Block& a, const Block& b, Block sums = {}) {
  using tile::bits_of;
#pragma unroll
  for (int i = 0; i < 8; i += 4) {
    const u32 left[4] = {bits_of(a[i]), bits_of(a[i + 2]), bits_of(a[i + 1]), bits_of(a[i + 3])};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const u32 right[2] = {bits_of(b[i + 2 * half]), bits_of(b[i + 2 * half + 1])};
      tile::mma_tf32(&sums.values[4 * half], left, right);
    }
  }
  return sums;
}

__forceinline__ Block transposed(const Block& block) { return product(Block::identity(), block); }

/// A block in shared memory, laid out so that neither way of reading it has a bank conflict.
struct alignas(16) SharedBlock {
  float values[kBlock * kBlock];

  __forceinline__ void store(const Block& block) {
#pragma unroll
    for (int i = 0; i < 8; i += 2) {
      *reinterpret_cast<tile::Floats<2>*>(&values[32 * i + place(lane() / 4, lane() % 4 * 2)]) = {
          block[i], block[i + 1]};
    }
  }
  [[nodiscard]] __forceinline__ Block load() const {
    tile::Floats<2> pairs[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      pairs[i] = *reinterpret_cast<const tile::Floats<2>*>(
          &values[64 * i + place(lane() / 4, lane() % 4 * 2)]);
    }
    return Block::of([&](int i) { return pairs[i / 2].values[i % 2]; });
  }
  [[nodiscard]] __forceinline__ Block load_transposed() const {
    return Block::of([&](int i) {
      return values[64 * (i / 4) + 128 * Block::own_row(i) +
                    place(lane() % 4 * 2 + i % 2, lane() / 4)];
    });
  }

  // Another layout, for a block that will only be a left operand.
  __forceinline__ void store_left(const Block& block) {
#pragma unroll
    for (int i = 0; i < 8; i += 4) {
      *reinterpret_cast<tile::Floats<4>*>(&values[32 * i + 4 * lane()]) = {
          block[i], block[i + 2], block[i + 1], block[i + 3]};
    }
  }
  [[nodiscard]] __forceinline__ Block load_left() const {
    const auto* const own = reinterpret_cast<const tile::Floats<4>*>(values) + lane();
    const tile::Floats<4> halves[2] = {own[0], own[32]};
    return Block::of([&](int i) { return halves[i / 4].values[i % 2 * 2 + Block::own_row(i)]; });
  }

 private:
  /// Within one of the four 8 x 8 quarters.
  static __forceinline__ int place(int row, int column) { return 8 * (row ^ row / 4) + column; }
};

/// The operand that a block will be. The two want its registers in different orders, and a load in
/// the other order costs a move for each.
enum class Side { kLeft, kRight };

/// What this lane names to ldmatrix for a block in shared memory: with its 8 x 8 quarters taken
/// down the columns, and along the rows.
struct BlockAddress {
  u32 down, along;

  /// `address` takes a row of the block, and 0 or 1 for the half of it.
  template <class Address>
  static __forceinline__ BlockAddress of(int lane, Address address) {
    return {address(lane % 16, lane / 16), address(lane % 8 + lane / 16 * 8, lane / 8 % 2)};
  }
};

/// A block of 16-bit elements. In memory it is four plain 8 x 8 matrices, one for each word.
template <class Element>
struct Packed {
  u32 words[4];

  static __forceinline__ Packed of(const Block& block) {
    Packed packed;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      packed.words[i] = tile::pack<Element>(block[2 * i], block[2 * i + 1]);
    }
    return packed;
  }
  [[nodiscard]] __forceinline__ Block widen() const {
    return Block::of([&](int i) {
      return tile::to_float(Element{static_cast<tile::u16>(words[i / 2] >> 16 * (i % 2))});
    });
  }

  [[nodiscard]] __forceinline__ Packed transposed() const {
    Packed packed = crossed();
#pragma unroll
    for (u32& word : packed.words) word = tile::transpose_matrix(word);
    return packed;
  }

  // Shared memory. The stores need Hopper.
  static __forceinline__ Packed load(const BlockAddress& address, Side side = Side::kLeft) {
    Packed packed;
    tile::load_matrices(packed.words, side == Side::kLeft ? address.down : address.along);
    return side == Side::kLeft ? packed : packed.crossed();
  }
  static __forceinline__ Packed load_transposed(const BlockAddress& address,
                                                Side side = Side::kLeft) {
    Packed packed;
    tile::load_matrices_transposed(packed.words,
                                   side == Side::kLeft ? address.along : address.down);
    return side == Side::kLeft ? packed : packed.crossed();
  }
  __forceinline__ void store(const BlockAddress& address) const {
    tile::store_matrices(address.down, words);
  }
  __forceinline__ void store_transposed(const BlockAddress& address) const {
    tile::store_matrices_transposed(address.along, words);
  }

  // Any memory.
  static __forceinline__ Packed read(const u32* block) {
    return {block[lane()], block[32 + lane()], block[64 + lane()], block[96 + lane()]};
  }
  __forceinline__ void write(u32* block) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) block[32 * i + lane()] = words[i];
  }

 private:
  [[nodiscard]] __forceinline__ Packed crossed() const {
    return {words[0], words[2], words[1], words[3]};
  }
};

// A warp's part of a warpgroup's tile, by block of columns.
template <int kColumns>
__forceinline__ Block& block_of(tile::Accumulator<kColumns>& sums, int block) {
  return reinterpret_cast<Block*>(sums.values)[block];
}
template <class Element, int kColumns>
__forceinline__ Packed<Element>& block_of(tile::RegisterTile<Element, kColumns>& operand,
                                          int block) {
  return reinterpret_cast<Packed<Element>*>(operand.values)[block];
}

/// One of an array of packed blocks.
__forceinline__ BlockAddress packed_address(u32 blocks, int index, int own_lane = lane()) {
  return BlockAddress::of(own_lane, [&](int row, int half) {
    return blocks + index * kPackedBytes + 16 * (16 * half + row);
  });
}

/// A block of a swizzled tile.
template <class Tile>
__forceinline__ BlockAddress tile_address(Tile tile, int row_block, int column_block,
                                          int own_lane = lane()) {
  return BlockAddress::of(own_lane, [&](int row, int half) {
    return Tile::right_of(tile.chunk(row, 8 * half), kBlock * column_block) +
           row_block * kBlock * tile::kPanelRowBytes;
  });
}

/// Into a block of a swizzled tile.
template <bool kPortable, class Element, class Tile>
__forceinline__ void store_in_tile(const Packed<Element>& packed, Tile tile, int row_block,
                                   int column_block) {
  if constexpr (kPortable) {
    const u32 first = tile.chunk(Block::row(0), 0) + 2 * Block::column(0) +
                      row_block * kBlock * tile::kPanelRowBytes;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      tile::shared_object<u32>(Tile::right_of(first, kBlock * column_block + i / 2 * 8) +
                               i % 2 * 8 * tile::kPanelRowBytes) = packed.words[i];
    }
  } else {
    packed.store(tile_address(tile, row_block, column_block));
  }
}

template <class Element>
__forceinline__ Block product(const Packed<Element>& a, const Packed<Element>& b, Block sums = {}) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const u32 right[2] = {b.words[half], b.words[half + 2]};
    tile::mma<Element>(&sums.values[4 * half], a.words, right);
  }
  return sums;
}

}  // namespace treadle::delta_rule
