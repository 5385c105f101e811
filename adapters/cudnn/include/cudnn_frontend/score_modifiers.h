// Ready-made functions for `set_score_mod`.
#pragma once

#include <limits>
#include <memory>
#include <optional>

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

/// Each sequence's length, from whichever is given: lengths, their prefix sums, or else `extent`.
inline Tensor lengths_of(const GraphPointer& graph, const Tensor& lengths, const Tensor& sums,
                         std::int64_t extent) {
  if (lengths) return lengths;
  if (!sums) return graph->tensor(static_cast<float>(extent));
  const auto part = [&](std::int64_t start, std::int64_t stop) {
    return graph->slice(sums, graph::Slice_attributes().set_slices({{start, stop}}));
  };
  Tensor difference =
      graph->pointwise(part(1, std::numeric_limits<std::int64_t>::max()), part(0, -1),
                       graph::Pointwise_attributes()
                           .set_mode(PointwiseMode_t::SUB)
                           .set_compute_data_type(DataType_t::INT64));
  difference->set_data_type(DataType_t::INT32);
  return difference;
}

}  // namespace cudnn_frontend::detail

namespace cudnn_frontend::graph::attn::score_modifiers {

inline float get_negative_inf_value() { return -std::numeric_limits<float>::infinity(); }

inline detail::Tensor bias(const detail::GraphPointer& graph, const detail::Tensor& score,
                           const detail::Tensor& addend) {
  return detail::apply(graph, PointwiseMode_t::ADD, score, addend);
}

inline detail::Tensor causal_mask(const detail::GraphPointer& graph, const detail::Tensor& score) {
  const detail::Tensor query = detail::position(graph, score, 2);
  const detail::Tensor key = detail::position(graph, score, 3);
  return detail::keep_where(graph, score, key, PointwiseMode_t::CMP_LE, query);
}

/// The band of `SDPA_attributes`. The lengths matter only for BOTTOM_RIGHT.
inline detail::Tensor sliding_window_mask(const detail::GraphPointer& graph, detail::Tensor score,
                                          DiagonalAlignment_t corner,
                                          std::optional<std::int64_t> left_bound,
                                          std::optional<std::int64_t> right_bound, std::int64_t s_q,
                                          std::int64_t s_kv, const detail::Tensor& seq_len_q,
                                          const detail::Tensor& seq_len_kv,
                                          const detail::Tensor& cu_seq_len_q = nullptr,
                                          const detail::Tensor& cu_seq_len_kv = nullptr) {
  using Mode = PointwiseMode_t;
  const detail::Tensor key = detail::position(graph, score, 3);
  detail::Tensor diagonal = detail::position(graph, score, 2);
  if (corner == DiagonalAlignment_t::BOTTOM_RIGHT) {
    const detail::Tensor keys = detail::lengths_of(graph, seq_len_kv, cu_seq_len_kv, s_kv);
    const detail::Tensor queries = detail::lengths_of(graph, seq_len_q, cu_seq_len_q, s_q);
    diagonal = detail::apply(graph, Mode::ADD, diagonal, keys);
    diagonal = detail::apply(graph, Mode::SUB, diagonal, queries);
  }
  const auto keep = [&](Mode comparison, std::int64_t shift) {
    const detail::Tensor edge =
        detail::apply(graph, Mode::ADD, diagonal, graph->tensor(static_cast<float>(shift)));
    score = detail::keep_where(graph, score, key, comparison, edge);
  };
  if (left_bound) keep(Mode::CMP_GT, -*left_bound);
  if (right_bound) keep(Mode::CMP_LE, *right_bound);
  return score;
}

inline detail::Tensor causal_mask_bottom_right(const detail::GraphPointer& graph,
                                               const detail::Tensor& score, std::int64_t s_q,
                                               std::int64_t s_kv, const detail::Tensor& seq_len_q,
                                               const detail::Tensor& seq_len_kv) {
  return sliding_window_mask(graph, score, DiagonalAlignment_t::BOTTOM_RIGHT, std::nullopt, 0, s_q,
                             s_kv, seq_len_q, seq_len_kv);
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
