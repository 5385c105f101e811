// Chooses the portable kernel's tiles for a problem and a device.
#pragma once

#include <functional>
#include <vector>

#include "graph/matmul_node.h"
#include "matmul_sm80/config.h"
#include "runtime/device.h"
#include "treadle/plan.h"

namespace treadle::engines::sm80 {

/// The driver keeps so much of an SM's shared memory for each block.
inline constexpr int kReservedBytes = 1024;

struct Tiling {
  /// Without what follows from the layouts of the operands and from the epilogue.
  matmul_sm80::Config config;
  /// B is the left side.
  bool swapped;
  int parts;
  int band_tiles;

  [[nodiscard]] bool computes_a() const {
    return (swapped ? config.right : config.left).is_computed;
  }
  [[nodiscard]] bool computes_b() const {
    return (swapped ? config.left : config.right).is_computed;
  }
  [[nodiscard]] Knobs knobs() const;
};

/// The counts of parts to try with a tiling. None rules it out.
using Splits = std::function<std::vector<int>(const Tiling&)>;

/// Those that leave no part empty, and that the epilogue can add up.
std::vector<int> splits_of(const graph::MatmulProblem& problem, const matmul_sm80::Config& config);

/// Every tiling that the device has room for, the fastest first by an estimate. A caller that has
/// its own splits may rule out swapping, so it gets tall tiles too.
std::vector<Tiling> rank_tilings(const graph::MatmulProblem& problem,
                                 const runtime::DeviceFacts& device, const Splits& splits = {});

/// The best that agrees with the knobs, which it removes.
Tiling choose_tiling(const graph::MatmulProblem& problem, const runtime::DeviceFacts& device,
                     Knobs& knobs);

}  // namespace treadle::engines::sm80
