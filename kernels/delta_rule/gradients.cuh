// The gradients of one chunk's inputs, from what the two scans saved: one block for each chunk and
// head of Q and K, which takes its value heads in turn. Nothing is added atomically.
//
// With U = T R, the state S on entry and the gradient dS of the state on exit, and before decays:
//
//   dV = write dR
//   dQ = dO S^T + dP K        dE = -dR S^T + dA K        dK = U dS^T + dP^T Q + dA^T E + beta dE
//
// A warp has 16 steps. It finds its blocks of dP and dA (gradient_scores.cuh), and then takes the
// channels 16 at a time, as the rows of its blocks. Two blocks share an SM.
#pragma once

#include "delta_rule/gradient_decay.cuh"
#include "delta_rule/gradient_scores.cuh"
#include "delta_rule/gradient_sums.cuh"

namespace treadle::delta_rule {

template <class Element, Config kConfig, int kPlanes>
class HeadGradients {
 public:
  using Site = GradientSite<Element, kConfig, kPlanes>;

  explicit __forceinline__ HeadGradients(Site& site)
      : site_(site),
        decay_(site.parameters.problem, site.chunk, site.head),
        decay_gradient_(site) {}

  __forceinline__ void run() {
    site_.start_copies();
    site_.find_updates();
    tile::copy_wait<0>();
    tile::sync_block();
    write_value_gradients();
    scores_ = find_score_gradients(site_);

#pragma unroll 1
    for (int block = 0; block < kConfig.key_blocks(); ++block) {
      if constexpr (kConfig.channel_decay) site_.forget_place();
      take_channels(block);
      tile::copy_wait<0>();
      tile::sync_block();
      if constexpr (kConfig.channel_decay) decay_gradient_.write(block, decay_);
    }

    if constexpr (!kConfig.channel_erase) {
      store_by_column(site_.own_part(site_.notes().erase), column_sums(erase_gradient_));
    }
    if constexpr (!kConfig.channel_decay) {
      head_terms_.through =
          head_terms_.through * tile::fast_exp2(site_.factors().logarithm[kChunk - 1]);
      decay_gradient_.share(head_terms_);
    }
    tile::sync_block();
    if constexpr (!kConfig.channel_decay) decay_gradient_.write(0, decay_);
    if (tile::thread_index() < kChunk) write_step_gates(tile::thread_index());
  }

 private:
  using Pack = Packed<Element>;
  using Decays = Runs<Steps::kInColumns, true>;

  /// Channels by the warp's steps: Q, E and K, or their gradients.
  struct Trio {
    Block q, e, k;
  };

  [[nodiscard]] __forceinline__ const Problem& problem() const { return site_.parameters.problem; }
  [[nodiscard]] __forceinline__ const Tensors& results() const {
    return site_.parameters.gradients;
  }
  [[nodiscard]] __forceinline__ Block by_step(const float* numbers) const {
    return Block::by_column(site_.own_part(numbers));
  }

  __forceinline__ void write_value_gradients() const {
    const auto rows = site_.template update_rows<OwnRows>();
    const Block write = Block::by_row(site_.own_part(site_.factors().write));
    Block write_gradient = {};
    // No load passes a store, so each round's loads come first and wait for memory together.
    constexpr int kAtOnce = kConfig.channel_write ? 4 : 8;
#pragma unroll
    for (int first = 0; first < kConfig.value_blocks(); first += kAtOnce) {
      const int count = tile::lesser(kAtOnce, kConfig.value_blocks() - first);
      Pack values[kAtOnce];
      Block writes[kAtOnce];
#pragma unroll
      for (int i = 0; i < count; ++i) {
        values[i] = site_.v_rows(problem().inputs).read(rows, first + i);
        writes[i] = kConfig.channel_write
                        ? site_.write_rows(problem().inputs).gather(rows, first + i)
                        : write;
      }
#pragma unroll
      for (int i = 0; i < count; ++i) {
        const Block residual = site_.residual_gradient(site_.own, first + i, Side::kLeft).widen();
        const Block terms = residual * values[i].widen();
        if constexpr (kConfig.channel_write) {
          site_.write_rows(results()).scatter(rows, first + i, terms);
        } else {
          write_gradient = write_gradient + terms;
        }
        site_.v_rows(results()).write(rows, first + i, residual * writes[i]);
      }
    }
    store_by_row(site_.own_part(site_.notes().write), row_sums(write_gradient));
  }

  __forceinline__ void write_step_gates(int step) const {
    const i32 row = site_.chunk.update_row(step);
    const Gate write = site_.gate(results().write);
    if constexpr (!kConfig.channel_write) write.write(row, site_.notes().write[step]);
    if constexpr (!kConfig.channel_erase) {
      const float gradient =
          site_.notes().erase[step] + (write.exists() ? 0 : site_.notes().write[step]);
      const float input = site_.gate(problem().inputs.beta).read(row);
      site_.gate(results().beta).write(row, gradient * beta_slope(problem(), input));
    }
  }

  __forceinline__ void take_channels(int block) {
    // Read beside the decay, so that the two wait for memory together.
    const Block erase = erase_inputs(block);
    Decays decays;
    if constexpr (kConfig.channel_decay) {
      const auto rows =
          OwnColumns::of(site_.own, [&](int step) { return site_.chunk.decay_row(step); });
      decays = single_decays<Steps::kInColumns>(decay_.factors(rows, decay_.logits(rows, block)));
    }
    const Block q = site_.q();
    const Block k = site_.k();
    const Trio rows = {q, k * erase_gate(erase), k};
    Trio sums = within_block(rows, decays);
    share(rows, decays);
    const Block same_step = by_step(site_.notes().same_step);
    sums = {sums.q + same_step * k, sums.e, sums.k + same_step * q};

    DecayTerms terms;
    Trio far = through_states(terms.through);
    tile::sync_block();
    if (block + 1 < kConfig.key_blocks()) site_.copy_channels(block + 1);
    // It is kept apart from the rest of dK, for the decay's gradient.
    Block leaving = far.k;
    far.k = {};
    add_other_blocks(far, leaving);
    const GradientExchange& shared = site_.exchange();
    terms.ending =
        net_endings({shared.queries[site_.own].load_left(), shared.erasers[site_.own].load_left(),
                     shared.keys[site_.own].load_left()},
                    far, shared.endings[site_.own].load_left());
    if constexpr (kConfig.channel_decay) {
      far = {far.q * decays.before, far.e * decays.before, far.k * decays.after};
      leaving = leaving * decays.after;
    }
    sums = {sums.q + far.q, sums.e + far.e, sums.k + far.k};

    // The gate is read again, since keeping it would spill.
    const Block erase_again = erase_inputs(block);
    const Block through_erasers = sums.e * erase_gate(erase_again);
    terms.leaving = k * leaving;
    keep(terms);
    write_erase_gradient(block, k * sums.e, erase_again);
    KeySums<Element, kConfig, kPlanes>{site_, true}.add(block, sums.q);
    KeySums<Element, kConfig, kPlanes>{site_, false}.add(block, sums.k + leaving + through_erasers);
  }

  /// Beta. One per head has had its activation.
  [[nodiscard]] __forceinline__ Block erase_inputs(int block) const {
    if constexpr (!kConfig.channel_erase) return by_step(site_.factors().beta);
    return site_.erase_rows(problem().inputs)
        .gather(site_.template update_rows<OwnColumns>(), block);
  }
  [[nodiscard]] __forceinline__ Block erase_gate(const Block& inputs) const {
    return kConfig.channel_erase ? activate_beta(problem(), inputs) : inputs;
  }

  __forceinline__ void write_erase_gradient(int block, Block gradient, const Block& inputs) {
    if constexpr (kConfig.channel_erase) {
      if (problem().beta_range != 0) {
        gradient = Block::of([&](int i) { return gradient[i] * beta_slope(problem(), inputs[i]); });
      }
      site_.erase_rows(results()).scatter(site_.template update_rows<OwnColumns>(), block,
                                          gradient);
    } else {
      // Folding the rows at once saves four registers.
      erase_gradient_ = masked(
          Block::of([&](int i) { return erase_gradient_[i] + gradient[i] + gradient[i ^ 2]; }),
          [](int i) { return Block::own_row(i) == 0; });
    }
  }

  /// Adds to `sums` the paths that end at each step, less those that start there. Each row is taken
  /// as the product at the path's other end saw it, so that the two ends cancel to the rounding of
  /// float32.
  static __forceinline__ Block net_endings(const Trio& operands, const Trio& gradients,
                                           const Block& sums) {
    return sums + truncated(operands.q) * gradients.q + truncated(operands.e) * gradients.e -
           truncated(operands.k) * gradients.k;
  }

  /// From the pairs of the warp's own steps. Leaves `decays` 16 steps long.
  [[nodiscard]] __forceinline__ Trio within_block(const Trio& rows, Decays& decays) {
    PairGradients& pairs = scores_.own;
    // Otherwise every masked copy is kept for the whole loop over channels.
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      tile::pin(pairs.query.values[i]);
      tile::pin(pairs.erase.values[i]);
    }
    Trio sums = {};
    Block ending = {};
    // Takes the pairs that `counts` names. `by` is the rows' decay to where those pairs meet.
    const auto add = [&](const Block& by, auto counts) {
      const auto below = [&](int i) { return counts(i) && Block::is_below_diagonal(i); };
      const auto above = [&](int i) { return counts(i) && Block::is_above_diagonal(i); };
      // Raw rows need no rounding.
      const auto decayed = [&](const Block& raw) {
        return kConfig.channel_decay ? rounded(raw * by) : raw;
      };
      const Trio left = {decayed(rows.q), rounded(rows.e * by), decayed(rows.k)};
      const Block from_queries = product(left.q, masked(pairs.query, above));
      const Trio found = {product(left.k, masked(pairs.query, below)),
                          product(left.k, masked(pairs.erase, below)),
                          product(left.e, masked(pairs.erase, above), from_queries)};
      sums = {sums.q + by * found.q, sums.e + by * found.e, sums.k + by * found.k};
      ending = net_endings(left, found, ending);
    };
    if constexpr (kConfig.channel_decay) {
#pragma unroll
      for (int length = 1; length < kBlock; length *= 2) {
        // The branch keeps ptxas from overlapping the lengths, which spills.
        if (length < site_.chunk.steps()) {
          add(decays.to_sibling(length), [&](int i) { return pairs_siblings(i, length); });
        }
        decays.join(length);
      }
    } else {
      add(Block::filled(1), [](int) { return true; });
    }
    site_.exchange().endings[site_.own].store_left(ending);
    return sums;
  }

  __forceinline__ void share(Trio rows, const Decays& decays) const {
    if constexpr (kConfig.channel_decay) {
      rows = {rounded(rows.q * decays.before), rows.e * decays.before,
              rounded(rows.k * decays.after)};
      store_by_row(site_.notes().decays[site_.own], decays.whole);
    }
    site_.exchange().queries[site_.own].store_left(rows.q);
    site_.exchange().erasers[site_.own].store_left(rounded(rows.e));
    site_.exchange().keys[site_.own].store_left(rows.k);
  }

  /// From the states on entry and exit. Each warp takes a quarter of `through`.
  [[nodiscard]] __forceinline__ Trio through_states(Block& through) const {
    const int own = site_.own;
    Trio sums = {};
    through = {};
#pragma unroll(kConfig.channel_decay ? 2 : 8)
    for (int columns = 0; columns < kConfig.value_blocks(); ++columns) {
      const Pack state = site_.state(columns);
      sums = {product(state, site_.output_gradient(own, columns, Side::kRight), sums.q),
              product(state, site_.residual_gradient(own, columns, Side::kRight), sums.e),
              product(site_.state_gradient(columns, Side::kLeft),
                      site_.update(own, columns, Side::kRight), sums.k)};
    }
#pragma unroll
    for (int first = 0; first < kConfig.value_blocks(); first += kChunkBlocks) {
      if (first + kChunkBlocks > kConfig.value_blocks() && first + own >= kConfig.value_blocks()) {
        break;
      }
      through = product(site_.state(first + own), site_.state_gradient(first + own, Side::kRight),
                        through);
    }
    const StepFactors& of = site_.factors();
    return {sums.q * by_step(of.query_entry), sums.e * by_step(of.key_entry) * -1,
            sums.k * by_step(of.key_exit)};
  }

  /// By Horner's rule, from the ends of the chunk towards the warp's own steps.
  __forceinline__ void add_other_blocks(Trio& sums, Block& leaving) const {
    const GradientExchange& exchange = site_.exchange();
    const auto decayed = [&](const Block& block, int over) {
      if constexpr (kConfig.channel_decay) return block * Block::by_row(site_.notes().decays[over]);
      return block;
    };
#pragma unroll
    for (int other = 0; other < kChunkBlocks - 1; ++other) {
      if (other >= site_.own) continue;
      const Block keys = exchange.keys[other].load_left();
      sums.q = product(keys, scores_.others[other].query, decayed(sums.q, other));
      sums.e = product(keys, scores_.others[other].erase, decayed(sums.e, other));
    }
#pragma unroll
    for (int other = kChunkBlocks - 1; other > 0; --other) {
      if (other <= site_.own) continue;
      const PairGradients& pairs = scores_.others[other - 1];
      sums.k = product(exchange.queries[other].load_left(), pairs.query, decayed(sums.k, other));
      sums.k = product(exchange.erasers[other].load_left(), pairs.erase, sums.k);
      leaving = decayed(leaving, other);
    }
  }

  __forceinline__ void keep(DecayTerms terms) {
    if constexpr (kConfig.channel_decay) {
#pragma unroll
      for (const float* whole : site_.notes().decays) {
        terms.through = terms.through * Block::by_row(whole);
      }
      decay_gradient_.share(terms);
    } else {
      head_terms_ = {head_terms_.ending + terms.ending, head_terms_.leaving + terms.leaving,
                     head_terms_.through +
                         masked(terms.through, [](int i) { return Block::own_row(i) == i / 4; })};
    }
  }

  Site& site_;
  Decay<kConfig> decay_;
  ScoreGradients scores_;
  DecayGradient<Site, kConfig> decay_gradient_;
  /// Sums over the blocks of channels, for gates that are per head.
  DecayTerms head_terms_ = {};
  Block erase_gradient_ = {};
};

template <class Element, Config kConfig, int kPlanes>
__forceinline__ void gradients(const GradientParameters& parameters) {
  const Problem& problem = parameters.problem;
  const i32 key_heads = problem.value_heads / problem.group;
  const i32 key_head = tile::block_index() % key_heads;
  const i32 first_index = tile::block_index() * problem.group;
  const Piece piece = problem.batch.piece_at(tile::block_index() / key_heads, kChunk);
  if (!piece.exists || piece.sequence.steps == 0) {
    constexpr int kEach = kChunkBlocks * kConfig.gate_sums();
    if (parameters.gate_sums == nullptr) return;
    for (int i = tile::thread_index(); i < problem.group * kEach; i += kChunkThreads) {
      parameters.gate_sums[i64{first_index} * kEach + i] = 0;
    }
    return;
  }

  const Chunk chunk = {piece.sequence, problem.batch.updates, kChunk * piece.index};
#pragma unroll 1
  for (i32 member = 0; member < problem.group; ++member) {
    GradientSite<Element, kConfig, kPlanes> site = {
        parameters,        chunk, key_head, key_head * problem.group + member, first_index + member,
        tile::warp_index()};
    if (member > 0) tile::sync_block();
    HeadGradients<Element, kConfig, kPlanes>(site).run();
    if (member + 1 < problem.group) continue;
#pragma unroll 1
    for (int pass = 0; pass < 2; ++pass) {
      KeySums<Element, kConfig, kPlanes>{site, pass == 0}.write();
    }
  }
}

}  // namespace treadle::delta_rule
