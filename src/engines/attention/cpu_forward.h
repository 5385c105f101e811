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
#include <limits>
#include <optional>

#include "engines/attention/cpu_scores.h"
#include "engines/attention/cpu_task.h"
#include "engines/cpu/convert.h"
#include "engines/cpu/matmul.h"

namespace treadle::engines::cpu {
TREADLE_BEGIN_VECTOR_CODE

template <class T>
class AttentionForward {
 public:
  explicit AttentionForward(const AttentionTask& task)
      : task_(task), problem_(task.problem), sequence_(task.sequence), layout_(task.layout) {
    if (problem_.softcap) {
      // A cap outside this range acts like the range's end, and dividing by it could overflow.
      const double limit = std::sqrt(std::numeric_limits<T>::max());
      cap_ = static_cast<T>(std::clamp(*problem_.softcap, 1 / limit, limit));
    }
    scale_ = saturate<T>(problem_.scale / cap_);
  }

  void run() {
    const int live = start_rows();
    const Keys keys = live > 0 ? visible_keys(0, live) : Keys{};
    for (std::int64_t begin = keys.begin; begin < keys.end;) {
      const std::int64_t end = std::min(keys.end, (begin / kBlockKeys + 1) * kBlockKeys);
      attend_block({whole_vectors_before(begin), end}, live);
      begin = end;
    }
    for (int row = 0; row < task_.rows; ++row) finish_row(row);
  }

 private:
  struct Keys {
    std::int64_t begin = 0, end = 0;
  };

  struct Row {
    int query, head;
    T slope;
    /// The greatest logit so far, and the sum of e^(logit - peak).
    T peak, sum;
  };

  /// The keys and values of a block, ready to multiply.
  struct PackedBlock {
    Keys keys;
    Panels<T> k, v;
  };

  static std::int64_t whole_vectors_before(std::int64_t key) { return key - key % kLanes<T>; }

  [[nodiscard]] T* buffer(std::int64_t offset) const {
    return static_cast<T*>(static_cast<void*>(task_.scratch)) + offset;
  }
  [[nodiscard]] T* q_row(int row) const { return buffer(layout_.q + row * layout_.q_stride); }
  [[nodiscard]] T* output_row(int row) const {
    return buffer(layout_.output + row * layout_.output_stride);
  }

  [[nodiscard]] Elements elements(const graph::Operand& operand, std::int64_t first) const {
    return {task_.addresses[operand.id], operand.type, first, operand.strides.back()};
  }
  [[nodiscard]] Elements row_of(const graph::Operand& operand, std::int64_t start,
                                std::int64_t head, std::int64_t row) const {
    return elements(operand, start + head * operand.strides[1] + row * operand.strides[2]);
  }
  [[nodiscard]] Block block_of(const graph::Operand& operand, std::int64_t start, Keys keys) const {
    const std::int64_t head = task_.first_head / (problem_.heads() / operand.dims[1]);
    return {row_of(operand, start, head, keys.begin), operand.strides[2], keys.end - keys.begin,
            operand.dims[3]};
  }

  [[nodiscard]] std::int64_t diagonal(int row) const {
    const bool shifted = problem_.diagonal == Diagonal::kBottomRight;
    return rows_[row].query + (shifted ? sequence_.kv_length - sequence_.q_length : 0);
  }

  /// The keys that at least one of these rows sees.
  [[nodiscard]] Keys visible_keys(int first_row, int rows) const {
    constexpr std::int64_t kUnbounded = std::int64_t{1} << 32;
    const std::int64_t left = std::min(problem_.window_left.value_or(kUnbounded), kUnbounded);
    const std::int64_t right = std::min(problem_.window_right.value_or(kUnbounded), kUnbounded);
    return {
        std::max<std::int64_t>(diagonal(first_row) - left, 0),
        std::min<std::int64_t>(diagonal(first_row + rows - 1) + right + 1, sequence_.kv_length)};
  }

  /// Returns how many rows have a query. They come before the padding.
  int start_rows() {
    int live = 0;
    int query = static_cast<int>(task_.first_row / task_.group);
    int member = static_cast<int>(task_.first_row % task_.group);
    for (int row = 0; row < task_.rows; ++row) {
      // The softmax starts from one logit with no value: the sink, which by default is -inf.
      rows_[row] = {query, task_.first_head + member, 0, -kInfinity<T>, 1};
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
    read(row_of(problem_.q, sequence_.q_start, row.head, row.query), problem_.qk_size(),
         q_row(index));
    if (const auto& sinks = problem_.sinks) {
      row.peak = read_one<T>(elements(*sinks, row.head * sinks->strides[0]));
    }
    if (const auto& slopes = problem_.alibi_slopes) {
      row.slope = read_one<T>(
          elements(*slopes, sequence_.batch * slopes->strides[0] + row.head * slopes->strides[1]));
    }
  }

  void attend_block(Keys keys, int rows) {
    const Block k = block_of(problem_.k, sequence_.k_start, keys);
    const Block v = block_of(problem_.v, sequence_.v_start, keys);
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
    const Keys visible = visible_keys(first_row, rows);
    const Keys keys = {std::max(visible.begin, origin), std::min(visible.end, block.keys.end)};
    if (keys.begin >= keys.end) return;
    const std::int64_t begin = whole_vectors_before(keys.begin - origin);
    const auto end = tile::round_up<std::int64_t>(keys.end - origin, kLanes<T>);

    T* scores = buffer(layout_.scores);
    multiply<T>({.a = q_row(first_row),
                 .a_stride = layout_.q_stride,
                 .b = block.k,
                 .c = scores,
                 .c_stride = kBlockKeys,
                 .depth = problem_.qk_size(),
                 .scale = scale_},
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
                 .depth = keys.end - keys.begin,
                 .row_factors = decay_.data()},
                rows, 0, tile::round_up<std::int64_t>(problem_.v_size(), kLanes<T>));
  }

  /// Turns a strip's scores into weights, and sets `decay_`.
  void update_softmax(ScoreRow<T> first, Keys keys, int first_row, int rows) {
    std::array<T, kStripRows> references;
    std::array<T, kStripRows> sums;
    ScoreRow<T> scores = first;
    for (int i = 0; i < rows; ++i, scores.scores += kBlockKeys) {
      Row& row = rows_[first_row + i];
      adjust_scores(scores, keys, first_row + i);
      const T peak = scores.peak(row.peak);
      references[i] = peak == -kInfinity<T> ? 0 : peak;  // -inf minus -inf would be NaN.
      decay_[i] = row.peak - references[i];
      row.peak = peak;
    }
    scores = first;
    for (int i = 0; i < rows; ++i, scores.scores += kBlockKeys) {
      sums[i] = scores.exponentiate(references[i]);
    }
    for (int i = 0; i < rows; i += kLanes<T>)
      store(&decay_[i], exp_nonpositive<T>(load(&decay_[i])));
    for (int i = 0; i < rows; ++i) {
      rows_[first_row + i].sum = rows_[first_row + i].sum * decay_[i] + sums[i];
    }
  }

  void adjust_scores(ScoreRow<T> scores, Keys keys, int index) const {
    const Row& row = rows_[index];
    if (problem_.softcap) scores.apply_cap(cap_);
    std::array<T, kBlockKeys> bias;
    const bool is_mask = problem_.bias && problem_.bias->type == DataType::kBool;
    if (const auto& operand = problem_.bias) {
      const std::int64_t start =
          sequence_.batch * operand->strides[0] + keys.begin * operand->strides[3];
      read(row_of(*operand, start, row.head, row.query), keys.end - keys.begin, bias.data());
      if (!is_mask) scores.add(bias.data());
    }
    if (problem_.alibi_slopes) scores.add_alibi(row.slope, keys.begin - diagonal(index));
    if (is_mask) scores.keep_where(bias.data());
    const Keys visible = visible_keys(index, 1);
    scores.keep_between(visible.begin - keys.begin, visible.end - keys.begin);
  }

  void finish_row(int index) const {
    const Row& row = rows_[index];
    // A sum of NaN at a peak of -inf came from NaN scores, and is passed on.
    const bool is_void =
        row.peak == kInfinity<T> || (row.peak == -kInfinity<T> && !std::isnan(row.sum));
    if (row.query < sequence_.output_rows) {
      T* output = output_row(index);
      const std::int64_t size = problem_.v_size();
      const T inverse = 1 / row.sum;
      for (std::int64_t i = 0; i < size; i += kLanes<T>) {
        store(output + i, is_void ? Vector<T>{} : load(output + i) * inverse);
      }
      write(output, size, row_of(problem_.output, sequence_.output_start, row.head, row.query));
    }
    if (problem_.lse && row.query < sequence_.lse_rows) {
      const Elements lse = row_of(*problem_.lse, sequence_.lse_start, row.head, row.query);
      static_cast<T*>(lse.base)[lse.first] = is_void ? row.peak : row.peak + std::log(row.sum);
    }
  }

  const AttentionTask& task_;
  const graph::AttentionProblem& problem_;
  const attention::Sequence& sequence_;
  const AttentionScratch& layout_;
  T cap_ = 1;
  T scale_ = 1;
  std::array<Row, kMostTaskRows> rows_;
  /// For each row of a strip, how much its new peak shrinks what earlier blocks added.
  std::array<T, tile::round_up(kStripRows, kLanes<T>)> decay_ = {};
};

inline void attend(const AttentionTask& task) {
  if (task.problem.q.type == DataType::kFloat64) {
    AttentionForward<double>(task).run();
  } else {
    AttentionForward<float>(task).run();
  }
}

TREADLE_END_VECTOR_CODE
}  // namespace treadle::engines::cpu
