// The delta rule's gradients, token by token and in float32. One kernel runs four phases in as many
// launches: the two sweeps, then the inputs' gradients, then the totals over tokens.
#pragma once

#include "delta_rule_recurrent/backward_sweeps.cuh"

namespace treadle::recurrent {

/// Takes what the sweeps found back through the activations, for one step of one value head.
template <Config kConfig>
class InputGradients {
 public:
  using Keys = Channels<kConfig.keys>;
  using Values = Channels<kConfig.values>;

  __forceinline__ InputGradients(const BackwardParameters& parameters, i32 batch, i32 number,
                                 i32 head)
      : parameters_(parameters),
        batch_(batch),
        number_(number),
        head_(head),
        step_(parameters.inputs, batch, number, head) {}

  /// Adds to the gradients at the normalised q and k, which the heads of a group share.
  __forceinline__ void run(Keys& d_q, Keys& d_k) const {
    const Views& to = parameters_.gradients;
    const auto own_q = kept<Keys>(parameters_.d_q);
    const auto own_k = kept<Keys>(parameters_.d_k);
    const auto d_erased = kept<Keys>(parameters_.d_erased);
    const auto d_update = kept<Values>(parameters_.d_update);
    d_q = Keys::of([&](int i) { return d_q[i] + parameters_.inputs.scale * own_q[i]; });
    d_k = Keys::of([&](int i) { return d_k[i] + own_k[i] + step_.beta[i] * d_erased[i]; });
    write<kConfig.rows>(to.v, Values::of([&](int i) { return step_.write[i] * d_update[i]; }));

    const auto d_write = Values::of([&](int i) {
                           return step_.v[i] * d_update[i];
                         }).template folded<kConfig.write_channels>();
    auto d_beta = Keys::of([&](int i) {
                    return step_.k[i] * d_erased[i];
                  }).template folded<kConfig.beta_channels>();
    if constexpr (kConfig.write == Type::kAbsent) {
      d_beta.held[0] += d_write[0];
    } else {
      write<kConfig.write>(to.write, d_write);
    }
    if constexpr (kConfig.beta_limit > 0) {
      d_beta = d_beta.of([&](int i) {
        return d_beta[i] * step_.beta[i] * (1 - step_.beta[i] / kConfig.beta_limit);
      });
    }
    write<kConfig.beta>(to.beta, d_beta);
    if constexpr (kConfig.decay != Type::kAbsent) {
      if (step_.decays) write_decay();
    }
  }

 private:
  template <class Row>
  __forceinline__ Row kept(const View& view) const {
    return Row::template load<Type::kFloat32, true>(view, view.offset(batch_, number_, head_));
  }

  template <Type kType, class Row>
  __forceinline__ void write(const View& view, const Row& row) const {
    row.template store<kType>(view, view.offset(batch_, number_, head_));
  }

  /// Leaves the terms of a_log's and dt_bias's gradients in the workspace.
  __forceinline__ void write_decay() const {
    const Inputs& in = parameters_.inputs;
    const auto d_log = kept<Keys>(parameters_.d_decay).template folded<kConfig.decay_channels>();
    const auto d_logits = d_log.of([&](int i) {
      const float z = step_.logits[i];
      if constexpr (kConfig.decay_form == DecayForm::kLogarithm) return d_log[i];
      if constexpr (kConfig.decay_form == DecayForm::kSoftplus) {
        return -d_log[i] * step_.rate * sigmoid(z);
      }
      return d_log[i] * step_.log_decay(in, i) * sigmoid(-step_.rate * z) * step_.rate;
    });
    const View& to = parameters_.gradients.decay;
    d_logits.template store<kConfig.decay>(to, to.offset(batch_, step_.token, head_));
    if constexpr (kConfig.dt_bias != Type::kAbsent)
      write<Type::kFloat32>(parameters_.d_decay, d_logits);
    if constexpr (kConfig.a_log != Type::kAbsent) {
      const auto terms = d_log.of([&](int i) {
        return kConfig.decay_form == DecayForm::kSoftplus ? d_log[i] * step_.log_decay(in, i)
                                                          : d_logits[i] * step_.logits[i];
      });
      write<Type::kFloat32>(parameters_.d_a_log, terms.template folded<1>());
    }
  }

  const BackwardParameters& parameters_;
  i32 batch_, number_, head_;
  Step<kConfig> step_;
};

/// A block has one step, and each warp some of its heads of q and k.
template <Config kConfig>
__forceinline__ void find_input_gradients(const BackwardParameters& parameters) {
  using Keys = Channels<kConfig.keys>;
  const Inputs& in = parameters.inputs;
  const i32 steps = in.batch.tokens * in.batch.updates;
  const i32 batch = tile::block_index() / steps;
  const i32 number = tile::block_index() % steps;
  const i32 token = number / in.batch.updates;
  if (token < in.batch.first_token() || token >= in.batch.end_token()) return;
#pragma unroll 1
  for (i32 key_head = warp_index(); key_head * in.group < in.value_heads;
       key_head += kConfig.warps) {
    Keys d_q = {};
    Keys d_k = {};
#pragma unroll 1
    for (i32 i = 0; i < in.group; ++i) {
      InputGradients<kConfig>(parameters, batch, number, key_head * in.group + i).run(d_q, d_k);
    }
    const auto finish = [&](const View& input, const View& to, i32 row, Keys gradient) {
      if constexpr (kConfig.normalizes) {
        Keys unit = Keys::template load<kConfig.rows>(input, input.offset(batch, row, key_head));
        const float factor = normalize(unit);
        const float along = Keys::of([&](int i) { return unit[i] * gradient[i]; }).sum();
        gradient = Keys::of([&](int i) { return factor * (gradient[i] - along * unit[i]); });
      }
      gradient.template store<kConfig.rows>(to, to.offset(batch, row, key_head));
    };
    finish(in.k, parameters.gradients.k, number, d_k);
    if (number + 1 == (token + 1) * in.batch.updates)
      finish(in.q, parameters.gradients.q, token, d_q);
  }
}

/// A block sums one channel of dt_bias, or a_log, of one head, in a fixed order.
template <Config kConfig>
__forceinline__ void find_totals(const BackwardParameters& parameters) {
  constexpr int kThreads = kConfig.warps * kWarpThreads;
  const Batch& batch = parameters.inputs.batch;
  const i32 head = tile::block_index() / (kConfig.decay_channels + 1);
  const i32 channel = tile::block_index() % (kConfig.decay_channels + 1);
  const bool is_a_log = channel == kConfig.decay_channels;
  if ((is_a_log ? kConfig.a_log : kConfig.dt_bias) == Type::kAbsent) return;
  const View& from = is_a_log ? parameters.d_a_log : parameters.d_decay;
  const float* terms = static_cast<const float*>(from.data) + (is_a_log ? 0 : channel);
  const i32 first = batch.first_token();
  const i32 end = batch.end_token();
  float sum = 0;
  for (i32 entry = 0; entry < parameters.batch_size; ++entry) {
    for (i32 token = first + tile::thread_index(); token < end; token += kThreads) {
      sum += terms[from.offset(entry, token * batch.updates, head)];
    }
  }
  sum = sum_over_warp(sum);
  auto* sums = reinterpret_cast<float*>(tile::shared_memory());
  if (lane_index() == 0) sums[warp_index()] = sum;
  tile::sync_block();
  if (tile::thread_index() != 0) return;
  for (int warp = 1; warp < kConfig.warps; ++warp) sum += sums[warp];
  const View& to = is_a_log ? parameters.gradients.a_log : parameters.gradients.dt_bias;
  if (is_a_log) {
    tile::store_value(to.data, kConfig.a_log, to.offset(0, 0, head), sum);
  } else {
    tile::store_value(to.data, kConfig.dt_bias, to.offset(0, 0, head) + channel * to.strides[3],
                      sum);
  }
}

template <Config kConfig>
__forceinline__ void backward(const BackwardParameters& parameters) {
  if (parameters.phase == Phase::kColumns) sweep_columns<kConfig>(parameters);
  if (parameters.phase == Phase::kRows) sweep_rows<kConfig>(parameters);
  if (parameters.phase == Phase::kInputs) find_input_gradients<kConfig>(parameters);
  if (parameters.phase == Phase::kTotals) find_totals<kConfig>(parameters);
}

}  // namespace treadle::recurrent
