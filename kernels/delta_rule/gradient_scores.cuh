// The gradients of a chunk's scores: dP = dO U^T and dA = -dR U^T, times the scores' factors.
//
// A warp needs its row of blocks for dQ and dE, and its column, transposed, for dK. It computes
// both, which is five blocks for every warp, and keeps them in registers.
#pragma once

#include "delta_rule/gradient_shared.cuh"

namespace treadle::delta_rule {

/// Rounded, with the warp's own steps as the rows. A step's pair with itself is left out.
struct PairGradients {
  Block query, erase;
};

struct ScoreGradients {
  /// Within the warp's block: below the diagonal, and again transposed above it.
  PairGradients own;
  /// With each other block, in order.
  PairGradients others[kChunkBlocks - 1];
};

/// Also leaves `GradientNotes::same_step`.
template <class Element, Config kConfig, int kPlanes>
__forceinline__ ScoreGradients
find_score_gradients(const GradientSite<Element, kConfig, kPlanes>& site) {
  using Pack = Packed<Element>;
  const int own = site.own;
  ScoreGradients all = {};
  PairGradients own_transposed = {};
#pragma unroll 2
  for (int columns = 0; columns < kConfig.value_blocks(); ++columns) {
    const Pack given = site.output_gradient(own, columns, Side::kLeft);
    const Pack residual = site.residual_gradient(own, columns, Side::kLeft);
    const Pack update = site.update(own, columns, Side::kLeft);
    const auto add_earlier = [&](PairGradients& sums, int other) {
      const Pack theirs = site.update(other, columns, Side::kRight);
      sums = {product(given, theirs, sums.query), product(residual, theirs, sums.erase)};
    };
    const auto add_later = [&](PairGradients& sums, int other) {
      sums = {product(update, site.output_gradient(other, columns, Side::kRight), sums.query),
              product(update, site.residual_gradient(other, columns, Side::kRight), sums.erase)};
    };
    add_earlier(all.own, own);
    add_later(own_transposed, own);
#pragma unroll
    for (int i = 0; i < kChunkBlocks - 1; ++i) {
      if (i < own) {
        add_earlier(all.others[i], i);
      } else {
        add_later(all.others[i], i + 1);
      }
    }
  }

  const StepFactors& of = site.factors();
  const float scale = site.parameters.problem.scale;
  for_diagonal(all.own.query, [&](int row, float value) {
    const int step = kBlock * own + row;
    site.notes().same_step[step] = value * scale * of.query_norm[step] * of.key_norm[step];
  });
  tile::sync_warp();

  const auto finish = [&](PairGradients& pairs, int other, bool rows_are_later) {
    const auto own_part = [&](const float* by_step) {
      return Block::by_row(by_step + kBlock * own);
    };
    const auto their_part = [&](const float* by_step) {
      return Block::by_column(by_step + kBlock * other);
    };
    const auto of_later = [&](const float* by_step) {
      return rows_are_later ? own_part(by_step) : their_part(by_step);
    };
    Block common = rows_are_later ? their_part(of.key_norm) : own_part(of.key_norm);
    if constexpr (!kConfig.channel_decay) {
      const Block between =
          (own_part(of.logarithm) - their_part(of.logarithm)) * (rows_are_later ? 1 : -1);
      common = common * Block::of([&](int i) { return tile::fast_exp2(between[i]); });
    }
    const auto counts = [&](int i) {
      return other != own ||
             (rows_are_later ? Block::is_below_diagonal(i) : Block::is_above_diagonal(i));
    };
    pairs = {masked(rounded(pairs.query * common * (of_later(of.query_norm) * scale)), counts),
             masked(rounded(pairs.erase * common * (of_later(of.key_norm) * -1)), counts)};
  };
  finish(all.own, own, true);
  finish(own_transposed, own, false);
  all.own = {all.own.query + own_transposed.query, all.own.erase + own_transposed.erase};
#pragma unroll
  for (int i = 0; i < kChunkBlocks - 1; ++i) finish(all.others[i], i < own ? i : i + 1, i < own);
  return all;
}

}  // namespace treadle::delta_rule
