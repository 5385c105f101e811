// The driver's modules and launches.
#include <dlfcn.h>
#include <elf.h>

#include <array>
#include <cstring>
#include <map>
#include <mutex>
#include <span>

#include "compiler.h"
#include "counters.h"
#include "driver.h"
#include "grid.h"
#include "runtime/generations.h"
#include "scratch_directory.h"

namespace treadle::emulator {
namespace {

struct Function {
  std::string name;
  EntryPoint entry = {};
  int device = 0;
  /// More needs an opt-in.
  int max_shared_bytes = 48 * 1024;
};

struct Module {
  void* library = nullptr;
  int device = 0;
  std::map<std::string, Function> functions;
};

/// Guards `Module::functions` and what is in them.
std::mutex functions_mutex;

// CUlaunchAttribute and CUlaunchConfig.
struct LaunchAttribute {
  int id;
  alignas(8) std::array<unsigned, 16> value;
};

struct LaunchConfig {
  std::array<unsigned, 3> grid;
  std::array<unsigned, 3> block;
  unsigned shared_bytes;
  void* stream;
  const LaunchAttribute* attributes;
  unsigned attribute_count;
};

/// The driver is given no size: an image ends with its section table.
std::string_view image_bytes(const void* image) {
  if (std::memcmp(image, ELFMAG, SELFMAG) != 0) fail("the image is not an ELF file");
  Elf64_Ehdr header;
  std::memcpy(&header, image, sizeof header);
  return {static_cast<const char*>(image),
          header.e_shoff + std::size_t{header.e_shnum} * header.e_shentsize};
}

int extent(const unsigned* xyz, unsigned limit, const char* what) {
  if (xyz[1] != 1 || xyz[2] != 1) fail("the emulator models only a one-dimensional ", what);
  if (xyz[0] < 1 || xyz[0] > limit) fail("the ", what, " has size ", xyz[0], ", not 1 to ", limit);
  return static_cast<int>(xyz[0]);
}

int cluster_size(const LaunchConfig& config) {
  constexpr int kClusterDimension = 4;
  constexpr int kProgrammaticStreamSerialization = 6;
  int size = 1;
  for (const LaunchAttribute& attribute : std::span(config.attributes, config.attribute_count)) {
    if (capability() < 90) fail("launch attribute ", attribute.id, " needs compute capability 9.0");
    if (attribute.id == kClusterDimension) {
      size = extent(attribute.value.data(), 8, "cluster");
    } else if (attribute.id != kProgrammaticStreamSerialization) {
      fail("the emulator does not model launch attribute ", attribute.id);
    }
  }
  return size;
}

Launch describe_launch(const LaunchConfig& config, const Function& function) {
  Launch launch;
  launch.entry = function.entry;
  launch.blocks = extent(config.grid.data(), 0x7fffffff, "grid");
  launch.threads = extent(config.block.data(), 1024, "block");
  launch.cluster = cluster_size(config);
  launch.shared_bytes = static_cast<int>(config.shared_bytes);
  launch.device = current_device();
  launch.sm_count = sm_count(config.stream);
  launch.seed = seed();

  check_stream(config.stream);
  if (function.device != launch.device) {
    fail(function.name, " was loaded on device ", function.device, ", but device ", launch.device,
         " is current");
  }
  if (launch.blocks % launch.cluster != 0) {
    fail("a grid of ", launch.blocks, " blocks is not whole clusters of ", launch.cluster);
  }
  const std::lock_guard lock(functions_mutex);
  if (config.shared_bytes > static_cast<unsigned>(function.max_shared_bytes)) {
    fail(function.name, " asks for ", config.shared_bytes, " bytes of shared memory, but may have ",
         function.max_shared_bytes);
  }
  return launch;
}

void run(Launch launch, const Function& function, const void* parameter) {
  // The caller's copy need not be aligned.
  alignas(128) std::array<u8, 4096> aligned;
  if (function.entry.parameter_bytes > aligned.size()) fail("the parameter exceeds 4 KB");
  std::memcpy(aligned.data(), parameter, function.entry.parameter_bytes);
  launch.parameter = aligned.data();
  try {
    Grid::run(launch);
  } catch (const Fault& fault) {
    fail(function.name, " (emulated with seed ", launch.seed, "): ", fault.what());
  }
}

}  // namespace

extern "C" {

Result cuModuleLoadData(Module** module, const void* image) {
  return guarded(Result::kInvalidImage, [&] {
    const int device = current_device();
    ScratchDirectory directory;
    void* library = dlopen(directory.write("kernel.so", image_bytes(image)).c_str(), RTLD_NOW);
    if (library == nullptr) fail(dlerror());
    *module = new Module{library, device, {}};
    ++counters.module_loads;
  });
}

Result cuModuleGetFunction(Function** function, Module* module, const char* name) {
  return guarded(Result::kNotFound, [&] {
    const void* entry = dlsym(module->library, text(kEntryPrefix, name).c_str());
    if (entry == nullptr) fail("the module has no kernel named ", name);
    const std::lock_guard lock(functions_mutex);
    const Function loaded = {name, *static_cast<const EntryPoint*>(entry), module->device};
    *function = &module->functions.emplace(name, loaded).first->second;
  });
}

Result cuFuncSetAttribute(Function* function, int attribute, int value) {
  return guarded(Result::kInvalidValue, [&] {
    constexpr int kMaxDynamicSharedBytes = 8;
    if (attribute != kMaxDynamicSharedBytes) {
      fail("the emulator does not model function attribute ", attribute);
    }
    if (const int most = runtime::shared_bytes_of(capability()); value < 0 || value > most) {
      fail("a block cannot have ", value, " bytes of shared memory, only ", most);
    }
    const std::lock_guard lock(functions_mutex);
    function->max_shared_bytes = value;
  });
}

Result cuLaunchKernelEx(const LaunchConfig* config, const Function* function, void** parameters,
                        void** /*extra*/) {
  Launch launch;
  const Result result =
      guarded(Result::kInvalidValue, [&] { launch = describe_launch(*config, *function); });
  if (result != Result::kSuccess) return result;
  counters.last_blocks = launch.blocks;
  counters.last_sms = launch.sm_count;
  counters.last_device = launch.device;
  counters.last_stream = static_cast<std::int64_t>(address_of(config->stream));
  const std::string parameter(static_cast<char*>(parameters[0]), function->entry.parameter_bytes);
  return guarded(Result::kLaunchFailed, [&] {
    enqueue(config->stream, [launch, function, parameter] {
      ++counters.launches;
      run(launch, *function, parameter.data());
    });
  });
}
}

}  // namespace treadle::emulator
