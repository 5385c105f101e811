// Runs the epilogue on a warp's sums where they lie, in registers. Up to three 16-bit results leave
// through the output buffers; any others are stored directly.
#pragma once

#include "matmul/folds.cuh"
#include "matmul/output_buffers.cuh"
#include "matmul/quantizer.cuh"
#include "matmul/sums.h"
#include "pointwise/unit.cuh"
#include "tile/ptx/copy.cuh"

namespace treadle::matmul {

template <Config kConfig, class Program>
class Epilogue {
  using Place = pointwise::Position<Program::kConfig>;
  using Buffers = OutputBuffers<kConfig>;
  using Totals = StripTotals<kConfig, Program>;
  static constexpr int kWidth = Program::kConfig.width;
  using Unit = pointwise::Unit<Program, kWidth>;
  static constexpr int kSpan = kConfig.right().span();
  static constexpr int kChunk = kConfig.staged > 0 ? tile::kPanelColumns : kSpan;
  static constexpr int kBlocks = kConfig.left().is_paired ? 1 : kConfig.row_blocks;

 public:
  static constexpr int kBatchDims = Place::kLoops - 2;
  using Own = Tile<kBatchDims>;

  /// `warp` counts through the consumers' warps.
  __forceinline__ Epilogue(const Parameters& parameters, const pointwise::Operand* operands,
                           int warp)
      : parameters_(parameters),
        operands_(operands),
        buffers_(warp),
        warp_(warp % (4 * kConfig.consumers_of_tile())) {}

  /// Brings the inputs that have a value for each sum into L2, while the sums are made.
  __forceinline__ void prefetch(const Own& at) const {
    Program::Inputs::for_each([&]<class A>(A /*input*/) {
      constexpr pointwise::AccessConfig kInput = A::kConfig;
      constexpr int kLine = tile::kPanelRowBytes / sizeof(typename A::Stored);
      if constexpr (kWidth == 2 && !kConfig.scatters &&
                    kInput.pattern == pointwise::Pattern::kVector && (kInput.loop_mask & 2) != 0) {
        const pointwise::Operand& operand = operands_[kInput.operand];
        const int lane = tile::lane_index();
#pragma unroll
        for (int block = 0; block < kBlocks; ++block) {
#pragma unroll
          for (int first = 0; first < kSpan; first += 2 * kLine) {
            const Place place =
                nearest_place(at, first_row(at, block) + lane % 16,
                              at.column + tile::lesser(first + lane / 16 * kLine, kSpan - 1));
            tile::prefetch(static_cast<typename A::Stored*>(operand.address) +
                           place.template offset<kInput>(operand));
          }
        }
      }
    });
  }

  __forceinline__ void write(const Own& at, const Sums<kConfig>& sums) {
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      const i32 row = first_row(at, block);
      if (row - 16 * (warp_ % Buffers::kWarps) >= at.row_end || at.column >= at.column_end) return;
      Strip strip = {Totals(operands_)};
#pragma unroll
      for (int next = 0; next < kSpan; next += kChunk) {
        // TMA can cut a box's rows short but not its columns, where the last overlaps instead.
        const int chunk = kConfig.swapped ? next : tile::lesser(next, kSpan - kChunk);
        const int width = tile::lesser(kChunk, kSpan - chunk);
        if (next % tile::greater(kConfig.quantization.block, 1) == 0 &&
            at.column + next >= at.column_end)
          break;
#pragma unroll
        for (int run = 0; run < width; run += kConfig.load_run) {
          write_run(at, sums, {block, row, chunk + run, next, run}, strip);
        }
        send(at, strip.panels, row, at.column + chunk, width);
      }
      if constexpr (kConfig.folds_columns) {
#pragma unroll
        for (int half = 0; half < (kConfig.folds_rows ? 1 : 2); ++half) {
          const i32 own = row + (kConfig.folds_rows ? 0 : tile::fragment_row(half));
          store_total(strip.totals, at, half, 0, own, at.column);
        }
      }
    }
  }

  __forceinline__ void finish() const { buffers_.finish(); }

 private:
  /// What a warp collects from its 16 rows.
  struct Strip {
    Totals totals;
    Panel panels[kMostStaged];
    Quantizer<kConfig> quantizer;
  };

  /// Columns of a warp's strip. Those before `first_new` were in the chunk before too.
  struct Run {
    int block;
    i32 row;
    int first, first_new, in_chunk;
  };

  [[nodiscard]] __forceinline__ i32 first_row(const Own& at, int block) const {
    return at.row + block * kConfig.left().lines + 16 * warp_;
  }

  static __forceinline__ Place place_of(const Own& at, i32 row, i32 column) {
    Place place = {};
    place.at[kConfig.swapped ? 0 : 1] = row;
    place.at[kConfig.swapped ? 1 : 0] = column;
#pragma unroll
    for (int i = 0; i < kBatchDims; ++i) place.at[2 + i] = at.batch[i];
    return place;
  }

  /// A unit past the edge reads the inputs of the last one inside.
  static __forceinline__ Place nearest_place(const Own& at, i32 row, i32 column) {
    return place_of(at, tile::lesser(row, at.row_end - 1),
                    tile::lesser(column, at.column_end - kWidth));
  }

  /// Moves a place to the row that it is scattered to. False if there is none.
  __forceinline__ bool follow_scatter(Place& place) const {
    if constexpr (!kConfig.scatters) return true;
    const i32 target = parameters_.scatter[static_cast<i32>(place.at[1])];
    place.at[1] = tile::greater(target, 0);
    return target >= 0;
  }

  __forceinline__ void store_total(Totals& totals, const Own& at, int half, int k, i32 row,
                                   i32 column) const {
    Place place = place_of(at, kConfig.folds_rows ? row / 16 : row,
                           kConfig.folds_columns ? column / kSpan : column);
    totals.store(half, k, place,
                 row < at.row_end && column < at.column_end && follow_scatter(place));
  }

  /// Calls `body(i, access)` for the staged outputs.
  template <class Body>
  static __forceinline__ void for_each_staged(const Body& body) {
    Program::Outputs::for_each([&]<class A>(A access) {
      constexpr int kPlace = kConfig.staged_place(A::kConfig.slot);
      if constexpr (kPlace >= 0) body(kPlace, access);
    });
  }

  /// Pairs of columns would take four times the passes through L1, which wgmma's reads share.
  template <class A>
  __forceinline__ void load_wide(A /*input*/, const Own& at, i32 row, i32 first,
                                 Unit* units) const {
    using Eight = pointwise::Pack<typename A::Stored, 8>;
    const pointwise::Operand& operand = operands_[A::kConfig.operand];
#pragma unroll
    for (int i = 0; i < kConfig.load_run / 16; ++i) {
      const i32 column = first + i / 2 * 32 + tile::thread_index() % 4 * 8;
      Place place = nearest_place(at, row + i % 2 * 8, tile::lesser(column, at.column_end - 8));
      follow_scatter(place);
      const Eight eight = Eight::at(operand.address, place.template offset<A::kConfig>(operand));
#pragma unroll
      for (int k = 0; k < 4; ++k) word_of<A>(units, i, k) = eight.words[k];
    }
  }

  template <class A>
  static __forceinline__ void deal(A /*input*/, Unit* units, int first) {
#pragma unroll
    for (int i = first; i < first + 2; ++i) {
      u32 words[4];
#pragma unroll
      for (int k = 0; k < 4; ++k) words[k] = word_of<A>(units, i, k);
      tile::transpose_in_quad(words);
#pragma unroll
      for (int k = 0; k < 4; ++k) word_of<A>(units, i, k) = words[k];
    }
  }

  /// Of the `k`-th eight among 32 columns. `i` counts the thread's two rows, and then the 32s.
  template <class A>
  static __forceinline__ u32& word_of(Unit* units, int i, int k) {
    return static_cast<pointwise::Input<A, kWidth>&>(units[i / 2 * 8 + 2 * k + i % 2])
        .pack()
        .words[0];
  }

  __forceinline__ void write_run(const Own& at, const Sums<kConfig>& sums, const Run& run,
                                 Strip& strip) {
    using Values = tile::Accumulator<kConfig.load_run>;
    const i32 own_row = run.row + tile::fragment_row(0);
    const i32 own_column = at.column + run.first + tile::fragment_column();
    const auto row_of = [&](int i) { return own_row + 8 * Values::half(i); };
    const auto column_of = [&](int i) { return own_column + Values::column(i); };

    Unit units[Values::kCount / kWidth];
    Program::Inputs::for_each([&]<class A>(A input) {
      if constexpr ((kConfig.wide_inputs >> A::kConfig.slot & 1) != 0) {
        load_wide(input, at, own_row, at.column + run.first, units);
      } else {
#pragma unroll
        for (int i = 0; i < Values::kCount; i += kWidth) {
          Place place = nearest_place(at, row_of(i), column_of(i));
          follow_scatter(place);
          static_cast<pointwise::Input<A, kWidth>&>(units[i / kWidth]).load({}, operands_, place);
        }
      }
    });
    float pairs[kMostStaged][2];
#pragma unroll
    for (int i = 0; i < Values::kCount; i += kWidth) {
      Program::Inputs::for_each([&]<class A>(A input) {
        if constexpr ((kConfig.wide_inputs >> A::kConfig.slot & 1) != 0) {
          if (i % 16 == 0) deal(input, units, i / 8);
        }
      });
      auto results =
          units[i / kWidth].apply([&]<int kSlot>(pointwise::Slot<kSlot> /*slot*/, int k) {
            const int product = kSlot < kConfig.products ? kSlot : 0;
            const int index = run.first / 2 + i + k;
            return kConfig.swapped ? sums[run.block + product][index]
                                   : sums[run.block][index + product * kSpan / 2];
          });
      const bool is_new = run.first + Values::column(i) >= run.first_new;
      const bool exists = is_new && row_of(i) < at.row_end && column_of(i) < at.column_end;
      Place place = place_of(at, row_of(i), column_of(i));
      if (exists && follow_scatter(place)) results.store({}, operands_, place);

      for_each_staged([&]<class A>(int staged, A access) {
#pragma unroll
        for (int k = 0; k < kWidth; ++k) pairs[staged][i % 2 + k] = results.of(access)[k];
        if ((i + kWidth) % 2 == 0) {
          strip.panels[staged].values[run.in_chunk / 4 + i / 2] =
              tile::pack<typename A::Stored>(pairs[staged][0], pairs[staged][1]);
        }
      });
      if constexpr (kConfig.quantization.block > 0)
        quantize(at, run, i, exists, results, strip.quantizer);
      strip.totals.add(results, exists, Values::half(i), i % 2);
      if (kConfig.folds_rows && !kConfig.folds_columns && is_new && (i + kWidth) % 4 == 0) {
#pragma unroll
        for (int k = 0; k < 2; ++k)
          store_total(strip.totals, at, 0, k, run.row, column_of(i / 4 * 4 + k));
      }
    }
  }

  template <class Results>
  __forceinline__ void quantize(const Own& at, const Run& run, int i, bool exists, Results& results,
                                Quantizer<kConfig>& quantizer) const {
    Program::Outputs::for_each([&]<class A>(A access) {
      if constexpr (A::kConfig.slot == kConfig.quantization.slot) {
#pragma unroll
        for (int k = 0; k < kWidth; ++k) {
          quantizer.set(
              run.first / 2 + i + k,
              exists ? pointwise::round_to<typename A::Stored>(results.of(access)[k]) : 0);
        }
      }
    });
    const int done = run.first + 2 * (i + kWidth);
    if (done % quantizer.kGroup == 0)
      quantizer.encode(parameters_.quantized, at, run.row, done - quantizer.kGroup);
  }

  __forceinline__ void send(const Own& at, const Panel* panels, i32 row, i32 column, int width) {
    const i32 first = kConfig.swapped ? column : row;
    const i32 end = kConfig.swapped ? tile::lesser(column + width, at.column_end) : at.row_end;
    const i32 across = kConfig.swapped ? row - warp_ % 4 * 16 : column;
    for_each_staged([&](int staged, auto /*access*/) {
      const Matrix& output = parameters_.outputs[staged];
      buffers_.fill(panels[staged], width);
      if constexpr (kConfig.scatters) {
        buffers_.scatter(parameters_, parameters_.output_data[staged], output, first, end, across);
      } else {
        buffers_.send(parameters_.output_maps[staged], output, at.start_in(output.batch_strides),
                      first, end, across);
      }
    });
  }

  const Parameters& parameters_;
  const pointwise::Operand* operands_;
  Buffers buffers_;
  /// Among those that share the tile.
  int warp_;
};

}  // namespace treadle::matmul
