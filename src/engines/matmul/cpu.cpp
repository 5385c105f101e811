// Shares the blocks of a product among threads. Each sum is made by one thread in order of depth,
// so the thread count changes no result. An epilogue is a second pass, over sums in the workspace.
#include <algorithm>
#include <bit>

#include "engines/attention/cpu_host.h"
#include "engines/cpu/thread_pool.h"
#include "engines/knobs.h"
#include "engines/matmul/cpu_block.h"
#include "engines/matmul/cpu_grouped.h"
#include "engines/matmul/engines.h"
#include "engines/matmul/folds.h"
#include "engines/matmul/prologues.h"
#include "engines/matmul/quantization.h"
#include "engines/pointwise/engines.h"
#include "support/text.h"

namespace treadle::engines::cpu {
namespace {

using graph::MatmulProblem;
using std::int64_t;
using tile::ceil_div;

constexpr double kProductsPerThread = 1 << 18;
constexpr int64_t kLeastBlockRows = 24;
constexpr int64_t kLeastBlockColumns = 64;
constexpr std::size_t kCacheLine = 64;

/// Each output of the problem's epilogue is the sums of one product.
class CpuMatmul final : public Executable {
 public:
  CpuMatmul(MatmulProblem problem, int threads, BlockKernel kernel)
      : problem_(std::move(problem)), kernel_(kernel) {
    const double products = static_cast<double>(matrices() * problem_.rows() * problem_.columns()) *
                            static_cast<double>(problem_.depth());
    threads = static_cast<int>(std::clamp<double>(products / kProductsPerThread, 1, threads));
    const auto has_few_tasks = [&] { return threads > 1 && tasks() < 4 * int64_t{threads}; };
    while (has_few_tasks() && columns_ > kLeastBlockColumns) columns_ /= 2;
    while (has_few_tasks() && rows_ > kLeastBlockRows) rows_ /= 2;
    threads_ = static_cast<int>(std::min<int64_t>(threads, tasks()));
    reserve_threads(threads_);
  }

  [[nodiscard]] std::size_t workspace_bytes() const override {
    return threads_ * scratch_bytes() + kCacheLine;
  }

  void run(const Execution& execution) const override {
    std::size_t space = workspace_bytes();
    void* scratch = execution.workspace;
    std::align(kCacheLine, threads_ * scratch_bytes(), scratch, space);
    parallel_for(tasks(), threads_, [&](int64_t task, int worker) {
      kernel_(block_of(task, execution), static_cast<char*>(scratch) + worker * scratch_bytes());
    });
  }

 private:
  [[nodiscard]] int64_t matrices() const { return problem_.batch() * problem_.products(); }
  [[nodiscard]] int64_t blocks_down() const { return ceil_div(problem_.rows(), rows_); }
  [[nodiscard]] int64_t blocks_across() const { return ceil_div(problem_.columns(), columns_); }
  [[nodiscard]] int64_t tasks() const { return matrices() * blocks_down() * blocks_across(); }
  [[nodiscard]] std::size_t scratch_bytes() const {
    return BlockScratch::kEnd * size_of(problem_.sum_type());
  }

  [[nodiscard]] BlockProduct block_of(int64_t task, const Execution& execution) const {
    const auto take = [](int64_t& index, int64_t count) {
      return std::exchange(index, index / count) % count;
    };
    const int64_t row = take(task, blocks_down()) * rows_;
    const int64_t column = take(task, blocks_across()) * columns_;
    const int64_t view = take(task, problem_.products());
    const auto part = [&](const graph::Operand& operand, int64_t offset, int64_t first_row,
                          int64_t rows, int64_t first_column, int64_t columns) {
      int64_t batch = task;
      for (int axis = problem_.batch_rank(); axis-- > 0;) {
        offset += take(batch, operand.dims[axis]) * operand.strides[axis];
      }
      const int64_t down = operand.strides.end()[-2];
      const int64_t across = operand.strides.back();
      offset += first_row * down + first_column * across;
      return Block{{execution.addresses[operand.id], operand.type, offset, across},
                   down,
                   std::min(rows, operand.dims.end()[-2] - first_row),
                   std::min(columns, operand.dims.back() - first_column)};
    };
    const codegen::Access& output = problem_.epilogue.outputs[view];
    return {.a = part(problem_.a, 0, row, rows_, 0, problem_.depth()),
            .b = part(problem_.b, problem_.b_offsets[view], 0, problem_.depth(), column, columns_),
            .c = part(output, output.offset, row, rows_, column, columns_),
            .sum_type = problem_.sum_type()};
  }

  MatmulProblem problem_;
  BlockKernel kernel_;
  int64_t rows_ = kBlockRows, columns_ = kBlockColumns;
  int threads_;
};

/// Whether the epilogue does nothing that the kernel's own store cannot.
bool only_stores(const MatmulProblem& problem) {
  const codegen::Region& epilogue = problem.epilogue;
  if (epilogue.inputs.size() > 1 || epilogue.outputs.size() > 1 || !epilogue.reduced.empty())
    return false;
  const DataType type = epilogue.outputs[0].type;
  const auto& terms = epilogue.expression.terms();
  const codegen::Term& last = terms[epilogue.expression.results()[0]];
  const bool rounds = last.op == codegen::Op::kRound && last.type == type;
  return (rounds ? terms[last.arguments[0]] : last).op == codegen::Op::kInput &&
         (type == problem.sum_type() ||
          (problem.sum_type() == DataType::kFloat32 && size_of(type) == 2));
}

BlockKernel kernel_of([[maybe_unused]] int vector_bytes) {
#ifdef __x86_64__
  if (vector_bytes == 64) return kAvx512Block;
  if (vector_bytes == 32) return kAvx2Block;
#endif
  return kBaselineBlock;
}

std::unique_ptr<Executable> build(const MatmulProblem& given, Device device, const Knobs& knobs) {
  Knobs unused = knobs;
  int threads = 0;
  int vector_bytes = widest_vector_bytes();
  take_knob(unused, "threads", threads, 1, kMostThreads);
  take_knob(unused, "vector_bytes", vector_bytes, 16, vector_bytes);
  refuse_unknown_knobs(unused, "cpu");
  if (!std::has_single_bit(static_cast<unsigned>(vector_bytes))) {
    support::refuse("knob vector_bytes is ", vector_bytes, "; it must be a power of two");
  }
  if (threads == 0) threads = default_thread_count();

  MatmulProblem problem = given;
  auto stages = std::make_unique<MatmulStages>(problem);
  peel_quantization(problem, *stages, device, {{"threads", threads}});
  for (const codegen::Region& prologue : peel_prologues(problem, *stages)) {
    stages->add(kCpuRegion.build(prologue, device, {{"threads", threads}}));
  }
  if (problem.groups) {
    const auto totals = peel_folds(problem, *stages);
    stages->add(grouped_matmul(problem, threads, kernel_of(vector_bytes), vector_bytes));
    if (totals) stages->add(kCpuRegion.build(*totals, device, {{"threads", threads}}));
    return stages;
  }
  const bool has_sums = problem.has_sums();
  std::optional<codegen::Region> rest;
  if (!has_sums || !only_stores(problem)) rest = stages->defer_epilogue(problem, has_sums ? 1 : 0);
  if (has_sums) stages->add(std::make_unique<CpuMatmul>(problem, threads, kernel_of(vector_bytes)));
  if (rest) stages->add(kCpuRegion.build(*rest, device, {{"threads", threads}}));
  return stages;
}

}  // namespace
}  // namespace treadle::engines::cpu

const treadle::engines::MatmulEngine treadle::engines::kCpuMatmul = {
    .name = "cpu", .decline = cpu::decline<graph::MatmulProblem>, .build = cpu::build};
