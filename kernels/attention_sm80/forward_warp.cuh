// One warp's part in one job.
#pragma once

#include "attention/cell_mask.cuh"
#include "attention/rounding.cuh"
#include "attention_sm80/forward_loader.cuh"
#include "attention_sm80/forward_output.cuh"
#include "attention_sm80/forward_peaks.cuh"
#include "attention_sm80/forward_walk.cuh"
#include "attention_sm80/products.cuh"
#include "tile/either.h"

namespace treadle::attention {

template <WarpForwardConfig kConfig>
class ForwardWarp {
  static constexpr int kBlock = kConfig.key_block;
  static constexpr int kStrips = kConfig.strips;
  static constexpr bool kOneStage = kConfig.stages == 1;
  using Shared = WarpForwardShared<kConfig>;
  using Keys = BlockLoader<kConfig, false>;
  using Values = BlockLoader<kConfig, true>;
  using Scores = tile::Accumulator<kBlock>;
  static constexpr bool kRounds = sizeof(typename Shared::Element) == 2;
  using Weights =
      tile::Either<kRounds, tile::RegisterTile<typename Shared::Element, kBlock>, Scores>;

 public:
  __forceinline__ ForwardWarp(const WarpForwardParameters& parameters, int warp)
      : parameters_(parameters),
        tile_row_(static_cast<u32>(warp) % kConfig.row_warps * 16 * kStrips),
        part_(kConfig.parts() == 1 ? 0 : warp / kConfig.row_warps),
        walk_(parameters, job().first_row + tile_row_) {}

  __forceinline__ void run() {
    if (const int key = walk_.first(); key >= 0) {
      start(key);
      visit_blocks(key);
    }
    RowWriter<kConfig>(parameters_, tile_row_, part_).write(softmax_, output_);
  }

 private:
  static __forceinline__ const Job& job() { return Shared::job(); }

  [[nodiscard]] __forceinline__ ThreadRows rows_of(int strip) const {
    return {parameters_.shares.group, job().first_row + tile_row_ + 16 * strip};
  }

  __forceinline__ void start(int key) {
    const Keys keys(parameters_, key);
    const Values values(parameters_, kOneStage ? -1 : key);
    send_queries<kConfig>(parameters_);
    tile::copy_commit();
    keys.send(0);
    values.send(0);
    tile::copy_commit();

    const Sequence& sequence = job().sequence;
    const int head = job().first_head;
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      const ThreadRows rows = rows_of(strip);
      policy_[strip].move_to(parameters_.score, job().visibility, sequence.batch, head, rows);
#pragma unroll
      for (int half = 0; kConfig.score.dropout && half < 2; ++half)
        dropout_[strip][half] = dropout_row_of(parameters_.score, sequence.batch, head, rows, half);
      if constexpr (kConfig.score.rounding.any()) {
        const RowLayout& lse = parameters_.layout.lse;
        rounding_[strip].move_to(parameters_.lse_data + sequence.lse_start + lse.offset(head, 0),
                                 {lse.head_stride, {lse.row_stride, 0}}, rows,
                                 tile::lesser(sequence.q_length, sequence.lse_rows));
      }
    }
    if constexpr (kConfig.q_in_registers) {
      tile::copy_wait<1>();
      tile::sync_block();
      q_.take(SharedStrips(Shared::q(), tile_row_));
    }
  }

  /// Unless they are to interleave, the loop's end keeps a block's softmax apart from its P V.
  __forceinline__ void visit_blocks(int key) {
    Weights weights[kStrips];
    bool is_seen = false;
#pragma unroll 1
    for (int stage = 0;; stage ^= kConfig.stages - 1) {
      const int other = kOneStage ? 0 : stage ^ 1;
      const bool sees = walk_.sees(key);
      const bool masks = walk_.masks(key);
      const int next = key < 0 ? -1 : walk_.after(key);
      const Keys keys(parameters_, next);
      const Values values(parameters_, kOneStage ? key : next);
      if (is_seen && !kConfig.interleaves)
        add_weighted_rows(output_, weights, Shared::v_part(other, part_));
      if (key < 0) return;

      publish<true, !kOneStage>(stage);
      if constexpr (!kOneStage) keys.send(other);
      values.send(other);
      tile::copy_commit();

      is_seen = sees;
      if (is_seen) {
        Scores scores[kStrips];
        multiply_keys(scores, stage);
        finish_scores(scores, key, masks);
        weigh(weights, scores, key);
        if constexpr (kConfig.interleaves)
          add_weighted_rows(output_, weights, Shared::v_part(stage, part_));
      }
      if constexpr (kOneStage) {
        publish<false, true>(0);
        keys.send(0);
        tile::copy_commit();
      }
      key = next;
    }
  }

  /// The barrier also frees what was read before it.
  template <bool kKeys, bool kValues>
  static __forceinline__ void publish(int stage) {
    tile::copy_wait<0>();
    if constexpr (kKeys) Keys::widen(stage);
    if constexpr (kValues) Values::widen(stage);
    tile::sync_block();
  }

  __forceinline__ void multiply_keys(Scores (&scores)[kStrips], int stage) const {
#pragma unroll
    for (Scores& strip : scores) strip = {};
    if constexpr (kConfig.q_in_registers) {
      add_dot_products(scores, q_, Shared::k(stage));
    } else {
      add_dot_products(scores, SharedStrips(Shared::q(), tile_row_), Shared::k(stage));
    }
    if constexpr (kConfig.latent)
      add_dot_products(scores, SharedStrips(Shared::qv(), tile_row_), Shared::v(stage));
  }

  __forceinline__ void finish_scores(Scores (&scores)[kStrips], int key, bool is_masked) const {
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      policy_[strip].template cap<kBlock>(scores[strip], parameters_.score);
      if constexpr (kConfig.score.function.present) {
        ScoreFunction<kConfig.score.function>(parameters_, job().visibility, job().sequence.batch,
                                              job().first_head, rows_of(strip), key)
            .template apply<kBlock>(scores[strip], scores[strip]);
      }
      policy_[strip].template add_terms<kBlock>(scores[strip], parameters_.score, job().visibility,
                                                key);
    }
    if (!is_masked) return;
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip)
      mask_of(strip, key).apply(scores[strip], hidden_score<kConfig.score>());
  }

  [[nodiscard]] __forceinline__ auto mask_of(int strip, int key) const {
    if constexpr (kConfig.planned()) {
      // A block lies within one cell, which the warp sees.
      auto mask = blank_cell_mask<kConfig.mask, kBlock, false>();
      mask.find({parameters_.mask.detail, parameters_.band, job().visibility, walk_.unmasked(),
                 job().detail, 1, key},
                rows_of(strip));
      return mask;
    } else {
      return RunMask<kBlock>::template of_band<false>(parameters_.band, job().visibility,
                                                      rows_of(strip), key);
    }
  }

  /// Turns scores into weights, and rescales O if a peak moves.
  __forceinline__ void weigh(Weights (&weights)[kStrips], Scores (&scores)[kStrips], int key) {
    const ScoreParameters& score = parameters_.score;
    if constexpr (!kConfig.score.silu)
      follow_peaks(softmax_, output_, scores, score.to_log2, parameters_.slack);
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      softmax_[strip].template exponentiate<kBlock, 0, kBlock / 2>(scores[strip], score.to_log2);
      if constexpr (kConfig.score.dropout)
        drop_weights<kBlock>(scores[strip], dropout_[strip], score, key);
      if constexpr (kConfig.score.rounding.any())
        rounding_[strip].template apply<kBlock>(scores[strip], softmax_[strip]);
      if constexpr (kRounds) {
        tile::convert<kBlock>(weights[strip], scores[strip]);
      } else {
        weights[strip] = scores[strip];
      }
      if constexpr (!kConfig.interleaves) tile::pin(weights[strip]);
    }
  }

  const WarpForwardParameters& parameters_;
  /// The warp's first row in the tile, and which columns of O it has.
  const int tile_row_, part_;
  KeyWalk<kConfig> walk_;

  HeldStrips<kStrips,
             kConfig.q_in_registers ? tile::ceil_div(kConfig.columns(kConfig.qk_size), 16) : 1>
      q_;
  ScorePolicy<kConfig.score, kBlock> policy_[kStrips];
  DropoutRow dropout_[kStrips][2];
  ForwardRounding rounding_[kStrips];
  Normaliser<kConfig.score> softmax_[kStrips];
  tile::Accumulator<kConfig.part_size()> output_[kStrips] = {};
};

}  // namespace treadle::attention
