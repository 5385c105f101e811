// A warpgroup that computes the gradients of 64 rows of each tile.
//
// A step issues the previous step's gradient products and this block's scores. Once the former are
// done their operands' registers are free for dP, which is issued next. The weights are recomputed
// under it. Steps run on from tile to tile, so a tile's gradients are written in the next one.
#pragma once

#include "attention/backward_handover.cuh"
#include "attention/backward_output.cuh"
#include "attention/backward_query_sums.cuh"
#include "attention/backward_shared.cuh"
#include "attention/cell_mask.cuh"
#include "attention/mask.cuh"
#include "attention/rounding.cuh"
#include "attention/score.cuh"

namespace treadle::attention {

/// `kFirst` and `kSecond` say which of backward_config.h's gradients it computes.
template <BackwardConfig kConfig, bool kFirst, bool kSecond>
class BackwardConsumer {
  static constexpr int kBlock = kConfig.block;
  static constexpr bool kByKeys = kConfig.by_keys;
  static constexpr bool kGivesWeights = kConfig.split_roles && kSecond;
  static constexpr bool kTakesWeights = kConfig.split_roles && kFirst;
  static constexpr bool kSumsQueries = kConfig.sums_queries;
  static constexpr bool kFunction = kConfig.score.function.present;
  static constexpr bool kBias = kConfig.score.bias != Scalar::kNone;
  static constexpr bool kRounds = kConfig.score.rounding.any();
  static constexpr bool kPlanned = kConfig.planned();
  static constexpr bool kSilu = kConfig.score.silu;
  using Shared = BackwardShared<kConfig>;
  using Element = typename Shared::Element;
  using Scores = tile::Accumulator<kBlock>;

 public:
  /// `warp` counts from the first consumer's first.
  __forceinline__ BackwardConsumer(const BackwardParameters& parameters, int warp)
      : parameters_(parameters), warp_(warp), consumer_(warp / 4) {}

  __forceinline__ void run() {
    turns_.open();
    take_blank_stages();
    for (int previous_work = -1;; work_at_.advance(), held_at_.advance()) {
      Shared::work_ring().wait_full(work_at_);
      // The shuffles show the compiler that branches on these do not diverge.
      const bool finished = tile::shuffle(work().finished, 0) != 0;
      const int column_begin = tile::shuffle(work().column_begin, 0);
      const int unmasked_begin = tile::shuffle(work().unmasked[consumer_].begin, 0);
      const int unmasked_end = tile::shuffle(work().unmasked[consumer_].end, 0);
      int column = tile::shuffle(work().last_column, 0);
      if constexpr (kPlanned) column = cursor_.start(Shared::cell_ring(), consumer_);
      int head = 0;
      if (!finished) start_tile();

      for (bool first_step = true, last_step = false; !last_step; first_step = false) {
        const bool last_head = head + 1 == Shared::streamed_heads(parameters_);
        last_step = finished ||
                    (last_head && (kPlanned ? cursor_.is_last(column) : column == column_begin));
        if (finished) {
          run_out();
        } else if constexpr (kTakesWeights) {
          step_on_given_weights(column, head, last_step);
        } else {
          const bool masked = kPlanned ? cursor_.is_masked(column)
                                       : column < unmasked_begin || column + kBlock > unmasked_end;
          step(column, head, masked, last_step);
        }
        if (first_step && previous_work >= 0) write_gradients(previous_work);
        sums_started_ = !first_step;
        head = last_head ? 0 : head + 1;
        if (last_head)
          column =
              kPlanned ? cursor_.next(Shared::cell_ring(), column, consumer_) : column - kBlock;
      }
      if (finished) break;
      if constexpr (kSumsQueries) finish_query_sums();
      previous_work = work_at_.stage;
    }
    if constexpr (kSumsQueries) summer_.wait_for_additions();
    turns_.close();
    if constexpr (kFirst) rounding_.finish();
  }

 private:
  [[nodiscard]] __forceinline__ const BackwardWork& work() const {
    return Shared::work(work_at_.stage);
  }

  [[nodiscard]] __forceinline__ int warp_first_token(const BackwardWork& tile) const {
    const int row = 16 * (kConfig.split_roles ? warp_ % 4 : warp_);
    return tile.first_token + (row >> Shared::pack_shift(parameters_));
  }

  [[nodiscard]] __forceinline__ ThreadRows thread_rows(const BackwardWork& tile) const {
    return {Shared::pack_shift(parameters_), warp_first_token(tile)};
  }

  /// A bit for each run of the block's columns that the band hides from all of this warp's rows.
  [[nodiscard]] __forceinline__ int hidden_runs(int column) const {
    const ColumnRange seen = work().visibility.any(parameters_.order.band, warp_first_token(work()),
                                                   16 >> Shared::pack_shift(parameters_));
    const int first = column + kRun * tile::lane_index();
    return static_cast<int>(tile::ballot(first + kRun <= seen.begin || first >= seen.end));
  }

  [[nodiscard]] __forceinline__ auto function_at(int column, int head) const {
    return ScoreFunction<kConfig.score.function, kByKeys>(parameters_, work().visibility,
                                                          work().batch, work().first_head + head,
                                                          thread_rows(work()), column);
  }

  /// A stage that feeds a gradient product is released by the next step; the others are not held.
  __forceinline__ void take_blank_stages() {
    Shared::qk_ring().wait_full(at_);
    Shared::v_ring().wait_full(at_);
    if constexpr (!kFirst) release(Shared::qk_ring().empty(at_));
    if constexpr (!kSecond) release(Shared::v_ring().empty(at_));
    at_.advance();
  }

  __forceinline__ void start_tile() {
    if constexpr (!kByKeys && !kSilu) {
      const ThreadRows rows = thread_rows(work());
      const Statistics& statistics = parameters_.statistics;
      policy_.move_to(parameters_.score, work().visibility, work().batch, work().first_head, rows);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const i64 at =
            work().statistics_start + rows.head[half] * statistics.rows + rows.token[half];
        queries_[half] = {-minus_infinity(), 0};
        if (rows.token[half] >= work().visibility.rows) continue;
        queries_[half] = statistics.queries[at];
        if constexpr (kConfig.score.dropout) dropout_[half] = statistics.dropout[at];
      }
    }
    if constexpr (kConfig.held_in_registers) {
      Shared::held_ring(consumer_).wait_full(held_at_);
      if constexpr (!kTakesWeights) {
        tile::load(held_qk_, Shared::held_qk(consumer_, held_at_.stage), warp_ % 4 * 16);
      }
      if constexpr (kFirst) {
        tile::load(held_v_, Shared::held_v(consumer_, held_at_.stage), warp_ % 4 * 16);
      }
      tile::finish_reading();
      release(Shared::held_ring(consumer_).empty(held_at_));
    } else {
      Shared::held_ring(consumer_).wait_full(held_at_);
      if constexpr (kSumsQueries) Shared::held_ring(consumer_ ^ 1).wait_full(held_at_);
    }
  }

  /// The last tile's last gradient products.
  __forceinline__ void run_out() {
    if constexpr (!kFirst) Shared::v_ring().wait_full(previous_);
    turns_.wait();
    issue_gradient_products();
    turns_.pass();
    tile::wgmma_wait<0>();
  }

  /// The products that still need this tile's K.
  __forceinline__ void finish_query_sums() {
#pragma unroll 1
    for (int turn = 0; turn < 2; ++turn, summer_.advance()) {
      typename QuerySummer<kConfig>::Sums sums;
      turns_.wait();
      summer_.issue(sums, held_at_.stage);
      tile::wgmma_wait<0>();
      summer_.stage(sums);
      turns_.pass();
      summer_.send(parameters_, work(), 0, -1);
    }
    for (int consumer = 0; consumer < 2; ++consumer)
      release(Shared::held_ring(consumer).empty(held_at_));
  }

  __forceinline__ void step(int column, int head, bool masked, bool frees_held) {
    Scores scores;
    Scores gradients;
    if constexpr (!kFirst) Shared::v_ring().wait_full(previous_);
    turns_.wait();
    if constexpr (kSumsQueries) {
      typename QuerySummer<kConfig>::Sums sums;
      summer_.issue(sums, held_at_.stage);
      issue_gradient_products();
      tile::wgmma_wait<1>();
      summer_.stage(sums);
      // ptxas reuses the sums' registers only once nothing is in flight. The other consumer's
      // products fill that gap.
      turns_.pass();
      tile::wgmma_wait<0>();
    } else {
      issue_gradient_products();
    }
    Shared::qk_ring().wait_full(at_);
    ColumnValues lse(Shared::columns(at_.stage).lse);
    if constexpr (kReadsEarly) lse.read(0, kEarly);
    issue_scores(scores, held_qk_, Shared::held_qk(consumer_, held_at_.stage),
                 Shared::streamed_qk()[at_.stage]);
    if constexpr (kFirst) Shared::v_ring().wait_full(at_);
    tile::wgmma_wait<1>();
    if constexpr (kFirst) {
      issue_scores(gradients, held_v_, Shared::held_v(consumer_, held_at_.stage),
                   Shared::streamed_v()[at_.stage]);
    }
    if constexpr (!kSumsQueries) turns_.pass();
    if constexpr (kFirst) release(Shared::qk_ring().empty(previous_));
    if constexpr (kSecond) release(Shared::v_ring().empty(previous_));
    if constexpr (kSumsQueries) summer_.send(parameters_, work(), column, head);
    if constexpr (kByKeys) {
      policy_.move_to(parameters_.score, work().visibility, work().batch, work().first_head + head,
                      thread_rows(work()));
    }

    if constexpr (kConfig.score.dropout && !kConfig.streams_dropout()) load_dropout(column, head);
    [[maybe_unused]] const auto planned_mask = find_planned_mask(column, masked);

    tile::wgmma_wait<kFirst ? 1 : 0>();
    tile::pin(scores);
    policy_.template cap<kBlock>(scores, parameters_.score);
    // What the slope of the cap or of the function follows from.
    Scores capped = scores;
    if constexpr (kFunction) function_at(column, head).template apply<kBlock>(scores, capped);
    add_terms(scores, column, head);
    if constexpr (kPlanned) {
      if (masked) planned_mask.apply(scores, hidden_score<kConfig.score>());
    } else if (masked) {
      RunMask<kBlock>::template of_band<kByKeys>(parameters_.order.band, work().visibility,
                                                 thread_rows(work()), column)
          .apply(scores, hidden_score<kConfig.score>());
    }
    if constexpr (kReadsEarly) lse.read(kEarly, Scores::kCount);
    exponentiate<0, kEarly>(scores, lse);
    if constexpr (kFirst) {
      // This passes at once. It ends the basic block, or ptxas would hoist the wait.
      Shared::v_ring().wait_full(at_);
      tile::wgmma_wait<0>();
      tile::pin(gradients);
      if constexpr (!kSecond) release(Shared::v_ring().empty(at_));
    }
    if constexpr (!kConfig.held_in_registers && !kSumsQueries) {
      release(Shared::held_ring(consumer_).empty(held_at_), frees_held);
    }
    exponentiate<kEarly, Scores::kCount>(scores, lse);
    differentiate(scores, gradients, capped, column, head,
                  kSkipsRuns && masked ? hidden_runs(column) : 0);
    if constexpr (kSumsQueries) {
      summer_.keep(score_gradients_);
      summer_.advance();
    }
    if constexpr (!kFirst) {
      tile::sync_warp();
      release(Shared::qk_ring().empty(at_));
    }
    previous_ = at_;
    at_.advance();
  }

  /// By keys: a lane takes the keys of two neighbouring queries of the block.
  __forceinline__ void load_dropout(int column, int head) {
    static_assert(kBlock == 64);
    const Statistics& statistics = parameters_.statistics;
    const DropoutRow* const rows =
        statistics.dropout + work().statistics_start + head * statistics.rows;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int query = column + 2 * tile::lane_index() + i;
      dropout_[i] = query < work().column_end ? rows[query] : DropoutRow{};
    }
  }

  /// By keys: that of the query of `values[i]`.
  [[nodiscard]] __forceinline__ DropoutRow dropout_of_column(int i) const {
    if constexpr (kConfig.streams_dropout())
      return Shared::columns(at_.stage).dropout[own_place(i)];
    const int lane = i / 4 * 4 + tile::thread_index() % 4;
    return {tile::shuffle(dropout_[i % 2].start, lane), tile::shuffle(dropout_[i % 2].mask, lane)};
  }

  /// Also asks for the next step's bias.
  __forceinline__ void add_terms(Scores& scores, int column, int head) const {
    const ScoreParameters& score = parameters_.score;
    if constexpr (kByKeys && kBias) {
      policy_.add_terms_by_keys(scores, score, work().visibility, column, thread_rows(work()));
      const bool is_last = head + 1 == Shared::streamed_heads(parameters_);
      policy_.bias().template prefetch_by_keys<kBlock>(
          score.bias, is_last ? column - kBlock : column, is_last ? -head : 1);
    } else {
      policy_.template add_terms<kBlock, true>(scores, score, work().visibility, column);
      if constexpr (kBias) policy_.bias().template prefetch<kBlock>(score.bias, column - kBlock);
    }
  }

  /// Ahead of the wait for the scores, since a plan's detail comes from global memory.
  [[nodiscard]] __forceinline__ auto find_planned_mask(int column, bool masked) const {
    if constexpr (kPlanned) {
      auto mask = blank_cell_mask<kConfig.mask, kBlock, kByKeys>();
      if (masked) {
        mask.find({parameters_.mask.detail, parameters_.order.band, work().visibility,
                   work().unmasked[consumer_], cursor_.detail(Shared::cell_ring()),
                   cursor_.seen_cells(Shared::cell_ring(), column, consumer_), column},
                  thread_rows(work()));
      }
      return mask;
    } else {
      return false;
    }
  }

  __forceinline__ void step_on_given_weights(int column, int head, bool frees_held) {
    Scores weights;
    Scores gradients;
    turns_.wait();
    issue_gradient_products();
    Shared::v_ring().wait_full(at_);
    issue_scores(gradients, held_v_, Shared::held_v(consumer_, held_at_.stage),
                 Shared::streamed_v()[at_.stage]);
    tile::wgmma_wait<1>();
    turns_.pass();
    release(Shared::qk_ring().empty(previous_));
    Shared::qk_ring().wait_full(at_);
    Scores kept;
    handover_.take(weights, kept);
    ColumnValues deltas(Shared::columns(at_.stage).delta);
    if constexpr (kReadsEarly) deltas.read(0, Scores::kCount);

    tile::wgmma_wait<0>();
    tile::pin(gradients);
    release(Shared::v_ring().empty(at_));
    if constexpr (!kConfig.held_in_registers) {
      release(Shared::held_ring(consumer_).empty(held_at_), frees_held);
    }
#pragma unroll
    for (int i = 0; i < Scores::kCount; ++i) {
      const float weight = weights.values[i];
      gradients.values[i] =
          score_gradient(kConfig.score.dropout ? tile::absolute(weight) : weight,
                         gradients.values[i], kSilu ? 0 : deltas.of(i), weight > 0);
    }
    if constexpr (kConfig.hands_over_kept()) function_at(column, head).pull_back(gradients, kept);
    keep_gradients(gradients);
    previous_ = at_;
    at_.advance();
  }

  /// With SiLU, `weight` is what `differentiate_silu` leaves, and the result is twice dS.
  [[nodiscard]] __forceinline__ float score_gradient(float weight, float weight_gradient,
                                                     float delta, bool kept) const {
    if constexpr (kSilu) return tile::multiply_add(weight, weight_gradient, weight_gradient);
    const float scaled = weight_gradient * parameters_.score.dropout.keep_scale;
    // This shares its choice with the weight's, but takes more registers.
    if constexpr (kSkipsRuns) return tile::multiply_add(kept ? weight : 0, scaled, -weight * delta);
    if constexpr (kConfig.score.dropout) weight_gradient = kept ? scaled : 0;
    return weight * (weight_gradient - delta);
  }

  __forceinline__ void issue_gradient_products() {
    tile::wgmma_fence();
    if constexpr (kSecond) {
      tile::multiply_accumulate<kBlock>(second_, weights_, Shared::streamed_v()[previous_.stage],
                                        sums_started_);
    }
    if constexpr (kFirst) {
      tile::multiply_accumulate<kBlock>(first_, score_gradients_,
                                        Shared::streamed_qk()[previous_.stage], sums_started_);
    }
    tile::wgmma_commit();
  }

  template <class InRegisters, class InShared, class Streamed>
  static __forceinline__ void issue_scores(Scores& scores, const InRegisters& in_registers,
                                           InShared in_shared, Streamed streamed) {
    tile::wgmma_fence();
    if constexpr (kConfig.held_in_registers) {
      tile::multiply_transposed<kBlock>(scores, in_registers, streamed);
    } else {
      tile::multiply_transposed<kBlock>(scores, in_shared, streamed);
    }
    tile::wgmma_commit();
  }

  /// Where the statistics of `values[i]`'s query lie in this stage.
  static __forceinline__ int own_place(int i) {
    return 2 * tile::fragment_column() + Shared::Columns::place(Scores::column(i));
  }

  /// A statistic of each of the thread's columns.
  struct ColumnValues {
    const float* own;
    tile::Floats<4> fours[Scores::kCount / 8];

    __forceinline__ explicit ColumnValues(const float* from) : own(from + own_place(0)) {}

    /// For scores `begin` to `end`, both multiples of 8.
    __forceinline__ void read(int begin, int end) {
#pragma unroll
      for (int i = begin; i < end; i += 8) {
        fours[i / 8] = *reinterpret_cast<const tile::Floats<4>*>(own + 2 * i);
      }
    }

    /// For score i, as i rises.
    __forceinline__ float of(int i) {
      if (!kReadsEarly && i % 8 == 0) read(i, i + 8);
      return fours[i / 8].values[i / 4 % 2 * 2 + i % 2];
    }
  };

  template <int kBegin, int kEnd>
  __forceinline__ void exponentiate(Scores& scores, ColumnValues& columns) {
    if constexpr (kSilu) {
      differentiate_silu<kBegin, kEnd, kSecond>(scores, weights_);
    } else {
#pragma unroll
      for (int i = kBegin; i < kEnd; ++i) {
        const float lse = kByKeys ? columns.of(i) : queries_[Scores::half(i)].lse;
        float& score = scores.values[i];
        score = tile::fast_exp2(kConfig.score.natural()
                                    ? (score - lse) * kLog2E
                                    : tile::multiply_add(score, parameters_.score.to_log2, -lse));
      }
    }
  }

  /// Turns dP into dS from score `begin` on, and drops weights.
  __forceinline__ void differentiate_run(Scores& weights, Scores& gradients, ColumnValues& deltas,
                                         const ThreadRows& rows, int column, int begin) const {
    const DropoutParameters& dropout = parameters_.score.dropout;
    const int own_column = column + tile::fragment_column();
    [[maybe_unused]] DropoutRow pair[2];
#pragma unroll
    for (int i = begin; i < begin + kRun / 2; ++i) {
      const int half = Scores::half(i);
      bool kept = true;
      if constexpr (kConfig.score.dropout && kByKeys) {
        if (half == 0) pair[i % 2] = dropout_of_column(i);
        kept = pair[i % 2].keeps(rows.token[half], dropout.threshold);
      } else if constexpr (kConfig.score.dropout) {
        kept = dropout_[half].keeps(own_column + Scores::column(i), dropout.threshold);
      }
      if constexpr (kFirst) {
        const float delta = kConfig.streams_statistics() ? deltas.of(i) : queries_[half].delta;
        gradients.values[i] = score_gradient(weights.values[i], gradients.values[i], delta, kept);
      } else {
        // dS is linear in the weight, so the cap's slope can go with it. Its sign says if it is
        // kept.
        gradients.values[i] = kept ? weights.values[i] : -weights.values[i];
      }
      if (!kept) weights.values[i] = 0;
    }
  }

  /// Also rounds the operands of the gradient products. `hidden` is from `hidden_runs`.
  __forceinline__ void differentiate(Scores& weights, Scores& gradients, const Scores& capped,
                                     int column, int head, int hidden) {
    const ThreadRows rows = thread_rows(work());
    ColumnValues deltas(Shared::columns(at_.stage).delta);
    if constexpr (kReadsEarly && kFirst) deltas.read(0, Scores::kCount);
#pragma unroll
    for (int run = 0; run < kBlock / kRun; ++run) {
      if ((hidden >> run & 1) == 0) {
        differentiate_run(weights, gradients, deltas, rows, column, run * kRun / 2);
        continue;
      }
#pragma unroll
      for (int i = 0; i < kRun / 2; ++i) gradients.values[run * kRun / 2 + i] = 0;
    }
    if constexpr (kConfig.bias_gradient && !kByKeys) {
      add_to_bias_sums<kConfig.score.bias>(parameters_.bias_sums, work(), rows, column, gradients);
    }
    if constexpr (kConfig.score.softcap) {
#pragma unroll
      for (int i = 0; i < Scores::kCount; ++i) {
        gradients.values[i] *= 1 - capped.values[i] * capped.values[i];
      }
    }
    if constexpr (kFunction && !kConfig.hands_over_kept()) {
      function_at(column, head).pull_back(gradients, capped);
    }
    if constexpr (kGivesWeights) handover_.give(gradients, capped);
    if constexpr (kFirst) keep_gradients(gradients);
    if constexpr (kSecond && !kSilu) {
      if constexpr (kRounds) rounding_.round_weights(weights, rows, work().visibility.rows);
      tile::convert<kBlock>(weights_, weights);
    }
    if constexpr (kConfig.bias_gradient && kByKeys) {
      // Last, when the weights have left their registers.
      static_assert(!kConfig.score.softcap && !kFunction && !kRounds);
      tile::pin(weights_);
      add_to_bias_sums_by_keys(parameters_.bias_sums, work().visibility, work().batch,
                               work().first_head + head, rows, column, gradients);
    }
  }

  __forceinline__ void keep_gradients(Scores& gradients) {
    if constexpr (kRounds)
      rounding_.round_gradients(gradients, thread_rows(work()), work().visibility.rows);
    tile::convert<kBlock>(score_gradients_, gradients);
  }

  __forceinline__ void write_gradients(int work_stage) {
    const BackwardWork& tile = Shared::work(work_stage);
    const ThreadRows rows = thread_rows(tile);
    const int shift = Shared::pack_shift(parameters_);
    if constexpr (kFirst) {
      tile::pin(first_);
      write_gradient<Element, kConfig>(parameters_.first, tile, tile.first_start, tile.first_rows,
                                       shift, rows, first_, parameters_.scale);
    }
    if constexpr (kSecond) {
      tile::pin(second_);
      write_gradient<Element, kConfig>(
          parameters_.second, tile, tile.second_start, tile.second_rows, shift, rows, second_,
          output_scale<kConfig.score>(parameters_.score, tile.batch, tile.first_head));
    }
    tile::sync_warp();
    release(Shared::work_ring().empty({work_stage}));
  }

  __forceinline__ void release(u32 barrier, bool now = true) const {
    if (now & first_lane_) tile::mbarrier_arrive(barrier);
  }

  /// Dropout's hashes bound a step, and padding takes much of these large blocks. The other kernels
  /// lack the registers to skip it.
  static constexpr bool kSkipsRuns = kConfig.score.dropout && kConfig.device_lengths &&
                                     kSumsQueries && kConfig.splits_by_queries() && !kBias &&
                                     !kConfig.score.alibi;
  static constexpr int kRun = kSkipsRuns ? 32 : kBlock;
  /// Scores that are exponentiated ahead of the wait for dP: about as many as its time allows.
  static constexpr int kEarly = Scores::kCount / 16 * 8;
  /// Where there are registers for it, the columns' statistics are read well before their use: the
  /// score products take nearly all of shared memory's bandwidth, and other reads wait.
  static constexpr bool kReadsEarly = kConfig.streams_statistics() && kBlock <= 64 &&
                                      kConfig.tile_registers() <= 192 &&
                                      !(kPlanned && kSumsQueries);

  const BackwardParameters& parameters_;
  const int warp_;
  const int consumer_;
  const tile::Turns<kConfig.consumers> turns_ = {consumer_};
  const bool first_lane_ = tile::lane_index() == 0;
  typename Shared::WorkRing::Position work_at_;
  typename Shared::HeldRing::Position held_at_;
  /// This step's stage of both streamed tensors, and the previous step's.
  typename Shared::StreamRing::Position at_, previous_;

  Handover<kConfig> handover_;
  QuerySummer<kConfig> summer_{warp_};
  /// By keys a bias often cannot be read in pairs, so its loads need to be in flight together.
  ScorePolicy<kConfig.score, kBlock, kByKeys ? 64 : 16> policy_;
  BackwardRounding<kConfig.score.rounding, kByKeys> rounding_{parameters_.rounding};
  QueryStatistics queries_[2] = {};
  DropoutRow dropout_[2] = {};
  tile::RegisterTile<Element, kConfig.qk_depth()> held_qk_ = {};
  tile::RegisterTile<Element, kConfig.v_depth()> held_v_ = {};
  /// P and dS of the previous step.
  tile::RegisterTile<Element, kBlock> weights_ = {}, score_gradients_ = {};
  tile::Accumulator<kConfig.qk_size> first_ = {};
  tile::Accumulator<kConfig.v_size> second_ = {};
  /// False for a tile's first gradient products, which overwrite the sums.
  bool sums_started_ = false;
  typename Shared::template Cursor<true> cursor_;
};

}  // namespace treadle::attention
