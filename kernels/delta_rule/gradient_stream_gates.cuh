// The warp that adds up the consumers' notes, and writes the gradients of the gates. It reads the
// gates again for their activations, and so keeps that wait for memory away from the consumers.
#pragma once

#include "delta_rule/gates.cuh"
#include "delta_rule/gradient_stream_shared.cuh"

namespace treadle::delta_rule {

template <Config kConfig>
struct StreamGates {
  const GradientParameters& parameters;

  __forceinline__ void run() const {
    tile::Ring<1>::Position at;
    const auto finish = [&](const StreamWork& work) {
      StreamRings::notes().wait_full(at);
      const Step steps[2] = {read_step(2 * lane()), read_step(2 * lane() + 1)};
      float through = 0;
#pragma unroll
      for (const float part : StreamNotes::get().through) through += part;
      tile::sync_warp();
      if (lane() == 0) tile::mbarrier_arrive(StreamRings::notes().empty(at));
      at.advance();
      write(work, steps, through);
    };
    StreamWork::for_each(parameters.problem, finish, [&](i32 index) { write_sums(index, 0, 0); });
  }

 private:
  struct Step {
    /// As in `DecayTerms` of gradient_decay.cuh.
    float ending, leaving;
    float erase, write;
  };

  static __forceinline__ Step read_step(int step) {
    const StreamNotes& notes = StreamNotes::get();
    Step sums = {};
#pragma unroll
    for (int side = 0; side < kStreamSides; ++side) {
      sums = {sums.ending + notes.ending[side][step], sums.leaving + notes.leaving[side][step],
              sums.erase + notes.erase[side][step], sums.write + notes.write[side][step]};
#pragma unroll
      for (int row = 0; row < kChunkBlocks; ++row) {
        if (row < step / kBlock) continue;
        sums.ending -= notes.starting[side][triangle_index(row, step / kBlock)][step % kBlock];
      }
    }
    return sums;
  }

  /// The paths that cross this lane's two steps, from those of the other lanes.
  static __forceinline__ float crossing(const Step (&steps)[2]) {
    float ending = steps[0].ending + steps[1].ending;
    float leaving = steps[0].leaving + steps[1].leaving;
    float sum = 0;
#pragma unroll
    for (int bit = 1; bit < 32; bit *= 2) {
      const float their_ending = tile::shuffle_xor(ending, bit);
      const float their_leaving = tile::shuffle_xor(leaving, bit);
      sum += (lane() & bit) != 0 ? their_leaving : their_ending;
      ending += their_ending;
      leaving += their_leaving;
    }
    return sum;
  }

  __forceinline__ void write(const StreamWork& work, const Step (&steps)[2], float through) const {
    const Problem& problem = parameters.problem;
    const Tensors& results = parameters.gradients;
    const Origin updates = at_updates(work.chunk, work.head);
    const Decay<kConfig> decay(problem, work.chunk, work.head);
    // No load passes a store, so these come first and wait for memory together.
    float betas[2] = {};
    float logits[2] = {};
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int step = 2 * lane() + i;
      if (problem.beta_range != 0) {
        betas[i] = Gate(problem.inputs.beta, updates).read(work.chunk.update_row(step));
      }
      if (decay.is_activated()) logits[i] = decay.logit(work.chunk.decay_row(step));
    }

    const float both = through + crossing(steps) + steps[1].ending;
    float dt_bias = 0;
    float a_log = 0;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const i32 row = work.chunk.update_row(2 * lane() + i);
      const Gate write(results.write, updates);
      write.write(row, steps[i].write);
      const float beta = steps[i].erase + (write.exists() ? 0 : steps[i].write);
      Gate(results.beta, updates).write(row, beta * beta_slope(problem, betas[i]));

      const i32 token = work.chunk.decay_row(2 * lane() + i);
      float gradient = both + (i == 0 ? steps[0].ending : steps[0].leaving);
      if (decay.is_activated() && token >= 0) {
        const auto slopes = decay.slopes(Block::filled(logits[i]));
        a_log += gradient * slopes.a_log[0];
        gradient *= slopes.logit[0];
        dt_bias += gradient;
      }
      Gate(results.decay, at_tokens(work.chunk, work.head)).write(token, gradient);
    }
    write_sums(work.index, dt_bias, a_log);
  }

  /// There is room for the sums of four warps, and this one has them all.
  __forceinline__ void write_sums(i32 index, float dt_bias, float a_log) const {
    constexpr int kEach = kChunkBlocks * kConfig.gate_sums();
    if (parameters.gate_sums == nullptr) return;
    dt_bias = lane_sum(dt_bias);
    a_log = lane_sum(a_log);
    if (lane() >= kEach) return;
    parameters.gate_sums[i64{index} * kEach + lane()] =
        lane() == 0 ? dt_bias : (lane() == 1 ? a_log : 0);
  }
};

}  // namespace treadle::delta_rule
