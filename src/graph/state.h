#pragma once

#include <vector>

#include "graph/attention_node.h"
#include "graph/tensors.h"
#include "treadle/graph.h"

namespace treadle {

struct Graph::State {
  graph::TensorTable tensors;
  /// In the order they were added, so each comes after the nodes whose results it reads.
  std::vector<graph::AttentionNode> nodes;
  /// One for each node, as of the last validation.
  std::vector<graph::AttentionProblem> problems;
};

}  // namespace treadle
