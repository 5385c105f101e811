// A warpgroup that sums P V for its columns of O, and writes them.
#pragma once

#include "attention_wide/forward_shared.cuh"
#include "attention_wide/forward_widener.cuh"

namespace treadle::attention {

template <WideConfig kConfig, int kColumns>
class WideValues {
  using Shared = WideShared<kConfig>;
  using Element = typename Shared::Element;
  using Output = tile::Accumulator<kColumns>;

 public:
  /// `warp` counts from the first value warpgroup's first.
  __forceinline__ WideValues(const WideParameters& parameters, int warp)
      : parameters_(parameters), group_(warp / 4), warp_(warp % 4), widener_(warp) {
    if (group_ == 1) slots_.advance();
  }

  __forceinline__ void run() {
    for (typename Shared::WorkRing::Position at;; at.advance()) {
      Shared::work_ring().wait_full(at);
      const WideWork& work = Shared::work(at.stage);
      const int blocks = tile::shuffle(work.blocks, 0);
      if (blocks == 0) return;
      slots_.template advance<kConfig.query_chunks() + kKeyChunks>();
      if constexpr (kConfig.widens()) widener_.start_tile();
      Output output = {};
#pragma unroll 1
      for (int left = blocks;; --left) {
        if (left > 1) slots_.template advance<kKeyChunks>();
        if constexpr (kConfig.widens()) widener_.before_product(left > 1);
        add_block(output, left == blocks);
        if (left == 1) break;
        widener_.after_product();
      }
      const tile::Floats<2> normalisers = receive_factors();
      wait_for_turn();
      pass_turn();
      release_weights();
      if (kConfig.walk == Walk::kPieces && tile::shuffle(work.partial_rows, 0) != 0) {
        write_partial(work, output);
      } else {
        write(work, output, normalisers.values);
      }
      tile::sync_warp();
      Shared::arrive(Shared::work_ring().empty(at));
    }
  }

 private:
  /// Slots of a block that only the scores read.
  static constexpr int kKeyChunks = kConfig.latent ? 0 : kConfig.key_chunks();

  __forceinline__ void add_block(Output& output, bool first) {
    const tile::Floats<2> rescale = receive_factors();
    if (tile::any_lane(!first && (rescale.values[0] != 1 || rescale.values[1] != 1))) {
#pragma unroll
      for (int i = 0; i < Output::kCount; ++i) output.values[i] *= rescale.values[Output::half(i)];
    }
    if constexpr (!kConfig.latent) {
      slots_.wait(group_ == 0 ? Reader::kFirstValues : Reader::kSecondValues);
      acquire_rows<kConfig>();
    }
    wait_for_turn();
    tile::pin(output);
    tile::wgmma_fence();
    // ptxas refuses a product whose sums would not fit the 128 registers that a thread starts with.
    constexpr int kFirst = kColumns > 192 ? 128 : kColumns;
    issue<0, kFirst>(output);
    if constexpr (kFirst < kColumns) issue<kFirst, kColumns - kFirst>(output);
    tile::wgmma_commit();
    pass_turn();
    tile::wgmma_wait<0>();
    tile::pin(output);
    release_slot();
    release_weights();
    panel_at_.advance();
  }

  template <int kFirst, int kWidth>
  __forceinline__ void issue(Output& output) const {
    const auto values = Shared::slot(slots_.stage())[kFirst / tile::kPanelColumns];
    tile::u64 left[4];
    tile::u64 right[4];
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      left[step] = Shared::weights(panel_at_.stage).descriptor_along_columns(step);
      right[step] = values.descriptor_along_rows(step);
    }
    tile::Wgmma<kWidth>::template four_from_shared<Element, false, true>(output.values + kFirst / 2,
                                                                         left, right, true);
  }

  [[nodiscard]] __forceinline__ tile::Floats<2> receive_factors() const {
    Shared::weight_ring().wait_full(weights_at_);
    return Shared::factors(weights_at_.stage, warp_);
  }

  __forceinline__ void release_slot() {
    Shared::arrive_in_cluster(parameters_, Shared::slot_ring().empty({slots_.stage()}));
    slots_.template advance<kConfig.value_chunks()>();
  }

  __forceinline__ void release_weights() {
    tile::sync_warp();
    Shared::arrive(Shared::weight_ring().empty(weights_at_));
    weights_at_.advance();
  }

  __forceinline__ void wait_for_turn() const {
    if (kConfig.delayed > 0 && group_ >= kConfig.value_chunks() - kConfig.delayed) {
      tile::mbarrier_wait(Shared::turn(group_, weights_at_.stage), weights_at_.parity);
    }
  }

  /// One after the other, so that the first half of V is released half a product sooner.
  __forceinline__ void pass_turn() const {
    if (kConfig.delayed == 2 && (group_ == 0) & (tile::lane_index() == 0)) {
      tile::mbarrier_arrive(Shared::turn(1, weights_at_.stage));
    }
  }

  [[nodiscard]] __forceinline__ int first_column() const {
    return group_ * kConfig.value_columns(0);
  }

  __forceinline__ void write(const WideWork& work, const Output& output,
                             const float (&normalisers)[2]) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = 16 * warp_ + tile::fragment_row(half);
      const int token = work.first_token + parameters_.group.divide(row);
      Element* const to = static_cast<Element*>(parameters_.output_data) + work.output_start +
                          parameters_.output.offset(parameters_.group.remainder(row), token) +
                          first_column();
      tile::store_scaled_row(to, output, half, normalisers, token < work.output_end);
    }
  }

  __forceinline__ void write_partial(const WideWork& work, const Output& output) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = 16 * warp_ + tile::fragment_row(half);
      const bool wanted = row < work.partial_rows;
      float* to = work.partials + row * partial_row_floats(kConfig.v_size) + first_column() +
                  tile::fragment_column();
      tile::pin(to);
#pragma unroll
      for (int i = 2 * half; i < Output::kCount; i += 4) {
        tile::store_global_if(wanted, to + Output::column(i), tile::bits_of(output.values[i]),
                              tile::bits_of(output.values[i + 1]));
      }
    }
  }

  const WideParameters& parameters_;
  const int group_, warp_;
  typename Shared::WeightRing::Position weights_at_;
  typename Shared::WeightPanel panel_at_;
  SlotCursor<kConfig> slots_;
  Widener<kConfig> widener_;
};

}  // namespace treadle::attention
