#include "graph/footprint.h"

#include <algorithm>
#include <numeric>

namespace treadle::graph {
namespace {

using Axis = Footprint::Axis;

/// The set of totals that result from picking one value on each of several axes.
class Sums {
 public:
  void add(Axis axis) {
    if (axis.step == 0 || axis.last == 0) return;
    int place = count_++;
    for (; place > 0 && axes_[place - 1].step > axis.step; --place) axes_[place] = axes_[place - 1];
    axes_[place] = axis;
  }

  /// The question is NP-hard in general, but slices of one buffer take a few steps. A search that
  /// runs past its budget answers yes, which refuses the call.
  bool contains(std::int64_t total) {
    merge_axes();
    for (int i = 0; i < count_; ++i) {
      reach_[i + 1] = reach_[i] + axes_[i].step * axes_[i].last;
      divisor_[i + 1] = std::gcd(divisor_[i], axes_[i].step);
    }
    return total >= 0 && total <= reach_[count_] && search(count_, total);
  }

 private:
  static constexpr int kCapacity = 2 * kMaxRank + 1;

  /// Folds an axis into the one below when together they leave no gaps.
  void merge_axes() {
    int kept = 0;
    for (int i = 0; i < count_; ++i) {
      const Axis axis = axes_[i];
      Axis* below = kept == 0 ? nullptr : &axes_[kept - 1];
      if (below != nullptr && axis.step <= below->step * (below->last + 1) &&
          axis.step % below->step == 0) {
        below->last += axis.last * (axis.step / below->step);
      } else {
        axes_[kept++] = axis;
      }
    }
    count_ = kept;
  }

  /// Whether the first `count` axes can make `total`, which is within their reach.
  bool search(int count, std::int64_t total) {
    if (count == 0 || --budget_ < 0) return true;
    if (total % divisor_[count] != 0) return false;
    const auto [step, last] = axes_[count - 1];
    for (std::int64_t rest = total - std::min(last, total / step) * step;
         rest <= std::min(total, reach_[count - 1]); rest += step) {
      if (search(count - 1, rest)) return true;
    }
    return false;
  }

  /// By rising step.
  std::array<Axis, kCapacity> axes_ = {};
  /// The largest total of the first i axes, and a divisor of all their totals.
  std::array<std::int64_t, kCapacity + 1> reach_ = {};
  std::array<std::int64_t, kCapacity + 1> divisor_ = {};
  int count_ = 0;
  int budget_ = 1 << 20;
};

}  // namespace

Footprint::Footprint(int element_bytes, std::span<const std::int64_t> dims,
                     std::span<const std::int64_t> strides) {
  if (std::ranges::find(dims, 0) != dims.end()) return;
  element_bytes_ = element_bytes;
  span_ = element_bytes;
  for (std::size_t i = 0; i < dims.size(); ++i) {
    if (dims[i] == 1) continue;
    const Axis axis = {.step = strides[i] * element_bytes, .last = dims[i] - 1};
    axes_[axis_count_++] = axis;
    span_ += axis.step * axis.last;
  }
}

// Two elements coincide if moves along the axes, not all zero, add up to nothing. Take the first
// move that is not zero to be forward; each later one is in [-last, last], here shifted up by last.
bool Footprint::overlaps_itself() const {
  for (int first = 0; first < axis_count_; ++first) {
    if (axes_[first].step == 0) return true;
  }
  for (int first = 0; first < axis_count_; ++first) {
    Sums moves;
    moves.add({axes_[first].step, axes_[first].last - 1});
    std::int64_t total = -axes_[first].step;
    for (int later = first + 1; later < axis_count_; ++later) {
      moves.add({axes_[later].step, 2 * axes_[later].last});
      total += axes_[later].step * axes_[later].last;
    }
    if (moves.contains(total)) return true;
  }
  return false;
}

// A footprint is its own mirror image. So a byte is shared if an offset into this one and an offset
// into the other add up to the distance from this one's first byte to the other's last.
bool Footprint::shares_byte(const Footprint& other, std::int64_t distance) const {
  Sums offsets;
  offsets.add({1, element_bytes_ - 1 + other.element_bytes_ - 1});
  for (int i = 0; i < axis_count_; ++i) offsets.add(axes_[i]);
  for (int i = 0; i < other.axis_count_; ++i) offsets.add(other.axes_[i]);
  return offsets.contains(distance + other.span_ - 1);
}

}  // namespace treadle::graph
