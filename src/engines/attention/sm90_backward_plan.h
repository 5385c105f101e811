// How one backward problem is laid over the GPU and its workspace. This may follow the lengths.
#pragma once

#include <cstddef>
#include <span>

#include "attention/backward_parameters.h"
#include "engines/attention/bias_order.h"
#include "engines/attention/bias_sums.h"
#include "engines/attention/tile_cuts.h"
#include "graph/attention.h"
#include "runtime/device.h"
#include "treadle/plan.h"

namespace treadle::engines::sm90 {

struct PassTiles {
  attention::TileOrder<attention::PassSequence> order = {};
  /// Query heads in a unit.
  int unit_heads = 1;
  /// Blocks of the persistent kernel, and of a kernel that goes through the same tiles' rows.
  unsigned blocks = 0;
  unsigned row_blocks = 0;
  /// How many times the GPU has room for the latter.
  int row_slices = 1;
  CutPlan cut = {};
};

struct BackwardPlan {
  PassTiles by_queries, by_keys;
  attention::WorkspaceRows packing = {};
  std::int64_t query_rows = 0;
  std::int64_t key_rows = 0;
  int query_sum_columns = 0;
  /// Several units add to one head of dK or dV, so each writes a part in fp32.
  bool has_parts = false;
  /// The last pass runs alone, and sums dQ too.
  bool single_pass = false;
  /// Whether to load the kernels that cut tiles, and the one that writes the tables.
  bool loads_cuts = false;
  bool loads_tables = false;
  std::optional<BiasGradient> bias;
  BiasOrder bias_order;

  /// Offsets into the workspace.
  struct {
    std::size_t tables[2], statistics, dropout, query_sums, parts[2], bias_sums, end;
  } at = {};

  /// The passes run side by side, so each has slots of its own.
  [[nodiscard]] std::size_t spare_bytes() const {
    return by_keys.cut.spare_bytes + by_queries.cut.spare_bytes;
  }
};

struct PassShape {
  /// Held rows in a tile.
  int rows = 0;
  int blocks_per_sm = 1;
};

/// What a plan needs to know of the kernels.
struct BackwardShape {
  PassShape by_queries, by_keys;
  bool single_pass = false;
  /// The tiles of keys that the GPU works on together, and each one's rate.
  int tiles_at_once = 1;
  double flops_per_tile = 1;
  /// The plan need not fit the least workspace, and so may split heads for smaller gains.
  bool has_spare = false;
};

/// Whether tiles may come from a table. They do under a mask plan too, since they differ in cost.
bool has_device_lengths(const graph::AttentionBackwardProblem& problem);
bool has_ragged_gradient(const graph::AttentionBackwardProblem& problem);

/// With `kGivenSpare` the sums of dQ must not count towards the least workspace.
enum class SinglePass { kNever, kGivenSpare, kAlways };
/// For a problem that has a kernel for one pass.
SinglePass choose_single_pass(const graph::AttentionBackwardProblem& whole);

// These apply and remove the knobs they know.
BackwardPlan plan_backward(const graph::AttentionBackwardProblem& problem,
                           const BackwardShape& shape, const runtime::DeviceFacts& facts,
                           Knobs& knobs);
BackwardPlan plan_backward(const graph::AttentionBackwardProblem& problem,
                           std::span<const attention::BackwardConfig> passes,
                           const runtime::DeviceFacts& facts, Knobs& knobs, bool has_spare = false);
Workload workload_of(const graph::AttentionProblem& problem, const BackwardPlan& plan,
                     const attention::BackwardConfig& pass, const PassTiles& tiles, int sm_count);
/// The plan for an execution that has a spare workspace.
BackwardPlan with_cuts(BackwardPlan plan, const graph::AttentionBackwardProblem& problem,
                       std::span<const attention::BackwardConfig> passes, bool may_join_heads,
                       const runtime::DeviceFacts& facts, Knobs& knobs);

}  // namespace treadle::engines::sm90
