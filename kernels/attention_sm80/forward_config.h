// What is compiled into the sm80 forward kernel, and the shared memory that follows from it.
#pragma once

#include "attention/mask_plan.h"
#include "attention/score_parameters.h"
#include "tile/tile_layout.h"

namespace treadle::attention {

inline constexpr int kJobBytes = 160;

struct WarpForwardConfig {
  ScoreConfig score;
  int qk_size;
  int v_size;
  /// There is a second query, whose product with V is added to the scores. It needs two stages.
  bool latent;
  /// Lengths or offsets are on the device, so tiles come from the table of sequence_table.cuh.
  bool device_lengths;
  /// Jobs are pieces of decode_pieces.cuh, and there is no table.
  bool splits_keys;
  bool paged;
  /// A plan needs a `key_block` that divides a cell.
  MaskForm mask;

  /// Warps with rows of their own, and the strips of 16 rows that each has.
  int row_warps;
  int strips;
  /// Keys in a block.
  int key_block;
  /// With 1, K and V each arrive during the other's product. With 2, a step has one barrier less.
  int stages;
  /// With two stages: ptxas may spread the softmax over P V. That takes the registers in which it
  /// would read V ahead.
  bool interleaves;
  bool q_in_registers;
  /// The blocks that are to fit an SM, which bounds the registers.
  int blocks_per_sm;

  [[nodiscard]] constexpr bool planned() const { return mask != MaskForm::kNone; }
  /// Warps that share their rows, since one has no room for O. Each computes all the scores.
  [[nodiscard]] constexpr int parts() const { return v_size > 256 ? 2 : 1; }
  /// Columns of O that a warp holds.
  [[nodiscard]] constexpr int part_size() const {
    return parts() == 1 ? tile::round_up(v_size, 8)
                        : tile::round_up(v_size / 2, tile::kPanelColumns);
  }
  [[nodiscard]] constexpr int warps() const { return row_warps * parts(); }
  [[nodiscard]] constexpr int threads() const { return 32 * warps(); }
  [[nodiscard]] constexpr int rows() const { return 16 * strips * row_warps; }

  /// Tiles count their columns in 16 bits.
  [[nodiscard]] constexpr int columns(int size) const {
    return score.element == Scalar::kFloat32 ? 2 * size : size;
  }
  [[nodiscard]] constexpr int q_bytes() const { return tile::tile_bytes(rows(), columns(qk_size)); }
  [[nodiscard]] constexpr int query_bytes() const {
    return q_bytes() + (latent ? tile::tile_bytes(rows(), columns(v_size)) : 0);
  }
  [[nodiscard]] constexpr int k_bytes() const {
    return tile::tile_bytes(key_block, columns(qk_size));
  }
  [[nodiscard]] constexpr int stage_bytes() const {
    return k_bytes() + tile::tile_bytes(key_block, columns(parts() * part_size()));
  }
  /// The queries, the stages and the job.
  [[nodiscard]] constexpr int shared_bytes() const {
    return query_bytes() + stages * stage_bytes() + kJobBytes;
  }
};

}  // namespace treadle::attention
