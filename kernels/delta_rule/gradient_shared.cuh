// The shared memory of the kernel that gives a chunk's gradients, and what fills it.
#pragma once

#include "delta_rule/gates.cuh"

namespace treadle::delta_rule {

/// Small things that the warps tell each other.
struct GradientNotes {
  /// By step: the gradient of the score of a step with itself, and those of the gates per head.
  float same_step[kChunk], erase[kChunk], write[kChunk];
  /// By warp and channel of the block at hand: the decay over the warp's steps, and what it adds to
  /// the decay's gradient at every earlier and every later step. A decay per head uses channel 0.
  float decays[kChunkBlocks][kBlock];
  float to_earlier[kChunkBlocks][kBlock], to_later[kChunkBlocks][kBlock];
};
static_assert(sizeof(GradientNotes) <= kGradientNoteBytes);

/// One block of channels, by warp: channels by steps, rounded, and decayed to the edge of the
/// warp's steps that faces the warps that read it.
struct GradientExchange {
  SharedBlock queries[kChunkBlocks], erasers[kChunkBlocks], keys[kChunkBlocks];
  /// The warp's own, for which it has no registers.
  SharedBlock endings[kChunkBlocks];
};

/// One warp's view of one chunk and value head.
template <class Element, Config kConfig, int kPlanes>
struct GradientSite {
  using Pack = Packed<Element>;
  using OutputTile = tile::SharedTile<Element, kChunk, kConfig.value_size>;
  static constexpr GradientLayout kAt = gradient_layout(kConfig, kPlanes);
  static constexpr int kStripWords = kConfig.value_blocks() * kPackedWords;

  const GradientParameters& parameters;
  Chunk chunk;
  i32 key_head, head;
  /// In the workspace's arrays.
  i64 index;
  /// The warp's block of steps.
  int own;
  int own_lane = lane();

  /// Keeps what follows from the heads, warp and lane inside a loop. Hoisted, their addresses
  /// spill.
  __forceinline__ void forget_place() {
    forget(key_head);
    forget(head);
    forget(chunk.sequence.batch);
    forget(own);
    own &= kChunkBlocks - 1;
    own_lane = tile::lane_index();
  }

  static __forceinline__ const StepFactors& factors() {
    return *shared_pointer<StepFactors>(kAt.factors);
  }
  static __forceinline__ GradientNotes& notes() {
    return *shared_pointer<GradientNotes>(kAt.notes);
  }
  static __forceinline__ GradientExchange& exchange() {
    return *shared_pointer<GradientExchange>(kAt.exchange);
  }

  // Blocks of steps by value columns.
  [[nodiscard]] __forceinline__ Pack output_gradient(int steps, int columns, Side side) const {
    return Pack::load(
        tile_address(OutputTile{shared_at(kAt.output_gradient)}, steps, columns, own_lane), side);
  }
  [[nodiscard]] __forceinline__ Pack residual_gradient(int steps, int columns, Side side) const {
    if constexpr (kConfig.leaves_residuals) return read_saved(parameters.reverse, steps, columns);
    return transposed_at(kAt.residual_gradients, columns * kChunkBlocks + steps, side);
  }
  [[nodiscard]] __forceinline__ Pack update(int steps, int columns, Side side) const {
    if constexpr (kConfig.leaves_residuals) return read_saved(parameters.forward, steps, columns);
    return transposed_at(kAt.updates, columns * kChunkBlocks + steps, side);
  }

  // The block of channels at hand, by value columns or by the warp's steps.
  [[nodiscard]] __forceinline__ Pack state(int columns) const {
    return transposed_at(kAt.state, columns);
  }
  [[nodiscard]] __forceinline__ Pack state_gradient(int columns, Side side) const {
    return transposed_at(kAt.state_gradient, columns, side);
  }
  [[nodiscard]] __forceinline__ Block q() const { return transposed_at(kAt.q, own).widen(); }
  [[nodiscard]] __forceinline__ Block k() const { return transposed_at(kAt.k, own).widen(); }

  /// The warp's 16 of an array by step.
  template <class Number>
  [[nodiscard]] __forceinline__ Number* own_part(Number* by_step) const {
    return by_step + kBlock * own;
  }
  [[nodiscard]] __forceinline__ Gate gate(const Strided& tensor) const {
    return {tensor, at_updates(chunk, head)};
  }

  // Of the inputs, or of their gradients.
  [[nodiscard]] __forceinline__ auto q_rows(const Tensors& of) const {
    return Rows<Element>::of(of.q, at_tokens(chunk, key_head));
  }
  [[nodiscard]] __forceinline__ auto k_rows(const Tensors& of) const {
    return Rows<Element>::of(of.k, at_updates(chunk, key_head));
  }
  [[nodiscard]] __forceinline__ auto v_rows(const Tensors& of) const {
    return Rows<Element>::of(of.v, at_updates(chunk, head));
  }
  [[nodiscard]] __forceinline__ auto decay_rows(const Tensors& of) const {
    return GateRows<kConfig.decay_type>::of(of.decay, at_tokens(chunk, head));
  }
  [[nodiscard]] __forceinline__ auto erase_rows(const Tensors& of) const {
    return GateRows<kConfig.erase_type>::of(of.beta, at_updates(chunk, head));
  }
  [[nodiscard]] __forceinline__ auto write_rows(const Tensors& of) const {
    return GateRows<kConfig.write_type>::of(of.write, at_updates(chunk, head));
  }

  template <class Own>
  [[nodiscard]] __forceinline__ Own update_rows() const {
    return Own::of(own, [&](int step) { return chunk.update_row(step); });
  }

  /// Starts to copy all but the blocks of channels after the first, and brings those into L2.
  __forceinline__ void start_copies() const {
    const int thread = tile::thread_index();
    Rows<Element>::of(parameters.output_gradient, at_tokens(chunk, head))
        .copy(OutputTile{shared_at(kAt.output_gradient)}, own,
              [&](int step) { return chunk.query_row(step); });
    if constexpr (!kConfig.leaves_residuals) {
      copy_bytes<4 * kChunkBlocks * kStripWords, kChunkThreads>(
          shared_at(kAt.residual_gradients),
          parameters.reverse.residuals + index * kChunkBlocks * kStripWords, thread);
    }
    copy_bytes<kStepFactorBytes, kChunkThreads>(shared_at(kAt.factors),
                                                parameters.prepared.step_factors + index, thread);
    copy_channels(0);

    const Tensors& inputs = parameters.problem.inputs;
    const int step = thread / 2;
    const i32 row = chunk.update_row(step);
    v_rows(inputs).template prefetch<kConfig.value_size>(row);
    q_rows(inputs).template prefetch<kConfig.key_size>(chunk.query_row(step));
    k_rows(inputs).template prefetch<kConfig.key_size>(row);
    if constexpr (kConfig.channel_decay) {
      decay_rows(inputs).template prefetch<kConfig.key_size>(chunk.decay_row(step));
    }
    if constexpr (kConfig.channel_erase) {
      erase_rows(inputs).template prefetch<kConfig.key_size>(row);
    }
    if constexpr (kConfig.channel_write) {
      write_rows(inputs).template prefetch<kConfig.value_size>(row);
    }
  }

  /// Starts to copy a block of channels of both states, Q and K. The next block's states go to L2.
  __forceinline__ void copy_channels(int block) const {
    // Pinned, or the addresses are kept for the whole loop over channels, and spill.
    const int lane = tile::lane_index();
    const int thread = 32 * own + lane;
    const i64 first = (index * kConfig.key_blocks() + block) * kStripWords;
    const u32* const forward = parameters.forward.states + first;
    const u32* const reverse = parameters.reverse.states + first;
    copy_bytes<4 * kStripWords, kChunkThreads>(shared_at(kAt.state), forward, thread);
    copy_bytes<4 * kStripWords, kChunkThreads>(shared_at(kAt.state_gradient), reverse, thread);

    const int step = kBlock * own + lane / 2;
    const int column = kBlock * block + lane % 2 * 8;
    const int place = own * kPackedBytes + 16 * (lane % 2 * 16 + lane / 2);
    q_rows(parameters.problem.inputs).copy(shared_at(kAt.q + place), chunk.query_row(step), column);
    k_rows(parameters.problem.inputs)
        .copy(shared_at(kAt.k + place), chunk.update_row(step), column);
    tile::copy_commit();

    if (const int word = 16 * thread; word < kStripWords && block + 1 < kConfig.key_blocks()) {
      tile::prefetch(forward + kStripWords + word);
      tile::prefetch(reverse + kStripWords + word);
    }
  }

  /// U = T R. Each warp takes every fourth block of value columns.
  __forceinline__ void find_updates() const {
    Pack inverse[kTriangleBlocks];
#pragma unroll
    for (int i = 0; i < kTriangleBlocks; ++i) {
      inverse[i] =
          Pack::read(parameters.prepared.inverse + (index * kTriangleBlocks + i) * kPackedWords);
    }
#pragma unroll 2
    for (int columns = own; columns < kConfig.value_blocks(); columns += kChunkBlocks) {
      u32* const strip = parameters.forward.residuals +
                         (index * kConfig.value_blocks() + columns) * kChunkBlocks * kPackedWords;
      Pack residuals[kChunkBlocks];
#pragma unroll
      for (int steps = 0; steps < kChunkBlocks; ++steps) {
        residuals[steps] = Pack::read(strip + steps * kPackedWords);
      }
#pragma unroll
      for (int steps = 0; steps < kChunkBlocks; ++steps) {
        Block sums = {};
#pragma unroll
        for (int inner = 0; inner <= steps; ++inner) {
          sums = product(residuals[inner], inverse[triangle_index(steps, inner)], sums);
        }
        const int place = columns * kChunkBlocks + steps;
        if constexpr (kConfig.leaves_residuals) {
          Pack::of(sums).write(strip + steps * kPackedWords);
        } else if constexpr (kConfig.is_portable) {
          Pack::of(sums).write(shared_pointer<u32>(kAt.updates) + place * kPackedWords);
        } else {
          Pack::of(sums).store(packed_address(shared_at(kAt.updates), place));
        }
      }
    }
  }

 private:
  [[nodiscard]] __forceinline__ Pack read_saved(const Saved& saved, int steps, int columns) const {
    const u32* const chunk = saved.residuals + index * kChunkBlocks * kStripWords;
    return Pack::read(chunk + (columns * kChunkBlocks + steps) * kPackedWords).transposed();
  }
  [[nodiscard]] __forceinline__ Pack transposed_at(int offset, int block,
                                                   Side side = Side::kLeft) const {
    return Pack::load_transposed(packed_address(shared_at(offset), block, own_lane), side);
  }
};

}  // namespace treadle::delta_rule
