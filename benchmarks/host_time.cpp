// Prints, as JSON, the host's share of a small bfloat16 causal attention on cuda:0: the time of
// Plan::execute, of launching an empty kernel, which is its floor, and of building a graph and a
// plan for a length not seen before.
#include <algorithm>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <optional>
#include <vector>

#include "runtime/context.h"
#include "runtime/driver.h"
#include "runtime/kernel.h"
#include "treadle/treadle.h"

namespace {

using namespace treadle;
using runtime::check;
using runtime::driver;

constexpr std::int64_t kHeads = 2;
constexpr std::int64_t kLength = 128;
constexpr std::int64_t kSize = 64;
constexpr int kNewLengths = 200;
// Few enough that the driver's queue never fills and makes a launch wait.
constexpr int kCallsBetweenWaits = 100;
constexpr int kRounds = 201;

struct Attention {
  std::vector<Binding> bindings;
  Plan plan;
};

Attention build(std::int64_t length) {
  Graph graph;
  const TensorSpec spec = {.type = DataType::kBFloat16, .dims = {1, kHeads, length, kSize}};
  const Tensor q = graph.input(spec);
  const Tensor k = graph.input(spec);
  const Tensor v = graph.input(spec);
  const Tensor output = graph.attention(q, k, v, {.causal = true}).output;
  graph.output(output);
  return {{{q}, {k}, {v}, {output}}, graph.build({.device = Device::cuda(0)})};
}

/// Freed when the process ends.
void* device_zeros(std::size_t bytes) {
  if (bytes == 0) return nullptr;
  runtime::cu::Address address = 0;
  check(driver().allocate(&address, bytes), "allocating");
  check(driver().copy_to_device(address, std::vector<char>(bytes).data(), bytes), "copying");
  return reinterpret_cast<void*>(address);
}

template <class Action>
double microseconds(const Action& action) {
  const auto start = std::chrono::steady_clock::now();
  action();
  const auto end = std::chrono::steady_clock::now();
  return std::chrono::duration<double, std::micro>(end - start).count();
}

double median(std::vector<double> values) {
  const auto middle = values.begin() + std::ssize(values) / 2;
  std::nth_element(values.begin(), middle, values.end());
  return *middle;
}

/// Of one call. The clock is read once for many, since a virtual machine's can be slow to read.
template <class Action>
double time_calls(const Action& action) {
  check(driver().synchronize(), "waiting for the GPU");
  const double total = microseconds([&] {
    for (int call = 0; call < kCallsBetweenWaits; ++call) action();
  });
  return total / kCallsBetweenWaits;
}

struct LaunchTimes {
  double execute;
  double empty_launch;
};

/// The two take turns, so that a change in the host's speed reaches both.
LaunchTimes time_launches(const Attention& attention, Workspace workspace, void* stream) {
  const runtime::Kernel& empty = runtime::load_kernel(
      {"empty", "extern \"C\" __global__ void empty(int) {}\n", "sm_90a"}, 0, 0);
  const int parameter = 0;
  std::vector<double> executes(kRounds);
  std::vector<double> launches(kRounds);
  for (int round = 0; round < kRounds; ++round) {
    executes[round] =
        time_calls([&] { attention.plan.execute(attention.bindings, workspace, stream); });
    launches[round] = time_calls([&] { empty.launch({}, &parameter, stream); });
  }
  check(driver().synchronize(), "waiting for the GPU");
  return {median(executes), median(launches)};
}

double time_new_lengths() {
  std::vector<double> times(kNewLengths);
  for (int i = 0; i < kNewLengths; ++i) times[i] = microseconds([i] { build(kLength + 1 + i); });
  return median(times);
}

}  // namespace

int main() try {
  const runtime::ContextScope scope(runtime::primary_context(0));
  std::optional<Attention> attention;
  const double first_build = microseconds([&] { attention = build(kLength); });
  const KernelCounts first_counts = kernel_counts();

  for (Binding& binding : attention->bindings) {
    binding.data = device_zeros(kHeads * kLength * kSize * size_of(DataType::kBFloat16));
  }
  const std::size_t workspace_bytes = attention->plan.workspace_bytes();
  const Workspace workspace = {device_zeros(workspace_bytes), workspace_bytes};
  void* stream = nullptr;
  check(driver().create_stream(&stream, 0), "creating a stream");

  const double new_length = time_new_lengths();
  const auto new_compilations = static_cast<int>(kernel_counts().compiled - first_counts.compiled);
  const LaunchTimes on_default_stream = time_launches(*attention, workspace, nullptr);
  const LaunchTimes on_own_stream = time_launches(*attention, workspace, stream);
  std::printf(
      "{\"engine\": \"%s\", \"execute_us\": %.2f, \"empty_launch_us\": %.2f, "
      "\"execute_default_stream_us\": %.2f, \"empty_launch_default_stream_us\": %.2f, "
      "\"new_length_us\": %.2f, \"new_length_compilations\": %d, \"first_build_ms\": %.2f, "
      "\"first_build_compiled\": %s}\n",
      attention->plan.engines().front().c_str(), on_own_stream.execute, on_own_stream.empty_launch,
      on_default_stream.execute, on_default_stream.empty_launch, new_length, new_compilations,
      first_build / 1000, first_counts.compiled > 0 ? "true" : "false");
  return 0;
} catch (const Error& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
