#pragma once

#include <sys/mman.h>

#include <boost/context/stack_context.hpp>
#include <new>
#include <vector>

#include "global_memory.h"

namespace treadle::emulator {

/// A Boost.Context allocator that keeps its stacks for the next launch. Only one launch runs at a
/// time, so it needs no lock.
class StackPool {
 public:
  static boost::context::stack_context allocate() {
    if (unused().empty()) grow();
    const boost::context::stack_context stack = unused().back();
    unused().pop_back();
    return stack;
  }

  static void deallocate(const boost::context::stack_context& stack) { unused().push_back(stack); }

 private:
  static std::vector<boost::context::stack_context>& unused() {
    static std::vector<boost::context::stack_context> stacks;
    return stacks;
  }

  static void grow() {
    constexpr u64 kCount = 128;
    constexpr u64 kBytes = (kCount + 1) * kStackBytes;
    void* memory = mmap(nullptr, kBytes, PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (memory == MAP_FAILED) throw std::bad_alloc();
    // A thread touches a few kilobytes of its stack; huge pages would commit all of it.
    madvise(memory, kBytes, MADV_NOHUGEPAGE);
    const u64 first = (address_of(memory) / kStackBytes + 1) * kStackBytes;
    for (u64 i = 0; i < kCount; ++i) {
      // Staggered tops keep the lanes of a warp out of each other's cache sets.
      boost::context::stack_context stack;
      stack.size = kStackBytes - i % 16 * 256;
      stack.sp = pointer_to(first + i * kStackBytes + stack.size);
      unused().push_back(stack);
    }
  }
};

}  // namespace treadle::emulator
