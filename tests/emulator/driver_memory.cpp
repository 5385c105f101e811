// The driver's allocations, copies and tensor maps.
#include <cstring>
#include <new>

#include "counters.h"
#include "driver.h"
#include "global_memory.h"
#include "tensor_map.h"

namespace treadle::emulator {
namespace {

constexpr std::align_val_t kAlignment{256};

/// Unregistered space on both sides, so that an overrun does not land in the next allocation.
/// The first bytes hold the size.
constexpr u64 kMarginBytes = 256;

u8* device_bytes(u64 address, u64 bytes) {
  if (bytes != 0) GlobalMemory(current_device()).check(address, bytes, "a copy");
  return pointer_to(address);
}

}  // namespace

extern "C" {

Result cuMemAlloc_v2(u64* address, std::size_t bytes) {
  if (bytes == 0) return remember(Result::kInvalidValue, "an allocation of 0 bytes");
  return guarded(Result::kOutOfMemory, [&] {
    const int device = current_device();
    if (bytes > 80ULL << 30) fail("the device has 80 GiB, less than ", bytes, " bytes");
    *address = address_of(operator new(bytes + 2 * kMarginBytes, kAlignment)) + kMarginBytes;
    // NaN in every format.
    std::memset(pointer_to(*address), 0xff, bytes);
    std::memcpy(pointer_to(*address - kMarginBytes), &bytes, sizeof(bytes));
    add_tensor({*address, bytes, device});
    ++counters.allocations;
    counters.allocated_bytes += static_cast<std::int64_t>(bytes);
  });
}

Result cuMemFree_v2(u64 address) {
  return guarded(Result::kInvalidValue, [&] {
    if (!remove_tensor(address)) fail(hex(address), " is not an allocation");
    std::int64_t bytes = 0;
    std::memcpy(&bytes, pointer_to(address - kMarginBytes), sizeof(bytes));
    counters.freed_bytes += bytes;
    operator delete(pointer_to(address - kMarginBytes), kAlignment);
  });
}

Result cuMemAllocAsync(u64* address, std::size_t bytes, void* stream) {
  const Result result = guarded(Result::kInvalidHandle, [&] { check_stream(stream); });
  return result == Result::kSuccess ? cuMemAlloc_v2(address, bytes) : result;
}

Result cuMemFreeAsync(u64 address, void* stream) {
  const Result result = guarded(Result::kInvalidHandle, [&] { check_stream(stream); });
  return result == Result::kSuccess ? cuMemFree_v2(address) : result;
}

Result cuPointerGetAttribute(int* value, int attribute, u64 address) {
  constexpr int kDeviceOrdinal = 9;
  return guarded(Result::kInvalidValue, [&] {
    if (attribute != kDeviceOrdinal) fail("pointer attribute ", attribute, " is not emulated");
    const int device = device_holding(address);
    *value = device == kEveryDevice ? current_device() : device;
  });
}

Result cuMemcpyHtoD_v2(u64 target, const void* source, std::size_t bytes) {
  ++counters.synchronizations;
  return guarded(Result::kInvalidValue,
                 [&] { std::memcpy(device_bytes(target, bytes), source, bytes); });
}

Result cuMemcpyDtoH_v2(void* target, u64 source, std::size_t bytes) {
  ++counters.synchronizations;
  return guarded(Result::kInvalidValue,
                 [&] { std::memcpy(target, device_bytes(source, bytes), bytes); });
}

Result cuMemcpyAsync(void* target, const void* source, std::size_t bytes, void* stream) {
  return guarded(Result::kInvalidValue, [&] {
    check_stream(stream);
    enqueue(stream, [=] { std::memmove(target, source, bytes); });
  });
}

Result cuTensorMapEncodeTiled(void* map, int type, u32 rank, const void* base, const u64* extents,
                              const u64* strides, const u32* box, const u32* element_strides,
                              int interleave, int swizzle, int l2_promotion, int fill) {
  return guarded(Result::kInvalidValue, [&] {
    encode_tensor_map({type, rank, base, extents, strides, box, element_strides, interleave,
                       swizzle, l2_promotion, fill},
                      map);
  });
}

Result cuTensorMapEncodeIm2col(void* map, int type, u32 rank, const void* base, const u64* extents,
                               const u64* strides, const int* lower_corner, const int* upper_corner,
                               u32 channels, u32 pixels, const u32* element_strides, int interleave,
                               int swizzle, int l2_promotion, int fill) {
  return guarded(Result::kInvalidValue, [&] {
    encode_im2col_map({type, rank, base, extents, strides, nullptr, element_strides, interleave,
                       swizzle, l2_promotion, fill},
                      {lower_corner, upper_corner, channels, pixels}, map);
  });
}

Result cuTensorMapReplaceAddress(void* map, const void* base) {
  return guarded(Result::kInvalidValue, [&] { replace_tensor_map_address(map, base); });
}
}

}  // namespace treadle::emulator
