// The way out for 16-bit results: a panel at a time, through shared memory. TMA stores it, unless
// its rows are scattered.
#pragma once

#include "matmul/tiles.cuh"
#include "tile/row_window.cuh"
#include "tile/tile.cuh"

namespace treadle::matmul {

/// A warp's 16 rows by one panel, in pairs of 16 bits.
using Panel = tile::RegisterTile<tile::Float16, tile::kPanelColumns>;

template <Config kConfig>
class OutputBuffers {
 public:
  /// The warps that fill a buffer together.
  static constexpr int kWarps = kConfig.swapped ? 4 : 1;

  /// `warp` counts through the consumers' warps.
  explicit __forceinline__ OutputBuffers(int warp) : warp_(warp) {}

  /// Waits until TMA has read all but the last `kPending` panels.
  template <int kPending>
  __forceinline__ void open() const {
    if (!kConfig.scatters && is_sender()) tile::tma_store_wait_read<kPending>();
    sync();
  }

  /// 16 columns of the panel of staged output `i`.
  __forceinline__ void put(int i, const Panel& panel, int column) const {
    const u32* const four = &panel.values[column / 4];
    const int lane = tile::thread_index() % 32;
    if constexpr (kConfig.swapped) {
      const u32 own = buffer(i).chunk(lane % 8 + lane / 16 * 8, warp_ % 4 * 16 + (lane & 8));
      tile::store_matrices_transposed(own + column * tile::kPanelRowBytes, four);
    } else {
      tile::store_matrices(Buffer::right_of(buffer(i).chunk(lane % 16, lane / 16 * 8), column),
                           four);
    }
  }

  __forceinline__ void close() const {
    if constexpr (!kConfig.scatters) tile::fence_async_shared();
    sync();
  }

  /// To `column` and on, in the result's rows from `row` to below `row_end`.
  __forceinline__ void send(int i, const tile::TensorMap& map, const Matrix& output, i64 start,
                            i32 row, i32 row_end, i32 column) {
    if (is_sender()) {
      const tile::RowBox box = tile::row_box({output.row_stride, 16 * kWarps},
                                             start + output.view_offsets[0], row, row_end);
      tile::tma_store(map, {column, 0, box.row, box.fine, box.coarse}, buffer(i).address);
      tile::tma_store_commit();
    }
    if constexpr (kConfig.staged == 1) turn_ = (turn_ + 1) % kConfig.buffers;
  }

  template <class Tile>
  __forceinline__ void scatter(int i, const Parameters& p, void* data, const Matrix& output,
                               const Tile& at, i32 row, i32 row_end, i32 column) {
    using Chunk = tile::Floats<4>;
    const int lane = tile::lane_index();
    column += lane % 8 * 8;
    tile::u16* first = static_cast<tile::u16*>(data) + output.view_offsets[0] + column;
    if constexpr (kConfig.has_phases()) first += at.start_in(output.batch_strides);
#pragma unroll
    for (int four = 0; four < 16; four += 4) {
      const int own = warp_ % kWarps * 16 + four + lane / 8;
      const i32 target = row + own < row_end ? scattered_row<kConfig>(p, row + own, at.batch) : -1;
      if (target >= 0 && column < (kConfig.swapped ? p.rows : p.columns)) {
        *reinterpret_cast<Chunk*>(first + target * output.row_stride) =
            tile::shared_object<Chunk>(buffer(i).chunk(own, lane % 8 * 8));
      }
    }
  }

  /// Shared memory must outlive the stores that read it.
  __forceinline__ void finish() const {
    if (kConfig.staged > 0 && is_sender()) tile::tma_store_wait_read<0>();
  }

 private:
  using Buffer = tile::SharedTile<tile::Float16, 16 * kWarps, tile::kPanelColumns>;

  [[nodiscard]] __forceinline__ Buffer buffer(int i) const {
    const u32 first = tile::shared_address(tile::shared_memory()) + kConfig.output_at();
    return Buffer{first}[warp_ / kWarps * kConfig.buffers + (turn_ + i) % kConfig.buffers];
  }

  [[nodiscard]] __forceinline__ bool is_sender() const {
    return warp_ % kWarps == 0 && tile::elect_one();
  }

  __forceinline__ void sync() const {
    if constexpr (kWarps == 1) {
      tile::sync_warp();
    } else {
      // The barriers before these are for taking turns.
      tile::named_barrier_sync(3 + warp_ / 4, 128);
    }
  }

  int warp_;
  /// A single output goes round the buffers. Several have one each, and a third the
  /// first's.
  u32 turn_ = 0;
};

}  // namespace treadle::matmul
