// The part of the CUDA driver API that Treadle calls, declared here so that building needs no
// toolkit. Layouts and values are those of the driver's ABI.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>

namespace treadle::runtime {

namespace cu {

using Result = int;
using Context = void*;
using Module = void*;
using Function = void*;
using Stream = void*;
using Address = std::uint64_t;

inline constexpr Result kSuccess = 0;

/// Handles up to this value (null, legacy and per-thread) mean a stream of the current context.
inline constexpr std::uintptr_t kLastImplicitStream = 2;

enum class DeviceAttribute : int {
  kSmCount = 16,
  kL2Bytes = 38,
  kCapabilityMajor = 75,
  kCapabilityMinor = 76,
  kSharedBytesPerBlockOptIn = 97,
};
enum class FunctionAttribute : int { kMaxDynamicSharedBytes = 8 };
enum class PointerAttribute : int { kDeviceOrdinal = 9 };
enum class CaptureMode : int { kGlobal = 0, kThreadLocal = 1, kRelaxed = 2 };

enum class ResourceType : int { kSms = 1 };

struct alignas(8) Resource {
  std::array<unsigned char, 96> header;
  unsigned sm_count;
  std::array<unsigned char, 44> rest;
};

enum class LaunchAttributeId : int { kClusterDimension = 4, kProgrammaticStreamSerialization = 6 };

struct LaunchAttribute {
  LaunchAttributeId id;
  /// A cluster's x, y and z, or one flag.
  alignas(8) std::array<unsigned, 16> value;
};

struct LaunchConfig {
  std::array<unsigned, 3> grid;
  std::array<unsigned, 3> block;
  unsigned shared_bytes;
  Stream stream;
  const LaunchAttribute* attributes;
  unsigned attribute_count;
};

enum class MapType : int {
  kUInt8 = 0,
  kInt32 = 3,
  kInt64 = 5,
  kFloat16 = 6,
  kFloat32 = 7,
  kFloat64 = 8,
  kBFloat16 = 9,
  kTf32 = 11,
};
enum class MapInterleave : int { kNone = 0 };
enum class MapSwizzle : int { kNone = 0, k32Bytes = 1, k64Bytes = 2, k128Bytes = 3 };
enum class MapL2Promotion : int { k128Bytes = 2 };
enum class MapFill : int { kZero = 0 };

}  // namespace cu

/// X(member, exported symbol, parameters). Every function returns a cu::Result.
// clang-format off
#define TREADLE_DRIVER_FUNCTIONS(X)                                                                \
  X(init, cuInit, (unsigned flags))                                                                \
  X(get_version, cuDriverGetVersion, (int* version))                                               \
  X(error_name, cuGetErrorName, (cu::Result result, const char** name))                            \
  X(error_string, cuGetErrorString, (cu::Result result, const char** text))                        \
  X(device_count, cuDeviceGetCount, (int* count))                                                  \
  X(device_get, cuDeviceGet, (int* device, int ordinal))                                           \
  X(device_name, cuDeviceGetName, (char* name, int capacity, int device))                          \
  X(device_attribute, cuDeviceGetAttribute, (int* value, cu::DeviceAttribute which, int device))   \
  X(retain_primary_context, cuDevicePrimaryCtxRetain, (cu::Context* context, int device))          \
  X(current_context, cuCtxGetCurrent, (cu::Context* context))                                      \
  X(current_device, cuCtxGetDevice, (int* device))                                                 \
  X(push_context, cuCtxPushCurrent_v2, (cu::Context context))                                      \
  X(pop_context, cuCtxPopCurrent_v2, (cu::Context* context))                                       \
  X(stream_context, cuStreamGetCtx, (cu::Stream stream, cu::Context* context))                     \
  X(exchange_capture_mode, cuThreadExchangeStreamCaptureMode, (cu::CaptureMode* mode))             \
  X(load_module, cuModuleLoadData, (cu::Module* module, const void* image))                        \
  X(module_function, cuModuleGetFunction,                                                          \
    (cu::Function* function, cu::Module module, const char* name))                                 \
  X(set_function_attribute, cuFuncSetAttribute,                                                    \
    (cu::Function function, cu::FunctionAttribute which, int value))                               \
  X(launch, cuLaunchKernelEx,                                                                      \
    (const cu::LaunchConfig* config, cu::Function function, void** parameters, void** extra))      \
  X(encode_tiled_map, cuTensorMapEncodeTiled,                                                      \
    (void* map, cu::MapType type, std::uint32_t rank, const void* base,                            \
     const std::uint64_t* extents, const std::uint64_t* strides, const std::uint32_t* box,         \
     const std::uint32_t* element_strides, cu::MapInterleave interleave, cu::MapSwizzle swizzle,   \
     cu::MapL2Promotion promotion, cu::MapFill fill))                                              \
  X(encode_im2col_map, cuTensorMapEncodeIm2col, \
    (void* map, cu::MapType type, std::uint32_t rank, const void* base, \
     const std::uint64_t* extents, const std::uint64_t* strides, const int* lower_corner, \
     const int* upper_corner, std::uint32_t channels, std::uint32_t pixels, \
     const std::uint32_t* element_strides, cu::MapInterleave interleave, cu::MapSwizzle swizzle, \
     cu::MapL2Promotion promotion, cu::MapFill fill)) \
  X(replace_map_address, cuTensorMapReplaceAddress, (void* map, const void* base))                 \
  X(allocate, cuMemAlloc_v2, (cu::Address* address, std::size_t bytes))                            \
  X(release, cuMemFree_v2, (cu::Address address))                                                  \
  X(allocate_on_stream, cuMemAllocAsync,                                                           \
    (cu::Address* address, std::size_t bytes, cu::Stream stream))                                  \
  X(release_on_stream, cuMemFreeAsync, (cu::Address address, cu::Stream stream))                   \
  X(pointer_attribute, cuPointerGetAttribute,                                                      \
    (void* value, cu::PointerAttribute which, cu::Address address))                                \
  X(synchronize_stream, cuStreamSynchronize, (cu::Stream stream))                                  \
  /* The library never calls the rest; its tests and benchmarks do. */                             \
  X(copy_to_device, cuMemcpyHtoD_v2, (cu::Address to, const void* from, std::size_t bytes))        \
  X(copy_to_host, cuMemcpyDtoH_v2, (void* to, cu::Address from, std::size_t bytes))                \
  X(create_stream, cuStreamCreate, (cu::Stream* stream, unsigned flags))                           \
  X(destroy_stream, cuStreamDestroy_v2, (cu::Stream stream))                                       \
  X(synchronize, cuCtxSynchronize, ())
// clang-format on

struct Driver {
// NOLINTNEXTLINE(bugprone-macro-parentheses)
#define TREADLE_MEMBER(member, symbol, parameters) cu::Result(*member) parameters = nullptr;
  TREADLE_DRIVER_FUNCTIONS(TREADLE_MEMBER)
#undef TREADLE_MEMBER

  // Null in drivers from before green contexts, which came with CUDA 12.4.
  cu::Result (*context_resource)(cu::Context, cu::Resource*, cu::ResourceType) = nullptr;
  cu::Result (*green_context_of)(cu::Stream stream, void** green) = nullptr;

  /// The newest CUDA it supports: 13010 for 13.1.
  int version = 0;
  std::string path;
};

/// Opens and initialises the driver on first use. Throws Error if it is absent or too old.
const Driver& driver();

/// The driver's version, if there is a usable one. Does not start CUDA.
std::optional<int> driver_version();

/// "13.1" for 13010.
std::string cuda_version_text(int version);

/// "CUDA_ERROR_INVALID_VALUE (invalid argument)".
std::string describe(cu::Result result);

[[noreturn]] void throw_driver_error(cu::Result result, const char* action);

/// Throws Error, saying that `action` failed and why, unless `result` is success.
inline void check(cu::Result result, const char* action) {
  if (result != cu::kSuccess) throw_driver_error(result, action);
}

}  // namespace treadle::runtime
