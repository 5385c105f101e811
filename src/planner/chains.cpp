#include "planner/chains.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <set>

#include "planner/bits.h"
#include "planner/norms.h"

namespace treadle::planner {
namespace {

using codegen::Access;
using codegen::Fold;
using codegen::Region;
using codegen::RowChain;
using codegen::Value;
using graph::Dims;

// These keep planning linear.
constexpr int kReach = 16;
constexpr std::size_t kMostLinks = 8;

bool is_folded(const Access& output) { return output.fold != Fold::kNone; }

bool is_same(const Access& a, const Access& b) {
  return a.source == b.source && a.id == b.id && a.type == b.type && a.offset == b.offset &&
         a.strides == b.strides;
}

/// Reorders the axes of a region that makes flags for a mask, if they are then laid out as `model`.
/// Other results stay apart, since a chain would need them aligned.
bool transpose_like(const Access& model, Region& region) {
  const Access& result = region.outputs[0];
  if (result.type != DataType::kBool) return false;
  if (!region.reduced.empty() || result.dims.size() != model.dims.size()) return false;
  std::vector<std::size_t> unused(model.dims.size());
  std::iota(unused.begin(), unused.end(), 0);
  std::vector<std::size_t> order;
  for (std::size_t axis = 0; axis < model.dims.size(); ++axis) {
    const auto match = std::ranges::find_if(unused, [&](std::size_t own) {
      return result.dims[own] == model.dims[axis] && result.strides[own] == model.strides[axis];
    });
    if (match == unused.end()) return false;
    order.push_back(*match);
    unused.erase(match);
  }
  region.dims = model.dims;
  for (std::vector<Access>* accesses : {&region.inputs, &region.outputs}) {
    for (Access& access : *accesses) {
      const Dims strides = access.strides;
      access.dims = model.dims;
      for (std::size_t axis = 0; axis < order.size(); ++axis) {
        access.strides[axis] = strides[order[axis]];
      }
    }
  }
  return true;
}

/// The region over the dims of `first`, if it has one position for each element or each row there.
std::optional<Region> aligned_with(const Region& first, Region region) {
  if (region.dims == first.dims) return region;
  for (const Access& model : first.inputs) {
    if (transpose_like(model, region)) return region;
  }
  if (std::ranges::count(region.reduced, false) > 0) return std::nullopt;
  const auto fits = [&](const Dims& dims) {
    return graph::element_count({}, dims) == graph::element_count({}, region.dims);
  };
  Dims dims = first.dims;
  if (!fits(dims)) {
    for (std::size_t axis = 0; axis < dims.size(); ++axis) {
      if (first.reduced[axis]) dims[axis] = 1;
    }
    if (!fits(dims) || !region.reduced.empty()) return std::nullopt;
  }
  for (std::vector<Access>* accesses : {&region.inputs, &region.outputs}) {
    for (Access& access : *accesses) {
      const auto placement =
          graph::viewed(graph::Reshape{dims}, region.dims,
                        graph::Placement::of(region.dims, access.strides, access.offset));
      if (!placement) return std::nullopt;
      access.dims = first.dims;
      access.strides = placement->strides(dims.size());
    }
  }
  region.dims = first.dims;
  if (!region.reduced.empty()) region.reduced.assign(dims.size(), true);
  return region;
}

/// Joins regions of the same dims. What one writes and another reads passes in registers.
class Joiner {
 public:
  explicit Joiner(const std::vector<Region>& links) : links_(links) {
    region_.dims = links[0].dims;
    region_.reduced = links[0].reduced;
    int stage = 0;
    for (const Region& link : links) {
      if (link.reduced != region_.reduced) continue;
      stages_.insert(stages_.end(), std::ranges::count_if(link.outputs, is_folded), stage++);
    }
    const Access total = {{-1, DataType::kFloat32, region_.dims, Dims(region_.dims.size())}};
    region_.inputs.assign(stages_.size(), total);
  }

  /// `is_needed(id)` says whether a tensor must be stored.
  template <class IsNeeded>
  std::optional<RowChain> join(const IsNeeded& is_needed) && {
    for (const Region& link : links_) add(link);
    for (const auto& [access, value] : written_) {
      if (!is_folded(access) && !is_needed(access.id)) continue;
      region_.outputs.push_back(access);
      region_.expression.add_result(value);
    }
    const auto totals = std::ssize(stages_);
    if (!is_possible_ || totals > codegen::kMostTotals ||
        std::ssize(region_.inputs) - totals > codegen::kMostInputs ||
        std::ssize(region_.outputs) - totals > codegen::kMostOutputs ||
        std::ssize(region_.expression.terms()) > codegen::kMostTerms) {
      return std::nullopt;
    }
    return RowChain{std::move(region_), std::move(stages_)};
  }

 private:
  struct Written {
    Access access;
    Value value;
  };

  Value read(const Access& input) {
    for (const auto& [access, value] : written_) {
      if (is_same(access, input) && !is_folded(access)) return convert(value, access.type);
    }
    const auto overlaps = [&](const Written& other) { return other.access.id == input.id; };
    if (std::ranges::any_of(written_, overlaps)) is_possible_ = false;

    std::vector<Access>& inputs = region_.inputs;
    auto known =
        std::ranges::find_if(inputs, [&](const Access& any) { return is_same(any, input); });
    if (known == inputs.end()) known = inputs.insert(known, input);
    return region_.expression.input(static_cast<int>(known - inputs.begin()), input.type);
  }

  /// Returns the total, as the tensor would have held it.
  Value add_total(const Access& output, Value term) {
    const auto number = static_cast<int>(region_.outputs.size());
    Access& input = region_.inputs[number];
    input.type = graph::held_as(term.type());
    region_.outputs.emplace_back(input).fold = output.fold;
    region_.expression.add_result(term);
    return convert(region_.expression.input(number, input.type), output.type);
  }

  void add(const Region& link) {
    const bool has_totals = link.reduced == region_.reduced;
    if (!has_totals && !link.reduced.empty()) {
      if (!carried_axes_.empty() && carried_axes_ != link.reduced) is_possible_ = false;
      carried_axes_ = link.reduced;
    }
    const std::vector<Value> values = region_.expression.copy(
        link.expression, link.expression.results(),
        [&](const codegen::Term& input) { return read(link.inputs[input.detail]); });
    for (std::size_t i = 0; i < values.size(); ++i) {
      Written written = {link.outputs[i], values[i]};
      if (has_totals && is_folded(written.access)) {
        written.value = add_total(written.access, written.value);
        written.access.fold = Fold::kNone;
      }
      written_.push_back(written);
    }
  }

  const std::vector<Region>& links_;
  Region region_;
  std::vector<int> stages_;
  std::vector<Written> written_;
  std::vector<bool> carried_axes_;
  bool is_possible_ = true;
};

class Chainer {
 public:
  Chainer(const graph::TensorTable& tensors, std::vector<Step>& steps)
      : tensors_(tensors), steps_(steps) {
    for (int step = 0; step < std::ssize(steps); ++step) {
      for (const auto& use : steps[step].operands()) {
        users_[owner_of(tensors, use.operand->id)].insert(step);
      }
    }
  }

  /// The steps that it takes over are left with nothing to write.
  void chain_from(int first, const ChainFilter& is_served) {
    for (collect(first); links_.size() > 1; drop_last()) {
      std::optional<RowChain> chain = joined();
      if (chain && is_served(*chain)) return replace(std::move(*chain));
    }
  }

 private:
  void collect(int first) {
    members_ = {first};
    links_ = {std::get<Region>(steps_[first].problem)};
    std::set<int> inside(steps_[first].written.begin(), steps_[first].written.end());
    std::set<int> passed;
    const int end = std::min(first + kReach, static_cast<int>(steps_.size()));
    for (int step = first + 1; step < end && links_.size() < kMostLinks; ++step) {
      const auto* region = std::get_if<Region>(&steps_[step].problem);
      const auto reads = [&](const std::set<int>& ids) {
        return std::ranges::any_of(region->inputs,
                                   [&](const Access& input) { return ids.contains(input.id); });
      };
      const bool is_link = region != nullptr && reads(inside) && !reads(passed) && add(step);
      (is_link ? inside : passed).insert(steps_[step].written.begin(), steps_[step].written.end());
    }
  }

  bool add(int step) {
    std::optional<Region> link = aligned_with(links_[0], std::get<Region>(steps_[step].problem));
    if (!link) return false;
    members_.push_back(step);
    links_.push_back(std::move(*link));
    if (joined()) return true;
    drop_last();
    return false;
  }

  void drop_last() {
    members_.pop_back();
    links_.pop_back();
  }

  [[nodiscard]] std::optional<RowChain> joined() const {
    return Joiner(links_).join([this](int id) {
      return (id < tensors_.size() && tensors_[id].storage != graph::Storage::kIntermediate) ||
             !std::ranges::includes(members_, users_.at(id));
    });
  }

  void replace(RowChain chain) {
    std::set<int> nodes;
    std::vector<int> written;
    for (const Access& output : chain.region.outputs) {
      if (output.id >= 0) written.push_back(output.id);
    }
    for (const int member : members_) {
      nodes.insert(steps_[member].nodes.begin(), steps_[member].nodes.end());
      steps_[member] = {Region{}, {}, {}};
    }
    steps_[members_[0]] = {std::move(chain), {nodes.begin(), nodes.end()}, std::move(written)};
  }

  const graph::TensorTable& tensors_;
  std::vector<Step>& steps_;
  /// By tensor: the steps that read or write it.
  std::map<int, std::set<int>> users_;
  /// The steps of the chain in hand, in order, and their regions over the dims of the first.
  std::vector<int> members_;
  std::vector<Region> links_;
};

}  // namespace

void chain_regions(const Graph::State& graph, std::vector<Step>& steps,
                   const ChainFilter& is_served) {
  if (std::ranges::none_of(graph.nodes, is_norm)) return;
  Chainer chainer(graph.tensors, steps);
  const auto is_of_norm = [&graph](int node) { return is_norm(graph.nodes[node]); };
  for (int step = 0; step < std::ssize(steps); ++step) {
    const auto* region = std::get_if<Region>(&steps[step].problem);
    if (region != nullptr && !region->reduced.empty() && std::ranges::count(region->dims, 0) == 0 &&
        std::ranges::any_of(steps[step].nodes, is_of_norm)) {
      chainer.chain_from(step, is_served);
    }
  }
  for (int step = 0; step < std::ssize(steps); ++step) {
    if (std::holds_alternative<RowChain>(steps[step].problem)) {
      absorb_bits(graph.tensors, steps, step, is_served);
    }
  }
  std::erase_if(steps, [](const Step& step) { return step.written.empty(); });
}

}  // namespace treadle::planner
