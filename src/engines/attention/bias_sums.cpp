#include "engines/attention/bias_sums.h"

#include <algorithm>
#include <bit>

#include "engines/attention/sm90_common.h"

namespace treadle::engines::sm90 {

attention::BiasSums plan_bias_sums(const graph::AttentionBackwardProblem& problem,
                                   const graph::Operand& gradient) {
  const graph::AttentionProblem& forward = problem.forward;
  const std::int64_t scores[] = {forward.batch(), forward.heads(), forward.q_extent(),
                                 forward.kv_extent()};
  std::int64_t strides[4] = {};
  std::int64_t count = 1;
  int term_bits = 0;
  for (int dim = 3; dim >= 0; count *= gradient.dims[dim--]) {
    if (gradient.dims[dim] > 1) {
      strides[dim] = count;
    } else if (scores[dim] > 1) {
      term_bits += static_cast<int>(std::bit_width(static_cast<std::uint64_t>(scores[dim] - 1)));
    }
  }
  using Mode = attention::BiasSums::Mode;
  const Mode mode = problem.deterministic && term_bits > 0 ? Mode::kFixedPoint : Mode::kFloat;
  // No sum has more terms than a GPU could compute.
  return {.data = nullptr,
          .largest = nullptr,
          .batch_stride = strides[0],
          .head_stride = strides[1],
          .row_stride = strides[2],
          .column_stride = strides[3],
          .mode = mode,
          .term_bits = std::min(term_bits, 44),
          .is_lined_up = mode == Mode::kFloat && strides[3] == 1 && gradient.dims[3] % 4 == 0};
}

void launch_on_bias_sums(const runtime::Kernel& kernel, const attention::BiasSums& sums,
                         const graph::Operand& gradient, bool round, const Execution& execution) {
  attention::BiasParameters p = {};
  p.sums = sums;
  p.gradient = round ? execution.addresses[gradient.id] : nullptr;
  p.type = scalar_of(gradient.type);
  std::ranges::copy(gradient.dims, p.dims);
  std::ranges::copy(gradient.strides, p.strides);
  p.is_row_major = p.strides[0] == sums.batch_stride && p.strides[1] == sums.head_stride &&
                   p.strides[2] == sums.row_stride && p.strides[3] == sums.column_stride;
  const auto blocks = tile::ceil_div<attention::i64>(p.dims[0] * p.dims[1] * p.dims[2] * p.dims[3],
                                                     attention::kRowThreads);
  kernel.launch({.blocks = static_cast<unsigned>(tile::clamp<attention::i64>(blocks, 1, 4096)),
                 .threads = attention::kRowThreads},
                &p, execution.stream);
}

}  // namespace treadle::engines::sm90
