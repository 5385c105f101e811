// Attention forward for many heads of few keys, where a wgmma's tiles would be mostly padding.
//
// A block keeps all of one head's K and V in shared memory. After one barrier each warp works
// alone, on one strip of queries after another. Many small blocks on an SM hide each other's loads.
#pragma once

#include "attention/mask.cuh"
#include "attention_short/sequences.cuh"
#include "attention_short/strip.cuh"

namespace treadle::attention {

template <ShortConfig kConfig>
class ShortForwardWarp {
  using Element = typename ScalarType<kConfig.score.element>::Type;
  using QkStrip = Strip<Element, kConfig.qk_size>;
  using VStrip = Strip<Element, kConfig.v_size>;
  /// Strips of keys in a full step. More would cost registers, and so blocks.
  static constexpr int kStepStrips = 2;

 public:
  __forceinline__ ShortForwardWarp(const ShortForwardParameters& parameters, int unit)
      : p_(parameters),
        sequence_(tile::shared_object<Sequence>(shared_at(p_.at.sequence))),
        visibility_(
            Visibility::of(p_.band, uniform(sequence_.q_length), uniform(sequence_.kv_length))),
        first_head_(unit * p_.group.value) {}

  /// Rows count through each token's heads. The warps take strips in turn.
  __forceinline__ void run() {
    const int stride = kStripRows * p_.warps;
    int row = kStripRows * warp_;
    send_queries(row);
    send_keys();
    tile::copy_commit();
    tile::copy_wait<0>();
    tile::sync_block();
    const int rows = uniform(sequence_.rows()) * p_.group.value;
#pragma unroll 1
    for (; row < rows; row += stride) {
      attend(row);
      tile::sync_warp();
      if (row + stride < rows) send_queries(row + stride);
      tile::copy_commit();
      write({p_.group, row});
      tile::copy_wait<0>();
      tile::sync_warp();
    }
  }

 private:
  [[nodiscard]] __forceinline__ QkStrip own_queries() const {
    return QkStrip{shared_at(p_.at.q)}[warp_];
  }
  static __forceinline__ QkStrip keys(int strip) { return QkStrip{shared_at(0)}[strip]; }
  [[nodiscard]] __forceinline__ VStrip values(int strip) const {
    return VStrip{shared_at(p_.at.v)}[strip];
  }

  __forceinline__ void send_queries(int first_row) const {
    const RowLayout& layout = p_.layout.q;
    if (p_.group.value == 1) {
      return copy_strip<kConfig.qk_size>(own_queries(), p_.q, sequence_.q_start, layout,
                                         first_head_, first_row, visibility_.rows);
    }
    const Element* const first =
        static_cast<const Element*>(p_.q) + sequence_.q_start + layout.offset(first_head_, 0);
    copy_strip<kConfig.qk_size>(own_queries(), visibility_.rows * p_.group.value - first_row,
                                [&](int row) {
                                  return first + layout.offset(p_.group.remainder(first_row + row),
                                                               p_.group.divide(first_row + row));
                                });
  }

  __forceinline__ void send_keys() const {
    const int end = visibility_.columns;
#pragma unroll 1
    for (int strip = warp_; strip * kStripRows < end; strip += p_.warps) {
      copy_strip<kConfig.qk_size>(keys(strip), p_.k, sequence_.k_start, p_.layout.k,
                                  p_.heads_per_k.divide(first_head_), strip * kStripRows, end);
      copy_strip<kConfig.v_size>(values(strip), p_.v, sequence_.v_start, p_.layout.v,
                                 p_.heads_per_v.divide(first_head_), strip * kStripRows, end);
    }
  }

  __forceinline__ void attend(int first_row) {
    const int first_token = p_.group.divide(first_row);
    const int tokens = p_.group.divide(first_row + kStripRows - 1) - first_token + 1;
    const ColumnRange seen = visibility_.any(p_.band, first_token, tokens);
    unmasked_ = visibility_.all(p_.band, first_token, tokens);
    softmax_ = {};
    output_[0] = {};
    if (seen.begin < seen.end) {
      const ThreadRows rows(p_.group, first_row);
#pragma unroll
      for (int half = 0; kConfig.score.dropout && half < 2; ++half)
        dropout_[half] = dropout_row_of(p_.score, sequence_.batch, first_head_, rows, half);
      policy_.move_to(p_.score, visibility_, sequence_.batch, first_head_, rows);
      int strip = seen.begin / kStripRows;
      const int end = tile::ceil_div(seen.end, kStripRows);
#pragma unroll 1
      for (; strip + kStepStrips <= end; strip += kStepStrips) step<kStepStrips>(strip, first_row);
      if (strip < end) step<1>(strip, first_row);
    }
  }

  template <int kStrips>
  __forceinline__ void step(int first_strip, int first_row) {
    constexpr int kWidth = kStrips * kStripRows;
    const int key = first_strip * kStripRows;
    tile::Accumulator<kStepStrips * kStripRows> scores;
    HeldStrips<1, tile::ceil_div(kConfig.qk_size, 16)> queries;
    queries.take(SharedStrips(own_queries(), 0));
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      const auto products = dot_products(queries, keys(first_strip + strip));
#pragma unroll
      for (int i = 0; i < 8; ++i) scores.values[8 * strip + i] = products.values[i];
    }
    policy_.template cap<kWidth>(scores, p_.score);
    policy_.template add_terms<kWidth>(scores, p_.score, visibility_, key);
    if (key < unmasked_.begin || key + kWidth > unmasked_.end) {
      RunMask<kWidth>::template of_band<false>(p_.band, visibility_, {p_.group, first_row}, key)
          .apply(scores, minus_infinity());
    }

    float rescale[2];
    softmax_.template raise_peak<kWidth>(scores, p_.score.to_log2, rescale);
    softmax_.template exponentiate<kWidth, 0, kWidth / 2>(scores, p_.score.to_log2);
    if constexpr (kConfig.score.dropout) drop_weights<kWidth>(scores, dropout_, p_.score, key);
#pragma unroll
    for (int i = 0; i < output_[0].kCount; ++i) output_[0].values[i] *= rescale[i / 2 % 2];
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      tile::Accumulator<kStripRows> weights[1];
#pragma unroll
      for (int i = 0; i < 8; ++i) weights[0].values[i] = scores.values[8 * strip + i];
      add_weighted_rows(output_, weights, values(first_strip + strip));
    }
  }

  __forceinline__ void write(const ThreadRows& rows) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int head = first_head_ + rows.head[half];
      const int token = rows.token[half];
      RowResult result = softmax_.finish(half);
      if (p_.score.sinks.data != nullptr)
        result = with_sink(result, head_value(p_.score.sinks, 0, head));
      if (token >= visibility_.rows) result = {0, minus_infinity()};
      if (token < sequence_.lse_rows && tile::fragment_column() == 0)
        p_.lse[sequence_.lse_start + p_.layout.lse.offset(head, token)] = result.lse;
      const float scale = result.normaliser * output_scale<kConfig.score>(p_.score, 0, 0);
      tile::store_scaled_row(static_cast<Element*>(p_.output) + sequence_.output_start +
                                 p_.layout.output.offset(head, token),
                             output_[0], half, {scale, scale}, token < sequence_.output_rows);
    }
  }

  const ShortForwardParameters& p_;
  const Sequence& sequence_;
  const Visibility visibility_;
  const int first_head_;
  const int warp_ = tile::warp_index();

  ColumnRange unmasked_;
  ScorePolicy<kConfig.score, kStepStrips * kStripRows, 64> policy_;
  DropoutRow dropout_[2];
  Softmax<kConfig.score.natural()> softmax_;
  tile::Accumulator<kConfig.v_size> output_[1];
};

template <ShortConfig kConfig>
__forceinline__ void short_forward(const ShortForwardParameters& p) {
  const int unit = tile::block_index();
  share_sequence(p, p.units.divide(unit));
  ShortForwardWarp<kConfig>(p, p.units.remainder(unit)).run();
}

}  // namespace treadle::attention
