// A region with inputs that are dense along the rows, loop 1, where the results are dense along the
// columns. A block reads a tile of each into shared memory with its lanes along the rows, and then
// computes with its lanes along the columns. Each side has the widest accesses that it allows.
#pragma once

#include "pointwise/unit.cuh"

namespace treadle::pointwise {

template <class Program>
class Transposition {
 public:
  __forceinline__ Transposition(const Nest& nest, const Operand* operands, i64 block)
      : nest_(nest), operands_(operands), corner_(Place::of_kept(nest, static_cast<Index>(block))) {
    const Index fast = corner_.at[0] * kTileSide;
    const Index slow = corner_.at[1] * kTileSide;
    corner_.at[0] = nest.goes_down ? slow : fast;
    corner_.at[1] = nest.goes_down ? fast : slow;
    columns_ = tile::lesser<Index>(static_cast<Index>(nest.columns) - corner_.at[0], kTileSide);
    rows_ = tile::lesser<Index>(static_cast<Index>(nest.rows) - corner_.at[1], kTileSide);
  }

  template <int kStagedWidth, int kWidth, int kUnroll>
  __forceinline__ void run() const {
    Program::Inputs::for_each([&]<class A>(A) {
      if constexpr (A::kConfig.pattern == Pattern::kStaged) {
        stage<A, tile::lesser<int>(kStagedWidth, 16 / sizeof(typename A::Stored))>();
      }
    });
    tile::sync_block();
    compute<kWidth, kUnroll>();
  }

 private:
  using Place = Position<Program::kConfig>;
  using Index = typename Place::Index;

  /// The threads lie in lines across the tile, each with `kWidth` elements.
  template <int kWidth>
  static constexpr int kLines = Program::kConfig.threads* kWidth / kTileSide;
  template <int kWidth>
  static __forceinline__ int along() {
    return static_cast<u32>(tile::thread_index()) * kWidth % kTileSide;
  }
  template <int kWidth>
  static __forceinline__ int line() {
    return static_cast<u32>(tile::thread_index()) * kWidth / kTileSide;
  }

  template <class A, int kWidth>
  __forceinline__ void stage() const {
    using Elements = Pack<typename A::Stored, kWidth>;
    // The fallback for misaligned addresses should not set the kernel's count of registers.
    constexpr int kAll = tile::ceil_div(kTileSide, kLines<kWidth>);
    constexpr int kAtOnce = kWidth == 1 && Program::kConfig.staged_width > 1 ? 4 : kAll;
    const Operand& operand = operands_[A::kConfig.operand];
    const int row = along<kWidth>();
#pragma unroll 1
    for (int first = line<kWidth>(); first < kTileSide; first += kAtOnce * kLines<kWidth>) {
      Elements elements[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const Place place = place_of(tile::lesser(row, rows_ - kWidth),
                                     tile::lesser(first + i * kLines<kWidth>, columns_ - 1));
        elements[i] = Elements::at(operand.address, place.template offset<A::kConfig>(operand));
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        auto* words = reinterpret_cast<typename Elements::Word*>(
            &staged_element<A>(row, first + i * kLines<kWidth>));
#pragma unroll
        for (const auto word : elements[i].words) *words++ = word;
      }
    }
  }

  template <int kWidth, int kUnroll>
  __forceinline__ void compute() const {
    if (along<kWidth>() >= columns_) return;
    const auto locate = [this](int row) { return place_of(row, along<kWidth>()); };
#pragma unroll 1
    for (int row = line<kWidth>(); row < rows_; row += kLines<kWidth> * kUnroll) {
      run_units<Program, kWidth, kUnroll, int>(nest_, operands_, row, kLines<kWidth>, rows_, locate,
                                               Discard{});
    }
  }

  [[nodiscard]] __forceinline__ Place place_of(int row, int column) const {
    Place place = corner_;
    place.at[0] += column;
    place.at[1] += row;
    return place;
  }

  const Nest& nest_;
  const Operand* operands_;
  Place corner_;
  int columns_, rows_;
};

template <class Program>
__forceinline__ void transpose(const Nest& nest, const Operand* operands) {
  tile::wait_for_previous_grid();
  for_each_block<Program::kConfig>(nest, [&](i64 block) {
    const Transposition<Program> work(nest, operands, block);
    if (nest.pass == Pass::kUnits) {
      work.template run<Program::kConfig.staged_width, Program::kConfig.width,
                        Program::kConfig.unroll>();
    } else if constexpr (Program::kConfig.staged_width * Program::kConfig.width > 1) {
      work.template run<1, 1, 1>();
    }
    if constexpr (Program::kConfig.is_large) tile::sync_block();
  });
}

}  // namespace treadle::pointwise
