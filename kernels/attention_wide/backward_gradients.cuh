// Multiplies one round's P and dS out into dQ, dK and dV. backward_pipeline.cuh has the roles.
//
// Every sum is taken by one thread in a fixed order, so the results repeat bit for bit.
#pragma once

#include "attention/values.cuh"
#include "attention_wide/backward_pipeline.cuh"

namespace treadle::attention::wide_backward {

struct GradientsWork {
  i32 finished;
  i32 by_keys, width, steps;
  float scale;
  /// The result is a unit's part in fp32, and not the gradient itself.
  bool is_part;
  bool carries_in, carries_out;
  /// Rows of the result from the tile's first on, and elements between them.
  i32 rows, row_stride;
  void* result;
  /// Floats to this piece of the carried sums.
  i64 carried_at;
};

template <Config kConfig>
class GradientsKernel {
  using Element = typename ScalarType<kConfig.score.element>::Type;
  using Four = tile::Floats<4>;
  static constexpr Pieces kQk = kConfig.qk_pieces();
  static constexpr Pieces kV = kConfig.v_pieces();

 public:
  __forceinline__ explicit GradientsKernel(const GradientsParameters& parameters)
      : p_(parameters) {}

  __forceinline__ void run() {
    pipeline_.run(
        &p_.schedule.boundaries[p_.round].claimed[1], [&](int turn) { return produce(turn); },
        [&](int warp, const GradientsWork& work) { consume(warp, work); }, [](int /*warp*/) {});
  }

 private:
  /// A run of columns.
  struct Piece {
    int first, width;

    static __forceinline__ Piece of(Pieces pieces, int index) {
      return {index * pieces.width(),
              index + 1 < pieces.count() ? pieces.width() : pieces.last_width()};
    }
  };

  __forceinline__ bool produce(int turn) {
    const Boundary* const boundaries = p_.schedule.boundaries + p_.round;
    const GradientTurn tile =
        GradientTurn::of(boundaries[0], boundaries[1], turn, kQk.count(), kQk.count() + kV.count());
    if (tile.index < 0) return false;
    if (tile.by_keys) {
      produce_by_keys(KeySteps::of(p_.schedule, p_.round, tile.index), tile.piece);
    } else {
      produce_by_queries(p_.schedule.strip_at(tile.index), Piece::of(kQk, tile.piece));
    }
    return true;
  }

  /// The panel of the workspace that would hold the strip's key 0.
  [[nodiscard]] __forceinline__ int panel_origin(const StripPlace& place) const {
    const Schedule& schedule = p_.schedule;
    return (schedule.first_block(place) - schedule.boundaries[p_.round].blocks) * kBlockPanels -
           schedule.keys(place).first / kStep;
  }

  __forceinline__ void produce_by_queries(const StripPlace& place, Piece piece) {
    const PassSequence& sequence = place.entry->by_queries;
    const ColumnRange keys = p_.schedule.keys(place).seen;
    const int first = keys.begin / kStep;
    const int end = keys.end > keys.begin ? tile::ceil_div(keys.end, kStep) : first;
    const int query = place.strip * kTileRows;
    const Gradient& gradient = p_.q_gradient;
    pipeline_.publish({.width = piece.width,
                       .steps = end - first,
                       .scale = p_.scale,
                       .rows = sequence.first_rows - query,
                       .row_stride = static_cast<i32>(gradient.rows.window.row_stride),
                       .result = static_cast<Element*>(gradient.data) + sequence.first_start +
                                 gradient.rows.offset(place.head, query) + piece.first});
    const int origin = panel_origin(place);
    const i64 start = sequence.streamed_qk_start + p_.k.head_offset(place.head);
#pragma unroll 1
    for (int step = first; step < end; ++step) {
      load({{0, 0, origin + step, kScoreGradients, 0}, {0, 64, origin + step, kScoreGradients, 0}},
           p_.k, tile::row_box(p_.k.rows.window, start, step * kStep, keys.end), piece);
    }
  }

  __forceinline__ void produce_by_keys(const KeySteps& steps, int index) {
    if (!steps.is_open) return;
    const bool values = index >= kQk.count();
    const Piece piece = values ? Piece::of(kV, index - kQk.count()) : Piece::of(kQk, index);
    pipeline_.publish(describe(steps, values, piece));
    if (steps.begin == steps.end) return;

    const PassSequence& sequence = steps.entry->by_keys;
    const Input& input = values ? p_.output_gradient : p_.q;
    const i64 start = values ? sequence.streamed_v_start : sequence.streamed_qk_start;
    const Matrix matrix = values ? kWeights : kScoreGradients;
    // Backwards, since under a causal mask all tiles then start on the same queries.
    int head = steps.unit * p_.schedule.unit_heads + steps.end / steps.each;
    int step = steps.first_step + steps.end % steps.each;
#pragma unroll 1
    for (int left = steps.end - steps.begin; left > 0; --left) {
      if (step-- == steps.first_step) {
        --head;
        step += steps.each;
      }
      const int panel = panel_origin({steps.entry, head, step / 2}) + steps.first_key / kStep;
      const int row = step % 2 * kStep;
      load({{0, row, panel, matrix, 0}, {0, row, panel + 1, matrix, 0}}, input,
           tile::row_box(input.rows.window, start + head * input.rows.head_stride, step * kStep,
                         sequence.columns),
           piece);
    }
  }

  [[nodiscard]] __forceinline__ GradientsWork describe(const KeySteps& steps, bool values,
                                                       Piece piece) const {
    const PassSequence& sequence = steps.entry->by_keys;
    const Gradient& gradient = values ? p_.v_gradient : p_.k_gradient;
    GradientsWork work = {.by_keys = true,
                          .width = piece.width,
                          .steps = steps.end - steps.begin,
                          .scale = values ? p_.v_scale : p_.scale,
                          .is_part = gradient.parts != nullptr,
                          .carries_in = steps.begin > 0,
                          .carries_out = steps.end < steps.total,
                          .carried_at = i64{steps.first_key} * (kConfig.qk_size + kConfig.v_size) +
                                        ((values ? kConfig.qk_size : 0) + piece.first) * kTileRows};
    if (work.is_part) {
      const i64 row = steps.unit * p_.key_rows + sequence.key_row + steps.first_key;
      work.rows = sequence.rows - steps.first_key;
      work.row_stride = values ? kConfig.v_size : kConfig.qk_size;
      work.result = gradient.parts + row * work.row_stride + piece.first;
    } else {
      work.rows = (values ? sequence.second_rows : sequence.first_rows) - steps.first_key;
      work.row_stride = static_cast<i32>(gradient.rows.window.row_stride);
      work.result = static_cast<Element*>(gradient.data) +
                    (values ? sequence.second_start : sequence.first_start) +
                    gradient.rows.offset(steps.unit, steps.first_key) + piece.first;
    }
    return work;
  }

  __forceinline__ void load(const int (&squares)[2][5], const Input& input, const tile::RowBox& box,
                            Piece piece) {
    const int panels = tile::panel_count(piece.width);
    pipeline_.fill((2 + panels) * kSquareBytes, [&](u32 stage, u32 barrier) {
#pragma unroll
      for (int consumer = 0; consumer < 2; ++consumer) {
        tile::tma_load_once(stage + consumer * kSquareBytes, p_.matrices, squares[consumer],
                            barrier);
      }
#pragma unroll 1
      for (int panel = 0; panel < panels; ++panel) {
        load_panel(stage + (2 + panel) * kSquareBytes, input, box, piece.first + panel * kStep,
                   barrier);
      }
    });
  }

  __forceinline__ void consume(int warp, const GradientsWork& work) {
    // A lone piece is only a last one.
    constexpr int kQkWidth = kQk.count() > 1 ? kQk.width() : kQk.size;
    constexpr int kVWidth = kV.count() > 1 ? kV.width() : kV.size;
    const int width = tile::shuffle(work.width, 0);
    if (tile::shuffle(work.by_keys, 0) != 0) {
      with_width<true, kQkWidth, kQk.last_width(), kVWidth, kV.last_width()>(width, warp, work);
    } else {
      with_width<false, kQkWidth, kQk.last_width()>(width, warp, work);
    }
  }

  template <bool kByKeys, int kWidth, int... kOthers>
  __forceinline__ void with_width(int width, int warp, const GradientsWork& work) {
    constexpr bool kIsLast = sizeof...(kOthers) == 0;
    // A width that comes again is compiled there.
    if constexpr (((kWidth != kOthers) && ...)) {
      if (kIsLast || width == kWidth) return sum<kByKeys, kWidth>(warp, work);
    }
    if constexpr (!kIsLast) with_width<kByKeys, kOthers...>(width, warp, work);
  }

  template <bool kByKeys, int kWidth>
  __forceinline__ void sum(int warp, const GradientsWork& work) {
    tile::Accumulator<kWidth> sums = {};
    const i64 own_carried = work.carried_at / 4 + 32 * warp + tile::lane_index();
    if (kByKeys && work.carries_in) {
      const Four* const from = reinterpret_cast<const Four*>(p_.carried_in) + own_carried;
#pragma unroll
      for (int i = 0; i < sums.kCount; i += 4) {
        const Four four = from[64 * i];
        for (int j = 0; j < 4; ++j) sums.values[i + j] = four.values[j];
      }
    }
#pragma unroll 1
    for (int left = tile::shuffle(work.steps, 0); left > 0; --left) {
      add_stage<Element, kByKeys>(sums, pipeline_.take(), warp / 4);
      pipeline_.release();
    }
    if (kByKeys && work.carries_out) {
      Four* const to = reinterpret_cast<Four*>(p_.carried_out) + own_carried;
#pragma unroll
      for (int i = 0; i < sums.kCount; i += 4) {
        const float* const four = sums.values + i;
        to[64 * i] = {{four[0], four[1], four[2], four[3]}};
      }
    } else {
      write<kByKeys>(sums, warp, work);
    }
  }

  template <bool kByKeys, int kWidth>
  static __forceinline__ void write(const tile::Accumulator<kWidth>& sums, int warp,
                                    const GradientsWork& work) {
    const float scale = work.scale;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = 16 * warp + tile::fragment_row(half);
      const i64 at = i64{row} * work.row_stride;
      if (!kByKeys || !work.is_part) {
        tile::store_scaled_row(static_cast<Element*>(work.result) + at, sums, half, {scale, scale},
                               row < work.rows);
      } else if (row < work.rows) {
        float* const own = static_cast<float*>(work.result) + at + tile::fragment_column();
#pragma unroll
        for (int i = 2 * half; i < sums.kCount; i += 4) {
          *reinterpret_cast<tile::Floats<2>*>(own + sums.column(i)) = {
              {sums.values[i] * scale, sums.values[i + 1] * scale}};
        }
      }
    }
  }

  const GradientsParameters& p_;
  Pipeline<GradientsWork, kGradientsStageBytes> pipeline_;
};

}  // namespace treadle::attention::wide_backward
