// A warpgroup of the scan. It keeps 64 value columns of the state, transposed, in an accumulator.
// So the state and R are left operands, straight from registers, and no warp needs another's.
#pragma once

#include "delta_rule/scan_shared.cuh"
#include "delta_rule/scan_state.cuh"

namespace treadle::delta_rule {

template <class Element, Config kConfig, Scan kScan>
class ScanConsumer {
 public:
  __forceinline__ ScanConsumer(const ScanParameters& parameters, const ScanWork& work, int warp)
      : state_(parameters, work, warp) {}

  __forceinline__ void run() {
    state_.read();
    typename Stage::Ring::Position at;
#pragma unroll 1
    for (i32 turn = 0; turn < state_.work.chunks; ++turn, at.advance()) {
      Stage::ring().wait_full(at);
      if constexpr (is_reverse(kScan)) {
        step_back({at.stage}, turn);
      } else {
        step({at.stage}, turn);
      }
      tile::finish_reading();
      if (tile::elect_one()) tile::mbarrier_arrive(Stage::ring().empty(at));
    }
    state_.write();
  }

 private:
  static constexpr int kKeySize = kConfig.key_size;
  static constexpr int kPart = kKeySize > 192 && uses_queries(kScan) ? 16 : part_of_keys(kKeySize);
  using Part = tile::RegisterTile<Element, kPart>;
  using Stage = ScanStage<Element, kConfig, kScan>;
  using Pack = Packed<Element>;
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
        block_of(part, block) = state_.operand(first / kBlock + block, turn);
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
    state_.find_residuals(residuals, erased, factors, turn);
    if constexpr (kOutputs) state_.scale_reads(output, factors);
    state_.decay(factors);

    tile::pin(residuals);
    tile::pin(state_.sums);
    if constexpr (kOutputs) tile::pin(output);
    tile::wgmma_fence();
    if constexpr (kOutputs) {
      tile::issue_from_registers<kChunk, kChunkBlocks, Element, false>(
          output.values, residuals.values, stage.scores(), true);
      tile::wgmma_commit();
    }
    tile::multiply_accumulate<kChunk>(state_.sums, residuals, stage.keys());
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
    tile::pin(state_.sums);
  }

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
    state_.decay(factors);

    Operand erased = state_.scale_gradients(sums, given, factors, turn);
    tile::pin(erased);
    tile::pin(given);
    tile::pin(state_.sums);
    tile::wgmma_fence();
    tile::multiply_accumulate<kChunk>(state_.sums, erased, stage.erasers());
    tile::multiply_accumulate<kChunk>(state_.sums, given, stage.queries());
    tile::wgmma_commit();
    tile::wgmma_wait<0>();
    tile::pin(state_.sums);
  }

  [[nodiscard]] __forceinline__ BlockAddress value_address(Stage stage, int block) const {
    return tile_address(stage.values(state_.warp / 4), block, state_.warp % 4);
  }

  [[nodiscard]] __forceinline__ Operand load_values(Stage stage) const {
    Operand values;
#pragma unroll
    for (int block = 0; block < kChunkBlocks; ++block) {
      block_of(values, block) = Pack::load_transposed(value_address(stage, block));
    }
    return values;
  }

  ScanState<Element, kConfig, kScan, ScanParameters> state_;
};

}  // namespace treadle::delta_rule
