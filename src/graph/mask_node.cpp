#include "graph/mask_node.h"

#include <algorithm>
#include <array>
#include <numeric>

#include "attention/mask_plan.h"
#include "graph/results.h"
#include "support/text.h"

namespace treadle::graph {
namespace {

using attention::kCell;
using attention::kWordColumns;
using std::int64_t;
using support::refuse;
using tile::ceil_div;

constexpr std::string_view kByQueries = "the mask's map by queries";
constexpr std::string_view kByKeys = "the mask's map by keys";
constexpr std::string_view kIntervals = "the mask's intervals";
constexpr std::string_view kBits = "the mask's bits";
constexpr std::string_view kBlocks = "the mask's blocks";
constexpr std::string_view kCounts = "the mask's block counts";
constexpr std::string_view kBlockBits = "the mask's block bits";
constexpr std::string_view kQueryOffsets = "the mask's query offsets";
constexpr std::string_view kKeyOffsets = "the mask's key offsets";

/// Of rank 4. A packed tensor gains a batch dim of 1.
Operand rows_operand(const Argument& argument, DataType type, bool packed) {
  if (argument.spec.type != type) {
    refuse(argument.label, " has type ", name_of(argument.spec.type), "; it must be ",
           name_of(type));
  }
  const auto& dims = argument.spec.dims;
  if (dims.size() != (packed ? 3 : 4) || dims[packed ? 0 : 1] == 0 ||
      std::ranges::max(dims) >= kDimLimit) {
    refuse(argument.label, " has dims ", dims, "; it needs ",
           packed ? "(heads, tokens, items)" : "(batch, heads, rows, items)",
           ", each below 2^30, with at least one head");
  }
  Operand operand = dense_operand(argument);
  pad_to_rank(operand, 4);
  return operand;
}

/// `rows` is unset where it is not known.
void resolve_detail(TensorTable& tensors, const MaskPlan& plan, std::optional<int64_t> rows,
                    MaskOperands& operands) {
  if (plan.intervals && plan.bits) refuse("the mask has both intervals and bits; give one of them");
  if (!plan.intervals && !plan.bits) return;
  const Argument argument = plan.bits ? argument_of(tensors, *plan.bits, kBits)
                                      : argument_of(tensors, *plan.intervals, kIntervals);
  operands.has_bits = plan.bits.has_value();
  operands.detail = rows_operand(argument, DataType::kInt32, operands.packed_queries);
  const auto& [id, type, dims, strides] = *operands.detail;
  const bool has_gaps =
      plan.bits && dims[3] > 1 && strides[3] != 1 && std::ranges::count(dims, 0) == 0;
  if (std::max(strides[2], strides[3]) > UINT32_MAX || has_gaps) {
    refuse(argument.label, " has strides ", argument.spec.strides,
           "; the last two must be below 2^32, and for bits the last must be 1");
  }
  if (const int64_t own = dims[2]; rows && own != 1 && own < *rows) {
    refuse(argument.label, " has ", own, " rows; it needs one for each of ", *rows,
           " queries, or one for all");
  }
}

MaskProblem::Tokens tokens_of(TensorTable& tensors, int64_t extent,
                              const std::optional<PackedTokens>& packed, std::string_view role) {
  const int64_t total = packed ? packed->total : 0;
  if (std::min(extent, total) < 0 || std::max(extent, total) >= kDimLimit / 2) {
    refuse("the mask has sequences of ", extent, " tokens, and ", total,
           " packed ones; each count must be from 0 to below 2^29");
  }
  if (!packed) return {extent, {}, 0};
  const Argument offsets = argument_of(tensors, packed->offsets, role);
  const auto& dims = offsets.spec.dims;
  const int64_t count = dims.empty() ? 1 : std::clamp<int64_t>(dims[0], 1, kDimLimit / 2);
  return {extent, index_vector(offsets, count, "batch + 1"), total};
}

void resolve_tokens(TensorTable& tensors, const MaskDescription& mask, MaskProblem& problem) {
  problem.queries = tokens_of(tensors, mask.q_extent, mask.packed_queries, kQueryOffsets);
  problem.keys = tokens_of(tensors, mask.kv_extent, mask.packed_keys, kKeyOffsets);
  problem.plan.packed_queries = mask.packed_queries.has_value();
  problem.plan.packed_keys = mask.packed_keys.has_value();
  const auto& offsets = problem.queries.offsets;
  if (problem.keys.offsets && (!offsets || offsets->dims != problem.keys.offsets->dims)) {
    refuse("the mask has packed keys, so it needs packed queries with as many offsets");
  }
  if (offsets) problem.sequences = offsets->dims[0] - 1;
}

void resolve_blocks(TensorTable& tensors, const MaskDescription& mask, MaskProblem& problem) {
  if (mask.block_counts && !mask.blocks) refuse("the mask has block counts; it needs blocks too");
  if (!mask.blocks && !mask.block_bits) return;
  if (mask.blocks && mask.block_bits) {
    refuse("the mask has both blocks and block bits; give one of them");
  }
  if (mask.packed_queries) refuse("the mask has blocks, so its queries cannot be packed");
  for (const int64_t size : {mask.query_block, mask.key_block}) {
    if (size <= 0 || size % kCell != 0 || size >= kDimLimit / 2) {
      refuse("the mask has a block size of ", size, "; it must be a multiple of 64 below 2^29");
    }
  }
  problem.query_block = mask.query_block;
  problem.key_block = mask.key_block;

  const Argument given = mask.blocks ? argument_of(tensors, *mask.blocks, kBlocks)
                                     : argument_of(tensors, *mask.block_bits, kBlockBits);
  const Operand rows =
      rows_operand(given, mask.blocks ? index_operand(given).type : DataType::kUInt8, false);
  (mask.blocks ? problem.blocks : problem.block_bits) = rows;
  if (const int64_t needed = ceil_div(mask.q_extent, mask.query_block); rows.dims[2] != needed) {
    refuse(given.label, " has dims ", rows.dims, "; it needs ", needed, " rows for ", mask.q_extent,
           " queries in blocks of ", mask.query_block);
  }
  if (const int64_t bytes = ceil_div(mask.kv_extent, 8 * mask.key_block);
      mask.block_bits && rows.dims[3] < bytes) {
    refuse(given.label, " has dims ", rows.dims, "; it needs ", bytes, " bytes in a row for ",
           mask.kv_extent, " keys in blocks of ", mask.key_block);
  }
  if (!mask.block_counts) return;
  const Argument counts = argument_of(tensors, *mask.block_counts, kCounts);
  problem.block_counts = index_operand(counts);
  problem.block_counts->dims.push_back(1);
  problem.block_counts->strides.push_back(0);
  if (!broadcasts_to(*problem.block_counts, rows.dims)) {
    refuse(counts.label, " has dims ", counts.spec.dims, "; it needs the first three of ",
           rows.dims);
  }
}

/// The batch size or the head count that the parts broadcast to.
int64_t joint_dim(const MaskProblem& problem, int dim) {
  int64_t joint = 1;
  for (const auto& part : {problem.plan.detail, problem.blocks, problem.block_bits}) {
    if (!part || part->dims[dim] == 1) continue;
    if (joint != 1 && joint != part->dims[dim]) {
      refuse("the mask's parts have ", joint, " and ", part->dims[dim],
             dim == 0 ? " batch entries" : " heads", "; they must be equal, or one must be 1");
    }
    joint = part->dims[dim];
  }
  return joint;
}

Operand map_operand(const Argument& map, bool packed) {
  Operand operand = rows_operand(map, DataType::kInt32, packed);
  const auto& [id, type, dims, strides] = operand;
  if (std::ranges::count(dims, 0) > 0) return operand;
  if (dims[3] % 2 != 0 || strides[3] != 1 || (dims[2] > 1 && strides[2] != dims[3]) ||
      (strides[0] | strides[1]) % 2 != 0) {
    refuse(map.label, " has dims ", map.spec.dims, " and strides ", map.spec.strides,
           "; it must be row-major, as Graph::plan_mask gives it");
  }
  return operand;
}

Operand describe_map(TensorTable& tensors, Tensor map, bool by_keys, const MaskProblem& problem) {
  const MaskProblem::Tokens& rows = by_keys ? problem.keys : problem.queries;
  const MaskProblem::Tokens& columns = by_keys ? problem.queries : problem.keys;
  std::vector<int64_t> dims = {
      joint_dim(problem, 1),
      rows.offsets ? rows.total / kCell + problem.sequences : ceil_div<int64_t>(rows.extent, kCell),
      2 * ceil_div<int64_t>(columns.extent, kWordColumns)};
  if (!rows.offsets) dims.insert(dims.begin(), problem.sequences);
  const std::string_view role = by_keys ? kByKeys : kByQueries;
  if (std::accumulate(dims.begin(), dims.end(), 0.5, std::multiplies<double>()) > INT32_MAX) {
    refuse(role, " would have dims ", dims, "; it must take under 8 GiB");
  }
  return map_operand(describe_result(tensors, map, role, DataType::kInt32, dims,
                                     tensors[map.id].layout, std::array{0, 1, 2, 3}),
                     rows.offsets.has_value());
}

/// `rows` is Q or K, and `columns` the other.
Operand resolve_map(const Argument& map, const SequenceOperand& rows,
                    const SequenceOperand& columns, const AttentionProblem& problem) {
  const bool packed = map.spec.dims.size() == 3;
  Operand operand = map_operand(map, packed);
  const auto& dims = operand.dims;
  if (packed && !(rows.ragged && rows.ragged->multiplier == rows.strides[2])) {
    refuse(map.label, " is packed, so attention needs the same offsets, which count tokens");
  }
  if ((dims[0] != 1 && dims[0] != problem.batch()) || problem.heads() % dims[1] != 0) {
    refuse("the mask has ", dims[0], " batch entries and ", dims[1], " heads; it needs 1 or ",
           problem.batch(), " entries, and heads that divide ", problem.heads());
  }
  const auto overruns = [](const SequenceOperand& tensor, int64_t covered) {
    return !tensor.ragged && !tensor.page_table && tensor.dims[2] > covered;
  };
  if (overruns(rows, dims[2] * kCell) || overruns(columns, dims[3] / 2 * kWordColumns)) {
    refuse(map.label, " has dims ", map.spec.dims, "; plan the mask for ", problem.q_extent(),
           " queries and ", problem.kv_extent(), " keys");
  }
  return operand;
}

}  // namespace

MaskNode add_mask_plan(TensorTable& tensors, const MaskDescription& mask) {
  std::vector<TensorUse> uses = {{kIntervals, mask.intervals},
                                 {kBits, mask.bits},
                                 {kBlocks, mask.blocks},
                                 {kCounts, mask.block_counts},
                                 {kBlockBits, mask.block_bits}};
  if (mask.packed_queries) uses.push_back({kQueryOffsets, mask.packed_queries->offsets});
  if (mask.packed_keys) uses.push_back({kKeyOffsets, mask.packed_keys->offsets});
  mark_as_read(tensors, uses);
  const bool has_blocks =
      (mask.blocks || mask.block_bits) && mask.query_block > 0 && mask.key_block > 0;
  return {mask,
          {add_result(tensors), add_result(tensors), mask.intervals, mask.bits,
           has_blocks ? std::gcd(mask.query_block, mask.key_block) : 0}};
}

std::vector<Tensor> results_of(const MaskNode& node) {
  return {node.result.by_queries, node.result.by_keys.value_or(node.result.by_queries)};
}

MaskProblem validate(const MaskNode& node, TensorTable& tensors) {
  MaskProblem problem;
  MaskOperands& plan = problem.plan;
  resolve_tokens(tensors, node.mask, problem);
  resolve_detail(tensors, node.result,
                 plan.packed_queries ? problem.queries.total : problem.queries.extent, plan);
  if (plan.has_bits && 32 * plan.detail->dims[3] < problem.keys.extent) {
    refuse(kBits, " has ", plan.detail->dims[3], " words in a row; it needs a bit for each of ",
           problem.keys.extent, " keys");
  }
  resolve_blocks(tensors, node.mask, problem);
  if (!plan.packed_queries) problem.sequences = joint_dim(problem, 0);
  plan.by_queries = describe_map(tensors, node.result.by_queries, false, problem);
  if (const auto map = node.result.by_keys) {
    const Operand by_keys = describe_map(tensors, *map, true, problem);
    if (tensors[map->id].is_needed()) plan.by_keys = by_keys;
  }
  return problem;
}

std::vector<OperandUse> operands_of(const MaskProblem& problem) {
  std::vector<OperandUse> uses;
  add_uses(uses, problem.plan);
  if (problem.blocks) uses.push_back({kBlocks, &*problem.blocks});
  if (problem.block_counts) uses.push_back({kCounts, &*problem.block_counts});
  if (problem.block_bits) uses.push_back({kBlockBits, &*problem.block_bits});
  if (problem.queries.offsets) uses.push_back({kQueryOffsets, &*problem.queries.offsets});
  if (problem.keys.offsets) uses.push_back({kKeyOffsets, &*problem.keys.offsets});
  return uses;
}

void add_uses(std::vector<TensorUse>& uses, const MaskPlan& plan) {
  uses.insert(uses.end(),
              {{kByQueries, plan.by_queries}, {kIntervals, plan.intervals}, {kBits, plan.bits}});
}

MaskOperands resolve_mask(TensorTable& tensors, const MaskPlan& plan,
                          const AttentionProblem& problem) {
  MaskOperands operands;
  const Argument map = argument_of(tensors, plan.by_queries, kByQueries);
  operands.by_queries = resolve_map(map, problem.q, problem.k, problem);
  operands.packed_queries = map.spec.dims.size() == 3;
  operands.block_size = plan.block_size;
  const auto& ragged = problem.q.ragged;
  resolve_detail(
      tensors, plan,
      ragged ? (operands.packed_queries ? ragged->total_rows : std::nullopt) : problem.q_extent(),
      operands);
  const auto& dims = operands.by_queries.dims;
  if (const auto& detail = operands.detail;
      detail && !broadcasts_to(*detail, {dims[0], dims[1], detail->dims[2], detail->dims[3]})) {
    refuse(operands.has_bits ? kBits : kIntervals, " has dims ", detail->dims, " but ", map.label,
           " has ", dims, "; give those that the plan was made from");
  }
  return operands;
}

void resolve_map_by_keys(TensorTable& tensors, const MaskPlan& plan, AttentionProblem& problem) {
  if (!plan.by_keys || !problem.mask) refuse("the backward pass needs ", kByKeys);
  const Argument map = argument_of(tensors, *plan.by_keys, kByKeys);
  MaskOperands& operands = *problem.mask;
  operands.by_keys = resolve_map(map, problem.k, problem.q, problem);
  operands.packed_keys = map.spec.dims.size() == 3;
  if (operands.by_keys->dims[1] != operands.heads()) {
    refuse(map.label, " has dims ", map.spec.dims, "; it needs the ", operands.heads(),
           " heads of ", kByQueries);
  }
}

void add_uses(std::vector<OperandUse>& uses, const MaskOperands& plan) {
  uses.push_back({kByQueries, &plan.by_queries});
  if (plan.by_keys) uses.push_back({kByKeys, &*plan.by_keys});
  if (plan.detail) uses.push_back({plan.has_bits ? kBits : kIntervals, &*plan.detail});
}

}  // namespace treadle::graph
