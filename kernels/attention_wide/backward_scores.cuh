// Writes one round's P and dS. backward_pipeline.cuh has the roles.
//
// S and dP take the same accumulator in turn, and P waits for dP in 16 bits.
#pragma once

#include "attention/mask.cuh"
#include "attention/score.cuh"
#include "attention_wide/backward_pipeline.cuh"

namespace treadle::attention::wide_backward {

struct ScoresWork {
  i32 finished;
  Visibility visibility;
  i32 batch, head, first_query, first_key;
  /// In the workspace.
  i32 first_panel;
  /// Where the statistics of the head's query 0 are.
  i64 statistics_start;
};

template <Config kConfig>
class ScoresKernel {
  using Element = typename ScalarType<kConfig.score.element>::Type;
  using Sums = tile::Accumulator<kBlockKeys>;
  using Panel = tile::Accumulator<kStep>;
  using RoundedPanel = tile::RegisterTile<Element, kStep>;
  static constexpr bool kDropout = kConfig.score.dropout;

 public:
  __forceinline__ explicit ScoresKernel(const ScoresParameters& parameters) : p_(parameters) {}

  __forceinline__ void run() {
    pipeline_.run(
        &p_.schedule.boundaries[p_.round].claimed[0], [&](int turn) { return produce(turn); },
        [&](int warp, const ScoresWork& work) { consume(warp, work); });
  }

 private:
  __forceinline__ bool produce(int turn) {
    const Schedule& schedule = p_.schedule;
    const int round_start = schedule.boundaries[p_.round].blocks;
    const int round_end = schedule.boundaries[p_.round + 1].blocks;
    if (turn >= round_end - round_start) return false;
    const auto [place, block] = block_in_turn(schedule, p_.round, round_start + turn);
    const StripKeys keys = schedule.keys(place);
    if (keys.seen.end <= keys.seen.begin) return true;

    const PassSequence& sequence = place.entry->by_queries;
    const int query = place.strip * kTileRows;
    const int key = keys.first + block * kBlockKeys;
    pipeline_.publish(
        {.visibility = schedule.visibility(*place.entry),
         .batch = sequence.batch,
         .head = place.head,
         .first_query = query,
         .first_key = key,
         .first_panel = (schedule.first_block(place) + block - round_start) * kBlockPanels,
         .statistics_start = place.head * p_.statistics.rows + sequence.query_row});
    const auto box = [&](const Input& input, i64 start, int first, int length) {
      return tile::row_box(input.rows.window, start + input.head_offset(place.head), first, length);
    };
    load(kConfig.qk_size, p_.q, box(p_.q, sequence.held_qk_start, query, sequence.rows), p_.k,
         box(p_.k, sequence.streamed_qk_start, key, keys.seen.end));
    load(kConfig.v_size, p_.output_gradient,
         box(p_.output_gradient, sequence.held_v_start, query, sequence.rows), p_.v,
         box(p_.v, sequence.streamed_v_start, key, keys.seen.end));
    return true;
  }

  __forceinline__ void load(int size, const Input& left, const tile::RowBox& queries,
                            const Input& right, const tile::RowBox& keys) {
#pragma unroll 1
    for (int column = 0; column < size; column += kStep) {
      pipeline_.fill(kStageBytes, [&](u32 stage, u32 barrier) {
        load_panel(stage, left, queries, column, barrier);
        load_panel(stage + 2 * kSquareBytes, right, keys, column, barrier);
      });
    }
  }

  __forceinline__ void consume(int warp, const ScoresWork& work) {
    const ThreadRows rows(0, work.first_query + 16 * warp);
    QueryStatistics queries[2];
    DropoutRow dropout[2] = {};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      queries[half] = {-minus_infinity(), 0};
      if (rows.token[half] >= work.visibility.rows) continue;
      const i64 at = work.statistics_start + rows.token[half];
      queries[half] = p_.statistics.queries[at];
      if constexpr (kDropout) dropout[half] = p_.statistics.dropout[at];
    }

    Sums sums;
    multiply<kConfig.qk_size, kConfig.lead>(sums, warp / 4);
    ScorePolicy<kConfig.score, kStep> policy;
    policy.move_to(p_.score, work.visibility, work.batch, work.head, rows);
    RoundedPanel factors[kBlockPanels];
#pragma unroll
    for (int panel = 0; panel < kBlockPanels; ++panel) {
      Panel scores = panel_of(sums, panel);
      policy.template cap<kStep>(scores, p_.score);
      const Panel capped = scores;
      const int key = work.first_key + panel * kStep;
      policy.template add_terms<kStep>(scores, p_.score, work.visibility, key);
      hide(scores, warp, work, rows, key);
      exponentiate(scores, queries);
      send(split(scores, capped, dropout, key, factors[panel]), warp, work, panel, kWeights);
    }

    multiply<kConfig.v_size, 0>(sums, warp / 4);
#pragma unroll
    for (int panel = 0; panel < kBlockPanels; ++panel) {
      send(score_gradients(panel_of(sums, panel), factors[panel], queries), warp, work, panel,
           kScoreGradients);
    }
  }

  /// The second consumer starts once the first has issued `kLead` steps.
  template <int kDepth, int kLead>
  __forceinline__ void multiply(Sums& sums, int consumer) {
    constexpr int kSteps = tile::panel_count(kDepth);
    if (kLead > 0 && consumer == 1) tile::named_barrier_sync(1, 256);
    const auto let_go = [&](int issued) {
      if (consumer == 0 && issued == tile::lesser(kLead, kSteps))
        tile::named_barrier_arrive(1, 256);
    };
    issue<tile::lesser(kDepth, kStep)>(sums, consumer, false);
    let_go(1);
#pragma unroll 1
    for (int step = 1; step < kDepth / kStep; ++step) {
      issue<kStep>(sums, consumer, true);
      let_go(step + 1);
      tile::wgmma_wait<1>();
      pipeline_.release();
    }
    if constexpr (kDepth > kStep && kDepth % kStep != 0) {
      issue<kDepth % kStep>(sums, consumer, true);
      let_go(kSteps);
      tile::wgmma_wait<1>();
      pipeline_.release();
    }
    tile::wgmma_wait<0>();
    tile::pin(sums);
    pipeline_.release();
  }

  template <int kDepth>
  __forceinline__ void issue(Sums& sums, int consumer, bool accumulate) {
    const u32 stage = pipeline_.take();
    const tile::SharedTile<Element, 64, kStep> left = {stage + consumer * kSquareBytes};
    const tile::SharedTile<Element, kBlockKeys, kStep> right = {stage + 2 * kSquareBytes};
    tile::wgmma_fence();
    tile::issue_from_shared<kBlockKeys, tile::ceil_div(kDepth, 16), Element, false>(
        sums.values, left, right, accumulate);
    tile::wgmma_commit();
  }

  static __forceinline__ Panel panel_of(const Sums& sums, int panel) {
    Panel part;
#pragma unroll
    for (int i = 0; i < Panel::kCount; ++i) part.values[i] = sums.values[panel * Panel::kCount + i];
    return part;
  }

  __forceinline__ void hide(Panel& scores, int warp, const ScoresWork& work, const ThreadRows& rows,
                            int key) const {
    const Band& band = p_.schedule.band;
    const ColumnRange unmasked = work.visibility.all(band, work.first_query + 16 * warp, 16);
    if (key >= unmasked.begin && key + kStep <= unmasked.end) return;
    RunMask<kStep>::template of_band<false>(band, work.visibility, rows, key)
        .apply(scores, minus_infinity());
  }

  __forceinline__ void exponentiate(Panel& scores, const QueryStatistics (&queries)[2]) const {
#pragma unroll
    for (int i = 0; i < Panel::kCount; ++i) {
      const float lse = queries[Panel::half(i)].lse;
      float& score = scores.values[i];
      score = tile::fast_exp2(kConfig.score.natural()
                                  ? (score - lse) * kLog2E
                                  : tile::multiply_add(score, p_.score.to_log2, -lse));
    }
  }

  /// Returns the weights that dropout leaves. `factors` are for dS: the weights times the slope of
  /// the cap, and negative where dropped.
  __forceinline__ RoundedPanel split(Panel weights, const Panel& capped,
                                     const DropoutRow (&dropout)[2], int key,
                                     RoundedPanel& factors) const {
    Panel exact = weights;
#pragma unroll
    for (int i = 0; i < Panel::kCount; ++i) {
      if constexpr (kConfig.score.softcap) {
        exact.values[i] *= 1 - capped.values[i] * capped.values[i];
      }
      if (kDropout &&
          !dropout[Panel::half(i)].keeps(key + tile::fragment_column() + Panel::column(i),
                                         p_.score.dropout.threshold)) {
        exact.values[i] = -exact.values[i];
        weights.values[i] = 0;
      }
    }
    tile::convert<kStep>(factors, exact);
    if constexpr (!kDropout && !kConfig.score.softcap) return factors;
    RoundedPanel rounded;
    tile::convert<kStep>(rounded, weights);
    return rounded;
  }

  __forceinline__ RoundedPanel score_gradients(Panel gradients, const RoundedPanel& factors,
                                               const QueryStatistics (&queries)[2]) const {
#pragma unroll
    for (int i = 0; i < Panel::kCount; ++i) {
      const u32 pair = factors.values[i / 2];
      float factor = widen(Element{static_cast<tile::u16>(i % 2 == 0 ? pair : pair >> 16)});
      float& gradient = gradients.values[i];
      if constexpr (kDropout) {
        gradient = factor > 0 ? gradient * p_.score.dropout.keep_scale : 0;
        factor = tile::absolute(factor);
      }
      gradient = factor * (gradient - queries[Panel::half(i)].delta);
    }
    RoundedPanel rounded;
    tile::convert<kStep>(rounded, gradients);
    return rounded;
  }

  __forceinline__ void send(const RoundedPanel& values, int warp, const ScoresWork& work, int panel,
                            Matrix matrix) const {
    send_rows<kStep>(values.values, warp, panel % 2, p_.matrices,
                     {0, 16 * warp, work.first_panel + panel, matrix, 0});
  }

  const ScoresParameters& p_;
  Pipeline<ScoresWork> pipeline_;
};

}  // namespace treadle::attention::wide_backward
