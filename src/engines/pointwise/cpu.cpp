// Runs a region on the CPU. The columns are cut into runs, and a batch holds as many runs as fit.
//
// An item is what one set of running totals serves: a run of kept columns, or one kept position if
// the columns are reduced. A task has several items, or one part of an item that is long. Parts
// depend on the shape alone, so the thread count changes no result.
#include <algorithm>
#include <array>

#include "engines/attention/cpu_host.h"
#include "engines/cpu/evaluator.h"
#include "engines/cpu/folds.h"
#include "engines/cpu/target.h"
#include "engines/cpu/thread_pool.h"
#include "engines/knobs.h"
#include "engines/pointwise/engines.h"
#include "engines/pointwise/loops.h"

namespace treadle::engines::cpu {
namespace {

using codegen::Access;
using codegen::Region;
using std::int64_t;
using tile::ceil_div;

constexpr int64_t kTaskElements = 1 << 15;
constexpr int64_t kEnoughTasks = 64;
// Short runs down the rows keep the lines of a transposed tensor in the cache.
constexpr int kTransposedRun = 32;
constexpr int kMostAccesses = codegen::kMostInputs + codegen::kMostOutputs;

using Offsets = std::array<int64_t, kMostAccesses>;

struct Run {
  Offsets offsets;
  int count;
  bool is_first, is_last;
};

class CpuRegion final : public Executable {
 public:
  CpuRegion(const Region& region, int threads, const BatchKernels& kernels)
      : loops_(region),
        accesses_(accesses_of(region)),
        inputs_(static_cast<int>(region.inputs.size())),
        evaluator_(region.expression, kernels),
        run_length_(loops_.is_transposed ? kTransposedRun : kBatchElements) {
    for (const Access& input : region.inputs) readers_.push_back(kernels.reader(input.type));
    for (std::size_t i = 0; i < region.outputs.size(); ++i) {
      const auto& expression = region.expression;
      const DataType held = graph::held_as(expression.terms()[expression.results()[i]].type);
      outputs_.push_back({region.outputs[i].fold, held, kernels.writer(region.outputs[i].type)});
    }
    plan_tasks();
    threads_ = static_cast<int>(std::clamp<int64_t>(tasks_, 1, threads));
    reserve_threads(threads_);
  }

  [[nodiscard]] std::size_t workspace_bytes() const override {
    const int64_t parts = parts_ > 1 ? items_ * parts_ : 0;
    return tasks_ == 0 ? 0 : threads_ * worker_bytes() + parts * totals_bytes();
  }

  void run(const Execution& execution) const override {
    auto* const workspace = static_cast<std::byte*>(execution.workspace);
    parallel_for(tasks_, threads_, [&](int64_t task, int worker) {
      run_task(execution, task, workspace + worker * worker_bytes());
    });
    for (int64_t item = 0; parts_ > 1 && item < items_; ++item) join_parts(execution, item);
  }

 private:
  struct Output {
    Fold fold;
    DataType held;
    BatchWriter writer;
  };

  void plan_tasks() {
    const Loop& columns = loops_.columns;
    Loop runs = {ceil_div<int64_t>(columns.size, run_length_), columns.is_reduced, columns.strides};
    for (int64_t& stride : runs.strides) stride *= runs.size > 1 ? run_length_ : 0;
    std::vector<Loop>& group = columns.is_reduced ? loops_.reduced : loops_.kept;
    reduced_elements_ = loops_.reduced_elements();
    const auto place = group.insert(group.end() - (loops_.is_transposed ? 1 : 0), runs);
    runs_loop_ = static_cast<int>(place - group.begin());

    items_ = iterations(loops_.kept);
    steps_ = iterations(loops_.reduced);
    const int64_t item_elements = steps_ * std::min<int64_t>(columns.size, run_length_);
    items_per_task_ = std::max<int64_t>(kTaskElements / std::max<int64_t>(item_elements, 1), 1);
    if (items_ > 0) {
      parts_ =
          std::clamp(item_elements / kTaskElements, int64_t{1}, ceil_div(kEnoughTasks, items_));
    }
    tasks_ = ceil_div(items_, items_per_task_) * parts_;
  }

  [[nodiscard]] int totals_per_output() const {
    return loops_.columns.is_reduced ? 1 : std::min<int64_t>(loops_.columns.size, run_length_);
  }
  [[nodiscard]] std::size_t totals_bytes() const {
    return loops_.reduces ? outputs_.size() * totals_per_output() * sizeof(Total) : 0;
  }
  [[nodiscard]] std::size_t worker_bytes() const {
    return evaluator_.scratch_bytes() + totals_bytes();
  }
  [[nodiscard]] Total* part_totals(const Execution& execution, int64_t task) const {
    return reinterpret_cast<Total*>(static_cast<std::byte*>(execution.workspace) +
                                    threads_ * worker_bytes() + task * totals_bytes());
  }

  [[nodiscard]] std::byte* address(const Execution& execution, int access, int64_t offset) const {
    return static_cast<std::byte*>(execution.addresses[accesses_[access].id]) +
           offset * size_of(accesses_[access].type);
  }

  /// Adds the offsets of one iteration of a group of loops to the run.
  void advance(Run& run, bool is_reduced, int64_t iteration) const {
    const std::vector<Loop>& group = is_reduced ? loops_.reduced : loops_.kept;
    for (int i = static_cast<int>(group.size()) - 1; i >= 0; --i) {
      const int64_t position = iteration % group[i].size;
      iteration /= group[i].size;
      for (std::size_t access = 0; access < accesses_.size(); ++access) {
        run.offsets[access] += position * group[i].strides[access];
      }
      if (i == runs_loop_ && is_reduced == loops_.columns.is_reduced) {
        run.count = std::min<int64_t>(loops_.columns.size - position * run_length_, run_length_);
      }
    }
  }

  [[nodiscard]] Run start_of(int64_t item) const {
    Run run = {{}, 1, true, true};
    for (std::size_t i = 0; i < accesses_.size(); ++i) run.offsets[i] = accesses_[i].offset;
    advance(run, false, item);
    return run;
  }

  void run_task(const Execution& execution, int64_t task, std::byte* scratch) const {
    const int64_t first_item = task / parts_ * items_per_task_;
    const int64_t first_step = steps_ * (task % parts_) / parts_;
    const int64_t end_step = steps_ * (task % parts_ + 1) / parts_;
    Total* const totals = parts_ > 1
                              ? part_totals(execution, task)
                              : reinterpret_cast<Total*>(scratch + evaluator_.scratch_bytes());
    evaluator_.prepare(scratch);

    std::array<Run, 64> runs;
    std::size_t held = 0;
    int filled = 0;
    const auto flush = [&] {
      evaluator_.run(scratch, filled);
      int place = 0;
      for (const Run& run : std::span(runs).first(held)) {
        deliver(execution, run, scratch, place, totals);
        place += run.count;
      }
      held = filled = 0;
    };
    for (int64_t item = first_item; item < std::min(first_item + items_per_task_, items_); ++item) {
      const Run start = start_of(item);
      if (steps_ == 0) {
        clear(totals);
        finish(execution, start, totals);
      }
      for (int64_t step = first_step; step < end_step; ++step) {
        Run run = start;
        if (loops_.reduces) advance(run, true, step);
        run.is_first = step == first_step;
        run.is_last = step == end_step - 1;
        if (held == runs.size() || filled + run.count > kBatchElements) flush();
        gather(execution, run, scratch, filled);
        runs[held++] = run;
        filled += run.count;
      }
    }
    flush();
  }

  void gather(const Execution& execution, const Run& run, std::byte* scratch, int place) const {
    for (int i = 0; i < inputs_; ++i) {
      const int64_t stride = loops_.columns.strides[i];
      std::byte* to =
          evaluator_.input(scratch, i) + place * size_of(graph::held_as(accesses_[i].type));
      read_access(accesses_[i], readers_[i], execution.addresses, run.offsets[i], stride, run.count,
                  to);
    }
  }

  void deliver(const Execution& execution, const Run& run, const std::byte* scratch, int place,
               Total* totals) const {
    if (loops_.reduces && run.is_first) clear(totals);
    for (int i = 0; i < std::ssize(outputs_); ++i) {
      const Output& output = outputs_[i];
      const std::byte* values = evaluator_.result(scratch, i) + place * size_of(output.held);
      if (output.fold != Fold::kNone) continue;
      output.writer(values, run.count, address(execution, inputs_ + i, run.offsets[inputs_ + i]),
                    loops_.columns.strides[inputs_ + i]);
    }
    if (!loops_.reduces) return;
    for_each_fold(totals, [&]<class T>(T, int i, Fold fold, Total* own) {
      const T* values = reinterpret_cast<const T*>(evaluator_.result(scratch, i)) + place;
      with_combiner(fold, [&](auto combiner) {
        if (loops_.columns.is_reduced) {
          fold_along<combiner.value>(*own, values, run.count);
        } else {
          fold_across<combiner.value>(own, values, run.count);
        }
      });
    });
    if (run.is_last && parts_ == 1) finish(execution, run, totals);
  }

  /// Calls `body(T{}, output, fold, its totals)`, where T is the type of the output's values.
  template <class Body>
  void for_each_fold(Total* totals, const Body& body) const {
    for (int i = 0; i < std::ssize(outputs_); ++i) {
      if (outputs_[i].fold == Fold::kNone) continue;
      Total* const own = totals + i * totals_per_output();
      with_total_type(outputs_[i].held, [&](auto type) { body(type, i, outputs_[i].fold, own); });
    }
  }

  void clear(Total* totals) const {
    for_each_fold(totals, [&]<class T>(T, int, Fold fold, Total* own) {
      for (int k = 0; k < totals_per_output(); ++k) {
        value_in<T>(own[k]) = pointwise::empty_total<Wide<T>>(fold);
      }
    });
  }

  void finish(const Execution& execution, const Run& run, Total* totals) const {
    const int count = loops_.columns.is_reduced ? 1 : run.count;
    for_each_fold(totals, [&]<class T>(T, int i, Fold fold, Total* own) {
      const int access = inputs_ + i;
      with_held_type(graph::held_as(accesses_[access].type), [&]<class Held>(Held) {
        std::array<Held, kBatchElements> values;
        for (int k = 0; k < count; ++k) {
          values[k] = pointwise::cast<Held>(finished<T>(fold, own[k], reduced_elements_));
        }
        outputs_[i].writer(values.data(), count, address(execution, access, run.offsets[access]),
                           loops_.columns.strides[access]);
      });
    });
  }

  void join_parts(const Execution& execution, int64_t item) const {
    Total* const totals = part_totals(execution, item * parts_);
    for_each_fold(totals, [&]<class T>(T, int, Fold fold, Total* own) {
      for (int64_t part = 1; part < parts_; ++part) {
        Total* const other = part_totals(execution, item * parts_ + part) + (own - totals);
        for (int k = 0; k < totals_per_output(); ++k) {
          value_in<T>(own[k]) =
              pointwise::combine(fold, value_in<T>(own[k]), value_in<T>(other[k]));
        }
      }
    });
    finish(execution, start_of(item), totals);
  }

  /// With one more loop, over the runs, which is at `runs_loop_` in the columns' group.
  Loops loops_;
  std::vector<Access> accesses_;
  int inputs_;
  Evaluator evaluator_;
  int run_length_;
  std::vector<BatchReader> readers_;
  std::vector<Output> outputs_;
  int runs_loop_ = 0;
  int threads_ = 1;
  int64_t reduced_elements_ = 0;
  /// An item has `steps_` runs.
  int64_t items_ = 0, steps_ = 0;
  int64_t items_per_task_ = 1, parts_ = 1, tasks_ = 0;
};

std::unique_ptr<Executable> build(const Region& region, Device /*device*/, const Knobs& given) {
  Knobs knobs = given;
  int threads = 0;
  int vector_bytes = widest_vector_bytes();
  take_knob(knobs, "threads", threads, 1, kMostThreads);
  take_knob(knobs, "vector_bytes", vector_bytes, 16, std::min(vector_bytes, 32), 16);
  refuse_unknown_knobs(knobs, "cpu");
  return std::make_unique<CpuRegion>(region, threads > 0 ? threads : default_thread_count(),
                                     batch_kernels(vector_bytes));
}

}  // namespace
}  // namespace treadle::engines::cpu

const treadle::engines::RegionEngine treadle::engines::kCpuRegion = {
    .name = "cpu", .decline = cpu::decline<codegen::Region>, .build = cpu::build};
