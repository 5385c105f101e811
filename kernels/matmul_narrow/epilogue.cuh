// Adds up any slices' sums through shared memory, in a fixed order, and runs the epilogue on them.
// That takes a round for every few rows, so that the memory is left to the stages.
#pragma once

#include "matmul_narrow/consumer.cuh"
#include "pointwise/unit.cuh"

namespace treadle::narrow {

template <Config kConfig, class Program>
class Epilogue {
  using Place = pointwise::Position<Program::kConfig>;
  using Own = Consumer<kConfig>;
  static constexpr int kWidth = Program::kConfig.width;
  static constexpr int kRowUnits = kConfig.columns() / kWidth;
  static constexpr int kUnits =
      tile::ceil_div(kConfig.round_rows() * kRowUnits, kConfig.consumer_threads());

 public:
  static constexpr int kBatchDims = Place::kLoops - 2;

  __forceinline__ Epilogue(const Parameters& p, const pointwise::Operand* operands,
                           const Item<kBatchDims>& item, const Own& own)
      : p_(p), operands_(operands), item_(item), own_(own) {
    if constexpr (kConfig.loads_early) {
#pragma unroll
      for (int i = 0; i < kUnits; ++i) load(early_[i], 0, i);
    }
  }

  __forceinline__ void write(const Sums<kConfig>& sums) const {
#pragma unroll
    for (int block = 0; block < kConfig.row_blocks; block += kConfig.round_blocks) {
      const int first_row = block * kBlockRows;
      if (block > 0 && item_.row + first_row >= item_.row_end) return;
      share(sums, block);
      Own::sync();
      if (kConfig.loads_early && block == 0) {
#pragma unroll
        for (int i = 0; i < kUnits; ++i) finish(early_[i], 0, i);
      } else {
#pragma unroll 1
        for (int i = 0; i < kUnits; ++i) {
          Unit unit;
          load(unit, first_row, i);
          finish(unit, first_row, i);
        }
      }
      Own::sync();
    }
  }

 private:
  struct Unit {
    pointwise::Unit<Program, kWidth> inputs;
    /// In the epilogue's tensors, or -1 for a row that is scattered nowhere.
    i32 row;
  };

  /// Within a round.
  struct Spot {
    int row, column;
  };
  [[nodiscard]] __forceinline__ Spot spot_of(int i) const {
    u32 index = own_.thread();
    // Or what follows from it would be kept in registers during the products.
    tile::make_opaque(index);
    index += i * kConfig.consumer_threads();
    return {static_cast<int>(index / kRowUnits), static_cast<int>(index % kRowUnits * kWidth)};
  }

  [[nodiscard]] __forceinline__ Place place_of(i32 row, i32 column) const {
    Place place = {};
    place.at[0] = column;
    place.at[1] = row;
#pragma unroll
    for (int i = 0; i < kBatchDims; ++i) place.at[2 + i] = item_.batch[i];
    return place;
  }

  static constexpr int sum_at(int slice, int row, int line) {
    return kConfig.sums_at() +
           4 * ((slice * kConfig.round_rows() + row) * kConfig.sum_pitch() + line);
  }

  __forceinline__ void share(const Sums<kConfig>& sums, int first_block) const {
    const int own =
        sum_at(own_.slice(), Own::block_row(own_.lane % 4 * 2), own_.line()) - sum_at(0, 0, 0);
#pragma unroll
    for (int tile = 0; tile < kConfig.warp_tiles(); ++tile) {
      if (!own_.has_tile(tile)) break;
#pragma unroll
      for (int i = 0; i < 4 * kConfig.round_blocks; ++i) {
        if (first_block + i / 4 >= kConfig.row_blocks) break;
        const int at =
            sum_at(0, i / 4 * kBlockRows + Own::block_row(i % 2), Own::line_after(tile, i / 2 % 2));
        shared_at<float>(own + at) = sums[tile][first_block + i / 4][i % 4];
      }
    }
  }

  /// A unit past the edge reads the inputs of the last one inside.
  __forceinline__ void load(Unit& unit, int first_row, int i) const {
    const Spot spot = spot_of(i);
    unit.row = tile::lesser(item_.row + first_row + spot.row, item_.row_end - 1);
    if constexpr (kConfig.scatters) unit.row = p_.scatter[unit.row];
    unit.inputs.load({}, operands_,
                     place_of(kConfig.scatters ? tile::greater(unit.row, 0) : unit.row,
                              tile::lesser(item_.column + spot.column, p_.columns - kWidth)));
  }

  __forceinline__ void finish(const Unit& unit, int first_row, int i) const {
    const Spot spot = spot_of(i);
    const i32 row = item_.row + first_row + spot.row;
    const i32 column = item_.column + spot.column;
    if (spot.row >= tile::lesser(kConfig.round_rows(), kConfig.rows() - first_row) ||
        row >= item_.row_end || column >= p_.columns || (kConfig.scatters && unit.row < 0)) {
      return;
    }
    tile::Floats<kWidth> totals[kConfig.products];
#pragma unroll
    for (int view = 0; view < kConfig.products; ++view) {
#pragma unroll
      for (int slice = 0; slice < kConfig.addends(); ++slice) {
        const auto part = shared_at<tile::Floats<kWidth>>(
            sum_at(slice, spot.row, view * kConfig.columns() + spot.column));
#pragma unroll
        for (int k = 0; k < kWidth; ++k) {
          totals[view].values[k] =
              slice == 0 ? part.values[k] : totals[view].values[k] + part.values[k];
        }
      }
    }
    unit.inputs
        .apply([&]<int kSlot>(pointwise::Slot<kSlot> /*slot*/, int k) {
          return totals[kSlot < kConfig.products ? kSlot : 0].values[k] *
                 Widen<kConfig>::kSumFactor;
        })
        .store({}, operands_, place_of(kConfig.scatters ? unit.row : row, column));
  }

  const Parameters& p_;
  const pointwise::Operand* operands_;
  const Item<kBatchDims>& item_;
  Own own_;
  Unit early_[kUnits];
};

}  // namespace treadle::narrow
