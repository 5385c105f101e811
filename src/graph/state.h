#pragma once

#include <optional>
#include <utility>
#include <variant>
#include <vector>

#include "graph/all_gather_node.h"
#include "graph/append_node.h"
#include "graph/attention_backward_node.h"
#include "graph/attention_node.h"
#include "graph/causal_conv_node.h"
#include "graph/conv_node.h"
#include "graph/delta_rule_node.h"
#include "graph/dropout_mask_node.h"
#include "graph/fusible_node.h"
#include "graph/grouped_reduce_node.h"
#include "graph/mask_node.h"
#include "graph/matmul_node.h"
#include "graph/merge_node.h"
#include "graph/norm_node.h"
#include "graph/pool_node.h"
#include "graph/quantization_node.h"
#include "graph/routing_nodes.h"
#include "graph/selection_node.h"
#include "graph/sparse_attention_node.h"
#include "graph/tensors.h"
#include "treadle/graph.h"

namespace treadle {

namespace graph {

/// A kind of node has overloads of `results_of` and `validate`. The problem that `validate` gives
/// has a `kName`, and overloads of `operands_of` and `engines::engines_for`.
template <class... Nodes>
struct OperationList {
  using Node = std::variant<Nodes..., FusibleNode, NormNode, NormBackwardNode>;
  template <class... Others>
  using ProblemOr =
      std::variant<decltype(validate(std::declval<Nodes>(), std::declval<TensorTable&>()))...,
                   Others...>;
  using Problem = ProblemOr<>;
};

using Operations =
    OperationList<AttentionNode, AttentionBackwardNode, DropoutMaskNode, MaskNode, AppendNode,
                  MergeNode, DeltaRuleNode, DeltaRuleBackwardNode, CausalConvNode, MatmulNode,
                  GroupedReduceNode, TopKNode, SortNode, CombineNode, QuantizeNode, DequantizeNode,
                  AllGatherNode, SparseAttentionNode, SelectionNode, ConvNode, PoolNode>;

/// A kind of node whose work regions do. It has `describe` and `name_of` in place of `validate`.
template <class Node>
concept Fused = requires(const Node& node, TensorTable& tensors) {
  describe(node, tensors);
};

inline std::vector<Tensor> results_of_any(const Operations::Node& node) {
  return std::visit([](const auto& any) { return results_of(any); }, node);
}

/// Overloaded by a problem that writes some of its inputs in place.
template <class Problem>
std::vector<const Operand*> updated_by(const Problem& /*problem*/) {
  return {};
}

}  // namespace graph

struct Graph::State {
  graph::TensorTable tensors;
  /// In the order they were added, so each comes after the nodes whose results it reads.
  std::vector<graph::Operations::Node> nodes;
  /// One for each node, as of the last validation. A fusible node or a norm has none.
  std::vector<std::optional<graph::Operations::Problem>> problems;

  template <class Node>
  auto add(const Node& node) {
    nodes.emplace_back(node);
    return node.result;
  }
};

}  // namespace treadle
