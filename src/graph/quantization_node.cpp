#include "graph/quantization_node.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>

#include "graph/results.h"
#include "graph/storage_types.h"
#include "graph/views.h"
#include "quantization/parameters.h"
#include "support/text.h"

namespace treadle::graph {
namespace {

using enum DataType;
using quantization::kHadamardSize;
using quantization::kTileSide;
using std::int64_t;
using support::refuse;

void require_type(const Label& label, DataType type, std::initializer_list<DataType> allowed) {
  if (std::ranges::count(allowed, type) > 0) return;
  std::string names;
  for (const DataType& one : allowed) {
    names.append(names.empty() ? "" : &one + 1 == allowed.end() ? " or " : ", ") += name_of(one);
  }
  refuse(label, " has type ", name_of(type), "; it must be ", names);
}

Operand matrix_operand(const Argument& argument) {
  const Dims& dims = argument.spec.dims;
  if (dims.size() < 2) refuse(argument.label, " has dims ", dims, "; it needs rows and columns");
  if (std::max(dims.back(), dims.end()[-2]) >= kDimLimit) {
    refuse(argument.label, " has dims ", dims, "; rows and columns must be fewer than 2^30");
  }
  element_count(argument.label, dims);
  check_pairs(argument.label, argument.spec);
  return dense_operand(argument);
}

ScaleBlock clamped(ScaleBlock block, const Dims& dims) {
  if (block.rows < 1 || block.columns < 1) {
    refuse("block is ", Dims{block.rows, block.columns}, "; both sides must be positive");
  }
  return {std::min(block.rows, std::max<int64_t>(dims.end()[-2], 1)),
          std::min(block.columns, std::max<int64_t>(dims.back(), 1))};
}

bool is_swizzled(ScaleLayout layout) {
  if (layout != ScaleLayout::kStrided && layout != ScaleLayout::kSwizzled) {
    refuse("scale_layout is ", static_cast<int>(layout), ", which is not a ScaleLayout");
  }
  return layout == ScaleLayout::kSwizzled;
}

Dims scale_dims(const Quantized& tensor, bool is_row_major) {
  Dims dims = tensor.values.dims;
  int64_t& rows = dims.end()[-2];
  int64_t& columns = dims.back();
  rows = tile::ceil_div(rows, tensor.block.rows);
  columns = tile::ceil_div(columns, tensor.block.columns);
  if (tensor.is_swizzled) {
    rows = tile::round_up<int64_t>(rows, is_row_major ? 128 : 4);
    columns = tile::round_up<int64_t>(columns, is_row_major ? 4 : 128);
  }
  return dims;
}

/// Broadcasts the batch dims to those of `dims`. False if they do not suit, or the others differ.
bool broadcast_batch(Operand& operand, const Dims& dims) {
  pad_to_rank(operand, dims.size());
  if (!broadcasts_to(operand, dims) ||
      !std::equal(dims.end() - 2, dims.end(), operand.dims.end() - 2)) {
    return false;
  }
  operand.dims = dims;
  return true;
}

void check_tiles(const Argument& scales) {
  const Dims& dims = scales.spec.dims;
  const Dims last = {scales.spec.strides.end() - 2, scales.spec.strides.end()};
  if (last != Dims{dims.back(), 1} && last != Dims{1, dims.end()[-2]} &&
      std::ranges::count(dims, 0) == 0) {
    refuse(scales.label, " with dims ", dims, " has strides ", scales.spec.strides,
           "; swizzled scales have no gaps in their last two dims");
  }
}

Operand global_operand(const Argument& argument, Dims dims) {
  require_type(argument.label, argument.spec.type, {kFloat32});
  Operand operand = dense_operand(argument);
  if (element_count(argument.label, operand.dims) == 1) operand.dims = operand.strides = {};
  dims.back() = dims.end()[-2] = 1;
  if (!broadcast_batch(operand, dims)) {
    refuse(argument.label, " has dims ", argument.spec.dims,
           "; it needs one element, or dims that broadcast to ", dims);
  }
  return operand;
}

bool lies_by_columns(const Operand& operand) {
  return operand.strides.end()[-2] == 1 && operand.strides.back() != 1;
}

/// Without strides of the caller's, its matrices follow each other, by rows or by columns.
Argument describe_matrices(TensorTable& tensors, Tensor result, std::string_view role,
                           DataType type, const Dims& dims, bool by_columns) {
  const OutputLayout& layout = tensors[result.id].layout;
  if (layout.ragged) refuse(Label{role, layout.name}, " is ragged; it must be a dense tensor");
  std::vector<int> order(dims.size());
  std::iota(order.begin(), order.end(), 0);
  if (by_columns) std::swap(order.back(), order.end()[-2]);
  return describe_result(tensors, result, role, type, dims, layout, order);
}

ScaleRule checked_rule(const QuantizeOptions& options) {
  const bool is_exponent = options.scale_type == kFloat8E8M0;
  const ScaleRule rule =
      options.rule.value_or(is_exponent ? ScaleRule::kPowerOfTwo : ScaleRule::kNearest);
  if (rule < ScaleRule::kNearest || rule > ScaleRule::kOcp) {
    refuse("rule is ", static_cast<int>(rule), ", which is not a ScaleRule");
  }
  if (is_exponent && rule == ScaleRule::kNearest) {
    refuse(
        "rule asks for the nearest scale, but float8_e8m0fnu holds only powers of two; choose "
        "another rule, or float32 scales");
  }
  if (options.scale_type == kFloat8E4M3 && rule != ScaleRule::kNearest) {
    refuse(
        "rule asks for powers of two, but float8_e4m3fn holds only those from 2^-9 to 2^8; "
        "choose float8_e8m0fnu or float32 scales");
  }
  return rule;
}

void check_block_fits(const QuantizeOptions& options, const Dims& dims) {
  const auto [rows, columns] = options.block;
  const bool is_tall = rows > columns;
  const auto fits = [](int64_t side, int64_t dim, bool is_longer) {
    return side >= dim || (side == 1 && !is_longer) ||
           (side >= 16 && side <= kTileSide && std::has_single_bit(static_cast<uint64_t>(side)));
  };
  if (!fits(rows, dims.end()[-2], is_tall) || !fits(columns, dims.back(), !is_tall)) {
    refuse("block is ", Dims{rows, columns}, " for dims ", dims,
           "; each side must be 16, 32, 64, 128 or the whole axis, and one may be 1");
  }
  const int64_t rotated = dims.end()[is_tall ? -2 : -1];
  if (options.hadamard_signs && rotated % kHadamardSize != 0) {
    refuse("the Hadamard rotation runs along ", rotated, is_tall ? " rows" : " columns",
           "; they must be a multiple of ", kHadamardSize);
  }
}

void check_options(const QuantizeOptions& options) {
  require_type({"values", {}}, options.type, {kFloat8E4M3, kFloat8E5M2, kFloat4E2M1});
  require_type({"scales", {}}, options.scale_type, {kFloat32, kFloat8E8M0, kFloat8E4M3});
  if (!std::isfinite(options.amax_floor) || options.amax_floor < 0) {
    refuse("amax_floor is ", options.amax_floor, "; it must be finite and not negative");
  }
  if (options.global_scale && options.computes_global_scale) {
    refuse("global_scale is both given and to be computed; choose one");
  }
  if ((options.global_scale || options.computes_global_scale) &&
      options.scale_type != kFloat8E4M3) {
    refuse("a global scale goes with float8_e4m3fn scales, and these are ",
           name_of(options.scale_type));
  }
}

/// The engines take any strides, so views need no copy.
void mark_as_read_anyhow(TensorTable& tensors, std::initializer_list<TensorUse> uses) {
  for (const auto& [role, tensor] : uses) {
    if (tensor) tensors.check_handle(*tensor, role);
  }
  for (const auto& [role, tensor] : uses) {
    if (tensor) tensors[tensor->id].is_read = true;
  }
}

}  // namespace

void refuse_storage_type(const Label& label, DataType type) {
  if (!is_storage_type(type)) return;
  refuse(label, " has type ", name_of(type),
         ", which only quantize, dequantize and views that need no copy take");
}

void check_pairs(const Label& label, const TensorSpec& spec) {
  if (bits_in(spec.type) != 4 || std::ranges::count(spec.dims, 0) > 0) return;
  int packed = 0;
  bool are_even = true;
  for (std::size_t axis = 0; axis < spec.dims.size(); ++axis) {
    if (spec.dims[axis] == 1) continue;
    const bool is_packed = spec.strides[axis] == 1 && axis + 2 >= spec.dims.size();
    packed += is_packed ? 1 : 0;
    are_even = are_even && (is_packed ? spec.dims : spec.strides)[axis] % 2 == 0;
  }
  if (packed != 1 || !are_even) {
    refuse(label, " is ", name_of(spec.type), " with dims ", spec.dims, " and strides ",
           spec.strides, "; one of the last two axes needs a stride of 1 and an even dim, and ",
           "the others even strides");
  }
}

QuantizeNode add_quantize(TensorTable& tensors, Tensor x, const QuantizeOptions& options) {
  mark_as_read_anyhow(tensors, {{"x", x}, {"global_scale", options.global_scale}});
  QuantizeNode node = {x, options, {add_result(tensors), add_result(tensors)}};
  if (options.computes_global_scale) node.result.global_scale = add_result(tensors);
  return node;
}

DequantizeNode add_dequantize(TensorTable& tensors, Tensor values, Tensor scales,
                              const DequantizeOptions& options) {
  mark_as_read_anyhow(
      tensors, {{"values", values}, {"scales", scales}, {"global_scale", options.global_scale}});
  return {values, scales, options, add_result(tensors)};
}

std::vector<Tensor> results_of(const QuantizeNode& node) {
  std::vector<Tensor> results = {node.result.values, node.result.scales};
  if (node.result.global_scale) results.push_back(*node.result.global_scale);
  return results;
}

QuantizeProblem validate(const QuantizeNode& node, TensorTable& tensors) {
  const QuantizeOptions& options = node.options;
  const Argument x = argument_of(tensors, node.x, "x");
  require_type(x.label, x.spec.type, {kFloat32, kFloat16, kBFloat16});
  check_options(options);
  QuantizeProblem problem = {.x = matrix_operand(x),
                             .to = {},
                             .rule = checked_rule(options),
                             .amax_floor = options.amax_floor,
                             .has_tall_blocks = options.block.rows > options.block.columns,
                             .computes_global_scale = options.computes_global_scale,
                             .hadamard_signs = options.hadamard_signs};
  const Dims& dims = problem.x.dims;
  Quantized& to = problem.to;
  to.block = clamped(options.block, dims);
  check_block_fits(options, dims);
  to.is_swizzled = is_swizzled(options.scale_layout);

  // A matmul sums along the blocks' longer side, and wants that to be contiguous.
  const bool by_columns = options.block.rows == options.block.columns ? lies_by_columns(problem.x)
                                                                      : problem.has_tall_blocks;
  to.values = matrix_operand(
      describe_matrices(tensors, node.result.values, "values", options.type, dims, by_columns));
  const Dims& given = tensors[node.result.scales.id].layout.strides;
  // Between two matmuls, a tile writes and reads one scale of each row at a time.
  const bool is_between = tensors[node.result.scales.id].storage == Storage::kIntermediate &&
                          tensors[x.id].storage == Storage::kIntermediate && !tensors[x.id].alias &&
                          dims.size() == 2 && options.block.rows == 1 && !to.is_swizzled &&
                          options.scale_type == kFloat32;
  const bool is_row_major = given.empty() ? !by_columns && !is_between : given.back() == 1;
  const Argument scales =
      describe_matrices(tensors, node.result.scales, "scales", options.scale_type,
                        scale_dims(to, is_row_major), !is_row_major);
  if (to.is_swizzled) check_tiles(scales);
  to.scales = dense_operand(scales);

  if (options.global_scale) {
    to.global_scale =
        global_operand(argument_of(tensors, *options.global_scale, "global_scale"), dims);
  } else if (const auto& computed = node.result.global_scale) {
    to.global_scale = global_operand(
        describe_matrices(tensors, *computed, "global_scale", kFloat32, {}, false), dims);
  }
  return problem;
}

DequantizeProblem validate(const DequantizeNode& node, TensorTable& tensors) {
  const DequantizeOptions& options = node.options;
  const Argument values = argument_of(tensors, node.values, "values");
  const Argument scales = argument_of(tensors, node.scales, "scales");
  require_type(
      values.label, values.spec.type,
      {kFloat8E4M3, kFloat8E5M2, kFloat4E2M1, kInt4, kInt8, kUInt8, kFloat16, kBFloat16, kFloat32});
  require_type(scales.label, scales.spec.type,
               {kFloat32, kFloat16, kBFloat16, kFloat8E8M0, kFloat8E4M3});
  require_type({"the result", {}}, options.type, {kFloat32, kFloat16, kBFloat16});

  Quantized from = {.values = matrix_operand(values),
                    .scales = dense_operand(scales),
                    .block = clamped(options.block, values.spec.dims),
                    .is_swizzled = is_swizzled(options.scale_layout)};
  const Dims& dims = from.values.dims;
  const Dims wanted = scale_dims(from, scales.spec.dims.empty() || scales.spec.strides.back() == 1);
  if (!broadcast_batch(from.scales, wanted)) {
    refuse(scales.label, " has dims ", scales.spec.dims, ", but blocks of ",
           Dims{from.block.rows, from.block.columns}, " over ", dims, " need ", wanted,
           from.is_swizzled ? " when swizzled" : "", "; only the leading dims may be 1 or absent");
  }
  if (from.is_swizzled) check_tiles(scales);
  if (options.global_scale) {
    from.global_scale =
        global_operand(argument_of(tensors, *options.global_scale, "global_scale"), dims);
  }
  const bool by_columns = lies_by_columns(from.values) && !tensors[node.result.id].is_read_by_rows;
  return {from, dense_operand(describe_matrices(tensors, node.result, "the result", options.type,
                                                dims, by_columns))};
}

void add_uses(std::vector<OperandUse>& uses, const Quantized& tensor) {
  uses.insert(uses.end(), {{"values", &tensor.values}, {"scales", &tensor.scales}});
  if (tensor.global_scale) uses.push_back({"global_scale", &*tensor.global_scale});
}

std::vector<OperandUse> operands_of(const QuantizeProblem& problem) {
  std::vector<OperandUse> uses = {{"x", &problem.x}};
  add_uses(uses, problem.to);
  return uses;
}

std::vector<OperandUse> operands_of(const DequantizeProblem& problem) {
  std::vector<OperandUse> uses = {{"the result", &problem.result}};
  add_uses(uses, problem.from);
  return uses;
}

}  // namespace treadle::graph
