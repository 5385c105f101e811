// How many clusters of blocks a Hopper GPU runs at once.
#pragma once

#include <algorithm>

namespace treadle::engines {

/// A cluster lies within one GPC, which has about 16 SMs. So those of more than two blocks leave
/// SMs over: an H200 has room for 120 blocks in clusters of 4 or 8.
inline int clusters_at_once(int sm_count, int blocks) {
  return std::max(blocks <= 2 ? sm_count / blocks : sm_count * 10 / 11 * (16 / blocks) / 16, 1);
}

/// A small share of a GPU may have no room for a large cluster, so only knobs choose one there.
inline bool is_sure_of_cluster(int sm_count, int blocks) { return blocks <= 2 || sm_count >= 64; }

}  // namespace treadle::engines
