// Launches the backward kernels of sparse attention: the statistics, three kernels for each round
// of queries, and dSink. The engines sm90 and sm80 differ only in the two kernels that multiply.
#include "engines/sparse_attention/sm90_backward.h"

#include <algorithm>
#include <array>
#include <cfloat>
#include <cmath>

#include "engines/attention/sm90_backward_rows.h"
#include "engines/attention/sm90_common.h"
#include "engines/hopper.h"
#include "engines/kernel_text.h"
#include "engines/knobs.h"
#include "engines/sparse_attention/engines.h"
#include "engines/sparse_attention/launch.h"
#include "runtime/tensor_map.h"

namespace treadle::engines {
namespace {

namespace sparse = attention::sparse_backward;
using attention::kRowThreads;
using graph::Operand;
using graph::SparseAttentionProblem;
using sm90::in_workspace;
using std::int64_t;

constexpr int kWidestSize = 576;
// Every round reads and writes the sums of dKV, so smaller ones are slower.
constexpr int64_t kRoundBytes = int64_t{512} << 20;

enum Kernel : std::uint8_t { kStatistics, kTerms, kQueries, kKeys, kSinks };

sparse::Config config_of(const SparseAttentionProblem& problem) {
  return {sm90::scalar_of(problem.q.type), tile::round_up(static_cast<int>(problem.heads()), 16),
          static_cast<int>(problem.qk_size()), static_cast<int>(problem.v_size())};
}

// Of each query in the workspace.
int64_t padded_slots(const SparseAttentionProblem& problem) {
  return tile::round_up<int64_t>(std::max<int64_t>(problem.slots(), 1), sparse::kTileRows);
}

int64_t choose_round_tokens(const SparseAttentionProblem& problem, int sm_count) {
  const int64_t each = 2 * padded_slots(problem) * (config_of(problem).heads + problem.qk_size()) +
                       problem.keys() * static_cast<int64_t>(sizeof(sparse::Mark));
  // Where the keys' marks would crowd out the queries, the workspace grows with the keys instead.
  const int64_t most = std::max(kRoundBytes, 4 * problem.keys() * problem.qk_size()) / each;
  if (problem.tokens() <= most) return problem.tokens();
  return most >= sm_count ? most / sm_count * sm_count : most;
}

// (column, row, token), in boxes of one panel of `box_rows` rows.
runtime::PreparedTensorMap map_of(DataType type, std::array<int64_t, 3> dims, int64_t row_stride,
                                  int64_t token_stride, int box_rows) {
  const auto extent = [&](int dim) {
    return static_cast<std::uint64_t>(std::max<int64_t>(dims[dim], 1));
  };
  // The strides of an empty tensor are unchecked, and never followed.
  const auto bytes = [](int64_t stride) { return static_cast<std::uint64_t>(stride / 8 * 16); };
  return runtime::PreparedTensorMap(
      {.type = type,
       .rank = 5,
       .extents = {extent(0), extent(1), extent(2), 1, 1},
       .strides = {bytes(row_stride), bytes(token_stride), 0, 0},
       .box = {sparse::kStep, static_cast<std::uint32_t>(box_rows), 1, 1, 1},
       .swizzle_bytes = tile::kPanelRowBytes,
       .footprint = 2 * extent(0) + (extent(1) - 1) * bytes(row_stride) +
                    (extent(2) - 1) * bytes(token_stride)});
}

class SparseBackward final : public Executable {
 public:
  SparseBackward(const SparseAttentionProblem& problem,
                 const SparseAttentionProblem::Gradients& gradients, int64_t round_tokens,
                 int device, std::optional<int> portable)
      : p_(problem),
        gradients_(gradients),
        config_(config_of(problem)),
        round_tokens_(round_tokens),
        sm_count_(runtime::device_facts(device).sm_count),
        kernels_(runtime::load_kernels(
            sm90::sparse_backward_kernels(config_, gradients.sinks.has_value(), portable),
            device)) {
    if (!portable) {
      maps_.emplace(Maps{heads_map(p_.q), heads_map(gradients_.output),
                         slots_map(config_.heads, 16), slots_map(config_.heads, sparse::kStep),
                         slots_map(config_.qk_size, 16)});
    }
    const auto take = [this](std::size_t bytes) {
      const std::size_t start = tile::round_up<std::size_t>(at_.end, 128);
      at_.end = start + bytes;
      return start;
    };
    at_.score_gradients = take(2 * round_tokens * padded_slots(p_) * config_.heads);
    at_.terms = take(2 * round_tokens * padded_slots(p_) * p_.qk_size());
    at_.statistics = take(p_.tokens() * config_.heads * sizeof(attention::QueryStatistics));
    at_.marks = take(p_.keys() * round_tokens * sizeof(sparse::Mark));
    at_.sums = take(p_.tokens() > round_tokens ? p_.keys() * p_.qk_size() * sizeof(float) : 0);
  }

  [[nodiscard]] std::size_t workspace_bytes() const override { return at_.end; }

  [[nodiscard]] int alignment(const Operand& operand) const override {
    const std::array tiled = {p_.q.id,         p_.kv.id,        p_.output.id, gradients_.output.id,
                              gradients_.q.id, gradients_.kv.id};
    return std::ranges::count(tiled, operand.id) > 0 ? 16 : size_of(operand.type);
  }

  void run(const Execution& execution) const override {
    const sparse::StatisticsParameters statistics = statistics_parameters(execution);
    launch_by_rows(kStatistics,
                   std::max<int64_t>(p_.tokens() * config_.heads, statistics.mark_count / 32),
                   statistics, execution);
    // Even without queries there is a round, which clears dKV.
    for (int64_t first = 0; first < std::max<int64_t>(p_.tokens(), 1); first += round_tokens_) {
      const sparse::Selection selection =
          sparse_selection(p_, first, std::min(round_tokens_, p_.tokens() - first), execution);
      if (!maps_) {
        multiply_by_warps(selection, execution);
      } else if (selection.tokens > 0) {
        write_terms(*maps_, selection, execution);
        write_query_gradient(*maps_, selection, execution);
      }
      sum_terms(selection, execution);
    }
    if (gradients_.sinks) {
      kernels_[kSinks]->launch(
          {.blocks = static_cast<unsigned>(p_.heads()), .threads = kRowThreads}, &statistics,
          execution.stream);
    }
  }

 private:
  struct Maps {
    runtime::PreparedTensorMap q, output_gradient, stored_scores, loaded_scores, terms;
  };

  [[nodiscard]] runtime::PreparedTensorMap heads_map(const Operand& tensor) const {
    return map_of(tensor.type, {tensor.dims[2], tensor.dims[1], tensor.dims[0]}, tensor.strides[1],
                  tensor.strides[0], config_.heads);
  }
  [[nodiscard]] runtime::PreparedTensorMap slots_map(int64_t columns, int box_rows) const {
    return map_of(p_.q.type, {columns, padded_slots(p_), round_tokens_}, columns,
                  columns * padded_slots(p_), box_rows);
  }

  [[nodiscard]] sparse::Marks marks(const Execution& execution) const {
    return {in_workspace<sparse::Mark>(execution, at_.marks), static_cast<int>(round_tokens_)};
  }

  template <class Parameters>
  void launch_by_rows(Kernel kernel, int64_t rows, const Parameters& parameters,
                      const Execution& execution) const {
    const auto blocks =
        tile::clamp<int64_t>(tile::ceil_div<int64_t>(rows, kRowThreads / 32), 1, 1 << 20);
    kernels_[kernel]->launch({.blocks = static_cast<unsigned>(blocks),
                              .threads = kRowThreads,
                              .overlaps_previous = kernel == kKeys && maps_},
                             &parameters, execution.stream);
  }

  template <class Parameters>
  void launch_by_tiles(Kernel kernel, int64_t tiles, const Parameters& parameters,
                       const Execution& execution) const {
    kernels_[kernel]->launch(
        {.blocks = static_cast<unsigned>(tile::clamp<int64_t>(tiles, 1, sm_count_)),
         .threads = sparse::kThreads,
         .overlaps_previous = true},
        &parameters, execution.stream);
  }

  [[nodiscard]] sparse::StatisticsParameters statistics_parameters(
      const Execution& execution) const {
    sparse::StatisticsParameters p = {};
    p.output = sparse_rows(p_.output, execution);
    p.output_gradient = sparse_rows(gradients_.output, execution);
    if (const auto& lse = p_.lse) {
      p.lse = static_cast<const float*>(execution.addresses[lse->id]);
      p.lse_token_stride = lse->strides[0];
      p.lse_head_stride = lse->strides[1];
    }
    p.sinks = sparse_sinks(p_, execution);
    if (const auto& gradient = gradients_.sinks) {
      p.sinks_gradient = execution.addresses[gradient->id];
      p.sinks_gradient_stride = gradient->strides[0];
    }
    p.tokens = static_cast<int>(p_.tokens());
    p.heads = static_cast<int>(p_.heads());
    p.statistics = in_workspace<attention::QueryStatistics>(execution, at_.statistics);
    p.marks = marks(execution).data;
    p.mark_count = p_.keys() * round_tokens_;
    return p;
  }

  void multiply_by_warps(const sparse::Selection& selection, const Execution& execution) const {
    const sparse::PlainParameters p = {
        .selection = selection,
        .q = sparse_rows(p_.q, execution),
        .output_gradient = sparse_rows(gradients_.output, execution),
        .q_gradient = sparse_rows(gradients_.q, execution),
        .score_gradients = in_workspace<tile::u16>(execution, at_.score_gradients),
        .terms = in_workspace<tile::u16>(execution, at_.terms),
        .statistics = in_workspace<attention::QueryStatistics>(execution, at_.statistics),
        .marks = marks(execution),
        .heads = static_cast<int>(p_.heads()),
        .scale = static_cast<float>(p_.scale)};
    for (const Kernel kernel : {kTerms, kQueries}) {
      const int each = kernel == kTerms ? selection.tiles() : config_.pieces().count();
      kernels_[kernel]->launch({.blocks = static_cast<unsigned>(selection.tokens * each),
                                .threads = sparse::kPlainThreads},
                               &p, execution.stream);
    }
  }

  void write_terms(const Maps& maps, const sparse::Selection& selection,
                   const Execution& execution) const {
    sparse::TermsParameters p = {};
    maps.q.place_at(execution.addresses[p_.q.id], p.q);
    maps.output_gradient.place_at(execution.addresses[gradients_.output.id], p.output_gradient);
    maps.stored_scores.place_at(in_workspace<char>(execution, at_.score_gradients),
                                p.score_gradients);
    maps.terms.place_at(in_workspace<char>(execution, at_.terms), p.terms);
    p.selection = selection;
    p.statistics = in_workspace<attention::QueryStatistics>(execution, at_.statistics);
    p.marks = marks(execution);
    p.scale = static_cast<float>(p_.scale);
    launch_by_tiles(kTerms, int64_t{selection.tokens} * selection.tiles(), p, execution);
  }

  void write_query_gradient(const Maps& maps, const sparse::Selection& selection,
                            const Execution& execution) const {
    sparse::QueriesParameters p = {};
    maps.loaded_scores.place_at(in_workspace<char>(execution, at_.score_gradients),
                                p.score_gradients);
    p.selection = selection;
    p.gradient = sparse_rows(gradients_.q, execution);
    p.heads = static_cast<int>(p_.heads());
    launch_by_tiles(kQueries, int64_t{selection.tokens} * config_.pieces().count(), p, execution);
  }

  void sum_terms(const sparse::Selection& selection, const Execution& execution) const {
    const sparse::KeysParameters p = {
        .selection = selection,
        .marks = marks(execution),
        .terms = in_workspace<tile::u16>(execution, at_.terms),
        .sums = in_workspace<float>(execution, at_.sums),
        .gradient = sparse_rows(gradients_.kv, execution),
        .is_first = selection.first_token == 0,
        .is_last = selection.first_token + selection.tokens == p_.tokens()};
    launch_by_rows(kKeys, p_.keys(), p, execution);
  }

  SparseAttentionProblem p_;
  SparseAttentionProblem::Gradients gradients_;
  sparse::Config config_;
  int64_t round_tokens_;
  int sm_count_;
  std::vector<const runtime::Kernel*> kernels_;
  // For sm90.
  std::optional<Maps> maps_;
  // Offsets into the workspace.
  struct {
    std::size_t score_gradients, terms, statistics, marks, sums, end;
  } at_ = {};
};

std::optional<std::string> decline_rows(const char* name, const Operand& tensor) {
  const int64_t size = tensor.dims.back();
  if (size % 8 != 0 || size > kWidestSize) {
    return support::concat(name, " has head size ", size, "; it must be a multiple of 8 up to ",
                           kWidestSize);
  }
  const auto is_unfit = [](int64_t stride) { return stride % 8 != 0 || stride > UINT32_MAX; };
  const bool suits = tensor.strides.back() == 1 &&
                     std::none_of(tensor.strides.begin(), tensor.strides.end() - 1, is_unfit);
  if (suits || tensor.dims[0] == 0) return std::nullopt;
  return support::concat(name, " has strides ", tensor.strides,
                         "; the last must be 1, and the others multiples of 8 below 2^32");
}

template <bool kPortable>
std::optional<std::string> decline(const SparseAttentionProblem& problem, Device device) {
  if (device.kind != Device::Kind::kCuda) return "it needs tensors on a CUDA device";
  if (auto reason = sm90::decline_device(device); reason && !kPortable) return reason;
  if (!problem.gradients) return "it serves only the backward pass";
  if (size_of(problem.q.type) != 2) {
    return support::concat("q has type ", name_of(problem.q.type),
                           "; it must be float16 or bfloat16");
  }
  if (problem.heads() > sparse::kMostHeads) {
    return support::concat("q has ", problem.heads(), " heads; it must have at most ",
                           sparse::kMostHeads);
  }
  if (std::abs(problem.scale) > FLT_MAX / 2) return "scale is too large; it must fit float32";
  const std::pair<const char*, const Operand*> tensors[] = {
      {"q", &problem.q},
      {"kv", &problem.kv},
      {"output", &problem.output},
      {"output_gradient", &problem.gradients->output},
      {"q_gradient", &problem.gradients->q},
      {"kv_gradient", &problem.gradients->kv}};
  for (const auto& [name, tensor] : tensors) {
    if (auto reason = decline_rows(name, *tensor)) return reason;
  }
  return std::nullopt;
}

template <bool kPortable>
std::unique_ptr<Executable> build(const SparseAttentionProblem& problem, Device device,
                                  const Knobs& knobs) {
  Knobs unused = knobs;
  const runtime::DeviceFacts& facts = runtime::device_facts(device.index);
  int64_t tokens = choose_round_tokens(problem, facts.sm_count);
  take_knob(unused, "round_tokens", tokens, 1, 1 << 16);
  refuse_unknown_knobs(unused, kPortable ? "sm80" : "sm90");
  tokens = std::max<int64_t>(std::min(tokens, problem.tokens()), 1);
  return std::make_unique<SparseBackward>(
      problem, problem.gradients.value(), tokens, device.index,
      kPortable ? std::optional(facts.capability) : std::nullopt);
}

}  // namespace

std::vector<runtime::KernelRequest> sm90::sparse_backward_kernels(const sparse::Config& config,
                                                                  bool for_sinks,
                                                                  std::optional<int> portable) {
  const FieldList fields = FieldList()
                               .add("element", "treadle::attention::" + text_of(config.element))
                               .add("heads", config.heads)
                               .add("qk_size", config.qk_size)
                               .add("v_size", config.v_size);
  const auto source = [&](const std::string& name, const std::string& file, const std::string& type,
                          const char* bounds, const std::string& body) {
    const KernelText text = {.entry = "sparse_attention_backward_" + name,
                             .header = "attention_sparse/" + file + ".cuh",
                             .name_space = "treadle::attention::sparse_backward",
                             .parameter_type = type + "Parameters",
                             .declarations = "constexpr Config kConfig = " + fields.text() + ";",
                             .launch_bounds = bounds,
                             .body = body};
    return portable ? portable_source(text, *portable) : sm90_source(text);
  };
  const auto by_rows = [&](const std::string& function, const std::string& type, int shared_bytes) {
    return runtime::KernelRequest{
        source(function, "backward_rows", type, "treadle::attention::kRowThreads",
               function + "<kConfig>(parameters);"),
        shared_bytes};
  };
  const auto by_tiles = [&](const std::string& name, const std::string& type,
                            const std::string& function) {
    if (portable) {
      return runtime::KernelRequest{
          source(name + "_sm80", "sm80_backward", "Plain", "kPlainThreads, 1",
                 "PlainKernels<kConfig>(parameters)." + function + "();"),
          2 * sparse::kPlainStageBytes};
    }
    return runtime::KernelRequest{source(name, "backward_" + name, type, "kThreads, 1",
                                         type + "Kernel<kConfig>(parameters).run();"),
                                  attention::wide_backward::kSharedBytes};
  };
  std::vector kernels = {
      by_rows("write_statistics", "Statistics", 0), by_tiles("terms", "Terms", "write_terms"),
      by_tiles("queries", "Queries", "write_query_gradient"), by_rows("sum_terms", "Keys", 0)};
  if (for_sinks)
    kernels.push_back(by_rows("write_sink_gradient", "Statistics", kRowThreads / 32 * 4));
  return kernels;
}

const SparseAttentionEngine kSm90SparseBackward = {"sm90", decline<false>, build<false>};
const SparseAttentionEngine kSm80SparseBackward = {"sm80", decline<true>, build<true>};

}  // namespace treadle::engines
