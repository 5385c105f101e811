// A chain as either of its kernels sees it.
#pragma once

#include <cstdint>
#include <string>

#include "codegen/row_chain.h"
#include "engines/kernel_text.h"
#include "engines/pointwise/cuda_program.h"
#include "runtime/kernel.h"

namespace treadle::engines {

inline constexpr int kMostChainOperands =
    codegen::kMostInputs + codegen::kMostOutputs + 2 * codegen::kMostTotals;

struct ChainProgram : DeviceProgram {
  /// A bit for each access whose elements are bits.
  std::uint64_t bit_accesses = 0;

  ChainProgram() = default;
  ChainProgram(const codegen::RowChain& chain, DeviceProgram program);

  [[nodiscard]] bool is_bits(int access) const { return (bit_accesses >> access & 1) != 0; }
  [[nodiscard]] bool holds_bits(const graph::Operand& operand) const;
  /// Whether every position has an element of its own.
  [[nodiscard]] bool is_streamed(int access) const;
  /// What a unit loads of an input.
  [[nodiscard]] int pack_bytes(int access) const;

  /// Sets the width, and the patterns. False if some bits cannot be reached by whole units.
  bool choose_width(const codegen::RowChain& chain);

  /// Defines `Program`.
  [[nodiscard]] std::string declarations(const codegen::RowChain& chain) const;
};

}  // namespace treadle::engines
