// The plugin's entry points, and its two factories: one for the CPU and one for the GPUs.
#include <algorithm>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "allocator.h"
#include "copies.h"
#include "provider.h"
#include "support/text.h"
#include "treadle/system.h"

namespace treadle::onnx {
namespace {

/// In an offer's metadata: "cpu", "cuda:0" and so on.
constexpr const char* kDeviceKey = "device";
constexpr std::string_view kGpuPrefix = "cuda:";

ort::Offer* new_offer(ort::Factory* factory, const ort::Hardware* hardware,
                      const std::string& device) {
  const ort::Api& api = ort::api();
  ort::Pairs* metadata = nullptr;
  api.create_pairs(&metadata);
  const ort::Owned<ort::Pairs> owner(metadata, api.destroy_pairs);
  api.add_pair(metadata, kDeviceKey, device.c_str());
  ort::Offer* offer = nullptr;
  ort::check(api.create_offer(factory, hardware, metadata, nullptr, &offer));
  return offer;
}

ort::Status* offer_cpu(ort::Factory* self, const ort::Hardware* const* found,
                       std::size_t found_count, ort::Offer** offers, std::size_t most,
                       std::size_t* count) {
  *count = 0;
  return ort::guarded([&] {
    for (const ort::Hardware* hardware : std::span(found, found_count)) {
      if (most == 0 || ort::api().hardware_kind(hardware) != ort::Kind::kCpu) continue;
      offers[0] = new_offer(self, hardware, "cpu");
      *count = 1;
      return;
    }
  });
}

/// The runtime's own list comes from the operating system. It misses GPUs in many virtual machines
/// and containers, and has those that CUDA_VISIBLE_DEVICES hides, so the driver's is used instead.
const std::vector<ort::Hardware*>& gpu_hardware() {
  static const auto* const hardware = [] {
    auto made = std::make_unique<std::vector<ort::Hardware*>>(cuda_device_count());
    for (std::size_t gpu = 0; gpu < made->size(); ++gpu) {
      ort::check(ort::api().create_hardware(ort::Kind::kGpu, kNvidia, gpu, "NVIDIA", nullptr,
                                            &(*made)[gpu]));
    }
    return made.release();
  }();
  return *hardware;
}

ort::Status* offer_gpus(ort::Factory* self, const ort::Hardware* const* /*found*/,
                        std::size_t /*found_count*/, ort::Offer** offers, std::size_t most,
                        std::size_t* count) {
  *count = 0;
  return ort::guarded([&] {
    for (std::size_t gpu = 0; gpu < std::min(gpu_hardware().size(), most); ++gpu) {
      offers[gpu] = new_offer(self, gpu_hardware()[gpu], support::concat(kGpuPrefix, gpu));
      *count = gpu + 1;
      ort::check(ort::api().add_memory(offers[gpu], memory_of(static_cast<int>(gpu))));
    }
  });
}

ort::Status* create_provider(ort::Factory* /*self*/, const ort::Hardware* const* /*devices*/,
                             const ort::Pairs* const* metadata, std::size_t count,
                             const ort::SessionOptions* options, const ort::Logger* logger,
                             ort::Provider** made) {
  return ort::guarded([&] {
    if (count != 1)
      support::refuse("the session has ", count, " of Treadle's devices; give it one");
    const std::string name = ort::api().find_pair(metadata[0], kDeviceKey);
    const Device device = name.starts_with(kGpuPrefix)
                              ? Device::cuda(std::stoi(name.substr(kGpuPrefix.size())))
                              : Device::cpu();
    *made = new_provider(device, options, logger);
  });
}

/// For tensors outside any session. Any stream may use them, so their memory is not reused.
ort::Status* create_shared_allocator(ort::Factory* /*self*/, const ort::MemoryInfo* memory,
                                     const ort::Pairs* /*options*/, ort::Allocator** made) {
  return ort::guarded([&] {
    const int gpu = ort::get(ort::api().memory_id, memory);
    const auto pool = std::make_shared<Pool>(gpu);
    pool->stop_reusing();
    *made = new_allocator(gpu, pool);
  });
}

ort::Factory factory_of(decltype(ort::Factory::offer_devices) offer_devices) {
  return {
      .name = [](const ort::Factory* /*self*/) { return kProviderName; },
      .vendor = [](const ort::Factory* /*self*/) { return "Treadle"; },
      .offer_devices = offer_devices,
      .create_provider = create_provider,
      .destroy_provider = [](ort::Factory* /*self*/, ort::Provider* old) { delete_provider(old); },
      .vendor_id = [](const ort::Factory* /*self*/) { return std::uint32_t{0}; },
      .release = [](const ort::Factory* /*self*/) { return version(); },
      .create_allocator = create_shared_allocator,
      .destroy_allocator = [](ort::Factory* /*self*/,
                              ort::Allocator* old) { delete_allocator(old); },
      .create_transfer = [](ort::Factory* self, ort::Transfer** made) -> ort::Status* {
        *made = self->offer_devices == offer_gpus ? gpu_transfer() : nullptr;
        return nullptr;
      },
      // The runtime's CUDA provider would take a stream of ours for one of its own class.
      .offers_streams = [](const ort::Factory* /*self*/) { return false; }};
}

}  // namespace

extern "C" {

/// The factories are static, so a session or a tensor may outlive the plugin's registration.
[[gnu::visibility("default")]] ort::Status* CreateEpFactories(
    const char* /*name*/, const ort::Root* root, const ort::Logger* /*logger*/,
    ort::Factory** factories, std::size_t most, std::size_t* count) {
  *count = 0;
  if (ort::Status* failure = ort::connect(*root)) return failure;
  static std::array all = {factory_of(offer_gpus), factory_of(offer_cpu)};
  for (; *count < std::min(all.size(), most); ++*count) factories[*count] = &all[*count];
  return nullptr;
}

[[gnu::visibility("default")]] ort::Status* ReleaseEpFactory(ort::Factory* /*factory*/) {
  return nullptr;
}
}

}  // namespace treadle::onnx
