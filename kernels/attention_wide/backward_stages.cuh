// The shared memory of backward_config.h: the ring of stages, and the way out for rounded tiles.
#pragma once

#include "attention_wide/backward_config.h"
#include "tile/pipeline.cuh"
#include "tile/tile.cuh"

namespace treadle::attention::wide_backward {

__forceinline__ u32 shared_at(int offset) {
  return tile::shared_address(tile::shared_memory()) + offset;
}

/// A role's place in the ring.
template <int kStageBytes>
class Stages {
  using Ring = tile::Ring<kStages>;

 public:
  static __forceinline__ void initialise(int consumer_warps, int producers) {
    ring().initialise(consumer_warps, producers);
  }

  struct Vacant {
    u32 address, full;
  };
  /// The producers' next stage, once it is empty.
  __forceinline__ Vacant acquire() {
    ring().wait_empty(at_);
    const Vacant stage = {shared_at(at_.stage * kStageBytes), ring().full(at_)};
    at_.advance();
    return stage;
  }

  /// The address of the consumers' next stage, once it is full.
  __forceinline__ u32 take() {
    ring().wait_full(at_);
    const u32 stage = shared_at(at_.stage * kStageBytes);
    at_.advance();
    return stage;
  }

  /// The oldest stage that this warp has taken.
  __forceinline__ void release() {
    if (tile::lane_index() == 0) tile::mbarrier_arrive(ring().empty(held_));
    held_.advance();
  }

 private:
  static __forceinline__ Ring ring() { return {shared_at(kRingsAt)}; }

  Ring::Position at_, held_;
};

/// Adds a consumer's square of a stage, or its transpose, times the panels that follow the squares.
/// The product is waited out, and the other consumer's fills the gap.
template <class Element, bool kTransposed, int kWidth>
__forceinline__ void add_stage(tile::Accumulator<kWidth>& sums, u32 stage, int consumer) {
  const tile::SharedTile<Element, 64, 64> left = {stage + consumer * kSquareBytes};
  const tile::SharedTile<Element, kStep, kStep> panels = {stage + 2 * kSquareBytes};
  const auto issue = [&]<int kFirst, int kColumns>() {
    tile::u64 lefts[4];
    tile::u64 rights[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      lefts[i] = tile::descriptor_of<kTransposed>(left, i);
      rights[i] = panels[kFirst / kStep].descriptor_along_rows(i);
    }
    tile::Wgmma<kColumns>::template four_from_shared<Element, kTransposed, true>(
        sums.values + kFirst / 2, lefts, rights, true);
  };
  tile::pin(sums);
  tile::wgmma_fence();
  if constexpr (kWidth <= 256) {
    issue.template operator()<0, kWidth>();
  } else {
    issue.template operator()<0, 192>();
    issue.template operator()<192, kWidth - 192>();
  }
  tile::wgmma_commit();
  tile::wgmma_wait<0>();
  tile::pin(sums);
}

/// Stores up to a panel of a consumer warp's 16 rows as one box. `values` are as in a RegisterTile,
/// and `buffer` is 0 and 1 by turns. The warp must run `tma_store_wait_read<0>` before it leaves.
template <int kColumns>
__forceinline__ void send_rows(const u32* values, int warp, int buffer, const tile::TensorMap& map,
                               const int (&at)[5]) {
  const tile::SharedTile<tile::u16, 16, kStep> outboxes = {shared_at(kOutboxAt)};
  const auto outbox = outboxes[2 * warp + buffer];
  tile::tma_store_wait_read<1>();
  tile::sync_warp();
  const u32 row = outbox.matrix_row(0);
#pragma unroll
  for (int column = 0; column < kColumns; column += 16) {
    tile::store_matrices(outbox.right_of(row, column), values + column / 4);
  }
  tile::fence_async_shared();
  tile::sync_warp();
  if (tile::elect_one()) {
    tile::tma_store(map, at, outbox.address);
    tile::tma_store_commit();
  }
}

}  // namespace treadle::attention::wide_backward
