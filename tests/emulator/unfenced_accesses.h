#pragma once

#include <algorithm>
#include <vector>

#include "device/instructions.h"

namespace treadle::emulator {

/// The chunks of shared memory that each thread of a block has read, or each has written, since its
/// last `fence_async_shared`.
class UnfencedAccesses {
 public:
  UnfencedAccesses(u32 chunks, int threads) : threads_of_chunk_(chunks), threads_(threads) {}

  void add(int thread, u32 chunk) {
    Chunks& own = threads_[thread];
    if (own.set.empty()) own.set.resize(threads_of_chunk_.size());
    if (own.set[chunk]) return;
    own.set[chunk] = true;
    own.list.push_back(chunk);
    ++threads_of_chunk_[chunk];
  }

  void fence(int thread) {
    Chunks& own = threads_[thread];
    for (const u32 chunk : own.list) {
      own.set[chunk] = false;
      --threads_of_chunk_[chunk];
    }
    own.list.clear();
  }

  [[nodiscard]] bool has_thread(int thread) const { return !threads_[thread].list.empty(); }
  [[nodiscard]] bool has_chunk(u32 chunk) const { return threads_of_chunk_[chunk] != 0; }

  /// Slow, and only for a chunk that it has.
  [[nodiscard]] int first_thread(u32 chunk) const {
    const auto found = std::ranges::find_if(
        threads_, [chunk](const Chunks& own) { return !own.set.empty() && own.set[chunk]; });
    return static_cast<int>(found - threads_.begin());
  }

 private:
  /// The set keeps the list short for a thread that never fences.
  struct Chunks {
    std::vector<bool> set;
    std::vector<u32> list;
  };

  std::vector<u16> threads_of_chunk_;
  std::vector<Chunks> threads_;
};

}  // namespace treadle::emulator
