// The delta rule's chunked kernels, through the real compiler.
#include <gtest/gtest.h>

#include "engines/delta_rule/chunked_kernels.h"
#include "runtime/generations.h"
#include "shipped.h"

namespace treadle::engines::chunked {
namespace {

using delta_rule::Scan;

void check(const runtime::KernelRequest& kernel) {
  EXPECT_LE(kernel.shared_bytes, delta_rule::kMostSharedBytes);
  shipped::expect_no_faults(kernel.source.text, kernel.source);
}

void check_forward(const Variant& variant) {
  check(prepare_kernel(variant));
  check(scan_kernel(variant, Scan::kOutputs));
}

void check_rest(const Variant& variant) {
  for (const Scan scan : {Scan::kSaves, Scan::kReverseSaves, Scan::kState, Scan::kReverseState}) {
    check(scan_kernel(variant, scan));
  }
  check(compose_kernel(variant));
  check(gradient_kernel(variant, 1));
  check(gate_sum_kernel(variant));
}

TEST(ShippedChunkedDeltaRule, CompilesWithoutFaults) {
  const Variant gdn = {DataType::kBFloat16, {128, 128}};
  const Variant kda = {DataType::kBFloat16, {128, 128, true}};
  check_forward(gdn);
  check(scan_kernel(kda, Scan::kReverseSaves));
  if (!shipped::wants_more_kernels()) return;
  check_forward(kda);
  check_rest(gdn);
  check_rest(kda);
  if (!shipped::wants_all_kernels()) return;
  for (const Variant& variant :
       {Variant{DataType::kBFloat16, {128, 128, true, true, true}},
        Variant{DataType::kFloat16, {256, 256}}, Variant{DataType::kFloat16, {64, 64, true}},
        Variant{DataType::kBFloat16, {48, 96}}, Variant{DataType::kFloat16, {128, 128}},
        Variant{DataType::kBFloat16, {144, 128}}}) {
    check_forward(variant);
    check_rest(variant);
  }
}

// With keys wider than 128 and a decay per channel, the scans spill a few words.
TEST(ShippedChunkedDeltaRule, PortableKernelsCompileWithoutFaults) {
  const auto on_a100 = [](const delta_rule::Config& config) {
    return portable({DataType::kBFloat16, config}, 80, runtime::shared_bytes_of(80));
  };
  check(scan_kernel(on_a100({128, 128}), Scan::kOutputs));
  if (!shipped::wants_more_kernels()) return;
  for (const Variant& variant : {on_a100({128, 128}), on_a100({128, 128, true})}) {
    check_forward(variant);
    check_rest(variant);
  }
}

TEST(ShippedChunkedDeltaRule, PortableKernelsOfEverySizeFitTheSmallestGpu) {
  constexpr int kLimit = runtime::shared_bytes_of(89);
  for (int keys = 32; keys <= 256; keys += 16) {
    for (int values = 16; values <= 256; values += 16) {
      const Variant variant =
          portable({DataType::kFloat16, {keys, values, true, true, true}}, 89, kLimit);
      for (const runtime::KernelRequest& kernel :
           {prepare_kernel(variant), scan_kernel(variant, Scan::kOutputs),
            gradient_kernel(variant, 8)}) {
        EXPECT_LE(kernel.shared_bytes, kLimit) << kernel.source.text;
      }
    }
  }
}

}  // namespace
}  // namespace treadle::engines::chunked
