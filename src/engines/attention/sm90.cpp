// Launches the Hopper forward kernel: after the sequence table's if lengths are on the device and
// perhaps a copy of the cache, and before a merge if tiles are cut.
#include "engines/attention/sm90.h"

#include <algorithm>
#include <vector>

#include "attention/forward_parameters.h"
#include "engines/attention/batch_layout.h"
#include "engines/attention/bias_order.h"
#include "engines/attention/ragged_tables.h"
#include "engines/attention/sm90_common.h"
#include "engines/attention/sm90_config.h"
#include "engines/attention/sm90_decode.h"
#include "engines/attention/sm90_decode_config.h"
#include "engines/attention/sm90_fp8.h"
#include "engines/attention/sm90_gather.h"
#include "engines/attention/sm90_short.h"
#include "engines/attention/sm90_support.h"
#include "engines/attention/tile_cuts.h"
#include "engines/knobs.h"
#include "engines/mask_plan/engines.h"
#include "engines/row_window_map.h"
#include "runtime/device.h"
#include "runtime/kernel.h"
#include "runtime/partition.h"

namespace treadle::engines {
namespace {

using attention::ForwardConfig;
using attention::ForwardParameters;
using attention::Loader;
using graph::AttentionProblem;

// How the tiles are laid over the GPU. Unlike the configuration, this may follow the lengths.
struct Schedule {
  int pack_shift = 0;
  int cluster = 1;
  bool values_transposed = false;
  sm90::BiasOrder bias = {};
};

// Sharing K and V gains about 2%, but doubles the tile, and with it what the edges waste.
bool gains_from_cluster(const AttentionProblem& problem, const ForwardConfig& config,
                        int pack_shift, int sm_count) {
  const std::int64_t tokens = 64 * config.consumers >> pack_shift;
  const std::int64_t tiles = tile::ceil_div(problem.q_extent(), tokens);
  const std::int64_t units = problem.batch() * problem.heads() >> pack_shift;
  if (!config.multicast || tiles * units < sm_count || problem.kv_extent() == 0) return false;
  // Another stream's blocks may each leave an SM without a partner, and a cluster would then wait.
  if (runtime::SmLimit::leaves_margin()) return false;
  const double idle_block = static_cast<double>(tiles % 2) / static_cast<double>(tiles);
  const double masked_keys = problem.window_right || problem.window_left ? 2.0 * tokens : 0;
  return idle_block + masked_keys / static_cast<double>(problem.kv_extent()) < 0.02;
}

Schedule choose_schedule(const AttentionProblem& problem, const ForwardConfig& config,
                         const runtime::DeviceFacts& facts, Knobs& knobs) {
  Schedule schedule = {.pack_shift = sm90::pack_shift(problem)};
  take_knob(knobs, "pack_shift", schedule.pack_shift, 0, schedule.pack_shift);
  schedule.cluster =
      gains_from_cluster(problem, config, schedule.pack_shift, facts.sm_count) ? 2 : 1;
  take_knob(knobs, "cluster", schedule.cluster, 1, config.multicast ? 2 : 1);
  schedule.bias = sm90::BiasOrder::of(problem, facts.l2_bytes, knobs);
  return schedule;
}

ForwardParameters parameters_of(const AttentionProblem& problem, const ForwardConfig& config,
                                const Schedule& schedule, std::int64_t l2_bytes) {
  const int shift = schedule.pack_shift;
  ForwardParameters p = {};
  p.q = sm90::rows_of(problem.q, 64 >> shift);
  const int box_rows = config.loader == Loader::kPages ? sm90::page_box_rows(problem, config)
                                                       : config.key_block / schedule.cluster;
  p.k = sm90::rows_of(problem.k, box_rows);
  p.v = sm90::rows_of(problem.v, box_rows);
  for (auto* rows : {&p.q, &p.k, &p.v})
    rows->window.row_stride = config.columns(rows->window.row_stride);
  p.k_steps = sm90::row_steps(problem.k);
  p.v_steps = sm90::row_steps(problem.v);
  p.key_step = tile::Divisor::of(box_rows);
  p.output = sm90::rows_of(problem.output, 16 >> shift);
  if (problem.lse) p.lse = sm90::rows_of(*problem.lse);
  p.pack_shift = shift;
  p.heads_per_k = problem.heads() / problem.k.dims[1];
  p.heads_per_v = problem.heads() / problem.v.dims[1];
  p.cluster = schedule.cluster;
  p.values_transposed = schedule.values_transposed;
  p.order.band = sm90::band_of(problem);
  p.order.shape = {.tokens = 64 * config.consumers * schedule.cluster >> shift,
                   .units = static_cast<int>(problem.heads() >> shift),
                   .sharing_units = sm90::sharing_heads(problem) >> shift,
                   .section_rows = sm90::section_rows(problem, l2_bytes)};
  if (config.planned() ? sm90::needs_table(problem) : config.device_lengths) {
    p.order.table.count = static_cast<int>(problem.batch()) + (problem.fill_unused_rows ? 2 : 0);
  } else {
    attention::BatchLayout layout = batch_layout(problem, {});
    layout.batch = 2;
    p.order.dense = attention::describe_sequence(layout, 1);
    schedule.bias.apply(p.order);
    if (config.planned() && p.order.shape.units > 0) {
      p.order.claimed = {
          static_cast<unsigned>(problem.batch()),
          static_cast<unsigned>(tile::ceil_div(layout.q_extent, p.order.shape.tokens)),
          attention::units_in_section(p.order.shape, layout.kv_extent)};
    }
  }
  return p;
}

// With `beside_decode`, the rows are likely to be in few sequences, since the others are left out.
sm90::Workload workload_of(const AttentionProblem& problem, const ForwardConfig& config,
                           const ForwardParameters& p, int clusters, bool beside_decode) {
  const std::int64_t batch = std::max<std::int64_t>(problem.batch(), 1);
  const auto total_of = [batch](const graph::SequenceOperand& tensor, std::int64_t extent) {
    return std::min(tensor.ragged ? tensor.ragged->total_rows.value_or(INT64_MAX) : INT64_MAX,
                    batch * extent);
  };
  const std::int64_t queries = total_of(problem.q, problem.q_extent());
  const std::int64_t sequences =
      beside_decode && queries > 0 ? tile::ceil_div(queries, problem.q_extent()) : problem.batch();
  const int rows = 64 * config.consumers;
  return {.band = p.order.band,
          .shape = p.order.shape,
          .sequences = sequences,
          .rows = tile::ceil_div(queries, std::max<std::int64_t>(sequences, 1)),
          .columns = total_of(problem.k, problem.kv_extent()) / batch,
          .device_lengths = config.device_lengths,
          .most_tiles = sm90::most_tiles_of(
              p.order.shape, config.device_lengths, problem.batch(), problem.q_extent(),
              problem.output.ragged ? problem.output.ragged->total_rows : std::nullopt),
          .blocks = clusters,
          .cluster = p.cluster,
          .block = config.key_block,
          .step_flops = sm90::score_flops(config.score, config.qk_size + config.v_size) * rows *
                        config.key_block,
          .slot_bytes = sizeof(float) * rows * p.cluster * (config.v_size + 2)};
}

class Sm90Forward final : public Executable {
 public:
  Sm90Forward(const AttentionProblem& problem, const ForwardConfig& config,
              const Schedule& schedule, int least_tokens, int device, Knobs& knobs)
      : problem_(problem),
        function_(problem, sm90::ScoreFunction::Pass::kForward),
        loader_(config.loader),
        has_table_(config.device_lengths),
        least_tokens_(least_tokens),
        parameters_(
            parameters_of(problem, config, schedule, runtime::device_facts(device).l2_bytes)),
        q_map_(sm90::in_16_bit_columns(problem.q), parameters_.q.window, 1 << schedule.pack_shift),
        output_map_(sm90::in_16_bit_columns(problem.output), parameters_.output.window,
                    1 << schedule.pack_shift) {
    if (loader_ != Loader::kRows) {
      k_map_.emplace(sm90::in_16_bit_columns(problem.k), parameters_.k.window, 1);
      v_map_.emplace(sm90::in_16_bit_columns(problem.v), parameters_.v.window, 1);
    }
    const int most =
        runtime::device_facts(device).sm_count * config.blocks_per_sm() / schedule.cluster;
    const unsigned clusters =
        sm90::share_out(parameters_.order, problem.batch(), problem.q_extent(), most);
    std::vector<runtime::KernelRequest> requests = {sm90::forward_kernel(config, function_)};
    if (config.device_lengths) requests.push_back(sm90::forward_table_kernel());
    if (config.may_copy()) {
      copier_ =
          sm90::DenseCopier::plan(problem, config, runtime::device_facts(device).sm_count, knobs);
      if (copier_ || sm90::loads_ahead()) requests.push_back(sm90::dense_copy_kernel(config));
    }
    const bool may_cut = config.may_cut() && !problem.batch_invariant;
    if (may_cut) {
      cut_ =
          sm90::plan_cuts(workload_of(problem, config, parameters_, most, least_tokens > 0), knobs);
    }
    if (cut_ || (may_cut && sm90::loads_ahead())) {
      form_ = sm90::decode_features(problem).partial_form();
      requests.push_back(sm90::forward_kernel(sm90::that_cuts(config), function_));
      requests.push_back(sm90::forward_merge_kernel());
    }
    kernels_ = runtime::load_kernels(requests, device);
    shape_ = {.blocks = clusters * schedule.cluster,
              .threads = static_cast<unsigned>(config.threads()),
              .cluster = static_cast<unsigned>(schedule.cluster),
              .overlaps_previous = config.device_lengths};
  }

  [[nodiscard]] std::size_t workspace_bytes() const override {
    return has_table_ ? sm90::table_bytes<attention::Sequence>(parameters_.order.table.count) : 0;
  }

  [[nodiscard]] std::size_t spare_bytes() const override {
    return copier_ ? copy_offset() + copier_->bytes() : cut_.spare_bytes;
  }

  [[nodiscard]] bool has_large_spare() const override { return copier_.has_value(); }

  [[nodiscard]] std::string details() const override {
    return (copier_ ? copier_->details() : "") + cut_.details("keys");
  }

  [[nodiscard]] int alignment(const graph::Operand& operand) const override {
    return sm90::alignment_of(problem_, operand);
  }

  void run(const Execution& execution) const override {
    if (shape_.blocks == 0) return;
    attention::WithFunction<ForwardParameters> p = {parameters_, {}};
    p.output_data = execution.addresses[problem_.output.id];
    if (problem_.lse) p.lse_data = static_cast<float*>(execution.addresses[problem_.lse->id]);
    p.terms = term_arrays(problem_, execution);
    p.score = sm90::score_parameters(problem_, execution);
    p.float8 = sm90::float8_parameters(problem_, execution);
    p.mask = planned_mask(problem_, execution);
    function_.bind(p, execution);
    const void* const stand_in = has_table_ ? execution.workspace : p.output_data;
    q_map_.encode(sm90::map_base(problem_.q, execution, stand_in), p.q_map);
    if (k_map_) k_map_->encode(sm90::map_base(problem_.k, execution, stand_in), p.k_map);
    if (v_map_) v_map_->encode(sm90::map_base(problem_.v, execution, stand_in), p.v_map);
    output_map_.encode(sm90::map_base(problem_.output, execution, stand_in), p.output_map);
    if (loader_ != Loader::kBlocks) {
      p.k_cache = cache_rows(problem_.k, execution);
      p.v_cache = cache_rows(problem_.v, execution);
      p.k_data = execution.addresses[problem_.k.id];
      p.v_data = execution.addresses[problem_.v.id];
    }

    if (has_table_) {
      sm90::place_table(p.order.table, execution.workspace);
      const attention::ForwardTableParameters table = {sm90::aligned_layout(problem_, execution),
                                                       p.order, least_tokens_};
      kernels_[1]->launch({.threads = attention::kTableThreads}, &table, execution.stream);
      if (copier_ && execution.spare != nullptr) {
        copier_->run(*kernels_[2], table.layout,
                     static_cast<char*>(execution.spare) + copy_offset(), p, execution.stream);
      }
    }
    runtime::LaunchShape shape = shape_;
    const bool cuts = cut_ && execution.spare != nullptr;
    if (cuts) {
      p.order.cuts = cut_.cuts;
      auto* const spare = static_cast<float*>(execution.spare);
      const std::int64_t rows = std::int64_t{p.order.shape.tokens} << p.pack_shift;
      p.parts = {spare, spare + cut_.cuts.slots() * rows * problem_.v_size()};
      shape.blocks = cut_.blocks * shape.cluster;
    }
    kernels_[cuts ? kernels_.size() - 2 : 0]->launch(shape, &p, execution.stream);
    if (cuts) merge(p, execution);
  }

 private:
  [[nodiscard]] std::size_t copy_offset() const {
    return tile::round_up<std::size_t>(cut_.spare_bytes, 256);
  }

  void merge(const ForwardParameters& forward, const Execution& execution) const {
    attention::ForwardMergeParameters p = {sm90::with_tensors({}, problem_, execution),
                                           forward.order, forward.parts, forward.pack_shift,
                                           cut_.merging_blocks};
    p.rows.shares.group = tile::Divisor::of(1 << p.pack_shift);
    p.rows.form = form_;
    kernels_.back()->launch(cut_.merging_shape(), &p, execution.stream);
  }

  AttentionProblem problem_;
  sm90::ScoreFunction function_;
  Loader loader_;
  bool has_table_;
  int least_tokens_;
  ForwardParameters parameters_;
  RowWindowMap q_map_, output_map_;
  std::optional<RowWindowMap> k_map_, v_map_;
  // The forward kernel; the table's and the copy's, if there are those; then perhaps the twin that
  // cuts, and the merge.
  std::vector<const runtime::Kernel*> kernels_;
  runtime::LaunchShape shape_;
  std::optional<sm90::DenseCopier> copier_;
  sm90::CutPlan cut_;
  attention::PartialForm form_ = {};
};

std::optional<std::string> decline(const AttentionProblem& problem, Device device) {
  if (auto reason = sm90::decline(problem, device)) return reason;
  if (sm90::forward_loader(problem) == Loader::kRows) {
    if (auto reason = sm90::decline_gather(problem)) return reason;
  }
  return problem.batch_invariant ? sm90::decline_decode_count(problem) : std::nullopt;
}

std::unique_ptr<Executable> build(const AttentionProblem& problem, Device device,
                                  const Knobs& knobs) {
  Knobs unused = knobs;
  const ForwardConfig config = sm90::choose_config(problem, unused);
  const Schedule schedule =
      choose_schedule(problem, config, runtime::device_facts(device.index), unused);
  std::unique_ptr<Executable> decode;
  if (sm90::may_hold_decodes(problem)) decode = sm90::build_decode(problem, device.index, unused);
  const int least_tokens = decode ? sm90::most_decode_tokens(problem) + 1 : 0;
  auto forward =
      std::make_unique<Sm90Forward>(problem, config, schedule, least_tokens, device.index, unused);
  refuse_unknown_knobs(unused, "sm90");
  return sm90::beside_decode(std::move(forward), std::move(decode));
}

}  // namespace

std::unique_ptr<Executable> sm90::build_forward(const AttentionProblem& problem,
                                                const ForwardConfig& config, bool values_transposed,
                                                int device, Knobs& knobs) {
  Schedule schedule = choose_schedule(problem, config, runtime::device_facts(device), knobs);
  schedule.values_transposed = values_transposed;
  return std::make_unique<Sm90Forward>(problem, config, schedule, 0, device, knobs);
}

const AttentionEngine kSm90Attention = {"sm90", decline,
                                        with_ragged_tables<sm90::with_short_route<build>>};

}  // namespace treadle::engines
