// A wgmma starts once its whole warpgroup has issued it. It reads its operands and writes D all at
// once, as late as the schedule allows.
#include <algorithm>
#include <cstring>

#include "counters.h"
#include "fault.h"
#include "fragments.h"
#include "grid.h"
#include "numbers.h"

namespace treadle::emulator {
namespace {

constexpr int kRows = 64;
constexpr int kDepth = 16;
constexpr int kMaxWidth = 256;
constexpr int kChunkElements = 8;

/// An operand as floats, indexed by k and then by m or n.
using Operand = std::array<std::array<float, kMaxWidth>, kDepth>;

struct Descriptor {
  explicit Descriptor(u64 bits)
      : start(field(bits, 0)),
        leading_bytes(field(bits, 16)),
        stride_bytes(field(bits, 32)),
        swizzle(bits >> 62 == 0 ? 0 : 256 >> (bits >> 62)) {
    constexpr u64 kKnownBits = 0xc000'3fff'3fff'3fff;
    if ((bits & ~kKnownBits) != 0) {
      fail("the wgmma descriptor ", hex(bits), " has a base offset or sets reserved bits");
    }
    if (swizzled(start, swizzle) != start) {
      fail("the wgmma descriptor ", hex(bits), " is misaligned: ", hex(start),
           " is not in the first row of a ", swizzle, "-byte swizzle");
    }
  }

  /// The chunk of row `mn` that starts at `k`.
  [[nodiscard]] u32 k_major(u32 mn, u32 k) const {
    const u32 eight_rows = start + mn / 8 * stride_bytes;
    if (swizzle == 0) return eight_rows + mn % 8 * kChunkBytes + k / 8 * leading_bytes;
    return swizzled(eight_rows + mn % 8 * swizzle + 2 * k, swizzle);
  }

  /// The chunk of row `k` that starts at `mn`.
  [[nodiscard]] u32 mn_major(u32 mn, u32 k) const {
    if (swizzle == 0) {
      return start + mn / 8 * stride_bytes + k % 8 * kChunkBytes + k / 8 * leading_bytes;
    }
    const u32 panel = start + 2 * mn / swizzle * leading_bytes;
    return swizzled(panel + k / 8 * stride_bytes + k % 8 * swizzle + 2 * mn % swizzle, swizzle);
  }

  static u32 field(u64 bits, int shift) { return (bits >> shift & 0x3fff) * kChunkBytes; }

  u32 start;
  u32 leading_bytes;
  u32 stride_bytes;
  u32 swizzle;
};

/// Holds an operand's chunks, and returns them in the order of its rows in shared memory.
std::vector<u32> hold_operand(SharedMemory& shared, u64 bits, int extent, bool is_mn_major) {
  const Descriptor descriptor(bits);
  const int rows = is_mn_major ? kDepth : extent;
  const int columns = is_mn_major ? extent : kDepth;
  std::vector<u32> chunks;
  chunks.reserve(rows * columns / kChunkElements);
  for (int row = 0; row < rows; ++row) {
    for (int column = 0; column < columns; column += kChunkElements) {
      chunks.push_back(is_mn_major ? descriptor.mn_major(column, row)
                                   : descriptor.k_major(row, column));
      shared.hold(chunks.back(), Holder::kWgmma);
    }
  }
  return chunks;
}

/// 8-bit elements lie like 16-bit ones, of which `byte` is read. TF32 takes two, and leaves a 0.
void read_operand(SharedMemory& shared, const std::vector<u32>& chunks, Format format,
                  bool is_mn_major, bool is_second_kind, int byte, Operand& operand) {
  std::array<u16, std::size_t{kDepth} * kMaxWidth> bits;
  std::array<float, bits.size()> values;
  const int count = static_cast<int>(chunks.size()) * kChunkElements;
  for (std::size_t i = 0; i < chunks.size(); ++i) {
    std::memcpy(&bits[i * kChunkElements], shared.at(chunks[i]), kChunkBytes);
    if (byte == 0) shared.release(chunks[i], Holder::kWgmma);
  }
  if (format == Format::kFloat8) {
    for (int i = 0; i < count; ++i)
      values[i] = widen_float8(is_second_kind, bits[i] >> 8 * byte & 0xff);
  } else if (format == Format::kInteger8) {
    for (int i = 0; i < count; ++i) {
      const int code = bits[i] >> 8 * byte & 0xff;
      values[i] = static_cast<float>(is_second_kind && code > 127 ? code - 256 : code);
    }
  } else if (format == Format::kTf32) {
    for (int i = 0; i < count; ++i) {
      values[i] =
          i % 2 == 0 ? 0 : std::bit_cast<float>(u32{bits[i]} << 16 | (bits[i - 1] & 0xe000U));
    }
  } else if (format == Format::kBFloat16) {
    for (int i = 0; i < count; ++i) values[i] = widen_bfloat16(bits[i]);
  } else {
    for (int i = 0; i < count; ++i) values[i] = widen_float16(bits[i]);
  }
  const int extent = count / kDepth;
  for (int k = 0; k < kDepth; ++k) {
    for (int mn = 0; mn < extent; ++mn) {
      operand[k][mn] = values[is_mn_major ? k * extent + mn : mn * kDepth + k];
    }
  }
}

Cell warpgroup_cell(int thread, int i) {
  const Cell cell = fragment_cell(thread % kWarpThreads, i);
  return {thread / kWarpThreads * 16 + cell.row, cell.column};
}

void read_registers(const Wgmma& wgmma, int byte, Operand& a) {
  const WgmmaShape& shape = wgmma.shape;
  for (int thread = 0; thread < kWarpgroupThreads; ++thread) {
    for (int i = 0; i < 8; ++i) {
      const auto [row, k] = warpgroup_cell(thread, i);
      const u16 bits = half_of(wgmma.a[thread][i / 2], i % 2);
      a[k][row] = shape.format == Format::kFloat8
                      ? widen_float8(shape.a_is_second_kind, bits >> 8 * byte & 0xff)
                      : widen(shape.format, bits);
    }
  }
}

using Floats = float __attribute__((vector_size(16)));
using Integers = int __attribute__((vector_size(16)));
using Words = u32 __attribute__((vector_size(16)));

Floats four_at(const float* first) {
  Floats four;
  std::memcpy(&four, first, sizeof four);
  return four;
}

/// Sixteen products of bytes are exact in a float.
void add(Format format, float* d, Floats terms) {
  Floats sums = four_at(d);
  if (format == Format::kInteger8) {
    const Integers whole = __builtin_convertvector(terms, Integers);
    sums = std::bit_cast<Floats>(std::bit_cast<Words>(sums) + std::bit_cast<Words>(whole));
  } else {
    sums += terms;
  }
  std::memcpy(d, &sums, sizeof sums);
}

/// The four threads of a quad share two rows, and each has two of every eight columns.
void multiply_for_quad(const Wgmma& wgmma, const Operand& a, const Operand& b, int quad) {
  const int row = warpgroup_cell(quad, 0).row;
  std::array<Floats, kDepth> upper;
  std::array<Floats, kDepth> lower;
  for (int k = 0; k < kDepth; ++k) {
    upper[k] = a[k][row] - Floats{};
    lower[k] = a[k][row + 8] - Floats{};
  }
  const Format format = wgmma.shape.format;
  for (int column = 0; column < wgmma.shape.width; column += 4) {
    Floats x = {};
    Floats y = {};
#pragma GCC unroll 16
    for (int k = 0; k < kDepth; ++k) {
      x += upper[k] * four_at(&b[k][column]);
      y += lower[k] * four_at(&b[k][column]);
    }
    const int thread = quad + column % 8 / 2;
    add(format, wgmma.d[thread] + column / 8 * 4, Floats{x[0], x[1], y[0], y[1]});
    add(format, wgmma.d[thread + 1] + column / 8 * 4, Floats{x[2], x[3], y[2], y[3]});
  }
}

void execute(SharedMemory& shared, const Wgmma& wgmma, int byte) {
  const WgmmaShape& shape = wgmma.shape;
  Operand a;
  Operand b;
  if (wgmma.a_chunks.empty()) {
    read_registers(wgmma, byte, a);
  } else {
    read_operand(shared, wgmma.a_chunks, shape.format, shape.transpose_a, shape.a_is_second_kind,
                 byte, a);
  }
  read_operand(shared, wgmma.b_chunks, shape.format, shape.transpose_b, shape.b_is_second_kind,
               byte, b);

  if (!shape.accumulate && byte == 0) {
    for (float* d : wgmma.d) std::fill_n(d, shape.width / 2, 0.0F);
  }
  for (int quad = 0; quad < kWarpgroupThreads; quad += 4) multiply_for_quad(wgmma, a, b, quad);
}

Warpgroup& this_warpgroup() {
  return this_block().warpgroups[this_thread().index / kWarpgroupThreads];
}

void start(Wgmma& wgmma) {
  SharedMemory& shared = this_block().shared;
  const WgmmaShape& shape = wgmma.shape;
  if (wgmma.a[0] == nullptr) {
    wgmma.a_chunks = hold_operand(shared, shape.a_descriptor, kRows, shape.transpose_a);
  }
  wgmma.b_chunks = hold_operand(shared, shape.b_descriptor, shape.width, shape.transpose_b);
  ++counters.wgmmas;
  grid().defer([&shared, &warpgroup = this_warpgroup()] {
    const Wgmma& first = warpgroup.in_flight.front();
    execute(shared, first, 0);
    if (first.shape.format == Format::kFloat8 || first.shape.format == Format::kInteger8)
      execute(shared, first, 1);
    warpgroup.in_flight.pop_front();
    ++warpgroup.landed;
    if (warpgroup.landed >= warpgroup.first_awaited) {
      warpgroup.first_awaited = ~u64{0};
      grid().wake(warpgroup.waiters);
    }
  });
}

}  // namespace

void wgmma(const WgmmaShape& shape, float* d, const u32* a) {
  Thread& thread = this_thread();
  Warpgroup& warpgroup = this_warpgroup();
  const u64 position = thread.wgmmas.issued++ - warpgroup.landed;
  if (position == warpgroup.in_flight.size()) warpgroup.in_flight.emplace_back().shape = shape;

  Wgmma& instruction = warpgroup.in_flight[position];
  if (instruction.shape != shape) {
    fail("a wgmma's shape or descriptors differ between the threads of a warpgroup");
  }
  instruction.d[thread.index % kWarpgroupThreads] = d;
  instruction.a[thread.index % kWarpgroupThreads] = a;
  if (++instruction.threads_issued == kWarpgroupThreads) start(instruction);
}

void wgmma_commit() { this_thread().wgmmas.commit(); }

void wgmma_wait(int pending) {
  Warpgroup& warpgroup = this_warpgroup();
  const u64 needed = this_thread().wgmmas.await(pending);
  while (warpgroup.landed < needed) {
    warpgroup.first_awaited = std::min(warpgroup.first_awaited, needed);
    grid().wait(warpgroup.waiters, [&warpgroup] {
      return text("a wgmma that only ", warpgroup.in_flight.front().threads_issued,
                  " threads of the warpgroup have issued");
    });
  }
  exchange("wgmma_wait");
}

}  // namespace treadle::emulator
