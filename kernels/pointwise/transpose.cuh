// A region with inputs that are dense along the rows, loop 1, where the results are dense along the
// columns. A block reads a tile of each into shared memory with its lanes along the rows, and then
// computes with its lanes along the columns. Units have one element, so any alignment serves.
#pragma once

#include "pointwise/unit.cuh"

namespace treadle::pointwise {

template <class Program>
class Transposition {
 public:
  __forceinline__ Transposition(const Nest& nest, const Operand* operands, i64 block)
      : nest_(nest), operands_(operands), corner_(Place::of_kept(nest, static_cast<Index>(block))) {
    corner_.at[0] *= kTileSide;
    corner_.at[1] *= kTileSide;
    columns_ = tile::lesser<Index>(static_cast<Index>(nest.columns) - corner_.at[0], kTileSide);
    rows_ = tile::lesser<Index>(static_cast<Index>(nest.rows) - corner_.at[1], kTileSide);
  }

  template <class A>
  __forceinline__ void stage(A /*access*/) const {
    if constexpr (A::kConfig.pattern == Pattern::kStaged) {
      using Element = Pack<typename A::Stored, 1>;
      const Operand& operand = operands_[A::kConfig.operand];
      Element elements[kTileSide / kLines];
#pragma unroll
      for (int i = 0; i < kTileSide / kLines; ++i) {
        const Place place = place_of(tile::lesser(lane(), rows_ - 1),
                                     tile::lesser(line() + i * kLines, columns_ - 1));
        elements[i] = Element::at(operand.address, place.template offset<A::kConfig>(operand));
      }
#pragma unroll
      for (int i = 0; i < kTileSide / kLines; ++i) {
        staged_element<A>(lane(), line() + i * kLines) = elements[i];
      }
    }
  }

  __forceinline__ void compute() const {
    if (lane() >= columns_) return;
    const auto locate = [this](int row) { return place_of(row, lane()); };
#pragma unroll 1
    for (int row = line(); row < rows_; row += kLines * Program::kConfig.unroll) {
      run_units<Program, 1, Program::kConfig.unroll, int>(nest_, operands_, row, kLines, rows_,
                                                          locate, Discard{});
    }
  }

 private:
  using Place = Position<Program::kConfig>;
  using Index = typename Place::Index;
  static constexpr int kLines = Program::kConfig.threads / kTileSide;

  static __forceinline__ int lane() { return tile::thread_index() & (kTileSide - 1); }
  static __forceinline__ int line() { return static_cast<u32>(tile::thread_index()) / kTileSide; }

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
  for_each_block<Program::kConfig>(nest, [&](i64 block) {
    const Transposition<Program> work(nest, operands, block);
    Program::Inputs::for_each([&](auto access) { work.stage(access); });
    tile::sync_block();
    work.compute();
    if constexpr (Program::kConfig.is_large) tile::sync_block();
  });
}

}  // namespace treadle::pointwise
