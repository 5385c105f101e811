// Sends a team's blocks of keys and values to its stages, in order.
#pragma once

#include "attention/cache_copy.cuh"
#include "attention/decode_pieces.cuh"
#include "attention/values.cuh"
#include "tile/either.h"
#include "tile/narrow_tile.cuh"
#include "tile/ptx/mbarrier.cuh"
#include "tile/row_window.cuh"

namespace treadle::attention {

/// One stage of a team.
template <DecodeConfig kConfig>
struct DecodeStage {
  template <int kSize>
  using Tile = tile::Either<
      (kConfig.row_bytes() < tile::kPanelRowBytes), tile::NarrowTile<kConfig.key_block>,
      tile::SharedTile<tile::Float16, kConfig.key_block, kSize / kConfig.per_column()>>;

  Tile<kConfig.qk_size> keys;
  Tile<kConfig.v_size> values;
  u32 full;
};

/// Every warp of the team calls it.
template <DecodeConfig kConfig>
class DecodeLoader {
  using Stage = DecodeStage<kConfig>;
  using Finder = RowFinder<kConfig.paged>;
  static constexpr int kBlock = kConfig.key_block;
  static constexpr int kCopiedRows = kBlock / kConfig.team_warps;

 public:
  /// What makes a stage full, besides TMA's bytes.
  static constexpr int kArrivals = kConfig.loader == Loader::kRows ? 32 * kConfig.team_warps : 1;

  __forceinline__ DecodeLoader(const DecodeParameters& parameters, const Piece& piece, int member,
                               int first_key)
      : parameters_(parameters),
        k_(finder(parameters.k, parameters.heads_per_k, piece.sequence.k_start, piece)),
        v_(finder(parameters.v, parameters.heads_per_v, piece.sequence.v_start, piece)),
        member_(member),
        first_row_(piece.sequence.kv_first),
        end_(piece.keys.end),
        key_(first_key) {
    if (has_more()) look_up();
  }

  [[nodiscard]] __forceinline__ bool has_more() const { return key_ < end_; }

  __forceinline__ void send(const Stage& stage) {
    if constexpr (kConfig.loader == Loader::kRows) {
      copy<kConfig.qk_size, 16>(stage.keys, parameters_.k_data, k_);
      copy<kConfig.v_size, 8>(stage.values, parameters_.v_data, v_);
      tile::mbarrier_arrive_after_copies(stage.full);
    } else if (member_ == 0) {
      send_boxes(stage);
    }
    key_ += stride();
    if (kConfig.loader == Loader::kPages) turn_ = (turn_ + (1 << boxes_shift())) % 32;
    if (turn_ == 0) look_up();
  }

 private:
  static __forceinline__ Finder finder(const CacheRows& rows, const tile::Divisor& sharing,
                                       i64 start, const Piece& piece) {
    return {rows, start + sharing.divide(piece.rows.first_head) * rows.head_stride,
            piece.rows.batch};
  }

  [[nodiscard]] __forceinline__ int stride() const { return kBlock * parameters_.teams; }
  /// Log2 of the boxes in a block.
  [[nodiscard]] __forceinline__ int boxes_shift() const {
    return 31 - tile::count_leading_zeros(kBlock) - parameters_.box_shift;
  }
  /// The key that this lane looks up. With pages, the lanes hold the next 32 boxes, so one read of
  /// the table starts every stage.
  [[nodiscard]] __forceinline__ int own_key() const {
    const int lane = tile::lane_index();
    if (kConfig.loader == Loader::kRows) return key_ + member_ * kCopiedRows + lane % kCopiedRows;
    return key_ + (lane >> boxes_shift()) * stride() +
           ((lane << parameters_.box_shift) & (kBlock - 1));
  }

  /// Keys past the end stand for the last one, so that the table is read only where it is in use.
  __forceinline__ void look_up() {
    if (kConfig.loader == Loader::kBlocks) return;
    const int row = first_row_ + tile::lesser(own_key(), end_ - 1);
    k_.look_up(row);
    v_.look_up(row);
  }

  [[nodiscard]] __forceinline__ tile::RowBox box_of(const CacheRows& rows, const Finder& row,
                                                    int key) const {
    constexpr int kShift = kConfig.per_column() / 2;
    constexpr bool kWhole = kConfig.loader == Loader::kBlocks;
    // The stride fits 31 bits, which makes the product one instruction.
    const tile::RowWindow window = {static_cast<i32>(rows.row_stride) >> kShift,
                                    kWhole ? kBlock : 1 << parameters_.box_shift};
    return kWhole
               ? tile::row_box(window, row.start() >> kShift, first_row_ + key, first_row_ + end_)
               : tile::row_box(window, row.found() >> kShift, 0, end_ - key);
  }

  __forceinline__ void send_boxes(const Stage& stage) {
    const auto send_both = [&](const tile::RowBox& keys, const tile::RowBox& values, int row) {
      send_box(stage.keys, parameters_.k_map, keys, row, stage.full);
      send_box(stage.values, parameters_.v_map, values, row, stage.full);
    };
    if (tile::elect_one()) {
      tile::mbarrier_arrive_expecting(stage.full, kConfig.stage_bytes());
      if constexpr (kConfig.loader == Loader::kBlocks) {
        send_both(box_of(parameters_.k, k_, key_), box_of(parameters_.v, v_, key_), 0);
      }
    }
    if constexpr (kConfig.loader == Loader::kPages) {
      if (turn_ == 0) {
        k_box_ = box_of(parameters_.k, k_, own_key());
        v_box_ = box_of(parameters_.v, v_, own_key());
      }
      // One lane sends them all, since TMA takes its operands from the warp's uniform registers.
#pragma unroll 1
      for (int row = 0, lane = turn_; row < kBlock; row += 1 << parameters_.box_shift, ++lane) {
        const int missing = tile::shuffle(k_box_.row, lane);
        const auto of_lane = [&](const tile::RowBox& own) {
          return tile::RowBox{missing, tile::shuffle(own.fine, lane),
                              tile::shuffle(own.coarse, lane)};
        };
        const tile::RowBox keys = of_lane(k_box_);
        const tile::RowBox values = of_lane(v_box_);
        if (tile::elect_one()) send_both(keys, values, row);
      }
    }
  }

  template <class Tile>
  static __forceinline__ void send_box(Tile to, const tile::TensorMap& map, const tile::RowBox& box,
                                       int row, u32 full) {
    tile::for_each_panel(box, to, [&](const auto& coordinates, u32 panel) {
      const u32 address = panel + row * kConfig.row_bytes();
      if constexpr (kConfig.reads_once) {
        tile::tma_load_once(address, map, coordinates, full);
      } else {
        tile::tma_load(address, map, coordinates, full);
      }
    });
  }

  /// Columns up to a multiple of `kStep` become zeros.
  template <int kSize, int kStep, class Tile>
  __forceinline__ void copy(Tile to, const void* data, const Finder& row) const {
    using Stored = typename ScalarType<kConfig.score.cache>::Type;
    constexpr int kPerChunk = 16 / sizeof(Stored);
    const int first = member_ * kCopiedRows;
    copy_rows<kCopiedRows, kSize / kPerChunk, tile::round_up(kSize, kStep) / kPerChunk>(
        static_cast<const Stored*>(data) + row.found(), end_ - key_ - first,
        [&](int r, int chunk) { return to.chunk(first + r, 8 * chunk); });
  }

  const DecodeParameters& parameters_;
  Finder k_, v_;
  const int member_, first_row_, end_;
  int key_;
  /// With pages: the first of the lanes that hold the next block.
  int turn_ = 0;
  tile::RowBox k_box_ = {}, v_box_ = {};
};

}  // namespace treadle::attention
