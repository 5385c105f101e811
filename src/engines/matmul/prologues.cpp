#include "engines/matmul/prologues.h"

#include <algorithm>
#include <functional>
#include <utility>

#include "engines/pointwise/loops.h"

namespace treadle::engines {
namespace {

using codegen::Access;
using codegen::Region;
using std::int64_t;

/// Turns steps through a region's one result into steps through its inputs.
class Walk {
 public:
  explicit Walk(const Region& region) {
    const Loops all(region);
    loops_ = all.kept;
    loops_.push_back(all.columns);
    std::erase_if(loops_, [](const Loop& loop) { return loop.size < 2; });
    std::ranges::sort(loops_, std::greater(), [](const Loop& loop) { return loop.strides.back(); });
    reach_.resize(loops_.size());
    inputs_ = region.inputs.size();
  }

  /// The step through each input. It will be taken up to `count` times.
  std::vector<int64_t> take(int64_t step, int64_t count) {
    std::vector<int64_t> steps(inputs_);
    if (count == 0) return steps;
    for (std::size_t i = 0; i < loops_.size() && step > 0; ++i) {
      const int64_t turns = step / std::max<int64_t>(loops_[i].strides.back(), 1);
      step -= turns * loops_[i].strides.back();
      reach_[i] += turns * count;
      is_regular_ = is_regular_ && reach_[i] < loops_[i].size;
      for (std::size_t input = 0; input < inputs_; ++input) {
        steps[input] += turns * loops_[i].strides[input];
      }
    }
    is_regular_ = is_regular_ && step == 0;
    return steps;
  }

  /// Whether no sum of the steps carries from one loop into the next.
  [[nodiscard]] bool is_regular() const { return is_regular_; }

 private:
  std::vector<Loop> loops_;
  std::vector<int64_t> reach_;
  std::size_t inputs_;
  bool is_regular_ = true;
};

}  // namespace

std::vector<Region> peel_prologues(graph::MatmulProblem& problem, MatmulStages& stages) {
  std::vector<Region> regions;
  const auto peel = [&](std::optional<Region>& prologue, graph::Operand& operand) {
    if (!prologue) return;
    Access& result = regions.emplace_back(std::move(*prologue)).outputs[0];
    prologue.reset();
    operand.id = result.id = stages.temporary(result.type, result.dims, result.strides).id;
  };
  peel(problem.a_prologue, problem.a);
  peel(problem.b_prologue, problem.b);
  return regions;
}

std::optional<Region> prologue_over(const Region& prologue, const Access& view) {
  Region region = prologue;
  region.dims = view.dims;
  region.outputs = {view};
  Walk walk(prologue);
  const std::vector<int64_t> starts = walk.take(view.offset, 1);
  for (std::size_t i = 0; i < starts.size(); ++i) {
    region.inputs[i].offset += starts[i];
    region.inputs[i].dims = view.dims;
    region.inputs[i].strides.clear();
  }
  for (std::size_t axis = 0; axis < view.dims.size(); ++axis) {
    const std::vector<int64_t> steps = walk.take(view.strides[axis], view.dims[axis] - 1);
    for (std::size_t i = 0; i < steps.size(); ++i) region.inputs[i].strides.push_back(steps[i]);
  }
  return walk.is_regular() ? std::optional(region) : std::nullopt;
}

}  // namespace treadle::engines
