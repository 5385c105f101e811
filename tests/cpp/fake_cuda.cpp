// A driver and an NVRTC that run nothing, for versions and failures that no one machine has.
//
// A copy named libnvrtc.so.N is NVRTC N.4. The FAKE_* environment variables decide the rest.
#include <dlfcn.h>

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <span>
#include <string>
#include <utility>

#include "runtime/driver.h"
#include "runtime/generations.h"

namespace {

namespace cu = treadle::runtime::cu;

constexpr int kFailure = 1;

int setting(const char* name, int otherwise) {
  const char* value = std::getenv(name);
  return value == nullptr ? otherwise : std::atoi(value);
}

thread_local cu::CaptureMode capture_mode = cu::CaptureMode::kGlobal;

/// As if another thread were capturing a stream.
int unless_it_breaks_a_capture() {
  return capture_mode == cu::CaptureMode::kRelaxed ? 0 : kFailure;
}

/// Whether `count` compilations came to be under way together.
bool meet(int count) {
  static std::mutex mutex;
  static std::condition_variable changed;
  static int arrived = 0;
  std::unique_lock lock(mutex);
  ++arrived;
  changed.notify_all();
  return changed.wait_for(lock, std::chrono::minutes(1), [&] { return arrived >= count; });
}

}  // namespace

extern "C" {

int cuInit(unsigned /*flags*/) {
  if (setting("FAKE_TRACE", 0) != 0) std::puts("cuInit");
  return setting("FAKE_INIT_RESULT", 0);
}

int cuDriverGetVersion(int* version) {
  *version = setting("FAKE_DRIVER_VERSION", 13000);
  return 0;
}

int cuDeviceGetCount(int* count) {
  *count = setting("FAKE_SECOND_CAPABILITY", 0) == 0 ? 1 : 2;
  return 0;
}

int cuDeviceGet(int* device, int index) {
  *device = index;
  return 0;
}

int cuDeviceGetAttribute(int* value, cu::DeviceAttribute which, int device) {
  using enum cu::DeviceAttribute;
  const int capability = setting(device == 0 ? "FAKE_CAPABILITY" : "FAKE_SECOND_CAPABILITY", 90);
  if (which == kCapabilityMajor) *value = capability / 10;
  if (which == kCapabilityMinor) *value = capability % 10;
  if (which == kSmCount) *value = 132;
  if (which == kL2Bytes) *value = 50 << 20;
  if (which == kSharedBytesPerBlockOptIn) *value = treadle::runtime::shared_bytes_of(capability);
  return 0;
}

int cuThreadExchangeStreamCaptureMode(cu::CaptureMode* mode) {
  std::swap(*mode, capture_mode);
  return 0;
}

int cuDevicePrimaryCtxRetain(cu::Context* context, int /*device*/) {
  static int primary = 0;
  *context = &primary;
  return unless_it_breaks_a_capture();
}

int cuMemAlloc_v2(cu::Address* address, std::size_t bytes) {
  static cu::Address next = 1 << 20;
  *address = std::exchange(next, next + (bytes + 255) / 256 * 256);
  return 0;
}

int cuModuleLoadData() { return unless_it_breaks_a_capture(); }
int cuModuleGetFunction() { return unless_it_breaks_a_capture(); }

int cuLaunchKernelEx(const cu::LaunchConfig* config) {
  static const bool trace = setting("FAKE_TRACE", 0) != 0;
  if (trace) {
    std::printf("launch blocks=%u shared=%u capture_mode=%d", config->grid[0], config->shared_bytes,
                static_cast<int>(capture_mode));
    for (const auto& attribute : std::span(config->attributes, config->attribute_count)) {
      std::printf(" attribute%d=%u", static_cast<int>(attribute.id), attribute.value[0]);
    }
    std::puts("");
  }
  static const int result = setting("FAKE_LAUNCH_RESULT", 0);
  return result;
}

int cuTensorMapEncodeTiled(void* map) {
  std::memset(map, 0xff, 128);
  return 0;
}

int cuTensorMapEncodeIm2col(void* map) { return cuTensorMapEncodeTiled(map); }

int cuTensorMapReplaceAddress(void* map) { return cuTensorMapEncodeTiled(map); }

int nvrtcVersion(int* major, int* minor) {
  Dl_info self = {};
  dladdr(reinterpret_cast<void*>(&setting), &self);
  const char* suffix = std::strstr(self.dli_fname, ".so.");
  *major = suffix == nullptr ? 13 : std::atoi(suffix + 4);
  *minor = 4;
  return 0;
}

const char* nvrtcGetErrorString() { return "a fake error"; }

// A program's cubin is its source, padded to the size of a small kernel.
int nvrtcCreateProgram(std::string** program, const char* text) {
  *program = new std::string(text + std::string(4000, ' '));
  return 0;
}

int nvrtcDestroyProgram(std::string** program) {
  delete *program;
  return 0;
}

int nvrtcCompileProgram(const std::string* program, int /*count*/, const char* const* options) {
  if (setting("FAKE_PRINT_KERNELS", 0) != 0) {
    std::printf("%s\n%s%c", std::strchr(options[0], '=') + 1, program->c_str(), '\0');
  }
  return meet(setting("FAKE_COMPILATIONS_MEET", 1)) ? 0 : kFailure;
}

int nvrtcGetProgramLogSize(const std::string* /*program*/, std::size_t* bytes) {
  *bytes = 0;
  return 0;
}

int nvrtcGetProgramLog() { return 0; }

int nvrtcGetCUBINSize(const std::string* program, std::size_t* bytes) {
  *bytes = program->size();
  return 0;
}

int nvrtcGetCUBIN(const std::string* program, char* cubin) {
  std::copy(program->begin(), program->end(), cubin);
  return 0;
}
}
