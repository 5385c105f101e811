// The GPU engines' steps for scores of keys, their top-k and their gradients.
#include <algorithm>
#include <array>
#include <bit>

#include "codegen/device_text.h"
#include "engines/kernel_text.h"
#include "engines/knobs.h"
#include "engines/routing/engines.h"
#include "engines/selection/sm90.h"
#include "runtime/device.h"
#include "runtime/tensor_map.h"
#include "support/text.h"

namespace treadle::engines::sm90_selection {
namespace {

using codegen::device_type;
using selection::Chunk;
using selection::kTileRows;
using selection::kWarpgroupThreads;
using selection::ScoreConfig;
using std::int64_t;
using support::concat;
using tile::ceil_div;
using enum graph::Selection::Role;

/// With more, a thread's sums and factors no longer fit 128 registers.
constexpr int kUsualWidth = 128;
constexpr int kWantedStages = 5;

int resident_blocks(const ScoreConfig& config) {
  return std::max((config.width() <= kUsualWidth ? 4 : 2) / config.warpgroups, 1);
}

/// mma.sync's operands take registers too.
int most_blocks(const Problem& problem, const ScoreConfig& config) {
  if (problem.target.portable) return 2;
  return config.gathers ? 3 : 4;
}

ScoreConfig config_of(const Problem& problem, Knobs& knobs) {
  ScoreConfig config = {.heads = problem.group_heads(),
                        .row_bytes = problem.size * size_of(problem[kQ].type),
                        .warpgroups = 1,
                        .tokens = 1,
                        .stages = 2,
                        .pool = static_cast<int>(problem.block),
                        .is_exponential = problem.has(kLse),
                        .gathers = problem.has(kIndices),
                        .has_k_descale = problem.has(kKDescale)};
  const auto fits = [&](int blocks) {
    return (config.shared_bytes() + 1024) * blocks <= problem.target.shared_bytes + 1024;
  };
  if (problem.target.portable) {
    while (config.padded_heads() > 8 && !fits(1)) ++config.passes;
    take_knob(knobs, "passes", config.passes, 1, ceil_div(config.heads, 8));
  }
  if (!config.gathers) {
    // A step of decoding has few queries in each sequence, and would multiply mostly zeros.
    const int64_t queries = int64_t{problem.batch} * problem.queries;
    const bool is_decode = queries <= int64_t{2} * problem.sequences;
    config.tokens = std::clamp(kUsualWidth / config.padded_heads(), 1, is_decode ? 2 : 8);
    while (config.tokens > 1 && !fits(1)) config.tokens /= 2;
    config.warpgroups = 2;
    if (is_decode || problem.target.portable || !fits(1)) config.warpgroups = 1;
    // Two blocks with three stages each reached 631 TFLOPS on an H200, and one with six 742.
    config.stages = kWantedStages;
    if (config.warpgroups == 2 && config.width() <= kUsualWidth && !fits(2)) {
      config.warpgroups = 4;
      if (!fits(1)) config.warpgroups = 2;
    }
    take_knob(knobs, "tokens", config.tokens, 1, std::max(256 / config.padded_heads(), 1));
    take_knob(knobs, "warpgroups", config.warpgroups, 1, problem.target.portable ? 1 : 4);
  }
  // A third stage is worth more than another block on the SM.
  config.stages = 3;
  int blocks = problem.target.portable ? most_blocks(problem, config) : resident_blocks(config);
  while (blocks > 1 && !fits(blocks)) --blocks;
  for (config.stages = 8; config.stages > 2 && !fits(blocks);) --config.stages;
  take_knob(knobs, "stages", config.stages, 2, 16);
  return config;
}

Requests requests_of(const Problem& problem, const ScoreConfig& config) {
  const std::string fields = FieldList()
                                 .add("heads", config.heads)
                                 .add("row_bytes", config.row_bytes)
                                 .add("warpgroups", config.warpgroups)
                                 .add("tokens", config.tokens)
                                 .add("stages", config.stages)
                                 .add("pool", config.pool)
                                 .add("is_exponential", config.is_exponential)
                                 .add("gathers", config.gathers)
                                 .add("has_k_descale", config.has_k_descale)
                                 .add("passes", config.passes)
                                 .text();
  const int blocks = std::clamp(problem.target.shared_bytes / config.shared_bytes(), 1,
                                std::min(resident_blocks(config), most_blocks(problem, config)));
  return {request_for("key_scores", "scores", "Score",
                      concat("Scores<", device_type(problem[kQ].type), ", ",
                             device_type(problem[config.is_exponential ? kLse : kWeights].type),
                             ", ScoreConfig", fields, ">(parameters).run();"),
                      config.warpgroups * kWarpgroupThreads, blocks, config.shared_bytes())};
}

/// It counts in 16 bits whatever the type.
runtime::TensorMapSpec key_map_of(const Problem& problem) {
  const graph::Operand& k = problem[kK];
  const std::uint64_t bytes = size_of(k.type);
  runtime::TensorMapSpec spec = {.rank = 5,
                                 .extents = {problem.size * bytes / 2, 1, 1, 1, 1},
                                 .box = {tile::kPanelColumns, 1, kTileRows, 1, 1},
                                 .swizzle_bytes = tile::kPanelRowBytes,
                                 .footprint = problem.size * bytes};
  for (int axis = 0; axis < 3; ++axis) {
    spec.extents[3 - axis] = k.dims[axis];
    spec.strides[2 - axis] = k.strides[axis] * bytes;
    spec.footprint += (k.dims[axis] - 1) * k.strides[axis] * bytes;
  }
  return spec;
}

/// For a top-k, the queries go in chunks whose scores fit the workspace.
class ScoreStep final : public Step {
 public:
  ScoreStep(const Problem& p, const ScoreConfig& config, int device, Knobs& knobs)
      : Step(p, requests_of(p, config), device), config_(config) {
    if (!config.gathers && !p.target.portable && key_rows() > 0) key_map_.emplace(key_map_of(p));
    int64_t rows = int64_t{1} << 40;
    if (p.has(kChosen)) {
      rows = std::max<int64_t>(kChunkBytes / 4 / std::max<int64_t>(p.groups * pitch(), 1), 1);
      take_knob(knobs, "chunk_rows", rows, 1, 1 << 30);
    }
    chunks_ = chunks_of(p, rows);
    if (chunks_.empty()) return;

    const int steps = std::max(ceil_div(config.gathers ? p.columns : p.most_keys, kTileRows), 1);
    const int64_t wanted =
        int64_t{kWaves} * resident_blocks(config) * runtime::device_facts(device).sm_count;
    const auto splits = static_cast<int>(ceil_div(wanted, tasks(chunks_[0])));
    split_steps_ = ceil_div(steps, std::min(splits, ceil_div(steps, kFewestSteps)));
    take_knob(knobs, "split_steps", split_steps_, 1, 1 << 20);
    splits_ = ceil_div(steps, split_steps_);
    if (p.has(kChosen)) prepare_top_k(device, knobs);
  }

  void run(const Execution& execution) const override {
    const Problem& given = problem();
    selection::ScoreParameters p = {
        .k_map = {},
        .operands = operands(execution),
        .factors = strided(given, config_.is_exponential ? kLse : kWeights, execution),
        .q_descale = strided(given, kQDescale, execution),
        .k_descale = strided(given, kKDescale, execution),
        .scores = strided(given, kScores, execution),
        .lengths = {},
        .reserved_first = static_cast<int>(given.reserved.first),
        .reserved_last = static_cast<int>(given.reserved.last),
        .split_steps = split_steps_,
        .splits = splits_};
    if (key_map_) key_map_->place_at(p.operands.k.data, p.k_map);
    for (const Chunk& chunk : chunks_) {
      p.operands.chunk = chunk;
      if (given.has(kChosen)) {
        p.scores = rows_from(chunk, placed<float>(execution, scores_), pitch());
        p.lengths = rows_from(chunk, placed<int>(execution, lengths_), 1);
      }
      for (p.first_head = 0; p.first_head < config_.heads; p.first_head += config_.padded_heads()) {
        launch(0, tasks(chunk) * splits_, config_.warpgroups * kWarpgroupThreads, &p, execution);
      }
      if (given.has(kChosen)) choose(chunk, execution);
    }
  }

 private:
  static constexpr int64_t kChunkBytes = int64_t{1} << 29;
  /// Many, so that the last blocks leave little idle; but a block's start costs a few steps.
  static constexpr int kWaves = 12;
  static constexpr int kFewestSteps = 32;

  [[nodiscard]] int64_t pitch() const { return tile::round_up(problem().columns, 32); }

  [[nodiscard]] int64_t tasks(const Chunk& chunk) const {
    return int64_t{sequences_of(problem()).runs(chunk, config_.warpgroups * config_.tokens)} *
           chunk.batches * problem().groups;
  }

  /// A tensor of all rows, in which those of the chunk start at `first`.
  template <class T>
  [[nodiscard]] selection::Strided rows_from(const Chunk& chunk, T* first, int64_t columns) const {
    const int64_t row = problem().groups * columns;
    selection::Strided rows = {nullptr, {row * problem().queries, row, columns, 1}};
    rows.data = first - rows.offset(chunk.first_batch, chunk.begin, 0);
    return rows;
  }

  void prepare_top_k(int device, Knobs& knobs) {
    const Problem& p = problem();
    Knobs own;
    for (const char* name : {"top_k_threads", "capacity"}) own.insert(knobs.extract(name));
    for (const Chunk& chunk : {chunks_.front(), chunks_.back()}) {
      const int64_t rows = rows_in(chunk) * p.groups;
      const auto matrix = [rows](int id, DataType type, int64_t columns, int64_t stride) {
        return graph::Operand{id, type, {rows, columns}, {stride, 1}};
      };
      top_k_.push_back(kCudaTopK.build({matrix(0, DataType::kFloat32, p.columns, pitch()),
                                        matrix(1, DataType::kInt32, p.top_k, p.top_k),
                                        matrix(2, DataType::kFloat32, p.top_k, p.top_k), false,
                                        graph::Operand{3, DataType::kInt32, {rows}, {1}}},
                                       Device::cuda(device), own));
    }
    lengths_ = reserve(4 * rows_in(chunks_[0]) * p.groups);
    scores_ = reserve(4 * rows_in(chunks_[0]) * p.groups * pitch());
  }

  void choose(const Chunk& chunk, const Execution& execution) const {
    const auto first_of = [&](graph::Selection::Role role) {
      return strided(problem(), role, execution).at<int>(chunk.first_batch, chunk.begin, 0);
    };
    const std::array<void*, 4> addresses = {placed<void>(execution, scores_), first_of(kChosen),
                                            first_of(kScores), placed<void>(execution, lengths_)};
    top_k_[rows_in(chunk) == rows_in(chunks_[0]) ? 0 : 1]->run(
        {addresses, nullptr, execution.stream});
  }

  ScoreConfig config_;
  std::optional<runtime::PreparedTensorMap> key_map_;
  std::vector<Chunk> chunks_;
  int split_steps_ = 1, splits_ = 1;
  /// For a whole chunk, and for a shorter one.
  std::vector<std::unique_ptr<Executable>> top_k_;
  std::size_t lengths_ = 0, scores_ = 0;
};

selection::ScoreGradientConfig gradient_config_of(const Problem& problem) {
  return {problem.group_heads(), problem.size, problem.has(kIndices), problem.deterministic};
}

Requests gradient_requests(const Problem& problem) {
  const selection::ScoreGradientConfig config = gradient_config_of(problem);
  const std::string fields = FieldList()
                                 .add("heads", config.heads)
                                 .add("size", config.size)
                                 .add("gathers", config.gathers)
                                 .add("is_fixed_point", config.is_fixed_point)
                                 .text();
  const auto request = [&](const std::string& function, int threads, int shared_bytes) {
    return request_for("score_gradients_" + function, "score_gradients", "ScoreGradient",
                       concat("ScoreGradients<", device_type(problem[kQ].type), ", ",
                              device_type(problem[kWeights].type), ", ScoreGradientConfig", fields,
                              ">(parameters).", function, "();"),
                       threads, config.gathers || problem.target.portable ? 2 : 3, shared_bytes);
  };
  Requests requests = {clear_request(),
                       finish_request(problem[kK].type, config.size, config.is_fixed_point),
                       request("by_queries", kWarpgroupThreads, config.shared_bytes())};
  if (config.is_fixed_point) requests.push_back(request("find_bound", selection::kPlainThreads, 0));
  if (!config.gathers) {
    requests.push_back(request("by_keys", kWarpgroupThreads, config.shared_bytes()));
  }
  return requests;
}

class GradientStep final : public Step {
 public:
  GradientStep(const Problem& p, Knobs& knobs, int device)
      : Step(p, gradient_requests(p), device),
        config_(gradient_config_of(p)),
        bound_(reserve(4)),
        sums_(reserve((config_.is_fixed_point ? 8 : 4) * key_rows() * p.size)) {
    const int64_t steps = rows_in(whole_batch()) / std::max(p.sequences, 1) / config_.tokens();
    const int64_t wanted = int64_t{kBlocksPerSm} * runtime::device_facts(device).sm_count;
    splits_ = static_cast<int>(std::max<int64_t>(
        std::min(steps / kFewestSteps, ceil_div(wanted, std::max<int64_t>(key_tasks(), 1))), 1));
    take_knob(knobs, "splits", splits_, 1, 1024);
  }

  void run(const Execution& execution) const override {
    const Problem& given = problem();
    selection::ScoreGradientParameters p = {
        .operands = operands(execution),
        .weights = strided(given, kWeights, execution),
        .gradient = strided(given, kGradient, execution),
        .q_gradient = strided(given, kQGradient, execution),
        .weight_gradient = strided(given, kWeightGradient, execution),
        .k_sums = sums_at(execution, sums_),
        .splits = splits_};
    p.k_sums.bound = placed<tile::u32>(execution, bound_);
    clear(kClear, bound_, workspace_bytes(), execution);
    int next = kOptional;
    if (config_.is_fixed_point) {
      launch_threads(next++, 32 * rows_in(whole_batch()) * given.groups, &p, execution);
    }
    const int64_t runs = p.operands.sequences.runs(whole_batch(), config_.tokens());
    launch(kByQueries, runs * given.batch * given.groups * config_.head_tiles(), kWarpgroupThreads,
           &p, execution);
    if (!config_.gathers) launch(next, key_tasks() * splits_, kWarpgroupThreads, &p, execution);
    finish(kFinish, p.k_sums, kKGradient, given.scale, execution);
  }

 private:
  enum Kernel { kClear, kFinish, kByQueries, kOptional };
  static constexpr int kBlocksPerSm = 48;
  static constexpr int kFewestSteps = 32;

  [[nodiscard]] int64_t key_tasks() const {
    const Problem& p = problem();
    return int64_t{sequences_of(p).runs({0, p.batch, 0, p.keys}, kTileRows)} * p.batch * p.groups;
  }

  selection::ScoreGradientConfig config_;
  std::size_t bound_, sums_;
  int splits_;
};

bool is_row_major(const graph::Operand& operand) {
  int64_t stride = 1;
  for (int axis = 3; axis >= 0; stride *= operand.dims[axis--]) {
    if (operand.dims[axis] > 1 && stride > 0 && operand.strides[axis] != stride) return false;
  }
  return true;
}

}  // namespace

std::optional<std::string> decline_scores(const Problem& problem) {
  const DataType type = problem[kQ].type;
  const bool is_backward = problem.has(kGradient);
  if (is_backward && type != DataType::kBFloat16) {
    return "q has type float16, in which small gradients of scores would vanish; use bfloat16";
  }
  const int step = is_backward ? 16 : 16 / size_of(type);
  const int largest = is_backward || size_of(type) == 1 ? 128 : 1024;
  if (problem.size % step != 0 || problem.size > largest) {
    return concat("the head size is ", problem.size, "; it must be a multiple of ", step, " up to ",
                  largest);
  }
  if (is_backward) return std::nullopt;
  Knobs none;
  if (problem.group_heads() > 256 ||
      config_of(problem, none).shared_bytes() > problem.target.shared_bytes) {
    return concat("a group has ", problem.group_heads(), " heads of size ", problem.size,
                  "; it must have at most 256, and they must fit the GPU's shared memory");
  }
  if (problem.block > 16 || !std::has_single_bit<std::uint64_t>(problem.block)) {
    return concat("pool is ", problem.block, "; it must be 1, 2, 4, 8 or 16");
  }
  if (problem.has(kChosen) && !(is_row_major(problem[kChosen]) && is_row_major(problem[kScores]))) {
    return "the chosen indices and their scores must be row-major";
  }
  if (problem[kScores].strides[3] > 1) return "the last stride of the scores must be 1";
  return std::nullopt;
}

Requests score_requests(const Problem& problem) {
  Knobs none;
  return problem.has(kGradient) ? gradient_requests(problem)
                                : requests_of(problem, config_of(problem, none));
}

std::unique_ptr<Executable> build_scores(const Problem& problem, int device, Knobs& knobs) {
  if (problem.has(kGradient)) return std::make_unique<GradientStep>(problem, knobs, device);
  return std::make_unique<ScoreStep>(problem, config_of(problem, knobs), device, knobs);
}

}  // namespace treadle::engines::sm90_selection
