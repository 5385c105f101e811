#include "graph/selection_node.h"

#include <algorithm>
#include <cmath>

#include "graph/arithmetic_types.h"
#include "graph/groups.h"
#include "graph/results.h"
#include "support/text.h"

namespace treadle::graph {
namespace {

using std::int64_t;
using support::refuse;
using Role = Selection::Role;
using Form = Selection::Form;
using enum Selection::Role;

std::string_view role_name(const Selection& selection, int role) {
  // clang-format off
  static constexpr std::array<std::string_view, Selection::kRoleCount> kNames = {
      "q", "k", "v", "weights", "q_descale", "k_descale", "indices",
      "q_positions", "kv_lengths", "q_offsets", "kv_offsets", "the gradient", "the output", "lse",
      "the scores", "the chosen indices",
      "q's gradient", "k's gradient", "v's gradient", "the weights' gradient"};
  // clang-format on
  return role == kIndices && selection.is_attention() ? "blocks" : kNames[role];
}

SelectionNode node_with(const VisibleKeys& visible) {
  SelectionNode node;
  node.causal = visible.causal;
  node.ratio = visible.ratio;
  node.tensors[kPositions] = visible.q_positions;
  node.tensors[kKvLengths] = visible.kv_lengths;
  node.tensors[kQOffsets] = visible.q_offsets;
  node.tensors[kKvOffsets] = visible.kv_offsets;
  return node;
}

SelectionNode node_of(const KeyScoreInputs& inputs, const KeyScoreOptions& options) {
  SelectionNode node = node_with(options.visible);
  node.scale = options.scale;
  node.max_kv_length = options.max_kv_length;
  node.block = options.pool;
  node.tensors[kQ] = inputs.q;
  node.tensors[kK] = inputs.k;
  node.tensors[kWeights] = inputs.weights;
  node.tensors[kLse] = inputs.lse;
  node.tensors[kQDescale] = inputs.q_descale;
  node.tensors[kKDescale] = inputs.k_descale;
  node.tensors[kIndices] = inputs.indices;
  return node;
}

SelectionNode node_of(const SelectedAttentionInputs& inputs,
                      const SelectedAttentionOptions& options) {
  SelectionNode node = node_with(options.visible);
  node.scale = options.scale;
  node.block = options.block_size;
  node.tensors[kQ] = inputs.q;
  node.tensors[kK] = inputs.k;
  node.tensors[kV] = inputs.v;
  node.tensors[kIndices] = inputs.blocks;
  return node;
}

SelectionNode with_results(TensorTable& tensors, SelectionNode node, Form form,
                           std::initializer_list<Role> results) {
  node.form = form;
  for (int role = 0; role < Selection::kRoleCount; ++role) {
    if (node.tensors[role]) tensors.check_handle(*node.tensors[role], role_name(node, role));
  }
  for (int role = 0; role < Selection::kRoleCount; ++role) {
    if (!node.tensors[role]) continue;
    TensorRecord& record = tensors[node.tensors[role]->id];
    record.is_read = true;
    record.is_read_by_rows |= role <= kV || role == kOutput || role == kGradient;
  }
  for (const Role role : results) {
    node.tensors[role] = node.result.emplace_back(add_result(tensors));
  }
  return node;
}

void require_range(const char* name, int64_t value, int64_t least) {
  if (value < least || value >= kDimLimit) {
    refuse(name, " is ", value, "; it must be from ", least, " to 2^30 - 1");
  }
}

class Validator {
 public:
  Validator(const SelectionNode& node, TensorTable& tensors) : node_(node), tensors_(tensors) {
    static_cast<Selection&>(p_) = node;
  }

  SelectionProblem run() && {
    read_q_and_k();
    read_visible_keys();
    p_.scale = node_.scale.value_or(1 / std::sqrt(p_.size));
    if (!std::isfinite(p_.scale)) refuse("scale is ", p_.scale, "; it must be a finite number");
    if (has(kIndices)) read_indices();
    if (p_.is_attention()) {
      describe_attention();
    } else {
      read_terms();
      describe_scores();
    }
    return std::move(p_);
  }

 private:
  [[nodiscard]] bool has(Role role) const { return node_.tensors[role].has_value(); }
  [[nodiscard]] DataType element() const { return p_[kQ].type; }
  [[nodiscard]] std::vector<int64_t> by_head() const { return {p_.batch, p_.queries, p_.heads}; }
  [[nodiscard]] std::vector<int64_t> by_group(int64_t columns) const {
    return {p_.batch, p_.queries, p_.groups, columns};
  }

  Argument argument(Role role) {
    return argument_of(tensors_, node_.tensors[role].value(), role_name(node_, role));
  }

  Argument read_rows(Role role) {
    const Argument rows = argument(role);
    const auto& dims = rows.spec.dims;
    if (dims.size() != 4 || dims[2] == 0 || dims[3] == 0 || std::ranges::max(dims) >= kDimLimit) {
      refuse(rows.label, " has dims ", dims, "; it needs (batch, length, heads, size), each below ",
             "2^30, with the heads and the size at least 1");
    }
    p_.operands[role] = dense_operand(rows);
    return rows;
  }

  void read(Role role, const std::vector<int64_t>& dims, std::optional<DataType> type = {}) {
    const Argument given = argument(role);
    if (!type) require_float(given);
    if (type && given.spec.type != type) {
      refuse(given.label, " has type ", name_of(given.spec.type), "; it must be ", name_of(*type));
    }
    if (given.spec.dims != dims) {
      refuse(given.label, " has dims ", given.spec.dims, "; it needs ", dims);
    }
    p_.operands[role] = dense_operand(given);
  }

  void describe(Role role, DataType type, std::vector<int64_t> dims) {
    static constexpr std::array kOrder = {0, 1, 2, 3};
    const Tensor tensor = node_.tensors[role].value();
    p_.operands[role] =
        dense_operand(describe_result(tensors_, tensor, role_name(node_, role), type,
                                      std::move(dims), tensors_[tensor.id].layout, kOrder));
  }

  void describe_gradient(Role role, Role of) { describe(role, p_[of].type, p_[of].dims); }

  void read_q_and_k() {
    const Argument q = read_rows(kQ);
    const Argument k = read_rows(kK);
    const bool takes_float8 = has(kWeights) && p_.form != Form::kScoresBackward;
    if (!takes_float8 || q.spec.type != DataType::kFloat8E4M3) require_float(q);
    const auto dim = [](const Argument& of, int axis) {
      return static_cast<int>(of.spec.dims[axis]);
    };
    p_.batch = dim(q, 0);
    p_.queries = dim(q, 1);
    p_.heads = dim(q, 2);
    p_.size = dim(q, 3);
    p_.keys = dim(k, 1);
    p_.groups = dim(k, 2);
    read(kK, {p_.batch, p_.keys, p_.groups, p_.size}, element());
    if (p_.heads % p_.groups != 0) {
      refuse(k.label, " has ", p_.groups, " heads; that must divide the ", p_.heads, " of ",
             q.label);
    }
  }

  void read_visible_keys() {
    require_range("ratio", p_.ratio, 1);
    if (!p_.causal && (p_.ratio != 1 || has(kPositions) || p_.reserved.last != 0)) {
      refuse("ratio, q_positions and reserved last scores describe the causal mask, which is off");
    }
    if (has(kQOffsets) != has(kKvOffsets))
      refuse("q_offsets and kv_offsets must be given together");
    p_.sequences = p_.batch;
    if (has(kQOffsets)) {
      const Operand bounds = index_list(argument(kQOffsets));
      if (p_.batch != 1) refuse("q has a batch of ", p_.batch, "; with offsets it must be 1");
      if (bounds.dims[0] == 0) refuse("q_offsets is empty; N sequences have N + 1 bounds");
      p_.sequences = static_cast<int>(bounds.dims[0] - 1);
      p_.operands[kQOffsets] = bounds;
      p_.operands[kKvOffsets] = index_vector(argument(kKvOffsets), bounds.dims[0], "sequences + 1");
    }
    for (const Role role : {kPositions, kKvLengths}) {
      if (has(role)) p_.operands[role] = index_vector(argument(role), p_.sequences, "sequences");
    }
    require_range("max_kv_length", node_.max_kv_length.value_or(0), 0);
    p_.most_keys = static_cast<int>(node_.max_kv_length.value_or(p_.keys));
  }

  void read_indices() {
    const std::vector<int64_t>& dims = argument(kIndices).spec.dims;
    const int64_t count = dims.empty() ? 0 : dims.back();
    read(kIndices, by_group(count), DataType::kInt32);
    require_range("the number of indices in a row", count, 0);
    p_.columns = static_cast<int>(count);
  }

  void read_terms() {
    if (has(kWeights) == has(kLse)) refuse("exactly one of weights and lse must be given");
    read(has(kLse) ? kLse : kWeights, by_head());
    if ((has(kQDescale) || has(kKDescale)) && (has(kLse) || p_.form == Form::kScoresBackward)) {
      refuse("descales are given; they serve only the forward pass of scores with weights");
    }
    if (has(kQDescale)) read(kQDescale, by_head(), DataType::kFloat32);
    if (has(kKDescale)) read(kKDescale, {p_.batch, p_.keys, p_.groups}, DataType::kFloat32);
    require_range("pool", p_.block, 1);
    if (p_.block > 1 && (has(kWeights) || has(kIndices))) {
      refuse("pool is ", p_.block, "; with weights or indices it must be 1");
    }
    if (!has(kIndices)) p_.columns = static_cast<int>((p_.most_keys + p_.block - 1) / p_.block);
  }

  void describe_scores() {
    if (p_.form == Form::kScores)
      return describe(kScores, held_as(element()), by_group(p_.columns));
    if (p_.form == Form::kTopKeys) {
      if (has(kIndices)) refuse("indices are given; top_keys chooses among all keys");
      require_range("k", p_.top_k, 1);
      require_range("reserved.first", p_.reserved.first, 0);
      require_range("reserved.last", p_.reserved.last, 0);
      describe(kChosen, DataType::kInt32, by_group(p_.top_k));
      return describe(kScores, held_as(element()), by_group(p_.top_k));
    }
    if (has(kLse)) refuse("lse is given; only scores with weights have gradients");
    read(kGradient, by_group(p_.columns), held_as(element()));
    describe_gradient(kQGradient, kQ);
    describe_gradient(kKGradient, kK);
    describe_gradient(kWeightGradient, kWeights);
  }

  void describe_attention() {
    require_range("block_size", p_.block, 1);
    p_.value_size = static_cast<int>(read_rows(kV).spec.dims[3]);
    read(kV, {p_.batch, p_.keys, p_.groups, p_.value_size}, element());
    const std::vector<int64_t> output = {p_.batch, p_.queries, p_.heads, p_.value_size};
    if (p_.form == Form::kAttention) {
      describe(kOutput, element(), output);
      return describe(kLse, held_as(element()), by_head());
    }
    read(kOutput, output, element());
    read(kGradient, output, element());
    read(kLse, by_head(), held_as(element()));
    describe_gradient(kQGradient, kQ);
    describe_gradient(kKGradient, kK);
    describe_gradient(kVGradient, kV);
  }

  const SelectionNode& node_;
  TensorTable& tensors_;
  SelectionProblem p_;
};

}  // namespace

SelectionNode add_key_scores(TensorTable& tensors, const KeyScoreInputs& inputs,
                             const KeyScoreOptions& options) {
  return with_results(tensors, node_of(inputs, options), Form::kScores, {kScores});
}

SelectionNode add_top_keys(TensorTable& tensors, const KeyScoreInputs& inputs, int64_t k,
                           const KeyScoreOptions& options, const ReservedScores& reserved) {
  SelectionNode node = node_of(inputs, options);
  node.top_k = k;
  node.reserved = reserved;
  return with_results(tensors, std::move(node), Form::kTopKeys, {kChosen, kScores});
}

SelectionNode add_key_scores_backward(TensorTable& tensors, const KeyScoreInputs& inputs,
                                      Tensor gradient, const KeyScoreOptions& options,
                                      bool deterministic) {
  SelectionNode node = node_of(inputs, options);
  node.tensors[kGradient] = gradient;
  node.deterministic = deterministic;
  return with_results(tensors, std::move(node), Form::kScoresBackward,
                      {kQGradient, kKGradient, kWeightGradient});
}

SelectionNode add_selected_attention(TensorTable& tensors, const SelectedAttentionInputs& inputs,
                                     const SelectedAttentionOptions& options) {
  return with_results(tensors, node_of(inputs, options), Form::kAttention, {kOutput, kLse});
}

SelectionNode add_selected_attention_backward(TensorTable& tensors,
                                              const SelectedAttentionInputs& inputs,
                                              const SelectedAttentionResult& result,
                                              Tensor output_gradient,
                                              const SelectedAttentionOptions& options,
                                              bool deterministic) {
  SelectionNode node = node_of(inputs, options);
  node.tensors[kOutput] = result.output;
  node.tensors[kLse] = result.lse;
  node.tensors[kGradient] = output_gradient;
  node.deterministic = deterministic;
  return with_results(tensors, std::move(node), Form::kAttentionBackward,
                      {kQGradient, kKGradient, kVGradient});
}

SelectionProblem validate(const SelectionNode& node, TensorTable& tensors) {
  return Validator(node, tensors).run();
}

std::vector<OperandUse> operands_of(const SelectionProblem& problem) {
  std::vector<OperandUse> uses;
  for (int role = 0; role < Selection::kRoleCount; ++role) {
    if (const auto& operand = problem.operands[role]) {
      uses.push_back({role_name(problem, role), &*operand});
    }
  }
  return uses;
}

}  // namespace treadle::graph
