// Writes a finished tile's O and LSE. Each warp does its own 16 rows, and waits for no other.
#pragma once

#include "attention/forward_shared.cuh"
#include "attention/score.cuh"
#include "attention/softmax.cuh"
#include "tile/row_window.cuh"

namespace treadle::attention {

template <ForwardConfig kConfig>
class OutputWriter {
  using Shared = ForwardShared<kConfig>;
  using Element = typename Shared::Element;
  using Rounded = tile::RegisterTile<Element, tile::round_up(kConfig.v_size, 16)>;

 public:
  template <class RunningSoftmax>
  static __forceinline__ void write(const ForwardParameters& parameters, const Work& work, int warp,
                                    int warp_first_token, const RunningSoftmax& softmax,
                                    const tile::Accumulator<kConfig.v_size>& output) {
    const ThreadRows rows(parameters.pack_shift, warp_first_token);
    float normaliser[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      RowResult row = softmax.finish(half);
      if (parameters.score.sinks.data != nullptr) {
        row = with_sink(row,
                        head_value(parameters.score.sinks, 0, work.first_head + rows.head[half]));
      }
      if (kConfig.device_lengths && rows.token[half] >= work.visibility.q_length) {
        row = {0, minus_infinity()};
      }
      normaliser[half] = row.normaliser;
      if (tile::fragment_column() == 0 && rows.token[half] < work.lse_rows) {
        parameters.lse_data[work.lse_start + offset(parameters.lse, rows, half)] = row.lse;
      }
    }

    Rounded rounded = {};
#pragma unroll
    for (int i = 0; i < kConfig.v_size / 4; ++i) {
      rounded.values[i] = tile::pack<Element>(output.values[2 * i] * normaliser[i % 2],
                                              output.values[2 * i + 1] * normaliser[i % 2]);
    }
    if constexpr (kConfig.staged_output) {
      store_staged(parameters, work, warp, warp_first_token, rounded);
    } else {
      store_directly(parameters, work, rows, rounded);
    }
  }

  /// Shared memory must outlive the stores that read it.
  static __forceinline__ void wait_for_stores() {
    if (kConfig.staged_output && tile::elect_one()) tile::tma_store_wait_read<0>();
    tile::sync_warp();
  }

 private:
  static __forceinline__ i64 offset(const TensorRows& tensor, const ThreadRows& rows, int half) {
    return rows.head[half] * tensor.head_stride + rows.token[half] * tensor.window.row_stride;
  }

  static __forceinline__ void store_staged(const ForwardParameters& parameters, const Work& work,
                                           int warp, int warp_first_token, const Rounded& rounded) {
    const auto staging = Shared::output()[warp];
    const tile::RowBox box = tile::row_box(parameters.output.window, work.output_start,
                                           warp_first_token, work.output_rows);
    wait_for_stores();
    tile::store(staging, 0, rounded);
    tile::fence_async_shared();
    tile::sync_warp();
    if (tile::elect_one()) {
      tile::for_each_panel(box, staging, [&](const auto& at, u32 from) {
        tile::tma_store(parameters.output_map, at, from);
      });
      tile::tma_store_commit();
    }
  }

  /// Neighbouring lanes trade halves first, so that a quad writes a whole 32-byte sector at once.
  static __forceinline__ void store_directly(const ForwardParameters& parameters, const Work& work,
                                             const ThreadRows& rows, const Rounded& rounded) {
    const bool odd = tile::lane_index() % 2 == 1;
    const int own_column = tile::fragment_column() + (odd ? 6 : 0);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Element* const row = static_cast<Element*>(parameters.output_data) + work.output_start +
                           offset(parameters.output, rows, half) + own_column;
      const bool wanted = rows.token[half] < work.output_rows;
#pragma unroll
      for (int column = 0; column < kConfig.v_size; column += 16) {
        const u32 left = rounded.values[column / 4 + half];
        const u32 right = rounded.values[column / 4 + half + 2];
        const u32 received = tile::shuffle_xor(odd ? left : right, 1);
        const tile::u64 four = tile::u64{odd ? right : received} << 32 | (odd ? received : left);
        if (wanted && (column + 16 <= kConfig.v_size || !odd)) {
          *reinterpret_cast<tile::u64*>(row + column) = four;
        }
      }
    }
  }
};

}  // namespace treadle::attention
