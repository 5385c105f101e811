#include "graph/attention_precision.h"

#include <algorithm>
#include <array>

#include "graph/results.h"
#include "support/text.h"
#include "tile/scalars.h"

namespace treadle::graph {
namespace {

using std::int64_t;
using support::refuse;
using Backward = AttentionBackwardProblem;
using Inputs = AttentionBackwardInputs;

/// One float32: its name, where the caller gives it, and where an engine finds it.
template <class Given, class Problem>
struct ScalarField {
  std::string_view role;
  Given given;
  std::optional<Operand> Problem::*operand;
};

using ForwardScale = ScalarField<std::optional<Tensor> AttentionOptions::*, AttentionProblem>;
constexpr std::array<ForwardScale, 2> kWeightScales = {
    {{"weight_scale", &AttentionOptions::weight_scale, &AttentionProblem::weight_scale},
     {"weight_descale", &AttentionOptions::weight_descale, &AttentionProblem::weight_descale}}};
constexpr std::array<ForwardScale, 1> kOutputScales = {
    {{"output_scale", &AttentionOptions::output_scale, &AttentionProblem::output_scale}}};
constexpr std::array<ScalarField<Tensor AttentionAmax::*, AttentionProblem>, 2> kOutputAmaxes = {
    {{"output_amax", &AttentionAmax::output, &AttentionProblem::output_amax},
     {"weights_amax", &AttentionAmax::weights, &AttentionProblem::weights_amax}}};

constexpr std::array<ScalarField<std::optional<Tensor> Inputs::*, Backward>, 7> kGradientScales = {
    {{"output_descale", &Inputs::output_descale, &Backward::output_descale},
     {"output_gradient_descale", &Inputs::output_gradient_descale,
      &Backward::output_gradient_descale},
     {"score_gradient_scale", &Inputs::score_gradient_scale, &Backward::score_gradient_scale},
     {"score_gradient_descale", &Inputs::score_gradient_descale, &Backward::score_gradient_descale},
     {"q_gradient_scale", &Inputs::q_gradient_scale, &Backward::q_gradient_scale},
     {"k_gradient_scale", &Inputs::k_gradient_scale, &Backward::k_gradient_scale},
     {"v_gradient_scale", &Inputs::v_gradient_scale, &Backward::v_gradient_scale}}};
constexpr std::array<ScalarField<Tensor GradientAmax::*, Backward>, 4> kGradientAmaxes = {
    {{"q_gradient_amax", &GradientAmax::q, &Backward::q_gradient_amax},
     {"k_gradient_amax", &GradientAmax::k, &Backward::k_gradient_amax},
     {"v_gradient_amax", &GradientAmax::v, &Backward::v_gradient_amax},
     {"score_gradient_amax", &GradientAmax::scores, &Backward::score_gradient_amax}}};

struct BlockScaleField {
  std::string_view role;
  std::optional<BlockScales> AttentionOptions::*given;
  std::optional<BlockScaleOperand> AttentionProblem::*operand;
  SequenceOperand AttentionProblem::*values;
};

constexpr std::array<BlockScaleField, 3> kBlockScales = {
    {{"q_block_scales", &AttentionOptions::q_block_scales, &AttentionProblem::q_block_scales,
      &AttentionProblem::q},
     {"k_block_scales", &AttentionOptions::k_block_scales, &AttentionProblem::k_block_scales,
      &AttentionProblem::k},
     {"v_block_scales", &AttentionOptions::v_block_scales, &AttentionProblem::v_block_scales,
      &AttentionProblem::v}}};

constexpr std::string_view kQDescale = "q_descale";

bool is_half(DataType type) { return type == DataType::kFloat16 || type == DataType::kBFloat16; }

void require_float8_q(const Label& label, const AttentionProblem& problem) {
  if (!is_float8(problem.q.type)) {
    refuse(label, " is given but q has type ", name_of(problem.q.type),
           "; it is for float8_e4m3fn and float8_e5m2");
  }
}

Operand scale_operand(const Argument& scale, DataType type, const AttentionProblem& problem) {
  require_float8_q(scale.label, problem);
  if (scale.spec.type != type) {
    refuse(scale.label, " has type ", name_of(scale.spec.type), "; it must be ", name_of(type));
  }
  return dense_operand(scale);
}

Operand one_float(const Argument& scalar, const AttentionProblem& problem) {
  const Operand operand = scale_operand(scalar, DataType::kFloat32, problem);
  if (std::ranges::count(operand.dims, 1) != std::ssize(operand.dims)) {
    refuse(scalar.label, " has dims ", operand.dims, "; it needs one element");
  }
  return {operand.id, operand.type, {1}, {0}};
}

template <class Fields, class Given, class Problem>
void resolve_scales(TensorTable& tensors, const Fields& fields, const Given& given,
                    Problem& problem) {
  for (const auto& field : fields) {
    if (const auto tensor = given.*field.given) {
      problem.*field.operand =
          one_float(argument_of(tensors, *tensor, field.role), forward_of(problem));
    }
  }
}

template <class Fields, class Amax, class Problem>
void infer_amaxes(TensorTable& tensors, const Fields& fields, const Amax& amax, Problem& problem) {
  constexpr std::array kOrder = {0, 1, 2, 3};
  for (const auto& field : fields) {
    const Tensor tensor = amax.*field.given;
    const Argument result = describe_result(tensors, tensor, field.role, DataType::kFloat32,
                                            {1, 1, 1, 1}, tensors[tensor.id].layout, kOrder);
    if (tensors[tensor.id].is_needed())
      problem.*field.operand = one_float(result, forward_of(problem));
  }
}

template <class Fields, class Problem>
void add_field_uses(std::vector<OperandUse>& uses, const Fields& fields, const Problem& problem) {
  for (const auto& field : fields) {
    if (const auto& operand = problem.*field.operand) uses.push_back({field.role, &*operand});
  }
}

Operand q_descale_operand(const Argument& descale, const AttentionProblem& problem) {
  Operand operand = scale_operand(descale, DataType::kFloat32, problem);
  pad_to_rank(operand, 2);
  if (!trim_to_rank(operand, 2) || (operand.dims[0] != 1 && operand.dims[0] != problem.batch()) ||
      operand.dims[1] == 0 || problem.heads() % operand.dims[1] != 0) {
    refuse(descale.label, " has dims ", descale.spec.dims,
           "; it needs one element, or dims (H) or (", problem.batch(),
           ", H), where H divides q's ", problem.heads(), " heads");
  }
  return operand;
}

BlockScaleOperand block_scale_operand(const Argument& scales, bool along_sequence,
                                      const SequenceOperand& values,
                                      const AttentionProblem& problem) {
  Operand operand = scale_operand(scales, DataType::kFloat8E8M0, problem);
  if (values.ragged || values.page_table) {
    throw Unsupported(support::concat(scales.label,
                                      " is given for a ragged or paged tensor; block ",
                                      "scales need a dense one, which may have lengths"));
  }
  std::vector<int64_t> plain = values.dims;
  int64_t& blocked = plain[along_sequence ? 2 : 3];
  blocked = tile::ceil_div<int64_t>(blocked, 32);
  const std::vector<int64_t> tiled = {plain[0], plain[1],
                                      tile::ceil_div<int64_t>(values.dims[2], 128),
                                      tile::ceil_div<int64_t>(values.dims[3], 128), 512};
  if (operand.dims != plain && (operand.dims != tiled || operand.strides[4] != 1)) {
    refuse(scales.label, " has dims ", operand.dims, "; it needs ", plain, ", or ", tiled,
           " with a last stride of 1 if it is in tiles");
  }
  return {std::move(operand), along_sequence};
}

void check_simulation(const AttentionProblem& problem, bool batch_invariant) {
  if (!is_half(problem.q.type) || problem.k.type != problem.q.type) {
    refuse("simulate_nvfp4 is set but q and k have types ", name_of(problem.q.type), " and ",
           name_of(problem.k.type), "; both must be float16 or bfloat16");
  }
  if (problem.dropout || problem.kv_starts || problem.paged_extent || batch_invariant) {
    throw Unsupported(
        "simulate_nvfp4 does not go with dropout, kv_starts, pages or batch_invariant; leave them "
        "unset");
  }
}

}  // namespace

std::vector<TensorUse> precision_tensors_of(const AttentionOptions& options) {
  std::vector<TensorUse> uses = {{kQDescale, options.q_descale}};
  for (const auto& field : kWeightScales) uses.push_back({field.role, options.*field.given});
  for (const auto& field : kOutputScales) uses.push_back({field.role, options.*field.given});
  for (const auto& field : kBlockScales) {
    if (const auto& given = options.*field.given) uses.push_back({field.role, given->scales});
  }
  return uses;
}

std::vector<TensorUse> precision_tensors_of(const Inputs& inputs) {
  std::vector<TensorUse> uses;
  uses.reserve(kGradientScales.size());
  for (const auto& field : kGradientScales) uses.push_back({field.role, inputs.*field.given});
  return uses;
}

void resolve_precision(TensorTable& tensors, const AttentionOptions& options,
                       AttentionProblem& problem) {
  if (const auto tensor = options.q_descale) {
    problem.q_descale = q_descale_operand(argument_of(tensors, *tensor, kQDescale), problem);
  }
  resolve_scales(tensors, kWeightScales, options, problem);
  for (const auto& field : kBlockScales) {
    if (const auto& given = options.*field.given) {
      problem.*field.operand =
          block_scale_operand(argument_of(tensors, given->scales, field.role),
                              given->along_sequence, problem.*field.values, problem);
    }
  }
  problem.simulates_nvfp4 = options.simulate_nvfp4;
  if (problem.simulates_nvfp4) check_simulation(problem, options.batch_invariant);
}

void resolve_output_scaling(TensorTable& tensors, const AttentionOptions& options,
                            const std::optional<AttentionAmax>& amax, AttentionProblem& problem) {
  resolve_scales(tensors, kOutputScales, options, problem);
  if (amax) infer_amaxes(tensors, kOutputAmaxes, *amax, problem);
}

void resolve_gradient_scaling(TensorTable& tensors, const Inputs& inputs,
                              const std::optional<GradientAmax>& amax, Backward& problem) {
  resolve_scales(tensors, kGradientScales, inputs, problem);
  if (amax) infer_amaxes(tensors, kGradientAmaxes, *amax, problem);
}

DataType narrow_result_type(std::optional<DataType> asked, std::string_view name,
                            const AttentionProblem& problem) {
  if (!is_float8(problem.q.type) && asked.value_or(problem.q.type) == problem.q.type)
    return problem.q.type;
  require_float8_q({name, {}}, problem);
  const DataType type = asked.value_or(DataType::kBFloat16);
  if (!is_half(type) && !is_float8(type)) {
    refuse(name, " is ", name_of(type), "; with an FP8 q it must be float16, bfloat16, ",
           "float8_e4m3fn or float8_e5m2");
  }
  return type;
}

void add_precision_uses(std::vector<OperandUse>& uses, const AttentionProblem& problem) {
  if (problem.q_descale) uses.push_back({kQDescale, &*problem.q_descale});
  add_field_uses(uses, kWeightScales, problem);
  add_field_uses(uses, kOutputScales, problem);
  add_field_uses(uses, kOutputAmaxes, problem);
  add_field_uses(uses, kBlockScales, problem);
}

void add_precision_uses(std::vector<OperandUse>& uses, const Backward& problem) {
  add_field_uses(uses, kGradientScales, problem);
  add_field_uses(uses, kGradientAmaxes, problem);
}

bool needs_conversion(const AttentionProblem& problem) {
  return problem.q_block_scales || problem.k_block_scales || problem.v_block_scales ||
         problem.simulates_nvfp4;
}

}  // namespace treadle::graph
