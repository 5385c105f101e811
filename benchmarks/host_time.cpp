// Prints, as JSON, the host's share of a small bfloat16 causal attention on cuda:0: the time of
// Plan::execute, and of building a graph and a plan for a length not seen before.
#include <algorithm>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <optional>
#include <vector>

#include "runtime/context.h"
#include "runtime/driver.h"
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
constexpr int kRounds = 50;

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

double time_execute(const Attention& attention, Workspace workspace, void* stream) {
  std::vector<double> times;
  for (int round = 0; round < kRounds; ++round) {
    check(driver().synchronize(), "waiting for the GPU");
    for (int call = 0; call < kCallsBetweenWaits; ++call) {
      times.push_back(
          microseconds([&] { attention.plan.execute(attention.bindings, workspace, stream); }));
    }
  }
  check(driver().synchronize(), "waiting for the GPU");
  return median(times);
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

  const double on_default_stream = time_execute(*attention, workspace, nullptr);
  const double on_own_stream = time_execute(*attention, workspace, stream);
  const double new_length = time_new_lengths();
  std::printf(
      "{\"engine\": \"%s\", \"execute_us\": %.2f, \"execute_default_stream_us\": %.2f, "
      "\"new_length_us\": %.2f, \"new_length_compilations\": %d, \"first_build_ms\": %.2f, "
      "\"first_build_compiled\": %s}\n",
      attention->plan.engines().front().c_str(), on_own_stream, on_default_stream, new_length,
      static_cast<int>(kernel_counts().compiled - first_counts.compiled), first_build / 1000,
      first_counts.compiled > 0 ? "true" : "false");
  return 0;
} catch (const Error& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
