// Runs a row chain on the CPU. A tile of rows stays in the cache while each pass goes over it.
//
// A task is one part of a group. Parts depend on the shape alone, so the thread count changes no
// result.
#include <algorithm>
#include <array>
#include <cmath>

#include "engines/attention/cpu_host.h"
#include "engines/cpu/evaluator.h"
#include "engines/cpu/folds.h"
#include "engines/cpu/target.h"
#include "engines/cpu/thread_pool.h"
#include "engines/knobs.h"
#include "engines/norm/cpu_pass.h"
#include "engines/norm/engines.h"
#include "engines/norm/rows.h"
#include "support/text.h"

namespace treadle::engines::cpu {
namespace {

using codegen::Access;
using codegen::RowChain;
using std::int64_t;

class CpuChain final : public Executable {
 public:
  /// Longer rows leave the cache anyway, and regions can share one among threads.
  static constexpr int64_t kLongestRow = 1 << 16;

  CpuChain(const RowChain& chain, int threads, const BatchKernels& kernels)
      : rows_(chain),
        accesses_(accesses_of(chain.region)),
        inputs_(static_cast<int>(chain.region.inputs.size())),
        totals_(static_cast<int>(chain.stages.size())),
        columns_(static_cast<int>(rows_.columns.size)),
        tile_rows_(std::clamp(kTileElements / columns_, 1, kMostTileRows)) {
    std::vector<std::vector<int>> outputs_by_pass(chain.stages.back() + 2);
    for (const Access& input : chain.region.inputs) readers_.push_back(kernels.reader(input.type));
    for (int i = 0; const Access& output : chain.region.outputs) {
      writers_.push_back(kernels.writer(output.type));
      held_.push_back(held_type_of(chain.region, inputs_ + i));
      (i < totals_ ? outputs_by_pass[chain.stages[i]] : outputs_by_pass.back()).push_back(i);
      ++i;
    }
    for (const std::vector<int>& outputs : outputs_by_pass) {
      const ChainPass split(chain.region, rows_.columns, outputs);
      const Pass& pass = passes_.emplace_back(
          Pass{split, {split.by_row, kernels}, {split.by_element, kernels}, worker_bytes_});
      worker_bytes_ += pass.rows.scratch_bytes() + pass.elements.scratch_bytes();
    }

    const int64_t most_parts =
        rows_.carried.empty() ? rows_.group_rows : tile::ceil_div(kEnoughTasks, rows_.groups);
    parts_ = std::clamp(rows_.group_rows * columns_ / kTaskElements, int64_t{1},
                        std::min(most_parts, rows_.group_rows));
    threads_ = static_cast<int>(std::min<int64_t>(rows_.groups * parts_, threads));
    reserve_threads(threads_);
    join_ = {chain.region, rows_, parts_, Device::cpu(), {{"threads", threads}}};
  }

  [[nodiscard]] std::size_t workspace_bytes() const override {
    return join_.workspace_bytes() + threads_ * worker_bytes_;
  }

  void run(const Execution& execution) const override {
    auto* const scratch = static_cast<std::byte*>(execution.workspace) + join_.workspace_bytes();
    parallel_for(rows_.groups * parts_, threads_, [&](int64_t task, int worker) {
      run_task(execution, task, scratch + worker * worker_bytes_);
    });
    join_.run(execution);
  }

 private:
  static constexpr int kTileElements = 4096;
  static constexpr int kMostTileRows = 64;
  static constexpr int64_t kTaskElements = 1 << 15;
  static constexpr int64_t kEnoughTasks = 64;
  static constexpr int kMostAccesses =
      codegen::kMostInputs + codegen::kMostOutputs + 2 * codegen::kMostTotals;

  struct Pass : ChainPass {
    Evaluator rows, elements;
    /// Where their scratch memory starts within a worker's, that of `rows` first.
    std::size_t scratch_offset;
  };

  struct Tile {
    const Execution& execution;
    int rows = 0;
    /// Of each row's first element.
    std::array<std::array<int64_t, kMostAccesses>, kMostTileRows> offsets = {};
    /// By output: a total for each row, or the task's share.
    std::array<Total*, codegen::kMostTotals + codegen::kMostOutputs> sums = {};
    std::byte* row_scratch = nullptr;
    std::byte* element_scratch = nullptr;
  };

  /// Columns of one row, and their place in a batch.
  struct Run {
    int row, column, count, place;
  };

  void run_task(const Execution& execution, int64_t task, std::byte* scratch) const {
    Tile tile = {execution};
    std::array<std::array<Total, kMostTileRows>, codegen::kMostTotals> totals;
    for (int i = 0; i < totals_; ++i) tile.sums[i] = totals[i].data();
    for (std::size_t i = 0; i < rows_.carried.size(); ++i) {
      const int output = rows_.carried[i] - inputs_;
      tile.sums[output] =
          static_cast<Total*>(join_.shares(execution, i)) + task * rows_.carried_columns();
      clear(tile, output, rows_.carried_columns());
    }
    for (const Pass& pass : passes_) {
      pass.rows.prepare(scratch + pass.scratch_offset);
      pass.elements.prepare(scratch + pass.scratch_offset + pass.rows.scratch_bytes());
    }

    const auto start_of = [&](int64_t part) {
      return task / parts_ * rows_.group_rows + rows_.group_rows / parts_ * part +
             std::min(part, rows_.group_rows % parts_);
    };
    const int64_t end = start_of(task % parts_ + 1);
    for (int64_t first = start_of(task % parts_); first < end; first += tile_rows_) {
      tile.rows = static_cast<int>(std::min<int64_t>(tile_rows_, end - first));
      for (int row = 0; row < tile.rows; ++row) locate(tile, row, first + row);
      for (int i = 0; i < totals_; ++i) clear(tile, i, tile.rows);
      for (const Pass& pass : passes_) {
        tile.row_scratch = scratch + pass.scratch_offset;
        tile.element_scratch = tile.row_scratch + pass.rows.scratch_bytes();
        run_rows(tile, pass);
        run_elements(tile, pass);
      }
    }
  }

  void locate(Tile& tile, int row, int64_t index) const {
    auto& offsets = tile.offsets[row];
    for (std::size_t i = 0; i < accesses_.size(); ++i) offsets[i] = accesses_[i].offset;
    for (const Loop& loop : rows_.loops) {
      const int64_t position = index % loop.size;
      index /= loop.size;
      for (std::size_t i = 0; i < accesses_.size(); ++i) offsets[i] += position * loop.strides[i];
    }
  }

  void clear(const Tile& tile, int output, int64_t count) const {
    with_total_type(held_[output], [&]<class T>(T) {
      const auto empty = pointwise::empty_total<Wide<T>>(accesses_[inputs_ + output].fold);
      for (int64_t k = 0; k < count; ++k) value_in<T>(tile.sums[output][k]) = empty;
    });
  }

  [[nodiscard]] int64_t offset_of(const Tile& tile, int access, const Run& run) const {
    return tile.offsets[run.row][access] + run.column * rows_.columns.strides[access];
  }

  void read(const Tile& tile, int input, const Run& run, std::byte* batch) const {
    const Access& access = accesses_[input];
    read_access(access, readers_[input], tile.execution.addresses, offset_of(tile, input, run),
                rows_.columns.strides[input], run.count,
                batch + std::ptrdiff_t{run.place} * size_of(graph::held_as(access.type)));
  }

  void write(const Tile& tile, int output, const Run& run, const std::byte* batch) const {
    const int number = inputs_ + output;
    const Access& access = accesses_[number];
    writers_[output](batch + std::ptrdiff_t{run.place} * size_of(held_[output]), run.count,
                     static_cast<std::byte*>(tile.execution.addresses[access.id]) +
                         offset_of(tile, number, run) * size_of(access.type),
                     rows_.columns.strides[number]);
  }

  void finish_total(const Tile& tile, int number, std::byte* batch) const {
    const Fold fold = accesses_[inputs_ + number].fold;
    with_total_type(held_[number], [&]<class T>(T) {
      for (int row = 0; row < tile.rows; ++row) {
        reinterpret_cast<T*>(batch)[row] = finished<T>(fold, tile.sums[number][row], columns_);
      }
    });
  }

  void run_rows(const Tile& tile, const Pass& pass) const {
    for (const int input : pass.row_inputs) {
      std::byte* const batch = pass.rows.input(tile.row_scratch, input);
      if (input < totals_) {
        finish_total(tile, input, batch);
      } else {
        for (int row = 0; row < tile.rows; ++row) read(tile, input, {row, 0, 1, row}, batch);
      }
    }
    pass.rows.run(tile.row_scratch, tile.rows);
    for (int i = 0; const int output : pass.row_outputs) {
      const std::byte* const batch = pass.rows.result(tile.row_scratch, i++);
      for (int row = 0; row < tile.rows; ++row) write(tile, output, {row, 0, 1, row}, batch);
    }
  }

  void run_elements(const Tile& tile, const Pass& pass) const {
    const int batch_rows = std::max(kBatchElements / columns_, 1);
    for (int first = 0; first < tile.rows && !pass.element_outputs.empty(); first += batch_rows) {
      const int rows = std::min(batch_rows, tile.rows - first);
      for (int column = 0; column < columns_; column += kBatchElements) {
        const int count = std::min(kBatchElements, columns_ - column);
        for (int i = 0; i < rows; ++i) gather(tile, pass, {first + i, column, count, i * count});
        pass.elements.run(tile.element_scratch, rows * count);
        for (int i = 0; i < rows; ++i) deliver(tile, pass, {first + i, column, count, i * count});
      }
    }
  }

  void gather(const Tile& tile, const Pass& pass, const Run& run) const {
    for (int i = 0; const ChainPass::Source& source : pass.sources) {
      std::byte* const batch = pass.elements.input(tile.element_scratch, i++);
      if (!source.is_of_row) {
        read(tile, source.number, run, batch);
      } else if (run.column == 0) {
        const std::byte* const values = pass.rows.result(tile.row_scratch, source.number);
        with_held_type(source.held, [&]<class T>(T) {
          std::fill_n(reinterpret_cast<T*>(batch) + run.place, run.count,
                      reinterpret_cast<const T*>(values)[run.row]);
        });
      }
    }
  }

  void deliver(const Tile& tile, const Pass& pass, const Run& run) const {
    for (int i = 0; const int output : pass.element_outputs) {
      const std::byte* const batch = pass.elements.result(tile.element_scratch, i++);
      const Fold fold = accesses_[inputs_ + output].fold;
      if (fold == Fold::kNone) {
        write(tile, output, run, batch);
        continue;
      }
      with_total_type(held_[output], [&]<class T>(T) {
        const T* const values = reinterpret_cast<const T*>(batch) + run.place;
        Total* const sums = tile.sums[output];
        with_combiner(fold, [&](auto combiner) {
          if (output < totals_ || rows_.carries_scalars) {
            fold_along<combiner.value>(sums[output < totals_ ? run.row : 0], values, run.count);
          } else {
            fold_across<combiner.value>(sums + run.column, values, run.count);
          }
        });
      });
    }
  }

  ChainRows rows_;
  std::vector<Access> accesses_;
  int inputs_, totals_, columns_, tile_rows_;
  std::vector<BatchReader> readers_;
  std::vector<BatchWriter> writers_;
  /// By output.
  std::vector<DataType> held_;
  std::vector<Pass> passes_;
  std::size_t worker_bytes_ = 0;
  int64_t parts_ = 1;
  int threads_ = 1;
  ShareJoin join_;
};

std::optional<std::string> decline_chain(const RowChain& chain, Device device) {
  if (auto reason = decline(chain, device)) return reason;
  if (!chain.bit_tensors.empty()) return "it does not reach single bits";
  const ChainRows rows(chain);
  if (rows.columns.size <= CpuChain::kLongestRow) return rows.obstacle;
  return support::concat("its rows have more than ", CpuChain::kLongestRow, " elements");
}

std::unique_ptr<Executable> build_chain(const RowChain& chain, Device /*device*/,
                                        const Knobs& given) {
  Knobs knobs = given;
  int threads = 0;
  int vector_bytes = widest_vector_bytes();
  take_knob(knobs, "threads", threads, 1, kMostThreads);
  take_knob(knobs, "vector_bytes", vector_bytes, 16, std::min(vector_bytes, 32), 16);
  refuse_unknown_knobs(knobs, "cpu");
  return std::make_unique<CpuChain>(chain, threads > 0 ? threads : default_thread_count(),
                                    batch_kernels(vector_bytes));
}

}  // namespace
}  // namespace treadle::engines::cpu

const treadle::engines::ChainEngine treadle::engines::kCpuChain = {
    .name = "cpu", .decline = cpu::decline_chain, .build = cpu::build_chain};
