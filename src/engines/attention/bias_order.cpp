#include "engines/attention/bias_order.h"

#include "engines/knobs.h"

namespace treadle::engines::sm90 {

BiasOrder BiasOrder::of(const graph::AttentionProblem& problem, std::int64_t l2_bytes,
                        Knobs& knobs) {
  constexpr std::int64_t kMostUnits = 8;
  if (!problem.bias || problem.mask) return {};
  const auto& strides = problem.bias->strides;
  const bool by_heads = strides[1] == 0;
  const std::int64_t sharing =
      (strides[0] == 0 ? problem.batch() : 1) * (by_heads ? problem.heads() : 1);
  BiasOrder order;
  if (sharing > 1 && strides[2] != 0 && strides[3] != 0) {
    const std::int64_t bytes = problem.q_extent() * problem.kv_extent() *
                               (by_heads ? 1 : problem.heads()) * size_of(problem.bias->type);
    // The rows that those units stream must stay in L2 too.
    const std::int64_t streamed = 2 * (problem.qk_size() + problem.v_size()) *
                                  std::max(problem.q_extent(), problem.kv_extent());
    if (8 * bytes >= l2_bytes) {
      order.units = static_cast<int>(
          std::clamp<std::int64_t>(std::min(l2_bytes / 3 / streamed, sharing) / 2, 1, kMostUnits));
    }
  }
  take_knob(knobs, "bias_units", order.units, 0, 64);
  if (order.units > 0 && !by_heads) order.inner_batch = static_cast<unsigned>(problem.batch());
  return order;
}

}  // namespace treadle::engines::sm90
