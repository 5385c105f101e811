// The attention kernels of the forward and backward passes. See shipped.h.
#include <gtest/gtest.h>

#include <algorithm>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "engines/attention/conversion.h"
#include "engines/attention/sm80_config.h"
#include "engines/attention/sm90_backward_config.h"
#include "engines/attention/sm90_config.h"
#include "engines/attention/sm90_short_config.h"
#include "engines/attention/tile_cuts.h"
#include "runtime/library.h"
#include "shipped.h"
#include "support/text.h"

namespace treadle::engines::sm90 {
namespace {

using shipped::expect_no_faults;
using shipped::wants_all_kernels;
using support::concat;

struct Kernel {
  /// The tiles, under the names of their knobs.
  std::string configuration;
  runtime::KernelSource source;
  std::string problem = {};
};

/// Everything but the head sizes that enters the choice of a kernel.
struct Variant {
  std::string_view name = {};
  DataType type = DataType::kBFloat16;
  std::optional<std::int64_t> window = {};
  std::optional<DataType> bias = {};
  bool lengths = false;
  bool bias_gradient = false;
  bool softcap = false;
  bool alibi = false;
  bool sinks = false;
  bool dropout = false;
  bool softmax_terms = false;
  /// What the weights are rounded to. With FP8, so are the score gradients.
  std::optional<DataType> rounding = {};
  bool silu = false;
  /// Of a mask plan: its lists' block size, or 0 for intervals.
  std::optional<std::int64_t> mask_block = {};
  std::int64_t interval_ends = 4;
  double scale = 1;
  /// The head size of the quick sample.
  int size = 128;
  /// The quick sample leaves it out, and has its feature in another variant.
  bool is_covered = false;
  /// Left out unless TREADLE_TEST_ALL_KERNELS is set.
  bool rare = false;
};

void PrintTo(const Variant& variant, std::ostream* out) {  // NOLINT(readability-identifier-naming)
  *out << variant.name;
}

constexpr Variant kVariants[] = {
    {.name = "Plain"},
    {.name = "Lengths", .lengths = true},
    {.name = "Window64", .window = 64, .size = 64},
    {.name = "Window256", .window = 256, .is_covered = true},
    {.name = "Float16", .type = DataType::kFloat16, .size = 64},
    {.name = "BoolBias", .bias = DataType::kBool, .size = 64},
    {.name = "BFloat16Bias", .bias = DataType::kBFloat16, .is_covered = true},
    {.name = "Float32Bias", .bias = DataType::kFloat32, .is_covered = true},
    {.name = "BiasGradient", .bias = DataType::kBFloat16, .bias_gradient = true},
    {.name = "Softcap", .softcap = true, .is_covered = true},
    {.name = "Alibi", .alibi = true, .is_covered = true},
    {.name = "Sinks", .sinks = true, .is_covered = true},
    {.name = "Dropout", .dropout = true},
    {.name = "SoftmaxTerms", .lengths = true, .sinks = true, .softmax_terms = true},
    {.name = "Float8", .rounding = DataType::kFloat8E4M3},
    {.name = "Nvfp4", .rounding = DataType::kFloat4E2M1, .rare = true},
    {.name = "Intervals", .mask_block = 0},
    {.name = "OneInterval", .mask_block = 0, .interval_ends = 2, .is_covered = true},
    {.name = "BlocksOf64", .mask_block = 64},
    {.name = "Silu", .lengths = true, .silu = true},
    {.name = "Everything",
     .window = 256,
     .bias = DataType::kFloat32,
     .lengths = true,
     .bias_gradient = true,
     .softcap = true,
     .alibi = true,
     .sinks = true,
     .dropout = true},
    {.name = "Float16Bias", .type = DataType::kFloat16, .bias = DataType::kFloat16, .rare = true},
    {.name = "Float64Bias", .bias = DataType::kFloat64, .rare = true},
    {.name = "NegativeScale", .scale = -1, .rare = true},
};

std::vector<Variant> variants() {
  std::vector<Variant> chosen(std::begin(kVariants), std::end(kVariants));
  if (!wants_all_kernels()) std::erase_if(chosen, [](const Variant& v) { return v.rare; });
  if (!shipped::wants_more_kernels()) {
    std::erase_if(chosen, [](const Variant& v) { return v.is_covered; });
  }
  return chosen;
}

/// Holds only what the choice of kernels reads.
graph::AttentionBackwardProblem problem_of(const Variant& variant, int qk_size, int v_size) {
  graph::AttentionBackwardProblem problem;
  graph::AttentionProblem& forward = problem.forward;
  forward.q.type = forward.k.type = variant.type;
  forward.q.dims = forward.k.dims = forward.output.dims = {2, 8, 4096, qk_size};
  forward.v.dims = {2, 8, 4096, v_size};
  forward.scale = variant.scale;
  forward.window_left = variant.window;
  forward.window_right = 0;
  if (variant.bias) forward.bias.emplace().type = *variant.bias;
  if (variant.lengths) forward.kv_lengths.emplace();
  if (variant.softcap) forward.softcap = 30;
  if (variant.alibi) forward.alibi_slopes.emplace();
  if (variant.sinks) forward.sinks.emplace();
  if (variant.dropout) forward.dropout.emplace();
  if (variant.softmax_terms) forward.row_max.emplace();
  if (variant.silu) forward.silu_divisor = 1;
  if (variant.mask_block) {
    graph::MaskOperands& plan = forward.mask.emplace();
    plan.by_queries.dims = {1, 8, 64, 4};
    plan.block_size = *variant.mask_block;
    if (plan.block_size == 0) plan.detail.emplace().dims = {1, 1, 1, variant.interval_ends};
  }
  if (variant.bias_gradient) problem.bias_gradient.emplace().dims = {1, 8, 4096, 4096};
  forward.weight_rounding = variant.rounding;
  if (variant.rounding == DataType::kFloat8E4M3) {
    problem.score_gradient_rounding = DataType::kFloat8E5M2;
    problem.score_gradient_amax.emplace();
  }
  return problem;
}

std::string tiles_of(const attention::ForwardConfig& c) {
  return concat("forward consumers=", c.consumers, " key_block=", c.key_block,
                " width_step=", c.width_step, " kv_stages=", c.kv_stages, " q_stages=", c.q_stages,
                " q_in_registers=", c.q_in_registers ? 1 : 0,
                " staged_output=", c.staged_output ? 1 : 0, " multicast=", c.multicast ? 1 : 0);
}

std::string tiles_of(const attention::BackwardConfig& c) {
  return concat(c.by_keys ? "dkdv" : "dq", c.sums_queries ? "dq" : "",
                c.split_roles ? " split_roles=1" : "", " consumers=", c.consumers,
                " block=", c.block, " stages=", c.stages, " held_stages=", c.held_stages,
                " held_in_registers=", c.held_in_registers ? 1 : 0);
}

/// The forward kernel, then the backward passes.
std::vector<Kernel> kernels_at(const Variant& variant, int qk_size, int v_size) {
  const graph::AttentionBackwardProblem problem = problem_of(variant, qk_size, v_size);
  const std::string label =
      concat(variant.name, variant.lengths ? " lengths=1" : "", " D=", qk_size, '/', v_size, ' ');
  const bool with_twins =
      shipped::wants_more_kernels() || (variant.name == "Plain" && qk_size == 128 && v_size == 128);
  Knobs none;
  graph::AttentionProblem first = problem.forward;
  if (problem.score_gradient_rounding) first.weight_rounding.reset();
  const attention::ForwardConfig forward = choose_config(first, none);
  std::vector<Kernel> kernels = {{tiles_of(forward), forward_kernel(forward).source, label}};
  for (const attention::BackwardConfig& pass : choose_passes(problem, none)) {
    kernels.push_back({tiles_of(pass), pass_kernel(pass).source, label});
    if (with_twins && pass.may_cut())
      kernels.push_back({tiles_of(pass) + " cuts", pass_kernel(that_cuts(pass)).source, label});
  }
  if (const auto small = with_small_tiles(first, forward);
      small && (with_twins || variant.name == "Plain"))
    kernels.push_back({tiles_of(*small) + " small", forward_kernel(*small).source, label});
  if (with_twins && forward.may_cut()) {
    kernels.push_back(
        {tiles_of(forward) + " cuts", forward_kernel(that_cuts(forward)).source, label});
  }
  return kernels;
}

/// Each choice of tiles at the widest head that gets it, where registers are scarcest.
std::vector<Kernel> widest_of_each_configuration(const Variant& variant) {
  std::set<std::string> seen;
  std::vector<Kernel> kernels;
  for (int size = 256; size > 0; size -= 8) {
    for (const Kernel& kernel : kernels_at(variant, size, size)) {
      if (seen.insert(kernel.configuration).second) kernels.push_back(kernel);
    }
  }
  return kernels;
}

std::vector<Kernel> sample_of(Variant variant) {
  const bool plain = variant.name == "Plain";
  std::vector<Kernel> kernels =
      plain ? widest_of_each_configuration(variant) : std::vector<Kernel>();
  const auto add = [&](int qk_size, int v_size) {
    std::ranges::move(kernels_at(variant, qk_size, v_size), std::back_inserter(kernels));
  };
  if (wants_all_kernels()) {
    for (const bool lengths : {false, true}) {
      variant.lengths = lengths;
      for (int size = 8; size <= 256; size += 8) add(size, size);
      for (const int size : {8, 64, 192, 256}) {
        add(size, 128);
        add(128, size);
      }
    }
    return kernels;
  }
  add(variant.size, variant.size);
  if (!shipped::wants_more_kernels()) return kernels;
  for (const int size : {64, 128, 256}) add(size, size);
  if (plain) {
    for (const int size : {40, 96}) add(size, size);
    add(192, 128);
  }
  return kernels;
}

class ShippedKernels : public testing::TestWithParam<Variant> {};

TEST_P(ShippedKernels, CompileWithoutFaults) {
  // A kernel that variants share is left to the first of them.
  std::set<std::string> seen;
  for (const Variant& variant : variants()) {
    for (const Kernel& kernel : sample_of(variant)) {
      const bool is_new = seen.insert(kernel.source.text).second;
      if (is_new && variant.name == GetParam().name) {
        expect_no_faults(kernel.problem + kernel.configuration, kernel.source);
      }
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Sm90, ShippedKernels, testing::ValuesIn(variants()),
                         testing::PrintToStringParamName());

const runtime::DeviceFacts kPortableGpus[] = {
    {"A100", 80, 108, 163 << 10}, {"L40S", 89, 142, 99 << 10}, {"H100", 90, 132, 227 << 10}};

/// With `queries` of 1 it is the kernel that decodes. A `cache` type comes in pages.
void check_sm80_forward(const runtime::DeviceFacts& gpu, const Variant& variant, int qk_size,
                        int v_size, std::optional<DataType> cache = {}, int queries = 4096) {
  graph::AttentionProblem problem = problem_of(variant, qk_size, v_size).forward;
  problem.q.dims[2] = queries;
  if (cache) {
    problem.k.type = *cache;
    problem.k.page_table = problem.kv_lengths.emplace();
  }
  Knobs none;
  const runtime::KernelRequest kernel =
      queries == 1 && sm80::suits_decode_kernel(problem)
          ? decode_kernels(choose_decode_layout(problem, gpu.sm_count, none, &gpu))[0]
          : sm80::forward_kernel(problem, sm80::choose_forward(problem, gpu).value(), gpu);
  EXPECT_LE(kernel.shared_bytes, gpu.shared_bytes_per_block);
  expect_no_faults(gpu.name + kernel.source.text, kernel.source);
}

TEST(ShippedSm80Forward, CompilesWithoutFaults) {
  check_sm80_forward(kPortableGpus[0], {}, 128, 128);
  check_sm80_forward(kPortableGpus[0], {}, 128, 128, DataType::kFloat8E4M3, 1);
  if (!shipped::wants_more_kernels()) return;
  for (const runtime::DeviceFacts& gpu : kPortableGpus) {
    for (const Variant& variant : variants()) {
      // Only a backward pass has these.
      if (variant.rounding == DataType::kFloat8E4M3 || variant.name == "BiasGradient") continue;
      for (const int size : {64, 128, 256}) {
        if (wants_all_kernels() || size == variant.size)
          check_sm80_forward(gpu, variant, size, size);
      }
    }
    for (const int size : {64, 96, 256, 512}) check_sm80_forward(gpu, {}, size, size);
    check_sm80_forward(gpu, {}, 192, 128);
    for (const int size : {64, 128, 256})
      check_sm80_forward(gpu, {.type = DataType::kFloat32}, size, size);
    for (const int queries : {1, 4096}) {
      for (const DataType cache : {DataType::kBFloat16, DataType::kFloat8E4M3}) {
        check_sm80_forward(gpu, {}, 128, 128, cache, queries);
        check_sm80_forward(gpu, {}, 576, 512, cache, queries);
      }
    }
  }
}

void check_short(const Variant& variant, int size) {
  const graph::AttentionBackwardProblem problem = problem_of(variant, size, size);
  Knobs none;
  for (const auto& plan : {plan_short(problem.forward, kPortableGpus[2], none),
                           plan_short(problem, kPortableGpus[2], none)}) {
    if (plan)
      expect_no_faults(concat(variant.name, " D=", size, ' ', plan->kernels[0].source.entry),
                       plan->kernels[0].source);
  }
}

TEST(ShippedShortKernels, CompileWithoutFaults) {
  check_short({}, 64);
  if (!shipped::wants_more_kernels()) return;
  for (const Variant& variant : variants()) {
    if (variant.lengths && variant.name != "Everything") continue;
    for (int size = 8; size <= 128; size += 8) {
      if (wants_all_kernels() || size % 32 == 0) check_short(variant, size);
    }
  }
}

TEST(ShippedHelperKernels, CompileWithoutFaults) {
  std::vector<runtime::KernelRequest> requests = {forward_table_kernel(), forward_merge_kernel()};
  for (const auto helper :
       {BackwardHelper::kTables, BackwardHelper::kStatistics, BackwardHelper::kParts,
        BackwardHelper::kQuerySums, BackwardHelper::kSinks, BackwardHelper::kBias,
        BackwardHelper::kClearing, BackwardHelper::kCutSums}) {
    requests.push_back(helper_kernel(helper));
  }
  for (const auto& request : requests) expect_no_faults(request.source.entry, request.source);
}

TEST(ShippedConversionKernels, CompileWithoutFaults) {
  using enum attention::Scalar;
  using attention::Transform;
  expect_no_faults("preparation", preparation_source(90));
  for (const attention::ConversionConfig& config :
       {attention::ConversionConfig{kFloat8E4M3, kBFloat16, Transform::kScaleRowBlocks, true},
        {kBFloat16, kFloat8E5M2, Transform::kNone, true},
        {kFloat16, kFloat16, Transform::kRoundToNvfp4, true},
        {kFloat32, kNone, Transform::kReciprocal, false}}) {
    const runtime::KernelSource source = conversion_source(config, 90);
    expect_no_faults(source.text, source);
  }
}

}  // namespace
}  // namespace treadle::engines::sm90
