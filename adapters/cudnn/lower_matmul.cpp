// matmul, and the grouped matmuls of a mixture of experts.
#include <array>

#include "lowering.h"

namespace treadle::cudnn {
namespace {

using enum Pointwise;
using support::refuse;

/// A compute type narrower than the sums' changes nothing: cuDNN may use a wider one too.
Tensor read_operand(Lowering& lowering, Index index) {
  const Tensor tensor = lowering.read(index);
  const bool widens = lowering.compute_type() == fe::DataType_t::DOUBLE &&
                      lowering.held_type(index) != DataType::kFloat64;
  return widens ? lowering.cast(tensor, DataType::kFloat64) : tensor;
}

/// Replaces what lies at or past an override, which has a count for each matrix, along `axis`.
Tensor cut_at(Lowering& lowering, Tensor tensor, DataType type, const char* role, int axis,
              double filling) {
  const auto limit = lowering.optional_input(role);
  if (!limit) return tensor;
  const Dims& dims = lowering.entry(*limit).dims;
  const std::size_t rank = std::max(lowering.entry(lowering.input("0")).dims.size(),
                                    lowering.entry(lowering.input("1")).dims.size());
  if (dims.size() != rank || dims.back() != 1 || dims.end()[-2] != 1) {
    refuse(role, " has dims ", dims, "; it needs ", rank, ", of which the last two are 1");
  }
  Graph& graph = lowering.graph();
  const Tensor is_inside =
      graph.pointwise(kLess, {graph.index(tensor, axis), lowering.read(*limit)});
  return graph.pointwise(kSelect, {tensor, graph.constant(filling), is_inside}, {.type = type});
}

std::optional<DataType> part_type(const TensorEntry& tensor) {
  if (tensor.type == fe::DataType_t::COMPLEX_FP32) return DataType::kFloat32;
  if (tensor.type == fe::DataType_t::COMPLEX_FP64) return DataType::kFloat64;
  return std::nullopt;
}

/// A complex tensor as a real one with a last dim of 2.
TensorSpec pairs_of(const TensorEntry& tensor) {
  const auto type = part_type(tensor);
  if (!type || tensor.is_virtual) {
    decline(label_of(tensor), " is real or virtual; in a complex matmul none of the three may be");
  }
  TensorSpec spec = {*type, tensor.dims, tensor.strides};
  for (std::int64_t& stride : spec.strides) {
    if (__builtin_mul_overflow(stride, 2, &stride)) refuse(label_of(tensor), " has a huge stride");
  }
  spec.dims.push_back(2);
  spec.strides.push_back(1);
  return spec;
}

/// The real and the imaginary part.
std::array<Tensor, 2> read_parts(Lowering& lowering, Index index) {
  const TensorEntry& entry = lowering.entry(index);
  const Tensor pairs = lowering.read_as(index, pairs_of(entry));
  const auto part = [&](std::int64_t place) {
    std::vector<Slice> slices(entry.dims.size());
    slices.push_back({place, place + 1});
    return lowering.graph().reshape(lowering.graph().slice(pairs, slices), entry.dims);
  };
  return {part(0), part(1)};
}

Dims product_dims(const TensorEntry& a, const TensorEntry& b) {
  Graph scratch;
  const Tensor product = scratch.matmul(scratch.input({.dims = a.dims, .name = a.name}),
                                        scratch.input({.dims = b.dims, .name = b.name}));
  scratch.output(product);
  scratch.validate();
  return scratch.spec(product).dims;
}

void lower_complex_matmul(Lowering& lowering, Index a, Index b, Index c, bool allow_tf32) {
  const auto [a_real, a_imaginary] = read_parts(lowering, a);
  const auto [b_real, b_imaginary] = read_parts(lowering, b);
  const Dims dims = product_dims(lowering.entry(a), lowering.entry(b));
  TensorEntry& result = lowering.complete(c, dims, row_major(dims));
  if (result.type == fe::DataType_t::NOT_SET) result.type = lowering.entry(a).type;
  const TensorSpec pairs = pairs_of(result);

  Graph& graph = lowering.graph();
  Dims column = dims;
  column.push_back(1);
  const auto times = [&](Tensor x, Tensor y) { return graph.matmul(x, y, {{}, allow_tf32}); };
  const auto part = [&](Pointwise operation, Tensor x, Tensor y) {
    return graph.reshape(graph.pointwise(operation, {x, y}, {.type = pairs.type}), column);
  };
  const Tensor real = part(kSub, times(a_real, b_real), times(a_imaginary, b_imaginary));
  const Tensor imaginary = part(kAdd, times(a_real, b_imaginary), times(a_imaginary, b_real));
  lowering.store_as(c, graph.concatenate({real, imaginary}, -1), pairs.strides);
}

void lower_matmul(Lowering& lowering) {
  const Index a = lowering.input("0");
  const Index b = lowering.input("1");
  const Index c = lowering.output("C");
  const double padding = lowering.number("padding").value_or(0);
  const bool allow_tf32 = lowering.flag(kAllowTf32);
  if (part_type(lowering.entry(a)) || part_type(lowering.entry(b))) {
    lower_complex_matmul(lowering, a, b, c, allow_tf32);
    return;
  }
  const Tensor left = read_operand(lowering, a);
  const Tensor right = read_operand(lowering, b);
  const Dims dims = product_dims(lowering.entry(a), lowering.entry(b));
  // Both are cut, since either may hold NaN there.
  const auto within_depth = [&](Tensor operand, Index index, int axis) {
    const bool is_wide = lowering.compute_type() == fe::DataType_t::DOUBLE;
    return cut_at(lowering, operand, is_wide ? DataType::kFloat64 : lowering.held_type(index),
                  "k_override", axis, 0);
  };
  const DataType type = lowering.declared_type(c);
  Tensor product = lowering.graph().matmul(within_depth(left, a, -1), within_depth(right, b, -2),
                                           {type, allow_tf32});
  product = cut_at(lowering, product, type, "m_override", -2, padding);
  product = cut_at(lowering, product, type, "n_override", -1, padding);
  lowering.define(c, {product, type, dims, row_major(dims)});
}

/// (1, rows, columns) as (rows, columns).
Tensor read_rows(Lowering& lowering, Index index) {
  const Tensor tensor = read_operand(lowering, index);
  const TensorEntry& entry = lowering.entry(index);
  if (entry.dims.size() != 3 || entry.dims[0] != 1) {
    refuse(label_of(entry), " has dims ", entry.dims, "; it must be (1, tokens, size)");
  }
  return lowering.graph().reshape(tensor, {entry.dims[1], entry.dims[2]});
}

Tensor read_vector(Lowering& lowering, Index index) {
  const Tensor tensor = lowering.read(index);
  return lowering.graph().reshape(tensor, {element_count(lowering.entry(index).dims)});
}

void lower_grouped_matmul(Lowering& lowering) {
  using Mode = fe::MoeGroupedMatmulMode_t;
  const auto mode = lowering.integer("mode");
  if (!mode) missing("mode is not set");
  if (*mode < 1 || *mode > static_cast<int>(Mode::SCATTER)) {
    refuse("mode is ", *mode, ", which is not a member of MoeGroupedMatmulMode_t");
  }
  const Index token = lowering.input("0");
  const Index weight = lowering.input("1");
  const Index result = lowering.output("Output");
  const Tensor rows = read_rows(lowering, token);
  const Tensor experts = read_operand(lowering, weight);
  Dims dims = {1, lowering.entry(token).dims[1], lowering.entry(weight).dims.back()};

  // As in cuDNN, a mode ignores what it has no use for.
  const auto token_index = lowering.optional_input("3");
  const auto token_ks = lowering.optional_input("4");
  const std::int64_t top_k = lowering.integer("top_k").value_or(0);
  Graph& graph = lowering.graph();
  GroupedMatmulOptions options = {.offsets = GroupOffsets::kStarts,
                                  .type = lowering.declared_type(result),
                                  .allow_tf32 = lowering.flag(kAllowTf32)};
  if (static_cast<Mode>(*mode) == Mode::GATHER) {
    if (!token_index) missing("the mode GATHER needs token_index");
    options.gather = read_vector(lowering, *token_index);
    dims[1] = element_count(lowering.entry(*token_index).dims);
  } else if (static_cast<Mode>(*mode) == Mode::SCATTER) {
    if (!token_index || !token_ks || top_k < 1) {
      missing("the mode SCATTER needs token_index, token_ks and a positive top_k");
    }
    const Tensor count = graph.constant(static_cast<double>(top_k), DataType::kInt64);
    const Tensor first = graph.pointwise(kMul, {read_vector(lowering, *token_index), count});
    options.scatter = graph.pointwise(kAdd, {first, read_vector(lowering, *token_ks)});
  }
  const Tensor product =
      graph.grouped_matmul(rows, experts, read_vector(lowering, lowering.input("2")), options);
  lowering.define(result, {graph.reshape(product, dims), *options.type, dims, row_major(dims)});
}

void lower_weight_gradient(Lowering& lowering) {
  const Index gradient = lowering.input("0");
  const Index token = lowering.input("1");
  const Index starts = lowering.input("2");
  const Index result = lowering.output("DWeight");
  const DataType type = lowering.declared_type(result);
  const Tensor rows = read_rows(lowering, token);
  const Tensor row_gradients = read_rows(lowering, gradient);
  const Tensor products = lowering.graph().grouped_weight_gradient(
      rows, row_gradients, read_vector(lowering, starts),
      {.offsets = GroupOffsets::kStarts, .type = type, .allow_tf32 = lowering.flag(kAllowTf32)});
  const Dims dims = {element_count(lowering.entry(starts).dims), lowering.entry(token).dims[2],
                     lowering.entry(gradient).dims[2]};
  lowering.define(result, {products, type, dims, strides_like(dims, {3, 1, 2})});
}

}  // namespace

Rule matmul_rule(std::string_view operation) {
  if (operation == "matmul") return lower_matmul;
  if (operation == "moe_grouped_matmul") return lower_grouped_matmul;
  return operation == "moe_grouped_matmul_bwd" ? lower_weight_gradient : nullptr;
}

}  // namespace treadle::cudnn
