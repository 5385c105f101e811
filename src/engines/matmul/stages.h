// A matmul as several executables with buffers between them: copies of operands that a kernel
// cannot read where they lie, and an epilogue that runs after the sums are complete.
#pragma once

#include <memory>
#include <vector>

#include "engines/engine.h"
#include "graph/matmul_node.h"

namespace treadle::engines {

class MatmulStages final : public Executable {
 public:
  explicit MatmulStages(const graph::MatmulProblem& problem) : MatmulStages(operands_of(problem)) {}
  /// For any operation that has these operands.
  explicit MatmulStages(const std::vector<graph::OperandUse>& uses);

  /// An operand in the workspace, with these dims and strides.
  graph::Operand temporary(DataType type, std::vector<std::int64_t> dims,
                           std::vector<std::int64_t> strides);
  void add(std::unique_ptr<Executable> stage) {
    stages_.insert(stages_.end() - closing_, std::move(stage));
  }
  /// The stage runs after all that `add` is given, even later.
  void add_last(std::unique_ptr<Executable> stage) {
    stages_.push_back(std::move(stage));
    ++closing_;
  }

  /// Changes the problem to write its sums to a temporary, as `parts` addends whose number is a new
  /// first batch dim. Returns the region that adds them up and runs the old epilogue.
  codegen::Region defer_epilogue(graph::MatmulProblem& problem, int parts);

  [[nodiscard]] std::size_t workspace_bytes() const override;
  [[nodiscard]] int alignment(const graph::Operand& operand) const override;
  void run(const Execution& execution) const override;

 private:
  /// Of the first temporary. It may be some other operation's too, which no stage would notice.
  int first_id_ = 0;
  std::vector<std::size_t> offsets_;
  std::size_t temporary_bytes_ = 0;
  std::vector<std::unique_ptr<Executable>> stages_;
  int closing_ = 0;
};

/// Only the kernel finds the rows of groups, so their epilogue needs it even with nothing to sum.
bool needs_kernel(const graph::MatmulProblem& problem);

/// The most parts whose sums the epilogue has room to read.
int most_parts(const graph::MatmulProblem& problem);

}  // namespace treadle::engines
