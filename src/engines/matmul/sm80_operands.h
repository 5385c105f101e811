// A matmul's operands as the portable kernel sees them: read with cp.async, or made by a prologue.
#pragma once

#include <optional>
#include <vector>

#include "engines/matmul/stages.h"
#include "engines/pointwise/cuda_program.h"

namespace treadle::engines::sm80 {

/// A prologue that the kernel runs has no more inputs.
inline constexpr int kMostPrologueInputs = 6;

/// The kernel's way to make an operand.
struct Prologue {
  /// Its last axis is the contiguous one. If there are two views, they are its first.
  codegen::Region region;
  DeviceProgram program;
  bool along_depth;
};

/// A or B. It refers to the problem.
struct Factor {
  Factor(const graph::MatmulProblem& problem, bool is_b);

  const graph::MatmulProblem& problem;
  bool is_b;
  const graph::Operand& operand;
  std::vector<std::int64_t> offsets;
  std::optional<graph::RowIndices> gather;
  std::size_t depth_axis, line_axis;
  /// What it is multiplied in.
  DataType type;

  /// The axis that must be contiguous, if either must.
  [[nodiscard]] std::optional<std::size_t> required_axis() const;
  /// Of an operand that is readable.
  [[nodiscard]] bool lies_along_depth() const;
  /// The problem's prologue and the conversion to `type`. Nothing if there is neither, or if the
  /// kernel cannot run them.
  [[nodiscard]] std::optional<Prologue> prologue() const;
};

/// Makes cp.async able to read each operand that the kernel does not compute. Returns the regions
/// that write those to temporaries of `stages`.
std::vector<codegen::Region> make_readable(graph::MatmulProblem& problem, bool computes_a,
                                           bool computes_b, MatmulStages& stages);

codegen::Region with_last_axes_swapped(codegen::Region region);

}  // namespace treadle::engines::sm80
