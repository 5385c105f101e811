// Where each sequence's gradients lie. The backward pass's part of sequence.h.
#pragma once

#include "attention/sequence.h"

namespace treadle::attention {

struct BackwardLayout {
  /// O and LSE are read, not written.
  BatchLayout forward;
  RowLayout output_gradient, lse_gradient, q_gradient, k_gradient, v_gradient;
  bool fill_unused_rows;

  [[nodiscard]] i32 sequence_count() const { return forward.batch + (fill_unused_rows ? 2 : 0); }
};

/// The rows of a gradient that a sequence writes. Those past its length get 0.
struct WrittenRows {
  i64 start;
  i32 rows;
};

struct BackwardSequence {
  /// Its `q_length` fits every tensor that is read by query.
  Sequence forward;
  i64 output_gradient_start, lse_gradient_start;
  WrittenRows q_gradient, k_gradient, v_gradient;
};

inline WrittenRows written_rows(const BackwardLayout& layout, const RowLayout& gradient, i32 index,
                                i32 length, i32 extent) {
  const i32 batch = layout.forward.batch;
  WrittenRows written = {};
  if (index >= batch) {
    describe_margin(gradient, batch, index == batch, written.start, written.rows);
    return written;
  }
  return {gradient.start(index),
          rows_to_write(gradient, layout.fill_unused_rows, index, length, extent)};
}

/// `index` is below `layout.sequence_count()`.
inline BackwardSequence describe_backward_sequence(const BackwardLayout& layout, i32 index) {
  const BatchLayout& forward = layout.forward;
  BackwardSequence s = {};
  i32& q_length = s.forward.q_length;
  if (index < forward.batch) {
    s.forward = describe_sequence(forward, index);
    s.output_gradient_start = layout.output_gradient.start(index);
    s.lse_gradient_start = layout.lse_gradient.start(index);
    q_length = tile::lesser(q_length, tile::lesser(s.forward.output_rows, s.forward.lse_rows));
    q_length = layout.output_gradient.fit(s.output_gradient_start, q_length);
    q_length = layout.lse_gradient.fit(s.lse_gradient_start, q_length);
  }
  const i32 kv_length = s.forward.kv_length;
  s.q_gradient = written_rows(layout, layout.q_gradient, index, q_length, forward.q_extent);
  s.k_gradient = written_rows(layout, layout.k_gradient, index, kv_length, forward.kv_extent);
  s.v_gradient = written_rows(layout, layout.v_gradient, index, kv_length, forward.kv_extent);
  return s;
}

}  // namespace treadle::attention
