// A ring of shared-memory stages between one producer and the consumer warps.
#pragma once

#include "tile/ptx/mbarrier.cuh"
#include "tile/ptx/thread.cuh"
#include "tile/scalars.h"

namespace treadle::tile {

/// Where a role is in a ring. Every role counts the same uses.
template <int kStages>
struct RingPosition {
  int stage = 0;
  u32 parity = 0;

  __forceinline__ void advance() {
    if (++stage == kStages) {
      stage = 0;
      parity ^= 1;
    }
  }
  __forceinline__ void advance(u32 uses) {
    uses += stage;
    stage = static_cast<int>(uses % kStages);
    parity ^= uses / kStages % 2;
  }
};

/// The `full` and `empty` barrier of each stage.
template <int kStages>
struct Ring {
  using Position = RingPosition<kStages>;
  static constexpr int kBytes = 16 * kStages;

  u32 address;

  /// The ring `index` places after this one.
  [[nodiscard]] __forceinline__ Ring operator[](int index) const {
    return {address + index * kBytes};
  }

  [[nodiscard]] __forceinline__ u32 full(Position at) const { return address + 16 * at.stage; }
  [[nodiscard]] __forceinline__ u32 empty(Position at) const { return full(at) + 8; }

  /// `releases` arrivals make a stage empty, and `producers` make it full.
  __forceinline__ void initialise(int releases, int producers = 1) const {
#pragma unroll
    for (int stage = 0; stage < kStages; ++stage) {
      mbarrier_init(full({stage}), producers);
      mbarrier_init(empty({stage}), releases);
    }
  }

  __forceinline__ void wait_full(Position at) const { mbarrier_wait(full(at), at.parity); }
  __forceinline__ void wait_empty(Position at) const { mbarrier_wait(empty(at), at.parity ^ 1); }

  __forceinline__ void sleep_until_empty(Position at) const {
    mbarrier_sleep(empty(at), at.parity ^ 1);
  }

  /// Fills a stage with nothing.
  __forceinline__ void pass(Position at) const {
    wait_empty(at);
    mbarrier_arrive(full(at));
  }

  /// Waits for every release still to come, so that no cluster peer signals a block that has left.
  __forceinline__ void drain(Position next) const {
    for (int i = 0; i < kStages; ++i, next.advance()) wait_empty(next);
  }
};

/// What the launch leaves for a block's producer warpgroup once each consumer has `each`, with
/// `blocks` on an SM.
constexpr int spare_registers(int consumers, int each, int blocks = 1) {
  return 512 / blocks / (consumers + 1) / 8 * 8 * (consumers + 1) - consumers * each;
}

/// Makes `kGroups` warpgroups take turns, so that one's products run under the others' arithmetic.
template <int kGroups>
struct Turns {
  int group;

  /// Gives group 0 the first turn.
  __forceinline__ void open() const {
    if (group == kGroups - 1) pass();
  }
  __forceinline__ void wait() const {
    if constexpr (kGroups > 1) named_barrier_sync(1 + group, 256);
  }
  __forceinline__ void pass() const {
    if constexpr (kGroups > 1) named_barrier_arrive(group == kGroups - 1 ? 1 : 2 + group, 256);
  }
  /// Takes up the turn that the last group has passed to nobody.
  __forceinline__ void close() const {
    if (group == 0) wait();
  }
};

}  // namespace treadle::tile
