// Makes one side by running a pointwise program on its way from global to shared memory.
#pragma once

#include "matmul_sm80/loader.cuh"
#include "pointwise/unit.cuh"

namespace treadle::matmul_sm80 {

/// A chunk is one unit of the Program, and lies wholly inside the side or outside. The Program's
/// outermost loop is the view, if there are two. Registers hold the inputs of the next stage to
/// fill.
template <Config kConfig, bool kIsLeft, class Program, int kBatchDims>
class Prologue {
  using Own = Chunks<kConfig, kIsLeft>;
  static constexpr Side kSide = Own::kSide;
  static_assert(Program::kConfig.width == Own::kChunk);

 public:
  __forceinline__ Prologue(const pointwise::Operand* operands, const Tile<kBatchDims>& at)
      : operands_(operands + kSide.first_operand), at_(at) {
#pragma unroll
    for (int chunk = 0; chunk < Own::kCount; ++chunk) fetch(chunk, 0);
  }

  /// As in Loader, but the stage is written when it returns.
  __forceinline__ void fill(u32 stage, int part, int parts) {
#pragma unroll
    for (int chunk = 0; chunk < Own::kCount; ++chunk) {
      if (!Own::is_due(chunk, part, parts)) continue;
      const bool is_inside = row_of(chunk, depth_) < Own::rows_of(at_).count &&
                             column_of(depth_) < Own::columns_of(at_).count;
      auto pack = packed(units_[chunk].apply());
#pragma unroll
      for (auto& word : pack.words) word = is_inside ? word : 0;
      in_shared<decltype(pack)>(Own::offset_of(stage + Own::first_offset(), chunk)) = pack;
      fetch(chunk, depth_ + kConfig.depth());
    }
    if (part + 1 == parts) depth_ += kConfig.depth();
  }

 private:
  template <class Access>
  static __forceinline__ auto packed(
      pointwise::Results<pointwise::List<Access>, Own::kChunk> results) {
    return pointwise::Pack<typename Access::Stored, Own::kChunk>::of(results.of(Access{}));
  }

  static __forceinline__ i32 row_of(int chunk, i32 depth) {
    return Own::row() + chunk % Own::kPasses * Own::kPassRows + (kSide.along_depth ? 0 : depth);
  }
  static __forceinline__ i32 column_of(i32 depth) {
    return Own::column() + (kSide.along_depth ? depth : 0);
  }

  /// A chunk past an edge reads the inputs of the last one inside.
  __forceinline__ void fetch(int chunk, i32 depth) {
    const Range rows = Own::rows_of(at_);
    const Range columns = Own::columns_of(at_);
    auto place = at_.template place<Program>(
        rows.first + tile::lesser(row_of(chunk, depth), rows.count - 1),
        columns.first + tile::lesser(column_of(depth), columns.count - Own::kChunk));
    if constexpr (kSide.views > 1) place.at[2 + kBatchDims] = chunk / Own::kPasses;
    units_[chunk].load({}, operands_, place);
  }

  const pointwise::Operand* operands_;
  const Tile<kBatchDims>& at_;
  i32 depth_ = 0;
  pointwise::Unit<Program, Own::kChunk> units_[Own::kCount];
};

}  // namespace treadle::matmul_sm80
