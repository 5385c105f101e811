// One task of attention forward: an online softmax over blocks of keys.
//
// Each block of K and V is packed once, then meets the task's rows a strip at a time. Vector lanes
// run along the keys for the scores and along the head for the output. A key always falls in the
// same segment, block and lane, and a hidden key adds an exact zero, so a row's result does not
// depend on which rows share its task, and hence not on the number of threads or the rest of the
// batch.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>

#include "engines/attention/cpu_rounding.h"
#include "engines/attention/cpu_scores.h"
#include "engines/attention/cpu_sequence.h"
#include "engines/attention/cpu_states.h"
#include "engines/attention/cpu_task.h"
#include "engines/cpu/convert.h"
#include "engines/cpu/matmul.h"

namespace treadle::engines::cpu {
TREADLE_BEGIN_VECTOR_CODE

template <class T>
class AttentionForward {
 public:
  explicit AttentionForward(const AttentionTask& task)
      : task_(task),
        problem_(task.call.problem),
        sequence_(task.sequence),
        layout_(task.layout),
        view_(task.call, task.sequence) {}

  void run() {
    live_rows_ = start_rows();
    if (const auto segment = task_.only_segment) {
      attend_segment(*segment, segment_states(*segment));
      return;
    }
    const States<T> total = states_at(buffer(layout_.total));
    const Range keys = live_rows_ > 0 ? visible_keys(0, live_rows_) : Range{};
    const std::int64_t first = keys.begin / kSegmentKeys;
    const std::int64_t end =
        keys.empty() ? first : tile::ceil_div<std::int64_t>(keys.end, kSegmentKeys);
    total.clear(task_.rows);
    for (std::int64_t segment = first; segment < end; ++segment) {
      if (task_.segments != nullptr) {
        total.fold(segment_states(segment), live_rows_);
      } else if (segment == first) {
        attend_segment(segment, total);  // Folding into nothing would only copy.
      } else {
        attend_segment(segment, states_at(buffer(layout_.segment)));
        total.fold(states_, live_rows_);
      }
    }
    for (int row = 0; row < task_.rows; ++row) finish_row(total, row);
  }

 private:
  /// The keys and values of a block, ready to multiply.
  struct PackedBlock {
    Range keys;
    Panels<T> k, v;
    /// Only with qv.
    Panels<T> transposed_v = {};
  };

  [[nodiscard]] T* buffer(std::int64_t offset) const {
    return static_cast<T*>(static_cast<void*>(task_.scratch)) + offset;
  }
  [[nodiscard]] T* q_row(int row) const { return buffer(layout_.q + row * layout_.q_stride); }
  [[nodiscard]] States<T> states_at(T* data) const {
    return {data, layout_.state_stride, problem_.v_size()};
  }
  [[nodiscard]] States<T> segment_states(std::int64_t segment) const {
    return states_at(static_cast<T*>(static_cast<void*>(task_.segments)) +
                     segment * live_rows_ * layout_.state_stride);
  }

  [[nodiscard]] Elements row_of(const graph::Operand& operand, std::int64_t start,
                                const Query<T>& query) const {
    return view_.row_of(operand, start, query.head, query.token);
  }

  [[nodiscard]] Range visible_keys(int first_row, int rows) const {
    return view_.visible_keys(queries_[first_row].token, queries_[first_row + rows - 1].token);
  }

  /// Returns how many rows have a query. They come before the padding.
  int start_rows() {
    int live = 0;
    int token = static_cast<int>(task_.first_row / task_.group);
    int member = static_cast<int>(task_.first_row % task_.group);
    for (int row = 0; row < task_.rows; ++row) {
      queries_[row] = {token, task_.first_head + member, 0, {}};
      if (token < sequence_.q_length) load_query(live++);
      if (++member == task_.group) {
        member = 0;
        ++token;
      }
    }
    return live;
  }

  void load_query(int row) {
    Query<T>& query = queries_[row];
    read(row_of(problem_.q, sequence_.q_start, query), problem_.qk_size(), q_row(row));
    if (problem_.qv) load_qv(query, q_row(row) + qv_column());
    query = view_.query(query.token, query.head);
  }

  /// Qv follows Q in each row of the scratch, as V follows K among the panels.
  [[nodiscard]] std::int64_t qv_column() const {
    return tile::round_up<std::int64_t>(problem_.qk_size(), kLanes<T>);
  }

  /// It is scaled here, since a product that accumulates has no scale.
  void load_qv(const Query<T>& query, T* to) const {
    const graph::SequenceOperand& qv = *problem_.qv;
    const std::int64_t start = qv.ragged ? sequence_.q_start / problem_.q.strides[2] * qv.strides[2]
                                         : sequence_.batch * qv.strides[0];
    read(row_of(qv, start, query), problem_.v_size(), to);
    for (std::int64_t i = 0; i < problem_.v_size(); ++i) to[i] *= scale_;
  }

  void add_qv_scores(const PackedBlock& block, int first_row, int rows, Range columns) const {
    std::array<T, kStripRows> ones;
    ones.fill(1);
    multiply<T>({.a = q_row(first_row) + qv_column(),
                 .a_stride = layout_.q_stride,
                 .b = block.transposed_v,
                 .c = buffer(layout_.scores),
                 .c_stride = kBlockKeys,
                 .depth = problem_.v_size(),
                 .row_factors = ones.data()},
                rows, columns.begin, columns.end);
  }

  void attend_segment(std::int64_t segment, const States<T>& states) {
    states_ = states;
    states_.clear(live_rows_);
    const Range keys = {segment * kSegmentKeys, (segment + 1) * kSegmentKeys};
    for_each_block<T>(visible_keys(0, live_rows_).within(keys),
                      [&](Range block) { attend_block(block, live_rows_); });
  }

  Block block_of(const graph::Operand& operand, const attention::CacheRows& rows,
                 std::int64_t start, Range keys, std::int64_t* offsets) const {
    return rows.paged() ? view_.paged_block_of(operand, rows, task_.first_head, keys, offsets)
                        : view_.block_of(operand, start, task_.first_head, keys);
  }

  [[nodiscard]] Range visible_keys(int first_row, int rows, Range block) const {
    return view_.visible_keys(queries_[first_row].token, queries_[first_row + rows - 1].token,
                              task_.first_head, block);
  }

  void attend_block(Range keys, int rows) {
    if (visible_keys(0, rows, keys).empty()) return;
    std::array<std::int64_t, kBlockKeys> k_offsets;
    std::array<std::int64_t, kBlockKeys> v_offsets;
    const Block k =
        block_of(problem_.k, task_.call.k_rows, sequence_.k_start, keys, k_offsets.data());
    const Block v =
        block_of(problem_.v, task_.call.v_rows, sequence_.v_start, keys, v_offsets.data());
    // A few rows read V too seldom to repay a copy.
    const bool v_in_place = rows <= kStripRows && is_loadable<T>(v);
    PackedBlock block = {keys, pack_transposed(k, buffer(layout_.staging), buffer(layout_.keys)),
                         v_in_place ? Panels<T>{data_of<T>(v), v.row_stride, kPanelColumns<T>}
                                    : pack(v, buffer(layout_.values))};
    if (problem_.qv) {
      const std::int64_t k_elements =
          tile::round_up<std::int64_t>(k.rows, kPanelColumns<T>) * qv_column();
      block.transposed_v =
          pack_transposed(v, buffer(layout_.staging), buffer(layout_.keys + k_elements));
    }
    for (int row = 0; row < rows; row += kStripRows) {
      attend_strip(block, row, std::min(kStripRows, rows - row));
    }
  }

  void attend_strip(const PackedBlock& block, int first_row, int rows) {
    const std::int64_t origin = block.keys.begin;
    const Range keys = visible_keys(first_row, rows, block.keys);
    if (keys.empty()) return;
    const auto [begin, end] = whole_vectors<T>(keys, origin);

    T* scores = buffer(layout_.scores);
    multiply<T>({.a = q_row(first_row),
                 .a_stride = layout_.q_stride,
                 .b = block.k,
                 .c = scores,
                 .c_stride = kBlockKeys,
                 .depth = problem_.qk_size(),
                 .scale = scale_},
                rows, begin, end);
    if (problem_.qv) add_qv_scores(block, first_row, rows, {begin, end});
    const ScoreRow<T> first = {scores + begin, static_cast<int>(end - begin)};
    if (problem_.silu_divisor) {
      apply_silu(first, {origin + begin, keys.end}, first_row, rows);
    } else {
      update_softmax(first, {origin + begin, keys.end}, first_row, rows);
    }

    Panels<T> values = block.v;
    values.data += (keys.begin - origin) * values.row_stride;
    multiply<T>({.a = scores + (keys.begin - origin),
                 .a_stride = kBlockKeys,
                 .b = values,
                 .c = states_.output(first_row),
                 .c_stride = states_.stride,
                 .depth = keys.size(),
                 .row_factors = decay_.data()},
                rows, 0, tile::round_up<std::int64_t>(problem_.v_size(), kLanes<T>));
  }

  /// Like `update_softmax`, with a peak that stays at 0.
  void apply_silu(ScoreRow<T> scores, Range keys, int first_row, int rows) {
    std::array<T, kBlockKeys> slopes;
    for (int i = 0; i < rows; ++i, scores.scores += kBlockKeys) {
      view_.adjust_scores(scores, keys, queries_[first_row + i]);
      scores.apply_silu(view_.silu_factor(), slopes.data());
      states_.peak(first_row + i) = 0;
      decay_[i] = 1;
    }
  }

  /// Turns a strip's scores into weights, and sets `decay_`.
  void update_softmax(ScoreRow<T> first, Range keys, int first_row, int rows) {
    std::array<T, kStripRows> references;
    std::array<T, kStripRows> sums;
    ScoreRow<T> scores = first;
    for (int i = 0; i < rows; ++i, scores.scores += kBlockKeys) {
      T& so_far = states_.peak(first_row + i);
      if (problem_.softcap) scores.apply_cap(view_.cap());
      if (problem_.score_function)
        view_.modify_scores(scores, keys, queries_[first_row + i], task_.scratch);
      view_.adjust_scores(scores, keys, queries_[first_row + i]);
      const T peak = scores.peak(so_far);
      references[i] = peak == -kInfinity<T> ? 0 : peak;  // -inf minus -inf would be NaN.
      decay_[i] = so_far - references[i];
      so_far = peak;
    }
    scores = first;
    for (int i = 0; i < rows; ++i, scores.scores += kBlockKeys) {
      sums[i] = scores.exponentiate(references[i]);
      if (problem_.dropout) drop_weights(scores, keys.begin, queries_[first_row + i]);
      if (problem_.weight_rounding)
        round_weights(scores, keys.begin, queries_[first_row + i], references[i]);
    }
    for (int i = 0; i < rows; i += kLanes<T>)
      store(&decay_[i], exp_nonpositive<T>(load(&decay_[i])));
    for (int i = 0; i < rows; ++i) {
      T& sum = states_.sum(first_row + i);
      sum = sum * decay_[i] + sums[i];
    }
  }

  void drop_weights(ScoreRow<T> weights, std::int64_t first_key, const Query<T>& query) const {
    std::array<T, kBlockKeys> factors;
    view_.dropout_factors(query, first_key, weights.count, factors.data());
    weights.multiply_by(factors.data());
  }

  void round_weights(ScoreRow<T> weights, std::int64_t first_key, const Query<T>& query,
                     T peak) const {
    if constexpr (std::is_same_v<T, float>) {
      if (query.token >= sequence_.lse_rows) return;
      const T lse = read_one<T>(row_of(*problem_.lse, sequence_.lse_start, query));
      round_unnormalised_weights({weights.scores, weights.scores + weights.count}, first_key,
                                 std::exp(peak - lse));
    }
  }

  void finish_row(const States<T>& states, int row) const {
    const Query<T>& query = queries_[row];
    T peak = states.peak(row);
    T sum = problem_.silu_divisor ? 1 : states.sum(row);
    T factor = v_descale_;
    if (problem_.sinks && row < live_rows_) {
      const T sink = view_.sink(query.head);
      const Rescaling<T> joint = rescaling(peak, sink);
      peak = joint.peak;
      sum = sum * joint.first + joint.second;
      factor *= joint.first;
    }
    // A sum of NaN at a peak of -inf came from NaN scores, and is passed on.
    const bool is_void = peak == kInfinity<T> || (peak == -kInfinity<T> && !std::isnan(sum));
    if (query.token < sequence_.output_rows) {
      T* output = states.output(row);
      const std::int64_t size = problem_.v_size();
      factor /= sum;
      for (std::int64_t i = 0; i < size; i += kLanes<T>) {
        store(output + i, is_void ? Vector<T>{} : load(output + i) * factor);
      }
      write(output, size, row_of(problem_.output, sequence_.output_start, query));
    }
    if (problem_.lse && query.token < sequence_.lse_rows) {
      const auto put = [&](const graph::SequenceOperand& operand, T value) {
        const Elements to = row_of(operand, sequence_.lse_start, query);
        static_cast<T*>(to.base)[to.first] = value;
      };
      put(*problem_.lse, is_void ? peak : peak + std::log(sum));
      if (problem_.row_max) put(*problem_.row_max, peak);
      if (problem_.row_sum) put(*problem_.row_sum, is_void ? T(peak > 0) : sum);
    }
  }

  const AttentionTask& task_;
  const graph::AttentionProblem& problem_;
  const attention::Sequence& sequence_;
  const AttentionScratch& layout_;
  SequenceView<T> view_;
  T scale_ = saturate<T>(double{view_.scale()} *
                         view_.descale(problem_.k_descale, problem_.k, task_.first_head));
  T v_descale_ = view_.descale(problem_.v_descale, problem_.v, task_.first_head);
  std::array<Query<T>, kMostTaskRows> queries_;
  int live_rows_ = 0;
  /// Of the segment at hand.
  States<T> states_ = {};
  /// For each row of a strip, how much its new peak shrinks what earlier blocks added.
  std::array<T, tile::round_up(kStripRows, kLanes<T>)> decay_ = {};
};

inline void attend(const AttentionTask& task) {
  task.call.prepare_score_function(task.scratch);
  if (task.call.problem.q.type == DataType::kFloat64) {
    AttentionForward<double>(task).run();
  } else {
    AttentionForward<float>(task).run();
  }
}

TREADLE_END_VECTOR_CODE
}  // namespace treadle::engines::cpu
