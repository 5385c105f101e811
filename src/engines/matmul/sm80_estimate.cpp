#include "engines/matmul/sm80_estimate.h"

#include <algorithm>
#include <cmath>

namespace treadle::engines::sm80 {
namespace {

using matmul_sm80::Config;
using matmul_sm80::Format;
using pointwise::Pattern;

// In cycles.
constexpr double kLatency = 900;
constexpr double kLaunch = 3000;
// Bytes in a cycle, for each SM.
constexpr double kL2Rate = 36;
constexpr double kMemoryRate = 12;

/// An SM's multiply-adds in a cycle. mma.sync reaches about 0.63 of Hopper's peak.
double rate_of(const Config& config, int capability) {
  const bool is_for_servers = capability % 10 == 0 && capability < 110;
  if (config.left.format == Format::kFloat64)
    return capability == 90 ? 128 : is_for_servers ? 64 : 2;
  if (config.left.format == Format::kFloat32) return capability == 80 ? 64 : 128;
  return (capability == 90 ? 2600.0 : is_for_servers ? 2048.0 : 1024.0) / config.element_bytes();
}

/// Like the greatest, but more where several are close, as they then hold each other up.
double slowest(std::initializer_list<double> times) {
  double sum = 0;
  for (const double time : times) sum += time * time * time * time;
  return std::sqrt(std::sqrt(sum));
}

}  // namespace

Estimator::Side::Side(const Factor& factor)
    : lines(static_cast<double>(factor.operand.dims[factor.line_axis])),
      elements(static_cast<double>(factor.offsets.size())) {
  for (std::size_t axis = 0; axis < factor.operand.dims.size(); ++axis) {
    if (factor.operand.strides[axis] != 0) {
      elements *= static_cast<double>(factor.operand.dims[axis]);
    }
  }
  const std::optional<Prologue> prologue = factor.prologue();
  if (!prologue) return;
  has_prologue = true;
  // Fitted on an H200, where this work hardly overlaps the products.
  instructions = 2.6;
  for (const codegen::Term& term : prologue->region.expression.terms()) {
    const bool is_function = codegen::facts_of(term.op).domain == codegen::Domain::kFloats;
    instructions += is_function ? 17 : 2.6;
  }
  const int width = prologue->program.config.width;
  for (std::size_t i = 0; i < prologue->region.inputs.size(); ++i) {
    const codegen::Access& input = prologue->region.inputs[i];
    const Pattern pattern = prologue->program.configs[i].pattern;
    const int bytes = size_of(input.type);
    if (pattern == Pattern::kHost) continue;
    const int words = tile::ceil_div(bytes, 4);
    if (matmul_sm80::is_staged(prologue->program.configs[i], width * bytes)) {
      staged_bytes += width * bytes;
    } else if (pattern == Pattern::kVector) {
      registers += tile::ceil_div(width * bytes, 4);
    } else {
      registers += pattern == Pattern::kUniform ? words : width * words;
    }
    // Bytes are slow to convert.
    if (bytes == 1) instructions += 4;
    if (pattern == Pattern::kScattered) instructions += 16;
    if (pattern != Pattern::kPosition && input.strides.back() * input.strides.end()[-2] != 0) {
      input_bytes += bytes;
    }
  }
}

bool Estimator::has_light_prologue(const Factor& factor) {
  const Side side(factor);
  return side.has_prologue && side.instructions <= 40;
}

bool Estimator::saves_a_pass(const graph::MatmulProblem& problem) {
  if (problem.a_prologue.has_value() == problem.b_prologue.has_value() || problem.groups ||
      problem.a_scales || problem.b_scales || problem.quantized ||
      !problem.epilogue.reduced.empty()) {
    return false;
  }
  const Factor made(problem, problem.b_prologue.has_value());
  const Factor other(problem, !made.is_b);
  const Side side(made);
  const double needed = side.lines * static_cast<double>(made.offsets.size()) *
                        static_cast<double>(problem.depth() * problem.batch());
  // One tile spans the other operand, and no batch repeats the work.
  return has_light_prologue(made) && side.elements >= 0x1p22 && side.elements >= needed &&
         size_of(made.type) == 2 && other.operand.type == other.type &&
         other.operand.dims[other.line_axis] * std::ssize(other.offsets) <= 128;
}

Estimator::Estimator(const graph::MatmulProblem& problem, const runtime::DeviceFacts& device)
    : device_(device),
      a_({problem, false}),
      b_({problem, true}),
      matrices_(static_cast<double>(problem.batch())),
      depth_(static_cast<double>(problem.depth())) {
  if (!problem.groups) return;
  const auto groups = static_cast<double>(problem.groups->count);
  if (problem.groups->along_depth) {
    depth_ /= groups;
    return;
  }
  const double used = std::min(groups, a_.lines);
  b_.elements *= std::min(used / matrices_, 1.0);
  matrices_ = used;
  a_.lines /= used;
  a_.is_grouped = true;
}

int Estimator::registers(const Tiling& tiling) const {
  const Config& c = tiling.config;
  const int rows = c.left.warp_lines();
  const int columns = c.right.warp_lines();
  const int step = c.uses_tensor_cores() ? (rows + columns) / 4 : rows / 2 + columns;
  // The sums, the factors of two steps, and addresses.
  int total = rows * columns / 32 * c.sum_bytes() / 4 + 2 * step + 48;
  for (const bool is_left : {true, false}) {
    const matmul_sm80::Side& side = is_left ? c.left : c.right;
    total += c.chunks(side) * side.index_bytes / 4;
    if (!side.is_computed) continue;
    total += c.chunks(side) * ((is_left == tiling.swapped ? b_ : a_).registers + 2) +
             side.input_bytes / 4;
  }
  return total;
}

double Estimator::cycles(const Tiling& tiling) const {
  const Config& c = tiling.config;
  const double memory_rate = kMemoryRate * device_.sm_count;
  double tiles = matrices_ * tiling.parts;
  double results = matrices_;
  // Of a stage.
  double fetched = 0;
  double computing = 0;
  double moved = c.stage_bytes();
  // Of the whole problem.
  double memory = 0;
  double passes = 0;
  for (const bool is_left : {true, false}) {
    const matmul_sm80::Side& side = is_left ? c.left : c.right;
    const Side& own = is_left == tiling.swapped ? b_ : a_;
    // Groups differ in size, so each ends in a tile that is half full.
    const double pieces = own.is_grouped ? std::max(own.lines / side.span() + 0.5, 1.0)
                                         : std::ceil(own.lines / side.span());
    const double bytes = side.is_computed ? own.input_bytes : c.element_bytes();
    tiles *= pieces;
    results *= own.lines * side.views;
    fetched += own.lines / pieces * side.views * c.depth() * bytes;
    memory += own.elements * bytes;
    if (side.is_computed) {
      moved += c.staged_bytes(side) + c.bytes(side);
      computing += side.lines * c.depth() * own.instructions / 128;
    } else if (own.has_prologue) {
      passes += kLaunch + own.elements * (own.input_bytes + bytes) / memory_rate;
    }
  }
  if (c.is_split) passes += kLaunch + results * tiling.parts * c.sum_bytes() / memory_rate;

  const double blocks = std::ceil(tiles / device_.sm_count);
  const int room = std::min(
      (device_.shared_bytes_per_block + kReservedBytes) / (c.shared_bytes() + kReservedBytes),
      65536 / c.threads() / registers(tiling));
  const double together = std::min<double>(blocks, room);
  const double sums = c.left.lines * c.right.lines;
  const double read = (c.left.lines * c.right.warps + c.right.lines * c.left.warps) * c.depth_bytes;
  // A scheduler with one warp has nothing to do while that waits.
  const double idle = together * c.threads() < 256 ? 1.2 : 1;
  const double stage =
      idle *
          slowest({sums * c.depth() / rate_of(c, device_.capability) + computing,
                   (read + moved) / 128, fetched / kL2Rate, kLatency / (c.stages - 1) / together}) +
      60 / together;
  const double stages = std::ceil(depth_ / c.depth() / tiling.parts);
  const double ends = (2 * kLatency + sums / 8) * std::ceil(blocks / together);
  return slowest({blocks * stages * stage, memory / memory_rate}) + ends + passes;
}

}  // namespace treadle::engines::sm80
