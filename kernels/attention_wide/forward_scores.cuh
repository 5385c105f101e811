// The warpgroup that computes the scores and their softmax, and writes LSE.
//
// For each block it hands the value warpgroups P and the factors that rescale O. A last message,
// without P, has the factors that finish O.
#pragma once

#include "attention/mask.cuh"
#include "attention/score.cuh"
#include "attention/softmax.cuh"
#include "attention_wide/forward_selection.cuh"
#include "attention_wide/forward_shared.cuh"

namespace treadle::attention {

template <WideConfig kConfig>
class WideScores {
  using Shared = WideShared<kConfig>;
  using Element = typename Shared::Element;
  using Panel = typename Shared::Panel;
  using Scores = tile::Accumulator<kWideRows>;
  using RunningSoftmax = Softmax<kConfig.score.natural()>;

 public:
  /// `warp` counts within the warpgroup.
  __forceinline__ WideScores(const WideParameters& parameters, int warp)
      : parameters_(parameters), warp_(warp) {}

  __forceinline__ void run() {
    for (;; work_at_.advance(), query_at_.advance()) {
      Shared::work_ring().wait_full(work_at_);
      // The shuffles show the compiler that branches on these do not diverge.
      const int blocks = tile::shuffle(work().blocks, 0);
      if (blocks == 0) return;
      run_tile(blocks);
      Shared::arrive(Shared::work_ring().empty(work_at_));
    }
  }

 private:
  [[nodiscard]] __forceinline__ const WideWork& work() const {
    return Shared::work(work_at_.stage);
  }

  [[nodiscard]] __forceinline__ ThreadRows thread_rows() const {
    ThreadRows rows(parameters_.group, 16 * warp_);
    for (int& token : rows.token) token += work().first_token;
    return rows;
  }

  __forceinline__ void run_tile(int blocks) {
    policy_.move_to(parameters_.score, work().visibility, work().batch, work().first_head,
                    thread_rows());
    hold_queries();
    RunningSoftmax softmax;
    const int first_key = tile::shuffle(work().keys.begin, 0);
    const int last_key = first_key + (blocks - 1) * kWideRows;
    const int unmasked_begin = tile::shuffle(work().unmasked.begin, 0);
    const int unmasked_last = tile::shuffle(work().unmasked.end, 0) - kWideRows;
#pragma unroll 1
    for (int key = first_key; key <= last_key; key += kWideRows) {
      Scores scores;
      multiply(scores, key, key == first_key, key == last_key);
      adjust(scores, key, key < unmasked_begin || key > unmasked_last);
      if constexpr (kConfig.selection.indexer_lse) {
        const int slots = parameters_.selection.indexer_topk - key;
        if ((slots > 0 || key == 0) && (slots <= kWideRows || key == last_key)) {
          write_statistics(softmax_of_first(softmax, scores, slots, parameters_.score.to_log2),
                           parameters_.selection.indexer_lse, nullptr);
        }
      }
      float rescale[2];
      softmax.template raise_peak<kWideRows>(scores, parameters_.score.to_log2, rescale);
      softmax.template exponentiate<kWideRows, 0, kWideRows / 2>(scores, parameters_.score.to_log2);
      if constexpr (kConfig.score.dropout) drop(scores, key);
      hand_over(scores, rescale);
    }
    give_turn(true);
    if constexpr (!kConfig.latent) slots_.template advance<kConfig.value_chunks()>();
    finish(softmax);
  }

  __forceinline__ void hold_queries() {
#pragma unroll
    for (int first = 0; first < kConfig.held_panels; first += kConfig.slot_panels()) {
      slots_.wait(Reader::kScores);
#pragma unroll
      for (int panel = 0; panel < kConfig.slot_panels(); ++panel) {
        if (first + panel >= kConfig.held_panels) break;
        tile::load(held_[first + panel], Shared::slot(slots_.stage())[panel], 16 * warp_);
      }
      tile::finish_reading();
      release_slot(slots_.stage());
      slots_.advance();
    }
  }

  __forceinline__ void release_slot(int stage) const {
    Shared::arrive_in_cluster(parameters_, Shared::slot_ring().empty({stage}));
  }

  __forceinline__ void multiply(Scores& scores, int key, bool first, bool last) {
    int previous = 0;
    issue_chunks<0>(scores, previous);
    // The previous block's P V follows this product, and so runs under this block's softmax.
    give_turn(!first);
    if constexpr (kConfig.selection.present) {
      selected_.read(Shared::indices(previous), work().keys.end - key, parameters_.selection.rows);
    }
    tile::wgmma_wait<0>();
    tile::pin(scores);
    if constexpr (!kConfig.latent) {
      release_slot(previous);
      if (!first) slots_.template advance<kConfig.value_chunks()>();
    }
    if (Shared::kHasRestingQueries && last) Shared::arrive(Shared::query_ring().empty(query_at_));
  }

  template <int kChunk>
  __forceinline__ void issue_chunks(Scores& scores, int& previous) {
    constexpr int kFirst = kChunk * kConfig.slot_panels();
    constexpr int kEnd = tile::lesser(kFirst + kConfig.slot_panels(), kConfig.depth_panels());
    constexpr bool kIsLast = kEnd == kConfig.depth_panels();
    constexpr bool kIsFirstToRest =
        kFirst <= kConfig.held_panels && (kEnd > kConfig.held_panels || kIsLast);
    if constexpr (Shared::kHasRestingQueries && kIsFirstToRest) {
      Shared::query_ring().wait_full(query_at_);
    }
    slots_.wait(Reader::kScores);
    acquire_rows<kConfig>();
    tile::wgmma_fence();
    issue_panels<kFirst, kEnd>(scores, Shared::slot(slots_.stage()));
    if constexpr (kConfig.has_tail() && kIsLast) {
      tile::issue_from_shared<kWideRows, tile::ceil_div(kConfig.qk_size, 16), Element, false>(
          scores.values, Shared::resting_queries()[kConfig.resting_panels()],
          Shared::weights(panel_at_.stage), true);
    }
    tile::wgmma_commit();
    if constexpr (!kConfig.latent && kChunk > 0) {
      tile::wgmma_wait<1>();
      release_slot(previous);
    }
    previous = slots_.stage();
    slots_.advance();
    if constexpr (!kIsLast) issue_chunks<kChunk + 1>(scores, previous);
  }

  template <int kPanel, int kEnd>
  __forceinline__ void issue_panels(Scores& scores, Panel keys) {
    constexpr int kSteps = tile::lesser(tile::ceil_div(kConfig.depth(), 16) - 4 * kPanel, 4);
    if constexpr (kPanel < kConfig.held_panels) {
      tile::issue_from_registers<kWideRows, kSteps, Element, false>(
          scores.values, held_[kPanel].values, keys, kPanel > 0);
    } else {
      tile::issue_from_shared<kWideRows, kSteps, Element, false>(
          scores.values, Shared::resting_queries()[kPanel - kConfig.held_panels], keys, kPanel > 0);
    }
    if constexpr (kPanel + 1 < kEnd) issue_panels<kPanel + 1, kEnd>(scores, keys[1]);
  }

  /// For the message before the one at `weights_at_`.
  __forceinline__ void give_turn(bool now) const {
    static_assert(kWideWeightStages == 2);
    if constexpr (kConfig.delayed > 0) {
      const u32 turn =
          Shared::turn(kConfig.value_chunks() - kConfig.delayed, weights_at_.stage ^ 1);
      if (now & (tile::lane_index() == 0)) tile::mbarrier_arrive(turn);
    }
  }

  __forceinline__ void adjust(Scores& scores, int key, bool masked) const {
    const ScoreParameters& score = parameters_.score;
    policy_.template cap<kWideRows>(scores, score);
    if constexpr (kConfig.score.function.present) {
      ScoreFunction<kConfig.score.function>(parameters_, work().visibility, work().batch,
                                            work().first_head, thread_rows(), key)
          .template apply<kWideRows>(scores, scores);
    }
    policy_.template add_terms<kWideRows>(scores, score, work().visibility, key);
    if constexpr (kConfig.selection.present) {
      selected_.hide_others(scores);
    } else if (masked) {
      RunMask<kWideRows>::template of_band<false>(parameters_.order.band, work().visibility,
                                                  thread_rows(), key)
          .apply(scores, minus_infinity());
    }
  }

  __forceinline__ void drop(Scores& weights, int key) const {
    const auto row = [&](int half) {
      return dropout_row_of(parameters_.score, work().batch, work().first_head, thread_rows(),
                            half);
    };
    drop_weights<kWideRows>(weights, {row(0), row(1)}, parameters_.score, key);
  }

  __forceinline__ void hand_over(const Scores& scores, const float (&rescale)[2]) {
    tile::RegisterTile<Element, kWideRows> weights;
    tile::convert<kWideRows>(weights, scores);
    Shared::weight_ring().wait_empty(weights_at_);
    // Every warp's product has read the whole tail.
    if constexpr (kConfig.has_tail()) tile::named_barrier_sync(1, 128);
    tile::store(Shared::weights(panel_at_.stage), 16 * warp_, weights);
    panel_at_.advance();
    send_factors(rescale);
  }

  __forceinline__ void send_factors(const float (&factors)[2]) {
    if (tile::lane_index() % 4 == 0) {
      Shared::factors(weights_at_.stage, warp_) = {{factors[0], factors[1]}};
    }
    tile::fence_async_shared();
    tile::sync_warp();
    Shared::arrive(Shared::weight_ring().full(weights_at_));
    weights_at_.advance();
  }

  __forceinline__ void finish(const RunningSoftmax& softmax) {
    float normalisers[2] = {1, 1};
    if (kConfig.walk == Walk::kPieces && tile::shuffle(work().partial_rows, 0) != 0) {
      write_partial_terms(softmax);
    } else {
#pragma unroll
      for (int half = 0; half < 2; ++half) normalisers[half] = finish_row(softmax, half);
      if constexpr (kConfig.selection.present) {
        write_statistics(softmax, parameters_.lse_data, parameters_.terms.max);
      }
    }
    Shared::weight_ring().wait_empty(weights_at_);
    send_factors(normalisers);
    give_turn(true);
  }

  __forceinline__ void write_partial_terms(const RunningSoftmax& softmax) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = 16 * warp_ + tile::fragment_row(half);
      tile::store_global_if(row < work().partial_rows,
                            work().partials + row * partial_row_floats(kConfig.v_size) +
                                kConfig.v_size + tile::fragment_column(),
                            tile::bits_of(softmax.peak[half]),
                            tile::bits_of(tile::quad_sum(softmax.sum[half])));
    }
  }

  /// Writes a row's LSE, and returns what turns its sums into O.
  __forceinline__ float finish_row(const RunningSoftmax& softmax, int half) const {
    const ScoreParameters& score = parameters_.score;
    const ThreadRows rows = thread_rows();
    const int token = rows.token[half];
    RowResult row = softmax.finish(half);
    float sink = minus_infinity();
    if (score.sinks.data != nullptr) {
      sink = head_value(score.sinks, 0, work().first_head + rows.head[half]);
      row = with_sink(row, sink);
    }
    row.normaliser *= output_scale<kConfig.score>(score, work().batch, work().first_head);
    const bool is_padding = token >= work().visibility.rows;
    if (is_padding) row = {0, minus_infinity()};

    const bool writes = token < work().lse_end && tile::lane_index() % 4 == 0;
    const i64 at = work().lse_start + parameters_.lse.offset(rows.head[half], token);
    if (writes && !kConfig.selection.present) parameters_.lse_data[at] = row.lse;
    // One of them may stand in for LSE, so they come after it.
    if constexpr (kConfig.softmax_terms) {
      const RowTerms terms = softmax.terms(half == 1, sink);
      if (writes) (is_padding ? RowTerms::of_empty_row() : terms).store(parameters_.terms, at);
    }
    return row.normaliser;
  }

  __forceinline__ void write_statistics(const RunningSoftmax& softmax, float* lse,
                                        float* max) const {
    const ThreadRows rows = thread_rows();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float row_lse = softmax.finish(half).lse;
      if (rows.token[half] < work().lse_end && tile::lane_index() % 4 == 0) {
        store_bare_statistics(lse, max,
                              work().lse_start + parameters_.lse.offset(rows.head[half], 0),
                              row_lse, softmax.peak[half] * kLn2);
      }
    }
  }

  const WideParameters& parameters_;
  const int warp_;
  typename Shared::WorkRing::Position work_at_;
  typename Shared::WeightRing::Position weights_at_;
  typename Shared::WeightPanel panel_at_;
  tile::RingPosition<1> query_at_;
  SlotCursor<kConfig> slots_;
  ScorePolicy<kConfig.score, kWideRows> policy_;
  SelectedKeys selected_;
  tile::RegisterTile<Element, tile::kPanelColumns> held_[kConfig.held_panels];
};

}  // namespace treadle::attention
