// Launches the forward kernel for wide heads, with the sequence table's or the merge kernel.
#include "engines/attention/sm90_wide.h"

#include <algorithm>
#include <numeric>
#include <vector>

#include "attention/forward_parameters.h"
#include "attention_wide/forward_parameters.h"
#include "engines/attention/batch_layout.h"
#include "engines/attention/ragged_tables.h"
#include "engines/attention/sm90_common.h"
#include "engines/attention/sm90_config.h"
#include "engines/attention/sm90_decode.h"
#include "engines/attention/sm90_support.h"
#include "engines/attention/sm90_wide_config.h"
#include "engines/knobs.h"
#include "engines/row_window_map.h"
#include "graph/sparse_attention_node.h"
#include "runtime/device.h"
#include "support/text.h"

namespace treadle::engines {
namespace {

using attention::kWideRows;
using attention::Loader;
using attention::Walk;
using attention::WideConfig;
using attention::WideParameters;
using graph::AttentionProblem;
using graph::SequenceOperand;
using graph::SparseAttentionProblem;

// Some columns of a tensor's rows.
class Columns {
 public:
  Columns(SequenceOperand tensor, int first, int count, int box_rows, int box_heads, bool mapped)
      : tensor_(std::move(tensor)),
        skipped_bytes_(std::int64_t{first} * size_of(tensor_.type)),
        rows_(sm90::rows_of(tensor_, box_rows)) {
    tensor_.dims[3] = count;
    if (mapped) map_.emplace(tensor_, rows_.window, box_heads);
  }

  // Returns the address of the first column.
  const void* bind(const Execution& execution, const void* spare, attention::TensorRows& rows,
                   tile::TensorMap& map) const {
    const void* data = sm90::map_base(tensor_, execution, spare);
    if (data != spare) data = static_cast<const char*>(data) + skipped_bytes_;
    rows = rows_;
    if (map_) map_->encode(data, map);
    return data;
  }

 private:
  SequenceOperand tensor_;
  std::int64_t skipped_bytes_;
  attention::TensorRows rows_;
  std::optional<RowWindowMap> map_;
};

// A kernel, and the columns that it reads as each of its operands.
struct Form {
  WideConfig config;
  std::optional<Columns> q, v, q_tail = {}, k = {};
  const runtime::Kernel* kernel = nullptr;
};

Form form_of(const AttentionProblem& problem, const WideConfig& config, int group) {
  const auto queries = [&](const SequenceOperand& tensor, int first, int count) {
    return Columns(tensor, first, count, kWideRows / group, group, true);
  };
  const auto keys = [&](const SequenceOperand& tensor, int first, int count) {
    return Columns(tensor, first, count, sm90::rows_within_pages(problem, kWideRows), 1,
                   config.loader != Loader::kRows);
  };
  const int first_key_column = static_cast<int>(problem.qk_size()) - config.qk_size;
  Form form = {.config = config,
               .q = queries(problem.qv.value_or(problem.q), 0, config.depth()),
               .v = keys(problem.v, 0, config.v_size)};
  if (config.has_tail()) form.q_tail = queries(problem.q, first_key_column, config.qk_size);
  if (config.qk_size > 0) form.k = keys(problem.k, first_key_column, config.qk_size);
  return form;
}

// Only where `values_may_lie_in_keys`.
bool values_lie_in_keys(const AttentionProblem& problem, const Execution& execution) {
  const auto coincide = [&](const graph::Operand& a, const graph::Operand& b) {
    return execution.addresses[a.id] == execution.addresses[b.id];
  };
  const SequenceOperand& k = problem.k;
  const SequenceOperand& v = problem.v;
  return coincide(k, v) && (!k.page_table || coincide(*k.page_table, *v.page_table)) &&
         (!k.ragged || coincide(k.ragged->offsets, v.ragged->offsets));
}

void bind_selection(const SparseAttentionProblem& problem, const Execution& execution,
                    WideParameters& p) {
  const auto floats = [&](const std::optional<graph::Operand>& operand) {
    return operand ? static_cast<float*>(execution.addresses[operand->id]) : nullptr;
  };
  p.pieces.lse_data = p.lse_data = floats(problem.lse);
  p.pieces.terms.max = p.terms.max = floats(problem.row_max);
  attention::SelectionParameters& selection = p.selection;
  selection.rows = static_cast<int>(problem.keys());
  selection.indexer_topk = static_cast<int>(problem.indexer_topk);
  selection.indexer_lse = floats(problem.indexer_lse);
  if (const auto& scales = problem.kv_scales) {
    selection.scales = floats(scales);
    selection.scale_row_stride = scales->strides[0];
    selection.scale_stride = scales->strides[1];
  }
  if (const auto& tail = problem.kv_tail) {
    selection.wide_columns = execution.addresses[tail->id];
    selection.wide_row_stride = tail->strides[0];
  }
}

class Sm90Wide final : public Executable {
 public:
  /// There are two `forms` if only the launch can tell whether V lies in K. The second is for that.
  Sm90Wide(const AttentionProblem& problem, const std::vector<WideConfig>& forms, int device,
           Knobs& knobs, std::optional<SparseAttentionProblem> sparse = {})
      : problem_(problem),
        sparse_(std::move(sparse)),
        function_(problem, sm90::ScoreFunction::Pass::kForward),
        walk_(forms.front().walk) {
    const WideConfig& features = forms.front();
    WideParameters& p = parameters_;
    p.output = sm90::rows_of(problem.output);
    if (problem.lse) p.lse = sm90::rows_of(*problem.lse);
    p.order.band = sm90::band_of(problem);
    p.heads_per_k = tile::Divisor::of(static_cast<int>(problem.heads() / problem.k.dims[1]));
    p.heads_per_v = tile::Divisor::of(static_cast<int>(problem.heads() / problem.v.dims[1]));
    const runtime::DeviceFacts& facts = runtime::device_facts(device);
    std::vector<runtime::KernelRequest> requests;
    if (features.walk == Walk::kPieces) {
      sm90::DecodeLayout layout = sm90::wide_decode_layout(problem);
      layout.config = features.pieces;
      sm90::narrow_units(layout, problem, facts.sm_count);
      lay_out_pieces(layout, features, facts.sm_count, knobs);
      requests.push_back(sm90::decode_kernels(layout)[1]);
    } else if (features.walk == Walk::kInTurn) {
      lay_out_turns(facts.sm_count, knobs);
    } else {
      lay_out_tiles(features, facts, knobs);
    }
    if (has_table()) requests.push_back(sm90::forward_table_kernel());
    shape_.threads = attention::kWideThreads;
    shape_.cluster = p.cluster;
    shape_.overlaps_previous = features.walk != Walk::kFixed;

    const Knobs tile_knobs = knobs;
    for (WideConfig config : forms) {
      sm90::choose_wide_tiles(config, knobs = tile_knobs);
      forms_.push_back(form_of(problem, config, p.group.value));
      requests.push_back(sm90::wide_kernel(config, function_));
    }
    refuse_unknown_knobs(knobs, "sm90_wide");
    const std::vector<const runtime::Kernel*> kernels = runtime::load_kernels(requests, device);
    auto next = kernels.begin();
    if (has_table() || split_) companion_ = *next++;
    for (Form& form : forms_) form.kernel = *next++;
  }

  [[nodiscard]] std::size_t workspace_bytes() const override {
    if (split_) return split_->workspace_bytes();
    return has_table() ? sm90::table_bytes<attention::Sequence>(parameters_.order.table.count) : 0;
  }

  [[nodiscard]] int alignment(const graph::Operand& operand) const override {
    if (sparse_ && sparse_->kv_tail && operand.id == sparse_->kv_tail->id) return 16;
    return sm90::alignment_of(problem_, operand);
  }

  void run(const Execution& execution) const override {
    if (shape_.blocks == 0) return;
    const Form& form = forms_[forms_.size() > 1 && values_lie_in_keys(problem_, execution) ? 1 : 0];
    attention::WithFunction<WideParameters> p = {parameters_, {}};
    p.output_data = execution.addresses[problem_.output.id];
    if (problem_.lse) p.lse_data = static_cast<float*>(execution.addresses[problem_.lse->id]);
    p.terms = term_arrays(problem_, execution);
    p.score = sm90::score_parameters(problem_, execution);
    function_.bind(p, execution);
    const void* const spare = has_table() ? execution.workspace : p.output_data;
    form.q->bind(execution, spare, p.q, p.q_map);
    if (form.q_tail) form.q_tail->bind(execution, spare, p.q_tail, p.q_tail_map);
    if (form.k) p.k_data = form.k->bind(execution, spare, p.k, p.k_map);
    p.v_data = form.v->bind(execution, spare, p.v, p.v_map);
    if (problem_.qv) p.qv_layout = row_layout(*problem_.qv, execution);
    p.k_cache = cache_rows(problem_.k, execution);
    p.v_cache = cache_rows(problem_.v, execution);

    if (has_table()) {
      sm90::place_table(p.order.table, execution.workspace);
      const attention::ForwardTableParameters table = {sm90::aligned_layout(problem_, execution),
                                                       p.order, 0};
      companion_->launch({.threads = attention::kTableThreads}, &table, execution.stream);
    }
    if (split_) p.pieces = split_->parameters(problem_, execution);
    if (walk_ == Walk::kInTurn) p.pieces.layout = batch_layout(problem_, execution);
    if (sparse_) bind_selection(*sparse_, execution, p);
    form.kernel->launch(shape_, &p, execution.stream);
    if (split_ && split_->needs_merge()) {
      companion_->launch(split_->shape(), &p.pieces, execution.stream);
    }
  }

 private:
  [[nodiscard]] bool has_table() const { return walk_ == Walk::kTable || claims_turns_; }

  void set_group(int group) {
    parameters_.group = tile::Divisor::of(group);
    parameters_.tokens = kWideRows / group;
  }

  void set_cluster(bool is_possible, bool gains, Knobs& knobs) {
    parameters_.cluster = is_possible && gains ? 2 : 1;
    take_knob(knobs, "cluster", parameters_.cluster, 1, is_possible ? 2 : 1);
  }

  void lay_out_pieces(const sm90::DecodeLayout& layout, const WideConfig& features, int sm_count,
                      Knobs& knobs) {
    const attention::DecodeShares shares =
        sm90::choose_decode_shares(problem_, layout, sm_count, knobs);
    split_.emplace(problem_, layout, shares);
    set_group(layout.group);
    // Neighbouring lanes run neighbouring units over the same keys.
    const int sharing_units = sm90::sharing_heads(problem_) / layout.group;
    set_cluster(
        features.loader != Loader::kRows && sharing_units % 2 == 0 && shares.lanes.value % 2 == 0,
        true, knobs);
    parameters_.reads_once =
        sharing_units == 1 && shares.most_tiles == 1 && problem_.k.dims[1] == problem_.v.dims[1];
    take_knob(knobs, "reads_once", parameters_.reads_once, 0, 1);
    shape_.blocks = split_->shape().blocks;
  }

  void lay_out_turns(int sm_count, Knobs& knobs) {
    set_group(sm90::wide_decode_layout(problem_).group);
    parameters_.cluster = 1;
    const std::int64_t units = problem_.heads() / parameters_.group.value;
    parameters_.pieces.shares.lanes = tile::Divisor::of(static_cast<int>(units));
    shape_.blocks = std::min<std::int64_t>(problem_.batch() * units, sm_count);
    // With claims a slow SM takes fewer tiles. An empty table's kernel clears their counter.
    claims_turns_ = problem_.batch() * units > std::int64_t{8} * sm_count;
    take_knob(knobs, "claims", claims_turns_, 0, 1);
  }

  void lay_out_tiles(const WideConfig& features, const runtime::DeviceFacts& facts, Knobs& knobs) {
    WideParameters& p = parameters_;
    const int sharing = sm90::sharing_heads(problem_);
    set_group(std::gcd(sharing, kWideRows));
    // One block alone would ask more of L2 than it can deliver.
    set_cluster(features.loader != Loader::kRows && problem_.kv_extent() > 0,
                problem_.q_extent() > p.tokens, knobs);
    // No box may span two pages, and an even start lets the bias be read in pairs.
    const int step =
        features.loader == Loader::kPages ? sm90::rows_within_pages(problem_, kWideRows) : 1;
    p.key_step = tile::Divisor::of(
        problem_.batch_invariant ? kWideRows : std::max(step, problem_.bias ? 2 : 1));
    p.order.shape = {.tokens = p.tokens * p.cluster,
                     .units = static_cast<int>(problem_.heads() / p.group.value),
                     .sharing_units = sharing / p.group.value,
                     .section_rows = sm90::section_rows(problem_, facts.l2_bytes)};
    attention::BatchLayout layout = {};
    if (features.walk == Walk::kTable) {
      p.order.table.count =
          static_cast<int>(problem_.batch()) + (problem_.fill_unused_rows ? 2 : 0);
    } else {
      layout = batch_layout(problem_, {});
      layout.batch = 2;
      p.order.dense = attention::describe_sequence(layout, 1);
    }
    shape_.blocks = p.cluster * sm90::share_out(p.order, problem_.batch(), problem_.q_extent(),
                                                facts.sm_count / p.cluster);
  }

  AttentionProblem problem_;
  std::optional<SparseAttentionProblem> sparse_;
  sm90::ScoreFunction function_;
  Walk walk_;
  bool claims_turns_ = false;
  WideParameters parameters_ = {};
  std::optional<sm90::KeySplit> split_;
  std::vector<Form> forms_;
  /// The table's kernel or the merge kernel.
  const runtime::Kernel* companion_ = nullptr;
  runtime::LaunchShape shape_;
};

std::optional<std::string> decline(const AttentionProblem& problem, Device device) {
  if (auto reason = sm90::decline(problem, device, sm90::kWidestKeys)) return reason;
  if (problem.v_size() > sm90::kWidestValues) {
    return support::concat("v has head size ", problem.v_size(), "; it must be at most ",
                           sm90::kWidestValues);
  }
  if (problem.qv && problem.qk_size() > tile::kPanelColumns) {
    return support::concat("q has head size ", problem.qk_size(), "; with qv it must be at most ",
                           tile::kPanelColumns);
  }
  if (!problem.qv && std::max(problem.qk_size(), problem.v_size()) <= 256) {
    return "no head size is above 256; it is for wide heads";
  }
  return sm90::splits_keys(problem) ? sm90::decline_decode_count(problem) : std::nullopt;
}

std::unique_ptr<Executable> build(const AttentionProblem& problem, Device device,
                                  const Knobs& knobs) {
  Knobs unused = knobs;
  std::vector forms = {sm90::wide_features(problem, false)};
  if (sm90::values_may_lie_in_keys(problem)) forms.push_back(sm90::wide_features(problem, true));
  return std::make_unique<Sm90Wide>(problem, forms, device.index, unused);
}

}  // namespace

std::unique_ptr<Executable> sm90::build_selecting(const SparseAttentionProblem& problem,
                                                  const AttentionProblem& paged, int device,
                                                  Knobs knobs) {
  const std::vector forms = {
      selecting_features(problem, paged, runtime::device_facts(device).sm_count)};
  return std::make_unique<Sm90Wide>(paged, forms, device, knobs, problem);
}

const AttentionEngine kSm90WideAttention = {"sm90_wide", decline, with_ragged_tables<build>};

}  // namespace treadle::engines
