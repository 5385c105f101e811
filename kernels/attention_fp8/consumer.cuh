// A warpgroup that computes 64 rows of each tile of FP8 attention.
//
// FP8's tensor cores keep about 14 bits of a sum, so each block's P V starts from zero, and is
// added to O in fp32 by the instruction that rescales O. A wide O has no room for a second copy, so
// its product comes in pieces, through the registers that the scores have just given up.
//
// A step is: P V of the block before; Q K^T; the softmax. The other warpgroup is half a step away.
#pragma once

#include "attention/mask.cuh"
#include "attention_fp8/output.cuh"
#include "attention_fp8/transposer.cuh"
#include "tile/float8_products.cuh"

namespace treadle::attention {

template <ForwardConfig kConfig>
class Float8Consumer {
  static constexpr int kBlock = kFloat8KeyBlock;
  static constexpr int kPiece = kConfig.float8.piece;
  static constexpr int kPieces = tile::ceil_div(kConfig.v_size, kPiece);
  static constexpr bool kWhole = kPieces == 1;
  using Shared = ForwardShared<kConfig>;
  using Query = typename Shared::Element;
  using Cached = typename ScalarType<kConfig.score.cache>::Type;
  using Weight = typename ScalarType<kConfig.float8.weight>::Type;
  using Scores = tile::Accumulator<kBlock>;
  using Piece = tile::Accumulator<kPiece>;
  static_assert(kPieces * kPiece <= Shared::VTile::kPanels * kBlock);

 public:
  /// `warp` counts from the first consumer's first.
  __forceinline__ Float8Consumer(const ForwardParameters& parameters, int warp)
      : parameters_(parameters), warp_(warp), consumer_(warp / 4) {}

  __forceinline__ void run() {
    if constexpr (kConfig.float8.turns) turns_.open();
    ready_ring<kConfig>().wait_full(kv_at_);
#pragma unroll 1
    for (bool first = true;;) {
      if (first) start_tile();
      Scores scores;
      if constexpr (kWhole) {
        issue_products<false>(scores);
        wait_for_values();
        take_scores(scores);
        if (first) add<0>(pieces_[0], earlier_rescale_);
      } else {
        wait_turn();
        issue_piece<0>();
        add_pieces<0>();
        release(Shared::v_ring().empty(kv_at_));
      }
      if (first) {
        if constexpr (!kWhole) pass_turn();
        finish_previous_tile();
        if (finished_) break;
        find_scale();
        softmax_ = {};
        output_ = {};
        if constexpr (kWhole) pieces_[0] = {};
      }
      if constexpr (!kWhole) {
        issue_scores(scores);
        if (!first) pass_turn();
        wait_for_next_stage();
        tile::wgmma_wait<0>();
        take_scores(scores);
      }
      cap(scores);
      if (masked()) mask(scores);
      start_softmax(scores);
      if constexpr (kWhole) wait_for_next_stage();
      finish_softmax(scores);
      if (kWhole && key_ >= key_begin_ && !masked()) {
#pragma unroll 1
        do {
          run_inner_step();
        } while (key_ >= unmasked_.begin);
      }
      first = key_ < key_begin_;
      if (first) {
        work_at_.advance();
        q_at_.advance();
      }
    }
    if constexpr (kConfig.float8.turns) turns_.close();
  }

 private:
  [[nodiscard]] __forceinline__ const Work& work() const { return Shared::work(work_at_.stage); }
  [[nodiscard]] __forceinline__ const Share& share() const { return work().shares[consumer_]; }

  __forceinline__ void start_tile() {
    Shared::work_ring().wait_full(work_at_);
    // The shuffles show the compiler that branches on these do not diverge.
    finished_ = tile::shuffle(work().finished, 0) != 0;
    unmasked_ = {tile::shuffle(share().unmasked.begin, 0), tile::shuffle(share().unmasked.end, 0)};
    key_ = tile::shuffle(work().last_key, 0);
    key_begin_ = finished_ ? -1 : tile::shuffle(work().key_begin, 0);
    if (finished_) return;
    Shared::q_ring(consumer_).wait_full(q_at_);
    if constexpr (kConfig.q_in_registers) {
      tile::load(q_, Shared::q(consumer_, q_at_.stage), warp_ % 4 * 16);
      tile::finish_reading();
      release(Shared::q_ring(consumer_).empty(q_at_));
    }
  }

  /// What the tile's raw scores lack. The heads of a tile share their descales.
  [[nodiscard]] __forceinline__ float descale() const {
    return parameters_.float8.q_descale.at(work().batch, work().first_head) *
           parameters_.score.k_descale.at(work().batch, work().first_head);
  }

  __forceinline__ void find_scale() {
    scale_ = descale() * (kConfig.score.softcap ? parameters_.score.before_cap : to_log2());
    // Only a positive scale can wait until after the mask and the maximum.
    if (!kConfig.score.softcap && tile::any_lane(!(scale_ >= kLeastLateScale))) {
      scale_ = 1;
      unmasked_.end = kScalesEarly;
    }
  }
  [[nodiscard]] __forceinline__ float to_log2() const {
    return parameters_.score.to_log2 * (kConfig.score.scales_early() ? parameters_.score.scale : 1);
  }

  [[nodiscard]] __forceinline__ bool masked() const {
    return key_ < unmasked_.begin || key_ + kBlock > unmasked_.end;
  }

  /// ptxas serialises products that are in flight across a branch, so this step has none.
  __forceinline__ void run_inner_step() {
    Scores scores;
    issue_products<true>(scores);
    tile::wgmma_wait<1>();
    take_scores(scores);
    cap(scores);
    start_softmax(scores);
    for (float& rescale : rescale_) tile::pin(rescale);
    end_basic_block();
    wait_for_values();
    finish_softmax(scores);
  }

  /// Q K^T; under it, the addition of the product before last; and then P V.
  template <bool kInner, bool kUnder = kInner && !(kConfig.float8.trial & 8)>
  __forceinline__ void issue_products(Scores& scores) {
    if constexpr (!kUnder) add<0>(pieces_[0], earlier_rescale_);
    wait_turn();
    issue_scores(scores);
    if constexpr (kConfig.float8.trial & 4) pass_turn();
    if constexpr (kInner) wait_for_next_stage();
    if constexpr (kUnder) add<0>(pieces_[0], earlier_rescale_);
    for (int half = 0; half < 2; ++half) earlier_rescale_[half] = rescale_[half];
    issue_piece<0>();
    if constexpr (!(kConfig.float8.trial & 4)) pass_turn();
  }

  __forceinline__ void wait_for_next_stage() const {
    typename Shared::KvRing::Position next = kv_at_;
    next.advance();
    ready_ring<kConfig>().wait_full(next);
  }

  /// A wait that passes at once. Within a basic block, ptxas delays products and hoists their
  /// waits.
  __forceinline__ void end_basic_block() const { ready_ring<kConfig>().wait_full(kv_at_); }

  __forceinline__ void wait_for_values() {
    tile::wgmma_wait<0>();
    tile::pin(pieces_[0]);
    release(Shared::v_ring().empty(kv_at_));
  }

  __forceinline__ void take_scores(Scores& scores) {
    tile::pin(scores);
    release(Shared::k_ring().empty(kv_at_));
    if constexpr (!kConfig.q_in_registers) {
      release(Shared::q_ring(consumer_).empty(q_at_), key_ == key_begin_);
    }
  }

  template <int kIndex>
  __forceinline__ void issue_piece() {
    const typename Shared::VTile columns = {Shared::v()[kv_at_.stage].address +
                                            kIndex * kPiece * tile::kPanelRowBytes};
    tile::wgmma_fence();
    tile::multiply_float8<kPiece, kBlock / 32, Weight, Cached>(pieces_[kIndex % 2].values, weights_,
                                                               columns);
    tile::wgmma_commit();
  }

  /// Adds each piece from `kIndex` on to O, while the next product runs.
  template <int kIndex>
  __forceinline__ void add_pieces() {
    constexpr bool kLast = kIndex + 1 == kPieces;
    if constexpr (!kLast) issue_piece<kIndex + 1>();
    tile::wgmma_wait<kLast ? 0 : 1>();
    add<kIndex>(pieces_[kIndex % 2], rescale_);
    if constexpr (!kLast) add_pieces<kIndex + 1>();
  }

  template <int kIndex>
  __forceinline__ void add(Piece& piece, const float (&rescale)[2]) {
#pragma unroll
    for (int i = 0; i < tile::lesser(kPiece, kConfig.v_size - kIndex * kPiece) / 2; ++i) {
      float& sum = output_.values[kIndex * kPiece / 2 + i];
      tile::pin(piece.values[i]);
      sum = tile::multiply_add(sum, rescale[Piece::half(i)], piece.values[i]);
      tile::pin(sum);
    }
  }

  __forceinline__ void issue_scores(Scores& scores) {
    const auto issue = [&](const auto& queries) {
      tile::multiply_float8<kBlock, kConfig.qk_depth() / 16, Query, Cached>(
          scores.values, queries, Shared::k()[kv_at_.stage]);
    };
    tile::wgmma_fence();
    if constexpr (kConfig.q_in_registers) {
      issue(q_);
    } else {
      issue(Shared::q(consumer_, q_at_.stage));
    }
    tile::wgmma_commit();
  }

  __forceinline__ void wait_turn() const {
    if constexpr (kConfig.float8.turns) turns_.wait();
  }
  __forceinline__ void pass_turn() const {
    if constexpr (kConfig.float8.turns) turns_.pass();
  }

  static __forceinline__ void release(u32 barrier, bool now = true) {
    if (now & tile::elect_one()) tile::mbarrier_arrive(barrier);
  }

  __forceinline__ void cap(Scores& scores) const {
    if constexpr (kConfig.score.softcap) {
#pragma unroll
      for (float& score : scores.values) score = tile::fast_tanh(score * scale_);
    }
  }
  [[nodiscard]] __forceinline__ float late_scale() const {
    return kConfig.score.softcap ? to_log2() : scale_;
  }

  /// The part that leaves P's registers alone, and so can run under P V.
  __forceinline__ void start_softmax(Scores& scores) {
    softmax_.raise_peak<kBlock>(scores, late_scale(), rescale_);
    for (int half = 0; half < 2; ++half) sums[half] = softmax_.sum[half];
    softmax_.exponentiate<kBlock, 0, kConfig.overlap>(scores, late_scale());
#pragma unroll
    for (int own = 0; own < kConfig.overlap; ++own)
      tile::pin(scores.values[scores.index(own / 32, own % 32)]);
  }
  float sums[2];

  __forceinline__ void finish_softmax(Scores& scores) {
    constexpr int kTry = kConfig.float8.trial;
    softmax_.exponentiate<kBlock, kConfig.overlap, kBlock / 2>(scores, late_scale());
    u32 pair_sums[2][2];
#pragma unroll
    for (int j = 0; j < kBlock / 8; ++j) {
      const int i = j % 8 * 2 + j / 8;
      const float* const own = &scores.values[i / 2 * 8 + i % 2 * 2];
      const u32 low = tile::pack<tile::Float16>(own[0], own[1]);
      const u32 high = tile::pack<tile::Float16>(own[4], own[5]);
      weights_.values[i] = round_weights<kConfig.float8.weight>(low, high);
      if constexpr (kTry & 2)
        weights_.values[i] = tile::pack_float8<Weight>(own[0], own[1]) |
                             u32{tile::pack_float8<Weight>(own[4], own[5])} << 16;
      u32* const to = pair_sums[i % 2];
      to[0] = i < 2 ? low : tile::multiply_add_pairs<tile::Float16>(low, 0x3c003c00, to[0]);
      to[1] = i < 2 ? high : tile::multiply_add_pairs<tile::Float16>(high, 0x3c003c00, to[1]);
    }
    if constexpr (kTry & 1) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const u32 both = tile::multiply_add_pairs<tile::Float16>(pair_sums[half][0], 0x3c003c00,
                                                                 pair_sums[half][1]);
        softmax_.sum[half] = sums[half] +
                             tile::to_float(tile::Float16{static_cast<tile::u16>(both)}) +
                             tile::to_float(tile::Float16{static_cast<tile::u16>(both >> 16)});
      }
    }
    key_ -= kBlock;
    kv_at_.advance();
  }

  __forceinline__ void mask(Scores& scores) const {
    if (unmasked_.end == kScalesEarly) {
      const float scale = descale() * to_log2();
#pragma unroll
      for (float& score : scores.values) score *= scale;
    }
    const int pack_shift = parameters_.pack_shift;
    const ThreadRows rows(pack_shift, share().first_token + (warp_ % 4 * 16 >> pack_shift));
    RunMask<kBlock>::of_band<false>(parameters_.order.band, work().visibility, rows, key_)
        .apply(scores, minus_infinity());
  }

  __forceinline__ void finish_previous_tile() {
    write_float8_tile<kConfig>(parameters_, Shared::work(previous_stage_), warp_, softmax_,
                               output_);
    tile::sync_warp();
    release(Shared::work_ring().empty({previous_stage_}), previous_stage_ != kWorkStages);
    previous_stage_ = work_at_.stage;
  }

  static constexpr float kLeastLateScale = 1e-37F;
  /// As `unmasked_.end`, it sends every block through `mask`.
  static constexpr int kScalesEarly = -2;

  const ForwardParameters& parameters_;
  const int warp_;
  const int consumer_;
  const tile::Turns<2> turns_ = {consumer_};
  typename Shared::WorkRing::Position work_at_;
  typename Shared::QRing::Position q_at_;
  typename Shared::KvRing::Position kv_at_;
  int previous_stage_ = kWorkStages;
  /// The first key of this step's block, and of the tile's final one.
  int key_ = 0;
  int key_begin_ = 0;
  ColumnRange unmasked_ = {};
  bool finished_ = false;

  /// Brings raw scores into base 2, or into the soft cap.
  float scale_ = 1;
  Float8Softmax softmax_;
  float rescale_[2] = {};
  float earlier_rescale_[2] = {};
  /// With a variable for each piece, ptxas would keep three at once, and spill.
  Piece pieces_[2] = {};
  tile::RegisterTile<Query, kConfig.qk_depth()> q_ = {};
  /// P of the previous step, which is still to be multiplied by V.
  tile::RegisterTile<Weight, kBlock / 2> weights_ = {};
  tile::Accumulator<kConfig.v_size> output_ = {};
};

}  // namespace treadle::attention
