// Pooling on the CPU or any GPU. Both run conv/pool.h. The gradient of maxima first finds their
// places again, in the workspace.
#include "conv/pool.h"

#include <algorithm>

#include "codegen/device_text.h"
#include "engines/attention/cpu_host.h"
#include "engines/conv/staging.h"
#include "engines/cpu/convert.h"
#include "engines/cpu/thread_pool.h"
#include "engines/kernel_text.h"
#include "engines/knobs.h"
#include "runtime/device.h"
#include "support/text.h"

namespace treadle::engines::convolution {
namespace {

using conv::PoolWork;
using graph::PoolPass;
using graph::PoolProblem;
using std::int64_t;

template <class T>
struct HostLanes {
  using Value = T;
  static constexpr int kWidth = 32;
  DataType type;
  int count;

  static T lowest() { return -std::numeric_limits<T>::infinity(); }
  void load(const conv::Image& image, int64_t offset, T* values) const {
    cpu::read(cpu::Elements{image.data, type, offset, image.channel_stride}, count, values);
  }
  void store(const conv::Image& image, int64_t offset, const T* values) const {
    cpu::write(values, count, {image.data, type, offset, image.channel_stride});
  }
  void load(const conv::Image& image, int64_t offset, int* values) const {
    std::copy_n(static_cast<int*>(image.data) + offset, count, values);
  }
  void store(const conv::Image& image, int64_t offset, const int* values) const {
    for (int i = 0; i < count; ++i) {
      static_cast<int*>(image.data)[offset + i * image.channel_stride] = values[i];
    }
  }
};

conv::Image image_of(const graph::Operand& operand) {
  const Dims& strides = operand.strides;
  return {nullptr, strides[0], strides[1], {strides[2], strides[3], strides[4]}};
}

bool has_vectors(const graph::Operand& operand, int width) {
  const auto is_aligned = [&](int axis) { return operand.strides[axis] % width == 0; };
  return operand.strides[1] == 1 && operand.dims[1] % width == 0 &&
         std::ranges::all_of(std::array{0, 2, 3, 4}, is_aligned);
}

class PoolStage final : public Executable {
 public:
  /// `indices` is read by the gradient of maxima alone.
  PoolStage(const PoolProblem& problem, PoolWork work, const graph::Operand& source,
            const graph::Operand& indices, const graph::Operand& result, Device device, int threads)
      : work_(work),
        type_(problem.x.type),
        ids_({source.id, indices.id, result.id}),
        threads_(threads) {
    const Dims& dims = result.dims;
    const auto dilation = [&](int axis) {
      return tile::Divisor::of(static_cast<int>(problem.axes[axis].dilation));
    };
    parameters_ = {.windows = taps_of(problem.axes, false),
                   .readers = taps_of(problem.axes, true),
                   .dilations = {dilation(0), dilation(1), dilation(2)},
                   .source = image_of(source),
                   .indices = image_of(indices),
                   .result = image_of(result),
                   .pixels = static_cast<int>(dims[0] * dims[2] * dims[3] * dims[4]),
                   .channels = static_cast<int>(dims[1]),
                   .counts_padding = problem.mode == PoolMode::kAverageWithPadding};
    if (device.kind == Device::Kind::kCpu) {
      cpu::reserve_threads(threads);
      return;
    }
    width_ = 16 / size_of(type_);
    while (width_ > 1 && !(has_vectors(source, width_) && has_vectors(result, width_))) width_ /= 2;
    const KernelText text = {
        .entry = "pool",
        .header = "conv/pool.cuh",
        .name_space = "treadle::conv",
        .parameter_type = "PoolParameters",
        .launch_bounds = "kThreads",
        .body = support::concat("pool_pixels<PoolWork{", static_cast<int>(work), "}, ",
                                codegen::device_type(type_), ", ", width_, ">(parameters);")};
    const runtime::DeviceFacts& facts = runtime::device_facts(device.index);
    kernel_ = &runtime::load_kernel(portable_source(text, facts.capability), 0, device.index);
    const int64_t blocks =
        tile::ceil_div<int64_t>(parameters_.pixels * dims[1] / width_, conv::kThreads);
    shape_ = {.blocks = static_cast<unsigned>(std::min<int64_t>(blocks, 1 << 20)),
              .threads = conv::kThreads};
  }

  [[nodiscard]] int alignment(const graph::Operand& operand) const override {
    return std::min(size_of(operand.type) * (std::ranges::count(ids_, operand.id) > 0 ? width_ : 1),
                    16);
  }

  void run(const Execution& execution) const override {
    conv::PoolParameters p = parameters_;
    if (p.pixels == 0) return;
    p.source.data = execution.addresses[ids_[0]];
    p.indices.data = execution.addresses[ids_[1]];
    p.result.data = execution.addresses[ids_[2]];
    if (kernel_ != nullptr) return kernel_->launch(shape_, &p, execution.stream);
    cpu::parallel_for(p.pixels, threads_, [&](int64_t pixel, int /*worker*/) {
      (type_ == DataType::kFloat64 ? run_pixel<double> : run_pixel<float>)(p, work_, type_,
                                                                           static_cast<int>(pixel));
    });
  }

 private:
  template <class T>
  static void run_pixel(const conv::PoolParameters& p, PoolWork work, DataType type, int pixel) {
    for (int channel = 0; channel < p.channels; channel += HostLanes<T>::kWidth) {
      const HostLanes<T> lanes = {type, std::min(HostLanes<T>::kWidth, p.channels - channel)};
      conv::pool_pixel(p, work, pixel, channel, lanes);
    }
  }

  PoolWork work_;
  DataType type_;
  std::array<int, 3> ids_;
  int threads_;
  int width_ = 1;
  conv::PoolParameters parameters_ = {};
  const runtime::Kernel* kernel_ = nullptr;
  runtime::LaunchShape shape_;
};

std::unique_ptr<Executable> build_pool(const PoolProblem& problem, Device device,
                                       const Knobs& knobs) {
  const bool is_on_cpu = device.kind == Device::Kind::kCpu;
  int threads = is_on_cpu ? cpu::default_thread_count() : 0;
  Knobs unused = knobs;
  if (is_on_cpu) take_knob(unused, "threads", threads, 1, cpu::kMostThreads);
  refuse_unknown_knobs(unused, is_on_cpu ? "cpu" : "cuda");

  auto stages = std::make_unique<MatmulStages>(operands_of(problem));
  const auto add = [&](PoolWork work, const graph::Operand& source, const graph::Operand& indices,
                       const graph::Operand& result) {
    stages->add(
        std::make_unique<PoolStage>(problem, work, source, indices, result, device, threads));
  };
  const bool is_max = problem.mode == PoolMode::kMax;
  const graph::Operand& x = problem.x;
  if (problem.pass != PoolPass::kBackward) {
    const PoolWork values = is_max ? PoolWork::kMax : PoolWork::kAverage;
    add(problem.pass == PoolPass::kIndices ? PoolWork::kIndices : values, x, x, problem.result);
  } else if (is_max) {
    const Dims& dims = problem.output_gradient->dims;
    const graph::Operand indices = stages->temporary(
        DataType::kInt32, dims, graph::compact_strides({}, dims, std::array{0, 2, 3, 4, 1}));
    add(PoolWork::kIndices, x, x, indices);
    add(PoolWork::kMaxGradient, *problem.output_gradient, indices, problem.result);
  } else {
    add(PoolWork::kAverageGradient, *problem.output_gradient, x, problem.result);
  }
  return stages;
}

std::optional<std::string> decline_pool(const PoolProblem& /*problem*/, Device device) {
  return decline_gpu(device);
}

}  // namespace
}  // namespace treadle::engines::convolution

const treadle::engines::PoolEngine treadle::engines::kCudaPool = {"cuda", convolution::decline_pool,
                                                                  convolution::build_pool};
const treadle::engines::PoolEngine treadle::engines::kCpuPool = {
    "cpu", cpu::decline<graph::PoolProblem>, convolution::build_pool};
