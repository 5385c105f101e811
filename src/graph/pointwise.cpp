#include "graph/pointwise.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "graph/arithmetic_types.h"
#include "support/text.h"

namespace treadle::graph {

using support::refuse;

PointwiseFacts facts_of(Pointwise operation) {
  switch (operation) {
#define TREADLE_X(name, text, arguments, signature, formula) \
  case Pointwise::name:                                      \
    return {text, arguments, Signature::signature};
    TREADLE_POINTWISE(TREADLE_X)
#undef TREADLE_X
  }
  refuse("operation is ", static_cast<int>(operation), ", which is not a Pointwise");
}

const char* name_of(Reduction mode) {
  static constexpr std::array kNames = {
      "sum", "product", "min", "max", "abs_max", "mean", "norm1", "norm2", "product_of_nonzeros"};
  const auto index = static_cast<std::size_t>(mode);
  if (index >= kNames.size()) refuse("mode is ", static_cast<int>(mode), ", not a Reduction");
  return kNames[index];
}

Pointwise forward_of(Pointwise operation) {
  using enum Pointwise;
  if (operation < kReluBackward || operation > kSwishBackward) return operation;
  return static_cast<Pointwise>(static_cast<int>(operation) - static_cast<int>(kReluBackward) +
                                static_cast<int>(kRelu));
}

void check_pointwise(Pointwise operation, std::size_t arguments, const PointwiseOptions& options) {
  using enum Pointwise;
  const PointwiseFacts facts = facts_of(operation);
  if (static_cast<int>(arguments) != facts.arguments) {
    refuse(facts.name, " was given ", arguments, " arguments; it takes ", facts.arguments);
  }
  if (options.type) size_of(*options.type);

  const Pointwise forward = forward_of(operation);
  const auto check = [&](const char* name, std::optional<double> value, bool is_own,
                         bool may_be_infinite = false) {
    if (!value) return;
    if (!is_own) refuse(name, " is ", *value, ", but ", facts.name, " has none; leave it unset");
    if (std::isnan(*value) || (std::isinf(*value) && !may_be_infinite)) {
      refuse(name, " of ", facts.name, " is ", *value, "; it must be a finite number");
    }
  };
  check("negative_slope", options.negative_slope, forward == kRelu);
  check("lower_clip", options.lower_clip, forward == kRelu, !options.negative_slope);
  check("upper_clip", options.upper_clip, forward == kRelu, true);
  check("alpha", options.alpha, forward == kElu);
  check("beta", options.beta, forward == kSwish || forward == kSoftplus);
  if (forward == kSoftplus && options.beta == 0) refuse("beta of softplus is 0; it must not be");
}

DataType compute_type(Pointwise operation, std::span<const DataType> arguments,
                      const PointwiseOptions& options) {
  const Signature signature = facts_of(operation).signature;
  if (signature == Signature::kLogic) return DataType::kBool;
  DataType type = signature == Signature::kAny ? DataType::kBool : DataType::kInt32;
  if (signature == Signature::kFloats || options.negative_slope || options.lower_clip ||
      options.upper_clip) {
    type = DataType::kFloat32;
  }
  // A third argument is a mask.
  for (const DataType argument : arguments.first(std::min<std::size_t>(arguments.size(), 2))) {
    type = promote(type, argument);
  }
  return options.type && signature != Signature::kComparison ? promote(type, *options.type) : type;
}

DataType result_type(Pointwise operation, std::span<const DataType> arguments,
                     const PointwiseOptions& options) {
  if (options.type) return *options.type;
  if (facts_of(operation).signature == Signature::kComparison) return DataType::kBool;
  return compute_type(operation, arguments, options);
}

DataType compute_type(Reduction mode, DataType argument, std::optional<DataType> result) {
  const bool needs_floats = mode == Reduction::kMean || mode == Reduction::kNorm2;
  return promote(promote(argument, result.value_or(argument)),
                 needs_floats ? DataType::kFloat32 : DataType::kInt64);
}

}  // namespace treadle::graph
