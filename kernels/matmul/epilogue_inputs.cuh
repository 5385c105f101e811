// Where a thread's sums lie among the epilogue's tensors, and its inputs for a run of columns.
#pragma once

#include "matmul/tiles.cuh"
#include "pointwise/unit.cuh"
#include "tile/ptx/copy.cuh"
#include "tile/warp.cuh"

namespace treadle::matmul {

template <Config kConfig, class Program>
struct Places {
  using Place = pointwise::Position<Program::kConfig>;
  static constexpr int kBatchDims = Place::kLoops - 2;
  static constexpr int kWidth = Program::kConfig.width;
  using Own = Tile<kBatchDims>;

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
  static __forceinline__ bool follow_scatter(const Parameters& p, Place& place) {
    if constexpr (!kConfig.scatters) return true;
    const i32 target = scattered_row<kConfig>(p, static_cast<i32>(place.at[1]), place.at + 2);
    place.at[1] = tile::greater(target, 0);
    return target >= 0;
  }
};

template <Config kConfig, class Program>
class RunInputs {
  using Where = Places<kConfig, Program>;
  using Own = typename Where::Own;
  using Values = tile::Accumulator<kConfig.load_run>;
  static constexpr int kWidth = Where::kWidth;

  template <class A>
  static constexpr bool kIsWide = (kConfig.wide_inputs >> A::kConfig.slot & 1) != 0;

 public:
  /// Brings the inputs that have a value for each sum into L2, for the warp's 16 rows from `row`.
  static __forceinline__ void prefetch(const pointwise::Operand* operands, const Own& at, i32 row) {
    Program::Inputs::for_each([&]<class A>(A /*input*/) {
      constexpr pointwise::AccessConfig kInput = A::kConfig;
      if constexpr (kWidth == 2 && !kConfig.scatters &&
                    kInput.pattern == pointwise::Pattern::kVector && (kInput.loop_mask & 2) != 0) {
        constexpr int kLine = tile::kPanelRowBytes / sizeof(typename A::Stored);
        constexpr int kSpan = kConfig.right().span();
        const pointwise::Operand& operand = operands[kInput.operand];
        const int lane = tile::lane_index();
#pragma unroll
        for (int first = 0; first < kSpan; first += 2 * kLine) {
          const auto place = Where::nearest_place(
              at, row + lane % 16, at.column + tile::lesser(first + lane / 16 * kLine, kSpan - 1));
          tile::prefetch(static_cast<typename A::Stored*>(operand.address) +
                         place.template offset<kInput>(operand));
        }
      }
    });
  }

  /// The wide inputs, or else the others, of the warp's rows and columns from `row` and `column`.
  template <bool kWide>
  __forceinline__ void load(const Parameters& p, const pointwise::Operand* operands, const Own& at,
                            i32 row, i32 column) {
    const auto place_of = [&](int half, i32 own_column) {
      auto place = Where::nearest_place(at, row + tile::fragment_row(half), own_column);
      Where::follow_scatter(p, place);
      return place;
    };
    Program::Inputs::for_each([&]<class A>(A /*input*/) {
      if constexpr (kWide && kIsWide<A>) {
        const pointwise::Operand& operand = operands[A::kConfig.operand];
#pragma unroll
        for (int i = 0; i < kConfig.load_run / 16; ++i) {
          const auto place = place_of(
              i % 2,
              tile::lesser(column + i / 2 * 32 + tile::thread_index() % 4 * 8, at.column_end - 8));
          const auto eight = pointwise::Pack<typename A::Stored, 8>::at(
              operand.address, place.template offset<A::kConfig>(operand));
#pragma unroll
          for (int k = 0; k < 4; ++k) word<A>(i, k) = eight.words[k];
        }
      } else if constexpr (!kWide && !kIsWide<A>) {
#pragma unroll
        for (int i = 0; i < Values::kCount; i += kWidth) {
          input<A>(i / kWidth)
              .load(
                  {}, operands,
                  place_of(Values::half(i), column + tile::fragment_column() + Values::column(i)));
        }
      }
    });
  }

  /// The unit of values `i` and on. They must be asked for in order.
  __forceinline__ const auto& unit(int i) {
    Program::Inputs::for_each([&]<class A>(A /*input*/) {
      if constexpr (kIsWide<A>) {
        if (i % 16 < 4) deal<A>(i / 16 * 2 + Values::half(i));
      }
    });
    return units_[i / kWidth];
  }

 private:
  template <class A>
  __forceinline__ pointwise::Input<A, kWidth>& input(int unit) {
    return units_[unit];
  }

  /// Of the `k`-th eight among 32 columns. `i` counts the thread's two rows, and then the 32s.
  template <class A>
  __forceinline__ u32& word(int i, int k) {
    return input<A>(i / 2 * 8 + 2 * k + i % 2).pack().words[0];
  }

  template <class A>
  __forceinline__ void deal(int i) {
    u32 words[4] = {word<A>(i, 0), word<A>(i, 1), word<A>(i, 2), word<A>(i, 3)};
    tile::transpose_in_quad(words);
#pragma unroll
    for (int k = 0; k < 4; ++k) word<A>(i, k) = words[k];
  }

  pointwise::Unit<Program, kWidth> units_[Values::kCount / kWidth];
};

}  // namespace treadle::matmul
