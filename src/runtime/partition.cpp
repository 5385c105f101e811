#include "runtime/partition.h"

#include <algorithm>

#include "runtime/context.h"

namespace treadle::runtime {
namespace {

// A cluster has two blocks, and each may need an SM to itself.
constexpr int kFewestSms = 2;

thread_local std::optional<int> sm_limit;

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

SmLimit::SmLimit(int sms) : outer_(sm_limit) {
  if (!outer_) sm_limit = sms == kWholeGpu ? sms : std::max(sms, kFewestSms);
}

SmLimit::~SmLimit() { sm_limit = outer_; }

int SmLimit::of_this_thread() { return sm_limit.value_or(kWholeGpu); }

}  // namespace treadle::runtime
