#include "engines/quantization/calls.h"

#include <algorithm>
#include <bit>

namespace treadle::engines {
namespace {

using namespace quantization;
using graph::Operand;
using graph::Quantized;
using std::int64_t;
using tile::ceil_div;

tile::Divisor divisor_of(int64_t value) {
  return tile::Divisor::of(static_cast<i32>(std::max<int64_t>(value, 1)));
}

/// A stride of 0 is that of a dim of 1, or of one that is broadcast.
bool is_nearer(int64_t stride, int64_t other) {
  return stride != 0 && (other == 0 || stride < other);
}

bool lies_across(const Matrices& tensor) {
  return is_nearer(tensor.line_stride, tensor.position_stride);
}

/// The operands of a problem, in the order of `QuantizationCall::ids`.
class Operands {
 public:
  Operands(const Operand& wide, const Quantized& narrow)
      : all_{wide, narrow.values, narrow.scales},
        block_(narrow.block),
        is_swizzled_(narrow.is_swizzled) {
    if (narrow.global_scale) all_.push_back(*narrow.global_scale);
  }

  [[nodiscard]] const ScaleBlock& block() const { return block_; }

  void transpose() {
    std::swap(block_.rows, block_.columns);
    for (Operand& one : all_) {
      std::swap(one.dims.back(), one.dims.end()[-2]);
      std::swap(one.strides.back(), one.strides.end()[-2]);
    }
  }

  /// Joins batch dims to rows that have scales of their own, so that small matrices share tiles.
  void fold_batch() {
    while (all_[0].dims.size() > 2 && block_.rows == 1 && !is_swizzled_) {
      const std::size_t axis = all_[0].dims.size() - 3;
      const int64_t count = all_[0].dims[axis];
      const int64_t rows = all_[0].dims[axis + 1];
      const auto runs_on = [&](const Operand& one) {
        return rows == 1 || one.strides[axis] == rows * one.strides[axis + 1];
      };
      // Along a single column, the lines would become the axis that the values lie along.
      if (count * rows >= graph::kDimLimit || all_[0].dims.back() == 1 ||
          !std::ranges::all_of(all_, runs_on) || (all_.size() > 3 && all_[3].strides[axis] != 0)) {
        return;
      }
      for (Operand& one : all_) {
        one.dims[axis] = count * rows;
        if (rows > 1) one.strides[axis] = one.strides[axis + 1];
        one.dims.erase(one.dims.end() - 2);
        one.strides.erase(one.strides.end() - 2);
      }
    }
  }

  template <class Call>
  [[nodiscard]] Call call() const {
    Call call = {
        .wide_type = all_[0].type, .values_type = all_[1].type, .scales_type = all_[2].type};
    Tensors& p = call.parameters;
    const std::array tensors = {&p.wide, &p.values, &p.scales, &p.global_scale};
    call.ids.fill(-1);
    for (std::size_t i = 0; i < all_.size(); ++i) {
      const std::vector<int64_t>& strides = all_[i].strides;
      call.ids[i] = all_[i].id;
      tensors[i]->line_stride = strides.end()[-2];
      tensors[i]->position_stride = strides.back();
      std::copy(strides.rbegin() + 2, strides.rend(), tensors[i]->batch_strides);
    }
    if (is_swizzled_) {
      call.config.swizzle = p.scales.position_stride == 1 ? Swizzle::kLines : Swizzle::kPositions;
    }
    return call;
  }

  [[nodiscard]] Tiles tiles(bool go_across) const {
    const std::vector<int64_t>& dims = all_[0].dims;
    const auto down = ceil_div<int64_t>(dims.end()[-2], kTileSide);
    const auto along = ceil_div<int64_t>(dims.back(), kTileSide);
    Tiles tiles = {.lines = static_cast<i32>(dims.end()[-2]),
                   .length = static_cast<i32>(dims.back()),
                   .matrices = 0,
                   .count = 0,
                   .go_across = go_across,
                   .per_matrix = divisor_of(0),
                   .per_band = divisor_of(go_across ? down : along),
                   .batch_rank = 0,
                   .batch = {}};
    if (std::ranges::count(dims, 0) > 0) return tiles;
    tiles.matrices = 1;
    for (auto dim = dims.rbegin() + 2; dim != dims.rend(); ++dim) {
      tiles.batch[tiles.batch_rank++] = divisor_of(*dim);
      tiles.matrices *= static_cast<i32>(*dim);
    }
    tiles.per_matrix = divisor_of(down * along);
    tiles.count = tiles.matrices * tiles.per_matrix.value;
    return tiles;
  }

 private:
  std::vector<Operand> all_;
  ScaleBlock block_;
  bool is_swizzled_;
};

/// A side that covers its axis becomes a power of two that does.
int side_in_kernel(int64_t side, int64_t dim) {
  if (side < dim) return static_cast<int>(side);
  return dim > kTileSide ? kWholeSide
                         : static_cast<int>(std::bit_ceil(std::max<std::uint64_t>(dim, 16)));
}

}  // namespace

ScaleType scale_type_of(DataType type) {
  switch (type) {
    case DataType::kFloat8E8M0:
      return ScaleType::kE8M0;
    case DataType::kFloat8E4M3:
      return ScaleType::kE4M3;
    case DataType::kFloat16:
      return ScaleType::kFloat16;
    case DataType::kBFloat16:
      return ScaleType::kBFloat16;
    default:
      return ScaleType::kFloat32;
  }
}

Recipe recipe_of(DataType values, DataType scales, ScaleRule rule) {
  static_assert(static_cast<int>(Rule::kOcp) == static_cast<int>(ScaleRule::kOcp));
  const float top = values == DataType::kFloat8E4M3   ? 448
                    : values == DataType::kFloat8E5M2 ? 57344
                                                      : 6;
  return {top, scale_type_of(scales), static_cast<Rule>(rule)};
}

std::optional<std::string> decline_size(const Quantized& tensor) {
  const std::vector<int64_t>& dims = tensor.values.dims;
  int64_t tiles = 1;
  for (std::size_t axis = 0; axis < dims.size(); ++axis) {
    tiles *= axis + 2 < dims.size() ? dims[axis] : ceil_div<int64_t>(dims[axis], kTileSide);
  }
  if (tiles < graph::kDimLimit) return std::nullopt;
  return "the tensor has too many tiles; split the batch so there are under 2^30 of 128 by 128";
}

DequantizeCall call_of(const graph::DequantizeProblem& problem) {
  Operands operands(problem.result, problem.from);
  const std::vector<int64_t>& strides = problem.from.values.strides;
  if (is_nearer(strides.end()[-2], strides.back())) operands.transpose();
  operands.fold_batch();
  auto call = operands.call<DequantizeCall>();
  DequantizeParameters& p = call.parameters;
  const auto [lines, length] = operands.block();
  call.config.scale_type = scale_type_of(call.scales_type);
  call.config.result_lies_across = lies_across(p.wide);
  p.tiles = operands.tiles(call.config.result_lies_across);
  p.block_lines = divisor_of(lines);
  p.block_length = divisor_of(length);
  call.config.lines_share = lines % kDequantizedPatch.lines == 0 || lines == p.tiles.lines;
  call.config.positions_share = length % kDequantizedPatch.length == 0 || length == p.tiles.length;
  return call;
}

QuantizeCall call_of(const graph::QuantizeProblem& problem) {
  Operands operands(problem.x, problem.to);
  if (problem.has_tall_blocks) operands.transpose();
  operands.fold_batch();
  auto call = operands.call<QuantizeCall>();
  QuantizeConfig& config = call.config;
  QuantizeParameters& p = call.parameters;
  const auto [lines, length] = operands.block();
  config.recipe = recipe_of(call.values_type, call.scales_type, problem.rule);
  config.x_lies_across = lies_across(p.wide);
  config.values_lie_across = lies_across(p.values);
  config.rotates = problem.hadamard_signs.has_value();
  config.computes_global_scale = problem.computes_global_scale;
  p.tiles = operands.tiles(config.x_lies_across);
  config.block_lines = lines == 1 ? 1 : side_in_kernel(lines, p.tiles.lines);
  config.block_length = side_in_kernel(length, p.tiles.length);
  p.amax_floor = problem.amax_floor;
  p.hadamard_signs = problem.hadamard_signs.value_or(0);
  p.line_blocks = ceil_div(p.tiles.lines, config.block_lines);
  p.position_blocks = ceil_div(p.tiles.length, config.block_length);
  const i64 blocks = i64{p.tiles.matrices} * p.line_blocks * p.position_blocks;
  p.maxima_count = config.spans_tiles() ? 1 + blocks : config.measures() ? 1 : 0;
  return call;
}

std::span<const QuantizeEngine* const> engines_for(const graph::QuantizeProblem& /*problem*/) {
  static constexpr std::array kEngines = {&kCudaQuantize, &kCpuQuantize};
  return kEngines;
}

std::span<const DequantizeEngine* const> engines_for(const graph::DequantizeProblem& /*problem*/) {
  static constexpr std::array kEngines = {&kCudaDequantize, &kCpuDequantize};
  return kEngines;
}

}  // namespace treadle::engines
