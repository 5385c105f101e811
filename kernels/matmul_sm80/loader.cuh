// Brings one side from global to shared memory with cp.async. What lies past an edge becomes zeros.
#pragma once

#include "matmul_sm80/layout.cuh"
#include "matmul_sm80/tiles.cuh"
#include "tile/ptx/copy.cuh"

namespace treadle::matmul_sm80 {

/// How the threads share a stage's chunks: each has one column of them, in every so many rows.
template <Config kConfig, bool kIsLeft>
struct Chunks : Layout<kConfig, kIsLeft> {
  using Base = Layout<kConfig, kIsLeft>;
  using Base::kChunk, Base::kSide;

  static constexpr int kRows = kSide.along_depth ? kSide.span() : kConfig.depth();
  static constexpr u32 kPerRow = (kSide.along_depth ? kConfig.depth() : kSide.span()) / kChunk;
  static constexpr int kPassRows = kConfig.threads() / kPerRow;
  static constexpr int kPasses = tile::ceil_div(kRows, kPassRows);
  /// Of a thread, over all views.
  static constexpr int kCount = kPasses * kSide.views;

  template <class Tile>
  static __forceinline__ Range rows_of(const Tile& at) {
    return !kSide.along_depth ? at.depth : kIsLeft ? at.left : at.right;
  }
  template <class Tile>
  static __forceinline__ Range columns_of(const Tile& at) {
    return kSide.along_depth ? at.depth : kIsLeft ? at.left : at.right;
  }

  static __forceinline__ i32 row() { return static_cast<u32>(tile::thread_index()) / kPerRow; }
  static __forceinline__ i32 column() { return tile::thread_index() % kPerRow * kChunk; }
  /// In the tile, once `depth` has gone by. A neighbour is so many chunks along the row.
  static __forceinline__ i32 row_of(int chunk, i32 depth) {
    return row() + chunk % kPasses * kPassRows + (kSide.along_depth ? 0 : depth);
  }
  static __forceinline__ i32 column_of(i32 depth, i32 neighbour) {
    return column() + neighbour * kChunk + (kSide.along_depth ? depth : 0);
  }

  /// Whether this thread has the chunk, and brings it in this one of `parts` shares.
  static __forceinline__ bool is_due(int chunk, int part, int parts) {
    return chunk * parts / kCount == part && (kPassRows <= kRows || row() < kRows);
  }

  static __forceinline__ u32 first_offset() {
    return kSide.along_depth ? Base::offset(row(), column()) : Base::offset(column(), row());
  }
  static constexpr i32 offset_of(u32 first, int chunk) {
    const int lines = chunk / kPasses * kSide.span();
    const int rows = chunk % kPasses * kPassRows;
    return kSide.along_depth ? Base::past(first, lines + rows, 0) : Base::past(first, lines, rows);
  }
};

template <Config kConfig, bool kIsLeft>
class Loader {
  using Own = Chunks<kConfig, kIsLeft>;
  static constexpr Side kSide = Own::kSide;
  static constexpr bool kGathers = kSide.index_bytes > 0;
  using Index = typename pointwise::IndexType<kSide.index_bytes == 8>::Type;

 public:
  template <int kBatchDims>
  __forceinline__ Loader(const Parameters& parameters, const Tile<kBatchDims>& at)
      : matrix_(kIsLeft ? parameters.left : parameters.right), first_(Own::first_offset()) {
    const Range rows = Own::rows_of(at);
    const Range columns = Own::columns_of(at);
    source_ = at.start_of(matrix_) + (kGathers ? 0 : rows.first + Own::row()) * matrix_.row_stride +
              i64{columns.first + Own::column()} * Own::kBytes;
    rows_end_ = rows.first + rows.count;
    rows_left_ = rows.count - Own::row();
    columns_left_ = columns.count - Own::column();
#pragma unroll
    for (int pass = 0; kGathers && pass < Own::kPasses; ++pass) fetch_index(pass, 0);
  }

  /// Starts one of `parts` shares of the copies that fill the stage at this offset. After the last
  /// it moves on along the depth. These copies read `skipped` bytes further on.
  __forceinline__ void fill(u32 stage, int part, int parts, i64 skipped = 0) {
    const u32 shared = tile::shared_address(tile::shared_memory());
    const int bytes =
        kSide.is_ragged ? tile::lesser(columns_left_, Own::kChunk) * Own::kBytes : kChunkBytes;
#pragma unroll
    for (int chunk = 0; chunk < Own::kCount; ++chunk) {
      if (!Own::is_due(chunk, part, parts)) continue;
      const int pass = chunk % Own::kPasses;
      const int view = chunk / Own::kPasses;
      const Index index = indices_[kGathers ? pass : 0];
      const i32 row = kGathers ? static_cast<i32>(index) : pass * Own::kPassRows;
      const bool has_row = kGathers ? index >= 0 && index < matrix_.gather.rows : row < rows_left_;
      tile::copy_async<kChunkBytes>(
          shared + Own::offset_of(stage + first_, chunk),
          source_ + skipped + row * matrix_.row_stride + view * matrix_.view_stride,
          has_row && columns_left_ > 0 ? bytes : 0);
      if (kGathers && !kSide.along_depth && view + 1 == kSide.views) {
        fetch_index(pass, kConfig.depth());
      }
    }
    if (part + 1 < parts) return;
    if (kSide.along_depth) source_ += kConfig.depth_bytes;
    if (!kSide.along_depth && !kGathers) source_ += kConfig.depth() * matrix_.row_stride;
    (kSide.along_depth ? columns_left_ : rows_left_) -= kConfig.depth();
  }

 private:
  /// Nothing looks at the index until it is needed, so that the warp does not wait for it.
  __forceinline__ void fetch_index(int pass, int ahead) {
    const matmul::Integers& all = matrix_.gather.indices;
    const i32 row = pass * Own::kPassRows + ahead;
    const i64 number = rows_end_ - rows_left_ + row;
    indices_[pass] =
        row < rows_left_ ? static_cast<const Index*>(all.data)[number * all.stride] : -1;
  }

  const Matrix& matrix_;
  u32 first_;
  const u8* source_;
  i32 rows_end_, rows_left_, columns_left_;
  Index indices_[kGathers ? Own::kPasses : 1] = {};
};

}  // namespace treadle::matmul_sm80
