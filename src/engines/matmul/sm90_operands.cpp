#include "engines/matmul/sm90_operands.h"

#include <algorithm>

namespace treadle::engines::sm90 {
namespace {

using codegen::Access;
using graph::MatmulProblem;
using graph::Operand;
using std::int64_t;
using Offsets = std::vector<int64_t>;

// A copy of longer lines starts each on a line of L2.
constexpr int kShortLine = 256;

bool is_half(DataType type) { return type == DataType::kFloat16 || type == DataType::kBFloat16; }

// TMA's limits: lines are contiguous, and start on 16 bytes.
bool has_lines_along(const Operand& operand, const Offsets& offsets, std::size_t axis) {
  const auto is_aligned = [&operand](int64_t step) {
    return step >= 0 && step % (16 / size_of(operand.type)) == 0 && step >> 38 == 0;
  };
  for (std::size_t other = 0; other < operand.dims.size(); ++other) {
    if (other != axis && !is_aligned(operand.strides[other])) return false;
  }
  return (operand.strides[axis] == 1 || operand.dims[axis] == 1) &&
         std::ranges::all_of(offsets, is_aligned);
}

// Filling a box touches 16 bytes at the base.
bool is_too_small(const Operand& operand) {
  int64_t span = 1;
  for (std::size_t axis = 0; axis < operand.dims.size(); ++axis) {
    span += (operand.dims[axis] - 1) * operand.strides[axis];
  }
  return span * size_of(operand.type) < 16;
}

bool is_row_major(const Operand& operand, const Offsets& offsets) {
  return has_lines_along(operand, offsets, operand.dims.size() - 1);
}

/// The copy keeps the order of the last two dims, so that it need not transpose.
void copy_if_needed(Operand& operand, Offsets& offsets, DataType type, MatmulStages& stages,
                    std::vector<codegen::Region>& copies) {
  const std::size_t last = operand.dims.size() - 1;
  if (operand.type == type && !is_too_small(operand) &&
      (is_row_major(operand, offsets) || has_lines_along(operand, offsets, last - 1))) {
    return;
  }
  std::vector<int64_t> dims = operand.dims;
  std::vector<int64_t> strides(dims.size());
  const bool by_rows =
      dims[last - 1] == 1 || (dims[last] > 1 && operand.strides[last] <= operand.strides[last - 1]);
  const std::size_t inner = by_rows ? last : last - 1;
  const std::size_t outer = by_rows ? last - 1 : last;
  strides[inner] = 1;
  strides[outer] =
      tile::round_up<int64_t>(dims[inner], dims[inner] < kShortLine ? 8 : tile::kPanelColumns);
  int64_t elements = strides[outer] * dims[outer];
  for (std::size_t axis = last - 1; axis-- > 0;) {
    if (operand.strides[axis] == 0) dims[axis] = 1;
    strides[axis] = dims[axis] == 1 ? 0 : elements;
    elements *= dims[axis];
  }

  const int id = stages.temporary(type, {std::ssize(offsets)}, {elements}).id;
  codegen::Region& copy = copies.emplace_back(codegen::Region{dims, {}, {}, {}, {}});
  for (int view = 0; view < std::ssize(offsets); ++view) {
    copy.inputs.push_back({{operand.id, operand.type, dims, operand.strides},
                           Access::Source::kMemory,
                           offsets[view]});
    offsets[view] = view * elements;
    copy.outputs.push_back({{id, type, dims, strides}, Access::Source::kMemory, offsets[view]});
    copy.expression.add_result(convert(copy.expression.input(view, operand.type), type));
  }
  operand = {id, type, operand.dims, strides};
}

// wgmma cannot transpose FP8.
bool stays_float8(const MatmulProblem& problem) {
  const std::size_t last = problem.a.dims.size() - 1;
  return graph::is_float8(problem.a.type) && graph::is_float8(problem.b.type) &&
         problem.depth() % 2 == 0 && !is_too_small(problem.a) && !is_too_small(problem.b) &&
         has_lines_along(problem.a, {0}, last) &&
         has_lines_along(problem.b, problem.b_offsets, last - 1);
}

matmul::Format format_of(DataType type) {
  using enum matmul::Format;
  if (graph::is_float8(type)) return type == DataType::kFloat8E5M2 ? kE5M2 : kE4M3;
  return type == DataType::kBFloat16 ? kBFloat16 : kFloat16;
}

MatrixView view_of(Operand operand, Offsets offsets, bool depth_is_last) {
  const matmul::Format format = format_of(operand.type);
  const bool in_pairs = graph::is_float8(operand.type);
  const bool row_major = in_pairs ? depth_is_last : is_row_major(operand, offsets);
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

std::optional<DataType> element_type(const MatmulProblem& problem) {
  const DataType a = problem.a.type;
  const DataType b = problem.b.type;
  if (problem.sum_type() != DataType::kFloat32) return std::nullopt;
  // Either 16-bit type holds every 8-bit value.
  const DataType type = is_half(a) ? a : is_half(b) ? b : DataType::kBFloat16;
  const auto fits = [type](DataType own) { return own == type || size_of(own) == 1; };
  return fits(a) && fits(b) ? std::optional(type) : std::nullopt;
}

std::vector<codegen::Region> make_readable(MatmulProblem& problem, MatmulStages& stages) {
  if (stays_float8(problem)) return {};
  const DataType type = element_type(problem).value_or(DataType::kBFloat16);
  std::vector<codegen::Region> copies;
  Offsets whole = {0};
  copy_if_needed(problem.a, whole, type, stages, copies);
  copy_if_needed(problem.b, problem.b_offsets, type, stages, copies);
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
  const MatrixView a = view_of(problem.a, {0}, true);
  const MatrixView b = view_of(problem.b, problem.b_offsets, false);
  return swapped ? Sides{b, a} : Sides{a, b};
}

int stageable_output(const MatmulProblem& problem) {
  const codegen::Region& epilogue = problem.epilogue;
  for (int slot = 0; slot < std::ssize(epilogue.outputs); ++slot) {
    const Access& output = epilogue.outputs[slot];
    const DataType value = epilogue.expression.terms()[epilogue.expression.results()[slot]].type;
    if (is_half(output.type) && graph::held_as(value) == DataType::kFloat32 &&
        is_row_major(output, {output.offset}) && problem.columns() % 8 == 0) {
      return slot;
    }
  }
  return -1;
}

}  // namespace treadle::engines::sm90
