// What is compiled into the sm90 forward kernel, and the shared memory that follows from it.
#pragma once

#include "attention/cache_rows.h"
#include "attention/mask_plan.h"
#include "attention/score_parameters.h"
#include "attention_fp8/parameters.h"
#include "tile/scalars.h"
#include "tile/tile_layout.h"

namespace treadle::attention {

struct ForwardConfig {
  ScoreConfig score;
  int qk_size;
  int v_size;
  bool sinks;
  /// Each row's maximum and sum are written beside LSE.
  bool softmax_terms;
  /// Lengths or offsets are on the device, so tiles may come from sequence_table.cuh.
  bool device_lengths;
  Loader loader;

  /// Warpgroups of 64 query rows each. With one, two blocks share an SM.
  int consumers;
  /// Keys in a block.
  int key_block;
  /// A block at the end of a row's keys is narrowed to a multiple of this.
  int width_step;
  int kv_stages;
  int q_stages;
  bool q_in_registers;
  /// O leaves through shared memory and TMA, not straight from registers.
  bool staged_output;
  /// A thread's scores that are exponentiated ahead of the wait for P V.
  int overlap;
  /// The kernel may be launched in clusters that share K and V.
  bool multicast;
  /// Only for the kernel of attention_fp8/, which shares this one's producers.
  Float8Config float8 = {};
  /// A plan needs `device_lengths`, since its tiles differ in cost, and a `key_block` that divides
  /// 128.
  MaskForm mask = MaskForm::kNone;
  /// A query may have more than one interval. The code for those slows even the plans without.
  bool more_intervals = false;
  /// It serves the parts of tile_cuts.h. The code for those slows even the launches without.
  bool cuts = false;

  [[nodiscard]] constexpr bool planned() const { return mask != MaskForm::kNone; }
  [[nodiscard]] constexpr int blocks_per_sm() const { return consumers == 1 ? 2 : 1; }
  [[nodiscard]] constexpr bool all_float8() const { return is_float8(score.element); }
  [[nodiscard]] constexpr bool widens() const { return is_float8(score.cache) && !all_float8(); }
  /// The type of P and V. Widening FP8 to float16 takes a quarter of the instructions of bfloat16.
  /// The wider range stays where a row's largest weight need not be 1.
  [[nodiscard]] constexpr Scalar weight() const {
    return widens() && !score.silu && !score.dropout ? Scalar::kFloat16 : score.element;
  }
  /// The spare producer helps to widen K to bfloat16.
  [[nodiscard]] constexpr int key_warps() const {
    return widens() && score.element == Scalar::kBFloat16 && !planned() ? 2 : 1;
  }
  /// Whether it reads dense_copy.h. Only the device knows how many queries a plan lets see a key.
  [[nodiscard]] constexpr bool may_copy() const { return loader == Loader::kRows && !planned(); }
  /// Whether it has a twin that `cuts`. Some functions leave no registers for that.
  [[nodiscard]] constexpr bool may_cut() const {
    const bool is_full = score.function.reads_matrix || (score.function.present && v_size > 192);
    return !planned() && !all_float8() && !score.rounding.any() && !is_full;
  }
  /// Warps that transpose FP8's V: a warpgroup of their own if there is room, or the spare
  /// producer.
  [[nodiscard]] constexpr int transposers() const {
    return all_float8() ? (consumers == 2 ? 4 : 1) : 0;
  }
  [[nodiscard]] constexpr int threads() const { return 128 * (consumers + 1 + transposers() / 4); }
  /// Tiles and tensor maps count in 16 bits, so they hold FP8 in pairs.
  template <class Count>
  [[nodiscard]] constexpr Count columns(Count elements) const {
    return all_float8() ? elements >> 1 : elements;
  }
  /// wgmma sums 16 columns at a time; TMA fills the rest with zeros.
  [[nodiscard]] constexpr int qk_depth() const { return tile::round_up(columns(qk_size), 16); }
};

/// The previous tile (whose O is still to be written), the current one, and two ahead.
inline constexpr int kWorkStages = 4;
inline constexpr int kWorkBytes = 128;

/// Offsets in bytes.
struct ForwardSharedLayout {
  int q, k, v, output, work, q_rings, k_ring, v_ring, work_ring, claim_barrier, ready_ring,
      cell_ring, plan_barriers, first_ranges, bytes;
};

constexpr ForwardSharedLayout shared_layout(const ForwardConfig& config) {
  ForwardSharedLayout at = {};
  const auto take = [&at](int bytes) { return (at.bytes += bytes) - bytes; };
  at.q = take(config.consumers * config.q_stages * tile::tile_bytes(64, config.qk_depth()));
  at.k = take(config.kv_stages * tile::tile_bytes(config.key_block, config.qk_depth()));
  at.v = take(config.kv_stages * tile::tile_bytes(config.key_block, config.columns(config.v_size)));
  at.output =
      take(config.staged_output ? config.consumers * tile::tile_bytes(64, config.v_size) : 0);
  at.work = take((kWorkStages + 1) * kWorkBytes);
  at.q_rings = take(config.consumers * config.q_stages * 16);
  at.k_ring = take(config.kv_stages * 16);
  at.v_ring = take(config.kv_stages * 16);
  at.work_ring = take(kWorkStages * 16);
  at.claim_barrier = take(8);
  at.ready_ring = take(config.all_float8() ? config.kv_stages * 16 : 0);
  at.cell_ring = take(cell_ring_bytes(config.mask, config.consumers));
  at.plan_barriers = take(config.planned() ? kWorkStages * 16 : 0);
  const bool intervals = config.mask == MaskForm::kIntervals;
  at.first_ranges = take(intervals ? kWorkStages * 64 * config.consumers * 8 : 0);
  return at;
}

}  // namespace treadle::attention
