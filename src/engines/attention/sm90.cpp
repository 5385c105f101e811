// Launches the Hopper forward kernel, after the sequence table's if lengths are on the device.
#include "engines/attention/sm90.h"

#include <algorithm>
#include <numbers>

#include "attention/forward_parameters.h"
#include "engines/attention/batch_layout.h"
#include "engines/attention/sm90_config.h"
#include "engines/attention/sm90_support.h"
#include "engines/knobs.h"
#include "engines/row_window_map.h"
#include "runtime/device.h"
#include "runtime/kernel.h"

namespace treadle::engines {
namespace {

using attention::ForwardConfig;
using attention::ForwardParameters;
using graph::AttentionProblem;

// The claim counter has the workspace's first bytes to itself.
constexpr std::size_t kCounterBytes = 128;

attention::Band band_of(const AttentionProblem& problem) {
  const auto side = [](std::optional<std::int64_t> keys) {
    return static_cast<int>(
        std::min<std::int64_t>(keys.value_or(attention::kUnbounded), attention::kUnbounded));
  };
  return {.left = side(problem.window_left),
          .right = side(problem.window_right),
          .bottom_right = problem.diagonal == Diagonal::kBottomRight};
}

attention::ScoreParameters score_of(const AttentionProblem& problem, const ForwardConfig& config) {
  const double scale = problem.softcap.value_or(problem.scale);
  attention::ScoreParameters score = {};
  score.before_cap = static_cast<float>(problem.scale / problem.softcap.value_or(1));
  score.scale = static_cast<float>(scale);
  score.to_log2 = static_cast<float>((config.scales_early() ? 1 : scale) * std::numbers::log2e);
  score.heads = static_cast<int>(problem.heads());
  if (const auto& bias = problem.bias) {
    const auto& strides = bias->strides;
    score.bias = {nullptr,    strides[0],
                  strides[1], strides[2],
                  strides[3], strides[3] == 1 && (strides[0] | strides[1] | strides[2]) % 2 == 0};
  }
  if (const auto& slopes = problem.alibi_slopes) {
    score.alibi_slopes = {nullptr, slopes->strides[0], slopes->strides[1],
                          sm90::scalar_of(slopes->type)};
  }
  if (const auto& sinks = problem.sinks) {
    score.sinks = {nullptr, 0, sinks->strides[0], sm90::scalar_of(sinks->type)};
  }
  return score;
}

attention::TensorRows rows_of(const graph::Operand& tensor, int box_rows) {
  return {tensor.strides[0], tensor.strides[1], {tensor.strides[2], box_rows}};
}

// How the tiles are laid over the GPU. Unlike the configuration, this may follow the lengths.
struct Schedule {
  int pack_shift = 0;
  int cluster = 1;
  // K and V that a section of tiles may keep in L2.
  std::int64_t section_kib = 0;
};

// Sharing K and V gains about 2%, but doubles the tile, and with it what the edges waste.
bool gains_from_cluster(const AttentionProblem& problem, const ForwardConfig& config,
                        int pack_shift, int sm_count) {
  const std::int64_t tokens = 64 * config.consumers >> pack_shift;
  const std::int64_t tiles = tile::ceil_div(problem.q_extent(), tokens);
  const std::int64_t units = problem.batch() * problem.heads() >> pack_shift;
  if (!config.multicast || tiles * units < sm_count || problem.kv_extent() == 0) return false;
  const double idle_block = static_cast<double>(tiles % 2) / static_cast<double>(tiles);
  const double masked_keys = problem.window_right || problem.window_left ? 2.0 * tokens : 0;
  return idle_block + masked_keys / static_cast<double>(problem.kv_extent()) < 0.02;
}

Schedule choose_schedule(const AttentionProblem& problem, const ForwardConfig& config,
                         const runtime::DeviceFacts& facts, Knobs& knobs) {
  Schedule schedule = {.pack_shift = sm90::pack_shift(problem)};
  // Tiles of equal cost gain nothing from mixing heads.
  const bool uneven = problem.window_right && problem.window_left.value_or(INT32_MAX) > 1024;
  schedule.section_kib = uneven ? facts.l2_bytes / 1024 / 3 : 0;
  schedule.cluster =
      gains_from_cluster(problem, config, schedule.pack_shift, facts.sm_count) ? 2 : 1;
  take_knob(knobs, "pack_shift", schedule.pack_shift, 0, schedule.pack_shift);
  take_knob(knobs, "cluster", schedule.cluster, 1, config.multicast ? 2 : 1);
  take_knob(knobs, "section_kib", schedule.section_kib, 0, 1 << 20);
  return schedule;
}

ForwardParameters parameters_of(const AttentionProblem& problem, const ForwardConfig& config,
                                const Schedule& schedule) {
  const int shift = schedule.pack_shift;
  ForwardParameters p = {};
  p.q = rows_of(problem.q, 64 >> shift);
  p.k = rows_of(problem.k, config.key_block / schedule.cluster);
  p.v = rows_of(problem.v, config.key_block / schedule.cluster);
  p.output = rows_of(problem.output, 16 >> shift);
  if (problem.lse) p.lse = rows_of(*problem.lse, 0);
  p.band = band_of(problem);
  p.score = score_of(problem, config);
  p.pack_shift = shift;
  p.heads_per_k = problem.heads() / problem.k.dims[1];
  p.heads_per_v = problem.heads() / problem.v.dims[1];
  p.cluster = schedule.cluster;
  p.shape = {.tokens = 64 * config.consumers * schedule.cluster >> shift,
             .units = static_cast<int>(problem.heads() >> shift),
             .units_per_kv_head = static_cast<int>(p.heads_per_k >> shift),
             .section_keys = static_cast<int>(schedule.section_kib * 1024 /
                                              (2 * (problem.qk_size() + problem.v_size())))};
  p.q_length = static_cast<int>(problem.q_extent());
  p.kv_length = static_cast<int>(problem.kv_extent());
  attention::Sequence longest = {};
  longest.kv_length = p.kv_length;
  longest.output_rows = p.q_length;
  p.grid = attention::tile_grid(p.shape, longest, static_cast<int>(problem.batch()));
  p.table.count = static_cast<int>(problem.batch()) + (problem.fill_unused_rows ? 2 : 0);
  return p;
}

class Sm90Forward final : public Executable {
 public:
  Sm90Forward(const AttentionProblem& problem, const ForwardConfig& config,
              const Schedule& schedule, int device)
      : problem_(problem),
        parameters_(parameters_of(problem, config, schedule)),
        q_map_(problem.q, parameters_.q.window, 1 << schedule.pack_shift),
        k_map_(problem.k, parameters_.k.window, 1),
        v_map_(problem.v, parameters_.v.window, 1),
        output_map_(problem.output, parameters_.output.window, 1 << schedule.pack_shift),
        kernel_(runtime::load_kernel(sm90::forward_source(config),
                                     attention::shared_layout(config).bytes, device)) {
    std::int64_t clusters = runtime::device_facts(device).sm_count / schedule.cluster;
    if (config.device_lengths) {
      table_kernel_ = &runtime::load_kernel(sm90::sequence_table_source(),
                                            attention::kTableSharedBytes, device);
    }
    if (!problem.fill_unused_rows) {
      clusters =
          std::min(clusters, std::int64_t{parameters_.grid.units} * parameters_.grid.q_tiles);
    }
    shape_ = {.blocks = static_cast<unsigned>(clusters * schedule.cluster),
              .threads = static_cast<unsigned>(config.threads()),
              .cluster = static_cast<unsigned>(schedule.cluster),
              .overlaps_previous = config.device_lengths};
  }

  [[nodiscard]] std::size_t workspace_bytes() const override {
    if (table_kernel_ == nullptr) return 0;
    return kCounterBytes + parameters_.table.count * sizeof(attention::TableEntry);
  }

  [[nodiscard]] int alignment(const graph::Operand& operand) const override {
    const bool tiled = operand.id == problem_.q.id || operand.id == problem_.k.id ||
                       operand.id == problem_.v.id || operand.id == problem_.output.id;
    return tiled ? 16 : size_of(operand.type);
  }

  void run(const Execution& execution) const override {
    if (shape_.blocks == 0) return;
    ForwardParameters p = parameters_;
    const auto address = [&](const auto& operand) {
      return operand ? execution.addresses[operand->id] : nullptr;
    };
    p.output_data = execution.addresses[problem_.output.id];
    p.lse_data = static_cast<float*>(address(problem_.lse));
    p.score.alibi_slopes.data = address(problem_.alibi_slopes);
    p.score.sinks.data = address(problem_.sinks);
    p.score.bias.data = address(problem_.bias);
    if (problem_.dropout) p.score.dropout = dropout_parameters(*problem_.dropout, execution);
    if (problem_.bias) {
      const auto bias = reinterpret_cast<std::uintptr_t>(p.score.bias.data);
      p.score.bias.paired &= bias / size_of(problem_.bias->type) % 2 == 0;
    }
    // An empty tensor has no address, and none of its rows is in bounds. Any memory serves.
    const void* const spare = p.output_data != nullptr ? p.output_data : execution.workspace;
    const auto base = [&](const graph::SequenceOperand& operand) {
      const bool empty = operand.dims[2] == 0 || execution.addresses[operand.id] == nullptr;
      return empty ? spare : execution.addresses[operand.id];
    };
    q_map_.encode(base(problem_.q), p.q_map);
    k_map_.encode(base(problem_.k), p.k_map);
    v_map_.encode(base(problem_.v), p.v_map);
    output_map_.encode(base(problem_.output), p.output_map);

    if (table_kernel_ != nullptr) {
      auto* const workspace = static_cast<char*>(execution.workspace);
      p.table.claimed_tiles = reinterpret_cast<int*>(workspace);
      p.table.entries = reinterpret_cast<attention::TableEntry*>(workspace + kCounterBytes);
      const attention::TableParameters table = {batch_layout(problem_, execution), p.band, p.shape,
                                                p.table};
      table_kernel_->launch({.threads = attention::kTableThreads}, &table, execution.stream);
    }
    kernel_.launch(shape_, &p, execution.stream);
  }

 private:
  AttentionProblem problem_;
  ForwardParameters parameters_;
  RowWindowMap q_map_, k_map_, v_map_, output_map_;
  const runtime::Kernel& kernel_;
  const runtime::Kernel* table_kernel_ = nullptr;
  runtime::LaunchShape shape_;
};

class NothingToWrite final : public Executable {
  void run(const Execution& /*execution*/) const override {}
};

std::unique_ptr<Executable> build(const AttentionProblem& problem, Device device,
                                  const Knobs& knobs) {
  Knobs unused = knobs;
  const ForwardConfig config = sm90::choose_config(problem, unused);
  if (problem.heads() == 0) return std::make_unique<NothingToWrite>();
  const Schedule schedule =
      choose_schedule(problem, config, runtime::device_facts(device.index), unused);
  refuse_unknown_knobs(unused, "sm90");
  return std::make_unique<Sm90Forward>(problem, config, schedule, device.index);
}

}  // namespace

const AttentionEngine kSm90Attention = {"sm90", sm90::decline, build};

}  // namespace treadle::engines
