// A warpgroup that computes 64 rows of each tile.
#pragma once

#include "attention/forward_output.cuh"
#include "attention/forward_shared.cuh"
#include "attention/score.cuh"
#include "attention/softmax.cuh"

namespace treadle::attention {

template <ForwardConfig kConfig>
class Consumer {
  using Shared = ForwardShared<kConfig>;
  using Element = typename Shared::Element;
  using RunningSoftmax = Softmax<kConfig.additive_bias()>;
  static constexpr int kBlock = kConfig.key_block;
  static constexpr int kWidestNarrow = (kBlock - 1) / kConfig.width_step * kConfig.width_step;
  using Scores = tile::Accumulator<kBlock>;

 public:
  /// `warp` counts from the first consumer's first.
  __forceinline__ Consumer(const ForwardParameters& parameters, int warp)
      : parameters_(parameters), warp_(warp), consumer_(warp / 4) {}

  __forceinline__ void run() {
    if (consumer_ == kConfig.consumers - 1) end_turn();
    for (bool first_tile = true;; first_tile = false) {
      Shared::work_ring().wait_full(work_at_);
      const bool finished = tile::shuffle(work().finished, 0) != 0;
      const Keys keys = find_keys();
      const RunningSoftmax previous = softmax_;
      softmax_ = {};
      if (!finished) start_tile();

      for (int key = keys.last; key >= keys.first; key -= kBlock, kv_at_.advance()) {
        const Step step = {.key = key,
                           .masked = key < keys.unmasked_begin || key + kBlock > keys.unmasked_end,
                           .frees_q = !kConfig.q_in_registers && key == keys.first && !finished};
        const int width = key + kBlock > keys.begin ? keys.end - key : 0;
        Shared::k_ring().wait_full(kv_at_);
        wait_for_turn();
        if (width > kWidestNarrow || kWidestNarrow == 0) {
          run_full_step<kBlock>(step);
        } else {
          run_narrow_step<kConfig.width_step>(step, width);
        }
        if (key != keys.last) {
          rescale_output();
          continue;
        }
        if (!first_tile) write_previous_tile(previous);
        output_ = {};
        // Unpinned, the zeros are hoisted above the branch, and O is copied on every step.
        tile::pin(output_);
      }
      if (finished) break;
      work_at_.advance();
      q_at_.advance();
    }
    if (consumer_ == 0) wait_for_turn();
    OutputWriter<kConfig>::wait_for_stores();
  }

 private:
  struct Keys {
    /// Where the tile's first and last blocks start.
    int first, last;
    /// What any of this warpgroup's rows sees, and what all of them see.
    int begin, end, unmasked_begin, unmasked_end;
  };

  struct Step {
    int key;
    bool masked;
    /// The tile's last, after which its Q is not read again.
    bool frees_q;
  };

  [[nodiscard]] __forceinline__ const Work& work() const { return Shared::work(work_at_.stage); }

  [[nodiscard]] __forceinline__ int warp_first_token(const Work& tile) const {
    return tile.first_token + Shared::token_offset(parameters_, consumer_) +
           (warp_ % 4 * 16 >> parameters_.pack_shift);
  }

  [[nodiscard]] __forceinline__ Keys find_keys() const {
    const Band& band = parameters_.band;
    const Visibility visibility = work().visibility;
    const int top = work().first_token + Shared::token_offset(parameters_, consumer_);
    const int bottom = tile::lesser(top + (64 >> parameters_.pack_shift), visibility.q_length) - 1;
    const bool has_rows = top <= bottom;
    // The shuffles show the compiler that branches on these do not diverge.
    return {.first = tile::shuffle(work().key_begin, 0),
            .last = tile::shuffle(work().key_begin + work().last_block * kBlock, 0),
            .begin = tile::shuffle(visibility.begin(band, top), 0),
            .end = tile::shuffle(has_rows ? visibility.end(band, bottom) : 0, 0),
            .unmasked_begin = tile::shuffle(visibility.begin(band, bottom), 0),
            .unmasked_end = tile::shuffle(has_rows ? visibility.end(band, top) : 0, 0)};
  }

  __forceinline__ void start_tile() {
    policy_.start_tile(parameters_, work(), warp_first_token(work()));
    Shared::q_ring(consumer_).wait_full(q_at_);
    if constexpr (kConfig.q_in_registers) {
      tile::load(q_, Shared::q(consumer_, q_at_.stage), warp_ % 4 * 16);
      tile::sync_warp();
      release(Shared::q_ring(consumer_).empty(q_at_));
    }
  }

  // ptxas serialises the products if branches rejoin while one is in flight, so each pair of widths
  // is a whole step. Two narrow steps in a row are rare; there P V runs at full width, on zeros.

  /// Runs the narrowest step that covers `width` keys.
  template <int kWidth>
  __forceinline__ void run_narrow_step(Step step, int width) {
    if (kWidth >= kWidestNarrow || width <= kWidth) {
      run_step<kWidth, kBlock>(step);
    } else if constexpr (kWidth < kWidestNarrow) {
      run_narrow_step<kWidth + kConfig.width_step>(step, width);
    }
  }

  /// Runs the step whose P V is as wide as the waiting weights.
  template <int kWeights>
  __forceinline__ void run_full_step(Step step) {
    if (kWeights <= kConfig.width_step || weight_columns_ == kWeights) {
      run_step<kBlock, kWeights>(step);
    } else if constexpr (kWeights > kConfig.width_step) {
      run_full_step<(kWeights - 1) / kConfig.width_step * kConfig.width_step>(step);
    }
  }

  /// Scores `kWidth` keys, and takes their softmax under the P V of the step before.
  template <int kWidth, int kWeights>
  __forceinline__ void run_step(Step step) {
    Scores scores;
    tile::wgmma_fence();
    if constexpr (kConfig.q_in_registers) {
      tile::multiply_transposed<kWidth>(scores, q_, Shared::k()[kv_at_.stage]);
    } else {
      tile::multiply_transposed<kWidth>(scores, Shared::q(consumer_, q_at_.stage),
                                        Shared::k()[kv_at_.stage]);
    }
    tile::wgmma_commit();
    Shared::v_ring().wait_full(kv_at_);
    tile::wgmma_fence();
    tile::multiply_accumulate<kWeights>(output_, weights_, Shared::v()[kv_at_.stage]);
    tile::wgmma_commit();
    end_turn();

    tile::wgmma_wait<1>();
    tile::pin<kWidth>(scores);
    release_in_cluster(Shared::k_ring().empty(kv_at_));
    if (step.frees_q) release(Shared::q_ring(consumer_).empty(q_at_));
    policy_.template modify<kWidth>(scores, parameters_.score, work(), step.key);
    if (kWidth < kBlock || step.masked) {
      policy_.template mask<kWidth>(scores, parameters_, work(), warp_first_token(work()),
                                    step.key);
    }
    softmax_.template update<kWidth>(scores, parameters_.score.to_log2, rescale_);
    tile::pin<kWidth>(scores);
    tile::pin(softmax_.sum[0]);
    tile::pin(softmax_.sum[1]);

    // This passes at once. It ends the basic block, or ptxas would hoist the wait over the softmax.
    if constexpr (kConfig.overlap) Shared::v_ring().wait_full(kv_at_);
    tile::wgmma_wait<0>();
    tile::pin(output_);
    release_in_cluster(Shared::v_ring().empty(kv_at_));
    weights_ = {};
    tile::convert<kWidth>(weights_, scores);
    weight_columns_ = kWidth;
  }

  __forceinline__ void rescale_output() {
    if (kConfig.skip_rescale && !tile::any_lane(rescale_[0] != 1 || rescale_[1] != 1)) return;
#pragma unroll
    for (int i = 0; i < output_.kCount; ++i) output_.values[i] *= rescale_[output_.half(i)];
  }

  __forceinline__ void write_previous_tile(const RunningSoftmax& softmax) {
    const typename Shared::WorkRing::Position at = {(work_at_.stage + kWorkStages - 1) %
                                                    kWorkStages};
    const Work& tile = Shared::work(at.stage);
    OutputWriter<kConfig>::write(parameters_, tile, warp_, warp_first_token(tile), softmax,
                                 output_);
    tile::sync_warp();
    release(Shared::work_ring().empty(at));
  }

  static __forceinline__ void release(u32 barrier) {
    if (tile::lane_index() == 0) tile::mbarrier_arrive(barrier);
  }

  __forceinline__ void release_in_cluster(u32 barrier) const {
    if constexpr (!kConfig.multicast) {
      release(barrier);
    } else if (tile::lane_index() < parameters_.cluster) {
      tile::mbarrier_arrive_at(barrier, tile::lane_index());
    }
  }

  __forceinline__ void wait_for_turn() const {
    if constexpr (kConfig.take_turns) tile::named_barrier_sync(1 + consumer_, 256);
  }

  __forceinline__ void end_turn() const {
    const int next = consumer_ + 1 == kConfig.consumers ? 0 : consumer_ + 1;
    if constexpr (kConfig.take_turns) tile::named_barrier_arrive(1 + next, 256);
  }

  const ForwardParameters& parameters_;
  const int warp_;
  const int consumer_;
  typename Shared::WorkRing::Position work_at_;
  typename Shared::QRing::Position q_at_;
  typename Shared::KvRing::Position kv_at_;

  ScorePolicy<kConfig> policy_;
  RunningSoftmax softmax_;
  tile::RegisterTile<Element, kConfig.qk_depth()> q_ = {};
  float rescale_[2] = {};
  /// P of the previous step, of which `weight_columns_` are still to be multiplied by V.
  tile::RegisterTile<Element, kBlock> weights_ = {};
  int weight_columns_ = kConfig.width_step;
  tile::Accumulator<kConfig.v_size> output_ = {};
};

}  // namespace treadle::attention
