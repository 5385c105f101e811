// The warp that picks a block's work, describes it to the other warps, and loads the queries that
// rest in shared memory.
#pragma once

#include "attention/decode_partial.cuh"
#include "attention/decode_pieces.cuh"
#include "attention/decode_prefetch.cuh"
#include "attention/tile_source.cuh"
#include "attention_wide/forward_shared.cuh"

namespace treadle::attention {

/// Sends `count` panels of a tile's queries, from panel `first`. `full` must expect their bytes.
__forceinline__ void send_queries(const tile::TensorMap& map, const tile::RowWindow& window,
                                  i64 start, const WideWork& work, int first, int count, u32 to,
                                  u32 full) {
  const tile::RowBox box = tile::row_box(window, start, work.first_token, work.visibility.rows);
#pragma unroll 1
  for (int panel = 0; panel < count; ++panel) {
    const int at[5] = {(first + panel) * tile::kPanelColumns, 0, box.row, box.fine, box.coarse};
    tile::tma_load(to + panel * kWidePanelBytes, map, at, full);
  }
}

__forceinline__ int query_bytes(const WideParameters& parameters, int panels) {
  return panels * parameters.tokens * parameters.group.value * tile::kPanelRowBytes;
}

template <WideConfig kConfig>
class WideScheduler {
  using Shared = WideShared<kConfig>;

 public:
  __forceinline__ explicit WideScheduler(const WideParameters& parameters)
      : parameters_(parameters) {}

  __forceinline__ void run() {
    if constexpr (kConfig.walk == Walk::kPieces) {
      walk_pieces();
    } else if constexpr (kConfig.walk == Walk::kInTurn) {
      walk_in_turn();
    } else {
      walk_tiles();
    }
    publish([](WideWork& work) { work.blocks = 0; });
  }

 private:
  __forceinline__ void walk_tiles() {
    const TileOrder<Sequence>& order = parameters_.order;
    const int shift = Shared::cluster(parameters_) - 1;
    const u32 own = tile::block_index() >> shift;
    const u32 clusters = tile::block_count() >> shift;
    int entry = 0;
    for (u32 round = 0;; ++round) {
      if constexpr (kConfig.walk == Walk::kFixed) {
        const TilePlace place = order.fixed.place(round, own, clusters);
        if (place.unit < 0) return;
        publish_tile(NextTile<Sequence>::dense(order, place));
      } else {
        const u32 index = round == 0 ? own : clusters + claim((round - 1) % 2);
        find_entry(order.table, index, entry);
        const NextTile<Sequence> next = NextTile<Sequence>::listed(order, entry, index);
        if (next.finished) return;
        publish_tile(next);
      }
    }
  }

  __forceinline__ void publish_tile(const NextTile<Sequence>& next) {
    publish([&](WideWork& work) {
      const TileOrder<Sequence>& order = parameters_.order;
      const Sequence& sequence = next.sequence;
      const i32 first = next.reverse_rank * order.shape.tokens;
      // The blocks of a cluster visit the same keys.
      ColumnRange keys = Visibility::of(order.band, sequence.q_length, sequence.kv_length)
                             .any(order.band, first, order.shape.tokens);
      keys.begin -= parameters_.key_step.remainder(keys.begin);
      describe(work, sequence, next.unit * parameters_.group.value,
               first + Shared::cluster_rank(parameters_) * parameters_.tokens, keys);
    });
    move_on();
  }

  /// A cluster's first block claims for both, once both loaders near the end of their tile.
  [[nodiscard]] __forceinline__ u32 claim(u32 parity) const {
    i32 index = 0;
    if (Shared::cluster_rank(parameters_) == 0) {
      tile::mbarrier_sleep(Shared::claim_wanted(), parity);
      if (tile::lane_index() == 0) {
        index = tile::atomic_add(parameters_.order.table.claimed_tiles, 1);
        if (Shared::cluster(parameters_) > 1) {
          const i32 words[4] = {index};
          tile::send_to(1, Shared::claim(), words, Shared::claim_arrived());
        }
      }
    } else {
      tile::mbarrier_sleep(Shared::claim_arrived(), parity);
      index = tile::shared_object<i32>(Shared::claim());
    }
    return tile::shuffle(index, 0);
  }

  __forceinline__ void walk_pieces() {
    PieceSource<kConfig.pieces.search>(parameters_.pieces)
        .for_each([&](const Piece& piece, auto parts) {
          publish([&](WideWork& work) {
            describe(work, piece.sequence, piece.rows.first_head,
                     parameters_.group.divide(piece.rows.first), piece.keys);
            // The merge kernel writes the rows that have no query.
            work.output_end = tile::lesser(work.output_end, piece.sequence.q_length);
            work.lse_end = tile::lesser(work.lse_end, piece.sequence.q_length);
            const Parts own = parts();
            if (own.count == 1) return;
            work.partial_rows = piece.rows.count;
            work.partials = partial_slot(parameters_.pieces, own.slot(own.index));
          });
          move_on();
        });
  }

  __forceinline__ void walk_in_turn() {
    const tile::Divisor& units = parameters_.pieces.shares.lanes;
    i32 index = tile::block_index();
    for (u32 parity = 0; units.divide(index) < parameters_.pieces.layout.batch; parity ^= 1) {
      publish([&](WideWork& work) {
        const Sequence token =
            decode_sequence<kConfig.pieces.search>(parameters_.pieces, units.divide(index));
        describe(work, token, units.remainder(index) * parameters_.group.value, 0,
                 {0, token.kv_length});
      });
      move_on();
      if (Shared::claims(parameters_)) index = static_cast<i32>(claim(parity));
      index += tile::block_count();
    }
  }

  __forceinline__ void describe(WideWork& work, const Sequence& sequence, i32 head, i32 first_token,
                                const ColumnRange& keys) const {
    const WideParameters& p = parameters_;
    const Visibility visibility =
        Visibility::of(p.order.band, sequence.q_length, sequence.kv_length);
    work.blocks = tile::greater(keys.end - keys.begin - 1, 0) / kWideRows + 1;
    work.keys = keys;
    work.unmasked = visibility.all(p.order.band, first_token, p.tokens);
    work.visibility = visibility;
    work.batch = sequence.batch;
    work.first_head = head;
    work.first_token = first_token;
    work.kv_first = sequence.kv_first;
    work.output_end = tile::lesser(sequence.output_rows, first_token + p.tokens);
    work.lse_end = tile::lesser(sequence.lse_rows, first_token + p.tokens);
    work.partial_rows = 0;
    work.q_start = (kConfig.qv_apart ? p.qv_layout.start(sequence.batch) : sequence.q_start) +
                   head * p.q.head_stride;
    if constexpr (kConfig.has_tail()) {
      work.q_tail_start = sequence.q_start + head * p.q_tail.head_stride;
    }
    work.k_start = sequence.k_start + p.heads_per_k.divide(head) * p.k.head_stride;
    work.v_start = sequence.v_start + p.heads_per_v.divide(head) * p.v.head_stride;
    work.output_start = sequence.output_start + head * p.output.head_stride;
    work.lse_start = sequence.lse_start + head * p.lse.head_stride;
  }

  template <class Fill>
  __forceinline__ void publish(Fill fill) const {
    WideWork& work = Shared::work(work_at_.stage);
    if (tile::elect_one()) {
      fill(work);
      tile::mbarrier_arrive(Shared::work_ring().full(work_at_));
    }
    tile::sync_warp();
  }

  /// The wait comes before the next work is found, which would not fit the registers beside it.
  __forceinline__ void move_on() {
    if constexpr (kConfig.loader != Loader::kBlocks) prefetch_table(Shared::work(work_at_.stage));
    load_resting_queries(Shared::work(work_at_.stage));
    work_at_.advance();
    Shared::work_ring().sleep_until_empty(work_at_);
  }

  /// The loader reads V's page table only a block ahead.
  __forceinline__ void prefetch_table(const WideWork& work) const {
    const CacheRows& cache = parameters_.v_cache;
    if (!cache.paged()) return;
    constexpr int kLineEntries = 16;
    const int last = cache.page_size.divide(work.kv_first + work.keys.end);
#pragma unroll 1
    for (int page = cache.page_size.divide(work.kv_first + work.keys.begin) +
                    kLineEntries * tile::lane_index();
         page < last; page += 32 * kLineEntries) {
      prefetch_entry(cache.table,
                     work.batch * cache.table_batch_stride + page * cache.table.stride);
    }
  }

  __forceinline__ void load_resting_queries(const WideWork& work) {
    if constexpr (Shared::kHasRestingQueries) {
      const WideParameters& p = parameters_;
      constexpr int kResting = kConfig.resting_panels();
      if (tile::elect_one()) {
        // Their place frees up only when they are needed: too late for a trip to DRAM.
        prefetch_queries(p.q_map, p.q.window, work.q_start, work, kConfig.depth_panels());
        if constexpr (kConfig.has_tail()) {
          prefetch_queries(p.q_tail_map, p.q_tail.window, work.q_tail_start, work, 1);
        }
        const u32 full = Shared::query_ring().full(query_at_);
        Shared::query_ring().sleep_until_empty(query_at_);
        tile::mbarrier_arrive_expecting(full, query_bytes(p, kResting + kConfig.has_tail()));
        if constexpr (kConfig.has_tail()) {
          send_queries(p.q_tail_map, p.q_tail.window, work.q_tail_start, work, 0, 1,
                       Shared::resting_queries().panel(kResting), full);
        }
        send_queries(p.q_map, p.q.window, work.q_start, work, kConfig.held_panels, kResting,
                     Shared::resting_queries().address, full);
      }
      tile::sync_warp();
      query_at_.advance();
    }
  }

  static __forceinline__ void prefetch_queries(const tile::TensorMap& map,
                                               const tile::RowWindow& window, i64 start,
                                               const WideWork& work, int panels) {
    const tile::RowBox box = tile::row_box(window, start, work.first_token, work.visibility.rows);
#pragma unroll 1
    for (int panel = 0; panel < panels; ++panel) {
      tile::tma_prefetch(map, {panel * tile::kPanelColumns, 0, box.row, box.fine, box.coarse});
    }
  }

  const WideParameters& parameters_;
  typename Shared::WorkRing::Position work_at_;
  tile::RingPosition<1> query_at_;
};

}  // namespace treadle::attention
