// A warp's 16 value columns of the state, transposed, and its part in a step other than products.
//
// Forward:     R = write V - erase (E S);  O = read (Q S) + P' R;  S = decay S + K'^T R.
// In reverse:  dR = K' dS + P'^T dO;  dS = decay dS + Q^T (read dO) - E^T (erase dR).
#pragma once

#include "delta_rule/scan_work.cuh"

namespace treadle::delta_rule {

template <class Element, Config kConfig, Scan kScan, class Parameters>
struct ScanState {
  using Pack = Packed<Element>;
  using State = tile::Accumulator<kConfig.key_size>;
  /// Value columns by steps.
  using Sums = tile::Accumulator<kChunk>;
  using Operand = tile::RegisterTile<Element, kChunk>;

  const Parameters& parameters;
  const ScanWork& work;
  /// Among those that hold a state.
  int warp;
  State sums;

  __forceinline__ ScanState(const Parameters& parameters, const ScanWork& work, int warp)
      : parameters(parameters), work(work), warp(warp) {}

  /// The warp's block of value columns.
  [[nodiscard]] __forceinline__ int value_block() const {
    return work.first_column / kBlock + warp;
  }
  [[nodiscard]] __forceinline__ bool has_values() const {
    return value_block() < kConfig.value_blocks();
  }

  /// Rounds a block of channels, and saves it if this scan does.
  [[nodiscard]] __forceinline__ Pack operand(int block, i32 turn) {
    const Pack rounded = Pack::of(block_of(sums, block));
    if constexpr (saves(kScan)) save_state(rounded, block, turn);
    return rounded;
  }

  /// Turns V into R.
  __forceinline__ void find_residuals(Operand& values, Sums& erased, const ScanFactors& factors,
                                      i32 turn) const {
#pragma unroll
    for (int block = 0; block < kChunkBlocks; ++block) {
      Pack& residual = block_of(values, block);
      residual =
          Pack::of(residual.widen() * Block::by_column(factors.write + kBlock * block) -
                   block_of(erased, block) * Block::by_column(factors.erase + kBlock * block));
      if constexpr (saves(kScan)) save_residual(residual, block, turn);
    }
  }

  static __forceinline__ void scale_reads(Sums& output, const ScanFactors& factors) {
#pragma unroll
    for (int block = 0; block < kChunkBlocks; ++block) {
      Block& read = block_of(output, block);
      read = read * Block::by_column(factors.read + kBlock * block);
    }
  }

  /// Takes dR, returns -erase dR, and turns dO into read dO.
  [[nodiscard]] __forceinline__ Operand scale_gradients(Sums& residuals, Operand& given,
                                                        const ScanFactors& factors,
                                                        i32 turn) const {
    Operand erased;
#pragma unroll
    for (int block = 0; block < kChunkBlocks; ++block) {
      const Block& residual = block_of(residuals, block);
      if constexpr (saves(kScan)) save_residual(Pack::of(residual), block, turn);
      block_of(erased, block) =
          Pack::of(residual * (Block::by_column(factors.erase + kBlock * block) * -1));
      block_of(given, block) = Pack::of(block_of(given, block).widen() *
                                        Block::by_column(factors.read + kBlock * block));
    }
    return erased;
  }

  /// Not under a wgmma: ptxas would add a wait of its own.
  __forceinline__ void decay(const ScanFactors& factors) {
    tile::pin(sums);
    const Block by_head = Block::filled(factors.decay[0]);
#pragma unroll
    for (int block = 0; block < kConfig.key_blocks(); ++block) {
      block_of(sums, block) =
          block_of(sums, block) *
          (kConfig.channel_decay ? Block::by_column(factors.decay + kBlock * block) : by_head);
    }
  }

  __forceinline__ void read() {
    const Segments& segments = parameters.segments;
    const int channel_of_one =
        kBlock * value_block() - kConfig.identity_column() + Block::row(0) - Block::column(0);
    const bool is_identity =
        parameters.finds_transitions && kBlock * value_block() >= kConfig.identity_column();
#pragma unroll
    for (int i = 0; i < State::kCount; ++i) {
      sums.values[i] =
          is_identity && State::column(i) - 8 * State::half(i) == channel_of_one ? 1 : 0;
    }
    const bool is_cut = segments.transitions.data != nullptr;
    const States& from = is_cut ? segments.transitions : segments.first;
    const i32 index = is_cut ? work.segment_slot : segments.state_index(work.sequence.index);
    if (parameters.finds_transitions || !has_values() || from.data == nullptr || index < 0) return;
    for_each_value(from, index, [](float& value, const float& stored) { value = stored; });
  }

  __forceinline__ void write() {
    const Segments& segments = parameters.segments;
    const bool is_transition = parameters.finds_transitions;
    const States& to = is_transition ? segments.transitions : segments.last;
    const i32 index = is_transition ? work.segment_slot : segments.state_index(work.sequence.index);
    const bool is_wanted = is_transition ? kBlock * value_block() < kConfig.transition_columns()
                                         : work.is_last && has_values();
    if (!is_wanted || to.data == nullptr || index < 0) return;
    for_each_value(to, index, [](const float& value, float& stored) { stored = value; });
  }

 private:
  [[nodiscard]] __forceinline__ i64 index(i32 turn) const {
    return work.index_at(turn, parameters.segments.value_heads);
  }

  __forceinline__ void save_state(const Pack& state, int block, i32 turn) const {
    const i64 strip = index(turn) * kConfig.key_blocks() + block;
    if (has_values()) {
      state.write(parameters.saved.states +
                  (strip * kConfig.value_blocks() + value_block()) * kPackedWords);
    }
  }

  __forceinline__ void save_residual(const Pack& residual, int block, i32 turn) const {
    const i64 strip = index(turn) * kConfig.value_blocks() + value_block();
    if (has_values()) {
      residual.write(parameters.saved.residuals + (strip * kChunkBlocks + block) * kPackedWords);
    }
  }

  /// Calls `use(register, place in memory)` for each of the thread's values of the state.
  template <class Use>
  __forceinline__ void for_each_value(const States& states, i32 index, Use use) {
    float* const first = states.data + index * states.index + work.head * states.head +
                         (kBlock * value_block() + Block::row(0)) * states.column +
                         Block::column(0) * states.channel;
#pragma unroll
    for (int i = 0; i < State::kCount; ++i) {
      use(sums.values[i],
          first[8 * State::half(i) * states.column + State::column(i) * states.channel]);
    }
  }
};

}  // namespace treadle::delta_rule
