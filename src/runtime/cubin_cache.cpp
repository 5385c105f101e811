#include "runtime/cubin_cache.h"

#include <atomic>
#include <map>
#include <mutex>
#include <optional>
#include <tuple>

#include "runtime/compiler.h"
#include "runtime/disk_cache.h"
#include "runtime/nvrtc.h"
#include "treadle/system.h"

namespace treadle::runtime {
namespace {

std::atomic<std::int64_t> compiled_count;
std::atomic<std::int64_t> loaded_count;

std::string read_or_compile(const KernelSource& source) {
  std::string key = compilation_key(source, expected_nvrtc_identity());
  std::optional<std::string> cubin = read_cached(key);
  if (!cubin) {
    // The NVRTC that was expected may turn out to be unusable, and another take its place.
    key = compilation_key(source, nvrtc().identity);
    cubin = read_cached(key);
  }
  if (cubin) {
    ++loaded_count;
    return std::move(*cubin);
  }
  Compilation compilation = compile(source);
  ++compiled_count;
  write_cached(key, source, compilation.cubin);
  return std::move(compilation.cubin);
}

struct Slot {
  std::mutex mutex;
  std::optional<std::string> cubin;
};

Slot& slot_of(const KernelSource& source) {
  static std::mutex mutex;
  static auto* const slots = new std::map<std::tuple<std::string, std::string, std::string>, Slot>;
  const std::lock_guard lock(mutex);
  return (*slots)[{source.text, source.entry, source.architecture}];
}

}  // namespace

const std::string& cached_cubin(const KernelSource& source) {
  Slot& slot = slot_of(source);
  const std::lock_guard lock(slot.mutex);
  if (!slot.cubin) slot.cubin = read_or_compile(source);
  return *slot.cubin;
}

}  // namespace treadle::runtime

treadle::KernelCounts treadle::kernel_counts() {
  return {.compiled = runtime::compiled_count, .loaded_from_disk = runtime::loaded_count};
}
