// A warpgroup of the stream of gradients. Its rows are a chunk's steps, and it keeps 64 channels of
// dQ and of dK in accumulators until their group of value heads is done.
//
// Between the two sides, the first finds dP and the second dA. Each has its scores beside them in
// fp32, so a path within the chunk is the same number where it starts and where it ends.
#pragma once

#include "delta_rule/gradient_stream_shared.cuh"

namespace treadle::delta_rule {

template <class Element, Config kConfig>
class StreamConsumer {
 public:
  explicit __forceinline__ StreamConsumer(const GradientParameters& parameters)
      : parameters_(parameters) {}

  __forceinline__ void run() {
#pragma unroll 1
    for (;; ++turn_) {
      StreamRings::rows().wait_full(at<kStreamRowStages>());
      const StreamWork& work = tiles().work();
      if (tile::any_lane(work.chunk.sequence.steps == 0)) return;
      take_head(work);
      if (tile::any_lane(work.is_last)) {
        write_key_gradients(work);
        dq_ = {};
        dk_ = {};
      }
      release(StreamRings::rows().empty(at<kStreamRowStages>()));
    }
  }

 private:
  using Pack = Packed<Element>;
  using Tiles = StreamTiles<Element, kConfig>;
  using Sums = tile::Accumulator<tile::kPanelColumns>;
  using Square = tile::SharedTile<Element, kChunk, kChunk>;

  static constexpr int kPanelBlocks = tile::kPanelColumns / kBlock;
  /// With alike keys the pairs nearly cancel, so bfloat16 takes a second plane for its rounding.
  static constexpr int kPlanes = tile::kSameType<Element, tile::BFloat16> ? 2 : 1;

  /// The warp's sums by step, each repeated along its row. See `StreamNotes`.
  struct StepSums {
    Block ending, erase;
  };

  __forceinline__ void take_head(const StreamWork& work) {
    find_place();
    find_updates();
    StreamRings::states().wait_full(at());
    StreamRings::gradients().wait_full(at());
    StreamRings::notes().wait_empty(at());
    publish();

    StepSums sums = through_states(work);
    if (side_ == 0) {
      share_pairs<true>(sums);
    } else {
      share_pairs<false>(sums);
    }
    store_by_row(own_part(StreamNotes::get().ending[side_]), sums.ending);
    store_by_row(own_part(StreamNotes::get().erase[side_]), sums.erase);
    release(StreamRings::notes().full(at()));
    publish();

    through_pairs();
    release(StreamRings::gradients().empty(at()));
  }

  /// Anew for each head. Otherwise every block's address is kept, and spills.
  __forceinline__ void find_place() {
    const auto warp = static_cast<u32>(tile::warp_index());
    side_ = static_cast<int>(warp / kChunkBlocks >= 2);
    own_ = static_cast<int>(warp % kChunkBlocks);
    lane_ = tile::lane_index();
  }

  /// U = T R. Each warp takes a block of value columns.
  __forceinline__ void find_updates() const {
    if (warp() >= kConfig.value_blocks()) return;
    const auto address = [&](int steps) { return block_at(tiles().updates(), warp(), steps); };
    Pack residuals[kChunkBlocks];
    Block updates[kChunkBlocks] = {};
#pragma unroll
    for (int steps = 0; steps < kChunkBlocks; ++steps) {
      residuals[steps] = Pack::load(address(steps));
#pragma unroll
      for (int inner = 0; inner <= steps; ++inner) {
        const BlockAddress inverse =
            packed_address(tiles().inverse(), triangle_index(steps, inner), lane_);
        updates[steps] =
            product(residuals[inner], Pack::load(inverse, Side::kRight), updates[steps]);
      }
    }
#pragma unroll
    for (int steps = 0; steps < kChunkBlocks; ++steps) {
      Pack::of(updates[steps]).store(address(steps));
    }
  }

  /// dO S^T, dR S^T and U dS^T.
  [[nodiscard]] __forceinline__ StepSums through_states(const StreamWork& work) {
    constexpr int kSteps = kConfig.value_blocks();
    const typename Tiles::Residuals state = {Tiles::state().panel(panel())};
    const typename Tiles::Residuals state_gradient = {Tiles::state_gradient().panel(panel())};
    Sums queries;
    Sums erasers;
    Sums keys;
    tile::wgmma_fence();
    issue<kSteps, false>(queries, Tiles::output_gradient(), state, false);
    issue<kSteps, true>(erasers, Tiles::residual_gradient(), state, false);
    tile::wgmma_commit();
    // These have no room beside a third product.
    write_value_gradients(work);
    note_through();
    finish(queries, erasers);
    tile::wgmma_fence();
    issue<kSteps, true>(keys, tiles().updates(), state_gradient, false);
    tile::wgmma_commit();

    const StepFactors& of = tiles().factors();
    const Block query_entry = by_step(of.query_entry);
    Block reading = {};
    for_each_block(kConfig.key_blocks(), [&](int i, int block) {
      reading = reading + own_rows(tiles().q(), block) * block_of(queries, i);
      block_of(dq_, i) = block_of(dq_, i) + block_of(queries, i) * query_entry;
    });
    reading = row_sums(reading) * query_entry;
    finish(keys);
    release(StreamRings::states().empty(at()));

    const Block key_entry = by_step(of.key_entry) * -1;
    const Block erase_entry = key_entry * by_step(of.beta);
    const Block key_exit = by_step(of.key_exit);
    Block erasing = {};
    Block leaving = {};
    for_each_block(kConfig.key_blocks(), [&](int i, int block) {
      const Block k = own_rows(tiles().k(), block);
      erasing = erasing + k * block_of(erasers, i);
      leaving = leaving + k * block_of(keys, i);
      block_of(dk_, i) =
          block_of(dk_, i) + block_of(erasers, i) * erase_entry + block_of(keys, i) * key_exit;
    });
    store_by_row(own_part(StreamNotes::get().leaving[side_]), row_sums(leaving) * key_exit);
    erasing = row_sums(erasing);
    return {reading + erasing * erase_entry, erasing * key_entry};
  }

  __forceinline__ void write_value_gradients(const StreamWork& work) const {
    const auto results =
        Rows<Element>::of(parameters_.gradients.v, at_updates(work.chunk, work.head));
    const OwnRows rows = OwnRows::of(own_, [&](int step) { return work.chunk.update_row(step); });
    const Block write = by_step(tiles().factors().write);
    Block terms = {};
    for_each_block(kConfig.value_blocks(), [&](int /*i*/, int block) {
      const Block residual =
          Pack::load_transposed(block_at(Tiles::residual_gradient(), block, own_)).widen();
      terms = terms + residual * own_rows(Tiles::v(), block);
      results.write(rows, block, residual * write);
    });
    store_by_row(own_part(StreamNotes::get().write[side_]), row_sums(terms));
  }

  /// Each warp takes a block of value columns.
  __forceinline__ void note_through() const {
    Block sums = {};
    if (warp() < kConfig.value_blocks()) {
#pragma unroll 4
      for (int block = 0; block < kConfig.key_blocks(); ++block) {
        const BlockAddress gradient = block_at(Tiles::state_gradient(), warp(), block);
        sums = product(Pack::load(block_at(Tiles::state(), warp(), block)),
                       Pack::load(gradient, Side::kRight), sums);
      }
    }
    float trace = 0;
    for_diagonal(sums, [&](int /*row*/, float value) { trace += value; });
    trace = lane_sum(trace) * tile::fast_exp2(tiles().factors().logarithm[kChunk - 1]);
    if (lane() == 0) StreamNotes::get().through[warp()] = trace;
  }

  /// dP = dO U^T over dO, or dA = -dR U^T over dR, times every factor of their scores.
  template <bool kOfQueries>
  __forceinline__ void share_pairs(StepSums& sums) {
    Sums gradients;
    Sums scores;
    tile::wgmma_fence();
    if constexpr (kOfQueries) {
      issue<kConfig.value_blocks(), false>(gradients, Tiles::output_gradient(), tiles().updates(),
                                           false);
    } else {
      issue<kConfig.value_blocks(), true>(gradients, Tiles::residual_gradient(), tiles().updates(),
                                          false);
    }
    tile::multiply_transposed<kChunk>(scores, kOfQueries ? tiles().q() : tiles().k(), tiles().k());
    tile::wgmma_commit();
    finish(gradients, scores);

    const StepFactors& of = tiles().factors();
    const Block norms =
        kOfQueries ? by_step(of.query_norm) * problem().scale : by_step(of.key_norm) * -1;
    const Block beta = kOfQueries ? Block::filled(1) : by_step(of.beta);
    const Block logarithms = by_step(of.logarithm);
    Block endings = {};
    const auto finish_block = [&](int column) {
      const int later_by = kBlock * (own_ - column) + lane_ / 4 - lane_ % 4 * 2;
      const auto distance = [&](int i) {
        return later_by + 8 * Block::own_row(i) - Sums::column(i);
      };
      Block& pairs = block_of(gradients, column);
      const Block between = logarithms - Block::by_column(of.logarithm + kBlock * column);
      pairs = pairs * norms * Block::by_column(of.key_norm + kBlock * column) *
              Block::of([&](int i) { return tile::fast_exp2(between[i]); });
      const Block paths =
          masked(pairs * block_of(scores, column), [&](int i) { return distance(i) > 0; });
      endings = endings + paths;
      const Block startings = column_sums(paths * beta);
      if (column <= own_) {
        store_by_column(StreamNotes::get().starting[side_][triangle_index(own_, column)],
                        startings);
      }
      pairs = masked(pairs * beta, [&](int i) { return distance(i) >= (kOfQueries ? 0 : 1); });
    };
    // Two at a time, so that they overlap: everybody waits for the last warp. All four would spill.
#pragma unroll
    for (int column = 0; column < kChunkBlocks; column += 2) {
      if (column <= own_) {
        finish_block(column);
        finish_block(column + 1);
      } else {
        block_of(gradients, column) = block_of(gradients, column + 1) = {};
      }
    }
    endings = row_sums(endings);
    sums.ending = sums.ending + endings * beta;
    if constexpr (!kOfQueries) sums.erase = sums.erase + endings;

    sync_consumers();
#pragma unroll
    for (int column = 0; column < kChunkBlocks; ++column) {
      Block pairs = block_of(gradients, column);
#pragma unroll
      for (int plane = 0; plane < kPlanes; ++plane) {
        const Pack part = Pack::of(pairs);
        part.store(block_at(pairs_of(kOfQueries)[plane], own_, column));
        pairs = pairs - part.widen();
      }
    }
  }

  /// dQ += dP K and dK += dP^T Q + dA K + dA^T K.
  __forceinline__ void through_pairs() {
    const Square q = {tiles().q().panel(panel())};
    const Square k = {tiles().k().panel(panel())};
    tile::pin(dq_);
    tile::pin(dk_);
    tile::wgmma_fence();
#pragma unroll
    for (int plane = 0; plane < kPlanes; ++plane) {
      issue<kChunkBlocks, false>(dq_, pairs_of(true)[plane], k, true);
      issue<kChunkBlocks, true>(dk_, pairs_of(true)[plane], q, true);
      issue<kChunkBlocks, false>(dk_, pairs_of(false)[plane], k, true);
      issue<kChunkBlocks, true>(dk_, pairs_of(false)[plane], k, true);
    }
    tile::wgmma_commit();
    finish(dq_, dk_);
  }

  /// The normalisation takes from a gradient its part along the row, to which both sides add.
  __forceinline__ void write_key_gradients(const StreamWork& work) {
    using Parts = float[kStreamSides][kChunk];
    Parts* const alignments = shared_pointer<Parts>(kStreamAt.alignments);
    const auto measure = [&](Sums& gradient, typename Tiles::Keys rows, Parts& parts) {
      Block terms = {};
      for_each_block(kConfig.key_blocks(), [&](int i, int block) {
        terms = terms + own_rows(rows, block) * block_of(gradient, i);
      });
      store_by_row(own_part(parts[side_]), row_sums(terms));
    };
    const auto project = [&](Sums& gradient, typename Tiles::Keys rows, const Parts& parts,
                             const Block& norms) {
      const Block along = (by_step(parts[0]) + by_step(parts[1])) * norms * norms;
      for_each_block(kConfig.key_blocks(), [&](int i, int block) {
        block_of(gradient, i) = block_of(gradient, i) - own_rows(rows, block) * along;
      });
    };
    if (problem().normalizes) {
      measure(dq_, tiles().q(), alignments[0]);
      measure(dk_, tiles().k(), alignments[1]);
      sync_consumers();
      project(dq_, tiles().q(), alignments[0], by_step(tiles().factors().query_norm));
      project(dk_, tiles().k(), alignments[1], by_step(tiles().factors().key_norm));
    }

    const Chunk& chunk = work.chunk;
    const auto q = Rows<Element>::of(parameters_.gradients.q, at_tokens(chunk, work.key_head));
    const auto k = Rows<Element>::of(parameters_.gradients.k, at_updates(chunk, work.key_head));
    const OwnRows tokens = OwnRows::of(own_, [&](int step) { return chunk.query_row(step); });
    const OwnRows updates = OwnRows::of(own_, [&](int step) { return chunk.update_row(step); });
    for_each_block(kConfig.key_blocks(), [&](int i, int block) {
      q.write(tokens, block, block_of(dq_, i));
      k.write(updates, block, block_of(dk_, i));
    });
  }

  /// Issues sums = left * right, or with `accumulates` adds that. `left` may lie transposed.
  template <int kSteps, bool kIsTransposed, class Left, class Right>
  static __forceinline__ void issue(Sums& sums, Left left, Right right, bool accumulates) {
    // Otherwise the descriptors are kept for the next product of the same tile, and spill.
    left.address = tile::shuffle(left.address, 0);
    right.address = tile::shuffle(right.address, 0);
    tile::issue_from_shared<tile::kPanelColumns, kSteps, Element, true, kIsTransposed>(
        sums.values, left, right, accumulates);
  }
  template <class... All>
  static __forceinline__ void finish(All&... sums) {
    tile::wgmma_wait<0>();
    (tile::pin(sums), ...);
  }

  static __forceinline__ void sync_consumers() { tile::named_barrier_sync(1, 32 * kStreamWarps); }
  /// Lets both sides' wgmma read what this thread has written, or seen land.
  static __forceinline__ void publish() {
    tile::fence_async_shared();
    sync_consumers();
  }
  static __forceinline__ void release(u32 barrier) {
    tile::sync_warp();
    if (tile::elect_one()) tile::mbarrier_arrive(barrier);
  }

  /// Calls `use(place in the side's panel, block)` for the side's share of `blocks` of columns.
  template <class Use>
  __forceinline__ void for_each_block(int blocks, Use use) const {
    const int of_both = tile::greater(blocks - kPanelBlocks, 0);
#pragma unroll
    for (int i = 0; i < of_both; ++i) use(i, kPanelBlocks * side_ + i);
    if (side_ != 0) return;
#pragma unroll
    for (int i = of_both; i < tile::lesser(blocks, kPanelBlocks); ++i) use(i, i);
  }
  /// A side without channels repeats the other's products, and ignores them.
  [[nodiscard]] __forceinline__ int panel() const { return Tiles::Keys::kPanels > 1 ? side_ : 0; }

  static __forceinline__ Square pairs_of(bool of_queries) {
    return {shared_at(of_queries ? kStreamAt.output_gradient : kStreamAt.residual_gradient)};
  }
  template <class Tile>
  [[nodiscard]] __forceinline__ BlockAddress block_at(Tile tile, int row, int column) const {
    return tile_address(tile, row, column, lane_);
  }
  template <class Tile>
  [[nodiscard]] __forceinline__ Block own_rows(Tile rows, int block) const {
    return Pack::load(block_at(rows, own_, block)).widen();
  }
  template <class Number>
  [[nodiscard]] __forceinline__ Number* own_part(Number* numbers) const {
    return numbers + kBlock * own_;
  }
  [[nodiscard]] __forceinline__ Block by_step(const float* numbers) const {
    return Block::by_row(own_part(numbers));
  }
  [[nodiscard]] __forceinline__ const Problem& problem() const { return parameters_.problem; }
  /// In a ring of one stage, unless `kStages` says otherwise.
  template <int kStages = 1>
  [[nodiscard]] __forceinline__ tile::RingPosition<kStages> at() const {
    return {static_cast<int>(turn_ % kStages), turn_ / kStages % 2};
  }
  [[nodiscard]] __forceinline__ Tiles tiles() const { return {at<kStreamRowStages>().stage}; }
  [[nodiscard]] __forceinline__ int warp() const { return kChunkBlocks * side_ + own_; }

  const GradientParameters& parameters_;
  /// The warpgroup, and the warp's block of steps.
  int side_ = 0, own_ = 0, lane_ = 0;
  /// The heads so far. It takes fewer registers than a position in each ring.
  u32 turn_ = 0;
  Sums dq_ = {}, dk_ = {};
};

}  // namespace treadle::delta_rule
