// One value head of one sequence on the CPU: its inputs as floats, and a step of the recurrence.
// A step is one row of k and v. The first of a token's steps decays, and the last is read by q.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <numeric>

#include "engines/cpu/convert.h"
#include "engines/cpu/indices.h"
#include "graph/delta_rule_node.h"

namespace treadle::engines::cpu::delta {

using graph::Operand;
using std::int64_t;

inline constexpr int kWidth = kLanes<float>;

inline float sigmoid(float x) { return 1 / (1 + std::exp(-x)); }
inline float softplus(float x) { return std::max(x, 0.0F) + std::log1p(std::exp(-std::abs(x))); }

/// Hands out a thread's scratch memory in whole vectors. Without memory, it only counts.
class Scratch {
 public:
  explicit Scratch(float* memory = nullptr) : memory_(memory) {}

  float* take(int64_t count) {
    float* taken = memory_ == nullptr ? nullptr : memory_ + used_;
    used_ += tile::round_up<int64_t>(count, kWidth);
    return taken;
  }
  [[nodiscard]] int64_t used() const { return used_; }

 private:
  float* memory_;
  int64_t used_ = 0;
};

/// The innermost axis of an operand, at these indices of the others.
template <class... Indices>
Elements row_of(const Execution& execution, const Operand& operand, Indices... indices) {
  int64_t first = 0;
  int axis = 0;
  ((first += indices * operand.strides[axis++]), ...);
  return {execution.addresses[operand.id], operand.type, first, operand.strides.back()};
}

struct Sequence {
  int64_t batch, first_token, end_token;
};

inline int64_t clamped_offset(const graph::DeltaRule& rule, const Execution& execution, int64_t i) {
  const int64_t offset = integer_at(execution, *rule.offsets, i * rule.offsets->strides[0]);
  return std::clamp<int64_t>(offset, 0, rule.tokens());
}

inline Sequence sequence_of(const graph::DeltaRule& rule, const Execution& execution, int64_t i) {
  if (!rule.offsets) return {i, 0, rule.tokens()};
  const int64_t first = clamped_offset(rule, execution, i);
  return {0, first, std::max(first, clamped_offset(rule, execution, i + 1))};
}

/// Rows of V floats are padded with zeros to `columns`, and a state is K of them.
struct Head {
  Head(const graph::DeltaRule& problem, Scratch& scratch)
      : rule(problem),
        keys(problem.key_size()),
        values(problem.value_size()),
        columns(tile::round_up(values, kWidth)),
        state_size(int64_t{keys} * columns),
        q(scratch.take(keys)),
        k(scratch.take(keys)),
        beta(scratch.take(keys)),
        logits(scratch.take(keys)),
        decay(scratch.take(keys)),
        bias(scratch.take(keys)),
        v(scratch.take(columns)),
        write(scratch.take(columns)),
        update(scratch.take(columns)) {}

  void select(const Execution& call, int64_t batch_index, int64_t value_head) {
    execution = &call;
    batch = batch_index;
    head = value_head;
    key_head = head / (rule.value_heads() / rule.key_heads());
    rate = rule.a_log ? std::exp(read_one<float>(row_of(call, *rule.a_log, head))) : 1;
    std::fill_n(bias, keys, 0.0F);
    if (rule.dt_bias) read(row_of(call, *rule.dt_bias, head), keys, bias);
  }

  [[nodiscard]] Elements at(const Operand& operand, int64_t row, int64_t its_head) const {
    return row_of(*execution, operand, batch, row, its_head);
  }

  /// `index` below 0 gives zeros.
  void read_state(const std::optional<Operand>& operand, int64_t index, float* state) const {
    if (!operand || index < 0) {
      std::fill_n(state, state_size, 0.0F);
      return;
    }
    read(Block{row_of(*execution, *operand, index, head), operand->strides[2], keys, values}, state,
         columns);
  }

  void write_state(const float* state, const Operand& operand, int64_t index) const {
    for (int64_t i = 0; i < keys; ++i) {
      cpu::write(state + i * columns, values, row_of(*execution, operand, index, head, i));
    }
  }

  /// Returns the factor by which the row was normalised.
  float read_unit(const Operand& operand, int64_t row, float* to) const {
    read(at(operand, row, key_head), keys, to);
    if (!rule.normalizes_qk) return 1;
    const float factor = 1 / std::sqrt(std::inner_product(to, to + keys, to, 0.0F) + 1e-6F);
    for (int i = 0; i < keys; ++i) to[i] *= factor;
    return factor;
  }

  [[nodiscard]] float log_decay(float logit) const {
    if (rule.decay_form == graph::DecayForm::kSoftplus) return -rate * softplus(logit);
    if (rule.decay_form == graph::DecayForm::kLogarithm) return logit;
    return rule.lower_bound * sigmoid(rate * logit);
  }

  [[nodiscard]] bool decays(int64_t step) const { return rule.decay && step % rule.updates == 0; }
  [[nodiscard]] bool is_read(int64_t step) const { return (step + 1) % rule.updates == 0; }
  [[nodiscard]] float beta_limit() const {
    return rule.beta_activation == BetaActivation::kDoubledSigmoid ? 2 : 1;
  }

  /// Reads all of a step's inputs but q. A gate that is per head fills every channel.
  void load(int64_t step) {
    read_unit(rule.k, step, k);
    read(at(rule.v, step, head), values, v);
    const auto erased = static_cast<int>(rule.beta.dims[3]);
    read(at(rule.beta, step, head), erased, beta);
    if (rule.beta_activation != BetaActivation::kNone) {
      for (int i = 0; i < erased; ++i) beta[i] = beta_limit() * sigmoid(beta[i]);
    }
    std::fill(beta + erased, beta + keys, beta[0]);
    if (rule.write) {
      read(at(*rule.write, step, head), values, write);
    } else {
      std::fill_n(write, columns, beta[0]);
    }
    if (!decays(step)) {
      std::fill_n(decay, keys, 1.0F);
      return;
    }
    const auto decayed = static_cast<int>(rule.decay->dims[3]);
    read(at(*rule.decay, step / rule.updates, head), decayed, logits);
    for (int i = 0; i < decayed; ++i) {
      logits[i] += bias[i];
      decay[i] = std::exp(log_decay(logits[i]));
    }
    std::fill(decay + decayed, decay + keys, decay[0]);
  }

  /// `to += factor * row`.
  void add_row(float* to, float factor, const float* row) const {
    for (int j = 0; j < columns; j += kWidth) {
      store(to + j, cpu::load(to + j) + factor * cpu::load(row + j));
    }
  }

  [[nodiscard]] float dot(const float* a, const float* b) const {
    Vector<float> sums = {};
    for (int j = 0; j < columns; j += kWidth) sums += cpu::load(a + j) * cpu::load(b + j);
    return sum_of_lanes<float>(sums);
  }

  /// Sets `update`, the row that the loaded step adds to the state along k.
  void find_update(const float* state) const {
    for (int j = 0; j < columns; ++j) update[j] = write[j] * v[j];
    for (int64_t i = 0; i < keys; ++i) {
      add_row(update, -beta[i] * k[i] * decay[i], state + i * columns);
    }
  }

  /// Takes a step. `to` may be `from`.
  void advance(int64_t step, const float* from, float* to) {
    load(step);
    find_update(from);
    for (int64_t i = 0; i < keys; ++i) {
      const float kept = decay[i];
      const float key = k[i];
      for (int64_t j = 0, at = i * columns; j < columns; j += kWidth) {
        store(to + at + j, kept * cpu::load(from + at + j) + key * cpu::load(update + j));
      }
    }
  }

  const graph::DeltaRule& rule;
  int keys, values, columns;
  int64_t state_size;
  float *q, *k, *beta, *logits, *decay, *bias, *v, *write, *update;

  const Execution* execution = nullptr;
  int64_t batch = 0, head = 0, key_head = 0;
  /// exp(a_log).
  float rate = 1;
};

}  // namespace treadle::engines::cpu::delta
