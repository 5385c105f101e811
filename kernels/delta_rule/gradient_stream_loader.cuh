// The warps that fill the rings of the stream of gradients. Each runs ahead by itself.
#pragma once

#include "delta_rule/gradient_stream_shared.cuh"

namespace treadle::delta_rule {

template <class Element, Config kConfig>
struct StreamLoader {
  using Tiles = StreamTiles<Element, kConfig>;

  const GradientParameters& parameters;

  __forceinline__ void load_rows() const {
    fill(StreamRings::rows(), true, [&](const StreamWork& work, Tiles tiles) {
      const Tensors& inputs = parameters.problem.inputs;
      const Prepared& prepared = parameters.prepared;
      copy_residuals(tiles.updates(), parameters.forward, work);
      copy_bytes<kTriangleBlocks * kPackedBytes, 32>(
          tiles.inverse(), prepared.inverse + i64{work.index} * kTriangleBlocks * kPackedWords,
          lane());
      copy_bytes<kStepFactorBytes, 32>(shared_at(tiles.staged(kStreamAt.factors)),
                                       prepared.step_factors + work.index, lane());
      copy_tokens(tiles.q(), inputs.q, work.chunk, work.key_head);
      copy_updates(tiles.k(), inputs.k, work.chunk, work.key_head);
      prefetch_gradients(work);
    });
  }

  __forceinline__ void load_states() const {
    fill(StreamRings::states(), false, [&](const StreamWork& work, Tiles /*tiles*/) {
      copy_state(Tiles::state(), parameters.forward, work);
      copy_state(Tiles::state_gradient(), parameters.reverse, work);
      copy_updates(Tiles::v(), parameters.problem.inputs.v, work.chunk, work.head);
    });
  }

  __forceinline__ void load_gradients() const {
    fill(StreamRings::gradients(), false, [&](const StreamWork& work, Tiles /*tiles*/) {
      copy_residuals(Tiles::residual_gradient(), parameters.reverse, work);
      copy_tokens(Tiles::output_gradient(), parameters.output_gradient, work.chunk, work.head);
    });
  }

 private:
  /// With `announces`, the consumers learn of each work from this ring.
  template <class Ring, class Copy>
  __forceinline__ void fill(Ring ring, bool announces, Copy copy) const {
    typename Ring::Position at;
    const auto fill_stage = [&](const StreamWork& work, auto copy_tiles) {
      ring.wait_empty(at);
      if (announces && tile::elect_one()) {
        Tiles{at.stage}.work() = work;
        tile::mbarrier_arrive(ring.full(at));
      }
      copy_tiles(work, Tiles{at.stage});
      tile::mbarrier_arrive_after_copies(ring.full(at));
      at.advance();
    };
    StreamWork::for_each(
        parameters.problem, [&](const StreamWork& work) { fill_stage(work, copy); }, [](i32) {});
    if (announces) fill_stage({}, [](const StreamWork&, Tiles) {});
    tile::copy_commit();
    tile::copy_wait<0>();
  }

  /// Their ring is released last and needed almost first, too soon for a copy from memory.
  __forceinline__ void prefetch_gradients(const StreamWork& work) const {
    constexpr int kWords = kConfig.value_blocks() * kChunkBlocks * kPackedWords;
    const u32* const residuals = parameters.reverse.residuals + i64{work.index} * kWords;
#pragma unroll
    for (int word = 0; word < kWords; word += 32 * 16)
      tile::prefetch(residuals + word + 16 * lane());
    const auto rows =
        Rows<Element>::of(parameters.output_gradient, at_tokens(work.chunk, work.head));
    const i32 count = work.chunk.queries();
#pragma unroll
    for (int row = 0; row < kChunk; row += 16) {
      rows.template prefetch<kConfig.value_size>(tile::lesser(row + lane() / 2, count - 1));
    }
  }

  /// Each lane finds the rows of two steps, and tells the others.
  template <class Tile, class RowOf>
  static __forceinline__ void copy_rows(Tile to, Rows<Element> from, RowOf row_of) {
    const i32 rows[2] = {row_of(lane()), row_of(32 + lane())};
#pragma unroll 1
    for (int block = 0; block < kChunkBlocks; ++block) {
      const i32 own = block < 2 ? rows[0] : rows[1];
      from.copy(to, block, [&](int step) { return tile::shuffle(own, step % 32); });
    }
  }
  template <class Tile>
  static __forceinline__ void copy_tokens(Tile to, const Strided& from, const Chunk& chunk,
                                          i32 head) {
    copy_rows(to, Rows<Element>::of(from, at_tokens(chunk, head)),
              [&](int step) { return chunk.query_row(step); });
  }
  template <class Tile>
  static __forceinline__ void copy_updates(Tile to, const Strided& from, const Chunk& chunk,
                                           i32 head) {
    copy_rows(to, Rows<Element>::of(from, at_updates(chunk, head)),
              [&](int step) { return chunk.update_row(step); });
  }

  /// A lane takes one row of one of a packed block's four matrices.
  template <int kStrips, int kStrip, class Place>
  static __forceinline__ void copy_blocks(const u32* all, i32 index, Place place) {
    const u32* from = all + i64{index} * kStrips * kStrip * kPackedWords + 4 * lane();
#pragma unroll 1
    for (int strip = 0; strip < kStrips; ++strip, from += kStrip * kPackedWords) {
#pragma unroll
      for (int i = 0; i < kStrip; ++i) {
        tile::copy_async<16>(place(strip, i).down, from + i * kPackedWords);
      }
    }
  }

  static __forceinline__ void copy_residuals(typename Tiles::Residuals to, const Saved& from,
                                             const StreamWork& work) {
    copy_blocks<kConfig.value_blocks(), kChunkBlocks>(
        from.residuals, work.index,
        [&](int columns, int steps) { return tile_address(to, columns, steps); });
  }
  static __forceinline__ void copy_state(typename Tiles::State to, const Saved& from,
                                         const StreamWork& work) {
    copy_blocks<kConfig.key_blocks(), kConfig.value_blocks()>(
        from.states, work.index,
        [&](int channels, int columns) { return tile_address(to, columns, channels); });
  }
};

}  // namespace treadle::delta_rule
