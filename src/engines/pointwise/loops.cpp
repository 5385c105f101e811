#include "engines/pointwise/loops.h"

#include <algorithm>
#include <cstdlib>

namespace treadle::engines {
namespace {

using codegen::Access;
using std::int64_t;

/// The access whose order the loops follow: one that moves along the most elements, and among
/// those an output, since scattered writes cost more than scattered reads.
std::size_t leader_of(const std::vector<Access>& accesses) {
  const auto extent = [](const Access& access) {
    int64_t count = access.source == Access::Source::kMemory ? 1 : 0;
    for (std::size_t axis = 0; axis < access.dims.size(); ++axis) {
      if (access.strides[axis] != 0) count *= access.dims[axis];
    }
    return count;
  };
  std::size_t leader = 0;
  for (std::size_t i = 0; i < accesses.size(); ++i) {
    if (extent(accesses[i]) >= extent(accesses[leader])) leader = i;
  }
  return leader;
}

bool continues(const Loop& outer, const Loop& inner) {
  const auto is_next = [&](int64_t far, int64_t near) { return far == near * inner.size; };
  return outer.is_reduced == inner.is_reduced &&
         std::ranges::equal(outer.strides, inner.strides, is_next);
}

std::vector<Loop> merged_loops(const codegen::Region& region, const std::vector<Access>& accesses) {
  std::vector<Loop> loops;
  for (std::size_t axis = 0; axis < region.dims.size(); ++axis) {
    if (region.dims[axis] == 1) continue;
    Loop loop = {region.dims[axis], !region.reduced.empty() && region.reduced[axis], {}};
    for (const Access& access : accesses) loop.strides.push_back(access.strides[axis]);
    loops.push_back(std::move(loop));
  }
  const std::size_t leader = leader_of(accesses);
  std::ranges::stable_sort(loops, std::greater(), [leader](const Loop& loop) {
    return loop.strides[leader] == 0 ? graph::kMaxBytes : std::abs(loop.strides[leader]);
  });

  std::vector<Loop> merged;
  for (Loop& loop : loops) {
    if (!merged.empty() && continues(merged.back(), loop)) {
      loop.size *= merged.back().size;
      merged.pop_back();
    }
    merged.push_back(std::move(loop));
  }
  return merged;
}

}  // namespace

Loops::Loops(const codegen::Region& region) {
  const std::vector<Access> accesses = accesses_of(region);
  reduces = std::ranges::any_of(
      region.outputs, [](const Access& output) { return output.fold != codegen::Fold::kNone; });
  std::vector<Loop> loops = merged_loops(region, accesses);
  const Loop once = {1, false, std::vector<int64_t>(accesses.size())};
  columns = loops.empty() ? once : loops.back();
  if (!loops.empty()) loops.pop_back();
  for (Loop& loop : loops) (loop.is_reduced ? reduced : kept).push_back(std::move(loop));

  for (std::size_t i = 0; i < accesses.size() && !reduces && !is_transposed; ++i) {
    if (accesses[i].source != Access::Source::kMemory || std::abs(columns.strides[i]) <= 1)
      continue;
    const auto across = std::ranges::find_if(
        kept, [i](const Loop& loop) { return std::abs(loop.strides[i]) == 1; });
    is_transposed = across != kept.end();
    if (is_transposed) std::rotate(across, across + 1, kept.end());
  }
  if (kept.empty()) kept.push_back(once);
  if (reduced.empty()) reduced.push_back(once);
}

int64_t Loops::kept_elements() const {
  return iterations(kept) * (columns.is_reduced ? 1 : columns.size);
}

int64_t Loops::reduced_elements() const {
  return iterations(reduced) * (columns.is_reduced ? columns.size : 1);
}

int64_t iterations(const std::vector<Loop>& loops) {
  int64_t count = 1;
  for (const Loop& loop : loops) count *= loop.size;
  return count;
}

std::vector<Access> accesses_of(const codegen::Region& region) {
  std::vector<Access> accesses = region.inputs;
  accesses.insert(accesses.end(), region.outputs.begin(), region.outputs.end());
  return accesses;
}

}  // namespace treadle::engines
