// The benchmark's stand-in for a transfer between GPUs: a kernel that keeps SMs from other work.
#include "hold_sms.h"

#include <cstdint>

#include "engines/kernel_text.h"
#include "runtime/device.h"

namespace treadle::python {
namespace {

/// The device must be current. Each block has an SM to itself, as it takes all the shared memory.
void hold_sms(int device, unsigned sms, std::uint64_t nanoseconds, std::uintptr_t stream) {
  const runtime::DeviceFacts& facts = runtime::device_facts(device);
  const engines::KernelText text = {
      .entry = "hold_sms",
      .header = "tile/ptx/system.cuh",
      .name_space = "treadle::tile",
      .parameter_type = "u64",
      .launch_bounds = "32",
      .body = "for (const u64 start = nanoseconds(); nanoseconds() - start < parameters;) {}"};
  runtime::load_kernel(engines::portable_source(text, facts.capability),
                       facts.shared_bytes_per_block, device)
      .launch({.blocks = sms, .threads = 32}, &nanoseconds,
              reinterpret_cast<void*>(stream));  // NOLINT(performance-no-int-to-ptr)
}

}  // namespace

void bind_hold_sms(nanobind::module_& module) { module.def("hold_sms", &hold_sms); }

}  // namespace treadle::python
