#include "runtime/stand_in.h"

#include <cstdio>

#include "runtime/generations.h"
#include "runtime/library.h"
#include "treadle/error.h"

namespace treadle::runtime {
namespace {

/// The compute capability and the count of SMs, as in "89,142".
constexpr const char* kStandInVariable = "TREADLE_INTERNAL_STAND_IN";

struct AbsentGpu {
  int capability = 0;
  int sm_count = 0;
};

AbsentGpu absent_gpu;

template <class... Arguments>
void let_succeed(cu::Result (*&function)(Arguments...)) {
  function = [](Arguments... /*ignored*/) { return cu::kSuccess; };
}

/// The function's first argument receives `kAnswer`.
template <auto kAnswer, class Value, class... Arguments>
void let_answer(cu::Result (*&function)(Value*, Arguments...)) {
  function = [](Value* value, Arguments... /*ignored*/) {
    *value = kAnswer;
    return cu::kSuccess;
  };
}

cu::Result read_attribute(int* value, cu::DeviceAttribute which, int /*device*/) {
  using enum cu::DeviceAttribute;
  if (which == kCapabilityMajor) *value = absent_gpu.capability / 10;
  if (which == kCapabilityMinor) *value = absent_gpu.capability % 10;
  if (which == kSmCount) *value = absent_gpu.sm_count;
  if (which == kSharedBytesPerBlockOptIn) *value = shared_bytes_of(absent_gpu.capability);
  // It reaches kernels only as an argument.
  if (which == kL2Bytes) *value = 32 << 20;
  return cu::kSuccess;
}

}  // namespace

bool has_stand_in() {
  static const bool is_set = environment(kStandInVariable).has_value();
  return is_set;
}

Driver stand_in_driver() {
  const std::string text = environment(kStandInVariable).value_or("");
  if (std::sscanf(text.c_str(), "%3d,%4d", &absent_gpu.capability, &absent_gpu.sm_count) != 2 ||
      absent_gpu.sm_count < 2) {
    throw Error(std::string(kStandInVariable) + " is for `treadle cache warm` to set; unset it");
  }
  Driver api;
  api.version = 13000;
  api.path = "the stand-in of `treadle cache warm`";
#define TREADLE_LET_SUCCEED(member, symbol, parameters) let_succeed(api.member);
  TREADLE_DRIVER_FUNCTIONS(TREADLE_LET_SUCCEED)
#undef TREADLE_LET_SUCCEED
  api.device_attribute = read_attribute;
  api.device_name = [](char* name, int capacity, int /*device*/) {
    std::snprintf(name, capacity, "a stand-in GPU");
    return cu::kSuccess;
  };
  let_answer<1>(api.device_count);
  let_answer<&absent_gpu>(api.retain_primary_context);
  // No process has memory there, so it overlaps no tensor.
  constexpr cu::Address kNowhere = cu::Address{1} << 60;
  let_answer<kNowhere>(api.allocate);
  let_answer<kNowhere>(api.allocate_on_stream);
  return api;
}

}  // namespace treadle::runtime
