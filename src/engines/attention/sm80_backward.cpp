// Launches attention's backward pass on Ampere and later GPUs. The plan, and the kernels before and
// after the passes, are those of the Hopper engine.
#include "engines/attention/sm80_backward.h"

#include <algorithm>
#include <utility>

#include "engines/attention/sm80_backward_config.h"
#include "engines/attention/sm90_backward_rows.h"
#include "engines/attention/sm90_common.h"
#include "engines/attention/sm90_support.h"
#include "engines/knobs.h"
#include "support/text.h"

namespace treadle::engines {
namespace {

using graph::AttentionBackwardProblem;

constexpr int kWidestBackwardHead = 576;

class Sm80Backward final : public Executable {
 public:
  Sm80Backward(AttentionBackwardProblem problem, std::vector<sm80::BackwardConfig> passes,
               const sm90::BackwardPlan& plan, int capability, int device)
      : problem_(std::move(problem)),
        function_(problem_.forward, sm90::ScoreFunction::Pass::kBackward),
        passes_(std::move(passes)),
        plan_(plan),
        rows_(problem_, plan_, passes_[0].score, sm80::helper_target(passes_[0], capability)) {
    std::vector<runtime::KernelRequest> requests;
    requests.reserve(passes_.size());
    for (const sm80::BackwardConfig& pass : passes_) {
      requests.push_back(sm80::backward_kernel(pass, capability, function_));
    }
    kernels_ = rows_.load_with(std::move(requests), plan.single_pass, device);
  }

  [[nodiscard]] std::size_t workspace_bytes() const override { return plan_.at.end; }

  [[nodiscard]] int alignment(const graph::Operand& operand) const override {
    return sm90::alignment_of(problem_, operand);
  }

  void run(const Execution& execution) const override {
    rows_.run<Parameters>(execution, function_,
                          [&](Parameters& p, bool by_keys) { launch_pass(p, execution, by_keys); });
  }

 private:
  using Parameters = attention::sm80_backward::Parameters;

  void launch_pass(Parameters& p, const Execution& execution, bool by_keys) const {
    const auto tensors = rows_.tensors_of(by_keys);
    const std::array data = {&p.held_qk_data, &p.held_v_data, &p.streamed_qk_data,
                             &p.streamed_v_data};
    const std::array rows = {&p.held_qk, &p.held_v, &p.streamed_qk, &p.streamed_v};
    for (int i = 0; i < 4; ++i) {
      *data[i] = execution.addresses[tensors[i]->id];
      *rows[i] = sm90::rows_of(*tensors[i]);
    }
    p.query_sums = rows_.query_sums(execution);
    const std::size_t index = by_keys ? 0 : 1;
    kernels_[index]->launch({.blocks = (by_keys ? plan_.by_keys : plan_.by_queries).blocks,
                             .threads = static_cast<unsigned>(passes_[index].threads()),
                             .overlaps_previous = rows_.overlaps()},
                            &p, execution.stream);
  }

  AttentionBackwardProblem problem_;
  sm90::ScoreFunction function_;
  std::vector<sm80::BackwardConfig> passes_;
  sm90::BackwardPlan plan_;
  sm90::BackwardRows rows_;
  std::vector<const runtime::Kernel*> kernels_;
};

std::optional<std::string> decline(const AttentionBackwardProblem& problem, Device device) {
  const graph::AttentionProblem& forward = problem.forward;
  if (device.kind != Device::Kind::kCuda) return "it needs tensors on a CUDA device";
  if (size_of(forward.q.type) != 2 && forward.q.type != DataType::kFloat32) {
    return support::concat("q has type ", name_of(forward.q.type),
                           "; it must be float16, bfloat16 or float32");
  }
  if (auto reason = sm90::decline_operands(forward, kWidestBackwardHead)) return reason;
  if (auto reason = sm90::decline_gradients(problem, kWidestBackwardHead)) return reason;
  const std::int64_t stride = std::max({forward.q.strides[2], forward.k.strides[2],
                                        forward.v.strides[2], problem.output_gradient.strides[2]});
  if (stride > UINT32_MAX / size_of(forward.q.type)) {
    return "the rows of q, k, v or output_gradient are 4 GiB apart; they must be closer";
  }
  const int bytes = sm80::least_backward_bytes(problem);
  if (const int most = runtime::device_facts(device.index).shared_bytes_per_block; bytes > most) {
    return support::concat("head sizes ", forward.qk_size(), " and ", forward.v_size(), " in ",
                           name_of(forward.q.type), " need ", bytes, " bytes of shared memory, of ",
                           most, "; use smaller heads or a 16-bit type");
  }
  return std::nullopt;
}

std::unique_ptr<Executable> build(const AttentionBackwardProblem& problem, Device device,
                                  const Knobs& knobs) {
  // Roughly what an SM's mma.sync reaches, counted in the four products of a pass by keys.
  constexpr double kFlopsPerSm = 2e12;
  const runtime::DeviceFacts& facts = runtime::device_facts(device.index);
  Knobs unused = knobs;
  std::vector<sm80::BackwardConfig> passes = sm80::choose_backward_passes(problem, facts, unused);
  const auto shape_of = [&](const sm80::BackwardConfig& pass) {
    return sm90::PassShape{pass.rows, sm80::blocks_per_sm(pass, facts)};
  };
  const sm90::PassShape by_keys = shape_of(passes[0]);
  const bool single_pass = passes[0].sums_queries;
  const sm90::BackwardShape shape = {
      .by_queries = single_pass ? sm90::PassShape{128} : shape_of(passes[1]),
      .by_keys = by_keys,
      .single_pass = single_pass,
      .tiles_at_once = facts.sm_count * by_keys.blocks_per_sm,
      .flops_per_tile = kFlopsPerSm / by_keys.blocks_per_sm};
  const sm90::BackwardPlan plan = sm90::plan_backward(problem, shape, facts, unused);
  refuse_unknown_knobs(unused, "sm80");
  return std::make_unique<Sm80Backward>(problem, std::move(passes), plan, facts.capability,
                                        device.index);
}

}  // namespace

const AttentionBackwardEngine kSm80AttentionBackward = {"sm80", decline, build};

}  // namespace treadle::engines
