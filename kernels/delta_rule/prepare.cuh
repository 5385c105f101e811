// All of a chunk's work that does not need the state: one block for each chunk and value head.
//
//   A = below the diagonal, of (beta K) K^T times the decay between the two steps
//   P = up to the diagonal, of Q K^T times the same
//   T = (I + A)^-1,  P' = P T,  K' = T^T (K times the decay to the chunk's end)
//
// A warp has 16 steps: a row of blocks of A and P, and then a column of blocks of T and P'. Its
// share of K' is every fourth block of channels. Rows stay raw, and their norms go into the
// factors. Three or four blocks share an SM, and hide each other's waits.
#pragma once

#include "delta_rule/prepare_inputs.cuh"
#include "delta_rule/prepare_scores.cuh"

namespace treadle::delta_rule {

template <class Element, Config kConfig>
class Preparer {
 public:
  using Site = PrepareSite<Element, kConfig>;

  explicit __forceinline__ Preparer(const Site& site) : site_(site) {}

  __forceinline__ void run() const {
    const ChunkInputs<Element, kConfig> inputs(site_);
    inputs.read();
    tile::sync_block();

    if (site_.own < 2) inputs.write_factors(32 * site_.own + lane());
    ChunkScores<Element, kConfig>(site_).find();
    tile::sync_block();

    const InverseColumn inverse = solve_column(Site::erase_scores(), site_.own);
    write_scores(inverse);
    if (site_.prepared.inverse != nullptr) write_inverse(inverse);
    tile::sync_block();
    share_inverse(inverse);
    tile::sync_block();
    write_keys();
  }

 private:
  using Pack = Packed<Element>;

  __forceinline__ void write_scores(const InverseColumn& inverse) const {
#pragma unroll
    for (int row = 0; row < kChunkBlocks; ++row) {
      Block sums = {};
#pragma unroll
      for (int inner = 0; inner <= row; ++inner) {
        if (inner < site_.own) continue;
        sums = product(Site::query_scores()[triangle_index(row, inner)].load_left(),
                       inverse.blocks[inner], sums);
      }
      Site::prepared_rows(site_.prepared.scores, kChunk)
          .write(site_.output_rows(row), site_.own, sums);
    }
  }

  __forceinline__ void write_inverse(const InverseColumn& inverse) const {
    u32* const triangle =
        site_.prepared.inverse + i64{tile::block_index()} * kTriangleBlocks * kPackedWords;
#pragma unroll
    for (int row = 0; row < kChunkBlocks; ++row) {
      if (row < site_.own) continue;
      Pack::of(transposed(inverse.blocks[row]))
          .write(triangle + triangle_index(row, site_.own) * kPackedWords);
    }
  }

  /// The blocks, still transposed and with the keys' factors, replace A's.
  __forceinline__ void share_inverse(const InverseColumn& inverse) const {
#pragma unroll
    for (int row = 0; row < kChunkBlocks; ++row) {
      if (row < site_.own) continue;
      const Block exits = Block::by_column(Site::factors().key_exit + kBlock * row);
      Site::erase_scores()[triangle_index(row, site_.own)].store_left(
          rounded(truncated(inverse.blocks[row]) * exits));
    }
  }

  __forceinline__ void write_keys() const {
#pragma unroll 1
    for (int block = site_.own; block < kConfig.key_blocks(); block += kChunkBlocks) {
      Block sums[kChunkBlocks] = {};
#pragma unroll
      for (int inner = 0; inner < kChunkBlocks; ++inner) {
        Block keys = Pack::load_transposed(tile_address(Site::k_tile(), inner, block)).widen();
        if constexpr (kConfig.channel_decay) {
          keys = rounded(keys +
                         Pack::load_transposed(tile_address(Site::q_tile(), inner, block)).widen());
        }
#pragma unroll
        for (int row = 0; row <= inner; ++row) {
          sums[row] = product(Site::erase_scores()[triangle_index(inner, row)].load_left(), keys,
                              sums[row]);
        }
      }
#pragma unroll
      for (int row = 0; row < kChunkBlocks; ++row) {
        Site::prepared_rows(site_.prepared.keys, kConfig.key_size)
            .write(Site::plain_rows(row), block, sums[row]);
      }
    }
  }

  const Site& site_;
};

template <class Element, Config kConfig>
__forceinline__ void prepare(const PrepareParameters& parameters) {
  const Problem& problem = parameters.problem;
  const Piece piece = problem.batch.piece_at(tile::block_index() / problem.value_heads, kChunk);
  if (!piece.exists || piece.sequence.steps == 0) return;
  const Chunk chunk = {piece.sequence, problem.batch.updates, kChunk * piece.index};
  // The later steps have more scores. Rotating spreads them over the SM's schedulers.
  const int own = (tile::warp_index() + tile::block_index()) % kChunkBlocks;
  const PrepareSite<Element, kConfig> site = {problem, parameters.prepared, chunk,
                                              tile::block_index() % problem.value_heads, own};
  Preparer<Element, kConfig>(site).run();
}

}  // namespace treadle::delta_rule
