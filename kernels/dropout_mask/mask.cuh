// A warp writes a row.
#pragma once

#include "dropout_mask/mask.h"
#include "rowwise/units.cuh"

namespace treadle::dropout_mask {

__forceinline__ void write_mask(const MaskParameters& parameters) {
  rowwise::for_each_task(parameters.rows(), [&](i64 row) {
    parameters.write_row(row, tile::thread_index() % rowwise::kWarpThreads, rowwise::kWarpThreads);
  });
}

}  // namespace treadle::dropout_mask
