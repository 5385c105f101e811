// One task of attention backward: sums its elements of the gradients, and writes them.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <numeric>

#include "engines/attention/cpu_chunk.h"
#include "engines/attention/cpu_task.h"
#include "engines/cpu/convert.h"

namespace treadle::engines::cpu {
TREADLE_BEGIN_VECTOR_CODE

/// dQ, dK and dV. The heads' groups take turns, so one sum of dK and one of dV exist at a time.
template <class T>
class SequenceGradients {
 public:
  explicit SequenceGradients(const BackwardTask& task)
      : task_(task),
        problem_(task.problem),
        layout_(task.layout),
        sequence_(describe_backward_sequence(task.batch, task.sequence)),
        chunk_(task, sequence_),
        keys_(task.keys.within({0, sequence_.forward.kv_length})),
        scale_(problem_.score_gradient_rounding ? 1 : saturate<T>(problem_.forward.scale)) {
    if (task.part != BackwardTask::Part::kKV) sums_.q = scratch_of<T>(task, layout_.q_gradient);
    if (task.part != BackwardTask::Part::kQ) {
      sums_.k = scratch_of<T>(task, layout_.k_gradient);
      sums_.v = scratch_of<T>(task, layout_.v_gradient);
      sums_.first_key = keys_.begin;
    }
    std::fill_n(scratch_of<T>(task, layout_.zeros), std::max(layout_.qk_stride, layout_.v_stride),
                T{0});
  }

  void run() {
    const KeyGradient k = {problem_.k_gradient, sequence_.k_gradient, sums_.k, layout_.qk_stride,
                           scale_};
    const KeyGradient v = {problem_.v_gradient, sequence_.v_gradient, sums_.v, layout_.v_stride, 1};
    const Range rows = rows_to_visit();
    for (auto head = static_cast<int>(task_.heads.begin); head < task_.heads.end;
         head += task_.group) {
      start_keys(k, head);
      start_keys(v, head);
      for (std::int64_t row = rows.begin; row < rows.end; row += kChunkRows) {
        add_chunk(head, Range{row, row + kChunkRows}.within(rows));
      }
      finish_keys(k, head + task_.group);
      finish_keys(v, head + task_.group);
    }
  }

 private:
  struct KeyGradient {
    const graph::Operand& operand;
    attention::WrittenRows written;
    T* sums;
    std::int64_t stride;
    T scale;
  };

  [[nodiscard]] Range rows_to_visit() const {
    if (sums_.q != nullptr) return task_.rows;
    const Range queries = chunk_.view().queries_that_see(keys_);
    if (keys_.empty() || queries.empty()) return {};
    return {queries.begin * task_.group / kBackwardStripRows * kBackwardStripRows,
            queries.end * task_.group};
  }

  void add_chunk(int first_head, Range rows) {
    if (sums_.q != nullptr) std::fill_n(sums_.q, rows.size() * layout_.qk_stride, T{0});
    chunk_.add(first_head, rows, keys_, sums_);
    if (sums_.q == nullptr) return;
    const int group = task_.group;
    const std::int64_t end = std::min(rows.end, std::int64_t{sequence_.q_gradient.rows} * group);
    for (std::int64_t row = rows.begin; row < end; ++row) {
      write_row(sums_.q + (row - rows.begin) * layout_.qk_stride, scale_, problem_.q_gradient,
                sequence_.q_gradient, first_head + row % group, row / group);
    }
  }

  [[nodiscard]] std::int64_t sharing_heads(const KeyGradient& gradient) const {
    return problem_.forward.heads() / gradient.operand.dims[1];
  }

  void start_keys(const KeyGradient& gradient, int next_head) const {
    if (gradient.sums == nullptr || next_head % sharing_heads(gradient) != 0 || keys_.empty())
      return;
    std::fill_n(gradient.sums, keys_.size() * gradient.stride, T{0});
  }

  void finish_keys(const KeyGradient& gradient, int next_head) const {
    if (gradient.sums == nullptr || next_head % sharing_heads(gradient) != 0) return;
    const std::int64_t head = next_head / sharing_heads(gradient) - 1;
    const Range keys = task_.keys.within({0, gradient.written.rows});
    for (std::int64_t key = keys.begin; key < keys.end; ++key) {
      T* row = key < keys_.end ? gradient.sums + (key - keys.begin) * gradient.stride
                               : scratch_of<T>(task_, layout_.zeros);
      write_row(row, gradient.scale, gradient.operand, gradient.written, head, key);
    }
  }

  void write_row(T* sums, T scale, const graph::Operand& operand, attention::WrittenRows written,
                 std::int64_t head, std::int64_t row) const {
    const std::int64_t size = operand.dims[3];
    // Adding 0 keeps a negative scale from leaving -0.
    for (std::int64_t i = 0; i < size; i += kLanes<T>)
      store(sums + i, load(sums + i) * scale + T{0});
    write(sums, size, chunk_.view().row_of(operand, written.start, head, row));
  }

  const BackwardTask& task_;
  const graph::AttentionBackwardProblem& problem_;
  const BackwardScratch& layout_;
  attention::BackwardSequence sequence_;
  BackwardChunk<T> chunk_;
  /// Those of the task that the sequence has.
  Range keys_;
  T scale_;
  GradientSums<T> sums_;
};

/// A tile of dBias. Scores that share an element are computed in turn, into the same tile.
template <class T>
class BiasGradient {
 public:
  explicit BiasGradient(const BackwardTask& task)
      : task_(task),
        forward_(task.problem.forward),
        gradient_(*task.problem.bias_gradient),
        tile_(scratch_of<T>(task, task.layout.bias_gradient)),
        tile_rows_(std::clamp<std::int64_t>(sources(2, task.rows, forward_.q_extent()).size(), 1,
                                            kChunkRows)) {}

  void run() const {
    std::fill_n(tile_, tile_rows_ * kBlockKeys, T{0});
    const Range batch = sources(0, {task_.sequence, task_.sequence + 1}, forward_.batch());
    for (auto index = static_cast<int>(batch.begin); index < batch.end; ++index)
      add_sequence(index);

    for (std::int64_t row = 1; is_broadcast(2) && row < tile_rows_; ++row) {
      ScoreRow<T>{tile_, kBlockKeys}.add(tile_ + row * kBlockKeys);
    }
    for (std::int64_t row = task_.rows.begin; row < task_.rows.end; ++row) write_row(row);
  }

 private:
  [[nodiscard]] bool is_broadcast(int dim) const { return gradient_.dims[dim] == 1; }

  /// The scores, along one dim, that the task's elements gather.
  [[nodiscard]] Range sources(int dim, Range own, std::int64_t extent) const {
    return is_broadcast(dim) ? Range{0, extent} : own;
  }

  void add_sequence(int index) const {
    const attention::BackwardSequence sequence = describe_backward_sequence(task_.batch, index);
    BackwardChunk<T> chunk(task_, sequence);
    const Range heads = sources(1, task_.heads, forward_.heads());
    const Range rows = sources(2, task_.rows, sequence.forward.q_length);
    const Range keys = sources(3, task_.keys, sequence.forward.kv_length);
    for (auto head = static_cast<int>(heads.begin); head < heads.end; ++head) {
      for (std::int64_t row = rows.begin; row < rows.end; row += kChunkRows) {
        chunk.add(head, Range{row, row + kChunkRows}.within(rows), keys, {.bias = tile_});
      }
    }
  }

  void write_row(std::int64_t row) const {
    T* sums = tile_ + (row - task_.rows.begin) * kBlockKeys;
    if (is_broadcast(3)) sums[0] = std::accumulate(sums, sums + kBlockKeys, T{0});
    const auto& strides = gradient_.strides;
    const std::int64_t first = task_.sequence * strides[0] + task_.heads.begin * strides[1] +
                               row * strides[2] + task_.keys.begin * strides[3];
    write(sums, task_.keys.size(), task_.call.elements(gradient_, first));
  }

  const BackwardTask& task_;
  const graph::AttentionProblem& forward_;
  const graph::Operand& gradient_;
  T* tile_;
  std::int64_t tile_rows_;
};

/// A sink is a score whose value is 0, so its dS is -P delta.
template <class T>
void differentiate_sink(const BackwardTask& task) {
  const auto head = static_cast<int>(task.heads.begin);
  double sum = 0;
  for (int index = 0; index < task.batch.forward.batch; ++index) {
    const attention::BackwardSequence sequence = describe_backward_sequence(task.batch, index);
    BackwardChunk<T> chunk(task, sequence);
    const double sink = chunk.view().sink(head);
    for (int token = 0; token < sequence.forward.q_length; ++token) {
      const auto& row = chunk.load_row(0, token, head);
      if (!std::isinf(row.lse)) sum -= std::exp(std::min(sink - row.lse, 0.0)) * row.delta;
    }
  }
  const graph::Operand& gradient = *task.problem.sinks_gradient;
  write_one(static_cast<T>(sum), task.call.elements(gradient, head * gradient.strides[0]));
}

template <class T>
void differentiate_as(const BackwardTask& task) {
  switch (task.part) {
    case BackwardTask::Part::kBias:
      return BiasGradient<T>(task).run();
    case BackwardTask::Part::kSinks:
      return differentiate_sink<T>(task);
    default:
      return SequenceGradients<T>(task).run();
  }
}

inline void differentiate(const BackwardTask& task) {
  task.call.prepare_score_function(task.scratch);
  if (task.problem.forward.q.type == DataType::kFloat64) {
    differentiate_as<double>(task);
  } else {
    differentiate_as<float>(task);
  }
}

TREADLE_END_VECTOR_CODE
}  // namespace treadle::engines::cpu
