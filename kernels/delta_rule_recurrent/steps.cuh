// A step's inputs on their way from memory, through their activations, to shared memory.
#pragma once

#include "delta_rule_recurrent/channels.cuh"
#include "tile/ptx/library.cuh"

namespace treadle::recurrent {

namespace library = tile::library;

__forceinline__ float sigmoid(float x) { return tile::fast_reciprocal(1 + library::exp(-x)); }
__forceinline__ float softplus(float x) {
  return tile::maximum(x, 0) + library::log1p(library::exp(-tile::absolute(x)));
}

/// Returns the factor by which it scaled the row.
template <int kSize>
__forceinline__ float normalize(Channels<kSize>& row) {
  const float squares = row.of([&](int i) { return row[i] * row[i]; }).sum();
  const float factor = library::rsqrt(squares + 1e-6F);
  row = row.of([&](int i) { return row[i] * factor; });
  return factor;
}

/// What every sweep stages of a step. The first of a token's steps decays, and the last is read by
/// q: `decay` is 1 in the others, and `q`, which is scaled, is 0.
template <Config kConfig>
struct alignas(16) StagedKeys {
  float q[padded(kConfig.keys)], k[padded(kConfig.keys)];
  float erased[padded(kConfig.keys)], decay[padded(kConfig.keys)];
};

/// One step of one value head, held by a warp.
template <Config kConfig>
struct Step {
  using Keys = Channels<kConfig.keys>;
  using Values = Channels<kConfig.values>;
  using Decays = Channels<kConfig.decay_channels>;

  i32 token;
  bool decays, is_read;
  Keys q, k;
  Values v;
  Channels<kConfig.beta_channels> beta;
  Channels<kConfig.write_channels> write;
  /// With dt_bias added.
  Decays logits;
  /// exp(a_log).
  float rate;

  /// All loads come before any arithmetic, so that they are under way together.
  __forceinline__ Step(const Inputs& in, i32 batch, i32 step, i32 head)
      : token(step / in.batch.updates),
        decays(kConfig.decay != Type::kAbsent && step == token * in.batch.updates),
        is_read(step + 1 == (token + 1) * in.batch.updates) {
    constexpr bool kDense = kConfig.has_dense_rows;
    head = unhoisted(head);
    batch = unhoisted(batch);
    const i32 key_head = head / in.group;
    q = Keys::template load<kConfig.rows, kDense>(in.q, in.q.offset(batch, token, key_head));
    k = Keys::template load<kConfig.rows, kDense>(in.k, in.k.offset(batch, step, key_head));
    v = Values::template load<kConfig.rows, kDense>(in.v, in.v.offset(batch, step, head));
    beta = beta.template load<kConfig.beta, kDense>(in.beta, in.beta.offset(batch, step, head));
    write =
        write.template load<kConfig.write, kDense>(in.write, in.write.offset(batch, step, head));
    logits =
        Decays::template load<kConfig.decay, kDense>(in.decay, in.decay.offset(batch, token, head));
    const auto bias =
        Decays::template load<kConfig.dt_bias, kDense>(in.dt_bias, in.dt_bias.offset(0, 0, head));
    rate = library::exp(load_element<kConfig.a_log>(in.a_log.data, in.a_log.offset(0, 0, head)));

    logits = Decays::of([&](int i) { return logits[i] + bias[i]; });
    if constexpr (kConfig.normalizes) {
      normalize(q);
      normalize(k);
    }
    if constexpr (kConfig.beta_limit > 0) {
      beta = beta.of([&](int i) { return kConfig.beta_limit * sigmoid(beta[i]); });
    }
    if constexpr (kConfig.write == Type::kAbsent) write = {{beta[0]}};
  }

  __forceinline__ float log_decay(const Inputs& in, int i) const {
    if constexpr (kConfig.decay_form == DecayForm::kLogarithm) return logits[i];
    if constexpr (kConfig.decay_form == DecayForm::kSoftplus) return -rate * softplus(logits[i]);
    return in.lower_bound * sigmoid(rate * logits[i]);
  }

  __forceinline__ void stage_keys(const Inputs& in, StagedKeys<kConfig>& to) const {
    const auto decay = Decays::of([&](int i) { return library::exp(log_decay(in, i)); });
    // A row of one channel is broadcast, and the padding must stay 0 all the same.
    const auto key = [&](const Keys& row, int i) {
      return Keys::channel(i) < kConfig.keys ? row[i] : 0;
    };
    stage(to.q, [&](int i) { return is_read ? in.scale * key(q, i) : 0; });
    stage(to.k, [&](int i) { return key(k, i); });
    stage(to.erased, [&](int i) { return beta[i] * key(k, i); });
    stage(to.decay, [&](int i) { return decays ? decay[i] : 1; });
  }
};

/// Goes through a sequence's steps, a few at a time: `prepare(step, staged)` runs in one warp, and
/// then `use(step, staged)` in all that are active. Steps count from the sequence's first.
template <class Staged, int kWarps, class Prepare, class Use>
__forceinline__ void sweep(i32 steps, bool reversed, bool is_active, Prepare prepare, Use use) {
  auto* staged = reinterpret_cast<Staged*>(tile::shared_memory());
#pragma unroll 1
  for (i32 done = 0; done < steps; done += kStagedSteps) {
    const int count = tile::lesser(kStagedSteps, steps - done);
    const auto step = [&](int i) { return reversed ? steps - 1 - done - i : done + i; };
#pragma unroll 1
    for (int i = warp_index(); i < count; i += kWarps) prepare(step(i), staged[i]);
    tile::sync_block();
#pragma unroll 1
    for (int i = 0; i < count && is_active; ++i) use(step(i), staged[i]);
    tile::sync_block();
  }
}

}  // namespace treadle::recurrent
