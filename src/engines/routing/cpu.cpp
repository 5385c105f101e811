// Routing, sorting, combining and grouped reduction on the CPU, in double. One thread makes each
// result, so the thread count changes none.
#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <numeric>

#include "engines/attention/cpu_host.h"
#include "engines/cpu/doubles.h"
#include "engines/cpu/folds.h"
#include "engines/cpu/indices.h"
#include "engines/cpu/thread_pool.h"
#include "engines/cpu/top_k.h"
#include "engines/knobs.h"
#include "engines/routing/engines.h"

namespace treadle::engines::cpu {
namespace {

using graph::Operand;
using std::int64_t;

constexpr int64_t kElementsPerThread = 1 << 15;

using Batch = std::array<double, kBatchElements>;

int64_t offset_in(const Operand& operand, int64_t row, int64_t column = 0) {
  return row * operand.strides[0] + column * operand.strides.back();
}

std::byte* address_in(const Execution& execution, const Operand& operand, int64_t row,
                      int64_t column = 0) {
  return static_cast<std::byte*>(execution.addresses[operand.id]) +
         offset_in(operand, row, column) * size_of(operand.type);
}

std::int32_t& int32_in(const Execution& execution, const Operand& operand, int64_t row,
                       int64_t column = 0) {
  return *reinterpret_cast<std::int32_t*>(address_in(execution, operand, row, column));
}

/// Calls `body(first, count)` for runs that fit a batch.
template <class Body>
void for_each_run(int64_t columns, const Body& body) {
  for (int64_t first = 0; first < columns; first += kBatchElements) {
    body(first, static_cast<int>(std::min<int64_t>(columns - first, kBatchElements)));
  }
}

template <class Problem>
class CpuStep : public Executable {
 protected:
  /// `elements` are those that it reads.
  CpuStep(Problem problem, int threads, int64_t elements)
      : problem_(std::move(problem)),
        threads_(static_cast<int>(std::clamp<int64_t>(elements / kElementsPerThread, 1, threads))) {
    reserve_threads(threads_);
  }

  [[nodiscard]] const Problem& problem() const { return problem_; }
  [[nodiscard]] int threads() const { return threads_; }

  /// These move some of one row's floats.
  void read(const Execution& execution, const Operand& operand, int64_t row, int64_t column,
            int64_t count, double* to) const {
    read_doubles(kernels_, operand.type, address_in(execution, operand, row, column),
                 operand.strides.back(), count, to);
  }

  void write(const Execution& execution, const Operand& operand, int64_t row, int64_t column,
             int count, const double* from) const {
    write_doubles(kernels_, operand.type, from, count, address_in(execution, operand, row, column),
                  operand.strides.back());
  }

  [[nodiscard]] double factor(const Execution& execution, const std::optional<Operand>& factors,
                              int64_t row, int64_t column = 0) const {
    double value = 1;
    if (factors) read(execution, *factors, row, column, 1, &value);
    return value;
  }

 private:
  Problem problem_;
  int threads_;
  const BatchKernels& kernels_ = batch_kernels(std::min(widest_vector_bytes(), 32));
};

class CpuTopK final : public CpuStep<graph::TopKProblem> {
 public:
  CpuTopK(const graph::TopKProblem& problem, int threads)
      : CpuStep(problem, threads, problem.logits.dims[0] * problem.logits.dims[1]) {}

  [[nodiscard]] std::size_t workspace_bytes() const override {
    return 2 * sizeof(double) * threads() * experts();
  }

  void run(const Execution& execution) const override {
    const int64_t k = problem().experts.dims[1];
    parallel_for(problem().logits.dims[0], threads(), [&](int64_t token, int worker) {
      double* const logits = static_cast<double*>(execution.workspace) + 2 * experts() * worker;
      auto* const order = reinterpret_cast<int64_t*>(logits + experts());
      const int64_t length = length_of(execution, token);
      read(execution, problem().logits, token, 0, length, logits);
      const auto put = [&](int64_t slot, int index, double score) {
        int32_in(execution, problem().experts, token, slot) = index;
        write(execution, problem().scores, token, slot, 1, &score);
      };
      if (!problem().routes) return choose_highest(logits, length, k, order, put);
      std::iota(order, order + length, 0);
      std::partial_sort(order, order + k, order + length, by_falling_score(logits));
      const auto weight = [&](int64_t slot) {
        return std::exp(logits[order[slot]] - logits[order[0]]);
      };
      double total = 0;
      for (int64_t slot = 0; slot < k; ++slot) total += weight(slot);
      for (int64_t slot = 0; slot < k; ++slot) {
        put(slot, static_cast<int>(order[slot]), weight(slot) / total);
      }
    });
  }

 private:
  [[nodiscard]] int64_t experts() const { return problem().logits.dims[1]; }

  [[nodiscard]] int64_t length_of(const Execution& execution, int64_t row) const {
    const auto& lengths = problem().lengths;
    if (!lengths) return experts();
    return std::clamp<int64_t>(integer_at(execution, *lengths, row * lengths->strides[0]), 0,
                               experts());
  }
};

class CpuSort final : public CpuStep<graph::SortProblem> {
 public:
  CpuSort(const graph::SortProblem& problem, int /*threads*/) : CpuStep(problem, 1, 0) {}

  [[nodiscard]] std::size_t workspace_bytes() const override {
    return sizeof(int) * (problem().expert_count() + 1);
  }

  void run(const Execution& execution) const override {
    const graph::SortProblem& p = problem();
    const int64_t dropped = p.expert_count();
    const auto for_each_choice = [&](const auto& body) {
      for (int token = 0; token < p.experts.dims[0]; ++token) {
        for (int slot = 0; slot < p.experts.dims[1]; ++slot) {
          const int64_t expert =
              integer_at(execution, p.experts, offset_in(p.experts, token, slot));
          body(token, slot, expert >= 0 && expert < dropped ? expert : dropped);
        }
      }
    };
    int* const next_rows = static_cast<int*>(execution.workspace);
    std::fill_n(next_rows, dropped + 1, 0);
    for_each_choice([&](int /*token*/, int /*slot*/, int64_t bucket) { ++next_rows[bucket]; });
    std::exclusive_scan(next_rows, next_rows + dropped + 1, next_rows, 0);
    for (int64_t i = 0; i <= dropped; ++i) int32_in(execution, p.offsets, i) = next_rows[i];
    for_each_choice([&](int token, int slot, int64_t bucket) {
      const int row = next_rows[bucket]++;
      int32_in(execution, p.tokens, row) = bucket == dropped ? -1 : token;
      int32_in(execution, p.rows, token, slot) = bucket == dropped ? -1 : row;
      if (!p.scores) return;
      constexpr double kZero = 0;
      std::memcpy(address_in(execution, p.scores->sorted, row),
                  bucket == dropped ? static_cast<const void*>(&kZero)
                                    : address_in(execution, p.scores->given, token, slot),
                  size_of(p.scores->given.type));
    });
  }
};

class CpuCombine final : public CpuStep<graph::CombineProblem> {
 public:
  CpuCombine(const graph::CombineProblem& problem, int threads)
      : CpuStep(problem, threads, problem.rows.dims[0] * problem.rows.dims[1] * problem.x.dims[1]) {
  }

  void run(const Execution& execution) const override {
    const graph::CombineProblem& p = problem();
    parallel_for(p.rows.dims[0], threads(), [&](int64_t token, int /*worker*/) {
      for_each_run(p.x.dims[1], [&](int64_t first, int count) {
        Batch sums;
        Batch values;
        std::fill_n(sums.begin(), count, 0);
        for (int64_t slot = 0; slot < p.rows.dims[1]; ++slot) {
          const int64_t row = integer_at(execution, p.rows, offset_in(p.rows, token, slot));
          if (row < 0 || row >= p.x.dims[0]) continue;
          read(execution, p.x, row, first, count, values.data());
          const double score = factor(execution, p.scores, token, slot);
          for (int i = 0; i < count; ++i) sums[i] += score * values[i];
        }
        write(execution, p.result, token, first, count, sums.data());
      });
    });
  }
};

class CpuGroupedReduce final : public CpuStep<graph::GroupedReduceProblem> {
 public:
  CpuGroupedReduce(const graph::GroupedReduceProblem& problem, int threads)
      : CpuStep(problem, threads, problem.rows() * problem.x.dims[1]) {}

  [[nodiscard]] std::size_t workspace_bytes() const override {
    return sizeof(int64_t) * (problem().groups.count + 1);
  }

  void run(const Execution& execution) const override {
    const graph::GroupedReduceProblem& p = problem();
    auto* const bounds = static_cast<int64_t*>(execution.workspace);
    read_bounds(execution, p.groups, p.rows(), bounds);
    parallel_for(p.groups.count, threads(), [&](int64_t group, int /*worker*/) {
      auto whole = pointwise::empty_total<double>(p.fold);
      for_each_run(p.x.dims[1], [&](int64_t first, int count) {
        const Batch totals = fold_rows(execution, bounds[group], bounds[group + 1], first, count);
        for (int i = 0; i < count; ++i) whole = pointwise::combine(p.fold, whole, totals[i]);
        if (!p.over_columns) write(execution, p.result, group, first, count, totals.data());
      });
      if (p.over_columns) write(execution, p.result, group, 0, 1, &whole);
    });
  }

 private:
  [[nodiscard]] Batch fold_rows(const Execution& execution, int64_t begin, int64_t end,
                                int64_t first, int count) const {
    const graph::GroupedReduceProblem& p = problem();
    Batch totals;
    Batch values;
    totals.fill(pointwise::empty_total<double>(p.fold));
    for (int64_t row = begin; row < end; ++row) {
      const int64_t source = indexed_row(execution, p.groups.gather_a, row);
      if (source < 0) std::fill_n(values.begin(), count, 0);
      if (source >= 0) read(execution, p.x, source, first, count, values.data());
      const double weight = factor(execution, p.weights, row);
      const bool takes_magnitudes = p.fold == Fold::kMaxFromZero;
      with_combiner(p.fold, [&](auto combiner) {
        for (int i = 0; i < count; ++i) {
          const double value = weight * values[i];
          totals[i] = pointwise::combine(combiner.value, totals[i],
                                         takes_magnitudes ? std::abs(value) : value);
        }
      });
    }
    return totals;
  }
};

template <class Step, class Problem>
std::unique_ptr<Executable> build(const Problem& problem, Device /*device*/, const Knobs& knobs) {
  Knobs unused = knobs;
  int threads = 0;
  take_knob(unused, "threads", threads, 1, kMostThreads);
  refuse_unknown_knobs(unused, "cpu");
  return std::make_unique<Step>(problem, threads > 0 ? threads : default_thread_count());
}

}  // namespace
}  // namespace treadle::engines::cpu

namespace treadle::engines {

const Engine<graph::TopKProblem> kCpuTopK = {"cpu", cpu::decline, cpu::build<cpu::CpuTopK>};
const Engine<graph::SortProblem> kCpuSort = {"cpu", cpu::decline, cpu::build<cpu::CpuSort>};
const Engine<graph::CombineProblem> kCpuCombine = {"cpu", cpu::decline,
                                                   cpu::build<cpu::CpuCombine>};
const Engine<graph::GroupedReduceProblem> kCpuGroupedReduce = {"cpu", cpu::decline,
                                                               cpu::build<cpu::CpuGroupedReduce>};

}  // namespace treadle::engines
