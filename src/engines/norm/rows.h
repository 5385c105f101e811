// The rows of a chain, as both engines walk them, and the join of what they carry.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "codegen/row_chain.h"
#include "engines/engine.h"
#include "engines/pointwise/loops.h"

namespace treadle::engines {

/// Rows whose carried outputs go to the same elements form a group.
struct ChainRows {
  explicit ChainRows(const codegen::RowChain& chain);

  /// Why the chain cannot be run row by row.
  std::optional<std::string> obstacle;
  /// From the innermost: those within a group, then those that count groups.
  std::vector<Loop> loops;
  Loop columns;
  int group_loops = 0;
  std::int64_t group_rows = 1, groups = 1;
  /// The numbers of the carried outputs, among all accesses.
  std::vector<int> carried;
  /// Whether they reduce the columns too.
  bool carries_scalars = false;

  /// The elements of a carried output in one group.
  [[nodiscard]] std::int64_t carried_columns() const { return carries_scalars ? 1 : columns.size; }
};

/// The type of the running totals of the output with this number among all accesses.
DataType held_type_of(const codegen::Region& region, int access);

/// Each part of a group leaves a share of each carried output in the workspace, and a region joins
/// them. Without carried outputs it does nothing.
class ShareJoin {
 public:
  ShareJoin() = default;
  /// On the CPU, float32 shares are kept as float64.
  ShareJoin(const codegen::Region& chain, const ChainRows& rows, std::int64_t parts, Device device,
            const Knobs& knobs);

  /// From the start of the workspace. A multiple of 16.
  [[nodiscard]] std::size_t workspace_bytes() const;
  /// Of carried output i: (groups, parts, carried columns).
  [[nodiscard]] void* shares(const Execution& execution, std::size_t i) const {
    return static_cast<char*>(execution.workspace) + offsets_[i];
  }
  void run(const Execution& execution) const;

 private:
  std::vector<int> output_ids_;
  /// Of the shares of each output, and then of the region's own workspace.
  std::vector<std::size_t> offsets_ = {0};
  std::unique_ptr<Executable> region_;
};

}  // namespace treadle::engines
