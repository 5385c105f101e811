// Runs the epilogue on a warp's sums where they lie, in registers. One 16-bit result leaves through
// shared memory and TMA, a panel at a time; any others are stored directly.
#pragma once

#include "matmul/products.cuh"
#include "matmul/tiles.cuh"
#include "pointwise/unit.cuh"
#include "tile/row_window.cuh"
#include "tile/tile.cuh"

namespace treadle::matmul {

template <Config kConfig, class Program>
class Epilogue {
  using Place = pointwise::Position<Program::kConfig>;
  using Staged = typename Half<kConfig.staged_is_bfloat16>::Type;
  static constexpr int kBufferWarps = kConfig.swapped ? 4 : 1;
  using Buffer = tile::SharedTile<Staged, 16 * kBufferWarps, tile::kPanelColumns>;
  static constexpr int kWidth = Program::kConfig.width;
  using Unit = pointwise::Unit<Program, kWidth>;
  static constexpr bool kIsStaged = kConfig.staged_slot >= 0;
  static constexpr int kSpan = kConfig.right().span();
  static constexpr int kChunk = kIsStaged ? tile::kPanelColumns : kSpan;

 public:
  static constexpr int kBatchDims = Place::kLoops - 2;
  using Sums = tile::Accumulator<kConfig.columns>[kConfig.row_blocks];

  /// `warp` counts through the consumers' warps.
  __forceinline__ Epilogue(const Parameters& parameters, const pointwise::Operand* operands,
                           int warp)
      : parameters_(parameters), operands_(operands), warp_(warp) {}

  __forceinline__ void write(const Tile<kBatchDims>& at, const Sums& sums) {
#pragma unroll
    for (int block = 0; block < (kConfig.left().is_paired ? 1 : kConfig.row_blocks); ++block) {
      const i32 row = at.row + block * kConfig.left().lines + 16 * warp_;
      if (row - 16 * (warp_ % kBufferWarps) >= parameters_.rows) return;
#pragma unroll
      for (int next = 0; next < kSpan; next += kChunk) {
        // TMA can cut a box's rows short but not its columns, where the last overlaps instead.
        const int chunk = kConfig.swapped ? next : tile::lesser(next, kSpan - kChunk);
        const int width = tile::lesser(kChunk, kSpan - chunk);
        if (at.column + next >= parameters_.columns) break;
#pragma unroll
        for (int run = 0; run < width; run += kConfig.load_run) {
          write_run(at, sums, block, row, chunk, run);
        }
        if constexpr (kIsStaged) send_buffer(at, row, at.column + chunk, width);
      }
    }
  }

  /// Shared memory must outlive the stores that read it.
  __forceinline__ void finish() const {
    if (kIsStaged && is_sender()) tile::tma_store_wait_read<0>();
  }

 private:
  [[nodiscard]] __forceinline__ Buffer buffer() const {
    const u32 first = tile::shared_address(tile::shared_memory()) + kConfig.output_at();
    return Buffer{first}[warp_ / kBufferWarps * kOutputBuffers + turn_];
  }

  [[nodiscard]] __forceinline__ bool is_sender() const {
    return warp_ % kBufferWarps == 0 && tile::elect_one();
  }

  __forceinline__ void sync_buffer() const {
    if constexpr (kBufferWarps == 1) {
      tile::sync_warp();
    } else {
      tile::named_barrier_sync(1 + warp_ / 4, 128);
    }
  }

  static __forceinline__ Place place_of(const Tile<kBatchDims>& at, i32 row, i32 column) {
    Place place = {};
    place.at[kConfig.swapped ? 0 : 1] = row;
    place.at[kConfig.swapped ? 1 : 0] = column;
#pragma unroll
    for (int i = 0; i < kBatchDims; ++i) place.at[2 + i] = at.batch[i];
    return place;
  }

  __forceinline__ void write_run(const Tile<kBatchDims>& at, const Sums& sums, int block,
                                 i32 first_row, int chunk, int run) {
    using Values = tile::Accumulator<kConfig.load_run>;
    const i32 own_row = first_row + tile::fragment_row(0);
    const i32 own_column = at.column + chunk + run + tile::fragment_column();
    const auto row_of = [&](int i) { return own_row + 8 * Values::half(i); };
    const auto column_of = [&](int i) { return own_column + Values::column(i); };

    Unit units[Values::kCount / kWidth];
#pragma unroll
    for (int i = 0; i < Values::kCount; i += kWidth) {
      // A unit past the edge reads the inputs of the last one inside.
      units[i / kWidth].load({}, operands_,
                             place_of(at, tile::lesser(row_of(i), parameters_.rows - 1),
                                      tile::lesser(column_of(i), parameters_.columns - kWidth)));
    }
    Values staged;
#pragma unroll
    for (int i = 0; i < Values::kCount; i += kWidth) {
      const auto results =
          units[i / kWidth].apply([&]<int kSlot>(pointwise::Slot<kSlot> /*slot*/, int k) {
            const int product = kSlot < kConfig.products ? kSlot : 0;
            const int index = (chunk + run) / 2 + i + k;
            return kConfig.swapped ? sums[block + product].values[index]
                                   : sums[block].values[index + product * kSpan / 2];
          });
      if (row_of(i) < parameters_.rows && column_of(i) < parameters_.columns) {
        results.store({}, operands_, place_of(at, row_of(i), column_of(i)));
      }
      if constexpr (kIsStaged) {
#pragma unroll
        for (int k = 0; k < kWidth; ++k) {
          staged.values[i + k] = results.value(pointwise::Slot<kConfig.staged_slot>{}, k);
        }
      }
    }
    if constexpr (kIsStaged) stage(staged, run);
  }

  template <int kColumns>
  __forceinline__ void stage(const tile::Accumulator<kColumns>& values, int first) const {
    if (first == 0) {
      if (is_sender()) tile::tma_store_wait_read<kOutputBuffers - 1>();
      sync_buffer();
    }
    tile::RegisterTile<Staged, kColumns> packed;
    tile::convert<kColumns>(packed, values);
    const int lane = tile::lane_index();
    const u32 own = kConfig.swapped
                        ? buffer().chunk(lane % 8 + lane / 16 * 8, warp_ % 4 * 16 + (lane & 8))
                        : buffer().matrix_row(0);
#pragma unroll
    for (int column = 0; column < kColumns; column += 16) {
      const u32* const four = &packed.values[column / 4];
      if constexpr (kConfig.swapped) {
        tile::store_matrices_transposed(own + (first + column) * tile::kPanelRowBytes, four);
      } else {
        tile::store_matrices(Buffer::right_of(own, first + column), four);
      }
    }
  }

  __forceinline__ void send_buffer(const Tile<kBatchDims>& at, i32 row, i32 column, int width) {
    tile::fence_async_shared();
    sync_buffer();
    if (is_sender()) {
      const Matrix& output = parameters_.output;
      const tile::RowBox box = tile::row_box(
          {output.row_stride, 16 * kBufferWarps}, at.start_in(output) + output.view_offsets[0],
          kConfig.swapped ? column : row,
          kConfig.swapped ? tile::lesser(column + width, parameters_.columns) : parameters_.rows);
      tile::tma_store(parameters_.output_map,
                      {kConfig.swapped ? row : column, 0, box.row, box.fine, box.coarse},
                      buffer().address);
      tile::tma_store_commit();
    }
    turn_ = (turn_ + 1) % kOutputBuffers;
  }

  const Parameters& parameters_;
  const pointwise::Operand* operands_;
  int warp_;
  u32 turn_ = 0;
};

}  // namespace treadle::matmul
