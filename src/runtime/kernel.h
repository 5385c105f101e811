#pragma once

#include <future>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace treadle::runtime {

/// A few lines that include embedded headers (by their path below kernels/) and instantiate one
/// `extern "C" __global__` function with one parameter. Compiled as C++20, with unannotated
/// functions taken as device code, and with no system headers.
struct KernelSource {
  std::string entry;
  std::string text;
  /// "sm_90a".
  std::string architecture;
};

struct LaunchShape {
  unsigned blocks = 1;
  unsigned threads = 1;
  unsigned cluster = 1;
  /// May start before the previous kernel on the stream ends; see `wait_for_previous_grid`.
  bool overlaps_previous = false;
  /// If it needs less than the kernel was loaded with.
  std::optional<int> shared_bytes = {};
};

/// A kernel loaded on one device.
class Kernel {
 public:
  Kernel(void* function, int shared_bytes) : function_(function), shared_bytes_(shared_bytes) {}

  /// The kernel's device must be current.
  void launch(const LaunchShape& shape, const void* parameters, void* stream) const;

 private:
  void* function_;
  int shared_bytes_;
};

/// From memory, else from disk, else compiled. The kernel lives as long as the process. A hit in
/// memory costs one look-up of `source.text`.
const Kernel& load_kernel(const KernelSource& source, int shared_bytes, int device);

struct KernelRequest {
  KernelSource source;
  int shared_bytes = 0;
};

/// Compiles on another thread, unless the kernel is in memory. The result's destructor waits for
/// that, and the request must outlive it. A failure is left for `load_kernel` to report.
std::future<void> compile_ahead(const KernelRequest& request, int device);

/// Like `load_kernel` for each request, but those not in memory compile side by side.
std::vector<const Kernel*> load_kernels(std::span<const KernelRequest> requests, int device);

}  // namespace treadle::runtime
