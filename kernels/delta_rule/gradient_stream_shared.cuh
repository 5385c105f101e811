// What the roles of the stream of gradients agree on: the order of the work, and shared memory.
#pragma once

#include "delta_rule/rows.cuh"
#include "tile/pipeline.cuh"

namespace treadle::delta_rule {

inline constexpr int kStreamWarps = kStreamSides * kChunkBlocks;
inline constexpr StreamLayout kStreamAt = stream_layout();

/// One chunk of one value head.
struct StreamWork {
  Chunk chunk;
  i32 key_head, head;
  /// In the workspace's arrays.
  i32 index;
  /// Whether it ends its group of value heads.
  bool is_last;

  /// Calls `visit` with each of the block's, and `skip` with the index of each that has no chunk.
  template <class Visit, class Skip>
  static __forceinline__ void for_each(const Problem& problem, Visit visit, Skip skip) {
    const i32 key_heads = problem.value_heads / problem.group;
    const i32 groups = static_cast<i32>(problem.batch.slots(kChunk)) * key_heads;
#pragma unroll 1
    for (i32 group = tile::block_index(); group < groups; group += tile::block_count()) {
      const Piece piece = problem.batch.piece_at(group / key_heads, kChunk);
      Chunk chunk = {piece.sequence, problem.batch.updates, kChunk * piece.index};
      const i32 key_head = group % key_heads;
#pragma unroll 1
      for (i32 member = 0; member < problem.group; ++member) {
        // Otherwise every tensor's address is kept for the whole group, and spills.
        forget(chunk.sequence.batch);
        forget(chunk.first_step);
        const i32 index = group * problem.group + member;
        if (piece.exists && piece.sequence.steps > 0) {
          visit(StreamWork{chunk, key_head, key_head * problem.group + member, index,
                           member + 1 == problem.group});
        } else {
          skip(index);
        }
      }
    }
  }
};
static_assert(sizeof(StreamWork) <= kStreamWorkBytes);

/// The consumers' parts of the gates' gradients. A side is a warpgroup.
struct StreamNotes {
  /// By side and step: the paths that end there, and those that go from there to the state on exit.
  float ending[kStreamSides][kChunk], leaving[kStreamSides][kChunk];
  /// By side, block of scores and column: the paths that start at a step and end within the chunk.
  float starting[kStreamSides][kTriangleBlocks][kBlock];
  /// By warp: the paths from entry to exit.
  float through[kStreamWarps];
  /// By side and step.
  float erase[kStreamSides][kChunk], write[kStreamSides][kChunk];

  static __forceinline__ StreamNotes& get() {
    return *shared_pointer<StreamNotes>(kStreamAt.notes);
  }
};
static_assert(sizeof(StreamNotes) <= kStreamAt.alignments - kStreamAt.notes);

struct StreamRings {
  /// Q, K, R, T and the factors. They are used from the first to the last, and so have two stages.
  static __forceinline__ tile::Ring<kStreamRowStages> rows() {
    return {shared_at(kStreamAt.rings)};
  }
  /// S, dS and V.
  static __forceinline__ tile::Ring<1> states() { return {rows()[1].address}; }
  /// dO and dR.
  static __forceinline__ tile::Ring<1> gradients() { return states()[1]; }
  static __forceinline__ tile::Ring<1> notes() { return states()[2]; }
};

/// What the scans saved keeps its value columns as rows.
template <class Element, Config kConfig>
struct StreamTiles {
  using Keys = tile::SharedTile<Element, kChunk, kConfig.key_size>;
  using Values = tile::SharedTile<Element, kChunk, kConfig.value_size>;
  using Residuals = tile::SharedTile<Element, kConfig.value_size, kChunk>;
  using State = tile::SharedTile<Element, kConfig.value_size, kConfig.key_size>;

  /// Of the ring of rows.
  int stage;

  [[nodiscard]] __forceinline__ int staged(int offset) const {
    return stage * kStreamAt.stage_bytes + offset;
  }
  [[nodiscard]] __forceinline__ Keys q() const { return {shared_at(staged(kStreamAt.q))}; }
  [[nodiscard]] __forceinline__ Keys k() const { return {shared_at(staged(kStreamAt.k))}; }
  /// R, and then U.
  [[nodiscard]] __forceinline__ Residuals updates() const {
    return {shared_at(staged(kStreamAt.updates))};
  }
  [[nodiscard]] __forceinline__ u32 inverse() const { return shared_at(staged(kStreamAt.inverse)); }
  [[nodiscard]] __forceinline__ const StepFactors& factors() const {
    return *shared_pointer<StepFactors>(staged(kStreamAt.factors));
  }

  /// The loader of rows tells the consumers, who have no registers to work it out. After the last
  /// comes one with no steps.
  [[nodiscard]] __forceinline__ StreamWork& work() const {
    return *shared_pointer<StreamWork>(kStreamAt.works + stage * kStreamWorkBytes);
  }

  static __forceinline__ State state() { return {shared_at(kStreamAt.state)}; }
  static __forceinline__ State state_gradient() { return {shared_at(kStreamAt.state_gradient)}; }
  static __forceinline__ Values v() { return {shared_at(kStreamAt.v)}; }
  static __forceinline__ Values output_gradient() { return {shared_at(kStreamAt.output_gradient)}; }
  static __forceinline__ Residuals residual_gradient() {
    return {shared_at(kStreamAt.residual_gradient)};
  }
};

}  // namespace treadle::delta_rule
