// The delta rule token by token, which is also its decode step.
//
// A block has one slab of the columns of one head's state, in registers from the first token to the
// last. Its warps take turns to stage steps, and each then applies all of them to its own columns.
// A decode step reads and writes the state once and does little else, so the state's loads start
// before anything is staged.
#pragma once

#include "delta_rule_recurrent/state.cuh"
#include "delta_rule_recurrent/steps.cuh"

namespace treadle::recurrent {

template <Config kConfig>
using Columns = State<kConfig.keys, kConfig.values, kConfig.warps,
                      kConfig.state_vectors == StateVectors::kNone   ? Axis::kNone
                      : kConfig.state_vectors == StateVectors::kKeys ? Axis::kAlong
                                                                     : Axis::kAcross>;

/// Takes the state through a sequence, and calls `after(step, staged keys, update)` for each step.
template <Config kConfig, class After>
__forceinline__ void advance(const Inputs& in, const Sequence& sequence, i32 head,
                             Columns<kConfig>& state, After after) {
  struct Staged : StagedKeys<kConfig> {
    float written[padded(kConfig.values)];
  };
  static_assert(sizeof(Staged) * kStagedSteps == forward_shared_bytes(kConfig));
  const auto prepare = [&](i32 number, Staged& to) {
    const Step<kConfig> step(in, sequence.batch, sequence.first_step + number, head);
    step.stage_keys(in, to);
    stage(to.written, [&](int i) { return step.write[i] * step.v[i]; });
  };
  const auto use = [&](i32 number, const Staged& step) {
    if constexpr (kConfig.decay != Type::kAbsent) state.scale_along(step.decay);
    const Four recalled = state.times(step.erased);
    Four update = state.across(step.written);
#pragma unroll
    for (int j = 0; j < 4; ++j) update.values[j] -= recalled.values[j];
    state.add_outer(step.k, update);
    after(sequence.first_step + number, step, update);
  };
  sweep<Staged, kConfig.warps>(sequence.steps, false, state.is_active(), prepare, use);
}

template <Config kConfig>
__forceinline__ void forward(const ForwardParameters& parameters) {
  const Inputs& in = parameters.inputs;
  const Task task = Task::of(tile::block_index(), Columns<kConfig>::kSlabs, in.value_heads);
  i64 slot = task.index;
  if (parameters.slots.data != nullptr) {
    slot = parameters.slots[task.index];
    if (slot >= parameters.slot_count) slot = -1;
  }
  const Sequence sequence = in.batch.sequence(task.index);
  Columns<kConfig> state(task.slab);
  state.load(Matrix::of(in.initial_state, slot, task.head, true));

  const View& output = parameters.output;
  i32 token = sequence.first_step / in.batch.updates;
  i32 unread = 0;
  advance<kConfig>(in, sequence, task.head, state, [&](i32, const auto& step, const Four&) {
    if (++unread < in.batch.updates || output.data == nullptr) return;
    unread = 0;
    state.template write_across<kConfig.rows>(
        output, output.offset(sequence.batch, token++, task.head), state.times(step.q));
  });
  state.store(Matrix::of(parameters.final_state, slot, task.head, true));
}

}  // namespace treadle::recurrent
