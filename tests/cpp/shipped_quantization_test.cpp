// Quantise and dequantise, through the real compiler.
#include <gtest/gtest.h>

#include <vector>

#include "engines/quantization/kernels.h"
#include "shipped.h"

namespace treadle::engines {
namespace {

using enum DataType;
using quantization::kWholeSide;
using quantization::Swizzle;

template <class Call>
void check(const Call& call, int capability) {
  const runtime::KernelSource source = kernel_for(call, capability).source;
  shipped::expect_no_faults(source.architecture + source.text, source);
}

struct Format {
  DataType values, scales;
  int lines, length;
};

constexpr Format kNvfp4 = {kFloat4E2M1, kFloat8E4M3, 1, 16};
constexpr Format kFormats[] = {kNvfp4,
                               {kFloat4E2M1, kFloat8E4M3, 16, 16},
                               {kFloat4E2M1, kFloat8E8M0, 1, 32},
                               {kFloat8E5M2, kFloat8E8M0, 1, 32},
                               {kFloat8E4M3, kFloat32, 1, 128},
                               {kFloat8E4M3, kFloat32, 128, 128},
                               {kFloat8E4M3, kFloat32, 1, kWholeSide},
                               {kFloat8E4M3, kFloat32, kWholeSide, kWholeSide}};

QuantizeCall quantization_of(Format format, DataType wide, bool x_across, bool values_across) {
  const bool has_exponents = format.scales == kFloat8E8M0;
  const ScaleRule rule = has_exponents ? ScaleRule::kPowerOfTwo : ScaleRule::kNearest;
  return {.config = {.recipe = recipe_of(format.values, format.scales, rule),
                     .swizzle = has_exponents ? Swizzle::kLines : Swizzle::kNone,
                     .block_lines = format.lines,
                     .block_length = format.length,
                     .x_lies_across = x_across,
                     .values_lie_across = values_across,
                     .rotates = format.scales == kFloat8E4M3 && x_across,
                     .computes_global_scale = format.scales == kFloat8E4M3},
          .wide_type = wide,
          .values_type = format.values};
}

DequantizeCall dequantization_of(Format format, DataType wide, bool across) {
  return {.config = {scale_type_of(format.scales), Swizzle::kNone, across, format.lines > 1, true},
          .wide_type = wide,
          .values_type = format.values};
}

TEST(ShippedQuantizationKernels, CompileWithoutFaults) {
  check(quantization_of(kNvfp4, kBFloat16, false, false), 80);
  check(dequantization_of(kNvfp4, kBFloat16, false), 80);
  if (!shipped::wants_all_kernels()) return;
  for (const DataType wide : {kBFloat16, kFloat16, kFloat32}) {
    QuantizeCall by_tiles =
        quantization_of({kFloat8E4M3, kFloat32, 1, kWholeSide}, wide, false, false);
    by_tiles.parameters.tiles.length = 1 << 16;
    check(by_tiles, 90);
    QuantizeCall plain = quantization_of({kFloat4E2M1, kFloat8E8M0, 1, 32}, wide, false, false);
    plain.config.swizzle = Swizzle::kNone;
    check(plain, 90);
  }
  for (const Format& format : kFormats) {
    for (const DataType wide : {kBFloat16, kFloat32}) {
      for (const bool across : {false, true}) {
        check(quantization_of(format, wide, false, across), 90);
        check(quantization_of(format, wide, true, across), 90);
        check(dequantization_of(format, wide, across), 90);
      }
    }
    check(quantization_of(format, kFloat16, false, false), 80);
  }
}

}  // namespace
}  // namespace treadle::engines
