#include "engines/attention/sm90_fp8.h"

#include <utility>

#include "engines/attention/ragged_tables.h"
#include "engines/attention/sm90_common.h"
#include "engines/attention/sm90_decode_config.h"
#include "engines/attention/sm90_fp8_prepare.h"
#include "engines/attention/sm90_support.h"
#include "engines/hopper.h"
#include "engines/knobs.h"
#include "support/text.h"

namespace treadle::engines {
namespace {

using attention::ForwardConfig;
using attention::Scalar;
using graph::AttentionProblem;

std::optional<std::string> decline(const AttentionProblem& problem, Device device) {
  if (auto reason = sm90::decline_device(device)) return reason;
  if (!attention::is_float8(sm90::scalar_of(problem.q.type)))
    return support::concat("q has type ", name_of(problem.q.type), "; it must be FP8");
  if (auto reason = sm90::decline_but_for_type(problem, 256)) return reason;
  const std::pair<bool, const char*> lacking[] = {
      {problem.bias.has_value(), "a bias"},
      {problem.alibi_slopes.has_value(), "ALiBi"},
      {problem.dropout.has_value(), "dropout"},
      {problem.score_function.has_value(), "a score function"},
      {problem.row_max || problem.row_sum, "the terms of LSE"},
      {problem.batch_invariant, "the batch-invariant mode"},
      {sm90::choose_loader(problem) == attention::Loader::kRows,
       "pages with left padding, or whose size is no multiple of 8"}};
  for (const auto& [wanted, name] : lacking) {
    if (wanted) return support::concat("it lacks ", name, "; the engine that converts has that");
  }
  if (problem.q_extent() <= sm90::most_decode_tokens(problem) &&
      problem.kv_extent() > attention::kFloat8KeyBlock) {
    return support::concat("q has only ", problem.q_extent(),
                           " rows a sequence; splitting the keys is faster");
  }
  return std::nullopt;
}

std::unique_ptr<Executable> build(const AttentionProblem& problem, Device device,
                                  const Knobs& knobs) {
  Knobs unused = knobs;
  const ForwardConfig config = sm90::choose_float8_config(problem, unused);
  auto executable = sm90::build_prepared(problem, config, device.index, unused);
  refuse_unknown_knobs(unused, "sm90_fp8");
  return executable;
}

}  // namespace

ForwardConfig sm90::choose_float8_config(const AttentionProblem& problem, Knobs& knobs) {
  ForwardConfig config = {};
  config.score = score_config(problem, {});
  config.qk_size = static_cast<int>(problem.qk_size());
  config.v_size = static_cast<int>(problem.v_size());
  config.sinks = problem.sinks.has_value();
  config.device_lengths = has_device_lengths(problem) || is_paged(problem) || problem.kv_starts;
  config.loader = choose_loader(problem);
  config.consumers = config.v_size <= 128 ? 3 : 2;
  take_knob(knobs, "consumers", config.consumers, 2, 3);
  config.key_block = attention::kFloat8KeyBlock;
  config.kv_stages = 2;
  config.q_stages = 1;
  // A caller who gives the weights' scale expects them in Q's type.
  config.float8 = {.weight = problem.weight_scale ? config.score.element : Scalar::kFloat8E4M3,
                   .output = scalar_of(problem.output.type),
                   .output_amax = problem.output_amax.has_value()};

  const auto try_to = changer_of(config, [](const ForwardConfig& candidate) {
    return attention::shared_layout(candidate).bytes <= kSharedBytes;
  });
  try_to([](ForwardConfig& c) { c.kv_stages = 3; });
  try_to([](ForwardConfig& c) { c.q_stages = 2; });
  try_to([](ForwardConfig& c) { c.kv_stages = 4; });

  take_knob(knobs, "kv_stages", config.kv_stages, 2, 8);
  take_knob(knobs, "q_stages", config.q_stages, 1, 3);
  // The weights go where the scores were.
  const int tile_registers = (config.key_block + config.v_size) / 2;
  require_resources(attention::shared_layout(config).bytes, tile_registers, config.consumers);
  return config;
}

runtime::KernelRequest sm90::float8_kernel(const ForwardConfig& config, FieldList fields) {
  fields.add("float8", FieldList()
                           .add("weight", text_of(config.float8.weight))
                           .add("output", text_of(config.float8.output))
                           .add("output_amax", config.float8.output_amax)
                           .text());
  return {sm90_source({.entry = "attention_forward_fp8",
                       .header = "attention_fp8/forward.cuh",
                       .name_space = "treadle::attention",
                       .parameter_type = "ForwardParameters",
                       .declarations = "constexpr ForwardConfig kConfig = " + fields.text() + ";",
                       .launch_bounds = "kConfig.threads(), 1",
                       .body = "forward_float8<kConfig>(parameters);"}),
          attention::shared_layout(config).bytes};
}

attention::Float8Parameters sm90::float8_parameters(const AttentionProblem& problem,
                                                    const Execution& execution) {
  const auto address = [&execution](const std::optional<graph::Operand>& scalar) {
    return scalar ? static_cast<float*>(execution.addresses[scalar->id]) : nullptr;
  };
  const std::int64_t sharing = problem.q_descale ? problem.heads() / problem.q_descale->dims[1] : 1;
  return {.q_descale = descale_of(problem.q_descale, sharing, execution),
          .weight_scale = address(problem.weight_scale),
          .weight_descale = address(problem.weight_descale),
          .output_scale = address(problem.output_scale),
          .output_amax = address(problem.output_amax),
          .weights_amax = address(problem.weights_amax)};
}

const AttentionEngine kSm90Float8Attention = {"sm90_fp8", decline, with_ragged_tables<build>};

}  // namespace treadle::engines
