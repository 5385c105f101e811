// A thread unpacks an entry.
#pragma once

#include "attention/page_table.h"
#include "tile/ptx/thread.cuh"

namespace treadle::attention {

__forceinline__ void unpack_page_table(const UnpackParameters& parameters) {
  const i64 step = i64{tile::block_count()} * kUnpackThreads;
  for (i64 index = i64{tile::block_index()} * kUnpackThreads + tile::thread_index();
       index < parameters.batch * parameters.pages; index += step) {
    parameters.unpack(index);
  }
}

}  // namespace treadle::attention
