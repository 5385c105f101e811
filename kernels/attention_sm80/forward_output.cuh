// Writes a strip's O and LSE straight from its registers, or leaves its rows for decode_merge.cuh.
#pragma once

#include "attention/score.cuh"
#include "attention_sm80/forward_job.cuh"

namespace treadle::attention {

/// Writes one of the thread's two rows in float32, as far as `size` columns.
template <int kColumns>
__forceinline__ void store_float_row(float* row, const tile::Accumulator<kColumns>& from, int half,
                                     float scale, int size) {
  const int own = tile::fragment_column();
#pragma unroll
  for (int column = 0; column < kColumns; column += 8) {
    const float* const pair = &from.values[column / 2 + 2 * half];
    tile::store_global_if(own + column < size, row + own + column, tile::bits_of(pair[0] * scale),
                          tile::bits_of(pair[1] * scale));
  }
}

/// `row` is where the warp's part of the columns starts.
template <WarpForwardConfig kConfig, class Element>
__forceinline__ void store_output_row(Element* row, int part,
                                      const tile::Accumulator<kConfig.part_size()>& output,
                                      int half, float scale, bool wanted) {
  constexpr int kLastSize = kConfig.v_size - (kConfig.parts() - 1) * kConfig.part_size();
  if constexpr (sizeof(Element) == 4) {
    store_float_row(row, output, half, scale,
                    wanted ? kConfig.v_size - part * kConfig.part_size() : 0);
  } else if (kLastSize == kConfig.part_size() || part == 0) {
    tile::store_scaled_row(row, output, half, {scale, scale}, wanted);
  } else {
    tile::Accumulator<kLastSize> narrower;
#pragma unroll
    for (int i = 0; i < narrower.kCount; ++i) narrower.values[i] = output.values[i];
    tile::store_scaled_row(row, narrower, half, {scale, scale}, wanted);
  }
}

/// `tile_row` is the strip's first in the tile. The whole warp calls it.
template <WarpForwardConfig kConfig>
__forceinline__ void write_strip(const WarpForwardParameters& parameters, int tile_row, int part,
                                 const Normaliser<kConfig.score>& softmax,
                                 const tile::Accumulator<kConfig.part_size()>& output) {
  using Shared = WarpForwardShared<kConfig>;
  const Job& job = Shared::job();
  const Sequence& sequence = job.sequence;
  const ScoreParameters& score = parameters.score;
  const ThreadRows rows(parameters.shares.group, job.first_row + tile_row);
  const int first_column = part * kConfig.part_size();
  const bool leads_row = part == 0 && tile::fragment_column() == 0;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int head = job.first_head + rows.head[half];
    const int token = rows.token[half];
    const bool is_real = token < sequence.q_length;
    if (kConfig.splits_keys && job.partial_rows != nullptr) {
      float* const row = job.partial_rows +
                         (tile_row + tile::fragment_row(half)) * partial_row_floats(kConfig.v_size);
      store_float_row(row + first_column, output, half, 1,
                      is_real ? kConfig.v_size - first_column : 0);
      tile::store_global_if(is_real && leads_row, row + kConfig.v_size,
                            tile::bits_of(softmax.peak[half]),
                            tile::bits_of(tile::quad_sum(softmax.sum[half])));
      continue;
    }

    RowResult result = softmax.finish(half);
    const bool has_sink = !kConfig.score.silu && score.sinks.data != nullptr;
    const float sink = has_sink ? head_value(score.sinks, 0, head) : minus_infinity();
    if (has_sink) result = with_sink(result, sink);
    result.normaliser *= output_scale<kConfig.score>(score, sequence.batch, job.first_head);
    if (!is_real) result = {0, minus_infinity()};
    store_output_row<kConfig>(static_cast<typename Shared::Element*>(parameters.output_data) +
                                  sequence.output_start +
                                  parameters.layout.output.offset(head, token) + first_column,
                              part, output, half, result.normaliser, token < sequence.output_rows);

    if constexpr (!kConfig.score.silu) {
      const i64 at = sequence.lse_start + parameters.layout.lse.offset(head, token);
      const bool has_lse = leads_row && token < sequence.lse_rows;
      if (has_lse) parameters.lse_data[at] = result.lse;
      // One of them may stand in for LSE, so they come after it.
      if (parameters.terms.max != nullptr || parameters.terms.sum != nullptr) {
        const RowTerms terms = softmax.terms(half == 1, sink);
        if (has_lse) (is_real ? terms : RowTerms::of_empty_row()).store(parameters.terms, at);
      }
    }
  }
}

}  // namespace treadle::attention
