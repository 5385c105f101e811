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

/// From so many lines of the other operand on, transposing one costs less than it gains.
constexpr int64_t kLinesWorthACopy = 384;

bool lies_along_depth(const Operand& operand, const Offsets& offsets, std::size_t from_last) {
  return !is_too_small(operand) &&
         has_lines_along(operand, offsets, operand.dims.size() - 1 - from_last);
}

matmul::Format format_of(DataType type) {
  switch (type) {
    case DataType::kBFloat16:
      return matmul::Format::kBFloat16;
    case DataType::kFloat8E4M3:
      return matmul::Format::kE4M3;
    case DataType::kFloat8E5M2:
      return matmul::Format::kE5M2;
    case DataType::kInt8:
      return matmul::Format::kInt8;
    case DataType::kUInt8:
      return matmul::Format::kUInt8;
    case DataType::kFloat32:
      return matmul::Format::kTf32;
    default:
      return matmul::Format::kFloat16;
  }
}

MatrixView view_of(Operand operand, Offsets offsets, bool depth_is_last, bool groups_depth) {
  const matmul::Format format = format_of(operand.type);
  bool row_major = groups_depth ? !depth_is_last : is_row_major(operand, offsets);
  if (!is_half(operand.type)) {
    row_major = depth_is_last;
    const auto to_halves = [bytes = size_of(operand.type)](int64_t& count) {
      count = count * bytes / 2;
    };
    if (operand.type != DataType::kFloat32) operand.type = DataType::kFloat16;
    to_halves(operand.dims.end()[depth_is_last ? -1 : -2]);
    std::ranges::for_each(operand.strides, to_halves);
    std::ranges::for_each(offsets, to_halves);
  }
  bool is_broadcast = false;
  for (std::size_t axis = 0; axis + 2 < operand.dims.size(); ++axis) {
    is_broadcast = is_broadcast || (operand.dims[axis] > 1 && operand.strides[axis] == 0);
  }
  return {operand, offsets, row_major, row_major == depth_is_last, is_broadcast, format};
}

}  // namespace

bool keeps_its_types(const MatmulProblem& problem) {
  const DataType a = problem.a.type;
  const DataType b = problem.b.type;
  // A gathered row does not pass through TMA, which is what rounds.
  const bool is_tf32 = problem.allows_tf32 && a == DataType::kFloat32 && b == a &&
                       !(problem.groups && problem.groups->gather_a);
  const bool has_bytes =
      (graph::is_float8(a) && graph::is_float8(b)) || problem.sum_type() == DataType::kInt32;
  return (is_tf32 || (has_bytes && problem.depth() % 2 == 0)) && !groups_depth(problem) &&
         (lies_along_depth(problem.a, {0}, 0) || problem.columns() >= kLinesWorthACopy) &&
         (lies_along_depth(problem.b, problem.b_offsets, 1) ||
          problem.rows() / (problem.groups ? problem.batch() : 1) >= kLinesWorthACopy);
}

std::vector<codegen::Region> make_readable(MatmulProblem& problem, MatmulStages& stages) {
  const bool keeps_types = keeps_its_types(problem);
  const DataType type = half_type(problem).value_or(DataType::kBFloat16);
  std::vector<codegen::Region> copies;
  const std::size_t last = problem.a.dims.size() - 1;
  // Only whole lines can be gathered, or taken from where a group starts to where it ends.
  const auto prepare = [&](Operand& operand, Offsets& offsets, const Gather& gather,
                           std::size_t grouped, std::size_t depth) {
    std::optional<std::size_t> axis;
    if (groups_depth(problem) || (problem.groups && &operand == &problem.a))
      axis = 2 * last - 1 - grouped;
    if (keeps_types) axis = depth;
    const int64_t rows = operand.dims[grouped];
    if (gather) operand.dims[grouped] = gather->rows;
    copy_if_needed(operand, offsets, keeps_types ? operand.type : type, axis, stages, copies);
    operand.dims[grouped] = rows;
  };
  Offsets whole = {0};
  prepare(problem.a, whole, problem.groups ? problem.groups->gather_a : Gather(),
          groups_depth(problem) ? last : last - 1, last);
  prepare(problem.b, problem.b_offsets, problem.groups ? problem.groups->gather_b : Gather(),
          last - 1, last - 1);
  return copies;
}

matmul::Matrix MatrixView::matrix() const {
  matmul::Matrix matrix = {};
  matrix.row_stride = operand.strides.end()[is_row_major ? -2 : -1];
  std::ranges::copy(offsets, matrix.view_offsets);
  std::copy(operand.strides.rbegin() + 2, operand.strides.rend(), matrix.batch_strides);
  return matrix;
}

RowWindowMap MatrixView::map(int box_rows, int row_bytes) const {
  const int64_t row_stride = matrix().row_stride;
  graph::SequenceOperand rows = {};
  rows.type = operand.type;
  rows.dims = {1, 1, operand.dims.end()[is_row_major ? -2 : -1],
               operand.dims.end()[is_row_major ? -1 : -2]};
  rows.strides = {0, 0, row_stride, 1};
  return {rows, {row_stride, box_rows}, 1, row_bytes};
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
        output.id != graph::kUnstored && output.fold == codegen::Fold::kNone &&
        is_row_major(output, {output.offset}) && problem.columns() % 8 == 0 &&
        std::ssize(slots) < matmul::kMostStaged) {
      slots.push_back(slot);
    }
  }
  return slots;
}

}  // namespace treadle::engines::sm90
