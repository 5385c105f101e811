// The whole backward pass of a short sequence in one block, so each tensor is read only once.
//
// A warp has a strip of keys, and sums its dK and dV. Queries come in chunks of one strip to a
// warp. A chunk takes three steps, with a barrier after each:
//
//   1. Each warp copies in its queries, and finds their statistics.
//   2. Each meets its keys with all the queries, and leaves dS in shared memory.
//   3. Each multiplies its queries' dS by K, which completes their dQ.
#pragma once

#include "attention/bias_sums.cuh"
#include "attention/mask.cuh"
#include "attention_short/sequences.cuh"
#include "attention_short/strip.cuh"

namespace treadle::attention {

template <ShortConfig kConfig>
class ShortBackwardWarp {
  using Element = typename ScalarType<kConfig.score.element>::Type;
  using QkStrip = Strip<Element, kConfig.qk_size>;
  using VStrip = Strip<Element, kConfig.v_size>;
  using Scores = tile::Accumulator<kStripRows>;
  using Operand = tile::RegisterTile<Element, kStripRows>;

 public:
  __forceinline__ ShortBackwardWarp(const ShortBackwardParameters& parameters, int unit)
      : p_(parameters),
        whole_(tile::shared_object<BackwardSequence>(shared_at(p_.at.sequence))),
        visibility_(Visibility::of(
            p_.band, uniform(tile::lesser(whole_.forward.kv_length, whole_.k_gradient.rows)),
            uniform(tile::lesser(whole_.forward.q_length, whole_.q_gradient.rows)))),
        unit_(unit) {}

  __forceinline__ void run() {
    const BatchLayout& layout = p_.layout.forward;
    copy_strip<kConfig.qk_size>(keys(warp_), p_.k, whole_.forward.k_start, layout.k, unit_,
                                own_row(), visibility_.rows);
    copy_strip<kConfig.v_size>(own_values(), p_.v, whole_.forward.v_start, layout.v, unit_,
                               own_row(), visibility_.rows);
    tile::copy_commit();
#pragma unroll 1
    for (int head = unit_ * p_.group; head < (unit_ + 1) * p_.group; ++head) {
#pragma unroll 1
      for (int first = 0; first < uniform(whole_.q_gradient.rows); first += chunk_rows()) {
        take_queries(head, first + own_row());
        tile::sync_block();
        if (own_row() < visibility_.rows) meet_queries(head, first);
        tile::sync_block();
        write_query_gradient(head, first + own_row());
        tile::sync_block();
      }
    }
    tile::copy_wait<0>();
    write_by_keys(p_.k_gradient, p_.layout.k_gradient, whole_.k_gradient, k_gradient_[0], p_.scale);
    write_by_keys(p_.v_gradient, p_.layout.v_gradient, whole_.v_gradient, v_gradient_[0],
                  output_scale<kConfig.score>(p_.score, 0, 0));
  }

 private:
  [[nodiscard]] __forceinline__ int own_row() const { return warp_ * kStripRows; }
  [[nodiscard]] __forceinline__ int chunk_rows() const { return p_.warps * kStripRows; }

  static __forceinline__ QkStrip keys(int strip) { return QkStrip{shared_at(0)}[strip]; }
  [[nodiscard]] __forceinline__ VStrip own_values() const {
    return VStrip{shared_at(p_.at.v)}[warp_];
  }
  [[nodiscard]] __forceinline__ QkStrip queries(int strip) const {
    return QkStrip{shared_at(p_.at.q)}[strip];
  }
  [[nodiscard]] __forceinline__ VStrip output_gradients(int strip) const {
    return VStrip{shared_at(p_.at.output_gradient)}[strip];
  }
  [[nodiscard]] __forceinline__ u32 scratch(int warp) const {
    return shared_at(p_.at.scratch) + warp * p_.at.scratch_stride;
  }
  /// What this lane names to ldmatrix or stmatrix, for one strip by the other of dS.
  [[nodiscard]] __forceinline__ u32 score_gradients(int key_strip, int query_strip) const {
    using Tile = Strip<Element, kMostShortWarps * kStripRows>;
    return Tile::right_of(Tile{scratch(0)}.matrix_row(0), query_strip * kStripRows) +
           key_strip * p_.at.scratch_stride;
  }
  [[nodiscard]] __forceinline__ ShortQuery& query(int row) const {
    return tile::shared_object<ShortQuery>(shared_at(p_.at.queries) + row * sizeof(ShortQuery));
  }

  /// Delta is the diagonal of dO O^T, and the lane that gets a row's writes all its statistics.
  __forceinline__ void take_queries(int head, int first) const {
    const Sequence& s = whole_.forward;
    const BatchLayout& layout = p_.layout.forward;
    const int end = visibility_.columns;
    const VStrip output = {scratch(warp_)};
    copy_strip<kConfig.qk_size>(queries(warp_), p_.q, s.q_start, layout.q, head, first, end);
    copy_strip<kConfig.v_size>(output_gradients(warp_), p_.output_gradient,
                               whole_.output_gradient_start, p_.layout.output_gradient, head, first,
                               end);
    copy_strip<kConfig.v_size>(output, p_.output, s.output_start, layout.output, head, first, end);
    tile::copy_commit();

    // Of a quad's lanes, the two that could hold its rows' diagonal take one row each.
    const int lane = tile::lane_index();
    const int half = lane % 2;
    const int token = first + tile::fragment_row(half);
    ShortQuery own = {{minus_infinity(), 0}, {}};
    if (token < end) {
      own.statistics.lse = p_.lse[s.lse_start + layout.lse.offset(head, token)];
      if (p_.lse_gradient != nullptr) {
        own.statistics.delta = -p_.lse_gradient[whole_.lse_gradient_start +
                                                p_.layout.lse_gradient.offset(head, token)];
      }
    }
    if constexpr (kConfig.score.dropout) {
      const DropoutParameters& dropout = p_.score.dropout;
      own.dropout = dropout_row(dropout.seed.at(0), dropout.offset.at(0),
                                static_cast<u32>(s.batch) * p_.score.heads + head, token);
    }
    tile::copy_wait<0>();
    tile::sync_warp();

    const Scores products = dot_products(SharedStrips(output_gradients(warp_), 0), output);
    const bool is_odd = lane / 4 % 2 == 1;
    const int holder = lane / 4 * 4 + lane / 8;
    const float upper = tile::shuffle(is_odd ? products.values[1] : products.values[0], holder);
    const float lower = tile::shuffle(is_odd ? products.values[7] : products.values[6], holder);
    own.statistics.delta += half == 0 ? upper : lower;
    if (tile::absolute(own.statistics.lse) == -minus_infinity()) {
      own.statistics = {-minus_infinity(), 0};
    } else if (!kConfig.score.natural()) {
      own.statistics.lse *= kLog2E;
    }
    if (lane % 4 < 2) query(own_row() + tile::fragment_row(half)) = own;
  }

  __forceinline__ void meet_queries(int head, int first) {
    policy_.move_to(p_.score, visibility_, whole_.forward.batch, head, {0, own_row()});
    ColumnRange unmasked = visibility_.all(p_.band, own_row(), kStripRows);
    if (own_row() + kStripRows > visibility_.rows) unmasked.end = 0;
    const SharedStrips own_keys(keys(warp_), 0);
    const SharedStrips values(own_values(), 0);
    const int end = tile::lesser(first + chunk_rows(), visibility_.columns);
#pragma unroll 1
    for (int strip = 0, column = first; column < end; ++strip, column += kStripRows) {
      Scores weights[1] = {dot_products(own_keys, queries(strip))};
      Scores gradients = dot_products(values, output_gradients(strip));
      const ThreadRows rows(0, own_row());
      policy_.template cap<kStripRows>(weights[0], p_.score);
      const Scores capped = weights[0];
      policy_.add_terms_by_keys(weights[0], p_.score, visibility_, column, rows);
      if (column < unmasked.begin || column + kStripRows > unmasked.end) {
        RunMask<kStripRows>::of_band<true>(p_.band, visibility_, rows, column)
            .apply(weights[0], minus_infinity());
      }
      differentiate(weights[0], gradients, rows, strip);
      if constexpr (kConfig.bias_gradient) {
        const int batch = whole_.forward.batch;
        if (p_.bias_sums.mode == BiasSums::Mode::kDirect) {
          store_bias_gradient_by_keys<kConfig.score.bias>(p_.bias_sums, visibility_, batch, head,
                                                          rows, column, gradients);
        } else {
          add_to_bias_sums_by_keys(p_.bias_sums, visibility_, batch, head, rows, column, gradients);
        }
      }
#pragma unroll
      for (int i = 0; kConfig.score.softcap && i < Scores::kCount; ++i)
        gradients.values[i] *= 1 - capped.values[i] * capped.values[i];

      Operand rounded[1];
      tile::convert<kStripRows>(rounded[0], gradients);
      tile::store_matrices(score_gradients(warp_, strip), rounded[0].values);
      add_weighted_rows(v_gradient_, weights, output_gradients(strip));
      add_weighted_rows(k_gradient_, rounded, queries(strip));
    }
  }

  /// Turns scores into the weights that dropout keeps, and dP into dS.
  __forceinline__ void differentiate(Scores& scores, Scores& gradients, const ThreadRows& rows,
                                     int strip) const {
    const DropoutParameters& dropout = p_.score.dropout;
    const ShortQuery* const own = &query(strip * kStripRows + tile::fragment_column());
#pragma unroll
    for (int i = 0; i < Scores::kCount; ++i) {
      const ShortQuery& column = own[Scores::column(i)];
      const QueryStatistics statistics = column.statistics;
      const float score = scores.values[i];
      const float weight = tile::fast_exp2(
          kConfig.score.natural() ? (score - statistics.lse) * kLog2E
                                  : tile::multiply_add(score, p_.score.to_log2, -statistics.lse));
      float gradient = gradients.values[i];
      bool kept = true;
      if constexpr (kConfig.score.dropout) {
        kept = column.dropout.keeps(rows.token[Scores::half(i)], dropout.threshold);
        gradient = kept ? gradient * dropout.keep_scale : 0;
      }
      gradients.values[i] = weight * (gradient - statistics.delta);
      scores.values[i] = kept ? weight : 0;
    }
  }

  __forceinline__ void write_query_gradient(int head, int first) const {
    tile::Accumulator<kConfig.qk_size> sums[1] = {};
    const int key_end = first < visibility_.columns ? visibility_.rows : 0;
#pragma unroll 1
    for (int strip = 0; strip * kStripRows < key_end; ++strip) {
      u32 by_keys[4];
      tile::load_matrices_transposed(by_keys, score_gradients(strip, warp_));
      const Operand by_queries[1] = {{{by_keys[0], by_keys[2], by_keys[1], by_keys[3]}}};
      add_weighted_rows(sums, by_queries, keys(strip));
    }
    write_strip(p_.q_gradient, p_.layout.q_gradient, whole_.q_gradient, head, first, sums[0],
                p_.scale);
  }

  /// A packed buffer's unused rows may go on past the block's strips.
  template <int kSize>
  __forceinline__ void write_by_keys(void* data, const RowLayout& layout,
                                     const WrittenRows& written, tile::Accumulator<kSize>& sums,
                                     float scale) const {
#pragma unroll 1
    for (int first = own_row(); first < uniform(written.rows); first += chunk_rows(), sums = {})
      write_strip(data, layout, written, unit_, first, sums, scale);
  }

  template <int kSize>
  static __forceinline__ void write_strip(void* data, const RowLayout& layout,
                                          const WrittenRows& written, int head, int first,
                                          const tile::Accumulator<kSize>& sums, float scale) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = first + tile::fragment_row(half);
      tile::store_scaled_row(static_cast<Element*>(data) + written.start + layout.offset(head, row),
                             sums, half, {scale, scale}, row < written.rows);
    }
  }

  const ShortBackwardParameters& p_;
  const BackwardSequence& whole_;
  /// Rows are keys.
  const Visibility visibility_;
  const int unit_;
  const int warp_ = tile::warp_index();

  ScorePolicy<kConfig.score, kStripRows> policy_;
  tile::Accumulator<kConfig.qk_size> k_gradient_[1] = {};
  tile::Accumulator<kConfig.v_size> v_gradient_[1] = {};
};

template <ShortConfig kConfig>
__forceinline__ void short_backward(const ShortBackwardParameters& p) {
  share_sequence(p, p.units.divide(tile::block_index()));
  ShortBackwardWarp<kConfig>(p, p.units.remainder(tile::block_index())).run();
}

}  // namespace treadle::attention
