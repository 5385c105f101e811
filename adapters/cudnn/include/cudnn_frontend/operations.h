// The half of `Graph` that records tensors and operations.
#pragma once

#include <array>
#include <initializer_list>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "cudnn_frontend/attention_attributes.h"
#include "cudnn_frontend/attributes.h"

namespace cudnn_frontend::detail {

/// `Self` is `Graph`, which a score modifier is handed.
template <class Self>
class Operations {
 public:
  using T = const Tensor&;
  template <std::size_t kCount>
  using Results = std::array<Tensor, kCount>;

  Tensor tensor(const graph::Tensor_attributes& attributes) {
    auto declared = std::make_shared<graph::Tensor_attributes>(attributes);
    graph_->add_tensor(declared);
    return declared;
  }
  template <class Number>
  Tensor tensor(const Number& scalar, graph::ScalarType kind) {
    return tensor(graph::Tensor_attributes(scalar, kind));
  }
  Tensor tensor_like(T model, const std::string& name = "") {
    return tensor(graph::Tensor_attributes(*model).clear_uid().set_name(name));
  }

  Results<2> sdpa(T q, T k, T v, graph::SDPA_attributes options) {
    modify_scores(options.node, options.score_mod, "score", q, k);
    return add<2>("sdpa", options.node, {{"q", q}, {"k", k}, {"v", v}}, {"O", stats_role(options)});
  }
  Results<3> sdpa_backward(T q, T k, T v, T o, T o_gradient, T stats,
                           graph::SDPA_backward_attributes options) {
    modify_scores(options.node, options.score_mod, "score", q, k);
    modify_scores(options.node, options.score_mod_bprop, "score_gradient", q, k);
    return add<3>("sdpa_backward", options.node,
                  {{"q", q}, {"k", k}, {"v", v}, {"o", o}, {"dO", o_gradient}, {"stats", stats}},
                  {"dQ", "dK", "dV"});
  }
  Results<2> scaled_dot_product_flash_attention(T q, T k, T v, graph::SDPA_attributes options) {
    return sdpa(q, k, v, std::move(options));
  }
  Results<3> scaled_dot_product_flash_attention_backward(T q, T k, T v, T o, T o_gradient, T stats,
                                                         graph::SDPA_backward_attributes options) {
    return sdpa_backward(q, k, v, o, o_gradient, stats, std::move(options));
  }
  Results<4> sdpa_fp8(T q, T k, T v, T descale_q, T descale_k, T descale_v, T descale_s, T scale_s,
                      T scale_o, graph::SDPA_fp8_attributes options) {
    modify_scores(options.node, options.score_mod, "score", q, k);
    return add<4>("sdpa_fp8", options.node,
                  {{"q", q},
                   {"k", k},
                   {"v", v},
                   {"descale_q", descale_q},
                   {"descale_k", descale_k},
                   {"descale_v", descale_v},
                   {"descale_s", descale_s},
                   {"scale_s", scale_s},
                   {"scale_o", scale_o}},
                  {"O", stats_role(options), "Amax_S", "Amax_O"});
  }
  /// MXFP8.
  Results<3> sdpa_fp8(T q, T k, T v, T descale_q, T descale_k, T descale_v,
                      graph::SDPA_fp8_attributes options) {
    modify_scores(options.node, options.score_mod, "score", q, k);
    return add<3>("sdpa_mxfp8", options.node,
                  {{"q", q},
                   {"k", k},
                   {"v", v},
                   {"descale_q", descale_q},
                   {"descale_k", descale_k},
                   {"descale_v", descale_v}},
                  {"O", stats_role(options), "Amax_O"});
  }
  Results<7> sdpa_fp8_backward(T q, T k, T v, T o, T o_gradient, T stats, T descale_q, T descale_k,
                               T descale_v, T descale_o, T descale_do, T descale_s, T descale_dp,
                               T scale_s, T scale_dq, T scale_dk, T scale_dv, T scale_dp,
                               graph::SDPA_fp8_backward_attributes options) {
    modify_scores(options.node, options.score_mod, "score", q, k);
    modify_scores(options.node, options.score_mod_bprop, "score_gradient", q, k);
    return add<7>("sdpa_fp8_backward", options.node,
                  {{"q", q},
                   {"k", k},
                   {"v", v},
                   {"o", o},
                   {"dO", o_gradient},
                   {"stats", stats},
                   {"descale_q", descale_q},
                   {"descale_k", descale_k},
                   {"descale_v", descale_v},
                   {"descale_o", descale_o},
                   {"descale_dO", descale_do},
                   {"descale_s", descale_s},
                   {"descale_dP", descale_dp},
                   {"scale_s", scale_s},
                   {"scale_dQ", scale_dq},
                   {"scale_dK", scale_dk},
                   {"scale_dV", scale_dv},
                   {"scale_dP", scale_dp}},
                  {"dQ", "dK", "dV", "Amax_dQ", "Amax_dK", "Amax_dV", "Amax_dP"});
  }
  /// MXFP8.
  Results<6> sdpa_fp8_backward(T q, T q_t, T k, T k_t, T v, T o, T wide_do, T narrow_do, T do_t,
                               T stats, T descale_q, T descale_q_t, T descale_k, T descale_k_t,
                               T descale_v, T descale_do, T descale_do_t,
                               graph::SDPA_fp8_backward_attributes options) {
    modify_scores(options.node, options.score_mod, "score", q, k);
    modify_scores(options.node, options.score_mod_bprop, "score_gradient", q, k);
    return add<6>("sdpa_mxfp8_backward", options.node,
                  {{"q", q},
                   {"q_T", q_t},
                   {"k", k},
                   {"k_T", k_t},
                   {"v", v},
                   {"o", o},
                   {"dO", wide_do},
                   {"dO_fp8", narrow_do},
                   {"dO_T", do_t},
                   {"stats", stats},
                   {"descale_q", descale_q},
                   {"descale_q_T", descale_q_t},
                   {"descale_k", descale_k},
                   {"descale_k_T", descale_k_t},
                   {"descale_v", descale_v},
                   {"descale_dO", descale_do},
                   {"descale_dO_T", descale_do_t}},
                  {"dQ", "dK", "dV", "Amax_dQ", "Amax_dK", "Amax_dV"});
  }

  Tensor pointwise(T a, const graph::Pointwise_attributes& options) {
    return pointwise(a, nullptr, nullptr, options);
  }
  Tensor pointwise(T a, T b, const graph::Pointwise_attributes& options) {
    return pointwise(a, b, nullptr, options);
  }
  Tensor pointwise(T a, T b, T c, const graph::Pointwise_attributes& options) {
    return add_one(options.operation(), options.node, {{"0", a}, {"1", b}, {"2", c}}, "OUT_0");
  }
  Tensor reduction(T x, const graph::Reduction_attributes& options) {
    return add_one("reduction", options.node, {{"input", x}}, "Y");
  }
  Tensor reduction(T x, T group_offset, graph::Reduction_attributes options) {
    return reduction(x, options.set_group_offset(group_offset));
  }
  Tensor reshape(T x, graph::Reshape_attributes options) {
    return add_shaped("reshape", std::move(options.node), {{"input", x}});
  }
  Tensor slice(T x, const graph::Slice_attributes& options) {
    return add_one("slice", options.node, {{"input", x}}, "Y");
  }
  Tensor transpose(T x, const graph::Transpose_attributes& options) {
    return add_one("transpose", options.node, {{"input", x}}, "Y");
  }
  Tensor concatenate(const std::vector<Tensor>& parts,
                     const graph::Concatenate_attributes& options) {
    return add_one("concatenate", numbered(options.node, parts), {}, "Y");
  }

  /// Unlike other results, those of both passes start as outputs.
  Tensor rope(T x, T freqs, const graph::RoPE_attributes& options) {
    return as_output(add_one("rope", options.node, {{"input", x}, {"freqs", freqs}}, "OUTPUT"));
  }
  Tensor rope_backward(T grad, T freqs, const graph::RoPE_backward_attributes& options) {
    return as_output(
        add_one("rope_backward", options.node, {{"input", grad}, {"freqs", freqs}}, "DX"));
  }
  Tensor rng(T seed, T offset, const graph::Rng_attributes& options) {
    if (!seed) return add_shaped("rng", options.node, {});
    return add_shaped("rng", options.node, {{"seed", seed}, {"offset", offset}});
  }

  Results<3> layernorm(T x, T scale, T bias, const graph::Layernorm_attributes& options) {
    return norm("layernorm", x, scale, bias, options.node);
  }
  Results<3> adalayernorm(T x, T scale, T bias, const graph::AdaLayernorm_attributes& options) {
    return norm("adalayernorm", x, scale, bias, options.node);
  }
  Results<3> instancenorm(T x, T scale, T bias, const graph::Instancenorm_attributes& options) {
    return norm("instancenorm", x, scale, bias, options.node);
  }
  Results<2> rmsnorm(T x, T scale, const graph::Rmsnorm_attributes& options) {
    return add<2>("rmsnorm", options.node, {{"input", x}, {"scale", scale}},
                  {"Y", when(is_training(options.node), "INV_VARIANCE")});
  }
  Results<5> batchnorm(T x, T scale, T bias, const graph::Batchnorm_attributes& options) {
    const bool running = has_running_stats(options.node);
    return add<5>("batchnorm", options.node, {{"input", x}, {"scale", scale}, {"bias", bias}},
                  {"Y", "MEAN", "INV_VARIANCE", when(running, "NEXT_RUNNING_MEAN"),
                   when(running, "NEXT_RUNNING_VAR")});
  }
  Tensor batchnorm_inference(T x, T mean, T inv_variance, T scale, T bias,
                             const graph::Batchnorm_inference_attributes& options) {
    return add_one("batchnorm_inference", options.node,
                   {{"input", x},
                    {"mean", mean},
                    {"inv_variance", inv_variance},
                    {"scale", scale},
                    {"bias", bias}},
                   "Y");
  }
  Results<2> genstats(T x, const graph::Genstats_attributes& options) {
    return add<2>("genstats", options.node, {{"input", x}}, {"SUM", "SQ_SUM"});
  }
  Results<5> dbn_weight(T grad, T x, T mean, T inv_variance, T scale,
                        const graph::DBN_weight_attributes& options) {
    return add<5>("dbn_weight", options.node,
                  {{"grad", grad},
                   {"input", x},
                   {"mean", mean},
                   {"inv_variance", inv_variance},
                   {"scale", scale}},
                  {"DSCALE", "DBIAS", "EQ_SCALE_DY", "EQ_SCALE_X", "EQ_BIAS"});
  }
  Results<6> bn_finalize(T sum, T sq_sum, T scale, T bias, T epsilon, T count,
                         const graph::BN_finalize_attributes& options) {
    const bool running = has_running_stats(options.node);
    return add<6>("bn_finalize", options.node,
                  {{"sum", sum},
                   {"sq_sum", sq_sum},
                   {"scale", scale},
                   {"bias", bias},
                   {"epsilon", epsilon},
                   {"count", count}},
                  {"EQ_SCALE", "EQ_BIAS", "MEAN", "INV_VARIANCE",
                   when(running, "NEXT_RUNNING_MEAN"), when(running, "NEXT_RUNNING_VAR")});
  }

  Results<3> layernorm_backward(T grad, T x, T scale,
                                const graph::Layernorm_backward_attributes& options) {
    return norm_backward("layernorm_backward", grad, x, scale, options.node);
  }
  Results<3> adalayernorm_backward(T grad, T x, T scale,
                                   const graph::AdaLayernorm_backward_attributes& options) {
    return norm_backward("adalayernorm_backward", grad, x, scale, options.node);
  }
  Results<3> instancenorm_backward(T grad, T x, T scale,
                                   const graph::Instancenorm_backward_attributes& options) {
    return norm_backward("instancenorm_backward", grad, x, scale, options.node);
  }
  Results<3> batchnorm_backward(T grad, T x, T scale,
                                const graph::Batchnorm_backward_attributes& options) {
    return norm_backward("batchnorm_backward", grad, x, scale, options.node);
  }
  Results<3> rmsnorm_backward(T grad, T x, T scale, T inv_variance,
                              graph::Rmsnorm_backward_attributes options) {
    const bool has_bias = options.node.attributes.erase("has_dbias") > 0;
    return add<3>("rmsnorm_backward", options.node,
                  {{"grad", grad}, {"input", x}, {"scale", scale}, {"inv_variance", inv_variance}},
                  {"DX", "Dscale", when(has_bias, "Dbias")});
  }

  Tensor matmul(T a, T b, const graph::Matmul_attributes& options) {
    return add_one("matmul", numbered(options.node, {a, b}), {}, "C");
  }
  Tensor moe_grouped_matmul(T token, T weight, T starts, T token_index, T token_ks,
                            const graph::Moe_grouped_matmul_attributes& options) {
    return add_one("moe_grouped_matmul",
                   numbered(options.node, {token, weight, starts, token_index, token_ks}), {},
                   "Output");
  }
  Tensor moe_grouped_matmul_bwd(T output_gradient, T token, T starts,
                                const graph::Moe_grouped_matmul_bwd_attributes& options) {
    return add_one("moe_grouped_matmul_bwd",
                   numbered(options.node, {output_gradient, token, starts}), {}, "DWeight");
  }
  Results<2> block_scale_quantize(T x, const graph::Block_scale_quantize_attributes& options) {
    return add<2>("block_scale_quantize", numbered(options.node, {x}), {}, {"Y", "scale"});
  }
  Tensor block_scale_dequantize(T x, T scale,
                                const graph::Block_scale_dequantize_attributes& options) {
    return add_one("block_scale_dequantize", numbered(options.node, {x, scale}), {}, "Y");
  }

  Tensor conv_fprop(T image, T weight, const graph::Conv_fprop_attributes& options) {
    return add_one("conv_fprop", numbered(options.node, {image, weight}), {}, "Y");
  }
  Tensor conv_dgrad(T loss, T weight, const graph::Conv_dgrad_attributes& options) {
    return add_one("conv_dgrad", numbered(options.node, {loss, weight}), {}, "DX");
  }
  Tensor conv_wgrad(T loss, T image, const graph::Conv_wgrad_attributes& options) {
    return add_one("conv_wgrad", numbered(options.node, {loss, image}), {}, "DW");
  }
  /// Only maxima have an Index.
  Results<2> resample(T x, const graph::Resample_attributes& options) {
    const auto mode = options.node.attributes.find("mode");
    const bool is_max = mode != options.node.attributes.end() &&
                        mode->second == treadle::cudnn::Attribute(
                                            static_cast<std::int64_t>(ResampleMode_t::MAXPOOL));
    return add<2>("resample", numbered(options.node, {x}), {},
                  {"Y", when(is_max && options.generates_index, "Index")});
  }

 protected:
  /// Copies of a `Graph` share it.
  std::shared_ptr<treadle::cudnn::GenericGraph> graph_ =
      std::make_shared<treadle::cudnn::GenericGraph>();

 private:
  using Node = treadle::cudnn::RecordedNode;
  using Inputs = std::initializer_list<std::pair<const char*, Tensor>>;

  /// A null role gives a null result.
  template <std::size_t kCount>
  Results<kCount> add(const char* operation, Node node, Inputs inputs,
                      const std::array<const char*, kCount>& roles) {
    node.operation = operation;
    for (const auto& [role, input] : inputs) node.inputs[role] = input;
    Results<kCount> results;
    for (std::size_t i = 0; i < kCount; ++i) {
      if (roles[i] == nullptr) continue;
      results[i] = std::make_shared<graph::Tensor_attributes>();
      results[i]->set_is_virtual(true).set_name(node.name + "::" + roles[i]);
      node.outputs[roles[i]] = results[i];
    }
    graph_->add_node(std::move(node));
    return results;
  }
  Tensor add_one(const char* operation, Node node, Inputs inputs, const char* role) {
    return add<1>(operation, std::move(node), inputs, {role})[0];
  }
  /// The attributes "dim" and "stride" go to the result.
  Tensor add_shaped(const char* operation, Node node, Inputs inputs) {
    const auto take = [&node](const char* name) {
      const auto entry = node.attributes.extract(name);
      return entry ? std::get<treadle::cudnn::Dims>(entry.mapped()) : treadle::cudnn::Dims();
    };
    const auto dims = take("dim");
    const auto strides = take("stride");
    Tensor y = add_one(operation, std::move(node), inputs, "Y");
    y->set_dim(dims).set_stride(strides);
    return y;
  }

  static Tensor as_output(Tensor result) {
    result->set_output(true);
    return result;
  }
  static Node numbered(Node node, const std::vector<Tensor>& inputs) {
    for (std::size_t i = 0; i < inputs.size(); ++i) node.inputs[std::to_string(i)] = inputs[i];
    return node;
  }
  static const char* when(bool wanted, const char* role) { return wanted ? role : nullptr; }
  static bool has(const Node& node, const char* name, std::int64_t value) {
    const auto entry = node.attributes.find(name);
    return entry != node.attributes.end() && entry->second == treadle::cudnn::Attribute(value);
  }
  static const char* stats_role(const graph::SDPA_attributes& options) {
    return when(has(options.node, "generate_stats", 1), "Stats");
  }
  static bool is_training(const Node& node) {
    return has(node, "phase", static_cast<std::int64_t>(NormFwdPhase_t::TRAINING));
  }
  static bool has_running_stats(const Node& node) {
    const auto mean = node.inputs.find("in_running_mean");
    return mean != node.inputs.end() && mean->second;
  }

  Results<3> norm(const char* operation, T x, T scale, T bias, const Node& node) {
    return add<3>(operation, node, {{"input", x}, {"scale", scale}, {"bias", bias}},
                  {"Y", when(is_training(node), "MEAN"), when(is_training(node), "INV_VARIANCE")});
  }
  Results<3> norm_backward(const char* operation, T grad, T x, T scale, const Node& node) {
    return add<3>(operation, node, {{"grad", grad}, {"input", x}, {"scale", scale}},
                  {"DX", "DSCALE", "DBIAS"});
  }

  /// Lets `function` record its operations on a placeholder, and hands both ends to `attention`.
  void modify_scores(Node& attention, const graph::AttentionScoreModifier_t& function,
                     const std::string& role, T q, T k) {
    if (!function) return;
    const Tensor before = add_one("placeholder", {}, {{"q", q}, {"k", k}}, role.c_str());
    attention.inputs[role] = before;
    attention.inputs["modified_" + role] =
        function(std::make_shared<Self>(static_cast<const Self&>(*this)), before);
  }
};

}  // namespace cudnn_frontend::detail
