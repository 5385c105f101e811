#include "runtime/kernel.h"

#include <future>
#include <list>
#include <mutex>
#include <optional>
#include <unordered_map>

#include "runtime/context.h"
#include "runtime/cubin_cache.h"
#include "runtime/device.h"
#include "runtime/driver.h"
#include "support/text.h"

namespace treadle::runtime {
namespace {

using support::concat;

/// What tells apart the loaded kernels of one source text.
struct Variant {
  std::string entry;
  std::string architecture;
  int shared_bytes = 0;
  int device = 0;

  std::mutex mutex;
  std::optional<Kernel> kernel;
};

Variant& variant_of(const KernelSource& source, int shared_bytes, int device) {
  static std::mutex mutex;
  static auto* const by_text = new std::unordered_map<std::string, std::list<Variant>>;
  const std::lock_guard lock(mutex);
  std::list<Variant>& variants = (*by_text)[source.text];
  for (Variant& variant : variants) {
    if (variant.device == device && variant.shared_bytes == shared_bytes &&
        variant.entry == source.entry && variant.architecture == source.architecture) {
      return variant;
    }
  }
  Variant& variant = variants.emplace_back();
  variant.entry = source.entry;
  variant.architecture = source.architecture;
  variant.shared_bytes = shared_bytes;
  variant.device = device;
  return variant;
}

Kernel load_on_device(const KernelSource& source, int shared_bytes, int device) {
  cu::Context context = primary_context(device);
  if (const DeviceFacts& facts = device_facts(device);
      shared_bytes > facts.shared_bytes_per_block) {
    throw Unsupported(concat(source.entry, " needs ", shared_bytes, " bytes of shared memory, and ",
                             facts.name, " gives a block ", facts.shared_bytes_per_block));
  }
  const std::string& cubin = cached_cubin(source);
  const auto require = [&](cu::Result result, const std::string& step) {
    if (result == cu::kSuccess) return;
    throw Error(concat("could not ", step, " kernel ", source.entry, " (", source.architecture,
                       ") on cuda:", device, " (", device_facts(device).name, ", driver for CUDA ",
                       cuda_version_text(driver().version), "): ", describe(result),
                       ". `treadle doctor` checks that the driver and NVRTC suit each other."));
  };

  const ContextScope scope(context);
  const RelaxedCaptureScope relaxed;
  cu::Module module = nullptr;
  cu::Function function = nullptr;
  require(driver().load_module(&module, cubin.data()), "load");
  require(driver().module_function(&function, module, source.entry.c_str()), "find");
  require(driver().set_function_attribute(function, cu::FunctionAttribute::kMaxDynamicSharedBytes,
                                          shared_bytes),
          concat("give ", shared_bytes, " bytes of shared memory to"));
  return {function, shared_bytes};
}

}  // namespace

void Kernel::launch(const LaunchShape& shape, const void* parameters, void* stream) const {
  if (shape.blocks == 0) return;
  std::array<cu::LaunchAttribute, 2> attributes;
  unsigned count = 0;
  if (shape.cluster > 1) {
    attributes[count++] = {cu::LaunchAttributeId::kClusterDimension, {shape.cluster, 1, 1}};
  }
  if (shape.overlaps_previous) {
    attributes[count++] = {cu::LaunchAttributeId::kProgrammaticStreamSerialization, {1}};
  }
  const cu::LaunchConfig config = {
      .grid = {shape.blocks, 1, 1},
      .block = {shape.threads, 1, 1},
      .shared_bytes = static_cast<unsigned>(shape.shared_bytes.value_or(shared_bytes_)),
      .stream = stream,
      .attributes = count == 0 ? nullptr : attributes.data(),
      .attribute_count = count};
  void* argument = const_cast<void*>(parameters);
  check(driver().launch(&config, function_, &argument, nullptr), "launching a kernel");
}

const Kernel& load_kernel(const KernelSource& source, int shared_bytes, int device) {
  Variant& variant = variant_of(source, shared_bytes, device);
  const std::lock_guard lock(variant.mutex);
  if (!variant.kernel) variant.kernel = load_on_device(source, shared_bytes, device);
  return *variant.kernel;
}

std::future<void> compile_ahead(const KernelRequest& request, int device) {
  Variant& variant = variant_of(request.source, request.shared_bytes, device);
  const std::lock_guard lock(variant.mutex);
  if (variant.kernel) return {};
  return std::async(std::launch::async, [&request] { cached_cubin(request.source); });
}

std::vector<const Kernel*> load_kernels(std::span<const KernelRequest> requests, int device) {
  std::vector<std::future<void>> compiles;
  for (const KernelRequest& request : requests.subspan(requests.empty() ? 0 : 1))
    compiles.push_back(compile_ahead(request, device));
  std::vector<const Kernel*> kernels;
  kernels.reserve(requests.size());
  for (const KernelRequest& request : requests) {
    kernels.push_back(&load_kernel(request.source, request.shared_bytes, device));
  }
  return kernels;
}

}  // namespace treadle::runtime
