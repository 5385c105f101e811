// Copies gathered rows to the workspace, then shares the groups' blocks among threads. A thread
// runs the epilogue on its own block, since only the groups' rows may be written.
#include "engines/matmul/cpu_grouped.h"

#include <algorithm>
#include <cstring>

#include "engines/cpu/evaluator.h"
#include "engines/cpu/indices.h"
#include "engines/cpu/thread_pool.h"

namespace treadle::engines::cpu {
namespace {

using codegen::Access;
using graph::MatmulProblem;
using std::int64_t;
using tile::ceil_div;

constexpr double kProductsPerThread = 1 << 18;
constexpr std::size_t kCacheLine = 64;
static_assert(kBlockColumns <= kBatchElements);

std::size_t whole_lines(std::size_t bytes) { return tile::round_up(bytes, kCacheLine); }

/// One operand, as lines that lie along its rows in memory.
struct Side {
  graph::Operand operand;
  std::optional<graph::RowIndices> gather;
  /// The axis that groups divide, and the other.
  int grouped_axis, other_axis;

  [[nodiscard]] std::size_t copy_bytes() const {
    return gather ? whole_lines(operand.dims[1] * operand.dims[2] * size_of(operand.type)) : 0;
  }
};

struct Run {
  int64_t first, count;
};

class CpuGroupedMatmul final : public Executable {
 public:
  CpuGroupedMatmul(MatmulProblem problem, int threads, BlockKernel kernel,
                   const BatchKernels& batches)
      : problem_(std::move(problem)),
        groups_(*problem_.groups),
        a_{problem_.a, groups_.gather_a, groups_.along_depth ? 2 : 1, groups_.along_depth ? 1 : 2},
        b_{problem_.b, groups_.gather_b, 1, 2},
        kernel_(kernel),
        evaluator_(problem_.epilogue.expression, batches) {
    for (const Access& input : problem_.epilogue.inputs) {
      readers_.push_back(batches.reader(input.type));
    }
    for (const Access& output : problem_.epilogue.outputs) {
      writers_.push_back(batches.writer(output.type));
    }
    const double products = static_cast<double>(problem_.rows() * problem_.columns()) *
                            static_cast<double>(problem_.depth());
    threads_ = static_cast<int>(std::clamp<double>(products / kProductsPerThread, 1, threads));
    reserve_threads(threads_);
  }

  [[nodiscard]] std::size_t workspace_bytes() const override {
    return kCacheLine + 2 * table_bytes() + a_.copy_bytes() +
           problem_.products() * b_.copy_bytes() + threads_ * worker_bytes();
  }

  void run(const Execution& execution) const override {
    std::size_t space = workspace_bytes();
    void* start = execution.workspace;
    auto* next = static_cast<std::byte*>(std::align(kCacheLine, space - kCacheLine, start, space));
    const auto take = [&next](std::size_t bytes) { return std::exchange(next, next + bytes); };
    auto* const bounds = reinterpret_cast<int64_t*>(take(table_bytes()));
    auto* const first_bands = reinterpret_cast<int64_t*>(take(table_bytes()));
    read_bounds(execution, groups_, problem_.a.dims[a_.grouped_axis], bounds);
    const auto run_of = [bounds](int64_t group) {
      return Run{bounds[group], bounds[group + 1] - bounds[group]};
    };
    const auto rows_of = [&](int64_t group) {
      return groups_.along_depth ? Run{0, problem_.rows()} : run_of(group);
    };
    first_bands[0] = 0;
    for (int64_t group = 0; group < groups_.count; ++group) {
      first_bands[group + 1] = first_bands[group] + ceil_div(rows_of(group).count, kBlockRows);
    }

    const Run used = {bounds[0], bounds[groups_.count] - bounds[0]};
    const Block a = matrix_of(execution, a_, 0, used, take(a_.copy_bytes()));
    std::array<Block, 2> b = {};
    for (int view = 0; view < problem_.products(); ++view) {
      b[view] = matrix_of(execution, b_, problem_.b_offsets[view], used, take(b_.copy_bytes()));
    }

    const int64_t across = ceil_div(problem_.columns(), kBlockColumns);
    parallel_for(first_bands[groups_.count] * across, threads_, [&](int64_t task, int worker) {
      const int64_t band = task / across;
      const int64_t group =
          std::upper_bound(first_bands, first_bands + groups_.count, band) - first_bands - 1;
      const int64_t batch = group % problem_.batch();
      const Run rows = piece(rows_of(group), band - first_bands[group], kBlockRows);
      const Run columns = piece({0, problem_.columns()}, task % across, kBlockColumns);
      const Run depth = groups_.along_depth ? run_of(group) : Run{0, problem_.depth()};
      std::byte* const scratch = next + worker * worker_bytes();
      for (int view = 0; view < problem_.products(); ++view) {
        Block right = part(b[view], depth, columns);
        right.first_row.first += batch * problem_.b.strides[0];
        multiply(part(a, rows, depth), right, sums_in(scratch, view), scratch);
      }
      finish(execution, batch, rows, columns, scratch);
    });
  }

 private:
  [[nodiscard]] std::size_t table_bytes() const {
    return whole_lines((groups_.count + 1) * sizeof(int64_t));
  }
  [[nodiscard]] std::size_t sum_bytes() const { return size_of(problem_.sum_type()); }
  /// A worker's scratch holds the kernel's own, the sums of each view, and the evaluator's.
  [[nodiscard]] std::size_t sums_offset(int view) const {
    return (BlockScratch::kEnd + view * kBlockRows * kBlockColumns) * sum_bytes();
  }
  [[nodiscard]] std::byte* sums_in(std::byte* scratch, int view) const {
    return scratch + sums_offset(view);
  }
  [[nodiscard]] std::size_t worker_bytes() const {
    return whole_lines(sums_offset(problem_.products()) + evaluator_.scratch_bytes());
  }

  static Run piece(Run whole, int64_t index, int64_t length) {
    return {whole.first + index * length, std::min(length, whole.count - index * length)};
  }

  static Block part(const Block& matrix, Run rows, Run columns) {
    Block block = matrix.band(rows.first, rows.count);
    block.first_row.first += columns.first * block.first_row.stride;
    block.columns = columns.count;
    return block;
  }

  /// The side's matrix where it lies, or in `copy` once its `used` rows are gathered there.
  Block matrix_of(const Execution& execution, const Side& side, int64_t offset, Run used,
                  std::byte* copy) const {
    const graph::Operand& operand = side.operand;
    void* const address = execution.addresses[operand.id];
    const auto block = [&](void* base, int64_t first, int64_t down, int64_t across) {
      return Block{{base, operand.type, first, across}, down, operand.dims[1], operand.dims[2]};
    };
    if (!side.gather) return block(address, offset, operand.strides[1], operand.strides[2]);

    const int64_t width = operand.dims[side.other_axis];
    const int64_t step = operand.strides[side.other_axis];
    const int64_t bytes = size_of(operand.type);
    parallel_for(width > 0 ? used.count : 0, threads_, [&](int64_t index, int /*worker*/) {
      std::byte* const to = copy + (used.first + index) * width * bytes;
      const int64_t row = indexed_row(execution, side.gather, used.first + index);
      if (row < 0) {
        std::memset(to, 0, width * bytes);
        return;
      }
      const std::byte* from = static_cast<const std::byte*>(address) +
                              (offset + row * operand.strides[side.grouped_axis]) * bytes;
      const int64_t run = step == 1 ? width : 1;
      for (int64_t i = 0; i < width; i += run) {
        std::memcpy(to + i * bytes, from + i * step * bytes, run * bytes);
      }
    });
    return side.grouped_axis == 1 ? block(copy, 0, width, 1) : block(copy, 0, 1, width);
  }

  void multiply(const Block& a, const Block& b, std::byte* sums, std::byte* scratch) const {
    if (b.rows == 0) {
      std::memset(sums, 0, a.rows * kBlockColumns * sum_bytes());
      return;
    }
    const DataType type = problem_.sum_type();
    kernel_({a, b, {{sums, type, 0, 1}, kBlockColumns, a.rows, b.columns}, type}, scratch);
  }

  void finish(const Execution& execution, int64_t batch, Run rows, Run columns,
              std::byte* scratch) const {
    const codegen::Region& epilogue = problem_.epilogue;
    const int count = static_cast<int>(columns.count);
    std::byte* const batches = sums_in(scratch, problem_.products());
    evaluator_.prepare(batches);
    for (int64_t index = 0; index < rows.count; ++index) {
      const int64_t row = indexed_row(execution, groups_.scatter, rows.first + index);
      if (row < 0) continue;
      const auto offset_in = [&](const Access& access) {
        return access.offset + batch * access.strides[0] + row * access.strides[1] +
               columns.first * access.strides[2];
      };
      for (int i = 0; i < std::ssize(readers_); ++i) {
        const Access& input = epilogue.inputs[i];
        std::byte* const to = evaluator_.input(batches, i);
        if (input.id == graph::kSums) {
          readers_[i](sums_in(scratch, i) + index * kBlockColumns * sum_bytes(), 1, count, to);
        } else {
          read_access(input, readers_[i], execution.addresses, offset_in(input), input.strides[2],
                      count, to);
        }
      }
      evaluator_.run(batches, count);
      for (int i = 0; i < std::ssize(writers_); ++i) {
        const Access& output = epilogue.outputs[i];
        auto* const to = static_cast<std::byte*>(execution.addresses[output.id]);
        writers_[i](evaluator_.result(batches, i), count,
                    to + offset_in(output) * size_of(output.type), output.strides[2]);
      }
    }
  }

  MatmulProblem problem_;
  graph::Groups groups_;
  Side a_, b_;
  BlockKernel kernel_;
  Evaluator evaluator_;
  std::vector<BatchReader> readers_;
  std::vector<BatchWriter> writers_;
  int threads_;
};

}  // namespace

std::unique_ptr<Executable> grouped_matmul(const MatmulProblem& problem, int threads,
                                           BlockKernel kernel, int vector_bytes) {
  return std::make_unique<CpuGroupedMatmul>(problem, threads, kernel,
                                            batch_kernels(std::min(vector_bytes, 32)));
}

}  // namespace treadle::engines::cpu
