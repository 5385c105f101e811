// The driver's errors, devices, contexts and streams.
#include <array>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <mutex>
#include <utility>
#include <vector>

#include "counters.h"
#include "driver.h"
#include "global_memory.h"
#include "runtime/generations.h"

namespace treadle::emulator {
namespace {

struct Context {
  int device;
  /// 0 in a primary context. A green one is its own handle, and that of its descriptor.
  int green_sms = 0;
};

/// CUdevResource.
struct Resource {
  int type;
  /// The driver keeps its own data here.
  int device;
  std::array<u8, 88> padding;
  unsigned sm_count;
  std::array<u8, 44> rest;
};

std::array<Context, 2> primary_contexts = {{{0}, {1}}};
thread_local std::vector<Context*> context_stack;

thread_local Result last_failure = Result::kSuccess;
thread_local std::string last_message;

/// The null stream, CU_STREAM_LEGACY and CU_STREAM_PER_THREAD.
constexpr u64 kLastDefaultStream = 2;

std::mutex streams_mutex;
u64 next_stream = 0x1000;
std::map<u64, Context*> context_of_stream;

void check_device(int device) {
  if (device < 0 || device >= std::ssize(primary_contexts)) fail("there is no device ", device);
}

Context* current_context() {
  if (context_stack.empty()) fail("no context is current on this thread");
  return context_stack.back();
}

Context* stream_context(const void* stream) {
  if (address_of(stream) <= kLastDefaultStream) return current_context();
  const std::lock_guard lock(streams_mutex);
  const auto found = context_of_stream.find(address_of(stream));
  if (found == context_of_stream.end()) fail(stream, " is not a stream");
  return found->second;
}

int stream_device(const void* stream) { return stream_context(stream)->device; }

u64 number_from_environment(const char* name, u64 fallback) {
  const char* value = std::getenv(name);
  if (value == nullptr || *value == '\0') return fallback;
  char* end = nullptr;
  const u64 number = std::strtoull(value, &end, 10);
  if (*end != '\0') fail(name, " is \"", value, "\", not a number");
  return number;
}

int device_sms() {
  static const u64 count = number_from_environment("TREADLE_EMULATOR_SMS", 4);
  if (count < 1 || count > 256) fail("TREADLE_EMULATOR_SMS is ", count, ", not from 1 to 256");
  return static_cast<int>(count);
}

int sms_of(const Context& context) {
  return context.green_sms > 0 ? context.green_sms : device_sms();
}

Resource sm_resource(int device, unsigned sms) { return {1, device, {}, sms, {}}; }

int attribute_value(int attribute) {
  constexpr int kMultiprocessorCount = 16;
  constexpr int kL2CacheSize = 38;
  constexpr int kCapabilityMajor = 75;
  constexpr int kCapabilityMinor = 76;
  constexpr int kMaxSharedMemoryPerBlockOptin = 97;
  switch (attribute) {
    case kMultiprocessorCount:
      return device_sms();
    case kL2CacheSize:
      return 50 << 20;
    case kCapabilityMajor:
      return capability() / 10;
    case kCapabilityMinor:
      return capability() % 10;
    case kMaxSharedMemoryPerBlockOptin:
      return runtime::shared_bytes_of(capability());
    default:
      fail("the emulator does not model device attribute ", attribute);
  }
}

}  // namespace

Result remember(Result result, const std::string& message) {
  last_failure = result;
  last_message = message;
  return result;
}

int current_device() { return current_context()->device; }

void check_stream(const void* stream) {
  if (stream_device(stream) != current_device()) {
    fail("the stream belongs to device ", stream_device(stream), ", but device ", current_device(),
         " is current");
  }
}

int sm_count(const void* stream) { return sms_of(*stream_context(stream)); }

int capability() {
  static const u64 number = number_from_environment("TREADLE_EMULATOR_CAPABILITY", 90);
  if (number < 10 || number > 999) fail("TREADLE_EMULATOR_CAPABILITY is ", number, ", not like 89");
  return static_cast<int>(number);
}

std::atomic<u64>& seed() {
  static std::atomic<u64> value = number_from_environment("TREADLE_EMULATOR_SEED", 0);
  return value;
}

extern "C" {

Result cuGetErrorName(Result result, const char** name) {
  static const std::map<Result, const char*> kNames = {
      {Result::kSuccess, "CUDA_SUCCESS"},
      {Result::kInvalidValue, "CUDA_ERROR_INVALID_VALUE"},
      {Result::kOutOfMemory, "CUDA_ERROR_OUT_OF_MEMORY"},
      {Result::kInvalidDevice, "CUDA_ERROR_INVALID_DEVICE"},
      {Result::kInvalidImage, "CUDA_ERROR_INVALID_IMAGE"},
      {Result::kInvalidContext, "CUDA_ERROR_INVALID_CONTEXT"},
      {Result::kInvalidHandle, "CUDA_ERROR_INVALID_HANDLE"},
      {Result::kNotFound, "CUDA_ERROR_NOT_FOUND"},
      {Result::kLaunchFailed, "CUDA_ERROR_LAUNCH_FAILED"}};
  const auto found = kNames.find(result);
  *name = found == kNames.end() ? nullptr : found->second;
  return *name == nullptr ? Result::kInvalidValue : Result::kSuccess;
}

Result cuGetErrorString(Result result, const char** message) {
  if (result != last_failure) return cuGetErrorName(result, message);
  *message = last_message.c_str();
  return Result::kSuccess;
}

Result cuInit(unsigned /*flags*/) {
  return guarded(Result::kInvalidValue, [] {
    device_sms();
    capability();
    seed();
  });
}

Result cuDriverGetVersion(int* version) {
  *version = 13000;
  return Result::kSuccess;
}

Result cuDeviceGetCount(int* count) {
  *count = primary_contexts.size();
  return Result::kSuccess;
}

Result cuDeviceGet(int* device, int ordinal) {
  return guarded(Result::kInvalidDevice, [&] {
    check_device(ordinal);
    *device = ordinal;
  });
}

Result cuDeviceGetName(char* name, int size, int device) {
  return guarded(Result::kInvalidDevice, [&] {
    check_device(device);
    std::snprintf(name, size, capability() == 90 ? "Emulated H100" : "Emulated GPU");
  });
}

Result cuDeviceGetAttribute(int* value, int attribute, int device) {
  return guarded(Result::kInvalidValue, [&] {
    check_device(device);
    *value = attribute_value(attribute);
  });
}

Result cuDevicePrimaryCtxRetain(Context** context, int device) {
  return guarded(Result::kInvalidDevice, [&] {
    check_device(device);
    *context = &primary_contexts[device];
  });
}

Result cuCtxGetCurrent(Context** context) {
  *context = context_stack.empty() ? nullptr : context_stack.back();
  return Result::kSuccess;
}

Result cuCtxSetCurrent(Context* context) {
  if (!context_stack.empty()) context_stack.pop_back();
  if (context != nullptr) context_stack.push_back(context);
  return Result::kSuccess;
}

Result cuCtxPushCurrent_v2(Context* context) {
  if (context == nullptr) return remember(Result::kInvalidContext, "the context is null");
  context_stack.push_back(context);
  return Result::kSuccess;
}

Result cuCtxPopCurrent_v2(Context** context) {
  if (context_stack.empty()) return remember(Result::kInvalidContext, "no context is current");
  if (context != nullptr) *context = context_stack.back();
  context_stack.pop_back();
  return Result::kSuccess;
}

Result cuCtxGetDevice(int* device) {
  return guarded(Result::kInvalidContext, [&] { *device = current_device(); });
}

Result cuCtxSynchronize() {
  ++counters.synchronizations;
  return guarded(Result::kInvalidContext, current_device);
}

Result cuStreamCreate(void** stream, unsigned /*flags*/) {
  return guarded(Result::kInvalidContext, [&] {
    const std::lock_guard lock(streams_mutex);
    context_of_stream[next_stream] = current_context();
    *stream = pointer_to(next_stream++);
  });
}

Result cuStreamDestroy_v2(void* stream) {
  return guarded(Result::kInvalidHandle, [&] {
    const std::lock_guard lock(streams_mutex);
    if (context_of_stream.erase(address_of(stream)) == 0) fail(stream, " is not a stream");
  });
}

Result cuStreamGetCtx(void* stream, Context** context) {
  return guarded(Result::kInvalidHandle, [&] { *context = stream_context(stream); });
}

Result cuStreamGetGreenCtx(void* stream, Context** green) {
  return guarded(Result::kInvalidHandle, [&] {
    Context* context = stream_context(stream);
    *green = context->green_sms > 0 ? context : nullptr;
  });
}

Result cuCtxGetDevResource(const Context* context, Resource* resource, int /*type*/) {
  *resource = sm_resource(context->device, sms_of(*context));
  return Result::kSuccess;
}

Result cuDevSmResourceSplitByCount(Resource* parts, unsigned* count, const Resource* whole,
                                   const Resource* remainder, unsigned /*flags*/, unsigned sms) {
  return guarded(Result::kInvalidValue, [&] {
    if (*count != 1 || remainder != nullptr) fail("the emulator splits off one part only");
    if (sms < 1 || sms > whole->sm_count)
      fail("cannot take ", sms, " of ", whole->sm_count, " SMs");
    *parts = sm_resource(whole->device, sms);
  });
}

Result cuDevResourceGenerateDesc(Context** descriptor, const Resource* part, unsigned /*count*/) {
  *descriptor = new Context{part->device, static_cast<int>(part->sm_count)};
  return Result::kSuccess;
}

Result cuGreenCtxCreate(Context** green, Context* descriptor, int /*device*/, unsigned /*flags*/) {
  *green = descriptor;
  return Result::kSuccess;
}

Result cuCtxFromGreenCtx(Context** context, Context* green) {
  *context = green;
  return Result::kSuccess;
}

Result cuThreadExchangeStreamCaptureMode(int* mode) {
  thread_local int current_mode = 0;
  std::swap(*mode, current_mode);
  return Result::kSuccess;
}

Result cuStreamSynchronize(void* stream) {
  ++counters.synchronizations;
  return guarded(Result::kInvalidHandle, [&] {
    stream_device(stream);
    if (is_captured(stream)) fail(stream, " is being captured, so it cannot be waited for");
  });
}
}

}  // namespace treadle::emulator
