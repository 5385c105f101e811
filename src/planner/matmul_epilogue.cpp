#include "planner/matmul_epilogue.h"

#include <algorithm>
#include <optional>
#include <vector>

#include "planner/matmul_prologue.h"
#include "planner/matmul_scales.h"

namespace treadle::planner {
namespace {

using codegen::Access;
using codegen::Region;
using codegen::Value;

/// Evenly spaced columns of the product, with all their rows.
struct Columns {
  std::int64_t first, step;
};

std::optional<Columns> columns_read_by(const Access& input, const Access& product) {
  const std::size_t last = product.dims.size() - 1;
  for (std::size_t axis = 0; axis < last; ++axis) {
    if (input.dims[axis] != product.dims[axis]) return std::nullopt;
    if (input.dims[axis] > 1 && input.strides[axis] != product.strides[axis]) return std::nullopt;
  }
  const std::int64_t pitch = std::max<std::int64_t>(product.strides[last], 1);
  const std::int64_t stride = input.dims[last] > 1 ? input.strides[last] : pitch;
  if (input.offset % pitch != 0 || stride % pitch != 0 || stride <= 0) return std::nullopt;
  const Columns columns = {input.offset / pitch, stride / pitch};
  if (columns.first + (input.dims[last] - 1) * columns.step >= product.dims[last]) {
    return std::nullopt;
  }
  return columns;
}

/// What the region reads of the product, in the order of its inputs. Empty if it does not suit.
std::vector<Columns> views_in(const Region& region, const Access& product) {
  if (region.dims.size() != product.dims.size()) return {};
  std::vector<Columns> views;
  for (const Access& input : region.inputs) {
    if (input.id != product.id) continue;
    const std::optional<Columns> columns = columns_read_by(input, product);
    if (!columns || (!views.empty() && columns->step != views[0].step)) return {};
    views.push_back(*columns);
  }
  return views.size() <= 2 ? views : std::vector<Columns>();
}

/// Gives a region over the rows of all groups the axis of the experts, along which nothing moves.
/// A leading dim of 1, as cuDNN's tensors have, becomes that axis.
void add_expert_axis(Region& region, std::int64_t experts) {
  if (region.dims.size() == 3 && region.dims[0] == 1) {
    region.dims.erase(region.dims.begin());
    if (!region.reduced.empty()) region.reduced.erase(region.reduced.begin());
    for (std::vector<Access>* accesses : {&region.inputs, &region.outputs}) {
      for (Access& access : *accesses) access.strides.erase(access.strides.begin());
    }
  }
  region.dims.insert(region.dims.begin(), experts);
  if (!region.reduced.empty()) region.reduced.insert(region.reduced.begin(), false);
  for (std::vector<Access>* accesses : {&region.inputs, &region.outputs}) {
    for (Access& access : *accesses) {
      access.dims = region.dims;
      access.strides.insert(access.strides.begin(), 0);
    }
  }
}

/// Whether a step takes the operand as its matrix of rows, and reads those of these groups alone.
bool reads_by_groups(const Step& step, const graph::Operand& operand, const graph::Groups& groups) {
  const auto* user = std::get_if<graph::MatmulProblem>(&step.problem);
  if (user == nullptr || !user->groups || groups.scatter) return false;
  const graph::Groups& own = *user->groups;
  return own.offsets.id == groups.offsets.id && own.count == groups.count &&
         ((&operand == &user->a && !own.gather_a) ||
          (&operand == &user->b && own.along_depth && !own.gather_b));
}

/// A result that owes nothing to the product is otherwise needed on the rows of no group too.
bool needs_only_groups(const Region& region, int product, const graph::Groups& groups,
                       const Neighbours& neighbours) {
  const codegen::Expression& expression = region.expression;
  const auto is_product = [&](int index) {
    const codegen::Term& term = expression.terms()[index];
    return term.op == codegen::Op::kInput && region.inputs[term.detail].id == product;
  };
  for (std::size_t i = 0; i < region.outputs.size(); ++i) {
    const int id = region.outputs[i].id;
    const auto is_by_groups = [&](const Step& step, const graph::Operand& operand) {
      return operand.id == id && reads_by_groups(step, operand, groups);
    };
    if (std::ranges::none_of(expression.reach({&expression.results()[i], 1}), is_product) &&
        !neighbours.all_uses_beyond(id, &region, is_by_groups)) {
      return false;
    }
  }
  return true;
}

/// A kernel folds float32 within a tile. The rows of groups share no tile's totals.
bool can_fold(const Region& region, const graph::MatmulProblem& problem) {
  if (region.reduced.empty()) return true;
  for (std::size_t i = 0; i < region.outputs.size(); ++i) {
    const DataType type = region.expression.terms()[region.expression.results()[i]].type;
    if (region.outputs[i].fold != codegen::Fold::kNone &&
        graph::held_as(type) != DataType::kFloat32)
      return false;
  }
  return problem.has_sums() &&
         (region.reduced.end()[-2] ? !problem.groups_rows() : region.reduced.back());
}

void absorb_reader(graph::MatmulProblem& problem, Neighbours& neighbours) {
  const Access product = problem.epilogue.outputs[0];
  const Region* reader = neighbours.reader_of(product.id);
  if (reader == nullptr) return;
  Region region = *reader;
  if (problem.groups_rows()) {
    if (!needs_only_groups(*reader, product.id, *problem.groups, neighbours)) return;
    add_expert_axis(region, problem.batch());
  }
  const std::vector<Columns> views = views_in(region, product);
  const bool is_kept = neighbours.is_used_beyond(product.id, reader);
  // A product that is kept must be computed whole, so the views must share out its columns.
  const std::int64_t width = region.dims.empty() ? 0 : region.dims.back();
  const auto products = static_cast<std::int64_t>(views.size());
  const bool are_apart = products < 2 || (std::abs(views[0].first - views[1].first) ==
                                          (views[0].step == 1 ? width : 1));
  const bool is_covered = are_apart && products * width == problem.columns() &&
                          (views.empty() || views[0].step <= products);
  const bool has_room = std::ssize(reader->outputs) + products <= codegen::kMostOutputs;
  if (views.empty() || (is_kept && !(is_covered && has_room)) || !can_fold(region, problem)) return;
  // The Hopper kernel gathers the rows of one view.
  if (products > 1 && problem.groups && problem.groups->gather_b) return;
  // Each view has its own columns of the scale and the bias.
  const std::span<const Access> own_inputs = std::span(problem.epilogue.inputs).subspan(1);
  if (region.inputs.size() + views.size() * own_inputs.size() > codegen::kMostInputs) return;

  neighbours.take(reader);
  Region epilogue = {.dims = region.dims,
                     .reduced = region.reduced,
                     .inputs = {},
                     .outputs = region.outputs,
                     .expression = {}};
  const auto add_input = [&epilogue](const Access& access) {
    epilogue.inputs.push_back(access);
    return epilogue.expression.input(static_cast<int>(epilogue.inputs.size()) - 1, access.type);
  };
  Access sums = problem.epilogue.inputs[0];
  sums.dims = region.dims;
  std::vector<Value> rounded;
  rounded.reserve(views.size());
  while (rounded.size() < views.size()) rounded.push_back(add_input(sums));
  for (std::size_t view = 0; view < views.size(); ++view) {
    std::vector<Value> values = {rounded[view]};
    for (Access input : own_inputs) {
      input.dims = region.dims;
      input.offset += views[view].first * input.strides.back();
      input.strides.back() *= views[view].step;
      values.push_back(add_input(input));
    }
    rounded[view] = epilogue.expression.apply(problem.epilogue.expression, values)[0];
  }
  std::vector<Value> arguments;
  arguments.reserve(region.inputs.size());
  for (auto next = rounded.begin(); const Access& input : region.inputs) {
    arguments.push_back(input.id == product.id ? *next++ : add_input(input));
  }
  for (const Value result : epilogue.expression.apply(region.expression, arguments)) {
    epilogue.expression.add_result(result);
  }
  for (std::size_t i = 0; is_kept && i < arguments.size(); ++i) {
    if (region.inputs[i].id != product.id) continue;
    epilogue.outputs.push_back(region.inputs[i]);
    epilogue.expression.add_result(arguments[i]);
  }

  problem.epilogue = std::move(epilogue);
  problem.b_offsets.clear();
  for (const Columns& view : views)
    problem.b_offsets.push_back(view.first * problem.b.strides.back());
  problem.b.dims.back() = width;
  problem.b.strides.back() *= views[0].step;
}

/// Makes the last batch dim part of the rows, if it has one B and the rows run on evenly. Matrices
/// of a few rows each then share their tiles, and B is read once.
bool fold_batch_into_rows(graph::MatmulProblem& problem) {
  const int axis = problem.batch_rank() - 1;
  if (axis < 0 || problem.groups || !problem.has_sums() || !can_fold_scales(problem)) return false;
  const std::int64_t count = problem.a.dims[axis];
  const std::int64_t rows = problem.rows();
  std::vector<graph::Operand*> with_rows = {&problem.a};
  for (Access& input : problem.epilogue.inputs) with_rows.push_back(&input);
  for (Access& output : problem.epilogue.outputs) with_rows.push_back(&output);
  const auto runs_on = [&](const graph::Operand* one) {
    return rows == 1 || one->strides[axis] == rows * one->strides[axis + 1];
  };
  if (count > 1 && (problem.b.strides[axis] != 0 || count * rows >= graph::kDimLimit ||
                    !std::ranges::all_of(with_rows, runs_on))) {
    return false;
  }

  std::vector<bool>& reduced = problem.epilogue.reduced;
  if (count > 1 && !reduced.empty() && reduced[axis] != reduced[axis + 1]) return false;

  fold_scales(problem);
  const auto drop = [axis](auto& all) { all.erase(all.begin() + axis); };
  if (!reduced.empty()) drop(reduced);
  problem.epilogue.dims[axis + 1] *= count;
  drop(problem.epilogue.dims);
  for (graph::Operand* one : with_rows) {
    one->dims[axis + 1] *= count;
    if (rows == 1) one->strides[axis + 1] = one->strides[axis];
  }
  with_rows.push_back(&problem.b);
  for (graph::Operand* one : with_rows) {
    drop(one->dims);
    drop(one->strides);
  }
  return true;
}

}  // namespace

void absorb(graph::MatmulProblem& problem, Neighbours& neighbours) {
  const graph::Operand whole_b = problem.b;
  absorb_reader(problem, neighbours);
  absorb_scales(problem, whole_b, neighbours);
  absorb_quantization(problem, neighbours);
  while (fold_batch_into_rows(problem)) continue;
  absorb_prologues(problem, neighbours);
}

}  // namespace treadle::planner
