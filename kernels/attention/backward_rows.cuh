// The memory-bound kernels before and after the backward passes.
#pragma once

#include "attention/backward_parameters.h"
#include "attention/softmax.cuh"
#include "attention/tile_source.cuh"
#include "attention/values.cuh"

namespace treadle::attention {

using Four = tile::Floats<4>;

/// Of 16-bit elements, or else the bits of four floats.
struct alignas(16) Eight {
  u32 pairs[4];
};

template <class Element>
__forceinline__ float dot(const Eight& a, const Eight& b) {
  const auto value = [](u32 bits) { return widen(Element{static_cast<tile::u16>(bits)}); };
  float sum = 0;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    sum +=
        value(a.pairs[i]) * value(b.pairs[i]) + value(a.pairs[i] >> 16) * value(b.pairs[i] >> 16);
  }
  return sum;
}

template <>
__forceinline__ float dot<float>(const Eight& a, const Eight& b) {
  float sum = 0;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    sum += tile::float_from_bits(a.pairs[i]) * tile::float_from_bits(b.pairs[i]);
  }
  return sum;
}

/// Calls `visit(tile, slice)` for this block's share.
template <class Visit>
__forceinline__ void for_each_slice(const RowTiles& order, Visit visit) {
  using Next = NextTile<PassSequence>;
  const FixedOrder& fixed = order.fixed;
  const u32 units = fixed.sections_before_last * fixed.section_units + fixed.last_units;
  const auto block = static_cast<i32>(tile::block_index());
  const u32 step = order.slices.divide(static_cast<i32>(tile::block_count()));
  int entry = 0;
  for (u32 index = order.slices.divide(block);; index += step) {
    Next next = {.finished = true};
    if (order.table.entries != nullptr) {
      find_entry(order.table, index, entry);
      next = Next::listed(order, entry, index);
    } else if (index < units * fixed.tiles_per_unit) {
      next = Next::padded(order, place_in_section(0, units, index));
    }
    if (next.finished) return;
    visit(next, order.slices.remainder(block));
  }
}

/// The first of several kernels lets the next start once it has waited for the passes. The others
/// wait at their end, so that the last one ends after all.
template <class Body>
__forceinline__ void after_passes(bool is_beside, Body body) {
  if (!is_beside) tile::wait_for_previous_grid();
  tile::allow_next_grid();
  body();
  if (tile::block_index() == 0) tile::wait_for_previous_grid();
}

template <class Parameters, class Visit>
__forceinline__ void for_each_slice_after_passes(const Parameters& p, Visit visit) {
  after_passes(p.is_beside, [&] { for_each_slice(p.order, visit); });
}

// `Stored` is float, or u16 for the 16-bit type that the parameters name.

/// Writes each query's LSE, delta and dropout key, and clears its sums of dQ. Four lanes share a
/// row, with up to four loads of each tensor in flight in each.
template <class Stored = tile::u16>
__forceinline__ void write_statistics(const StatisticsParameters& p) {
  constexpr int kEach = sizeof(Eight) / sizeof(Stored);
  tile::wait_for_previous_grid();
  tile::allow_next_grid();
  for_each_slice(p.order, [&](const NextTile<PassSequence>& next, int slice) {
    const PassSequence& sequence = next.sequence;
    const int tile_rows = p.order.shape.tokens << p.pack_shift;
    for (int row = (slice * kRowThreads + tile::thread_index()) / 4; row < tile_rows;
         row += p.order.slices.value * kRowThreads / 4) {
      const int token = next.rank * p.order.shape.tokens + (row >> p.pack_shift);
      const int head = (next.unit << p.pack_shift) + (row & ((1 << p.pack_shift) - 1));
      const bool real = token < sequence.rows;
      const auto* const output = static_cast<const Stored*>(p.output) + sequence.output_start +
                                 p.output_rows.offset(head, token);
      const auto* const gradient = static_cast<const Stored*>(p.output_gradient) +
                                   sequence.held_v_start +
                                   p.output_gradient_rows.offset(head, token);
      const float lse = real ? p.lse[sequence.lse_start + p.lse_rows.offset(head, token)] : 0;
      float delta = 0;
      for (int first = tile::thread_index() % 4 * kEach; first < p.v_size; first += 16 * kEach) {
        Eight outputs[4] = {};
        Eight gradients[4] = {};
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          if (!real || first + 4 * kEach * i >= p.v_size) continue;
          outputs[i] = *reinterpret_cast<const Eight*>(output + first + 4 * kEach * i);
          gradients[i] = *reinterpret_cast<const Eight*>(gradient + first + 4 * kEach * i);
        }
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          if constexpr (sizeof(Stored) == 4) {
            delta += dot<float>(outputs[i], gradients[i]);
          } else {
            delta += p.element == Scalar::kFloat16 ? dot<tile::Float16>(outputs[i], gradients[i])
                                                   : dot<tile::BFloat16>(outputs[i], gradients[i]);
          }
        }
      }
      delta = tile::quad_sum(delta);
      const i64 at = head * p.statistics.rows + sequence.query_row + token;
      if (real && p.query_sums.data != nullptr) {
        auto* const sums = reinterpret_cast<Eight*>(p.query_sums.data + at * p.query_sums.columns);
        for (int i = tile::thread_index() % 4; i < p.query_sums.columns / 4; i += 4) sums[i] = {};
      }
      if (!real || tile::thread_index() % 4 != 0) continue;

      if (p.lse_gradient != nullptr) {
        delta -=
            p.lse_gradient[sequence.lse_gradient_start + p.lse_gradient_rows.offset(head, token)];
      }
      const bool weightless = tile::absolute(lse) == -minus_infinity();
      p.statistics.queries[at] = weightless ? QueryStatistics{-minus_infinity(), 0}
                                            : QueryStatistics{lse * p.lse_scale, delta};
      if (p.statistics.dropout != nullptr) {
        p.statistics.dropout[at] =
            dropout_row(p.dropout.seed.at(0), p.dropout.offset.at(0),
                        static_cast<u32>(sequence.batch) * p.heads + head, token);
      }
    }
  });
}

/// In place of `write_statistics`, where the weights have none.
__forceinline__ void clear_query_sums(const ClearingParameters& p) {
  tile::wait_for_previous_grid();
  tile::allow_next_grid();
  for (i64 i = i64{tile::block_index()} * kRowThreads + tile::thread_index(); i < p.count / 4;
       i += i64{tile::block_count()} * kRowThreads) {
    reinterpret_cast<Four*>(p.sums)[i] = {};
  }
}

__forceinline__ u32 pack_as(Scalar element, float low, float high) {
  return element == Scalar::kFloat16 ? tile::pack<tile::Float16>(low, high)
                                     : tile::pack<tile::BFloat16>(low, high);
}

/// Scales and rounds the sums of dQ. Each thread writes eight columns at a time.
__forceinline__ void round_query_sums(const QuerySumsParameters& p) {
  for_each_slice_after_passes(p, [&](const NextTile<PassSequence>& next, int slice) {
    const PassSequence& sequence = next.sequence;
    const int eights = p.qk_size / 8;
    const int count = (p.order.shape.tokens << p.pack_shift) * eights;
#pragma unroll 2
    for (int i = slice * kRowThreads + tile::thread_index(); i < count;
         i += p.order.slices.value * kRowThreads) {
      const int row = i / eights;
      const int eight = i % eights;
      const int token = next.rank * p.order.shape.tokens + (row >> p.pack_shift);
      const int head = (next.unit << p.pack_shift) + (row & ((1 << p.pack_shift) - 1));
      const float* const sums =
          p.sums.data + (head * p.query_rows + sequence.query_row + token) * p.sums.columns;
      Eight rounded = {};
#pragma unroll
      for (int half = 0; half < 2 && token < sequence.rows; ++half) {
        const Four four = reinterpret_cast<const Four*>(sums)[eight / 4 * 8 + 4 * half + eight % 4];
        for (int j = 0; j < 2; ++j) {
          rounded.pairs[2 * half + j] =
              pack_as(p.element, four.values[2 * j] * p.scale, four.values[2 * j + 1] * p.scale);
        }
      }
      auto* const gradient = static_cast<tile::u16*>(p.gradient.data) + sequence.first_start +
                             p.gradient.rows.offset(head, token);
      if (token < sequence.first_rows) reinterpret_cast<Eight*>(gradient)[eight] = rounded;
    }
  });
}

/// Of `count` that lie `stride` apart, in their order.
__forceinline__ Four sum_of(const Four* first, i64 stride, int count) {
  constexpr int kInFlight = 8;
  Four sum = {};
#pragma unroll 1
  for (int done = 0; done < count; done += kInFlight) {
    Four parts[kInFlight] = {};
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (done + i < count) parts[i] = first[(done + i) * stride];
    }
#pragma unroll
    for (const Four& part : parts) {
      for (int j = 0; j < 4; ++j) sum.values[j] += part.values[j];
    }
  }
  return sum;
}

template <class Stored>
__forceinline__ void store_four(Stored* row, int index, Scalar element, const Four& four) {
  if constexpr (sizeof(Stored) == 4) {
    reinterpret_cast<Four*>(row)[index] = four;
  } else {
    const auto pack = [&](int j) { return pack_as(element, four.values[j], four.values[j + 1]); };
    reinterpret_cast<u64*>(row)[index] = u64{pack(2)} << 32 | pack(0);
  }
}

/// Sums the units' parts of dK and dV in a fixed order. The units of a head share out a tile's
/// rows.
template <class Stored = tile::u16>
__forceinline__ void sum_parts(const PartsParameters& p) {
  for_each_slice_after_passes(p, [&](const NextTile<PassSequence>& next, int slice) {
    const PassSequence& sequence = next.sequence;
    const int which = slice % 2;
    const Gradient& gradient = p.gradients[which];
    const int units = static_cast<int>(gradient.heads_per_head) / p.unit_heads;
    const int head = next.unit / units;
    const int fours = p.sizes[which] / 4;
    const i64 start = which == 0 ? sequence.first_start : sequence.second_start;
    const int written_rows = which == 0 ? sequence.first_rows : sequence.second_rows;
    for (int i = (slice / 2 * units + next.unit % units) * kRowThreads + tile::thread_index();
         i < p.order.shape.tokens * fours; i += p.order.slices.value / 2 * units * kRowThreads) {
      const int token = next.rank * p.order.shape.tokens + i / fours;
      if (token >= written_rows) break;
      const i64 row = head * units * p.key_rows + sequence.key_row + token;
      const Four sum =
          sum_of(reinterpret_cast<const Four*>(gradient.parts) + row * fours + i % fours,
                 p.key_rows * fours, token < sequence.rows ? units : 0);
      store_four(static_cast<Stored*>(gradient.data) + start + gradient.rows.offset(head, token),
                 i % fours, p.element, sum);
    }
  });
}

/// Finishes the tiles that a pass ran in parts. An item is four columns of a row.
__forceinline__ void sum_cut_tiles(const CutSumsParameters& p) {
  const tile::Divisor& blocks = p.blocks_per_tile;
  const auto block = static_cast<i32>(tile::block_index());
  // The pass has waited for the table.
  const NextTile<PassSequence> next = cut_tile(p.order, blocks.divide(block));
  const PassSequence& sequence = next.sequence;
  const i32 first_token = (p.by_keys ? next.rank : next.reverse_rank) * p.order.shape.tokens;
  const i32 parts = p.order.cuts.parts_of(visible_columns(p.order, sequence, first_token));
  const i32 rows = next.finished || parts == 1 ? 0 : p.order.shape.tokens << p.pack_shift;
  const i32 first_items = rows * p.sizes[0] / 4;
  const i32 all_items = first_items + (p.by_keys ? rows * p.sizes[1] / 4 : 0);
  after_passes(p.is_beside, [&] {
#pragma unroll 1
    for (i32 i = blocks.remainder(block) * kCutThreads + tile::thread_index(); i < all_items;
         i += blocks.value * kCutThreads) {
      const bool is_second = i >= first_items;
      const Gradient& gradient = p.gradients[is_second];
      const i32 item = is_second ? i - first_items : i;
      const i32 fours = p.sizes[is_second] / 4;
      const i32 token = first_token + (item / fours >> p.pack_shift);
      if (token >= (is_second ? sequence.second_rows : sequence.first_rows)) continue;
      const u32 head = next.unit * p.unit_heads + item / fours % (1 << p.pack_shift);
      const Four* const slots = reinterpret_cast<const Four*>(gradient.parts) +
                                i64{blocks.divide(block)} * p.order.cuts.parts.value * rows * fours;
      store_four(static_cast<tile::u16*>(gradient.data) +
                     (is_second ? sequence.second_start : sequence.first_start) +
                     gradient.rows.offset(head / gradient.heads_per_head, token),
                 item % fours, p.element,
                 sum_of(slots + item, rows * fours, token < sequence.rows ? parts : 0));
    }
  });
}

/// One block for each head, summing in a fixed order.
__forceinline__ void sum_sink_terms(const SinkParameters& p) {
  const int head = tile::block_index();
  const int thread = tile::thread_index();
  const int batch = p.layout.forward.batch;
  // Many sequences are likely short, and get a warp each.
  const int team = batch >= kRowThreads / 32 ? 32 : kRowThreads;
  const float sink = head_value(p.sinks, 0, head) * p.lse_scale;
  float sum = 0;
  for (int index = thread / team; index < batch; index += kRowThreads / team) {
    const PassSequence sequence = describe_pass(p.layout, p.workspace, index, false);
    const QueryStatistics* const queries =
        p.statistics.queries + head * p.statistics.rows + sequence.query_row;
    for (int token = thread % team; token < sequence.rows; token += team) {
      const QueryStatistics query = queries[token];
      if (query.lse == -minus_infinity()) continue;
      sum -= tile::fast_exp2((sink - query.lse) * (kLog2E / p.lse_scale)) * query.delta;
    }
  }
  float* const sums = reinterpret_cast<float*>(tile::shared_memory());
  for (int step = 1; step < 32; step *= 2) sum += tile::shuffle_xor(sum, step);
  if (thread % 32 == 0) sums[thread / 32] = sum;
  tile::sync_block();
  if (thread != 0) return;
  for (int warp = 1; warp < kRowThreads / 32; ++warp) sum += sums[warp];
  store_value(p.gradient, p.sinks.type, head * p.gradient_stride, sum);
}

__forceinline__ void write_sink_gradient(const SinkParameters& p) {
  after_passes(p.is_beside, [&] { sum_sink_terms(p); });
}

}  // namespace treadle::attention
