// The Hopper matmul engine: its kernel, between the steps that prepare for it and finish after it.
#include <algorithm>

#include "engines/hopper.h"
#include "engines/knobs.h"
#include "engines/matmul/engines.h"
#include "engines/matmul/folds.h"
#include "engines/matmul/prologues.h"
#include "engines/matmul/quantization.h"
#include "engines/matmul/sm90_launch.h"
#include "engines/matmul/sm90_operands.h"
#include "engines/matmul/sm90_quantization.h"
#include "engines/pointwise/engines.h"
#include "runtime/device.h"
#include "support/text.h"

namespace treadle::engines {
namespace {

using graph::MatmulProblem;
using support::concat;

constexpr std::size_t kOffered = 12;

std::optional<std::string> decline(const MatmulProblem& given, Device device) {
  const MatmulProblem problem = without_quantization(given);
  if (auto reason = sm90::decline_device(device)) return reason;
  if (!half_type(problem) && !sm90::keeps_its_types(problem)) {
    return concat(
        "a has type ", name_of(problem.a.type), " and b has ", name_of(problem.b.type),
        "; they must be float16 or bfloat16 alike, or 8-bit. Two integers, or two float32 "
        "with allow_tf32, must also lie along the depth unless the product is large");
  }
  if (problem.groups_rows() && problem.depth() == 0) {
    return "the depth is 0, but groups of rows need one";
  }
  if (problem.groups && std::max(std::ranges::max(problem.a.strides),
                                 problem.b.strides.end()[-2]) >= graph::kDimLimit) {
    return "the strides of grouped rows must be below 2^30";
  }
  // Tiles are counted in 31 bits.
  const auto tiles = [](std::int64_t lines) { return static_cast<double>(lines) / 32 + 1; };
  const double row_tiles = problem.groups_rows()
                               ? tiles(problem.rows()) + static_cast<double>(problem.groups->count)
                               : tiles(problem.rows()) * static_cast<double>(problem.batch());
  if (row_tiles * tiles(problem.columns()) >= 0x1p28) {
    return "the product has too many tiles; split the batch so there are under 2^28 of 32 by 32";
  }
  return std::nullopt;
}

/// Hides from `peel` the quantisation that the kernel does itself.
template <class Peel>
void peel_what_the_kernel_lacks(MatmulProblem& problem, const Peel& peel) {
  MatmulProblem kept;
  const bool applies = sm90::applies_scales(problem);
  const bool quantizes = sm90::quantizes_result(problem);
  const auto exchange = [&] {
    if (applies) std::swap(kept.a_scales, problem.a_scales);
    if (applies) std::swap(kept.b_scales, problem.b_scales);
    if (quantizes) std::swap(kept.quantized, problem.quantized);
  };
  exchange();
  peel();
  exchange();
}

std::unique_ptr<Executable> build(const MatmulProblem& given, Device device, const Knobs& knobs) {
  MatmulProblem problem = given;
  auto stages = std::make_unique<MatmulStages>(problem);
  peel_what_the_kernel_lacks(problem, [&] { peel_quantization(problem, *stages, device); });
  const auto add_region = [&](const codegen::Region& region) {
    stages->add(kCudaRegion.build(region, device, {}));
  };
  if (!needs_kernel(problem)) {
    if (!problem.groups_rows()) add_region(stages->defer_epilogue(problem, 0));
    return stages;
  }
  std::ranges::for_each(peel_prologues(problem, *stages), add_region);
  std::ranges::for_each(sm90::make_readable(problem, *stages), add_region);
  Knobs unused = knobs;
  const sm90::Tiling tiling = sm90::choose_tiling(
      sm90::rank_tilings(problem, runtime::device_facts(device.index).sm_count, knobs), unused);
  refuse_unknown_knobs(unused, "sm90");
  std::optional<codegen::Region> rest;
  if (tiling.config.is_split) rest = stages->defer_epilogue(problem, tiling.parts);
  if (!tiling.config.is_split) rest = peel_folds(problem, *stages, sm90::strip_of(tiling.config));
  stages->add(sm90::launch_matmul(problem, tiling, device.index));
  if (rest) add_region(*rest);
  return stages;
}

std::vector<Knobs> offer(const MatmulProblem& given, Device device) {
  std::vector<Knobs> offers = {{}};
  if (!needs_kernel(given)) return offers;
  MatmulProblem problem = given;
  peel_what_the_kernel_lacks(problem, [&] { problem = without_quantization(problem); });
  MatmulStages stages(problem);
  sm90::make_readable(problem, stages);
  const auto ranked = sm90::rank_tilings(problem, runtime::device_facts(device.index).sm_count);
  while (offers.size() < std::min(kOffered, ranked.size()))
    offers.push_back(ranked[offers.size()].knobs());
  return offers;
}

}  // namespace

const MatmulEngine kSm90Matmul = {"sm90", decline, build, offer};

}  // namespace treadle::engines
