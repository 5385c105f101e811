// Attention for a few queries a sequence, which memory bounds.
//
// Each block takes an equal share of the batch's keys (decode_pieces.cuh). Its teams stream a
// piece's keys side by side (decode_team.cuh), and then pool their rows. A tile that is whole is
// written out; a part of one goes to the workspace, for decode_merge.cuh. A block's pipeline drains
// between pieces, so a batch of many tiles gets several blocks on each SM.
#pragma once

#include "attention/decode_partial.cuh"
#include "attention/decode_pieces.cuh"
#include "attention/decode_prefetch.cuh"
#include "attention/decode_team.cuh"

namespace treadle::attention {

template <DecodeConfig kConfig>
__forceinline__ void pool_teams(const DecodeParameters& parameters, const Destination to) {
  constexpr PartialForm kForm = kConfig.partial_form();
  const auto* const rows = reinterpret_cast<const float*>(tile::shared_memory());
  const int threads = 32 * kConfig.team_warps * parameters.teams;
#pragma unroll 1
  for (i32 item = tile::thread_index(); item < to.rows.count * kForm.items.value; item += threads) {
    Partial pooled = Partial::load(kForm, rows, item);
    if (parameters.teams > 1) {
      Partial others[kMostTeams - 1];
#pragma unroll
      for (int team = 1; team < kMostTeams; ++team) {
        if (team < parameters.teams) {
          others[team - 1] = Partial::load(kForm, rows + team * (kConfig.team_bytes() / 4), item);
        }
      }
      pooled.absorb(kForm, others);
    }
    if (to.parts.count == 1) {
      pooled.finish(kForm, parameters, to.rows, item);
    } else {
      pooled.store(kForm, Partial::slot(parameters, to.parts.slot(to.parts.index)), item);
    }
  }
}

template <DecodeConfig kConfig>
__forceinline__ void decode(const DecodeParameters& parameters) {
  prefetch_lengths<kConfig>(parameters.layout);
  // An empty cache has no maps.
  if (kConfig.loader != Loader::kRows && tile::thread_index() == 0 &&
      parameters.k_data != nullptr && parameters.v_data != nullptr) {
    tile::prefetch_tensor_map(parameters.k_map);
    tile::prefetch_tensor_map(parameters.v_map);
  }
  prefetch_pages<kConfig>(parameters);
  Team<kConfig> team(parameters.teams, tile::warp_index());
  auto& destination = *reinterpret_cast<Destination*>(tile::shared_memory() +
                                                      parameters.teams * kConfig.team_bytes());
  // In this order, so that the merge kernel may read the lengths before its own wait.
  tile::wait_for_previous_grid();
  tile::allow_next_grid();
  bool is_first = true;
  PieceSource<kConfig.search>(parameters).for_each([&](const Piece& piece, auto parts) {
    if (!is_first) {
      tile::fence_async_shared();
      tile::sync_block();
    }
    is_first = false;
    TeamWarp<kConfig> warp(parameters, piece, team);
    // The last team has the fewest keys.
    if (team.index == parameters.teams - 1 && team.member == 0 && tile::lane_index() == 0) {
      destination = {piece.rows, parts()};
    }
    warp.run();
    tile::sync_block();
    pool_teams<kConfig>(parameters, destination);
  });
}

}  // namespace treadle::attention
