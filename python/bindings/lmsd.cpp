// HSTU's LayerNorm, multiplication, SiLU and dropout, as graphs that the planner makes one norm of.
#include "lmsd.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include "arguments.h"
#include "array_table.h"
#include "graph/arithmetic_types.h"
#include "graph/operands.h"
#include "support/text.h"

namespace treadle::python {
namespace {

using std::int64_t;
using enum Pointwise;

/// The parts of the result, from left to right. Each is its bit in the mask.
enum Segment { kGate = 4, kInput = 2, kProduct = 1 };

/// What both passes take.
class Lmsd {
 public:
  /// `options` has eps, dropout, silu, concat_u and concat_x.
  Lmsd(const nb::tuple& arrays, const nb::tuple& options)
      : call(arrays[0], "x", nb::none()),
        table(call),
        x(read(arrays[0], "x")),
        u(read(arrays[1], "u")),
        weight(read(arrays[2], "weight")),
        bias(read(arrays[3], "bias")),
        epsilon(to_optional_number(options[0], "eps").value_or(-1)),
        dropout(to_optional_number(options[1], "dropout").value_or(-1)),
        silu(to_bool(options[2], "silu")) {
    if (!(epsilon >= 0)) refuse_value("eps", options[0], "a number that is not negative");
    if (!(dropout >= 0 && dropout < 1)) refuse_value("dropout", options[1], "from 0 to below 1");
    if (to_bool(options[3], "concat_u")) segments.push_back(kGate);
    if (to_bool(options[4], "concat_x")) segments.push_back(kInput);
    segments.push_back(kProduct);
    if (x->rank() != 2) refuse_shape(*x.array, "(N, D)");
    check_type_and_dims(*u.array, x->type, x->dims);
    check_type_and_dims(*weight.array, weight->type, {width()});
    check_type_and_dims(*bias.array, bias->type, {width()});
    for (const Slot slot : {x, weight, bias}) {
      if (!graph::is_float(slot->type)) graph::require_float({{slot->name, {}}, -1, slot->spec()});
    }
  }

  [[nodiscard]] int64_t width() const { return x->dims[1]; }
  [[nodiscard]] Shape y_dims() const { return {x->dims[0], std::ssize(segments) * width()}; }
  [[nodiscard]] DataType wide() const { return graph::held_as(x->type); }

  Slot read(nb::handle object, const char* name) {
    if (object.is_none()) refuse_value(name, object, "an array");
    return table.read(object, name);
  }
  Slot read(nb::handle object, const char* name, DataType type, const Shape& dims) {
    const Slot slot = read(object, name);
    check_type_and_dims(*slot.array, type, dims);
    return slot;
  }
  /// An array that only dropout has.
  Slot read_for_dropout(nb::handle object, const char* name, DataType type, const Shape& dims) {
    return dropout > 0 ? read(object, name, type, dims) : table.read(nb::none(), name);
  }

  template <class DescribeGraph>
  void run(const char* operation, const DescribeGraph& describe) {
    PlanKey key(operation, table.arrays());
    key.add(epsilon, dropout, silu, segments.size(), segments[0]);
    call.run(operation, std::move(key), table.arrays(), nb::none(), [&](Graph& graph) {
      SlotTensors tensors(graph, table);
      describe(graph, tensors);
      return std::move(tensors).finish();
    });
  }

  [[nodiscard]] Tensor gate(Graph& graph, SlotTensors& tensors) const {
    return graph.pointwise(silu ? kSwish : kIdentity, {tensors.input(u)}, {wide()});
  }

  [[nodiscard]] Tensor dropped(Graph& graph, Tensor value, Tensor keeps) const {
    const Tensor scaled = graph.pointwise(kMul, {value, graph.constant(1 / (1 - dropout), wide())});
    return graph.pointwise(kSelect, {scaled, graph.constant(0), keeps});
  }

  Call call;
  ArrayTable table;
  Slot x, u, weight, bias;
  double epsilon, dropout;
  bool silu;
  std::vector<Segment> segments;
};

Tensor integer(Graph& graph, double value) { return graph.constant(value, DataType::kInt32); }

/// Each row of each segment has a key, which is hashed with the column.
Tensor draw_keeps(Graph& graph, Tensor rng_state, Tensor like, Segment segment, double dropout) {
  Tensor key =
      graph.pointwise(kHash, {graph.slice(rng_state, {{0, 1}}), graph.slice(rng_state, {{1, 2}})},
                      {DataType::kInt32});
  for (const Tensor counter :
       {integer(graph, segment), graph.index(like, 0), graph.index(like, 1)}) {
    key = graph.pointwise(kHash, {key, counter});
  }
  return graph.pointwise(kGreaterEqual,
                         {key, integer(graph, std::floor(dropout * 0x1p32) - 0x1p31)});
}

/// `arrays` has x, u, weight, bias and rng_state. Returns y, mean, inv_std and, with dropout, the
/// mask.
nb::list lmsd(const nb::tuple& arrays, const nb::tuple& options) {
  Lmsd op(arrays, options);
  const Slot rng_state = op.read_for_dropout(arrays[4], "rng_state", DataType::kInt64, {2});
  const Slot y = op.table.allocate("y", op.x->type, op.y_dims());
  const Slot mean = op.table.allocate("mean", op.wide(), {op.x->dims[0]});
  const Slot inv_std = op.table.allocate("inv_std", op.wide(), {op.x->dims[0]});
  const Slot mask = op.table.allocate("mask", DataType::kInt8, op.x->dims, op.dropout > 0);
  op.run("lmsd", [&](Graph& graph, SlotTensors& tensors) {
    const Tensor x = tensors.input(op.x);
    const NormResult normed = graph.norm(x, {.scale = tensors.input(op.weight),
                                             .bias = tensors.input(op.bias),
                                             .epsilon = op.epsilon,
                                             .type = op.wide()});
    const Tensor gate = op.gate(graph, tensors);
    const Tensor product = graph.pointwise(kMul, {normed.output, gate});
    std::vector<Tensor> parts;
    std::optional<Tensor> bits;
    for (const Segment segment : op.segments) {
      Tensor part = segment == kGate ? gate : segment == kInput ? x : product;
      if (mask) {
        const Tensor keeps = draw_keeps(graph, tensors.input(rng_state), x, segment, op.dropout);
        const Tensor bit =
            graph.pointwise(kSelect, {integer(graph, segment), integer(graph, 0), keeps});
        bits = bits ? graph.pointwise(kAdd, {*bits, bit}) : bit;
        part = op.dropped(graph, part, keeps);
      }
      parts.push_back(graph.pointwise(kIdentity, {part}, {op.x->type}));
    }
    tensors.output(y, parts.size() == 1 ? parts[0] : graph.concatenate(parts, 1));
    tensors.output(mean, normed.statistics->mean.value());
    tensors.output(inv_std, normed.statistics->inv_std);
    if (bits) tensors.output(mask, graph.pointwise(kIdentity, {*bits}, {DataType::kInt8}));
  });
  return op.table.results();
}

/// `arrays` has x, u, weight, bias, mean, inv_std, the mask and y's gradient. Returns the
/// gradients of x, u, the bias and, if `results` has a fourth entry, the weight. Each entry is the
/// array to write to, or None.
nb::list lmsd_backward(const nb::tuple& arrays, const nb::tuple& options,
                       const nb::tuple& results) {
  Lmsd op(arrays, options);
  const Slot mean = op.read(arrays[4], "mean", op.wide(), {op.x->dims[0]});
  const Slot inv_std = op.read(arrays[5], "inv_std", op.wide(), {op.x->dims[0]});
  const Slot mask = op.read_for_dropout(arrays[6], "mask", DataType::kInt8, op.x->dims);
  const Slot grad_y = op.read(arrays[7], "grad_y", op.x->type, op.y_dims());
  const auto result = [&](int place, const char* name, Slot like) {
    return op.table.result(results[place], name, like->type, like->dims);
  };
  const Slot grad_x = result(0, "grad_x", op.x);
  const Slot grad_u = result(1, "grad_u", op.u);
  const Slot grad_bias = result(2, "grad_bias", op.bias);
  const Slot grad_weight = results.size() > 3 ? result(3, "grad_weight", op.weight) : Slot{};
  op.run("lmsd_backward", [&](Graph& graph, SlotTensors& tensors) {
    const auto gradient_of = [&](Segment segment) -> std::optional<Tensor> {
      const int64_t place = std::ranges::find(op.segments, segment) - op.segments.begin();
      if (place == std::ssize(op.segments)) return std::nullopt;
      const Tensor part =
          graph.slice(tensors.input(grad_y), {{}, {place * op.width(), (place + 1) * op.width()}});
      if (!mask) return part;
      const Tensor low = graph.pointwise(kMod, {tensors.input(mask), integer(graph, 2 * segment)});
      return op.dropped(graph, part,
                        graph.pointwise(kGreaterEqual, {low, integer(graph, segment)}));
    };
    const auto with_copy = [&](Tensor gradient, Segment segment) {
      const std::optional<Tensor> of_copy = gradient_of(segment);
      return of_copy ? graph.pointwise(kAdd, {gradient, *of_copy}) : gradient;
    };
    const auto column = [&](Slot slot) {
      return graph.reshape(tensors.input(slot), {op.x->dims[0], 1});
    };
    const Tensor x = tensors.input(op.x);
    const Tensor weight = tensors.input(op.weight);
    const NormStatistics statistics = {column(mean), column(inv_std)};
    const Tensor of_product = gradient_of(kProduct).value();
    const NormGradients gradients = graph.norm_backward(
        {graph.pointwise(kMul, {of_product, op.gate(graph, tensors)}), x, statistics, weight},
        {.x_type = op.wide(), .bias_type = op.bias->type});
    const NormResult normed = graph.norm(x, {.scale = weight,
                                             .bias = tensors.input(op.bias),
                                             .type = op.wide(),
                                             .statistics = statistics});
    Tensor of_u = with_copy(graph.pointwise(kMul, {of_product, normed.output}), kGate);
    if (op.silu) of_u = graph.pointwise(kSwishBackward, {of_u, tensors.input(op.u)});
    tensors.output(grad_x,
                   graph.pointwise(kIdentity, {with_copy(gradients.x, kInput)}, {op.x->type}));
    tensors.output(grad_u, graph.pointwise(kIdentity, {of_u}, {op.x->type}));
    if (grad_weight) tensors.output(grad_weight, gradients.scale.value());
    tensors.output(grad_bias, gradients.bias.value());
  });
  return op.table.results();
}

}  // namespace

void bind_lmsd(nb::module_& module) {
  const auto any = nb::arg().none();
  module.def("lmsd", &lmsd, any, any);
  module.def("lmsd_backward", &lmsd_backward, any, any, any);
}

}  // namespace treadle::python
