// Writes a warp's O and LSE straight from its registers, or leaves its rows for decode_merge.cuh.
#pragma once

#include "attention/score.cuh"
#include "attention_sm80/forward_job.cuh"
#include "tile/warp.cuh"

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

/// A thread has two rows in each strip, 8 apart, and so do the other lanes of its quad. Each lane
/// does for one of those rows what is the same in all columns.
template <WarpForwardConfig kConfig>
class RowWriter {
  using Shared = WarpForwardShared<kConfig>;
  using Element = typename Shared::Element;
  using Softmaxes = Normaliser<kConfig.score>[kConfig.strips];
  using Outputs = tile::Accumulator<kConfig.part_size()>[kConfig.strips];
  static constexpr int kRows = 2 * kConfig.strips;
  static_assert(kRows <= 4);

 public:
  /// `tile_row` is the warp's first in the tile.
  __forceinline__ RowWriter(const WarpForwardParameters& parameters, int tile_row, int part)
      : parameters_(parameters),
        part_(part),
        own_(tile::lane_index() & (kRows - 1)),
        first_row_(tile_row + tile::fragment_row(0)) {}

  /// The whole warp calls it.
  __forceinline__ void write(const Softmaxes& softmax, const Outputs& output) const {
    if constexpr (kConfig.splits_keys) {
      if (Shared::job().partial_rows != nullptr) return write_unfinished(softmax, output);
    }
    const Job& job = Shared::job();
    const Sequence& sequence = job.sequence;
    const ScoreParameters& score = parameters_.score;
    const int own_row = job.first_row + first_row_ + 8 * own_;
    const int head = job.first_head + parameters_.shares.group.remainder(own_row);
    const int token = parameters_.shares.group.divide(own_row);
    const bool is_real = token < sequence.q_length;

    const float peak = of_own_row([&](int row) { return softmax[row / 2].peak[row % 2]; }) *
                       (kConfig.score.natural() ? 1 : kLn2);
    const float total =
        of_own_row([&](int row) { return tile::quad_sum(softmax[row / 2].sum[row % 2]); });
    RowResult result = {total == 0 ? 0 : tile::fast_reciprocal(total),
                        peak + tile::fast_log2(total) * kLn2};
    if constexpr (kConfig.score.silu) result = SiluWeights::finish(0);
    const bool has_sink = !kConfig.score.silu && score.sinks.data != nullptr;
    const float sink = has_sink ? head_value(score.sinks, 0, head) : minus_infinity();
    if (has_sink) result = with_sink(result, sink);
    result.normaliser *= output_scale<kConfig.score>(score, sequence.batch, job.first_head);
    if (!is_real) result = {0, minus_infinity()};

    if constexpr (!kConfig.score.silu) {
      const i64 at = sequence.lse_start + parameters_.layout.lse.offset(head, token);
      const bool has_lse =
          part_ == 0 && tile::lane_index() % 4 < kRows && token < sequence.lse_rows;
      if (has_lse) parameters_.lse_data[at] = result.lse;
      // One of them may stand in for LSE, so they come after it.
      if (parameters_.terms.max != nullptr || parameters_.terms.sum != nullptr) {
        const RowTerms terms = RowTerms::of(peak, total, sink);
        if (has_lse) (is_real ? terms : RowTerms::of_empty_row()).store(parameters_.terms, at);
      }
    }

    const Element* const own_start = static_cast<Element*>(parameters_.output_data) +
                                     sequence.output_start + first_column() +
                                     parameters_.layout.output.offset(head, token);
    const u32 wanted = tile::ballot(token < sequence.output_rows);
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      const int lane = (tile::lane_index() & ~3) + row;
      const void* const start = tile::shuffle_pointer(own_start, lane);
      store_output_row<kConfig>(static_cast<Element*>(const_cast<void*>(start)), part_,
                                output[row / 2], row % 2, tile::shuffle(result.normaliser, lane),
                                (wanted >> lane & 1) != 0);
    }
  }

 private:
  [[nodiscard]] __forceinline__ int first_column() const { return part_ * kConfig.part_size(); }

  /// Every lane evaluates `of_row` for every row, so it may shuffle.
  template <class OfRow>
  [[nodiscard]] __forceinline__ float of_own_row(OfRow of_row) const {
    float own = of_row(0);
#pragma unroll
    for (int row = 1; row < kRows; ++row) {
      const float other = of_row(row);
      if (row == own_) own = other;
    }
    return own;
  }

  __forceinline__ void write_unfinished(const Softmaxes& softmax, const Outputs& output) const {
    const Job& job = Shared::job();
    const int real_rows = job.sequence.q_length * parameters_.shares.group.value - job.first_row;
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      const int tile_row = first_row_ + 8 * row;
      const bool is_real = tile_row < real_rows;
      float* const to = job.partial_rows + tile_row * partial_row_floats(kConfig.v_size);
      store_float_row(to + first_column(), output[row / 2], row % 2, 1,
                      is_real ? kConfig.v_size - first_column() : 0);
      tile::store_global_if(is_real && part_ == 0, to + kConfig.v_size + tile::fragment_column(),
                            tile::bits_of(softmax[row / 2].peak[row % 2]),
                            tile::bits_of(tile::quad_sum(softmax[row / 2].sum[row % 2])));
    }
  }

  const WarpForwardParameters& parameters_;
  /// Which columns of O the warp has, the row that the lane stands for, and the thread's first.
  const int part_, own_, first_row_;
};

}  // namespace treadle::attention
