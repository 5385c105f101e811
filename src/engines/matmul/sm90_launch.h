#pragma once

#include "engines/engine.h"
#include "engines/matmul/sm90_tiles.h"
#include "matmul/windows.h"
#include "runtime/pixel_map.h"

namespace treadle::engines::sm90 {

/// What makes a matmul a convolution. The operand that is the image gives only its id and type.
struct ImageWindows {
  matmul::WindowWalk walk;
  runtime::PixelMapSpec map;
  /// The depth of one tap, in elements.
  std::int64_t channels;
};

/// For a problem that the kernel can do as it stands.
std::unique_ptr<Executable> launch_matmul(const graph::MatmulProblem& problem, const Tiling& tiling,
                                          int device,
                                          const std::optional<ImageWindows>& windows = {});

}  // namespace treadle::engines::sm90
