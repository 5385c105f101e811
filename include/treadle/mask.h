#pragma once

#include <cstdint>
#include <optional>

#include "treadle/tensor.h"

namespace treadle {

/// Sequences that lie end to end.
struct PackedTokens {
  /// int32 or int64, batch + 1 entries, read on the device: the token at which each starts.
  Tensor offsets;
  std::int64_t total = 0;
};

/// Which keys each query sees: those that every part which is given allows. Positions count from
/// the start of the sequence. B may be 1, and H is 1 or any divisor of attention's query heads.
struct MaskDescription {
  /// Sq and Skv. In a packed batch no sequence has more.
  std::int64_t q_extent = 0, kv_extent = 0;

  /// int32 (B, H, Sq or 1, n): the starts and ends of each query's intervals of keys, which may
  /// overlap, be empty or overrun. If n is odd the first starts at 0, and only its end is given.
  std::optional<Tensor> intervals = {};
  /// In place of intervals, int32 (B, H, Sq or 1, ceil(Skv / 32)) with a last stride of 1: a bit
  /// for each key, the low bit first.
  std::optional<Tensor> bits = {};

  /// Multiples of 64.
  std::int64_t query_block = 128, key_block = 128;
  /// int32 or int64 (B, H, query blocks, slots): the blocks of keys that a block of queries sees.
  /// A repeat counts once, and an entry that names no block is skipped.
  std::optional<Tensor> blocks = {};
  /// int32 or int64 (B, H, query blocks): the slots in use. Unset means all.
  std::optional<Tensor> block_counts = {};
  /// In place of lists, uint8 (B, H, query blocks, ceil(key blocks / 8)), the low bit first.
  std::optional<Tensor> block_bits = {};

  /// With packed queries there are no blocks, and `intervals` or `bits` is (H, total, n).
  std::optional<PackedTokens> packed_queries = {};
  /// Only with packed queries.
  std::optional<PackedTokens> packed_keys = {};
};

/// A mask, with its cells of 64 by 64 scores sorted into empty, partial and full. Attention skips
/// the empty ones, and reads the intervals or the bits only in the partial ones.
///
/// To reuse a plan, mark its maps as outputs, and give them to other graphs as inputs. Their
/// contents may change between releases. A packed plan is for attention with the same offsets.
struct MaskPlan {
  /// int32 maps. Only the backward pass needs the one by keys, which is computed only if it is
  /// used.
  Tensor by_queries;
  std::optional<Tensor> by_keys = {};
  /// Those of the description.
  std::optional<Tensor> intervals = {};
  std::optional<Tensor> bits = {};
  /// The greatest common divisor of the description's block sizes, or 0 without blocks. It only
  /// guides the choice of tiles.
  std::int64_t block_size = 0;
};

}  // namespace treadle
