#pragma once

#include <algorithm>
#include <vector>

#include "support/text.h"
#include "treadle/error.h"
#include "treadle/plan.h"

namespace treadle::engines {

/// Removes the knobs that describe a tiling, and returns the first of `ranked` that has them.
template <class Tiling>
Tiling take_tiling(const std::vector<Tiling>& ranked, Knobs& knobs) {
  if (ranked.empty() && knobs.empty())
    throw Unsupported("the engine has no tiling for this matmul; name another");
  Knobs wanted;
  for (const auto& [name, value] : ranked.empty() ? Knobs() : ranked[0].knobs())
    wanted.insert(knobs.extract(name));
  const auto agreeing = std::ranges::find_if(
      ranked, [&wanted](const Tiling& one) { return std::ranges::includes(one.knobs(), wanted); });
  if (agreeing == ranked.end()) {
    support::refuse("no tiling of this matmul has these knobs; see Graph::candidates");
  }
  return *agreeing;
}

}  // namespace treadle::engines
