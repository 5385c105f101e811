// A mixture of experts, as `treadle._core` offers it. Each direction is one plan.
#include "moe.h"

#include <algorithm>

#include "activation.h"
#include "arguments.h"
#include "array_table.h"
#include "graph/arithmetic_types.h"
#include "graph/operands.h"
#include "grouped_matmul.h"
#include "support/text.h"

namespace treadle::python {
namespace {

using std::int64_t;
using support::concat;
using support::refuse;

constexpr int64_t kFloat8Block = 128;

Shape with_last(Shape dims, int64_t last) {
  dims.back() = last;
  return dims;
}

/// Refuses an array that lacks a row for each token.
void check_tokens(Slot slot, Slot x, std::optional<int64_t> columns) {
  if (slot->rank() == x->rank() &&
      slot->dims == with_last(x->dims, columns.value_or(slot->dims.back()))) {
    return;
  }
  refuse_shape(*slot.array, concat("that of x, ", x->dims.text(), ", with ",
                                   columns ? std::to_string(*columns) : "k", " for its last dim"));
}

void check_weights(const MatrixArgument& weights, Slot bias, Slot x) {
  const Array& matrix = weights.matrix();
  if (!weights.is_quantized() && size_of(matrix.type) > 1 && matrix.type != x->type) {
    refuse(matrix.name, " has type ", name_of(matrix.type), ", but must have that of x, ",
           name_of(x->type), ", or 8 bits");
  }
  const Shape dims = {matrix.dims[0], matrix.dims[2]};
  if (bias && bias->dims != dims) refuse_shape(*bias.array, dims.text());
}

void check_layer(Slot x, Slot w1, Slot w2, const Activation& activation) {
  if (x->rank() == 0) refuse_shape(*x.array, "(..., D)");
  if (!graph::is_float(x->type)) {
    refuse("x has type ", name_of(x->type), ", but must be float16, bfloat16, float32 or float64");
  }
  const int parts = activation.arguments();
  if (w1->rank() != 3 || w1->dims[1] != x->dims.back() || w1->dims[2] % parts != 0) {
    refuse_shape(*w1.array, concat("(experts, ", x->dims.back(), parts == 2 ? ", 2 * I)" : ", I)"));
  }
  if (w2->rank() != 3 || w2->dims[0] != w1->dims[0] || w2->dims[1] != w1->dims[2] / parts) {
    refuse_shape(*w2.array, concat("(", w1->dims[0], ", ", w1->dims[2] / parts, ", D_out)"));
  }
}

/// Returns k.
int64_t check_routing(Slot x, int64_t expert_count, Slot logits, nb::handle top_k, Slot experts,
                      Slot scores) {
  const std::optional<int64_t> k = to_optional_integer(top_k, "top_k");
  if (logits && k && !experts && !scores) {
    check_tokens(logits, x, expert_count);
    if (*k < 1 || *k > expert_count)
      refuse_value("top_k", top_k, concat("from 1 to ", expert_count));
    return *k;
  }
  if (logits || k || !experts || !scores) {
    refuse("the routing must be given either as logits and top_k, or as experts and scores");
  }
  check_tokens(experts, x, std::nullopt);
  check_tokens(scores, x, experts->dims.back());
  return experts->dims.back();
}

/// Rows as the weights take them: FP8 in blocks as deep as theirs, or else as they are.
Tensor rows_for(Graph& graph, Tensor rows, const MatrixArgument& weights, DataType type) {
  if (!weights.is_quantized() || !graph::is_float8(weights.matrix().type) ||
      weights.block().rows != kFloat8Block) {
    return rows;
  }
  const ScaleBlock block = {1, kFloat8Block};
  const QuantizeResult quantized = graph.quantize(rows, {.block = block});
  return graph.dequantize(quantized.values, quantized.scales, {.block = block, .type = type});
}

Tensor rounded(Graph& graph, Tensor value, DataType type) {
  return graph.pointwise(Pointwise::kIdentity, {value}, {type});
}

/// Returns a list: the result and, with `keeps`, what `moe_backward` takes as `saved`.
nb::list moe(nb::handle x_object, nb::handle w1_object, nb::handle w2_object,
             nb::handle bias1_object, nb::handle bias2_object, nb::handle logits_object,
             nb::handle experts_object, nb::handle scores_object, nb::handle top_k,
             nb::handle activation_name, nb::handle constants, bool interleaved, bool keeps,
             nb::handle stream) {
  const Activation activation = Activation::from(activation_name, constants);
  Call call(x_object, "x", stream);
  const MatrixArgument first(call, w1_object, "w1");
  const MatrixArgument second(call, w2_object, "w2");
  ArrayTable table(call);
  const Slot x = table.read(x_object, "x");
  const Slot w1 = table.add(first);
  const Slot w2 = table.add(second);
  const Slot bias1 = table.read(bias1_object, "bias1");
  const Slot bias2 = table.read(bias2_object, "bias2");
  const Slot logits = table.read(logits_object, "logits");
  const Slot experts = table.read(experts_object, "experts");
  const Slot scores = table.read(scores_object, "scores");
  check_layer(x, w1, w2, activation);
  check_weights(first, bias1, x);
  check_weights(second, bias2, x);
  const int64_t expert_count = w1->dims[0];
  const int64_t k = check_routing(x, expert_count, logits, top_k, experts, scores);

  const Shape choices = {matrix_dims(x->dims)[0], k};
  const int64_t rows = choices.product();
  const DataType type = x->type;
  const DataType score_type = logits ? graph::held_as(logits->type) : scores->type;
  const Slot y = table.allocate("the result", type, with_last(x->dims, w2->dims[2]));
  const Slot offsets = table.allocate("offsets", DataType::kInt32, {expert_count + 1}, keeps);
  const Slot tokens = table.allocate("tokens", DataType::kInt32, {rows}, keeps);
  const Slot row_of = table.allocate("rows", DataType::kInt32, choices, keeps);
  const Slot row_scores = table.allocate("the sorted scores", score_type, {rows}, keeps);
  const Slot chosen = table.allocate("experts", DataType::kInt32, choices, keeps && logits);
  const Slot chosen_scores = table.allocate("scores", score_type, choices, keeps && logits);
  const auto keep = [&](int i) {
    return table.allocate("a kept sum", type, {rows, w2->dims[1]},
                          keeps && i < activation.arguments());
  };
  const std::array kept = {keep(0), keep(1)};

  PlanKey key("moe", table.arrays());
  activation.add_to(key);
  key.add(interleaved, k);
  first.add_to(key);
  second.add_to(key);
  call.run("moe", std::move(key), table.arrays(), nb::none(), [&](Graph& graph) {
    SlotTensors tensors(graph, table);
    const Routing routing = logits ? graph.route_top_k(tensors.rows(logits), k)
                                   : Routing{tensors.rows(experts), tensors.rows(scores)};
    const SortedChoices sorted = graph.sort_by_expert(
        routing.experts, expert_count, keeps ? std::optional(routing.scores) : std::nullopt);
    const auto multiply = [&](Tensor input, Slot slot, const MatrixArgument& weights,
                              const GroupedMatmulOptions& options) {
      const DataType wide = dequantized_type(type);
      const Tensor a = rows_for(graph, input, weights, wide);
      return graph.grouped_matmul(a, tensors.matrix(slot, weights, wide), sorted.offsets, options);
    };
    const Tensor sums = multiply(tensors.rows(x), w1, first,
                                 {.gather = sorted.tokens, .bias = tensors.optional_input(bias1)});
    const std::vector<Tensor> arguments = activation.arguments_in(graph, sums, interleaved);
    const Tensor hidden =
        rounded(graph, activation.apply(graph, graph::held_as(type), arguments), type);
    for (int i = 0; keeps && i < activation.arguments(); ++i) {
      tensors.output(kept[i], rounded(graph, arguments[i], type));
    }
    const Tensor outputs =
        multiply(hidden, w2, second, {.bias = tensors.optional_input(bias2), .type = type});
    tensors.output(y, graph.combine_rows(outputs, sorted.rows, {routing.scores}));
    if (sorted.scores) {
      tensors.output(offsets, sorted.offsets);
      tensors.output(tokens, sorted.tokens);
      tensors.output(row_of, sorted.rows);
      tensors.output(row_scores, *sorted.scores);
    }
    if (chosen) {
      tensors.output(chosen, routing.experts);
      tensors.output(chosen_scores, routing.scores);
    }
    return std::move(tensors).finish();
  });
  return table.results();
}

/// (T, 1, E), from the gradient of the scores that `Graph::route_top_k` gave for the logits.
Tensor logit_gradient(Graph& graph, Tensor logits, const Array& result, Routing routing,
                      Tensor gradient, const Shape& choices) {
  using enum Pointwise;
  const auto times_scores = [&](Tensor x) { return graph.pointwise(kMul, {x, routing.scores}); };
  const auto by_slot = [&](Tensor x) { return graph.reshape(x, {choices[0], choices[1], 1}); };
  const Tensor mean = graph.reduce(Reduction::kSum, times_scores(gradient), {1});
  const Tensor of_chosen = by_slot(times_scores(graph.pointwise(kSub, {gradient, mean})));
  const Tensor expert = graph.index(graph.reshape(logits, {choices[0], 1, result.dims.back()}), 2);
  const Tensor is_chosen = graph.pointwise(kEqual, {by_slot(routing.experts), expert});
  return graph.reduce(Reduction::kSum,
                      graph.pointwise(kSelect, {of_chosen, graph.constant(0), is_chosen}), {1},
                      result.type);
}

/// The arrays are those of a call that succeeded, and `routing` is its logits or its scores.
/// Returns the gradients that are wanted of those six. That of a weight is transposed if asked.
nb::list moe_backward(nb::handle grad_object, nb::handle x_object, nb::handle w1_object,
                      nb::handle w2_object, nb::handle bias1_object, nb::handle bias2_object,
                      nb::handle routing_object, const nb::sequence& saved,
                      nb::handle activation_name, nb::handle constants, bool interleaved,
                      const nb::sequence& wanted, const nb::sequence& transposed) {
  const Activation activation = Activation::from(activation_name, constants);
  Call call(grad_object, "grad_out", nb::none());
  ArrayTable table(call);
  const Slot grad = table.read(grad_object, "grad_out");
  const Slot x = table.read(x_object, "x");
  const Slot w1 = table.read(w1_object, "w1");
  const Slot w2 = table.read(w2_object, "w2");
  const Slot bias1 = table.read(bias1_object, "bias1");
  const Slot bias2 = table.read(bias2_object, "bias2");
  const Slot routing = table.read(routing_object, "the routing");
  std::size_t taken = 0;
  const auto next_saved = [&](const char* name, bool is_there = true) {
    return table.read(is_there ? nb::object(saved[taken++]) : nb::none(), name);
  };
  const Slot offsets = next_saved("offsets");
  const Slot tokens = next_saved("tokens");
  const Slot row_of = next_saved("rows");
  const Slot row_scores = next_saved("the sorted scores");
  const bool has_logits = nb::len(saved) > taken + activation.arguments();
  const Slot chosen = next_saved("experts", has_logits);
  const Slot chosen_scores = next_saved("scores", has_logits);
  const std::array kept = {next_saved("a kept sum"),
                           next_saved("a kept sum", activation.arguments() == 2)};

  const std::array transposes = {nb::cast<bool>(transposed[0]), nb::cast<bool>(transposed[1])};
  const auto gradient_of = [&](Slot slot, int number, bool is_transposed = false) {
    if (!nb::cast<bool>(wanted[number])) return table.read(nb::none(), "");
    Shape dims = slot->dims;
    if (is_transposed) std::swap(dims[1], dims[2]);
    return table.allocate("a gradient", slot->type, dims);
  };
  const Slot grad_x = gradient_of(x, 0);
  const Slot grad_w1 = gradient_of(w1, 1, transposes[0]);
  const Slot grad_w2 = gradient_of(w2, 2, transposes[1]);
  const Slot grad_bias1 = gradient_of(bias1, 3);
  const Slot grad_bias2 = gradient_of(bias2, 4);
  const Slot grad_routing = gradient_of(routing, 5);

  PlanKey key("moe_backward", table.arrays());
  activation.add_to(key);
  key.add(interleaved, transposes[0], transposes[1]);
  call.run("moe_backward", std::move(key), table.arrays(), nb::none(), [&](Graph& graph) {
    SlotTensors tensors(graph, table);
    const DataType type = x->type;
    const DataType arithmetic = graph::held_as(type);
    const int64_t rows = tokens->dims[0];
    const Tensor bounds = tensors.input(offsets);
    const GatheredRows incoming = {tensors.rows(grad), tensors.input(tokens)};
    const auto times = [&](Tensor a, Tensor b) { return graph.pointwise(Pointwise::kMul, {a, b}); };
    const auto scaled = [&](Tensor a) {
      return times(a, graph.reshape(tensors.input(row_scores), {rows, 1}));
    };
    const auto transpose = [&](Slot weights) {
      return graph.transpose(tensors.input(weights), {0, 2, 1});
    };
    std::vector<Tensor> arguments = {tensors.input(kept[0])};
    if (kept[1]) arguments.push_back(tensors.input(kept[1]));

    // One matmul, whose epilogue makes the next three. Its product is the gradient of the
    // activation, but for the score.
    const bool needs_sums = grad_x || grad_w1 || grad_bias1;
    Tensor product;
    Tensor grad_sums;
    Tensor grad_row_scores;
    Tensor hidden;
    if (needs_sums || grad_routing) {
      product =
          graph.grouped_matmul(incoming.rows, transpose(w2), bounds, {.gather = incoming.gather});
    }
    if (needs_sums) {
      grad_sums = graph.reshape(
          activation.gradient_of_sums(graph, type, arguments, scaled(product), interleaved),
          {rows, w1->dims[2]});
    }
    if (grad_routing || grad_w2) hidden = activation.apply(graph, arithmetic, arguments);
    if (grad_routing) grad_row_scores = graph.reduce(Reduction::kSum, times(product, hidden), {1});
    if (grad_w2) {
      tensors.output(grad_w2, weight_gradient(graph, {rounded(graph, scaled(hidden), type)},
                                              incoming, bounds, w2->type, transposes[1]));
    }

    if (grad_x) {
      const Tensor grad_rows =
          graph.grouped_matmul(grad_sums, transpose(w1), bounds, {.type = type});
      tensors.output(grad_x, graph.combine_rows(grad_rows, tensors.input(row_of)));
    }
    if (grad_w1) {
      tensors.output(grad_w1, weight_gradient(graph, {tensors.rows(x), incoming.gather},
                                              {grad_sums}, bounds, w1->type, transposes[0]));
    }
    if (grad_bias1) {
      tensors.output(grad_bias1, graph.grouped_reduce(Reduction::kSum, grad_sums, bounds,
                                                      {.type = bias1->type}));
    }
    if (grad_bias2) {
      tensors.output(grad_bias2, graph.grouped_reduce(Reduction::kSum, incoming.rows, bounds,
                                                      {.gather = incoming.gather,
                                                       .weights = tensors.input(row_scores),
                                                       .type = bias2->type}));
    }
    if (!grad_routing) return std::move(tensors).finish();

    if (bias2) {
      const Tensor own = tensors.input(bias2);
      const Tensor columns = graph.reshape(bias2->type == type ? own : rounded(graph, own, type),
                                           {bias2->dims[0], bias2->dims[1], 1});
      const Tensor of_bias =
          graph.grouped_matmul(incoming.rows, columns, bounds, {.gather = incoming.gather});
      grad_row_scores = graph.pointwise(Pointwise::kAdd, {grad_row_scores, of_bias});
    }
    const Tensor grad_scores =
        graph.combine_rows(grad_row_scores, graph.reshape(tensors.input(row_of), {rows, 1}),
                           {.type = row_scores->type});
    if (has_logits) {
      const Shape& choices = row_of->dims;
      tensors.output(grad_routing,
                     logit_gradient(graph, tensors.input(routing), *routing.array,
                                    {tensors.input(chosen), tensors.input(chosen_scores)},
                                    graph.reshape(grad_scores, choices.vector()), choices));
    } else {
      tensors.output(grad_routing, grad_scores);
    }
    return std::move(tensors).finish();
  });
  return table.results();
}

}  // namespace

void bind_moe(nb::module_& module) {
  const auto any = nb::arg().none();
  module.def("moe", &moe, any, any, any, any, any, any, any, any, any, any, any, any, any, any);
  module.def("moe_backward", &moe_backward, any, any, any, any, any, any, any, any, any, any, any,
             any, any);
}

}  // namespace treadle::python
