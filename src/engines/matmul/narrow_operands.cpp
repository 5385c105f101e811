#include "engines/matmul/narrow_operands.h"

#include <algorithm>

#include "support/text.h"

namespace treadle::engines {
namespace {

using graph::BlockScales;
using graph::MatmulProblem;
using graph::Operand;
using narrow::Scales;
using narrow::Weights;
using std::int64_t;
using support::concat;

constexpr int64_t kMostBytes = int64_t{1} << 31;

std::optional<Weights> weights_of(DataType type) {
  if (type == DataType::kFloat4E2M1) return Weights::kE2M1;
  if (type == DataType::kInt4) return Weights::kInt4;
  if (type == DataType::kFloat8E4M3) return Weights::kE4M3;
  if (type == DataType::kFloat8E5M2) return Weights::kE5M2;
  if (type == DataType::kInt8) return Weights::kInt8;
  if (type == DataType::kUInt8) return Weights::kUInt8;
  return std::nullopt;
}

/// `kNone` too for scales that the kernel does not take.
Scales scales_of(const MatmulProblem& problem) {
  if (!problem.b_scales) return Scales::kNone;
  const int64_t depth = problem.b_scales->block_depth;
  const DataType type = problem.b_scales->scales.type;
  if (type == DataType::kFloat8E4M3 && depth == 16 && problem.b.type == DataType::kFloat4E2M1) {
    return Scales::kE4M3;
  }
  if (type == DataType::kFloat8E8M0 && depth == 32) return Scales::kE8M0;
  if (depth % 32 != 0 && depth < problem.depth()) return Scales::kNone;
  if (type == DataType::kFloat16) return Scales::kFloat16;
  if (type == DataType::kBFloat16) return Scales::kBFloat16;
  return type == DataType::kFloat32 ? Scales::kFloat32 : Scales::kNone;
}

/// In bytes, and 0 along a dim of 1. `axis` counts from the end, -1 being the last.
int64_t stride_of(const Operand& operand, int axis) {
  return operand.dims.end()[axis] == 1 ? 0
                                       : operand.strides.end()[axis] * bits_in(operand.type) / 8;
}

narrow::BatchStrides batch_strides_of(const Operand& operand, int unit_bytes = 1) {
  narrow::BatchStrides strides = {};
  for (int i = 0; i + 2 < std::ssize(operand.dims); ++i) {
    strides.values[i] = stride_of(operand, -3 - i) / unit_bytes;
  }
  return strides;
}

bool are_aligned(const BlockScales& blocks, int bytes) {
  const auto is_aligned = [bytes](int64_t stride) { return stride % bytes == 0; };
  return (blocks.is_swizzled || is_aligned(stride_of(blocks.scales, -2))) &&
         std::ranges::all_of(batch_strides_of(blocks.scales).values, is_aligned);
}

bool has_aligned_lines(const MatmulProblem& problem) {
  const Operand& b = problem.b;
  const auto is_aligned = [](int64_t bytes) {
    return bytes >= 0 && bytes % 16 == 0 && bytes >> 38 == 0;
  };
  const int64_t line_bits = problem.depth() * bits_in(b.type);
  return b.strides.end()[-2] == 1 && line_bits % 16 == 0 && line_bits >= 128 &&
         is_aligned(stride_of(b, -1)) &&
         std::ranges::all_of(batch_strides_of(b).values, is_aligned) &&
         std::ranges::all_of(problem.b_offsets, [&](int64_t offset) {
           return is_aligned(offset * bits_in(b.type) / 8);
         });
}

std::optional<std::string> decline_scales(const MatmulProblem& problem, const BlockScales& blocks) {
  const Operand& scales = blocks.scales;
  if (scales_of(problem) == Scales::kNone) {
    return concat("b's scales are ", name_of(scales.type), " for a depth of ", blocks.block_depth,
                  "; they must be E4M3 for 16 of FP4, E8M0 for 32, or wider floats for a multiple "
                  "of 32");
  }
  const bool is_byte = size_of(scales.type) == 1;
  const int64_t line_stride = blocks.is_swizzled ? scales.dims.back() + 3 : stride_of(scales, -2);
  const int64_t depth_stride = blocks.is_swizzled ? 1 : stride_of(scales, -1);
  if ((is_byte && depth_stride > 1) || (!is_byte && blocks.is_swizzled)) {
    return "b's scales must be contiguous along the depth or swizzled if they have one byte, and "
           "plain if they have more";
  }
  if (std::min({line_stride, depth_stride, blocks.line_step}) < 0 ||
      (scales.dims.end()[-2] + 127) * line_stride + scales.dims.back() * depth_stride >=
          kMostBytes ||
      scales.dims.end()[-2] * blocks.block_lines >= kMostBytes) {
    return "the scales of one matrix of b must run forwards, and span less than 2 GiB";
  }
  // A lane keeps one place within a word for all its lines, which are multiples of 8 apart.
  const int64_t views_apart = blocks.first_lines.back() - blocks.first_lines.front();
  if (!blocks.is_swizzled && line_stride % 4 != 0 &&
      (blocks.block_lines > 1 || views_apart * line_stride % 4 != 0)) {
    return "the lines of b's scales must be a multiple of 4 bytes apart, if a block has several "
           "columns or the gated views are not 4 columns apart";
  }
  return std::nullopt;
}

RowWindowMap map_of(int64_t rows, int64_t halves, tile::RowWindow window) {
  graph::SequenceOperand matrix = {};
  matrix.type = DataType::kFloat16;
  matrix.dims = {1, 1, rows, halves};
  matrix.strides = {0, 0, window.row_stride, 1};
  return {matrix, window, 1};
}

}  // namespace

std::optional<std::string> decline_narrow_weights(const MatmulProblem& problem) {
  if (!weights_of(problem.b.type)) {
    return concat("b has type ", name_of(problem.b.type), "; it must have 4 or 8 bits");
  }
  if (!has_aligned_lines(problem)) {
    return "b's columns must be contiguous, start on multiples of 16 bytes, and have an even "
           "number "
           "of bytes from 16 up";
  }
  return problem.b_scales ? decline_scales(problem, *problem.b_scales) : std::nullopt;
}

narrow::Config narrow_formats(const MatmulProblem& problem) {
  narrow::Config config = {};
  config.weights = weights_of(problem.b.type).value_or(Weights::kE2M1);
  config.scales = scales_of(problem);
  config.is_bfloat16 = problem.a.type != DataType::kFloat16;
  config.scales_are_swizzled = problem.b_scales && problem.b_scales->is_swizzled;
  config.scales_are_ragged =
      problem.b_scales && (config.scale_size() == 2 || !are_aligned(*problem.b_scales, 4));
  config.scales_are_long =
      config.scale_size() > 1 && (problem.b_scales->block_depth % config.stage_depth() == 0 ||
                                  problem.b_scales->block_depth >= problem.depth());
  const int stage_bytes = 4 * config.scale_words();
  const bool in_one_copy = problem.b_scales && config.scale_size() == 1 &&
                           !config.scales_are_swizzled && !config.scales_are_ragged &&
                           are_aligned(*problem.b_scales, stage_bytes);
  config.scale_copy_bytes = in_one_copy ? stage_bytes : 4;
  config.products = problem.products();
  config.is_grouped = problem.groups.has_value();
  config.gathers = problem.groups && problem.groups->gather_a;
  config.scatters = problem.groups && problem.groups->scatter;
  return config;
}

narrow::Activations activations_of(const MatmulProblem& problem) {
  return {.address = nullptr,
          .row_stride = static_cast<int>(2 * problem.a.strides.end()[-2]),
          .box_rows = 0,
          .batch = batch_strides_of(problem.a)};
}

narrow::ScaleLines scale_lines_of(const MatmulProblem& problem) {
  if (!problem.b_scales) return {};
  const BlockScales& blocks = *problem.b_scales;
  const auto narrowed = [](int64_t value) { return static_cast<int>(value); };
  const int64_t tile_row_bytes = 128 * tile::round_up<int64_t>(blocks.scales.dims.back(), 4);
  const int64_t block_depth = std::min(blocks.block_depth, problem.depth());
  return {
      .address = nullptr,
      .line_stride = narrowed(blocks.is_swizzled ? tile_row_bytes : stride_of(blocks.scales, -2)),
      .depth_stride = narrowed(stride_of(blocks.scales, -1)),
      .first_lines = {narrowed(blocks.first_lines.front()), narrowed(blocks.first_lines.back())},
      .line_step = narrowed(blocks.line_step),
      .block_lines = tile::Divisor::of(narrowed(blocks.block_lines)),
      .block_depth = tile::Divisor::of(narrowed(block_depth)),
      .count = narrowed(tile::ceil_div(problem.depth(), block_depth)),
      .batch = batch_strides_of(blocks.scales)};
}

narrow::WeightLines weight_lines_of(const MatmulProblem& problem) {
  const int per_unit = 16 / bits_in(problem.b.type);
  return {
      .line_stride = stride_of(problem.b, -1) / 2,
      .view_offsets = {problem.b_offsets.front() / per_unit, problem.b_offsets.back() / per_unit},
      .batch = batch_strides_of(problem.b, 2)};
}

RowWindowMap weight_map_of(const MatmulProblem& problem, int box_lines) {
  return map_of(problem.columns(), problem.depth() * bits_in(problem.b.type) / 16,
                {weight_lines_of(problem).line_stride, box_lines});
}

RowWindowMap row_map_of(const MatmulProblem& problem, int box_rows) {
  return map_of(problem.rows(), problem.depth(), {problem.a.strides.end()[-2], box_rows});
}

}  // namespace treadle::engines
