// What a compiled kernel calls in the emulator. Like kernels, it includes no system header.
#pragma once

#pragma GCC visibility push(default)
namespace treadle::emulator {

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;

/// A thread's stack is this large and this aligned, so one comparison finds an address in it.
inline constexpr u64 kStackBytes = 256 * 1024ULL;

/// A module exports one of these for each kernel, as "treadle_entry_" and the kernel's name.
struct EntryPoint {
  u64 parameter_bytes;
  void (*run)(const void* parameter);
  /// From its launch bounds.
  int blocks_per_sm;
  /// The module's memory, which holds the kernel's constants.
  const char* module_start;
  const char* module_end;
};

enum class Access { kRead, kWrite };
enum class Format { kFloat16, kBFloat16, kFloat32, kFloat8, kInteger8, kTf32 };

struct WgmmaShape {
  int width;
  Format format;
  bool transpose_a;
  bool transpose_b;
  bool accumulate;
  u64 a_descriptor;
  u64 b_descriptor;
  /// E5M2 among FP8, and signed among integers.
  bool a_is_second_kind = false;
  bool b_is_second_kind = false;

  bool operator==(const WgmmaShape&) const = default;
};

// threads.cpp
int thread_index();
int block_index();
int block_count();
u32 shuffle(u32 value, int lane);
u32 ballot(bool vote);
void sync_warp();
bool elect_one();
void shrink_registers(int registers);
void grow_registers(int registers);

// barriers.cpp
void sync_block();
void sync_cluster();
void named_barrier(int barrier, int threads, bool wait);

// mbarrier.cpp
void mbarrier_init(u32 barrier, int arrivals);
void mbarrier_arrive(u32 barrier, int expected_bytes);
void mbarrier_arrive_at(u32 barrier, int rank);
void send_to(int rank, u32 address, const int* words, u32 barrier);
void store_at(int rank, u32 address, const int* words, u32 barrier);
void mbarrier_wait(u32 barrier, u32 parity);

// loads_and_stores.cpp
[[gnu::const]] u8* shared_memory();
u32 shared_address(const void* pointer);
void check_access(const void* address, u64 bytes, Access access);
[[noreturn]] void report_misaligned(const void* address, u64 alignment);
int atomic_add(int* address, int value);
void copy_async(u32 destination, const void* source, int bytes, int source_bytes);
void copy_commit();
void copy_wait(int pending);
void mbarrier_arrive_after_copies(u32 barrier);

// tma.cpp
void check_tensor_map(const void* map);
void tma_prefetch(const void* map, const int* at);
void tma_load(u32 destination, const void* map, const int* at, u32 barrier);
void tma_multicast(u32 destination, const void* map, const int* at, u32 barrier, u16 blocks);
/// `at` has two more coordinates than the `rank` offsets. Without `blocks` it is no multicast.
void tma_load_pixels(u32 destination, const void* map, int rank, const int* at, const int* offsets,
                     u32 barrier, u16 blocks);
void tma_store(const void* map, const int* at, u32 source, bool add);
void fence_async_shared();
void tma_store_commit();
void tma_store_wait_read(int pending);

// fragments.cpp
void load_matrices(u32* fragment, u32 row_address, bool transpose);
void store_matrices(u32 row_address, const u32* fragment, bool transposed);
void mma(Format format, float* d, const u32* a, const u32* b);
void mma_float64(double* d, const u32* a, const u32* b);
void mma_tf32(float* d, const u32* a, const u32* b);
void mma_bytes(bool signed_a, bool signed_b, int* d, const u32* a, const u32* b);

// wgmma.cpp. A is a descriptor if `a` is null.
void wgmma(const WgmmaShape& shape, float* d, const u32* a);
void wgmma_commit();
void wgmma_wait(int pending);

// numbers.cpp. Formats have 16 bits.
[[noreturn]] void report_bad_division();
float widen(Format format, u16 bits);
u16 narrow(Format format, float value);
float widen_float8(bool five_exponent_bits, u8 bits);
u8 narrow_float8(bool five_exponent_bits, float value);

}  // namespace treadle::emulator
#pragma GCC visibility pop
