#include "xla/plans.h"

#include <functional>
#include <map>
#include <mutex>
#include <utility>

namespace treadle::xla {
namespace {

// For each device. Kernels are cached apart and for good, so a dropped plan is cheap to build again
// and a command buffer that recorded it stays valid.
constexpr std::size_t kMostPlans = 4096;

struct Registry {
  using Plans = std::map<std::string, std::shared_ptr<const PlannedRequest>, std::less<>>;

  std::mutex mutex;
  std::map<std::pair<Device::Kind, int>, Plans> by_device;
};

Registry& registry() {
  // Never destroyed: XLA's threads may outlive the process's static objects.
  static auto* const instance = new Registry;
  return *instance;
}

}  // namespace

std::shared_ptr<const PlannedRequest> plan_for(std::string_view request, Device device) {
  Registry& known = registry();
  std::unique_lock lock(known.mutex);
  Registry::Plans& plans = known.by_device[{device.kind, device.index}];
  if (const auto found = plans.find(request); found != plans.end()) return found->second;

  lock.unlock();  // Compiling takes seconds, in which other plans must run.
  Description call(request);
  const Plan plan = call.graph.build({.device = device, .engine = call.engine});
  lock.lock();
  if (plans.size() >= kMostPlans) plans.clear();
  auto planned = std::make_shared<const PlannedRequest>(PlannedRequest{
      plan, std::move(call.inputs), std::move(call.results), call.request.operation});
  return plans.emplace(request, std::move(planned)).first->second;
}

}  // namespace treadle::xla
