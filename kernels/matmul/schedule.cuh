// The tiles of one block, in order. Every role walks through them.
//
// Without groups they cost the same, and each block counts its own. With groups, one thread of the
// cluster claims them from a counter, and passes a ticket for each through shared memory.
#pragma once

#include "matmul/tiles.cuh"
#include "tile/pipeline.cuh"
#include "tile/tile.cuh"

namespace treadle::matmul {

/// A run of the table, and which of its tiles is meant. The last ticket has a negative `batch`.
struct alignas(16) Ticket {
  i32 batch, begin, end, index;
};

template <Config kConfig>
class Tickets {
  using Ring = tile::Ring<kConfig.tickets()>;

 public:
  /// The first block's ring counts the readers of both.
  static __forceinline__ void initialise() {
    const int readers = 1 + (kConfig.has_copiers() ? kCopiers / 32 : 0) + 4 * kConfig.consumers;
    ring().initialise(readers * kConfig.cluster());
  }

  __forceinline__ void hand_out(const Parameters& p) {
    const i32 runs = p.groups->count;
    const i32 clusters = tile::block_count() / kConfig.cluster();
    i32 index = tile::block_index() / kConfig.cluster();
    while (send(ticket_for(p, runs, index))) {
      ring().sleep_until_empty(at_);
      index = clusters + tile::atomic_add(&p.groups->claimed_tiles, 1);
    }
    if constexpr (kConfig.cluster() > 1) ring().drain(at_);
  }

  /// For a whole warp, or else for one thread.
  template <bool kIsWarp>
  [[nodiscard]] __forceinline__ Ticket read() const {
    ring().wait_full(at_);
    const Ticket own = tile::shared_object<Ticket>(address());
    if constexpr (!kIsWarp) return own;
    // So that the compiler knows that the lanes agree.
    return {tile::shuffle(own.batch, 0), tile::shuffle(own.begin, 0), tile::shuffle(own.end, 0),
            tile::shuffle(own.index, 0)};
  }

  template <bool kIsWarp>
  __forceinline__ void release() {
    if (!kIsWarp || tile::thread_index() % 32 == 0) {
      if constexpr (kConfig.cluster() == 1) {
        tile::mbarrier_arrive(ring().empty(at_));
      } else {
        tile::mbarrier_arrive_at(ring().empty(at_), 0);
      }
    }
    at_.advance();
  }

 private:
  static __forceinline__ Ring ring() {
    return {tile::shared_address(tile::shared_memory()) + kConfig.tickets_at()};
  }
  [[nodiscard]] __forceinline__ u32 address() const {
    return ring().address + Ring::kBytes + at_.stage * sizeof(Ticket);
  }

  static __forceinline__ Ticket ticket_for(const Parameters& p, i32 runs, i32 index) {
    const TileOrder& order = p.order;
    i32 run = order.per_matrix.divide(index);
    i32 within = order.per_matrix.remainder(index);
    if (run >= runs) return {-1};
    if constexpr (kConfig.grouping == Grouping::kRows) {
      const i32 first = order.per_band.divide(index) * order.band_rows.value;
      const u32 band_rows = tile::lesser(runs - first, order.band_rows.value);
      const u32 in_band = order.per_band.remainder(index);
      run = first + static_cast<i32>(in_band % band_rows);
      within = static_cast<i32>(in_band / band_rows);
    }
    const GroupRun found = p.groups->runs()[run];
    return {found.batch, found.begin, found.end, within};
  }

  __forceinline__ bool send(const Ticket& ticket) {
    if constexpr (kConfig.cluster() == 1) {
      tile::shared_object<Ticket>(address()) = ticket;
      tile::mbarrier_arrive(ring().full(at_));
    } else {
      const i32 words[4] = {ticket.batch, ticket.begin, ticket.end, ticket.index};
      for (int rank = 0; rank < 2; ++rank) tile::send_to(rank, address(), words, ring().full(at_));
    }
    at_.advance();
    return ticket.batch >= 0;
  }

  typename Ring::Position at_;
};

template <Config kConfig>
__forceinline__ Tile<1> tile_of(const Parameters& p, const Ticket& ticket) {
  Tile<1> found;
  if constexpr (kConfig.grouping == Grouping::kDepth) {
    found = tile_in_matrix<kConfig, 1>(p, ticket.index);
    found.depth_begin = ticket.begin;
    found.depth_end = ticket.end;
  } else if constexpr (kConfig.swapped) {
    found = tile_at<kConfig, 1>(p, ticket.index * kConfig.cluster_rows(), ticket.begin);
    found.column_end = ticket.end;
  } else {
    found = tile_at<kConfig, 1>(p, ticket.begin, ticket.index * kConfig.cluster_columns());
    found.row_end = ticket.end;
  }
  found.batch[0] = ticket.batch;
  return found;
}

template <Config kConfig, int kBatchDims, bool kIsWarp = true, class Visit>
__forceinline__ void for_each_tile(const Parameters& p, Visit visit) {
  if constexpr (kConfig.is_joined) {
    auto own = numbered_tile<kConfig, kBatchDims>(p, p.parts.divide(tile::block_index()));
    own.take_part(p, p.parts.remainder(tile::block_index()));
    visit(own);
  } else if constexpr (kConfig.grouping == Grouping::kNone) {
    constexpr u32 kCluster = kConfig.cluster();
#pragma unroll 1
    for (u32 index = tile::block_index() / kCluster; index < static_cast<u32>(p.order.count);
         index += tile::block_count() / kCluster) {
      visit(numbered_tile<kConfig, kBatchDims>(p, static_cast<i32>(index)));
    }
  } else {
    Tickets<kConfig> tickets;
#pragma unroll 1
    for (Ticket next; (next = tickets.template read<kIsWarp>()).batch >= 0;) {
      visit(tile_of<kConfig>(p, next));
      tickets.template release<kIsWarp>();
    }
    tickets.template release<kIsWarp>();
  }
}

}  // namespace treadle::matmul
