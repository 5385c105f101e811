// Where the sequences are, and how they are cut into chunks and segments.
//
// A step is one update of the state, so a token is `updates` steps. Pieces of `span` steps are
// numbered by slots, which follow from a sequence's own offset: no kernel has to count them first.
// A packed batch leaves up to one slot unused for each sequence.
#pragma once

#include "tile/integers.h"

namespace treadle::delta_rule {

using tile::i32;
using tile::i64;
using tile::Integers;
using tile::u32;

inline constexpr int kChunk = 64;
/// The span of a segment that holds any sequence.
inline constexpr int kUncut = 1 << 30;

struct Sequence {
  i32 index, batch, first_token, steps;

  /// An empty sequence has one, through which its state passes.
  [[nodiscard]] constexpr i32 pieces(i32 span) const {
    return steps == 0 ? 1 : (steps - 1) / span + 1;
  }
};

/// The `index`-th chunk or segment of a sequence.
struct Piece {
  Sequence sequence;
  i32 index;
  bool exists;
};

struct Batch {
  /// Without data unless the batch is packed.
  Integers offsets;
  bool is_packed;
  i32 sequences, tokens;
  tile::Divisor updates;

  [[nodiscard]] constexpr i64 slots(i32 span) const {
    const i32 steps = tokens * updates.value;
    if (is_packed) return i64{steps / span} + sequences;
    return i64{sequences} * Sequence{0, 0, 0, steps}.pieces(span);
  }

  [[nodiscard]] Sequence sequence(i32 index) const {
    if (!is_packed) return {index, index, 0, tokens * updates.value};
    const i32 first = offset(index);
    return {index, 0, first, tile::greater(offset(index + 1) - first, 0) * updates.value};
  }

  [[nodiscard]] i32 first_slot(const Sequence& sequence, i32 span) const {
    if (!is_packed) return sequence.index * sequence.pieces(span);
    return sequence.first_token * updates.value / span + sequence.index;
  }

  [[nodiscard]] Piece piece_at(i32 slot, i32 span) const {
    const Sequence owner =
        sequence(is_packed ? search(slot, span) : slot / sequence(0).pieces(span));
    const i32 index = slot - first_slot(owner, span);
    return {owner, index, index >= 0 && index < owner.pieces(span)};
  }

 private:
  [[nodiscard]] i32 offset(i32 index) const {
    return static_cast<i32>(tile::clamp<i64>(offsets[index], 0, tokens));
  }

  /// The last sequence that starts at or before `slot`.
  [[nodiscard]] i32 search(i32 slot, i32 span) const {
    i32 low = 0;
    for (i32 high = sequences; high - low > 1;) {
      const i32 middle = (low + high) / 2;
      (offset(middle) * updates.value / span + middle <= slot ? low : high) = middle;
    }
    return low;
  }
};

/// Maps a chunk's steps, 0 to 63, to rows from `first_update` or `first_token`. A step with no such
/// row gets -1.
struct Chunk {
  Sequence sequence;
  tile::Divisor updates;
  /// Within the sequence.
  i32 first_step;

  [[nodiscard]] constexpr i32 steps() const {
    return tile::lesser(sequence.steps - first_step, kChunk);
  }

  /// In K, V, beta and the write gate.
  [[nodiscard]] constexpr i32 first_update() const {
    return sequence.first_token * updates.value + first_step;
  }
  /// In Q, O and the decay.
  [[nodiscard]] constexpr i32 first_token() const {
    return sequence.first_token + updates.divide(first_step);
  }

  [[nodiscard]] constexpr i32 update_row(i32 step) const { return step < steps() ? step : -1; }
  /// A token decays the state at its first step, and reads it at its last.
  [[nodiscard]] constexpr i32 decay_row(i32 step) const { return token_row(step, 0); }
  [[nodiscard]] constexpr i32 query_row(i32 step) const {
    return token_row(step, updates.value - 1);
  }

  /// The tokens that read the state in this chunk.
  [[nodiscard]] constexpr i32 queries() const { return queries_before(steps()); }

  /// A permutation that brings the steps that read to the front, as their tokens lie in Q and O.
  [[nodiscard]] constexpr i32 output_place(i32 step) const {
    const i32 before = queries_before(step);
    return queries_before(step + 1) > before ? before : kChunk - 1 - (step - before);
  }

 private:
  [[nodiscard]] constexpr i32 queries_before(i32 step) const {
    return updates.divide(first_step + step) - updates.divide(first_step);
  }
  [[nodiscard]] constexpr i32 token_row(i32 step, i32 update) const {
    const bool exists = step < steps() && updates.remainder(first_step + step) == update;
    return exists ? queries_before(step) : -1;
  }
};

}  // namespace treadle::delta_rule
