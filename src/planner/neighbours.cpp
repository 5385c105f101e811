#include "planner/neighbours.h"

#include <algorithm>
#include <utility>

#include "planner/matmul_epilogue.h"

namespace treadle::planner {

using codegen::Region;

namespace {

// A region further away is left alone, which keeps planning linear.
constexpr int kReach = 32;

}  // namespace

bool Neighbours::uses(const Step& step, int id) const {
  return std::ranges::any_of(step.operands(), [&](const graph::OperandUse& use) {
    return owner_of(tensors_, use.operand->id) == id;
  });
}

bool Neighbours::writes_for(const Step& writer, const Step& user) const {
  return std::ranges::any_of(writer.written, [&](int id) { return uses(user, id); });
}

const Region* Neighbours::if_movable(int step) const {
  for (int between = std::min(step, step_) + 1; between < std::max(step, step_); ++between) {
    if (writes_for(steps_[between], steps_[step]) || writes_for(steps_[step], steps_[between])) {
      return nullptr;
    }
  }
  return std::get_if<Region>(&steps_[step].problem);
}

const Region* Neighbours::writer_of(int id) const {
  for (int step = step_ - 1; step >= std::max(step_ - kReach, 0); --step) {
    if (std::ranges::count(steps_[step].written, id) == 0) continue;
    const auto writes = [id](const Step& other) {
      return std::ranges::count(other.written, id) > 0;
    };
    return std::ranges::count_if(steps_, writes) == 1 ? if_movable(step) : nullptr;
  }
  return nullptr;
}

const Region* Neighbours::reader_of(int id) const {
  const int end = std::min(step_ + kReach, static_cast<int>(steps_.size()));
  for (int step = step_ + 1; step < end; ++step) {
    if (!uses(steps_[step], id)) continue;
    if (const Region* region = if_movable(step)) return region;
  }
  return nullptr;
}

bool Neighbours::is_used_beyond(int id, const Region* region) const {
  if (id < tensors_.size() && tensors_[id].storage != graph::Storage::kIntermediate) return true;
  return std::ranges::any_of(steps_, [&](const Step& step) {
    const bool is_region = region != nullptr && std::get_if<Region>(&step.problem) == region;
    return &step != &steps_[step_] && !is_region && uses(step, id);
  });
}

Region Neighbours::take(const Region* region) {
  Step& taken = *std::ranges::find(steps_, region,
                                   [](Step& step) { return std::get_if<Region>(&step.problem); });
  Step& taker = steps_[step_];
  taker.nodes.insert(taker.nodes.end(), taken.nodes.begin(), taken.nodes.end());
  std::ranges::sort(taker.nodes);
  taker.written.insert(taker.written.end(), taken.written.begin(), taken.written.end());
  taken.written.clear();
  return std::exchange(std::get<Region>(taken.problem), {});
}

void absorb_regions(const graph::TensorTable& tensors, std::vector<Step>& steps) {
  for (int step = 0; step < std::ssize(steps); ++step) {
    Neighbours neighbours(tensors, steps, step);
    std::visit([&](auto& problem) { absorb(problem, neighbours); }, steps[step].problem);
  }
  std::erase_if(steps, [](const Step& step) { return step.written.empty(); });
}

}  // namespace treadle::planner
