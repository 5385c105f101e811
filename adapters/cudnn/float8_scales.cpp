#include "float8_scales.h"

#include <algorithm>

namespace treadle::cudnn {
namespace {

using enum DataType;

bool has_tensor_scales(const Lowering& lowering) {
  return lowering.operation().starts_with("sdpa_fp8");
}
bool has_block_scales(const Lowering& lowering) {
  return lowering.operation().starts_with("sdpa_mxfp8");
}
bool is_float8(DataType type) { return type == kFloat8E4M3 || type == kFloat8E5M2; }

std::optional<Tensor> read_scale(Lowering& lowering, const char* role) {
  return lowering.read(lowering.optional_input(role));
}

/// The type in which attention gives these results. Any other is cast from bfloat16.
DataType result_type(Lowering& lowering, std::initializer_list<const char*> roles) {
  std::optional<DataType> common;
  for (const char* role : roles) {
    const auto index = lowering.optional_output(role);
    if (!index) continue;
    const DataType type = lowering.declared_type(*index);
    if (type != common.value_or(type) || (type != kFloat16 && !is_float8(type))) return kBFloat16;
    common = type;
  }
  return common.value_or(kBFloat16);
}

/// F8_128x4 tiles follow from the values' dims, since callers declare the scales with or without
/// their padding. Only a padded declaration has strides between the matrices that can be followed.
BlockScales read_block_scales(Lowering& lowering, const std::string& of, bool along_sequence) {
  const Index index = lowering.input("descale_" + of);
  const TensorEntry& scales = lowering.entry(index);
  if (scales.reordering != fe::TensorReordering_t::F8_128x4 || scales.is_virtual) {
    return {lowering.read_stored(index), along_sequence};
  }
  const Dims& values = lowering.entry(lowering.input(of)).dims;
  const std::int64_t down = (values[2] + 127) / 128;
  const std::int64_t across = (values[3] + 127) / 128;
  constexpr std::int64_t kTile = 512;
  const std::int64_t matrix = element_count({down, across, kTile});
  Dims strides = {element_count({values[1], matrix}), matrix,
                  along_sequence ? kTile : across * kTile, along_sequence ? down * kTile : kTile,
                  1};
  const Dims& dims = scales.dims;
  if (dims.size() != 4 || scales.strides.size() != 4 || dims[0] != values[0] ||
      dims[1] != values[1]) {
    support::refuse(label_of(scales), " has dims ", dims,
                    "; it needs four, with the batch and the ", "heads of its values' ", values);
  }
  if (along_sequence && across > 1 && scales.strides[3] == 1) {
    // Transformer Engine tiles all heads as one matrix, so each 128 columns span the whole batch.
    strides = {values[1] * down * kTile, down * kTile, kTile,
               element_count({values[0], values[1], down, kTile}), 1};
  } else if (element_count({dims[2], dims[3]}) >= matrix)
    std::copy_n(scales.strides.begin(), 2, strides.begin());
  TensorSpec tiles = {
      lowering.stored_type(index), {values[0], values[1], down, across, kTile}, std::move(strides)};
  return {lowering.read_as(index, std::move(tiles)), along_sequence};
}

void define_amax(Lowering& lowering, const char* role, Tensor amax) {
  const auto index = lowering.optional_output(role);
  if (!index) return;
  TensorEntry& entry = lowering.entry(*index);
  if (entry.type == fe::DataType_t::NOT_SET) entry.type = fe::DataType_t::FLOAT;
  lowering.define(*index, {amax, kFloat32, {1, 1, 1, 1}, {1, 1, 1, 1}});
}

}  // namespace

void read_float8_scales(Lowering& lowering, AttentionOptions& options) {
  const Index q = lowering.input("q");
  const bool is_scaled = has_tensor_scales(lowering) || has_block_scales(lowering);
  if (is_float8(lowering.held_type(q)) != is_scaled) {
    decline(label_of(lowering.entry(q)), " has type ", name_of(lowering.entry(q).type),
            "; FP8 is for sdpa_fp8 and sdpa_mxfp8, which take nothing else");
  }
  if (!is_scaled) return;
  if (lowering.optional_input("dropout_mask"))
    decline("in FP8, dropout needs a probability, a seed and an offset");
  const bool is_forward = !lowering.operation().ends_with("_backward");
  if (is_forward) options.output_type = result_type(lowering, {"O"});
  if (has_block_scales(lowering)) {
    options.q_block_scales = read_block_scales(lowering, "q", false);
    options.k_block_scales = read_block_scales(lowering, "k", false);
    options.v_block_scales = read_block_scales(lowering, "v", is_forward);
    if (is_forward) return;
    // cuDNN rounds the weights under this fixed scale before they meet dO.
    constexpr double kWeightScale = 256;
    options.weight_scale = lowering.cast(lowering.graph().constant(kWeightScale), kFloat32);
    options.weight_descale = lowering.cast(lowering.graph().constant(1 / kWeightScale), kFloat32);
    return;
  }
  options.q_descale = read_scale(lowering, "descale_q");
  options.k_descale = read_scale(lowering, "descale_k");
  options.v_descale = read_scale(lowering, "descale_v");
  options.weight_scale = read_scale(lowering, "scale_s");
  options.weight_descale = read_scale(lowering, "descale_s");
  if (is_forward) options.output_scale = read_scale(lowering, "scale_o");
}

void read_float8_scales(Lowering& lowering, AttentionBackwardInputs& inputs) {
  if (has_block_scales(lowering)) {
    // Products in 16 bits need one copy of each tensor, and dO is there in 16 bits.
    for (const char* role : {"q_T", "k_T", "dO_fp8", "dO_T", "descale_q_T", "descale_k_T",
                             "descale_dO", "descale_dO_T"}) {
      lowering.optional_input(role);
    }
  } else if (has_tensor_scales(lowering)) {
    inputs.output_descale = read_scale(lowering, "descale_o");
    inputs.output_gradient_descale = read_scale(lowering, "descale_dO");
    inputs.score_gradient_scale = read_scale(lowering, "scale_dP");
    inputs.score_gradient_descale = read_scale(lowering, "descale_dP");
    inputs.q_gradient_scale = read_scale(lowering, "scale_dQ");
    inputs.k_gradient_scale = read_scale(lowering, "scale_dK");
    inputs.v_gradient_scale = read_scale(lowering, "scale_dV");
  } else {
    return;
  }
  inputs.gradient_type = result_type(lowering, {"dQ", "dK", "dV"});
}

void define_amaxes(Lowering& lowering, const AttentionResult& result) {
  const AttentionAmax amax = lowering.graph().attention_amax(result);
  define_amax(lowering, "Amax_O", amax.output);
  define_amax(lowering, "Amax_S", amax.weights);
}

void define_amaxes(Lowering& lowering, const AttentionGradients& gradients) {
  const GradientAmax amax = lowering.graph().gradient_amax(gradients);
  define_amax(lowering, "Amax_dQ", amax.q);
  define_amax(lowering, "Amax_dK", amax.k);
  define_amax(lowering, "Amax_dV", amax.v);
  define_amax(lowering, "Amax_dP", amax.scores);
}

}  // namespace treadle::cudnn
