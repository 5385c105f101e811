// The operators that Treadle serves. `fused` is the node that the runtime puts in their place.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "call.h"

namespace treadle::onnx {

/// Why the node is left to another provider, if it is.
std::optional<std::string> decline_attention(const Node& node);
std::optional<std::string> decline_scatter(const Node& node, Device device);

Operator attention_operator(const Node& node, const Node& fused);

/// Whether the two write K and V of one cache, as far as can be told before their shapes are known.
bool scatter_alike(const Node& first, const Node& second);
/// Of one node, or of two that are alike.
Operator scatter_operator(const std::vector<Node>& nodes, const Node& fused);

}  // namespace treadle::onnx
