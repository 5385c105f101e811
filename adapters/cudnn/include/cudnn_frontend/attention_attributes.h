#pragma once

#include <functional>
#include <memory>
#include <utility>

#include "cudnn_frontend/attributes.h"

namespace cudnn_frontend::graph {

class Graph;

using AttentionScoreModifier_t =
    std::function<detail::Tensor(std::shared_ptr<Graph>, detail::Tensor)>;

}  // namespace cudnn_frontend::graph

namespace cudnn_frontend::detail {

/// What the forward and the backward pass share.
template <class Self>
class AttentionAttributes : public Attributes<Self> {
 public:
  using AttentionScoreModifier_t = graph::AttentionScoreModifier_t;

  Self& set_attn_scale(const Tensor& scale) {
    this->node.attributes.erase("attn_scale");
    return this->input("attn_scale", scale);
  }
  Self& set_attn_scale(float scale) {
    this->input("attn_scale", nullptr);
    return this->number("attn_scale", scale);
  }
  Self& set_bias(const Tensor& bias) { return this->input("bias", bias); }
  Self& set_alibi_mask(bool on) { return this->flag("alibi", on); }
  Self& set_sink_token(const Tensor& sinks) { return this->input("sink_token", sinks); }
  Self& set_score_mod(AttentionScoreModifier_t function) {
    score_mod = std::move(function);
    return this->self();
  }

  Self& set_padding_mask(bool on) { return this->flag("padding_mask", on); }
  Self& set_seq_len_q(const Tensor& lengths) { return this->input("seq_len_q", lengths); }
  Self& set_seq_len_kv(const Tensor& lengths) { return this->input("seq_len_kv", lengths); }
  Self& set_cu_seq_len_q(const Tensor& sums) { return this->input("cu_seq_len_q", sums); }
  Self& set_cu_seq_len_kv(const Tensor& sums) { return this->input("cu_seq_len_kv", sums); }
  Self& set_max_total_seq_len_q(std::int64_t rows) { return this->integer("max_total_q", rows); }
  Self& set_max_total_seq_len_kv(std::int64_t rows) { return this->integer("max_total_kv", rows); }

  Self& set_diagonal_alignment(DiagonalAlignment_t corner) {
    return this->flag("bottom_right", corner == DiagonalAlignment_t::BOTTOM_RIGHT);
  }
  Self& set_diagonal_band_left_bound(std::int64_t keys) {
    return this->integer("left_bound", keys);
  }
  Self& set_diagonal_band_right_bound(std::int64_t keys) {
    return this->integer("right_bound", keys);
  }
  Self& set_sliding_window_length(std::int64_t keys) { return set_diagonal_band_left_bound(keys); }
  Self& set_causal_mask(bool on) { return causal(on, DiagonalAlignment_t::TOP_LEFT); }
  Self& set_causal_mask_bottom_right(bool on) {
    return causal(on, DiagonalAlignment_t::BOTTOM_RIGHT);
  }

  Self& set_dropout(float probability, const Tensor& seed, const Tensor& offset) {
    this->input("seed", seed);
    this->input("offset", offset);
    return this->number("dropout", probability);
  }
  Self& set_dropout(const Tensor& mask, const Tensor& scale,
                    const Tensor& inverse_scale = nullptr) {
    this->input("dropout_mask", mask);
    this->input("dropout_scale", scale);
    return this->input("dropout_inverse_scale", inverse_scale);
  }
  Self& set_rng_dump(const Tensor& mask) { return this->output("rng_dump", mask); }

  AttentionScoreModifier_t score_mod;

 private:
  Self& causal(bool on, DiagonalAlignment_t corner) {
    return on ? set_diagonal_alignment(corner).set_diagonal_band_right_bound(0) : this->self();
  }
};

}  // namespace cudnn_frontend::detail

namespace cudnn_frontend::graph {

class SDPA_attributes : public detail::AttentionAttributes<SDPA_attributes> {
 public:
  auto& set_generate_stats(bool on) { return integer("generate_stats", on ? 1 : 0); }
  auto& set_is_inference(bool on) { return set_generate_stats(!on); }
  auto& set_logit_max(const detail::Tensor& maxima) { return output("score_max", maxima); }
  auto& set_score_sum_exp(const detail::Tensor& sums) { return output("score_sum_exp", sums); }
  auto& set_block_mask(const detail::Tensor& mask) { return input("block_mask", mask); }
  auto& set_paged_attention_k_table(const detail::Tensor& table) { return input("k_table", table); }
  auto& set_paged_attention_v_table(const detail::Tensor& table) { return input("v_table", table); }
  auto& set_paged_attention_max_seq_len_kv(std::int64_t keys) {
    return integer("max_seq_len_kv", keys);
  }
  /// These two choose between cuDNN's kernels for one computation, so they change nothing here.
  auto& set_implementation(AttentionImplementation_t /*kind*/) { return *this; }
  auto& set_unfuse_fma(bool /*on*/) { return *this; }
};

class SDPA_backward_attributes : public detail::AttentionAttributes<SDPA_backward_attributes> {
 public:
  auto& set_dbias(const detail::Tensor& gradient) { return output("dBias", gradient); }
  auto& set_dsink_token(const detail::Tensor& gradient) { return output("dSink_token", gradient); }
  auto& set_deterministic_algorithm(bool on) { return flag("deterministic", on); }
  auto& set_score_mod_bprop(AttentionScoreModifier_t function) {
    score_mod_bprop = std::move(function);
    return *this;
  }

  AttentionScoreModifier_t score_mod_bprop;
};

using SDPA_fp8_attributes = SDPA_attributes;
using SDPA_fp8_backward_attributes = SDPA_backward_attributes;

}  // namespace cudnn_frontend::graph
