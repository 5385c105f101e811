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
  /// Knobs describe one kernel, whose twin with small tiles then stays out.
  bool may_shrink = false;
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

attention::Sequence dense_sequence(const AttentionProblem& problem) {
  attention::BatchLayout layout = batch_layout(problem, {});
  layout.batch = 2;
  return attention::describe_sequence(layout, 1);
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
    p.order.dense = dense_sequence(problem);
    schedule.bias.apply(p.order);
    if (config.planned() && p.order.shape.units > 0) {
      p.order.claimed = {
          static_cast<unsigned>(problem.batch()),
          static_cast<unsigned>(
              tile::ceil_div<std::int64_t>(problem.q_extent(), p.order.shape.tokens)),
          attention::units_in_section(p.order.shape, static_cast<int>(problem.kv_extent()))};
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
  const std::int64_t tokens = tile::ceil_div(queries, std::max<std::int64_t>(sequences, 1));
  std::int64_t keys = total_of(problem.k, problem.kv_extent()) / batch;
  // A cache is seldom full.
  if (sm90::is_padded(problem) && 2 * tokens <= keys) keys -= keys / 4;
  const int rows = 64 * config.consumers;
  return {.band = p.order.band,
          .shape = p.order.shape,
          .sequences = sequences,
          .rows = tokens,
          .columns = keys,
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

// Kernels that compile side by side, and where each is wanted.
class KernelList {
 public:
  /// With a null `place` it is only loaded.
  void add(const runtime::Kernel** place, runtime::KernelRequest request) {
    places_.push_back(place);
    requests_.push_back(std::move(request));
  }

  void load(int device) const {
    const std::vector<const runtime::Kernel*> kernels = runtime::load_kernels(requests_, device);
    for (std::size_t i = 0; i < kernels.size(); ++i) {
      if (places_[i] != nullptr) *places_[i] = kernels[i];
    }
  }

 private:
  std::vector<const runtime::Kernel**> places_;
  std::vector<runtime::KernelRequest> requests_;
};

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
    const int sm_count = runtime::device_facts(device).sm_count;
    const int most = sm_count * config.blocks_per_sm() / schedule.cluster;
    if (config.may_copy()) copier_ = sm90::DenseCopier::plan(problem, config, sm_count, knobs);
    const bool may_cut = config.may_cut() && !problem.batch_invariant;
    if (may_cut) cut_ = sm90::plan_cuts(workload(config, most), knobs);
    const auto small = schedule.may_shrink ? sm90::with_small_tiles(problem, config) : std::nullopt;
    const bool is_small = small && shrink_if_faster(config, *small, most, knobs);
    const ForwardConfig& chosen = is_small ? *small : config;
    if (has_table_)
      workspace_bytes_ = sm90::table_bytes<attention::Sequence>(parameters_.order.table.count);
    drop_table_if_faster(chosen, most, knobs);
    const unsigned clusters =
        sm90::share_out(parameters_.order, problem.batch(), problem.q_extent(), most);
    shape_ = {.blocks = clusters * schedule.cluster,
              .threads = static_cast<unsigned>(chosen.threads()),
              .cluster = static_cast<unsigned>(schedule.cluster),
              .overlaps_previous = has_table_};

    const bool all = sm90::loads_ahead();
    KernelList list;
    list.add(&forward_, sm90::forward_kernel(chosen, function_));
    if (small && all)
      list.add(nullptr, sm90::forward_kernel(is_small ? config : *small, function_));
    if (config.device_lengths) list.add(&table_, sm90::forward_table_kernel());
    if (copier_ || (config.may_copy() && all)) list.add(&copy_, sm90::dense_copy_kernel(config));
    if (cut_ || (may_cut && all)) {
      form_ = sm90::decode_features(problem).partial_form();
      list.add(&cutting_, sm90::forward_kernel(sm90::that_cuts(config), function_));
      list.add(&merge_, sm90::forward_merge_kernel());
    }
    list.load(device);
  }

  [[nodiscard]] std::size_t workspace_bytes() const override { return workspace_bytes_; }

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
    const void* const stand_in = workspace_bytes_ > 0 ? execution.workspace : p.output_data;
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
      table_->launch({.threads = attention::kTableThreads}, &table, execution.stream);
      if (copier_ && execution.spare != nullptr) {
        copier_->run(*copy_, table.layout, static_cast<char*>(execution.spare) + copy_offset(), p,
                     execution.stream);
      }
    } else {
      sm90::bind_lengths(p.order.lengths, problem_, execution);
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
    (cuts ? cutting_ : forward_)->launch(shape, &p, execution.stream);
    if (cuts) merge(p, execution);
  }

 private:
  [[nodiscard]] sm90::Workload workload(const ForwardConfig& config, int clusters) const {
    return workload_of(problem_, config, parameters_, clusters, least_tokens_ > 0);
  }

  // Two consumers hide less of each other's softmax than three.
  bool shrink_if_faster(const ForwardConfig& usual, const ForwardConfig& small, int clusters,
                        Knobs& knobs) {
    constexpr double kSlowdown = 1.14;
    constexpr double kLeastGain = 0.03;
    const double usual_seconds =
        cut_ ? cut_.seconds : sm90::uncut_seconds(workload(usual, clusters));
    int& tokens = parameters_.order.shape.tokens;
    tokens = tokens / usual.consumers * small.consumers;
    sm90::Workload work = workload(small, clusters);
    work.step_flops *= kSlowdown;
    bool shrinks = sm90::uncut_seconds(work) < (1 - kLeastGain) * usual_seconds;
    take_knob(knobs, "small_tiles", shrinks, 0, 1);
    if (shrinks) {
      cut_ = {};
    } else {
      tokens = tokens / small.consumers * usual.consumers;
    }
    return shrinks;
  }

  void drop_table_if_faster(const ForwardConfig& config, int clusters, Knobs& knobs) {
    if (!has_table_ || config.planned() || config.may_copy() || sm90::is_ragged(problem_) ||
        problem_.kv_starts || problem_.fill_unused_rows || least_tokens_ > 0) {
      return;
    }
    has_table_ = !sm90::suits_no_table(workload(config, clusters));
    take_knob(knobs, "table", has_table_, 0, 1);
    if (has_table_) return;
    parameters_.order.table.count = 0;
    parameters_.order.dense = dense_sequence(sm90::without_lengths(problem_));
  }

  [[nodiscard]] std::size_t copy_offset() const {
    return tile::round_up<std::size_t>(cut_.spare_bytes, 256);
  }

  void merge(const ForwardParameters& forward, const Execution& execution) const {
    attention::ForwardMergeParameters p = {sm90::with_tensors({}, problem_, execution),
                                           forward.order, forward.parts, forward.pack_shift,
                                           cut_.merging_blocks};
    p.rows.shares.group = tile::Divisor::of(1 << p.pack_shift);
    p.rows.form = form_;
    merge_->launch(cut_.merging_shape(), &p, execution.stream);
  }

  AttentionProblem problem_;
  sm90::ScoreFunction function_;
  Loader loader_;
  bool has_table_;
  int least_tokens_;
  ForwardParameters parameters_;
  RowWindowMap q_map_, output_map_;
  std::optional<RowWindowMap> k_map_, v_map_;
  const runtime::Kernel *forward_ = nullptr, *cutting_ = nullptr, *merge_ = nullptr,
                        *table_ = nullptr, *copy_ = nullptr;
  std::size_t workspace_bytes_ = 0;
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

// Its two launches cost more than a few short caches take in the prefill kernel.
bool gains_from_decode(const AttentionProblem& problem, int sm_count) {
  constexpr std::int64_t kFewKeys = 1024;
  return problem.batch_invariant || problem.kv_extent() > kFewKeys ||
         problem.batch() * problem.heads() >> sm90::pack_shift(problem) > sm_count;
}

std::unique_ptr<Executable> build(const AttentionProblem& problem, Device device,
                                  const Knobs& knobs) {
  Knobs unused = knobs;
  const ForwardConfig config = sm90::choose_config(problem, unused);
  const runtime::DeviceFacts& facts = runtime::device_facts(device.index);
  Schedule schedule = choose_schedule(problem, config, facts, unused);
  schedule.may_shrink = knobs.empty() || knobs.contains("small_tiles");
  std::unique_ptr<Executable> decode;
  if (sm90::may_hold_decodes(problem)) {
    // The remaining knobs may be the decode kernel's.
    bool is_used = gains_from_decode(problem, facts.sm_count) ||
                   unused.size() > unused.count("table") + unused.count("small_tiles");
    take_knob(unused, "beside_decode", is_used, problem.batch_invariant ? 1 : 0, 1);
    if (is_used || sm90::loads_ahead()) decode = sm90::build_decode(problem, device.index, unused);
    if (!is_used) decode.reset();
  }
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
