// Writes zeros for the tokens before a packed batch's first sequence, and after its last.
#pragma once

#include "delta_rule_recurrent/parameters.h"
#include "tile/ptx/thread.cuh"

namespace treadle::recurrent {

/// A block takes a token at a time, and a warp a head.
__forceinline__ void zero_margins(const MarginParameters& parameters) {
  const i32 before = parameters.batch.first_token();
  const i32 end = tile::greater(before, parameters.batch.end_token());
  const i32 count = before + parameters.batch.tokens - end;
  for (i32 number = tile::block_index(); number < count; number += tile::block_count()) {
    const i32 token = number < before ? number : number - before + end;
    for (int i = 0; i < parameters.count; ++i) {
      const auto& [view, rows, heads, columns, element_bytes] = parameters.results[i];
      for (i32 row = token * rows; row < (token + 1) * rows; ++row) {
        for (i32 head = tile::thread_index() / kWarpThreads; head < heads; head += kMarginWarps) {
          for (i32 j = tile::thread_index() % kWarpThreads; j < columns; j += kWarpThreads) {
            const i64 offset = view.offset(0, row, head) + j * view.strides[3];
            if (element_bytes == 4) {
              static_cast<tile::u32*>(view.data)[offset] = 0;
            } else {
              static_cast<tile::u16*>(view.data)[offset] = 0;
            }
          }
        }
      }
    }
  }
}

}  // namespace treadle::recurrent
