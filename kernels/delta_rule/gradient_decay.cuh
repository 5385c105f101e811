// The decay's gradient. A step's decay scales every path from something before it to something at
// or after it, so its gradient is the sum of those paths' terms.
//
// A path within the chunk is added where it ends and taken away where it starts. Both must be the
// same number, or their difference would swamp the small gradient of a strong decay.
#pragma once

#include "delta_rule/gradient_shared.cuh"
#include "delta_rule/runs.cuh"

namespace treadle::delta_rule {

/// Channels by the warp's steps.
struct DecayTerms {
  /// Paths that end at a step, less those that start there and end within the chunk.
  Block ending;
  /// Paths from a step to the state on exit.
  Block leaving;
  /// The warp's part of the paths from entry to exit, on the diagonal. Its columns are channels.
  Block through;
};

/// Takes `DecayTerms` for a block of channels, or for a decay per head their sum over all.
template <class Site, Config kConfig>
class DecayGradient {
 public:
  explicit __forceinline__ DecayGradient(const Site& site) : site_(site) {}

  /// The block syncs between this and `write`.
  __forceinline__ void share(const DecayTerms& terms) {
    const auto reduced = [](const Block& block) {
      return kConfig.channel_decay ? block : column_sums(block);
    };
    const Block ending = reduced(terms.ending);
    const auto endings = running_sums(ending);
    const auto leavings = running_sums(reduced(terms.leaving));
    const Block through =
        row_sums(reduced(masked(terms.through, [](int i) { return Block::is_on_diagonal(i); })));
    own_ = ending + endings.after + leavings.before + through;
    store_by_row(site_.notes().to_earlier[site_.own], endings.whole + through);
    store_by_row(site_.notes().to_later[site_.own], leavings.whole + through);
  }

  __forceinline__ void write(int block, const Decay<kConfig>& decay) {
    const GradientParameters& parameters = site_.parameters;
    const GradientNotes& notes = site_.notes();
    Block gradient = own_;
#pragma unroll
    for (int i = 0; i < kChunkBlocks - 1; ++i) {
      gradient =
          gradient + Block::by_row(i < site_.own ? notes.to_later[i] : notes.to_earlier[i + 1]);
    }

    // A decay per head has the same numbers in every row, so each of 16 lanes takes one step.
    const auto row_at = [&](int step) { return site_.chunk.decay_row(step); };
    const OwnColumns rows = OwnColumns::of(site_.own, row_at);
    const int turn = lane() / 4;
    const i32 row =
        turn < 4 ? row_at(kBlock * site_.own + Block::column(0) + turn / 2 * 8 + turn % 2) : -1;
    if constexpr (!kConfig.channel_decay) {
      gradient = Block::filled(turn < 2 ? (turn == 0 ? gradient[0] : gradient[1])
                                        : (turn == 2 ? gradient[4] : gradient[5]));
    }
    const auto counts = [&](int i) {
      return kConfig.channel_decay ? rows.row(i) >= 0 : i == 0 && row >= 0;
    };

    if (decay.is_activated()) {
      const auto slopes = decay.slopes(kConfig.channel_decay ? decay.logits(rows, block)
                                                             : Block::filled(decay.logit(row)));
      for (const float term : masked(gradient * slopes.a_log, counts).values) a_log_ += term;
      gradient = masked(gradient * slopes.logit, counts);
      if (parameters.gate_sums != nullptr) write_sums(gradient, block);
    }
    if constexpr (kConfig.channel_decay) {
      site_.decay_rows(parameters.gradients).scatter(rows, block, gradient);
    } else {
      Gate(parameters.gradients.decay, at_tokens(site_.chunk, site_.head)).write(row, gradient[0]);
    }
  }

 private:
  __forceinline__ void write_sums(const Block& gradient, int block) const {
    float* const sums =
        site_.parameters.gate_sums + (site_.index * kChunkBlocks + site_.own) * kConfig.gate_sums();
    const auto write_sum = [&](int place, float term) {
      const float sum = lane_sum(term);
      if (lane() == 0) sums[place] = sum;
    };
    if constexpr (kConfig.channel_decay) {
      store_by_row(sums + kBlock * block, row_sums(gradient));
      if (block + 1 < kConfig.key_blocks()) return;
    } else {
      write_sum(0, gradient[0]);
    }
    write_sum(kConfig.gate_sums() - 1, a_log_);
  }

  const Site& site_;
  /// What the warp's own steps give.
  Block own_;
  float a_log_ = 0;
};

}  // namespace treadle::delta_rule
