#include "engines/delta_rule/chunked_operands.h"

#include <algorithm>
#include <limits>
#include <vector>

#include "engines/delta_rule/chunked_kernels.h"
#include "engines/integers.h"
#include "support/text.h"

namespace treadle::engines::chunked {
namespace {

using graph::Operand;
using support::concat;

constexpr int kMostValueSize = 256;

struct Named {
  std::string name;
  const Operand* tensor;
};

void add_rows(std::vector<Named>& all, const graph::DeltaRuleOperands& tensors,
              const std::string& suffix) {
  const auto add = [&](const char* name, const Operand& tensor) {
    if (tensor.dims[3] > 1) all.push_back({name + suffix, &tensor});
  };
  add("q", tensors.q);
  add("k", tensors.k);
  add("v", tensors.v);
  add("beta", tensors.beta);
  if (tensors.decay) add("decay", *tensors.decay);
  if (tensors.write) add("write", *tensors.write);
}

std::vector<Named> in_rows(const graph::DeltaRuleProblem& problem) {
  std::vector<Named> all;
  add_rows(all, problem, "");
  if (problem.output) all.push_back({"the output", &*problem.output});
  return all;
}

std::vector<Named> in_rows(const graph::DeltaRuleBackwardProblem& problem) {
  std::vector<Named> all = {{"the output's gradient", &problem.output_gradient}};
  add_rows(all, problem, "");
  add_rows(all, problem.gradients, "'s gradient");
  return all;
}

bool is_among(const std::vector<Named>& all, const Operand& operand) {
  return std::ranges::any_of(all, [&](const Named& one) { return one.tensor->id == operand.id; });
}

std::optional<std::string> decline_shared(const graph::DeltaRule& problem,
                                          const std::vector<Named>& rows) {
  if (problem.q.type == DataType::kFloat32) {
    return "q, k and v are float32; it needs float16 or bfloat16";
  }
  const delta_rule::Config config = variant_of(problem).config;
  if (config.key_size % delta_rule::kBlock != 0 || config.key_size < 32 ||
      config.key_size > delta_rule::kMostKeySize) {
    return concat("the keys' head size is ", config.key_size,
                  "; it needs a multiple of 16 from 32 to ", delta_rule::kMostKeySize);
  }
  if (config.value_size % delta_rule::kBlock != 0 || config.value_size > kMostValueSize) {
    return concat("the values' head size is ", config.value_size,
                  "; it needs a multiple of 16 up to ", kMostValueSize);
  }
  if (config.channel_erase && !config.channel_decay) {
    return "beta is per channel, so the decay must be too";
  }
  if (problem.q.dims[0] == 0 || problem.tokens() == 0 || problem.sequences() == 0) {
    return "the batch has no tokens";
  }
  for (const auto& [name, tensor] : rows) {
    const std::vector<std::int64_t>& strides = tensor->strides;
    if (strides[3] != 1 ||
        (strides[0] | strides[1] | strides[2]) % (16 / size_of(tensor->type)) != 0 ||
        strides[1] > delta_rule::kMostRowStride) {
      return name +
             " needs a last stride of 1, and rows on 16 bytes and at most 2^24 elements apart";
    }
  }
  const std::int64_t chunks = batch_of(problem).slots(delta_rule::kChunk);
  if (chunks > std::numeric_limits<int>::max() / kMostValueSize / problem.value_heads()) {
    return concat("the batch has up to ", chunks, " chunks for each of ", problem.value_heads(),
                  " heads; it takes 2^23 in all");
  }
  return std::nullopt;
}

/// (HV) or (HV, channels), whose channels become the rows.
delta_rule::Strided bind_by_head(const std::optional<Operand>& tensor, const Execution& execution) {
  if (!tensor) return {};
  return {execution.addresses[tensor->id], 0, tensor->strides.back(), tensor->strides[0],
          type_of(*tensor)};
}

delta_rule::DecayActivation activation_of(graph::DecayForm form) {
  using enum delta_rule::DecayActivation;
  if (form == graph::DecayForm::kLogarithm) return kNone;
  return form == graph::DecayForm::kSoftplus ? kSoftplus : kBoundedSigmoid;
}

float range_of(BetaActivation activation) {
  if (activation == BetaActivation::kNone) return 0;
  return activation == BetaActivation::kSigmoid ? 1 : 2;
}

}  // namespace

std::optional<std::string> decline_operands(const graph::DeltaRuleProblem& problem,
                                            bool /*is_portable*/) {
  return decline_shared(problem, in_rows(problem));
}
std::optional<std::string> decline_operands(const graph::DeltaRuleBackwardProblem& problem,
                                            bool is_portable) {
  if (auto reason = decline_shared(problem, in_rows(problem))) return reason;
  const int group = problem.value_heads() / problem.key_heads();
  if (!is_portable &&
      gradient_layout(variant_of(problem).config, delta_rule::planes_for(group)).bytes >
          delta_rule::kMostSharedBytes) {
    return concat("a group of ", group,
                  " value heads of these sizes overflows shared memory; one of up to 4 would fit");
  }
  return std::nullopt;
}

bool is_in_rows(const graph::DeltaRuleProblem& problem, const Operand& operand) {
  return is_among(in_rows(problem), operand);
}
bool is_in_rows(const graph::DeltaRuleBackwardProblem& problem, const Operand& operand) {
  return is_among(in_rows(problem), operand);
}

delta_rule::Batch batch_of(const graph::DeltaRule& problem) {
  return {.offsets = {},
          .is_packed = problem.offsets.has_value(),
          .sequences = static_cast<int>(problem.sequences()),
          .tokens = static_cast<int>(problem.tokens()),
          .updates = tile::Divisor::of(problem.updates)};
}

delta_rule::Strided bind(const Operand& tensor, const Execution& execution) {
  const std::vector<std::int64_t>& strides = tensor.strides;
  return {execution.addresses[tensor.id], strides[0], strides[1], strides[2], type_of(tensor)};
}

delta_rule::Tensors bind(const graph::DeltaRuleOperands& tensors, const Execution& execution) {
  const auto optional = [&](const std::optional<Operand>& tensor) {
    return tensor ? bind(*tensor, execution) : delta_rule::Strided{};
  };
  return {.q = bind(tensors.q, execution),
          .k = bind(tensors.k, execution),
          .v = bind(tensors.v, execution),
          .beta = bind(tensors.beta, execution),
          .decay = optional(tensors.decay),
          .write = optional(tensors.write),
          .a_log = bind_by_head(tensors.a_log, execution),
          .dt_bias = bind_by_head(tensors.dt_bias, execution)};
}

delta_rule::Problem bind_problem(const graph::DeltaRule& problem, const Execution& execution) {
  delta_rule::Batch batch = batch_of(problem);
  batch.offsets = bind_integers(problem.offsets, execution);
  return {.batch = batch,
          .value_heads = problem.value_heads(),
          .group = problem.value_heads() / problem.key_heads(),
          .inputs = bind(problem, execution),
          .scale = problem.scale,
          .normalizes = problem.normalizes_qk,
          .decay_activation = activation_of(problem.decay_form),
          .lower_bound = problem.lower_bound,
          .beta_range = range_of(problem.beta_activation)};
}

delta_rule::States bind_states(const std::optional<Operand>& states, const Execution& execution) {
  if (!states) return {};
  const std::vector<std::int64_t>& strides = states->strides;
  return {static_cast<float*>(execution.addresses[states->id]), strides[0], strides[1], strides[2],
          strides[3]};
}

}  // namespace treadle::engines::chunked
