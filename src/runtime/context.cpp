#include "runtime/context.h"

#include <atomic>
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

bool is_default(cu::Stream stream) {
  return reinterpret_cast<std::uintptr_t>(stream) <= cu::kLastImplicitStream;
}

// Through the context, because cuStreamGetDevice needs CUDA 12.8.
int device_handle_of(cu::Context context) {
  const ContextScope scope(context);
  int device = 0;
  check(driver().current_device(&device), "finding a context's GPU");
  return device;
}

bool is_green(cu::Stream stream) {
  void* green = nullptr;
  return driver().green_context_of != nullptr &&
         driver().green_context_of(stream, &green) == cu::kSuccess && green != nullptr;
}

void check_stream(cu::Stream stream, int device, cu::Context primary) {
  cu::Context owner = context_of(stream);
  if (owner == primary || is_on_device(owner, device)) return;
  support::refuse("stream belongs to cuda:", device_handle_of(owner),
                  ", but the plan was built for cuda:", device, "; pass a stream of cuda:", device);
}

}  // namespace

cu::Context primary_context(int device) {
  static auto* const contexts = new std::vector<std::atomic<cu::Context>>(device_count());
  if (device < 0 || device >= std::ssize(*contexts)) device_facts(device);  // Refuses it.
  std::atomic<cu::Context>& context = (*contexts)[device];
  // Threads that come together all retain it, and get the same one.
  if (context == nullptr) {
    const RelaxedCaptureScope relaxed;
    cu::Context retained = nullptr;
    check(driver().retain_primary_context(&retained, device_handle(device)),
          "creating the GPU's context");
    context = retained;
  }
  return context;
}

cu::Context context_of(cu::Stream stream) {
  cu::Context context = nullptr;
  check(is_default(stream) ? driver().current_context(&context)
                           : driver().stream_context(stream, &context),
        "finding the stream's context");
  return context;
}

bool is_on_device(cu::Context context, int device) {
  return device_handle_of(context) == device_handle(device);
}

ContextScope::ContextScope(cu::Context context) {
  if (context_of(nullptr) != context) push(context);
}

ContextScope::ContextScope(cu::Context primary, int device, cu::Stream stream) {
  if (!is_default(stream)) check_stream(stream, device, primary);
  cu::Context current = context_of(nullptr);
  if (current == primary) return;
  const bool is_stream_of_current = current != nullptr && context_of(stream) == current;
  if (!is_stream_of_current || !is_green(stream) || !is_on_device(current, device)) push(primary);
}

void ContextScope::push(cu::Context context) {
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

}  // namespace treadle::runtime
