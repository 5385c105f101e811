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

RowWindowMap map_of(const graph::SequenceOperand& cache, int box_rows, int row_bytes) {
  const graph::SequenceOperand columns = sm90::in_16_bit_columns(cache);
  return {columns, {columns.strides[2], box_rows}, 1, row_bytes};
}

class Sm90Decode final : public Executable {
 public:
  Sm90Decode(const AttentionProblem& problem, const sm90::DecodeLayout& layout,
             const attention::DecodeShares& shares, int device)
      : problem_(problem),
        function_(problem, sm90::ScoreFunction::Pass::kForward),
        kernels_(runtime::load_kernels(sm90::decode_kernels(layout, function_), device)),
        split_(problem, layout, shares),
        shape_(split_.shape()) {
    shape_.threads = 32 * layout.config.team_warps * layout.teams;
    if (layout.config.loader != attention::Loader::kRows) {
      const int box_rows = sm90::rows_within_pages(problem, layout.config.key_block);
      k_map_ = map_of(problem.k, box_rows, layout.config.row_bytes());
      v_map_ = map_of(problem.v, box_rows, layout.config.row_bytes());
    }
  }

  [[nodiscard]] std::size_t workspace_bytes() const override { return split_.workspace_bytes(); }

  [[nodiscard]] int alignment(const graph::Operand& operand) const override {
    return sm90::alignment_of(problem_, operand);
  }

  void run(const Execution& execution) const override {
    attention::WithFunction<DecodeParameters> p = {split_.parameters(problem_, execution), {}};
    if (k_map_ && p.k_data != nullptr) k_map_->encode(p.k_data, p.k_map);
    if (v_map_ && p.v_data != nullptr) v_map_->encode(p.v_data, p.v_map);
    function_.bind(p, execution);
    kernels_[0]->launch(shape_, &p, execution.stream);
    if (split_.needs_merge()) kernels_[1]->launch(split_.shape(), &p, execution.stream);
  }

 private:
  AttentionProblem problem_;
  sm90::ScoreFunction function_;
  std::vector<const runtime::Kernel*> kernels_;
  sm90::KeySplit split_;
  runtime::LaunchShape shape_;
  std::optional<RowWindowMap> k_map_, v_map_;
};

// A batch whose long sequences go to one kernel, and whose short ones to the other.
class PrefillAndDecode final : public Executable {
 public:
  PrefillAndDecode(std::unique_ptr<Executable> prefill, std::unique_ptr<Executable> decode)
      : prefill_(std::move(prefill)), decode_(std::move(decode)) {}

  [[nodiscard]] std::size_t workspace_bytes() const override {
    return prefill_->workspace_bytes() + decode_->workspace_bytes();
  }
  [[nodiscard]] std::size_t spare_bytes() const override { return prefill_->spare_bytes(); }
  [[nodiscard]] bool has_large_spare() const override { return prefill_->has_large_spare(); }
  [[nodiscard]] std::string details() const override { return prefill_->details(); }
  [[nodiscard]] int alignment(const graph::Operand& operand) const override {
    return prefill_->alignment(operand);
  }
  void run(const Execution& execution) const override {
    prefill_->run(execution);
    Execution rest = execution;
    rest.workspace = static_cast<char*>(execution.workspace) + prefill_->workspace_bytes();
    decode_->run(rest);
  }

 private:
  std::unique_ptr<Executable> prefill_, decode_;
};

std::optional<std::string> decline(const AttentionProblem& problem, Device device) {
  if (auto reason = sm90::decline(problem, device)) return reason;
  return sm90::decline_as_decode(problem);
}

std::unique_ptr<Executable> build(const AttentionProblem& problem, Device device,
                                  const Knobs& knobs) {
  Knobs unused = knobs;
  auto executable = sm90::build_decode(problem, device.index, unused);
  refuse_unknown_knobs(unused, "sm90_decode");
  return executable;
}

}  // namespace

sm90::KeySplit::KeySplit(const AttentionProblem& problem, const DecodeLayout& layout,
                         const attention::DecodeShares& shares)
    : parameters_(head_parameters(problem)) {
  DecodeParameters& p = parameters_;
  p.shares = shares;
  p.teams = layout.teams;
  p.merge_warps = layout.merge_warps;
  p.form = layout.config.partial_form();
  const std::int64_t tokens = std::min<std::int64_t>(shares.most_tokens, problem.q_extent());
  p.slot_rows = static_cast<int>(
      std::min<std::int64_t>(tokens * shares.group.value, layout.config.tile_rows()));
  p.pads = problem.q_lengths || problem.q.ragged || problem.fill_unused_rows;

  const bool idle = (problem.batch() == 0 || tokens == 0) && !problem.fill_unused_rows;
  const attention::WholeTiles& whole = shares.whole;
  const auto workers = static_cast<unsigned>(
      whole.always ? tile::ceil_div<std::int64_t>(problem.batch() * whole.slices.value, whole.run)
                   : tile::ceil_div(shares.cuts.value, shares.run));
  shape_ = {.blocks = idle ? 0 : workers * shares.lanes.value,
            .threads = 32U * layout.merge_warps,
            .overlaps_previous = layout.portable == nullptr || layout.portable->capability >= 90};
  std::int64_t slots = 0;
  if (!layout.config.search.fixed_parts) {
    if (!whole.always && problem.kv_extent() > 1 << shares.granule_shift)
      slots = std::int64_t{2} * shape_.blocks;
  } else if (problem.kv_extent() > attention::kLeastFixedPart) {
    slots = problem.batch() * shares.most_tiles * (problem.heads() / shares.group.value) *
            attention::kMostFixedParts;
  }
  const int floats = attention::partial_row_floats(layout.config.v_size);
  workspace_bytes_ = slots * p.slot_rows * floats * sizeof(float);
  p.box_shift =
      std::countr_zero(static_cast<unsigned>(rows_within_pages(problem, layout.config.key_block)));
}

DecodeParameters sm90::KeySplit::parameters(const AttentionProblem& problem,
                                            const Execution& execution) const {
  DecodeParameters p = with_tensors(parameters_, problem, execution);
  if (workspace_bytes_ == 0) p.partials = nullptr;
  return p;
}

DecodeParameters sm90::head_parameters(const AttentionProblem& problem) {
  DecodeParameters p = {};
  p.band = band_of(problem);
  p.heads_per_k = tile::Divisor::of(static_cast<int>(problem.heads() / problem.k.dims[1]));
  p.heads_per_v = tile::Divisor::of(static_cast<int>(problem.heads() / problem.v.dims[1]));
  return p;
}

DecodeParameters sm90::with_tensors(const DecodeParameters& fixed, const AttentionProblem& problem,
                                    const Execution& execution) {
  DecodeParameters p = fixed;
  p.layout = aligned_layout(problem, execution);
  attention::i64* limit = p.offset_limits;
  for (const auto* rows :
       {&p.layout.q, &p.layout.k, &p.layout.v, &p.layout.output, &p.layout.lse}) {
    *limit++ = rows->ragged() ? rows->limit / rows->multiplier : 0;
  }
  p.q_data = execution.addresses[problem.q.id];
  if (problem.kv_extent() > 0) {
    p.k_data = execution.addresses[problem.k.id];
    p.v_data = execution.addresses[problem.v.id];
  }
  p.output_data = execution.addresses[problem.output.id];
  if (problem.lse) p.lse_data = static_cast<float*>(execution.addresses[problem.lse->id]);
  p.terms = term_arrays(problem, execution);
  p.k = cache_rows(problem.k, execution);
  p.v = cache_rows(problem.v, execution);
  p.partials = static_cast<float*>(execution.workspace);
  p.score = score_parameters(problem, execution);
  return p;
}

std::optional<std::string> sm90::decline_decode_count(const AttentionProblem& problem) {
  // A head gives at most one tile, or 8 fixed parts.
  const std::int64_t heads = problem.batch() * problem.heads();
  if (heads < 1 << 26) return std::nullopt;
  return support::concat(heads,
                         " heads in all are too many; split the batch so there are under 2^26");
}

std::optional<std::string> sm90::decline_as_decode(const AttentionProblem& problem) {
  if (problem.mask) return decline_policies(problem);
  if (const int most = most_decode_tokens(problem); problem.q_extent() > most) {
    return support::concat("q has ", problem.q_extent(), " rows a sequence; it takes up to ", most);
  }
  // Training on short sequences then compiles no second kernel.
  if (problem.kv_extent() <= problem.q_extent() && !has_cache_options(problem) &&
      !problem.batch_invariant) {
    return "there are no more keys than queries; it is for a KV cache";
  }
  return decline_decode_count(problem);
}

bool sm90::may_hold_decodes(const AttentionProblem& problem) {
  if (problem.mask) return false;
  if (problem.batch_invariant) return true;
  if (problem.weight_rounding) return false;
  const bool cached = has_cache_options(problem) || (problem.q.ragged && !problem.k.ragged);
  return cached && (problem.q_lengths || problem.q.ragged) && problem.batch() > 1 &&
         problem.q_extent() > most_decode_tokens(problem) && !decline_decode_count(problem);
}

std::unique_ptr<Executable> sm90::beside_decode(std::unique_ptr<Executable> prefill,
                                                std::unique_ptr<Executable> decode) {
  if (!decode) return prefill;
  return std::make_unique<PrefillAndDecode>(std::move(prefill), std::move(decode));
}

std::unique_ptr<Executable> sm90::build_decode(const AttentionProblem& problem, int device,
                                               Knobs& knobs, const runtime::DeviceFacts* portable) {
  const int sm_count = runtime::device_facts(device).sm_count;
  const DecodeLayout layout = choose_decode_layout(problem, sm_count, knobs, portable);
  return std::make_unique<Sm90Decode>(
      problem, layout, choose_decode_shares(problem, layout, sm_count, knobs), device);
}

const AttentionEngine kSm90Decode = {"sm90_decode", decline, with_ragged_tables<build>};

}  // namespace treadle::engines
