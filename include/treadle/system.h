// What Treadle finds on this machine, and its kernel cache.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace treadle {

/// "major.minor.patch".
const char* version();

/// GPUs the driver reports; 0 without a driver. Starts CUDA.
int cuda_device_count();

/// One thing Treadle depends on, and its state.
struct Finding {
  /// "driver", "gpu", "nvrtc" or "cache".
  std::string subject;
  bool ok = false;
  std::string detail;
  /// What to do about it, if it is not ok.
  std::string remedy;
};

/// Checks the driver, each GPU, NVRTC and the cache folder. Starts CUDA.
std::vector<Finding> diagnose();

/// Adds a folder in which to look for NVRTC. Has no effect once NVRTC is loaded.
void add_nvrtc_directory(const std::string& directory);

struct CachedKernel {
  std::string name;
  std::string architecture;
  std::string path;
  std::uint64_t bytes = 0;
};

/// The folder of compiled kernels; empty if there is none to use.
std::string cache_directory();
std::vector<CachedKernel> list_cache();
/// Removes Treadle's own files from the cache folder, and returns how many kernels they held.
int clear_cache();

/// How this process came by its kernels so far.
struct KernelCounts {
  std::int64_t compiled = 0;
  std::int64_t loaded_from_disk = 0;
};
KernelCounts kernel_counts();

}  // namespace treadle
