#include "engines/attention/sm90_support.h"

#include <algorithm>
#include <cfloat>
#include <cmath>

#include "attention/band.h"
#include "engines/attention/sm90_score_function.h"
#include "engines/hopper.h"

namespace treadle::engines::sm90 {
namespace {

using std::to_string;

// TMA's limits: rows are contiguous and start on 16 bytes, and a stride has at most 40 bits.
std::optional<std::string> decline_layout(const char* name, const graph::SequenceOperand& tensor,
                                          int widest) {
  const auto reason = [name](const std::string& text) { return name + text; };
  const std::int64_t size = tensor.dims[3];
  const int step = 16 / size_of(tensor.type);
  const std::string multiple = "; it must be a multiple of " + to_string(step);
  if (size % step != 0 || size > widest || size == 0) {
    return reason(" has head size " + to_string(size) + multiple + " up to " + to_string(widest));
  }
  if (std::ranges::count(tensor.dims, 0) > 0) return std::nullopt;
  if (tensor.strides[3] != 1) {
    return reason(" has last stride " + to_string(tensor.strides[3]) + "; it must be 1");
  }
  for (int dim = tensor.ragged ? 1 : 0; dim < 3; ++dim) {
    const int most_bits = dim == 2 ? 31 : 38;
    if (tensor.strides[dim] % step != 0 || tensor.strides[dim] >> most_bits != 0) {
      return reason(" has stride " + to_string(tensor.strides[dim]) + " in dim " + to_string(dim) +
                    multiple + " below 2^" + to_string(most_bits));
    }
  }
  return std::nullopt;
}

// Tiles are counted in 32 bits. A ragged batch has far fewer than its dims suggest.
std::optional<std::string> decline_tile_count(const char* name,
                                              const graph::AttentionProblem& problem,
                                              const graph::SequenceOperand& result) {
  const std::int64_t tiles_per_head = result.ragged ? 1 : result.dims[2] / 64 + 1;
  if (problem.batch() * problem.heads() <= INT32_MAX / tiles_per_head) return std::nullopt;
  return to_string(problem.batch() * problem.heads()) + " heads in all meet " +
         to_string(result.dims[2]) + " rows of " + name +
         "; split the batch so there are under 2^31 tiles";
}

}  // namespace

std::optional<std::string> decline_policies(const graph::AttentionProblem& problem) {
  if (problem.mask) return "there is a mask plan; it takes a boolean bias instead";
  if (problem.silu_divisor) return "the weights are SiLU; it computes only a softmax";
  return std::nullopt;
}

std::optional<std::string> decline(const graph::AttentionProblem& problem, Device device,
                                   int widest) {
  if (auto reason = decline_device(device)) return reason;
  if (problem.q.type != DataType::kFloat16 && problem.q.type != DataType::kBFloat16) {
    return std::string("q has type ") + name_of(problem.q.type) +
           "; it must be float16 or bfloat16";
  }
  return decline_but_for_type(problem, widest);
}

std::optional<std::string> decline_but_for_type(const graph::AttentionProblem& problem,
                                                int widest) {
  if (widest > 256 || size_of(problem.q.type) == 1) {
    if (auto reason = decline_policies(problem)) return reason;
  }
  return decline_operands(problem, widest);
}

std::optional<std::string> decline_operands(const graph::AttentionProblem& problem, int widest) {
  if (auto reason = decline_layout("q", problem.q, widest)) return reason;
  if (problem.qv) {
    if (widest <= 256) return "qv is given; it is for the engine sm90_wide";
    if (auto reason = decline_layout("qv", *problem.qv, widest)) return reason;
  }
  if (auto reason = decline_layout("k", problem.k, widest)) return reason;
  if (auto reason = decline_layout("v", problem.v, widest)) return reason;
  if (auto reason = decline_layout("output", problem.output, widest)) return reason;

  const std::int64_t extent = std::max(problem.q_extent(), problem.kv_extent());
  if (extent >= attention::kUnbounded / 2) {
    return "a sequence has " + to_string(extent) + " rows; it must have fewer than 2^29";
  }
  if (auto reason = decline_tile_count("q", problem, problem.output)) return reason;
  if (const auto& bias = problem.bias) {
    const std::int64_t stride = std::max(bias->strides[2], bias->strides[3]);
    if (stride > UINT32_MAX / size_of(bias->type)) {
      return "bias has stride " + to_string(stride) +
             " along queries or keys; it must be below 4 GiB";
    }
  }
  const double softcap = problem.softcap.value_or(1);
  if (std::max({std::abs(problem.scale), std::abs(problem.scale) / softcap, softcap}) >
      FLT_MAX / 2) {
    return "scale, softcap or their ratio is too large; each must fit float32";
  }
  return ScoreFunction(problem, ScoreFunction::Pass::kForward).decline();
}

std::optional<std::string> decline_backward(const graph::AttentionBackwardProblem& problem,
                                            Device device, int widest) {
  if (auto reason = decline(problem.forward, device, widest)) return reason;
  return decline_gradients(problem, widest);
}

std::optional<std::string> decline_gradients(const graph::AttentionBackwardProblem& problem,
                                             int widest) {
  if (auto reason = decline_layout("output_gradient", problem.output_gradient, widest))
    return reason;
  if (auto reason = decline_layout("q_gradient", problem.q_gradient, widest)) return reason;
  if (auto reason = decline_layout("k_gradient", problem.k_gradient, widest)) return reason;
  if (auto reason = decline_layout("v_gradient", problem.v_gradient, widest)) return reason;
  if (auto reason = ScoreFunction(problem.forward, ScoreFunction::Pass::kBackward).decline())
    return reason;
  return decline_tile_count("k", problem.forward, problem.k_gradient);
}

}  // namespace treadle::engines::sm90
