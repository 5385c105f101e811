#include "engines/matmul/sm80_tiles.h"

#include <algorithm>
#include <cmath>

#include "engines/knobs.h"
#include "engines/matmul/operand_copies.h"
#include "support/text.h"

namespace treadle::engines::sm80 {
namespace {

using graph::MatmulProblem;
using matmul_sm80::Config;
using matmul_sm80::Format;
using runtime::DeviceFacts;
using std::int64_t;
using tile::ceil_div;

constexpr int kMostParts = 16;
constexpr int kMostStages = 8;
// The driver keeps so much of an SM's shared memory for each block.
constexpr int kReservedBytes = 1024;
constexpr int kMostRegisters = 255;

struct Shape {
  int rows, columns, row_warps, column_warps;
  /// Blocks that should fit on an SM together.
  int blocks;
};
constexpr Shape kShapes[] = {{128, 256, 2, 4, 1}, {128, 128, 2, 2, 2}, {128, 128, 2, 4, 1},
                             {128, 64, 2, 2, 2},  {128, 64, 4, 2, 1},  {64, 64, 2, 2, 3},
                             {128, 32, 4, 1, 2},  {128, 16, 4, 1, 2},  {64, 32, 2, 2, 3},
                             {64, 16, 4, 1, 3}};

Format format_of(const MatmulProblem& problem, DataType own) {
  switch (element_type(problem, own)) {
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
      return problem.allows_tf32 ? Format::kTf32 : Format::kFloat32;
  }
}

/// Of a thread in the main loop: the sums, two steps' factors, and addresses.
int registers_of(const Config& config) {
  const int rows = config.left.warp_lines();
  const int columns = config.right.warp_lines();
  const int step = config.uses_tensor_cores() ? (rows + columns) / 4 : rows / 2 + columns;
  return rows * columns / 32 * config.sum_bytes() / 4 + 2 * step + 48;
}

bool is_possible(const Config& config, const DeviceFacts& device) {
  return config.shared_bytes() <= device.shared_bytes_per_block &&
         registers_of(config) <= kMostRegisters &&
         (config.uses_tensor_cores() || config.left.warp_lines() >= 32);
}

/// An SM's multiply-adds in a cycle. mma.sync reaches about 0.63 of Hopper's peak.
double rate_of(const Config& config, int capability) {
  const bool is_for_servers = capability % 10 == 0 && capability < 110;
  if (config.left.format == Format::kFloat64)
    return capability == 80 ? 32 : is_for_servers ? 64 : 2;
  if (config.left.format == Format::kFloat32) return capability == 80 ? 64 : 128;
  return (capability == 90 ? 2600.0 : is_for_servers ? 2048.0 : 1024.0) / config.element_bytes();
}

/// Like the greatest, but more where several are close, as they then hold each other up.
double slowest(std::initializer_list<double> times) {
  double sum = 0;
  for (const double time : times) sum += time * time * time * time;
  return std::sqrt(std::sqrt(sum));
}

/// In cycles.
double estimate(const MatmulProblem& problem, const Tiling& tiling, const DeviceFacts& device) {
  constexpr double kLatency = 900;
  constexpr double kL2BytesPerSm = 36;
  const double memory_rate = 12.0 * device.sm_count;

  const Config& c = tiling.config;
  const auto left = static_cast<double>(tiling.swapped ? problem.columns() : problem.rows());
  const auto right = static_cast<double>(tiling.swapped ? problem.rows() : problem.columns());
  const auto depth = static_cast<double>(problem.depth());
  const auto batch = static_cast<double>(problem.batch());
  const double left_tiles = std::ceil(left / c.left.span());
  const double right_tiles = std::ceil(right / c.right.span());
  const double blocks =
      std::ceil(batch * left_tiles * right_tiles * tiling.parts / device.sm_count);
  const int room = std::min(
      (device.shared_bytes_per_block + kReservedBytes) / (c.shared_bytes() + kReservedBytes),
      65536 / c.threads() / registers_of(c));
  const double together = std::min<double>(blocks, room);

  const double sums = c.left.lines * c.right.lines;
  const double read = (c.left.lines * c.right.warps + c.right.lines * c.left.warps) * c.depth_bytes;
  const double fetched =
      (left / left_tiles * c.left.views + right / right_tiles * c.right.views) * c.depth_bytes;
  // A scheduler with one warp has nothing to do while that waits.
  const double idle = together * c.threads() < 256 ? 1.2 : 1;
  const double stage = idle * slowest({sums * c.depth() / rate_of(c, device.capability),
                                       (read + c.stage_bytes()) / 128, fetched / kL2BytesPerSm,
                                       kLatency / (c.stages - 1) / together}) +
                       60 / together;
  const double stages = std::ceil(depth / c.depth() / tiling.parts);
  const double ends = (2 * kLatency + sums / 8) * std::ceil(blocks / together);

  const double elements = batch * left * right * problem.products();
  const double memory =
      batch * (left * c.left.views + right * c.right.views) * depth * c.element_bytes();
  const double join = c.is_split ? 3000 + elements * tiling.parts * c.sum_bytes() / memory_rate : 0;
  return slowest({blocks * stages * stage, memory / memory_rate}) + ends + join;
}

Config config_of(const MatmulProblem& problem, bool swapped, const Shape& shape, int depth_bytes,
                 const DeviceFacts& device) {
  Config config = {};
  (swapped ? config.right : config.left).format = format_of(problem, problem.a.type);
  (swapped ? config.left : config.right).format = format_of(problem, problem.b.type);
  config.left.views = swapped ? problem.products() : 1;
  config.right.views = swapped ? 1 : problem.products();
  config.left.lines = shape.rows;
  config.left.warps = shape.row_warps;
  config.right.lines = shape.columns;
  config.right.warps = shape.column_warps;
  config.depth_bytes = depth_bytes;
  const int share = (device.shared_bytes_per_block + kReservedBytes) / shape.blocks;
  config.stages = std::clamp((share - kReservedBytes) / config.stage_bytes(), 3,
                             config.uses_tensor_cores() ? 5 : 4);
  return config;
}

}  // namespace

DataType element_type(const MatmulProblem& problem, DataType own) {
  if (problem.sum_type() == DataType::kInt32) return own;
  return half_type(problem).value_or(problem.sum_type());
}

Knobs Tiling::knobs() const {
  return {{"swapped", swapped ? 1 : 0},        {"rows", config.left.lines},
          {"columns", config.right.lines},     {"warps", config.threads() / 32},
          {"depth_bytes", config.depth_bytes}, {"parts", parts}};
}

std::vector<Tiling> rank_tilings(const MatmulProblem& problem, const DeviceFacts& device) {
  std::vector<std::pair<double, Tiling>> found;
  const auto add = [&](Config config, bool swapped) {
    const auto stages = ceil_div<int64_t>(problem.depth(), config.depth());
    for (int parts = 1; parts <= std::min(kMostParts, most_parts(problem)); ++parts) {
      // Every part must have some of the depth.
      if ((parts - 1) * ceil_div<int64_t>(stages, parts) >= stages) continue;
      config.is_split = parts > 1;
      const Tiling tiling = {config, swapped, parts, 2048 / config.left.lines};
      found.emplace_back(estimate(problem, tiling, device), tiling);
    }
  };
  for (const bool swapped : {false, true}) {
    for (const Shape& shape : kShapes) {
      for (const int depth_bytes : {128, 64, 256}) {
        const Config config = config_of(problem, swapped, shape, depth_bytes, device);
        const bool is_narrow = config.uses_tensor_cores() && shape.columns <= 32;
        if (is_possible(config, device) && (depth_bytes < 256 || is_narrow)) add(config, swapped);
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
  const std::vector<Tiling> ranked = rank_tilings(problem, device);
  Knobs wanted;
  for (const auto& [name, value] : ranked[0].knobs()) wanted.insert(knobs.extract(name));
  const auto agreeing = std::ranges::find_if(
      ranked, [&wanted](const Tiling& one) { return std::ranges::includes(one.knobs(), wanted); });
  if (agreeing == ranked.end()) {
    support::refuse("no tiling of this matmul has these knobs; see Graph::candidates");
  }
  Tiling tiling = *agreeing;
  const int room = device.shared_bytes_per_block / tiling.config.stage_bytes();
  take_knob(knobs, "stages", tiling.config.stages, 2, std::min(room, kMostStages));
  take_knob(knobs, "band_rows", tiling.band_tiles, 1, 1024);
  return tiling;
}

}  // namespace treadle::engines::sm80
