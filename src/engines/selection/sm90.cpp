// The engines sm90 and sm80, and their steps for selected attention. Types, sizes and the heads of
// a group are compiled in; lengths, strides and the size and number of blocks are arguments.
#include "engines/selection/sm90.h"

#include <algorithm>
#include <array>

#include "codegen/device_text.h"
#include "engines/hopper.h"
#include "engines/kernel_text.h"
#include "engines/knobs.h"

namespace treadle::engines::sm90_selection {
namespace {

using codegen::device_type;
using selection::Chunk;
using selection::kTileRows;
using selection::kWarpgroupThreads;
using std::int64_t;
using support::concat;
using tile::ceil_div;
using enum graph::Selection::Role;

/// Those that are read or written 16 bytes at a time.
bool has_rows(const Problem& problem, int role) {
  return role <= kV || role == kOutput || (role == kGradient && problem.is_attention()) ||
         (role >= kQGradient && role <= kVGradient);
}

selection::AttentionConfig config_of(const Problem& problem) {
  return {problem.group_heads(), problem.size, problem.value_size};
}

int backward_stages(const Problem& problem) {
  return config_of(problem).backward_bytes(2) > problem.target.shared_bytes ? 1 : 2;
}

int pieces_of(const Problem& problem) {
  return static_cast<int>(ceil_div<int64_t>(problem.block, kTileRows));
}

/// The rows of partial results for one query.
int64_t partial_rows(const Problem& problem) {
  return int64_t{problem.heads} * problem.columns * pieces_of(problem);
}

Requests attention_requests(const Problem& problem) {
  const bool is_backward = problem.has(kGradient);
  const selection::AttentionConfig config = config_of(problem);
  const std::string type = device_type(problem[kQ].type);
  FieldList fields;
  fields.add("heads", config.heads).add("size", config.size).add("value_size", config.value_size);
  const int bytes =
      is_backward ? config.backward_bytes(backward_stages(problem)) : config.forward_bytes();
  int blocks = config.size <= 128 ? 4 : 3;
  if (is_backward || config.value_size > 128 || problem.target.portable) blocks = 2;
  Requests requests = {
      clear_request(),
      request_for("list_visits", "visits", "Attention", "list_visits(parameters);"),
      request_for(is_backward ? "selected_backward" : "selected_forward", "attention", "Attention",
                  concat("BlockAttention<", type, ", AttentionConfig", fields.text(),
                         ">(parameters).", is_backward ? "backward" : "forward", "();"),
                  kWarpgroupThreads, blocks, bytes),
      request_for("join_partials", "partials", "Attention",
                  concat("join_partials<", type, ", ", config.heads, ", ",
                         is_backward ? config.size : config.value_size,
                         is_backward ? ", false" : ", true", ">(parameters);"),
                  selection::kPlainThreads, 3)};
  if (!is_backward) return requests;
  requests.push_back(request_for(
      "find_deltas", "partials", "Attention",
      concat("find_deltas<", type, ", ", config.heads, ", ", config.value_size, ">(parameters);")));
  for (const int size : {config.size, config.value_size}) {
    requests.push_back(finish_request(problem[kQ].type, size, false));
  }
  return requests;
}

/// The queries go in chunks, whose partial results fit the workspace.
class AttentionStep final : public Step {
 public:
  AttentionStep(const Problem& p, int device, Knobs& knobs)
      : Step(p, attention_requests(p), device), is_backward_(p.has(kGradient)) {
    const int pitch = selection::partial_pitch(is_backward_ ? p.size : p.value_size);
    const int64_t buckets =
        p.has(kQOffsets) ? p.keys / p.block + p.sequences + 1 : ceil_div<int64_t>(p.keys, p.block);
    // A bucket's marks and starts take two bits for each query.
    const int64_t row_bytes = partial_rows(p) * (2 * pitch + 4) + buckets * p.groups / 4 + 1;
    int64_t rows = std::max<int64_t>(kChunkBytes / row_bytes, 1);
    take_knob(knobs, "chunk_rows", rows, 1, 4 * rows);
    chunks_ = chunks_of(p, rows);
    int steps = is_backward_ ? 32 : 16;
    take_knob(knobs, "item_steps", steps, 1, 1 << 16);
    // With one item for a bucket, no two blocks add to the same gradient.
    lists_.item_visits =
        p.deterministic ? 1 << 29 : std::max(steps * kTileRows / p.group_heads(), 1);
    lists_.buckets = static_cast<int>(buckets);
    const Chunk largest = chunks_.empty() ? Chunk{} : chunks_[0];
    lists_.words = ceil_div(largest.end - largest.begin, 32);
    const int64_t visits = int64_t{largest.end - largest.begin} * p.columns;
    lists_.item_room =
        static_cast<int>(std::min(visits / lists_.item_visits + buckets, visits) * pieces_of(p));

    const int64_t mark_bytes = 4 * bucket_count(largest) * lists_.words;
    counts_ = reserve(int64_t{sizeof(selection::ListCounts)} * largest.batches * p.groups);
    marks_ = reserve(mark_bytes);
    starts_ = reserve(mark_bytes);
    is_visit_ = reserve(choices(largest));
    visits_ = reserve(int64_t{sizeof(selection::Visit)} * choices(largest));
    items_ = reserve(int64_t{sizeof(selection::Item)} * most_items(largest));
    partials_ = reserve(rows_in(largest) * partial_rows(p) * 2 * pitch);
    statistics_ = reserve(
        4 * (is_backward_ ? rows_in(whole_batch()) * p.heads : rows_in(largest) * partial_rows(p)));
    k_sums_ = reserve(is_backward_ ? 4 * key_rows() * p.size : 0);
    v_sums_ = reserve(is_backward_ ? 4 * key_rows() * p.value_size : 0);
  }

  void run(const Execution& execution) const override {
    const Problem& given = problem();
    selection::AttentionParameters p = parameters(execution);
    if (is_backward_) {
      clear(kClear, k_sums_, workspace_bytes(), execution);
      launch_threads(kDeltas, 4 * rows_in(whole_batch()) * given.heads, &p, execution);
    }
    const int units = selection::partial_pitch(is_backward_ ? given.size : given.value_size) / 8;
    for (const Chunk& chunk : chunks_) {
      using enum selection::ListStep;
      p.operands.chunk = chunk;
      clear(kClear, counts_, starts_, execution);
      for (const selection::ListStep step : {kMark, kCount, kPlace}) {
        p.step = step;
        launch_threads(kList, step == kCount ? 32 * bucket_count(chunk) : choices(chunk), &p,
                       execution);
      }
      launch(kAttend, most_items(chunk), kWarpgroupThreads, &p, execution);
      launch_threads(kJoin, rows_in(chunk) * given.heads * units, &p, execution);
    }
    if (!is_backward_) return;
    finish(kFinishK, p.k_sums, kKGradient, given.scale, execution);
    finish(kFinishV, p.v_sums, kVGradient, 1, execution);
  }

 private:
  enum Kernel { kClear, kList, kAttend, kJoin, kDeltas, kFinishK, kFinishV };
  static constexpr int64_t kChunkBytes = int64_t{1} << 30;

  [[nodiscard]] int64_t choices(const Chunk& chunk) const {
    return rows_in(chunk) * problem().groups * problem().columns;
  }
  [[nodiscard]] int64_t bucket_count(const Chunk& chunk) const {
    return int64_t{chunk.batches} * problem().groups * lists_.buckets;
  }
  [[nodiscard]] int64_t most_items(const Chunk& chunk) const {
    return int64_t{chunk.batches} * problem().groups * lists_.item_room;
  }

  [[nodiscard]] selection::AttentionParameters parameters(const Execution& execution) const {
    const Problem& given = problem();
    selection::VisitLists lists = lists_;
    lists.counts = placed<selection::ListCounts>(execution, counts_);
    lists.marks = placed<int>(execution, marks_);
    lists.starts = placed<int>(execution, starts_);
    lists.is_visit = placed<bool>(execution, is_visit_);
    lists.visits = placed<selection::Visit>(execution, visits_);
    lists.items = placed<selection::Item>(execution, items_);
    auto* const statistics = placed<float>(execution, statistics_);
    return {.operands = operands(execution),
            .v = strided(given, kV, execution),
            .output = strided(given, kOutput, execution),
            .lse = strided(given, kLse, execution),
            .gradient = strided(given, kGradient, execution),
            .q_gradient = strided(given, kQGradient, execution),
            .lists = lists,
            .step = {},
            .block_size = static_cast<int>(given.block),
            .pieces = pieces_of(given),
            .partials = placed<void>(execution, partials_),
            .partial_lse = statistics,
            .deltas = {statistics, {int64_t{given.queries} * given.heads, given.heads, 1, 0}},
            .k_sums = sums_at(execution, k_sums_),
            .v_sums = sums_at(execution, v_sums_)};
  }

  bool is_backward_;
  std::vector<Chunk> chunks_;
  selection::VisitLists lists_ = {};
  std::size_t counts_, marks_, starts_, is_visit_, visits_, items_, partials_, statistics_;
  std::size_t k_sums_, v_sums_;
};

std::optional<std::string> decline_attention(const Problem& problem) {
  const int size = problem.size;
  const int value_size = problem.value_size;
  if (size % 16 != 0 || value_size % 16 != 0 || size > 256 || value_size > 256) {
    return concat("the head sizes are ", size, " and ", value_size,
                  "; they must be multiples of 16, up to 256");
  }
  if (problem.has(kGradient) && size + value_size > 320) {
    return concat("the head sizes are ", size, " and ", value_size,
                  "; for gradients their sum must be at most 320");
  }
  if (problem.has(kGradient) &&
      config_of(problem).backward_bytes(1) > problem.target.shared_bytes) {
    return concat("the head sizes are ", size, " and ", value_size, "; for gradients on this GPU ",
                  "their sum must be at most 320 with each rounded up to a multiple of 64");
  }
  if (problem.columns > 1024 || problem.block > 4096 || partial_rows(problem) > 1 << 22) {
    return concat("a query has ", problem.columns, " blocks of ", problem.block, " keys for ",
                  problem.heads, " heads; the most is 1024 blocks of 4096, and 2^28 pairs of a ",
                  "head and a key");
  }
  return std::nullopt;
}

Problem aimed(const graph::SelectionProblem& problem, Device device, bool portable) {
  const runtime::DeviceFacts& facts = runtime::device_facts(device.index);
  return {problem, {portable, facts.capability, facts.shared_bytes_per_block}};
}

/// On Hopper the engines share the kernels that multiply nothing, which use no shared memory.
Requests compiled_for(const Problem& problem, Requests requests) {
  const SelectionTarget& target = problem.target;
  for (runtime::KernelRequest& request : requests) {
    const bool by_warps = target.portable && request.shared_bytes > 0;
    if (by_warps) {
      request.source.text.insert(
          0, concat("#define TREADLE_BY_WARPS ", backward_stages(problem), '\n'));
    }
    if (by_warps || target.capability != 90) {
      request.source.architecture = portable_source({}, target.capability).architecture;
    }
  }
  return requests;
}

template <bool kPortable>
std::optional<std::string> decline(const graph::SelectionProblem& given, Device device) {
  if (device.kind != Device::Kind::kCuda) return "it needs tensors on a CUDA device";
  if (auto reason = sm90::decline_device(device); reason && !kPortable) return reason;
  const Problem problem = aimed(given, device, kPortable);
  if (size_of(problem[kQ].type) > 2) {
    return concat("q has type ", name_of(problem[kQ].type), "; it must be float16 or bfloat16");
  }
  if (auto reason = problem.is_attention() ? decline_attention(problem) : decline_scores(problem)) {
    return reason;
  }
  for (const auto& [name, operand] : operands_of(given)) {
    if (operand->type == DataType::kFloat64) {
      return concat(name, " has type float64; it must be float16, bfloat16 or float32");
    }
  }
  for (int role = 0; role < Problem::kRoleCount; ++role) {
    const auto& operand = problem.operands[role];
    if (!operand || !has_rows(problem, role) || std::ranges::count(operand->dims, 0) > 0) continue;
    const auto& strides = operand->strides;
    if (strides[3] != 1 ||
        (strides[0] | strides[1] | strides[2]) * size_of(operand->type) % 16 != 0) {
      return concat("a tensor of dims ", operand->dims, " has strides ", strides,
                    "; the last must be 1, and rows must be aligned to 16 bytes");
    }
  }
  if (int64_t{problem.batch} * std::max(problem.queries, problem.keys) >=
      INT32_MAX / problem.heads) {
    return "the batch's tokens times the heads must be under 2^31";
  }
  return std::nullopt;
}

template <bool kPortable>
std::unique_ptr<Executable> build(const graph::SelectionProblem& given, Device device,
                                  const Knobs& knobs) {
  const Problem problem = aimed(given, device, kPortable);
  Knobs unused = knobs;
  auto step = problem.is_attention()
                  ? std::make_unique<AttentionStep>(problem, device.index, unused)
                  : build_scores(problem, device.index, unused);
  refuse_unknown_knobs(unused, kPortable ? "sm80" : "sm90");
  return step;
}

}  // namespace

runtime::KernelRequest request_for(const std::string& name, const std::string& file,
                                   const std::string& parameter_type, const std::string& body,
                                   int threads, int blocks_on_sm, int shared_bytes) {
  return {sm90_source({.entry = "treadle_" + name,
                       .header = "selection/" + file + ".cuh",
                       .name_space = "treadle::selection",
                       .parameter_type = parameter_type + "Parameters",
                       .launch_bounds = concat(threads, ", ", blocks_on_sm),
                       .body = body}),
          shared_bytes};
}

runtime::KernelRequest clear_request() {
  return request_for("clear_sums", "sums", "Clear", "clear(parameters);");
}

runtime::KernelRequest finish_request(DataType type, int size, bool is_fixed_point) {
  return request_for("finish_sums", "sums", "Finish",
                     concat("finish<", device_type(type), ", ", size,
                            is_fixed_point ? ", true" : ", false", ">(parameters);"));
}

std::vector<Chunk> chunks_of(const Problem& problem, int64_t most_rows) {
  std::vector<Chunk> chunks;
  const int queries = problem.queries;
  if (queries == 0) return chunks;
  const auto batches = static_cast<int>(std::clamp<int64_t>(most_rows / queries, 1, 1 << 30));
  const int rows = ceil_div(queries, static_cast<int>(ceil_div<int64_t>(queries, most_rows)));
  for (int batch = 0; batch < problem.batch; batch += batches) {
    for (int row = 0; row < queries; row += rows) {
      chunks.push_back(
          {batch, std::min(batches, problem.batch - batch), row, std::min(row + rows, queries)});
    }
  }
  return chunks;
}

Step::Step(Problem problem, const Requests& requests, int device)
    : problem_(std::move(problem)),
      kernels_(runtime::load_kernels(compiled_for(problem_, requests), device)) {}

int Step::alignment(const graph::Operand& operand) const {
  for (int role = 0; role < Problem::kRoleCount; ++role) {
    const auto& own = problem_.operands[role];
    if (own && own->id == operand.id && has_rows(problem_, role)) return 16;
  }
  return size_of(operand.type);
}

selection::Operands Step::operands(const Execution& execution) const {
  return {.q = strided(problem_, kQ, execution),
          .k = strided(problem_, kK, execution),
          .indices = strided(problem_, kIndices, execution),
          .sequences = sequences_of(problem_, execution),
          .chunk = whole_batch(),
          .groups = problem_.groups,
          .columns = problem_.columns,
          .scale = static_cast<float>(problem_.scale)};
}

std::size_t Step::reserve(int64_t bytes) {
  const std::size_t offset = workspace_bytes_;
  workspace_bytes_ += tile::round_up<int64_t>(bytes, 256);
  return offset;
}

void Step::launch(int kernel, int64_t blocks, int threads, const void* parameters,
                  const Execution& execution) const {
  kernels_[kernel]->launch({.blocks = static_cast<unsigned>(blocks),
                            .threads = static_cast<unsigned>(threads),
                            .overlaps_previous = problem_.target.capability >= 90},
                           parameters, execution.stream);
}

void Step::launch_threads(int kernel, int64_t count, const void* parameters,
                          const Execution& execution) const {
  launch(kernel, ceil_div<int64_t>(count, selection::kPlainThreads), selection::kPlainThreads,
         parameters, execution);
}

void Step::clear(int kernel, std::size_t begin, std::size_t end, const Execution& execution) const {
  const selection::ClearParameters p = {placed<void>(execution, begin),
                                        static_cast<int64_t>((end - begin) / 16)};
  launch_threads(kernel, p.units, &p, execution);
}

selection::Sums Step::sums_at(const Execution& execution, std::size_t offset) const {
  return {placed<void>(execution, offset), nullptr, problem_.keys, problem_.groups,
          problem_.queries};
}

void Step::finish(int kernel, const selection::Sums& sums, graph::Selection::Role result,
                  double scale, const Execution& execution) const {
  const selection::FinishParameters p = {sums, strided(problem_, result, execution), key_rows(),
                                         static_cast<float>(scale)};
  launch_threads(kernel, p.rows * problem_[result].dims[3] / 8, &p, execution);
}

}  // namespace treadle::engines::sm90_selection

namespace treadle::engines {

std::vector<runtime::KernelRequest> selection_requests(const graph::SelectionProblem& problem,
                                                       const SelectionTarget& target) {
  using namespace sm90_selection;
  const Problem aimed = {problem, target};
  return compiled_for(aimed,
                      problem.is_attention() ? attention_requests(aimed) : score_requests(aimed));
}

std::span<const SelectionEngine* const> engines_for(const graph::SelectionProblem& /*problem*/) {
  static constexpr SelectionEngine kSm90 = {"sm90", sm90_selection::decline<false>,
                                            sm90_selection::build<false>};
  static constexpr SelectionEngine kSm80 = {"sm80", sm90_selection::decline<true>,
                                            sm90_selection::build<true>};
  static constexpr std::array kEngines = {&kSm90, &kSm80, &kCpuSelection};
  return kEngines;
}

}  // namespace treadle::engines
