#include "engines/matmul/sm80_operands.h"

#include <algorithm>
#include <array>
#include <utility>

#include "engines/matmul/operand_copies.h"
#include "engines/matmul/prologues.h"
#include "matmul_sm80/config.h"

namespace treadle::engines::sm80 {
namespace {

using codegen::Access;
using codegen::Region;
using graph::MatmulProblem;
using std::int64_t;

/// One view of the operand as a region's result, in the type that it is multiplied in.
std::optional<Region> region_of(const Factor& factor, int64_t offset) {
  const Access view = {factor.operand, Access::Source::kMemory, offset};
  const auto& given = factor.is_b ? factor.problem.b_prologue : factor.problem.a_prologue;
  std::optional<Region> region = Region{view.dims, {}, {view}, {view}, {}};
  if (given) region = prologue_over(*given, view);
  if (!region) return std::nullopt;

  codegen::Expression expression;
  std::vector<codegen::Value> values;
  for (const Access& input : region->inputs) {
    values.push_back(expression.input(static_cast<int>(values.size()), input.type));
  }
  if (given) values = expression.apply(given->expression, values);
  codegen::Value result = convert(values[0], view.type);
  // Storing rounds a float32 to 16 bits, which need not be done twice.
  const codegen::Term last = expression.terms()[result.term];
  if (is_half(factor.type) && view.type == factor.type && last.op == codegen::Op::kRound) {
    result.term = last.arguments[0];
  }
  expression.add_result(convert(result, graph::held_as(factor.type)));
  region->expression = expression;
  region->outputs[0].id = graph::kSums;
  region->outputs[0].type = factor.type;
  return region;
}

/// Gives `first` an outermost axis, along which it becomes `second`.
void join_views(Region& first, const Region& second) {
  first.dims.insert(first.dims.begin(), 2);
  const auto join = [&](Access& access, const Access& other) {
    access.dims = first.dims;
    access.strides.insert(access.strides.begin(), other.offset - access.offset);
  };
  for (std::size_t i = 0; i < first.inputs.size(); ++i) join(first.inputs[i], second.inputs[i]);
  join(first.outputs[0], second.outputs[0]);
}

/// Bytes of each element's inputs that are contiguous along the axis. One that is broadcast along
/// the other hardly counts.
int contiguous_bytes(const Region& region, std::size_t axis, std::size_t other) {
  int bytes = 0;
  for (const Access& input : region.inputs) {
    if (input.strides[axis] == 1) bytes += input.strides[other] == 0 ? 1 : 64 * size_of(input.type);
  }
  return bytes;
}

}  // namespace

Factor::Factor(const MatmulProblem& problem, bool is_b)
    : problem(problem),
      is_b(is_b),
      operand(is_b ? problem.b : problem.a),
      offsets(is_b ? problem.b_offsets : std::vector<int64_t>{0}),
      depth_axis(problem.batch_rank() + (is_b ? 0 : 1)),
      line_axis(problem.batch_rank() + (is_b ? 1 : 0)),
      type(half_type(problem).value_or(problem.sum_type())) {
  if (problem.groups) gather = is_b ? problem.groups->gather_b : problem.groups->gather_a;
  if (type == DataType::kInt32) type = operand.type;
}

std::optional<std::size_t> Factor::required_axis() const {
  // A group may begin at any row, but a chunk may not begin anywhere.
  if (problem.groups && problem.groups->along_depth) return line_axis;
  // ldmatrix cannot transpose bytes, and without it they are slow.
  if ((problem.groups && !is_b) || size_of(type) == 1) return depth_axis;
  return std::nullopt;
}

bool Factor::lies_along_depth() const {
  if (const auto axis = required_axis()) return axis == depth_axis;
  return has_lines_along(operand, offsets, depth_axis);
}

std::optional<Prologue> Factor::prologue() const {
  const bool has_work = (is_b ? problem.b_prologue : problem.a_prologue) || operand.type != type;
  if (!has_work || gather || !problem.has_sums() || required_axis() == line_axis) {
    return std::nullopt;
  }
  std::optional<Region> region = region_of(*this, offsets[0]);
  const std::optional<Region> second = region_of(*this, offsets.back());
  if (!region || !second || region->inputs.size() > kMostPrologueInputs) return std::nullopt;

  const bool along_depth = required_axis() || contiguous_bytes(*region, depth_axis, line_axis) >=
                                                  contiguous_bytes(*region, line_axis, depth_axis);
  const int width = matmul_sm80::kChunkBytes / size_of(type);
  if (operand.dims[along_depth ? depth_axis : line_axis] % width != 0) return std::nullopt;
  if (offsets.size() > 1) join_views(*region, *second);
  if (along_depth == is_b) region = with_last_axes_swapped(*region);
  return Prologue{*region, embedded_program(*region, std::array{graph::kSums}, width), along_depth};
}

std::vector<Region> make_readable(MatmulProblem& problem, bool computes_a, bool computes_b,
                                  MatmulStages& stages) {
  std::optional<Region> of_a;
  std::optional<Region> of_b;
  if (computes_a) of_a.swap(problem.a_prologue);
  if (computes_b) of_b.swap(problem.b_prologue);
  std::vector<Region> regions = peel_prologues(problem, stages);
  problem.a_prologue = std::move(of_a);
  problem.b_prologue = std::move(of_b);

  for (const bool is_b : {false, true}) {
    if (is_b ? computes_b : computes_a) continue;
    Factor factor(problem, is_b);
    graph::Operand& operand = is_b ? problem.b : problem.a;
    if (problem.depth() == 0) {
      // Nothing is read, but the addresses must still be aligned.
      std::ranges::fill(operand.strides, 0);
      std::ranges::fill(factor.offsets, 0);
    } else {
      const std::size_t rows = problem.groups_rows() ? factor.line_axis : factor.depth_axis;
      const int64_t taken = operand.dims[rows];
      if (factor.gather) operand.dims[rows] = factor.gather->rows;
      copy_if_needed(operand, factor.offsets, factor.type, factor.required_axis(), stages, regions);
      operand.dims[rows] = taken;
    }
    if (is_b) problem.b_offsets = factor.offsets;
  }
  return regions;
}

Region with_last_axes_swapped(Region region) {
  const auto swap = [](std::vector<int64_t>& all) { std::swap(all.end()[-2], all.back()); };
  swap(region.dims);
  for (auto* accesses : {&region.inputs, &region.outputs}) {
    for (Access& access : *accesses) {
      swap(access.dims);
      swap(access.strides);
    }
  }
  return region;
}

}  // namespace treadle::engines::sm80
