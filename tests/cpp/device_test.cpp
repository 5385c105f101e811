// Devices, contexts and streams, on the emulator's two GPUs.
#include <cstdlib>
#include <thread>

#include "emulator/treadle_emulator.h"
#include "runtime/context.h"
#include "runtime/kernel.h"
#include "support.h"

namespace treadle::tests {
namespace {

using runtime::check;
using runtime::ContextScope;
using runtime::driver;
using runtime::primary_context;

runtime::cu::Context current_context() {
  runtime::cu::Context context = nullptr;
  check(driver().current_context(&context), "reading the context");
  return context;
}

void* new_stream(int device) {
  const ContextScope scope(primary_context(device));
  void* stream = nullptr;
  check(driver().create_stream(&stream, 0), "creating a stream");
  return stream;
}

/// A plan on cuda:1 whose kernel writes Q + 1 to the output.
class SecondDevice : public testing::Test {
 protected:
  SecondDevice() {
    setenv("TREADLE_CUDA_DRIVER", TREADLE_EMULATOR, 1);
    setenv("TREADLE_NVRTC", TREADLE_EMULATOR, 1);
    setenv("TREADLE_CACHE_DIR", (folder / "cache").c_str(), 1);

    engine.on_build = [this](Device device) {
      kernel = &runtime::load_kernel({"increment", R"(
          struct Parameters { const float* from; float* to; };
          extern "C" __global__ void increment(Parameters p) { *p.to = *p.from + 1; })",
                                      "sm_90a"},
                                     0, device.index);
    };
    engine.on_run = [this](const engines::Execution& execution) {
      const std::array parameters = {execution.addresses[engine.problem.q.id],
                                     execution.addresses[engine.problem.output.id]};
      kernel->launch({}, parameters.data(), execution.stream);
    };
    c.q = c.k = c.v = {.dims = {1, 1, 1, 1}};
    plan = c.describe().build({.device = Device::cuda(1)});
  }

  [[nodiscard]] float increment(float value, void* stream) const {
    std::vector<float> memory = {value, 0};
    treadle_emulator_register(memory.data(), 2 * sizeof(float), 1);
    const std::unique_ptr<float, void (*)(const void*)> registration(memory.data(),
                                                                     treadle_emulator_unregister);
    const float* from = memory.data();
    plan->execute({{c.inputs[0], from},
                   {c.inputs[1], from},
                   {c.inputs[2], from},
                   {c.result.output, &memory[1]}},
                  {}, stream);
    return memory[1];
  }

  TemporaryFolder folder;
  ScriptedEngine engine;
  Case c;
  const runtime::Kernel* kernel = nullptr;
  std::optional<Plan> plan;
};

TEST_F(SecondDevice, RunsThereAndRestoresWhatWasCurrent) {
  EXPECT_EQ(increment(1, nullptr), 2);
  EXPECT_EQ(current_context(), nullptr);
  for (const int device : {0, 1}) {
    const ContextScope scope(primary_context(device));
    EXPECT_EQ(increment(2, nullptr), 3);
    EXPECT_EQ(treadle_emulator_counter("last_device"), 1);
    EXPECT_EQ(current_context(), primary_context(device));
  }
}

TEST_F(SecondDevice, RefusesAStreamOfTheFirst) {
  const ContextScope scope(primary_context(0));
  const auto launches = treadle_emulator_counter("launches");
  EXPECT_REFUSED((void)increment(1, new_stream(0)),
                 "stream belongs to cuda:0, but the plan was built for cuda:1");
  EXPECT_EQ(treadle_emulator_counter("launches"), launches);
  EXPECT_EQ(current_context(), primary_context(0));
}

TEST_F(SecondDevice, ExecutionOnlyLaunches) {
  const auto other_work = [] {
    return std::vector{
        treadle_emulator_counter("allocations"), treadle_emulator_counter("synchronizations"),
        treadle_emulator_counter("compilations"), treadle_emulator_counter("module_loads")};
  };
  void* stream = new_stream(1);
  const auto before = other_work();
  EXPECT_EQ(increment(5, stream), 6);
  EXPECT_EQ(treadle_emulator_counter("last_stream"), reinterpret_cast<std::int64_t>(stream));
  EXPECT_EQ(other_work(), before);
}

TEST_F(SecondDevice, ThreadsShareThePlanOnTheirOwnStreams) {
  std::vector<std::jthread> threads(8);
  for (int i = 0; i < 8; ++i) {
    threads[i] = std::jthread([this, i] {
      void* stream = new_stream(1);
      for (int run = 0; run < 10; ++run) EXPECT_EQ(increment(i * run, stream), i * run + 1);
    });
  }
}

TEST_F(SecondDevice, AKernelIsCompiledOnceAndLoadedOnceForEachDevice) {
  const runtime::Kernel* on_second = kernel;
  const auto compilations = treadle_emulator_counter("compilations");
  (void)c.graph.build({.device = Device::cuda(0)});
  EXPECT_NE(kernel, on_second);
  (void)c.graph.build({.device = Device::cuda(1)});
  EXPECT_EQ(kernel, on_second);
  EXPECT_EQ(treadle_emulator_counter("compilations"), compilations);
}

TEST_F(SecondDevice, IsTheLast) {
  EXPECT_EQ(cuda_device_count(), 2);
  EXPECT_REFUSED((void)c.graph.build({.device = Device::cuda(2)}),
                 "device is cuda:2, but the driver reports 2 GPU(s)");
  EXPECT_REFUSED((void)c.graph.build({.device = Device::cuda(-1)}), "device is cuda:-1");
}

}  // namespace
}  // namespace treadle::tests
