// A small user of the library, which tests start as a new process with an environment of their
// choosing. Each argument is one action, `name` or `name=value`, and prints what came of it.
#include <linux/capability.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cstdlib>
#include <fstream>
#include <future>
#include <iostream>
#include <map>
#include <sstream>

#include "runtime/cubin_cache.h"
#include "runtime/kernel.h"
#include "runtime/nvrtc.h"
#include "runtime/sha256.h"
#include "runtime/tensor_map.h"
#include "treadle/treadle.h"

namespace {

using namespace treadle;

std::atomic<int> allocations;
std::string architecture = "sm_90a";

runtime::KernelSource store_kernel(const std::string& value) {
  return {"store", "extern \"C\" __global__ void store(int* to) { *to = " + value + "; }\n",
          architecture};
}

/// One thread for each value in a list such as "1,2,2".
void fetch_kernels(const std::string& values) {
  std::vector<std::future<std::string>> digests;
  std::istringstream list(values);
  for (std::string value; std::getline(list, value, ',');) {
    digests.push_back(std::async(std::launch::async, [source = store_kernel(value)] {
      return runtime::sha256(runtime::cached_cubin(source));
    }));
  }
  for (auto& future : digests) {
    const std::string digest = future.get();
    std::cout << "cubin " << digest << '\n';
  }
}

void print_counts(const std::string& /*unused*/) {
  std::cout << "compiled=" << kernel_counts().compiled
            << " loaded=" << kernel_counts().loaded_from_disk << '\n';
}

void print_whether_mapped(const std::string& library) {
  std::ostringstream maps;
  maps << std::ifstream("/proc/self/maps").rdbuf();
  std::cout << library << (maps.str().find(library) == std::string::npos ? " closed\n" : " open\n");
}

void print_findings(const std::string& /*unused*/) {
  for (const Finding& finding : diagnose()) {
    std::cout << finding.subject << (finding.ok ? " ok: " : " bad: ") << finding.detail << " | "
              << finding.remedy << '\n';
  }
}

void launch_kernels(const std::string& /*unused*/) {
  const runtime::Kernel& kernel = runtime::load_kernel(store_kernel("1"), 64, 0);
  const int* parameter = nullptr;
  kernel.launch({.blocks = 3}, &parameter, nullptr);
  kernel.launch({.blocks = 4, .cluster = 2, .overlaps_previous = true}, &parameter, nullptr);
}

void print_flawed_bit(const std::string& footprint) {
  tile::TensorMap map = {};
  runtime::PreparedTensorMap({.rank = 1, .footprint = std::stoull(footprint)})
      .place_at(nullptr, map);
  std::cout << "bit=" << (map.words[1] >> 21 & 1) << '\n';
}

/// A GPU's buffers are never read, since only the fake driver is asked to run it.
void run_attention(const std::string& device) {
  const bool gpu = device == "cuda";
  Graph graph;
  const Tensor x = graph.input({DataType::kBFloat16, {1, 2, 128, 64}});
  const Tensor output = graph.attention(x, x, x, {.causal = true}).output;
  graph.output(output);
  const Plan plan = graph.build({.device = gpu ? Device::cuda() : Device::cpu()});

  const std::vector<std::uint16_t> values(2 * 128 * 64);
  std::vector<std::uint16_t> results(values.size());
  std::vector<char> workspace(plan.workspace_bytes());
  const std::vector<Binding> bindings = {{x, values.data()}, {output, results.data()}};
  const int before = allocations;
  plan.execute(bindings, {workspace.data(), workspace.size()});
  const int made = allocations - before;
  std::cout << "engine=" << plan.engines().front() << " allocations=" << made << '\n';
}

/// Makes file permissions bind this process even if it is root's.
void drop_privileges(const std::string& /*unused*/) {
  __user_cap_header_struct header = {_LINUX_CAPABILITY_VERSION_3, 0};
  std::array<__user_cap_data_struct, _LINUX_CAPABILITY_U32S_3> none = {};
  if (syscall(SYS_capset, &header, none.data()) != 0) throw Error("cannot drop privileges");
}

}  // namespace

// Not inlined, or GCC would see `new` paired with `free` and warn.
[[gnu::noinline]] void* operator new(std::size_t bytes, const std::nothrow_t& /*tag*/) noexcept {
  ++allocations;
  return std::malloc(bytes == 0 ? 1 : bytes);
}
[[gnu::noinline]] void* operator new(std::size_t bytes) {
  if (void* memory = operator new(bytes, std::nothrow)) return memory;
  throw std::bad_alloc();
}
[[gnu::noinline]] void operator delete(void* memory) noexcept { std::free(memory); }
[[gnu::noinline]] void operator delete(void* memory, std::size_t /*bytes*/) noexcept {
  std::free(memory);
}

int main(int count, char** arguments) try {
  using Value = const std::string&;
  const std::map<std::string, void (*)(Value)> actions = {
      {"architecture", [](Value value) { architecture = value; }},
      {"attention", run_attention},
      {"clear", [](Value) { std::cout << "cleared=" << clear_cache() << '\n'; }},
      {"counts", print_counts},
      {"devices", [](Value) { std::cout << cuda_device_count() << " devices\n"; }},
      {"diagnose", print_findings},
      {"drop_privileges", drop_privileges},
      {"fetch", fetch_kernels},
      {"launch", launch_kernels},
      {"list",
       [](Value) {
         for (const auto& kernel : list_cache()) {
           std::cout << "listed " << kernel.name << ' ' << kernel.architecture << '\n';
         }
       }},
      {"mapped", print_whether_mapped},
      {"nvrtc", [](Value) { std::cout << runtime::nvrtc().path << '\n'; }},
      {"nvrtc_directory", add_nvrtc_directory},
      {"tensor_map", print_flawed_bit},
  };
  for (int i = 1; i < count; ++i) {
    const std::string argument = arguments[i];
    const std::size_t equals = argument.find('=');
    actions.at(argument.substr(0, equals))(argument.substr(equals + 1));
  }
  return 0;
} catch (const std::exception& error) {
  std::cout << "error: " << error.what() << '\n';
  return 1;
}
