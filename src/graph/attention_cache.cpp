#include "graph/attention_cache.h"

#include <algorithm>

#include "support/text.h"

namespace treadle::graph {
namespace {

using support::refuse;

constexpr std::string_view kKTable = "k_page_table";
constexpr std::string_view kVTable = "v_page_table";
constexpr std::string_view kTableOffsets = "a page table's offsets";
constexpr std::string_view kStarts = "kv_starts";
constexpr std::string_view kKDescale = "k_descale";
constexpr std::string_view kVDescale = "v_descale";
constexpr std::string_view kQv = "qv";
constexpr std::string_view kQvOffsets = "qv's offsets";

void resolve_table(TensorTable& tensors, const Argument& table, const Argument& pool,
                   std::int64_t batch, SequenceOperand& cache) {
  if (pool.spec.ragged) {
    refuse(pool.label, " is ragged and has ", table.label,
           "; a pool of pages must be a dense tensor, with its lengths in kv_lengths");
  }
  TensorSpec dense = table.spec;
  dense.ragged.reset();
  Operand operand = index_operand({table.label, table.id, dense});
  const auto& dims = table.spec.dims;
  const bool is_padded = dims.size() == 4 && dims[1] == 1 && dims[3] == 1;
  if (is_padded) {
    operand.dims = {dims[0], dims[2]};
    operand.strides = {operand.strides[0], operand.strides[2]};
  }
  if (operand.dims.size() != 2 || operand.dims[0] != batch || (table.spec.ragged && !is_padded)) {
    refuse(table.label, " has dims ", dims, "; it needs a row of pages for each sequence, as (",
           batch, ", 1, pages, 1) or, unless it is ragged, (", batch, ", pages)");
  }
  if (table.spec.ragged) {
    cache.table_offsets = sequence_operand(tensors, table, kTableOffsets).ragged;
    operand.strides = {0, table.spec.strides[2]};
  }
  cache.page_table = std::move(operand);
}

/// The most rows that one sequence can have.
std::int64_t capacity_of(const SequenceOperand& cache) {
  if (!cache.page_table) return cache.dims[2];
  return cache.dims[0] == 0 ? 0 : std::min(cache.page_table->dims[1], kDimLimit) * cache.dims[2];
}

void resolve_extent(std::optional<std::int64_t> limit, AttentionProblem& problem) {
  if (!problem.k.page_table && !problem.v.page_table) {
    if (limit) {
      refuse("max_kv_length is ", *limit, " but there is no page table; leave it unset, since k's ",
             "dims give the length");
    }
    return;
  }
  if (limit.value_or(0) < 0) {
    refuse("max_kv_length is ", *limit, "; it must be 0 or more, or unset for all that the page ",
           "tables hold");
  }
  const std::int64_t capacity = std::min(capacity_of(problem.k), capacity_of(problem.v));
  problem.paged_extent = std::min(capacity, limit.value_or(capacity));
  if (*problem.paged_extent >= kDimLimit) {
    refuse("the page tables hold ", capacity, " rows for each sequence; they must hold fewer than ",
           "2^30, or max_kv_length must say so");
  }
}

Operand descale_operand(const Argument& descale, const Argument& cache, std::int64_t batch) {
  if (!is_float8(cache.spec.type)) {
    refuse(descale.label, " is given but ", cache.label, " has type ", name_of(cache.spec.type),
           "; descales are for float8_e4m3fn and float8_e5m2");
  }
  if (descale.spec.type != DataType::kFloat32) {
    refuse(descale.label, " has type ", name_of(descale.spec.type), "; it must be float32");
  }
  const std::int64_t heads = cache.spec.dims[1];
  Operand operand = dense_operand(descale);
  pad_to_rank(operand, 2);
  if (!trim_to_rank(operand, 2) || !broadcasts_to(operand, {batch, heads})) {
    refuse(descale.label, " has dims ", descale.spec.dims, "; it needs one element, or one for ",
           "each head of ", cache.label, ", as (", heads, ") or (", batch, ", ", heads, ")");
  }
  return operand;
}

/// Both are dense, or they share offsets that count tokens.
bool are_packed_alike(const SequenceOperand& a, const SequenceOperand& b) {
  if (!a.ragged || !b.ragged) return !a.ragged && !b.ragged;
  return a.ragged->offsets.id == b.ragged->offsets.id && a.ragged->multiplier == a.strides[2] &&
         b.ragged->multiplier == b.strides[2] && a.ragged->total_rows == b.ragged->total_rows;
}

SequenceOperand qv_operand(TensorTable& tensors, const Argument& qv,
                           const AttentionOptions& options, const AttentionProblem& problem) {
  if (is_float8(problem.k.type) || options.simulate_nvfp4) {
    refuse("qv is given with FP8 or simulated NVFP4; put its columns in q and v's in k instead, ",
           "with v a view of k's first columns");
  }
  const std::vector dims = {problem.batch(), problem.heads(), problem.q_extent(), problem.v_size()};
  if (qv.spec.type != problem.q.type || qv.spec.dims != dims) {
    refuse(qv.label, " has type ", name_of(qv.spec.type), " and dims ", qv.spec.dims,
           "; it needs q's type and the dims ", dims, ", as batch, heads, length and v's size");
  }
  SequenceOperand operand = sequence_operand(tensors, qv, kQvOffsets);
  if (!are_packed_alike(operand, problem.q)) {
    refuse(qv.label, " is not packed like q; both must be dense, or have one total_rows and one ",
           "offset tensor that counts tokens");
  }
  return operand;
}

}  // namespace

std::vector<TensorUse> cache_tensors_of(const AttentionOptions& options) {
  return {{kKTable, options.k_page_table}, {kVTable, options.v_page_table},
          {kStarts, options.kv_starts},    {kKDescale, options.k_descale},
          {kVDescale, options.v_descale},  {kQv, options.qv}};
}

void resolve_cache(TensorTable& tensors, const Argument& k, const Argument& v,
                   const AttentionOptions& options, AttentionProblem& problem) {
  const std::int64_t batch = problem.batch();
  if (const auto tensor = options.k_page_table) {
    resolve_table(tensors, argument_of(tensors, *tensor, kKTable), k, batch, problem.k);
  }
  if (const auto tensor = options.v_page_table) {
    resolve_table(tensors, argument_of(tensors, *tensor, kVTable), v, batch, problem.v);
  }
  resolve_extent(options.max_kv_length, problem);
  if (const auto tensor = options.kv_starts) {
    problem.kv_starts = index_vector(argument_of(tensors, *tensor, kStarts), batch, "batch");
  }
  if (const auto tensor = options.k_descale) {
    problem.k_descale = descale_operand(argument_of(tensors, *tensor, kKDescale), k, batch);
  }
  if (const auto tensor = options.v_descale) {
    problem.v_descale = descale_operand(argument_of(tensors, *tensor, kVDescale), v, batch);
  }
  if (const auto tensor = options.qv) {
    problem.qv = qv_operand(tensors, argument_of(tensors, *tensor, kQv), options, problem);
  }
}

void add_cache_uses(std::vector<OperandUse>& uses, const AttentionProblem& problem) {
  if (problem.k.page_table) uses.push_back({kKTable, &*problem.k.page_table});
  if (problem.v.page_table) uses.push_back({kVTable, &*problem.v.page_table});
  for (const SequenceOperand* cache : {&problem.k, &problem.v}) {
    if (cache->table_offsets) uses.push_back({kTableOffsets, &cache->table_offsets->offsets});
  }
  if (problem.kv_starts) uses.push_back({kStarts, &*problem.kv_starts});
  if (problem.k_descale) uses.push_back({kKDescale, &*problem.k_descale});
  if (problem.v_descale) uses.push_back({kVDescale, &*problem.v_descale});
  if (problem.qv) add_use(uses, *problem.qv, kQv, kQvOffsets);
}

void refuse_cache(const Argument& q, const Argument& k, const AttentionOptions& options) {
  const bool all_float8 = is_float8(q.spec.type);
  constexpr const char* kReason = ", but KV caches have no backward pass; ";
  for (const auto& [role, tensor] : cache_tensors_of(options)) {
    if (all_float8 && (role == kKDescale || role == kVDescale)) continue;
    if (tensor) refuse(role, " is given", kReason, "leave it unset");
  }
  if (options.max_kv_length) {
    refuse("max_kv_length is ", *options.max_kv_length, kReason, "leave it unset");
  }
  if (is_float8(k.spec.type) && !all_float8) {
    refuse(k.label, " has type ", name_of(k.spec.type), kReason, "give k and v in q's type");
  }
}

}  // namespace treadle::graph
