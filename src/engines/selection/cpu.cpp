// Scores, their top-k and selected attention on the CPU, in double. A task takes one group of one
// query. The keys' gradients take a second pass, in which each thread owns some of the keys and
// meets the queries in order; so the thread count changes no result.
#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "engines/attention/cpu_host.h"
#include "engines/cpu/doubles.h"
#include "engines/cpu/top_k.h"
#include "engines/knobs.h"
#include "engines/selection/operands.h"

namespace treadle::engines::cpu {
namespace {

using graph::SelectionProblem;
using std::int64_t;
using Form = graph::Selection::Form;
using Role = graph::Selection::Role;
using enum graph::Selection::Role;

double dot(const double* a, const double* b, int count) {
  return std::transform_reduce(a, a + count, b, 0.0);
}

void add_scaled(double* to, double factor, const double* from, int count) {
  for (int i = 0; i < count; ++i) to[i] += factor * from[i];
}

/// Hands out the doubles of a workspace, or without one counts them.
class Arena {
 public:
  explicit Arena(void* start) : start_(static_cast<double*>(start)) {}

  double* take(int64_t count) {
    const int64_t first = std::exchange(taken_, taken_ + count);
    return start_ == nullptr ? nullptr : start_ + first;
  }
  [[nodiscard]] int64_t taken() const { return taken_; }

 private:
  double* start_;
  int64_t taken_ = 0;
};

/// Every key's row of K, then of V. The gradients lie alike.
struct Keys {
  Keys(const SelectionProblem& p, Arena& arena)
      : count(int64_t{p.batch} * p.keys * p.groups),
        pitch(p.size + p.value_size),
        rows(arena.take(count * pitch)),
        gradients(arena.take(p.has(kKGradient) ? count * pitch : 0)) {}

  int64_t count, pitch;
  double *rows, *gradients;
};

/// A thread's memory. The rows are those of a group's heads.
struct Scratch {
  Scratch(const SelectionProblem& p, Arena arena)
      : q(arena.take(int64_t{p.group_heads()} * p.size)),
        q_gradient(arena.take(int64_t{p.group_heads()} * p.size)),
        output(arena.take(p.value_size)),
        output_gradient(arena.take(p.value_size)),
        factors(arena.take(p.group_heads())),
        factor_gradients(arena.take(p.group_heads())),
        scores(arena.take(p.columns)),
        order(reinterpret_cast<int64_t*>(arena.take(p.columns))),
        doubles(arena.taken()) {}

  double *q, *q_gradient, *output, *output_gradient, *factors, *factor_gradients, *scores;
  int64_t* order;
  int64_t doubles;
};

/// In the pass for the keys' gradients, a thread takes the keys whose number leaves `remainder`.
struct KeyShare {
  int remainder, divisor;
};

struct Call {
  const SelectionProblem& p;
  const Execution& execution;
  const BatchKernels& kernels;
  selection::Sequences sequences;
  Keys keys;

  [[nodiscard]] std::byte* address(Role role, int batch, int row, int head, int64_t column) const {
    const selection::Strided tensor = strided(p, role, execution);
    return static_cast<std::byte*>(tensor.data) +
           tensor.offset(batch, row, head, static_cast<int>(column)) * size_of(p[role].type);
  }
  void read(Role role, int batch, int row, int head, int64_t count, double* to) const {
    read_doubles(kernels, p[role].type, address(role, batch, row, head, 0), p[role].strides.back(),
                 count, to);
  }
  void write(Role role, int batch, int row, int head, int64_t count, const double* from,
             int64_t column = 0) const {
    write_doubles(kernels, p[role].type, from, count, address(role, batch, row, head, column),
                  p[role].strides.back());
  }

  /// Calls `body(batch, row, group)` for the `index`-th of tensors of so many rows.
  template <class Body>
  void locate(int64_t index, int rows, const Body& body) const {
    body(static_cast<int>(index / p.groups / rows), static_cast<int>(index / p.groups % rows),
         static_cast<int>(index % p.groups));
  }

  void read_key(int64_t index) const {
    locate(index, p.keys, [&](int batch, int row, int group) {
      double* const to = keys.rows + index * keys.pitch;
      read(kK, batch, row, group, p.size, to);
      if (p.has(kV)) read(kV, batch, row, group, p.value_size, to + p.size);
      if (p.has(kKGradient)) std::fill_n(keys.gradients + index * keys.pitch, keys.pitch, 0);
      if (!p.has(kKDescale)) return;
      double descale = 1;
      read(kKDescale, batch, row, group, 1, &descale);
      for (int i = 0; i < p.size; ++i) to[i] *= descale;
    });
  }

  void write_key_gradient(int64_t index) const {
    locate(index, p.keys, [&](int batch, int row, int group) {
      const double* const from = keys.gradients + index * keys.pitch;
      write(kKGradient, batch, row, group, p.size, from);
      if (p.has(kV)) write(kVGradient, batch, row, group, p.value_size, from + p.size);
    });
  }
};

/// One group of one query.
class Task {
 public:
  Task(const Call& call, const Scratch& scratch, int batch, int row, int group)
      : call_(call),
        p_(call.p),
        s_(scratch),
        sequence_(call.sequences.of_query(batch, row)),
        row_(row),
        group_(group),
        heads_(p_.group_heads()),
        visible_(sequence_.visible(row)) {
    for (int head = 0; head < heads_; ++head) read_head(kQ, head, p_.size, q(head));
    std::fill_n(s_.q_gradient, heads_ * p_.size, 0);
    std::fill_n(s_.factor_gradients, heads_, 0);
    if (p_.form == Form::kAttention) return;
    read_head(p_.has(kLse) ? kLse : kWeights, 0, heads_, s_.factors);
    if (!p_.has(kQDescale)) return;
    read_head(kQDescale, 0, heads_, s_.factor_gradients);
    for (int head = 0; head < heads_; ++head) s_.factors[head] *= s_.factor_gradients[head];
  }

  void run(std::optional<KeyShare> share) const {
    if (p_.form == Form::kScores) {
      score(p_.has(kLse) ? 0 : -HUGE_VAL);
      call_.write(kScores, sequence_.batch, row_, group_, p_.columns, s_.scores);
    } else if (p_.form == Form::kTopKeys) {
      choose();
    } else if (p_.form == Form::kScoresBackward) {
      differentiate_scores(share);
    } else {
      const int blocks = list_blocks();
      for (int head = 0; head < heads_; ++head) {
        p_.form == Form::kAttention ? attend(head, blocks) : differentiate(head, blocks, share);
      }
    }
    if (!p_.has(kQGradient) || share) return;
    for (int head = 0; head < heads_; ++head) {
      write_head(kQGradient, head, p_.size, q_gradient(head));
    }
  }

 private:
  void read_head(Role role, int head, int count, double* to) const {
    call_.read(role, sequence_.batch, row_, group_ * heads_ + head, count, to);
  }
  void write_head(Role role, int head, int count, const double* from) const {
    call_.write(role, sequence_.batch, row_, group_ * heads_ + head, count, from);
  }
  [[nodiscard]] std::int32_t& index(Role role, int64_t slot) const {
    return *reinterpret_cast<std::int32_t*>(
        call_.address(role, sequence_.batch, row_, group_, slot));
  }

  [[nodiscard]] double* q(int head) const { return s_.q + int64_t{head} * p_.size; }
  [[nodiscard]] double* q_gradient(int head) const {
    return s_.q_gradient + int64_t{head} * p_.size;
  }
  [[nodiscard]] int64_t place_of(int key) const {
    const int64_t row = int64_t{sequence_.batch} * p_.keys + sequence_.first_key + key;
    return (row * p_.groups + group_) * call_.keys.pitch;
  }
  [[nodiscard]] const double* k(int key) const { return call_.keys.rows + place_of(key); }
  [[nodiscard]] double* k_gradient(int key) const { return call_.keys.gradients + place_of(key); }

  [[nodiscard]] bool owns(std::optional<KeyShare> share, int key) const {
    return !share || (sequence_.first_key + key) % share->divisor == share->remainder;
  }

  /// Calls `body(column, key)` for each visible key.
  template <class Body>
  void for_each_scored(const Body& body) const {
    const bool is_listed = p_.has(kIndices);
    for (int i = 0; i < (is_listed ? p_.columns : visible_); ++i) {
      const int key = is_listed ? index(kIndices, i) : i;
      if (key >= 0 && key < visible_) body(i / p_.block, key);
    }
  }

  [[nodiscard]] double term(int head, int key) const {
    const double product = dot(q(head), k(key), p_.size);
    const double factor = s_.factors[head];
    if (p_.has(kLse)) return std::isinf(factor) ? 0 : std::exp(p_.scale * product - factor);
    return p_.scale * factor * (product < 0 ? 0 : product);
  }

  void score(double hidden) const {
    std::fill_n(s_.scores, p_.columns, hidden);
    int64_t previous = -1;
    for_each_scored([&](int64_t column, int key) {
      if (std::exchange(previous, column) != column) s_.scores[column] = 0;
      for (int head = 0; head < heads_; ++head) s_.scores[column] += term(head, key);
    });
  }

  void choose() const {
    score(-HUGE_VAL);
    const int count =
        sequence_.competing(row_, static_cast<int>(p_.block), static_cast<int>(p_.reserved.last));
    for (int i = 0; i < count; ++i) {
      if (i < p_.reserved.first) s_.scores[i] = -HUGE_VAL;
      // Ties are those of the scores as they are stored.
      if (p_[kScores].type == DataType::kFloat32) s_.scores[i] = static_cast<float>(s_.scores[i]);
    }
    choose_highest(s_.scores, count, p_.top_k, s_.order, [&](int64_t slot, int key, double value) {
      index(kChosen, slot) = key;
      call_.write(kScores, sequence_.batch, row_, group_, 1, &value, slot);
    });
  }

  void differentiate_scores(std::optional<KeyShare> share) const {
    call_.read(kGradient, sequence_.batch, row_, group_, p_.columns, s_.scores);
    for_each_scored([&](int64_t column, int key) {
      if (!owns(share, key)) return;
      const double gradient = p_.scale * s_.scores[column];
      for (int head = 0; head < heads_; ++head) {
        const double product = dot(q(head), k(key), p_.size);
        if (product <= 0) continue;
        s_.factor_gradients[head] += gradient * product;
        add_scaled(share ? k_gradient(key) : q_gradient(head), gradient * s_.factors[head],
                   share ? q(head) : k(key), p_.size);
      }
    });
    if (!share) write_head(kWeightGradient, 0, heads_, s_.factor_gradients);
  }

  /// Puts each visible block in `order` once, and returns their count.
  [[nodiscard]] int list_blocks() const {
    int64_t* end = s_.order;
    for (int slot = 0; slot < p_.columns; ++slot) {
      const int block = index(kIndices, slot);
      if (block >= 0 && block * p_.block < visible_) *end++ = block;
    }
    std::sort(s_.order, end);
    return static_cast<int>(std::unique(s_.order, end) - s_.order);
  }

  template <class Body>
  void for_each_attended(int blocks, const Body& body) const {
    for (int i = 0; i < blocks; ++i) {
      const int64_t first = s_.order[i] * p_.block;
      const int64_t end = std::min<int64_t>(first + p_.block, visible_);
      for (int64_t key = first; key < end; ++key) body(static_cast<int>(key));
    }
  }

  void attend(int head, int blocks) const {
    double peak = -HUGE_VAL;
    double total = 0;
    const auto rescale = [&](double factor) {
      for (int i = 0; i < p_.value_size; ++i) s_.output[i] *= factor;
    };
    std::fill_n(s_.output, p_.value_size, 0);
    for_each_attended(blocks, [&](int key) {
      const double logit = p_.scale * dot(q(head), k(key), p_.size);
      if (logit > peak) {
        const double shrink = std::exp(std::exchange(peak, logit) - logit);
        total *= shrink;
        rescale(shrink);
      }
      const double weight = std::exp(logit - peak);
      total += weight;
      add_scaled(s_.output, weight, k(key) + p_.size, p_.value_size);
    });
    if (total != 0) rescale(1 / total);
    const double lse = peak + std::log(total);
    write_head(kOutput, head, p_.value_size, s_.output);
    write_head(kLse, head, 1, &lse);
  }

  void differentiate(int head, int blocks, std::optional<KeyShare> share) const {
    read_head(kOutput, head, p_.value_size, s_.output);
    read_head(kGradient, head, p_.value_size, s_.output_gradient);
    const double delta = dot(s_.output, s_.output_gradient, p_.value_size);
    for_each_attended(blocks, [&](int key) {
      if (!owns(share, key)) return;
      const double weight = std::exp(p_.scale * dot(q(head), k(key), p_.size) - s_.factors[head]);
      const double gradient =
          p_.scale * weight * (dot(s_.output_gradient, k(key) + p_.size, p_.value_size) - delta);
      if (!share) return add_scaled(q_gradient(head), gradient, k(key), p_.size);
      add_scaled(k_gradient(key), gradient, q(head), p_.size);
      add_scaled(k_gradient(key) + p_.size, weight, s_.output_gradient, p_.value_size);
    });
  }

  const Call& call_;
  const SelectionProblem& p_;
  const Scratch& s_;
  selection::Sequence sequence_;
  int row_, group_, heads_, visible_;
};

class CpuSelection final : public Executable {
 public:
  CpuSelection(SelectionProblem problem, int threads) : p_(std::move(problem)), threads_(threads) {
    reserve_threads(threads);
  }

  [[nodiscard]] std::size_t workspace_bytes() const override {
    Arena arena(nullptr);
    [[maybe_unused]] const Keys keys(p_, arena);
    return sizeof(double) * (arena.taken() + threads_ * scratch_doubles_);
  }

  void run(const Execution& execution) const override {
    Arena arena(execution.workspace);
    const Call call = {p_, execution, kernels_, sequences_of(p_, execution), Keys(p_, arena)};
    double* const scratches = arena.take(threads_ * scratch_doubles_);
    const auto run_task = [&](int64_t task, int worker, std::optional<KeyShare> share) {
      const Scratch scratch(p_, Arena(scratches + worker * scratch_doubles_));
      call.locate(task, p_.queries, [&](int batch, int row, int group) {
        Task(call, scratch, batch, row, group).run(share);
      });
    };
    const int64_t tasks = int64_t{p_.batch} * p_.queries * p_.groups;
    parallel_for(call.keys.count, threads_,
                 [&](int64_t key, int /*worker*/) { call.read_key(key); });
    parallel_for(tasks, threads_, [&](int64_t task, int worker) { run_task(task, worker, {}); });
    if (!p_.has(kKGradient)) return;
    parallel_for(threads_, threads_, [&](int64_t part, int worker) {
      const KeyShare share = {static_cast<int>(part), threads_};
      for (int64_t task = 0; task < tasks; ++task) run_task(task, worker, share);
    });
    parallel_for(call.keys.count, threads_,
                 [&](int64_t key, int /*worker*/) { call.write_key_gradient(key); });
  }

 private:
  SelectionProblem p_;
  int threads_;
  int64_t scratch_doubles_ = Scratch(p_, Arena(nullptr)).doubles;
  const BatchKernels& kernels_ = batch_kernels(std::min(widest_vector_bytes(), 32));
};

std::unique_ptr<Executable> build(const SelectionProblem& problem, Device /*device*/,
                                  const Knobs& knobs) {
  Knobs unused = knobs;
  int threads = 0;
  take_knob(unused, "threads", threads, 1, kMostThreads);
  refuse_unknown_knobs(unused, "cpu");
  return std::make_unique<CpuSelection>(problem, threads > 0 ? threads : default_thread_count());
}

}  // namespace
}  // namespace treadle::engines::cpu

namespace treadle::engines {

const SelectionEngine kCpuSelection = {"cpu", cpu::decline, cpu::build};

}  // namespace treadle::engines
