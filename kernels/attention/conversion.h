// Copies the rows of a batch's sequences from one type to another, scaling and measuring them on
// the way. Shared by the host and the device.
#pragma once

#include "attention/backward_sequence.h"
#include "attention/cache_rows.h"
#include "attention/score_parameters.h"
#include "quantization/recipe.h"

namespace treadle::attention {

inline constexpr int kConversionThreads = 256;
/// What a thread takes at a time. Its rows share their block scales.
inline constexpr int kPatchRows = 4;
inline constexpr int kPatchColumns = 8;

enum class Transform : int {
  kNone,
  kScaleColumnBlocks,
  kScaleRowBlocks,
  kRoundToNvfp4,
  /// 0 stays 0.
  kReciprocal
};

struct ConversionConfig {
  /// `to` is kNone if the rows are only measured.
  Scalar from, to;
  Transform transform;
  /// Each row of a patch is one aligned access.
  bool packed;
};

struct BlockScaleRows {
  const tile::u8* data;
  /// Between scales, or between tiles.
  i64 batch_stride, head_stride, row_stride, column_stride;
  bool tiled;

  [[nodiscard]] float at(bool row_blocks, i32 batch, i32 head, u32 row, u32 column) const {
    const u32 across = row_blocks ? column : row;
    const u32 block = (row_blocks ? row : column) / 32;
    const i64 within = tiled ? row / 128 * row_stride + column / 128 * column_stride +
                                   quantization::swizzled_offset(across % 128, block % 4, 4)
                       : row_blocks ? block * row_stride + column * column_stride
                                    : row * row_stride + block * column_stride;
    return quantization::widen_e8m0(data[batch * batch_stride + head * head_stride + within]);
  }
};

/// One sequence's part of a conversion.
struct ConvertedRows {
  i64 from_start, to_start;
  /// Rows from `first` to `end` are read. Those from `end` to `written` get the padding.
  i32 first, end, written;
};

struct ConversionParameters {
  const void* from;
  void* to;
  RowLayout from_layout, to_layout;
  /// Follows the pages, if there are any.
  CacheRows from_rows;
  i64 from_column_stride, to_column_stride;
  /// Both count the rows of left padding.
  IndexArray lengths, firsts;
  i32 batch, extent, columns;
  tile::Divisor heads;
  /// Whether it writes the rows past each length, and the unused rows of a ragged buffer.
  bool pads, fills_unused_rows;
  float padding;

  BlockScaleRows block_scales;
  /// A value is multiplied by these, then measured, then multiplied by `scale`.
  float constant;
  Descale factors[3];
  const float* scale;
  /// The bits of a float, which only rises.
  u32* amax;

  /// A tile is `tile_rows` rows of one head. `parts` blocks of threads share a sequence's tiles.
  tile::Divisor patches_in_row, parts;
  i32 tile_rows;

  [[nodiscard]] i32 sequence_count() const { return batch + (fills_unused_rows ? 2 : 0); }

  [[nodiscard]] float factor(i32 sequence, i32 head) const {
    if (sequence >= batch) return 1;
    float product = constant;
    for (const Descale& each : factors) product *= each.at(sequence, head);
    return product;
  }

  [[nodiscard]] ConvertedRows rows_of(i32 sequence) const {
    ConvertedRows rows = {};
    if (sequence >= batch) {
      describe_margin(to_layout, batch, sequence == batch, rows.to_start, rows.written);
      return rows;
    }
    const i32 length = lengths.data != nullptr ? static_cast<i32>(lengths.at(sequence)) : extent;
    rows.from_start = from_layout.start(sequence);
    rows.to_start = to_layout.start(sequence);
    rows.end = to_layout.fit(rows.to_start, from_layout.fit(rows.from_start, length));
    rows.written =
        pads ? rows_to_write(to_layout, fills_unused_rows, sequence, length, extent) : rows.end;
    if (firsts.data != nullptr) {
      rows.first = static_cast<i32>(tile::clamp<i64>(firsts.at(sequence), 0, rows.end));
    }
    return rows;
  }
};

/// What comes before the conversions. Any of its results may be null.
struct PreparationParameters {
  BackwardLayout layout;
  bool is_backward;
  /// As the attention engines would find them, since a copy need not keep the offsets.
  i32 *q_lengths, *kv_lengths;
  /// (batch, `k_heads`): the products of the two descales.
  float* score_descales;
  Descale q_descale, k_descale;
  i32 k_heads;
  /// These are cleared.
  u32* amaxes[4];

  [[nodiscard]] i64 item_count() const {
    return tile::greater(i64{layout.forward.batch} * k_heads, i64{1});
  }

  void prepare(i64 item) const {
    for (u32* amax : amaxes) {
      if (item == 0 && amax != nullptr) *amax = 0;
    }
    const auto batch = static_cast<i32>(item / k_heads);
    const auto head = static_cast<i32>(item % k_heads);
    if (batch >= layout.forward.batch) return;
    if (score_descales != nullptr)
      score_descales[item] = q_descale.at(batch, head) * k_descale.at(batch, head);
    if (head > 0) return;
    const Sequence sequence = is_backward ? describe_backward_sequence(layout, batch).forward
                                          : describe_sequence(layout.forward, batch);
    if (q_lengths != nullptr) q_lengths[batch] = sequence.q_length;
    if (kv_lengths != nullptr) kv_lengths[batch] = sequence.kv_first + sequence.kv_length;
  }
};

}  // namespace treadle::attention
