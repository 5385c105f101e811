// Launches the decode kernel, and the one that merges its parts.
#include "engines/attention/sm90_decode.h"

#include <algorithm>
#include <bit>
#include <vector>

#include "engines/attention/batch_layout.h"
#include "engines/attention/ragged_tables.h"
#include "engines/attention/sm90_common.h"
#include "engines/attention/sm90_decode_config.h"
#include "engines/attention/sm90_support.h"
#include "engines/knobs.h"
#include "engines/row_window_map.h"
#include "runtime/device.h"
#include "support/text.h"

namespace treadle::engines {
namespace {

using attention::DecodeParameters;
using graph::AttentionProblem;

RowWindowMap map_of(const graph::SequenceOperand& cache, int box_rows) {
  const graph::SequenceOperand columns = sm90::in_16_bit_columns(cache);
  return {columns, {columns.strides[2], box_rows}, 1};
}

class Sm90Decode final : public Executable {
 public:
  Sm90Decode(const AttentionProblem& problem, const sm90::DecodeLayout& layout,
             const attention::DecodeShares& shares, int device)
      : problem_(problem),
        function_(problem, sm90::ScoreFunction::Pass::kForward),
        kernels_(runtime::load_kernels(sm90::decode_kernels(layout, function_), device)) {
    DecodeParameters& p = parameters_;
    p.shares = shares;
    p.band = sm90::band_of(problem);
    p.teams = layout.teams;
    p.heads_per_k = tile::Divisor::of(static_cast<int>(problem.heads() / problem.k.dims[1]));
    p.heads_per_v = tile::Divisor::of(static_cast<int>(problem.heads() / problem.v.dims[1]));
    const std::int64_t tokens = std::min<std::int64_t>(shares.most_tokens, problem.q_extent());
    p.slot_rows = static_cast<int>(
        std::min<std::int64_t>(tokens * shares.group.value, layout.config.tile_rows()));
    p.pads = problem.q_lengths || problem.q.ragged || problem.fill_unused_rows;

    const bool idle = (problem.batch() == 0 || tokens == 0) && !problem.fill_unused_rows;
    const unsigned workers = tile::ceil_div(shares.cuts.value, shares.run);
    shape_ = {.blocks = idle ? 0 : workers * shares.lanes.value,
              .threads = 32U * layout.config.team_warps * layout.teams,
              .overlaps_previous = true};
    if (!layout.config.fixed_parts) {
      if (problem.kv_extent() > 1 << shares.granule_shift) slots_ = std::int64_t{2} * shape_.blocks;
    } else if (problem.kv_extent() > attention::kLeastFixedPart) {
      slots_ = problem.batch() * shares.most_tiles * (problem.heads() / shares.group.value) *
               attention::kMostFixedParts;
    }

    if (layout.config.loader != attention::Loader::kRows) {
      const int box_rows = sm90::rows_within_pages(problem, layout.config.key_block);
      p.box_shift = std::countr_zero(static_cast<unsigned>(box_rows));
      k_map_ = map_of(problem.k, box_rows);
      v_map_ = map_of(problem.v, box_rows);
    }
  }

  [[nodiscard]] std::size_t workspace_bytes() const override {
    const int floats = attention::partial_row_floats(static_cast<int>(problem_.v_size()));
    return slots_ * parameters_.slot_rows * floats * sizeof(float);
  }

  [[nodiscard]] int alignment(const graph::Operand& operand) const override {
    return sm90::alignment_of(problem_, operand);
  }

  void run(const Execution& execution) const override {
    attention::WithFunction<DecodeParameters> p = {parameters_, {}};
    p.layout = sm90::aligned_layout(problem_, execution);
    p.q_data = execution.addresses[problem_.q.id];
    if (problem_.kv_extent() > 0) {
      p.k_data = execution.addresses[problem_.k.id];
      p.v_data = execution.addresses[problem_.v.id];
    }
    p.output_data = execution.addresses[problem_.output.id];
    if (problem_.lse) p.lse_data = static_cast<float*>(execution.addresses[problem_.lse->id]);
    p.terms = term_arrays(problem_, execution);
    p.k = cache_rows(problem_.k, execution);
    p.v = cache_rows(problem_.v, execution);
    if (k_map_ && p.k_data != nullptr) k_map_->encode(p.k_data, p.k_map);
    if (v_map_ && p.v_data != nullptr) v_map_->encode(p.v_data, p.v_map);
    p.partials = static_cast<float*>(execution.workspace);
    p.score = sm90::score_parameters(problem_, execution);
    function_.bind(p, execution);
    kernels_[0]->launch(shape_, &p, execution.stream);
    if (slots_ > 0 || p.pads) kernels_[1]->launch(shape_, &p, execution.stream);
  }

 private:
  AttentionProblem problem_;
  sm90::ScoreFunction function_;
  std::vector<const runtime::Kernel*> kernels_;
  DecodeParameters parameters_ = {};
  std::optional<RowWindowMap> k_map_, v_map_;
  runtime::LaunchShape shape_;
  std::int64_t slots_ = 0;
};

std::optional<std::string> decline(const AttentionProblem& problem, Device device) {
  if (auto reason = sm90::decline(problem, device)) return reason;
  if (const int most = sm90::most_decode_tokens(problem); problem.q_extent() > most) {
    return support::concat("q has ", problem.q_extent(), " rows a sequence; it takes up to ", most);
  }
  // Training on short sequences then compiles no second kernel.
  if (problem.kv_extent() <= problem.q_extent() && !sm90::has_cache_options(problem) &&
      !problem.batch_invariant) {
    return "there are no more keys than queries; it is for a KV cache";
  }
  return sm90::decline_decode_count(problem);
}

std::unique_ptr<Executable> build(const AttentionProblem& problem, Device device,
                                  const Knobs& knobs) {
  Knobs unused = knobs;
  auto executable = sm90::build_decode(problem, device.index, unused);
  refuse_unknown_knobs(unused, "sm90_decode");
  return executable;
}

}  // namespace

std::optional<std::string> sm90::decline_decode_count(const AttentionProblem& problem) {
  // A head gives at most one tile, or 8 fixed parts.
  const std::int64_t heads = problem.batch() * problem.heads();
  if (heads < 1 << 26) return std::nullopt;
  return support::concat(heads,
                         " heads in all are too many; split the batch so there are under 2^26");
}

std::unique_ptr<Executable> sm90::build_decode(const AttentionProblem& problem, int device,
                                               Knobs& knobs) {
  const int sm_count = runtime::device_facts(device).sm_count;
  const DecodeLayout layout = choose_decode_layout(problem, sm_count, knobs);
  return std::make_unique<Sm90Decode>(
      problem, layout, choose_decode_shares(problem, layout, sm_count, knobs), device);
}

const AttentionEngine kSm90Decode = {"sm90_decode", decline, with_ragged_tables<build>};

}  // namespace treadle::engines
