// Finishes the tiles that the forward kernel ran in parts. An item is four columns of a row.
#pragma once

#include "attention/decode_partial.cuh"
#include "attention/forward_parameters.h"
#include "attention/tile_source.cuh"

namespace treadle::attention {

__forceinline__ Partial<1> merge_item(const ForwardMergeParameters& parameters, i32 first_slot,
                                      i32 parts, i32 item) {
  constexpr int kInFlight = 4;
  const PartialForm& form = parameters.rows.form;
  const i32 rows = parameters.order.shape.tokens << parameters.pack_shift;
  const auto* const outputs = reinterpret_cast<const tile::Floats<4>*>(parameters.parts.outputs);
  const auto* const terms = reinterpret_cast<const tile::Floats<2>*>(parameters.parts.terms);
  Partial<1> merged;
#pragma unroll 1
  for (int first = 0; first < parts; first += kInFlight) {
    Partial<1> loaded[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (first + i >= parts) continue;
      const i64 first_row = (first_slot + first + i) * rows;
      const tile::Floats<2> softmax = terms[first_row + form.items.divide(item)];
      loaded[i] = {
          {outputs[first_row * form.items.value + item]}, softmax.values[0], softmax.values[1]};
    }
    merged.absorb(form, loaded);
  }
  return merged;
}

__forceinline__ void merge_forward(const ForwardMergeParameters& parameters) {
  const TileOrder<Sequence>& order = parameters.order;
  const PartialForm& form = parameters.rows.form;
  const tile::Divisor& blocks = parameters.blocks_per_tile;
  const auto block = static_cast<i32>(tile::block_index());
  // The forward kernel has waited for the table.
  const NextTile<Sequence> next = cut_tile(order, blocks.divide(block));
  const Sequence& sequence = next.sequence;
  const i32 parts = order.cuts.parts_of(visible_keys(order, next));
  const i32 first_token = next.reverse_rank * order.shape.tokens;
  const TileRows rows = {.output_start = sequence.output_start,
                         .lse_start = sequence.lse_start,
                         .batch = sequence.batch,
                         .first_head = next.unit << parameters.pack_shift,
                         .first = first_token << parameters.pack_shift,
                         .count = order.shape.tokens << parameters.pack_shift,
                         .output_tokens = sequence.output_rows,
                         .lse_tokens = sequence.lse_rows};
  tile::wait_for_previous_grid();
  if (next.finished || parts == 1) return;
#pragma unroll 1
  for (i32 item = blocks.remainder(block) * kCutThreads + tile::thread_index();
       item < rows.count * form.items.value; item += blocks.value * kCutThreads) {
    const i32 row = form.items.divide(item);
    const bool is_real = first_token + (row >> parameters.pack_shift) < sequence.q_length;
    const Partial<1> merged = merge_item(parameters, blocks.divide(block) * order.cuts.parts.value,
                                         is_real ? parts : 0, item);
    const ResultRow writer(form, parameters.rows, rows, row, is_real);
    const i32 own = form.items.remainder(item);
    writer.store(own, merged.output[0], writer.finish(merged.peak, merged.sum, own == 0));
  }
}

}  // namespace treadle::attention
