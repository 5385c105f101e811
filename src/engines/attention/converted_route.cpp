#include "engines/attention/converted_route.h"

#include <algorithm>
#include <limits>
#include <numeric>
#include <utility>

#include "graph/attention_backward_node.h"
#include "graph/attention_node.h"
#include "support/text.h"

namespace treadle::engines {
namespace {

using attention::Transform;
using graph::AttentionBackwardProblem;
using graph::AttentionProblem;
using graph::Operand;
using graph::SequenceOperand;
using std::int64_t;

/// Removes an operand from the inner problem, and gives it to a conversion.
template <class Value>
std::optional<Value> take(std::optional<Value>& operand) {
  return std::exchange(operand, std::nullopt);
}

bool has_packed_queries(const AttentionProblem& problem) {
  return problem.q.ragged || problem.output.ragged || (problem.lse && problem.lse->ragged);
}

class Router {
 public:
  Router(AttentionBackwardProblem given, const std::vector<graph::OperandUse>& uses, Device device)
      : wide_(device.kind == Device::Kind::kCpu ? DataType::kFloat32 : DataType::kBFloat16) {
    route_.given = std::move(given);
    for (const graph::OperandUse& use : uses)
      route_.first_id = std::max(route_.first_id, use.operand->id + 1);
  }

  Route forward(bool widens_cache) && {
    AttentionProblem inner = given();
    measure_lengths(inner, has_packed_queries(inner), false);
    if (inner.simulates_nvfp4) {
      round_arguments(inner);
      if (!inner.lse) inner.lse = row_values();
      // The second pass reads LSE, in whose place one of its terms may end up.
      AttentionProblem& first = route_.forwards.emplace_back(inner);
      first.row_max = first.row_sum = std::nullopt;
      inner.weight_rounding = DataType::kFloat4E2M1;
    } else {
      convert_float8_forward(inner, widens_cache);
    }
    route_.forwards.push_back(std::move(inner));
    return std::move(route_);
  }

  Route backward() && {
    AttentionBackwardProblem inner = route_.given;
    AttentionProblem& forward = inner.forward;
    measure_lengths(forward,
                    has_packed_queries(forward) || inner.output_gradient.ragged ||
                        inner.q_gradient.ragged ||
                        (inner.lse_gradient && inner.lse_gradient->ragged),
                    inner.k_gradient.ragged || inner.v_gradient.ragged);
    if (forward.simulates_nvfp4) {
      // The softmax's derivative needs O as it is without the rounding of the weights.
      round_arguments(forward);
      forward.output = copy_of(forward.output, forward.output.type, forward.q_extent());
      route_.forwards.push_back(forward);
      route_.forwards.back().lse.reset();
      forward.weight_rounding = DataType::kFloat4E2M1;
    } else {
      convert_float8_backward(inner);
    }
    route_.backward = std::move(inner);
    return std::move(route_);
  }

 private:
  [[nodiscard]] const AttentionProblem& given() const { return route_.given.forward; }

  Operand allocate(DataType type, std::vector<int64_t> dims, std::vector<int64_t> strides,
                   int64_t elements) {
    const int id = route_.first_id + static_cast<int>(route_.offsets.size());
    route_.offsets.push_back(route_.bytes);
    route_.bytes += tile::round_up<std::size_t>(elements * size_of(type), 256);
    return {id, type, std::move(dims), std::move(strides)};
  }

  Operand allocate_dense(DataType type, std::vector<int64_t> dims) {
    // The dims of packed and paged tensors are not bounded by any memory.
    if (std::accumulate(dims.begin(), dims.end(), 1.0, [](double all, int64_t dim) {
          return all * static_cast<double>(std::max<int64_t>(dim, 1));
        }) > 0x1p46) {
      throw Unsupported(support::concat("a converted copy with dims ", dims,
                                        " is too large; give total_rows or max_kv_length"));
    }
    std::vector<int64_t> strides(dims.size());
    int64_t elements = 1;
    for (std::size_t dim = dims.size(); dim-- > 0; elements *= dims[dim]) {
      strides[dim] = dims[dim] == 1 ? 0 : elements;
    }
    return allocate(type, std::move(dims), std::move(strides), elements);
  }

  /// A packed buffer of known size keeps its layout. Anything else becomes dense.
  SequenceOperand copy_of(const SequenceOperand& model, DataType type, int64_t extent) {
    const auto& [id, model_type, dims, strides] = static_cast<const Operand&>(model);
    if (!model.ragged || !model.ragged->total_rows) {
      return {allocate_dense(type, {given().batch(), dims[1], extent, dims[3]}), {}};
    }
    const int64_t elements = *model.ragged->total_rows * strides[2] + (dims[1] - 1) * strides[1] +
                             (dims[3] - 1) * strides[3] + 1;
    return {allocate(type, dims, strides, elements), model.ragged};
  }

  /// Like LSE. It is packed if the output shows how.
  SequenceOperand row_values() {
    const SequenceOperand& output = given().output;
    const int64_t heads = given().heads();
    std::vector dims = {given().batch(), heads, given().q_extent()};
    auto ragged = output.ragged;
    if (!ragged || !ragged->total_rows || ragged->multiplier != output.strides[2]) {
      return {allocate_dense(DataType::kFloat32, std::move(dims)), {}};
    }
    ragged->multiplier = heads;
    return {
        allocate(DataType::kFloat32, std::move(dims), {0, 1, heads}, *ragged->total_rows * heads),
        ragged};
  }

  void measure_lengths(AttentionProblem& inner, bool packs_queries, bool packs_key_gradients) {
    if (inner.q_lengths || packs_queries) {
      inner.q_lengths = route_.q_lengths = allocate_dense(DataType::kInt32, {inner.batch()});
    }
    if (inner.kv_lengths || inner.k.ragged || inner.v.ragged || packs_key_gradients) {
      inner.kv_lengths = route_.kv_lengths = allocate_dense(DataType::kInt32, {inner.batch()});
    }
  }

  Conversion& replace_input(SequenceOperand& input, std::string_view role, DataType type,
                            bool has_key_rows) {
    Conversion& conversion = route_.before.emplace_back(
        Conversion{.role = role, .from = input, .has_key_rows = has_key_rows});
    input = copy_of(input, type, has_key_rows ? given().kv_extent() : given().q_extent());
    conversion.to = input;
    return conversion;
  }

  void widen(SequenceOperand& input, std::string_view role, bool has_key_rows,
             std::optional<Operand> descale, std::optional<graph::BlockScaleOperand> scales = {}) {
    if (input.type == wide_ && !descale) return;
    Conversion& conversion = replace_input(input, role, wide_, has_key_rows);
    conversion.factors.push_back(std::move(descale));
    if (!scales) return;
    conversion.transform =
        scales->along_sequence ? Transform::kScaleRowBlocks : Transform::kScaleColumnBlocks;
    conversion.block_scales = std::move(scales);
  }

  /// Of a pool, only the rows that each sequence uses are gathered.
  void widen_cache(AttentionProblem& inner) {
    widen(inner.k, "k", true, take(inner.k_descale), take(inner.k_block_scales));
    widen(inner.v, "v", true, take(inner.v_descale), take(inner.v_block_scales));
    inner.paged_extent.reset();
  }

  /// Q's descale joins K's where it can, so that Q is widened exactly.
  void keep_cache(AttentionProblem& inner) {
    const int64_t heads = inner.k.dims[1];
    if (inner.q_descale && heads % inner.q_descale->dims[1] == 0) {
      inner.k_descale = route_.score_descales =
          allocate_dense(DataType::kFloat32, {inner.batch(), heads});
      inner.q_descale.reset();
    }
    // With nothing multiplied in or out, float16 has the range.
    const bool is_scaled =
        inner.q_descale || inner.weight_scale || inner.weight_descale || inner.output_scale;
    if (wide_ == DataType::kBFloat16 && inner.output.type == DataType::kFloat16 && !is_scaled) {
      wide_ = DataType::kFloat16;
    }
  }

  void round_arguments(AttentionProblem& inner) {
    const DataType type = inner.q.type;
    replace_input(inner.q, "q", type, false).transform = Transform::kRoundToNvfp4;
    replace_input(inner.k, "k", type, true).transform = Transform::kRoundToNvfp4;
    replace_input(inner.v, "v", type, true).transform = Transform::kRoundToNvfp4;
    inner.simulates_nvfp4 = false;
  }

  /// Completes `conversion`. A result that needs none is written where the caller wants it.
  void narrow(SequenceOperand& result, Conversion conversion) {
    std::erase_if(conversion.factors, [](const auto& factor) { return !factor; });
    if (result.type != wide_ || !conversion.factors.empty() || conversion.scale) {
      conversion.to = result;
      conversion.padding = 0;
      result = copy_of(result, wide_, result.dims[2]);
    }
    conversion.from = result;
    if (conversion.amax) route_.amaxes.push_back(*conversion.amax);
    if (conversion.to || conversion.amax) route_.after.push_back(std::move(conversion));
  }

  /// A row's largest weight is the reciprocal of its sum. That must lie as LSE does, so all of the
  /// row values pass through the workspace.
  void measure_weights(AttentionProblem& inner) {
    const auto pass_through = [&](std::optional<SequenceOperand>& values, std::string_view role,
                                  float padding) {
      const auto wanted = std::exchange(values, row_values());
      if (wanted)
        route_.after.push_back({.role = role, .from = *values, .to = wanted, .padding = padding});
    };
    constexpr float kInfinity = std::numeric_limits<float>::infinity();
    pass_through(inner.lse, "lse", -kInfinity);
    if (inner.row_max) pass_through(inner.row_max, "the row maximum", -kInfinity);
    pass_through(inner.row_sum, "the row sum", 0);
    const double kept = inner.dropout ? 1 - inner.dropout->probability : 1;
    route_.amaxes.push_back(*inner.weights_amax);
    route_.after.push_back({.role = "weights",
                            .from = *inner.row_sum,
                            .transform = Transform::kReciprocal,
                            .constant = static_cast<float>(1 / kept),
                            .amax = take(inner.weights_amax)});
  }

  void convert_float8_forward(AttentionProblem& inner, bool widens_cache) {
    std::optional<Operand> k_descale;
    std::optional<Operand> v_descale;
    if (widens_cache) {
      // Sequences may share packed rows and differ in their descales, so Q and O take those.
      if (inner.k.ragged) k_descale = take(inner.k_descale);
      if (inner.v.ragged) v_descale = take(inner.v_descale);
      widen_cache(inner);
    } else {
      keep_cache(inner);
    }
    widen(inner.q, "q", false, take(inner.q_descale), take(inner.q_block_scales));
    route_.before.back().factors.push_back(k_descale);
    narrow(inner.output,
           {.role = "output",
            .from = {},
            .factors = {take(inner.weight_scale), take(inner.weight_descale), v_descale},
            .amax = take(inner.output_amax),
            .scale = take(inner.output_scale)});
    if (inner.weights_amax) measure_weights(inner);
  }

  void convert_float8_backward(AttentionBackwardProblem& inner) {
    AttentionProblem& forward = inner.forward;
    if (forward.weight_scale) forward.weight_rounding = forward.q.type;
    if (inner.score_gradient_scale) {
      const DataType arriving = inner.output_gradient.type;
      inner.score_gradient_rounding = graph::is_float8(arriving) ? arriving : forward.q.type;
    }
    if (inner.score_gradient_amax) route_.amaxes.push_back(*inner.score_gradient_amax);

    widen(forward.q, "q", false, take(forward.q_descale), take(forward.q_block_scales));
    widen_cache(forward);
    widen(forward.output, "output", false, take(inner.output_descale));
    widen(inner.output_gradient, "output_gradient", false, take(inner.output_gradient_descale));

    const auto descale = take(inner.score_gradient_descale);
    narrow(inner.q_gradient, {.role = "q_gradient",
                              .from = {},
                              .factors = {descale},
                              .amax = take(inner.q_gradient_amax),
                              .scale = take(inner.q_gradient_scale)});
    narrow(inner.k_gradient, {.role = "k_gradient",
                              .from = {},
                              .has_key_rows = true,
                              .factors = {descale},
                              .amax = take(inner.k_gradient_amax),
                              .scale = take(inner.k_gradient_scale)});
    narrow(inner.v_gradient, {.role = "v_gradient",
                              .from = {},
                              .has_key_rows = true,
                              .factors = {take(forward.weight_descale)},
                              .amax = take(inner.v_gradient_amax),
                              .scale = take(inner.v_gradient_scale)});
  }

  Route route_;
  /// The type in which the inner passes run.
  DataType wide_;
};

}  // namespace

Route route_for(const AttentionProblem& problem, Device device, bool widens_cache) {
  AttentionBackwardProblem given;
  given.forward = problem;
  return Router(std::move(given), operands_of(problem), device).forward(widens_cache);
}

Route route_for(const AttentionBackwardProblem& problem, Device device) {
  return Router(problem, operands_of(problem), device).backward();
}

}  // namespace treadle::engines
