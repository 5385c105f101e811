#include "engines/delta_rule/chunked_scan.h"

#include <utility>

#include "engines/delta_rule/chunked_operands.h"
#include "engines/integers.h"

namespace treadle::engines::chunked {
namespace {

using delta_rule::kChunk;
using delta_rule::Scan;

graph::SequenceOperand with_heads_before_rows(const graph::Operand& tensor) {
  graph::SequenceOperand swapped = {tensor, {}};
  std::swap(swapped.dims[1], swapped.dims[2]);
  std::swap(swapped.strides[1], swapped.strides[2]);
  return swapped;
}

}  // namespace

ScanLaunch::Source::Source(const ChunkPlan& plan, const graph::Operand& tensor) : tensor_(tensor) {
  if (plan.variant.config.is_portable) return;
  map_.emplace(with_heads_before_rows(tensor), tile::RowWindow{tensor.strides[1], kChunk}, 1);
}

ScanLaunch::Source ScanLaunch::Source::of_tiles(const ChunkPlan& plan, int columns) {
  return Source(plan, {.type = plan.variant.element,
                       .dims = {1, plan.chunks * kChunk, 1, columns},
                       .strides = {0, columns, 0, 1}});
}

void ScanLaunch::Source::bind(delta_rule::TileRows& rows, const void* tiles,
                              const Execution& execution) const {
  map_->encode(tensor_.id < 0 ? tiles : execution.addresses[tensor_.id], rows.map);
  rows.window = {tensor_.strides[1], kChunk};
  rows.batch = tensor_.strides[0];
  rows.head = tensor_.strides[2];
}

void ScanLaunch::Source::bind(delta_rule::Strided& rows, void* tiles,
                              const Execution& execution) const {
  rows = tensor_.id < 0 ? delta_rule::Strided{} : chunked::bind(tensor_, execution);
  if (tensor_.id < 0) rows.data = tiles;
}

ScanLaunch::ScanLaunch(const graph::DeltaRule& problem, const ChunkPlan& plan, Scan scan,
                       ScanEnds ends)
    : plan_(plan),
      scan_(scan),
      ends_(std::move(ends)),
      erasers_(plan, problem.k),
      queries_(plan, problem.q),
      keys_(Source::of_tiles(plan, problem.key_size())),
      scores_(Source::of_tiles(plan, kChunk)),
      values_(plan, problem.v) {
  const delta_rule::Config& config = plan.variant.config;
  if (config.channel_decay) erasers_ = queries_ = keys_;
  if (config.channel_write) values_ = Source::of_tiles(plan, config.value_size);
  if (ends_.output && is_reverse(scan)) values_ = Source(plan, *ends_.output);
  if (ends_.output && scan == Scan::kOutputs) output_.emplace(plan, *ends_.output);
}

std::vector<runtime::KernelRequest> ScanLaunch::requests() const {
  std::vector<runtime::KernelRequest> all = {scan_kernel(plan_.variant, scan_)};
  if (plan_.is_cut()) {
    all.push_back(
        scan_kernel(plan_.variant, is_reverse(scan_) ? Scan::kReverseState : Scan::kState));
    all.push_back(compose_kernel(plan_.variant));
  }
  return all;
}

void ScanLaunch::run(std::span<const runtime::Kernel* const> kernels,
                     const delta_rule::Problem& problem, const Workspace& workspace,
                     const Execution& execution) const {
  if (plan_.variant.config.is_portable) {
    run_with<delta_rule::PortableScanParameters>(kernels, problem, workspace, execution);
  } else {
    run_with<delta_rule::ScanParameters>(kernels, problem, workspace, execution);
  }
}

template <class Parameters>
void ScanLaunch::run_with(std::span<const runtime::Kernel* const> kernels,
                          const delta_rule::Problem& problem, const Workspace& workspace,
                          const Execution& execution) const {
  const delta_rule::Config& config = plan_.variant.config;
  const delta_rule::Prepared& prepared = workspace.prepared;
  Parameters p = {};
  erasers_.bind(p.erasers, prepared.erasers, execution);
  queries_.bind(p.queries, prepared.queries, execution);
  keys_.bind(p.keys, prepared.keys, execution);
  scores_.bind(p.scores, prepared.scores, execution);
  values_.bind(p.values, prepared.values, execution);
  if (output_) output_->bind(p.output, nullptr, execution);
  p.segments = {.batch = problem.batch,
                .value_heads = plan_.value_heads,
                .span = plan_.span,
                .first = bind_states(ends_.first_state, execution),
                .last = bind_states(ends_.last_state, execution),
                .pool_slots = bind_integers(ends_.state_slots, execution),
                .pool_size = ends_.first_state ? static_cast<int>(ends_.first_state->dims[0]) : 0,
                .transitions = workspace.transitions};
  p.factors = prepared.factors;
  p.saved = is_reverse(scan_) ? workspace.reverse : workspace.forward;
  p.group = problem.group;

  if (plan_.is_cut()) {
    p.finds_transitions = true;
    launch(*kernels[1], p, config.transition_columns(), execution.stream);
    p.finds_transitions = false;
    const delta_rule::ComposeParameters compose = {p.segments, is_reverse(scan_)};
    const int blocks = problem.batch.sequences * plan_.value_heads *
                       (config.value_size / delta_rule::kComposeColumns);
    kernels[2]->launch({.blocks = static_cast<unsigned>(blocks),
                        .threads = static_cast<unsigned>(config.key_size)},
                       &compose, execution.stream);
  }
  launch(*kernels[0], p, config.value_size, execution.stream);
}

template <class Parameters>
void ScanLaunch::launch(const runtime::Kernel& kernel, Parameters& parameters, int columns,
                        void* stream) const {
  // A warpgroup alone on an SM is faster, and its results have the same bits.
  const int panels = tile::panel_count(columns);
  parameters.consumers =
      panels == 1 || plan_.segments * panels <= plan_.sm_count ? 1 : delta_rule::kScanConsumers;
  parameters.column_groups = tile::ceil_div(panels, parameters.consumers);
  const int threads =
      plan_.variant.config.is_portable ? 128 * parameters.consumers : delta_rule::kScanThreads;
  kernel.launch({.blocks = static_cast<unsigned>(plan_.segments * parameters.column_groups),
                 .threads = static_cast<unsigned>(threads)},
                &parameters, stream);
}

}  // namespace treadle::engines::chunked
