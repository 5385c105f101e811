// The backward kernels for wide heads, through the real compiler. See shipped.h.
#include <gtest/gtest.h>

#include "engines/attention/sm90_wide_backward_plan.h"
#include "shipped.h"

namespace treadle::engines::sm90 {
namespace {

using attention::Scalar;

void check(const attention::ScoreConfig& score, int qk_size, int v_size,
           bool bias_gradient = false) {
  for (const runtime::KernelRequest& kernel :
       wide_backward_kernels({score, qk_size, v_size, bias_gradient})) {
    shipped::expect_no_faults(kernel.source.text, kernel.source);
  }
}

TEST(ShippedWideBackward, CompilesWithoutFaults) {
  attention::ScoreConfig score = {};
  score.element = score.cache = Scalar::kBFloat16;
  score.positive_scale = true;
  check(score, 512, 512);
  if (!shipped::wants_more_kernels()) return;
  for (const int size : {8, 264, 448, 576}) check(score, size, 512);
  score.element = score.cache = Scalar::kFloat16;
  check(score, 512, 264);
  score.softcap = score.dropout = true;
  check(score, 512, 264);
  score.bias = Scalar::kFloat32;
  score.alibi = true;
  check(score, 512, 264, true);
  score.softcap = score.dropout = false;
  check(score, 512, 264);
}

}  // namespace
}  // namespace treadle::engines::sm90
