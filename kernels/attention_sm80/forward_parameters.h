// What the host passes to the sm80 forward kernel at each launch.
#pragma once

#include "attention/decode_parameters.h"
#include "attention/mask_plan.h"
#include "attention/tile_order.h"
#include "attention_sm80/forward_config.h"

namespace treadle::attention {

/// For equal lengths. The units of the whole batch are cut into sections, as in `TableEntry`.
struct DenseSections {
  /// In a section; the last may have fewer.
  tile::Divisor tiles, units, last_units;
  i32 last;
  tile::Divisor sequence_units;
  i32 tiles_per_unit;
};

/// The base describes the tensors, and serves decode_merge.cuh where keys are split. Row r of a
/// unit is head r % group of token r / group, with the group of `shares`.
struct WarpForwardParameters : DecodeParameters {
  /// `sections` takes the place of its `fixed`.
  TileOrder<Sequence> order;
  DenseSections sections;
  PlannedMask mask;
  const void* qv_data;
  RowLayout qv;
  /// See forward_peaks.cuh.
  float slack;
};

}  // namespace treadle::attention
