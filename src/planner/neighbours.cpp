#include "planner/neighbours.h"

#include <algorithm>
#include <utility>

#include "planner/conv_epilogue.h"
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

bool Neighbours::is_movable(int step) const {
  for (int between = std::min(step, step_) + 1; between < std::max(step, step_); ++between) {
    if (writes_for(steps_[between], steps_[step]) || writes_for(steps_[step], steps_[between])) {
      return false;
    }
  }
  return true;
}

const Region* Neighbours::if_movable(int step) const {
  return is_movable(step) ? std::get_if<Region>(&steps_[step].problem) : nullptr;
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

const Step* Neighbours::sole_writer_for(const graph::Operand& operand) const {
  const int id = owner_of(tensors_, operand.id);
  if (id != operand.id && tensors_[operand.id].alias->offset != 0) return nullptr;
  const auto is_of_tensor = [&](const auto& use) {
    return owner_of(tensors_, use.operand->id) == id;
  };
  if (std::ranges::count_if(steps_[step_].operands(), is_of_tensor) != 1) return nullptr;
  for (int step = step_ - 1; step >= 0; --step) {
    if (std::ranges::count(steps_[step].written, id) == 0) continue;
    return is_used_beyond_step(id, &steps_[step]) || !is_movable(step) ? nullptr : &steps_[step];
  }
  return nullptr;
}

const Step* Neighbours::first_reader_of(int id, bool (*is_wanted)(const Step&)) const {
  const auto writes = [id](const Step& other) { return std::ranges::count(other.written, id) > 0; };
  const int end = std::min(step_ + kReach, static_cast<int>(steps_.size()));
  for (int step = step_ + 1; step < end; ++step) {
    if (!is_wanted(steps_[step]) || !uses(steps_[step], id) || !is_movable(step)) continue;
    // What it reads besides must not come from this step either.
    const auto comes_from_here = [&](int other) {
      return other != id && uses(steps_[step], other);
    };
    if (std::ranges::any_of(steps_[step_].written, comes_from_here)) continue;
    return std::ranges::count_if(steps_, writes) == 1 ? &steps_[step] : nullptr;
  }
  return nullptr;
}

const Step* Neighbours::step_of(const Region* region) const {
  if (region == nullptr) return nullptr;
  return &*std::ranges::find(steps_, region,
                             [](const Step& step) { return std::get_if<Region>(&step.problem); });
}

bool Neighbours::is_used_beyond(int id, const Region* region) const {
  return is_used_beyond_step(id, step_of(region));
}

bool Neighbours::is_used_beyond_step(int id, const Step* other) const {
  if (id < tensors_.size() && tensors_[id].storage != graph::Storage::kIntermediate) return true;
  return std::ranges::any_of(steps_, [&](const Step& step) {
    return &step != &steps_[step_] && &step != other && uses(step, id);
  });
}

bool Neighbours::all_uses_beyond(
    int id, const Region* region,
    const std::function<bool(const Step&, const graph::Operand&)>& accepts) const {
  if (id < tensors_.size() && tensors_[id].storage != graph::Storage::kIntermediate) return false;
  return std::ranges::all_of(steps_, [&](const Step& step) {
    return std::get_if<Region>(&step.problem) == region ||
           std::ranges::all_of(step.operands(), [&](const graph::OperandUse& use) {
             return owner_of(tensors_, use.operand->id) != id || accepts(step, *use.operand);
           });
  });
}

Region Neighbours::take(const Region* region) {
  Region taken = *region;
  take(step_of(region));
  return taken;
}

void Neighbours::take(const Step* step) {
  Step& taken = steps_[step - steps_.data()];
  Step& taker = steps_[step_];
  taker.nodes.insert(taker.nodes.end(), taken.nodes.begin(), taken.nodes.end());
  std::ranges::sort(taker.nodes);
  taker.written.insert(taker.written.end(), taken.written.begin(), taken.written.end());
  taken.written.clear();
  taken.problem = Region{};
}

void absorb_regions(const graph::TensorTable& tensors, std::vector<Step>& steps) {
  for (int step = 0; step < std::ssize(steps); ++step) {
    Neighbours neighbours(tensors, steps, step);
    std::visit([&](auto& problem) { absorb(problem, neighbours); }, steps[step].problem);
  }
  std::erase_if(steps, [](const Step& step) { return step.written.empty(); });
}

}  // namespace treadle::planner
