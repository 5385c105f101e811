// What is compiled into the chunked delta-rule kernels, and the shared memory that follows from it.
#pragma once

#include "delta_rule/batch.h"
#include "tile/tile_layout.h"

namespace treadle::delta_rule {

inline constexpr int kMostKeySize = 256;
/// A wider state leaves no registers for a whole copy of it.
inline constexpr int kWideKeys = 128;
/// On Hopper.
inline constexpr int kMostSharedBytes = 227 * 1024;

/// The side of a block, and how many of them a chunk's steps make.
inline constexpr int kBlock = 16;
inline constexpr int kChunkBlocks = kChunk / kBlock;
inline constexpr int kTriangleBlocks = kChunkBlocks * (kChunkBlocks + 1) / 2;
inline constexpr int kPackedBytes = 2 * kBlock * kBlock;
inline constexpr int kPackedWords = kPackedBytes / 4;

constexpr int triangle_index(int row, int column) { return row * (row + 1) / 2 + column; }

enum class Type : i32 { kFloat32, kBFloat16, kFloat16 };

struct Config {
  int key_size;
  int value_size;
  /// Which gates are per channel. The erase gate is so only if the decay is.
  bool channel_decay = false;
  bool channel_erase = false;
  bool channel_write = false;
  /// Of those gates. A gate per head has its type at run time.
  Type decay_type = Type::kFloat32;
  Type erase_type = Type::kFloat32;
  Type write_type = Type::kFloat32;
  /// For the engine sm80, which has none of Hopper's instructions.
  bool is_portable = false;
  /// Whether U and dR stay in the workspace while their gradients are taken, for want of room.
  bool leaves_residuals = false;

  [[nodiscard]] constexpr int key_blocks() const { return key_size / kBlock; }
  [[nodiscard]] constexpr int value_blocks() const { return value_size / kBlock; }
  /// A transition has the columns of V, and from here those of an identity.
  [[nodiscard]] constexpr int identity_column() const { return tile::round_up(value_size, 64); }
  [[nodiscard]] constexpr int transition_columns() const { return identity_column() + key_size; }
  /// Those for dt_bias, and then one for a_log.
  [[nodiscard]] constexpr int gate_sums() const { return (channel_decay ? key_size : 1) + 1; }
};

/// The channels that a thread takes at once, where it cannot take all.
constexpr int part_of_keys(int key_size) {
  return key_size <= kWideKeys ? key_size : tile::lesser(key_size & -key_size, 64);
}

/// Of the kernels that give each block of steps a warp.
inline constexpr int kChunkThreads = 32 * kChunkBlocks;
inline constexpr int kStepFactorBytes = 8 * 4 * kChunk;

/// Offsets in bytes.
struct PrepareLayout {
  int q, k, erase_scores, query_scores, factors, exchanges, bytes;
};

inline constexpr int kPrepareExchangeBytes = kChunkBlocks * (2 * kPackedBytes + 4 * kBlock);

constexpr PrepareLayout prepare_layout(const Config& config) {
  PrepareLayout at = {};
  const auto take = [&at](int bytes) { return (at.bytes += bytes) - bytes; };
  at.q = take(tile::tile_bytes(kChunk, config.key_size));
  at.k = take(tile::tile_bytes(kChunk, config.key_size));
  at.erase_scores = take(kTriangleBlocks * 2 * kPackedBytes);
  at.query_scores = take(kTriangleBlocks * 2 * kPackedBytes);
  at.factors = take(kStepFactorBytes);
  at.exchanges = take(config.channel_decay ? 2 * kPrepareExchangeBytes : 0);
  return at;
}

enum class Scan {
  /// Forward, writing O.
  kOutputs,
  /// Forward or in reverse, writing `Saved`.
  kSaves,
  kReverseSaves,
  /// Forward or in reverse, writing only the state at the end.
  kState,
  kReverseState,
};

constexpr bool is_reverse(Scan scan) {
  return scan == Scan::kReverseSaves || scan == Scan::kReverseState;
}
constexpr bool saves(Scan scan) { return scan == Scan::kSaves || scan == Scan::kReverseSaves; }
constexpr bool uses_queries(Scan scan) { return scan == Scan::kOutputs || is_reverse(scan); }

inline constexpr int kScanConsumers = 2;
inline constexpr int kScanThreads = 128 * (kScanConsumers + 1);
inline constexpr int kScanFactorBytes = 2048;

/// Offsets within a stage. The ring's barriers follow the last stage.
struct ScanLayout {
  int erasers, keys, values, queries, scores, factors, stage_bytes;

  [[nodiscard]] constexpr int stages() const {
    return tile::lesser(kMostSharedBytes / (stage_bytes + 16), 3);
  }
  [[nodiscard]] constexpr int ring() const { return stages() * stage_bytes; }
  [[nodiscard]] constexpr int bytes() const { return ring() + 16 * stages(); }
};

constexpr ScanLayout scan_layout(const Config& config, Scan scan) {
  ScanLayout at = {};
  const auto take = [&at](int bytes) { return (at.stage_bytes += bytes) - bytes; };
  const int key_tile = tile::tile_bytes(kChunk, config.key_size);
  at.erasers = take(key_tile);
  at.keys = take(key_tile);
  at.values = take(kScanConsumers * tile::tile_bytes(kChunk, 64));
  at.queries = take(uses_queries(scan) ? key_tile : 0);
  at.scores = take(uses_queries(scan) ? tile::tile_bytes(kChunk, kChunk) : 0);
  at.factors = take(kScanFactorBytes);
  return at;
}

/// The portable scan streams its tiles through slots, each with up to this many columns of one.
inline constexpr int kSlotColumns = kScanConsumers * tile::kPanelColumns;
inline constexpr int kScanSlots = 5;

/// The factors follow a slot's tile.
struct SlotLayout {
  int factors, slot_bytes;

  [[nodiscard]] constexpr int bytes() const { return kScanSlots * slot_bytes; }
};

constexpr SlotLayout slot_layout(const Config& config) {
  const int columns = tile::greater(config.key_size, config.value_size);
  const int tile_bytes = tile::tile_bytes(kChunk, tile::lesser(columns, kSlotColumns));
  return {tile_bytes, tile_bytes + kScanFactorBytes};
}

/// The columns of a state that one block composes. It has a thread for each channel.
inline constexpr int kComposeColumns = 4;

constexpr int compose_shared_bytes(const Config& config) {
  return 4 * kComposeColumns * config.key_size;
}

struct GradientLayout {
  int output_gradient, residual_gradients, updates, state, state_gradient, q, k, sums, exchange,
      factors, notes, bytes;
};

inline constexpr int kGradientNoteBytes = 2048;

/// The 16-bit numbers that make one sum of dQ or dK over a group of value heads. One is rounded
/// once for each head. Two leave room for only one block on an SM.
constexpr int planes_for(int group) { return group > 4 ? 2 : 1; }

/// Of dQ and dK for one chunk and head. The portable kernel has them in the workspace.
constexpr int key_sum_bytes(const Config& config, int planes) {
  return 2 * planes * kChunkBlocks * config.key_blocks() * kPackedBytes;
}

constexpr GradientLayout gradient_layout(const Config& config, int planes) {
  GradientLayout at = {};
  const auto take = [&at](int bytes) { return (at.bytes += bytes) - bytes; };
  const int value_strip = config.value_blocks() * kPackedBytes;
  const int residual_bytes = config.leaves_residuals ? 0 : kChunkBlocks * value_strip;
  at.output_gradient = take(tile::tile_bytes(kChunk, config.value_size));
  at.residual_gradients = take(residual_bytes);
  at.updates = take(residual_bytes);
  at.state = take(value_strip);
  at.state_gradient = take(value_strip);
  at.q = take(kChunkBlocks * kPackedBytes);
  at.k = take(kChunkBlocks * kPackedBytes);
  at.sums = take(config.is_portable ? 0 : key_sum_bytes(config, planes));
  at.exchange = take(4 * kChunkBlocks * 2 * kPackedBytes);
  at.factors = take(kStepFactorBytes);
  at.notes = take(kGradientNoteBytes);
  return at;
}

/// Each side of the stream of gradients is a warpgroup with one panel of K and of V.
inline constexpr int kStreamSides = 2;
inline constexpr int kStreamThreads = 128 * (kStreamSides + 1);
inline constexpr int kStreamColumns = kStreamSides * tile::kPanelColumns;
inline constexpr int kStreamRowStages = 2;
inline constexpr int kStreamWorkBytes = 64;

/// Whether gradient_stream.cuh takes the place of gradients.cuh.
constexpr bool streams_gradients(const Config& config) {
  return !config.is_portable && !config.channel_decay && !config.channel_write &&
         config.key_size <= kStreamColumns && config.value_size <= kStreamColumns;
}

struct StreamLayout {
  /// Within a stage of the ring of rows.
  int q, k, updates, inverse, factors, stage_bytes;
  int state, state_gradient, v, output_gradient, residual_gradient, notes, alignments, works, rings,
      bytes;
};

/// It has room for the largest heads, since a block has its SM to itself anyway.
constexpr StreamLayout stream_layout() {
  StreamLayout at = {};
  const auto take = [&at](int bytes) { return (at.bytes += bytes) - bytes; };
  const int rows = tile::tile_bytes(kChunk, kStreamColumns);
  const int state = tile::tile_bytes(kStreamColumns, kStreamColumns);
  at.q = take(rows);
  at.k = take(rows);
  at.updates = take(rows);
  at.inverse = take(kTriangleBlocks * kPackedBytes);
  at.factors = take(kStepFactorBytes);
  at.stage_bytes = at.bytes;
  at.bytes *= kStreamRowStages;
  at.state = take(state);
  at.state_gradient = take(state);
  at.v = take(rows);
  at.output_gradient = take(rows);
  at.residual_gradient = take(rows);
  at.notes = take(3584);
  at.alignments = take(2 * kStreamSides * 4 * kChunk);
  at.works = take(kStreamRowStages * kStreamWorkBytes);
  at.rings = take(16 * (kStreamRowStages + 3));
  return at;
}

/// The kernel that adds up `gate_sums` has a block for each head and 8 of the numbers.
inline constexpr int kGateSumColumns = 8;
inline constexpr int kGateSumThreads = 512;

}  // namespace treadle::delta_rule
