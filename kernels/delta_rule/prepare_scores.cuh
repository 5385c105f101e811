// A warp's row of blocks of A and P, with the inverse in the place of A's block on the diagonal.
#pragma once

#include "delta_rule/inverse.cuh"
#include "delta_rule/prepare_shared.cuh"

namespace treadle::delta_rule {

template <class Element, Config kConfig>
class ChunkScores {
 public:
  using Site = PrepareSite<Element, kConfig>;

  explicit __forceinline__ ChunkScores(const Site& site) : site_(site) {}

  __forceinline__ void find() const {
    if constexpr (kConfig.channel_decay) {
      score_by_channel();
    } else {
      score_by_head();
    }
  }

 private:
  using Pack = Packed<Element>;

  /// Sums over channels, before the factors.
  struct Scores {
    Block erase, query;
  };

  /// What a warp tells the others of one block of channels.
  struct Exchange {
    /// Decayed to the end of their block of steps.
    SharedBlock keys[kChunkBlocks];
    float decays[kChunkBlocks][kBlock];
  };
  static_assert(sizeof(Exchange) == kPrepareExchangeBytes);

  /// Applies the factors. On the diagonal, the inverse takes the place of A.
  template <bool kOnDiagonal>
  __forceinline__ void keep_scores(const Scores& scores, int column) const {
    const StepFactors& of = Site::factors();
    const int first = kBlock * site_.own;
    Block common = Block::by_column(of.key_norm + kBlock * column);
    if constexpr (!kConfig.channel_decay) {
      const Block between =
          Block::by_row(of.logarithm + first) - Block::by_column(of.logarithm + kBlock * column);
      common = common * Block::of([&](int i) { return tile::fast_exp2(between[i]); });
    }
    Block erase = rounded(scores.erase * common *
                          (Block::by_row(of.beta + first) * Block::by_row(of.key_norm + first)));
    Block query = rounded(scores.query * common *
                          (Block::by_row(of.query_norm + first) * site_.problem.scale));
    if constexpr (kOnDiagonal) {
      erase = invert(masked(erase, [](int i) { return Block::is_below_diagonal(i); }));
      query = masked(query, [](int i) { return !Block::is_above_diagonal(i); });
    }
    // Another lane may still be reading the sums that were here.
    tile::sync_warp();
    Site::erase_scores()[triangle_index(site_.own, column)].store(erase);
    Site::query_scores()[triangle_index(site_.own, column)].store_left(query);
  }

  __forceinline__ void store_scores(const Scores& scores, int column) const {
    Site::erase_scores()[triangle_index(site_.own, column)].store(scores.erase);
    Site::query_scores()[triangle_index(site_.own, column)].store(scores.query);
  }
  [[nodiscard]] __forceinline__ Scores load_scores(int column) const {
    return {Site::erase_scores()[triangle_index(site_.own, column)].load(),
            Site::query_scores()[triangle_index(site_.own, column)].load()};
  }

  __forceinline__ void score_by_head() const {
    const auto score = [&](int column) {
      Scores scores = {};
#pragma unroll
      for (int block = 0; block < kConfig.key_blocks(); ++block) {
        const Pack keys = Pack::load(tile_address(Site::k_tile(), column, block), Side::kRight);
        scores = {
            product(Pack::load(tile_address(Site::k_tile(), site_.own, block)), keys, scores.erase),
            product(Pack::load(tile_address(Site::q_tile(), site_.own, block)), keys,
                    scores.query)};
      }
      return scores;
    };
#pragma unroll 1
    for (int column = 0; column < site_.own; ++column) keep_scores<false>(score(column), column);
    keep_scores<true>(score(site_.own), site_.own);
  }

  __forceinline__ void score_by_channel() const {
    const Decay<kConfig> decay(site_.problem, site_.chunk, site_.head);
    const OwnRows decay_rows =
        OwnRows::of(site_.own, [&](int step) { return site_.chunk.decay_row(step); });
    Scores diagonal = {};
    // In registers, the sums with earlier blocks would spill.
#pragma unroll 1
    for (int column = 0; column < site_.own; ++column) store_scores({}, column);
#pragma unroll 1
    for (int block = 0; block < kConfig.key_blocks(); ++block) {
      // Read beside the decay, so that the two wait for memory together.
      Block erase;
      if constexpr (kConfig.channel_erase)
        erase = site_.erase_rows().gather(site_.update_rows(), block);
      auto runs =
          single_decays<Steps::kInRows>(decay.factors(decay_rows, decay.logits(decay_rows, block)));
      Block q = Pack::load(tile_address(Site::q_tile(), site_.own, block)).widen();
      Block k = Pack::load(tile_address(Site::k_tile(), site_.own, block)).widen();
      Block e = k;
      if constexpr (kConfig.channel_erase) e = k * activate_beta(site_.problem, erase);
      score_within_block(q, k, e, runs, diagonal);
      q = q * runs.before;
      e = e * runs.before;
      k = k * runs.after;

      Exchange& exchange = shared_pointer<Exchange>(Site::kAt.exchanges)[block % 2];
      exchange.keys[site_.own].store(k);
      store_by_column(exchange.decays[site_.own], runs.whole);
      tile::sync_block();

      write_decayed(block, q, e, k, exchange);

      const Scores left = {rounded(e), rounded(q)};
      Block between = Block::filled(1);
#pragma unroll 1
      for (int column = site_.own - 1; column >= 0; --column) {
        const Block keys = rounded(exchange.keys[column].load() * between);
        const Scores sums = load_scores(column);
        store_scores({product(left.erase, keys, sums.erase), product(left.query, keys, sums.query)},
                     column);
        between = between * Block::by_column(exchange.decays[column]);
      }
    }
#pragma unroll 1
    for (int column = 0; column < site_.own; ++column)
      keep_scores<false>(load_scores(column), column);
    keep_scores<true>(diagonal, site_.own);
  }

  /// Takes rows that are decayed within their block, and writes Q and E decayed from the chunk's
  /// start. K, decayed to its end, replaces the tile of K, and what rounding takes that of Q.
  __forceinline__ void write_decayed(int block, const Block& q, const Block& e, const Block& k,
                                     const Exchange& exchange) const {
    Block before = Block::filled(1);
    Block after = Block::filled(1);
#pragma unroll
    for (int other = 0; other < kChunkBlocks; ++other) {
      const Block whole = Block::by_column(exchange.decays[other]);
      if (other < site_.own) before = before * whole;
      if (other > site_.own) after = after * whole;
    }
    Site::prepared_rows(site_.prepared.queries, kConfig.key_size)
        .write(site_.output_rows(site_.own), block, q * before);
    Site::prepared_rows(site_.prepared.erasers, kConfig.key_size)
        .write(Site::plain_rows(site_.own), block, e * before);
    const Pack high = Pack::of(k * after);
    store_in_tile<kConfig.is_portable>(high, Site::k_tile(), site_.own, block);
    store_in_tile<kConfig.is_portable>(Pack::of(k * after - high.widen()), Site::q_tile(),
                                       site_.own, block);
    if (site_.own == 0) {
      store_by_column(site_.prepared.factors[tile::block_index()].decay + kBlock * block,
                      Block::by_column(exchange.decays[0]) * after);
    }
  }

  /// Leaves `runs` 16 steps long.
  static __forceinline__ void score_within_block(const Block& q, const Block& k, const Block& e,
                                                 Runs<Steps::kInRows, true>& runs, Scores& scores) {
    const auto add = [](Block& sums, const Block& terms, auto counts) {
      sums = Block::of([&](int i) { return counts(i) ? sums[i] + terms[i] : sums[i]; });
    };
    add(scores.query, product(q, k), [](int i) { return Block::is_on_diagonal(i); });
#pragma unroll
    for (int length = 1; length < kBlock; length *= 2) {
      const auto counts = [&](int i) {
        return pairs_siblings(i, length) && (length < 8 || Block::is_below_diagonal(i));
      };
      const Block decays = runs.to_sibling(length);
      const Block keys = rounded(k * decays);
      add(scores.erase, product(kConfig.channel_erase ? rounded(e * decays) : keys, keys), counts);
      add(scores.query, product(rounded(q * decays), keys), counts);
      runs.join(length);
    }
  }

  const Site& site_;
};

}  // namespace treadle::delta_rule
