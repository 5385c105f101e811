#include "engines/attention/sm90.h"

namespace treadle::engines {
const AttentionEngine kSm90Attention = {
    "sm90",
    [](const graph::AttentionProblem&, Device) -> std::optional<std::string> { return "not built"; },
    nullptr};
}  // namespace treadle::engines
