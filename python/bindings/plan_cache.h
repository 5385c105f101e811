// The plans of recent calls, so that a repeated call neither validates nor plans.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "array.h"
#include "treadle/graph.h"
#include "treadle/plan.h"

namespace treadle::python {

/// The arrays of an operation, in an order of its choosing; null for those left out.
using Arrays = std::span<const Array* const>;

/// Everything that a plan depends on.
class PlanKey {
 public:
  PlanKey(std::string_view operation, Arrays arrays);

  template <class... Values>
  void add(const Values&... values) {
    (add_one(values), ...);
  }

  [[nodiscard]] std::string_view bytes() const {
    return {reinterpret_cast<const char*>(words_.data()), words_.size() * sizeof(words_[0])};
  }

 private:
  template <class Value,
            class = std::enable_if_t<std::is_integral_v<Value> || std::is_enum_v<Value>>>
  void add_one(Value value) {
    words_.push_back(static_cast<std::int64_t>(value));
  }
  void add_one(double value) { add(std::bit_cast<std::int64_t>(value)); }
  template <class Value>
  void add_one(const std::optional<Value>& value) {
    add(value.has_value());
    if (value) add(*value);
  }
  void add_one(std::string_view text);
  void add_one(const Shape& shape);

  std::vector<std::int64_t> words_;
};

struct CachedPlan {
  Plan plan;
  /// The tensor of each of the operation's `Arrays`.
  std::vector<Tensor> tensors;
};

/// Adds an operation to a graph and returns `CachedPlan::tensors`. Runs without the GIL.
using Describe = std::function<std::vector<Tensor>(Graph&)>;

/// The plan for `key` and `options` under this thread's `runtime::SmLimit`, built if it is not
/// among the most recently used. Needs the GIL.
std::shared_ptr<const CachedPlan> find_plan(PlanKey key, const PlanOptions& options,
                                            const Describe& describe);

}  // namespace treadle::python
