// Convolution of any type and geometry, on the CPU or any GPU: a chunk of the windows at a time is
// copied out as a matrix, and a matmul engine multiplies that.
#include <algorithm>
#include <cstring>

#include "conv/parameters.h"
#include "engines/attention/cpu_host.h"
#include "engines/conv/staging.h"
#include "engines/cpu/thread_pool.h"
#include "engines/kernel_text.h"
#include "engines/knobs.h"
#include "engines/matmul/operand_copies.h"
#include "runtime/device.h"
#include "support/text.h"

namespace treadle::engines::convolution {
namespace {

using std::int64_t;
using tile::ceil_div;
using tile::round_up;

constexpr int64_t kCpuChunkBytes = 8 << 20;
constexpr int64_t kGpuChunkBytes = 128 << 20;
/// Keeps each chunk's sums aligned.
constexpr int64_t kChunkStep = 16;

/// Copies windows of one image tensor to a temporary (G, rows, taps * C / G).
class Unfolder {
 public:
  Unfolder(const Access& image, const conv::Taps& taps, int64_t windows, int64_t rows,
           MatmulStages& stages, Device device, int threads)
      : id_(image.id), unit_(size_of(image.type)), threads_(threads) {
    const int64_t groups = image.dims[kGroup];
    const int64_t depth = taps.count * image.dims[kChannel];
    const int64_t pitch = round_up<int64_t>(depth, 16 / unit_);
    matrix_ = stages.temporary(image.type, {groups, rows, depth}, {rows * pitch, pitch, 1});
    const bool is_on_gpu = device.kind == Device::Kind::kCuda;
    const int width =
        is_on_gpu && has_lines_along(image, {0}, kChannel) && image.dims[kChannel] * unit_ % 16 == 0
            ? 16 / unit_
            : 1;
    unit_ *= width;
    const Dims& strides = image.strides;
    parameters_ = {
        .taps = taps,
        .image = {nullptr,
                  strides[kImage] / width,
                  strides[kChannel],
                  {strides[kDeep] / width, strides[kHigh] / width, strides[kWide] / width}},
        .group_stride = strides[kGroup] / width,
        .matrix = nullptr,
        .row_stride = pitch / width,
        .groups = groups,
        .rows = rows,
        .first = 0,
        .windows = windows,
        .channels = tile::Divisor::of(static_cast<int>(image.dims[kChannel] / width))};
    if (!is_on_gpu) {
      cpu::reserve_threads(threads);
      return;
    }
    const KernelText text = {.entry = "conv_unfold",
                             .header = "conv/unfold.cuh",
                             .name_space = "treadle::conv",
                             .parameter_type = "UnfoldParameters",
                             .launch_bounds = "kThreads",
                             .body = support::concat("unfold<", unit_, ">(parameters);")};
    const runtime::DeviceFacts& facts = runtime::device_facts(device.index);
    kernel_ = &runtime::load_kernel(portable_source(text, facts.capability), 0, device.index);
    shape_ = {.blocks = static_cast<unsigned>(std::min<int64_t>(
                  ceil_div<int64_t>(groups * rows * depth / width, conv::kThreads),
                  int64_t{64} * facts.sm_count)),
              .threads = conv::kThreads};
  }

  [[nodiscard]] const graph::Operand& matrix() const { return matrix_; }
  [[nodiscard]] int alignment(int id) const { return id == id_ ? unit_ : 1; }

  void run(int64_t first, const Execution& execution) const {
    conv::UnfoldParameters p = parameters_;
    p.image.data = execution.addresses[id_];
    p.matrix = execution.addresses[matrix_.id];
    p.first = first;
    if (kernel_ != nullptr) return kernel_->launch(shape_, &p, execution.stream);
    const int64_t lines = p.groups * p.rows;
    cpu::parallel_for(ceil_div(lines, kChunkStep), threads_, [&](int64_t task, int /*worker*/) {
      for (int64_t line = task * kChunkStep; line < (task + 1) * kChunkStep; ++line) {
        for (int tap = 0; tap < p.taps.count; ++tap) copy_tap(p, line, tap);
      }
    });
  }

 private:
  void copy_tap(const conv::UnfoldParameters& p, int64_t line, int tap) const {
    const int64_t channels = p.channels.value;
    char* const to = static_cast<char*>(p.matrix) + (line * p.row_stride + tap * channels) * unit_;
    const int64_t offset = p.source_of(line, tap);
    if (offset < 0) {
      std::memset(to, 0, channels * unit_);
      return;
    }
    const char* const from = static_cast<const char*>(p.image.data) + offset * unit_;
    const int64_t run = p.image.channel_stride == 1 ? channels : 1;
    for (int64_t i = 0; i < channels; i += run) {
      std::memcpy(to + i * unit_, from + i * p.image.channel_stride * unit_, run * unit_);
    }
  }

  int id_;
  /// Bytes that move together.
  int unit_;
  int threads_;
  graph::Operand matrix_;
  conv::UnfoldParameters parameters_ = {};
  const runtime::Kernel* kernel_ = nullptr;
  runtime::LaunchShape shape_;
};

class ChunkedProduct final : public Executable {
 public:
  /// Each chunk's sums lie `sum_step` elements after those of the one before. If that is 0 they
  /// are added to them.
  ChunkedProduct(std::vector<Unfolder> unfolders, graph::MatmulProblem product, Access sums,
                 int64_t sum_step, int64_t windows, Device device, const Knobs& knobs)
      : unfolders_(std::move(unfolders)),
        ids_({product.a.id, product.b.id, sums.id}),
        sum_bytes_(sum_step * size_of(sums.type)),
        windows_(windows) {
    product.a.id = 0;
    product.b.id = 1;
    sums.id = 2;
    Region& epilogue = product.epilogue = store_of_sums(sums);
    if (sum_step == 0) {
      epilogue.inputs.push_back(sums);
      epilogue.expression = {};
      const codegen::Value own = epilogue.expression.input(0, sums.type);
      epilogue.expression.add_result(own + epilogue.expression.input(1, sums.type));
    }
    std::string reason;
    for (const MatmulEngine* engine : engines_for(product)) {
      const auto declined = engine->decline(product, device);
      if (!declined) {
        matmul_ = engine->build(product, device, knobs);
        return;
      }
      reason += support::concat("; ", engine->name, ": ", *declined);
    }
    throw Unsupported("no engine multiplies this convolution's windows" + reason);
  }

  [[nodiscard]] std::size_t workspace_bytes() const override { return matmul_->workspace_bytes(); }
  [[nodiscard]] int alignment(const graph::Operand& operand) const override {
    return std::max({size_of(operand.type), unfolders_.front().alignment(operand.id),
                     unfolders_.back().alignment(operand.id)});
  }

  void run(const Execution& execution) const override {
    std::array<void*, 3> addresses = {};
    std::ranges::transform(ids_, addresses.begin(),
                           [&](int id) { return execution.addresses[id]; });
    for (int64_t first = 0; first < windows_; first += unfolders_[0].matrix().dims[1]) {
      for (const Unfolder& unfolder : unfolders_) unfolder.run(first, execution);
      matmul_->run({addresses, execution.workspace, execution.stream});
      addresses[2] = static_cast<char*>(addresses[2]) + sum_bytes_;
    }
  }

 private:
  std::vector<Unfolder> unfolders_;
  std::array<int, 3> ids_;
  int64_t sum_bytes_, windows_;
  std::unique_ptr<Executable> matmul_;
};

graph::Operand transposed(graph::Operand matrices) {
  std::swap(matrices.dims[1], matrices.dims[2]);
  std::swap(matrices.strides[1], matrices.strides[2]);
  return matrices;
}

std::unique_ptr<Executable> build_unfolded(const ConvProblem& problem, Device device,
                                           const Knobs& knobs) {
  const bool is_on_cpu = device.kind == Device::Kind::kCpu;
  const bool is_transposed = problem.pass == ConvPass::kDataGradient;
  const Access& image = problem.source();
  const int64_t groups = problem.groups();
  const int64_t depth = problem.taps() * image.dims[kChannel];
  const int64_t windows =
      problem.images() * product_of(problem.axes, is_transposed ? &graph::WindowAxis::size
                                                                : &graph::WindowAxis::positions);
  const int64_t most = std::max<int64_t>(
      (is_on_cpu ? kCpuChunkBytes : kGpuChunkBytes) / groups / depth / size_of(image.type), 1);
  int64_t rows =
      round_up(windows == 0 ? 1 : ceil_div(windows, ceil_div(windows, most)), kChunkStep);
  int threads = is_on_cpu ? cpu::default_thread_count() : 0;
  Knobs unused = knobs;
  take_knob(unused, "chunk_windows", rows, kChunkStep, 1 << 24, kChunkStep);
  if (is_on_cpu) take_knob(unused, "threads", threads, 1, cpu::kMostThreads);
  refuse_unknown_knobs(unused, is_on_cpu ? "cpu" : "cuda");
  const Knobs inner = is_on_cpu ? Knobs{{"threads", threads}} : Knobs{};

  Staging staging(problem);
  std::vector<Unfolder> unfolders;
  const auto unfold = [&](const Access& from, const graph::WindowAxes& axes) {
    return unfolders
        .emplace_back(from, taps_of(axes, is_transposed), windows, rows, staging.stages(), device,
                      threads)
        .matrix();
  };
  graph::MatmulProblem product = {.a = unfold(image, problem.axes), .b = {}, .epilogue = {}};
  product.allows_tf32 = problem.allows_tf32;
  const Order order = filter_order(problem.pass);
  const int64_t channels = problem.weight.dims[filter_axes(problem.pass).second];
  const bool is_weight_gradient = problem.pass == ConvPass::kWeightGradient;
  Access sums;
  if (is_weight_gradient) {
    graph::WindowAxes each_pixel;
    for (int i = 0; i < graph::kSpatialAxes; ++i) {
      each_pixel[i] = {problem.axes[i].positions, problem.axes[i].positions};
    }
    product.b = std::exchange(product.a, transposed(unfold(problem.y, each_pixel)));
    sums = staging.allocate(problem.sum_type(), problem.weight.dims, order);
    staging.fill_with_zeros(sums);
    staging.finish_from(sums, problem.epilogue);
    sums.dims = {groups, channels, depth};
    sums.strides = {channels * depth, depth, 1};
  } else {
    const Access filter = staging.copied(problem.weight, problem.weight.type, order);
    product.b = {filter.id, filter.type, {groups, depth, channels}, {channels * depth, 1, depth}};
    // The last chunk is written whole.
    sums = staging.allocate(problem.sum_type(), problem.epilogue.dims, kChannelsLast,
                            round_up(windows, rows) * groups * channels);
    staging.finish_from(sums, problem.epilogue);
    sums.dims = {groups, rows, channels};
    sums.strides = {channels, groups * channels, 1};
  }
  auto chunks = std::make_unique<ChunkedProduct>(std::move(unfolders), product, sums,
                                                 is_weight_gradient ? 0 : rows * groups * channels,
                                                 windows, device, inner);
  return std::move(staging).around(std::move(chunks), device, inner);
}

std::optional<std::string> decline_unfolded(const ConvProblem& /*problem*/, Device device) {
  return decline_gpu(device);
}

}  // namespace
}  // namespace treadle::engines::convolution

const treadle::engines::ConvEngine treadle::engines::kCudaConv = {
    "cuda", convolution::decline_unfolded, convolution::build_unfolded};
const treadle::engines::ConvEngine treadle::engines::kCpuConv = {
    "cpu", cpu::decline<graph::ConvProblem>, convolution::build_unfolded};
