// The part of a backward tile's description that no pipeline changes.
#pragma once

#include "attention/backward_shared.cuh"
#include "attention/tile_source.cuh"

namespace treadle::attention {

/// To the head that query head `head` uses, in a tensor that is K or V if `is_key`.
__forceinline__ i64 head_offset(const TensorRows& rows, bool is_key, u32 head, u32 heads_per_key) {
  return (is_key ? head / heads_per_key : head) * rows.head_stride;
}

/// Where the streamed tensors, the statistics and the gradients lie.
template <bool kByKeys>
__forceinline__ void describe_places(const BackwardParameters& p,
                                     const NextTile<PassSequence>& next, BackwardWork& work) {
  const PassSequence& sequence = next.sequence;
  const int head = next.unit * p.unit_heads;
  work.batch = sequence.batch;
  work.first_head = head;
  work.first_rows = sequence.first_rows;
  work.second_rows = sequence.second_rows;
  work.streamed_qk_start =
      sequence.streamed_qk_start + head_offset(p.streamed_qk, !kByKeys, head, p.heads_per_k);
  work.streamed_v_start =
      sequence.streamed_v_start + head_offset(p.streamed_v, !kByKeys, head, p.heads_per_v);
  work.first_start = sequence.first_start + head_offset(p.first.rows, kByKeys, head, p.heads_per_k);
  work.statistics_start = head * p.statistics.rows + sequence.query_row;
  if constexpr (kByKeys) {
    work.second_start =
        sequence.second_start + head_offset(p.second.rows, true, head, p.heads_per_v);
    work.part_row = next.unit * p.key_rows + sequence.key_row;
  }
}

}  // namespace treadle::attention
