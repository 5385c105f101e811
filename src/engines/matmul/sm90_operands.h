// A matmul's operands as TMA sees them.
#pragma once

#include "engines/matmul/operand_copies.h"
#include "engines/row_window_map.h"
#include "matmul/parameters.h"

namespace treadle::engines::sm90 {

/// Whether both are multiplied as FP8, as integers or as TF32. wgmma cannot transpose those, so
/// they must lie along the depth, or be worth a copy that does.
bool keeps_its_types(const graph::MatmulProblem& problem);

/// Makes both operands readable by TMA, in their `half_type` unless they keep their own.
/// Returns the regions that copy those that were not to temporaries of `stages`.
std::vector<codegen::Region> make_readable(graph::MatmulProblem& problem, MatmulStages& stages);

/// Of readable operands.
inline std::int64_t depth_in_halves(const graph::MatmulProblem& problem) {
  return problem.depth() * size_of(problem.a.type) / 2;
}

/// One of the kernel's two operands, or its staged output.
struct MatrixView {
  graph::Operand operand;
  std::vector<std::int64_t> offsets;
  /// Whether the operand's last dim is the contiguous one; else it is the one before.
  bool is_row_major;
  bool along_depth;
  /// Along a batch dim.
  bool is_broadcast;
  matmul::Format format = {};
  std::optional<graph::RowIndices> gather = {};
  std::optional<graph::BlockScales> scales = {};

  /// Whether the rows of a box are lines of L2, given an aligned address.
  [[nodiscard]] bool has_whole_lines() const {
    return operand.strides.end()[is_row_major ? -2 : -1] % tile::kPanelColumns == 0;
  }
  [[nodiscard]] matmul::Matrix matrix() const;
  [[nodiscard]] RowWindowMap map(int box_rows, int row_bytes = tile::kPanelRowBytes) const;
};

struct Sides {
  MatrixView left, right;
};
Sides sides_of(const graph::MatmulProblem& problem, bool swapped);

/// The epilogue's outputs that TMA can write, as many as the kernel takes.
std::vector<int> stageable_outputs(const graph::MatmulProblem& problem);

}  // namespace treadle::engines::sm90
