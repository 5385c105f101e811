// The steps that turn one row of scores into softmax weights, and those of the way back.
#pragma once

#include <cstdint>

#include "engines/cpu/vector.h"
#include "engines/cpu/vector_math.h"

namespace treadle::engines::cpu {
TREADLE_BEGIN_VECTOR_CODE

/// `count` is a multiple of kLanes.
template <class T>
struct ScoreRow {
  T* scores;
  int count;

  /// The scores have already been divided by the cap.
  void apply_cap(T cap) const {
    for (int i = 0; i < count; i += kLanes<T>) store(scores + i, tanh<T>(load(scores + i)) * cap);
  }

  /// Also gives the derivative of each tanh.
  void apply_cap(T cap, T* slopes) const {
    for (int i = 0; i < count; i += kLanes<T>) {
      const Vector<T> capped = tanh<T>(load(scores + i));
      store(scores + i, capped * cap);
      store(slopes + i, T{1} - capped * capped);
    }
  }

  void add(const T* bias) const {
    for (int i = 0; i < count; i += kLanes<T>) store(scores + i, load(scores + i) + load(bias + i));
  }

  /// The first score lies `ahead` keys to the right of the diagonal.
  void add_alibi(T slope, std::int64_t ahead) const {
    for (int i = 0; i < count; i += kLanes<T>) {
      const Vector<T> distance = lane_numbers<T>() + static_cast<T>(ahead + i);
      store(scores + i, load(scores + i) - slope * larger(distance, -distance));
    }
  }

  /// Hidden scores are replaced rather than added to, because they may be NaN or +inf.
  void keep_where(const T* mask) const {
    for (int i = 0; i < count; i += kLanes<T>) {
      store(scores + i, load(mask + i) > T{0} ? load(scores + i) : broadcast(-kInfinity<T>));
    }
  }

  void keep_between(std::int64_t begin, std::int64_t end) const {
    if (begin <= 0 && end >= count) return;
    const Vector<T> hidden = broadcast(-kInfinity<T>);
    for (int i = 0; i < count; i += kLanes<T>) {
      const Vector<T> column = lane_numbers<T>() + static_cast<T>(i);
      const Vector<T> kept = column >= static_cast<T>(begin) ? load(scores + i) : hidden;
      store(scores + i, column < static_cast<T>(end) ? kept : hidden);
    }
  }

  /// Passes over NaN, which reaches the result through the weights.
  [[nodiscard]] T peak(T so_far) const {
    Vector<T> peaks = broadcast(so_far);
    for (int i = 0; i < count; i += kLanes<T>) peaks = larger(peaks, load(scores + i));
    return largest_lane<T>(peaks);
  }

  /// Replaces each score by e^(score - reference), and returns their sum.
  [[nodiscard]] T exponentiate(T reference) const {
    Vector<T> sums = {};
    for (int i = 0; i < count; i += kLanes<T>) {
      const Vector<T> weights = exp_nonpositive<T>(load(scores + i) - reference);
      store(scores + i, weights);
      sums += weights;
    }
    return sum_of_lanes<T>(sums);
  }

  /// Replaces each score by its weight. The limit of 1 keeps an inexact LSE from overflowing.
  void normalise(T lse) const {
    for (int i = 0; i < count; i += kLanes<T>) {
      store(scores + i, exp_nonpositive<T>(-larger(lse - load(scores + i), Vector<T>{})));
    }
  }

  /// Turns the gradients at the weights into those at their scores. A hidden score gets exactly 0.
  void differentiate_softmax(const T* weights, T delta) const {
    for (int i = 0; i < count; i += kLanes<T>) {
      const Vector<T> weight = load(weights + i);
      store(scores + i, weight == T{0} ? Vector<T>{} : weight * (load(scores + i) - delta));
    }
  }

  /// Replaces each score by its SiLU times `factor`, and gives that weight's slope. Both are
  /// exactly 0 for a hidden score.
  void apply_silu(T factor, T* slopes) const {
    for (int i = 0; i < count; i += kLanes<T>) {
      const Vector<T> given = load(scores + i);
      const Vector<T> score = given == -kInfinity<T> ? Vector<T>{} : given;
      const Vector<T> small = exp_nonpositive<T>(-larger(given, -given));
      const Vector<T> upper = T{1} / (small + T{1});
      const Vector<T> sigmoid = given < T{0} ? small * upper : upper;
      store(scores + i, score * sigmoid * factor);
      store(slopes + i, (sigmoid + score * small * upper * upper) * factor);
    }
  }

  void multiply_by(const T* factors) const {
    for (int i = 0; i < count; i += kLanes<T>) {
      store(scores + i, load(scores + i) * load(factors + i));
    }
  }
};

TREADLE_END_VECTOR_CODE
}  // namespace treadle::engines::cpu
