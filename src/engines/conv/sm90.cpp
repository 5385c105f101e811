// Convolution on Hopper, as a matmul whose loader walks the windows: see matmul/windows.h.
#include <algorithm>
#include <numeric>

#include "engines/conv/kernels.h"
#include "engines/conv/merged_groups.h"
#include "engines/conv/sm90_windows.h"
#include "engines/hopper.h"
#include "engines/knobs.h"
#include "engines/matmul/operand_copies.h"
#include "engines/matmul/sm90_kernel.h"

namespace treadle::engines::convolution {
namespace {

using graph::MatmulProblem;
using graph::WindowAxis;
using matmul::kDepth;
using std::int64_t;
using tile::ceil_div;
using tile::round_up;

constexpr std::size_t kOffered = 12;
constexpr int kMostFusedParts = 8;

/// The types that the source and the factor are multiplied in, if the kernel has any for them.
std::optional<std::array<DataType, 2>> kernel_types(const ConvProblem& problem) {
  const std::array own = {problem.source().type, problem.factor().type};
  const bool are_bytes = (graph::is_float8(own[0]) && graph::is_float8(own[1])) ||
                         problem.sum_type() == DataType::kInt32;
  const bool are_tf32 = problem.allows_tf32 && problem.sum_type() == DataType::kFloat32 &&
                        std::ranges::count(own, DataType::kFloat32) > 0;
  // wgmma transposes only 16 bits, and a weight gradient's depth is not contiguous.
  if ((are_bytes || are_tf32) && problem.pass != ConvPass::kWeightGradient) {
    return are_tf32 ? std::array{DataType::kFloat32, DataType::kFloat32} : own;
  }
  const auto half =
      half_type({.a = problem.source(), .b = problem.factor(), .epilogue = problem.epilogue});
  if (!half) return std::nullopt;
  return std::array{*half, *half};
}

/// Few channels would leave most of a stage empty. The taps of a row then count as the channels of
/// one, in a copy of the image that has its padding, and whose pixels have so many; else 0.
int64_t joined_channels(const ConvProblem& problem, DataType type) {
  const WindowAxis& row = problem.axes.back();
  if (problem.pass == ConvPass::kDataGradient || problem.groups() > 1 || row.dilation > 1) return 0;
  const int64_t chunk = 16 / size_of(type);
  const int64_t own = problem.x.dims[kChannel];
  const int64_t channels = round_up(own, std::max<int64_t>(chunk / std::gcd(chunk, row.stride), 2));
  const int64_t stage = tile::kPanelRowBytes / size_of(type);
  return 2 * ceil_div(row.taps * channels, stage) <= row.taps * ceil_div(own, stage) ? channels : 0;
}

graph::WindowAxes with_joined_row(graph::WindowAxes axes) {
  axes.back() = {axes.back().positions, axes.back().positions};
  return axes;
}

/// Of a strided data gradient; else 1.
int64_t count_phases(const ConvProblem& problem) {
  return problem.pass == ConvPass::kDataGradient ? product_of(problem.axes, &WindowAxis::stride)
                                                 : 1;
}

/// Whether a tile's rows can be folded as the epilogue's pixels are, and whether they are.
std::optional<bool> folds_pixels(const Region& epilogue) {
  std::optional<bool> folds;
  for (const int axis : {kWide, kHigh, kDeep, kImage}) {
    if (epilogue.dims[axis] == 1) continue;
    if (folds && *folds != epilogue.reduced[axis]) return std::nullopt;
    folds = epilogue.reduced[axis];
  }
  return folds.value_or(false);
}

bool can_fold(const Region& epilogue) {
  if (epilogue.reduced.empty()) return true;
  for (std::size_t i = 0; i < epilogue.outputs.size(); ++i) {
    const DataType type = epilogue.expression.terms()[epilogue.expression.results()[i]].type;
    if (epilogue.outputs[i].fold != codegen::Fold::kNone &&
        graph::held_as(type) != DataType::kFloat32) {
      return false;
    }
  }
  const std::optional<bool> rows = folds_pixels(epilogue);
  return rows && (*rows || epilogue.reduced[kChannel]);
}

/// A convolution rewritten as the matmul that the kernel runs, and the regions around that.
class ImplicitMatmul {
 public:
  explicit ImplicitMatmul(const ConvProblem& problem)
      : given_(problem),
        problem_(problem),
        staging_(problem),
        types_(*kernel_types(problem)),
        joined_(joined_channels(problem, types_[0])) {
    if (joined_ > 0) join_row();
    make_source_readable();
    if (is_weight_gradient()) {
      describe_weight_gradient();
    } else {
      make_filter_readable();
      describe_rows();
    }
    const bool is_plain = std::ranges::all_of(problem_.axes, &WindowAxis::is_pointwise) &&
                          pixel_stride(problem_.source());
    if (is_plain) {
      const int64_t channels = problem_.source().dims[kChannel];
      matmul_.b.dims.end()[is_weight_gradient() ? -1 : -2] = channels;
      (is_weight_gradient() ? matmul_.epilogue.dims : matmul_.a.dims).back() = channels;
    } else {
      windows_ = windows_of(problem_);
    }
  }

  [[nodiscard]] std::vector<sm90::Tiling> ranked(int sm_count) const {
    auto tilings = sm90::rank_tilings(matmul_, sm_count, [&](matmul::Config& tile) {
      tile.windows = is_weight_gradient() ? matmul::Windows::kDepth : matmul::Windows::kRows;
      return parts_for(tile, sm_count);
    });
    for (sm90::Tiling& tiling : tilings) {
      matmul::Config& config = tiling.config;
      if (!windows_) {
        config.windows = matmul::Windows::kNone;
        continue;
      }
      config.window_rank = window_rank(problem_.axes);
      config.scatters = count_phases(problem_) > 1;
      if (!is_weight_gradient()) tiling.left_reads_once = tiling.right_reads_once = false;
    }
    return tilings;
  }

  std::unique_ptr<Executable> build(const sm90::Tiling& tiling, Device device) && {
    finish(tiling);
    return std::move(staging_).around(sm90::launch_matmul(matmul_, tiling, device.index, windows_),
                                      device);
  }

  runtime::KernelSource source(const sm90::Tiling& tiling) && {
    finish(tiling);
    return sm90::MatmulKernel(matmul_, tiling.config).request.source;
  }

 private:
  /// Joins the parts of the depth, or the totals of the tiles.
  void finish(const sm90::Tiling& tiling) {
    MatmulStages& stages = staging_.stages();
    if (is_weight_gradient()) {
      stages.defer_epilogue(matmul_, tiling.parts);
      const int64_t row = tap_pitch() * problem_.axes[2].taps;
      staging_.finish_from_parts(as_filters(matmul_.epilogue.outputs[0], given_.weight.dims, row,
                                            joined_ > 0 ? joined_ : tap_pitch()),
                                 given_.epilogue);
    } else if (tiling.parts > 1) {
      staging_.finish_with(stages.defer_epilogue(matmul_, tiling.parts));
    } else if (auto totals = peel_folds(matmul_, stages, sm90::strip_of(tiling.config))) {
      staging_.finish_with(*totals);
    }
  }

  [[nodiscard]] bool is_weight_gradient() const {
    return problem_.pass == ConvPass::kWeightGradient;
  }
  [[nodiscard]] int64_t chunk() const { return 16 / size_of(types_[0]); }
  /// Elements of a window's line for one tap.
  [[nodiscard]] int64_t tap_pitch() const {
    return round_up<int64_t>(problem_.source().dims[kChannel],
                             tile::kPanelRowBytes / size_of(types_[0]));
  }
  /// TMA moves bytes in pairs, so an odd number of them gets a zero.
  [[nodiscard]] bool has_odd_bytes() const {
    return size_of(types_[0]) == 1 && problem_.source().dims[kChannel] % 2 != 0;
  }
  static bool is_readable(const Access& operand, DataType type, int axis) {
    return operand.type == type && !is_too_small(operand) &&
           has_lines_along(operand, {operand.offset}, axis);
  }

  void join_row() {
    const WindowAxis row = problem_.axes.back();
    const auto joined = [&](Access from, DataType type, const Order& order, int64_t before,
                            int64_t width, int64_t windows) {
      Dims dims = from.dims;
      dims[kChannel] = joined_;
      dims[kWide] = round_up(width, chunk());
      Access to = staging_.allocate(type, dims, order);
      staging_.fill_with_zeros(to);
      Access inside = to;
      inside.offset = before * joined_;
      from.dims[kWide] = std::min(from.dims[kWide], width - before);
      if (from.dims[kWide] > 0) staging_.copy(from, inside);
      to.dims[kChannel] = row.taps * joined_;
      to.dims[kWide] = windows;
      to.strides[kWide] = windows > 1 ? row.stride * joined_ : 0;
      return to;
    };
    problem_.x = joined(problem_.x, types_[0], kChannelsLast, row.before,
                        (row.positions - 1) * row.stride + row.taps, row.positions);
    if (!is_weight_gradient()) {
      problem_.weight =
          joined(problem_.weight, types_[1], filter_order(problem_.pass), 0, row.taps, 1);
    }
    problem_.axes = with_joined_row(problem_.axes);
  }

  void make_source_readable() {
    Access& image = problem_.pass == ConvPass::kDataGradient ? problem_.y : problem_.x;
    // A stage must not run on into the next group's channels, which may hold NaN.
    const bool groups_share_stages =
        !is_weight_gradient() && problem_.groups() > 1 && image.dims[kChannel] != tap_pitch();
    const bool is_odd = has_odd_bytes();
    if (groups_share_stages) {
      image = staging_.copied(image, types_[0], {kChannel, kWide, kHigh, kDeep, kImage, kGroup},
                              chunk(), is_odd);
    } else if (is_odd || !is_readable(image, types_[0], kChannel) ||
               image.strides[kGroup] * problem_.groups() >= graph::kDimLimit / 2) {
      image = staging_.copied(image, types_[0], kChannelsLast, chunk(), is_odd);
    }
  }

  /// Every tile of windows reads the whole filter, and runs that straddle L2's sectors come slowly.
  /// On an H200 the copy gains up to a quarter.
  [[nodiscard]] bool repays_aligned_filter() const {
    const Dims& dims = problem_.weight.dims;
    const int64_t windows = count_pixels(problem_.y.dims);
    const int64_t elements = dims[kFilterOut] * dims[kFilterIn] * problem_.taps();
    return is_half(types_[1]) && joined_ == 0 && problem_.groups() == 1 && problem_.taps() > 1 &&
           dims[kFilterIn] % 16 != 0 && windows >= 8192 && elements >= (int64_t{1} << 35) / windows;
  }

  void make_filter_readable() {
    Access& filter = problem_.weight;
    const auto [summed, kept] = filter_axes(problem_.pass);
    if (repays_aligned_filter()) {
      filter = staging_.copied(filter, types_[1], filter_order(problem_.pass), matmul::kDepth,
                               filter.dims[summed] != tap_pitch());
      return;
    }
    const bool is_padded = filter.dims[summed] != problem_.source().dims[kChannel];
    const bool lies_across = is_half(types_[1]) && is_readable(filter, types_[1], kept);
    if (is_padded || !(lies_across || is_readable(filter, types_[1], summed))) {
      filter = staging_.copied(filter, types_[1], filter_order(problem_.pass), chunk(), is_padded);
    }
    filter.strides[lies_across ? kept : summed] = 1;
  }

  /// The windows as a matrix, whose strides count only if the convolution is a plain matmul.
  [[nodiscard]] graph::Operand window_matrix(int64_t windows, int64_t taps) const {
    const Access& image = problem_.source();
    return {image.id,
            image.type,
            {problem_.groups(), windows, taps * tap_pitch()},
            {image.strides[kGroup], pixel_stride(image).value_or(image.strides[kWide]), 1}};
  }

  void describe_rows() {
    const int64_t phases = count_phases(problem_);
    int64_t windows = problem_.images();
    for (const WindowAxis& axis : problem_.axes) {
      windows *=
          problem_.pass == ConvPass::kForward ? axis.positions : ceil_div(axis.size, axis.stride);
    }
    // Each phase has a depth of its own. This is their mean.
    matmul_.a = window_matrix(windows, ceil_div(problem_.taps(), phases));
    const Access& filter = problem_.weight;
    const auto [summed, kept] = filter_axes(problem_.pass);
    matmul_.b = {filter.id,
                 filter.type,
                 {problem_.groups(), matmul_.depth(), filter.dims[kept]},
                 {filter.strides[kFilterGroup], filter.strides[summed], filter.strides[kept]}};

    Region& epilogue = matmul_.epilogue = problem_.epilogue;
    staging_.trim(epilogue, phases == 1 && can_fold(epilogue),
                  [](const Access& access) { return pixel_stride(access).has_value(); });
    if (!epilogue.reduced.empty()) {
      epilogue.reduced = {epilogue.reduced[kGroup], *folds_pixels(epilogue),
                          epilogue.reduced[kChannel]};
    }
    for (std::vector<Access>* accesses : {&epilogue.inputs, &epilogue.outputs}) {
      for (Access& access : *accesses) {
        to_matrices(access);
        if (phases > 1) add_batch_dim(access, phases);
      }
    }
    epilogue.dims = epilogue.inputs[0].dims;
    if (phases == 1) return;
    add_batch_dim(matmul_.a, phases);
    add_batch_dim(matmul_.b, phases);
  }

  void describe_weight_gradient() {
    Access& gradient = problem_.y;
    if (!is_readable(gradient, types_[1], kChannel) || !pixel_stride(gradient)) {
      gradient = staging_.copied(gradient, types_[1], kChannelsLast, chunk());
    }
    matmul_.a = to_transposed_matrices(gradient);
    const int64_t windows = matmul_.depth();
    matmul_.b = window_matrix(windows, problem_.taps());
    const Dims dims = {problem_.groups(), matmul_.rows(), matmul_.columns()};
    matmul_.epilogue = store_of_sums({{graph::kUnstored, DataType::kFloat32, dims, {0, 0, 0}}});
  }

  [[nodiscard]] std::vector<int> parts_for(const matmul::Config& tile, int sm_count) const {
    if (count_phases(problem_) > 1) return {1};
    if (!is_weight_gradient()) {
      std::vector<int> parts(std::min(kMostFusedParts, most_parts(matmul_)));
      std::iota(parts.begin(), parts.end(), 1);
      return parts;
    }
    // A panel of the windows is of one tap.
    if (!tile.swapped && tile.columns % tile::kPanelColumns != 0) return {};
    const auto [rows, columns] = sm90::count_tiles(matmul_, tile);
    const int64_t blocks = rows * columns * problem_.groups() * tile.cluster();
    const int64_t steps = ceil_div<int64_t>(matmul_.depth(), kDepth);
    return parts_that_fill(blocks, steps, sm_count, 4);
  }

  const ConvProblem& given_;
  ConvProblem problem_;
  Staging staging_;
  std::array<DataType, 2> types_;
  int64_t joined_;
  MatmulProblem matmul_;
  std::optional<sm90::ImageWindows> windows_;
};

/// The kernel cannot skip the blocks beside a filter's diagonal.
MergedGroups merged_for_sm90(const ConvProblem& problem) {
  return {problem, problem.pass == ConvPass::kWeightGradient ? groups_to_merge(problem) : 1};
}

std::optional<std::string> decline_sm90(const ConvProblem& problem, Device device) {
  if (auto reason = sm90::decline_device(device)) return reason;
  const auto types = kernel_types(problem);
  if (!types) {
    return support::concat("the operands have types ", name_of(problem.source().type), " and ",
                           name_of(problem.factor().type),
                           "; they must be float16 or bfloat16 alike, or 8-bit. Except in a weight "
                           "gradient, they may be float32 with allow_tf32");
  }
  if (problem.images() == 0) return "the batch is empty";
  const auto tiles = [](int64_t lines) { return static_cast<double>(lines) / 32 + 1; };
  const Dims& dims = problem.epilogue.dims;
  const double count =
      problem.pass == ConvPass::kWeightGradient
          ? tiles(dims[kFilterOut]) * tiles(dims[kFilterIn]) * static_cast<double>(problem.taps())
          : tiles(count_pixels(dims)) * tiles(dims[kChannel]);
  if (count * static_cast<double>(problem.groups()) >= 0x1p26) {
    return "the result has too many tiles; split it so there are under 2^26 of 32 by 32";
  }
  const bool joins = joined_channels(problem, (*types)[0]) > 0;
  return window_obstacle(joins ? with_joined_row(problem.axes) : problem.axes, problem.pass);
}

std::unique_ptr<Executable> build_sm90(const ConvProblem& problem, Device device,
                                       const Knobs& knobs) {
  MergedGroups merged = merged_for_sm90(problem);
  ImplicitMatmul product(merged.problem());
  Knobs unused = knobs;
  const sm90::Tiling tiling =
      sm90::choose_tiling(product.ranked(runtime::device_facts(device.index).sm_count), unused);
  refuse_unknown_knobs(unused, "sm90");
  return std::move(merged).around(std::move(product).build(tiling, device), device);
}

std::vector<Knobs> offer_sm90(const ConvProblem& problem, Device device) {
  const MergedGroups merged = merged_for_sm90(problem);
  const auto ranked =
      ImplicitMatmul(merged.problem()).ranked(runtime::device_facts(device.index).sm_count);
  std::vector<Knobs> offers = {{}};
  while (offers.size() < std::min(kOffered, ranked.size())) {
    offers.push_back(ranked[offers.size()].knobs());
  }
  return offers;
}

}  // namespace

runtime::KernelSource sm90_kernel(const ConvProblem& problem, int sm_count) {
  ImplicitMatmul product(problem);
  const sm90::Tiling best = product.ranked(sm_count).front();
  return std::move(product).source(best);
}

}  // namespace treadle::engines::convolution

const treadle::engines::ConvEngine treadle::engines::kSm90Conv = {
    "sm90", convolution::decline_sm90, convolution::build_sm90, convolution::offer_sm90};
