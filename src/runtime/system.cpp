#include "treadle/system.h"

#include "runtime/compiler.h"
#include "runtime/device.h"
#include "runtime/disk_cache.h"
#include "runtime/driver.h"
#include "runtime/generations.h"
#include "runtime/nvrtc.h"
#include "support/text.h"

namespace treadle {
namespace {

using runtime::cuda_version_text;
using support::concat;

Finding diagnose_driver() {
  try {
    const runtime::Driver& api = runtime::driver();
    return {"driver", true, concat("CUDA ", cuda_version_text(api.version), ", ", api.path), ""};
  } catch (const Error& error) {
    return {"driver", false, error.what(),
            runtime::driver_version()
                ? "Check that nvidia-smi lists a GPU, that CUDA_VISIBLE_DEVICES does not hide it, "
                  "and that this process was not forked after CUDA had started."
                : "Install NVIDIA driver 525 or later, start the container with GPU access, or set "
                  "TREADLE_CUDA_DRIVER to the path of libcuda.so.1. The CPU engine needs none."};
  }
}

Finding diagnose_gpu(int device) {
  const runtime::DeviceFacts& facts = runtime::device_facts(device);
  const bool served = facts.capability >= runtime::kOldestCapability;
  return {"gpu", served,
          concat("cuda:", device, ": ", facts.name, ", compute capability ", facts.capability / 10,
                 '.', facts.capability % 10, ", ", facts.sm_count, " SMs"),
          served ? "" : "Use a GPU of compute capability 8.0 (Ampere) or later, or the CPU."};
}

Finding diagnose_nvrtc() {
  const std::optional<int> driver_version = runtime::driver_version();
  const bool needs_12 = driver_version && *driver_version < 13000;
  const std::string remedy =
      concat("Run `pip install ", needs_12 ? "nvidia-cuda-nvrtc-cu12" : "nvidia-cuda-nvrtc",
             "`, set CUDA_HOME to a CUDA ", needs_12 ? "12" : "12 or 13",
             " toolkit, or set TREADLE_NVRTC to the path of its libnvrtc.so.");
  try {
    const runtime::Nvrtc& api = runtime::nvrtc();
    const std::string detail = concat("NVRTC ", cuda_version_text(api.version), ", ", api.path);
    if (driver_version && api.version / 1000 > *driver_version / 1000) {
      return {
          "nvrtc", false,
          concat(detail, ", is too new for a driver of CUDA ", cuda_version_text(*driver_version)),
          remedy};
    }
    // Only a compilation shows that NVRTC finds its library of built-ins.
    runtime::compile({.entry = "probe",
                      .text = "extern \"C\" __global__ void probe(int) {}\n",
                      .architecture = "sm_90a"});
    return {"nvrtc", true, detail, ""};
  } catch (const Error& error) {
    return {"nvrtc", false, error.what(), remedy};
  }
}

}  // namespace

const char* version() { return TREADLE_VERSION; }

int cuda_device_count() {
  try {
    return runtime::device_count();
  } catch (const Error&) {
    return 0;
  }
}

std::vector<Finding> diagnose() {
  std::vector<Finding> findings = {diagnose_driver()};
  const int gpus = cuda_device_count();
  for (int device = 0; device < gpus; ++device) findings.push_back(diagnose_gpu(device));
  if (gpus == 0) {
    findings.push_back({"gpu", false, "none found; only the CPU engine can run",
                        "Check that the driver works and that nvidia-smi lists a GPU."});
  }
  findings.push_back(diagnose_nvrtc());
  findings.push_back(runtime::diagnose_cache());
  return findings;
}

}  // namespace treadle
