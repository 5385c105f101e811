// One pass over the nodes, without recursion. A fusible node only extends a formula. A formula is
// written to memory if the caller or another operation needs it there, if it is reduced, or if it
// has grown too large; and each write joins a recent region of its shape, or starts one.
#include <algorithm>
#include <iterator>

#include "codegen/lowering.h"
#include "graph/pointwise.h"
#include "planner/formulas.h"
#include "planner/steps.h"
#include "support/text.h"

namespace treadle::planner {
namespace {

using codegen::Access;
using codegen::Fold;
using codegen::Region;
using codegen::Value;
using graph::Dims;
using graph::FusibleNode;
using graph::Placement;

// Joining a region further back would keep its result alive for long.
constexpr int kStepsSearched = 16;
constexpr std::size_t kMostNodesListed = 256;
// These bound the time and memory that any graph takes to plan.
constexpr std::size_t kMostSteps = 4096;
constexpr std::size_t kMostTermsToCopy = 1 << 18;

struct Formula {
  Value value;
  /// The last step that writes one of its sources.
  int ready = -1;
  /// Those that it stands for, in order.
  std::vector<int> nodes = {};
};

/// Where a formula is to be written.
struct Destination {
  int id;
  DataType type;
  Placement placement;
  Fold fold = Fold::kNone;
  std::vector<bool> reduced = {};
};

void add_nodes(std::vector<int>& nodes, const std::vector<int>& more) {
  std::vector<int> all;
  std::ranges::set_union(nodes, more, std::back_inserter(all));
  all.resize(std::min(all.size(), kMostNodesListed));
  nodes = std::move(all);
}

class Splitter {
 public:
  explicit Splitter(const Graph::State& graph)
      : graph_(graph),
        pending_(graph.tensors.size()),
        written_by_(graph.tensors.size(), -1),
        last_use_(graph.tensors.size(), -1) {
    for (int index = 0; index < std::ssize(graph.nodes); ++index) {
      const auto* node = std::get_if<FusibleNode>(&graph.nodes[index]);
      if (node == nullptr) continue;
      for (const Tensor argument : node->arguments) last_use_[argument.id] = index;
    }
  }

  Schedule run() && {
    for (int id = 0; id < graph_.tensors.size(); ++id) {
      const auto& constant = graph_.tensors[id].constant;
      if (constant) define(id, {formulas_.constant(*constant, spec(id).type)});
    }
    for (node_ = 0; node_ < std::ssize(graph_.nodes); ++node_) {
      if (const auto* node = std::get_if<FusibleNode>(&graph_.nodes[node_])) {
        std::visit([&](const auto& kind) { add(kind, *node); }, node->kind);
      } else {
        add_operation();
      }
    }
    for (std::size_t i = 0; i < schedule_.steps.size(); ++i) {
      auto* region = std::get_if<Region>(&schedule_.steps[i].problem);
      if (region != nullptr) formulas_.fill(*region, results_[i]);
    }
    return std::move(schedule_);
  }

 private:
  [[nodiscard]] const TensorSpec& spec(int id) const {
    const int known = graph_.tensors.size();
    return id < known ? graph_.tensors[id].spec : schedule_.temporaries[id - known];
  }

  [[nodiscard]] Destination whole(int id) const {
    return {id, spec(id).type, Placement::of(spec(id).dims, spec(id).strides)};
  }

  Formula load(int id) {
    const bool is_on_host = id < graph_.tensors.size() && graph_.tensors[id].is_on_host;
    const auto kind = is_on_host ? Access::Source::kHost : Access::Source::kMemory;
    return {formulas_.read({kind, id, spec(id).type, whole(id).placement}), written_by_[id]};
  }

  Formula formula_of(int id) { return pending_[id] ? *pending_[id] : load(id); }

  Step& add_step(Step step) {
    if (schedule_.steps.size() == kMostSteps) {
      support::refuse("the graph needs more than ", kMostSteps,
                      " steps, which is the most; split it into several");
    }
    results_.emplace_back();
    return schedule_.steps.emplace_back(std::move(step));
  }

  [[nodiscard]] int last_step() const { return static_cast<int>(schedule_.steps.size()) - 1; }

  [[nodiscard]] bool can_join(int step, int term, const Dims& dims, const Destination& to) const {
    const auto* region = std::get_if<Region>(&schedule_.steps[step].problem);
    if (region == nullptr || region->dims != dims ||
        std::ssize(region->outputs) == codegen::kMostOutputs ||
        (!region->reduced.empty() && !to.reduced.empty() && region->reduced != to.reduced)) {
      return false;
    }
    std::vector<int> terms = results_[step];
    terms.push_back(term);
    return formulas_.fits(terms);
  }

  void write(const Formula& formula, const Dims& dims, const Destination& to) {
    // Storing rounds anyway.
    const codegen::Term& last = formula.value.expression->terms()[formula.value.term];
    const bool rounds_twice =
        to.fold == Fold::kNone && last.op == codegen::Op::kRound && last.type == to.type;
    const int term = rounds_twice ? last.arguments[0] : formula.value.term;

    int index = std::max(formula.ready, last_step() - kStepsSearched) + 1;
    while (index <= last_step() && !can_join(index, term, dims, to)) ++index;
    if (index > last_step()) add_step({Region{dims, {}, {}, {}, {}}, {}, {}});

    Step& step = schedule_.steps[index];
    auto& region = std::get<Region>(step.problem);
    if (!to.reduced.empty()) region.reduced = to.reduced;
    region.outputs.push_back({{to.id, to.type, dims, to.placement.strides(dims.size())},
                              Access::Source::kMemory,
                              to.placement.offset,
                              to.fold});
    results_[index].push_back(term);
    add_nodes(step.nodes, formula.nodes);
    step.written.push_back(to.id);
    written_by_[to.id] = std::max(written_by_[to.id], index);
  }

  /// Sends a tensor's formula through the workspace, in the order of the model's axes.
  void cut(int id, const TensorSpec& model) {
    const int temporary = static_cast<int>(written_by_.size());
    const Dims dims = spec(id).dims;
    const Dims strides = graph::strides_like({"an intermediate", {}}, dims, model);
    schedule_.temporaries.push_back({spec(id).type, dims, strides});
    written_by_.push_back(-1);
    write(formula_of(id), dims, whole(temporary));
    pending_[id] = load(temporary);
  }

  /// Leaves a tensor with a formula of one term.
  void simplify(int id) {
    if (written_by_[id] >= 0) pending_[id].reset();
    if (!pending_[id]) return;
    const Value value = pending_[id]->value;
    if (value.expression->terms()[value.term].arguments[0] >= 0) cut(id, spec(id));
  }

  void define(int id, Formula formula) {
    const graph::TensorRecord& record = graph_.tensors[id];
    if (record.storage == graph::Storage::kOutput || (record.is_read && !record.alias)) {
      write(formula, record.spec.dims, whole(id));
    }
    pending_[id] = std::move(formula);
  }

  /// `make(values)` of the tensors, each simplified in turn until a region can hold the result.
  template <class Make>
  Formula combine(const std::vector<Tensor>& arguments, const Make& make) {
    int ready = -1;
    for (const Tensor argument : arguments) ready = std::max(ready, formula_of(argument.id).ready);
    for (std::size_t simplified = 0;; ++simplified) {
      Formula result = {.value = {}, .nodes = {node_}};
      std::vector<Value> values;
      for (const Tensor argument : arguments) {
        // What will be in memory by then is read back, not computed again.
        const int writer = written_by_[argument.id];
        const Formula part =
            writer >= 0 && writer <= ready ? load(argument.id) : formula_of(argument.id);
        values.push_back(part.value);
        result.ready = std::max(result.ready, part.ready);
        add_nodes(result.nodes, part.nodes);
      }
      result.value = make(values);
      if (simplified == arguments.size() || formulas_.fits({&result.value.term, 1})) return result;
      simplify(arguments[simplified].id);
    }
  }

  Formula pass_on(Tensor argument) {
    return combine({argument}, [](const std::vector<Value>& values) { return values[0]; });
  }

  void add(const graph::PointwiseCall& call, const FusibleNode& node) {
    define(node.result.id, combine(node.arguments, [&](const std::vector<Value>& values) {
             return codegen::lower(call.operation, values, call.options);
           }));
  }

  void add(const graph::Index& index, const FusibleNode& node) {
    const Dims& dims = spec(node.result.id).dims;
    Dims strides(dims.size());
    const int axis = graph::checked_axis(index.axis, {}, dims);
    strides[axis] = 1;
    const DataType type = dims[axis] <= INT32_MAX ? DataType::kInt32 : DataType::kInt64;
    const Value position =
        formulas_.read({Access::Source::kPosition, -1, type, Placement::of(dims, strides)});
    define(node.result.id, {convert(position, index.type), -1, {node_}});
  }

  void add(const graph::Reduce& reduce, const FusibleNode& node) {
    const TensorSpec& argument = spec(node.arguments[0].id);
    const DataType type = graph::compute_type(reduce.mode, argument.type, reduce.type);
    Destination to = whole(node.result.id);
    to.reduced.resize(argument.dims.size());
    for (const int axis : reduce.axes)
      to.reduced[graph::checked_axis(axis, {}, argument.dims)] = true;
    const Formula formula = combine(node.arguments, [&](const std::vector<Value>& values) {
      const auto [term, fold] = codegen::lower(reduce.mode, convert(values[0], type));
      to.fold = fold;
      return term;
    });
    write(formula, argument.dims, to);
  }

  void add(const graph::View& view, const FusibleNode& node) {
    const int id = node.arguments[0].id;
    // A view copies its argument's formula.
    if (formulas_.size() > kMostTermsToCopy) simplify(id);
    const Dims dims = spec(id).dims;
    Formula formula = pass_on(node.arguments[0]);
    auto value = formulas_.view(formula.value, dims, view);
    if (!value) {
      if (write_before_reshape(formula, dims, node.result.id)) return;
      cut(id, {});
      formula = *pending_[id];
      add_nodes(formula.nodes, {node_});
      value = formulas_.view(formula.value, dims, view);
    }
    formula.value = *value;
    define(node.result.id, std::move(formula));
  }

  /// A reshape that is needed in memory can be written there by a region of its argument's dims.
  bool write_before_reshape(const Formula& formula, const Dims& dims, int id) {
    const graph::TensorRecord& record = graph_.tensors[id];
    if (record.storage != graph::Storage::kOutput && !record.is_read) return false;
    const auto placement = graph::viewed(graph::Reshape{dims}, spec(id).dims, whole(id).placement);
    if (placement) write(formula, dims, {id, spec(id).type, *placement});
    return placement.has_value();
  }

  void add(const graph::Concatenate& concatenate, const FusibleNode& node) {
    const TensorSpec& result = spec(node.result.id);
    const int axis = graph::checked_axis(concatenate.axis, {}, result.dims);
    std::int64_t start = 0;
    for (const Tensor argument : node.arguments) {
      const Dims& dims = spec(argument.id).dims;
      const std::int64_t offset = start > 0 && dims[axis] > 0 ? start * result.strides[axis] : 0;
      start += dims[axis];
      Formula formula = pass_on(argument);
      Dims own = dims;
      Dims strides = result.strides;
      // Arguments that are interleaved get the region of their dims before the last, where a
      // matmul's epilogue can write them.
      if (axis > 1 && axis + 1 == std::ssize(dims) && dims[axis] == 1) {
        const graph::Reshape squeezed = {{dims.begin(), dims.end() - 1}};
        if (const auto value = formulas_.view(formula.value, dims, squeezed)) {
          formula.value = *value;
          own.pop_back();
          strides.pop_back();
        }
      }
      write(formula, own, {node.result.id, result.type, Placement::of(own, strides, offset)});
    }
  }

  /// Before a tensor is written in place, saves the values that depend on it and are still to be
  /// used.
  void save_dependents(int updated) {
    for (int id = 0; id < graph_.tensors.size(); ++id) {
      if (!pending_[id] || last_use_[id] < node_ ||
          !formulas_.reads(pending_[id]->value, updated)) {
        continue;
      }
      if (written_by_[id] < 0) {
        cut(id, spec(id));
      } else {
        pending_[id].reset();
      }
    }
  }

  void add_operation() {
    const std::vector<Tensor> results = graph::results_of_any(graph_.nodes[node_]);
    for (const Tensor result : results) {
      if (graph_.tensors[result.id].storage == graph::Storage::kInput) save_dependents(result.id);
    }
    const auto as_step = [this](const auto& problem) { return Step{problem, {node_}, {}}; };
    Step& step = add_step(std::visit(as_step, *graph_.problems[node_]));
    for (const Tensor result : results) {
      pending_[result.id].reset();
      step.written.push_back(result.id);
      written_by_[result.id] = last_step();
    }
  }

  const Graph::State& graph_;
  int node_ = 0;
  Formulas formulas_;
  Schedule schedule_;
  /// By step: the terms that a region writes.
  std::vector<std::vector<int>> results_;
  /// By tensor: how to compute it, unless it is just read.
  std::vector<std::optional<Formula>> pending_;
  /// By tensor: the last step that writes it, or -1.
  std::vector<int> written_by_;
  /// By tensor: the last fusible node that takes it, or -1.
  std::vector<int> last_use_;
};

}  // namespace

Schedule split(const Graph::State& graph) { return Splitter(graph).run(); }

}  // namespace treadle::planner
