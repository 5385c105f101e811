// Serves ragged page tables by unpacking them first, so that no attention kernel pays for them.
#pragma once

#include "engines/engine.h"
#include "runtime/kernel.h"

namespace treadle::engines {

using AttentionBuilder = decltype(AttentionEngine::build);

std::unique_ptr<Executable> build_after_unpacking(AttentionBuilder build,
                                                  const graph::AttentionProblem& problem,
                                                  Device device, const Knobs& knobs);

/// An engine's `build`, from one that sees only dense tables.
template <AttentionBuilder kBuild>
std::unique_ptr<Executable> with_ragged_tables(const graph::AttentionProblem& problem,
                                               Device device, const Knobs& knobs) {
  return build_after_unpacking(kBuild, problem, device, knobs);
}

runtime::KernelSource unpack_source(int capability);

}  // namespace treadle::engines
