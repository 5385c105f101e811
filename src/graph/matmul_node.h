#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <variant>
#include <vector>

#include "codegen/region.h"
#include "graph/operands.h"
#include "graph/quantization_node.h"
#include "graph/tensors.h"
#include "treadle/matmul.h"

namespace treadle::graph {

/// What the caller gave a grouped matmul or a weight gradient, besides the operands.
struct Grouping {
  Tensor offsets;
  std::variant<GroupedMatmulOptions, WeightGradientOptions> options;
};

/// A matmul as the caller described it.
struct MatmulNode {
  Tensor a, b;
  MatmulOptions options;
  Tensor result;
  std::optional<Grouping> grouping = {};
};

/// The id of an epilogue's inputs that are sums of the product, and not in memory.
inline constexpr int kSums = -2;
/// The id of an epilogue's output that is stored only once it is quantised.
inline constexpr int kUnstored = -3;

/// The multipliers of an operand's blocks. A line is a row of A or a column of B. The operand has
/// at most 8 bits, and one of 4 bits always has these.
struct BlockScales {
  /// (..., blocks of lines, blocks of depth), for B too, with the operand's batch dims. Those of a
  /// gathered operand follow its rows in memory.
  Operand scales;
  std::int64_t block_lines = 1, block_depth = 1;
  /// The last two dims are padded, have no gaps, and lie in tiles of 128 by 4.
  bool is_swizzled = false;
  /// Line i of view v has the scale of line `first_lines[v] + i * line_step`.
  std::vector<std::int64_t> first_lines = {0};
  std::int64_t line_step = 1;
};

/// An output of the epilogue that is rounded to its type and then quantised, in blocks of one row
/// by 16, 32 or 128 columns.
struct QuantizedOutput {
  /// That output has the id `kUnstored`.
  int slot = 0;
  /// With the epilogue's batch dims and rows. Swizzled scales have their rows tiled by 128.
  Quantized to;
  ScaleRule rule = ScaleRule::kNearest;
  float amax_floor = 0;
};

/// Row r stands for row `indices[r]` of a tensor that has `rows`. An index outside those reads
/// zeros, or writes nothing.
struct RowIndices {
  /// Of rank 1, int32 or int64.
  Operand indices;
  std::int64_t rows = 0;
};

/// Runs of R rows whose bounds are on the device. The problem has one batch dim.
///
/// Along the rows, A is (E, R, K) with a batch stride of 0, and B is (E, K, N). Group g has batch
/// coordinate g % E. The epilogue is (E, R, N), where only what belongs to an expert has a batch
/// stride, and it runs on the groups' rows alone.
///
/// Along the depth, A is (G, M, R) and B is (G, R, N), both with a batch stride of 0. Group g sums
/// over its own rows, which may be none.
struct Groups {
  /// Of rank 1, int32 or int64: `count` starts, then perhaps the last end, which is otherwise R.
  /// Each is clamped to lie between the one before and R.
  Operand offsets;
  std::int64_t count = 0;
  bool along_depth = false;
  /// B is gathered only along the depth.
  std::optional<RowIndices> gather_a = {}, gather_b = {};
  /// Only along the rows. It gives the epilogue's row, and the epilogue has that many.
  std::optional<RowIndices> scatter = {};
};

/// A validated matmul, with the pointwise work that follows it.
struct MatmulProblem {
  static constexpr std::string_view kName = "matmul";

  /// Both have the batch dims of the epilogue, with stride 0 where they are broadcast.
  Operand a, b;
  /// A gated unit multiplies A by two views of B, which start at these elements. Else it is {0}.
  std::vector<std::int64_t> b_offsets = {0};
  /// Has dims (..., M, N) and no fold. Its first inputs are the sums, one for each view of B.
  codegen::Region epilogue;
  std::optional<BlockScales> a_scales = {}, b_scales = {};
  std::optional<Groups> groups = {};
  /// float32 operands may lose all but 10 bits of their mantissas.
  bool allows_tf32 = false;
  std::optional<QuantizedOutput> quantized = {};
  /// The work that makes an operand, which is then not in memory: its strides count from the start
  /// of the region's one result. That has no fold, and the operand has no scales.
  std::optional<codegen::Region> a_prologue = {}, b_prologue = {};

  [[nodiscard]] int batch_rank() const { return static_cast<int>(a.dims.size()) - 2; }
  [[nodiscard]] std::int64_t rows() const { return a.dims.end()[-2]; }
  [[nodiscard]] std::int64_t columns() const { return b.dims.back(); }
  [[nodiscard]] std::int64_t depth() const { return a.dims.back(); }
  [[nodiscard]] int products() const { return static_cast<int>(b_offsets.size()); }
  [[nodiscard]] DataType sum_type() const { return epilogue.inputs[0].type; }
  [[nodiscard]] bool groups_rows() const { return groups && !groups->along_depth; }
  [[nodiscard]] std::int64_t batch() const;
  [[nodiscard]] bool has_sums() const {
    return batch() > 0 && rows() > 0 && columns() > 0 && depth() > 0;
  }
};

DataType sum_type_of(DataType a, DataType b);

/// Adds the result of a new node to `tensors`. Checks the handles and nothing else.
MatmulNode add_matmul(TensorTable& tensors, Tensor a, Tensor b, const MatmulOptions& options);

inline std::vector<Tensor> results_of(const MatmulNode& node) { return {node.result}; }

MatmulProblem validate(const MatmulNode& node, TensorTable& tensors);

std::vector<OperandUse> operands_of(const MatmulProblem& problem);

}  // namespace treadle::graph
