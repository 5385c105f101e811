// Runs the epilogue on a warp's sums where they lie, in registers. Up to three 16-bit results leave
// through the output buffers; any others are stored directly.
#pragma once

#include "matmul/epilogue_inputs.cuh"
#include "matmul/folds.cuh"
#include "matmul/output_buffers.cuh"
#include "matmul/quantizer.cuh"
#include "matmul/sums.h"

namespace treadle::matmul {

template <Config kConfig, class Program>
class Epilogue {
  using Where = Places<kConfig, Program>;
  using Inputs = RunInputs<kConfig, Program>;
  using Buffers = OutputBuffers<kConfig>;
  using Totals = StripTotals<kConfig, Program>;
  static constexpr int kWidth = Program::kConfig.width;
  static constexpr int kSpan = kConfig.right().span();
  static constexpr int kChunk = kConfig.staged > 0 ? tile::kPanelColumns : kSpan;
  static constexpr int kBlocks = kConfig.left().is_paired ? 1 : kConfig.row_blocks;

 public:
  static constexpr int kBatchDims = Where::kBatchDims;
  using Own = Tile<kBatchDims>;

  /// `warp` counts through the consumers' warps.
  __forceinline__ Epilogue(const Parameters& parameters, const pointwise::Operand* operands,
                           int warp)
      : parameters_(parameters),
        operands_(operands),
        buffers_(warp),
        warp_(warp % (4 * kConfig.consumers_of_tile())) {}

  __forceinline__ void prefetch(const Own& at) const {
#pragma unroll
    for (int block = 0; block < kBlocks; ++block)
      Inputs::prefetch(operands_, at, first_row(at, block));
  }

  __forceinline__ void write(const Own& at, const Sums<kConfig>& sums) {
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      const i32 row = first_row(at, block);
      if (row - 16 * (warp_ % Buffers::kWarps) >= at.row_end || at.column >= at.column_end) return;
      Strip strip = {Totals(operands_)};
      Inputs coming;
      coming.template load<true>(parameters_, operands_, at, row, at.column);
#pragma unroll
      for (int next = 0; next < kSpan; next += kChunk) {
        const int chunk = chunk_from(next);
        const int width = tile::lesser(kChunk, kSpan - chunk);
        if (next % tile::greater(kConfig.quantization.block, 1) == 0 &&
            at.column + next >= at.column_end)
          break;
#pragma unroll
        for (int run = 0; run < width; run += kConfig.load_run) {
          Inputs inputs = coming;
          inputs.template load<false>(parameters_, operands_, at, row, at.column + chunk + run);
          const bool ends_chunk = run + kConfig.load_run >= width;
          if (kConfig.wide_inputs != 0 && (!ends_chunk || next + kChunk < kSpan)) {
            const int first =
                ends_chunk ? chunk_from(next + kChunk) : chunk + run + kConfig.load_run;
            coming.template load<true>(parameters_, operands_, at, row, at.column + first);
            // Else ptxas moves each load down to its use.
            tile::sync_warp();
          }
          write_run(at, sums, {block, row, chunk + run, next, run}, inputs, strip);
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

  /// TMA can cut a box's rows short but not its columns, where the last chunk overlaps instead.
  static constexpr int chunk_from(int column) {
    return kConfig.swapped ? column : tile::lesser(column, kSpan - kChunk);
  }

  [[nodiscard]] __forceinline__ i32 first_row(const Own& at, int block) const {
    return at.row + block * kConfig.left().lines + 16 * warp_;
  }

  __forceinline__ void store_total(Totals& totals, const Own& at, int half, int k, i32 row,
                                   i32 column) const {
    auto place = Where::place_of(at, kConfig.folds_rows ? row / 16 : row,
                                 kConfig.folds_columns ? column / kSpan : column);
    totals.store(
        half, k, place,
        row < at.row_end && column < at.column_end && Where::follow_scatter(parameters_, place));
  }

  /// Calls `body(i, access)` for the staged outputs.
  template <class Body>
  static __forceinline__ void for_each_staged(const Body& body) {
    Program::Outputs::for_each([&]<class A>(A access) {
      constexpr int kPlace = kConfig.staged_place(A::kConfig.slot);
      if constexpr (kPlace >= 0) body(kPlace, access);
    });
  }

  __forceinline__ void write_run(const Own& at, const Sums<kConfig>& sums, const Run& run,
                                 Inputs& inputs, Strip& strip) {
    using Values = tile::Accumulator<kConfig.load_run>;
    const i32 own_row = run.row + tile::fragment_row(0);
    const i32 own_column = at.column + run.first + tile::fragment_column();
    const auto row_of = [&](int i) { return own_row + 8 * Values::half(i); };
    const auto column_of = [&](int i) { return own_column + Values::column(i); };

    float pairs[kMostStaged][2];
#pragma unroll
    for (int i = 0; i < Values::kCount; i += kWidth) {
      auto results = inputs.unit(i).apply([&]<int kSlot>(pointwise::Slot<kSlot> /*slot*/, int k) {
        const int product = kSlot < kConfig.products ? kSlot : 0;
        const int index = run.first / 2 + i + k;
        return kConfig.swapped ? sums[run.block + product][index]
                               : sums[run.block][index + product * kSpan / 2];
      });
      const bool is_new = run.first + Values::column(i) >= run.first_new;
      const bool exists = is_new && row_of(i) < at.row_end && column_of(i) < at.column_end;
      auto place = Where::place_of(at, row_of(i), column_of(i));
      if (exists && Where::follow_scatter(parameters_, place)) results.store({}, operands_, place);

      for_each_staged([&]<class A>(int staged, A access) {
#pragma unroll
        for (int k = 0; k < kWidth; ++k) pairs[staged][i % 2 + k] = results.of(access)[k];
        if ((i + kWidth) % 2 == 0) {
          strip.panels[staged].values[run.in_chunk / 4 + i / 2] =
              tile::pack<typename A::Stored>(pairs[staged][0], pairs[staged][1]);
        }
        if ((i + kWidth) % 8 == 0 && staged < kOutputBuffers) {
          const int column = run.in_chunk + i / 8 * 16;
          if (column == 0 && staged == 0)
            buffers_.template open<kConfig.staged == 1 ? kConfig.buffers - 1 : 0>();
          buffers_.put(staged, strip.panels[staged], column);
        }
      });
      if constexpr (kConfig.quantization.block > 0) quantize(at, run, i, results, strip.quantizer);
      strip.totals.add(results, exists, Values::half(i), i % 2);
      if (kConfig.folds_rows && !kConfig.folds_columns && is_new && (i + kWidth) % 4 == 0) {
#pragma unroll
        for (int k = 0; k < 2; ++k)
          store_total(strip.totals, at, 0, k, run.row, column_of(i / 4 * 4 + k));
      }
    }
  }

  template <class Results>
  __forceinline__ void quantize(const Own& at, const Run& run, int i, Results& results,
                                Quantizer<kConfig>& quantizer) const {
    Program::Outputs::for_each([&]<class A>(A access) {
      if constexpr (A::kConfig.slot == kConfig.quantization.slot) {
#pragma unroll
        for (int k = 0; k < kWidth; ++k) {
          quantizer.set(run.first / 2 + i + k,
                        pointwise::round_to<typename A::Stored>(results.of(access)[k]));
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
      if (staged >= kOutputBuffers) {
        buffers_.template open<1>();
#pragma unroll
        for (int i = 0; i < width; i += 16) buffers_.put(staged, panels[staged], i);
      }
      if (staged % kOutputBuffers == 0) buffers_.close();
      if constexpr (kConfig.scatters) {
        buffers_.scatter(staged, parameters_, parameters_.output_data[staged], output, at, first,
                         end, across);
      } else {
        buffers_.send(staged, parameters_.output_maps[staged], output,
                      at.start_in(output.batch_strides), first, end, across);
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
