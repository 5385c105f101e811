// Quantises one result of the epilogue, in blocks along a row. The four lanes of a quad hold a row.
#pragma once

#include "matmul/tiles.cuh"
#include "quantization/patch.cuh"
#include "tile/warp.cuh"

namespace treadle::matmul {

template <Config kConfig>
class Quantizer {
  static constexpr Quantization kForm = kConfig.quantization;
  static constexpr bool kIsNibble = kForm.recipe.top == 6;
  using Values = tile::Accumulator<kConfig.right().span()>;

 public:
  /// Columns that are encoded together.
  static constexpr int kGroup = tile::greater(kForm.block, 32);

  __forceinline__ void set(int index, float value) { values_.values[index] = value; }

  /// The group from `first`, of the warp's rows from `first_row`.
  template <class Tile>
  __forceinline__ void encode(const QuantizedResult& to, const Tile& at, i32 first_row, int first) {
    const i32 row = first_row + tile::fragment_row(0);
#pragma unroll
    for (int block = first; block < first + kGroup; block += kForm.block) {
#pragma unroll
      for (int half = 0; half < 2; ++half) scale_block(to, at, row + 8 * half, half, block);
    }
#pragma unroll
    for (int run = first; run < first + kGroup; run += 32) store_run(to, at, row, run);
  }

 private:
  template <class Tile>
  __forceinline__ void scale_block(const QuantizedResult& to, const Tile& at, i32 row, int half,
                                   int first) {
    using quantization::ScaleType;
    float* const own = values_.values + first / 2;
    float most = to.amax_floor;
#pragma unroll
    for (int i = 0; i < kForm.block / 4; ++i) {
      // The columns end with a whole eight.
      if (i / 2 * 8 >= at.column_end - at.column - first) continue;
      most = tile::maximum_or_nan(most, tile::absolute(own[Values::index(half, i)]));
    }
    most = tile::maximum_or_nan(most, tile::shuffle_xor(most, 1));
    most = tile::maximum_or_nan(most, tile::shuffle_xor(most, 2));
    const bool has_global =
        kForm.recipe.scale_type == ScaleType::kE4M3 && to.global_scale != nullptr;
    const quantization::Scale scale = scale_for(
        kForm.recipe, most, has_global ? to.global_scale[at.start_in(to.global_strides)] : 1);
#pragma unroll
    for (int i = 0; i < kForm.block / 4; ++i) own[Values::index(half, i)] *= scale.multiplier;

    const i32 column = at.column + first;
    if (tile::thread_index() % 4 != 0 || row >= at.row_end || column >= at.column_end) return;
    const i64 offset = at.start_in(to.scales.batch_strides) +
                       to.scales.offset(row, static_cast<u32>(column) / kForm.block,
                                        kForm.is_swizzled ? quantization::Swizzle::kLines
                                                          : quantization::Swizzle::kNone);
    if constexpr (kForm.recipe.scale_type == ScaleType::kFloat32) {
      static_cast<u32*>(to.scales.data)[offset] = scale.bits;
    } else {
      static_cast<tile::u8*>(to.scales.data)[offset] = static_cast<tile::u8>(scale.bits);
    }
  }

  static __forceinline__ u32 codes_of(const float* pair) {
    if constexpr (kIsNibble) {
      return quantization::narrow_e2m1(pair[0]) | quantization::narrow_e2m1(pair[1]) << 4;
    } else if constexpr (kForm.recipe.top == 448) {
      return tile::pack_float8<tile::Float8E4M3>(pair[0], pair[1]);
    } else {
      return tile::pack_float8<tile::Float8E5M2>(pair[0], pair[1]);
    }
  }

  /// Each lane stores 8 neighbouring columns of both its rows.
  template <class Tile>
  __forceinline__ void store_run(const QuantizedResult& to, const Tile& at, i32 row,
                                 int first) const {
    u32 words[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float* const four = values_.values + first / 2 + 4 * i;
      words[i] = codes_of(four) | codes_of(four + 2) << 16;
    }
    tile::transpose_in_quad(words);
    const i32 column = at.column + first + tile::thread_index() % 4 * 8;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const u32 low = tile::pick_bytes(words[0], words[1], half == 0 ? 0x5410 : 0x7632);
      const u32 high = tile::pick_bytes(words[2], words[3], half == 0 ? 0x5410 : 0x7632);
      const i64 offset =
          at.start_in(to.values.batch_strides) + (row + 8 * half) * to.values.line_stride + column;
      const bool exists = row + 8 * half < at.row_end && column < at.column_end;
      if constexpr (kIsNibble) {
        if (exists)
          static_cast<u32*>(to.values.data)[offset / 8] = tile::pick_bytes(low, high, 0x6420);
      } else {
        tile::store_global_if(exists, static_cast<tile::u8*>(to.values.data) + offset, low, high);
      }
    }
  }

  Values values_;
};

}  // namespace treadle::matmul
