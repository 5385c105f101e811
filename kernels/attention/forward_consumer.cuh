// A warpgroup that computes 64 rows of each tile.
//
// A step is: issue Q K^T; issue the previous step's P V; take the row maxima under it;
// exponentiate. The time of one warp through that chain bounds the kernel, so other work goes where
// the warp would wait: after the first issue, or between the exponentials.
//
// ptxas serialises the products if branches rejoin while one is in flight, or if a batch holds a
// branch. So every width of a product has its own code up to its wait. Each copy of a step is about
// a quarter of the time to compile, so a tile's first step shares its code with the masked ones.
#pragma once

#include "attention/cell_mask.cuh"
#include "attention/forward_output.cuh"
#include "attention/forward_shared.cuh"
#include "attention/mask.cuh"
#include "attention/rounding.cuh"
#include "attention/score.cuh"
#include "attention/softmax.cuh"

namespace treadle::attention {

template <ForwardConfig kConfig>
class Consumer {
  static constexpr int kBlock = kConfig.key_block;
  static constexpr int kWidthStep = kConfig.width_step;
  static constexpr bool kPlanned = kConfig.planned();
  static constexpr bool kIntervals = kConfig.mask == MaskForm::kIntervals;
  using Shared = ForwardShared<kConfig>;
  using Element = typename Shared::Element;
  using Writer = OutputWriter<kConfig>;
  using Scores = tile::Accumulator<kBlock>;

 public:
  /// `warp` counts from the first consumer's first.
  __forceinline__ Consumer(const ForwardParameters& parameters, int warp)
      : parameters_(parameters), warp_(warp), consumer_(warp / 4) {}

  __forceinline__ void run() {
    turns_.open();
    for (bool first = true;;) {
      if (first) start_tile();
      run_edge_step<kWidthStep>(first);
      if (first) {
        finish_previous_tile();
        if (finished_) break;
        if (unmasked_.end < 0) skip_tile();
      }
      if (key_ >= key_begin_ && !masked()) {
#pragma unroll 1
        do {
          run_inner_steps();
        } while (kPlanned ? key_ >= 0 && !masked() : key_ >= unmasked_.begin);
      }
      rescale_output();
      first = key_ < key_begin_;
      if (first) {
        write_softmax_of_part();
        work_at_.advance();
        q_at_.advance();
      }
    }
    turns_.close();
    Writer::wait_for_stores();
  }

 private:
  [[nodiscard]] __forceinline__ const Work& work() const { return Shared::work(work_at_.stage); }
  [[nodiscard]] __forceinline__ const Share& share() const { return work().shares[consumer_]; }

  [[nodiscard]] __forceinline__ int warp_first_token(const Work& tile) const {
    return tile.shares[consumer_].first_token + (warp_ % 4 * 16 >> parameters_.pack_shift);
  }

  [[nodiscard]] __forceinline__ ThreadRows thread_rows() const {
    return {parameters_.pack_shift, warp_first_token(work())};
  }

  [[nodiscard]] __forceinline__ bool masked() const {
    if constexpr (kPlanned) return cursor_.is_masked(key_);
    return key_ < unmasked_.begin || key_ + kBlock > unmasked_.end;
  }

  __forceinline__ void next_key() {
    if constexpr (kPlanned) {
      key_ = cursor_.next(Shared::cell_ring(), key_, consumer_);
    } else {
      key_ -= kBlock;
    }
  }

  [[nodiscard]] __forceinline__ u32 seen_cells() const {
    return cursor_.seen_cells(Shared::cell_ring(), key_, consumer_);
  }

  [[nodiscard]] __forceinline__ PlannedBlock planned_block() const {
    return {parameters_.mask.detail,
            parameters_.order.band,
            work().visibility,
            share().unmasked,
            cursor_.detail(Shared::cell_ring()),
            seen_cells(),
            key_};
  }

  template <int kWidth>
  [[nodiscard]] __forceinline__ auto find_mask(bool masked) const {
    if constexpr (kPlanned) {
      auto mask = blank_cell_mask<kConfig.mask, kWidth, false>();
      if constexpr (kIntervals) {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const int token = (16 * warp_ + tile::fragment_row(half)) >> parameters_.pack_shift;
          const ColumnRange keys = Shared::first_range(work_at_.stage, token);
          mask.set_row(half, keys.begin - key_, keys.end - key_);
        }
        if constexpr (kConfig.more_intervals) {
          if (masked) mask.find(planned_block(), thread_rows(), 1);
        }
      } else if (masked) {
        mask.find(planned_block(), thread_rows());
      }
      return mask;
    } else {
      return RunMask<kWidth>::template of_band<false>(parameters_.order.band, work().visibility,
                                                      thread_rows(), key_);
    }
  }

  __forceinline__ void start_tile() {
    tile::mbarrier_wait(
        kPlanned ? Shared::plan_read(work_at_.stage) : Shared::work_ring().full(work_at_),
        work_at_.parity);
    // The shuffles show the compiler that branches on these do not diverge.
    finished_ = tile::shuffle(work().finished, 0) != 0;
    last_width_ = tile::shuffle(share().last_width, 0);
    unmasked_ = {tile::shuffle(share().unmasked.begin, 0), tile::shuffle(share().unmasked.end, 0)};
    key_ = tile::shuffle(work().last_key, 0);
    if constexpr (kPlanned) {
      cursor_.take_word(Shared::cell_ring(), consumer_);
    } else {
      key_begin_ = finished_ ? -1 : tile::shuffle(work().key_begin, 0);
    }
    if (finished_) return;

    const ThreadRows rows = thread_rows();
    policy_.move_to(parameters_.score, work().visibility, work().batch, work().first_head, rows);
    if constexpr (kConfig.score.dropout) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        dropout_[half] =
            dropout_row_of(parameters_.score, work().batch, work().first_head, rows, half);
      }
    }
    if constexpr (kConfig.score.rounding.any()) {
      rounding_.move_to(parameters_.lse_data + work().lse_start, parameters_.lse, rows,
                        tile::lesser(work().visibility.rows, work().lse_rows));
    }
    Shared::q_ring(consumer_).wait_full(q_at_);
    if constexpr (kConfig.q_in_registers) {
      tile::load(q_, Shared::q(consumer_, q_at_.stage), warp_ % 4 * 16);
      tile::finish_reading();
      release(Shared::q_ring(consumer_).empty(q_at_));
    }
  }

  /// A masked block, or the tile's last block of keys. That one comes `first`, and takes the
  /// narrowest step that covers it.
  template <int kWidth>
  __forceinline__ void run_edge_step(bool first) {
    if constexpr (kWidth >= kBlock) {
      // The widest heads with a bias or a plan spill if the two kinds of step share their code.
      constexpr bool kApart =
          kConfig.v_size > 192 && (kConfig.score.bias != Scalar::kNone || kPlanned);
      if (kApart && !first) {
        edge_step<kBlock>(false, true);
      } else {
        edge_step<kBlock>(first, masked());
      }
    } else if (first && last_width_ <= kWidth) {
      edge_step<kWidth>(true, true);
    } else {
      run_edge_step<kWidth + kWidthStep>(first);
    }
  }

  /// A first step's P V is the previous tile's last, so it also writes that tile's O.
  template <int kWidth>
  __forceinline__ void edge_step(bool first, bool masked) {
    // A plan's detail comes from global memory, which P V should not wait for. Three consumers
    // have the registers to read it only ahead of the scores.
    constexpr bool kReadsDetail = kPlanned && (!kIntervals || kConfig.more_intervals);
    constexpr bool kMasksEarly = kReadsDetail && kConfig.consumers == 3;
    decltype(find_mask<kWidth>(masked)) mask;
    if constexpr (kMasksEarly) mask = find_mask<kWidth>(masked);
    Scores scores;
    issue_scores<kWidth>(scores);
    const Work& previous = Shared::work(previous_stage_);
    Writer writer(parameters_, previous, warp_, warp_first_token(previous));
    if (first) {
      writer.finish(softmax_);
      softmax_ = {};
    }
    if constexpr (!kReadsDetail) mask = find_mask<kWidth>(masked);
    issue_values();
    if constexpr (kReadsDetail && !kMasksEarly) mask = find_mask<kWidth>(masked);
    prefetch_bias();
    tile::wgmma_wait<1>();
    start_softmax<kWidth>(scores, [&] {
      if (masked) mask.apply(scores, hidden_score<kConfig.score>());
    });
    wait_for_values();
    output_started_ = !first;
    // Each branch is one basic block, so that staging O fills the gaps between the exponentials.
    if (first) {
      // Direct stores need the registers that the scores give up.
      if constexpr (kConfig.staged_output) writer.store(output_);
      finish_softmax<kWidth>(scores);
      if constexpr (!kConfig.staged_output) writer.store(output_);
      rescale_[0] = rescale_[1] = 1;
    } else {
      finish_softmax<kWidth>(scores);
    }
    next_key();
  }

  /// Intervals leave long runs of neighbouring blocks, which need not ask the cursor at each step.
  __forceinline__ void run_inner_steps() {
    if constexpr (kIntervals) {
      const int last = cursor_.skip_unmasked(key_);
#pragma unroll 1
      do {
        run_inner_step();
        key_ -= kBlock;
      } while (key_ >= last);
      key_ = cursor_.next(Shared::cell_ring(), last, consumer_);
    } else {
      run_inner_step();
      next_key();
    }
  }

  __forceinline__ void run_inner_step() {
    Scores scores;
    issue_scores<kBlock>(scores);
    rescale_output();
    issue_values();
    prefetch_bias();
    tile::wgmma_wait<1>();
    start_softmax<kBlock>(scores, [] {});
    wait_for_values();
    finish_softmax<kBlock>(scores);
  }

  /// Keeps up with the rings where the warpgroup has no rows.
  __forceinline__ void skip_tile() {
    for (; key_ >= key_begin_; next_key(), kv_at_.advance()) {
      Shared::k_ring().wait_full(kv_at_);
      Shared::v_ring().wait_full(kv_at_);
      turns_.wait();
      turns_.pass();
      release_keys();
      release_in_cluster(Shared::v_ring().empty(kv_at_));
    }
  }

  __forceinline__ void release_keys() const {
    release_in_cluster(Shared::k_ring().empty(kv_at_));
    if constexpr (!kConfig.q_in_registers) {
      const bool is_last = kPlanned ? cursor_.is_last(key_) && !finished_ : key_ == key_begin_;
      release(Shared::q_ring(consumer_).empty(q_at_), is_last);
    }
  }

  template <int kWidth>
  __forceinline__ void issue_scores(Scores& scores) {
    Shared::k_ring().wait_full(kv_at_);
    turns_.wait();
    tile::wgmma_fence();
    if constexpr (kConfig.q_in_registers) {
      tile::multiply_transposed<kWidth>(scores, q_, Shared::k()[kv_at_.stage]);
    } else {
      tile::multiply_transposed<kWidth>(scores, Shared::q(consumer_, q_at_.stage),
                                        Shared::k()[kv_at_.stage]);
    }
    tile::wgmma_commit();
  }

  __forceinline__ void issue_values() {
    Shared::v_ring().wait_full(kv_at_);
    tile::wgmma_fence();
    tile::multiply_accumulate<kBlock>(output_, weights_, Shared::v()[kv_at_.stage],
                                      output_started_);
    tile::wgmma_commit();
    output_started_ = true;
    turns_.pass();
  }

  __forceinline__ void wait_for_values() {
    // This passes at once. It ends the basic block, or ptxas would hoist the wait over the maxima.
    Shared::v_ring().wait_full(kv_at_);
    tile::wgmma_wait<0>();
    tile::pin(output_);
    release_in_cluster(Shared::v_ring().empty(kv_at_));
  }

  /// For the next block. Wide values beside a wide O would spill.
  __forceinline__ void prefetch_bias() const {
    constexpr int kBytes = sizeof(typename ScalarType<kConfig.score.bias>::Type);
    if constexpr (kConfig.score.bias != Scalar::kNone && (kConfig.v_size <= 64 || kBytes <= 2))
      policy_.bias().template prefetch<kBlock>(parameters_.score.bias, key_ - kBlock);
  }

  /// The part that leaves P's registers alone, and so can run under P V.
  template <int kWidth, class Mask>
  __forceinline__ void start_softmax(Scores& scores, Mask mask) {
    tile::pin<kWidth>(scores);
    release_keys();
    policy_.template cap<kWidth>(scores, parameters_.score);
    if constexpr (kConfig.score.function.present) {
      ScoreFunction<kConfig.score.function>(parameters_, work().visibility, work().batch,
                                            work().first_head, thread_rows(), key_)
          .template apply<kWidth>(scores, scores);
    }
    policy_.template add_terms<kWidth, true>(scores, parameters_.score, work().visibility, key_);
    mask();
    softmax_.template raise_peak<kWidth>(scores, parameters_.score.to_log2, rescale_);
    softmax_.template exponentiate<kWidth, 0, tile::lesser(kConfig.overlap, kWidth / 2)>(
        scores, parameters_.score.to_log2);
    // This holds the exponentials too, which the sums depend on.
    if constexpr (!kConfig.score.silu) {
      for (float& sum : softmax_.sum) tile::pin(sum);
    }
  }

  template <int kWidth>
  __forceinline__ void finish_softmax(Scores& scores) {
    softmax_.template exponentiate<kWidth, tile::lesser(kConfig.overlap, kWidth / 2), kWidth / 2>(
        scores, parameters_.score.to_log2);
    if constexpr (kConfig.score.dropout)
      drop_weights<kWidth>(scores, dropout_, parameters_.score, key_);
    if constexpr (kConfig.score.rounding.any()) rounding_.apply<kWidth>(scores, softmax_);
    // P V always runs at full width.
    if constexpr (kWidth < kBlock) weights_ = {};
    tile::convert<kWidth>(weights_, scores);
    kv_at_.advance();
  }

  __forceinline__ void rescale_output() {
    if constexpr (!kConfig.score.silu) {
      if (!tile::any_lane(rescale_[0] != 1 || rescale_[1] != 1)) return;
#pragma unroll
      for (int i = 0; i < output_.kCount; ++i) output_.values[i] *= rescale_[output_.half(i)];
    }
  }

  __forceinline__ void write_softmax_of_part() const {
    Writer::write_part(parameters_, work(), warp_, [&](int half, i64 row, bool is_real) {
      const tile::Floats<2> terms = {{softmax_.peak[half], tile::quad_sum(softmax_.sum[half])}};
      if (is_real && tile::fragment_column() == 0)
        reinterpret_cast<tile::Floats<2>*>(parameters_.parts.terms)[row] = terms;
    });
  }

  __forceinline__ void finish_previous_tile() {
    const Work& previous = Shared::work(previous_stage_);
    Writer::write_part(parameters_, previous, warp_, [&](int half, i64 row, bool is_real) {
      if (is_real)
        tile::store_float_row(parameters_.parts.outputs + row * kConfig.v_size, output_, half, 1);
    });
    Writer::send(parameters_, previous, warp_, warp_first_token(previous));
    tile::sync_warp();
    release(Shared::work_ring().empty({previous_stage_}), previous_stage_ != kWorkStages);
    previous_stage_ = work_at_.stage;
  }

  __forceinline__ void release(u32 barrier, bool now = true) const {
    if (now & first_lane_) tile::mbarrier_arrive(barrier);
  }

  __forceinline__ void release_in_cluster(u32 barrier) const {
    if constexpr (!kConfig.multicast) {
      release(barrier);
    } else if (tile::lane_index() < parameters_.cluster) {
      tile::mbarrier_arrive_at(barrier, tile::lane_index());
    }
  }

  const ForwardParameters& parameters_;
  const int warp_;
  const int consumer_;
  const tile::Turns<kConfig.consumers> turns_ = {consumer_};
  const bool first_lane_ = tile::lane_index() == 0;
  typename Shared::WorkRing::Position work_at_;
  typename Shared::QRing::Position q_at_;
  typename Shared::KvRing::Position kv_at_;
  int previous_stage_ = kWorkStages;
  /// The first key of this step's block, and of the tile's final one; under a plan, 0.
  int key_ = 0;
  int key_begin_ = 0;
  /// Copies from the tile's Work.
  int last_width_ = 0;
  ColumnRange unmasked_ = {};
  bool finished_ = false;
  typename Shared::template Cursor<true> cursor_;

  ScorePolicy<kConfig.score, kBlock> policy_;
  DropoutRow dropout_[2];
  ForwardRounding rounding_;
  Normaliser<kConfig.score> softmax_;
  float rescale_[2] = {1, 1};
  tile::RegisterTile<Element, kConfig.qk_depth()> q_ = {};
  /// P of the previous step, which is still to be multiplied by V.
  tile::RegisterTile<typename Shared::Weight, kBlock> weights_ = {};
  tile::Accumulator<kConfig.v_size> output_ = {};
  /// False until the tile's first P V, which overwrites O.
  bool output_started_ = false;
};

}  // namespace treadle::attention
