#pragma once

#include "engines/engine.h"
#include "engines/matmul/sm90_tiles.h"

namespace treadle::engines::sm90 {

/// For a problem that the kernel can do as it stands.
std::unique_ptr<Executable> launch_matmul(const graph::MatmulProblem& problem, const Tiling& tiling,
                                          int device);

}  // namespace treadle::engines::sm90
