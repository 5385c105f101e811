#include "engines/norm/cuda_program.h"

#include <algorithm>
#include <utility>

#include "support/text.h"

namespace treadle::engines {

using codegen::Access;
using codegen::Fold;
using pointwise::Pattern;

ChainProgram::ChainProgram(const codegen::RowChain& chain, DeviceProgram program)
    : DeviceProgram(std::move(program)) {
  config.is_large = is_large();
  for (std::size_t i = 0; i < accesses.size(); ++i) {
    if (std::ranges::count(chain.bit_tensors, accesses[i].id) > 0) {
      bit_accesses |= std::uint64_t{1} << i;
    }
  }
}

bool ChainProgram::holds_bits(const graph::Operand& operand) const {
  const auto access = std::ranges::find(accesses, operand.id, &Access::id);
  return access != accesses.end() && is_bits(static_cast<int>(access - accesses.begin()));
}

bool ChainProgram::is_streamed(int access) const {
  const auto moves = [access](const Loop& loop) {
    return loop.strides[access] != 0 || loop.size == 1;
  };
  return accesses[access].source == Access::Source::kMemory && accesses[access].id >= 0 &&
         accesses[access].fold == Fold::kNone && std::ranges::all_of(loops, moves);
}

int ChainProgram::pack_bytes(int access) const {
  if (is_bits(access)) return 4;
  const int bytes = size_of(accesses[access].type);
  return configs[access].pattern == Pattern::kVector ? bytes * config.width : bytes;
}

bool ChainProgram::choose_width(const codegen::RowChain& chain) {
  const Loop& columns = loops[config.columns_are_reduced ? config.kept_loops : 0];
  const auto count = static_cast<int>(accesses.size());
  // A unit must fill the byte that it writes bits to.
  const bool writes_bits = bit_accesses >> chain.region.inputs.size() != 0;
  int width = bit_accesses != 0 ? 8 : 16;
  for (int i = 0; i < count; ++i) {
    if (!is_streamed(i)) continue;
    if (!writes_bits) width = std::min(width, 16 / size_of(accesses[i].type));
    while (width > 1 && !takes_vectors(*this, i, width)) width /= 2;
  }
  while (columns.size % width != 0) width /= 2;
  config.width = width;

  bool reaches_bits = !writes_bits || width == 8;
  for (int i = 0; i < count; ++i) {
    Pattern& pattern = configs[i].pattern;
    if (pattern != Pattern::kScattered) continue;
    if (accesses[i].id < 0 || accesses[i].fold != Fold::kNone) {
      pattern = Pattern::kRegister;
    } else if (columns.strides[i] == 0) {
      pattern = Pattern::kUniform;
    } else if (takes_vectors(*this, i, width)) {
      pattern = Pattern::kVector;
    }
    if (is_bits(i)) reaches_bits = reaches_bits && is_streamed(i) && pattern == Pattern::kVector;
  }
  return reaches_bits;
}

std::string ChainProgram::declarations(const codegen::RowChain& chain) const {
  return support::concat(text(chain.region, "Plain"),
                         "using Program = treadle::pointwise::WithBits<Plain, ", bit_accesses,
                         "ULL>;\n");
}

}  // namespace treadle::engines
