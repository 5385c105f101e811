// Brings in a chunk's Q and K, and turns its gates and norms into factors for each step.
#pragma once

#include "delta_rule/prepare_shared.cuh"
#include "tile/scan.cuh"

namespace treadle::delta_rule {

template <class Element, Config kConfig>
class ChunkInputs {
 public:
  using Site = PrepareSite<Element, kConfig>;

  explicit __forceinline__ ChunkInputs(const Site& site) : site_(site) {}

  /// The block syncs after this.
  __forceinline__ void read() const {
    start_copies();
    // In different warps, so that they wait for memory together.
    if (site_.own == 2) read_logarithms();
    if (site_.own < 2) read_step_gates(32 * site_.own + lane());
    if constexpr (kConfig.channel_write) gate_values();
    tile::copy_wait<0>();
    tile::sync_warp();
    measure(Site::q_tile(), Site::factors().query_norm);
    measure(Site::k_tile(), Site::factors().key_norm);
  }

  __forceinline__ void write_factors(int step) const {
    StepFactors& of = Site::factors();
    const float whole = of.logarithm[kChunk - 1];
    const float entry = tile::fast_exp2(of.logarithm[step]);
    of.query_entry[step] = site_.problem.scale * of.query_norm[step] * entry;
    of.key_entry[step] = of.key_norm[step] * entry;
    of.key_exit[step] = of.key_norm[step] * tile::fast_exp2(whole - of.logarithm[step]);

    ScanFactors& scan = site_.prepared.factors[tile::block_index()];
    scan.write[step] = of.write[step];
    scan.erase[step] = of.beta[step] * of.key_entry[step];
    scan.read[site_.chunk.output_place(step)] = of.query_entry[step];
    if (!kConfig.channel_decay && step == 0) scan.decay[0] = tile::fast_exp2(whole);

    if (site_.prepared.step_factors == nullptr) return;
    auto* kept = reinterpret_cast<float*>(site_.prepared.step_factors + tile::block_index());
#pragma unroll
    for (int first = 0; first < kStepFactorBytes / 4; first += kChunk) {
      kept[first + step] = reinterpret_cast<const float*>(&of)[first + step];
    }
  }

 private:
  using Pack = Packed<Element>;

  __forceinline__ void start_copies() const {
    const Tensors& inputs = site_.problem.inputs;
    const i32 key_head = site_.head / site_.problem.group;
    Rows<Element>::of(inputs.q, at_tokens(site_.chunk, key_head))
        .copy(Site::q_tile(), site_.own, [&](int step) { return site_.chunk.query_row(step); });
    Rows<Element>::of(inputs.k, at_updates(site_.chunk, key_head))
        .copy(Site::k_tile(), site_.own, [&](int step) { return site_.chunk.update_row(step); });
    tile::copy_commit();

    const int step = kBlock * site_.own + lane() / 2;
    if constexpr (kConfig.channel_decay) {
      GateRows<kConfig.decay_type>::of(inputs.decay, at_tokens(site_.chunk, site_.head))
          .template prefetch<kConfig.key_size>(site_.chunk.decay_row(step));
    }
    if constexpr (kConfig.channel_erase) {
      site_.erase_rows().template prefetch<kConfig.key_size>(site_.chunk.update_row(step));
    }
  }

  __forceinline__ void read_step_gates(int step) const {
    const Tensors& inputs = site_.problem.inputs;
    const Gate write = site_.gate(inputs.write);
    const i32 row = site_.chunk.update_row(step);
    const float beta =
        kConfig.channel_erase ? 1 : activate_beta(site_.problem, site_.gate(inputs.beta).read(row));
    Site::factors().beta[step] = beta;
    Site::factors().write[step] =
        kConfig.channel_write ? 1 : (write.exists() ? write.read(row) : beta);
  }

  /// Of a decay per head, two steps to a lane.
  __forceinline__ void read_logarithms() const {
    const Decay<kConfig> decay(site_.problem, site_.chunk, site_.head);
    float logarithms[2] = {};
    if constexpr (!kConfig.channel_decay) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        logarithms[i] = decay.logarithm(site_.chunk.decay_row(2 * lane() + i));
      }
    }
    const auto add = [](u32 a, u32 b) {
      return tile::bits_of(tile::float_from_bits(a) + tile::float_from_bits(b));
    };
    const float through =
        tile::float_from_bits(tile::warp_scan(tile::bits_of(logarithms[0] + logarithms[1]), add));
    const float before = tile::shuffle(through, tile::greater(lane() - 1, 0));
    Site::factors().logarithm[2 * lane()] = (lane() == 0 ? 0 : before) + logarithms[0];
    Site::factors().logarithm[2 * lane() + 1] = through;
  }

  /// A lane takes eight columns of four rows at a time, whose loads are all in flight at once.
  __forceinline__ void gate_values() const {
    using Values = Run<Element, 8>;
    using Writes = Run<typename ScalarOf<kConfig.write_type>::Scalar, 8>;
    const auto values =
        Rows<Element>::of(site_.problem.inputs.v, at_updates(site_.chunk, site_.head));
    const auto writes = GateRows<kConfig.write_type>::of(site_.problem.inputs.write,
                                                         at_updates(site_.chunk, site_.head));
    const int first_step = kBlock * site_.own + lane() / 8;
    const i32 first_row = site_.chunk.update_row(kBlock * site_.own + lane() / 2);
    values.template prefetch<kConfig.value_size>(first_row);
    writes.template prefetch<kConfig.value_size>(first_row);
#pragma unroll 1
    for (int column = lane() % 8 * 8; column < kConfig.value_size; column += 64) {
      Values raw[4];
      Writes gates[4];
#pragma unroll
      for (int pass = 0; pass < 4; ++pass) {
        const i32 row = tile::greater(site_.chunk.update_row(first_step + 4 * pass), 0);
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
              step < site_.chunk.steps() ? tile::pack<Element>(gated(2 * i), gated(2 * i + 1)) : 0;
        }
        *reinterpret_cast<Run<u32, 4>*>(
            Site::prepared_rows(site_.prepared.values, kConfig.value_size).at(step, column)) =
            words;
      }
    }
  }

  __forceinline__ void measure(typename Site::Tile rows, float* norms) const {
    Block squares = {};
#pragma unroll
    for (int block = 0; block < kConfig.key_blocks(); ++block) {
      const BlockAddress address = tile_address(rows, site_.own, block);
      squares = product(Pack::load(address), Pack::load(address, Side::kRight), squares);
    }
    for_diagonal(squares, [&](int row, float square) {
      norms[kBlock * site_.own + row] =
          site_.problem.normalizes ? tile::fast_reciprocal(tile::fast_sqrt(square + 1e-6F)) : 1;
    });
  }

  const Site& site_;
};

}  // namespace treadle::delta_rule
