// What both backward kernels for wide heads are built on. One persistent block for each SM:
//
//   one thread of warpgroup 0   claims a tile, describes it, and loads its stages
//   warpgroups 1 and 2          64 rows of the tile each
//
//   ring     filled by       emptied by
//   work     the producer    each consumer warp, once it has finished the tile
//   stages   its TMA         each consumer warp
//
// A tile is claimed only once the one before is on its way in full, since tiles differ in cost.
// Registers: 40 + 2 x 232. Shared memory: backward_config.h.
#pragma once

#include "attention_wide/backward_parameters.h"
#include "attention_wide/backward_stages.cuh"

namespace treadle::attention::wide_backward {

/// Each role keeps one of these. `Work` describes a tile, and has a member `finished`.
template <class Work, int kBytes>
class Pipeline : public Stages<kBytes> {
  static_assert(sizeof(Work) <= kWorkBytes);
  using WorkRing = tile::Ring<kWorkStages>;

 public:
  /// `produce(turn)` returns false if there is no such turn. `consume(warp, work)` does a tile, and
  /// `finish(warp)` follows the last.
  template <class Produce, class Consume, class Finish>
  __forceinline__ void run(i32* claimed, Produce produce, Consume consume, Finish finish) {
    const int warp = tile::warp_index();
    if (warp == 0 && tile::elect_one()) {
      Stages<kBytes>::initialise(8, 1);
      work_ring().initialise(8);
      tile::fence_mbarrier_init();
    }
    tile::sync_block();
    if (warp < 4) {
      tile::shrink_registers<40>();
      if (warp == 0 && tile::elect_one()) run_producer(claimed, produce);
    } else {
      tile::grow_registers<232>();
      run_consumer(warp - 4, consume);
      finish(warp - 4);
    }
  }

  __forceinline__ void publish(const Work& work) {
    work_ring().wait_empty(work_at_);
    this->work() = work;
    tile::mbarrier_arrive(work_ring().full(work_at_));
    work_at_.advance();
  }

  /// Calls `load(stage's address, barrier)`, which must bring `bytes`.
  template <class Load>
  __forceinline__ void fill(int bytes, Load load) {
    const auto stage = this->acquire();
    tile::mbarrier_arrive_expecting(stage.full, bytes);
    load(stage.address, stage.full);
  }

 private:
  static __forceinline__ WorkRing work_ring() { return {shared_at(kRingsAt + 16 * kStages)}; }

  [[nodiscard]] __forceinline__ Work& work() const {
    return *reinterpret_cast<Work*>(tile::shared_memory() + kWorkAt + work_at_.stage * kWorkBytes);
  }

  template <class Produce>
  __forceinline__ void run_producer(i32* claimed, Produce produce) {
    tile::wait_for_previous_grid();
    tile::allow_next_grid();
    for (int turn = tile::block_index(); produce(turn);) {
      turn = tile::block_count() + tile::atomic_add(claimed, 1);
    }
    publish({.finished = true});
  }

  template <class Consume>
  __forceinline__ void run_consumer(int warp, Consume consume) {
    for (;; work_at_.advance()) {
      work_ring().wait_full(work_at_);
      // The shuffle shows the compiler that the branch does not diverge.
      if (tile::shuffle(work().finished, 0) != 0) break;
      consume(warp, work());
      tile::sync_warp();
      if (tile::lane_index() == 0) tile::mbarrier_arrive(work_ring().empty(work_at_));
    }
  }

  typename WorkRing::Position work_at_;
};

/// One panel of a box of rows.
__forceinline__ void load_panel(u32 to, const Input& input, const tile::RowBox& box, int column,
                                u32 barrier) {
  tile::tma_load(to, input.map, {column, 0, box.row, box.fine, box.coarse}, barrier);
}

}  // namespace treadle::attention::wide_backward
