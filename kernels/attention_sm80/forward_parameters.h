// What the host passes to the sm80 forward kernel at each launch.
#pragma once

#include "attention/decode_parameters.h"
#include "attention/mask_plan.h"
#include "attention/tile_order.h"
#include "attention_sm80/forward_config.h"

namespace treadle::attention {

/// The base describes the tensors, and serves decode_merge.cuh where keys are split. Row r of a
/// unit is head r % group of token r / group, with the group of `shares`.
struct WarpForwardParameters : DecodeParameters {
  /// Of `fixed`, only the tiles of a unit and the units of a section are used.
  TileOrder<Sequence> order;
  PlannedMask mask;
  const void* qv_data;
  RowLayout qv;
};

}  // namespace treadle::attention
