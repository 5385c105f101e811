#include "engines/matmul/quantization.h"

#include <algorithm>
#include <utility>

#include "engines/quantization/engines.h"
#include "tile/scalars.h"

namespace treadle::engines {
namespace {

using graph::BlockScales;
using graph::MatmulProblem;
using graph::Operand;
using std::int64_t;

void transpose(Operand& operand) {
  std::swap(operand.dims.back(), operand.dims.end()[-2]);
  std::swap(operand.strides.back(), operand.strides.end()[-2]);
}

/// Batch dims along which neither the values nor the scales move become 1.
void drop_repeats(graph::Quantized& tensor) {
  for (std::size_t axis = 0; axis + 2 < tensor.values.dims.size(); ++axis) {
    if (tensor.values.strides[axis] != 0 || tensor.scales.strides[axis] != 0) continue;
    tensor.values.dims[axis] = tensor.scales.dims[axis] = 1;
    if (tensor.global_scale) tensor.global_scale->dims[axis] = 1;
  }
}

/// Its lines start on 16 bytes, and long ones on a line of L2.
Operand temporary_matrices(MatmulStages& stages, DataType type, const std::vector<int64_t>& dims,
                           bool by_columns) {
  std::vector<int64_t> strides(dims.size());
  const std::size_t inner = dims.size() - (by_columns ? 2 : 1);
  const std::size_t outer = dims.size() - (by_columns ? 1 : 2);
  strides[inner] = 1;
  strides[outer] = tile::round_up<int64_t>(dims[inner], dims[inner] < 256 ? 8 : 64);
  int64_t elements = strides[outer] * dims[outer];
  for (std::size_t axis = dims.size() - 2; axis-- > 0;) {
    strides[axis] = dims[axis] == 1 ? 0 : elements;
    elements *= dims[axis];
  }
  return stages.temporary(type, dims, strides);
}

DataType wide_type(DataType other, Device device) {
  if (device.kind == Device::Kind::kCpu || size_of(other) > 2) return DataType::kFloat32;
  return other == DataType::kFloat16 ? other : DataType::kBFloat16;
}

/// `values` is (..., lines, depth).
graph::DequantizeProblem dequantized(const Operand& values, const BlockScales& scales,
                                     DataType type, bool by_columns, MatmulStages& stages) {
  graph::Quantized from = {
      values, scales.scales, {scales.block_lines, scales.block_depth}, scales.is_swizzled};
  drop_repeats(from);
  return {from, temporary_matrices(stages, type, from.values.dims, by_columns)};
}

graph::DequantizeProblem without_a_scales(MatmulProblem& problem, MatmulStages& stages,
                                          Device device) {
  Operand values = problem.a;
  if (problem.groups && problem.groups->gather_a) {
    values.dims.end()[-2] = problem.groups->gather_a->rows;
  }
  const bool by_columns = values.strides.end()[-2] == 1 && !problem.groups;
  auto stage = dequantized(values, *std::exchange(problem.a_scales, {}),
                           wide_type(problem.b.type, device), by_columns, stages);
  problem.a = {stage.result.id, stage.result.type, problem.a.dims, stage.result.strides};
  return stage;
}

// All lines up to the last of any view are dequantised, and the views are taken again.
graph::DequantizeProblem without_b_scales(MatmulProblem& problem, MatmulStages& stages,
                                          Device device) {
  const BlockScales scales = *std::exchange(problem.b_scales, {});
  Operand values = problem.b;
  values.strides.back() /= scales.line_step;
  values.dims.back() =
      std::ranges::max(scales.first_lines) + (problem.columns() - 1) * scales.line_step + 1;
  const bool by_columns = values.strides.back() == 1 && scales.line_step == 1;
  transpose(values);
  auto stage = dequantized(values, scales, wide_type(problem.a.type, device), by_columns, stages);
  Operand wide = stage.result;
  transpose(wide);
  for (int view = 0; view < problem.products(); ++view) {
    problem.b_offsets[view] = scales.first_lines[view] * wide.strides.back();
  }
  wide.strides.back() *= scales.line_step;
  problem.b = {wide.id, wide.type, problem.b.dims, wide.strides};
  return stage;
}

graph::QuantizeProblem without_quantized_output(MatmulProblem& problem, MatmulStages& stages) {
  graph::QuantizedOutput quantized = *std::exchange(problem.quantized, {});
  drop_repeats(quantized.to);
  codegen::Access& output = problem.epilogue.outputs[quantized.slot];
  const Operand x = temporary_matrices(stages, output.type, quantized.to.values.dims, false);
  output.id = x.id;
  output.strides = x.strides;
  return {x, quantized.to, quantized.rule, quantized.amax_floor};
}

std::unique_ptr<Executable> build(const graph::DequantizeProblem& stage, Device device,
                                  const Knobs& knobs) {
  return (device.kind == Device::Kind::kCpu ? kCpuDequantize : kCudaDequantize)
      .build(stage, device, knobs);
}

}  // namespace

void peel_a_scales(MatmulProblem& problem, MatmulStages& stages, Device device,
                   const Knobs& knobs) {
  if (problem.a_scales) stages.add(build(without_a_scales(problem, stages, device), device, knobs));
}

void peel_b_scales(MatmulProblem& problem, MatmulStages& stages, Device device,
                   const Knobs& knobs) {
  if (problem.b_scales) stages.add(build(without_b_scales(problem, stages, device), device, knobs));
}

void peel_quantized_output(MatmulProblem& problem, MatmulStages& stages, Device device,
                           const Knobs& knobs) {
  if (!problem.quantized) return;
  const QuantizeEngine& engine = device.kind == Device::Kind::kCpu ? kCpuQuantize : kCudaQuantize;
  stages.add_last(engine.build(without_quantized_output(problem, stages), device, knobs));
}

void peel_quantization(MatmulProblem& problem, MatmulStages& stages, Device device,
                       const Knobs& knobs) {
  peel_a_scales(problem, stages, device, knobs);
  peel_b_scales(problem, stages, device, knobs);
  peel_quantized_output(problem, stages, device, knobs);
}

MatmulProblem without_quantization(MatmulProblem problem) {
  MatmulStages stages(problem);
  if (problem.a_scales) without_a_scales(problem, stages, Device::cuda(0));
  if (problem.b_scales) without_b_scales(problem, stages, Device::cuda(0));
  if (problem.quantized) without_quantized_output(problem, stages);
  return problem;
}

}  // namespace treadle::engines
