// Threads share the tiles, and hold one at a time in floats. The arithmetic is the GPU's.
#include <algorithm>
#include <atomic>
#include <cmath>

#include "engines/attention/cpu_host.h"
#include "engines/cpu/evaluator.h"
#include "engines/cpu/thread_pool.h"
#include "engines/knobs.h"
#include "engines/quantization/calls.h"

namespace treadle::engines::cpu {
namespace {

using namespace quantization;

// Less work does not repay waking a thread.
constexpr int kTilesPerThread = 4;

using Line = std::array<float, kTileSide>;
using Tile = std::array<Line, kTileSide>;

/// Moves evenly spaced elements of one type from and to floats, at most a line at a time.
class Converter {
 public:
  explicit Converter(DataType type) : type_(type) {
    if (bits_in(type) == 4 || type == DataType::kFloat8E8M0 || !graph::is_real(type)) return;
    const BatchKernels& kernels = batch_kernels(widest_vector_bytes());
    reader_ = kernels.reader(type);
    writer_ = kernels.writer(type);
  }

  void read(const void* data, i64 offset, i64 stride, int count, float* to) const {
    const auto* bytes = static_cast<const u8*>(data);
    if (reader_ != nullptr) return reader_(bytes + offset * size_of(type_), stride, count, to);
    const int halved = bits_in(type_) == 4 ? 1 : 0;
    for (int i = 0; i < count; ++i, offset += stride) {
      to[i] = widen(bytes[offset >> halved] >> (offset & halved) * 4);
    }
  }

  /// Of 4-bit elements, whole bytes in a row.
  void write(const float* from, int count, void* data, i64 offset, i64 stride) const {
    auto* bytes = static_cast<u8*>(data);
    if (writer_ != nullptr) return writer_(from, count, bytes + offset * size_of(type_), stride);
    const auto lesser = [](float a, float b) { return a < b ? a : b; };
    for (int i = 0; i < count; i += 2) {
      bytes[(offset + i) / 2] = narrow_e2m1(from[i], lesser) | narrow_e2m1(from[i + 1], lesser)
                                                                   << 4;
    }
  }

 private:
  [[nodiscard]] float widen(u32 code) const {
    switch (type_) {
      case DataType::kFloat4E2M1:
        return widen_e2m1(code);
      case DataType::kInt4:
        return widen_int4(code);
      case DataType::kFloat8E8M0:
        return widen_e8m0(code);
      case DataType::kInt8:
        return static_cast<std::int8_t>(code);
      default:
        return static_cast<float>(code);
    }
  }

  DataType type_;
  BatchReader reader_ = nullptr;
  BatchWriter writer_ = nullptr;
};

/// The part of a tile that is within its matrix.
struct Window : Corner {
  int lines, length;

  Window(const Tiles& tiles, i64 index)
      : Corner(tiles.corner(static_cast<i32>(index))),
        lines(std::min(tiles.lines - line, kTileSide)),
        length(std::min(tiles.length - position, kTileSide)) {}
};

template <class Call>
class TileWorker : public Executable {
 public:
  TileWorker(const Call& call, int threads)
      : call_(call),
        threads_(std::clamp(call.parameters.tiles.count / kTilesPerThread, 1, threads)) {
    reserve_threads(threads_);
  }

  [[nodiscard]] std::size_t workspace_bytes() const override { return threads_ * sizeof(Tile); }

 protected:
  [[nodiscard]] const Call& call() const { return call_; }

  /// Reads each tile of `tensor`, and calls `body(window, tile)`.
  template <class Body>
  void for_each_tile(const Matrices& tensor, DataType type, const Execution& execution,
                     const Body& body) const {
    const Tiles& tiles = call_.parameters.tiles;
    const Converter converter(type);
    parallel_for(tiles.count, threads_, [&](i64 index, int worker) {
      const Window window(tiles, index);
      Tile& tile = static_cast<Tile*>(execution.workspace)[worker];
      for (int i = 0; i < window.lines; ++i) {
        converter.read(tensor.data, offset_of(tensor, window, i, 0), tensor.position_stride,
                       window.length, tile[i].data());
      }
      body(window, tile);
    });
  }

  void write_tile(const Tile& tile, const Window& window, const Matrices& tensor, DataType type,
                  bool lies_across) const {
    const Converter converter(type);
    Line column = {};
    for (int i = 0; !lies_across && i < window.lines; ++i) {
      converter.write(tile[i].data(), window.length, tensor.data, offset_of(tensor, window, i, 0),
                      tensor.position_stride);
    }
    for (int j = 0; lies_across && j < window.length; ++j) {
      for (int i = 0; i < window.lines; ++i) column[i] = tile[i][j];
      converter.write(column.data(), window.lines, tensor.data, offset_of(tensor, window, 0, j),
                      tensor.line_stride);
    }
  }

 private:
  [[nodiscard]] i64 offset_of(const Matrices& tensor, const Window& window, int i, int j) const {
    return call_.parameters.tiles.start(tensor, window.matrix) +
           tensor.offset(window.line + i, window.position + j);
  }

  Call call_;
  int threads_;
};

class CpuDequantize final : public TileWorker<DequantizeCall> {
 public:
  using TileWorker::TileWorker;

  void run(const Execution& execution) const override {
    const DequantizeParameters p = call().bound(execution);
    for_each_tile(p.values, call().values_type, execution, [&](const Window& window, Tile& tile) {
      apply_scales(p, window, tile);
      write_tile(tile, window, p.wide, call().wide_type, call().config.result_lies_across);
    });
  }

 private:
  void apply_scales(const DequantizeParameters& p, const Window& window, Tile& tile) const {
    const Converter converter(call().scales_type);
    const i64 start = p.tiles.start(p.scales, window.matrix);
    const float global_scale = p.global_scale_of(window.matrix);
    for (int i = 0; i < window.lines; ++i) {
      const i32 line_block = p.block_lines.divide(window.line + i);
      for (i32 j = 0, block = p.block_length.divide(window.position); j < window.length; ++block) {
        float scale = 0;
        converter.read(p.scales.data,
                       start + p.scales.offset(line_block, block, call().config.swizzle), 1, 1,
                       &scale);
        scale *= global_scale;
        const i32 end =
            std::min((block + 1) * p.block_length.value - window.position, window.length);
        for (; j < end; ++j) tile[i][j] *= scale;
      }
    }
  }
};

class CpuQuantize final : public TileWorker<QuantizeCall> {
 public:
  using TileWorker::TileWorker;

  [[nodiscard]] std::size_t workspace_bytes() const override {
    return TileWorker::workspace_bytes() + call().parameters.maxima_count * sizeof(u32);
  }

  void run(const Execution& execution) const override {
    const QuantizeConfig& config = call().config;
    QuantizeParameters p = call().bound(execution);
    p.maxima = static_cast<u32*>(execution.workspace) + TileWorker::workspace_bytes() / sizeof(u32);
    std::fill_n(p.maxima, p.maxima_count, 0);
    if (config.measures()) {
      for_each_tile(p.wide, call().wide_type, execution, [&](const Window& window, Tile& tile) {
        for_each_block(window, tile, [&](const Block& block) { measure(p, block); });
      });
    }
    if (config.computes_global_scale) {
      *static_cast<float*>(p.global_scale.data) = global_scale_for(config.recipe, real(*p.maxima));
    }
    for_each_tile(p.wide, call().wide_type, execution, [&](const Window& window, Tile& tile) {
      for_each_block(window, tile, [&](const Block& block) { scale(p, block); });
      write_tile(tile, window, p.values, call().values_type, config.values_lie_across);
    });
    for (i32 matrix = 0; config.swizzle != Swizzle::kNone && matrix < p.tiles.matrices; ++matrix) {
      p.clear_padding(config.recipe.scale_type, config.swizzle, matrix, 0, 1);
    }
  }

 private:
  /// The part of a block that is within a tile.
  struct Block {
    Corner corner;
    std::span<Line> lines;
    int first, end;

    /// As bits, which order as magnitudes do and put NaN last.
    [[nodiscard]] u32 amax() const {
      u32 most = 0;
      for (const Line& line : lines) {
        for (int j = first; j < end; ++j) most = std::max(most, word(std::abs(line[j])));
      }
      return most;
    }
  };

  /// Rotates the tile first.
  template <class Body>
  void for_each_block(const Window& window, Tile& tile, const Body& body) const {
    const QuantizeConfig& config = call().config;
    for (int i = 0; config.rotates && i < window.lines; ++i) {
      for (int j = 0; j < window.length; j += kHadamardSize) {
        rotate_by_hadamard(&tile[i][j], call().parameters.hadamard_signs);
      }
    }
    for (int i = 0; i < window.lines; i += config.block_lines) {
      const auto lines = std::span(tile).subspan(i, std::min(config.block_lines, window.lines - i));
      for (int j = 0; j < window.length; j += config.block_length) {
        body(Block{{window.matrix, window.line + i, window.position + j},
                   lines,
                   j,
                   std::min(j + config.block_length, window.length)});
      }
    }
  }

  [[nodiscard]] u32* maximum_of(const QuantizeParameters& p, const Corner& corner) const {
    return p.maximum_of(corner.matrix, corner.line / call().config.block_lines,
                        corner.position / call().config.block_length);
  }

  void measure(const QuantizeParameters& p, const Block& block) const {
    const auto raise = [amax = block.amax()](u32& bits) {
      const std::atomic_ref maximum(bits);
      for (u32 seen = maximum; seen < amax && !maximum.compare_exchange_weak(seen, amax);) continue;
    };
    raise(*p.maxima);
    if (call().config.spans_tiles()) raise(*maximum_of(p, block.corner));
  }

  void scale(const QuantizeParameters& p, const Block& block) const {
    const QuantizeConfig& config = call().config;
    const auto [matrix, line, position] = block.corner;
    const float amax = real(config.spans_tiles() ? *maximum_of(p, block.corner) : block.amax());
    const Scale scale = scale_for(config.recipe, pointwise::larger_of(amax, p.amax_floor),
                                  p.global_scale_of(matrix));
    if (line % config.block_lines == 0 && position % config.block_length == 0) {
      const i64 offset = p.scales.offset(line / config.block_lines, position / config.block_length,
                                         config.swizzle);
      p.store_scale(config.recipe.scale_type, p.tiles.start(p.scales, matrix) + offset, scale.bits);
    }
    for (Line& values : block.lines) {
      for (int j = block.first; j < block.end; ++j) values[j] *= scale.multiplier;
    }
  }
};

template <auto kQuantized, class Problem>
std::optional<std::string> decline_tensor(const Problem& problem, Device device) {
  if (auto reason = decline(problem, device)) return reason;
  return decline_size(problem.*kQuantized);
}

template <class Worker, class Problem>
std::unique_ptr<Executable> build(const Problem& problem, Device /*device*/, const Knobs& knobs) {
  Knobs unused = knobs;
  int threads = 0;
  take_knob(unused, "threads", threads, 1, kMostThreads);
  refuse_unknown_knobs(unused, "cpu");
  return std::make_unique<Worker>(call_of(problem), threads > 0 ? threads : default_thread_count());
}

}  // namespace
}  // namespace treadle::engines::cpu

namespace treadle::engines {

const QuantizeEngine kCpuQuantize = {"cpu", cpu::decline_tensor<&graph::QuantizeProblem::to>,
                                     cpu::build<cpu::CpuQuantize>};
const DequantizeEngine kCpuDequantize = {
    "cpu", cpu::decline_tensor<&graph::DequantizeProblem::from>, cpu::build<cpu::CpuDequantize>};

}  // namespace treadle::engines
