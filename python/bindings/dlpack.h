// The parts of the DLPack 1 ABI that nanobind does not declare.
#pragma once

#include <nanobind/ndarray.h>

#include <cstdint>

namespace treadle::python::dlpack {

using View = nanobind::dlpack::dltensor;

inline constexpr std::uint32_t kMajorVersion = 1;
inline constexpr std::uint64_t kReadOnlyFlag = 1;
inline constexpr std::uint64_t kCopiedFlag = 2;

/// Type codes.
inline constexpr std::uint8_t kFloat8E4M3 = 10;
inline constexpr std::uint8_t kFloat8E5M2 = 12;
inline constexpr std::uint8_t kFloat8E8M0 = 14;
inline constexpr std::uint8_t kFloat4E2M1 = 17;

struct Version {
  std::uint32_t major;
  std::uint32_t minor;
};

/// What a capsule named "dltensor" holds.
struct LegacyExport {
  View view;
  void* context;
  void (*deleter)(LegacyExport* self);
};

/// What a capsule named "dltensor_versioned" holds.
struct VersionedExport {
  Version version;
  void* context;
  void (*deleter)(VersionedExport* self);
  std::uint64_t flags;
  View view;
};

/// What a capsule named "dlpack_exchange_api" holds. The functions return 0, or set a Python error.
struct ExchangeApi {
  Version version;
  const ExchangeApi* previous;
  void* allocate;
  void* export_owning;
  void* import_owning;
  /// May be null. Orders nothing between streams.
  int (*view)(void* object, View* view);
  int (*current_stream)(std::int32_t device_type, std::int32_t device_index, void** stream);
};

}  // namespace treadle::python::dlpack
