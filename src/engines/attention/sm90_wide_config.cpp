#include "engines/attention/sm90_wide_config.h"

#include <algorithm>

#include "engines/attention/sm90_common.h"
#include "engines/kernel_text.h"
#include "engines/knobs.h"
#include "graph/sparse_attention_node.h"
#include "support/text.h"

namespace treadle::engines::sm90 {
namespace {

using attention::kWideRows;
using attention::Loader;
using attention::Walk;
using attention::WideConfig;
using graph::AttentionProblem;

// A block's two halves of V, and the next block's.
constexpr int kLeastSlots = 4;
constexpr int kPanelRegisters = 16;

// The least with which the scheduler and the loaders do not spill.
int producer_registers(const WideConfig& config) {
  if (config.walk == Walk::kInTurn)
    return config.widens() || config.selection.indexer_lse ? 40 : 32;
  if (config.walk == Walk::kPieces || config.loader == Loader::kRows) return 56;
  return config.walk == Walk::kFixed && config.loader == Loader::kBlocks ? 24 : 40;
}

// What the scores' warpgroup needs besides its queries.
int softmax_registers(const attention::ScoreConfig& score) {
  const bool reads_terms = score.bias != attention::Scalar::kNone || score.function.present;
  return reads_terms || score.alibi || score.dropout ? 88 : 64;
}

bool fits(const WideConfig& config) {
  return attention::shared_layout(config).bytes <= kSharedBytes;
}

}  // namespace

bool splits_keys(const AttentionProblem& problem) {
  return !problem.batch_invariant && problem.q_extent() <= most_decode_tokens(problem) &&
         (problem.kv_extent() > problem.q_extent() || has_cache_options(problem));
}

bool values_may_lie_in_keys(const AttentionProblem& problem) {
  const graph::SequenceOperand& k = problem.k;
  const graph::SequenceOperand& v = problem.v;
  const std::int64_t tail = problem.qk_size() - problem.v_size();
  const auto same_table = [](const graph::Operand& a, const graph::Operand& b) {
    return a.type == b.type && a.strides == b.strides;
  };
  if (problem.qv || tail < 0 || tail > tile::kPanelColumns || k.strides != v.strides ||
      !std::equal(k.dims.begin(), k.dims.end() - 1, v.dims.begin()) ||
      k.page_table.has_value() != v.page_table.has_value() ||
      (k.page_table && !same_table(*k.page_table, *v.page_table)) ||
      k.ragged.has_value() != v.ragged.has_value() ||
      (k.ragged && (!same_table(k.ragged->offsets, v.ragged->offsets) ||
                    k.ragged->multiplier != v.ragged->multiplier ||
                    k.ragged->total_rows != v.ragged->total_rows))) {
    return false;
  }
  // Ordinary training has equal sizes and strides too, and is spared the second kernel.
  return tail > 0 || k.id == v.id || splits_keys(problem);
}

DecodeLayout wide_decode_layout(const AttentionProblem& problem) {
  DecodeLayout layout = {
      .config = decode_features(problem), .teams = 1, .blocks_per_sm = 1, .group = 1};
  layout.config.team_warps = kWideRows / 16;
  layout.config.key_block = kWideRows;
  // Several units read the same keys at the same time, which a unit's tiles need not. A tile must
  // hold whole tokens.
  const int sharing = sharing_heads(problem);
  const std::int64_t tokens = std::max<std::int64_t>(expected_tokens(problem), 1);
  for (int group = 2; group <= kWideRows && group * tokens <= kWideRows; ++group) {
    const bool whole = kWideRows % group == 0 || group * problem.q_extent() <= kWideRows;
    if (sharing % group == 0 && whole) layout.group = group;
  }
  // Unequal lengths give extra pieces however the line is cut.
  if (problem.kv_lengths) layout.least_use = 95;
  return layout;
}

void narrow_units(DecodeLayout& layout, const AttentionProblem& problem, int sm_count) {
  const std::int64_t tokens = std::max<std::int64_t>(expected_tokens(problem), 1);
  const std::int64_t pieces =
      problem.batch() * tile::ceil_div<std::int64_t>(problem.kv_extent(), layout.least_keys);
  while (layout.group % 2 == 0 && layout.group * tokens >= 32 &&
         2 * pieces * (problem.heads() / layout.group) <= sm_count) {
    layout.group /= 2;
  }
  if (layout.group * tokens <= 32) layout.least_keys = kWideRows;
}

WideConfig wide_features(const AttentionProblem& problem, bool in_keys) {
  const attention::DecodeConfig features = decode_features(problem);
  WideConfig config = {};
  config.score = features.score;
  config.qk_size = features.qk_size - (in_keys ? features.v_size : 0);
  config.v_size = features.v_size;
  config.latent = in_keys || problem.qv;
  config.qv_apart = problem.qv.has_value();
  config.softmax_terms = features.softmax_terms;
  config.loader = features.loader;
  config.walk = has_device_lengths(problem) || problem.kv_starts ? Walk::kTable : Walk::kFixed;
  if (attention::is_float8(config.score.cache)) config.loader = Loader::kRows;
  if (splits_keys(problem)) {
    config.walk = Walk::kPieces;
    config.pieces = wide_decode_layout(problem).config;
  }
  return config;
}

WideConfig selecting_features(const graph::SparseAttentionProblem& problem,
                              const AttentionProblem& paged, int sm_count) {
  WideConfig config = wide_features(paged, true);
  const DecodeLayout layout = wide_decode_layout(paged);
  const std::int64_t tiles = paged.batch() * paged.heads() / layout.group;
  const bool is_even =
      !problem.lengths && 10 * tiles >= 9 * tile::round_up<std::int64_t>(tiles, sm_count);
  // With many tiles, each block would read every length to find its piece. The indexer's LSE is not
  // merged.
  const bool is_cut = !is_even && tiles <= std::int64_t{8} * sm_count && !problem.indexer_lse;
  config.walk = is_cut ? Walk::kPieces : Walk::kInTurn;
  config.loader = Loader::kRows;
  config.pieces = layout.config;
  config.pieces.bare_statistics = true;
  const auto stored = static_cast<int>(problem.kv.dims[1]);
  config.selection = {
      .present = true,
      .indexer_lse = problem.indexer_lse.has_value(),
      .narrow_columns = problem.kv_tail ? stored : 0,
      .scale_run = problem.kv_scales ? stored / static_cast<int>(problem.kv_scales->dims[1]) : 0};
  return config;
}

void choose_wide_tiles(WideConfig& config, Knobs& knobs) {
  config.producer_registers = producer_registers(config);
  take_knob(knobs, "producer_registers", config.producer_registers, 24, 56, 8);
  const int room = config.score_registers() - softmax_registers(config.score);
  config.held_panels = std::min(room / kPanelRegisters, config.depth_panels());
  take_knob(knobs, "held_panels", config.held_panels, 1, config.held_panels);

  config.slots = attention::kMostWideSlots;
  while (!fits(config)) --config.slots;
  if (config.slots < kLeastSlots) {
    support::refuse("the knobs leave room for ", config.slots, " slots, of the ", kLeastSlots,
                    " needed; hold more panels");
  }
  take_knob(knobs, "slots", config.slots, kLeastSlots, config.slots);

  // A latent block stays in its slots until its P V, so a delay leaves less time to load the next.
  const int most = config.widens_late() ? 0 : config.value_chunks();
  config.delayed = config.latent && config.slots < 6 ? 1 : most;
  if (config.widens()) config.delayed = 0;
  take_knob(knobs, "delayed", config.delayed, 0, most);
}

runtime::KernelRequest wide_kernel(const WideConfig& config, const ScoreFunction& function) {
  FieldList fields;
  fields.add("score", text_of(config.score))
      .add("qk_size", config.qk_size)
      .add("v_size", config.v_size)
      .add("latent", config.latent)
      .add("qv_apart", config.qv_apart)
      .add("softmax_terms", config.softmax_terms)
      .add("loader", text_of(config.loader))
      .add("walk", support::concat("Walk{", static_cast<int>(config.walk), "}"));
  if (config.walk >= Walk::kPieces) fields.add("pieces", text_of(config.pieces));
  if (const attention::SelectionConfig& selection = config.selection; selection.present) {
    fields.add("selection", FieldList()
                                .add("present", true)
                                .add("indexer_lse", selection.indexer_lse)
                                .add("narrow_columns", selection.narrow_columns)
                                .add("scale_run", selection.scale_run)
                                .text());
  }
  fields.add("held_panels", config.held_panels)
      .add("slots", config.slots)
      .add("delayed", config.delayed)
      .add("producer_registers", config.producer_registers);
  return {sm90_source(function.added_to(
              {.entry = "attention_forward_wide",
               .header = "attention_wide/forward.cuh",
               .name_space = "treadle::attention",
               .parameter_type = "WideParameters",
               .declarations = "constexpr WideConfig kConfig = " + fields.text() + ";",
               .launch_bounds = "kWideThreads, 1",
               .body = "forward_wide<kConfig>(parameters);"})),
          attention::shared_layout(config).bytes};
}

}  // namespace treadle::engines::sm90
