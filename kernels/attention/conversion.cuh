// A thread converts a patch of rows, and has all of its loads in flight at once.
#pragma once

#include "attention/conversion.h"
#include "attention/nvfp4.h"
#include "attention/values.cuh"
#include "pointwise/pack.cuh"
#include "tile/ptx/thread.cuh"

namespace treadle::attention {

template <ConversionConfig kConfig>
class RowConverter {
  using From = typename ScalarType<kConfig.from>::Type;
  using To = typename ScalarType<kConfig.to>::Type;
  using FromPack = pointwise::Pack<From, kPatchColumns>;
  using Values = float[kPatchColumns];

 public:
  __forceinline__ explicit RowConverter(const ConversionParameters& parameters) : p_(parameters) {}

  __forceinline__ void run() {
    const i32 tiles_in_head = tile::ceil_div(rows_.written, p_.tile_rows);
    const i32 patches = p_.tile_rows / kPatchRows * p_.patches_in_row.value;
    // The head runs on past the last, which spares a division of 64 bits.
    for (i32 head = p_.parts.remainder(tile::block_index()), down = 0;; head += p_.parts.value) {
      down += p_.heads.divide(head);
      head = p_.heads.remainder(head);
      if (down >= tiles_in_head) break;
      const float factor = p_.factor(sequence_, head);
      for (i32 patch = tile::thread_index(); patch < patches; patch += kConversionThreads) {
        convert_patch(head, down * p_.tile_rows + p_.patches_in_row.divide(patch) * kPatchRows,
                      p_.patches_in_row.remainder(patch) * kPatchColumns, factor);
      }
    }
    if (p_.amax != nullptr) raise_amax(p_.amax, amax_);
  }

 private:
  [[nodiscard]] __forceinline__ bool is_read(i32 row) const {
    return row >= rows_.first && row < rows_.end;
  }

  /// What does not exist reads as 0.
  [[nodiscard]] __forceinline__ FromPack load(i32 head, i32 row, i32 column) const {
    if (!is_read(row) || column >= p_.columns) return {};
    const From* const from = static_cast<const From*>(p_.from) + rows_.from_start +
                             p_.from_rows.offset(sequence_, head, row);
    if constexpr (kConfig.packed) return *reinterpret_cast<const FromPack*>(from + column);
    FromPack pack = {};
#pragma unroll
    for (int i = 0; i < kPatchColumns; ++i) {
      if (column + i >= p_.columns) continue;
      const auto* one = reinterpret_cast<const pointwise::Pack<From, 1>*>(
          from + (column + i) * p_.from_column_stride);
      pack.words[i / FromPack::kPerWord] |= u32{one->words[0]}
                                            << i % FromPack::kPerWord * 8 * sizeof(From);
    }
    return pack;
  }

  __forceinline__ void store(i32 head, i32 row, i32 column, const Values& values) const {
    const i64 start = rows_.to_start + p_.to_layout.offset(head, row);
    if constexpr (kConfig.packed) {
      using Pack = pointwise::Pack<To, kPatchColumns>;
      Pack::at(p_.to, start + column) = Pack::of(values);
    } else {
      using One = pointwise::Pack<To, 1>;
#pragma unroll
      for (int i = 0; i < kPatchColumns; ++i) {
        if (column + i < p_.columns)
          One::at(p_.to, start + (column + i) * p_.to_column_stride) = One::of(values + i);
      }
    }
  }

  __forceinline__ void convert_patch(i32 head, i32 top, i32 column, float factor) {
    if (top >= rows_.written) return;
    constexpr bool kRowBlocks = kConfig.transform == Transform::kScaleRowBlocks;
    constexpr bool kColumnBlocks = kConfig.transform == Transform::kScaleColumnBlocks;
    FromPack packs[kPatchRows];
    float row_factors[kPatchRows];
#pragma unroll
    for (int down = 0; down < kPatchRows; ++down) {
      packs[down] = load(head, top + down, column);
      row_factors[down] = factor;
      if (kColumnBlocks && is_read(top + down)) {
        row_factors[down] *= p_.block_scales.at(false, sequence_, head, top + down, column);
      }
    }
    Values column_factors;
#pragma unroll
    for (int i = 0; i < kPatchColumns; ++i) {
      const bool is_scaled = kRowBlocks && (kConfig.packed || column + i < p_.columns);
      column_factors[i] =
          is_scaled ? p_.block_scales.at(true, sequence_, head, top, column + i) : 1;
    }

#pragma unroll
    for (int down = 0; down < kPatchRows; ++down) {
      const i32 row = top + down;
      if (row < rows_.first || row >= rows_.written) continue;
      Values values;
      if (row < rows_.end) {
#pragma unroll
        for (int i = 0; i < kPatchColumns; ++i)
          values[i] = packs[down].value(i) * column_factors[i];
        transform(values, head, row, column);
        scale_and_measure(values, row_factors[down]);
      } else {
#pragma unroll
        for (float& value : values) value = p_.padding;
      }
      if constexpr (kConfig.to != Scalar::kNone) store(head, row, column, values);
    }
  }

  __forceinline__ void scale_and_measure(Values& values, float factor) {
    if (p_.amax != nullptr) {
      float top = 0;
#pragma unroll
      for (const float value : values) top = tile::maximum_or_nan(top, tile::absolute(value));
      amax_ = tile::maximum_or_nan(amax_, top * tile::absolute(factor));
    }
#pragma unroll
    for (float& value : values) value *= factor * scale_;
  }

  __forceinline__ void transform(Values& values, i32 head, i32 row, i32 column) const {
    if constexpr (kConfig.transform == Transform::kReciprocal) {
#pragma unroll
      for (float& value : values) value = value == 0 ? 0 : 1 / value;
    } else if constexpr (kConfig.transform == Transform::kRoundToNvfp4) {
      const FromPack rest_of_block = load(head, row, column ^ kPatchColumns);
      float top = 0;
#pragma unroll
      for (int i = 0; i < kPatchColumns; ++i) {
        top = tile::maximum(
            top, tile::maximum(tile::absolute(values[i]), tile::absolute(rest_of_block.value(i))));
      }
      const float scale = nvfp4_scale(top);
#pragma unroll
      for (float& value : values) value = round_to_e2m1(value / scale) * scale;
    }
  }

  const ConversionParameters& p_;
  const i32 sequence_ = p_.parts.divide(tile::block_index());
  const ConvertedRows rows_ = p_.rows_of(sequence_);
  const float scale_ = p_.scale != nullptr ? *p_.scale : 1;
  float amax_ = 0;
};

__forceinline__ void prepare_conversions(const PreparationParameters& parameters) {
  const i64 step = i64{tile::block_count()} * kConversionThreads;
  for (i64 item = i64{tile::block_index()} * kConversionThreads + tile::thread_index();
       item < parameters.item_count(); item += step) {
    parameters.prepare(item);
  }
}

}  // namespace treadle::attention
