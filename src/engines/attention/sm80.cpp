// Launches the sm80 forward kernel, with the sequence table's before it or the merge kernel after.
// A few queries on a cache go to the decode kernel of Hopper, built without its instructions.
#include "engines/attention/sm80.h"

#include <algorithm>
#include <vector>

#include "attention/forward_parameters.h"
#include "attention/nvfp4.h"
#include "attention_sm80/forward_parameters.h"
#include "engines/attention/batch_layout.h"
#include "engines/attention/ragged_tables.h"
#include "engines/attention/sm80_config.h"
#include "engines/attention/sm90_common.h"
#include "engines/attention/sm90_config.h"
#include "engines/attention/sm90_decode.h"
#include "engines/attention/sm90_support.h"
#include "engines/knobs.h"
#include "engines/mask_plan/engines.h"
#include "support/text.h"

namespace treadle::engines {
namespace {

using attention::WarpForwardConfig;
using attention::WarpForwardParameters;
using graph::AttentionProblem;
using support::concat;

constexpr int kWidestPortableHead = 576;
constexpr int kWidestPortableValues = 512;

// What a tile's first key is rounded down to a multiple of.
int first_key_step(const AttentionProblem& problem, const WarpForwardConfig& config) {
  // A decoded token's blocks of keys must not depend on the token that leads its tile.
  if (problem.batch_invariant && !sm80::suits_decode_kernel(problem)) return config.key_block;
  if (problem.weight_rounding) return attention::kNvfp4Block;
  // A bias is read in pairs.
  return problem.bias ? 2 : 1;
}

class Sm80Forward final : public Executable {
 public:
  /// Sequences with fewer queries than `least_tokens` are left to the decode kernel.
  Sm80Forward(const AttentionProblem& problem, const WarpForwardConfig& config, int least_tokens,
              int device, Knobs& knobs)
      : problem_(problem),
        function_(problem, sm90::ScoreFunction::Pass::kForward),
        least_tokens_(least_tokens) {
    const runtime::DeviceFacts& facts = runtime::device_facts(device);
    std::vector requests = {sm80::forward_kernel(problem, config, facts)};
    if (config.splits_keys) {
      const sm90::DecodeLayout layout = sm80::pieces_of(problem, config, facts);
      split_.emplace(problem, layout,
                     sm90::choose_decode_shares(problem, layout, facts.sm_count, knobs));
      shape_ = split_->shape();
      requests.push_back(sm90::decode_kernels(layout)[1]);
    } else {
      lay_out_tiles(config, facts, knobs);
    }
    // These need the true maximum, or weights of at most 1.
    if (problem.row_max || problem.row_sum || problem.weight_rounding) slack_ = 0;
    take_knob(knobs, "slack", slack_, 0, slack_);
    refuse_unknown_knobs(knobs, "sm80");
    shape_.threads = config.threads();
    if (has_table()) {
      requests.push_back(sm90::forward_table_kernel());
      requests.back().source.architecture = requests.front().source.architecture;
    }
    kernels_ = runtime::load_kernels(requests, device);
  }

  [[nodiscard]] std::size_t workspace_bytes() const override {
    if (split_) return split_->workspace_bytes();
    return has_table() ? sm90::table_bytes<attention::Sequence>(order_.table.count) : 0;
  }

  [[nodiscard]] int alignment(const graph::Operand& operand) const override {
    return sm90::alignment_of(problem_, operand);
  }

  void run(const Execution& execution) const override {
    if (shape_.blocks == 0) return;
    attention::WithFunction<WarpForwardParameters> p = {
        {split_ ? split_->parameters(problem_, execution)
                : sm90::with_tensors(whole_, problem_, execution),
         order_,
         sections_,
         planned_mask(problem_, execution),
         nullptr,
         {},
         static_cast<float>(slack_)},
        {}};
    if (const auto& qv = problem_.qv) {
      p.qv_data = execution.addresses[qv->id];
      p.qv = row_layout(*qv, execution);
      p.qv.low_bits = p.layout.q.low_bits;
    }
    function_.bind(p, execution);
    if (has_table()) {
      sm90::place_table(p.order.table, execution.workspace);
      const attention::ForwardTableParameters table = {p.layout, p.order, least_tokens_};
      kernels_[1]->launch({.threads = attention::kTableThreads}, &table, execution.stream);
    }
    kernels_[0]->launch(shape_, &p, execution.stream);
    if (split_ && split_->needs_merge()) kernels_[1]->launch(split_->shape(), &p, execution.stream);
  }

 private:
  [[nodiscard]] bool has_table() const { return order_.table.count > 0; }

  void lay_out_tiles(const WarpForwardConfig& config, const runtime::DeviceFacts& facts,
                     Knobs& knobs) {
    int shift = sm90::pack_shift(problem_);
    take_knob(knobs, "pack_shift", shift, 0, shift);
    whole_ = sm90::head_parameters(problem_);
    whole_.shares.group = tile::Divisor::of(1 << shift);
    whole_.shares.first_key_mask = -first_key_step(problem_, config);
    order_.band = whole_.band;
    order_.shape = {.tokens = config.rows() >> shift,
                    .units = static_cast<int>(problem_.heads() >> shift),
                    .sharing_units = sm90::sharing_heads(problem_) >> shift,
                    .section_rows = sm90::section_rows(problem_, facts.l2_bytes)};
    const int batch = static_cast<int>(problem_.batch());
    if (config.device_lengths) {
      order_.table.count = batch + (problem_.fill_unused_rows ? 2 : 0);
      shape_.blocks = sm90::share_out(order_, batch, problem_.q_extent(),
                                      std::int64_t{facts.sm_count} * config.blocks_per_sm);
      shape_.overlaps_previous = facts.capability >= 90;
    } else if (batch > 0) {
      // The batch is ordered like one sequence that has all its heads.
      attention::BatchLayout layout = batch_layout(problem_, {});
      layout.batch = 2;
      order_.dense = attention::describe_sequence(layout, 1);
      attention::TileShape all = order_.shape;
      all.units *= batch;
      attention::TableEntry<attention::Sequence> entry = {order_.dense, 0, 0, 0};
      entry.divide(all);
      const auto units = static_cast<int>(entry.section_units);
      const auto tiles = static_cast<int>(entry.tiles_per_unit);
      sections_ = {.tiles = tile::Divisor::of(std::max(units * tiles, 1)),
                   .units = tile::Divisor::of(units),
                   .last_units = tile::Divisor::of((all.units - 1) % units + 1),
                   .last = (all.units - 1) / units,
                   .sequence_units = tile::Divisor::of(order_.shape.units),
                   .tiles_per_unit = tiles};
      shape_.blocks = all.units * entry.tiles_per_unit;
    }
  }

  AttentionProblem problem_;
  sm90::ScoreFunction function_;
  int least_tokens_;
  /// See forward_peaks.cuh. Weights stay under e^4, which float16 holds.
  int slack_ = 4;
  std::optional<sm90::KeySplit> split_;
  /// These three are for tiles that have all their keys.
  attention::DecodeParameters whole_ = {};
  attention::TileOrder<attention::Sequence> order_ = {};
  attention::DenseSections sections_ = {};
  std::vector<const runtime::Kernel*> kernels_;
  runtime::LaunchShape shape_ = {.blocks = 0};
};

std::optional<std::string> decline(const AttentionProblem& problem, Device device) {
  if (device.kind != Device::Kind::kCuda) return "it needs tensors on a CUDA device";
  const runtime::DeviceFacts& facts = runtime::device_facts(device.index);
  const DataType type = problem.q.type;
  if (type != DataType::kFloat16 && type != DataType::kBFloat16 && type != DataType::kFloat32) {
    return concat("q has type ", name_of(type), "; it must be float16, bfloat16 or float32");
  }
  if (type == DataType::kFloat32 && problem.k.type != type) {
    return "the cache is FP8; q must then be float16 or bfloat16";
  }
  if (auto reason = sm90::decline_operands(problem, kWidestPortableHead)) return reason;
  if (problem.v_size() > kWidestPortableValues) {
    return concat("v has head size ", problem.v_size(), "; it must be at most ",
                  kWidestPortableValues);
  }
  if (std::max(problem.k.strides[2], problem.v.strides[2]) > UINT32_MAX / size_of(type)) {
    return "the rows of k or v are 4 GiB apart; they must be closer";
  }
  if (!sm80::choose_forward(problem, facts)) {
    return concat("heads of this size and type do not fit the ", facts.shared_bytes_per_block >> 10,
                  " KB of shared memory of ", facts.name, "; use 16 bits or smaller heads");
  }
  return problem.batch_invariant ? sm90::decline_decode_count(problem) : std::nullopt;
}

std::unique_ptr<Executable> build(const AttentionProblem& problem, Device device,
                                  const Knobs& knobs) {
  const runtime::DeviceFacts& facts = runtime::device_facts(device.index);
  Knobs unused = knobs;
  const bool suits_decode = sm80::suits_decode_kernel(problem);
  if (suits_decode && !sm90::decline_as_decode(problem)) {
    auto decode = sm90::build_decode(problem, device.index, unused, &facts);
    refuse_unknown_knobs(unused, "sm80");
    return decode;
  }
  WarpForwardConfig config = sm80::choose_forward(problem, facts).value();
  sm80::apply_forward_knobs(config, facts, unused);
  std::unique_ptr<Executable> decode;
  if (suits_decode && sm90::may_hold_decodes(problem)) {
    decode = sm90::build_decode(problem, device.index, unused, &facts);
  }
  const int least_tokens = decode ? sm90::most_decode_tokens(problem) + 1 : 0;
  return sm90::beside_decode(
      std::make_unique<Sm80Forward>(problem, config, least_tokens, device.index, unused),
      std::move(decode));
}

}  // namespace

const AttentionEngine kSm80Attention = {"sm80", decline, with_ragged_tables<build>};

}  // namespace treadle::engines
