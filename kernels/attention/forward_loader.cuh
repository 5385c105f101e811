// The two threads that stream K and V.
//
// A consumer's step uses the keys of one block and the values of the block before, so V's ring
// starts with a blank stage and K's ends with one. Both rings are then always at the same position.
#pragma once

#include "attention/forward_shared.cuh"
#include "attention/tile_source.cuh"
#include "tile/row_window.cuh"

namespace treadle::attention {

template <ForwardConfig kConfig, bool kValues, class Tile>
__forceinline__ void stream_blocks(const ForwardParameters& parameters, Tile stages) {
  using Shared = ForwardShared<kConfig>;
  const auto ring = kValues ? Shared::v_ring() : Shared::k_ring();
  const tile::TensorMap& map = kValues ? parameters.v_map : parameters.k_map;
  const tile::RowWindow& window = kValues ? parameters.v.window : parameters.k.window;
  // In a cluster each block fetches its share of the rows for both.
  const bool clustered = Shared::cluster(parameters) > 1;
  const int first_row = Shared::cluster_rank(parameters) * window.box_rows;

  typename Shared::KvRing::Position at;
  const auto pass_blank_stage = [&] {
    ring.pass(at);
    at.advance();
  };

  tile::prefetch_tensor_map(map);
  if constexpr (kValues) pass_blank_stage();
  for (typename Shared::WorkRing::Position work_at;; work_at.advance()) {
    Shared::work_ring().wait_full(work_at);
    const Work& work = Shared::work(work_at.stage);
    if (work.finished) break;
    const i64 start = kValues ? work.v_start : work.k_start;
    const int key_begin = work.key_begin;
    const int key_end = work.key_end;
    const int last_key = work.last_key;
    const int claim_key = tile::lesser(last_key, key_begin + kClaimLead * kConfig.key_block);
    tile::mbarrier_arrive(Shared::work_ring().empty(work_at));

#pragma unroll 1
    for (int key = last_key; key >= key_begin; key -= kConfig.key_block, at.advance()) {
      if (kConfig.device_lengths && !kValues && key == claim_key) {
        tile::mbarrier_arrive(Shared::claim_barrier());
      }
      const tile::RowBox box = tile::row_box(window, start, key + first_row, key_end);
      const u32 full = ring.full(at);
      ring.wait_empty(at);
      tile::mbarrier_arrive_expecting(full, Tile::kBytes);
      tile::for_each_panel(box, stages[at.stage], [&](const auto& coordinates, u32 to) {
        if (clustered) {
          tile::tma_multicast(to + first_row * tile::kPanelRowBytes, map, coordinates, full, 0b11);
        } else {
          tile::tma_load(to, map, coordinates, full);
        }
      });
    }
  }
  if constexpr (!kValues) pass_blank_stage();
  if (clustered) ring.drain(at);
}

}  // namespace treadle::attention
