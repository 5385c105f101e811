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

  static __forceinline__ i32 row() { return static_cast<u32>(tile::thread_index()) / kPerRow; }
  static __forceinline__ i32 column() { return tile::thread_index() % kPerRow * kChunk; }
  static __forceinline__ bool has_any() { return kPassRows <= kRows || row() < kRows; }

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

 public:
  template <int kBatchDims>
  __forceinline__ Loader(const Parameters& parameters, const Tile<kBatchDims>& at)
      : matrix_(kIsLeft ? parameters.left : parameters.right), first_(Own::first_offset()) {
    const Range lines = kIsLeft ? at.left : at.right;
    const Range rows = kSide.along_depth ? lines : at.depth;
    const Range columns = kSide.along_depth ? at.depth : lines;
    source_ = at.start_of(matrix_) + (rows.first + Own::row()) * matrix_.row_stride +
              i64{columns.first + Own::column()} * Own::kBytes;
    rows_left_ = rows.count - Own::row();
    columns_left_ = columns.count - Own::column();
  }

  /// Starts one of `parts` shares of the copies that fill the stage at this offset. After the last
  /// it moves on along the depth.
  __forceinline__ void fill(u32 stage, int part, int parts) {
    const u32 shared = tile::shared_address(tile::shared_memory());
    const int bytes =
        kSide.is_ragged ? tile::lesser(columns_left_, Own::kChunk) * Own::kBytes : kChunkBytes;
#pragma unroll
    for (int chunk = 0; chunk < Own::kCount; ++chunk) {
      if (chunk * parts / Own::kCount != part || !Own::has_any()) continue;
      const int row = chunk % Own::kPasses * Own::kPassRows;
      const u8* const source =
          source_ + row * matrix_.row_stride + chunk / Own::kPasses * matrix_.view_stride;
      tile::copy_async<kChunkBytes>(shared + Own::offset_of(stage + first_, chunk), source,
                                    row < rows_left_ && columns_left_ > 0 ? bytes : 0);
    }
    if (part + 1 < parts) return;
    source_ += kSide.along_depth ? kConfig.depth_bytes : kConfig.depth() * matrix_.row_stride;
    (kSide.along_depth ? columns_left_ : rows_left_) -= kConfig.depth();
  }

 private:
  const Matrix& matrix_;
  u32 first_;
  const u8* source_;
  i32 rows_left_, columns_left_;
};

}  // namespace treadle::matmul_sm80
