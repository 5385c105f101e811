// Convolution on any GPU, as a matmul whose loader walks the windows and may run a prologue: see
// matmul_sm80/windows.h.
#include <algorithm>
#include <numeric>

#include "engines/conv/kernels.h"
#include "engines/conv/merged_groups.h"
#include "engines/knobs.h"
#include "engines/matmul/operand_copies.h"
#include "engines/matmul/prologues.h"
#include "engines/matmul/sm80_estimate.h"
#include "engines/matmul/sm80_launch.h"
#include "engines/matmul/tilings.h"

namespace treadle::engines::convolution {
namespace {

using graph::MatmulProblem;
using graph::WindowAxis;
using std::int64_t;
using tile::ceil_div;

/// The matmul's estimate already counts registers for the addresses that windows replace.
constexpr int kMostRegisters = 255 + 10;
constexpr int kMostWaves = 6;
constexpr int kOfferedOfEachForm = 4;
constexpr int64_t kPixelBytesLimit = int64_t{1} << 31;

/// A matmul whose A is the image as (G, N, D, H, W, C / G), which is how the prologue runs. Of its
/// B only the type counts.
MatmulProblem over_pixels(const ConvProblem& problem) {
  const Access& image = problem.source();
  graph::Operand a = {image.id, image.type, {}, {}};
  for (const int axis : {kGroup, kImage, kDeep, kHigh, kWide, kChannel}) {
    a.dims.push_back(image.dims[axis]);
    a.strides.push_back(image.strides[axis]);
  }
  MatmulProblem pixels = {.a = a, .b = a, .epilogue = problem.epilogue};
  pixels.b.type = problem.factor().type;
  pixels.a_prologue = problem.prologue;
  return pixels;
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

/// Whether cp.async reads the image as it is, with one stride through its pixels.
bool has_rows_of_pixels(const Access& image, DataType type) {
  return image.type == type && has_lines_along(image, {0}, kChannel) &&
         pixel_stride(image).value_or(kPixelBytesLimit) * size_of(type) < kPixelBytesLimit;
}

/// The phases that have pixels.
int64_t phases_along(const WindowAxis& axis) { return std::min(axis.stride, axis.size); }

bool goes_by_phases(const ConvProblem& problem) {
  return problem.pass == ConvPass::kDataGradient &&
         product_of(problem.axes, &WindowAxis::stride) > 1;
}

/// The matmul's batch besides the groups, and the windows in each.
std::pair<int64_t, int64_t> phases_and_windows(const ConvProblem& problem) {
  std::pair<int64_t, int64_t> counts = {1, problem.images()};
  const bool is_transposed = problem.pass == ConvPass::kDataGradient;
  for (const WindowAxis& axis : problem.axes) {
    counts.first *= is_transposed ? phases_along(axis) : 1;
    counts.second *= is_transposed ? ceil_div(axis.size, axis.stride) : axis.positions;
  }
  return counts;
}

void divide_into_phases(const graph::WindowAxes& axes, matmul_sm80::Windows& windows) {
  const auto narrow = [](int64_t value) { return static_cast<int>(value); };
  const auto divisor = [&](int64_t value) { return tile::Divisor::of(std::max(narrow(value), 1)); };
  for (int i = 0; i < graph::kSpatialAxes; ++i) {
    const auto& [size, positions, taps, stride, dilation, before] = axes[i];
    const int64_t common = std::gcd(stride, dilation);
    const int64_t most_taps = ceil_div(taps, stride / common);
    conv::TapAxis& own = windows.taps.axes[i];
    own.windows = divisor(ceil_div(size, stride));
    own.taps = divisor(most_taps);
    own.steps.tap = narrow(-dilation / common);
    windows.phases[i] = {.phases = divisor(phases_along(axes[i])),
                         .result_size = narrow(size),
                         .stride = narrow(stride),
                         .dilation = narrow(dilation),
                         .before = narrow(before),
                         .filter_taps = narrow(taps),
                         .period = narrow(stride / common),
                         .fewer_taps = divisor(most_taps - 1)};
  }
}

/// A convolution rewritten as the matmul that the kernel runs, and the regions around that.
class WindowProduct {
 public:
  WindowProduct(const ConvProblem& problem, bool fuses) : problem_(problem), staging_(problem) {
    MatmulProblem pixels = over_pixels(problem);
    types_ = {sm80::Factor(pixels, false).type, sm80::Factor(pixels, true).type};
    Access image = problem.source();
    channels_ = tile::round_up(image.dims[kChannel], chunk());
    if (fuses) {
      windows_.prologue = sm80::Factor(pixels, false).prologue();
    } else {
      for (Region& pass : peel_prologues(pixels, staging_.stages())) staging_.start_with(pass);
      image.id = pixels.a.id;
      if (is_padded() || !has_rows_of_pixels(image, types_[0])) {
        image = staging_.copied(image, types_[0], kChannelsLast, chunk(),
                                is_padded() && !is_weight_gradient());
      }
      windows_.parameters.pixel_bytes = static_cast<int>(*pixel_stride(image) * size_of(types_[0]));
    }

    // Each phase has a depth of its own. This is their mean.
    const auto [phases, windows] = phases_and_windows(problem);
    const int64_t columns = ceil_div(problem.taps(), phases) * channels_;
    // Taps reread the image from L2, so the estimate of traffic to memory leaves those out.
    const int64_t row_stride = problem.taps() > 1 ? 0 : columns;
    const graph::Operand matrix = {image.id,
                                   types_[0],
                                   {problem.groups(), windows, columns},
                                   {image.strides[kGroup], row_stride, 1}};
    if (is_weight_gradient()) {
      describe_weight_gradient(matrix);
    } else {
      describe_rows(matrix, phases);
    }
    matmul_.allows_tf32 = problem.allows_tf32;

    // A plain matmul needs no coordinates, unless its prologue does.
    const bool is_plain = !fuses && std::ranges::all_of(problem.axes, &WindowAxis::is_pointwise);
    windows_.along_depth = !is_weight_gradient();
    windows_.parameters.channels = tile::Divisor::of(static_cast<int>(channels_));
    windows_.parameters.taps = taps_of(is_plain ? graph::WindowAxes{} : problem.axes,
                                       problem.pass == ConvPass::kDataGradient);
    if (goes_by_phases(problem)) divide_into_phases(problem.axes, windows_.parameters);
  }

  [[nodiscard]] const MatmulProblem& matmul() const { return matmul_; }
  [[nodiscard]] bool is_weight_gradient() const {
    return problem_.pass == ConvPass::kWeightGradient;
  }

  [[nodiscard]] std::vector<int> splits(const matmul_sm80::Config& config, int sm_count) const {
    if (goes_by_phases(problem_)) return {1};
    std::vector<int> parts = sm80::splits_of(matmul_, config);
    if (!is_weight_gradient()) return parts;
    const int64_t blocks = problem_.groups() *
                           ceil_div<int64_t>(matmul_.columns(), config.left.lines) *
                           ceil_div<int64_t>(matmul_.rows(), config.right.lines);
    const auto steps = ceil_div<int64_t>(matmul_.depth(), config.depth());
    for (const int count : parts_that_fill(blocks, steps, sm_count, kMostWaves)) {
      if (count > parts.back()) parts.push_back(count);
    }
    return parts;
  }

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
  [[nodiscard]] int64_t chunk() const { return matmul_sm80::kChunkBytes / size_of(types_[0]); }
  [[nodiscard]] bool is_padded() const { return channels_ != problem_.source().dims[kChannel]; }

  void describe_rows(const graph::Operand& windows, int64_t phases) {
    Access filter = problem_.weight;
    const Order order = filter_order(problem_.pass);
    if (is_padded() || filter.type != types_[1] || !is_matrix(filter, order)) {
      filter = staging_.copied(filter, types_[1], order, chunk(), is_padded());
    }
    matmul_.a = windows;
    matmul_.b = {filter.id,
                 filter.type,
                 {problem_.groups(), matmul_.depth(), filter.dims[order[4]]},
                 {filter.strides[kFilterGroup], 1, filter.strides[order[4]]}};

    Region& epilogue = matmul_.epilogue = problem_.epilogue;
    staging_.trim(epilogue, false, [](const Access& one) { return pixel_stride(one).has_value(); });
    const bool has_phases = goes_by_phases(problem_);
    for (std::vector<Access>* accesses : {&epilogue.inputs, &epilogue.outputs}) {
      for (Access& access : *accesses) {
        to_matrices(access);
        if (has_phases) add_batch_dim(access, phases);
      }
    }
    epilogue.dims = epilogue.inputs[0].dims;
    if (!has_phases) return;
    add_batch_dim(matmul_.a, phases);
    add_batch_dim(matmul_.b, phases);
  }

  /// The windows are B, so that the sums lie as a channels-last filter does.
  void describe_weight_gradient(const graph::Operand& windows) {
    Access gradient = problem_.y;
    if (!has_rows_of_pixels(gradient, types_[1])) {
      gradient = staging_.copied(gradient, types_[1], kChannelsLast, chunk());
    }
    matmul_.a = to_transposed_matrices(gradient);
    matmul_.b = windows;
    const Dims dims = {problem_.groups(), matmul_.rows(), matmul_.columns()};
    matmul_.epilogue = store_of_sums({{graph::kUnstored, problem_.sum_type(), dims, {0, 0, 0}}});
  }

  void join_parts(const sm80::Tiling& tiling) {
    if (is_weight_gradient()) {
      staging_.stages().defer_epilogue(matmul_, tiling.parts);
      staging_.finish_from_parts(as_filters(matmul_.epilogue.outputs[0], problem_.weight.dims,
                                            channels_ * problem_.axes.back().taps, channels_),
                                 problem_.epilogue);
    } else if (tiling.parts > 1) {
      staging_.finish_with(staging_.stages().defer_epilogue(matmul_, tiling.parts));
    }
  }

  const ConvProblem& problem_;
  Staging staging_;
  /// What the source and the factor are multiplied in.
  std::array<DataType, 2> types_;
  /// Of a tap, in whole chunks.
  int64_t channels_;
  MatmulProblem matmul_;
  sm80::ImageWindows windows_ = {};
};

/// Whether the kernel can make the image: by the problem's prologue, or by converting it.
bool can_fuse(const MatmulProblem& pixels) {
  const auto prologue = sm80::Factor(pixels, false).prologue();
  return prologue && prologue->along_depth;
}

/// A fused prologue runs anew for each tap and each tile of `lines` results. Returns how often that
/// is, on average, for an element of the image.
double repeats_of(const ConvProblem& problem, int lines) {
  const bool is_transposed = problem.pass == ConvPass::kDataGradient;
  const int64_t results = (is_transposed ? problem.x : problem.y).dims[kChannel];
  return static_cast<double>(count_pixels(problem.y.dims)) *
         static_cast<double>(problem.taps() * ceil_div<int64_t>(results, lines)) /
         static_cast<double>(count_pixels(problem.source().dims));
}

/// Whether each warp has all of a merged group's filters, and a stage all its channels.
bool suits_diagonal(const matmul_sm80::Config& config) {
  return config.right.lines == kMergedChannels && config.right.warps == 1 &&
         config.depth() == kMergedChannels && config.element_bytes() == 2;
}

/// The matmul's tilings that have the windows on the left, with the prologue fused and without.
std::vector<sm80::Tiling> rank_window_tilings(const ConvProblem& given,
                                              const runtime::DeviceFacts& device) {
  const MergedGroups merged(given, groups_to_merge(given));
  const ConvProblem& problem = merged.problem();
  const bool has_diagonal =
      given.pass != ConvPass::kWeightGradient && problem.groups() < given.groups();
  const WindowProduct product(problem, false);
  const MatmulProblem pixels = over_pixels(problem);
  const sm80::Estimator estimator(pixels, device);
  // The epilogue may then run along the windows, and needs a thread for each.
  const bool has_dense_pixels = product.matmul().epilogue.outputs[0].strides.end()[-2] == 1;
  const auto fits = [&](const matmul_sm80::Config& config) {
    if (has_dense_pixels && config.left.lines > config.threads()) return false;
    // A thread keeps a pixel's number and the coordinates of each of its windows. In a weight
    // gradient it finds them anew, which takes no less.
    const int kept = product.is_weight_gradient() || problem.axes[0].size > 1 ? 4 : 3;
    const int registers = estimator.registers({config, false, 1, 1}) +
                          kept * config.chunks(config.left) + (config.left.is_computed ? 24 : 0);
    return config.shared_bytes() <= device.shared_bytes_per_block && registers <= kMostRegisters;
  };
  std::vector<sm80::Tiling> ranked =
      sm80::rank_tilings(product.matmul(), device, [&](const sm80::Tiling& tiling) {
        const bool is_possible = tiling.swapped == product.is_weight_gradient() &&
                                 fits(tiling.config) &&
                                 suits_diagonal(tiling.config) == has_diagonal;
        return is_possible ? product.splits(tiling.config, device.sm_count) : std::vector<int>{};
      });
  for (sm80::Tiling& tiling : ranked) {
    tiling.config.scatters = goes_by_phases(problem);
    tiling.config.diagonal = has_diagonal ? static_cast<int>(given.x.dims[kChannel]) : 0;
  }
  if (!can_fuse(pixels)) return ranked;

  std::vector<sm80::Tiling> fused;
  for (sm80::Tiling tiling : ranked) {
    matmul_sm80::Config& config = tiling.config;
    config.left.is_computed = true;
    config.left.input_bytes = estimator.staged_bytes(false);
    while (config.stages > 3 && !fits(config)) --config.stages;
    if (fits(config)) fused.push_back(tiling);
  }
  const bool saves = !fused.empty() && repeats_of(problem, fused[0].config.right.lines) <= 2;
  ranked.insert(saves ? ranked.begin() : ranked.end(), fused.begin(), fused.end());
  return ranked;
}

// The next two are fitted to timings on an H200.

/// TMA is slow to fill a stage with zeros past the last channel, and few products cannot hide that.
bool has_few_channels(const ConvProblem& problem) {
  const int64_t channels = problem.source().dims[kChannel];
  const int64_t results = problem.epilogue.dims[kChannel];
  const int64_t runs = count_pixels(problem.y.dims) * problem.taps();
  // Here reductions take a second pass.
  if (!problem.epilogue.reduced.empty() && results > channels) return false;
  return !std::ranges::all_of(problem.axes, &WindowAxis::is_pointwise) &&
         runs >= (1 << 18) / problem.groups() &&
         (channels <= 32 || (channels % 64 != 0 && channels * results <= 64 * 96));
}

/// A pass over a smaller image stays in L2.
bool saves_a_pass(const ConvProblem& problem) {
  const Dims& image = problem.source().dims;
  if (!problem.prologue || !problem.epilogue.reduced.empty() || repeats_of(problem, 64) > 1 ||
      count_pixels(image) * image[kGroup] * image[kChannel] < 1 << 24) {
    return false;
  }
  const MatmulProblem pixels = over_pixels(problem);
  return can_fuse(pixels) && sm80::Estimator::has_light_prologue({pixels, false});
}

std::optional<std::string> decline_sm80(const ConvProblem& problem, Device device) {
  if (auto reason = decline_gpu(device)) return reason;
  if (problem.images() == 0) return "the batch is empty";
  const int64_t channels = std::max(problem.x.dims[kChannel], problem.y.dims[kChannel]);
  if (problem.groups() * tile::round_up<int64_t>(channels, 16) * 8 >= kPixelBytesLimit) {
    return "a pixel has 2^28 channels or more, with each group's rounded up to 16";
  }
  const auto tiles = [](int64_t lines) { return static_cast<double>(lines) / 16 + 1; };
  const auto [phases, windows] = phases_and_windows(problem);
  const Dims& dims = problem.epilogue.dims;
  const double count =
      problem.pass == ConvPass::kWeightGradient
          ? tiles(dims[kFilterOut]) * tiles(dims[kFilterIn]) * static_cast<double>(problem.taps())
          : tiles(windows) * tiles(dims[kChannel]) * static_cast<double>(phases);
  if (count * static_cast<double>(problem.groups()) >= 0x1p27) {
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
  MergedGroups merged(problem, groups_to_merge(problem));
  auto kernel =
      WindowProduct(merged.problem(), tiling.config.left.is_computed).build(tiling, device);
  return std::move(merged).around(std::move(kernel), device);
}

std::vector<Knobs> offer_sm80(const ConvProblem& problem, Device device) {
  const auto ranked = rank_window_tilings(problem, runtime::device_facts(device.index));
  std::vector<Knobs> offers;
  std::array<int, 2> offered = {};
  for (const sm80::Tiling& tiling : ranked) {
    if (++offered[tiling.config.left.is_computed ? 1 : 0] > kOfferedOfEachForm) continue;
    offers.push_back(offers.empty() ? Knobs{} : tiling.knobs());
  }
  return offers;
}

}  // namespace

runtime::KernelSource sm80_kernel(const ConvProblem& problem, const runtime::DeviceFacts& device,
                                  Knobs knobs) {
  const sm80::Tiling tiling = take_tiling(rank_window_tilings(problem, device), knobs);
  const MergedGroups merged(problem, groups_to_merge(problem));
  return WindowProduct(merged.problem(), tiling.config.left.is_computed)
      .source(tiling, device.capability);
}

}  // namespace treadle::engines::convolution

namespace treadle::engines {

bool suits_sm80(const graph::ConvProblem& problem) {
  using namespace convolution;
  if (problem.pass == ConvPass::kWeightGradient) return false;
  if (groups_to_merge(problem) > 1) return true;
  return is_half(problem.source().type) && problem.weight.type == problem.source().type &&
         (has_few_channels(problem) || saves_a_pass(problem));
}

const ConvEngine kSm80Conv = {"sm80", convolution::decline_sm80, convolution::build_sm80,
                              convolution::offer_sm80};

}  // namespace treadle::engines
