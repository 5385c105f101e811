// The portable scan's ring of slots. Tiles pass through it in the order in which a step uses them,
// so a block needs no room for a whole chunk, and the rest of the ring is always being filled.
#pragma once

#include "delta_rule/scan_work.cuh"

namespace treadle::delta_rule {

enum class ScanTile { kErasers, kQueries, kValues, kScores, kKeys };

/// What fills each slot in one turn. Keys wider than a slot take two.
struct ScanOrder {
  struct Part {
    ScanTile tile;
    int first_column, columns;
  };
  Part parts[8];
  int count;

  static constexpr ScanOrder of(const Config& config, Scan scan) {
    using enum ScanTile;
    ScanOrder order = {};
    const auto add = [&](ScanTile tile, int columns, int first = 0) {
      if (!uses_queries(scan) && (tile == kQueries || tile == kScores)) return;
      order.parts[order.count++] = {tile, first, tile::lesser(columns - first, kSlotColumns)};
    };
    const auto add_channels = [&](bool are_keys) {
      for (int first = 0; first < config.key_size; first += kSlotColumns) {
        add(are_keys ? kKeys : kErasers, config.key_size, first);
        if (!are_keys) add(kQueries, config.key_size, first);
      }
    };
    add_channels(is_reverse(scan));
    add(kValues, config.value_size);
    add(kScores, kChunk);
    add_channels(!is_reverse(scan));
    return order;
  }

  [[nodiscard]] constexpr int place_of(ScanTile tile, int first_column) const {
    int place = 0;
    while (parts[place].tile != tile || parts[place].first_column != first_column) ++place;
    return place;
  }
};

template <class Element, Config kConfig, Scan kScan>
class ScanSlots {
 public:
  using Tile = tile::SharedTile<Element, kChunk, kSlotColumns>;

  __forceinline__ ScanSlots(const PortableScanParameters& parameters, const ScanWork& work)
      : parameters_(parameters), work_(work) {
    start_first<0>();
  }

  /// The whole block takes each part in order, and so gives up the one before.
  template <ScanTile kTile, int kFirstColumn = 0>
  __forceinline__ Tile take(i32 turn) {
    tile::copy_wait<kScanSlots - 2>();
    tile::sync_block();
    start<kOrder.place_of(kTile, kFirstColumn) + kScanSlots - 1>(turn, taken_);
    taken_ = taken_ + kAt.slot_bytes == kAt.bytes() ? 0 : taken_ + kAt.slot_bytes;
    return {shared_at(taken_)};
  }

  /// They come with V, or in reverse with P'.
  [[nodiscard]] __forceinline__ const ScanFactors& factors() const {
    return *shared_pointer<ScanFactors>(taken_ + kAt.factors);
  }

  [[nodiscard]] __forceinline__ Chunk chunk(i32 turn) const {
    return {work_.sequence, parameters_.segments.batch.updates, kChunk * work_.chunk_at(turn)};
  }

 private:
  static constexpr ScanOrder kOrder = ScanOrder::of(kConfig, kScan);
  static constexpr SlotLayout kAt = slot_layout(kConfig);

  /// The rows past `count` are zeros.
  struct Source {
    Rows<Element> rows;
    i32 count;
  };

  template <int kSlot>
  __forceinline__ void start_first() const {
    start<kSlot>(0, kSlot * kAt.slot_bytes);
    if constexpr (kSlot + 2 < kScanSlots) start_first<kSlot + 1>();
  }

  /// `kPlace` counts from the first part of `turn`, and may lie in a later one.
  template <int kPlace>
  __forceinline__ void start(i32 turn, int slot) const {
    constexpr ScanOrder::Part kPart = kOrder.parts[kPlace % kOrder.count];
    turn += kPlace / kOrder.count;
    if (turn < work_.chunks) {
      if constexpr (kPart.tile == ScanTile::kValues) {
        const int columns = tile::lesser(kConfig.value_size - work_.first_column,
                                         tile::kPanelColumns * parameters_.consumers);
        copy<kPart.columns>(slot, source<kPart.tile>(turn), work_.first_column, columns);
      } else {
        copy<kPart.columns>(slot, source<kPart.tile>(turn), kPart.first_column, kPart.columns);
      }
      if constexpr (kPart.tile == (is_reverse(kScan) ? ScanTile::kScores : ScanTile::kValues)) {
        static_assert(used_factor_bytes(kConfig) < 16 * 128, "one copy for each thread");
        copy_bytes<used_factor_bytes(kConfig), 128>(
            shared_at(slot + kAt.factors), parameters_.factors + index(turn), tile::thread_index());
      }
    }
    tile::copy_commit();
  }

  [[nodiscard]] __forceinline__ i64 index(i32 turn) const {
    return work_.index_at(turn, parameters_.segments.value_heads);
  }

  template <ScanTile kTile>
  [[nodiscard]] __forceinline__ Source source(i32 turn) const {
    using enum ScanTile;
    const PortableScanParameters& p = parameters_;
    const Chunk at = chunk(turn);
    const auto prepared = [&](const Strided& tiles, int columns) {
      return Source{Rows<Element>::of(tiles.data, index(turn), columns), kChunk};
    };
    const auto updates = [&](const Strided& tensor, i32 head) {
      return Source{Rows<Element>::of(tensor, at_updates(at, head)), at.steps()};
    };
    const auto queries = [&](const Strided& tensor, i32 head) {
      return Source{Rows<Element>::of(tensor, at_tokens(at, head)), at.queries()};
    };
    constexpr int kKeySize = kConfig.key_size;
    if (kTile == kKeys) return prepared(p.keys, kKeySize);
    if (kTile == kScores) return prepared(p.scores, kChunk);
    if (kTile == kValues) {
      if (is_reverse(kScan)) return queries(p.values, work_.head);
      return kConfig.channel_write ? prepared(p.values, kConfig.value_size)
                                   : updates(p.values, work_.head);
    }
    if (kConfig.channel_decay) return prepared(kTile == kErasers ? p.erasers : p.queries, kKeySize);
    return kTile == kErasers ? updates(p.erasers, key_head_) : queries(p.queries, key_head_);
  }

  /// Eight threads take a row. A block of four warps has twice as many rows for each.
  template <int kMostColumns>
  __forceinline__ void copy(int slot, const Source& from, int first_column, int columns) const {
    const int row = static_cast<int>(static_cast<u32>(tile::thread_index()) / 8 % 32);
    const int column = lane() % 8 * 8;
    const u32 to = shared_at(slot) + Tile{0}.chunk(row, column);
    const Element* const first = from.rows.at(row, column) + first_column;
    const auto copy_row = [&](int below) {
      const Element* const source = first + below * from.rows.stride;
#pragma unroll
      for (int panel = 0; panel * tile::kPanelColumns < kMostColumns; ++panel) {
        const int further = panel * tile::kPanelColumns;
        if (further + column >= columns) continue;
        tile::copy_async_or_zeros(to + below * tile::kPanelRowBytes + panel * Tile::kPanelBytes,
                                  source + further, row + below < from.count);
      }
    };
    copy_row(0);
    copy_row(32);
    if (parameters_.consumers == kScanConsumers) return;
    copy_row(16);
    copy_row(48);
  }

  const PortableScanParameters& parameters_;
  const ScanWork& work_;
  i32 key_head_ = work_.head / parameters_.group;
  /// The offset of the slot that was taken last.
  int taken_ = kAt.bytes() - kAt.slot_bytes;
};

}  // namespace treadle::delta_rule
