// Writes a finished tile's O and LSE. Each warp does its own 16 rows, and waits for no other.
#pragma once

#include "attention/forward_shared.cuh"
#include "attention/score.cuh"
#include "attention/softmax.cuh"
#include "tile/row_window.cuh"

namespace treadle::attention {

/// Its three stages lie in different parts of a step, each where the warp would otherwise wait.
template <ForwardConfig kConfig>
class OutputWriter {
  using Shared = ForwardShared<kConfig>;
  using Element = typename Shared::Element;

 public:
  __forceinline__ OutputWriter(const ForwardParameters& parameters, const Work& work, int warp,
                               int warp_first_token)
      : parameters_(parameters), work_(work), warp_(warp), first_token_(warp_first_token) {}

  /// Finishes the softmax and writes LSE.
  template <class RunningSoftmax>
  __forceinline__ void finish(const RunningSoftmax& softmax) {
    const ThreadRows rows(parameters_.pack_shift, first_token_);
    RowResult results[2] = {softmax.finish(0), softmax.finish(1)};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      RowResult& row = results[half];
      if constexpr (kConfig.sinks) {
        const int head = work_.first_head + rows.head[half];
        row = with_sink(row, head_value(parameters_.score.sinks, 0, head));
      }
      row.normaliser *=
          output_scale<kConfig.score>(parameters_.score, work_.batch, work_.first_head);
      if (kConfig.device_lengths && rows.token[half] >= work_.visibility.rows) {
        row = {0, minus_infinity()};
      }
      normaliser_[half] = row.normaliser;
      tile::pin(normaliser_[half]);
    }
    // The first lane of a quad writes the first row's, and the second the second's.
    const int lane = tile::lane_index() % 4;
    const int token = lane == 0 ? rows.token[0] : rows.token[1];
    if (lane < 2 && token < work_.lse_rows) {
      const i64 at = parameters_.lse.offset(lane == 0 ? rows.head[0] : rows.head[1], token);
      parameters_.lse_data[work_.lse_start + at] = lane == 0 ? results[0].lse : results[1].lse;
    }
    // One of them may stand in for LSE, so they come after it.
    if constexpr (kConfig.softmax_terms) write_terms(softmax);
    wait_for_stores();
  }

  /// After `finish`: what the sums of a row are multiplied by.
  [[nodiscard]] __forceinline__ float normaliser(int half) const { return normaliser_[half]; }

  __forceinline__ void store(const tile::Accumulator<kConfig.v_size>& output) const {
    if constexpr (kConfig.staged_output) {
      tile::store_scaled(Shared::output()[warp_], 0, output, normaliser_);
    } else {
      const ThreadRows rows(parameters_.pack_shift, first_token_);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        Element* const row = static_cast<Element*>(parameters_.output_data) + work_.output_start +
                             parameters_.output.offset(rows.head[half], rows.token[half]);
        tile::store_scaled_row(row, output, half, normaliser_,
                               rows.token[half] < work_.output_rows);
      }
    }
  }

  /// Sends on what `store` staged. The warp has then finished with `work`.
  static __forceinline__ void send(const ForwardParameters& parameters, const Work& work, int warp,
                                   int warp_first_token) {
    if constexpr (kConfig.staged_output) tile::fence_async_shared();
    tile::sync_warp();
    if (kConfig.staged_output && tile::elect_one()) {
      const tile::RowBox box = tile::row_box(parameters.output.window, work.output_start,
                                             warp_first_token, work.output_rows);
      tile::for_each_panel(box, Shared::output()[warp], [&](const auto& at, u32 from) {
        tile::tma_store(parameters.output_map, at, from);
      });
      tile::tma_store_commit();
    }
  }

  /// If `work` is a part, calls `write(half, row, is_real)` for the thread's two rows of the slots.
  template <class Write>
  static __forceinline__ void write_part(const ForwardParameters& parameters, const Work& work,
                                         int warp, Write write) {
    if (!kConfig.cuts || !work.is_part()) return;
    const i64 first = i64{work.shares[warp / 4].first_token} << parameters.pack_shift;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const i64 row = first + (warp % 4 * 16 + tile::fragment_row(half));
      write(half, work.part_row() + row, row >> parameters.pack_shift < work.visibility.rows);
    }
  }

  /// The staging tile must outlive the stores that read it.
  static __forceinline__ void wait_for_stores() {
    if constexpr (kConfig.staged_output) {
      tile::tma_store_wait_read<0>();
      tile::sync_warp();
    }
  }

 private:
  template <class RunningSoftmax>
  __forceinline__ void write_terms(const RunningSoftmax& softmax) const {
    const ThreadRows rows(parameters_.pack_shift, first_token_);
    const int lane = tile::lane_index() % 4;
    const int token = lane == 0 ? rows.token[0] : rows.token[1];
    const int head = lane == 0 ? rows.head[0] : rows.head[1];
    float sink = minus_infinity();
    if constexpr (kConfig.sinks)
      sink = head_value(parameters_.score.sinks, 0, work_.first_head + head);
    RowTerms terms = softmax.terms(lane != 0, sink);
    if (kConfig.device_lengths && token >= work_.visibility.rows) terms = RowTerms::of_empty_row();
    if (lane < 2 && token < work_.lse_rows)
      terms.store(parameters_.terms, work_.lse_start + parameters_.lse.offset(head, token));
  }

  const ForwardParameters& parameters_;
  const Work& work_;
  int warp_, first_token_;
  float normaliser_[2] = {};
};

}  // namespace treadle::attention
