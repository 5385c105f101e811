// Writes a round's dS and terms of dKV. backward_gather.cuh has the roles.
//
// Slots are the rows and heads the columns, so few heads waste nothing, and P and dS stay in
// registers as left operands. The panels of Q and dO pass twice: with those of KV for S and dP, and
// then alone, each giving a panel of the terms.
#pragma once

#include "attention/softmax.cuh"
#include "attention_sparse/backward_gather.cuh"

namespace treadle::attention::sparse_backward {

template <Config kConfig>
class TermsKernel {
  using Element = typename ScalarType<kConfig.element>::Type;
  static constexpr int kHeads = kConfig.heads;
  static constexpr int kPanels = tile::panel_count(kConfig.qk_size);
  static constexpr int kValuePanels = tile::panel_count(kConfig.v_size);
  using Scores = tile::Accumulator<kHeads>;
  using Rounded = tile::RegisterTile<Element, kHeads>;
  using HeadPanel = tile::SharedTile<Element, kHeads, kStep>;
  /// Within a stage, which starts with the panel of KV.
  static constexpr int kQAt = 2 * kSquareBytes;
  static constexpr int kOutputGradientAt = 4 * kSquareBytes;

 public:
  __forceinline__ explicit TermsKernel(const TermsParameters& parameters) : p_(parameters) {}

  __forceinline__ void run() {
    run_roles<2>([&] { for_each_tile([&](const Tile& tile) { produce(tile); }); },
                 [&](int warp) {
                   for_each_tile([&](const Tile& tile) { consume(warp, tile); });
                   tile::tma_store_wait_read<0>();
                 });
  }

 private:
  struct Tile {
    int token, first_slot, length;
  };

  template <class Visit>
  __forceinline__ void for_each_tile(Visit visit) const {
    const Selection& selection = p_.selection;
    const u32 tiles = selection.tiles();
#pragma unroll 1
    for (u32 i = tile::block_index(); i < selection.tokens * tiles; i += tile::block_count()) {
      const int token = static_cast<int>(i / tiles);
      // The shuffle shows the compiler that branches on it do not diverge.
      const Tile tile = {token, static_cast<int>(i % tiles) * kTileRows,
                         tile::shuffle(selection.length(token), 0)};
      if (tile.first_slot < tile.length) visit(tile);
    }
  }

  __forceinline__ void produce(const Tile& tile) {
    const GatheredRows<kTileRows, kConfig.qk_size> rows(p_.selection, tile.token, tile.first_slot,
                                                        tile.length);
#pragma unroll 1
    for (int step = 0; step < 2 * kPanels; ++step) {
      const int panel = step < kPanels ? step : step - kPanels;
      const Stages::Vacant stage = stages_.acquire();
      if (step < kPanels) rows.copy(p_.selection, stage.address, panel * kStep);
      const bool has_values = panel < kValuePanels;
      complete(stage, (has_values ? 2 : 1) * HeadPanel::kBytes, [&] {
        const int at[5] = {panel * kStep, 0, p_.selection.first_token + tile.token, 0, 0};
        tile::tma_load(stage.address + kQAt, p_.q, at, stage.full);
        if (has_values) {
          tile::tma_load(stage.address + kOutputGradientAt, p_.output_gradient, at, stage.full);
        }
      });
    }
  }

  __forceinline__ void consume(int warp, const Tile& tile) {
    const int first_slot = tile.first_slot + 16 * warp;
    i32 indices[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      indices[half] =
          p_.selection.index(tile.token, first_slot + tile::fragment_row(half), tile.length);
    }
    // The LSE and delta of two heads in each.
    tile::Floats<4> statistics[kHeads / 8];
    const auto* const own = reinterpret_cast<const tile::Floats<4>*>(
        p_.statistics + i64{p_.selection.first_token + tile.token} * kHeads +
        tile::fragment_column());
#pragma unroll
    for (int i = 0; i < kHeads / 8; ++i) statistics[i] = own[4 * i];

    Scores scores = {};
    Scores gradients = {};
    score_panels<true>(0, kValuePanels, warp / 4, scores, gradients);
    score_panels<false>(kValuePanels, kPanels, warp / 4, scores, gradients);
    const float to_log2 = p_.scale * kLog2E;
#pragma unroll
    for (int i = 0; i < Scores::kCount; ++i) {
      const float* const head = statistics[i / 4].values + i % 2 * 2;
      const float weight = tile::fast_exp2(tile::multiply_add(scores.values[i], to_log2, -head[0]));
      scores.values[i] = p_.selection.has(indices[Scores::half(i)]) ? weight : 0;
      gradients.values[i] = scores.values[i] * p_.scale * (gradients.values[i] - head[1]);
    }
    Rounded weights;
    Rounded score_gradients;
    tile::convert<kHeads>(weights, scores);
    tile::convert<kHeads>(score_gradients, gradients);

    const int at[2] = {first_slot, tile.token};
    send<tile::lesser(kHeads, kStep)>(score_gradients.values, warp, p_.score_gradients, 0, at);
    if constexpr (kHeads > kStep) {
      send<kHeads - kStep>(score_gradients.values + kStep / 4, warp, p_.score_gradients, kStep, at);
    }
    term_panels<true>(0, kValuePanels, warp, at, weights, score_gradients);
    term_panels<false>(kValuePanels, kPanels, warp, at, weights, score_gradients);
    mark(indices, first_slot, tile.token);
  }

  /// Each product is waited out, and the other consumer's fills the gap.
  template <bool kHasValues>
  __forceinline__ void score_panels(int begin, int end, int consumer, Scores& scores,
                                    Scores& gradients) {
#pragma unroll 1
    for (int panel = begin; panel < end; ++panel) {
      const u32 stage = take_gathered(stages_);
      const tile::SharedTile<Element, 64, kStep> rows = {stage + consumer * kSquareBytes};
      tile::pin(scores);
      tile::pin(gradients);
      tile::wgmma_fence();
      tile::issue_from_shared<kHeads, 4, Element, false>(scores.values, rows,
                                                         HeadPanel{stage + kQAt}, true);
      if constexpr (kHasValues) {
        tile::issue_from_shared<kHeads, 4, Element, false>(
            gradients.values, rows, HeadPanel{stage + kOutputGradientAt}, true);
      }
      tile::wgmma_commit();
      tile::wgmma_wait<0>();
      tile::pin(scores);
      tile::pin(gradients);
      stages_.release();
    }
  }

  template <bool kHasValues>
  __forceinline__ void term_panels(int begin, int end, int warp, const int (&at)[2],
                                   const Rounded& weights, const Rounded& score_gradients) {
#pragma unroll 1
    for (int panel = begin; panel < end; ++panel) {
      const u32 stage = stages_.take();
      tile::Accumulator<kStep> terms;
      tile::wgmma_fence();
      tile::multiply_accumulate<kHeads>(terms, score_gradients, HeadPanel{stage + kQAt}, false);
      if constexpr (kHasValues) {
        tile::multiply_accumulate<kHeads>(terms, weights, HeadPanel{stage + kOutputGradientAt});
      }
      tile::wgmma_commit();
      tile::wgmma_wait<0>();
      tile::pin(terms);
      stages_.release();
      tile::RegisterTile<Element, kStep> rounded;
      tile::convert<kStep>(rounded, terms);
      send<kStep>(rounded.values, warp, p_.terms, panel * kStep, at);
    }
  }

  template <int kColumns>
  __forceinline__ void send(const u32* values, int warp, const tile::TensorMap& map, int column,
                            const int (&at)[2]) {
    wide_backward::send_rows<kColumns>(values, warp, buffer_, map, {column, at[0], at[1], 0, 0});
    buffer_ ^= 1;
  }

  /// Two lanes of each quad take a row each.
  __forceinline__ void mark(const i32 (&indices)[2], int first_slot, int token) const {
    const int half = tile::lane_index() % 4;
    const i32 index = half == 0 ? indices[0] : indices[1];
    if (half >= 2 || !p_.selection.has(index)) return;
    Mark& mark = p_.marks.data[i64{index} * p_.marks.pitch + token];
    tile::atomic_add(&mark.count, 1);
    tile::atomic_maximum(&mark.slot, first_slot + tile::fragment_row(half));
  }

  const TermsParameters& p_;
  Stages stages_;
  int buffer_ = 0;
};

}  // namespace treadle::attention::sparse_backward
