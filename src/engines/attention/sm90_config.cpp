#include "engines/attention/sm90_config.h"

#include <bit>
#include <numeric>
#include <string>

#include "engines/knobs.h"
#include "treadle/error.h"

namespace treadle::engines::sm90 {
namespace {

using attention::ForwardConfig;
using attention::Scalar;

bool fits_shared_memory(const ForwardConfig& config) {
  return attention::shared_layout(config).bytes <= kSharedBytes;
}

// Scores, weights, O and perhaps Q.
int tile_registers(const ForwardConfig& config) {
  return config.key_block * 3 / 4 + config.v_size / 2 +
         (config.q_in_registers ? config.qk_depth() / 4 : 0);
}

bool fits_registers(const ForwardConfig& config) {
  return tile_registers(config) <= (config.consumers == 2 ? 200 : 136);
}

ForwardConfig features_of(const graph::AttentionProblem& problem) {
  ForwardConfig config = {};
  config.element = scalar_of(problem.q.type);
  config.qk_size = static_cast<int>(problem.qk_size());
  config.v_size = static_cast<int>(problem.v_size());
  config.bias = problem.bias ? scalar_of(problem.bias->type) : Scalar::kNone;
  config.softcap = problem.softcap.has_value();
  config.alibi = problem.alibi_slopes.has_value();
  config.sinks = problem.sinks.has_value();
  config.dropout = problem.dropout.has_value();
  config.positive_scale = static_cast<float>(problem.scale) > 0;
  config.device_lengths = problem.q_lengths || problem.kv_lengths || problem.q.ragged ||
                          problem.k.ragged || problem.v.ragged || problem.output.ragged ||
                          (problem.lse && problem.lse->ragged);
  return config;
}

// Keys that a tile of `consumers` warpgroups sees through a narrow window; 0 if it is not narrow.
int window_span(const graph::AttentionProblem& problem, int consumers) {
  constexpr std::int64_t kNarrow = 1024;
  const std::int64_t keys =
      problem.window_left.value_or(kNarrow) + problem.window_right.value_or(kNarrow);
  return keys < kNarrow ? static_cast<int>(keys) + (64 * consumers >> pack_shift(problem)) : 0;
}

// The choices are from sweeps on an H200; docs/kernels.md has the reasons.
void choose_tiles(ForwardConfig& config, const graph::AttentionProblem& problem) {
  const bool plain = config.bias == Scalar::kNone && !config.alibi && !config.dropout;
  const auto fits = [plain](const ForwardConfig& candidate) {
    const int registers = (candidate.consumers == 2 ? 192 : 128) - (plain ? 0 : 24);
    return fits_shared_memory(candidate) && tile_registers(candidate) <= registers;
  };
  const auto try_to = [&](auto change) {
    ForwardConfig changed = config;
    change(changed);
    const bool fitting = fits(changed);
    if (fitting) config = changed;
    return fitting;
  };

  config.consumers = 2;
  config.take_turns = true;
  config.overlap = 16;
  config.skip_rescale = true;
  config.kv_stages = 2;
  config.q_stages = 1;
  config.key_block = 128;
  while (!fits(config)) config.key_block -= 16;

  const int span = window_span(problem, config.consumers);
  const bool one_block =
      span > 0 && try_to([span](ForwardConfig& c) { c.key_block = tile::round_up(span, 16); });
  if (!one_block && config.qk_size <= 128) try_to([](ForwardConfig& c) { c.consumers = 3; });
  if (const int keys = window_span(problem, config.consumers); keys > 0 && !one_block) {
    config.key_block =
        tile::round_up(tile::ceil_div(keys, tile::ceil_div(keys, config.key_block)), 16);
  }
  const bool narrows = !one_block && config.bias == Scalar::kNone;
  config.width_step = tile::round_up(config.key_block / (narrows ? 2 : 1), 16);

  // Both save power, which is what bounds long sequences.
  const bool long_rows = span == 0 && !config.device_lengths && config.consumers == 2;
  config.multicast = long_rows;
  if (long_rows) try_to([](ForwardConfig& c) { c.q_in_registers = true; });

  // What is left of shared memory, in order of use.
  try_to([](ForwardConfig& c) { c.staged_output = true; });
  if (!config.q_in_registers) try_to([](ForwardConfig& c) { c.q_stages = 2; });
  try_to([](ForwardConfig& c) { c.kv_stages = 3; });
  try_to([](ForwardConfig& c) { c.kv_stages = 4; });
}

void apply_knobs(ForwardConfig& config, Knobs& knobs) {
  take_knob(knobs, "consumers", config.consumers, 2, 3);
  take_knob(knobs, "key_block", config.key_block, 16, 256, 16);
  take_knob(knobs, "width_step", config.width_step, 16, 256, 16);
  take_knob(knobs, "kv_stages", config.kv_stages, 2, 8);
  take_knob(knobs, "q_stages", config.q_stages, 1, 3);
  take_knob(knobs, "q_in_registers", config.q_in_registers, 0, 1);
  take_knob(knobs, "staged_output", config.staged_output, 0, 1);
  take_knob(knobs, "take_turns", config.take_turns, 0, 1);
  take_knob(knobs, "overlap", config.overlap, 0, 256, 8);
  take_knob(knobs, "skip_rescale", config.skip_rescale, 0, 1);
  take_knob(knobs, "multicast", config.multicast, 0, config.device_lengths ? 0 : 1);
  config.width_step = tile::lesser(config.width_step, config.key_block);
  if (!fits_shared_memory(config)) {
    throw InvalidArgument("the knobs need " +
                          std::to_string(attention::shared_layout(config).bytes) +
                          " bytes of shared memory, of " + std::to_string(kSharedBytes) +
                          "; lower key_block or the stages");
  }
  if (!fits_registers(config)) {
    throw InvalidArgument("the knobs need " + std::to_string(tile_registers(config)) +
                          " registers for tiles alone; lower key_block or consumers");
  }
}

std::string text_of(int value) { return std::to_string(value); }
std::string text_of(bool value) { return value ? "true" : "false"; }
std::string text_of(Scalar value) { return "Scalar{" + text_of(static_cast<int>(value)) + "}"; }

}  // namespace

Scalar scalar_of(DataType type) {
  switch (type) {
    case DataType::kBool:
      return Scalar::kBool;
    case DataType::kFloat16:
      return Scalar::kFloat16;
    case DataType::kBFloat16:
      return Scalar::kBFloat16;
    case DataType::kFloat32:
      return Scalar::kFloat32;
    case DataType::kFloat64:
      return Scalar::kFloat64;
    default:
      return Scalar::kNone;
  }
}

int pack_shift(const graph::AttentionProblem& problem) {
  const std::int64_t sharing =
      std::gcd(problem.heads() / problem.k.dims[1], problem.heads() / problem.v.dims[1]);
  // A warp's 16 rows hold whole tokens.
  return std::countr_zero(static_cast<std::uint64_t>(sharing) | 16);
}

ForwardConfig choose_config(const graph::AttentionProblem& problem, Knobs& knobs) {
  ForwardConfig config = features_of(problem);
  choose_tiles(config, problem);
  apply_knobs(config, knobs);
  return config;
}

runtime::KernelSource forward_source(const ForwardConfig& config) {
  std::string text =
      "#include \"attention/forward_sm90.cuh\"\n"
      "using namespace treadle::attention;\n"
      "constexpr ForwardConfig kConfig = {\n";
  const auto field = [&text](const char* name, auto value) {
    text.append("    .").append(name).append(" = ").append(text_of(value)).append(",\n");
  };
  field("element", config.element);
  field("qk_size", config.qk_size);
  field("v_size", config.v_size);
  field("bias", config.bias);
  field("softcap", config.softcap);
  field("alibi", config.alibi);
  field("sinks", config.sinks);
  field("dropout", config.dropout);
  field("positive_scale", config.positive_scale);
  field("device_lengths", config.device_lengths);
  field("consumers", config.consumers);
  field("key_block", config.key_block);
  field("width_step", config.width_step);
  field("kv_stages", config.kv_stages);
  field("q_stages", config.q_stages);
  field("q_in_registers", config.q_in_registers);
  field("staged_output", config.staged_output);
  field("take_turns", config.take_turns);
  field("overlap", config.overlap);
  field("skip_rescale", config.skip_rescale);
  field("multicast", config.multicast);
  text +=
      "};\n"
      "extern \"C\" __global__ void __launch_bounds__(kConfig.threads(), 1)\n"
      "attention_forward_sm90(const __grid_constant__ ForwardParameters parameters) {\n"
      "  forward_sm90<kConfig>(parameters);\n"
      "}\n";
  return {.entry = "attention_forward_sm90", .text = std::move(text), .architecture = "sm_90a"};
}

const runtime::KernelSource& sequence_table_source() {
  static const runtime::KernelSource source = {
      .entry = "attention_sequence_table",
      .text =
          "#include \"attention/sequence_table.cuh\"\n"
          "using namespace treadle::attention;\n"
          "extern \"C\" __global__ void __launch_bounds__(kTableThreads)\n"
          "attention_sequence_table(const __grid_constant__ TableParameters parameters) {\n"
          "  write_sequence_table(parameters);\n"
          "}\n",
      .architecture = "sm_90a"};
  return source;
}

}  // namespace treadle::engines::sm90
