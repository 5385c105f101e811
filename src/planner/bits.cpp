#include "planner/bits.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <numeric>

#include "engines/pointwise/engines.h"
#include "planner/neighbours.h"

namespace treadle::planner {
namespace {

using codegen::Access;
using codegen::Region;
using codegen::RowChain;
using graph::Dims;

constexpr int kByteBits = 8, kByteValues = 256;

bool is_in_memory(const Access& access) { return access.source == Access::Source::kMemory; }

bool is_laid_out(const Access& access, DataType type, const Dims& strides) {
  return is_in_memory(access) && access.type == type && access.offset == 0 &&
         access.strides == strides;
}

/// Whether a region with one input in memory turns every byte into its flags, or flags into their
/// byte. There are so few cases that it is run on them all, however its arithmetic is spelled.
bool converts_bits(Region region, bool packs) {
  std::array<std::uint8_t, kByteValues> bytes = {};
  std::array<std::uint8_t, std::size_t{kByteValues}*kByteBits> flags = {}, found = {};
  std::iota(bytes.begin(), bytes.end(), 0);
  for (std::size_t i = 0; i < flags.size(); ++i) flags[i] = i / kByteBits >> i % kByteBits & 1;
  region.dims[0] = kByteValues;
  for (Access& input : region.inputs) {
    input.dims = region.dims;
    input.id = is_in_memory(input) ? 0 : -1;
  }
  region.outputs[0].dims = region.dims;
  region.outputs[0].id = 1;
  const auto run = engines::kCpuRegion.build(region, {}, {{"threads", 1}});
  std::vector<std::max_align_t> workspace(run->workspace_bytes() / sizeof(std::max_align_t) + 1);
  const std::array<void*, 2> addresses = {packs ? flags.data() : bytes.data(), found.data()};
  run->run({addresses, workspace.data()});
  return packs ? std::equal(bytes.begin(), bytes.end(), found.begin()) : found == flags;
}

/// The tensor of bytes, if all that the region does is to pack or unpack the tensor of flags.
std::optional<int> bytes_of(const Region& region, int flags_id, bool packs) {
  const auto is_the_same_for_each_byte = [](const Access& input) {
    return input.source == Access::Source::kPosition && input.strides[0] == 0;
  };
  // Bits are copied in words of 4 bytes.
  if (region.dims.size() != 2 || region.dims[0] % 4 != 0 || region.dims[1] != kByteBits ||
      region.outputs.size() != 1 || std::ranges::count_if(region.inputs, is_in_memory) != 1 ||
      std::ranges::count_if(region.inputs, is_the_same_for_each_byte) + 1 !=
          std::ssize(region.inputs)) {
    return std::nullopt;
  }
  const Access& input = *std::ranges::find_if(region.inputs, is_in_memory);
  const Access& flags = packs ? input : region.outputs[0];
  const Access& bytes = packs ? region.outputs[0] : input;
  const bool is_conversion =
      flags.id == flags_id && is_laid_out(flags, DataType::kBool, {kByteBits, 1}) &&
      is_laid_out(bytes, DataType::kUInt8, {1, 0}) && converts_bits(region, packs);
  return is_conversion ? std::optional(bytes.id) : std::nullopt;
}

}  // namespace

void absorb_bits(const graph::TensorTable& tensors, std::vector<Step>& steps, int step,
                 const ChainFilter& is_served) {
  auto& chain = std::get<RowChain>(steps[step].problem);
  Neighbours neighbours(tensors, steps, step);
  const std::size_t inputs = chain.region.inputs.size();
  const auto access_of = [inputs](RowChain& any, std::size_t i) -> Access& {
    return i < inputs ? any.region.inputs[i] : any.region.outputs[i - inputs];
  };
  for (std::size_t i = 0; i < inputs + chain.region.outputs.size(); ++i) {
    const Access flags = access_of(chain, i);
    const auto is_of_flags = [&](const graph::OperandUse& use) {
      return owner_of(tensors, use.operand->id) == flags.id;
    };
    if (!is_in_memory(flags) || flags.type != DataType::kBool || flags.offset != 0 ||
        std::ranges::count_if(steps[step].operands(), is_of_flags) != 1) {
      continue;
    }
    const bool packs = i >= inputs;
    const Region* region = packs ? neighbours.reader_of(flags.id) : neighbours.writer_of(flags.id);
    if (region == nullptr || neighbours.is_used_beyond(flags.id, region)) continue;
    const std::optional<int> bytes = bytes_of(*region, flags.id, packs);
    const auto is_of_bytes = [&](const graph::OperandUse& use) { return use.operand->id == bytes; };
    if (!bytes || std::ranges::any_of(steps[step].operands(), is_of_bytes) ||
        graph::element_count({}, flags.dims) != region->dims[0] * kByteBits) {
      continue;
    }
    RowChain with_bits = chain;
    access_of(with_bits, i).id = *bytes;
    with_bits.bit_tensors.push_back(*bytes);
    if (!is_served(with_bits)) continue;
    chain = std::move(with_bits);
    neighbours.take(region);
  }
}

}  // namespace treadle::planner
