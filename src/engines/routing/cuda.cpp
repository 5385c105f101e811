// Routing, sorting, combining and grouped reduction on any GPU. Types, k and the experts of a sort
// are compiled in, and what the strides allow; the other sizes are arguments.
#include <algorithm>
#include <bit>

#include "codegen/device_text.h"
#include "engines/attention/batch_layout.h"
#include "engines/kernel_text.h"
#include "engines/knobs.h"
#include "engines/matmul/group_table.h"
#include "engines/routing/engines.h"
#include "routing/parameters.h"
#include "runtime/device.h"
#include "support/text.h"

namespace treadle::engines {
namespace {

using codegen::device_type;
using graph::CombineProblem;
using graph::GroupedReduceProblem;
using graph::Operand;
using graph::SortProblem;
using graph::TopKProblem;
using std::int64_t;
using support::concat;
using tile::ceil_div;

constexpr int64_t kMostBlocks = INT32_MAX;

routing::Matrix matrix_of(const Operand& operand, const Execution& execution) {
  return {execution.addresses[operand.id], operand.strides[0],
          operand.strides.size() > 1 ? operand.strides[1] : 0};
}

routing::Matrix matrix_of(const std::optional<Operand>& operand, const Execution& execution) {
  return operand ? matrix_of(*operand, execution) : routing::Matrix{};
}

std::string type_of(const std::optional<Operand>& operand) {
  return operand ? device_type(operand->type) : "Absent";
}

/// The columns that one access can take.
int unit_columns(const Operand& matrix, int most) {
  const auto is_whole = [most](int64_t elements) { return elements % most == 0; };
  return matrix.strides[1] == 1 && is_whole(matrix.strides[0]) && is_whole(matrix.dims[1]) ? most
                                                                                           : 1;
}

int unit_columns(const Operand& matrix) {
  return unit_columns(matrix, std::min(16 / size_of(matrix.type), routing::kMostUnitColumns));
}

int unit_alignment(const Operand& operand, int columns) {
  return std::min(columns * size_of(operand.type), 16);
}

routing::Slabs slabs_of(int64_t units, int most_lanes) {
  const auto lanes = std::bit_ceil<unsigned>(std::min<int64_t>(units, most_lanes));
  return {static_cast<int>(units), std::countr_zero(lanes),
          static_cast<int>(ceil_div<int64_t>(units, lanes))};
}

runtime::KernelSource source_of(const std::string& name, const std::string& family,
                                const std::string& launch_bounds, const std::string& body,
                                int capability) {
  return portable_source({.entry = "treadle_" + name,
                          .header = "routing/" + name + ".cuh",
                          .name_space = "treadle::routing",
                          .parameter_type = family + "Parameters",
                          .launch_bounds = launch_bounds,
                          .body = body},
                         capability);
}

template <class Problem>
class Launcher : public Executable {
 protected:
  Launcher(const Problem& problem, int device)
      : Launcher(problem, device, cuda_request(problem, runtime::device_facts(device).capability)) {
  }
  Launcher(Problem problem, int device, const runtime::KernelRequest& request)
      : problem_(std::move(problem)),
        facts_(runtime::device_facts(device)),
        kernel_(&runtime::load_kernel(request.source, request.shared_bytes, device)) {}

  [[nodiscard]] const Problem& problem() const { return problem_; }
  [[nodiscard]] int64_t sms() const { return facts_.sm_count; }

  void launch(int64_t blocks, unsigned threads, const void* parameters, void* stream) const {
    if (blocks == 0) return;
    kernel_->launch({.blocks = static_cast<unsigned>(std::min(blocks, kMostBlocks)),
                     .threads = threads,
                     .overlaps_previous = facts_.capability >= 90},
                    parameters, stream);
  }

 private:
  Problem problem_;
  const runtime::DeviceFacts& facts_;
  const runtime::Kernel* kernel_;
};

/// Chosen by counting instructions: a thread should have some dozens of scores.
routing::LongTopKConfig config_of(const TopKProblem& problem, Knobs& knobs) {
  constexpr int kFewRows = 128;
  if (problem.routes) return {};
  const int64_t k = problem.experts.dims[1];
  routing::LongTopKConfig config = {.threads = 256, .capacity = k <= 2560 ? 4096 : 11264};
  if (problem.logits.dims[0] <= kFewRows) {
    config = {.threads = 1024, .capacity = 11264};
  } else if (problem.logits.dims[1] <= 4096 && k <= 64) {
    config = {.threads = 32, .capacity = 256};
  }
  take_knob(knobs, "top_k_threads", config.threads, 32, 1024, 32);
  take_knob(knobs, "capacity", config.capacity, 32, 11264, 32);
  return config;
}

runtime::KernelRequest request_of(const TopKProblem& problem, routing::LongTopKConfig config,
                                  int capability) {
  const std::string type = device_type(problem.logits.type);
  if (problem.routes) {
    const auto held = std::bit_ceil<unsigned>(std::clamp<int64_t>(
        ceil_div<int64_t>(problem.logits.dims[1], 32), 1, routing::kMostHeldLogits));
    return {source_of("top_k", "TopK", "kTopKThreads",
                      concat("route_top_k<", type, ", ", held, ">(parameters);"), capability)};
  }
  const std::string fields =
      FieldList().add("threads", config.threads).add("capacity", config.capacity).text();
  return {source_of("long_top_k", "TopK",
                    concat(config.threads, ", ", std::min(1024 / config.threads, 28)),
                    concat("LongTopK<", type, ", LongTopKConfig", fields, ">(parameters).run();"),
                    capability),
          config.shared_bytes()};
}

class CudaTopK final : public Launcher<TopKProblem> {
 public:
  CudaTopK(const TopKProblem& problem, int device, Knobs& knobs)
      : CudaTopK(problem, device, config_of(problem, knobs)) {}

  void run(const Execution& execution) const override {
    const auto& [logits, experts, scores, routes, lengths] = problem();
    const routing::TopKParameters p = {
        .logits = matrix_of(logits, execution),
        .experts = matrix_of(experts, execution),
        .scores = matrix_of(scores, execution),
        .tokens = static_cast<int>(logits.dims[0]),
        .expert_count = static_cast<int>(logits.dims[1]),
        .k = static_cast<int>(experts.dims[1]),
        .lengths = lengths ? index_array(*lengths, execution) : attention::IndexArray{}};
    launch(routes ? ceil_div(p.tokens, routing::kTopKThreads / 32) : p.tokens, threads_, &p,
           execution.stream);
  }

 private:
  CudaTopK(const TopKProblem& problem, int device, routing::LongTopKConfig config)
      : Launcher(problem, device,
                 request_of(problem, config, runtime::device_facts(device).capability)),
        threads_(problem.routes ? routing::kTopKThreads : config.threads) {}

  int threads_;
};

bool is_adjacent(const Operand& one) { return one.dims.back() <= 1 || one.strides.back() == 1; }

routing::SortConfig config_of(const SortProblem& problem) {
  const auto is_contiguous = [](const graph::OperandUse& use) {
    const Operand& one = *use.operand;
    return is_adjacent(one) &&
           (one.dims.size() == 1 || one.dims[0] <= 1 || one.strides[0] == one.dims[1]);
  };
  return {.experts = static_cast<int>(problem.expert_count()),
          .is_compact = std::ranges::all_of(operands_of(problem), is_contiguous)};
}

class CudaSort final : public Launcher<SortProblem> {
 public:
  CudaSort(const SortProblem& problem, int device, Knobs& knobs)
      : Launcher(problem, device), config_(config_of(problem)) {
    routing::SortParameters& p = parameters_;
    p.k = tile::Divisor::of(static_cast<int>(std::max<int64_t>(problem.experts.dims[1], 1)));
    p.choices = static_cast<int>(problem.choices());

    const int rounds = ceil_div(p.choices, 32 * config_.warps());
    if (rounds > kMostRoundsAlone) {
      blocks_ =
          std::min({ceil_div(rounds, 2), static_cast<int>(sms()), kMostCounts / config_.pitch()});
    }
    take_knob(knobs, "blocks", blocks_, 1, 1024);
    p.warp_choices = 32 * ceil_div(rounds, blocks_);
  }

  [[nodiscard]] std::size_t workspace_bytes() const override {
    return blocks_ == 1 ? 0 : sizeof(tile::u32) * blocks_ * config_.pitch();
  }

  void run(const Execution& execution) const override {
    routing::SortParameters p = parameters_;
    p.experts = matrix_of(problem().experts, execution);
    p.offsets = matrix_of(problem().offsets, execution);
    p.tokens = matrix_of(problem().tokens, execution);
    p.rows = matrix_of(problem().rows, execution);
    if (const auto& scores = problem().scores) {
      p.scores = matrix_of(scores->given, execution);
      p.sorted_scores = matrix_of(scores->sorted, execution);
    }
    if (blocks_ > 1) {
      p.counts = static_cast<tile::u32*>(execution.workspace);
      p.only_counts = true;
      launch(blocks_, routing::kSortThreads, &p, execution.stream);
      p.only_counts = false;
    }
    launch(blocks_, routing::kSortThreads, &p, execution.stream);
  }

 private:
  /// A round is one choice for each lane. So many take about as long as a second launch.
  static constexpr int kMostRoundsAlone = 4;
  /// Every block reads them all.
  static constexpr int kMostCounts = 1 << 17;

  routing::SortConfig config_;
  routing::SortParameters parameters_ = {};
  int blocks_ = 1;
};

routing::CombineConfig config_of(const CombineProblem& problem) {
  return {.columns = unit_columns(problem.result, unit_columns(problem.x)),
          .k = static_cast<int>(problem.rows.dims[1]),
          .is_compact = is_adjacent(problem.rows) &&
                        is_adjacent(problem.scores.value_or(problem.rows)) &&
                        problem.x.strides[0] * size_of(problem.x.type) <= UINT32_MAX};
}

class CudaCombine final : public Launcher<CombineProblem> {
 public:
  CudaCombine(const CombineProblem& problem, int device, Knobs& /*knobs*/)
      : Launcher(problem, device), config_(config_of(problem)) {
    routing::CombineParameters& p = parameters_;
    p.x_rows = static_cast<int>(problem.x.dims[0]);
    p.tokens = static_cast<int>(problem.rows.dims[0]);
    p.slabs = slabs_of(problem.x.dims[1] / config_.columns, routing::kCombineThreads);
    const int block_tokens = config_.tokens() * (routing::kCombineThreads >> p.slabs.lane_bits);
    p.slab_count = tile::Divisor::of(std::max(p.slabs.count, 1));
    blocks_ = int64_t{ceil_div(p.tokens, block_tokens)} * p.slabs.count;
  }

  [[nodiscard]] int alignment(const Operand& operand) const override {
    const bool has_units = operand.id == problem().x.id || operand.id == problem().result.id;
    return unit_alignment(operand, has_units ? config_.columns : 1);
  }

  void run(const Execution& execution) const override {
    routing::CombineParameters p = parameters_;
    p.x = matrix_of(problem().x, execution);
    p.rows = matrix_of(problem().rows, execution);
    p.scores = matrix_of(problem().scores, execution);
    p.result = matrix_of(problem().result, execution);
    launch(blocks_, routing::kCombineThreads, &p, execution.stream);
  }

 private:
  routing::CombineConfig config_;
  int64_t blocks_;
  routing::CombineParameters parameters_ = {};
};

class CudaGroupedReduce final : public Launcher<GroupedReduceProblem> {
 public:
  CudaGroupedReduce(const GroupedReduceProblem& problem, int device, Knobs& knobs)
      : Launcher(problem, device), table_(problem.groups, problem.rows(), 0, 1, device) {
    routing::GroupedReduceParameters& p = parameters_;
    p.groups = static_cast<int>(problem.groups.count);
    p.slabs = slabs_of(problem.x.dims[1] / unit_columns(problem.x), 32);
    p.pitch = problem.over_columns ? p.slabs.count : static_cast<int>(problem.x.dims[1]);
    // A block loads this many rows at once.
    const int64_t step = 8 * routing::kReduceThreads >> p.slabs.lane_bits;
    const int64_t steps = problem.rows() * p.slabs.count / (step * kBlocksPerSm * sms());
    p.chunk_rows = static_cast<int>(step * std::clamp<int64_t>(steps, 1, 64));
    take_knob(knobs, "chunk_rows", p.chunk_rows, 1, 1 << 20);
    slots_ = p.groups == 0 ? 0 : problem.rows() / p.chunk_rows + p.groups;
  }

  [[nodiscard]] std::size_t workspace_bytes() const override {
    return table_.workspace_bytes() + sizeof(float) * slots_ * parameters_.pitch;
  }

  [[nodiscard]] int alignment(const Operand& operand) const override {
    return unit_alignment(operand, operand.id == problem().x.id ? unit_columns(problem().x) : 1);
  }

  void run(const Execution& execution) const override {
    routing::GroupedReduceParameters p = parameters_;
    p.x = matrix_of(problem().x, execution);
    p.weights = matrix_of(problem().weights, execution);
    p.result = matrix_of(problem().result, execution);
    p.gather = bind_indices(problem().groups.gather_a, execution);
    p.table = table_.run(execution);
    p.parts = reinterpret_cast<float*>(static_cast<char*>(execution.workspace) +
                                       table_.workspace_bytes());
    p.tasks = slots_ * p.slabs.count;
    launch(p.tasks, routing::kReduceThreads, &p, execution.stream);
    p.joins = true;
    p.slabs = slabs_of(problem().result.dims[1], 32);
    p.tasks = int64_t{p.groups} * p.slabs.count;
    launch(p.tasks, routing::kReduceThreads, &p, execution.stream);
  }

 private:
  /// Many more than fit at once, so that the last to finish leave little idle.
  static constexpr int kBlocksPerSm = 32;

  GroupTableLaunch table_;
  routing::GroupedReduceParameters parameters_ = {};
  int64_t slots_;
};

template <class Problem>
std::optional<std::string> decline(const Problem& problem, Device device) {
  if (device.kind != Device::Kind::kCuda) return "it needs tensors on a CUDA device";
  for (const auto& [role, operand] : graph::operands_of(problem)) {
    if (operand->type == DataType::kFloat64) {
      return concat(role, " has type float64; it must be float16, bfloat16 or float32");
    }
  }
  if constexpr (std::is_same_v<Problem, SortProblem>) {
    constexpr int kMostExperts = 8000;
    static_assert(routing::SortConfig{kMostExperts, true}.warps() >= 1);
    if (problem.expert_count() > kMostExperts) {
      return concat("there are ", problem.expert_count(), " experts; the most is ", kMostExperts);
    }
  }
  if constexpr (std::is_same_v<Problem, CombineProblem>) {
    // Each block has one task.
    if (problem.result.dims[0] * problem.result.dims[1] >= int64_t{1} << 36) {
      return concat("the sums have dims ", problem.result.dims, "; they must be under 2^36");
    }
  }
  return std::nullopt;
}

template <class Step, class Problem>
std::unique_ptr<Executable> build(const Problem& problem, Device device, const Knobs& knobs) {
  Knobs unused = knobs;
  auto step = std::make_unique<Step>(problem, device.index, unused);
  refuse_unknown_knobs(unused, "cuda");
  return step;
}

}  // namespace

runtime::KernelRequest cuda_request(const TopKProblem& problem, int capability) {
  Knobs none;
  return request_of(problem, config_of(problem, none), capability);
}

runtime::KernelRequest cuda_request(const SortProblem& problem, int capability) {
  const std::string score = problem.scores ? device_type(problem.scores->given.type) : "Absent";
  const routing::SortConfig config = config_of(problem);
  const std::string fields =
      FieldList().add("experts", config.experts).add("is_compact", config.is_compact).text();
  return {source_of("sort", "Sort", "kSortThreads, 1",
                    concat("Sort<", device_type(problem.experts.type), ", ", score, ", SortConfig",
                           fields, ">(parameters).run();"),
                    capability),
          config.shared_bytes()};
}

runtime::KernelRequest cuda_request(const CombineProblem& problem, int capability) {
  const auto [columns, k, is_compact] = config_of(problem);
  const std::string config =
      FieldList().add("columns", columns).add("k", k).add("is_compact", is_compact).text();
  return {source_of(
      "combine", "Combine", "kCombineThreads, 6",
      concat("Combine<", device_type(problem.x.type), ", ", device_type(problem.rows.type), ", ",
             type_of(problem.scores), ", ", device_type(problem.result.type), ", CombineConfig",
             config, ">::run(parameters);"),
      capability)};
}

runtime::KernelRequest cuda_request(const GroupedReduceProblem& problem, int capability) {
  const auto text = [](bool truth) { return truth ? "true, " : "false, "; };
  return {source_of("grouped_reduce", "GroupedReduce", "kReduceThreads, 3",
                    concat("GroupedReduce<Fold{", static_cast<int>(problem.fold), "}, ",
                           text(problem.over_columns), text(problem.groups.gather_a.has_value()),
                           device_type(problem.x.type), ", ", type_of(problem.weights), ", ",
                           device_type(problem.result.type), ", ", unit_columns(problem.x),
                           ">::run(parameters);"),
                    capability),
          routing::kReduceSharedBytes};
}

const Engine<TopKProblem> kCudaTopK = {"cuda", decline, build<CudaTopK>};
const Engine<SortProblem> kCudaSort = {"cuda", decline, build<CudaSort>};
const Engine<CombineProblem> kCudaCombine = {"cuda", decline, build<CudaCombine>};
const Engine<GroupedReduceProblem> kCudaGroupedReduce = {"cuda", decline, build<CudaGroupedReduce>};

}  // namespace treadle::engines
