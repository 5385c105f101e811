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

attention::sparse_forward::Config sparse_forward_config(const SparseAttentionProblem& problem,
                                                        int shared_bytes) {
  const int stored = static_cast<int>(problem.kv.dims[1]);
  const auto strips = static_cast<unsigned>(tile::ceil_div<std::int64_t>(problem.heads(), 16));
  const int head_warps = static_cast<int>(std::bit_ceil(std::min(strips, 4U)));
  attention::sparse_forward::Config config = {
      .element = sm90::scalar_of(problem.q.type),
      .qk_size = static_cast<int>(problem.qk_size()),
      .v_size = static_cast<int>(problem.v_size()),
      .float8_columns = size_of(problem.kv.type) == 1 ? stored : 0,
      .scale_columns =
          problem.kv_scales ? stored / static_cast<int>(problem.kv_scales->dims[1]) : 0,
      .head_warps = head_warps,
      .column_warps = std::max(problem.v_size() > 256 ? 2 : 1, 4 / head_warps),
      .block = 32,
      .stages = 2};
  if (config.shared_bytes() > shared_bytes) config.block = 16;
  if (config.shared_bytes() > shared_bytes) config.stages = 1;
  return config;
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
          .add("column_warps", config.column_warps)
          .add("block", config.block)
          .add("stages", config.stages);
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

class Sm80SparseForward final : public Executable {
 public:
  Sm80SparseForward(SparseAttentionProblem problem, const attention::sparse_forward::Config& config,
                    int device)
      : p_(std::move(problem)), config_(config) {
    const runtime::KernelRequest request =
        sparse_forward_kernel(config, runtime::device_facts(device).capability);
    kernel_ = &runtime::load_kernel(request.source, request.shared_bytes, device);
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
    const std::int64_t blocks = p_.tokens() * tile::ceil_div(p.heads, 16 * config_.head_warps);
    kernel_->launch({.blocks = static_cast<unsigned>(blocks),
                     .threads = static_cast<unsigned>(config_.threads())},
                    &p, execution.stream);
  }

 private:
  SparseAttentionProblem p_;
  attention::sparse_forward::Config config_;
  const runtime::Kernel* kernel_;
};

std::optional<std::string> decline(const SparseAttentionProblem& problem, Device device) {
  if (device.kind != Device::Kind::kCuda) return "it needs tensors on a CUDA device";
  return decline_sparse_forward(problem);
}

std::unique_ptr<Executable> build(const SparseAttentionProblem& problem, Device device,
                                  const Knobs& knobs) {
  refuse_unknown_knobs(knobs, "sm80");
  const int shared_bytes = runtime::device_facts(device.index).shared_bytes_per_block;
  return std::make_unique<Sm80SparseForward>(problem, sparse_forward_config(problem, shared_bytes),
                                             device.index);
}

}  // namespace

const SparseAttentionEngine kSm80SparseForward = {"sm80", decline, build};

}  // namespace treadle::engines
