#include <array>

#include "engines/attention/converted.h"
#include "engines/attention/cpu.h"
#include "engines/attention/sm80.h"
#include "engines/attention/sm80_backward.h"
#include "engines/attention/sm90.h"
#include "engines/attention/sm90_backward.h"
#include "engines/attention/sm90_decode.h"
#include "engines/attention/sm90_fp8.h"
#include "engines/attention/sm90_wide.h"
#include "engines/attention/sm90_wide_backward.h"
#include "engines/engine.h"

namespace treadle::engines {

std::span<const AttentionEngine* const> attention_engines() {
  static constexpr std::array kEngines = {
      &kSm90Decode,    &kSm90Attention, &kSm90Float8Attention, &kSm90WideAttention,
      &kSm80Attention, &kCpuAttention,  &kConvertedAttention};
  return kEngines;
}

std::span<const AttentionBackwardEngine* const> attention_backward_engines() {
  static constexpr std::array kEngines = {&kSm90AttentionBackward, &kSm90WideBackward,
                                          &kSm80AttentionBackward, &kCpuAttentionBackward,
                                          &kConvertedAttentionBackward};
  return kEngines;
}

}  // namespace treadle::engines
