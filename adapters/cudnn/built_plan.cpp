#include "built_plan.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <utility>

#include "runtime/partition.h"

namespace treadle::cudnn {
namespace {

using support::refuse;

constexpr std::size_t kMostVariants = 1024;

void check_memory(std::int64_t uid, Memory memory, bool is_on_host) {
  if (memory == (is_on_host ? Memory::kDevice : Memory::kHost)) {
    refuse("the buffer of uid ", uid, " is in ", is_on_host ? "GPU" : "host",
           " memory; it must be in ", is_on_host ? "host" : "GPU", " memory");
  }
}

template <class Number>
double load(const void* address) {
  Number number = 0;
  std::memcpy(&number, address, sizeof(number));
  return number;
}

double read_host_number(const HostNumber& number, const Call& call) {
  const auto buffer = std::ranges::find(call.buffers, number.uid, &Buffer::uid);
  if (buffer == call.buffers.end() || buffer->data == nullptr) {
    refuse("the variant pack has no buffer for uid ", number.uid);
  }
  check_memory(number.uid, buffer->memory, true);
  return number.type == DataType::kFloat64 ? load<double>(buffer->data) : load<float>(buffer->data);
}

bool overrides_any(const Overrides& overrides) {
  return !overrides.uids.empty() || !overrides.dims.empty() || !overrides.strides.empty();
}

void write_key(const Overrides& overrides, const std::vector<double>& numbers, Dims& key) {
  key.clear();
  const auto add = [&key](const Dims& list) {
    key.push_back(std::ssize(list));
    key.insert(key.end(), list.begin(), list.end());
  };
  add(overrides.uids);
  for (const auto* lists : {&overrides.dims, &overrides.strides}) {
    key.push_back(std::ssize(*lists));
    for (const Dims& list : *lists) add(list);
  }
  for (const double number : numbers) key.push_back(std::bit_cast<std::int64_t>(number));
}

}  // namespace

BuiltPlan::BuiltPlan(Description description, Candidate candidate, bool deterministic, int sms,
                     std::size_t most_bytes)
    : description_(std::move(description)),
      candidate_(std::move(candidate)),
      deterministic_(deterministic),
      sms_(sms),
      most_bytes_(most_bytes),
      base_(build({}, {})),
      most_told_bytes_(base_.workspace_bytes) {}

BuiltPlan::Variant BuiltPlan::build(const Overrides& overrides, std::vector<double> numbers) const {
  const runtime::SmLimit limit(sms_);
  PlanOptions options = candidate_.options;
  Lowered lowered = lower(with_overrides(description_, overrides),
                          {options.device, deterministic_, std::move(numbers)});
  if (overrides_any(overrides)) {
    const std::vector<Candidate> candidates = list_candidates(lowered.graph, options.device);
    const Candidate* same = find_candidate(candidates, candidate_.choice());
    options = (same != nullptr ? *same : candidates.front()).options;
  }
  Plan plan = lowered.graph.build(options);
  // Callers of overrides tend to keep the workspace that they have.
  const bool is_thrifty = overrides_any(overrides) || plan.workspace_bytes() > most_bytes_;
  const std::size_t bytes = is_thrifty ? plan.least_workspace_bytes() : plan.workspace_bytes();
  return {std::move(plan), bytes, std::move(lowered.ports), std::move(lowered.host_numbers)};
}

std::shared_ptr<const BuiltPlan::Variant> BuiltPlan::variant(
    const Overrides& overrides, const std::vector<double>& numbers) const {
  thread_local Dims key;
  write_key(overrides, numbers, key);
  std::unique_lock lock(mutex_);
  if (const auto found = variants_.find(key); found != variants_.end()) return found->second;
  lock.unlock();
  auto built = std::make_shared<const Variant>(build(overrides, numbers));
  lock.lock();
  if (variants_.size() == kMostVariants) variants_.clear();
  return variants_.emplace(key, std::move(built)).first->second;
}

std::size_t BuiltPlan::workspace_bytes(const Overrides& overrides) const {
  if (!overrides_any(overrides)) return base_.workspace_bytes;
  const std::size_t bytes = variant(overrides, {})->workspace_bytes;
  const std::lock_guard lock(mutex_);
  most_told_bytes_ = std::max(most_told_bytes_.load(), bytes);
  return bytes;
}

void BuiltPlan::execute(const Call& call) const {
  if (base_.host_numbers.empty() && !overrides_any(call.overrides)) {
    run(base_, call);
    return;
  }
  thread_local std::vector<double> numbers;
  numbers.clear();
  for (const HostNumber& number : base_.host_numbers)
    numbers.push_back(read_host_number(number, call));
  run(*variant(call.overrides, numbers), call);
}

void BuiltPlan::run(const Variant& variant, const Call& call) const {
  const bool is_on_cpu = candidate_.options.device.kind == Device::Kind::kCpu;
  // Kept between calls, so that they allocate nothing.
  thread_local std::vector<Binding> bindings;
  bindings.clear();
  for (const auto& [uid, data, memory] : call.buffers) {
    const auto port = std::ranges::lower_bound(variant.ports, uid, {}, &Port::uid);
    if (port == variant.ports.end() || port->uid != uid) continue;
    check_memory(uid, memory, is_on_cpu || port->is_on_host);
    bindings.push_back({port->tensor, data});
  }
  const std::size_t needed = variant.workspace_bytes;
  if (needed > 0 && call.workspace_memory == (is_on_cpu ? Memory::kDevice : Memory::kHost)) {
    refuse("the workspace must be in ", is_on_cpu ? "host" : "GPU",
           " memory, where the graph runs");
  }
  if (call.workspace.bytes == kUnknownBytes && needed > most_told_bytes_) {
    refuse("these shapes need a workspace of ", needed,
           " bytes, which is more than was asked for; ",
           "call get_workspace_size with the same overrides first");
  }
  const std::size_t bytes =
      call.workspace.data == nullptr ? variant.plan.least_workspace_bytes() : call.workspace.bytes;
  variant.plan.execute(bindings, {call.workspace.data, std::min(bytes, needed)}, call.stream);
}

}  // namespace treadle::cudnn
