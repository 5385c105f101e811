// The delta rule on the CPU, token by token. A task is one head of one sequence.
#include <algorithm>
#include <memory>
#include <utility>

#include "engines/attention/cpu_host.h"
#include "engines/delta_rule/cpu_gradients.h"
#include "engines/delta_rule/cpu_head.h"
#include "engines/delta_rule/engines.h"
#include "engines/knobs.h"

namespace treadle::engines {
namespace cpu::delta {
namespace {

/// Writes zeros for the tokens of no sequence.
void zero_margins(const graph::DeltaRule& rule, const Execution& execution, const Operand& result) {
  if (!rule.offsets || rule.tokens() == 0) return;
  const auto zero = [&](int64_t first_token, int64_t end_token) {
    const int64_t rows_per_token = result.dims[1] / rule.tokens();
    for (int64_t row = first_token * rows_per_token; row < end_token * rows_per_token; ++row) {
      for (int64_t i = 0; i < result.dims[2] * result.dims[3]; ++i) {
        write_one(0.0F, row_of(execution, result, 0, row, i / result.dims[3], i % result.dims[3]));
      }
    }
  };
  zero(0, clamped_offset(rule, execution, 0));
  zero(clamped_offset(rule, execution, rule.sequences()), rule.tokens());
}

class HeadOutputs {
 public:
  HeadOutputs(const graph::DeltaRuleProblem& problem, Scratch& scratch)
      : problem_(problem),
        head_(problem, scratch),
        state_(scratch.take(head_.state_size)),
        output_(scratch.take(head_.columns)) {}

  void run(const Execution& execution, int64_t index, int64_t head) {
    const Sequence sequence = sequence_of(problem_, execution, index);
    const int64_t slot = slot_of(execution, index);
    head_.select(execution, sequence.batch, head);
    head_.read_state(problem_.initial_state, slot, state_);
    for (int64_t token = sequence.first_token; token < sequence.end_token; ++token) {
      for (int i = 0; i < problem_.updates; ++i) {
        head_.advance(token * problem_.updates + i, state_, state_);
      }
      if (problem_.output) write_output(token);
    }
    if (problem_.final_state && slot >= 0) head_.write_state(state_, *problem_.final_state, slot);
  }

 private:
  /// Negative if the sequence has no state in the pool.
  [[nodiscard]] int64_t slot_of(const Execution& execution, int64_t index) const {
    const auto& slots = problem_.state_slots;
    if (!slots) return index;
    const int64_t slot = integer_at(execution, *slots, index * slots->strides[0]);
    return slot < problem_.initial_state->dims[0] ? slot : -1;
  }

  void write_output(int64_t token) {
    head_.read_unit(problem_.q, token, head_.q);
    std::fill_n(output_, head_.columns, 0.0F);
    for (int64_t i = 0; i < head_.keys; ++i) {
      head_.add_row(output_, problem_.scale * head_.q[i], state_ + i * head_.columns);
    }
    write(output_, head_.values, head_.at(*problem_.output, token, head_.head));
  }

  const graph::DeltaRuleProblem& problem_;
  Head head_;
  float *state_, *output_;
};

/// Threads, each of which makes a Task in scratch memory of its own.
template <class Task>
class Team {
 public:
  template <class Problem>
  Team(const Problem& problem, int heads, Knobs knobs)
      : heads_(heads), tasks_(problem.sequences() * heads) {
    // A few microseconds of work, which is what calling on a thread costs.
    constexpr double kElementsPerThread = 1 << 14;
    const double rows = static_cast<double>(problem.sequences()) +
                        static_cast<double>(problem.v.dims[0] * problem.v.dims[1]);
    const double elements =
        rows * problem.value_heads() * problem.key_size() * problem.value_size();
    const double useful = std::min(elements / kElementsPerThread, static_cast<double>(tasks_));
    threads_ = static_cast<int>(std::clamp<double>(useful, 1, default_thread_count()));
    take_knob(knobs, "threads", threads_, 1, kMostThreads);
    refuse_unknown_knobs(knobs, "cpu");
    reserve_threads(threads_);
    Scratch counter;
    [[maybe_unused]] const Task task(problem, counter);
    floats_ = counter.used();
  }

  [[nodiscard]] std::size_t bytes() const { return sizeof(float) * floats_ * threads_; }

  template <class Problem, class... Rest>
  void run(const Problem& problem, const Execution& execution, Rest... rest) const {
    parallel_for(tasks_, threads_, [&](int64_t task, int worker) {
      Scratch scratch(static_cast<float*>(execution.workspace) + worker * floats_);
      Task(problem, scratch).run(execution, task / heads_, task % heads_, rest...);
    });
  }

 private:
  int heads_;
  int64_t tasks_;
  int threads_;
  int64_t floats_;
};

class Forward final : public Executable {
 public:
  Forward(graph::DeltaRuleProblem problem, const Knobs& knobs)
      : problem_(std::move(problem)), team_(problem_, problem_.value_heads(), knobs) {}

  [[nodiscard]] std::size_t workspace_bytes() const override { return team_.bytes(); }

  void run(const Execution& execution) const override {
    if (problem_.output) zero_margins(problem_, execution, *problem_.output);
    team_.run(problem_, execution);
  }

 private:
  graph::DeltaRuleProblem problem_;
  Team<HeadOutputs> team_;
};

class Backward final : public Executable {
 public:
  Backward(graph::DeltaRuleBackwardProblem problem, const Knobs& knobs)
      : problem_(std::move(problem)),
        team_(problem_, problem_.key_heads(), knobs),
        sums_per_head_(GroupGradients::sums_per_head(problem_)) {}

  [[nodiscard]] std::size_t workspace_bytes() const override {
    return team_.bytes() +
           sizeof(double) * problem_.sequences() * problem_.value_heads() * sums_per_head_;
  }

  void run(const Execution& execution) const override {
    const graph::DeltaRuleOperands& to = problem_.gradients;
    for (const Operand* result : {&to.q, &to.k, &to.v, &to.beta}) {
      zero_margins(problem_, execution, *result);
    }
    if (to.decay) zero_margins(problem_, execution, *to.decay);
    if (to.write) zero_margins(problem_, execution, *to.write);

    double* sums = static_cast<double*>(execution.workspace) + team_.bytes() / sizeof(double);
    team_.run(problem_, execution, sums);
    for (int64_t head = 0; head < problem_.value_heads(); ++head) {
      if (to.a_log) write_one(total(sums, head, 0), row_of(execution, *to.a_log, head));
      for (int64_t i = 0; to.dt_bias && i < to.dt_bias->dims[1]; ++i) {
        write_one(total(sums, head, 1 + i), row_of(execution, *to.dt_bias, head, i));
      }
    }
  }

 private:
  [[nodiscard]] float total(const double* sums, int64_t head, int64_t which) const {
    double sum = 0;
    for (int64_t i = 0; i < problem_.sequences(); ++i) {
      sum += sums[(i * problem_.value_heads() + head) * sums_per_head_ + which];
    }
    return static_cast<float>(sum);
  }

  graph::DeltaRuleBackwardProblem problem_;
  Team<GroupGradients> team_;
  int64_t sums_per_head_;
};

template <class Pass, class Problem>
std::unique_ptr<Executable> build(const Problem& problem, Device /*device*/, const Knobs& knobs) {
  return std::make_unique<Pass>(problem, knobs);
}

}  // namespace
}  // namespace cpu::delta

const DeltaRuleEngine kCpuDeltaRule = {
    .name = "cpu", .decline = cpu::decline, .build = cpu::delta::build<cpu::delta::Forward>};
const DeltaRuleBackwardEngine kCpuDeltaRuleBackward = {
    .name = "cpu", .decline = cpu::decline, .build = cpu::delta::build<cpu::delta::Backward>};

}  // namespace treadle::engines
