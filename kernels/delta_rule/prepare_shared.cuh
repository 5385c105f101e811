// The shared memory of the kernel that prepares a chunk, and the rows that it reads and writes.
#pragma once

#include "delta_rule/gates.cuh"

namespace treadle::delta_rule {

static_assert(sizeof(StepFactors) == kStepFactorBytes);

/// One warp's view of one chunk and value head.
template <class Element, Config kConfig>
struct PrepareSite {
  using Tile = tile::SharedTile<Element, kChunk, kConfig.key_size>;
  static constexpr PrepareLayout kAt = prepare_layout(kConfig);

  const Problem& problem;
  const Prepared& prepared;
  Chunk chunk;
  i32 head;
  /// The warp's block of steps.
  int own;

  static __forceinline__ Tile q_tile() { return {shared_at(kAt.q)}; }
  static __forceinline__ Tile k_tile() { return {shared_at(kAt.k)}; }
  static __forceinline__ SharedBlock* erase_scores() {
    return shared_pointer<SharedBlock>(kAt.erase_scores);
  }
  static __forceinline__ SharedBlock* query_scores() {
    return shared_pointer<SharedBlock>(kAt.query_scores);
  }
  static __forceinline__ StepFactors& factors() {
    return *shared_pointer<StepFactors>(kAt.factors);
  }

  static __forceinline__ Rows<Element> prepared_rows(void* tiles, int columns) {
    return Rows<Element>::of(tiles, tile::block_index(), columns);
  }
  static __forceinline__ OwnRows plain_rows(int block) {
    return OwnRows::of(block, [](int step) { return step; });
  }
  [[nodiscard]] __forceinline__ OwnRows output_rows(int block) const {
    return OwnRows::of(block, [&](int step) { return chunk.output_place(step); });
  }
  [[nodiscard]] __forceinline__ OwnRows update_rows() const {
    return OwnRows::of(own, [&](int step) { return chunk.update_row(step); });
  }
  [[nodiscard]] __forceinline__ Gate gate(const Strided& tensor) const {
    return {tensor, at_updates(chunk, head)};
  }
  [[nodiscard]] __forceinline__ auto erase_rows() const {
    return GateRows<kConfig.erase_type>::of(problem.inputs.beta, at_updates(chunk, head));
  }
};

}  // namespace treadle::delta_rule
