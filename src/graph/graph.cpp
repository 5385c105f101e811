#include "treadle/graph.h"

#include <map>
#include <set>

#include "graph/grouped_matmul.h"
#include "graph/groups.h"
#include "graph/results.h"
#include "graph/score_function.h"
#include "graph/state.h"
#include "graph/storage_types.h"
#include "support/text.h"

namespace treadle {

using graph::Storage;
using support::refuse;

namespace {

Tensor add_fusible(Graph::State& state, graph::FusibleNode::Kind kind,
                   std::vector<Tensor> arguments) {
  return state.add(graph::add_fusible(state.tensors, std::move(kind), std::move(arguments)));
}

CausalConvResult add_forward(Graph::State& state, graph::CausalConvNode node) {
  const CausalConvResult result = node.add_forward(state.tensors);
  state.nodes.emplace_back(node);
  return result;
}

CausalConvGradients add_backward(Graph::State& state, graph::CausalConvNode& node,
                                 Tensor output_gradient,
                                 std::optional<Tensor> final_state_gradient = {}) {
  const auto gradients = node.add_backward(state.tensors, output_gradient, final_state_gradient);
  state.nodes.emplace_back(node);
  return gradients;
}

template <class Node>
std::optional<graph::Operations::Problem> problem_of(const Node& node,
                                                     graph::TensorTable& tensors) {
  auto problem = graph::validate(node, tensors);
  if (!std::is_same_v<Node, graph::QuantizeNode> && !std::is_same_v<Node, graph::DequantizeNode>) {
    for (const auto& [role, operand] : operands_of(problem)) {
      if (!role.ends_with("_block_scales")) graph::refuse_storage_type({role, {}}, operand->type);
    }
  }
  return problem;
}

template <graph::Fused Node>
std::optional<graph::Operations::Problem> problem_of(const Node& node,
                                                     graph::TensorTable& tensors) {
  graph::describe(node, tensors);
  return std::nullopt;
}

/// By node: the inputs that it is the last to write in place. Until then, no view may alias them.
std::map<std::size_t, std::vector<int>> hide_updated_inputs(Graph::State& state) {
  std::map<std::size_t, std::vector<int>> last_updates;
  std::set<int> seen;
  for (std::size_t node = state.nodes.size(); node-- > 0;) {
    for (const Tensor result : graph::results_of_any(state.nodes[node])) {
      graph::TensorRecord& record = state.tensors[result.id];
      if (record.storage != Storage::kInput || !seen.insert(result.id).second) continue;
      record.is_in_memory = false;
      last_updates[node].push_back(result.id);
    }
  }
  return last_updates;
}

}  // namespace

Graph::Graph() : state_(std::make_unique<State>()) {}
Graph::Graph(Graph&& other) noexcept = default;
Graph& Graph::operator=(Graph&& other) noexcept = default;
Graph::~Graph() = default;

Graph::State& Graph::state() const {
  if (!state_) refuse("this Graph was moved from; use the one it was moved to");
  return *state_;
}

Tensor Graph::input(TensorSpec spec) {
  graph::TensorTable& tensors = state().tensors;
  if (spec.ragged) tensors.check_handle(spec.ragged->offsets, "ragged.offsets");
  return tensors.add({.spec = std::move(spec)});
}

AttentionResult Graph::attention(Tensor q, Tensor k, Tensor v, const AttentionOptions& options) {
  return state().add(graph::add_attention(state().tensors, q, k, v, options));
}

SoftmaxTerms Graph::softmax_terms(const AttentionResult& attention) {
  graph::TensorTable& tensors = state().tensors;
  tensors.check_handle(attention.lse, "attention.lse");
  for (auto& any : state().nodes) {
    auto* node = std::get_if<graph::AttentionNode>(&any);
    if (node == nullptr || node->result.lse.id != attention.lse.id) continue;
    if (!node->terms) node->terms = {graph::add_result(tensors), graph::add_result(tensors)};
    return *node->terms;
  }
  refuse("softmax_terms needs what Graph::attention returned");
}

AttentionGradients Graph::attention_backward(const AttentionBackwardInputs& inputs,
                                             const AttentionOptions& options) {
  return state().add(graph::add_attention_backward(state().tensors, inputs, options));
}

AttentionAmax Graph::attention_amax(const AttentionResult& attention) {
  graph::TensorTable& tensors = state().tensors;
  tensors.check_handle(attention.lse, "attention.lse");
  for (auto& any : state().nodes) {
    auto* node = std::get_if<graph::AttentionNode>(&any);
    if (node == nullptr || node->result.lse.id != attention.lse.id) continue;
    if (!node->amax) node->amax = {graph::add_result(tensors), graph::add_result(tensors)};
    return *node->amax;
  }
  refuse("attention_amax needs what Graph::attention returned");
}

GradientAmax Graph::gradient_amax(const AttentionGradients& gradients) {
  graph::TensorTable& tensors = state().tensors;
  tensors.check_handle(gradients.q, "gradients.q");
  const auto result = [&tensors] { return graph::add_result(tensors); };
  for (auto& any : state().nodes) {
    auto* node = std::get_if<graph::AttentionBackwardNode>(&any);
    if (node == nullptr || node->result.q.id != gradients.q.id) continue;
    if (!node->amax) node->amax = {result(), result(), result(), result()};
    return *node->amax;
  }
  refuse("gradient_amax needs what Graph::attention_backward returned");
}

MaskPlan Graph::plan_mask(const MaskDescription& mask) {
  return state().add(graph::add_mask_plan(state().tensors, mask));
}

Tensor Graph::dropout_mask(const Dropout& dropout, std::vector<std::int64_t> dims) {
  return state().add(graph::add_dropout_mask(state().tensors, dropout, std::move(dims)));
}

Tensor Graph::all_gather(Tensor x, std::vector<Tensor> mailboxes) {
  return state().add(graph::add_all_gather(state().tensors, x, std::move(mailboxes)));
}

Tensor Graph::score() {
  return graph::add_score_argument(state().tensors, graph::ScoreStep::Kind::kScore);
}

Tensor Graph::score_gradient() {
  return graph::add_score_argument(state().tensors, graph::ScoreStep::Kind::kGradient);
}

AppendResult Graph::append_kv(const AppendInputs& inputs, const AppendOptions& options) {
  return state().add(graph::add_append(state().tensors, inputs, options));
}

AttentionResult Graph::merge_attention(const std::vector<AttentionResult>& parts) {
  return state().add(graph::add_merge(state().tensors, parts));
}

DeltaRuleResult Graph::delta_rule(const DeltaRuleInputs& inputs, const DeltaRuleOptions& options) {
  return state().add(graph::add_delta_rule(state().tensors, inputs, options));
}

DeltaRuleGradients Graph::delta_rule_backward(const DeltaRuleInputs& inputs,
                                              const DeltaRuleResultGradients& gradients,
                                              const DeltaRuleOptions& options) {
  return state().add(graph::add_delta_rule_backward(state().tensors, inputs, gradients, options));
}

Tensor Graph::matmul(Tensor a, Tensor b, const MatmulOptions& options) {
  return state().add(graph::add_matmul(state().tensors, a, b, options));
}

Tensor Graph::conv(Tensor x, Tensor weight, const ConvOptions& options) {
  return state().add(graph::add_conv(state().tensors,
                                     {graph::ConvPass::kForward, x, weight, {}, {}, options, {}}));
}

Tensor Graph::conv_data_gradient(Tensor output_gradient, Tensor weight,
                                 std::vector<std::int64_t> dims, const ConvOptions& options) {
  return state().add(graph::add_conv(
      state().tensors,
      {graph::ConvPass::kDataGradient, {}, weight, output_gradient, std::move(dims), options, {}}));
}

Tensor Graph::conv_weight_gradient(Tensor output_gradient, Tensor x, std::vector<std::int64_t> dims,
                                   const ConvOptions& options) {
  return state().add(graph::add_conv(
      state().tensors,
      {graph::ConvPass::kWeightGradient, x, {}, output_gradient, std::move(dims), options, {}}));
}

Tensor Graph::pool(Tensor x, const PoolOptions& options) {
  return state().add(graph::add_pool(state().tensors, graph::PoolPass::kForward, x, {}, options));
}

Tensor Graph::pool_indices(Tensor x, const PoolOptions& options) {
  return state().add(graph::add_pool(state().tensors, graph::PoolPass::kIndices, x, {}, options));
}

Tensor Graph::pool_backward(Tensor x, Tensor output_gradient, const PoolOptions& options) {
  return state().add(
      graph::add_pool(state().tensors, graph::PoolPass::kBackward, x, output_gradient, options));
}

Tensor Graph::grouped_matmul(Tensor a, Tensor b, Tensor offsets,
                             const GroupedMatmulOptions& options) {
  return state().add(graph::add_grouped_matmul(state().tensors, a, b, offsets, options));
}

Tensor Graph::grouped_weight_gradient(Tensor a, Tensor b, Tensor offsets,
                                      const WeightGradientOptions& options) {
  return state().add(graph::add_weight_gradient(state().tensors, a, b, offsets, options));
}

QuantizeResult Graph::quantize(Tensor x, const QuantizeOptions& options) {
  return state().add(graph::add_quantize(state().tensors, x, options));
}

Tensor Graph::dequantize(Tensor values, Tensor scales, const DequantizeOptions& options) {
  return state().add(graph::add_dequantize(state().tensors, values, scales, options));
}

Tensor Graph::grouped_reduce(Reduction mode, Tensor x, Tensor offsets,
                             const GroupedReduceOptions& options) {
  return state().add(graph::add_grouped_reduce(state().tensors, mode, x, offsets, options));
}

Routing Graph::route_top_k(Tensor logits, std::int64_t k) {
  return state().add(graph::add_top_k(state().tensors, logits, k));
}

TopK Graph::top_k(Tensor scores, std::int64_t k, std::optional<Tensor> lengths) {
  graph::mark_elements_as_read(state().tensors, {{"scores", scores}, {"lengths", lengths}});
  graph::TopKNode node = graph::add_top_k(state().tensors, scores, k);
  node.routes = false;
  node.lengths = lengths;
  const Routing result = state().add(node);
  return {result.experts, result.scores};
}

Tensor Graph::key_scores(const KeyScoreInputs& inputs, const KeyScoreOptions& options) {
  return state().add(graph::add_key_scores(state().tensors, inputs, options))[0];
}

TopK Graph::top_keys(const KeyScoreInputs& inputs, std::int64_t k, const KeyScoreOptions& options,
                     const ReservedScores& reserved) {
  const auto results =
      state().add(graph::add_top_keys(state().tensors, inputs, k, options, reserved));
  return {results[0], results[1]};
}

KeyScoreGradients Graph::key_scores_backward(const KeyScoreInputs& inputs, Tensor gradient,
                                             const KeyScoreOptions& options, bool deterministic) {
  const auto results = state().add(
      graph::add_key_scores_backward(state().tensors, inputs, gradient, options, deterministic));
  return {results[0], results[1], results[2]};
}

SelectedAttentionResult Graph::selected_attention(const SelectedAttentionInputs& inputs,
                                                  const SelectedAttentionOptions& options) {
  const auto results = state().add(graph::add_selected_attention(state().tensors, inputs, options));
  return {results[0], results[1]};
}

SelectedAttentionGradients Graph::selected_attention_backward(
    const SelectedAttentionInputs& inputs, const SelectedAttentionResult& result,
    Tensor output_gradient, const SelectedAttentionOptions& options, bool deterministic) {
  const auto results = state().add(graph::add_selected_attention_backward(
      state().tensors, inputs, result, output_gradient, options, deterministic));
  return {results[0], results[1], results[2]};
}

SortedChoices Graph::sort_by_expert(Tensor experts, std::int64_t expert_count,
                                    std::optional<Tensor> scores) {
  return state().add(graph::add_sort(state().tensors, experts, expert_count, scores));
}

Tensor Graph::combine_rows(Tensor x, Tensor rows, const CombineOptions& options) {
  return state().add(graph::add_combine(state().tensors, x, rows, options));
}

NormResult Graph::norm(Tensor x, const NormOptions& options) {
  return state().add(graph::add_norm(state().tensors, x, options));
}

NormGradients Graph::norm_backward(const NormBackwardInputs& inputs,
                                   const NormBackwardOptions& options) {
  return state().add(graph::add_norm_backward(state().tensors, inputs, options));
}

SparseAttentionResult Graph::sparse_attention(const SparseAttentionInputs& inputs,
                                              const SparseAttentionOptions& options) {
  return state().add(graph::add_sparse_attention(state().tensors, inputs, options));
}

SparseAttentionGradients Graph::sparse_attention_backward(
    const SparseAttentionInputs& inputs, const SparseAttentionBackwardInputs& backward,
    const SparseAttentionOptions& options) {
  const auto node = graph::add_sparse_attention(state().tensors, inputs, options, backward);
  state().add(node);
  return node.gradients;
}

CausalConvResult Graph::causal_conv1d(Tensor x, Tensor weight, const CausalConvOptions& options) {
  return add_forward(state(), graph::CausalConvNode::direct(x, weight, options));
}

CausalConvGradients Graph::causal_conv1d_backward(const CausalConvBackwardInputs& inputs,
                                                  const CausalConvOptions& options) {
  auto node = graph::CausalConvNode::direct(inputs.x, inputs.weight, options);
  return add_backward(state(), node, inputs.output_gradient, inputs.final_state_gradient);
}

Tensor Graph::causal_conv1d_update(Tensor x, Tensor state, Tensor weight,
                                   const CausalConvUpdateOptions& options) {
  const auto node = graph::CausalConvNode::update(x, state, weight, options);
  return add_forward(this->state(), node).output;
}

Tensor Graph::b2b_causal_conv1d(const B2bConvTensors& inputs) {
  return add_forward(state(), graph::CausalConvNode::back_to_back(inputs)).output;
}

B2bConvTensors Graph::b2b_causal_conv1d_backward(const B2bConvTensors& inputs,
                                                 Tensor output_gradient) {
  auto node = graph::CausalConvNode::back_to_back(inputs);
  const CausalConvGradients gradients = add_backward(state(), node, output_gradient);
  return {gradients.x, gradients.weight, node.tensors[graph::CausalConv::kMixerGradient].value(),
          gradients.bias.value()};
}

Tensor Graph::fft_causal_conv1d(Tensor x, Tensor weight) {
  return add_forward(state(), graph::CausalConvNode::fft(x, weight)).output;
}

CausalConvGradients Graph::fft_causal_conv1d_backward(Tensor x, Tensor weight,
                                                      Tensor output_gradient) {
  auto node = graph::CausalConvNode::fft(x, weight);
  return add_backward(state(), node, output_gradient);
}

Tensor Graph::constant(double value, DataType type) {
  return graph::add_constant(state().tensors, value, type);
}

Tensor Graph::host_scalar(DataType type, std::string name) {
  return graph::add_host_scalar(state().tensors, type, std::move(name));
}

Tensor Graph::pointwise(Pointwise operation, const std::vector<Tensor>& arguments,
                        const PointwiseOptions& options) {
  graph::TensorTable& tensors = state().tensors;
  if (graph::depends_on_scores(tensors, arguments)) {
    return graph::add_score_call(tensors, operation, arguments, options);
  }
  const Tensor result = add_fusible(state(), graph::PointwiseCall{operation, options}, arguments);
  graph::note_call(tensors, result, operation, arguments, options);
  return result;
}

Tensor Graph::index(Tensor like, int axis, DataType type) {
  if (graph::depends_on_scores(state().tensors, {like})) {
    return graph::add_score_position(state().tensors, axis, type);
  }
  return add_fusible(state(), graph::Index{axis, type}, {like});
}

Tensor Graph::reduce(Reduction mode, Tensor tensor, std::vector<int> axes,
                     std::optional<DataType> type) {
  return add_fusible(state(), graph::Reduce{mode, std::move(axes), type}, {tensor});
}

Tensor Graph::reshape(Tensor tensor, std::vector<std::int64_t> dims) {
  return add_fusible(state(), graph::Reshape{std::move(dims)}, {tensor});
}

Tensor Graph::slice(Tensor tensor, std::vector<Slice> slices) {
  return add_fusible(state(), graph::Slices{std::move(slices)}, {tensor});
}

Tensor Graph::transpose(Tensor tensor, std::vector<int> permutation) {
  return add_fusible(state(), graph::Transpose{std::move(permutation)}, {tensor});
}

Tensor Graph::concatenate(std::vector<Tensor> tensors, int axis) {
  return add_fusible(state(), graph::Concatenate{axis}, std::move(tensors));
}

void Graph::output(Tensor result, OutputLayout layout) {
  graph::TensorTable& tensors = state().tensors;
  tensors.check_handle(result, "result");
  if (layout.ragged) tensors.check_handle(layout.ragged->offsets, "ragged.offsets");
  graph::TensorRecord& record = tensors[result.id];
  if (record.storage == Storage::kInput || record.constant) {
    refuse(graph::Label{"result", record.spec.name},
           record.constant ? " is a constant" : " is an input",
           "; only the result of an operation can be an output");
  }
  if (record.storage == Storage::kOutput) {
    refuse(graph::Label{"result", record.layout.name}, " is an output already; mark it once");
  }
  record.storage = Storage::kOutput;
  record.layout = std::move(layout);
}

void Graph::validate() {
  auto& [tensors, nodes, problems] = state();
  problems.clear();
  auto last_updates = hide_updated_inputs(state());
  const auto check = [this](const auto& node) { return problem_of(node, state().tensors); };
  for (const auto& node : nodes) {
    try {
      problems.push_back(std::visit(check, node));
    } catch (const InvalidArgument& error) {
      if (nodes.size() == 1) throw;
      refuse("operation ", problems.size(), ": ", error.what());
    }
    if (const auto updated = last_updates.extract(problems.size() - 1)) {
      for (const int id : updated.mapped()) tensors[id].is_in_memory = true;
    }
  }
  // An input that is read was checked above, where the message could name its part.
  for (int id = 0; id < tensors.size(); ++id) {
    graph::TensorRecord& record = tensors[id];
    if (record.is_on_host && record.is_read) {
      refuse(graph::Label{"a host scalar", record.spec.name}, " is given to an operation that ",
             "needs a tensor on the device; pass it through Pointwise::kIdentity first");
    }
    if (record.storage == Storage::kInput && !record.is_read) {
      graph::complete_spec({"an input", record.spec.name}, record.spec);
    }
  }
}

const TensorSpec& Graph::spec(Tensor tensor) const {
  state().tensors.check_owner(tensor, "tensor");
  return state().tensors[tensor.id].spec;
}

}  // namespace treadle
