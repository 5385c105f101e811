// Runs ahead of forward.cuh. It clears the largest magnitudes, which that kernel only raises, and
// may copy V with each panel transposed, one to a block.
#pragma once

#include "attention_fp8/parameters.h"
#include "attention_fp8/squares.cuh"
#include "tile/ptx/copy.cuh"

namespace treadle::attention {

__forceinline__ void prepare_float8(const PrepareParameters& parameters) {
  const int thread = tile::thread_index();
  if (tile::block_index() == 0 && thread == 0) {
    if (parameters.output_amax != nullptr) *parameters.output_amax = 0;
    if (parameters.weights_amax != nullptr) *parameters.weights_amax = 0;
  }
  if (parameters.copy == nullptr) return;

  constexpr int kSide = kFloat8KeyBlock;
  constexpr int kRowsAtOnce = kPrepareThreads / 8;
  const int block = tile::block_index() / parameters.panels;
  const int unit = block / parameters.key_blocks;
  const int first_key = block % parameters.key_blocks * kSide;
  const int column = tile::block_index() % parameters.panels * kSide + thread % 8 * 16;
  const char* const from = parameters.v + unit / parameters.heads * parameters.batch_stride +
                           unit % parameters.heads * parameters.head_stride + column;
  const tile::SharedTile<tile::u16, kSide, kSide / 2> panel = {
      tile::shared_address(tile::shared_memory())};
#pragma unroll
  for (int first = 0; first < kSide; first += kRowsAtOnce) {
    const int row = first + thread / 8;
    tile::copy_async_or_zeros(panel.chunk(row, thread % 8 * 8),
                              from + (first_key + row) * parameters.row_stride,
                              first_key + row < parameters.keys);
  }
  tile::copy_commit();
  tile::copy_wait<0>();
  tile::sync_block();
  Squares<1>(tile::warp_index()).transpose(panel.address);
  tile::sync_block();

  using Chunk = tile::Floats<4>;
#pragma unroll
  for (int first = 0; first < kSide; first += kRowsAtOnce) {
    const int row = first + thread / 8;
    char* const to = parameters.copy + (i64{block} * kSide + row) * parameters.panels * kSide;
    *reinterpret_cast<Chunk*>(to + column) =
        tile::shared_object<Chunk>(panel.chunk(row, thread % 8 * 8));
  }
}

}  // namespace treadle::attention
