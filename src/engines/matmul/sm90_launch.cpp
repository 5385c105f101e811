// Fills in the parameters of the Hopper matmul kernel, and launches it.
#include "engines/matmul/sm90_launch.h"

#include <algorithm>

#include "engines/matmul/clusters.h"
#include "engines/matmul/group_table.h"
#include "engines/matmul/sm90_kernel.h"
#include "engines/matmul/sm90_operands.h"
#include "engines/matmul/sm90_quantization.h"
#include "runtime/device.h"

namespace treadle::engines::sm90 {
namespace {

using graph::MatmulProblem;
using matmul::Config;
using std::int64_t;

tile::Divisor divisor(int64_t value) { return tile::Divisor::of(static_cast<int>(value)); }

matmul::TileOrder order_of(const MatmulProblem& problem, const Tiling& tiling) {
  auto [rows, columns] = count_tiles(problem, tiling.config);
  if (tiling.config.grouping == matmul::Grouping::kRows) {
    columns = tiling.config.swapped ? rows : columns;
    rows = 1;
  }
  const int64_t bands = tile::ceil_div<int64_t>(rows, tiling.band_rows);
  const int64_t band_rows = tiling.config.grouping == matmul::Grouping::kRows
                                ? tiling.band_rows
                                : tile::ceil_div(rows, bands);
  const int64_t last_band = (rows - 1) / band_rows;
  matmul::TileOrder order = {.count = static_cast<int>(rows * columns * problem.batch()),
                             .per_matrix = divisor(rows * columns),
                             .per_band = divisor(band_rows * columns),
                             .band_rows = divisor(band_rows),
                             .last_band_rows = divisor(rows - last_band * band_rows),
                             .last_band = static_cast<int>(last_band),
                             .batch = {}};
  std::transform(problem.a.dims.rbegin() + 2, problem.a.dims.rend(), order.batch, divisor);
  return order;
}

/// See loader.cuh, and `Source::edge_rows`.
RowWindowMap edge_map(MatrixView view, const matmul::Side& side, int& edge_rows) {
  const int64_t rows = view.operand.dims.end()[view.is_row_major ? -2 : -1];
  if (side.along_depth) {
    edge_rows = std::max(static_cast<int>(rows % side.box_rows()), 1);
    return view.map(edge_rows);
  }
  // A row must not run on past the end of the last one.
  const int64_t stride = view.matrix().row_stride;
  edge_rows = stride == 0
                  ? 0
                  : static_cast<int>(rows - tile::ceil_div<int64_t>(tile::kPanelColumns, stride));
  view.operand.dims.end()[view.is_row_major ? -2 : -1] = std::max(edge_rows, 0);
  view.operand.dims.end()[view.is_row_major ? -1 : -2] += tile::kPanelColumns;
  return view.map(side.box_rows(), side.row_bytes);
}

/// One operand's addresses.
class SourceBinding {
 public:
  SourceBinding(const MatrixView& view, const matmul::Side& side, matmul::Source& source,
                bool is_image, bool is_plain)
      : id_(view.operand.id), rows_(view.gather) {
    source.matrix = view.matrix();
    source.row_bytes = static_cast<tile::u32>(2 * source.matrix.row_stride);
    if (!view.gather && !is_image) maps_.push_back(view.map(side.box_rows(), side.row_bytes));
    if (is_plain) maps_.push_back(edge_map(view, side, source.edge_rows));
    if (view.scales) {
      source.scales = scales_of(*view.scales);
      scales_id_ = view.scales->scales.id;
    }
  }

  void bind(matmul::Source& source, const Execution& execution) const {
    for (std::size_t i = 0; i < maps_.size(); ++i)
      maps_[i].encode(execution.addresses[id_], source.maps[i]);
    source.data = static_cast<tile::u16*>(execution.addresses[id_]) + source.matrix.view_offsets[0];
    source.rows = bind_indices(rows_, execution);
    if (scales_id_ >= 0) source.scales.data = static_cast<float*>(execution.addresses[scales_id_]);
  }

 private:
  int id_;
  int scales_id_ = -1;
  std::vector<RowWindowMap> maps_;
  std::optional<graph::RowIndices> rows_;
};

class Sm90Matmul final : public Executable {
 public:
  Sm90Matmul(const MatmulProblem& problem, const Tiling& tiling, int device,
             const std::optional<ImageWindows>& windows)
      : aligned_ids_({problem.a.id, problem.b.id}),
        quantized_(problem.quantized),
        windows_(windows),
        left_is_image_(tiling.config.left_is_image()) {
    if (quantized_) aligned_ids_.push_back(quantized_->to.values.id);
    const MatmulKernel kernel(problem, tiling.config);
    const Config& config = kernel.config;
    program_ = kernel.program;
    kernel_ = &runtime::load_kernel(kernel.request.source, kernel.request.shared_bytes, device);

    Launch& p = parameters_;
    MatmulProblem of_one_tap = problem;
    if (config.windows == matmul::Windows::kRows) of_one_tap.b.dims.end()[-2] = windows->channels;
    const Sides sides = sides_of(of_one_tap, config.swapped);
    sources_ = {
        {sides.left, config.left(), p.left, windows && left_is_image_, config.is_plain()},
        {sides.right, config.right(), p.right, windows && !left_is_image_, config.is_plain()}};
    p.left.reads_once = tiling.left_reads_once;
    p.right.reads_once = tiling.right_reads_once;
    if (windows_) windows_->map.pixels = config.box_pixels();
    for (int i = 0; i < config.staged; ++i) {
      const codegen::Access& output = problem.epilogue.outputs[config.staged_slots[i]];
      const MatrixView view = {output, {output.offset}, true, false, false};
      p.outputs[i] = view.matrix();
      aligned_ids_.push_back(output.id);
      outputs_.emplace_back(output.id, std::nullopt);
      if (!config.scatters) outputs_.back().second = view.map(config.swapped ? 64 : 16);
    }
    for (int i = 0; config.wide_inputs >> i != 0; ++i) {
      if ((config.wide_inputs >> i & 1) != 0) aligned_ids_.push_back(problem.epilogue.inputs[i].id);
    }
    p.rows = static_cast<int>(config.swapped ? problem.columns() : problem.rows());
    p.columns = static_cast<int>(config.swapped ? problem.rows() : problem.columns());
    p.depth = static_cast<int>(depth_in_halves(problem));
    p.part_depth = tile::round_up(tile::ceil_div(p.depth, tiling.parts), matmul::kDepth);
    p.parts = divisor(tiling.parts);
    p.order = order_of(problem, tiling);
    program_.describe(p.operands);

    const int64_t most = clusters_at_once(runtime::device_facts(device).sm_count, config.cluster());
    // Fewer blocks that take as many turns save power.
    int64_t clusters =
        tile::ceil_div<int64_t>(p.order.count, tile::ceil_div<int64_t>(p.order.count, most));
    if (problem.groups) {
      table_.emplace(problem, config.swapped ? config.cluster_columns() : config.cluster_rows(),
                     device);
      scatter_ = problem.groups->scatter;
      clusters = std::min(most, table_->most_runs() * p.order.per_matrix.value);
    }
    if (config.is_joined) clusters = p.order.count;
    const int cluster = tiling.cluster();
    shape_ = {.blocks = static_cast<unsigned>(clusters * cluster),
              .threads = static_cast<unsigned>(config.threads()),
              .cluster = static_cast<unsigned>(cluster),
              .overlaps_previous = true};
  }

  [[nodiscard]] std::size_t workspace_bytes() const override {
    return table_ ? table_->workspace_bytes() : 0;
  }

  [[nodiscard]] int alignment(const graph::Operand& operand) const override {
    if (std::ranges::count(aligned_ids_, operand.id) > 0) return 16;
    for (std::size_t i = 0; i < program_.accesses.size(); ++i) {
      if (program_.accesses[i].id == operand.id &&
          program_.configs[i].pattern == pointwise::Pattern::kVector) {
        return program_.config.width * size_of(operand.type);
      }
    }
    return size_of(operand.type);
  }

  void run(const Execution& execution) const override {
    Launch p = parameters_;
    sources_[0].bind(p.left, execution);
    sources_[1].bind(p.right, execution);
    for (std::size_t i = 0; i < outputs_.size(); ++i) {
      const auto& [id, map] = outputs_[i];
      p.output_data[i] = execution.addresses[id];
      if (map) map->encode(p.output_data[i], p.output_maps[i]);
    }
    program_.bind(p.operands, execution);
    p.scatter = bind_indices(scatter_, execution);
    if (quantized_) p.quantized = bind_result(*quantized_, execution);
    if (table_) p.groups = table_->run(execution);
    if (!windows_) return kernel_->launch(shape_, &p, execution.stream);

    matmul::Launch<kOperands, matmul::ConvParameters> conv = {{p, windows_->walk}, {}};
    std::ranges::copy(p.operands, conv.operands);
    matmul::Source& image = left_is_image_ ? conv.left : conv.right;
    runtime::encode_pixel_map(windows_->map, image.data, image.maps[0]);
    kernel_->launch(shape_, &conv, execution.stream);
  }

 private:
  static constexpr int kOperands = codegen::kMostInputs + codegen::kMostOutputs;
  using Launch = matmul::Launch<kOperands>;

  Launch parameters_ = {};
  DeviceProgram program_;
  std::vector<int> aligned_ids_;
  std::optional<graph::QuantizedOutput> quantized_;
  std::optional<ImageWindows> windows_;
  bool left_is_image_;
  std::vector<SourceBinding> sources_;
  /// The staged ones, by id.
  std::vector<std::pair<int, std::optional<RowWindowMap>>> outputs_;
  std::optional<GroupTableLaunch> table_;
  std::optional<graph::RowIndices> scatter_;
  const runtime::Kernel* kernel_;
  runtime::LaunchShape shape_;
};

}  // namespace

std::unique_ptr<Executable> launch_matmul(const MatmulProblem& problem, const Tiling& tiling,
                                          int device, const std::optional<ImageWindows>& windows) {
  return std::make_unique<Sm90Matmul>(problem, tiling, device, windows);
}

}  // namespace treadle::engines::sm90
