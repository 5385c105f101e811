// Scales and rounds the sums of dQ that the sm80 pass by keys leaves.
#pragma once

#include "attention/backward_rows.cuh"

namespace treadle::attention {

/// With `kFours`, column 8t + g of a panel lies at 4g + t. Otherwise the columns are in order.
template <class Stored, bool kFours>
__forceinline__ void round_transposed_sums(const QuerySumsParameters& p) {
  for_each_slice_after_passes(p, [&](const NextTile<PassSequence>& next, int slice) {
    const PassSequence& sequence = next.sequence;
    // Eight lanes take a panel at a time.
    for (int row = (slice * kRowThreads + tile::thread_index()) / 8;
         row < p.order.shape.tokens << p.pack_shift;
         row += p.order.slices.value * kRowThreads / 8) {
      const int token = next.rank * p.order.shape.tokens + (row >> p.pack_shift);
      const int head = (next.unit << p.pack_shift) + (row & ((1 << p.pack_shift) - 1));
      if (token >= sequence.first_rows) break;
      const i64 first = (head * p.query_rows + sequence.query_row + token) * p.sums.columns;
      Stored* const gradient = static_cast<Stored*>(p.gradient.data) + sequence.first_start +
                               p.gradient.rows.offset(head, token);
      // Four panels are read before any is written, to have that many loads in flight.
      for (int own = tile::thread_index() % 8; own < p.qk_size / 4; own += 32) {
        const float* const from =
            p.sums.data + first + (kFours ? own / 8 * 32 + own % 2 * 16 + own % 8 / 2 : 4 * own);
        Four sums[4] = {};
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          if (token >= sequence.rows || own + 8 * i >= p.qk_size / 4) continue;
          if constexpr (kFours) {
            sums[i] = {{from[32 * i], from[32 * i + 4], from[32 * i + 8], from[32 * i + 12]}};
          } else {
            sums[i] = *reinterpret_cast<const Four*>(from + 32 * i);
          }
        }
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          for (float& sum : sums[i].values) sum *= p.scale;
          if (own + 8 * i >= p.qk_size / 4) continue;
          if constexpr (sizeof(Stored) == 4) {
            reinterpret_cast<Four*>(gradient)[own + 8 * i] = sums[i];
          } else {
            const float* const four = sums[i].values;
            reinterpret_cast<u64*>(gradient)[own + 8 * i] =
                u64{pack_as(p.element, four[2], four[3])} << 32 |
                pack_as(p.element, four[0], four[1]);
          }
        }
      }
    }
  });
}

}  // namespace treadle::attention
