// The core of attention backward: a chunk of query rows meets one block of keys after another.
//
// With P the weights, Z the dropout factors and delta = dO . O - dLSE for each row,
//   dS = P (Z dO V^T - delta),   dQ += dS K,   dK += dS^T Q,   dV += (P Z)^T dO.
// Strips and blocks have fixed bounds and are summed in order, so no gradient depends on how the
// work is divided into tasks.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>

#include "engines/attention/cpu_rounding.h"
#include "engines/attention/cpu_scores.h"
#include "engines/attention/cpu_sequence.h"
#include "engines/attention/cpu_task.h"
#include "engines/cpu/convert.h"
#include "engines/cpu/matmul.h"

namespace treadle::engines::cpu {
TREADLE_BEGIN_VECTOR_CODE

/// Where to add each gradient; null for one that is not wanted. dQ and dK lack the scale.
template <class T>
struct GradientSums {
  /// These two start at the chunk's first row.
  T* q = nullptr;
  /// A block wide, and takes every block in the same columns.
  T* bias = nullptr;
  /// These two are wanted together, and start at `first_key`.
  T* k = nullptr;
  T* v = nullptr;
  std::int64_t first_key = 0;
};

template <class T>
T* scratch_of(const BackwardTask& task, std::int64_t offset) {
  return static_cast<T*>(static_cast<void*>(task.scratch)) + offset;
}

template <class T>
class BackwardChunk {
 public:
  struct Row {
    Query<T> query;
    T lse, delta;
  };

  BackwardChunk(const BackwardTask& task, const attention::BackwardSequence& sequence)
      : task_(task),
        forward_(task.problem.forward),
        sequence_(sequence),
        layout_(task.layout),
        view_(task.call, sequence.forward) {}

  [[nodiscard]] const SequenceView<T>& view() const { return view_; }

  /// Adds what at most kChunkRows rows of the group at `first_head` give with `keys`. Padding, and
  /// keys that no row sees, cost nothing.
  void add(int first_head, Range rows, Range keys, const GradientSums<T>& sums) {
    const int group = task_.group;
    rows = rows.within({0, std::int64_t{sequence_.forward.q_length} * group});
    if (rows.empty()) return;
    keys = keys.within(view_.visible_keys(rows.begin / group, (rows.end - 1) / group));
    if (keys.empty()) return;

    const auto count = static_cast<int>(rows.size());
    for (int i = 0; i < count; ++i) {
      const std::int64_t row = rows.begin + i;
      load_row(i, static_cast<int>(row / group), first_head + static_cast<int>(row % group));
    }
    for_each_block<T>(keys, [&](Range block) { add_block(first_head, block, count, sums); });
  }

  /// A row whose LSE is infinite has no weights, and what arrives at it is not read.
  const Row& load_row(int index, int token, int head) {
    const auto row_of = [&](const graph::Operand& operand, std::int64_t start) {
      return view_.row_of(operand, start, head, token);
    };
    const attention::Sequence& starts = sequence_.forward;
    Row& row = rows_[index];
    row = {view_.query(token, head), 0, 0};
    if (forward_.lse) row.lse = read_one<T>(row_of(*forward_.lse, starts.lse_start));
    T* gradient = gradient_row(index);
    if (std::isinf(row.lse)) {
      std::fill_n(q_row(index), layout_.qk_stride, T{0});
      std::fill_n(gradient, layout_.v_stride, T{0});
      return row;
    }

    const std::int64_t size = forward_.v_size();
    T* output = buffer(layout_.output);
    read(row_of(forward_.q, starts.q_start), forward_.qk_size(), q_row(index));
    read(row_of(task_.problem.output_gradient, sequence_.output_gradient_start), size, gradient);
    if (!forward_.lse) return row;
    read(row_of(forward_.output, starts.output_start), size, output);
    Vector<T> products = {};
    for (std::int64_t i = 0; i < size; i += kLanes<T>) {
      products += load(output + i) * load(gradient + i);
    }
    row.delta = sum_of_lanes<T>(products);
    if (const auto& lse_gradient = task_.problem.lse_gradient) {
      row.delta -= read_one<T>(row_of(*lse_gradient, sequence_.lse_gradient_start));
    }
    return row;
  }

 private:
  struct PackedBlock {
    Range keys;
    Panels<T> transposed_k, transposed_v, k;
  };

  /// As row factors, they make a product add to what is there.
  static constexpr auto kOnes = [] {
    std::array<T, std::max(kBlockKeys, kBackwardStripRows)> ones = {};
    ones.fill(1);
    return ones;
  }();

  [[nodiscard]] T* buffer(std::int64_t offset) const { return scratch_of<T>(task_, offset); }
  [[nodiscard]] T* q_row(int row) const { return buffer(layout_.q + row * layout_.qk_stride); }
  [[nodiscard]] T* gradient_row(int row) const {
    return buffer(layout_.output_gradient + row * layout_.v_stride);
  }

  [[nodiscard]] Range visible_keys(int first_row, int rows, Range block) const {
    const Query<T>& first = rows_[first_row].query;
    return view_.visible_keys(first.token, rows_[first_row + rows - 1].query.token, first.head,
                              block);
  }

  void add_block(int head, Range keys, int rows, const GradientSums<T>& sums) {
    if (visible_keys(0, rows, keys).empty()) return;
    const Block k = view_.block_of(forward_.k, sequence_.forward.k_start, head, keys);
    const Block v = view_.block_of(forward_.v, sequence_.forward.v_start, head, keys);
    T* staging = buffer(layout_.staging);
    const PackedBlock block = {keys, pack_transposed(k, staging, buffer(layout_.transposed_keys)),
                               pack_transposed(v, staging, buffer(layout_.transposed_values)),
                               sums.q != nullptr ? pack(k, buffer(layout_.keys)) : Panels<T>{}};
    for (int row = 0; row < rows; row += kBackwardStripRows) {
      add_strip(block, row, std::min(kBackwardStripRows, rows - row), sums);
    }
  }

  void add_strip(const PackedBlock& block, int first_row, int rows, const GradientSums<T>& sums) {
    const std::int64_t origin = block.keys.begin;
    const Range keys = visible_keys(first_row, rows, block.keys);
    if (keys.empty()) return;
    const Range columns = whole_vectors<T>(keys, origin);

    T* weights = buffer(layout_.weights);
    T* gradients = buffer(layout_.score_gradients);
    multiply<T>({q_row(first_row), layout_.qk_stride, block.transposed_k, weights, kScoreStride,
                 forward_.qk_size(), view_.scale()},
                rows, columns.begin, columns.end);
    multiply<T>({gradient_row(first_row), layout_.v_stride, block.transposed_v, gradients,
                 kScoreStride, forward_.v_size()},
                rows, columns.begin, columns.end);

    const Range scored = {origin + columns.begin, keys.end};
    for (int i = 0; i < rows; ++i) {
      const std::int64_t first = i * kScoreStride + columns.begin;
      const auto count = static_cast<int>(columns.size());
      differentiate_row(rows_[first_row + i], scored, {weights + first, count},
                        {gradients + first, count}, sums.bias == nullptr);
      if (sums.bias != nullptr) {
        T* bias = sums.bias + (first_row + i) * kBlockKeys + scored.begin % kBlockKeys;
        ScoreRow<T>{bias, count}.add(gradients + first);
      }
    }

    const std::int64_t skipped = keys.begin - origin;
    if (sums.q != nullptr) {
      Panels<T> k = block.k;
      k.data += skipped * k.row_stride;
      multiply<T>({.a = gradients + skipped,
                   .a_stride = kScoreStride,
                   .b = k,
                   .c = sums.q + first_row * layout_.qk_stride,
                   .c_stride = layout_.qk_stride,
                   .depth = keys.size(),
                   .row_factors = kOnes.data()},
                  rows, 0, tile::round_up<std::int64_t>(forward_.qk_size(), kLanes<T>));
    }
    if (sums.k != nullptr) {
      const Range places = {keys.begin - sums.first_key, keys.end - sums.first_key};
      add_transposed(gradients + skipped, q_row(first_row), rows, forward_.qk_size(),
                     layout_.qk_stride, sums.k, places);
      add_transposed(weights + skipped, gradient_row(first_row), rows, forward_.v_size(),
                     layout_.v_stride, sums.v, places);
    }
  }

  /// Adds scores^T B to some rows of `sums`. B has `rows` rows, laid out as those of `sums` are.
  static void add_transposed(const T* scores, const T* b, int rows, std::int64_t size,
                             std::int64_t stride, T* sums, Range places) {
    multiply<T>({.a = scores,
                 .a_stride = 1,
                 .b = {b, stride, kPanelColumns<T>},
                 .c = sums + places.begin * stride,
                 .c_stride = stride,
                 .depth = rows,
                 .row_factors = kOnes.data(),
                 .a_step = kScoreStride},
                places.size(), 0, tile::round_up<std::int64_t>(size, kLanes<T>));
  }

  /// Turns scores into P Z, and dO V^T into dS: at the input of the cap or the score function, or
  /// else at its output.
  void differentiate_row(const Row& row, Range keys, ScoreRow<T> weights, ScoreRow<T> gradients,
                         bool through_cap) const {
    const int count = weights.count;
    if (std::isinf(row.lse)) {
      std::fill_n(weights.scores, count, T{0});
      std::fill_n(gradients.scores, count, T{0});
      return;
    }
    std::array<T, kBlockKeys> slopes;
    std::array<T, kBlockKeys> unmodified;
    std::array<T, kBlockKeys> factors;
    const bool capped = forward_.softcap.has_value();
    if (capped) weights.apply_cap(view_.cap(), slopes.data());
    if (forward_.score_function) {
      std::copy_n(weights.scores, count, unmodified.data());
      view_.modify_scores(weights, keys, row.query, task_.scratch);
    }
    view_.adjust_scores(weights, keys, row.query);
    if (forward_.silu_divisor) {
      weights.apply_silu(view_.silu_factor(), slopes.data());
      gradients.differentiate_softmax(slopes.data(), 0);
      return;
    }
    weights.normalise(row.lse);
    if (forward_.dropout) {
      view_.dropout_factors(row.query, keys.begin, count, factors.data());
      gradients.multiply_by(factors.data());
    }
    gradients.differentiate_softmax(weights.scores, row.delta);
    if (forward_.score_function && through_cap) {
      view_.modify_gradients(gradients, unmodified.data(), keys, row.query, task_.scratch);
    }
    if (forward_.dropout) weights.multiply_by(factors.data());
    if (capped && through_cap) gradients.multiply_by(slopes.data());
    if constexpr (std::is_same_v<T, float>) {
      if (!through_cap) return;
      round_for_gradients(task_.problem, task_.call.addresses, keys.begin,
                          {weights.scores, weights.scores + count},
                          {gradients.scores, gradients.scores + count});
    }
  }

  const BackwardTask& task_;
  const graph::AttentionProblem& forward_;
  const attention::BackwardSequence& sequence_;
  const BackwardScratch& layout_;
  SequenceView<T> view_;
  std::array<Row, kChunkRows> rows_;
};

TREADLE_END_VECTOR_CODE
}  // namespace treadle::engines::cpu
