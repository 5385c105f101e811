#include "engines/attention/sm90_fp8_prepare.h"

#include <algorithm>
#include <vector>

#include "engines/attention/sm90.h"
#include "engines/attention/sm90_common.h"
#include "engines/attention/sm90_fp8.h"
#include "engines/knobs.h"
#include "graph/attention_node.h"

namespace treadle::engines::sm90 {
namespace {

using attention::kFloat8KeyBlock;
using graph::AttentionProblem;

constexpr std::size_t kCopyAlignment = 256;

// Each tile's blocks must then be those of the copy, and V whole panels.
bool can_copy(const AttentionProblem& problem, const attention::ForwardConfig& config) {
  return !config.device_lengths && !problem.window_left && config.v_size % kFloat8KeyBlock == 0;
}

// Transposing on the way costs 5 to 8% for every tile, and the copy a pass through memory.
bool gains_from_copy(const AttentionProblem& problem) {
  const std::int64_t readers = problem.q_extent() * (problem.heads() / problem.v.dims[1]);
  return readers / (problem.window_right ? 2 : 1) >= 16 * problem.v_size();
}

class Prepared final : public Executable {
 public:
  Prepared(const AttentionProblem& problem, const attention::ForwardConfig& config, bool copies,
           const runtime::Kernel& prepare, int device, Knobs& knobs)
      : problem_(problem), prepare_(prepare) {
    for (const graph::OperandUse& use : graph::operands_of(problem_))
      copy_id_ = std::max(copy_id_, use.operand->id + 1);
    AttentionProblem attended = problem;
    if (copies) {
      graph::SequenceOperand& v = attended.v;
      v.id = copy_id_;
      v.dims[2] = tile::round_up<std::int64_t>(v.dims[2], kFloat8KeyBlock);
      v.strides = {v.dims[1] * v.dims[2] * v.dims[3], v.dims[2] * v.dims[3], v.dims[3], 1};
      copy_bytes_ = v.dims[0] * v.strides[0];
    }
    forward_ = build_forward(attended, config, copies, device, knobs);
  }

  /// The forward kernel needs none of its own where V is copied.
  [[nodiscard]] std::size_t workspace_bytes() const override {
    return copy_bytes_ > 0 ? copy_bytes_ + kCopyAlignment : forward_->workspace_bytes();
  }
  [[nodiscard]] int alignment(const graph::Operand& operand) const override {
    return alignment_of(problem_, operand);
  }

  void run(const Execution& execution) const override {
    const attention::Float8Parameters results = float8_parameters(problem_, execution);
    const graph::SequenceOperand& v = problem_.v;
    const auto start = reinterpret_cast<std::uintptr_t>(execution.workspace);
    char* const space = static_cast<char*>(execution.workspace);
    const attention::PrepareParameters parameters = {
        .output_amax = results.output_amax,
        .weights_amax = results.weights_amax,
        .v = static_cast<const char*>(execution.addresses[v.id]),
        .copy = copy_bytes_ > 0 ? space + -start % kCopyAlignment : nullptr,
        .batch_stride = v.strides[0],
        .head_stride = v.strides[1],
        .row_stride = v.strides[2],
        .heads = static_cast<int>(v.dims[1]),
        .keys = static_cast<int>(v.dims[2]),
        .key_blocks = tile::ceil_div(static_cast<int>(v.dims[2]), kFloat8KeyBlock),
        .panels = static_cast<int>(v.dims[3]) / kFloat8KeyBlock};
    const auto blocks = static_cast<unsigned>(copy_bytes_ / attention::kPrepareSharedBytes);
    prepare_.launch({.blocks = std::max(blocks, 1U), .threads = attention::kPrepareThreads},
                    &parameters, execution.stream);

    // Kept between calls, so that they allocate nothing.
    thread_local std::vector<void*> addresses;
    addresses.assign(execution.addresses.begin(), execution.addresses.begin() + copy_id_);
    addresses.push_back(parameters.copy);
    forward_->run({addresses, execution.workspace, execution.stream});
  }

 private:
  AttentionProblem problem_;
  const runtime::Kernel& prepare_;
  int copy_id_ = 0;
  std::size_t copy_bytes_ = 0;
  std::unique_ptr<Executable> forward_;
};

}  // namespace

std::unique_ptr<Executable> build_prepared(const AttentionProblem& problem,
                                           const attention::ForwardConfig& config, int device,
                                           Knobs& knobs) {
  const bool has_amax = problem.output_amax || problem.weights_amax;
  const bool may_copy = can_copy(problem, config);
  if (!has_amax && !may_copy) return build_forward(problem, config, false, device, knobs);

  // Loaded even if this length does without it, so that no other length compiles.
  const auto& prepare =
      runtime::load_kernel(prepare_source(), attention::kPrepareSharedBytes, device);
  bool copies = may_copy && gains_from_copy(problem);
  take_knob(knobs, "copies_values", copies, 0, may_copy ? 1 : 0);
  copies = copies && problem.batch() * problem.kv_extent() > 0;
  if (!has_amax && !copies) return build_forward(problem, config, false, device, knobs);
  return std::make_unique<Prepared>(problem, config, copies, prepare, device, knobs);
}

runtime::KernelSource prepare_source() {
  return sm90_source({.entry = "attention_prepare_fp8",
                      .header = "attention_fp8/prepare.cuh",
                      .name_space = "treadle::attention",
                      .parameter_type = "PrepareParameters",
                      .launch_bounds = "kPrepareThreads",
                      .body = "prepare_float8(parameters);"});
}

}  // namespace treadle::engines::sm90
