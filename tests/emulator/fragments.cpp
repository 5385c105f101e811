// ldmatrix, stmatrix and mma.sync.
#include "fragments.h"

#include <cstring>

#include "counters.h"
#include "grid.h"
#include "numbers.h"

namespace treadle::emulator {
namespace {

u8* matrix_row(u32 address, Access access, const char* what) {
  Block& block = this_block();
  const u32 offset = block.offset_of(address, kChunkBytes, what);
  block.shared.check(offset, kChunkBytes, access, what);
  block.shared.require_fence(this_thread().index, offset, kChunkBytes, access);
  return block.shared.at(offset);
}

/// Calls `add(i, word of A, word of B)` for the eight words along the depth of each of a lane's
/// sums.
template <class Add>
void for_each_pair_of_words(const u32* a, const u32* b, const Add& add) {
  const WarpOperands& lanes = exchange("mma.sync", {a[0], a[1], a[2], a[3], b[0], b[1]});
  for (int i = 0; i < 4; ++i) {
    const auto [row, column] = fragment_cell(this_thread().lane(), i);
    for (int word = 0; word < 8; ++word) {
      add(i, lanes[row % 8 * 4 + word % 4][word / 4 * 2 + row / 8],
          lanes[column * 4 + word % 4][4 + word / 4]);
    }
  }
}

}  // namespace

void load_matrices(u32* fragment, u32 row_address, bool transpose) {
  exchange("ldmatrix");
  LaneOperands row = {};
  std::memcpy(row.data(), matrix_row(row_address, Access::kRead, "ldmatrix"), kChunkBytes);
  const WarpOperands& rows = exchange("ldmatrix", row);

  const int group = this_thread().lane() / 4;
  const int pair = this_thread().lane() % 4;
  for (int matrix = 0; matrix < 4; ++matrix) {
    const auto element = [&](int row_index, int column) -> u32 {
      return half_of(rows[8 * matrix + row_index][column / 2], column % 2);
    };
    fragment[matrix] = transpose ? element(2 * pair + 1, group) << 16 | element(2 * pair, group)
                                 : element(group, 2 * pair + 1) << 16 | element(group, 2 * pair);
  }
}

void store_matrices(u32 row_address, const u32* fragment, bool transposed) {
  const WarpOperands& fragments =
      exchange("stmatrix", {fragment[0], fragment[1], fragment[2], fragment[3]});
  const int lane = this_thread().lane();
  std::array<std::uint16_t, 8> row = {};
  for (int i = 0; i < 8; ++i) {
    const int own_row = transposed ? i : lane % 8;
    const int own_column = transposed ? lane % 8 : i;
    row[i] = half_of(fragments[own_row * 4 + own_column / 2][lane / 8], own_column % 2);
  }
  std::memcpy(matrix_row(row_address, Access::kWrite, "stmatrix"), row.data(), kChunkBytes);
  exchange("stmatrix");
}

void mma(Format format, float* d, const u32* a, const u32* b) {
  if (this_thread().lane() == 0) ++counters.mmas;
  for_each_pair_of_words(a, b, [&](int i, u32 of_a, u32 of_b) {
    for (const int k : {0, 1}) {
      d[i] += widen(format, half_of(of_a, k)) * widen(format, half_of(of_b, k));
    }
  });
}

void mma_tf32(float* d, const u32* a, const u32* b) {
  const auto cut = [](u32 bits) { return std::bit_cast<float>(bits & ~0x1fffU); };
  for_each_pair_of_words(a, b, [&](int i, u32 of_a, u32 of_b) { d[i] += cut(of_a) * cut(of_b); });
}

void mma_float64(double* d, const u32* a, const u32* b) {
  const WarpOperands& lanes = exchange("mma.sync", {a[0], a[1], a[2], a[3], b[0], b[1]});
  const auto element = [&lanes](int lane, int word) {
    return std::bit_cast<double>(u64{lanes[lane][word + 1]} << 32 | lanes[lane][word]);
  };
  for (int i = 0; i < 4; ++i) {
    const auto [row, column] = fragment_cell(this_thread().lane(), i);
    for (int k = 0; k < 4; ++k)
      d[i] += element(row % 8 * 4 + k, row / 8 * 2) * element(column * 4 + k, 4);
  }
}

void mma_bytes(bool signed_a, bool signed_b, int* d, const u32* a, const u32* b) {
  const auto byte = [](u32 word, int k, bool is_signed) {
    const u32 bits = word >> 8 * k & 0xff;
    return is_signed ? (bits ^ 0x80) - 0x80 : bits;
  };
  for_each_pair_of_words(a, b, [&](int i, u32 of_a, u32 of_b) {
    u32 sum = d[i];
    for (int k = 0; k < 4; ++k) sum += byte(of_a, k, signed_a) * byte(of_b, k, signed_b);
    d[i] = static_cast<int>(sum);
  });
}

}  // namespace treadle::emulator
