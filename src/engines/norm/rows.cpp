#include "engines/norm/rows.h"

#include <algorithm>
#include <array>
#include <iterator>
#include <utility>

#include "engines/pointwise/engines.h"

namespace treadle::engines {

using codegen::Fold;
using codegen::Region;
using std::int64_t;

ChainRows::ChainRows(const codegen::RowChain& chain) {
  const Region& region = chain.region;
  const Loops nest(region);
  if (!nest.columns.is_reduced || iterations(nest.reduced) > 1) {
    obstacle = "the normalised axes are not one run, innermost in memory";
  }
  for (std::size_t i = chain.stages.size(); i < region.outputs.size(); ++i) {
    if (region.outputs[i].fold == Fold::kNone) continue;
    if (region.outputs[i].fold == Fold::kMean) obstacle = "it cannot carry a mean from row to row";
    carried.push_back(static_cast<int>(region.inputs.size() + i));
  }

  const auto is_summed = [this](const Loop& loop) {
    return carried.empty() || loop.strides[carried[0]] == 0;
  };
  columns = nest.columns;
  carries_scalars = is_summed(columns);
  std::copy_if(nest.kept.rbegin(), nest.kept.rend(), std::back_inserter(loops), is_summed);
  group_loops = static_cast<int>(loops.size());
  group_rows = iterations(loops);
  std::remove_copy_if(nest.kept.rbegin(), nest.kept.rend(), std::back_inserter(loops), is_summed);
  groups = iterations(loops) / group_rows;
}

DataType held_type_of(const Region& region, int access) {
  const int result = region.expression.results()[access - region.inputs.size()];
  return graph::held_as(region.expression.terms()[result].type);
}

// In the region, tensor 2i has the shares of output i, and tensor 2i + 1 is that output.
ShareJoin::ShareJoin(const Region& chain, const ChainRows& rows, int64_t parts, Device device,
                     const Knobs& knobs) {
  if (rows.carried.empty()) return;
  std::vector<Loop> loops(rows.loops.rbegin(), rows.loops.rend() - rows.group_loops);
  loops.push_back({parts, true, std::vector<int64_t>(rows.columns.strides.size())});
  if (!rows.carries_scalars) loops.push_back({rows.columns.size, false, rows.columns.strides});

  Region region;
  std::vector<int64_t> dense;
  int64_t count = iterations(loops);
  for (const Loop& loop : loops) {
    region.dims.push_back(loop.size);
    region.reduced.push_back(loop.is_reduced);
    dense.push_back(count /= loop.size);
  }
  const bool is_cpu = device.kind == Device::Kind::kCpu;
  for (int i = 0; const int access : rows.carried) {
    DataType type = held_type_of(chain, access);
    if (is_cpu && type == DataType::kFloat32) type = DataType::kFloat64;
    region.inputs.push_back({{2 * i, type, region.dims, dense}});
    region.expression.add_result(region.expression.input(i, type));
    auto& output = region.outputs.emplace_back(chain.outputs[access - chain.inputs.size()]);
    output_ids_.push_back(std::exchange(output.id, 2 * i++ + 1));
    output.dims = region.dims;
    output.strides.clear();
    for (const Loop& loop : loops) output.strides.push_back(loop.strides[access]);
    offsets_.push_back(offsets_.back() +
                       tile::round_up<std::size_t>(iterations(loops) * size_of(type), 16));
  }
  region_ = (is_cpu ? kCpuRegion : kCudaRegion).build(region, device, knobs);
}

std::size_t ShareJoin::workspace_bytes() const {
  return region_ ? offsets_.back() + tile::round_up<std::size_t>(region_->workspace_bytes(), 16)
                 : 0;
}

void ShareJoin::run(const Execution& execution) const {
  if (!region_) return;
  std::array<void*, 2 * std::size_t{codegen::kMostOutputs}> addresses = {};
  for (std::size_t i = 0; i < output_ids_.size(); ++i) {
    addresses[2 * i] = shares(execution, i);
    addresses[2 * i + 1] = execution.addresses[output_ids_[i]];
  }
  region_->run({addresses, shares(execution, output_ids_.size()), execution.stream});
}

}  // namespace treadle::engines
