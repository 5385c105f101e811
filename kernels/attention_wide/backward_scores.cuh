// Writes one round's P and dS. backward_pipeline.cuh has the roles.
//
// In a tile of a whole block, S and dP take the same accumulator in turn, and P waits for dP in 16
// bits. P and dS then leave a panel at a time under the next product: all blocks keep in step, and
// a burst of their stores would stall them.
#pragma once

#include "attention/backward_output.cuh"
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
  static constexpr int kKeys = kConfig.tile_keys();
  static constexpr int kPanels = kKeys / kStep;
  using Sums = tile::Accumulator<kKeys>;
  using Panel = tile::Accumulator<kStep>;
  using RoundedPanel = tile::RegisterTile<Element, kStep>;
  using Policy = ScorePolicy<kConfig.score, kStep>;
  using Function = ScoreFunction<kConfig.score.function>;

 public:
  __forceinline__ explicit ScoresKernel(const ScoresParameters& parameters) : p_(parameters) {}

  __forceinline__ void run() {
    const bool measures = p_.bias_sums.mode == BiasSums::Mode::kFindLargest;
    pipeline_.run(
        &p_.schedule.boundaries[p_.round].claimed[measures ? 2 : 0],
        [&](int turn) { return produce(turn); },
        [&](int warp, const ScoresWork& work) { consume(warp, work); },
        [&](int warp) { finish(warp); });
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
    const int first_panel = (schedule.first_block(place) + block - round_start) * kBlockPanels;
#pragma unroll 1
    for (int panel = 0; panel < kBlockPanels; panel += kPanels) {
      const int key = keys.first + block * kBlockKeys + panel * kStep;
      if (key < keys.seen.end) produce_tile(place, key, keys.seen.end, first_panel + panel);
    }
    return true;
  }

  __forceinline__ void produce_tile(const StripPlace& place, int key, int key_end, int panel) {
    const PassSequence& sequence = place.entry->by_queries;
    const int query = place.strip * kTileRows;
    pipeline_.publish({.visibility = p_.schedule.visibility(*place.entry),
                       .batch = sequence.batch,
                       .head = place.head,
                       .first_query = query,
                       .first_key = key,
                       .first_panel = panel,
                       .statistics_start = place.head * p_.statistics.rows + sequence.query_row});
    const auto box = [&](const Input& input, i64 start, int first, int length) {
      return tile::row_box(input.rows.window, start + input.head_offset(place.head), first, length);
    };
    load(kConfig.qk_size, p_.q, box(p_.q, sequence.held_qk_start, query, sequence.rows), p_.k,
         box(p_.k, sequence.streamed_qk_start, key, key_end));
    load(kConfig.v_size, p_.output_gradient,
         box(p_.output_gradient, sequence.held_v_start, query, sequence.rows), p_.v,
         box(p_.v, sequence.streamed_v_start, key, key_end));
  }

  __forceinline__ void load(int size, const Input& left, const tile::RowBox& queries,
                            const Input& right, const tile::RowBox& keys) {
#pragma unroll 1
    for (int column = 0; column < size; column += kStep) {
      pipeline_.fill(tile::tile_bytes(kTileRows + kKeys, kStep), [&](u32 stage, u32 barrier) {
        load_panel(stage, left, queries, column, barrier);
        load_panel(stage + 2 * kSquareBytes, right, keys, column, barrier);
      });
    }
  }

  /// What a thread knows of its two rows.
  struct Queries {
    int warp;
    ThreadRows rows;
    QueryStatistics statistics[2];
    DropoutRow dropout[2];
  };

  __forceinline__ void consume(int warp, const ScoresWork& work) {
    Queries queries = {warp, ThreadRows(0, work.first_query + 16 * warp)};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      queries.statistics[half] = {-minus_infinity(), 0};
      if (queries.rows.token[half] >= work.visibility.rows) continue;
      const i64 at = work.statistics_start + queries.rows.token[half];
      queries.statistics[half] = p_.statistics.queries[at];
      if constexpr (kConfig.score.dropout) queries.dropout[half] = p_.statistics.dropout[at];
    }
    if constexpr (kKeys == kBlockKeys) {
      take_in_turn(work, queries);
    } else {
      take_together(work, queries);
    }
  }

  __forceinline__ void take_in_turn(const ScoresWork& work, const Queries& queries) {
    Sums sums;
    multiply<kConfig.qk_size>(sums, queries.warp, kScoreGradients);
    held_at_ = work.first_panel;
    Policy policy;
    policy.move_to(p_.score, work.visibility, work.batch, work.head, queries.rows);
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      Panel scores = panel_of(sums, panel);
      weigh(scores, policy, work, queries, panel);
      tile::convert<kStep>(held_[panel], scores);
    }
    // This never runs. Without a use here, ptxas sinks the exponentials into dP's product and
    // spills.
    if (work.first_panel < 0) {
#pragma unroll
      for (const RoundedPanel& weights : held_) {
        tile::store(tile::SharedTile<Element, 16, kStep>{shared_at(kOutboxAt)}, 0, weights);
      }
    }

    multiply<kConfig.v_size>(sums, queries.warp, kWeights);
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      Panel gradients = panel_of(sums, panel);
#pragma unroll
      for (int i = 0; i < Panel::kCount; ++i) {
        const u32 pair = held_[panel].values[i / 2];
        const float weight = widen(Element{static_cast<tile::u16>(i % 2 == 0 ? pair : pair >> 16)});
        gradients.values[i] =
            weight * (gradients.values[i] - queries.statistics[Panel::half(i)].delta);
      }
      tile::convert<kStep>(held_[panel], gradients);
    }
  }

  __forceinline__ void take_together(const ScoresWork& work, const Queries& queries) {
    Sums scores;
    Sums weight_gradients;
    multiply<kConfig.qk_size>(scores, queries.warp);
    multiply<kConfig.v_size>(weight_gradients, queries.warp);
    Policy policy;
    policy.move_to(p_.score, work.visibility, work.batch, work.head, queries.rows);
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      const int key = work.first_key + panel * kStep;
      Panel weights = panel_of(scores, panel);
      Panel gradients = panel_of(weight_gradients, panel);
      const Panel kept = weigh(weights, policy, work, queries, panel);
      differentiate(weights, gradients, queries, key);
      send(weights, queries.warp, 0, work.first_panel + panel, kWeights);
      if constexpr (kConfig.bias_gradient) {
        const BackwardWork place = {
            .visibility = work.visibility, .batch = work.batch, .first_head = work.head};
        add_to_bias_sums<kConfig.score.bias>(p_.bias_sums, place, queries.rows, key, gradients);
      }
      if constexpr (kConfig.score.softcap) {
#pragma unroll
        for (int i = 0; i < Panel::kCount; ++i) {
          gradients.values[i] *= 1 - kept.values[i] * kept.values[i];
        }
      }
      if constexpr (kConfig.score.function.present) {
        function_at(work, queries, key).pull_back(gradients, kept);
      }
      send(gradients, queries.warp, 1, work.first_panel + panel, kScoreGradients);
    }
  }

  /// Each step is waited out, and the other consumer's fills the gap. Any panels that are held go
  /// to `matrix`.
  template <int kDepth>
  __forceinline__ void multiply(Sums& sums, int warp, Matrix matrix = kWeights) {
    constexpr int kSteps = tile::panel_count(kDepth);
    const int consumer = warp / 4;
    const auto end_step = [&](int step) {
      tile::wgmma_wait<0>();
      tile::pin(sums);
      pipeline_.release();
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        if (step == panel * kSteps / kPanels) send_held(warp, panel, matrix);
      }
    };
    issue<tile::lesser(kDepth, kStep)>(sums, consumer, false);
    end_step(0);
#pragma unroll 1
    for (int step = 1; step < kDepth / kStep; ++step) {
      issue<kStep>(sums, consumer, true);
      end_step(step);
    }
    if constexpr (kDepth > kStep && kDepth % kStep != 0) {
      issue<kDepth % kStep>(sums, consumer, true);
      end_step(kSteps - 1);
    }
  }

  __forceinline__ void send_held(int warp, int panel, Matrix matrix) const {
    if (kKeys == kBlockKeys && held_at_ >= 0) {
      send(held_[panel], warp, panel % 2, held_at_ + panel, matrix);
    }
  }

  __forceinline__ void finish(int warp) const {
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) send_held(warp, panel, kScoreGradients);
    tile::tma_store_wait_read<0>();
  }

  template <int kDepth>
  __forceinline__ void issue(Sums& sums, int consumer, bool accumulate) {
    const u32 stage = pipeline_.take();
    const tile::SharedTile<Element, 64, kStep> left = {stage + consumer * kSquareBytes};
    const tile::SharedTile<Element, kKeys, kStep> right = {stage + 2 * kSquareBytes};
    tile::wgmma_fence();
    tile::issue_from_shared<kKeys, tile::ceil_div(kDepth, 16), Element, false>(sums.values, left,
                                                                               right, accumulate);
    tile::wgmma_commit();
  }

  static __forceinline__ Panel panel_of(const Sums& sums, int panel) {
    Panel part;
#pragma unroll
    for (int i = 0; i < Panel::kCount; ++i) part.values[i] = sums.values[panel * Panel::kCount + i];
    return part;
  }

  [[nodiscard]] __forceinline__ auto function_at(const ScoresWork& work, const Queries& queries,
                                                 int key) const {
    return Function(p_, work.visibility, work.batch, work.head, queries.rows, key);
  }

  /// Turns raw scores into weights. Returns what the slope of the cap or the function follows from.
  __forceinline__ Panel weigh(Panel& scores, const Policy& policy, const ScoresWork& work,
                              const Queries& queries, int panel) const {
    const int key = work.first_key + panel * kStep;
    policy.template cap<kStep>(scores, p_.score);
    Panel kept = scores;
    if constexpr (kConfig.score.function.present) {
      function_at(work, queries, key).template apply<kStep>(scores, kept);
    }
    policy.template add_terms<kStep>(scores, p_.score, work.visibility, key);
    const Band& band = p_.schedule.band;
    const ColumnRange unmasked =
        work.visibility.all(band, work.first_query + 16 * queries.warp, 16);
    if (key < unmasked.begin || key + kStep > unmasked.end) {
      RunMask<kStep>::template of_band<false>(band, work.visibility, queries.rows, key)
          .apply(scores, minus_infinity());
    }
#pragma unroll
    for (int i = 0; i < Panel::kCount; ++i) {
      const float lse = queries.statistics[Panel::half(i)].lse;
      float& score = scores.values[i];
      score = tile::fast_exp2(kConfig.score.natural()
                                  ? (score - lse) * kLog2E
                                  : tile::multiply_add(score, p_.score.to_log2, -lse));
    }
    return kept;
  }

  /// Turns dP into dS, and leaves the weights that dropout keeps.
  __forceinline__ void differentiate(Panel& weights, Panel& gradients, const Queries& queries,
                                     int key) const {
    const DropoutParameters& dropout = p_.score.dropout;
    const int own_key = key + tile::fragment_column();
#pragma unroll
    for (int i = 0; i < Panel::kCount; ++i) {
      const int half = Panel::half(i);
      const float weight = weights.values[i];
      float gradient = gradients.values[i];
      if constexpr (kConfig.score.dropout) {
        const bool is_kept =
            queries.dropout[half].keeps(own_key + Panel::column(i), dropout.threshold);
        gradient = is_kept ? gradient * dropout.keep_scale : 0;
        weights.values[i] = is_kept ? weight : 0;
      }
      gradients.values[i] = weight * (gradient - queries.statistics[half].delta);
    }
  }

  __forceinline__ void send(const RoundedPanel& values, int warp, int buffer, int panel,
                            Matrix matrix) const {
    send_rows<kStep>(values.values, warp, buffer, p_.matrices, {0, 16 * warp, panel, matrix, 0});
  }
  __forceinline__ void send(const Panel& values, int warp, int buffer, int panel,
                            Matrix matrix) const {
    RoundedPanel rounded;
    tile::convert<kStep>(rounded, values);
    send(rounded, warp, buffer, panel, matrix);
  }

  const ScoresParameters& p_;
  Pipeline<ScoresWork, kStageBytes> pipeline_;
  /// P or dS of a whole block, and its first panel in the workspace; negative before the first.
  RoundedPanel held_[kPanels] = {};
  int held_at_ = -1;
};

}  // namespace treadle::attention::wide_backward
