// Quantises and dequantises on any GPU, with any strides and at any alignment.
#include <algorithm>
#include <bit>

#include "codegen/device_text.h"
#include "engines/kernel_text.h"
#include "engines/knobs.h"
#include "engines/pointwise/engines.h"
#include "engines/quantization/kernels.h"
#include "runtime/device.h"
#include "support/text.h"

namespace treadle::engines {
namespace {

using namespace quantization;
using support::concat;

std::string type_text(DataType type) {
  if (bits_in(type) > 4) return codegen::device_type(type);
  return type == DataType::kInt4 ? "Int4" : "Float4E2M1";
}

template <class Enum>
std::string enum_text(const char* type, Enum value) {
  return concat(type, "{", static_cast<int>(value), "}");
}

void find_alignment(Matrices& tensor, DataType type, PatchShape shape, bool lies_across) {
  const int bits = bits_in(type);
  const i64 vector_bits = std::min((lies_across ? shape.lines : shape.length) * bits, 128);
  const auto is_aligned = [&](i64 stride) { return stride * bits % vector_bits == 0; };
  tensor.is_aligned = (lies_across ? tensor.line_stride : tensor.position_stride) == 1 &&
                      is_aligned(lies_across ? tensor.position_stride : tensor.line_stride) &&
                      std::ranges::all_of(tensor.batch_strides, is_aligned) &&
                      reinterpret_cast<std::uintptr_t>(tensor.data) % (vector_bits / 8) == 0;
}

constexpr int kInThread = kRunsInThread * kRun.length;
constexpr int kMostLanes = 512;
// Of a block whose lines are short enough for part of a warp.
constexpr int kThreadsForShortLines = 128;

/// Whether a block can hold each line whose maximum spans tiles.
bool holds_lines(const QuantizeCall& call) {
  const QuantizeConfig& config = call.config;
  const Tiles& tiles = call.parameters.tiles;
  return config.block_lines == 1 && config.spans_tiles() && !config.computes_global_scale &&
         !config.x_lies_across && !config.values_lie_across && !config.rotates &&
         config.swizzle == Swizzle::kNone && tiles.length <= kMostLanes * kInThread &&
         i64{tiles.matrices} * tiles.lines < graph::kDimLimit;
}

template <class Call>
class Launcher : public Executable {
 public:
  Launcher(const Call& call, int device) : call_(call) {
    const int capability = runtime::device_facts(device).capability;
    const runtime::KernelRequest request = kernel_for(call, capability);
    kernel_ = &runtime::load_kernel(request.source, request.shared_bytes, device);
    overlaps_previous_ = capability >= 90;
  }

 protected:
  [[nodiscard]] const Call& call() const { return call_; }

  void launch(i64 blocks, const void* parameters, const Execution& execution,
              int threads = kThreads) const {
    if (blocks == 0) return;
    kernel_->launch({.blocks = static_cast<unsigned>(blocks),
                     .threads = static_cast<unsigned>(threads),
                     .overlaps_previous = overlaps_previous_},
                    parameters, execution.stream);
  }

 private:
  Call call_;
  const runtime::Kernel* kernel_;
  bool overlaps_previous_;
};

class CudaDequantize final : public Launcher<DequantizeCall> {
 public:
  using Launcher::Launcher;

  void run(const Execution& execution) const override {
    DequantizeParameters p = call().bound(execution);
    find_alignment(p.values, call().values_type, kDequantizedPatch, false);
    find_alignment(p.wide, call().wide_type, kDequantizedPatch, call().config.result_lies_across);
    launch(p.tiles.count, &p, execution);
  }
};

class CudaQuantize final : public Launcher<QuantizeCall> {
 public:
  using Launcher::Launcher;

  [[nodiscard]] std::size_t workspace_bytes() const override {
    return holds_lines(call()) ? 0 : call().parameters.maxima_count * sizeof(u32);
  }

  void run(const Execution& execution) const override {
    const QuantizeConfig& config = call().config;
    QuantizeParameters p = call().bound(execution);
    find_alignment(p.wide, call().wide_type, kQuantizedPatch, config.x_lies_across);
    find_alignment(p.values, call().values_type, kQuantizedPatch, config.values_lie_across);
    if (holds_lines(call())) return run_lines(p, execution);
    p.maxima = static_cast<u32*>(execution.workspace);
    const auto run_pass = [&](Pass pass, i64 blocks) {
      p.pass = pass;
      launch(blocks, &p, execution);
    };
    if (config.measures()) {
      run_pass(Pass::kClear, tile::ceil_div<i64>(p.maxima_count, kThreads));
      run_pass(Pass::kMeasure, p.tiles.count);
    }
    // Even an empty tensor has a global scale.
    run_pass(Pass::kEncode, std::max(p.tiles.count, config.computes_global_scale ? 1 : 0));
  }

 private:
  void run_lines(const QuantizeParameters& p, const Execution& execution) const {
    const int needed = tile::ceil_div(p.tiles.length, kInThread);
    const int lanes = needed > 32 ? tile::round_up(needed, 32)
                                  : static_cast<int>(std::bit_ceil(static_cast<unsigned>(needed)));
    const int teams = lanes > 32 ? 1 : kThreadsForShortLines / lanes;
    const int blocks = std::max(tile::ceil_div(p.tiles.lines, teams), 1);
    const LineParameters lines = {p, tile::Divisor::of(lanes), teams, tile::Divisor::of(blocks)};
    launch(i64{p.tiles.matrices} * blocks, &lines, execution, teams * lanes);
  }
};

template <auto kQuantized, class Problem>
std::optional<std::string> decline(const Problem& problem, Device device) {
  if (auto reason = kCudaRegion.decline({}, device)) return reason;
  return decline_size(problem.*kQuantized);
}

template <class Runner, class Problem>
std::unique_ptr<Executable> build(const Problem& problem, Device device, const Knobs& knobs) {
  refuse_unknown_knobs(knobs, "cuda");
  return std::make_unique<Runner>(call_of(problem), device.index);
}

}  // namespace

std::string text_of(const Recipe& recipe) {
  return concat("Recipe{", recipe.top, ", ", enum_text("ScaleType", recipe.scale_type), ", ",
                enum_text("Rule", recipe.rule), "}");
}

runtime::KernelRequest kernel_for(const QuantizeCall& call, int capability) {
  const QuantizeConfig& config = call.config;
  const std::string fields = FieldList()
                                 .add("recipe", text_of(config.recipe))
                                 .add("swizzle", enum_text("Swizzle", config.swizzle))
                                 .add("block_lines", config.block_lines)
                                 .add("block_length", config.block_length)
                                 .add("x_lies_across", config.x_lies_across)
                                 .add("values_lie_across", config.values_lie_across)
                                 .add("rotates", config.rotates)
                                 .add("computes_global_scale", config.computes_global_scale)
                                 .text();
  // A patch of floats takes 64 registers, and one that stays in 16 bits half as many.
  const bool has_floats = config.rotates || size_of(call.wide_type) == 4;
  const bool by_lines = holds_lines(call);
  // FP4 takes long to round, which more blocks overlap with their loads. Dividing by a scale leaves
  // no room for them.
  const bool is_lean = bits_in(call.values_type) == 4 &&
                       config.recipe.scale_type == ScaleType::kE8M0 && !config.x_lies_across &&
                       !config.values_lie_across;
  const std::string bounds = by_lines ? concat(kMostLanes, ", ", has_floats ? 1 : 2)
                                      : concat(kThreads, ", ",
                                               has_floats ? 2
                                               : is_lean  ? 4
                                                          : 3);
  return {
      portable_source({.entry = "treadle_quantize",
                       .header = by_lines ? "quantization/lines.cuh" : "quantization/quantize.cuh",
                       .name_space = "treadle::quantization",
                       .parameter_type = by_lines ? "LineParameters" : "QuantizeParameters",
                       .declarations = concat("constexpr QuantizeConfig kConfig = ", fields, ";"),
                       .launch_bounds = bounds,
                       .body = concat(by_lines ? "quantize_lines" : "quantize", "<kConfig, ",
                                      type_text(call.wide_type), ", ", type_text(call.values_type),
                                      ">(parameters);")},
                      capability),
      kQuantizeSharedBytes};
}

runtime::KernelRequest kernel_for(const DequantizeCall& call, int capability) {
  const DequantizeConfig& config = call.config;
  const std::string fields = FieldList()
                                 .add("scale_type", enum_text("ScaleType", config.scale_type))
                                 .add("swizzle", enum_text("Swizzle", config.swizzle))
                                 .add("result_lies_across", config.result_lies_across)
                                 .add("lines_share", config.lines_share)
                                 .add("positions_share", config.positions_share)
                                 .text();
  return {
      portable_source({.entry = "treadle_dequantize",
                       .header = "quantization/dequantize.cuh",
                       .name_space = "treadle::quantization",
                       .parameter_type = "DequantizeParameters",
                       .declarations = concat("constexpr DequantizeConfig kConfig = ", fields, ";"),
                       .launch_bounds = concat(kThreads, ", 2"),
                       .body = concat("dequantize<kConfig, ", type_text(call.values_type), ", ",
                                      type_text(call.wide_type), ">(parameters);")},
                      capability)};
}

const QuantizeEngine kCudaQuantize = {"cuda", decline<&graph::QuantizeProblem::to>,
                                      build<CudaQuantize>};
const DequantizeEngine kCudaDequantize = {"cuda", decline<&graph::DequantizeProblem::from>,
                                          build<CudaDequantize>};

}  // namespace treadle::engines
