#include "engines/attention/sm90_backward.h"

namespace treadle::engines {
namespace {

std::optional<std::string> decline(const graph::AttentionBackwardProblem& /*problem*/,
                                   Device /*device*/) {
  return "it has no backward pass";
}

}  // namespace

const AttentionBackwardEngine kSm90AttentionBackward = {"sm90", decline, nullptr};

}  // namespace treadle::engines
