// Makes one side by running a pointwise program on its way to the tensor cores.
#pragma once

#include "matmul_sm80/loader.cuh"
#include "pointwise/unit.cuh"

namespace treadle::matmul_sm80 {

/// Where in a matrix this thread's chunks are, or those of a neighbour in the row. The Program's
/// outermost loop is the view, if there are two.
template <Config kConfig, bool kIsLeft, int kBatchDims>
class MatrixPlaces {
  using Own = Chunks<kConfig, kIsLeft>;
  static constexpr Side kSide = Own::kSide;
  static constexpr int kWidth = Own::kChunk;

 public:
  __forceinline__ explicit MatrixPlaces(const Tile<kBatchDims>& at) : at_(at) {}

  [[nodiscard]] __forceinline__ bool is_inside(int chunk, i32 depth, i32 neighbour = 0) const {
    return Own::row_of(chunk, depth) < Own::rows_of(at_).count &&
           Own::column_of(depth, neighbour) < Own::columns_of(at_).count;
  }

  /// A chunk past an edge has the place of the last one inside.
  template <class Program>
  [[nodiscard]] __forceinline__ auto of(int chunk, i32 depth, i32 neighbour = 0) const {
    const Range rows = Own::rows_of(at_);
    const Range columns = Own::columns_of(at_);
    auto place = at_.template place<Program>(
        rows.first + tile::lesser(Own::row_of(chunk, depth), rows.count - 1),
        columns.first + tile::lesser(Own::column_of(depth, neighbour), columns.count - kWidth));
    if constexpr (kSide.views > 1) place.at[2 + kBatchDims] = chunk / Own::kPasses;
    return place;
  }

 private:
  const Tile<kBatchDims>& at_;
};

/// A chunk is one unit of the Program, and lies wholly inside the side or outside. Inputs that
/// are not staged wait in registers.
template <Config kConfig, bool kIsLeft, class Program, class Places>
class Prologue {
  using Own = Chunks<kConfig, kIsLeft>;
  static constexpr Side kSide = Own::kSide;
  static constexpr int kWidth = Own::kChunk;
  static_assert(Program::kConfig.width == kWidth);

  template <class A>
  static constexpr int kInputBytes = sizeof(typename A::Stored) * kWidth;

 public:
  __forceinline__ Prologue(const pointwise::Operand* operands, const Places& places)
      : operands_(operands + kSide.first_operand), places_(places) {
#pragma unroll
    for (int chunk = 0; chunk < Own::kCount; ++chunk) fetch_others(chunk, 0);
  }

  /// As in Loader, for the staged inputs.
  __forceinline__ void fill(u32 stage, int part, int parts) {
    const u32 shared = tile::shared_address(tile::shared_memory());
#pragma unroll
    for (int chunk = 0; chunk < Own::kCount; ++chunk) {
      if (!Own::is_due(chunk, part, parts)) continue;
      for_each_piece(stage, chunk, [&]<class A, class Piece>(A, Piece, int turn, i32 offset) {
        // Neighbours copy for each other, so that an instruction reads whole sectors.
        constexpr u32 kPieces = kInputBytes<A> / sizeof(Piece);
        constexpr u32 kGroup = tile::lesser(kPieces, Own::kPerRow);
        const u32 member = tile::thread_index() % kGroup;
        const i32 piece = (turn * kGroup + member) % kPieces;
        const i32 neighbour = (turn * kGroup + member) / kPieces - member;
        const pointwise::Operand& operand = operands_[A::kConfig.operand];
        const auto* const first = static_cast<const typename A::Stored*>(operand.address) +
                                  places_.template of<Program>(chunk, filled_, neighbour)
                                      .template offset<A::kConfig>(operand);
        tile::copy_async<sizeof(Piece)>(
            shared + offset + ((piece - turn) * kConfig.threads() + neighbour) * i32{sizeof(Piece)},
            reinterpret_cast<const Piece*>(first) + piece,
            places_.is_inside(chunk, filled_, neighbour) ? sizeof(Piece) : 0);
      });
    }
    if (part + 1 == parts) filled_ += kConfig.depth();
  }

  /// Turns one of `parts` shares of the inputs in a stage into the side in a slot.
  __forceinline__ void compute(u32 stage, u32 slot, int part, int parts) {
#pragma unroll
    for (int chunk = 0; chunk < Own::kCount; ++chunk) {
      if (!Own::is_due(chunk, part, parts)) continue;
      auto unit = units_[chunk];
      for_each_piece(stage, chunk, [&]<class A, class Piece>(A, Piece, int piece, i32 offset) {
        const Piece words = in_shared<Piece>(offset);
        constexpr int kWords = sizeof(Piece) / sizeof(words.values[0]);
#pragma unroll
        for (int i = 0; i < kWords; ++i) {
          input_of<A>(unit).pack().words[piece * kWords + i] = words.values[i];
        }
      });
      auto pack = packed(unit.apply());
#pragma unroll
      for (auto& word : pack.words) word = places_.is_inside(chunk, computed_) ? word : 0;
      in_shared<decltype(pack)>(Own::offset_of(slot + Own::first_offset(), chunk)) = pack;
      fetch_others(chunk, computed_ + kConfig.depth());
    }
    if (part + 1 == parts) computed_ += kConfig.depth();
  }

 private:
  template <class A>
  static __forceinline__ auto& input_of(pointwise::Input<A, kWidth>& input) {
    return input;
  }

  template <class A>
  static __forceinline__ auto packed(pointwise::Results<pointwise::List<A>, kWidth> results) {
    return pointwise::Pack<typename A::Stored, kWidth>::of(results.of(A{}));
  }

  /// Calls `visit(access, a piece's type, its number, its offset)` for each copy that a chunk's
  /// staged inputs take. The threads' pieces lie side by side.
  template <class Visit>
  static __forceinline__ void for_each_piece(u32 stage, int chunk, const Visit& visit) {
    i32 start = kConfig.staged_at(kIsLeft) + chunk * kConfig.threads() * kSide.input_bytes;
    Program::Inputs::for_each([&]<class A>(A access) {
      if constexpr (is_staged(A::kConfig, kInputBytes<A>)) {
        using Word = typename pointwise::Pack<typename A::Stored, kWidth>::Word;
        constexpr int kBytes = tile::lesser(kInputBytes<A>, kChunkBytes);
        const i32 own = static_cast<i32>(stage) + tile::thread_index() * kBytes;
#pragma unroll
        for (int piece = 0; piece < kInputBytes<A> / kBytes; ++piece) {
          visit(access, Run<Word, kBytes / sizeof(Word)>{}, piece, own + start);
          start += kConfig.threads() * kBytes;
        }
      }
    });
  }

  __forceinline__ void fetch_others(int chunk, i32 depth) {
    Program::Inputs::for_each([&]<class A>(A /*access*/) {
      if constexpr (!is_staged(A::kConfig, kInputBytes<A>)) {
        input_of<A>(units_[chunk]).load({}, operands_, places_.template of<Program>(chunk, depth));
      }
    });
  }

  const pointwise::Operand* operands_;
  Places places_;
  /// Depths so far.
  i32 filled_ = 0, computed_ = 0;
  pointwise::Unit<Program, kWidth> units_[Own::kCount] = {};
};

}  // namespace treadle::matmul_sm80
