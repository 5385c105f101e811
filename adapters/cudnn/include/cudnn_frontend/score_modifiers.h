// Ready-made functions for `set_score_mod`.
#pragma once

#include <limits>
#include <memory>

#include "cudnn_frontend/graph.h"

namespace cudnn_frontend::detail {

using GraphPointer = std::shared_ptr<graph::Graph>;

inline Tensor apply(const GraphPointer& graph, PointwiseMode_t mode, const Tensor& a,
                    const Tensor& b = nullptr, const Tensor& c = nullptr) {
  Tensor result = graph->pointwise(
      a, b, c,
      graph::Pointwise_attributes().set_mode(mode).set_compute_data_type(DataType_t::FLOAT));
  result->set_data_type(DataType_t::FLOAT);
  return result;
}

inline Tensor position(const GraphPointer& graph, const Tensor& score, int axis) {
  Tensor index = graph->pointwise(score, graph::Pointwise_attributes()
                                             .set_mode(PointwiseMode_t::GEN_INDEX)
                                             .set_axis(axis)
                                             .set_compute_data_type(DataType_t::INT32));
  index->set_data_type(DataType_t::INT32);
  return index;
}

/// The score where `a` and `b` compare as `mode` says, and -inf elsewhere.
inline Tensor keep_where(const GraphPointer& graph, const Tensor& score, const Tensor& a,
                         PointwiseMode_t mode, const Tensor& b) {
  const Tensor kept = apply(graph, mode, a, b);
  kept->set_data_type(DataType_t::BOOLEAN);
  return apply(graph, PointwiseMode_t::BINARY_SELECT, score,
               graph->tensor(-std::numeric_limits<float>::infinity()), kept);
}

}  // namespace cudnn_frontend::detail

namespace cudnn_frontend::graph::attn::score_modifiers {

inline detail::Tensor bias(const detail::GraphPointer& graph, const detail::Tensor& score,
                           const detail::Tensor& addend) {
  return detail::apply(graph, PointwiseMode_t::ADD, score, addend);
}

inline detail::Tensor causal_mask(const detail::GraphPointer& graph, const detail::Tensor& score) {
  const detail::Tensor query = detail::position(graph, score, 2);
  const detail::Tensor key = detail::position(graph, score, 3);
  return detail::keep_where(graph, score, key, PointwiseMode_t::CMP_LE, query);
}

inline detail::Tensor padding_mask(const detail::GraphPointer& graph, detail::Tensor score,
                                   const detail::Tensor& seq_len_kv,
                                   const detail::Tensor& seq_len_q) {
  const auto less = PointwiseMode_t::CMP_LT;
  score = detail::keep_where(graph, score, detail::position(graph, score, 2), less, seq_len_q);
  return detail::keep_where(graph, score, detail::position(graph, score, 3), less, seq_len_kv);
}

/// cap * tanh(score / cap). `backward` reads what `forward` computed, so it must run after it.
class Softcap {
 public:
  detail::Tensor forward(const detail::GraphPointer& graph, const detail::Tensor& score,
                         const detail::Tensor& cap) {
    ratio_ = detail::apply(graph, PointwiseMode_t::DIV, score, cap);
    return detail::apply(graph, PointwiseMode_t::MUL,
                         detail::apply(graph, PointwiseMode_t::TANH_FWD, ratio_), cap);
  }
  detail::Tensor backward(const detail::GraphPointer& graph, const detail::Tensor& gradient,
                          const detail::Tensor& /*cap*/) {
    return detail::apply(graph, PointwiseMode_t::TANH_BWD, gradient, ratio_);
  }

 private:
  detail::Tensor ratio_;
};

}  // namespace cudnn_frontend::graph::attn::score_modifiers
