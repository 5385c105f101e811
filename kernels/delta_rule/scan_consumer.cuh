// A warpgroup of the scan. It keeps 64 value columns of the state, transposed, in an accumulator.
// So the state and R are left operands, straight from registers, and no warp needs another's.
#pragma once

#include "delta_rule/scan_shared.cuh"

namespace treadle::delta_rule {

template <class Element, Config kConfig, Scan kScan>
class ScanConsumer {
 public:
  __forceinline__ ScanConsumer(const ScanParameters& parameters, const ScanWork& work, int warp)
      : parameters_(parameters), work_(work), warp_(warp) {}

  __forceinline__ void run() {
    read_state();
    typename Stage::Ring::Position at;
#pragma unroll 1
    for (i32 turn = 0; turn < work_.chunks; ++turn, at.advance()) {
      Stage::ring().wait_full(at);
      if constexpr (is_reverse(kScan)) {
        step_back({at.stage}, turn);
      } else {
        step({at.stage}, turn);
      }
      tile::finish_reading();
      if (tile::elect_one()) tile::mbarrier_arrive(Stage::ring().empty(at));
    }
    write_state();
  }

 private:
  static constexpr int kKeySize = kConfig.key_size;
  static constexpr int kPart = kKeySize > 192 && uses_queries(kScan) ? 16 : part_of_keys(kKeySize);
  using Part = tile::RegisterTile<Element, kPart>;
  using Stage = ScanStage<Element, kConfig, kScan>;
  using Pack = Packed<Element>;
  using State = tile::Accumulator<kKeySize>;
  /// Value columns by steps.
  using Sums = tile::Accumulator<kChunk>;
  using Operand = tile::RegisterTile<Element, kChunk>;

  /// Rounds the state a part at a time, and waits for the products that `issue` starts with each.
  template <class Issue>
  __forceinline__ void with_state(i32 turn, Issue issue) {
#pragma unroll
    for (int first = 0; first < kKeySize; first += kPart) {
      Part part;
#pragma unroll
      for (int block = 0; block < kPart / kBlock; ++block) {
        block_of(part, block) = Pack::of(block_of(state_, first / kBlock + block));
        if constexpr (saves(kScan)) save_state(block_of(part, block), first / kBlock + block, turn);
      }
      tile::pin(part);
      tile::wgmma_fence();
      issue(part, first);
      tile::wgmma_commit();
      tile::wgmma_wait<0>();
      tile::pin(part);
    }
  }

  /// Issues sums += part * transpose(rows), or from the first channel sums = that.
  static __forceinline__ void multiply_part(Sums& sums, const Part& part, int first,
                                            typename Stage::KeyTile rows) {
    const tile::SharedTile<Element, kChunk, kPart> columns = {rows.panel(first / 64) +
                                                              first % 64 * 2};
    tile::issue_from_registers<kChunk, kPart / kBlock, Element, false>(sums.values, part.values,
                                                                       columns, first > 0);
  }

  /// R = write V - erase (E S);  O = read (Q S) + P' R;  S = decay S + K'^T R.
  __forceinline__ void step(Stage stage, i32 turn) {
    constexpr bool kOutputs = kScan == Scan::kOutputs;
    const ScanFactors& factors = stage.factors();
    Sums erased;
    Sums output;
    with_state(turn, [&](const Part& part, int first) {
      multiply_part(erased, part, first, stage.erasers());
      if constexpr (kOutputs) multiply_part(output, part, first, stage.queries());
    });
    tile::pin(erased);
    if constexpr (kOutputs) tile::pin(output);

    Operand residuals = load_values(stage);
#pragma unroll
    for (int block = 0; block < kChunkBlocks; ++block) {
      Pack& residual = block_of(residuals, block);
      residual =
          Pack::of(residual.widen() * Block::by_column(factors.write + kBlock * block) -
                   block_of(erased, block) * Block::by_column(factors.erase + kBlock * block));
      if constexpr (saves(kScan)) save_residual(residual, block, turn);
    }
    if constexpr (kOutputs) {
#pragma unroll
      for (int block = 0; block < kChunkBlocks; ++block) {
        Block& sums = block_of(output, block);
        sums = sums * Block::by_column(factors.read + kBlock * block);
      }
    }
    decay(factors);

    tile::pin(residuals);
    tile::pin(state_);
    if constexpr (kOutputs) tile::pin(output);
    tile::wgmma_fence();
    if constexpr (kOutputs) {
      tile::issue_from_registers<kChunk, kChunkBlocks, Element, false>(
          output.values, residuals.values, stage.scores(), true);
      tile::wgmma_commit();
    }
    tile::multiply_accumulate<kChunk>(state_, residuals, stage.keys());
    tile::wgmma_commit();
    if constexpr (kOutputs) {
      tile::wgmma_wait<1>();
      tile::pin(output);
#pragma unroll
      for (int block = 0; block < kChunkBlocks; ++block) {
        Pack::of(block_of(output, block)).store_transposed(value_address(stage, block));
      }
    }
    tile::wgmma_wait<0>();
    tile::pin(state_);
  }

  /// dR = K' dS + P'^T dO;  dS = decay dS + Q^T (read dO) - E^T (erase dR).
  __forceinline__ void step_back(Stage stage, i32 turn) {
    const ScanFactors& factors = stage.factors();
    Operand given = load_values(stage);
    Sums sums;
    tile::pin(given);
    with_state(turn, [&](const Part& part, int first) {
      multiply_part(sums, part, first, stage.keys());
      if (first == 0) tile::multiply_accumulate<kChunk>(sums, given, stage.scores());
    });
    tile::pin(sums);
    tile::pin(given);
    decay(factors);

    Operand erased;
#pragma unroll
    for (int block = 0; block < kChunkBlocks; ++block) {
      if constexpr (saves(kScan)) save_residual(Pack::of(block_of(sums, block)), block, turn);
      block_of(erased, block) =
          Pack::of(block_of(sums, block) * (Block::by_column(factors.erase + kBlock * block) * -1));
      block_of(given, block) = Pack::of(block_of(given, block).widen() *
                                        Block::by_column(factors.read + kBlock * block));
    }

    tile::pin(erased);
    tile::pin(given);
    tile::pin(state_);
    tile::wgmma_fence();
    tile::multiply_accumulate<kChunk>(state_, erased, stage.erasers());
    tile::multiply_accumulate<kChunk>(state_, given, stage.queries());
    tile::wgmma_commit();
    tile::wgmma_wait<0>();
    tile::pin(state_);
  }

  [[nodiscard]] __forceinline__ BlockAddress value_address(Stage stage, int block) const {
    return tile_address(stage.values(warp_ / 4), block, warp_ % 4);
  }

  [[nodiscard]] __forceinline__ Operand load_values(Stage stage) const {
    Operand values;
#pragma unroll
    for (int block = 0; block < kChunkBlocks; ++block) {
      block_of(values, block) = Pack::load_transposed(value_address(stage, block));
    }
    return values;
  }

  /// Not under another product: ptxas would add a wait of its own.
  __forceinline__ void decay(const ScanFactors& factors) {
    tile::pin(state_);
    const Block by_head = Block::filled(factors.decay[0]);
#pragma unroll
    for (int block = 0; block < kConfig.key_blocks(); ++block) {
      block_of(state_, block) =
          block_of(state_, block) *
          (kConfig.channel_decay ? Block::by_column(factors.decay + kBlock * block) : by_head);
    }
  }

  /// The warp's block of value columns.
  [[nodiscard]] __forceinline__ int value_block() const {
    return work_.first_column / kBlock + warp_;
  }
  [[nodiscard]] __forceinline__ bool has_values() const {
    return value_block() < kConfig.value_blocks();
  }
  [[nodiscard]] __forceinline__ i64 index(i32 turn) const {
    return work_.index_at(turn, parameters_.segments.value_heads);
  }

  __forceinline__ void save_state(const Pack& state, int block, i32 turn) const {
    const i64 strip = index(turn) * kConfig.key_blocks() + block;
    if (has_values()) {
      state.write(parameters_.saved.states +
                  (strip * kConfig.value_blocks() + value_block()) * kPackedWords);
    }
  }

  __forceinline__ void save_residual(const Pack& residual, int block, i32 turn) const {
    const i64 strip = index(turn) * kConfig.value_blocks() + value_block();
    if (has_values()) {
      residual.write(parameters_.saved.residuals + (strip * kChunkBlocks + block) * kPackedWords);
    }
  }

  /// Calls `use(register, place in memory)` for each of the thread's values of the state.
  template <class Use>
  __forceinline__ void for_each_value(const States& states, i32 index, Use use) {
    float* const first = states.data + index * states.index + work_.head * states.head +
                         (kBlock * value_block() + Block::row(0)) * states.column +
                         Block::column(0) * states.channel;
#pragma unroll
    for (int i = 0; i < State::kCount; ++i) {
      use(state_.values[i],
          first[8 * State::half(i) * states.column + State::column(i) * states.channel]);
    }
  }

  __forceinline__ void read_state() {
    const Segments& segments = parameters_.segments;
    const int channel_of_one =
        kBlock * value_block() - kConfig.identity_column() + Block::row(0) - Block::column(0);
    const bool is_identity =
        parameters_.finds_transitions && kBlock * value_block() >= kConfig.identity_column();
#pragma unroll
    for (int i = 0; i < State::kCount; ++i) {
      state_.values[i] =
          is_identity && State::column(i) - 8 * State::half(i) == channel_of_one ? 1 : 0;
    }
    const bool is_cut = segments.transitions.data != nullptr;
    const States& from = is_cut ? segments.transitions : segments.first;
    const i32 index = is_cut ? work_.segment_slot : segments.state_index(work_.sequence.index);
    if (parameters_.finds_transitions || !has_values() || from.data == nullptr || index < 0) return;
    for_each_value(from, index, [](float& value, const float& stored) { value = stored; });
  }

  __forceinline__ void write_state() {
    const Segments& segments = parameters_.segments;
    const bool is_transition = parameters_.finds_transitions;
    const States& to = is_transition ? segments.transitions : segments.last;
    const i32 index =
        is_transition ? work_.segment_slot : segments.state_index(work_.sequence.index);
    const bool is_wanted = is_transition ? kBlock * value_block() < kConfig.transition_columns()
                                         : work_.is_last && has_values();
    if (!is_wanted || to.data == nullptr || index < 0) return;
    for_each_value(to, index, [](const float& value, float& stored) { stored = value; });
  }

  const ScanParameters& parameters_;
  const ScanWork& work_;
  /// Among the consumers'.
  int warp_;
  State state_;
};

}  // namespace treadle::delta_rule
