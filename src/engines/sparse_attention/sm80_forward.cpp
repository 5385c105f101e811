// Sparse attention's forward pass on Ampere and later GPUs.
#include <algorithm>
#include <array>
#include <bit>
#include <numbers>

#include "engines/attention/sm90_common.h"
#include "engines/kernel_text.h"
#include "engines/knobs.h"
#include "engines/sparse_attention/engines.h"
#include "engines/sparse_attention/launch.h"
#include "runtime/device.h"

namespace treadle::engines {
namespace {

using graph::SparseAttentionProblem;

attention::sparse_forward::Config sparse_forward_config(const SparseAttentionProblem& problem) {
  const int stored = static_cast<int>(problem.kv.dims[1]);
  const auto strips = static_cast<unsigned>(tile::ceil_div<std::int64_t>(problem.heads(), 16));
  const int head_warps = static_cast<int>(std::bit_ceil(std::min(strips, 4U)));
  return {.element = sm90::scalar_of(problem.q.type),
          .qk_size = static_cast<int>(problem.qk_size()),
          .v_size = static_cast<int>(problem.v_size()),
          .float8_columns = size_of(problem.kv.type) == 1 ? stored : 0,
          .scale_columns =
              problem.kv_scales ? stored / static_cast<int>(problem.kv_scales->dims[1]) : 0,
          .head_warps = head_warps,
          .column_warps = std::min((problem.v_size() > 128 ? 8 : 4) / head_warps, 4)};
}

std::int64_t blocks_per_part(const SparseAttentionProblem& problem,
                             const attention::sparse_forward::Config& config) {
  return problem.tokens() * tile::ceil_div<std::int64_t>(problem.heads(), 16 * config.head_warps);
}

constexpr int kMostSparseParts = 32;

/// The count that takes least time, counted in the slots that an SM gets through.
int choose_parts(const SparseAttentionProblem& problem,
                 const attention::sparse_forward::Config& config,
                 const runtime::DeviceFacts& facts) {
  // A block's start and end, and what a partial row's trip through memory adds to them.
  constexpr int kBlockSlots = 64;
  constexpr int kPartialSlots = 96;
  const int per_sm = std::min(256 / config.threads(), (facts.shared_bytes_per_block + 1024) /
                                                          (config.shared_bytes() + 1024));
  const std::int64_t at_once = std::int64_t{facts.sm_count} * per_sm;
  const std::int64_t blocks = blocks_per_part(problem, config);
  const auto cost = [&](int parts) {
    const std::int64_t slots = tile::round_up<std::int64_t>(
        tile::ceil_div<std::int64_t>(problem.slots(), parts), attention::sparse_forward::kBlock);
    return tile::ceil_div(blocks * parts, at_once) *
           (slots + kBlockSlots + (parts > 1 ? kPartialSlots : 0));
  };
  int best = 1;
  // The limit keeps the workspace small.
  for (int parts = 2; parts <= kMostSparseParts && blocks * parts <= 4 * at_once; ++parts) {
    if (cost(parts) < cost(best)) best = parts;
  }
  return best;
}

runtime::KernelRequest sparse_forward_kernel(const attention::sparse_forward::Config& config,
                                             int capability) {
  const FieldList fields =
      FieldList()
          .add("element", "treadle::attention::" + sm90::text_of(config.element))
          .add("qk_size", config.qk_size)
          .add("v_size", config.v_size)
          .add("float8_columns", config.float8_columns)
          .add("scale_columns", config.scale_columns)
          .add("head_warps", config.head_warps)
          .add("column_warps", config.column_warps);
  return {portable_source({.entry = "sparse_attention_forward_sm80",
                           .header = "attention_sparse/sm80_forward.cuh",
                           .name_space = "treadle::attention::sparse_forward",
                           .parameter_type = "Parameters",
                           .declarations = "constexpr Config kConfig = " + fields.text() + ";",
                           .launch_bounds = "kConfig.threads(), 1",
                           .body = "Kernel<kConfig>(parameters).run();"},
                          capability),
          config.shared_bytes()};
}

runtime::KernelRequest sparse_merge_kernel(int capability) {
  return {portable_source({.entry = "sparse_attention_merge_sm80",
                           .header = "attention_sparse/sm80_results.cuh",
                           .name_space = "treadle::attention::sparse_forward",
                           .parameter_type = "Parameters",
                           .launch_bounds = "kMergeThreads",
                           .body = "merge_parts(parameters);"},
                          capability),
          0};
}

class Sm80SparseForward final : public Executable {
 public:
  Sm80SparseForward(SparseAttentionProblem problem, const attention::sparse_forward::Config& config,
                    int parts, int device)
      : p_(std::move(problem)), config_(config), parts_(parts) {
    const int capability = runtime::device_facts(device).capability;
    // The merge is loaded even if unused, so that no other count of queries compiles.
    const std::array requests = {sparse_forward_kernel(config, capability),
                                 sparse_merge_kernel(capability)};
    kernels_ = runtime::load_kernels(requests, device);
  }

  [[nodiscard]] std::size_t workspace_bytes() const override {
    if (parts_ == 1) return 0;
    return sizeof(float) * parts_ * p_.tokens() * p_.heads() *
           attention::partial_row_floats(config_.v_size);
  }

  [[nodiscard]] int alignment(const graph::Operand& operand) const override {
    const std::array tiled = {p_.q.id, p_.kv.id, p_.output.id, p_.kv_tail.value_or(p_.kv).id};
    return std::ranges::count(tiled, operand.id) > 0 ? 16 : size_of(operand.type);
  }

  void run(const Execution& execution) const override {
    attention::sparse_forward::Parameters p = {};
    p.selection = sparse_selection(p_, 0, p_.tokens(), execution);
    p.q = sparse_rows(p_.q, execution);
    p.output = sparse_rows(p_.output, execution);
    if (const auto& tail = p_.kv_tail) p.tail = sparse_rows(*tail, execution);
    if (const auto& scales = p_.kv_scales) {
      p.scales = static_cast<const float*>(execution.addresses[scales->id]);
      std::ranges::copy(scales->strides, p.scale_strides);
    }
    p.sinks = sparse_sinks(p_, execution);
    const auto bind = [&](const std::optional<graph::Operand>& statistic) -> float* {
      if (!statistic) return nullptr;
      std::ranges::copy(statistic->strides, p.statistic_strides);
      return static_cast<float*>(execution.addresses[statistic->id]);
    };
    p.lse = bind(p_.lse);
    p.row_max = bind(p_.row_max);
    p.indexer_lse = bind(p_.indexer_lse);
    p.heads = static_cast<int>(p_.heads());
    p.indexer_slots = p_.indexer_lse ? static_cast<int>(p_.indexer_topk) : 0;
    p.to_log2 = static_cast<float>(p_.scale * std::numbers::log2e);
    p.parts = parts_;
    p.form.items = tile::Divisor::of(config_.v_size / 4);
    p.form.is_bfloat16 = p_.q.type == DataType::kBFloat16;
    p.partials = static_cast<float*>(execution.workspace);
    kernels_[0]->launch({.blocks = static_cast<unsigned>(blocks_per_part(p_, config_) * parts_),
                         .threads = static_cast<unsigned>(config_.threads())},
                        &p, execution.stream);
    if (parts_ == 1) return;
    constexpr int kThreads = attention::sparse_forward::kMergeThreads;
    const std::int64_t fours = p_.tokens() * p_.heads() * config_.v_size / 4;
    kernels_[1]->launch(
        {.blocks = static_cast<unsigned>(tile::ceil_div<std::int64_t>(fours, kThreads)),
         .threads = kThreads},
        &p, execution.stream);
  }

 private:
  SparseAttentionProblem p_;
  attention::sparse_forward::Config config_;
  int parts_;
  std::vector<const runtime::Kernel*> kernels_;
};

std::optional<std::string> decline(const SparseAttentionProblem& problem, Device device) {
  if (device.kind != Device::Kind::kCuda) return "it needs tensors on a CUDA device";
  return decline_sparse_forward(problem);
}

std::unique_ptr<Executable> build(const SparseAttentionProblem& problem, Device device,
                                  const Knobs& knobs) {
  const attention::sparse_forward::Config config = sparse_forward_config(problem);
  const bool may_split = !problem.indexer_lse;
  int parts = may_split ? choose_parts(problem, config, runtime::device_facts(device.index)) : 1;
  Knobs unused = knobs;
  take_knob(unused, "parts", parts, 1, may_split ? kMostSparseParts : 1);
  refuse_unknown_knobs(unused, "sm80");
  return std::make_unique<Sm80SparseForward>(problem, config, parts, device.index);
}

}  // namespace

const SparseAttentionEngine kSm80SparseForward = {"sm80", decline, build};

}  // namespace treadle::engines
