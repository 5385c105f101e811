#include "engines/matmul/sm90_operands.h"

#include <algorithm>

namespace treadle::engines::sm90 {
namespace {

using codegen::Access;
using graph::MatmulProblem;
using graph::Operand;
using std::int64_t;
using Offsets = std::vector<int64_t>;
using Gather = std::optional<graph::RowIndices>;

bool groups_depth(const MatmulProblem& problem) {
  return problem.groups && problem.groups->along_depth;
}

// wgmma cannot transpose FP8.
bool stays_float8(const MatmulProblem& problem) {
  const std::size_t last = problem.a.dims.size() - 1;
  return graph::is_float8(problem.a.type) && graph::is_float8(problem.b.type) &&
         !groups_depth(problem) && problem.depth() % 2 == 0 && !is_too_small(problem.a) &&
         !is_too_small(problem.b) && has_lines_along(problem.a, {0}, last) &&
         has_lines_along(problem.b, problem.b_offsets, last - 1);
}

matmul::Format format_of(DataType type) {
  using enum matmul::Format;
  if (graph::is_float8(type)) return type == DataType::kFloat8E5M2 ? kE5M2 : kE4M3;
  return type == DataType::kBFloat16 ? kBFloat16 : kFloat16;
}

MatrixView view_of(Operand operand, Offsets offsets, bool depth_is_last, bool groups_depth) {
  const matmul::Format format = format_of(operand.type);
  const bool in_pairs = graph::is_float8(operand.type);
  const bool row_major = groups_depth ? !depth_is_last
                         : in_pairs   ? depth_is_last
                                      : is_row_major(operand, offsets);
  if (in_pairs) {
    operand.type = DataType::kFloat16;
    operand.dims.end()[depth_is_last ? -1 : -2] /= 2;
    for (int64_t& stride : operand.strides) stride /= 2;
    for (int64_t& offset : offsets) offset /= 2;
  }
  bool is_broadcast = false;
  for (std::size_t axis = 0; axis + 2 < operand.dims.size(); ++axis) {
    is_broadcast = is_broadcast || (operand.dims[axis] > 1 && operand.strides[axis] == 0);
  }
  return {operand, offsets, row_major, row_major == depth_is_last, is_broadcast, format};
}

}  // namespace

std::vector<codegen::Region> make_readable(MatmulProblem& problem, MatmulStages& stages) {
  if (stays_float8(problem)) return {};
  const DataType type = half_type(problem).value_or(DataType::kBFloat16);
  std::vector<codegen::Region> copies;
  const std::size_t last = problem.a.dims.size() - 1;
  // Only whole lines can be gathered, or cut off where a group ends.
  const auto prepare = [&](Operand& operand, Offsets& offsets, const Gather& gather,
                           std::size_t grouped) {
    std::optional<std::size_t> axis;
    if (gather || groups_depth(problem)) axis = 2 * last - 1 - grouped;
    const int64_t rows = operand.dims[grouped];
    if (gather) operand.dims[grouped] = gather->rows;
    copy_if_needed(operand, offsets, type, axis, stages, copies);
    operand.dims[grouped] = rows;
  };
  Offsets whole = {0};
  prepare(problem.a, whole, problem.groups ? problem.groups->gather_a : Gather(),
          groups_depth(problem) ? last : last - 1);
  prepare(problem.b, problem.b_offsets, problem.groups ? problem.groups->gather_b : Gather(),
          last - 1);
  return copies;
}

matmul::Matrix MatrixView::matrix() const {
  matmul::Matrix matrix = {};
  matrix.row_stride = operand.strides.end()[is_row_major ? -2 : -1];
  std::ranges::copy(offsets, matrix.view_offsets);
  std::copy(operand.strides.rbegin() + 2, operand.strides.rend(), matrix.batch_strides);
  return matrix;
}

RowWindowMap MatrixView::map(int box_rows) const {
  const int64_t row_stride = matrix().row_stride;
  graph::SequenceOperand rows = {};
  rows.type = operand.type;
  rows.dims = {1, 1, operand.dims.end()[is_row_major ? -2 : -1],
               operand.dims.end()[is_row_major ? -1 : -2]};
  rows.strides = {0, 0, row_stride, 1};
  return {rows, {row_stride, box_rows}, 1};
}

Sides sides_of(const MatmulProblem& problem, bool swapped) {
  MatrixView a = view_of(problem.a, {0}, true, groups_depth(problem));
  MatrixView b = view_of(problem.b, problem.b_offsets, false, groups_depth(problem));
  a.scales = problem.a_scales;
  b.scales = problem.b_scales;
  if (problem.groups) {
    a.gather = problem.groups->gather_a;
    b.gather = problem.groups->gather_b;
  }
  return swapped ? Sides{b, a} : Sides{a, b};
}

std::vector<int> stageable_outputs(const MatmulProblem& problem) {
  const codegen::Region& epilogue = problem.epilogue;
  std::vector<int> slots;
  for (int slot = 0; slot < std::ssize(epilogue.outputs); ++slot) {
    const Access& output = epilogue.outputs[slot];
    const DataType value = epilogue.expression.terms()[epilogue.expression.results()[slot]].type;
    if (is_half(output.type) && graph::held_as(value) == DataType::kFloat32 &&
        output.fold == codegen::Fold::kNone && is_row_major(output, {output.offset}) &&
        problem.columns() % 8 == 0 && std::ssize(slots) < matmul::kMostStaged) {
      slots.push_back(slot);
    }
  }
  return slots;
}

}  // namespace treadle::engines::sm90
