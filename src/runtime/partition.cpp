#include "runtime/partition.h"

#include <algorithm>
#include <optional>

#include "runtime/context.h"

namespace treadle::runtime {
namespace {

// A cluster has two blocks, and each may need an SM to itself.
constexpr int kFewestSms = 2;

thread_local std::optional<int> sm_limit;
thread_local bool has_margin = false;

}  // namespace

int sms_of_stream(int device, void* stream) {
  cu::Context context = context_of(stream);
  if (context == nullptr || context == primary_context(device)) return kWholeGpu;
  if (driver().context_resource == nullptr || !is_on_device(context, device)) return kWholeGpu;
  cu::Resource resource = {};
  // Where it fails, the GPU cannot be partitioned.
  const cu::Result result = driver().context_resource(context, &resource, cu::ResourceType::kSms);
  return result == cu::kSuccess ? static_cast<int>(resource.sm_count) : kWholeGpu;
}

SmLimit::SmLimit(int sms, bool leaves_margin) : is_outermost_(!sm_limit) {
  if (!is_outermost_) return;
  sm_limit = sms == kWholeGpu ? sms : std::max(sms, kFewestSms);
  has_margin = leaves_margin;
}

SmLimit::~SmLimit() {
  if (!is_outermost_) return;
  sm_limit.reset();
  has_margin = false;
}

bool SmLimit::leaves_margin() { return has_margin; }

int SmLimit::of_this_thread() { return sm_limit.value_or(kWholeGpu); }

}  // namespace treadle::runtime
