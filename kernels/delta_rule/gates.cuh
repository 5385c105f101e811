// Reads and writes the gates, and applies their activations.
#pragma once

#include "delta_rule/rows.cuh"

namespace treadle::delta_rule {

inline constexpr float kLog2E = 1.44269504F;
inline constexpr float kLn2 = 0.693147181F;

template <Type kType>
struct ScalarOf {
  using Scalar = float;
};
template <>
struct ScalarOf<Type::kBFloat16> {
  using Scalar = tile::BFloat16;
};
template <>
struct ScalarOf<Type::kFloat16> {
  using Scalar = tile::Float16;
};

/// Of a gate per channel.
template <Type kType>
using GateRows = Rows<typename ScalarOf<kType>::Scalar>;

/// One head of a gate per head, or of a_log or dt_bias. One that is absent reads as zeros and is
/// not written, and so is a row of -1.
class Gate {
 public:
  __forceinline__ Gate(const Strided& tensor, const Origin& origin)
      : tensor_(tensor), start_(tensor.offset(origin)) {}

  [[nodiscard]] __forceinline__ bool exists() const { return tensor_.data != nullptr; }

  [[nodiscard]] __forceinline__ float read(i32 row) const {
    return exists() && row >= 0 ? tile::load_value(tensor_.data, tensor_.type, place(row)) : 0;
  }
  __forceinline__ void write(i32 row, float value) const {
    if (exists() && row >= 0) tile::store_value(tensor_.data, tensor_.type, place(row), value);
  }

  /// Of dt_bias, whose rows are the channels.
  template <class Own>
  [[nodiscard]] __forceinline__ Block read_channels(int block) const {
    // Otherwise each type's addresses are kept for the whole loop over channels.
    u32 first = kBlock * block + Own::channel(0);
    tile::make_opaque(first);
    const auto read_as = [&](Type type) {
      return Block::of([&](int i) {
        return tile::load_value(tensor_.data, type, place(first + Own::channels_from_first(i)));
      });
    };
    // One branch for all eight loads.
    if (tensor_.type == Type::kFloat32) return read_as(Type::kFloat32);
    return tensor_.type == Type::kFloat16 ? read_as(Type::kFloat16) : read_as(Type::kBFloat16);
  }

 private:
  [[nodiscard]] __forceinline__ i64 place(i64 row) const { return start_ + row * tensor_.row; }

  const Strided& tensor_;
  i64 start_;
};

__forceinline__ float exponential(float x) { return tile::fast_exp2(x * kLog2E); }
__forceinline__ float sigmoid(float x) { return tile::fast_reciprocal(1 + exponential(-x)); }
__forceinline__ float sigmoid_slope(float x) {
  const float lesser = sigmoid(-tile::absolute(x));
  return lesser * (1 - lesser);
}
__forceinline__ float softplus(float x) {
  const float tail = exponential(-tile::absolute(x));
  // The logarithm's error is absolute, and would swamp a weak decay.
  const float rest = tail < 0.01F ? tail * (1 - tail * (0.5F - tail * (1.0F / 3)))
                                  : kLn2 * tile::fast_log2(1 + tail);
  return tile::maximum(x, 0) + rest;
}

__forceinline__ float activate_beta(const Problem& problem, float input) {
  return problem.beta_range == 0 ? input : problem.beta_range * sigmoid(input);
}
__forceinline__ float beta_slope(const Problem& problem, float input) {
  return problem.beta_range == 0 ? 1 : problem.beta_range * sigmoid_slope(input);
}
__forceinline__ Block activate_beta(const Problem& problem, const Block& inputs) {
  if (problem.beta_range == 0) return inputs;
  return Block::of([&](int i) { return activate_beta(problem, inputs[i]); });
}

/// One head's decay. A logit is the input plus dt_bias.
template <Config kConfig>
class Decay {
 public:
  __forceinline__ Decay(const Problem& problem, const Chunk& chunk, i32 head)
      : problem_(problem),
        origin_(at_tokens(chunk, head)),
        rate_(exponential(Gate(problem.inputs.a_log, {0, 0, head}).read(0))) {}

  [[nodiscard]] __forceinline__ bool is_activated() const {
    return problem_.decay_activation != DecayActivation::kNone;
  }

  [[nodiscard]] __forceinline__ float logit(i32 row) const {
    return Gate(problem_.inputs.decay, origin_).read(row) + bias().read(0);
  }
  template <class Own>
  [[nodiscard]] __forceinline__ Block logits(const Own& own, int block) const {
    const Block inputs =
        GateRows<kConfig.decay_type>::of(problem_.inputs.decay, origin_).gather(own, block);
    return bias().exists() ? inputs + bias().template read_channels<Own>(block) : inputs;
  }

  /// Base 2. The floor changes no factor, and keeps a chunk's sum small enough to take differences.
  [[nodiscard]] __forceinline__ float logarithm(i32 row) const {
    const float value = row >= 0 ? kLog2E * activate(logit(row)) : 0;
    return value < -128 ? -128 : value;
  }

  /// What each step multiplies each channel by.
  template <class Own>
  [[nodiscard]] __forceinline__ Block factors(const Own& own, Block logits) const {
    if (problem_.decay_activation == DecayActivation::kSoftplus) {
      logits = Block::of([&](int i) { return by_softplus(logits[i]); });
    } else if (is_activated()) {
      logits = Block::of([&](int i) { return by_sigmoid(logits[i]); });
    }
    return Block::of([&](int i) { return exponential(own.row(i) >= 0 ? logits[i] : 0); });
  }

  /// The derivatives of an activated decay's natural logarithm.
  struct Slopes {
    Block logit, a_log;
  };
  [[nodiscard]] __forceinline__ Slopes slopes(const Block& logits) const {
    if (problem_.decay_activation == DecayActivation::kSoftplus) {
      return {Block::of([&](int i) { return -rate_ * sigmoid(logits[i]); }),
              Block::of([&](int i) { return by_softplus(logits[i]); })};
    }
    const Block slopes = Block::of(
        [&](int i) { return problem_.lower_bound * rate_ * sigmoid_slope(rate_ * logits[i]); });
    return {slopes, slopes * logits};
  }

 private:
  [[nodiscard]] __forceinline__ Gate bias() const {
    return {problem_.inputs.dt_bias, {0, 0, origin_.head}};
  }

  [[nodiscard]] __forceinline__ float activate(float logit) const {
    if (!is_activated()) return logit;
    return problem_.decay_activation == DecayActivation::kSoftplus ? by_softplus(logit)
                                                                   : by_sigmoid(logit);
  }
  [[nodiscard]] __forceinline__ float by_softplus(float logit) const {
    return -rate_ * softplus(logit);
  }
  [[nodiscard]] __forceinline__ float by_sigmoid(float logit) const {
    return problem_.lower_bound * sigmoid(rate_ * logit);
  }

  const Problem& problem_;
  Origin origin_;
  float rate_;
};

}  // namespace treadle::delta_rule
