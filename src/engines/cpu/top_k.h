// The order in which scores are chosen.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

namespace treadle::engines::cpu {

/// Compares indices. NaN is the highest, and ties go to the lower index.
inline auto by_falling_score(const double* scores) {
  return [scores](std::int64_t a, std::int64_t b) {
    if (std::isnan(scores[a]) != std::isnan(scores[b])) return std::isnan(scores[a]);
    return scores[a] > scores[b] || (!(scores[a] < scores[b]) && a < b);
  };
}

/// Calls `write(slot, index, value)` for each slot of a `TopK`. `order` has room for `count`.
template <class Write>
void choose_highest(const double* scores, std::int64_t count, std::int64_t k, std::int64_t* order,
                    const Write& write) {
  std::int64_t* end = order;
  for (std::int64_t i = 0; i < count; ++i) {
    if (scores[i] != -HUGE_VAL) *end++ = i;
  }
  if (end - order > k) {
    std::nth_element(order, order + k, end, by_falling_score(scores));
    end = order + k;
    std::sort(order, end);
  }
  for (std::int64_t slot = 0; slot < k; ++slot) {
    const bool is_spare = slot >= end - order;
    write(slot, is_spare ? -1 : static_cast<int>(order[slot]),
          is_spare ? -HUGE_VAL : scores[order[slot]]);
  }
}

}  // namespace treadle::engines::cpu
