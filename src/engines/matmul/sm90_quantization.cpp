#include "engines/matmul/sm90_quantization.h"

#include <algorithm>

#include "engines/matmul/sm90_operands.h"
#include "engines/quantization/calls.h"

namespace treadle::engines::sm90 {
namespace {

using graph::MatmulProblem;
using std::int64_t;

bool suits_the_stages(const std::optional<graph::BlockScales>& given) {
  if (!given) return true;
  const auto& [id, type, dims, strides] = given->scales;
  const int64_t span = dims.back() * strides.back() + dims.end()[-2] * strides.end()[-2];
  return type == DataType::kFloat32 && !given->is_swizzled && span < graph::kDimLimit &&
         (given->block_depth % int64_t{2 * matmul::kDepth} == 0 || dims.back() == 1);
}

quantization::Matrices matrices_of(const graph::Operand& operand, const Execution& execution) {
  quantization::Matrices matrices = {
      execution.addresses[operand.id], operand.strides.end()[-2], operand.strides.back(), {}, true};
  std::copy(operand.strides.rbegin() + 2, operand.strides.rend(), matrices.batch_strides);
  return matrices;
}

}  // namespace

bool applies_scales(const MatmulProblem& problem) {
  return graph::is_float8(problem.a.type) && keeps_its_types(problem) &&
         suits_the_stages(problem.a_scales) && suits_the_stages(problem.b_scales);
}

matmul::Scales scales_of(const graph::BlockScales& given) {
  const std::vector<int64_t>& strides = given.scales.strides;
  const auto size = [](int64_t block) {
    return tile::Divisor::of(static_cast<int>(std::min(block, graph::kDimLimit)));
  };
  matmul::Scales scales = {};
  scales.line_stride = static_cast<int>(strides.end()[-2]);
  scales.depth_stride = static_cast<int>(strides.back());
  scales.block_lines = size(given.block_lines);
  scales.block_depth = size(tile::ceil_div<int64_t>(given.block_depth, 2));
  std::ranges::copy(given.first_lines, scales.first_lines);
  scales.line_step = static_cast<int>(given.line_step);
  std::copy(strides.rbegin() + 2, strides.rend(), scales.batch_strides);
  return scales;
}

bool quantizes_result(const MatmulProblem& problem) {
  if (!problem.quantized || (problem.groups && problem.groups->scatter)) return false;
  const graph::Quantized& to = problem.quantized->to;
  const std::vector<int64_t>& strides = to.values.strides;
  const bool takes_vectors = strides.back() == 1 && problem.columns() % 8 == 0 &&
                             std::all_of(strides.begin(), strides.end() - 1,
                                         [](int64_t stride) { return stride % 8 == 0; });
  const bool has_padding =
      to.is_swizzled &&
      (problem.rows() % 128 != 0 || tile::ceil_div(problem.columns(), to.block.columns) % 4 != 0);
  const int64_t all_rows = problem.rows() * (problem.groups_rows() ? 1 : problem.batch());
  const bool wants_parts =
      !problem.groups && problem.depth() > 2048 && all_rows * problem.columns() < 1 << 20;
  const DataType type = problem.epilogue.outputs[problem.quantized->slot].type;
  return takes_vectors && !has_padding && !wants_parts && all_rows >= 48 * problem.batch() &&
         (is_half(type) || type == DataType::kFloat32) &&
         graph::is_real(problem.epilogue.expression
                            .terms()[problem.epilogue.expression.results()[problem.quantized->slot]]
                            .type);
}

matmul::Quantization form_of(const graph::QuantizedOutput& output) {
  return {static_cast<int>(output.to.block.columns), output.slot,
          recipe_of(output.to.values.type, output.to.scales.type, output.rule),
          output.to.is_swizzled};
}

matmul::QuantizedResult bind_result(const graph::QuantizedOutput& output,
                                    const Execution& execution) {
  const graph::Quantized& to = output.to;
  matmul::QuantizedResult result = {matrices_of(to.values, execution),
                                    matrices_of(to.scales, execution),
                                    nullptr,
                                    {},
                                    output.amax_floor};
  if (to.global_scale) {
    const quantization::Matrices global = matrices_of(*to.global_scale, execution);
    result.global_scale = static_cast<const float*>(global.data);
    std::ranges::copy(global.batch_strides, result.global_strides);
  }
  return result;
}

}  // namespace treadle::engines::sm90
