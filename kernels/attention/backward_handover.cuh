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
  /// `kept` goes along only if the configuration says so.
  __forceinline__ void give(const Scores& weights, const Scores& kept) {
    store(own_values(), weights);
    if constexpr (kConfig.hands_over_kept()) store(own_values() + kKeptAt, kept);
    tile::named_barrier_arrive(kFirstBarrier + buffer_, 256);
    buffer_ ^= 1;
  }

  __forceinline__ void take(Scores& weights, Scores& kept) {
    tile::named_barrier_sync(kFirstBarrier + buffer_, 256);
    load(weights, own_values());
    if constexpr (kConfig.hands_over_kept()) load(kept, own_values() + kKeptAt);
    buffer_ ^= 1;
  }

 private:
  /// After those of the turns.
  static constexpr int kFirstBarrier = 4;
  /// Past both buffers of weights.
  static constexpr int kKeptAt = 2 * 32 * Scores::kCount;

  static __forceinline__ void store(Four* own, const Scores& scores) {
#pragma unroll
    for (int i = 0; i < Scores::kCount; i += 4) {
      const float* const from = scores.values + i;
      own[32 * i] = {{from[0], from[1], from[2], from[3]}};
    }
  }

  static __forceinline__ void load(Scores& scores, const Four* own) {
#pragma unroll
    for (int i = 0; i < Scores::kCount; i += 4) {
      const Four four = own[32 * i];
      for (int j = 0; j < 4; ++j) scores.values[i + j] = four.values[j];
    }
  }

  [[nodiscard]] __forceinline__ Four* own_values() const {
    return reinterpret_cast<Four*>(tile::shared_memory() + BackwardShared<kConfig>::kAt.weights) +
           buffer_ * 32 * Scores::kCount + tile::thread_index() % 128;
  }

  int buffer_ = 0;
};

}  // namespace treadle::attention
