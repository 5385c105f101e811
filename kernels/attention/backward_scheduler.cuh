// The warp that picks a block's tiles, describes them to the other warps and loads what they hold.
#pragma once

#include "attention/backward_shared.cuh"
#include "attention/backward_work.cuh"
#include "tile/row_window.cuh"

namespace treadle::attention {

template <BackwardConfig kConfig>
class BackwardScheduler {
  using Shared = BackwardShared<kConfig>;
  using Next = NextTile<PassSequence>;

 public:
  static __forceinline__ void run(const BackwardParameters& parameters) {
    if (!parameters.is_beside) tile::wait_for_previous_grid();
    if constexpr (!kConfig.streams_statistics()) tile::allow_next_grid();
    schedule(parameters);
    // So this pass ends after the one beside it.
    if (tile::block_index() == 0) tile::wait_for_previous_grid();
  }

 private:
  static __forceinline__ void schedule(const BackwardParameters& parameters) {
    TileSource<kConfig.device_lengths, kConfig.cuts, kConfig.planned()> tiles;
    typename Shared::WorkRing::Position work_at;
    [[maybe_unused]] tile::RingPosition<kCellStages> cells_at;
    for (typename Shared::HeldRing::Position held_at;; work_at.advance(), held_at.advance()) {
      Shared::work_ring().sleep_until_empty(work_at);
      Next next = tiles.next(parameters.order, 1, Shared::claim_barrier());
      const int parts = kConfig.cuts ? count_parts(parameters, next) : 1;
      BackwardWork& work = Shared::work(work_at.stage);
      if constexpr (kConfig.planned()) {
        if (tile::elect_one()) describe_planned(parameters, next, work);
        tile::sync_warp();
        CellWalk<kConfig.block, kConfig.consumers, PlannedWork> walk({parameters, work});
        walk.start(Shared::work_ring().full(work_at), work.column_end, Shared::cell_ring(),
                   cells_at);
        if (next.finished) return;
        load_held(parameters, held_part_of(work), held_at);
        walk.finish(Shared::cell_ring(), cells_at);
      } else if (tile::elect_one()) {
        describe(parameters, next, parts, work);
        tile::mbarrier_arrive(Shared::work_ring().full(work_at));
        if (!next.finished) load_held(parameters, next, held_at);
      }
      tile::sync_warp();
      if (next.finished) return;
    }
  }

  /// Under a causal mask the last queries and the first keys cost most.
  static __forceinline__ int first_token(const BackwardParameters& parameters, const Next& next) {
    return (kConfig.by_keys ? next.rank : next.reverse_rank) * parameters.order.shape.tokens;
  }

  /// Returns how many parts the tile has. A turn beyond those loses its rows.
  static __forceinline__ int count_parts(const BackwardParameters& p, Next& next) {
    if (next.slot < 0) return 1;
    const int parts =
        p.order.cuts.parts_of(visible_columns(p.order, next.sequence, first_token(p, next)));
    if (p.order.cuts.parts.remainder(next.slot) < parts) return parts;
    next.sequence.rows = next.sequence.first_rows = next.sequence.second_rows = 0;
    return 1;
  }

  static __forceinline__ void describe(const BackwardParameters& p, const Next& next, int parts,
                                       BackwardWork& work) {
    constexpr bool kByKeys = kConfig.by_keys;
    const PassSequence& sequence = next.sequence;
    const Visibility visibility = Visibility::of(p.order.band, sequence.rows, sequence.columns);
    const int top = first_token(p, next);
    ColumnRange columns = visible_columns(p.order, sequence, top);
    // Such a start lets the bias be read, and its gradient be written, in runs of eight.
    if constexpr (kConfig.score.bias != Scalar::kNone) columns.begin &= ~7;
    if (parts > 1)
      columns = part_of(columns, p.order.cuts.parts.remainder(next.slot), parts, kConfig.block);
    work.column_begin = columns.begin;
    work.last_column = last_block(columns, kConfig.block);
    work.column_end = columns.end;
    work.finished = next.finished;
    work.visibility = visibility;
    work.first_token = top;
#pragma unroll
    for (int consumer = 0; consumer < kConfig.consumers; ++consumer) {
      const int tokens = 64 >> Shared::pack_shift(p);
      const int first = top + Shared::row_group(consumer) * tokens;
      // Keys past the length have no LSE of +inf to silence them, so they need the mask.
      const bool padded = kByKeys && first + tokens > sequence.rows;
      work.unmasked[consumer] =
          padded ? ColumnRange{} : visibility.all(p.order.band, first, tokens);
    }
    describe_places<kByKeys>(p, next, work);
    if constexpr (kConfig.cuts) work.is_part = parts > 1;
    if (parts > 1)
      work.part_row = next.slot * 64 * kConfig.row_groups() - (i64{top} << Shared::pack_shift(p));
  }

  /// The `Tile` of a CellWalk.
  struct PlannedWork {
    const BackwardParameters& p;
    const BackwardWork& work;

    [[nodiscard]] __forceinline__ int head() const {
      return p.mask.query_heads.divide(work.first_head);
    }
    [[nodiscard]] __forceinline__ CellRows cells() const {
      return p.mask.cells.of(work.batch, head(), work.planned.first_row);
    }
    [[nodiscard]] __forceinline__ DetailStart detail() const {
      return p.mask.detail.start(work.batch, head(), work.planned.first_query);
    }
    [[nodiscard]] __forceinline__ ColumnRange columns() const {
      return {work.column_begin, work.column_end};
    }
    [[nodiscard]] __forceinline__ ConsumerRows rows(int consumer) const {
      const int first =
          work.first_token + (64 * Shared::row_group(consumer) >> Shared::pack_shift(p));
      return {first < work.visibility.rows ? first : -1, work.unmasked[consumer]};
    }
  };

  /// Leaves what `load_held` needs in `work`, so that it need not outlive the walk in registers.
  static __forceinline__ void describe_planned(const BackwardParameters& p, const Next& next,
                                               BackwardWork& work) {
    work.planned.held_qk_start = next.sequence.held_qk_start;
    work.planned.held_v_start = next.sequence.held_v_start;
    work.planned.unit = next.unit;
    work.planned.rank = kConfig.by_keys ? next.rank : next.reverse_rank;
    describe(p, next, 1, work);
    work.planned.first_query = packed_start(p.mask.q_offsets, work.batch);
    work.planned.first_row =
        packed_start(kConfig.by_keys ? p.mask.kv_offsets : p.mask.q_offsets, work.batch);
  }

  static __forceinline__ Next held_part_of(const BackwardWork& work) {
    const auto& kept = work.planned;
    return {{.held_qk_start = kept.held_qk_start,
             .held_v_start = kept.held_v_start,
             .rows = work.visibility.rows},
            kept.unit,
            kept.rank,
            kept.rank};
  }

  /// Under a plan the whole warp waits in `load_held`, or the compiler takes the walk to diverge.
  static __forceinline__ bool sends() { return !kConfig.planned() || tile::elect_one(); }

  static __forceinline__ void load_held(const BackwardParameters& p, const Next& next,
                                        typename Shared::HeldRing::Position at) {
    const int head = next.unit * p.unit_heads;
    const i64 qk_start =
        next.sequence.held_qk_start + head_offset(p.held_qk, kConfig.by_keys, head, p.heads_per_k);
    const i64 v_start =
        next.sequence.held_v_start + head_offset(p.held_v, kConfig.by_keys, head, p.heads_per_v);
    const auto for_each_box = [&](int consumer, auto copy) {
      const int first =
          first_token(p, next) + (64 * Shared::row_group(consumer) >> Shared::pack_shift(p));
      if (!kConfig.split_roles || consumer == 0) {
        tile::for_each_panel(tile::row_box(p.held_qk.window, qk_start, first, next.sequence.rows),
                             Shared::held_qk(consumer, at.stage),
                             [&](const auto& box, u32 to) { copy(p.held_qk_map, box, to); });
      }
      if (!kConfig.split_roles || consumer == 1) {
        tile::for_each_panel(tile::row_box(p.held_v.window, v_start, first, next.sequence.rows),
                             Shared::held_v(consumer, at.stage),
                             [&](const auto& box, u32 to) { copy(p.held_v_map, box, to); });
      }
    };
    // A single stage frees up only a step before it is needed: too late for a trip to DRAM.
    if constexpr (kConfig.held_stages == 1 && !kConfig.held_in_registers) {
#pragma unroll 1
      for (int consumer = 0; consumer < kConfig.consumers; ++consumer) {
        if (!sends()) continue;
        for_each_box(consumer, [](const tile::TensorMap& map, const auto& box, u32 /*to*/) {
          tile::tma_prefetch(map, box);
        });
      }
    }
#pragma unroll 1
    for (int consumer = 0; consumer < kConfig.consumers; ++consumer) {
      const u32 full = Shared::held_ring(consumer).full(at);
      Shared::held_ring(consumer).sleep_until_empty(at);
      const int own_bytes = consumer == 0 ? Shared::HeldQk::kBytes : Shared::HeldV::kBytes;
      if (sends()) {
        tile::mbarrier_arrive_expecting(full,
                                        kConfig.split_roles ? own_bytes : kConfig.held_bytes());
        for_each_box(consumer, [full](const tile::TensorMap& map, const auto& box, u32 to) {
          tile::tma_load(to, map, box, full);
        });
      }
      if constexpr (kConfig.planned()) tile::sync_warp();
    }
  }
};

}  // namespace treadle::attention
