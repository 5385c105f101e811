#pragma once

#include <array>
#include <memory>
#include <vector>

#include "device/instructions.h"
#include "unfenced_accesses.h"

namespace treadle::emulator {

inline constexpr int kMaxSharedBytes = 227 * 1024;

/// Swizzles, descriptors and ldmatrix all move memory in pieces of this size.
inline constexpr u32 kChunkBytes = 16;

/// Where a swizzle of `width` bytes (0 for none) puts the byte at `offset`.
constexpr u32 swizzled(u32 offset, u32 width) {
  return width == 0 ? offset : offset ^ ((offset >> 3) & (width - kChunkBytes));
}

/// Asynchronous instructions, which use shared memory from their issue until they land.
enum class Holder { kTmaLoad, kTmaStore, kWgmma };

/// One block's shared memory. An offset is a shared address without the block's rank.
class SharedMemory {
 public:
  /// The hardware keeps the first kilobyte for itself.
  static constexpr u32 kFirstOffset = 1024;

  SharedMemory(int bytes, int block, int threads);

  /// Unchecked.
  [[nodiscard]] u8* at(u32 offset) const { return window_->bytes.data() + offset; }

  /// True for a pointer into this memory, or not far past it.
  [[nodiscard]] bool is_near(const void* pointer) const;
  [[nodiscard]] u32 offset_of(const void* pointer) const;

  /// Reports an access that is out of bounds or races with an instruction in flight.
  void check(u32 offset, u32 bytes, Access access, const char* what) const;

  /// Notes an access, already checked, that the thread must fence before TMA or wgmma follows it.
  void require_fence(int thread, u32 offset, u32 bytes, Access access);
  void fence(int thread);
  [[nodiscard]] bool has_unfenced_reads(int thread) const { return reads_.has_thread(thread); }

  /// Reports what `check` does, and a missing fence.
  void hold(u32 chunk_offset, Holder holder);
  void release(u32 chunk_offset, Holder holder);

 private:
  // Larger than any block's memory, so that a pointer past the end is still recognised.
  struct alignas(1024) Window {
    std::array<u8, 512 * 1024UL> bytes;
  };

  [[noreturn]] void report_missing_fence(u32 chunk, Holder holder, Access earlier) const;

  int block_;
  u32 end_;
  std::unique_ptr<Window> window_;
  /// For each chunk, how many instructions of each kind hold it.
  std::vector<std::array<u16, 3>> holders_;
  UnfencedAccesses reads_;
  UnfencedAccesses writes_;
};

}  // namespace treadle::emulator
