#include "engines/matmul/operand_copies.h"

#include <algorithm>

#include "tile/scalars.h"

namespace treadle::engines {
namespace {

using codegen::Access;
using graph::MatmulProblem;
using graph::Operand;
using std::int64_t;
using Offsets = std::vector<int64_t>;

// A copy of lines of more bytes starts each on a line of L2.
constexpr int kShortLine = 512;

}  // namespace

std::optional<DataType> half_type(const MatmulProblem& problem) {
  const DataType a = problem.a.type;
  const DataType b = problem.b.type;
  if (problem.sum_type() != DataType::kFloat32) return std::nullopt;
  // Either 16-bit type holds every 8-bit value.
  const DataType type = is_half(a) ? a : is_half(b) ? b : DataType::kBFloat16;
  const auto fits = [type](DataType own) { return own == type || size_of(own) == 1; };
  return fits(a) && fits(b) ? std::optional(type) : std::nullopt;
}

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

bool is_too_small(const Operand& operand) {
  int64_t span = 1;
  for (std::size_t axis = 0; axis < operand.dims.size(); ++axis) {
    span += (operand.dims[axis] - 1) * operand.strides[axis];
  }
  return span * size_of(operand.type) < 16;
}

void copy_if_needed(Operand& operand, Offsets& offsets, DataType type,
                    std::optional<std::size_t> axis, MatmulStages& stages,
                    std::vector<codegen::Region>& copies) {
  const std::size_t last = operand.dims.size() - 1;
  if (operand.type == type && !is_too_small(operand) &&
      (has_lines_along(operand, offsets, axis.value_or(last)) ||
       has_lines_along(operand, offsets, axis.value_or(last - 1)))) {
    return;
  }
  std::vector<int64_t> dims = operand.dims;
  std::vector<int64_t> strides(dims.size());
  // Where it may, the copy keeps the order of the last two dims, so that it need not transpose.
  const bool by_rows =
      dims[last - 1] == 1 || (dims[last] > 1 && operand.strides[last] <= operand.strides[last - 1]);
  const std::size_t inner = axis.value_or(by_rows ? last : last - 1);
  const std::size_t outer = inner == last ? last - 1 : last;
  const int line_alignment = dims[inner] * size_of(type) < kShortLine ? 16 : 128;
  strides[inner] = 1;
  strides[outer] = tile::round_up<int64_t>(dims[inner], line_alignment / size_of(type));
  int64_t elements = strides[outer] * dims[outer];
  for (std::size_t batch = last - 1; batch-- > 0;) {
    if (operand.strides[batch] == 0) dims[batch] = 1;
    strides[batch] = dims[batch] == 1 ? 0 : elements;
    elements *= dims[batch];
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

}  // namespace treadle::engines
