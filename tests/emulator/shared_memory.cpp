#include "shared_memory.h"

#include <cstring>

#include "fault.h"
#include "global_memory.h"
#include "machine.h"

namespace treadle::emulator {
namespace {

constexpr std::array<const char*, 3> kHolderNames = {"TMA load", "TMA store", "wgmma"};
constexpr int kNanInEveryFormat = 0xff;

constexpr std::size_t index(Holder holder) { return static_cast<std::size_t>(holder); }

}  // namespace

SharedMemory::SharedMemory(int bytes, int block, int threads)
    : block_(block),
      end_(kFirstOffset + bytes),
      window_(std::make_unique_for_overwrite<Window>()),
      holders_(end_ / kChunkBytes + 1),
      reads_(holders_.size(), threads),
      writes_(holders_.size(), threads) {
  std::memset(at(kFirstOffset), kNanInEveryFormat, bytes);
}

bool SharedMemory::is_near(const void* pointer) const {
  return address_of(pointer) - address_of(at(0)) < sizeof(Window);
}

u32 SharedMemory::offset_of(const void* pointer) const {
  return static_cast<u32>(address_of(pointer) - address_of(at(0)));
}

void SharedMemory::check(u32 offset, u32 bytes, Access access, const char* what) const {
  if (offset < kFirstOffset || u64{offset} + bytes > end_) {
    fail(what, " of ", bytes, " bytes at shared address ", hex(offset),
         " is outside shared memory, which runs from ", hex(kFirstOffset), " to ", hex(end_));
  }
  for (u32 chunk = offset / kChunkBytes; chunk * kChunkBytes < offset + bytes; ++chunk) {
    for (const Holder holder : {Holder::kTmaLoad, Holder::kTmaStore, Holder::kWgmma}) {
      const bool conflicts = access == Access::kWrite || holder == Holder::kTmaLoad;
      if (conflicts && holders_[chunk][index(holder)] != 0) {
        fail("race: ", what, access == Access::kWrite ? " writes" : " reads", " shared address ",
             hex(u64{chunk} * kChunkBytes), " while a ", kHolderNames[index(holder)], " is still ",
             holder == Holder::kTmaLoad ? "writing" : "reading", " it");
      }
    }
  }
}

void SharedMemory::require_fence(int thread, u32 offset, u32 bytes, Access access) {
  UnfencedAccesses& accesses = access == Access::kRead ? reads_ : writes_;
  for (u32 chunk = offset / kChunkBytes; chunk * kChunkBytes < offset + bytes; ++chunk) {
    accesses.add(thread, chunk);
  }
}

void SharedMemory::fence(int thread) {
  reads_.fence(thread);
  writes_.fence(thread);
}

void SharedMemory::report_missing_fence(u32 chunk, Holder holder, Access earlier) const {
  const int thread = (earlier == Access::kRead ? reads_ : writes_).first_thread(chunk);
  fail("missing fence: a ", kHolderNames[index(holder)],
       holder == Holder::kTmaLoad ? " overwrites" : " reads", " shared address ",
       hex(u64{chunk} * kChunkBytes), ", which ", thread_name(block_, thread),
       earlier == Access::kRead ? " read with ldmatrix" : " wrote",
       " and has not followed with fence_async_shared");
}

void SharedMemory::hold(u32 chunk_offset, Holder holder) {
  check(chunk_offset, kChunkBytes, holder == Holder::kTmaLoad ? Access::kWrite : Access::kRead,
        kHolderNames[index(holder)]);
  const u32 chunk = chunk_offset / kChunkBytes;
  if (writes_.has_chunk(chunk)) report_missing_fence(chunk, holder, Access::kWrite);
  if (holder == Holder::kTmaLoad && reads_.has_chunk(chunk)) {
    report_missing_fence(chunk, holder, Access::kRead);
  }
  ++holders_[chunk][index(holder)];
}

void SharedMemory::release(u32 chunk_offset, Holder holder) {
  --holders_[chunk_offset / kChunkBytes][index(holder)];
}

}  // namespace treadle::emulator
