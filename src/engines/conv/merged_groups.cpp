#include "engines/conv/merged_groups.h"

#include <algorithm>

#include "engines/matmul/operand_copies.h"

namespace treadle::engines::convolution {
namespace {

using std::int64_t;

void merge_groups(graph::Operand& image, int64_t count) {
  if (image.dims[kChannel] == 1) image.strides[kChannel] = image.strides[kGroup];
  image.dims[kChannel] *= count;
  image.dims[kGroup] /= count;
  image.strides[kGroup] *= image.dims[kGroup] > 1 ? count : 0;
}

}  // namespace

int64_t groups_to_merge(const ConvProblem& problem) {
  const int64_t width = problem.x.dims[kChannel];
  const int64_t filters = problem.y.dims[kChannel];
  int64_t count = std::max<int64_t>(kMergedChannels / std::max(width, filters), 1);
  if (problem.pass == ConvPass::kWeightGradient) {
    while (problem.groups() % count != 0) --count;
    return count;
  }
  const bool has_halves =
      half_type({.a = problem.source(), .b = problem.factor(), .epilogue = problem.epilogue})
          .has_value();
  const bool is_square = width == filters && width > 1 && width * count == kMergedChannels;
  return has_halves && is_square && problem.groups() % count == 0 ? count : 1;
}

MergedGroups::MergedGroups(const ConvProblem& problem, int64_t count) : problem_(problem) {
  if (count == 1) return;
  merge_groups(problem_.x, count);
  merge_groups(problem_.y, count);

  Region& epilogue = problem_.epilogue;
  const bool is_result = problem.pass == ConvPass::kWeightGradient;
  Access blocks = is_result ? epilogue.outputs[0] : problem.weight;
  Dims dims = blocks.dims;
  dims[kFilterGroup] /= count;
  dims[kFilterOut] *= count;
  dims[kFilterIn] *= count;
  const Access whole =
      staging_.emplace(problem).allocate(blocks.type, dims, filter_order(problem.pass));

  // Both get an axis for the groups that are merged.
  Access diagonal = whole;
  diagonal.strides.insert(diagonal.strides.begin() + 1,
                          blocks.dims[kFilterOut] * whole.strides[kFilterOut] +
                              blocks.dims[kFilterIn] * whole.strides[kFilterIn]);
  blocks.strides.insert(blocks.strides.begin(), blocks.strides[0] * count);
  blocks.dims[0] = count;
  blocks.dims.insert(blocks.dims.begin(), dims[0]);
  diagonal.dims = blocks.dims;

  problem_.weight = whole;
  if (is_result) {
    staging_->finish_with(copy_of(diagonal, blocks));
    problem_.weight.id = graph::kSums;
    epilogue.inputs[0].dims = dims;
    epilogue.outputs[0] = whole;
  } else {
    staging_->fill_with_zeros(whole);
    staging_->copy(blocks, diagonal);
    for (Access& input : epilogue.inputs) merge_groups(input, count);
    for (Access& output : epilogue.outputs) merge_groups(output, count);
  }
  epilogue.dims = epilogue.inputs[0].dims;
}

std::unique_ptr<Executable> MergedGroups::around(std::unique_ptr<Executable> merged,
                                                 Device device) && {
  return staging_ ? std::move(*staging_).around(std::move(merged), device) : std::move(merged);
}

}  // namespace treadle::engines::convolution
