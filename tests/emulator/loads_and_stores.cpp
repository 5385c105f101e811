// What a single thread does to memory: plain accesses, atomics and cp.async.
#include <cstring>

#include "fault.h"
#include "grid.h"

namespace treadle::emulator {

u8* shared_memory() { return this_block().shared.at(SharedMemory::kFirstOffset); }

u32 shared_address(const void* pointer) {
  const Block& block = this_block();
  if (!block.shared.is_near(pointer)) fail(pointer, " is not a pointer into shared memory");
  return block.address_of(block.shared.offset_of(pointer));
}

void check_access(const void* address, u64 bytes, Access access) {
  const char* what = access == Access::kRead ? "a load" : "a store";
  SharedMemory& shared = this_block().shared;
  if (shared.is_near(address)) {
    const u32 offset = shared.offset_of(address);
    shared.check(offset, static_cast<u32>(bytes), access, what);
    if (access == Access::kWrite) {
      shared.require_fence(this_thread().index, offset, static_cast<u32>(bytes), access);
    }
  } else {
    grid().global_memory().check(address_of(address), bytes, what);
  }
}

void report_misaligned(const void* address, u64 alignment) {
  fail("an access at ", address, " is misaligned: it needs a multiple of ", alignment);
}

int atomic_add(int* address, int value) {
  if (address_of(address) % sizeof(int) != 0) report_misaligned(address, sizeof(int));
  // A thread may be spinning on this value.
  grid().yield();
  check_access(address, sizeof(int), Access::kWrite);
  const int before = *address;
  *address = static_cast<int>(static_cast<u32>(before) + static_cast<u32>(value));
  return before;
}

void copy_async(u32 destination, const void* source, int bytes, int source_bytes) {
  Block& block = this_block();
  const u32 offset = block.offset_of(destination, bytes, "cp.async");
  block.shared.check(offset, bytes, Access::kWrite, "cp.async");
  if (source_bytes < 0 || source_bytes > bytes) {
    fail("cp.async of ", bytes, " bytes cannot read ", source_bytes);
  }
  if (address_of(source) % bytes != 0) report_misaligned(source, bytes);
  if (source_bytes > 0) grid().global_memory().check(address_of(source), source_bytes, "cp.async");

  this_thread().copies.issue([target = block.shared.at(offset), source, bytes, source_bytes] {
    std::memset(target, 0, bytes);
    if (source_bytes > 0) std::memcpy(target, source, source_bytes);
  });
}

void copy_commit() { this_thread().copies.groups.commit(); }

void copy_wait(int pending) {
  CopyQueue& copies = this_thread().copies;
  copies.wait_for(copies.groups.await(pending), "its cp.async");
}

void mbarrier_arrive_after_copies(u32 barrier) {
  Block& block = this_block();
  const u32 offset = block.offset_of(barrier, sizeof(u64), "an mbarrier");
  mbarrier_at(block, offset);
  this_thread().copies.issue([&block, offset] { arrive(block, offset, 0); });
}

}  // namespace treadle::emulator
