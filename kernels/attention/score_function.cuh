// Runs a score function on a thread's scores. Only a kernel that has one includes this, and then
// defines what is declared here; src/engines/attention/sm90_score_function.cpp writes that text.
//
// Nothing is held from step to step. The compiler computes once what is the same along a row.
#pragma once

#include "attention/score.cuh"
#include "pointwise/functions.cuh"

namespace treadle::attention {

/// Expressions of codegen/device_text.h. The first gives the score and perhaps its slope.
struct ScoreForward;
struct ScoreBackward;

/// Has the type `Stored`, and the bit masks `kAxes` along which it varies and `kUnitAxes` along
/// which its stride is 1.
template <int kNumber>
struct ScoreTensor;

template <FunctionConfig kConfig, bool kByKeys>
class ScoreFunction {
 public:
  template <class Parameters>
  __forceinline__ ScoreFunction(const Parameters& parameters, const Visibility& visibility,
                                int batch, int first_head, const ThreadRows& rows, int first_column)
      : parameters_(static_cast<const WithFunction<Parameters>&>(parameters).function),
        // Such a tile may belong to no batch entry, and its tensors may be empty.
        is_idle_(kConfig.tensor_axes != 0 && (visibility.rows == 0 || visibility.columns == 0)),
        batch_(batch),
        first_column_(first_column),
        own_column_(first_column + tile::fragment_column()),
        last_column_(visibility.columns - 1) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      head_[half] = first_head + rows.head[half];
      // Rows past the length copy the last real one.
      row_[half] = tile::lesser(rows.token[half], visibility.rows - 1);
    }
  }

  /// Takes raw scores. `kept` must be a copy of them, or else the same.
  template <int kWidth, int kBlock>
  __forceinline__ void apply(tile::Accumulator<kBlock>& scores,
                             tile::Accumulator<kBlock>& kept) const {
    for_each<kWidth>([&](int i, auto read) {
      read.score = scores.values[i];
      run<ScoreForward>(read, scores.values[i], kept.values[i]);
    });
    // Or the compiler would hold more than one value of each score.
    if constexpr (kConfig.kept != Kept::kNothing && kConfig.is_complete) tile::pin(kept);
  }

  /// Takes gradients back through the function, short of a uniform factor.
  template <int kBlock>
  __forceinline__ void pull_back(tile::Accumulator<kBlock>& gradients,
                                 const tile::Accumulator<kBlock>& kept) const {
    if constexpr (kConfig.kept == Kept::kSlope) {
#pragma unroll
      for (int i = 0; i < kBlock / 2; ++i) {
        const float gradient = gradients.values[i];
        const float pulled = gradient * kept.values[i];
        gradients.values[i] = kConfig.has_finite_slope || gradient != 0 ? pulled : 0;
      }
    } else if constexpr (kConfig.kept == Kept::kRawScore) {
      for_each<kBlock>([&](int i, auto read) {
        read.score = kept.values[i];
        read.gradient = gradients.values[i];
        float pulled = 0;
        run<ScoreBackward>(read, pulled, pulled);
        gradients.values[i] = read.gradient != 0 ? pulled : 0;
      });
    }
  }

 private:
  static constexpr int kRowAxis = kByKeys ? 3 : 2;
  static constexpr int kColumnAxis = kByKeys ? 2 : 3;

  struct Uniform {
    tile::u64 bits;

    template <class Held>
    __forceinline__ operator Held() const {
      return pointwise::from_bits<Held>(bits);
    }
  };

  template <bool kAtEdge>
  struct Reader {
    const ScoreFunction& at;
    int half;
    /// From the thread's first.
    int column;
    float score = 0, gradient = 0;

    template <int kInput>
    __forceinline__ auto operator()(pointwise::Slot<kInput> /*slot*/) const {
      if constexpr (kInput < kFirstPosition) {
        return kInput == kScoreInput ? score : gradient;
      } else if constexpr (kInput < kFirstTensor) {
        return position<kInput - kFirstPosition>();
      } else if constexpr (kInput < kFirstUniform) {
        return element<kInput - kFirstTensor>();
      } else {
        return Uniform{at.parameters_.uniforms[kInput - kFirstUniform]};
      }
    }

    template <int kAxis>
    [[nodiscard]] __forceinline__ int position() const {
      if constexpr (kAxis == kColumnAxis) return at.own_column_ + column;
      return kAxis == 0 ? at.batch_ : (kAxis == 1 ? at.head_[half] : at.row_[half]);
    }

    /// Columns past the last reread it, and are masked afterwards.
    template <int kNumber, int kAxis>
    [[nodiscard]] __forceinline__ i64 offset() const {
      using Tensor = ScoreTensor<kNumber>;
      if constexpr ((Tensor::kAxes >> kAxis & 1) == 0) return 0;
      i64 index = position<kAxis>();
      if constexpr (kAxis == kColumnAxis) {
        // The sum is 64 bits wide, so that the column becomes the load's immediate offset.
        index = kAtEdge ? tile::lesser(position<kAxis>(), at.last_column_)
                        : i64{at.own_column_} + column;
      }
      if constexpr ((Tensor::kUnitAxes >> kAxis & 1) != 0) return index;
      return index * at.parameters_.tensors[kNumber].strides[kAxis];
    }

    template <int kNumber>
    [[nodiscard]] __forceinline__ auto element() const {
      using Stored = typename ScoreTensor<kNumber>::Stored;
      const Stored* const row = static_cast<const Stored*>(at.parameters_.tensors[kNumber].data) +
                                offset<kNumber, 0>() + offset<kNumber, 1>() +
                                offset<kNumber, kRowAxis>();
      const Stored* const element = row + offset<kNumber, kColumnAxis>();
      if constexpr (__is_class(Stored)) {
        return pointwise::from_bits<Stored>(element->bits);
      } else if constexpr (tile::kSameType<Stored, bool>) {
        return *reinterpret_cast<const tile::u8*>(element) != 0;
      } else {
        return *element;
      }
    }
  };

  /// Calls `body(i, reader)` for each of the thread's scores, except some that are hidden.
  template <int kWidth, class Body>
  __forceinline__ void for_each(const Body& body) const {
    using Scores = tile::Accumulator<kWidth>;
    if (is_idle_) return;
    if constexpr ((kConfig.tensor_axes >> kColumnAxis & 1) != 0) {
      if (first_column_ + kWidth - 1 > last_column_) {
#pragma unroll
        for (int i = 0; i < kWidth / 2; ++i) {
          // Stopping at every 16 columns bounds the registers that the addresses take.
          if (i > 0 && i % 8 == 0 && first_column_ + Scores::column(i) > last_column_) return;
          body(i, Reader<true>{*this, Scores::half(i), Scores::column(i)});
        }
        return;
      }
    }
#pragma unroll
    for (int i = 0; i < kWidth / 2; ++i) {
      if (kConfig.reads_matrix && i > 0 && i % 16 == 0) {
        // This never stops. It ends the basic block, or ptxas would hoist loads until it spills.
        u32 last = last_column_;
        tile::pin(last);
        if (first_column_ + Scores::column(i) > static_cast<int>(last)) return;
      }
      body(i, Reader<false>{*this, Scores::half(i), Scores::column(i)});
    }
  }

  template <class Expression, class Read>
  static __forceinline__ void run(const Read& read, float& first, float& second) {
    Expression::apply(read, [&]<int kResult>(pointwise::Slot<kResult> /*slot*/, float value) {
      (kResult == 0 ? first : second) = value;
    });
  }

  const FunctionParameters& parameters_;
  const bool is_idle_;
  const int batch_, first_column_, own_column_, last_column_;
  int head_[2], row_[2];
};

}  // namespace treadle::attention
