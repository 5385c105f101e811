// A convolution's windows as TMA's im2col mode walks them.
#pragma once

#include "engines/conv/staging.h"
#include "engines/matmul/sm90_launch.h"

namespace treadle::engines::convolution {

/// Spatial dims, less the leading ones that change nothing.
int window_rank(const graph::WindowAxes& axes);

/// Why TMA cannot walk these windows, if it cannot.
std::optional<std::string> window_obstacle(const graph::WindowAxes& axes, ConvPass pass);

/// The source must have its channels contiguous, and its groups on whole stages or else outermost.
sm90::ImageWindows windows_of(const ConvProblem& problem);

}  // namespace treadle::engines::convolution
