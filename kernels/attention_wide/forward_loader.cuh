// Fills the slots, in the order in which they are used. A tile takes:
//
//   latent      held Q; then for each block the halves of V, and the tail with the second
//   otherwise   held Q; K of block 0; K of 1, V of 0; K of 2, V of 1; ...; V of the last
#pragma once

#include "attention_wide/forward_scheduler.cuh"
#include "attention_wide/forward_shared.cuh"

namespace treadle::attention {

template <WideConfig kConfig, class Copier>
class WideLoader {
  using Shared = WideShared<kConfig>;

 public:
  /// `warp` counts from the first loader.
  __forceinline__ WideLoader(const WideParameters& parameters, int warp)
      : parameters_(parameters), warp_(warp), copier_(parameters, warp) {}

  __forceinline__ void run() {
    if (Copier::kOneLane && !tile::elect_one()) return;
    for (typename Shared::WorkRing::Position at;; at.advance()) {
      Shared::work_ring().wait_full(at);
      const WideWork& work = Shared::work(at.stage);
      if (work.blocks == 0) break;
      load_tile(work);
      if (Copier::gather_lanes()) tile::mbarrier_arrive(Shared::work_ring().empty(at));
    }
    if (Shared::cluster(parameters_) > 1) Shared::slot_ring().drain(slot_at_);
  }

 private:
  __forceinline__ void load_tile(const WideWork& work) {
    int key = work.keys.begin;
    if constexpr (kConfig.qk_size > 0) copier_.template look_up<false>(work, key);
    copier_.template look_up<true>(work, key);
    load_held_queries(work);
#pragma unroll 1
    for (int left = work.blocks; left > 0; --left, key += kWideRows) {
      if (Shared::claims(parameters_) && left == tile::lesser(work.blocks, kClaimLead) &&
          Copier::gather_lanes() && warp_ == 0) {
        tile::mbarrier_arrive_at(Shared::claim_wanted(), 0);
      }
      if constexpr (kConfig.latent) {
        load_chunk<true, 0>(work, key, Reader::kScores);
        load_chunk<true, 1>(work, key, Reader::kScores);
        if constexpr (kConfig.has_tail()) copier_.template look_up<false>(work, key + kWideRows);
        copier_.template look_up<true>(work, key + kWideRows);
      } else {
        load_chunk<false, 0>(work, key, Reader::kScores);
        load_chunk<false, 1>(work, key, Reader::kScores);
        load_chunk<false, 2>(work, key, Reader::kScores);
        copier_.template look_up<false>(work, key + kWideRows);
        if (left != work.blocks) load_values(work, key - kWideRows);
      }
    }
    if constexpr (!kConfig.latent) load_values(work, key - kWideRows);
  }

  __forceinline__ void load_values(const WideWork& work, int key) {
    load_chunk<true, 0>(work, key, Reader::kFirstValues);
    load_chunk<true, 1>(work, key, Reader::kSecondValues);
    copier_.template look_up<true>(work, key + kWideRows);
  }

  /// Does nothing if there is no such chunk.
  template <bool kValues, int kChunk>
  __forceinline__ void load_chunk(const WideWork& work, int key, Reader reader) {
    constexpr int kEach = kValues ? kConfig.value_chunk_panels() : kConfig.slot_panels();
    constexpr int kAll = tile::panel_count(kValues ? kConfig.v_size : kConfig.qk_size);
    if constexpr (kChunk * kEach < kAll) {
      constexpr int kPanels = tile::lesser(kEach, kAll - kChunk * kEach);
      constexpr bool kWithTail = kConfig.has_tail() && kChunk + 1 == kConfig.value_chunks();
      const auto rows = copier_.template find<kValues>(work, key);
      const u32 full =
          Shared::slot_full(kConfig.widens() ? Reader::kWideners : reader, slot_at_.stage);
      Shared::slot_ring().wait_empty(slot_at_);
      copier_.open(full, kPanels + kWithTail);
      copier_.template copy<kValues, kChunk * kEach, kPanels>(
          rows, Shared::slot(slot_at_.stage).address, full);
      if constexpr (kWithTail) {
        copier_.template copy<false, 0, 1>(copier_.template find<false>(work, key),
                                           Shared::weights(tail_at_.stage).address, full);
        tail_at_.advance();
      }
      if constexpr (kConfig.selection.present && kChunk + 1 == kConfig.value_chunks()) {
        copier_.copy_indices(work, key, Shared::indices(slot_at_.stage));
      }
      copier_.close(full);
      slot_at_.advance();
    }
  }

  __forceinline__ void load_held_queries(const WideWork& work) {
#pragma unroll 1
    for (int first = 0; first < kConfig.held_panels; first += kConfig.slot_panels()) {
      const int panels = tile::lesser(kConfig.slot_panels(), kConfig.held_panels - first);
      const u32 full = Shared::slot_full(Reader::kScores, slot_at_.stage);
      Shared::slot_ring().wait_empty(slot_at_);
      if (copier_.expect(full, query_bytes(parameters_, panels))) {
        send_queries(parameters_.q_map, parameters_.q.window, work.q_start, work, first, panels,
                     Shared::slot(slot_at_.stage).address, full);
      }
      slot_at_.advance();
    }
  }

  const WideParameters& parameters_;
  const int warp_;
  Copier copier_;
  typename Shared::SlotRing::Position slot_at_;
  typename Shared::WeightPanel tail_at_;
};

}  // namespace treadle::attention
