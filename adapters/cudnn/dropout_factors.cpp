#include "dropout_factors.h"

#include <limits>

namespace treadle::cudnn {
namespace {

using enum Pointwise;

Tensor add_to_bias(Graph& graph, const AttentionOptions& options, Tensor term) {
  return options.bias ? graph.pointwise(kAdd, {*options.bias, term}) : term;
}

Tensor zeros_like(Graph& graph, Tensor tensor, DataType type) {
  const Tensor zero = graph.constant(0);
  return graph.pointwise(kSelect, {tensor, zero, zero}, {.type = type});
}

}  // namespace

std::optional<Tensor> read_dropout_factors(Lowering& lowering) {
  const auto mask = lowering.optional_input("dropout_mask");
  if (!mask) return std::nullopt;
  if (lowering.number("dropout")) missing("dropout has both a probability and a mask; give one");
  // It follows from the scale.
  lowering.optional_input("dropout_inverse_scale");
  for (const char* role : {"q", "k", "v"}) {
    if (lowering.entry(lowering.input(role)).ragged_offset) {
      decline(role, " is ragged; dropout then needs a probability, a seed and an offset");
    }
  }
  Graph& graph = lowering.graph();
  const Tensor scale = lowering.read_for_broadcast(lowering.input("dropout_scale"));
  return graph.pointwise(kLog,
                         {graph.pointwise(kMul, {lowering.read_for_broadcast(*mask), scale})});
}

Tensor output_with_factors(Lowering& lowering, AttentionOptions options, Tensor log_factors,
                           Tensor lse) {
  Graph& graph = lowering.graph();
  const Index q = lowering.input("q");
  options.bias = add_to_bias(graph, options, log_factors);
  const AttentionResult kept = graph.attention(lowering.read(q), lowering.read(lowering.input("k")),
                                               lowering.read(lowering.input("v")), options);
  Dims rows = lowering.entry(q).dims;
  rows[3] = 1;
  lse = graph.reshape(lse, rows);
  const Tensor has_keys =
      graph.pointwise(kGreater, {lse, graph.constant(-std::numeric_limits<double>::infinity())});
  const Tensor ratio =
      graph.pointwise(kExp, {graph.pointwise(kSub, {graph.reshape(kept.lse, rows), lse})});
  const Tensor share = graph.pointwise(kSelect, {ratio, graph.constant(0), has_keys});
  return graph.pointwise(kMul, {kept.output, share}, {.type = lowering.held_type(q)});
}

/// The gradient at a score is P * (factor * dP - dot(dO, O)). With O = 0 a pass gives only the
/// first term, and with V = 0 only the second.
AttentionGradients gradients_with_factors(Lowering& lowering, const AttentionBackwardInputs& inputs,
                                          const AttentionOptions& options, Tensor log_factors) {
  if (lowering.optional_input("score_gradient")) {
    decline("with score_mod_bprop, dropout needs a probability, a seed and an offset");
  }
  Graph& graph = lowering.graph();
  const DataType type = lowering.held_type(lowering.input("q"));
  AttentionOptions masked = options;
  masked.bias = add_to_bias(graph, options, log_factors);
  masked.sinks.reset();
  AttentionBackwardInputs without_output = inputs;
  without_output.output = zeros_like(graph, inputs.output, type);
  AttentionBackwardInputs without_values = inputs;
  without_values.v = zeros_like(graph, inputs.v, type);

  const AttentionGradients first = graph.attention_backward(without_output, masked);
  const AttentionGradients second = graph.attention_backward(without_values, options);
  // A graph may hold no unused operation.
  const auto sum = [&](const char* role, Tensor a, Tensor b) {
    return lowering.optional_output(role) ? graph.pointwise(kAdd, {a, b}, {.type = type}) : a;
  };
  std::optional<Tensor> bias;
  if (second.bias && lowering.optional_output("dBias"))
    bias = graph.pointwise(kAdd, {first.bias.value(), *second.bias});
  return {sum("dQ", first.q, second.q), sum("dK", first.k, second.k), first.v, bias, second.sinks};
}

}  // namespace treadle::cudnn
