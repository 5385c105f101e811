// The first half of a step: each warp recomputes pieces of the scores and of dP, and leaves P and
// dS in shared memory.
#pragma once

#include "attention/backward_output.cuh"
#include "attention/cell_mask.cuh"
#include "attention/rounding.cuh"
#include "attention_sm80/backward_products.cuh"
#include "attention_sm80/backward_shared.cuh"

namespace treadle::attention::sm80_backward {

template <Config kConfig>
class Terms {
  using Memory = Shared<kConfig>;
  using Element = typename Memory::Element;
  static constexpr ScoreConfig kScore = kConfig.score;
  static constexpr bool kByKeys = kConfig.by_keys;
  static constexpr int kWidth = kConfig.piece_columns;
  /// A piece has strips of 16 rows, and a strip has squares of 16 columns.
  static constexpr int kStrips = kConfig.piece_rows / 16;
  static constexpr int kSquares = kWidth / 16;
  static constexpr int kRowWarps = kConfig.rows / kConfig.piece_rows;
  using Strip = tile::Accumulator<kWidth>;
  using Piece = Strip[kStrips];

 public:
  __forceinline__ Terms(const Parameters& p, u32 warp)
      : p_(p),
        first_row_(warp % kRowWarps * kConfig.piece_rows),
        offset_(warp / kRowWarps * kWidth) {}

  __forceinline__ void start_tile(const Work& work) {
    const int shift = Memory::pack_shift(p_);
    const int tokens = kConfig.piece_rows >> shift;
    first_token_ = work.first_token + (first_row_ >> shift);
    // Keys past the length have no LSE of +inf to silence them, so they need the mask.
    const bool padded = kByKeys && first_token_ + tokens > work.visibility.rows;
    unmasked_ = padded ? ColumnRange{} : work.visibility.all(p_.order.band, first_token_, tokens);
  }

  /// `meanwhile` is called once: under the first product, if that can hide its instructions.
  template <class Meanwhile>
  __forceinline__ void write(const Work& work, Step step, int stage, Meanwhile meanwhile) {
    constexpr int kAtOnce = kConfig.warps / kRowWarps * kWidth;
    if constexpr (kAtOnce == kConfig.block) {
      write_piece({{step.column + offset_, step.head}, work, stage, offset_}, meanwhile);
    } else {
      meanwhile();
#pragma unroll 1
      for (int offset = offset_; offset < kConfig.block; offset += kAtOnce) {
        const Place at = {{step.column + offset, step.head}, work, stage, offset};
        if (is_hidden(at)) {
          write_zeros(at);
        } else {
          write_piece(at, [] {});
        }
      }
    }
  }

  __forceinline__ void finish() const { rounding_.finish(); }

 private:
  struct Place : Step {
    const Work& work;
    int stage;
    /// Of `column` within the step.
    int offset;
  };

  [[nodiscard]] __forceinline__ ThreadRows rows_of(int strip) const {
    const int shift = Memory::pack_shift(p_);
    return {shift, first_token_ + (16 * strip >> shift)};
  }

  [[nodiscard]] __forceinline__ auto function_at(const Place& at, int strip) const {
    return ScoreFunction<kScore.function, kByKeys>(p_, at.work.visibility, at.work.batch,
                                                   at.work.first_head + at.head, rows_of(strip),
                                                   at.column);
  }

  template <int kDepth, int kChores = 0, class Held, class Streamed, class Chore = int>
  __forceinline__ void add_products(Piece& sums, Held held, Streamed streamed, const Place& at,
                                    Chore chore = {}) const {
    multiply<Element, kDepth, kChores>(
        Operand<Element, Side::kLeft, Over::kColumns, kStrips>(held, first_row_),
        Operand<Element, Side::kRight, Over::kColumns, kSquares>(streamed, at.offset),
        [&](int strip, int group) { return sums[strip].values + 8 * group; }, chore);
  }

  [[nodiscard]] __forceinline__ bool is_inside(const Place& at) const {
    return at.column >= unmasked_.begin && at.column + kWidth <= unmasked_.end;
  }

  /// Whether the band shows none of the piece.
  [[nodiscard]] __forceinline__ bool is_hidden(const Place& at) const {
    if (is_inside(at)) return false;
    const int tokens = kConfig.piece_rows >> Memory::pack_shift(p_);
    const ColumnRange seen = at.work.visibility.any(p_.order.band, first_token_, tokens);
    return at.column >= seen.end || at.column + kWidth <= seen.begin;
  }

  __forceinline__ void write_zeros(const Place& at) const {
    const float zeros[8] = {};
#pragma unroll
    for (int i = 0; i < kStrips * kSquares; ++i) {
      store(zeros, i / kSquares, at.offset, i % kSquares);
      if constexpr (kByKeys) store(zeros, i / kSquares, kConfig.block + at.offset, i % kSquares);
    }
  }

  template <class Meanwhile>
  __forceinline__ void write_piece(const Place& at, Meanwhile meanwhile) {
    Piece scores = {};
    add_products<kConfig.qk_size>(scores, Memory::held_qk(), Memory::streamed_qk(at.stage), at);
    meanwhile();
    // What the slope of the cap or of the function follows from.
    Piece kept;
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      ScorePolicy<kScore, kWidth, kWidth> policy;
      policy.move_to(p_.score, at.work.visibility, at.work.batch, at.work.first_head + at.head,
                     rows_of(strip));
      policy.template cap<kWidth>(scores[strip], p_.score);
      kept[strip] = scores[strip];
      if constexpr (kScore.function.present) {
        function_at(at, strip).template apply<kWidth>(scores[strip], kept[strip]);
      }
      policy.template add_terms<kWidth>(scores[strip], p_.score, at.work.visibility, at.column);
    }
    mask(scores, at);

    Piece gradients = {};
    float lse[8];
    add_products<kConfig.v_size, kStrips * kSquares>(
        gradients, Memory::held_v(), Memory::streamed_v(at.stage), at,
        [&](int i) { weigh(scores[i % kStrips], lse, at, i % kStrips, i / kStrips); });
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      differentiate(gradients[strip], scores[strip], at, strip);
      pull_back(gradients[strip], kept[strip], at, strip);
    }
#pragma unroll
    for (int i = 0; i < kStrips * kSquares; ++i) {
      store(gradients[i / kSquares].values + i % kSquares * 8, i / kSquares, at.offset,
            i % kSquares);
    }
  }

  __forceinline__ void mask(Piece& scores, const Place& at) const {
    if constexpr (kConfig.planned()) {
      const CellWord cells = at.work.cells.at(first_token_ / kCell, at.column / kWordColumns);
      const int cell = at.column / kCell % 32;
      if (is_inside(at) && (cells.all >> cell & 1) != 0) return;
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip) {
        auto visible = blank_cell_mask<kConfig.mask, kWidth, kByKeys>();
        visible.find({p_.mask.detail, p_.order.band, at.work.visibility, unmasked_, at.work.detail,
                      cells.any >> cell & 1, at.column},
                     rows_of(strip));
        visible.apply(scores[strip], hidden_score<kScore>());
      }
    } else if (!is_inside(at)) {
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip) {
        RunMask<kWidth>::template of_band<kByKeys>(p_.order.band, at.work.visibility,
                                                   rows_of(strip), at.column)
            .apply(scores[strip], hidden_score<kScore>());
      }
    }
  }

  /// The entry of `all` for the query of score i.
  template <class T>
  __forceinline__ T of_query(const T* all, const Place& at, int strip, int i) const {
    struct alignas(16) Four {
      T of[4];
    };
    const int lane = static_cast<int>(tile::thread_index() % 32U);
    if constexpr (kByKeys) {
      const Four four = reinterpret_cast<const Four*>(all + at.offset)[lane % 4 + i / 8 * 4];
      return four.of[i / 4 % 2 * 2 + i % 2];
    } else {
      return all[first_row_ + 16 * strip + lane / 4 + 8 * Strip::half(i)];
    }
  }

  /// Stores a square of P, and leaves in `scores` what dP is multiplied by: the weights, negated
  /// where they are dropped, or else twice the slope of SiLU. By keys, the first strip leaves its
  /// queries' LSE in `given` for the others.
  __forceinline__ void weigh(Strip& scores, float (&given)[8], const Place& at, int strip,
                             int square) const {
    const ThreadRows rows = rows_of(strip);
    tile::Accumulator<16> weights;
#pragma unroll
    for (int i = 8 * square; i < 8 * square + 8; ++i) {
      float& score = scores.values[i];
      float& weight = weights.values[i % 8];
      const int token = rows.token[Strip::half(i)];
      if constexpr (kScore.silu) {
        const float tanh = tile::fast_tanh(score);
        weight = tile::multiply_add(score, tanh, score);
        score = tile::multiply_add(score, tile::multiply_add(-tanh, tanh, 1.0F), tanh + 1);
      } else {
        if (!kByKeys || strip == 0)
          given[i % 8] = of_query(Memory::queries(at.stage).lse, at, strip, i);
        const float lse =
            kByKeys || token < at.work.visibility.rows ? given[i % 8] : -minus_infinity();
        score = weight =
            tile::fast_exp2(kScore.natural() ? (score - lse) * kLog2E
                                             : tile::multiply_add(score, p_.score.to_log2, -lse));
      }
      if constexpr (kScore.dropout) {
        const int key = kByKeys ? token : at.column + tile::fragment_column() + Strip::column(i);
        const DropoutRow row = of_query(Memory::queries(at.stage).dropout, at, strip, i);
        const bool is_kept = row.keeps(key, p_.score.dropout.threshold);
        score = is_kept ? weight : -weight;
        weight = is_kept ? weight : 0;
      }
    }
    if constexpr (kByKeys) {
      rounding_.round_weights(weights, rows, at.work.visibility.rows);
      store(weights.values, strip, kConfig.block + at.offset, square);
    }
  }

  /// Turns dP into dS.
  __forceinline__ void differentiate(Strip& gradients, const Strip& factors, const Place& at,
                                     int strip) const {
#pragma unroll
    for (int i = 0; i < Strip::kCount; ++i) {
      const float factor = factors.values[i];
      float& gradient = gradients.values[i];
      if constexpr (kScore.dropout)
        gradient = factor > 0 ? gradient * p_.score.dropout.keep_scale : 0;
      if constexpr (!kScore.silu)
        gradient -= of_query(Memory::queries(at.stage).delta, at, strip, i);
      gradient *= kScore.dropout ? tile::absolute(factor) : factor;
    }
  }

  /// Takes dS back to the raw scores.
  __forceinline__ void pull_back(Strip& gradients, const Strip& kept, const Place& at, int strip) {
    if constexpr (kConfig.bias_gradient) {
      add_to_bias_sums<kScore.bias>(p_.bias_sums, at.work, rows_of(strip), at.column, gradients);
    }
    if constexpr (kScore.softcap) {
#pragma unroll
      for (int i = 0; i < Strip::kCount; ++i) {
        gradients.values[i] *= 1 - kept.values[i] * kept.values[i];
      }
    }
    if constexpr (kScore.function.present) function_at(at, strip).pull_back(gradients, kept);
    rounding_.round_gradients(gradients, rows_of(strip), at.work.visibility.rows);
  }

  /// Rounds the eight values that the thread has of a square.
  __forceinline__ void store(const float* from, int strip, u32 first_column, int square) const {
    constexpr int kUnits = sizeof(Element) / 2;
    const u32 lane = tile::lane_index();
    auto terms = Memory::terms();
    if constexpr (kConfig.since_hopper && kUnits == 1) {
      const u32 own =
          terms.right_of(terms.matrix_row(0), first_column) + first_row_ * tile::kPanelRowBytes;
      u32 pairs[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) pairs[i] = tile::pack<Element>(from[2 * i], from[2 * i + 1]);
      tile::store_matrices(terms.right_of(own, 16 * square) + 16 * strip * tile::kPanelRowBytes,
                           pairs);
    } else {
      // As a signed offset, which cannot wrap, and so becomes part of the instruction.
      terms.address = 0;
      const u32 column = (first_column + lane % 4 * 2) * kUnits;
      const u32 own = terms.chunk(lane / 4, column & 0xff8) + column % 8 * 2 +
                      first_row_ * tile::kPanelRowBytes;
#pragma unroll
      for (int i = 0; i < 8; i += 2) {
        void* const to =
            tile::shared_memory() +
            static_cast<int>(terms.right_of(own, (16 * square + Strip::column(i)) * kUnits)) +
            Memory::kAt.terms + (16 * strip + 8 * Strip::half(i)) * tile::kPanelRowBytes;
        if constexpr (kUnits == 1) {
          *static_cast<u32*>(to) = tile::pack<Element>(from[i], from[i + 1]);
        } else {
          *static_cast<tile::Floats<2>*>(to) = {{from[i], from[i + 1]}};
        }
      }
    }
  }

  const Parameters& p_;
  /// Of the warp's pieces, within the tile and within a step.
  const int first_row_, offset_;
  int first_token_ = 0;
  /// The columns that all of the warp's rows see.
  ColumnRange unmasked_ = {};
  BackwardRounding<kScore.rounding, kByKeys> rounding_{p_.rounding};
};

}  // namespace treadle::attention::sm80_backward
