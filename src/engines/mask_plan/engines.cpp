// Both engines run the code of mask_plan/planner.h, once for each map.
#include "engines/mask_plan/engines.h"

#include <algorithm>
#include <array>
#include <memory>
#include <utility>

#include "engines/attention/batch_layout.h"
#include "engines/cpu/thread_pool.h"
#include "engines/kernel_text.h"
#include "engines/knobs.h"
#include "graph/mask_node.h"
#include "mask_plan/planner.h"
#include "rowwise/rows.h"
#include "runtime/device.h"

namespace treadle::engines {
namespace {

using graph::MaskOperands;
using graph::MaskProblem;
using mask_plan::PlannerParameters;

constexpr int kWordsForThreads = 1 << 15;

attention::CellMap cell_map(const graph::Operand& map, bool packed, const Execution& execution) {
  return {static_cast<attention::CellWord*>(execution.addresses[map.id]),
          map.strides[0] / 2,
          map.strides[1] / 2,
          static_cast<int>(map.dims[2]),
          static_cast<int>(map.dims[3] / 2),
          packed};
}

attention::MaskDetail detail_of(const MaskOperands& plan, const Execution& execution) {
  if (!plan.detail) return {};
  const auto& [id, type, dims, strides] = *plan.detail;
  return {static_cast<const int*>(execution.addresses[id]),
          strides[0],
          strides[1],
          static_cast<unsigned>(strides[2]),
          static_cast<unsigned>(strides[3]),
          std::max(static_cast<int>(dims[2]) - 1, 0),
          dims[2] > 0 ? static_cast<int>(dims[3]) : 0,
          plan.packed_queries};
}

mask_plan::BlockRows block_rows(const std::optional<graph::Operand>& rows,
                                const Execution& execution) {
  if (!rows) return {};
  const auto& [id, type, dims, strides] = *rows;
  return {{execution.addresses[id], 1, type == DataType::kInt64},
          strides[0],
          strides[1],
          strides[2],
          strides[3],
          static_cast<int>(dims[3])};
}

mask_plan::Tokens tokens_of(const MaskProblem::Tokens& tokens, const Execution& execution) {
  return {tokens.offsets ? index_array(*tokens.offsets, execution) : attention::IndexArray{},
          static_cast<int>(tokens.extent), static_cast<int>(tokens.total)};
}

tile::Divisor divisor_of(std::int64_t value) {
  return tile::Divisor::of(std::max(static_cast<int>(value), 1));
}

class MaskPlanner final : public Executable {
 public:
  /// Without a kernel it runs on the host.
  MaskPlanner(MaskProblem problem, const runtime::Kernel* kernel)
      : problem_(std::move(problem)),
        kernel_(kernel),
        threads_(kernel == nullptr ? cpu::default_thread_count() : 1) {
    cpu::reserve_threads(threads_);
  }

  void run(const Execution& execution) const override {
    using mask_plan::BlockForm;
    const MaskOperands& plan = problem_.plan;
    PlannerParameters p = {};
    p.form = mask_form(plan);
    p.detail = detail_of(plan, execution);
    if (problem_.blocks) p.block_form = BlockForm::kLists;
    if (problem_.block_bits) p.block_form = BlockForm::kBits;
    p.blocks = block_rows(problem_.blocks ? problem_.blocks : problem_.block_bits, execution);
    p.counts = block_rows(problem_.block_counts, execution);
    p.query_block = divisor_of(problem_.query_block / attention::kCell);
    p.key_block = divisor_of(problem_.key_block / attention::kCell);
    p.queries = tokens_of(problem_.queries, execution);
    p.keys = tokens_of(problem_.keys, execution);
    p.sequences = static_cast<int>(problem_.sequences);
    p.by_queries = cell_map(plan.by_queries, plan.packed_queries, execution);
    fill(p, plan.by_queries, plan.packed_queries, execution);
    p.transposes = true;
    if (plan.by_keys) fill(p, *plan.by_keys, plan.packed_keys, execution);
  }

 private:
  void fill(PlannerParameters p, const graph::Operand& map, bool packed,
            const Execution& execution) const {
    const auto& dims = map.dims;
    p.map = cell_map(map, packed, execution);
    p.heads = divisor_of(dims[1]);
    p.rows = divisor_of(dims[2]);
    p.row_words = divisor_of(dims[3] / 2);
    if (std::ranges::count(dims, 0) > 0) return;
    p.words = static_cast<int>(dims[0] * dims[1] * dims[2] * dims[3] / 2);
    if (kernel_ != nullptr) {
      // Threads need enough words to fill the GPU, and would read the rows of bits far apart.
      const bool reads_bits =
          !p.transposes && p.form == attention::MaskForm::kBits && p.detail.row_stride != 0;
      p.by_threads = p.words >= kWordsForThreads && !reads_bits;
      const int block_words = rowwise::kBlockThreads / (p.by_threads ? 1 : rowwise::kWarpThreads);
      kernel_->launch(
          {.blocks = static_cast<unsigned>(tile::ceil_div<tile::i64>(p.words, block_words)),
           .threads = rowwise::kBlockThreads},
          &p, execution.stream);
      return;
    }
    cpu::parallel_for(p.words, threads_, [&p](std::int64_t index, int /*worker*/) {
      const mask_plan::Place at = p.place_of(static_cast<int>(index));
      *at.result = p.look(at, {0, 1}).word();
    });
  }

  MaskProblem problem_;
  const runtime::Kernel* kernel_;
  int threads_;
};

std::optional<std::string> decline_host(const MaskProblem& /*problem*/, Device device) {
  if (device.kind == Device::Kind::kCuda) return std::nullopt;
  return "it needs tensors on a CUDA device";
}

std::optional<std::string> decline_gpu(const MaskProblem& /*problem*/, Device device) {
  if (device.kind == Device::Kind::kCpu) return std::nullopt;
  return "it needs tensors in host memory";
}

std::unique_ptr<Executable> build_on_host(const MaskProblem& problem, Device /*device*/,
                                          const Knobs& knobs) {
  refuse_unknown_knobs(knobs, "cpu");
  return std::make_unique<MaskPlanner>(problem, nullptr);
}

std::unique_ptr<Executable> build_on_gpu(const MaskProblem& problem, Device device,
                                         const Knobs& knobs) {
  refuse_unknown_knobs(knobs, "cuda");
  const runtime::KernelSource source =
      portable_source({.entry = "treadle_mask_plan",
                       .header = "mask_plan/planner.cuh",
                       .name_space = "treadle::mask_plan",
                       .parameter_type = "PlannerParameters",
                       .launch_bounds = std::to_string(rowwise::kBlockThreads),
                       .body = "fill_map(parameters);"},
                      runtime::device_facts(device.index).capability);
  return std::make_unique<MaskPlanner>(problem, &runtime::load_kernel(source, 0, device.index));
}

}  // namespace

std::span<const Engine<MaskProblem>* const> engines_for(const MaskProblem& /*problem*/) {
  static constexpr Engine<MaskProblem> kCuda = {"cuda", decline_host, build_on_gpu};
  static constexpr Engine<MaskProblem> kCpu = {"cpu", decline_gpu, build_on_host};
  static constexpr std::array kEngines = {&kCuda, &kCpu};
  return kEngines;
}

attention::MaskForm mask_form(const MaskOperands& plan) {
  using attention::MaskForm;
  if (!plan.detail) return MaskForm::kCells;
  return plan.has_bits ? MaskForm::kBits : MaskForm::kIntervals;
}

attention::PlannedMask planned_mask(const graph::AttentionProblem& problem,
                                    const Execution& execution, bool by_keys) {
  attention::PlannedMask mask = {};
  if (!problem.mask) return mask;
  const MaskOperands& plan = *problem.mask;
  mask.cells = by_keys && plan.by_keys ? cell_map(*plan.by_keys, plan.packed_keys, execution)
                                       : cell_map(plan.by_queries, plan.packed_queries, execution);
  mask.detail = detail_of(plan, execution);
  mask.query_heads = divisor_of(problem.heads() / plan.heads());
  if (const auto& q = problem.q.ragged; q && plan.packed_queries) {
    mask.q_offsets = index_array(q->offsets, execution);
  }
  if (const auto& k = problem.k.ragged; k && plan.packed_keys) {
    mask.kv_offsets = index_array(k->offsets, execution);
  }
  return mask;
}

}  // namespace treadle::engines
