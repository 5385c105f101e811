// Append and merge on the CPU. A task is one row of every head.
#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <memory>
#include <utility>

#include "engines/attention/cpu_host.h"
#include "engines/cpu/convert.h"
#include "engines/knobs.h"
#include "engines/rowwise/engines.h"
#include "engines/rowwise/parameters.h"
#include "support/float8.h"

namespace treadle::engines {
namespace {

using graph::AppendProblem;
using graph::MergeProblem;
using std::int64_t;

/// Columns converted at a time.
constexpr int64_t kRunColumns = 128;
template <class T>
using Run = std::array<T, kRunColumns>;

/// Gives each thread at least a few microseconds of work, which is what calling on it costs.
int start_threads(const graph::SequenceOperand& tensor, Knobs knobs) {
  constexpr double kElementsPerThread = 1 << 14;
  const double elements = static_cast<double>(row_numbers(tensor).count) *
                          static_cast<double>(tensor.dims[1] * tensor.dims[3]);
  int threads = static_cast<int>(
      std::clamp<double>(elements / kElementsPerThread, 1, cpu::default_thread_count()));
  take_knob(knobs, "threads", threads, 1, cpu::kMostThreads);
  refuse_unknown_knobs(knobs, "cpu");
  cpu::reserve_threads(threads);
  return threads;
}

/// Every `step`th column of one head, from `column` on. `row` is the offset of head 0.
cpu::Elements columns_of(const rowwise::Rows& rows, DataType type, int64_t row, int head,
                         int64_t column, int64_t step = 1) {
  return {rows.data, type, row + head * rows.layout.head_stride + column * rows.column_stride,
          step * rows.column_stride};
}

template <class T>
void store(const Run<T>& run, int64_t count, const cpu::Elements& to, float descale) {
  if (!graph::is_float8(to.type)) return cpu::write(run.data(), count, to);
  const auto& format = to.type == DataType::kFloat8E4M3 ? support::kE4M3 : support::kE5M2;
  auto* bytes = static_cast<std::uint8_t*>(to.base) + to.first;
  for (int64_t i = 0; i < count; ++i) bytes[i * to.stride] = format.narrow(run[i] / descale);
}

/// T is the type of the arithmetic.
template <class T>
class CpuAppend final : public Executable {
 public:
  CpuAppend(AppendProblem problem, const Knobs& knobs)
      : problem_(std::move(problem)), threads_(start_threads(problem_.k.from, knobs)) {}

  void run(const Execution& execution) const override {
    const rowwise::AppendParameters parameters = parameters_of(problem_, execution);
    move_rows(parameters, parameters.k, problem_.k);
    move_rows(parameters, parameters.v, problem_.v);
    if (problem_.q) move_rows(parameters, parameters.q, *problem_.q);
    if (!problem_.new_lengths) return;
    for (int batch = 0; batch < parameters.k.numbers.batch; ++batch) parameters.write_length(batch);
  }

 private:
  void move_rows(const rowwise::AppendParameters& parameters, const rowwise::Transfer& transfer,
                 const graph::Transfer& operands) const {
    cpu::parallel_for(transfer.numbers.count, threads_, [&](int64_t number, int /*worker*/) {
      const rowwise::Move move = parameters.move_of(transfer, number);
      if (move.dropped()) return;
      for (int head = 0; head < operands.from.dims[1]; ++head) {
        move_head(parameters, transfer, operands, move, head);
      }
    });
  }

  void move_head(const rowwise::AppendParameters& parameters, const rowwise::Transfer& transfer,
                 const graph::Transfer& operands, const rowwise::Move& move, int head) const {
    const auto read = [&](int64_t column, int64_t step, int64_t count) {
      Run<T> run = {};
      cpu::read(columns_of(transfer.from, operands.from.type, move.from, head, column, step), count,
                run.data());
      return run;
    };
    const auto write = [&](const Run<T>& run, int64_t column, int64_t step, int64_t count) {
      store(run, count, columns_of(transfer.to, operands.to.type, move.to, head, column, step),
            transfer.descale_of(move.batch, head));
    };
    const int64_t pairs = operands.positions ? parameters.pairs : 0;
    for (int64_t pair = 0; pair < pairs; pair += kRunColumns) {
      const int64_t count = std::min(kRunColumns, pairs - pair);
      const int64_t step = problem_.rotary->interleaved ? 2 : 1;
      const int64_t first = pair * step;
      const int64_t second = first + (problem_.rotary->interleaved ? 1 : pairs);
      const Run<T> cos = angles(parameters.cos, move.position, pair, count);
      const Run<T> sin = angles(parameters.sin, move.position, pair, count);
      Run<T> x = read(first, step, count);
      Run<T> y = read(second, step, count);
      for (int64_t i = 0; i < count; ++i) {
        const T turned = x[i] * cos[i] - y[i] * sin[i];
        y[i] = x[i] * sin[i] + y[i] * cos[i];
        x[i] = turned;
      }
      write(x, first, step, count);
      write(y, second, step, count);
    }
    const int64_t size = operands.from.dims[3];
    for (int64_t column = 2 * pairs; column < size; column += kRunColumns) {
      const int64_t count = std::min(kRunColumns, size - column);
      write(read(column, 1, count), column, 1, count);
    }
  }

  [[nodiscard]] Run<T> angles(const rowwise::AngleTable& table, int64_t position, int64_t pair,
                              int64_t count) const {
    Run<T> run = {};
    cpu::read(cpu::Elements{const_cast<void*>(table.data), problem_.rotary->cos.type,
                            position * table.position_stride + pair * table.pair_stride,
                            table.pair_stride},
              count, run.data());
    return run;
  }

  AppendProblem problem_;
  int threads_;
};

/// T is the type of the LSEs and of the arithmetic.
template <class T>
class CpuMerge final : public Executable {
 public:
  CpuMerge(MergeProblem problem, const Knobs& knobs)
      : problem_(std::move(problem)), threads_(start_threads(problem_.output, knobs)) {}

  void run(const Execution& execution) const override {
    const rowwise::MergeParameters parameters = parameters_of(problem_, execution);
    cpu::parallel_for(parameters.numbers.count, threads_, [&](int64_t number, int /*worker*/) {
      const rowwise::Row row = parameters.numbers.find(parameters.parts[0].output.layout, number);
      if (row.index < 0 || !parameters.result.locate(row).inside()) return;
      for (int head = 0; head < problem_.output.dims[1]; ++head) merge(parameters, row, head);
    });
  }

 private:
  static T& lse_of(const rowwise::Part& part, rowwise::Row row, int head) {
    return static_cast<T*>(
        part.lse.data)[part.lse.offset(row) + head * part.lse.layout.head_stride];
  }

  void merge(const rowwise::MergeParameters& parameters, rowwise::Row row, int head) const {
    constexpr T kEmpty = -std::numeric_limits<T>::infinity();
    const std::size_t parts = problem_.parts.size();
    std::array<T, rowwise::kMostParts> lses = {};
    T most = std::numeric_limits<T>::lowest();
    for (std::size_t i = 0; i < parts; ++i) {
      const rowwise::Part& part = parameters.parts[i];
      const T lse = part.locate(row).inside() ? lse_of(part, row, head) : kEmpty;
      lses[i] = std::isinf(lse) ? kEmpty : lse;
      most = std::max(most, lses[i]);
    }
    T total = 0;
    for (std::size_t i = 0; i < parts; ++i) total += std::exp(lses[i] - most);
    if (problem_.lse) lse_of(parameters.result, row, head) = most + std::log(total);

    const int64_t size = problem_.output.dims[3];
    for (int64_t column = 0; column < size; column += kRunColumns) {
      const int64_t count = std::min(kRunColumns, size - column);
      const auto columns = [&](const rowwise::Rows& rows, DataType type) {
        return columns_of(rows, type, rows.offset(row), head, column);
      };
      Run<T> sum = {};
      Run<T> values = {};
      for (std::size_t i = 0; i < parts; ++i) {
        if (lses[i] == kEmpty) continue;
        cpu::read(columns(parameters.parts[i].output, problem_.parts[i].output.type), count,
                  values.data());
        const T weight = std::exp(lses[i] - most) / total;
        for (int64_t j = 0; j < count; ++j) sum[j] += weight * values[j];
      }
      cpu::write(sum.data(), count, columns(parameters.result.output, problem_.output.type));
    }
  }

  MergeProblem problem_;
  int threads_;
};

template <template <class> class Step, class Problem>
std::unique_ptr<Executable> build_for(DataType type, const Problem& problem, const Knobs& knobs) {
  if (type == DataType::kFloat64) return std::make_unique<Step<double>>(problem, knobs);
  return std::make_unique<Step<float>>(problem, knobs);
}

std::unique_ptr<Executable> build(const AppendProblem& problem, Device /*device*/,
                                  const Knobs& knobs) {
  return build_for<CpuAppend>(problem.k.from.type, problem, knobs);
}

std::unique_ptr<Executable> build(const MergeProblem& problem, Device /*device*/,
                                  const Knobs& knobs) {
  return build_for<CpuMerge>(problem.output.type, problem, knobs);
}

}  // namespace

const AppendEngine kCpuAppend = {.name = "cpu", .decline = cpu::decline, .build = build};
const MergeEngine kCpuMerge = {.name = "cpu", .decline = cpu::decline, .build = build};

}  // namespace treadle::engines
