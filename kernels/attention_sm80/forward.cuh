// Attention forward on every GPU since Ampere. All warps of a block do alike, on rows of their own.
//
// Shared memory holds the tile's Q, and one or two stages of K and V (forward_config.h). A warp
// with two strips at D128 has 128 registers of O and 64 of scores. Two blocks share an SM where
// they fit, so that one's softmax, first loads and last stores lie under the other's products.
//
// A job is a tile of rows with all its keys, or in a short query a piece of decode_pieces.cuh.
#pragma once

#include "attention/decode_partial.cuh"
#include "attention/tile_source.cuh"
#include "attention_sm80/forward_warp.cuh"

namespace treadle::attention {

template <WarpForwardConfig kConfig>
__forceinline__ Job job_of_tile(const WarpForwardParameters& parameters,
                                const NextTile<Sequence>& next) {
  if (next.finished) return {.finished = true};
  const i32 tokens = parameters.order.shape.tokens;
  Job job = job_of<kConfig>(parameters, next.sequence, next.unit * parameters.shares.group.value,
                            next.reverse_rank * kConfig.rows());
  job.keys = job.visibility.any(parameters.band, next.reverse_rank * tokens, tokens);
  job.keys.begin &= parameters.shares.first_key_mask;
  if constexpr (kConfig.planned()) {
    const PlannedMask& mask = parameters.mask;
    const i32 batch = next.sequence.batch;
    job.detail = mask.detail.start(batch, mask.query_heads.divide(job.first_head),
                                   packed_start(mask.q_offsets, batch));
  }
  return job;
}

/// For equal lengths: a block for each tile, section by section, the dearest of each first.
__forceinline__ NextTile<Sequence> own_dense_tile(const WarpForwardParameters& parameters) {
  const DenseSections& sections = parameters.sections;
  const i32 section = sections.tiles.divide(tile::block_index());
  const i32 within = sections.tiles.remainder(tile::block_index());
  const tile::Divisor units = section == sections.last ? sections.last_units : sections.units;
  const i32 unit = section * sections.units.value + units.remainder(within);
  const i32 rank = units.divide(within);
  return {dense_entry(parameters.order.dense, sections.sequence_units.divide(unit)),
          sections.sequence_units.remainder(unit), rank, sections.tiles_per_unit - 1 - rank};
}

/// A whole warp calls it. A block's first tile needs no claim.
__forceinline__ NextTile<Sequence> claim_tile(const TileOrder<Sequence>& order, bool is_first,
                                              int& entry) {
  u32 index = tile::block_index();
  if (!is_first && tile::lane_index() == 0)
    index = tile::block_count() + tile::atomic_add(order.table.claimed_tiles, 1);
  index = tile::shuffle(index, 0);
  find_entry(order.table, index, entry);
  return NextTile<Sequence>::listed(order, entry, index);
}

template <WarpForwardConfig kConfig>
__forceinline__ void forward_sm80(const WarpForwardParameters& parameters) {
  static_assert(!kConfig.planned() || kCell % kConfig.key_block == 0);
  static_assert(kConfig.stages == 2 || !(kConfig.latent || kConfig.interleaves));
  Job& job = WarpForwardShared<kConfig>::job();
  const int warp = tile::warp_index();
  if constexpr (kConfig.device_lengths) tile::wait_for_previous_grid();
  int entry = 0;
  for (bool is_first = true;; is_first = false) {
    if (warp == 0) {
      const NextTile<Sequence> next = kConfig.device_lengths
                                          ? claim_tile(parameters.order, is_first, entry)
                                          : own_dense_tile(parameters);
      if (tile::lane_index() == 0) job = job_of_tile<kConfig>(parameters, next);
    }
    tile::sync_block();
    if (kConfig.device_lengths && job.finished) return;
    ForwardWarp<kConfig>(parameters, warp).run();
    if constexpr (!kConfig.device_lengths) return;
    tile::sync_block();
  }
}

/// The shares have tiles of as many rows, and granules of at least a block of keys.
template <WarpForwardConfig kConfig, PieceConfig kPieces>
__forceinline__ void forward_in_pieces(const WarpForwardParameters& parameters) {
  static_assert(kConfig.splits_keys);
  const int warp = tile::warp_index();
  // In this order, so that the merge kernel may read the lengths before its own wait.
  tile::wait_for_previous_grid();
  tile::allow_next_grid();
  PieceSource<kPieces>(parameters).for_each([&](const Piece& piece, auto parts_of) {
    if (tile::thread_index() == 0) {
      Job job =
          job_of<kConfig>(parameters, piece.sequence, piece.rows.first_head, piece.rows.first);
      job.keys = piece.keys;
      if (const Parts parts = parts_of(); parts.count > 1)
        job.partial_rows = partial_slot(parameters, parts.slot(parts.index));
      WarpForwardShared<kConfig>::job() = job;
    }
    tile::sync_block();
    ForwardWarp<kConfig>(parameters, warp).run();
    tile::sync_block();
  });
}

}  // namespace treadle::attention
