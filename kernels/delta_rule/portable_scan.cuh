// The scan of scan.cuh for any GPU, by cp.async and mma.sync. A block has four or eight warps, each
// with 16 value columns of the state (scan_state.cuh). All of them fill one ring of slots
// (portable_scan_slots.cuh), and the block syncs once for each slot. O goes out from registers.
//
// Registers: up to 255. Shared memory: at most 90 KB, whatever the head sizes.
#pragma once

#include "delta_rule/portable_scan_slots.cuh"
#include "delta_rule/scan_state.cuh"

namespace treadle::delta_rule {

template <class Element, Config kConfig, Scan kScan>
class PortableScan {
 public:
  __forceinline__ PortableScan(const PortableScanParameters& parameters, const ScanWork& work)
      : slots_(parameters, work), state_(parameters, work, tile::warp_index()) {}

  __forceinline__ void run() {
    state_.read();
#pragma unroll 1
    for (i32 turn = 0; turn < state_.work.chunks; ++turn) {
      if constexpr (is_reverse(kScan)) {
        step_back(turn);
      } else {
        step(turn);
      }
    }
    state_.write();
  }

 private:
  using enum ScanTile;
  using Slots = ScanSlots<Element, kConfig, kScan>;
  using Tile = typename Slots::Tile;
  using State = ScanState<Element, kConfig, kScan, PortableScanParameters>;
  using Pack = typename State::Pack;
  using Sums = typename State::Sums;
  using Operand = typename State::Operand;

  __forceinline__ void step(i32 turn) {
    constexpr bool kOutputs = kScan == Scan::kOutputs;
    Sums erased = {};
    Sums output = {};
    for_channels([&](auto part) {
      multiply_state<kErasers>(erased, part, turn);
      if constexpr (kOutputs) multiply_state<kQueries>(output, part, turn);
    });

    Operand residuals = take_values(turn);
    state_.find_residuals(residuals, erased, slots_.factors(), turn);
    if constexpr (kOutputs) state_.scale_reads(output, slots_.factors());
    state_.decay(slots_.factors());

    if constexpr (kOutputs) {
      const Tile scores = slots_.template take<kScores>(turn);
#pragma unroll
      for (int block = 0; block < kChunkBlocks; ++block) {
        add_over_columns(output, block_of(residuals, block), scores, block);
      }
      write_output(output, turn);
    }
    for_channels([&](auto part) { add_to_state<kKeys>(residuals, part, turn); });
  }

  __forceinline__ void step_back(i32 turn) {
    Sums residuals = {};
    for_channels([&](auto part) { multiply_state<kKeys>(residuals, part, turn); });
    Operand given = take_values(turn);
    add_over_rows<kChunk>(&block_of(residuals, 0), given, slots_.template take<kScores>(turn));
    state_.decay(slots_.factors());
    Operand erased = state_.scale_gradients(residuals, given, slots_.factors(), turn);
    for_channels([&](auto part) {
      add_to_state<kErasers>(erased, part, turn);
      add_to_state<kQueries>(given, part, turn);
    });
  }

  /// sums += left * transpose(one block of the tile's columns).
  static __forceinline__ void add_over_columns(Sums& sums, const Pack& left, Tile tile, int block) {
#pragma unroll
    for (int rows = 0; rows < kChunkBlocks; ++rows) {
      Block& sum = block_of(sums, rows);
      sum = product(left, Pack::load(tile_address(tile, rows, block), Side::kRight), sum);
    }
  }

  /// sums += left * tile.
  template <int kColumns>
  static __forceinline__ void add_over_rows(Block* sums, Operand& left, Tile tile) {
#pragma unroll
    for (int rows = 0; rows < kChunkBlocks; ++rows) {
#pragma unroll
      for (int block = 0; block < kColumns / kBlock; ++block) {
        const Pack right = Pack::load_transposed(tile_address(tile, rows, block), Side::kRight);
        sums[block] = product(block_of(left, rows), right, sums[block]);
      }
    }
  }

  template <int kFirstChannel>
  struct Channels {
    static constexpr int kFirst = kFirstChannel;
    static constexpr int kCount = tile::lesser(kConfig.key_size - kFirst, kSlotColumns);
  };

  /// Calls `use` with the channels of each slot that a tile takes.
  template <class Use>
  static __forceinline__ void for_channels(Use use) {
    static_assert(kMostKeySize <= 2 * kSlotColumns);
    use(Channels<0>{});
    if constexpr (kConfig.key_size > kSlotColumns) use(Channels<kSlotColumns>{});
  }

  template <ScanTile kTile, class Part>
  __forceinline__ void multiply_state(Sums& sums, Part /*channels*/, i32 turn) {
    const Tile tile = slots_.template take<kTile, Part::kFirst>(turn);
#pragma unroll
    for (int block = 0; block < Part::kCount / kBlock; ++block) {
      add_over_columns(sums, state_.operand(Part::kFirst / kBlock + block, turn), tile, block);
    }
  }

  template <ScanTile kTile, class Part>
  __forceinline__ void add_to_state(Operand& left, Part /*channels*/, i32 turn) {
    add_over_rows<Part::kCount>(&block_of(state_.sums, Part::kFirst / kBlock), left,
                                slots_.template take<kTile, Part::kFirst>(turn));
  }

  /// Columns past the last are zeros, which is the V of a transition's identity.
  [[nodiscard]] __forceinline__ Operand take_values(i32 turn) {
    const Tile tile = slots_.template take<kValues>(turn);
    Operand values = {};
    if (!state_.has_values()) return values;
#pragma unroll
    for (int block = 0; block < kChunkBlocks; ++block) {
      block_of(values, block) = Pack::load_transposed(tile_address(tile, block, state_.warp));
    }
    return values;
  }

  __forceinline__ void write_output(Sums& output, i32 turn) const {
    const Chunk chunk = slots_.chunk(turn);
    const i32 count = state_.has_values() ? chunk.queries() : 0;
    const auto rows =
        Rows<Element>::of(state_.parameters.output, at_tokens(chunk, state_.work.head));
#pragma unroll
    for (int block = 0; block < kChunkBlocks; ++block) {
      rows.write(OwnRows::of(block, [&](int place) { return place < count ? place : -1; }),
                 state_.value_block(), Pack::of(block_of(output, block)).transposed());
    }
  }

  Slots slots_;
  State state_;
};

template <class Element, Config kConfig, Scan kScan>
__forceinline__ void portable_scan(const PortableScanParameters& parameters) {
  const ScanWork work = ScanWork::of(parameters, is_reverse(kScan));
  if (work.exists) PortableScan<Element, kConfig, kScan>(parameters, work).run();
}

}  // namespace treadle::delta_rule
