// The two phases of the backward pass that go through a sequence.
//
// With P the decayed state and e = beta * k, a step is u = write * v - P^T e and S = P + k u^T.
// Columns of S are independent, so `sweep_columns` finds every u going forward and every du going
// back. Once those are known rows are independent too, and `sweep_rows` finds the sums over V:
//
//   dq = S do,  de = -P du  going forward;  dk = dS u  going back.
//
// The decay's gradient is the row sums of dP * P. From one step to the one before they change by
// q dq + e de - k dk, and a checkpoint of S restarts them before rounding errors can add up.
#pragma once

#include "delta_rule_recurrent/forward.cuh"

namespace treadle::recurrent {

__forceinline__ Four negated(const Four& x) {
  return {{-x.values[0], -x.values[1], -x.values[2], -x.values[3]}};
}

/// `sum += a * b`.
__forceinline__ void add_products(Four& sum, const Four& a, const Four& b) {
#pragma unroll
  for (int j = 0; j < 4; ++j) sum.values[j] += a.values[j] * b.values[j];
}

template <Config kConfig>
struct StagedGradients : StagedKeys<kConfig> {
  /// q dq + e de.
  float decay_change[padded(kConfig.keys)];
  float d_output[padded(kConfig.values)];
  float update[padded(kConfig.values)], d_update[padded(kConfig.values)];

  __forceinline__ void prepare(const BackwardParameters& parameters, i32 batch, i32 number,
                               i32 head) {
    const Step<kConfig> step(parameters.inputs, batch, number, head);
    const View& view = parameters.d_output;
    const auto given = Channels<kConfig.values>::template load<kConfig.rows>(
        view, view.offset(batch, step.token, head));
    step.stage_keys(parameters.inputs, *this);
    stage_values(d_output, given, step.is_read);
  }

  __forceinline__ static void stage_values(float (&to)[padded(kConfig.values)],
                                           const Channels<kConfig.values>& row,
                                           bool wanted = true) {
    stage(to, [&](int i) { return wanted && row.channel(i) < kConfig.values ? row[i] : 0; });
  }
};

/// Even blocks go forward and odd ones back.
template <Config kConfig>
__forceinline__ void sweep_columns(const BackwardParameters& parameters) {
  using Staged = StagedGradients<kConfig>;
  static_assert(sizeof(Staged) * kStagedSteps == backward_shared_bytes(kConfig));
  const Inputs& in = parameters.inputs;
  const Task task = Task::of(tile::block_index() / 2, Columns<kConfig>::kSlabs, in.value_heads);
  const Sequence sequence = in.batch.sequence(task.index);
  Columns<kConfig> state(task.slab);
  const auto keep = [&](const View& view, i32 step, const Four& row) {
    state.template write_across<Type::kFloat32>(view, view.offset(sequence.batch, step, task.head),
                                                row);
  };
  const bool is_forward = tile::block_index() % 2 == 0;
  state.load(Matrix::of(is_forward ? in.initial_state : parameters.d_final_state, task.index,
                        task.head, true));
  if (is_forward) {
    advance<kConfig>(
        in, sequence, task.head, state,
        [&](i32 step, const auto&, const Four& update) { keep(parameters.update, step, update); });
    return;
  }
  const auto prepare = [&](i32 number, Staged& to) {
    to.prepare(parameters, sequence.batch, sequence.first_step + number, task.head);
  };
  const auto use = [&](i32 number, const Staged& step) {
    state.add_outer(step.q, state.across(step.d_output));
    const Four d_update = state.times(step.k);
    keep(parameters.d_update, sequence.first_step + number, d_update);
    state.add_outer(step.erased, negated(d_update));
    state.scale_along(step.decay);
  };
  sweep<Staged, kConfig.warps>(sequence.steps, true, state.is_active(), prepare, use);
  state.store(Matrix::of(parameters.gradients.initial_state, task.index, task.head, true));
}

template <Config kConfig>
__forceinline__ void sweep_rows(const BackwardParameters& parameters) {
  using Staged = StagedGradients<kConfig>;
  using Rows = State<kConfig.values, kConfig.keys, kConfig.warps,
                     kConfig.state_vectors == StateVectors::kNone   ? Axis::kNone
                     : kConfig.state_vectors == StateVectors::kKeys ? Axis::kAcross
                                                                    : Axis::kAlong>;
  constexpr bool kDecays = kConfig.decay != Type::kAbsent;
  const Inputs& in = parameters.inputs;
  const Task task = Task::of(tile::block_index(), Rows::kSlabs, in.value_heads);
  const Sequence sequence = in.batch.sequence(task.index);
  Rows state(task.slab);

  const auto offset_in = [&](const View& view, i32 number) {
    return view.offset(sequence.batch, sequence.first_step + number, task.head);
  };
  const auto keep = [&](const View& view, i32 number, const Four& row) {
    state.template write_across<Type::kFloat32>(view, offset_in(view, number), row);
  };
  const auto prepare = [&](i32 number, Staged& to) {
    const auto kept = [&](const View& view) {
      return Channels<kConfig.values>::template load<Type::kFloat32, true>(view,
                                                                           offset_in(view, number));
    };
    to.stage_values(to.update, kept(parameters.update));
    to.stage_values(to.d_update, kept(parameters.d_update));
    to.prepare(parameters, sequence.batch, sequence.first_step + number, task.head);
  };
  const auto has_checkpoint = [&](i32 number) {
    return (number + 1) % kCheckpointSteps == 0 || number + 1 == sequence.steps;
  };
  // Each sequence has a checkpoint more than its whole runs of steps need.
  const auto checkpoint = [&](i32 number) {
    const i64 first =
        i64{sequence.batch} * in.batch.tokens * in.batch.updates + sequence.first_step;
    return Matrix::of(parameters.checkpoints,
                      first / kCheckpointSteps + task.index + number / kCheckpointSteps, task.head,
                      false);
  };

  state.load(Matrix::of(in.initial_state, task.index, task.head, false));
  const auto go_forward = [&](i32 number, const Staged& step) {
    state.scale_across(state.across(step.decay));
    const Four d_erased = negated(state.times(step.d_update));
    state.add_outer(step.update, state.across(step.k));
    const Four d_q = state.times(step.d_output);
    keep(parameters.d_erased, number, d_erased);
    keep(parameters.d_q, number, d_q);
    if constexpr (kDecays) {
      Four change = {};
      add_products(change, state.across(step.q), d_q);
      add_products(change, state.across(step.erased), d_erased);
      keep(parameters.d_decay, number, change);
      if (has_checkpoint(number)) state.store(checkpoint(number));
    }
  };
  sweep<Staged, kConfig.warps>(sequence.steps, false, state.is_active(), prepare, go_forward);

  state.load(Matrix::of(parameters.d_final_state, task.index, task.head, false));
  Four d_decay = {};
  const auto prepare_back = [&](i32 number, Staged& to) {
    prepare(number, to);
    if constexpr (kDecays) {
      // The other rows are other blocks' to write.
      constexpr int kSlabRows = kConfig.warps * Rows::kWidth;
      const float* kept = static_cast<const float*>(parameters.d_decay.data) +
                          offset_in(parameters.d_decay, number);
      stage(to.decay_change, [&](int i) {
        const int row = Channels<kConfig.keys>::channel(i);
        return row < kConfig.keys && row / kSlabRows == task.slab ? kept[row] : 0;
      });
    }
  };
  const auto go_back = [&](i32 number, const Staged& step) {
    if (kDecays && has_checkpoint(number)) d_decay = state.times(checkpoint(number));
    state.add_outer(step.d_output, state.across(step.q));
    const Four d_k = state.times(step.update);
    keep(parameters.d_k, number, d_k);
    state.add_outer(step.d_update, negated(state.across(step.erased)));
    state.scale_across(state.across(step.decay));
    if constexpr (kDecays) {
      Four change = state.across(step.decay_change);
      add_products(change, state.across(step.k), negated(d_k));
#pragma unroll
      for (int j = 0; j < 4; ++j) d_decay.values[j] += change.values[j];
      keep(parameters.d_decay, number, d_decay);
    }
  };
  sweep<Staged, kConfig.warps>(sequence.steps, true, state.is_active(), prepare_back, go_back);
}

}  // namespace treadle::recurrent
