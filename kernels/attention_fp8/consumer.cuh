// A warpgroup that computes 64 rows of each tile of FP8 attention.
//
// FP8's tensor cores keep about 14 bits of a sum, so each block's P V starts from zero, and is
// added to O in fp32 by the instruction that rescales O. There is no room for a second copy of O,
// so the product comes in pieces, through the registers that the scores have just given up.
//
// A step is: P V of the block before; Q K^T; the softmax. The warpgroups take turns at the first
// two. ptxas serialises products that are in flight across a branch, so unmasked blocks have a step
// of their own, in which Q K^T comes in halves, each as soon as a piece leaves its registers.
#pragma once

#include "attention/mask.cuh"
#include "attention_fp8/output.cuh"
#include "attention_fp8/transposer.cuh"
#include "tile/float8_products.cuh"

namespace treadle::attention {

template <ForwardConfig kConfig>
class Float8Consumer {
  static constexpr int kBlock = kFloat8KeyBlock;
  static constexpr int kPiece = kBlock / 2;
  static constexpr int kPieces = tile::ceil_div(kConfig.v_size, kPiece);
  using Shared = ForwardShared<kConfig>;
  using Query = typename Shared::Element;
  using Cached = typename ScalarType<kConfig.score.cache>::Type;
  using Weight = typename ScalarType<kConfig.float8.weight>::Type;
  using Scores = tile::Accumulator<kBlock>;
  using Piece = tile::Accumulator<kPiece>;

 public:
  /// `warp` counts from the first consumer's first.
  __forceinline__ Float8Consumer(const ForwardParameters& parameters, int warp)
      : parameters_(parameters), warp_(warp), consumer_(warp / 4) {}

  __forceinline__ void run() {
    turns_.open();
    ready_ring<kConfig>().wait_full(kv_at_);
#pragma unroll 1
    for (bool first = true;;) {
      if (first) start_tile();
      Piece pieces[2];
      add_values<false>(pieces);
      if (first) {
        turns_.pass();
        finish_previous_tile();
        if (finished_) break;
        find_scale();
        softmax_ = {};
        output_ = {};
      }
      if (key_ < seen_end_) {
        finish_edge_step(!first);
      } else {
        skip_block(!first);
      }
      advance();
      if (key_ >= key_begin_ && !masked()) {
#pragma unroll 1
        do {
          run_inner_step();
          advance();
        } while (key_ >= unmasked_.begin);
      }
      first = key_ < key_begin_;
      if (first) {
        work_at_.advance();
        q_at_.advance();
      }
    }
    turns_.close();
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
    seen_end_ = key_ + tile::shuffle(share().last_width, 0);
    key_begin_ = finished_ ? -1 : tile::shuffle(work().key_begin, 0);
    if (!finished_) Shared::q_ring(consumer_).wait_full(q_at_);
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

  /// What the softmax multiplies its scores by.
  [[nodiscard]] __forceinline__ float late_scale() const {
    return kConfig.score.softcap ? to_log2() : scale_;
  }

  [[nodiscard]] __forceinline__ bool masked() const {
    return key_ < unmasked_.begin || key_ + kBlock > unmasked_.end;
  }

  __forceinline__ void advance() {
    key_ -= kBlock;
    kv_at_.advance();
  }

  __forceinline__ void finish_edge_step(bool has_turn) {
    Scores scores;
    issue_scores(scores, 0);
    if (has_turn) turns_.pass();
    wait_for_next_stage();
    tile::wgmma_wait<0>();
    take_scores(scores);
    release_keys();
    if (masked()) mask(scores);
    softmax_.raise_peak<kBlock>(scores, late_scale(), rescale_);
    find_weights(scores);
  }

  __forceinline__ void skip_block(bool has_turn) {
    if (has_turn) turns_.pass();
    release_keys();
    wait_for_next_stage();
    rescale_[0] = rescale_[1] = 1;
    weights_ = {};
  }

  __forceinline__ void run_inner_step() {
    Piece pieces[2];
    Piece& low = pieces[kPieces % 2];
    Piece& high = pieces[1 - kPieces % 2];
    add_values<true>(pieces);
    issue_scores(high, kPiece);
    turns_.pass();

    // The first half is folded into 8 columns while the second is computed.
    tile::Accumulator<8 + kPiece> folded;
    tile::wgmma_wait<1>();
    take_scores(low);
#pragma unroll
    for (int i = 0; i < Piece::kCount; ++i) {
      float& top = folded.values[i % 4];
      top = i < 4 ? low.values[i] : tile::maximum(top, low.values[i]);
    }
    tile::pin<8>(folded);
    wait_for_next_stage();
    tile::wgmma_wait<0>();
    take_scores(high);
    release_keys();

    Scores scores;
#pragma unroll
    for (int i = 0; i < Piece::kCount; ++i) {
      scores.values[i] = low.values[i];
      scores.values[Piece::kCount + i] = folded.values[4 + i] = high.values[i];
    }
    softmax_.raise_peak<8 + kPiece>(folded, late_scale(), rescale_);
    find_weights(scores);
  }

  /// Waits for the turn, and adds P V to O. The pieces alternate between two variables: with one
  /// for each, ptxas would keep three at once, and spill.
  template <bool kThenScores>
  __forceinline__ void add_values(Piece (&pieces)[2]) {
    turns_.wait();
    issue_piece(pieces[0], 0);
    add_pieces<0, kThenScores>(pieces);
    release(Shared::v_ring().empty(kv_at_));
  }

  /// Each piece from `kIndex` on is added while the next runs, or else the first half of Q K^T.
  template <int kIndex, bool kThenScores>
  __forceinline__ void add_pieces(Piece (&pieces)[2]) {
    constexpr bool kLast = kIndex + 1 == kPieces;
    if constexpr (!kLast) {
      issue_piece(pieces[1 - kIndex % 2], (kIndex + 1) * kPiece);
    } else if constexpr (kThenScores) {
      issue_scores(pieces[1 - kIndex % 2], 0);
    }
    tile::wgmma_wait<kLast && !kThenScores ? 0 : 1>();
#pragma unroll
    for (int i = 0; i < tile::lesser(kPiece, kConfig.v_size - kIndex * kPiece) / 2; ++i) {
      float& sum = output_.values[kIndex * Piece::kCount + i];
      float& term = pieces[kIndex % 2].values[i];
      tile::pin(term);
      sum = tile::multiply_add(sum, rescale_[Piece::half(i)], term);
      tile::pin(sum);
    }
    if constexpr (!kLast) add_pieces<kIndex + 1, kThenScores>(pieces);
  }

  template <class Tile>
  static __forceinline__ Tile from_row(Tile rows, int first) {
    return {rows.address + first * tile::kPanelRowBytes};
  }

  __forceinline__ void issue_piece(Piece& piece, int first_column) const {
    tile::wgmma_fence();
    tile::multiply_float8<kPiece, kBlock / 32, Weight, Cached>(
        piece.values, weights_, from_row(Shared::v()[kv_at_.stage], first_column));
    tile::wgmma_commit();
  }

  template <int kKeys>
  __forceinline__ void issue_scores(tile::Accumulator<kKeys>& scores, int first_key) const {
    tile::wgmma_fence();
    tile::multiply_float8<kKeys, kConfig.qk_depth() / 16, Query, Cached>(
        scores.values, Shared::q(consumer_, q_at_.stage),
        from_row(Shared::k()[kv_at_.stage], first_key));
    tile::wgmma_commit();
  }

  /// Under Q K^T, where the barrier's latency is hidden.
  __forceinline__ void wait_for_next_stage() const {
    typename Shared::KvRing::Position next = kv_at_;
    next.advance();
    ready_ring<kConfig>().wait_full(next);
  }

  template <int kKeys>
  __forceinline__ void take_scores(tile::Accumulator<kKeys>& scores) const {
    tile::pin(scores);
    if constexpr (kConfig.score.softcap) {
#pragma unroll
      for (float& score : scores.values) score = tile::fast_tanh(score * scale_);
    }
  }

  __forceinline__ void release_keys() const {
    release(Shared::k_ring().empty(kv_at_));
    release(Shared::q_ring(consumer_).empty(q_at_), key_ == key_begin_);
  }

  static __forceinline__ void release(u32 barrier, bool now = true) {
    if (now & tile::elect_one()) tile::mbarrier_arrive(barrier);
  }

  __forceinline__ void find_weights(Scores& scores) {
    softmax_.exponentiate<kBlock, 0, kBlock / 2>(scores, late_scale());
#pragma unroll
    for (int i = 0; i < kBlock / 8; ++i) {
      const float* const own = &scores.values[i / 2 * 8 + i % 2 * 2];
      weights_.values[i] = tile::pack_four_float8<Weight>(own[0], own[1], own[4], own[5]);
    }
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
  const tile::Turns<kConfig.consumers> turns_ = {consumer_};
  typename Shared::WorkRing::Position work_at_;
  typename Shared::QRing::Position q_at_;
  typename Shared::KvRing::Position kv_at_;
  int previous_stage_ = kWorkStages;
  /// The first key of this step's block, and of the tile's final one.
  int key_ = 0;
  int key_begin_ = 0;
  /// No row of this warpgroup sees a key from here on.
  int seen_end_ = 0;
  ColumnRange unmasked_ = {};
  bool finished_ = false;

  /// Brings raw scores into base 2, or into the soft cap.
  float scale_ = 1;
  Float8Softmax softmax_;
  float rescale_[2] = {};
  /// P of the previous step, which is still to be multiplied by V.
  tile::RegisterTile<Weight, kBlock / 2> weights_ = {};
  tile::Accumulator<kConfig.v_size> output_ = {};
};

}  // namespace treadle::attention
