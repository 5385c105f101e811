#include "engines/attention/bias_sums.h"

#include <algorithm>
#include <array>
#include <bit>

#include "engines/attention/sm90_backward_plan.h"
#include "engines/attention/sm90_common.h"

namespace treadle::engines::sm90 {
namespace {

using Mode = attention::BiasSums::Mode;

std::array<std::int64_t, 4> score_dims(const graph::AttentionProblem& problem) {
  return {problem.batch(), problem.heads(), problem.q_extent(), problem.kv_extent()};
}

/// Log2 of the most terms in a sum, rounded up.
int term_bits(const graph::AttentionProblem& problem, const graph::Operand& gradient) {
  const auto scores = score_dims(problem);
  int bits = 0;
  for (int dim = 0; dim < 4; ++dim) {
    if (gradient.dims[dim] <= 1 && scores[dim] > 1)
      bits += static_cast<int>(std::bit_width(static_cast<std::uint64_t>(scores[dim] - 1)));
  }
  // No sum has more terms than a GPU could compute.
  return std::min(bits, 44);
}

/// Those of a row-major tensor, with 0 where a dim is 1.
std::array<std::int64_t, 4> compact_strides(const graph::Operand& tensor) {
  std::array<std::int64_t, 4> strides = {};
  std::int64_t count = 1;
  for (int dim = 3; dim >= 0; count *= tensor.dims[dim--])
    strides[dim] = tensor.dims[dim] > 1 ? count : 0;
  return strides;
}

bool starts_on_16_bytes(const void* address) {
  return reinterpret_cast<std::uintptr_t>(address) % 16 == 0;
}

}  // namespace

bool has_direct_bias_gradient(const graph::AttentionBackwardProblem& problem) {
  const auto& gradient = problem.bias_gradient;
  const auto& bias = problem.forward.bias;
  return gradient && bias && gradient->type == bias->type && size_of(bias->type) <= 4 &&
         std::ranges::equal(gradient->dims, score_dims(problem.forward));
}

std::optional<BiasGradient> BiasGradient::of(const graph::AttentionBackwardProblem& problem,
                                             bool may_be_direct) {
  if (!problem.bias_gradient) return std::nullopt;
  return BiasGradient(problem, *problem.bias_gradient,
                      may_be_direct && has_direct_bias_gradient(problem));
}

BiasGradient::BiasGradient(const graph::AttentionBackwardProblem& problem, graph::Operand gradient,
                           bool is_direct)
    : gradient_(std::move(gradient)),
      has_gaps_(has_device_lengths(problem) || problem.forward.window_left ||
                problem.forward.window_right) {
  sums_.term_bits = term_bits(problem.forward, gradient_);
  auto strides = compact_strides(gradient_);
  int value_bytes = sizeof(float);
  if (is_direct) {
    sums_.mode = Mode::kDirect;
    std::ranges::copy(gradient_.strides, strides.begin());
    value_bytes = size_of(gradient_.type);
  } else if (problem.deterministic && sums_.term_bits > 0) {
    sums_.mode = Mode::kFixedPoint;
  }
  sums_.batch_stride = strides[0];
  sums_.head_stride = strides[1];
  sums_.row_stride = strides[2];
  sums_.column_stride = strides[3];
  sums_.is_lined_up = !is_in_fixed_point() && strides[3] == 1 &&
                      (strides[0] | strides[1] | strides[2]) * value_bytes % 16 == 0;
}

std::int64_t BiasGradient::count() const {
  return gradient_.dims[0] * gradient_.dims[1] * gradient_.dims[2] * gradient_.dims[3];
}

// The largest term follows sums in fixed point.
std::size_t BiasGradient::workspace_bytes() const {
  return is_direct() ? 0 : is_in_fixed_point() ? 8 * count() + 4 : 4 * count();
}

attention::BiasSums BiasGradient::sums(const Execution& execution, void* workspace) const {
  attention::BiasSums sums = sums_;
  sums.data = is_direct() ? execution.addresses[gradient_.id] : workspace;
  if (is_in_fixed_point()) sums.largest = static_cast<unsigned*>(workspace) + 2 * count();
  sums.is_lined_up &= starts_on_16_bytes(sums.data);
  return sums;
}

void BiasGradient::clear(const runtime::Kernel& kernel, const Execution& execution,
                         void* workspace) const {
  if (!is_direct() || has_gaps_) launch(kernel, execution, workspace, is_direct());
}

void BiasGradient::round(const runtime::Kernel& kernel, const Execution& execution,
                         void* workspace) const {
  if (!is_direct()) launch(kernel, execution, workspace, true);
}

void BiasGradient::launch(const runtime::Kernel& kernel, const Execution& execution,
                          void* workspace, bool writes_gradient) const {
  attention::BiasParameters p = {};
  p.sums = sums(execution, workspace);
  p.gradient = writes_gradient ? execution.addresses[gradient_.id] : nullptr;
  p.type = scalar_of(gradient_.type);
  std::ranges::copy(gradient_.dims, p.dims);
  std::ranges::copy(gradient_.strides, p.strides);
  p.is_row_major = std::ranges::equal(gradient_.strides, compact_strides(gradient_));
  const bool has_runs =
      p.is_row_major && size_of(gradient_.type) <= 4 && starts_on_16_bytes(p.gradient);
  if (!is_in_fixed_point() && (has_runs || !writes_gradient)) p.fours = count() / 4;
  const auto blocks = tile::ceil_div<attention::i64>(count() - 3 * p.fours, attention::kRowThreads);
  kernel.launch({.blocks = static_cast<unsigned>(tile::clamp<attention::i64>(blocks, 1, 4096)),
                 .threads = attention::kRowThreads},
                &p, execution.stream);
}

}  // namespace treadle::engines::sm90
