// The options of every operation but attention. Each setter names an entry of a generic node.
#pragma once

#include <algorithm>
#include <functional>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "cudnn_frontend/tensor.h"

namespace cudnn_frontend::detail {

template <class Self>
class Attributes {
 public:
  Self& set_name(const std::string& name) {
    node.name = name;
    return self();
  }
  Self& set_compute_data_type(DataType_t type) { return flag("compute_data_type", type); }

  treadle::cudnn::RecordedNode node;

 protected:
  Self& self() { return static_cast<Self&>(*this); }
  Self& input(const std::string& role, const Tensor& tensor) {
    node.inputs[role] = tensor;
    return self();
  }
  /// A result that the caller declares, and passes in.
  Self& output(const char* role, const Tensor& tensor) {
    node.outputs[role] = tensor;
    return self();
  }
  Self& with(const char* name, treadle::cudnn::Attribute value) {
    node.attributes[name] = std::move(value);
    return self();
  }
  Self& integer(const char* name, std::int64_t value) { return with(name, value); }
  Self& number(const char* name, double value) { return with(name, value); }
  /// For a bool or an enumeration whose zero is the default.
  template <class Value>
  Self& flag(const char* name, Value value) {
    node.attributes.erase(name);
    return value == Value{} ? self() : integer(name, static_cast<std::int64_t>(value));
  }
  Self& peer_stats(const std::vector<Tensor>& peers) {
    for (std::size_t i = 0; i < peers.size(); ++i)
      input("peer_stats." + std::to_string(i), peers[i]);
    return self();
  }
};

template <class Self>
class NormAttributes : public Attributes<Self> {
 public:
  Self& set_forward_phase(NormFwdPhase_t phase) { return this->flag("phase", phase); }
  Self& set_epsilon(const Tensor& epsilon) { return this->input("epsilon", epsilon); }
  Self& set_epsilon(float epsilon) {
    return set_epsilon(std::make_shared<graph::Tensor_attributes>(epsilon));
  }
};

template <class Self>
class NormBackwardAttributes : public Attributes<Self> {
 public:
  Self& set_saved_mean_and_inv_variance(const Tensor& mean, const Tensor& inv_variance) {
    this->input("mean", mean);
    return this->input("inv_variance", inv_variance);
  }
};

template <class Self>
class RunningAttributes : public Attributes<Self> {
 public:
  Self& set_previous_running_stats(const Tensor& mean, const Tensor& variance,
                                   const Tensor& momentum) {
    this->input("in_running_mean", mean);
    this->input("in_running_var", variance);
    return this->input("momentum", momentum);
  }
};

template <class Self>
class RopeAttributes : public Attributes<Self> {
 public:
  Self& set_output_scale(float scale) { return this->number("output_scale", scale); }
  /// How many of the last columns are rotated. 0 means all.
  Self& set_rope_dim(std::int64_t width) { return this->flag("rope_dim", width); }
};

template <class Self>
class ConvolutionAttributes : public Attributes<Self> {
 public:
  using List = std::vector<std::int64_t>;
  Self& set_padding(const List& padding) {
    return set_pre_padding(padding).set_post_padding(padding);
  }
  Self& set_pre_padding(const List& padding) { return this->with("pre_padding", padding); }
  Self& set_post_padding(const List& padding) { return this->with("post_padding", padding); }
  Self& set_stride(const List& stride) { return this->with("stride", stride); }
  Self& set_dilation(const List& dilation) { return this->with("dilation", dilation); }
  Self& set_convolution_mode(ConvolutionMode_t mode) { return this->flag("mode", mode); }
};

}  // namespace cudnn_frontend::detail

namespace cudnn_frontend::graph {

class Pointwise_attributes : public detail::Attributes<Pointwise_attributes> {
 public:
  Pointwise_attributes& set_mode(PointwiseMode_t mode) {
    mode_ = mode;
    return *this;
  }
  auto& set_axis(std::int64_t axis) { return integer("axis", axis); }
  auto& set_relu_lower_clip_slope(float slope) { return number("negative_slope", slope); }
  auto& set_relu_lower_clip(float bound) { return number("lower_clip", bound); }
  auto& set_relu_upper_clip(float bound) { return number("upper_clip", bound); }
  auto& set_swish_beta(float beta) { return number("swish_beta", beta); }
  auto& set_elu_alpha(float alpha) { return number("elu_alpha", alpha); }
  auto& set_softplus_beta(float beta) { return number("softplus_beta", beta); }
  [[nodiscard]] PointwiseMode_t get_mode() const { return mode_; }

  [[nodiscard]] const char* operation() const {
#define TREADLE_CUDNN_CASE(enumerator, name) \
  case PointwiseMode_t::enumerator:          \
    return #name;
    switch (mode_) { TREADLE_CUDNN_POINTWISE_MODES(TREADLE_CUDNN_CASE) }
#undef TREADLE_CUDNN_CASE
    return "pointwise";
  }

 private:
  PointwiseMode_t mode_ = PointwiseMode_t::NOT_SET;
};

class Reduction_attributes : public detail::Attributes<Reduction_attributes> {
 public:
  auto& set_mode(ReductionMode_t mode) { return flag("mode", mode); }
  /// Treadle's reductions always are.
  auto& set_is_deterministic(bool /*on*/) { return *this; }
  auto& set_group_offset(const detail::Tensor& offset) { return input("group_offset", offset); }
};

class Reshape_attributes : public detail::Attributes<Reshape_attributes> {
 public:
  auto& set_dim(const std::vector<std::int64_t>& dims) { return with("dim", dims); }
  auto& set_stride(const std::vector<std::int64_t>& strides) { return with("stride", strides); }
  auto& set_reshape_mode(ReshapeMode_t mode) {
    return flag("logical", mode == ReshapeMode_t::LOGICAL);
  }
};

class Slice_attributes : public detail::Attributes<Slice_attributes> {
 public:
  auto& set_slices(const std::vector<std::pair<std::int64_t, std::int64_t>>& slices) {
    std::vector<std::int64_t> starts;
    std::vector<std::int64_t> stops;
    for (const auto& [start, stop] : slices) {
      starts.push_back(start);
      stops.push_back(stop);
    }
    return with("starts", starts).with("stops", stops);
  }
  auto& set_strides(const std::vector<std::int64_t>& steps) { return with("steps", steps); }
};

class Transpose_attributes : public detail::Attributes<Transpose_attributes> {
 public:
  auto& set_permutation(const std::vector<std::int64_t>& axes) { return with("permutation", axes); }
};

class Concatenate_attributes : public detail::Attributes<Concatenate_attributes> {
 public:
  auto& set_axis(std::int64_t axis) { return integer("axis", axis); }
  auto& set_in_place_index(std::int64_t index) { return integer("in_place_index", index); }
};

class RoPE_attributes : public detail::RopeAttributes<RoPE_attributes> {};
class RoPE_backward_attributes : public detail::RopeAttributes<RoPE_backward_attributes> {};

class Rng_attributes : public detail::Attributes<Rng_attributes> {
 public:
  auto& set_dim(const std::vector<std::int64_t>& dims) { return with("dim", dims); }
  auto& set_stride(const std::vector<std::int64_t>& strides) { return with("stride", strides); }
  auto& set_distribution(RngDistribution_t kind) { return flag("distribution", kind); }
  auto& set_bernoulli_probability(double of_one) { return number("probability", of_one); }
  /// For a node that is given no tensor of the seed.
  auto& set_seed(std::int64_t seed) {
    input("offset", std::make_shared<Tensor_attributes>(std::int64_t{0}));
    return input("seed", std::make_shared<Tensor_attributes>(seed));
  }
};

class Layernorm_attributes : public detail::NormAttributes<Layernorm_attributes> {};
class AdaLayernorm_attributes : public detail::NormAttributes<AdaLayernorm_attributes> {};
class Instancenorm_attributes : public detail::NormAttributes<Instancenorm_attributes> {};
class Rmsnorm_attributes : public detail::NormAttributes<Rmsnorm_attributes> {
 public:
  auto& set_bias(const detail::Tensor& bias) { return input("bias", bias); }
};
class Batchnorm_attributes : public detail::RunningAttributes<Batchnorm_attributes> {
 public:
  auto& set_epsilon(const detail::Tensor& epsilon) { return input("epsilon", epsilon); }
  auto& set_peer_stats(const std::vector<detail::Tensor>& peers) { return peer_stats(peers); }
};
class BN_finalize_attributes : public detail::RunningAttributes<BN_finalize_attributes> {};
class Batchnorm_inference_attributes : public detail::Attributes<Batchnorm_inference_attributes> {};
class DBN_weight_attributes : public detail::Attributes<DBN_weight_attributes> {};
class Genstats_attributes : public detail::Attributes<Genstats_attributes> {};

class Layernorm_backward_attributes
    : public detail::NormBackwardAttributes<Layernorm_backward_attributes> {};
class AdaLayernorm_backward_attributes
    : public detail::NormBackwardAttributes<AdaLayernorm_backward_attributes> {};
class Instancenorm_backward_attributes
    : public detail::NormBackwardAttributes<Instancenorm_backward_attributes> {};
class Batchnorm_backward_attributes
    : public detail::NormBackwardAttributes<Batchnorm_backward_attributes> {
 public:
  auto& set_peer_stats(const std::vector<detail::Tensor>& peers) { return peer_stats(peers); }
};
class Rmsnorm_backward_attributes : public detail::Attributes<Rmsnorm_backward_attributes> {
 public:
  auto& has_dbias(bool on) { return flag("has_dbias", on); }
};

class Matmul_attributes : public detail::Attributes<Matmul_attributes> {
 public:
  auto& set_padding(double value) { return number("padding", value); }
  auto& set_m_override(const detail::Tensor& rows) { return input("m_override", rows); }
  auto& set_n_override(const detail::Tensor& columns) { return input("n_override", columns); }
  auto& set_k_override(const detail::Tensor& depth) { return input("k_override", depth); }
};

class Block_scale_quantize_attributes : public detail::Attributes<Block_scale_quantize_attributes> {
 public:
  auto& set_block_size(std::int32_t size) { return integer("block_size", size); }
  auto& set_axis(std::int64_t axis) { return integer("axis", axis); }
  auto& set_transpose(bool on) { return flag("transpose", on); }
};
class Block_scale_dequantize_attributes
    : public detail::Attributes<Block_scale_dequantize_attributes> {
 public:
  auto& set_block_size(const std::vector<std::int32_t>& sizes) {
    return with("block_size", treadle::cudnn::Dims(sizes.begin(), sizes.end()));
  }
  auto& set_block_size(const std::int32_t* sizes, std::int32_t count = 1) {
    for (std::int32_t place = 0; place < count; ++place) set_block_size(sizes[place], place);
    return *this;
  }
  /// Earlier places that are not set hold 1.
  Block_scale_dequantize_attributes& set_block_size(std::int32_t size, std::int32_t place = 0) {
    if (place < 0) return *this;
    using treadle::cudnn::Dims;
    auto& sizes = std::get<Dims>(node.attributes.try_emplace("block_size", Dims()).first->second);
    sizes.resize(std::max(sizes.size(), static_cast<std::size_t>(place) + 1), 1);
    sizes[place] = size;
    return *this;
  }
  [[nodiscard]] bool get_is_negative_scale() const {
    return node.attributes.count("is_negative_scale") > 0;
  }
  auto& set_is_negative_scale(bool on) { return flag("is_negative_scale", on); }
};
class Moe_grouped_matmul_attributes : public detail::Attributes<Moe_grouped_matmul_attributes> {
 public:
  auto& set_mode(MoeGroupedMatmulMode_t mode) { return flag("mode", mode); }
  auto& set_top_k(std::int32_t count) { return integer("top_k", count); }
};
class Moe_grouped_matmul_bwd_attributes
    : public detail::Attributes<Moe_grouped_matmul_bwd_attributes> {};

class Resample_attributes : public detail::Attributes<Resample_attributes> {
 public:
  using List = std::vector<std::int64_t>;
  Resample_attributes& set_resampling_mode(ResampleMode_t mode) { return flag("mode", mode); }
  Resample_attributes& set_padding_mode(PaddingMode_t mode) { return flag("padding_mode", mode); }
  Resample_attributes& set_window(const List& window) { return with("window", window); }
  Resample_attributes& set_stride(const List& stride) { return with("stride", stride); }
  Resample_attributes& set_pre_padding(const List& padding) { return with("pre_padding", padding); }
  Resample_attributes& set_post_padding(const List& padding) {
    return with("post_padding", padding);
  }
  Resample_attributes& set_generate_index(bool value) {
    generates_index = value;
    return *this;
  }
  Resample_attributes& set_is_inference(bool value) { return set_generate_index(!value); }

  bool generates_index = false;
};

class Conv_fprop_attributes : public detail::ConvolutionAttributes<Conv_fprop_attributes> {};
class Conv_dgrad_attributes : public detail::ConvolutionAttributes<Conv_dgrad_attributes> {};
class Conv_wgrad_attributes : public detail::ConvolutionAttributes<Conv_wgrad_attributes> {};

}  // namespace cudnn_frontend::graph
