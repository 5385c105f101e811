// Convolution on any GPU, as a matmul whose loader walks the windows and may run a prologue: see
// matmul_sm80/window_loader.cuh.
#include <algorithm>

#include "engines/conv/kernels.h"
#include "engines/conv/staging.h"
#include "engines/hopper.h"
#include "engines/knobs.h"
#include "engines/matmul/operand_copies.h"
#include "engines/matmul/prologues.h"
#include "engines/matmul/sm80_estimate.h"
#include "engines/matmul/sm80_launch.h"
#include "engines/matmul/tilings.h"

namespace treadle::engines::convolution {
namespace {

using graph::MatmulProblem;
using std::int64_t;

/// Channels of 16 bits that one copy brings.
constexpr int64_t kChunkChannels = matmul_sm80::kChunkBytes / 2;
/// A thread keeps four registers for each of its windows, and needs a few more to find a tap.
constexpr int kWindowRegisters = 4;
constexpr int kRegistersBesideTaps = 255 - 24;
/// A fused prologue is repeated for each tap and each tile of filters. Beyond so many times for an
/// element, a pass is taken to be cheaper. This is from the matmul's estimate, and not measured.
constexpr int kMostRepeats = 2;
constexpr int kOfferedOfEachForm = 6;

/// A matmul whose A is the image as (G, N, D, H, W, C / G), which is how the prologue runs.
MatmulProblem over_pixels(const ConvProblem& problem) {
  const Access& image = problem.source();
  graph::Operand a = {image.id, image.type, {}, {}};
  for (const int axis : {kGroup, kImage, kDeep, kHigh, kWide, kChannel}) {
    a.dims.push_back(image.dims[axis]);
    a.strides.push_back(image.strides[axis]);
  }
  return {.a = a, .b = a, .epilogue = problem.epilogue, .a_prologue = problem.prologue};
}

/// Whether each filter is one aligned run, with its taps in order.
bool is_matrix(const Access& filter, const Order& order) {
  int64_t elements = 1;
  for (const int axis : std::span(order).first<4>()) {
    if (filter.dims[axis] > 1 && filter.strides[axis] != elements) return false;
    elements *= filter.dims[axis];
  }
  return has_lines_along(filter, {filter.offset}, order[0]);
}

/// A convolution rewritten as the matmul that the kernel runs, and the regions around that.
class WindowProduct {
 public:
  WindowProduct(const ConvProblem& problem, bool fuses) : staging_(problem) {
    Access image = problem.source();
    const bool is_padded = image.dims[kChannel] % kChunkChannels != 0;
    MatmulProblem pixels = over_pixels(problem);
    if (fuses) {
      windows_.prologue = sm80::Factor(pixels, false).prologue();
    } else {
      for (Region& pass : peel_prologues(pixels, staging_.stages())) staging_.start_with(pass);
      image.id = pixels.a.id;
      if (is_padded || !has_lines_along(image, {0}, kChannel)) {
        image = staging_.copied(image, image.type, kChannelsLast, kChunkChannels, is_padded);
      }
    }
    Access filter = problem.weight;
    const Order order = filter_order(problem.pass);
    if (is_padded || !is_matrix(filter, order)) {
      filter = staging_.copied(filter, filter.type, order, kChunkChannels, is_padded);
    }

    Region& epilogue = matmul_.epilogue = problem.epilogue;
    staging_.trim(epilogue, false, [](const Access& one) { return pixel_stride(one).has_value(); });
    std::ranges::for_each(epilogue.inputs, to_matrices);
    std::ranges::for_each(epilogue.outputs, to_matrices);
    const Dims& dims = epilogue.dims = epilogue.inputs[0].dims;
    const int64_t depth = problem.taps() * image.dims[kChannel];
    matmul_.a = {
        image.id, image.type, {dims[0], dims[1], depth}, {image.strides[kGroup], depth, 1}};
    matmul_.b = {filter.id,
                 filter.type,
                 {dims[0], depth, dims[2]},
                 {filter.strides[kFilterGroup], 1, filter.strides[order[4]]}};

    const auto bytes = [&image](int axis) { return image.strides[axis] * size_of(image.type); };
    windows_.parameters = {
        taps_of(problem.axes, problem.pass == ConvPass::kDataGradient),
        tile::Divisor::of(static_cast<int>(image.dims[kChannel])),
        {nullptr, bytes(kImage), bytes(kChannel), {bytes(kDeep), bytes(kHigh), bytes(kWide)}}};
  }

  [[nodiscard]] const MatmulProblem& matmul() const { return matmul_; }

  std::unique_ptr<Executable> build(const sm80::Tiling& tiling, Device device) && {
    join_parts(tiling);
    return std::move(staging_).around(sm80::launch_matmul(matmul_, tiling, device.index, &windows_),
                                      device);
  }

  runtime::KernelSource source(const sm80::Tiling& tiling, int capability) && {
    join_parts(tiling);
    return sm80::MatmulKernel(matmul_, tiling, capability, &windows_).request.source;
  }

 private:
  void join_parts(const sm80::Tiling& tiling) {
    if (tiling.parts == 1) return;
    staging_.finish_with(staging_.stages().defer_epilogue(matmul_, tiling.parts));
  }

  Staging staging_;
  MatmulProblem matmul_;
  sm80::ImageWindows windows_ = {};
};

/// The matmul's tilings that have the windows on the left, with the prologue fused and without.
std::vector<sm80::Tiling> rank_window_tilings(const ConvProblem& problem,
                                              const runtime::DeviceFacts& device) {
  const WindowProduct product(problem, false);
  const MatmulProblem& matmul = product.matmul();
  const MatmulProblem pixels = over_pixels(problem);
  const sm80::Estimator estimator(pixels, device);
  const auto fits = [&](const sm80::Tiling& tiling) {
    const matmul_sm80::Config& config = tiling.config;
    return !tiling.swapped && config.shared_bytes() <= device.shared_bytes_per_block &&
           estimator.registers(tiling) + kWindowRegisters * config.chunks(config.left) <=
               kRegistersBesideTaps;
  };
  std::vector<sm80::Tiling> ranked = sm80::rank_tilings(matmul, device);
  std::erase_if(ranked, std::not_fn(fits));
  const auto prologue = sm80::Factor(pixels, false).prologue();
  if (!prologue || !prologue->along_depth) return ranked;

  std::vector<sm80::Tiling> fused;
  for (sm80::Tiling tiling : ranked) {
    tiling.config.left.is_computed = true;
    tiling.config.left.input_bytes = estimator.staged_bytes(false);
    while (tiling.config.stages > 3 && !fits(tiling)) --tiling.config.stages;
    if (fits(tiling)) fused.push_back(tiling);
  }
  if (fused.empty()) return ranked;
  const int64_t tiles = tile::ceil_div<int64_t>(matmul.columns(), fused[0].config.right.lines);
  const bool saves =
      matmul.rows() * problem.taps() <= kMostRepeats * count_pixels(problem.source().dims) / tiles;
  ranked.insert(saves ? ranked.begin() : ranked.end(), fused.begin(), fused.end());
  return ranked;
}

/// `kOnHopper` tells which of the engine's two places in the list asks.
template <bool kOnHopper>
std::optional<std::string> decline_sm80(const ConvProblem& problem, Device device) {
  if (auto reason = decline_gpu(device)) return reason;
  if (sm90::decline_device(device).has_value() == kOnHopper) {
    return kOnHopper ? "it ranks here only on Hopper" : "on Hopper it ranks below cuda";
  }
  if (problem.pass == ConvPass::kWeightGradient) return "it has no weight gradient";
  const DataType type = problem.source().type;
  if (!is_half(type) || problem.weight.type != type) {
    return support::concat("the operands have types ", name_of(type), " and ",
                           name_of(problem.weight.type),
                           "; they must be float16 or bfloat16 alike");
  }
  if (problem.images() == 0) return "the batch is empty";
  const auto tiles = [](int64_t lines) { return static_cast<double>(lines) / 16 + 1; };
  const Dims& dims = problem.epilogue.dims;
  if (tiles(count_pixels(dims)) * tiles(dims[kChannel]) * static_cast<double>(dims[kGroup]) >=
      0x1p27) {
    return "the result has too many tiles; split it so there are under 2^27 of 16 by 16";
  }
  return std::nullopt;
}

std::unique_ptr<Executable> build_sm80(const ConvProblem& problem, Device device,
                                       const Knobs& knobs) {
  Knobs unused = knobs;
  const sm80::Tiling tiling =
      take_tiling(rank_window_tilings(problem, runtime::device_facts(device.index)), unused);
  refuse_unknown_knobs(unused, "sm80");
  return WindowProduct(problem, tiling.computes_a()).build(tiling, device);
}

std::vector<Knobs> offer_sm80(const ConvProblem& problem, Device device) {
  const auto ranked = rank_window_tilings(problem, runtime::device_facts(device.index));
  std::vector<Knobs> offers;
  std::array<int, 2> offered = {};
  for (const sm80::Tiling& tiling : ranked) {
    if (++offered[tiling.computes_a() ? 1 : 0] > kOfferedOfEachForm) continue;
    offers.push_back(offers.empty() ? Knobs{} : tiling.knobs());
  }
  return offers;
}

std::vector<Knobs> offer_nothing(const ConvProblem& /*problem*/, Device /*device*/) { return {}; }

}  // namespace

runtime::KernelSource sm80_kernel(const ConvProblem& problem, const runtime::DeviceFacts& device,
                                  Knobs knobs) {
  const sm80::Tiling tiling = take_tiling(rank_window_tilings(problem, device), knobs);
  return WindowProduct(problem, tiling.computes_a()).source(tiling, device.capability);
}

}  // namespace treadle::engines::convolution

const treadle::engines::ConvEngine treadle::engines::kSm80Conv = {
    "sm80", convolution::decline_sm80<false>, convolution::build_sm80, convolution::offer_sm80};
const treadle::engines::ConvEngine treadle::engines::kSm80ConvOnHopper = {
    "sm80", convolution::decline_sm80<true>, convolution::build_sm80, convolution::offer_nothing};
