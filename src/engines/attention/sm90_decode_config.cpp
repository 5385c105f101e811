#include "engines/attention/sm90_decode_config.h"

#include <algorithm>
#include <bit>
#include <limits>

#include "engines/attention/sm90_common.h"
#include "engines/kernel_text.h"
#include "engines/knobs.h"
#include "support/text.h"

namespace treadle::engines::sm90 {
namespace {

using attention::DecodeConfig;
using graph::AttentionProblem;

constexpr int kMostTokens = 16;
constexpr int kMostTeamWarps = 8;
// On each SM. Less leaves the memory idle, and more gains nothing.
constexpr int kBytesInFlight = 128 << 10;
// An SM keeps this much for each block, beside what the block asks for.
constexpr int kReservedBytes = 1024;

int team_warps(const AttentionProblem& problem) {
  const std::int64_t rows = expected_tokens(problem) * sharing_heads(problem);
  return static_cast<int>(std::bit_ceil(static_cast<unsigned>(
      std::clamp<std::int64_t>(tile::ceil_div<std::int64_t>(rows, 16), 1, kMostTeamWarps))));
}

int most_shared_bytes(const DecodeLayout& layout) {
  return layout.portable != nullptr ? layout.portable->shared_bytes_per_block : kSharedBytes;
}

// Of an SM, with room for the merge kernel's blocks.
bool fits(const DecodeLayout& layout) {
  const int block = layout.config.shared_bytes(layout.teams) + attention::kMergeSharedBytes;
  return layout.blocks_per_sm * (block + 2 * kReservedBytes) <=
         most_shared_bytes(layout) + kReservedBytes;
}

// Rows that are not whole lines share one with the next head's.
bool reads_once(const AttentionProblem& problem, const DecodeConfig& config) {
  const int line = tile::kPanelColumns * config.per_column();
  return config.qk_size % line == 0 && config.v_size % line == 0 &&
         problem.k.dims[1] == problem.v.dims[1] &&
         expected_tokens(problem) * sharing_heads(problem) <= config.tile_rows();
}

void set_row_steps(attention::PieceConfig& config, const AttentionProblem& problem) {
  const std::array<const graph::SequenceOperand*, 5> tensors = {
      &problem.q, &problem.k, &problem.v, &problem.output, problem.lse ? &*problem.lse : nullptr};
  std::array<int, 5> steps = {};
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    const graph::SequenceOperand* const tensor = tensors[i];
    if (tensor == nullptr || !tensor->ragged) continue;
    // A start that is not aligned is rounded down, except in LSE.
    const int alignment = i == 4 ? 1 : (size_of(tensor->type) == 1 ? 16 : 8);
    const std::int64_t stride = tensor->strides[2];
    const std::int64_t unit = tensor->ragged->multiplier;
    if ((unit != stride && unit != 1) || stride % alignment != 0 || stride > 1 << 30) return;
    steps[i] = static_cast<int>(stride / unit);
  }
  std::copy(steps.begin(), steps.end(), config.row_steps);
}

// The choices are from sweeps on an H200; docs/kernels.md has the reasons.
void choose_teams(DecodeLayout& layout, const AttentionProblem& problem, int sm_count) {
  DecodeConfig& config = layout.config;
  // The teams and their blocks decide the order of the sums, which invariance must not change.
  const std::int64_t tiles =
      problem.batch_invariant ? 0 : problem.batch() * problem.heads() / sharing_heads(problem);
  const bool crowded = tiles > sm_count;
  const bool slow_copies =
      config.loader == attention::Loader::kRows && config.paged && !problem.batch_invariant;

  config.stages = 2;
  config.key_block = std::clamp(16 * config.team_warps, 32, 64);
  int teams_per_sm = 8 / config.team_warps;
  const auto too_deep = [&] {
    return teams_per_sm * config.stages * config.stage_bytes() > kBytesInFlight;
  };
  const int least_block = std::max(16, 4 * config.team_warps);
  if (too_deep() && config.team_warps == 1 && !crowded && !slow_copies) teams_per_sm /= 2;
  if (too_deep() && config.key_block > least_block) config.key_block /= 2;
  if (too_deep()) teams_per_sm /= 2;
  // Blocks that share lines of the cache run faster with less in flight.
  if (teams_per_sm == 4 && config.key_block == 16 && config.team_warps == 1 &&
      !problem.batch_invariant && !config.reads_once && !crowded)
    teams_per_sm = 3;

  layout.blocks_per_sm = tile::ceil_div(teams_per_sm, attention::kMostTeams);
  if (tiles > std::int64_t{layout.blocks_per_sm} * sm_count && teams_per_sm % 2 == 0) {
    layout.blocks_per_sm = std::min(2 * layout.blocks_per_sm, teams_per_sm);
  }
  layout.teams = teams_per_sm / layout.blocks_per_sm;

  // Scattered pages take longer to arrive.
  if (config.loader == attention::Loader::kPages && config.reads_once && config.team_warps == 1) {
    changer_of(layout, fits)([](DecodeLayout& deeper) { deeper.config.stages = 3; });
  }
}

// After the teams are settled.
void choose_costs(DecodeLayout& layout, const AttentionProblem& problem) {
  const DecodeConfig& config = layout.config;
  // A block can then read twice its share of the memory's rate.
  const bool streams = config.team_warps == 1 && config.loader != attention::Loader::kRows &&
                       config.score.plain() && !config.score.function.present &&
                       config.row_bytes() == tile::kPanelRowBytes;
  const bool shares_sm = layout.blocks_per_sm > 1 && config.team_warps == 1;
  layout.least_use = streams ? 50 : (shares_sm ? 60 : 75);
  // 128 keys for each team at head size 128. The softmax costs as much as 128 columns.
  layout.whole_keys = layout.teams * 128 * 384 / (128 + config.qk_size + config.v_size);
  // Few enough to fit beside the decode kernel.
  layout.merge_warps = std::min(layout.teams * config.team_warps, 4);
  layout.merge_items = config.team_warps > 1 || sharing_heads(problem) > 8 ? 2 : 1;
}

// These two are for GPUs with less shared memory than Hopper.
void narrow_team(DecodeLayout& layout) {
  layout.teams = layout.blocks_per_sm = 1;
  layout.config.stages = 2;
  layout.config.key_block = 32;
  while (!fits(layout) && layout.config.team_warps > 1) layout.config.team_warps /= 2;
}

void shed_teams(DecodeLayout& layout) {
  while (!fits(layout) && layout.teams > 1) --layout.teams;
  while (!fits(layout) && layout.blocks_per_sm > 1) --layout.blocks_per_sm;
  if (!fits(layout)) layout.config.key_block = tile::lesser(layout.config.key_block, 32);
}

// The most blocks that divide the units evenly and leave few of `blocks` unused.
int choose_lanes(int units, int blocks) {
  int lanes = std::min(units, blocks);
  while (units % lanes != 0 || blocks % lanes > blocks / 16) --lanes;
  return lanes;
}

// A block pays for each of its pieces. So if it leaves few workers idle, a whole number of them
// take each slice, or each takes a whole number of slices. Equal lengths then give no extra pieces.
void cut_line(attention::DecodeShares& shares, std::int64_t slices, int workers, int least_use) {
  const int parts = static_cast<int>(std::max<std::int64_t>(workers / slices, 1));
  const std::int64_t run = tile::ceil_div<std::int64_t>(slices, workers);
  const bool whole = slices > 1 && 100 * slices * parts >= run * workers * least_use && run <= 4;
  shares.cuts = tile::Divisor::of(whole ? static_cast<int>(slices) * parts : workers);
  shares.run = whole ? static_cast<int>(run) : 1;
  shares.cost_step = tile::Divisor::of(whole ? parts : 1);
}

// The most keys that a sequence's queries can see.
std::int64_t visible_keys(const AttentionProblem& problem) {
  const attention::Band band = band_of(problem);
  const std::int64_t ahead = band.bottom_right ? 0 : band.right;
  return std::min(problem.kv_extent(), band.left + ahead + problem.q_extent());
}

struct CutCosts {
  /// The workers that are about as fast as all, in sixteenths.
  std::int64_t busy;
  /// See `DecodeLayout`.
  std::int64_t whole_keys;
  /// No tile of up to this many keys is cut, whatever the others' lengths are.
  std::int64_t short_keys;
};

attention::WholeTiles whole_tiles(const AttentionProblem& problem,
                                  const attention::DecodeShares& shares, const CutCosts& costs) {
  const int each = shares.most_tiles * shares.lane_units.value;
  const std::int64_t slices = problem.batch() * each;
  const bool tokens_vary = problem.q_lengths || problem.q.ragged;
  attention::WholeTiles whole = {};
  whole.allowance = std::numeric_limits<std::int64_t>::min();
  // A sequence with fewer tiles than it has room for would leave workers idle.
  if (tokens_vary && shares.most_tiles > 1) return whole;
  if (slices == 0 || problem.batch_invariant || costs.whole_keys == 0) return whole;

  const int workers = tile::ceil_div(shares.cuts.value, shares.run);
  whole.slices = tile::Divisor::of(each);
  whole.run = static_cast<int>(tile::ceil_div<std::int64_t>(slices, workers));
  whole.weight = whole.run * costs.busy;
  const std::int64_t allowance = costs.whole_keys * costs.busy;
  // Left to the device, the choice no longer saves the merge kernel's launch. Nor is it left there
  // if half of the grid would idle: the other half then takes up to a third longer than alone.
  if (workers < 2 * slices) whole.allowance = 3 * allowance / 4 >> shares.granule_shift;
  const std::int64_t keys = visible_keys(problem);
  const bool are_equal =
      !tokens_vary && !problem.kv_lengths && !problem.kv_starts && !problem.k.ragged;
  whole.always = keys <= costs.short_keys ||
                 (are_equal && keys * whole.weight <= 16 * slices * keys + allowance);
  return whole;
}

}  // namespace

std::int64_t expected_tokens(const AttentionProblem& problem) {
  if (problem.batch_invariant) return 1;
  if (problem.q_extent() <= kMostTokens && !problem.q.ragged) return problem.q_extent();
  const std::int64_t total = problem.q.ragged ? problem.q.ragged->total_rows.value_or(0) : 0;
  const std::int64_t mean = tile::ceil_div(total, std::max<std::int64_t>(problem.batch(), 1));
  if (problem.q_extent() <= kMostTokens && mean == 0) return problem.q_extent();
  return mean <= kMostTokens ? std::min(mean, problem.q_extent()) : 1;
}

int most_decode_tokens(const AttentionProblem& problem) {
  const int group = sharing_heads(problem);
  if (problem.batch_invariant) return std::max(kMostTokens / group, 1);
  if (problem.q_extent() <= kMostTokens) return kMostTokens;
  // Each tile reads the keys again, which the prefill kernel does not.
  return std::clamp(2 * 16 * team_warps(problem) / group, 1, kMostTokens);
}

DecodeConfig decode_features(const AttentionProblem& problem) {
  DecodeConfig config = {};
  config.score =
      score_config(problem, ScoreFunction(problem, ScoreFunction::Pass::kForward).config());
  config.qk_size = static_cast<int>(problem.qk_size());
  config.v_size = static_cast<int>(problem.v_size());
  config.search.ragged = is_ragged(problem);
  set_row_steps(config.search, problem);
  // The arrays of an empty batch are null.
  config.search.q_lengths = problem.q_lengths && problem.batch() > 0;
  config.search.kv_lengths = problem.kv_lengths && problem.batch() > 0;
  config.search.kv_starts = problem.kv_starts && problem.batch() > 0;
  config.paged = is_paged(problem);
  config.loader = choose_loader(problem);
  config.search.fixed_parts = problem.batch_invariant;
  config.softmax_terms = problem.row_max || problem.row_sum;
  return config;
}

DecodeLayout choose_decode_layout(const AttentionProblem& problem, int sm_count, Knobs& knobs,
                                  const runtime::DeviceFacts* portable) {
  DecodeLayout layout = {};
  layout.portable = portable;
  layout.group = sharing_heads(problem);
  DecodeConfig& config = layout.config = decode_features(problem);
  if (portable != nullptr) config.loader = attention::Loader::kRows;
  // An invariant sequence's bits must not depend on the queries of the others.
  config.keeps_remainders = problem.k.type == DataType::kFloat16 && !problem.batch_invariant &&
                            problem.q_extent() * layout.group <= 8;
  config.team_warps = team_warps(problem);
  narrow_team(layout);
  take_knob(knobs, "team_warps", config.team_warps, 1, kMostTeamWarps);
  config.reads_once = reads_once(problem, config);
  choose_teams(layout, problem, sm_count);
  shed_teams(layout);

  take_knob(knobs, "decode_block", config.key_block, 16, 128, 16);
  take_knob(knobs, "decode_stages", config.stages, 2, 8);
  take_knob(knobs, "teams", layout.teams, 1, attention::kMostTeams);
  take_knob(knobs, "blocks_per_sm", layout.blocks_per_sm, 1, 16);
  config.warps_per_sm = std::max(8, layout.blocks_per_sm * layout.teams * config.team_warps);
  const auto single_bit = [](int value) {
    return std::has_single_bit(static_cast<unsigned>(value));
  };
  const int copied_rows = config.key_block / config.team_warps;
  if (!single_bit(config.team_warps) || !single_bit(config.key_block) || copied_rows < 4 ||
      copied_rows > 32 || config.warps_per_sm > 32 || !fits(layout)) {
    support::refuse(
        "the knobs do not fit: team_warps and decode_block must be powers of two that give a warp "
        "4 to 32 keys, and an SM holds 32 warps and ",
        most_shared_bytes(layout), " bytes of stages");
  }
  choose_costs(layout, problem);
  return layout;
}

attention::DecodeShares choose_decode_shares(const AttentionProblem& problem,
                                             const DecodeLayout& layout, int sm_count,
                                             Knobs& knobs) {
  const int group = layout.group;
  const int units = static_cast<int>(problem.heads() / group);
  const int blocks = sm_count * layout.blocks_per_sm;
  int lanes = choose_lanes(units, blocks);
  take_knob(knobs, "lanes", lanes, 1, lanes);
  if (units % lanes != 0) support::refuse("knob lanes is ", lanes, "; it must divide ", units);
  int overhead_keys = 128;
  int least_keys = layout.least_keys;
  int least_use = layout.least_use;
  take_knob(knobs, "least_use", least_use, 0, 101);
  take_knob(knobs, "overhead_keys", overhead_keys, 0, 4096);
  take_knob(knobs, "least_keys", least_keys, 1, 4096);
  int whole_keys = layout.whole_keys * least_keys / layout.least_keys;
  take_knob(knobs, "whole_keys", whole_keys, 0, 1 << 20);

  attention::DecodeShares shares = {};
  shares.most_tokens = most_decode_tokens(problem);
  shares.group = tile::Divisor::of(group);
  shares.lanes = tile::Divisor::of(lanes);
  shares.lane_units = tile::Divisor::of(units / lanes);
  shares.batch = tile::Divisor::of(std::max(static_cast<int>(problem.batch()), 1));
  const std::int64_t tokens = std::min<std::int64_t>(shares.most_tokens, problem.q_extent());
  shares.most_tiles =
      static_cast<int>(tile::ceil_div<std::int64_t>(tokens * group, layout.config.tile_rows()));
  const DecodeConfig& config = layout.config;
  shares.tile_shift = std::countr_zero(static_cast<unsigned>(config.tile_rows()));
  shares.first_key_mask = config.score.bias != attention::Scalar::kNone ? -2 : -1;
  if (config.loader == attention::Loader::kPages) {
    shares.first_key_mask &= -rows_within_pages(problem, config.key_block);
  }

  // Costs are summed in 31 bits, so a huge batch counts its keys more coarsely.
  const std::int64_t slices = problem.batch() * shares.most_tiles * (units / lanes);
  const std::int64_t slice_keys =
      2 * problem.kv_extent() + attention::kMostFixedParts * overhead_keys;
  shares.granule_shift = std::countr_zero(static_cast<unsigned>(layout.config.key_block));
  const std::int64_t busy = std::max<std::int64_t>(16 * (blocks / lanes) * least_use / 100, 1);
  // One long tile among many short ones costs less, since they hide some of it.
  std::int64_t short_keys =
      std::max<std::int64_t>(whole_keys + whole_keys * std::min(16 * slices, busy) / busy, 1);
  if (slices * lanes >= sm_count) short_keys = std::max<std::int64_t>(short_keys, 4 * least_keys);
  // Beside prefills, cutting them would save microseconds and take megabytes of workspace.
  if (problem.q_extent() > kMostTokens && !problem.batch_invariant) short_keys = 8 * least_keys;
  // A short cache is one granule, so no tile is cut and nothing is merged.
  if (problem.kv_extent() <= short_keys) {
    shares.granule_shift = std::bit_width(static_cast<unsigned>(short_keys - 1));
  }
  while (slices * (slice_keys >> shares.granule_shift) >= 1 << 30) ++shares.granule_shift;
  cut_line(shares, config.search.fixed_parts ? 1 : std::max<std::int64_t>(slices, 1),
           blocks / lanes, least_use);
  shares.overhead = slices > 1 ? overhead_keys >> shares.granule_shift : 0;
  shares.least_share = std::max(least_keys >> shares.granule_shift, 1);
  shares.whole = whole_tiles(problem, shares, {busy, whole_keys, short_keys});
  return shares;
}

std::string text_of(const attention::PieceConfig& config) {
  const auto& steps = config.row_steps;
  FieldList fields;
  fields.add("ragged", config.ragged)
      .add("q_lengths", config.q_lengths)
      .add("kv_lengths", config.kv_lengths)
      .add("kv_starts", config.kv_starts)
      .add("row_steps", support::concat('{', steps[0], ", ", steps[1], ", ", steps[2], ", ",
                                        steps[3], ", ", steps[4], '}'))
      .add("fixed_parts", config.fixed_parts);
  return fields.text();
}

std::string text_of(const DecodeConfig& config) {
  FieldList fields;
  fields.add("score", text_of(config.score))
      .add("qk_size", config.qk_size)
      .add("v_size", config.v_size)
      .add("search", text_of(config.search))
      .add("paged", config.paged)
      .add("loader", text_of(config.loader))
      .add("reads_once", config.reads_once)
      .add("softmax_terms", config.softmax_terms)
      .add("bare_statistics", config.bare_statistics)
      .add("keeps_remainders", config.keeps_remainders)
      .add("team_warps", config.team_warps)
      .add("key_block", config.key_block)
      .add("stages", config.stages)
      .add("warps_per_sm", config.warps_per_sm);
  return fields.text();
}

std::array<runtime::KernelRequest, 2> decode_kernels(const DecodeLayout& layout,
                                                     const ScoreFunction& function) {
  const DecodeConfig& config = layout.config;
  const auto text = [&](const std::string& name, const char* header, const char* bounds,
                        const std::string& constant, const std::string& arguments = {}) {
    return KernelText{.entry = "attention_" + name,
                      .header = header,
                      .name_space = "treadle::attention",
                      .parameter_type = "DecodeParameters",
                      .declarations = "constexpr " + constant + ";",
                      .launch_bounds = bounds,
                      .body = name + "<kConfig" + arguments + ">(parameters);"};
  };
  const auto source = [&](const KernelText& kernel) {
    return layout.portable != nullptr ? portable_source(kernel, layout.portable->capability)
                                      : sm90_source(kernel);
  };
  // The merge kernel has few registers, so that it fits beside the other.
  return {{{source(function.added_to(text("decode", "attention/decode.cuh",
                                          "32 * kConfig.warps_per_sm, 1",
                                          "DecodeConfig kConfig = " + text_of(config)))),
            config.shared_bytes(layout.teams)},
           {source(text("merge_decoded", "attention/decode_merge.cuh",
                        layout.merge_items == 1 ? "1024, 1" : "640, 1",
                        "PieceConfig kConfig = " + text_of(config.search),
                        support::concat(", ", layout.merge_items))),
            attention::kMergeSharedBytes}}};
}

}  // namespace treadle::engines::sm90
