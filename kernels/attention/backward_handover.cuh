// With split roles, how the consumer that computes P gives it to the one that computes dS.
//
// Each thread's values go to its twin in fp32. The giver writes a step's only after the taker's
// turn of the step before, by when the taker has read those of two steps ago. So two buffers are
// enough.
#pragma once

#include "attention/backward_shared.cuh"

namespace treadle::attention {

template <BackwardConfig kConfig>
class Handover {
  using Scores = tile::Accumulator<kConfig.block>;
  using Four = tile::Floats<4>;

 public:
  __forceinline__ void give(const Scores& weights) {
    Four* const own = own_values();
#pragma unroll
    for (int i = 0; i < Scores::kCount; i += 4) {
      const float* const from = weights.values + i;
      own[32 * i] = {{from[0], from[1], from[2], from[3]}};
    }
    tile::named_barrier_arrive(kFirstBarrier + buffer_, 256);
    buffer_ ^= 1;
  }

  __forceinline__ void take(Scores& weights) {
    tile::named_barrier_sync(kFirstBarrier + buffer_, 256);
    const Four* const own = own_values();
#pragma unroll
    for (int i = 0; i < Scores::kCount; i += 4) {
      const Four four = own[32 * i];
      for (int j = 0; j < 4; ++j) weights.values[i + j] = four.values[j];
    }
    buffer_ ^= 1;
  }

 private:
  /// After those of the turns.
  static constexpr int kFirstBarrier = 4;

  [[nodiscard]] __forceinline__ Four* own_values() const {
    return reinterpret_cast<Four*>(tile::shared_memory() + BackwardShared<kConfig>::kAt.weights) +
           buffer_ * 32 * Scores::kCount + tile::thread_index() % 128;
  }

  int buffer_ = 0;
};

}  // namespace treadle::attention
