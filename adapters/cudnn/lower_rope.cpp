// Rotary embedding and its backward pass, as pointwise work on the two halves of each row.
#include "lowering.h"

namespace treadle::cudnn {
namespace {

using support::refuse;

constexpr int kColumnAxis = 3;
/// A fused region has eight results, of which the rotated halves are two.
constexpr std::int64_t kMostKeptParts = 6;
/// A sine and a cosine take longer than moving their pair, so from here on they are stored once.
constexpr std::int64_t kLeastTableReaders = 8;
constexpr std::int64_t kLeastTablePairs = 1 << 22;

/// Returns how many of the last columns are rotated.
std::int64_t checked_width(Lowering& lowering, const TensorEntry& x, const TensorEntry& freqs) {
  if (x.dims.size() != 4) {
    refuse(label_of(x), " has dims ", x.dims, "; it needs four: (B, H, S, D)");
  }
  const std::int64_t given = lowering.integer("rope_dim").value_or(0);
  const std::int64_t width = given == 0 ? x.dims[3] : given;
  if (width <= 0 || width > x.dims[3] || width % 2 != 0) {
    refuse(width, " of ", x.dims[3],
           " columns are to be rotated; make rope_dim even, positive and at most the head size");
  }
  const Dims& dims = freqs.dims;
  if (dims.empty() || dims != Dims{dims[0], 1, 1, width} || dims[0] < x.dims[2]) {
    refuse(label_of(freqs), " has dims ", dims, "; it needs (S, 1, 1, ", width,
           ") with S at least ", x.dims[2]);
  }
  return width;
}

/// The backward pass turns by the opposite angles.
void lower_rope(Lowering& lowering) {
  using enum Pointwise;
  const bool is_backward = lowering.operation() == "rope_backward";
  const Index input = lowering.input("input");
  const Index freqs = lowering.input("freqs");
  const Index result = lowering.output(is_backward ? "DX" : "OUTPUT");
  const Tensor x = lowering.read(input);
  const Tensor table = lowering.read(freqs);
  const TensorEntry& entry = lowering.entry(input);
  const std::int64_t half = checked_width(lowering, entry, lowering.entry(freqs)) / 2;
  const std::int64_t rows = entry.dims[2];
  const std::int64_t kept = entry.dims[3] - 2 * half;
  const double scale = lowering.number("output_scale").value_or(1);
  const DataType type = lowering.declared_type(result);

  Graph& graph = lowering.graph();
  const auto times = [&](Tensor a, Tensor b) { return graph.pointwise(kMul, {a, b}); };
  const auto columns = [&](std::int64_t start, std::int64_t count) {
    return graph.slice(x, {{}, {}, {}, {start, start + count}});
  };
  const Tensor angles =
      graph.reshape(graph.slice(table, {{.stop = rows}, {}, {}, {.stop = half}}), {rows, half});
  Tensor cos = times(graph.pointwise(kCos, {angles}), graph.constant(scale));
  Tensor sin = times(graph.pointwise(kSin, {angles}), graph.constant(is_backward ? -scale : scale));
  if (const std::int64_t readers = entry.dims[0] * entry.dims[1];
      readers >= kLeastTableReaders && readers * rows * half >= kLeastTablePairs) {
    // A concatenation is a step of its own.
    const Tensor both = graph.concatenate({cos, sin}, 1);
    cos = graph.slice(both, {{}, {0, half}});
    sin = graph.slice(both, {{}, {half, 2 * half}});
  }
  // Parts of one shape share a kernel, so the other columns are cut to a half's width if they can
  // be.
  const std::int64_t step = kept % half == 0 && kept / half <= kMostKeptParts ? half : kept;
  std::vector<Tensor> parts;
  for (std::int64_t start = 0; start < kept; start += step) {
    parts.push_back(
        graph.pointwise(kMul, {columns(start, step), graph.constant(scale)}, {.type = type}));
  }
  const Tensor low = columns(kept, half);
  const Tensor high = columns(kept + half, half);
  parts.push_back(graph.pointwise(kSub, {times(low, cos), times(high, sin)}, {.type = type}));
  parts.push_back(graph.pointwise(kAdd, {times(high, cos), times(low, sin)}, {.type = type}));
  lowering.define(
      result, {graph.concatenate(parts, kColumnAxis), type, entry.dims, strides_of_copy(entry)});
}

}  // namespace

Rule rope_rule(std::string_view operation) {
  return operation == "rope" || operation == "rope_backward" ? lower_rope : nullptr;
}

}  // namespace treadle::cudnn
