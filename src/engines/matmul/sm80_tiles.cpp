#include "engines/matmul/sm80_tiles.h"

#include <algorithm>

#include "engines/knobs.h"
#include "engines/matmul/sm80_estimate.h"
#include "engines/matmul/tilings.h"

namespace treadle::engines::sm80 {
namespace {

using graph::MatmulProblem;
using matmul_sm80::Config;
using matmul_sm80::Format;
using matmul_sm80::Grouped;
using matmul_sm80::Side;
using runtime::DeviceFacts;
using std::int64_t;
using tile::ceil_div;

constexpr int kMostParts = 16;
constexpr int kMostStages = 8;
constexpr int kMostRegisters = 255;
constexpr int kBandLines = 2048;

struct Shape {
  int rows, columns, row_warps, column_warps;
  /// Blocks that should fit on an SM together.
  int blocks;
};
constexpr Shape kShapes[] = {{128, 256, 2, 4, 1}, {128, 128, 2, 2, 2}, {128, 128, 2, 4, 1},
                             {128, 64, 2, 2, 2},  {128, 64, 4, 2, 1},  {64, 64, 2, 2, 3},
                             {128, 32, 4, 1, 2},  {128, 16, 4, 1, 2},  {64, 32, 2, 2, 3},
                             {64, 16, 4, 1, 3}};
constexpr Shape kTallShapes[] = {{256, 128, 4, 2, 1},
                                 {256, 64, 4, 1, 2},
                                 {256, 64, 4, 2, 1},

                                 {128, 64, 4, 1, 2}};

Format format_of(const Factor& factor) {
  switch (factor.type) {
    case DataType::kFloat16:
      return Format::kFloat16;
    case DataType::kBFloat16:
      return Format::kBFloat16;
    case DataType::kInt8:
      return Format::kInt8;
    case DataType::kUInt8:
      return Format::kUint8;
    case DataType::kFloat64:
      return Format::kFloat64;
    default:
      return factor.problem.allows_tf32 ? Format::kTf32 : Format::kFloat32;
  }
}

Side side_of(const Factor& factor, int lines, int warps) {
  Side side = {};
  side.format = format_of(factor);
  side.lines = lines;
  side.warps = warps;
  side.views = static_cast<int>(factor.offsets.size());
  side.index_bytes = factor.gather ? size_of(factor.gather->indices.type) : 0;
  return side;
}

Config config_of(const MatmulProblem& problem, bool swapped, const Shape& shape, int depth_bytes) {
  Config config = {};
  config.left = side_of({problem, swapped}, shape.rows, shape.row_warps);
  config.right = side_of({problem, !swapped}, shape.columns, shape.column_warps);
  if (problem.groups) {
    const Grouped rows = swapped ? Grouped::kRight : Grouped::kLeft;
    config.grouped = problem.groups->along_depth ? Grouped::kDepth : rows;
    config.scatters = problem.groups->scatter.has_value();
  }
  config.depth_bytes = depth_bytes;
  return config;
}

/// As many as fit in `bytes`, within the limits.
int count_stages(Config config, int bytes, int least, int most) {
  config.stages = most;
  while (config.stages > least &&
         config.slots_at(false) + config.slots_bytes(config.right) > bytes) {
    --config.stages;
  }
  return config.stages;
}

bool is_possible(const Config& config, const DeviceFacts& device) {
  return config.shared_bytes() <= device.shared_bytes_per_block &&
         config.right.span() * config.element_bytes() >= matmul_sm80::kChunkBytes &&
         (config.uses_tensor_cores() || config.left.warp_lines() >= 32);
}

}  // namespace

std::vector<int> splits_of(const MatmulProblem& problem, const Config& config) {
  // The parts are one more loop of each program, and so are the views in a prologue.
  const bool has_room =
      problem.batch_rank() + 3 + (problem.products() - 1) <= pointwise::kMostLoops;
  const int most = problem.groups || !has_room ? 1 : std::min(kMostParts, most_parts(problem));
  const auto stages = ceil_div<int64_t>(problem.depth(), config.depth());
  std::vector<int> counts = {1};
  for (int parts = 2; parts <= most; ++parts) {
    if ((parts - 1) * ceil_div<int64_t>(stages, parts) < stages) counts.push_back(parts);
  }
  return counts;
}

Knobs Tiling::knobs() const {
  return {{"swapped", swapped ? 1 : 0},        {"rows", config.left.lines},
          {"columns", config.right.lines},     {"warps", config.threads() / 32},
          {"depth_bytes", config.depth_bytes}, {"parts", parts},
          {"fuses_a", computes_a() ? 1 : 0},   {"fuses_b", computes_b() ? 1 : 0}};
}

std::vector<Tiling> rank_tilings(const MatmulProblem& problem, const DeviceFacts& device,
                                 const Splits& splits) {
  const Estimator estimator(problem, device);
  std::vector<std::pair<double, Tiling>> found;
  const auto add = [&](const Shape& shape, Tiling tiling) {
    Config& config = tiling.config;
    const int share = (device.shared_bytes_per_block + kReservedBytes) / shape.blocks;
    config.stages =
        count_stages(config, share - kReservedBytes, 3, config.uses_tensor_cores() ? 5 : 4);
    if (!is_possible(config, device) || estimator.registers(tiling) > kMostRegisters) return;
    for (const int parts : splits ? splits(tiling) : splits_of(problem, config)) {
      tiling.parts = parts;
      config.is_split = parts > 1;
      found.emplace_back(estimator.cycles(tiling), tiling);
    }
  };
  const auto forms_of = [&](Side side, bool is_b) {
    std::vector<Side> forms = {side};
    side.is_computed = true;
    side.input_bytes = estimator.staged_bytes(is_b);
    if (estimator.can_compute(is_b)) forms.push_back(side);
    return forms;
  };
  std::vector shapes(std::begin(kShapes), std::end(kShapes));
  if (splits) shapes.insert(shapes.end(), std::begin(kTallShapes), std::end(kTallShapes));
  for (const bool swapped : {false, true}) {
    for (const Shape& shape : shapes) {
      for (const int depth_bytes : {128, 64}) {
        Config config = config_of(problem, swapped, shape, depth_bytes);
        const std::vector<Side> rights = forms_of(config.right, !swapped);
        for (const Side& left : forms_of(config.left, swapped)) {
          for (const Side& right : rights) {
            config.left = left;
            config.right = right;
            add(shape, {config, swapped, 1, kBandLines / left.lines});
          }
        }
      }
    }
  }
  std::ranges::stable_sort(found, {}, &std::pair<double, Tiling>::first);
  std::vector<Tiling> ranked;
  ranked.reserve(found.size());
  for (const auto& [time, tiling] : found) ranked.push_back(tiling);
  return ranked;
}

Tiling choose_tiling(const MatmulProblem& problem, const DeviceFacts& device, Knobs& knobs) {
  Tiling tiling = take_tiling(rank_tilings(problem, device), knobs);
  const int room = count_stages(tiling.config, device.shared_bytes_per_block, 2, kMostStages);
  take_knob(knobs, "stages", tiling.config.stages, 2, room);
  take_knob(knobs, "band_rows", tiling.band_tiles, 1, 1024);
  return tiling;
}

}  // namespace treadle::engines::sm80
