// The blocks of keys that a job visits, from the last to the first, and what one warp sees of each.
//
// Under a mask plan every warp reads the map for itself, and all come to the same blocks.
#pragma once

#include "attention_sm80/forward_job.cuh"

namespace treadle::attention {

/// A key is the first of a block, or negative once there are no more. A whole warp calls it.
template <WarpForwardConfig kConfig>
class KeyWalk {
  using Shared = WarpForwardShared<kConfig>;
  static constexpr int kBlock = kConfig.key_block;

 public:
  /// `first_row` is the warp's, in its unit.
  __forceinline__ KeyWalk(const WarpForwardParameters& parameters, int first_row)
      : parameters_(parameters), first_token_(parameters.shares.group.divide(first_row)) {
    const Job& job = Shared::job();
    const int tokens =
        parameters.shares.group.divide(first_row + 16 * kConfig.strips - 1) + 1 - first_token_;
    seen_ = uniform(job.visibility.any(parameters.band, first_token_, tokens));
    unmasked_ = uniform(job.visibility.all(parameters.band, first_token_, tokens));
    begin_ = tile::shuffle(job.keys.begin, 0);
  }

  __forceinline__ int first() {
    const ColumnRange keys = uniform(Shared::job().keys);
    if (keys.begin >= keys.end) return -1;
    return kConfig.planned() ? enter((keys.end - 1) / kWordColumns) : last_block(keys, kBlock);
  }

  __forceinline__ int after(int key) {
    if constexpr (!kConfig.planned()) return key > begin_ ? key - kBlock : -1;
    if (kBlock < kCell && key % kCell != 0) return key - kBlock;
    visits_ ^= bit_of(key);
    return visits_ != 0 ? top_key(key / kWordColumns) : enter(key / kWordColumns - 1);
  }

  // These two are for the key that was returned last.
  [[nodiscard]] __forceinline__ bool sees(int key) const {
    return key < seen_.end && key + kBlock > seen_.begin &&
           (!kConfig.planned() || (own_.any & bit_of(key)) != 0);
  }
  [[nodiscard]] __forceinline__ bool masks(int key) const {
    return key < unmasked_.begin || key + kBlock > unmasked_.end ||
           (kConfig.planned() && (own_.all & bit_of(key)) == 0);
  }

  [[nodiscard]] __forceinline__ ColumnRange unmasked() const { return unmasked_; }

 private:
  /// The shuffles show the compiler that branches on these do not diverge.
  static __forceinline__ ColumnRange uniform(ColumnRange range) {
    return {tile::shuffle(range.begin, 0), tile::shuffle(range.end, 0)};
  }
  static __forceinline__ u32 bit_of(int key) { return 1U << (static_cast<u32>(key) / kCell % 32); }
  [[nodiscard]] __forceinline__ int top_key(int word) const {
    return word * kWordColumns + (32 - tile::count_leading_zeros(visits_)) * kCell - kBlock;
  }

  /// Moves to the highest word, from `top` down, in which any row of the tile sees a cell.
  __forceinline__ int enter(int top) {
    const Job& job = Shared::job();
    const PlannedMask& mask = parameters_.mask;
    const tile::Divisor& group = parameters_.shares.group;
#pragma unroll 1
    for (; top >= begin_ / kWordColumns; top -= 32) {
      const int word = top - tile::lane_index();
      const u32 in_band = CellWord::of(job.keys, word).any;
      const i32 batch = job.sequence.batch;
      const CellRows map = mask.cells.of(batch, mask.query_heads.divide(job.first_head),
                                         packed_start(mask.q_offsets, batch));
      const int last_token =
          tile::lesser(group.divide(job.first_row + kConfig.rows()), job.visibility.rows) - 1;
      u32 visits = 0;
      CellWord own = {};
#pragma unroll 1
      for (int row = group.divide(job.first_row) / kCell; row <= last_token / kCell; ++row) {
        const CellWord cells = in_band != 0 ? map.at(row, word) : CellWord{};
        visits |= cells.any & in_band;
        if (row == first_token_ / kCell) own = cells;
      }
      const u32 lanes = tile::ballot(visits != 0);
      if (lanes == 0) continue;
      const int owner = tile::count_set_bits((lanes - 1) & ~lanes);
      visits_ = tile::shuffle(visits, owner);
      own_ = {tile::shuffle(own.any, owner), tile::shuffle(own.all, owner)};
      return top_key(top - owner);
    }
    return -1;
  }

  const WarpForwardParameters& parameters_;
  const int first_token_;
  int begin_;
  /// By any of the warp's rows, and by all of them.
  ColumnRange seen_, unmasked_;
  /// Of the plan's current word: the cells that are left, and the warp's row.
  u32 visits_ = 0;
  CellWord own_ = {};
};

}  // namespace treadle::attention
