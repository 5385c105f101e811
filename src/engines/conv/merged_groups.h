// Narrow groups would leave most of a tile empty, so neighbours count as one wide group. Its filter
// has theirs as blocks along the diagonal.
#pragma once

#include "engines/conv/staging.h"

namespace treadle::engines::convolution {

/// The channels that a merged group should have, in and out.
inline constexpr int kMergedChannels = 64;

/// How many count as one. In a weight gradient any kernel will do, as the other blocks are dropped.
/// In another pass it must skip them, since zero times NaN would reach the neighbours.
std::int64_t groups_to_merge(const ConvProblem& problem);

class MergedGroups {
 public:
  /// A `count` of 1 changes nothing.
  MergedGroups(const ConvProblem& problem, std::int64_t count);

  [[nodiscard]] const ConvProblem& problem() const { return problem_; }
  /// Makes what runs `problem()` serve the original.
  std::unique_ptr<Executable> around(std::unique_ptr<Executable> merged, Device device) &&;

 private:
  ConvProblem problem_;
  std::optional<Staging> staging_;
};

}  // namespace treadle::engines::convolution
