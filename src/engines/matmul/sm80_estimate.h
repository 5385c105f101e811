// What a tiling of the portable matmul kernel costs.
#pragma once

#include "engines/matmul/sm80_operands.h"
#include "engines/matmul/sm80_tiles.h"

namespace treadle::engines::sm80 {

class Estimator {
 public:
  Estimator(const graph::MatmulProblem& problem, const runtime::DeviceFacts& device);

  /// Whether fusing the problem's prologue beats a pass and then Hopper's own kernel.
  static bool saves_a_pass(const graph::MatmulProblem& problem);

  /// Whether the kernel can run the operand's prologue, in fewer instructions than a pass is worth.
  static bool has_light_prologue(const Factor& factor);

  [[nodiscard]] bool can_compute(bool is_b) const { return (is_b ? b_ : a_).has_prologue; }
  /// What `Side::input_bytes` is if the operand is computed.
  [[nodiscard]] int staged_bytes(bool is_b) const { return (is_b ? b_ : a_).staged_bytes; }
  /// Of a thread in the main loop.
  [[nodiscard]] int registers(const Tiling& tiling) const;
  [[nodiscard]] double cycles(const Tiling& tiling) const;

 private:
  struct Side {
    explicit Side(const Factor& factor);

    /// Of one view. Of groups, the mean.
    double lines;
    /// Of all views, and of the batch unless it is broadcast.
    double elements;
    bool is_grouped = false;
    /// The rest describe a prologue that the kernel can run.
    bool has_prologue = false;
    /// For each element.
    double instructions = 0, input_bytes = 0;
    /// For the inputs of a chunk.
    int registers = 0, staged_bytes = 0;
  };

  runtime::DeviceFacts device_;
  Side a_, b_;
  double matrices_, depth_;
};

}  // namespace treadle::engines::sm80
