// A region as the device sees it: what is compiled in, and the operands of a launch.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "codegen/device_text.h"
#include "codegen/region.h"
#include "engines/engine.h"
#include "engines/pointwise/loops.h"
#include "pointwise/parameters.h"

namespace treadle::engines {

struct DeviceProgram {
  pointwise::Config config = {};
  /// In the order of kernels/pointwise/parameters.h.
  std::vector<Loop> loops;
  /// The inputs, then the outputs, and how the kernel reaches each.
  std::vector<codegen::Access> accesses;
  std::vector<pointwise::AccessConfig> configs;

  DeviceProgram() = default;
  /// Every access starts as scattered, unless it is not in memory. `config` is left to the caller.
  DeviceProgram(const codegen::Region& region, std::vector<Loop> loops);

  /// Defines `struct <name>`, a Program of pointwise/unit.cuh. It holds no size and no user's text.
  [[nodiscard]] std::string text(const codegen::Region& region, const std::string& name,
                                 codegen::Accuracy accuracy = codegen::Accuracy::kFull) const;

  /// Whether counts or offsets could pass 32 bits.
  [[nodiscard]] bool is_large() const;

  /// Sets the strides, and then for each execution the addresses. `bind` says whether those allow
  /// the vectors that were compiled in.
  void describe(std::span<pointwise::Operand> operands) const;
  bool bind(std::span<pointwise::Operand> operands, const Execution& execution) const;
};

/// For a kernel of another operation to run a region as its prologue, epilogue or score function.
/// Loop 0 is the region's last axis, and so on outwards, so the kernel writes a `Position` from its
/// own coordinates. The accesses to the tensors `in_registers` touch no memory, and their inputs
/// come in their own type. The others use vectors of `width` along the last axis where their
/// strides allow.
DeviceProgram embedded_program(const codegen::Region& region, std::span<const int> in_registers,
                               int width);

pointwise::Extent extent_of(std::int64_t size);

/// Into how many blocks to cut each of `groups`, of `rounds` each, so that they finish soonest
/// where `resident` run at once. Starting and ending a block takes as long as `overhead` rounds.
std::int64_t best_parts(std::int64_t groups, std::int64_t rounds, std::int64_t resident,
                        std::int64_t overhead);

/// Whether one aligned access reaches `width` columns of the access numbered `i`.
bool takes_vectors(const DeviceProgram& program, std::size_t i, int width);

}  // namespace treadle::engines
