// The backward kernels of sparse attention, through the real compiler. See shipped.h.
#include <gtest/gtest.h>

#include "engines/sparse_attention/sm90_backward.h"
#include "shipped.h"

namespace treadle::engines::sm90 {
namespace {

using attention::Scalar;

void check(const attention::sparse_backward::Config& config, std::optional<int> portable = {}) {
  for (const runtime::KernelRequest& kernel : sparse_backward_kernels(config, true, portable)) {
    shipped::expect_no_faults(kernel.source.text, kernel.source);
  }
}

TEST(ShippedSparseBackward, CompilesWithoutFaults) {
  check({Scalar::kBFloat16, 128, 576, 512});
  if (!shipped::wants_more_kernels()) return;
  for (const int heads : {16, 64, 96}) check({Scalar::kBFloat16, heads, 512, 512});
  check({Scalar::kFloat16, 128, 520, 72});
  check({Scalar::kBFloat16, 16, 8, 8});
  for (const int heads : {16, 128}) check({Scalar::kBFloat16, heads, 576, 512}, 80);
}

}  // namespace
}  // namespace treadle::engines::sm90
