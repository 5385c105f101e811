// One task of attention forward: an online softmax over blocks of keys.
//
// Each block of K and V is packed once, then meets the task's rows a strip at a time. Vector lanes
// run along the keys for the scores and along the head for the output. A key always falls in the
// same block and lane, and a hidden key adds an exact zero, so a row's result does not depend on
// which rows share its task, and hence not on the number of threads.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>

#include "engines/attention/cpu_scores.h"
#include "engines/attention/cpu_sequence.h"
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
    if (const int live = start_rows(); live > 0) {
      for_each_block<T>(visible_keys(0, live), [&](Range keys) { attend_block(keys, live); });
    }
    for (int row = 0; row < task_.rows; ++row) finish_row(row);
  }

 private:
  struct Row {
    Query<T> query;
    /// The greatest logit so far, and the sum of e^(logit - peak).
    T peak, sum;
  };

  /// The keys and values of a block, ready to multiply.
  struct PackedBlock {
    Range keys;
    Panels<T> k, v;
  };

  [[nodiscard]] T* buffer(std::int64_t offset) const {
    return static_cast<T*>(static_cast<void*>(task_.scratch)) + offset;
  }
  [[nodiscard]] T* q_row(int row) const { return buffer(layout_.q + row * layout_.q_stride); }
  [[nodiscard]] T* output_row(int row) const {
    return buffer(layout_.output + row * layout_.output_stride);
  }

  [[nodiscard]] Elements row_of(const graph::Operand& operand, std::int64_t start,
                                const Row& row) const {
    return view_.row_of(operand, start, row.query.head, row.query.token);
  }

  [[nodiscard]] Range visible_keys(int first_row, int rows) const {
    return view_.visible_keys(rows_[first_row].query.token,
                              rows_[first_row + rows - 1].query.token);
  }

  /// Returns how many rows have a query. They come before the padding.
  int start_rows() {
    int live = 0;
    int query = static_cast<int>(task_.first_row / task_.group);
    int member = static_cast<int>(task_.first_row % task_.group);
    for (int row = 0; row < task_.rows; ++row) {
      // The softmax starts from one logit with no value: the sink, which by default is -inf.
      rows_[row] = {{query, task_.first_head + member, 0, {}}, -kInfinity<T>, 1};
      if (query < sequence_.q_length) load_query(live++);
      if (++member == task_.group) {
        member = 0;
        ++query;
      }
    }
    std::fill(output_row(0), output_row(task_.rows), T{0});
    return live;
  }

  void load_query(int index) {
    Row& row = rows_[index];
    read(row_of(problem_.q, sequence_.q_start, row), problem_.qk_size(), q_row(index));
    row.query = view_.query(row.query.token, row.query.head);
    row.peak = view_.sink(row.query.head);
  }

  void attend_block(Range keys, int rows) {
    const Block k = view_.block_of(problem_.k, sequence_.k_start, task_.first_head, keys);
    const Block v = view_.block_of(problem_.v, sequence_.v_start, task_.first_head, keys);
    // A few rows read V too seldom to repay a copy.
    const bool v_in_place = rows <= kStripRows && is_loadable<T>(v);
    const PackedBlock block = {keys,
                               pack_transposed(k, buffer(layout_.staging), buffer(layout_.keys)),
                               v_in_place ? Panels<T>{data_of<T>(v), v.row_stride, kPanelColumns<T>}
                                          : pack(v, buffer(layout_.values))};
    for (int row = 0; row < rows; row += kStripRows) {
      attend_strip(block, row, std::min(kStripRows, rows - row));
    }
  }

  void attend_strip(const PackedBlock& block, int first_row, int rows) {
    const std::int64_t origin = block.keys.begin;
    const Range keys = visible_keys(first_row, rows).within(block.keys);
    if (keys.empty()) return;
    const auto [begin, end] = whole_vectors<T>(keys, origin);

    T* scores = buffer(layout_.scores);
    multiply<T>({.a = q_row(first_row),
                 .a_stride = layout_.q_stride,
                 .b = block.k,
                 .c = scores,
                 .c_stride = kBlockKeys,
                 .depth = problem_.qk_size(),
                 .scale = view_.scale()},
                rows, begin, end);
    update_softmax({scores + begin, static_cast<int>(end - begin)}, {origin + begin, keys.end},
                   first_row, rows);

    Panels<T> values = block.v;
    values.data += (keys.begin - origin) * values.row_stride;
    multiply<T>({.a = scores + (keys.begin - origin),
                 .a_stride = kBlockKeys,
                 .b = values,
                 .c = output_row(first_row),
                 .c_stride = layout_.output_stride,
                 .depth = keys.size(),
                 .row_factors = decay_.data()},
                rows, 0, tile::round_up<std::int64_t>(problem_.v_size(), kLanes<T>));
  }

  /// Turns a strip's scores into weights, and sets `decay_`.
  void update_softmax(ScoreRow<T> first, Range keys, int first_row, int rows) {
    std::array<T, kStripRows> references;
    std::array<T, kStripRows> sums;
    ScoreRow<T> scores = first;
    for (int i = 0; i < rows; ++i, scores.scores += kBlockKeys) {
      Row& row = rows_[first_row + i];
      if (problem_.softcap) scores.apply_cap(view_.cap());
      view_.adjust_scores(scores, keys, row.query);
      const T peak = scores.peak(row.peak);
      references[i] = peak == -kInfinity<T> ? 0 : peak;  // -inf minus -inf would be NaN.
      decay_[i] = row.peak - references[i];
      row.peak = peak;
    }
    scores = first;
    for (int i = 0; i < rows; ++i, scores.scores += kBlockKeys) {
      sums[i] = scores.exponentiate(references[i]);
      if (problem_.dropout) drop_weights(scores, keys.begin, rows_[first_row + i].query);
    }
    for (int i = 0; i < rows; i += kLanes<T>)
      store(&decay_[i], exp_nonpositive<T>(load(&decay_[i])));
    for (int i = 0; i < rows; ++i) {
      rows_[first_row + i].sum = rows_[first_row + i].sum * decay_[i] + sums[i];
    }
  }

  void drop_weights(ScoreRow<T> weights, std::int64_t first_key, const Query<T>& query) const {
    std::array<T, kBlockKeys> factors;
    view_.dropout_factors(query, first_key, weights.count, factors.data());
    weights.multiply_by(factors.data());
  }

  void finish_row(int index) const {
    const Row& row = rows_[index];
    // A sum of NaN at a peak of -inf came from NaN scores, and is passed on.
    const bool is_void =
        row.peak == kInfinity<T> || (row.peak == -kInfinity<T> && !std::isnan(row.sum));
    if (row.query.token < sequence_.output_rows) {
      T* output = output_row(index);
      const std::int64_t size = problem_.v_size();
      const T inverse = 1 / row.sum;
      for (std::int64_t i = 0; i < size; i += kLanes<T>) {
        store(output + i, is_void ? Vector<T>{} : load(output + i) * inverse);
      }
      write(output, size, row_of(problem_.output, sequence_.output_start, row));
    }
    if (problem_.lse && row.query.token < sequence_.lse_rows) {
      const Elements lse = row_of(*problem_.lse, sequence_.lse_start, row);
      static_cast<T*>(lse.base)[lse.first] = is_void ? row.peak : row.peak + std::log(row.sum);
    }
  }

  const AttentionTask& task_;
  const graph::AttentionProblem& problem_;
  const attention::Sequence& sequence_;
  const AttentionScratch& layout_;
  SequenceView<T> view_;
  std::array<Row, kMostTaskRows> rows_;
  /// For each row of a strip, how much its new peak shrinks what earlier blocks added.
  std::array<T, tile::round_up(kStripRows, kLanes<T>)> decay_ = {};
};

inline void attend(const AttentionTask& task) {
  if (task.call.problem.q.type == DataType::kFloat64) {
    AttentionForward<double>(task).run();
  } else {
    AttentionForward<float>(task).run();
  }
}

TREADLE_END_VECTOR_CODE
}  // namespace treadle::engines::cpu
