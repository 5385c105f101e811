// The gradients of one head of q and k, with its group of value heads, in one sequence.
//
// A decayed state cannot be divided back, so states are recomputed: one sweep keeps the state at
// the start of every run of steps, and the reverse sweep replays one run at a time.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <numeric>

#include "engines/delta_rule/cpu_head.h"

namespace treadle::engines::cpu::delta {

class GroupGradients {
 public:
  GroupGradients(const graph::DeltaRuleBackwardProblem& problem, Scratch& scratch)
      : problem_(problem),
        head_(problem, scratch),
        run_(1 + static_cast<int64_t>(std::sqrt(problem.k.dims[1]))),
        run_starts_(scratch.take(run_ * head_.state_size)),
        states_(scratch.take((run_ + 1) * head_.state_size)),
        d_state_(scratch.take(head_.state_size)),
        // Rows are stored in whole vectors, so each is padded.
        pitch_(tile::round_up(head_.keys, kWidth)),
        d_q_(scratch.take(problem.tokens() * pitch_)),
        d_k_(scratch.take(problem.k.dims[1] * pitch_)),
        d_beta_(scratch.take(head_.keys)),
        d_decay_(scratch.take(head_.keys)),
        d_output_(scratch.take(head_.columns)),
        d_update_(scratch.take(head_.columns)),
        row_(scratch.take(head_.columns)) {}

  /// What each value head of each sequence adds to the gradients of a_log and then of dt_bias.
  static int64_t sums_per_head(const graph::DeltaRule& rule) {
    return rule.decay_form == graph::DecayForm::kLogarithm ? 0 : 1 + rule.decay->dims[3];
  }

  /// `sums` has those of every head of every sequence.
  void run(const Execution& execution, int64_t index, int64_t key_head, double* sums) {
    const Sequence sequence = sequence_of(problem_, execution, index);
    const int64_t first = sequence.first_token * problem_.updates;
    const int64_t end = sequence.end_token * problem_.updates;
    std::fill(d_q_ + sequence.first_token * pitch_, d_q_ + sequence.end_token * pitch_, 0.0F);
    std::fill(d_k_ + first * pitch_, d_k_ + end * pitch_, 0.0F);
    const int64_t group = problem_.value_heads() / problem_.key_heads();
    for (int64_t head = key_head * group; head < (key_head + 1) * group; ++head) {
      head_.select(execution, sequence.batch, head);
      sums_ = sums + (index * problem_.value_heads() + head) * sums_per_head(problem_);
      std::fill_n(sums_, sums_per_head(problem_), 0.0);
      sweep(index, first, end);
    }
    for (int64_t token = sequence.first_token; token < sequence.end_token; ++token) {
      finish_row(problem_.q, problem_.gradients.q, token, d_q_ + token * pitch_);
    }
    for (int64_t step = first; step < end; ++step) {
      finish_row(problem_.k, problem_.gradients.k, step, d_k_ + step * pitch_);
    }
  }

 private:
  void sweep(int64_t index, int64_t first, int64_t end) {
    const int64_t size = head_.state_size;
    const int64_t runs = tile::ceil_div(end - first, run_);
    head_.read_state(problem_.initial_state, index, run_starts_);
    for (int64_t step = 0; step < (runs - 1) * run_; ++step) {
      float* next = run_starts_ + (step / run_ + 1) * size;
      head_.advance(first + step, step % run_ == 0 ? next - size : next, next);
    }
    head_.read_state(problem_.final_state_gradient, index, d_state_);
    for (int64_t run = runs - 1; run >= 0; --run) {
      const int64_t start = first + run * run_;
      const int64_t count = std::min(run_, end - start);
      std::copy_n(run_starts_ + run * size, size, states_);
      for (int64_t i = 0; i < count; ++i) {
        head_.advance(start + i, states_ + i * size, states_ + (i + 1) * size);
      }
      for (int64_t i = count - 1; i >= 0; --i) {
        if (head_.is_read(start + i)) undo_read(start + i, states_ + (i + 1) * size);
        undo_step(start + i, states_ + i * size);
      }
    }
    if (const auto& to = problem_.gradients.initial_state) head_.write_state(d_state_, *to, index);
  }

  void undo_read(int64_t step, const float* state) {
    const int64_t token = step / problem_.updates;
    head_.read_unit(problem_.q, token, head_.q);
    read(head_.at(problem_.output_gradient, token, head_.head), head_.values, d_output_);
    for (int64_t i = 0; i < head_.keys; ++i) {
      d_q_[token * pitch_ + i] += problem_.scale * head_.dot(state + i * head_.columns, d_output_);
      head_.add_row(d_state_ + i * head_.columns, problem_.scale * head_.q[i], d_output_);
    }
  }

  /// `state` is that before the step.
  void undo_step(int64_t step, const float* state) {
    head_.load(step);
    head_.find_update(state);
    std::fill_n(d_update_, head_.columns, 0.0F);
    for (int64_t i = 0; i < head_.keys; ++i) {
      head_.add_row(d_update_, head_.k[i], d_state_ + i * head_.columns);
    }
    for (int64_t i = 0; i < head_.keys; ++i) {
      const float* row = state + i * head_.columns;
      float* d_row = d_state_ + i * head_.columns;
      const float decay = head_.decay[i];
      const float d_erased = -decay * head_.dot(row, d_update_);
      d_k_[step * pitch_ + i] += head_.dot(d_row, head_.update) + head_.beta[i] * d_erased;
      d_beta_[i] = head_.k[i] * d_erased;
      head_.add_row(d_row, -head_.beta[i] * head_.k[i], d_update_);
      for (int j = 0; j < head_.columns; j += kWidth) store(d_row + j, decay * load(d_row + j));
      d_decay_[i] = head_.dot(d_row, row);
    }
    write_value_and_gates(step);
    if (head_.decays(step)) write_decay(step / problem_.updates);
  }

  /// Sums the channels into the first if the gate is per head. Returns how many remain.
  static int fold_for(const Operand& gate, float* channels, int count) {
    if (gate.dims[3] > 1) return count;
    channels[0] = std::accumulate(channels, channels + count, 0.0F);
    return 1;
  }

  void write_value_and_gates(int64_t step) {
    const graph::DeltaRuleOperands& to = problem_.gradients;
    for (int j = 0; j < head_.columns; ++j) row_[j] = head_.write[j] * d_update_[j];
    write(row_, head_.values, head_.at(to.v, step, head_.head));

    const int erased = fold_for(to.beta, d_beta_, head_.keys);
    if (to.write) {
      for (int j = 0; j < head_.columns; ++j) row_[j] = head_.v[j] * d_update_[j];
      write(row_, fold_for(*to.write, row_, head_.values), head_.at(*to.write, step, head_.head));
    } else {
      d_beta_[0] += head_.dot(head_.v, d_update_);
    }
    if (problem_.beta_activation != BetaActivation::kNone) {
      for (int i = 0; i < erased; ++i) {
        d_beta_[i] *= head_.beta[i] * (1 - head_.beta[i] / head_.beta_limit());
      }
    }
    write(d_beta_, erased, head_.at(to.beta, step, head_.head));
  }

  void write_decay(int64_t token) {
    const Operand& to = *problem_.gradients.decay;
    const int count = fold_for(to, d_decay_, head_.keys);
    for (int i = 0; i < count && problem_.decay_form != graph::DecayForm::kLogarithm; ++i) {
      const float z = head_.logits[i];
      const float rate = head_.rate;
      if (problem_.decay_form == graph::DecayForm::kSoftplus) {
        sums_[0] += d_decay_[i] * head_.log_decay(z);
        d_decay_[i] *= -rate * sigmoid(z);
      } else {
        d_decay_[i] *= head_.log_decay(z) * sigmoid(-rate * z) * rate;
        sums_[0] += d_decay_[i] * z;
      }
      sums_[1 + i] += d_decay_[i];
    }
    write(d_decay_, count, head_.at(to, token, head_.head));
  }

  /// `gradient` is that at the normalised row.
  void finish_row(const Operand& input, const Operand& to, int64_t row, float* gradient) const {
    if (problem_.normalizes_qk) {
      const float* unit = head_.q;
      const float factor = head_.read_unit(input, row, head_.q);
      const float along = std::inner_product(unit, unit + head_.keys, gradient, 0.0F);
      for (int i = 0; i < head_.keys; ++i) gradient[i] = factor * (gradient[i] - along * unit[i]);
    }
    write(gradient, head_.keys, head_.at(to, row, head_.key_head));
  }

  const graph::DeltaRuleBackwardProblem& problem_;
  Head head_;
  /// Steps in a run. There are no more runs than that.
  int64_t run_;
  float *run_starts_, *states_, *d_state_;
  int64_t pitch_;
  float *d_q_, *d_k_, *d_beta_, *d_decay_, *d_output_, *d_update_, *row_;
  double* sums_ = nullptr;
};

}  // namespace treadle::engines::cpu::delta
