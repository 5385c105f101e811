// What GCC's sanitizers call in a kernel. No sanitizer library is linked: compiler.cpp has the
// linker send the calls here, under names that cannot clash with such a library's.
#include "grid.h"

namespace treadle::emulator {
namespace {

void on_access(const void* pointer, u64 bytes, Access access) {
  const u64 address = address_of(pointer);
  if ((address ^ address_of(__builtin_frame_address(0))) < kStackBytes) return;
  const EntryPoint& entry = grid().entry();
  if (address >= address_of(entry.module_start) && address < address_of(entry.module_end)) return;
  check_access(pointer, bytes, access);
}

struct TypeMismatch {
  const char* file;
  u32 line;
  u32 column;
  const void* type;
  u8 log2_alignment;
};

}  // namespace

extern "C" {

#define TREADLE_ACCESS_HOOKS(SUFFIX, BYTES, ...)                                    \
  void __wrap___asan_load##SUFFIX##_noabort(void* at __VA_OPT__(, ) __VA_ARGS__) {  \
    on_access(at, BYTES, Access::kRead);                                            \
  }                                                                                 \
  void __wrap___asan_store##SUFFIX##_noabort(void* at __VA_OPT__(, ) __VA_ARGS__) { \
    on_access(at, BYTES, Access::kWrite);                                           \
  }
TREADLE_ACCESS_HOOKS(1, 1)
TREADLE_ACCESS_HOOKS(2, 2)
TREADLE_ACCESS_HOOKS(4, 4)
TREADLE_ACCESS_HOOKS(8, 8)
TREADLE_ACCESS_HOOKS(16, 16)
TREADLE_ACCESS_HOOKS(N, bytes, long bytes)
#undef TREADLE_ACCESS_HOOKS

void __wrap___asan_handle_no_return() {}

void __wrap___ubsan_handle_type_mismatch_v1_abort(const TypeMismatch* mismatch, void* address) {
  report_misaligned(address, 1ULL << mismatch->log2_alignment);
}

// A GPU gives some value, but the host would end the process.
void __wrap___ubsan_handle_divrem_overflow_abort(void* /*place*/, void* /*a*/, void* /*b*/) {
  report_bad_division();
}
}

}  // namespace treadle::emulator
