#include "runtime/context.h"

#include <mutex>
#include <vector>

#include "runtime/device.h"
#include "support/text.h"

namespace treadle::runtime {
namespace {

int device_handle(int ordinal) {
  int device = 0;
  check(driver().device_get(&device, ordinal), "finding a GPU");
  return device;
}

}  // namespace

cu::Context primary_context(int device) {
  device_facts(device);  // Refuses an index that names no GPU.
  static std::mutex mutex;
  static auto* const contexts = new std::vector<cu::Context>(device_count());

  const std::lock_guard lock(mutex);
  cu::Context& context = (*contexts)[device];
  if (context == nullptr) {
    const RelaxedCaptureScope relaxed;
    cu::Context retained = nullptr;
    check(driver().retain_primary_context(&retained, device_handle(device)),
          "creating the GPU's context");
    context = retained;
  }
  return context;
}

ContextScope::ContextScope(cu::Context context) {
  cu::Context current = nullptr;
  check(driver().current_context(&current), "reading the current context");
  if (current == context) return;
  check(driver().push_context(context), "making the GPU current");
  pushed_ = true;
}

ContextScope::~ContextScope() {
  cu::Context popped = nullptr;
  if (pushed_) driver().pop_context(&popped);
}

RelaxedCaptureScope::RelaxedCaptureScope() {
  check(driver().exchange_capture_mode(&other_mode_), "relaxing the stream capture mode");
}

RelaxedCaptureScope::~RelaxedCaptureScope() { driver().exchange_capture_mode(&other_mode_); }

void check_stream(cu::Stream stream, int device, cu::Context context) {
  if (reinterpret_cast<std::uintptr_t>(stream) <= cu::kLastImplicitStream) return;
  // Through the context, because cuStreamGetDevice needs CUDA 12.8.
  cu::Context owner = nullptr;
  check(driver().stream_context(stream, &owner), "finding the stream's context");
  if (owner == context) return;

  // A green context is another context of the same GPU, and can run the primary one's kernels.
  const ContextScope scope(owner);
  int owner_device = 0;
  check(driver().current_device(&owner_device), "finding the stream's GPU");
  if (owner_device != device_handle(device)) {
    support::refuse("stream belongs to cuda:", owner_device,
                    ", but the plan was built for cuda:", device,
                    "; pass a stream of cuda:", device);
  }
}

}  // namespace treadle::runtime
