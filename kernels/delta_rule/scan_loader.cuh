// The scan's warp that fills the stages, and stores the O that it finds in them.
#pragma once

#include "delta_rule/scan_shared.cuh"
#include "tile/row_window.cuh"

namespace treadle::delta_rule {

template <class Element, Config kConfig, Scan kScan>
struct ScanLoader {
  using Stage = ScanStage<Element, kConfig, kScan>;

  const ScanParameters& parameters;
  const ScanWork& work;

  __forceinline__ void run() const {
    constexpr int kStages = Stage::kAt.stages();
    constexpr bool kStores = kScan == Scan::kOutputs;
    typename Stage::Ring::Position at;
    const i32 turns = work.chunks + (kStores ? kStages : 0);
#pragma unroll 1
    for (i32 turn = 0; turn < turns; ++turn, at.advance()) {
      const Stage stage = {at.stage};
      const u32 full = Stage::ring().full(at);
      Stage::ring().wait_empty(at);
      if (tile::elect_one()) {
        if (kStores && turn >= kStages) store_output(stage, turn - kStages);
        if (turn < work.chunks) load_tiles(stage, turn, full);
      }
      if (turn < work.chunks) {
        copy_bytes<used_factor_bytes(kConfig), 32>(stage.address(Stage::kAt.factors),
                                                   parameters.factors + index(turn), lane());
        tile::mbarrier_arrive_after_copies(full);
      }
    }
    if (kStores && tile::elect_one()) tile::tma_store_wait_read<0>();
    tile::copy_commit();
    tile::copy_wait<0>();
  }

 private:
  [[nodiscard]] __forceinline__ i64 index(i32 turn) const {
    return work.index_at(turn, parameters.segments.value_heads);
  }
  [[nodiscard]] __forceinline__ Chunk chunk(i32 turn) const {
    return {work.sequence, parameters.segments.batch.updates, kChunk * work.chunk_at(turn)};
  }

  [[nodiscard]] __forceinline__ tile::RowBox box(const TileRows& rows, i32 head, i32 first,
                                                 i32 count) const {
    return tile::row_box(rows.window, work.sequence.batch * rows.batch + head * rows.head, first,
                         first + count);
  }
  [[nodiscard]] __forceinline__ tile::RowBox prepared_box(const TileRows& rows, i32 turn) const {
    return tile::row_box(rows.window, index(turn) * kChunk * rows.window.row_stride, 0, kChunk);
  }
  [[nodiscard]] __forceinline__ tile::RowBox update_box(const TileRows& rows, i32 head,
                                                        i32 turn) const {
    return box(rows, head, chunk(turn).first_update(), chunk(turn).steps());
  }
  [[nodiscard]] __forceinline__ tile::RowBox query_box(const TileRows& rows, i32 head,
                                                       i32 turn) const {
    return box(rows, head, chunk(turn).first_token(), chunk(turn).queries());
  }

  /// Columns past the last are loaded as zeros, which is the V of a transition's identity.
  template <class Copy>
  __forceinline__ void for_each_consumer(Stage stage, const tile::RowBox& rows, Copy copy) const {
#pragma unroll 1
    for (int consumer = 0; consumer < parameters.consumers; ++consumer) {
      const int at[5] = {work.first_column + 64 * consumer, 0, rows.row, rows.fine, rows.coarse};
      copy(at, stage.values(consumer).address);
    }
  }

  __forceinline__ void store_output(Stage stage, i32 turn) const {
    if (chunk(turn).queries() == 0) return;
    for_each_consumer(stage, query_box(parameters.output, work.head, turn),
                      [&](const int(&at)[5], u32 address) {
                        if (at[0] < kConfig.value_size) {
                          tile::tma_store(parameters.output.map, at, address);
                        }
                      });
    tile::tma_store_commit();
  }

  __forceinline__ void load_tiles(Stage stage, i32 turn, u32 full) const {
    const ScanParameters& p = parameters;
    const auto load = [&](auto to, const TileRows& rows, const tile::RowBox& from) {
      tile::for_each_panel(from, to, [&](const int(&at)[5], u32 address) {
        tile::tma_load(address, rows.map, at, full);
      });
    };
    tile::mbarrier_arrive_expecting(
        full, Stage::kAt.factors - (kScanConsumers - p.consumers) * Stage::Panel::kBytes);

    const i32 key_head = work.head / p.group;
    load(stage.erasers(), p.erasers,
         kConfig.channel_decay ? prepared_box(p.erasers, turn)
                               : update_box(p.erasers, key_head, turn));
    load(stage.keys(), p.keys, prepared_box(p.keys, turn));
    if constexpr (uses_queries(kScan)) {
      load(stage.queries(), p.queries,
           kConfig.channel_decay ? prepared_box(p.queries, turn)
                                 : query_box(p.queries, key_head, turn));
      load(stage.scores(), p.scores, prepared_box(p.scores, turn));
    }

    if constexpr (kScan == Scan::kOutputs) tile::tma_store_wait_read<0>();
    const tile::RowBox values = is_reverse(kScan)       ? query_box(p.values, work.head, turn)
                                : kConfig.channel_write ? prepared_box(p.values, turn)
                                                        : update_box(p.values, work.head, turn);
    for_each_consumer(stage, values, [&](const int(&at)[5], u32 address) {
      tile::tma_load(address, p.values.map, at, full);
    });
  }
};

}  // namespace treadle::delta_rule
