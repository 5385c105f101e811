// Copies new rows of K and V into their caches, rotates K and Q, and adds up the lengths, all in
// one launch. A head's first units each rotate kWidth pairs, and the rest each copy kWidth columns.
#pragma once

#include "rowwise/append.h"
#include "rowwise/units.cuh"

namespace treadle::rowwise {

enum class Pairing { kNone, kHalves, kInterleaved };

/// Element is the type of the new rows, Cached that of the caches and Angle that of cos and sin.
template <class Element, class Cached, class Angle, Pairing kPairing>
struct Append {
  /// Columns `first` and `second` start two vectors, which together hold kWidth whole pairs.
  template <int kWidth, class Read, class Write>
  __forceinline__ static void rotate(const AppendParameters& parameters, i64 position, i32 head,
                                     i32 pair, Read read, Write write) {
    constexpr bool kInterleaved = kPairing == Pairing::kInterleaved;
    const auto angles = [&](const AngleTable& table) {
      return load<Angle, kWidth>(table.data, position * table.position_stride +
                                                 (kWidth > 1 ? pair : pair * table.pair_stride));
    };
    const i32 first = kInterleaved ? 2 * pair : pair;
    const i32 second = first + (kInterleaved ? kWidth : parameters.pairs);
    const Columns<Element, kWidth> given[] = {read(head, first), read(head, second)};
    const Columns<Angle, kWidth> cos = angles(parameters.cos);
    const Columns<Angle, kWidth> sin = angles(parameters.sin);
    Values<kWidth> turned[2];
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      const int x_at = kInterleaved ? 2 * i : i;
      const int y_at = kInterleaved ? 2 * i + 1 : i + kWidth;
      const float x = given[x_at / kWidth].value(x_at % kWidth);
      const float y = given[y_at / kWidth].value(y_at % kWidth);
      // Spelled out, so that every layout rounds alike.
      turned[x_at / kWidth].at[x_at % kWidth] =
          tile::multiply_add(x, cos.value(i), -y * sin.value(i));
      turned[y_at / kWidth].at[y_at % kWidth] =
          tile::multiply_add(x, sin.value(i), y * cos.value(i));
    }
    write(head, first, turned[0]);
    write(head, second, turned[1]);
  }

  template <class Stored, int kWidth>
  __forceinline__ static void move_slab(const AppendParameters& parameters,
                                        const Transfer& transfer, i64 task) {
    const i64 number = task / transfer.slabs.per_row;
    const Move move = parameters.move_of(transfer, number);
    if (move.dropped()) return;
    const auto slab = static_cast<i32>(task - number * transfer.slabs.per_row);
    const auto read = [&](i32 head, i32 column) {
      return load<Element, kWidth>(transfer.from.data,
                                   move.from + column_offset<kWidth>(transfer.from, head, column));
    };
    const auto write = [&](i32 head, i32 column, Values<kWidth> values) {
      if constexpr (sizeof(Stored) == 1) {
        const float descale = transfer.descale_of(move.batch, head);
#pragma unroll
        for (float& value : values.at) value /= descale;
      }
      store<Stored>(transfer.to.data, move.to + column_offset<kWidth>(transfer.to, head, column),
                    values);
    };
    if (kPairing == Pairing::kNone || transfer.positions.data == nullptr) {
      constexpr int kAhead = kWidth == 1 ? 1 : 8 / sizeof(Element);
      return copy_units<kAhead>(
          transfer.slabs, slab, [&](i32 head, i32 unit) { return read(head, unit * kWidth); },
          [&](i32 head, i32 unit, const Columns<Element, kWidth>& given) {
            write(head, unit * kWidth, values_of(given));
          });
    }
    for_each_unit(transfer.slabs, slab, [&](i32 head, i32 unit) {
      if (unit * kWidth < parameters.pairs) {
        rotate<kWidth>(parameters, move.position, head, unit * kWidth, read, write);
      } else {
        const i32 column = unit * kWidth + parameters.pairs;
        write(head, column, values_of(read(head, column)));
      }
    });
  }

  template <int kWidth>
  __forceinline__ static void move_rows(const AppendParameters& parameters) {
    const i64 k_end = parameters.k.slabs.count;
    const i64 v_end = k_end + parameters.v.slabs.count;
    for_each_task(v_end + parameters.q.slabs.count, [&](i64 task) {
      if (task < v_end) {
        const bool is_k = task < k_end;
        move_slab<Cached, kWidth>(parameters, is_k ? parameters.k : parameters.v,
                                  is_k ? task : task - k_end);
      } else if constexpr (kPairing != Pairing::kNone) {
        move_slab<Element, kWidth>(parameters, parameters.q, task - v_end);
      }
    });
  }

  __forceinline__ static void run(const AppendParameters& parameters) {
    if (parameters.vectors) {
      move_rows<kVectorColumns>(parameters);
    } else {
      move_rows<1>(parameters);
    }
    if (parameters.new_lengths == nullptr) return;
    for (i32 batch = tile::block_index() * kBlockThreads + tile::thread_index();
         batch < parameters.k.numbers.batch; batch += tile::block_count() * kBlockThreads) {
      parameters.write_length(batch);
    }
  }
};

}  // namespace treadle::rowwise
