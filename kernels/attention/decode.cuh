// Attention for a few queries a sequence, which memory bounds.
//
// Each block takes an equal share of the batch's keys (decode_pieces.cuh). Its teams stream a
// piece's keys side by side (decode_team.cuh), and then pool their rows. A tile that is whole is
// written out; a part of one goes to the workspace, for decode_merge.cuh. A block's pipeline drains
// between pieces, and the other blocks on its SM keep the memory busy meanwhile.
#pragma once

#include "attention/decode_partial.cuh"
#include "attention/decode_pieces.cuh"
#include "attention/decode_team.cuh"

namespace treadle::attention {

template <DecodeConfig kConfig>
__forceinline__ void pool_teams(const DecodeParameters& parameters, const Piece& piece) {
  using Part = Partial<kConfig>;
  const auto* const rows = reinterpret_cast<const float*>(tile::shared_memory());
  const u32 threads = 32 * kConfig.team_warps * parameters.teams;
#pragma unroll 1
  for (u32 item = tile::thread_index(); item < piece.rows.count * Part::kItems; item += threads) {
    Part pooled = Part::load(rows, item);
#pragma unroll 1
    for (int team = 1; team < parameters.teams; ++team) {
      pooled.absorb(Part::load(rows + team * (kConfig.team_bytes() / 4), item));
    }
    if (piece.parts.count == 1) {
      pooled.finish(parameters, piece.rows, item);
    } else {
      pooled.store(Part::slot(parameters, piece.parts.slot(piece.parts.index)), item);
    }
  }
}

template <DecodeConfig kConfig>
__forceinline__ void decode(const DecodeParameters& parameters) {
  // In this order, so that the merge kernel may read the lengths before its own wait.
  tile::wait_for_previous_grid();
  tile::allow_next_grid();
  const int warp = tile::warp_index();
  PieceSource<kConfig> pieces(parameters);
  Piece piece;
  Sequence sequence;
  while (pieces.next(piece, sequence)) {
    TeamWarp<kConfig>(parameters, piece, sequence, warp).run();
    tile::sync_block();
    pool_teams<kConfig>(parameters, piece);
    tile::sync_block();
  }
}

}  // namespace treadle::attention
