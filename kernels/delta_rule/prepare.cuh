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

#include "delta_rule/gates.cuh"
#include "delta_rule/inverse.cuh"
#include "tile/scan.cuh"

namespace treadle::delta_rule {

static_assert(sizeof(StepFactors) == kStepFactorBytes);

template <class Element, Config kConfig>
class Preparer {
 public:
  __forceinline__ Preparer(const PrepareParameters& parameters, const Chunk& chunk, i32 head)
      : problem_(parameters.problem),
        prepared_(parameters.prepared),
        chunk_(chunk),
        head_(head),
        // The later steps have more scores. Rotating spreads them over the SM's schedulers.
        own_((tile::warp_index() + tile::block_index()) % kChunkBlocks) {}

  __forceinline__ void run() const {
    start_copies();
    if (own_ == 0) read_step_gates();
    if constexpr (kConfig.channel_write) gate_values();
    tile::copy_wait<0>();
    tile::sync_warp();
    measure(q_tile(), factors().query_norm);
    measure(k_tile(), factors().key_norm);
    tile::sync_block();

    if (own_ < 2) write_factors(32 * own_ + lane());
    if constexpr (kConfig.channel_decay) {
      score_by_channel();
    } else {
      score_by_head();
    }
    tile::sync_block();

    const InverseColumn inverse = solve_column(erase_scores(), own_);
    write_scores(inverse);
    if (prepared_.inverse != nullptr) write_inverse(inverse);
    tile::sync_block();
    share_inverse(inverse);
    tile::sync_block();
    write_keys();
  }

 private:
  using Tile = tile::SharedTile<Element, kChunk, kConfig.key_size>;
  using Pack = Packed<Element>;
  static constexpr PrepareLayout kAt = prepare_layout(kConfig);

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
    return OwnRows::of(block, [&](int step) { return chunk_.output_place(step); });
  }
  [[nodiscard]] __forceinline__ OwnRows update_rows() const {
    return OwnRows::of(own_, [&](int step) { return chunk_.update_row(step); });
  }
  [[nodiscard]] __forceinline__ Gate gate(const Strided& tensor) const {
    return {tensor, at_updates(chunk_, head_)};
  }
  [[nodiscard]] __forceinline__ auto erase_rows() const {
    return GateRows<kConfig.erase_type>::of(problem_.inputs.beta, at_updates(chunk_, head_));
  }

  __forceinline__ void start_copies() const {
    const Tensors& inputs = problem_.inputs;
    const i32 key_head = head_ / problem_.group;
    Rows<Element>::of(inputs.q, at_tokens(chunk_, key_head)).copy(q_tile(), own_, [&](int step) {
      return chunk_.query_row(step);
    });
    Rows<Element>::of(inputs.k, at_updates(chunk_, key_head)).copy(k_tile(), own_, [&](int step) {
      return chunk_.update_row(step);
    });
    tile::copy_commit();

    const int step = kBlock * own_ + lane() / 2;
    if constexpr (kConfig.channel_decay) {
      GateRows<kConfig.decay_type>::of(inputs.decay, at_tokens(chunk_, head_))
          .template prefetch<kConfig.key_size>(chunk_.decay_row(step));
    }
    if constexpr (kConfig.channel_erase) {
      erase_rows().template prefetch<kConfig.key_size>(chunk_.update_row(step));
    }
  }

  /// One warp reads the gates that are per head, two steps to a lane.
  __forceinline__ void read_step_gates() const {
    const Decay<kConfig> decay(problem_, chunk_, head_);
    const Gate write = gate(problem_.inputs.write);
    float logarithms[2] = {};
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int step = 2 * lane() + i;
      const i32 row = chunk_.update_row(step);
      if constexpr (!kConfig.channel_decay) logarithms[i] = decay.logarithm(chunk_.decay_row(step));
      const float beta =
          kConfig.channel_erase ? 1 : activate_beta(problem_, gate(problem_.inputs.beta).read(row));
      factors().beta[step] = beta;
      factors().write[step] = kConfig.channel_write ? 1 : (write.exists() ? write.read(row) : beta);
    }
    const auto add = [](u32 a, u32 b) {
      return tile::bits_of(tile::float_from_bits(a) + tile::float_from_bits(b));
    };
    const float through =
        tile::float_from_bits(tile::warp_scan(tile::bits_of(logarithms[0] + logarithms[1]), add));
    const float before = tile::shuffle(through, tile::greater(lane() - 1, 0));
    factors().logarithm[2 * lane()] = (lane() == 0 ? 0 : before) + logarithms[0];
    factors().logarithm[2 * lane() + 1] = through;
  }

  /// A lane takes eight columns of four rows at a time, whose loads are all in flight at once.
  __forceinline__ void gate_values() const {
    using Values = Run<Element, 8>;
    using Writes = Run<typename ScalarOf<kConfig.write_type>::Scalar, 8>;
    const auto values = Rows<Element>::of(problem_.inputs.v, at_updates(chunk_, head_));
    const auto writes =
        GateRows<kConfig.write_type>::of(problem_.inputs.write, at_updates(chunk_, head_));
    const int first_step = kBlock * own_ + lane() / 8;
    const i32 first_row = chunk_.update_row(kBlock * own_ + lane() / 2);
    values.template prefetch<kConfig.value_size>(first_row);
    writes.template prefetch<kConfig.value_size>(first_row);
#pragma unroll 1
    for (int column = lane() % 8 * 8; column < kConfig.value_size; column += 64) {
      Values raw[4];
      Writes gates[4];
#pragma unroll
      for (int pass = 0; pass < 4; ++pass) {
        const i32 row = tile::greater(chunk_.update_row(first_step + 4 * pass), 0);
        raw[pass] = *reinterpret_cast<const Values*>(values.at(row, column));
        gates[pass] = *reinterpret_cast<const Writes*>(writes.at(row, column));
      }
#pragma unroll
      for (int pass = 0; pass < 4; ++pass) {
        const int step = first_step + 4 * pass;
        const auto gated = [&](int i) {
          return widen(raw[pass].values[i]) * widen(gates[pass].values[i]);
        };
        Run<u32, 4> words;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          words.values[i] =
              step < chunk_.steps() ? tile::pack<Element>(gated(2 * i), gated(2 * i + 1)) : 0;
        }
        *reinterpret_cast<Run<u32, 4>*>(
            prepared_rows(prepared_.values, kConfig.value_size).at(step, column)) = words;
      }
    }
  }

  __forceinline__ void measure(Tile rows, float* norms) const {
    Block squares = {};
#pragma unroll
    for (int block = 0; block < kConfig.key_blocks(); ++block) {
      const BlockAddress address = tile_address(rows, own_, block);
      squares = product(Pack::load(address), Pack::load(address, Side::kRight), squares);
    }
    for_diagonal(squares, [&](int row, float square) {
      norms[kBlock * own_ + row] =
          problem_.normalizes ? tile::fast_reciprocal(tile::fast_sqrt(square + 1e-6F)) : 1;
    });
  }

  __forceinline__ void write_factors(int step) const {
    StepFactors& of = factors();
    const float whole = of.logarithm[kChunk - 1];
    const float entry = tile::fast_exp2(of.logarithm[step]);
    of.query_entry[step] = problem_.scale * of.query_norm[step] * entry;
    of.key_entry[step] = of.key_norm[step] * entry;
    of.key_exit[step] = of.key_norm[step] * tile::fast_exp2(whole - of.logarithm[step]);

    ScanFactors& scan = prepared_.factors[tile::block_index()];
    scan.write[step] = of.write[step];
    scan.erase[step] = of.beta[step] * of.key_entry[step];
    scan.read[chunk_.output_place(step)] = of.query_entry[step];
    if (!kConfig.channel_decay && step == 0) scan.decay[0] = tile::fast_exp2(whole);

    if (prepared_.step_factors == nullptr) return;
    auto* kept = reinterpret_cast<float*>(prepared_.step_factors + tile::block_index());
#pragma unroll
    for (int first = 0; first < kStepFactorBytes / 4; first += kChunk) {
      kept[first + step] = reinterpret_cast<const float*>(&of)[first + step];
    }
  }

  /// Applies the factors. On the diagonal, the inverse takes the place of A.
  template <bool kOnDiagonal>
  __forceinline__ void keep_scores(const Scores& scores, int column) const {
    const StepFactors& of = factors();
    const int first = kBlock * own_;
    Block common = Block::by_column(of.key_norm + kBlock * column);
    if constexpr (!kConfig.channel_decay) {
      const Block between =
          Block::by_row(of.logarithm + first) - Block::by_column(of.logarithm + kBlock * column);
      common = common * Block::of([&](int i) { return tile::fast_exp2(between[i]); });
    }
    Block erase = rounded(scores.erase * common *
                          (Block::by_row(of.beta + first) * Block::by_row(of.key_norm + first)));
    Block query =
        rounded(scores.query * common * (Block::by_row(of.query_norm + first) * problem_.scale));
    if constexpr (kOnDiagonal) {
      erase = invert(masked(erase, [](int i) { return Block::is_below_diagonal(i); }));
      query = masked(query, [](int i) { return !Block::is_above_diagonal(i); });
    }
    // Another lane may still be reading the sums that were here.
    tile::sync_warp();
    erase_scores()[triangle_index(own_, column)].store(erase);
    query_scores()[triangle_index(own_, column)].store_left(query);
  }

  __forceinline__ void store_scores(const Scores& scores, int column) const {
    erase_scores()[triangle_index(own_, column)].store(scores.erase);
    query_scores()[triangle_index(own_, column)].store(scores.query);
  }
  [[nodiscard]] __forceinline__ Scores load_scores(int column) const {
    return {erase_scores()[triangle_index(own_, column)].load(),
            query_scores()[triangle_index(own_, column)].load()};
  }

  __forceinline__ void score_by_head() const {
    const auto score = [&](int column) {
      Scores scores = {};
#pragma unroll
      for (int block = 0; block < kConfig.key_blocks(); ++block) {
        const Pack keys = Pack::load(tile_address(k_tile(), column, block), Side::kRight);
        scores = {product(Pack::load(tile_address(k_tile(), own_, block)), keys, scores.erase),
                  product(Pack::load(tile_address(q_tile(), own_, block)), keys, scores.query)};
      }
      return scores;
    };
#pragma unroll 1
    for (int column = 0; column < own_; ++column) keep_scores<false>(score(column), column);
    keep_scores<true>(score(own_), own_);
  }

  __forceinline__ void score_by_channel() const {
    const Decay<kConfig> decay(problem_, chunk_, head_);
    const OwnRows decay_rows = OwnRows::of(own_, [&](int step) { return chunk_.decay_row(step); });
    Scores diagonal = {};
    // In registers, the sums with earlier blocks would spill.
#pragma unroll 1
    for (int column = 0; column < own_; ++column) store_scores({}, column);
#pragma unroll 1
    for (int block = 0; block < kConfig.key_blocks(); ++block) {
      // Read beside the decay, so that the two wait for memory together.
      Block erase;
      if constexpr (kConfig.channel_erase) erase = erase_rows().gather(update_rows(), block);
      auto runs =
          single_decays<Steps::kInRows>(decay.factors(decay_rows, decay.logits(decay_rows, block)));
      Block q = Pack::load(tile_address(q_tile(), own_, block)).widen();
      Block k = Pack::load(tile_address(k_tile(), own_, block)).widen();
      Block e = k;
      if constexpr (kConfig.channel_erase) e = k * activate_beta(problem_, erase);
      score_within_block(q, k, e, runs, diagonal);
      q = q * runs.before;
      e = e * runs.before;
      k = k * runs.after;

      Exchange& exchange = shared_pointer<Exchange>(kAt.exchanges)[block % 2];
      exchange.keys[own_].store(k);
      store_by_column(exchange.decays[own_], runs.whole);
      tile::sync_block();

      write_decayed(block, q, e, k, exchange);

      const Scores left = {rounded(e), rounded(q)};
      Block between = Block::filled(1);
#pragma unroll 1
      for (int column = own_ - 1; column >= 0; --column) {
        const Block keys = rounded(exchange.keys[column].load() * between);
        const Scores sums = load_scores(column);
        store_scores({product(left.erase, keys, sums.erase), product(left.query, keys, sums.query)},
                     column);
        between = between * Block::by_column(exchange.decays[column]);
      }
    }
#pragma unroll 1
    for (int column = 0; column < own_; ++column) keep_scores<false>(load_scores(column), column);
    keep_scores<true>(diagonal, own_);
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
      if (other < own_) before = before * whole;
      if (other > own_) after = after * whole;
    }
    prepared_rows(prepared_.queries, kConfig.key_size).write(output_rows(own_), block, q * before);
    prepared_rows(prepared_.erasers, kConfig.key_size).write(plain_rows(own_), block, e * before);
    const Pack high = Pack::of(k * after);
    high.store(tile_address(k_tile(), own_, block));
    Pack::of(k * after - high.widen()).store(tile_address(q_tile(), own_, block));
    if (own_ == 0) {
      store_by_column(prepared_.factors[tile::block_index()].decay + kBlock * block,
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

  __forceinline__ void write_scores(const InverseColumn& inverse) const {
#pragma unroll
    for (int row = 0; row < kChunkBlocks; ++row) {
      Block sums = {};
#pragma unroll
      for (int inner = 0; inner <= row; ++inner) {
        if (inner < own_) continue;
        sums = product(query_scores()[triangle_index(row, inner)].load_left(),
                       inverse.blocks[inner], sums);
      }
      prepared_rows(prepared_.scores, kChunk).write(output_rows(row), own_, sums);
    }
  }

  __forceinline__ void write_inverse(const InverseColumn& inverse) const {
    u32* const triangle =
        prepared_.inverse + i64{tile::block_index()} * kTriangleBlocks * kPackedWords;
#pragma unroll
    for (int row = 0; row < kChunkBlocks; ++row) {
      if (row < own_) continue;
      Pack::of(transposed(inverse.blocks[row]))
          .write(triangle + triangle_index(row, own_) * kPackedWords);
    }
  }

  /// The blocks, still transposed and with the keys' factors, replace A's.
  __forceinline__ void share_inverse(const InverseColumn& inverse) const {
#pragma unroll
    for (int row = 0; row < kChunkBlocks; ++row) {
      if (row < own_) continue;
      const Block exits = Block::by_column(factors().key_exit + kBlock * row);
      erase_scores()[triangle_index(row, own_)].store_left(
          rounded(truncated(inverse.blocks[row]) * exits));
    }
  }

  __forceinline__ void write_keys() const {
#pragma unroll 1
    for (int block = own_; block < kConfig.key_blocks(); block += kChunkBlocks) {
      Block sums[kChunkBlocks] = {};
#pragma unroll
      for (int inner = 0; inner < kChunkBlocks; ++inner) {
        Block keys = Pack::load_transposed(tile_address(k_tile(), inner, block)).widen();
        if constexpr (kConfig.channel_decay) {
          keys =
              rounded(keys + Pack::load_transposed(tile_address(q_tile(), inner, block)).widen());
        }
#pragma unroll
        for (int row = 0; row <= inner; ++row) {
          sums[row] =
              product(erase_scores()[triangle_index(inner, row)].load_left(), keys, sums[row]);
        }
      }
#pragma unroll
      for (int row = 0; row < kChunkBlocks; ++row) {
        prepared_rows(prepared_.keys, kConfig.key_size).write(plain_rows(row), block, sums[row]);
      }
    }
  }

  const Problem& problem_;
  const Prepared& prepared_;
  Chunk chunk_;
  i32 head_;
  /// The warp's block of steps.
  int own_;
};

template <class Element, Config kConfig>
__forceinline__ void prepare(const PrepareParameters& parameters) {
  const Problem& problem = parameters.problem;
  const Piece piece = problem.batch.piece_at(tile::block_index() / problem.value_heads, kChunk);
  if (!piece.exists || piece.sequence.steps == 0) return;
  const Chunk chunk = {piece.sequence, problem.batch.updates, kChunk * piece.index};
  Preparer<Element, kConfig>(parameters, chunk, tile::block_index() % problem.value_heads).run();
}

}  // namespace treadle::delta_rule
