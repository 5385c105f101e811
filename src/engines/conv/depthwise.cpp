// The host side of conv/depthwise.cuh.
#include <algorithm>

#include "conv/depthwise_order.h"
#include "engines/conv/kernels.h"
#include "engines/conv/staging.h"
#include "engines/kernel_text.h"
#include "engines/knobs.h"
#include "engines/pointwise/cuda_program.h"
#include "runtime/device.h"
#include "support/text.h"

namespace treadle::engines::convolution {
namespace {

using std::int64_t;
using support::concat;
using tile::ceil_div;

/// A thread holds the filters of its channels in registers.
constexpr int kMostTaps = 49;
constexpr int kMostPhases = 4;
/// Threads on an SM that each leave a part of the weight gradient.
constexpr int kSummingThreads = 256;
/// How many threads on each SM start between a prefetch and its use.
constexpr int kLeadingThreads = 256;

/// (N, H, W, C).
void to_planes(graph::Operand& image) {
  for (Dims* all : {&image.dims, &image.strides}) {
    *all = {(*all)[kImage], (*all)[kHigh], (*all)[kWide], (*all)[kGroup]};
  }
}

/// With its taps reversed, a data gradient of stride 1 is the same kernel as the forward pass.
void reverse_taps(conv::Taps& taps, Access& filter) {
  for (int i = 0; i < graph::kSpatialAxes; ++i) {
    const int last = taps.axes[i].taps.value - 1;
    conv::Steps& steps = taps.axes[i].steps;
    steps.start += last * steps.tap;
    steps.tap *= -1;
    filter.offset += last * filter.strides[kDeep + i];
    filter.strides[kDeep + i] *= -1;
  }
}

std::string text_of(const conv::PatchAxis& axis) {
  const auto& [window, tap, start, divisor] = axis.steps;
  return concat('{', axis.size, ", ", axis.taps, ", {", window, ", ", tap, ", ", start, ", ",
                divisor, "}}");
}

class Depthwise final : public Executable {
 public:
  Depthwise(const ConvProblem& problem, Staging& staging, int capability, int sm_count,
            Knobs& knobs) {
    const bool is_transposed = problem.pass == ConvPass::kDataGradient;
    conv::Taps taps = taps_of(problem.axes, is_transposed);
    Access filter = problem.weight;
    if (is_transposed) reverse_taps(taps, filter);
    const conv::DepthwiseConfig config = choose_config(problem, taps, knobs);
    width_ = config.width;
    const auto divisor = [](int64_t value) { return tile::Divisor::of(static_cast<int>(value)); };
    conv::OrderedParameters& p = parameters_;
    p.units = divisor(problem.groups() / width_);
    p.rows = taps.axes[1].windows.value;
    p.columns = taps.axes[2].windows.value;
    p.patches_down = divisor(ceil_div(p.rows, config.down.size));
    p.patches_across = divisor(ceil_div(p.columns, config.across.size));
    p.slots = p.patches =
        static_cast<int>(problem.images()) * p.patches_down.value * p.patches_across.value;
    order_threads(size_of(problem.source().type), capability, sm_count, knobs);
    source_id_ = describe(problem.source(), staging, p.source);

    std::string declarations = concat("constexpr DepthwiseConfig kConfig = {", text_of(config.down),
                                      ", ", text_of(config.across), ", ", width_, "};\n");
    std::string body = concat("<kConfig, ", codegen::device_type(problem.source().type), ", ");
    const Order taps_outside = {kFilterGroup, kFilterOut, kFilterIn, kWide, kHigh, kDeep};
    if (problem.pass == ConvPass::kWeightGradient) {
      gradient_id_ = describe(problem.y, staging, p.gradient);
      int threads = kSummingThreads;
      take_knob(knobs, "threads", threads, conv::kThreads, 2048, conv::kThreads);
      p.slots = std::clamp(threads * sm_count / p.units.value, 1, p.patches);
      const int64_t part = problem.taps() * problem.groups();
      Access parts =
          staging.allocate(DataType::kFloat32, problem.weight.dims, taps_outside, p.slots * part);
      parts.dims.insert(parts.dims.begin(), p.slots);
      parts.strides.insert(parts.strides.begin(), part);
      filter_id_ = parts.id;
      staging.finish_from_parts(parts, problem.epilogue);
      body = concat("sum_filter_gradient", body, codegen::device_type(problem.y.type));
    } else {
      filter_id_ = staging.copied(filter, DataType::kFloat32, taps_outside).id;
      Region epilogue = problem.epilogue;
      staging.trim(epilogue, false, [](const Access& access) {
        return access.strides[kGroup] <= 1 || access.strides[kWide] == 0;
      });
      std::ranges::for_each(epilogue.inputs, to_planes);
      std::ranges::for_each(epilogue.outputs, to_planes);
      epilogue.dims = epilogue.inputs[0].dims;
      program_ = embedded_program(epilogue, std::array{graph::kSums}, width_);
      program_.describe(p.operands);
      declarations += program_.text(epilogue, "Program");
      body = concat("convolve", body, "Program");
    }
    // Told of few blocks, ptxas spends registers on asking for a whole patch at once.
    const char* const bounds = gradient_id_ >= 0 ? "kThreads, 2" : "kThreads";
    const KernelText text = {.entry = "conv_depthwise",
                             .header = "conv/depthwise.cuh",
                             .name_space = "treadle::conv",
                             .parameter_type = "OrderedParameters",
                             .declarations = declarations,
                             .launch_bounds = bounds,
                             .body = body + ">(parameters);"};
    source_ = portable_source(text, capability);
    shape_ = {.blocks = static_cast<unsigned>(ceil_div(p.slots * p.units.value, conv::kThreads)),
              .threads = conv::kThreads,
              .overlaps_previous = capability >= 90};
  }

  [[nodiscard]] const runtime::KernelSource& source() const { return source_; }
  void load(int device) { kernel_ = &runtime::load_kernel(source_, 0, device); }

  [[nodiscard]] int alignment(const graph::Operand& operand) const override {
    bool has_vectors = operand.id == source_id_ || operand.id == gradient_id_;
    for (std::size_t i = 0; i < program_.accesses.size(); ++i) {
      has_vectors |= program_.accesses[i].id == operand.id &&
                     program_.configs[i].pattern == pointwise::Pattern::kVector;
    }
    return std::min(size_of(operand.type) * (has_vectors ? width_ : 1), 16);
  }

  void run(const Execution& execution) const override {
    conv::OrderedParameters p = parameters_;
    p.source.data = execution.addresses[source_id_];
    if (gradient_id_ >= 0) p.gradient.data = execution.addresses[gradient_id_];
    p.filter = execution.addresses[filter_id_];
    program_.bind(p.operands, execution);
    kernel_->launch(shape_, &p, execution.stream);
  }

 private:
  static conv::DepthwiseConfig choose_config(const ConvProblem& problem, const conv::Taps& taps,
                                             Knobs& knobs) {
    int width = taps.count <= 12 ? 4 : 2;
    int rows = taps.axes[1].windows.value == 1 ? 1 : taps.axes[1].steps.window > 1 ? 2 : 4;
    int columns = 4;
    // The largest filters leave few registers for the gradient's patch.
    if (problem.pass == ConvPass::kWeightGradient && taps.count > 25) rows = std::min(rows, 2);
    take_knob(knobs, "width", width, 2, 8, 2);
    take_knob(knobs, "rows", rows, 1, 8);
    take_knob(knobs, "columns", columns, 1, 8);
    while (problem.groups() % width != 0 || (width & (width - 1)) != 0) --width;
    const auto patch = [](const conv::TapAxis& axis, int size) {
      return conv::PatchAxis{tile::round_up(size, axis.steps.divisor), axis.taps.value, axis.steps};
    };
    return {patch(taps.axes[1], rows), patch(taps.axes[2], columns), width};
  }

  void order_threads(int element_bytes, int capability, int sm_count, Knobs& knobs) {
    conv::OrderedParameters& p = parameters_;
    int run = 128 / element_bytes / width_;
    // Earlier GPUs may have too little L2 to keep what is prefetched.
    int leading_threads = capability >= 90 ? kLeadingThreads : 0;
    take_knob(knobs, "run", run, 1, 1024);
    take_knob(knobs, "lead", leading_threads, 0, 4096);
    p.run = p.units.value % run == 0 ? tile::Divisor::of(run) : p.units;
    p.runs = tile::Divisor::of(p.units.value / p.run.value);
    const int line_threads = p.units.value * p.patches_across.value;
    p.lead = ceil_div(leading_threads * sm_count, line_threads);
    const bool is_near = line_threads <= 2 * leading_threads * sm_count;
    p.prefetching_lines = is_near ? p.patches / p.patches_across.value - p.lead : 0;
  }

  /// Returns the id of what the kernel reads: the image, or a channels-last copy.
  int describe(Access image, Staging& staging, conv::Planes& planes) const {
    const auto is_aligned = [&](int axis) { return image.strides[axis] % width_ == 0; };
    if (image.strides[kGroup] != 1 || !is_aligned(kImage) || !is_aligned(kHigh) ||
        !is_aligned(kWide)) {
      image = staging.copied(image, image.type, kChannelsLast);
    }
    const auto narrow = [](int64_t value) { return static_cast<int>(value); };
    const auto bytes = [&](int axis) { return image.strides[axis] * size_of(image.type); };
    planes = {nullptr,
              bytes(kImage),
              bytes(kHigh),
              bytes(kWide),
              narrow(image.dims[kHigh]),
              narrow(image.dims[kWide])};
    return image.id;
  }

  conv::OrderedParameters parameters_ = {};
  DeviceProgram program_;
  int source_id_ = -1, gradient_id_ = -1, filter_id_ = -1;
  int width_ = 1;
  runtime::KernelSource source_;
  const runtime::Kernel* kernel_ = nullptr;
  runtime::LaunchShape shape_;
};

std::optional<std::string> decline_depthwise(const ConvProblem& problem, Device device) {
  if (auto reason = decline_gpu(device)) return reason;
  if (problem.groups() == 1 ||
      problem.weight.dims[kFilterOut] * problem.weight.dims[kFilterIn] > 1) {
    return "it needs several groups, each of one channel";
  }
  if (problem.sum_type() != DataType::kFloat32) return "the sums must be float32";
  if (problem.images() == 0) return "the batch is empty";
  const auto& [deep, high, wide] = problem.axes;
  if (deep.size > 1 || !deep.is_pointwise() || problem.taps() > kMostTaps ||
      std::max(high.stride, wide.stride) > kMostPhases) {
    return "it needs at most two spatial dims, 49 taps and strides of 4";
  }
  const int64_t pixels = std::max(high.size * wide.size, high.positions * wide.positions);
  if (pixels * problem.groups() >= graph::kDimLimit / 4 ||
      problem.images() * pixels * problem.groups() >= 2 * graph::kDimLimit - conv::kThreads) {
    return "an image must have under 2^28 elements, and the batch under 2^31";
  }
  return std::nullopt;
}

std::unique_ptr<Executable> build_depthwise(const ConvProblem& problem, Device device,
                                            const Knobs& knobs) {
  Staging staging(problem);
  Knobs unused = knobs;
  const runtime::DeviceFacts& facts = runtime::device_facts(device.index);
  auto kernel =
      std::make_unique<Depthwise>(problem, staging, facts.capability, facts.sm_count, unused);
  refuse_unknown_knobs(unused, "depthwise");
  kernel->load(device.index);
  return std::move(staging).around(std::move(kernel), device);
}

}  // namespace

runtime::KernelSource depthwise_kernel(const ConvProblem& problem, int capability) {
  Staging staging(problem);
  Knobs none;
  return Depthwise(problem, staging, capability, 1, none).source();
}

static_assert(conv::kMostOperands == codegen::kMostInputs + codegen::kMostOutputs);

}  // namespace treadle::engines::convolution

const treadle::engines::ConvEngine treadle::engines::kDepthwiseConv = {
    "depthwise", convolution::decline_depthwise, convolution::build_depthwise};
