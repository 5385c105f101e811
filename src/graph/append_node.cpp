#include "graph/append_node.h"

#include <algorithm>
#include <array>
#include <initializer_list>

#include "graph/attention_cache.h"
#include "graph/results.h"
#include "graph/rowwise.h"
#include "support/text.h"

namespace treadle::graph {
namespace {

using support::refuse;

constexpr std::array kDimNames = {"batch size", "head count", "length", "head size"};

std::vector<TensorUse> tensors_of(const AppendInputs& inputs, const AppendOptions& options) {
  std::vector<TensorUse> uses = {{"k_cache", inputs.k_cache},
                                 {"v_cache", inputs.v_cache},
                                 {"k", inputs.k},
                                 {"v", inputs.v},
                                 {"kv_lengths", inputs.kv_lengths},
                                 {"k_page_table", options.k_page_table},
                                 {"v_page_table", options.v_page_table},
                                 {"k_descale", options.k_descale},
                                 {"v_descale", options.v_descale}};
  if (const auto& rotary = options.rotary) {
    uses.insert(uses.end(), {{"cos", rotary->cos},
                             {"sin", rotary->sin},
                             {"positions", rotary->positions},
                             {"q", rotary->q},
                             {"q_positions", rotary->q_positions}});
  }
  return uses;
}

void require_same_dims(const Argument& argument, const Argument& model,
                       std::initializer_list<int> dims) {
  for (const int dim : dims) {
    if (argument.spec.dims[dim] == model.spec.dims[dim]) continue;
    refuse(argument.label, " has ", kDimNames[dim], ' ', argument.spec.dims[dim], " but ",
           model.label, " has ", model.spec.dims[dim], "; they must be equal");
  }
}

void require_type_of(const Argument& argument, const Argument& model, const char* advice) {
  if (argument.spec.type == model.spec.type) return;
  refuse(argument.label, " has type ", name_of(argument.spec.type), " but ", model.label, " has ",
         name_of(model.spec.type), "; ", advice);
}

void check_cache(const AppendNode& node, const TensorTable& tensors, const Argument& cache,
                 const Argument& rows, bool paged) {
  if (tensors[cache.id].storage != Storage::kInput) {
    refuse(cache.label, " is a result; it is written in place, so it must be an input");
  }
  for (const auto& [role, tensor] : tensors_of(node.inputs, node.options)) {
    if (tensor && tensor->id == cache.id && role != cache.label.role) {
      refuse(cache.label, " is also ", role, "; a cache must be a tensor of its own");
    }
  }
  if (cache.spec.ragged) refuse(cache.label, " is ragged; it must be dense, or a pool of pages");
  require_rows(cache);
  check_writable(cache.label, cache.spec);
  if (!is_float8(cache.spec.type)) {
    require_type_of(cache, rows, "a cache must have the type of its rows, or an FP8 type");
  }
  require_same_dims(cache, rows, {1, 3});
  if (!paged) require_same_dims(cache, rows, {0});
}

void resolve_transfers(const AppendNode& node, TensorTable& tensors, AppendProblem& problem) {
  const auto& [inputs, options, result] = node;
  const Argument k = argument_of(tensors, inputs.k, "k");
  const Argument v = argument_of(tensors, inputs.v, "v");
  const Argument k_cache = argument_of(tensors, inputs.k_cache, "k_cache");
  const Argument v_cache = argument_of(tensors, inputs.v_cache, "v_cache");
  require_float(k);
  require_rows(k);
  require_rows(v);
  require_type_of(v, k, "they must have one type");
  require_same_dims(v, k, {0, 2});
  require_packed_alike(v, k);
  check_cache(node, tensors, k_cache, k, options.k_page_table.has_value());
  check_cache(node, tensors, v_cache, v, options.v_page_table.has_value());
  require_type_of(v_cache, k_cache, "they must have one type");
  if (!options.k_page_table && !options.v_page_table) require_same_dims(v_cache, k_cache, {2});

  // Attention's own rules, so that it can read every cache that can be written.
  AttentionProblem reader;
  reader.q = sequence_operand(tensors, k, "k's offsets");
  reader.k = {dense_operand(k_cache), std::nullopt};
  reader.v = {dense_operand(v_cache), std::nullopt};
  resolve_cache(tensors, k_cache, v_cache,
                {.k_page_table = options.k_page_table,
                 .v_page_table = options.v_page_table,
                 .k_descale = options.k_descale,
                 .v_descale = options.v_descale},
                reader);
  if (reader.k.table_offsets || reader.v.table_offsets) {
    refuse("a page table is ragged; appending needs a dense one");
  }
  problem.k = {reader.q, reader.k, reader.k_descale};
  problem.v = {sequence_operand(tensors, v, "v's offsets"), reader.v, reader.v_descale};
  problem.capacity = reader.kv_extent();
}

Operand positions_operand(const Argument& positions, const Operand& rows) {
  Operand operand = index_operand(positions);
  const bool has_rank = trim_to_rank(operand, 1) || operand.dims.size() == 2;
  if (!has_rank || operand.dims[0] != rows.dims[0] ||
      (operand.dims.size() == 2 && operand.dims[1] != rows.dims[2]) ||
      (positions.spec.dims.size() == 2 && positions.spec.dims[1] != rows.dims[2])) {
    refuse(positions.label, " has dims ", positions.spec.dims, "; it needs (", rows.dims[0],
           ") for each sequence's first row, or (", rows.dims[0], ", ", rows.dims[2],
           ") for every row");
  }
  return operand;
}

RotaryOperands rotary_operands(TensorTable& tensors, const Rotary& rotary, std::int64_t size) {
  const Argument cos = argument_of(tensors, rotary.cos, "cos");
  const Argument sin = argument_of(tensors, rotary.sin, "sin");
  require_float(cos);
  require_type_of(sin, cos, "they must have one type");
  const auto& dims = cos.spec.dims;
  if (dims.size() != 2 || dims[0] == 0 || dims[1] == 0 || dims[1] > size / 2) {
    refuse(cos.label, " has dims ", dims, "; it needs (positions, pairs), with a position at least",
           " and from 1 to ", size / 2, " pairs for the head size ", size);
  }
  if (sin.spec.dims != dims) {
    refuse(sin.label, " has dims ", sin.spec.dims, " but ", cos.label, " has ", dims,
           "; they must be equal");
  }
  return {dense_operand(cos), dense_operand(sin), rotary.interleaved};
}

void resolve_rotary(const AppendNode& node, TensorTable& tensors, AppendProblem& problem) {
  const Rotary& rotary = *node.options.rotary;
  const auto positions_of = [&](std::optional<Tensor> given, const char* role,
                                const Operand& rows) {
    return given ? positions_operand(argument_of(tensors, *given, role), rows) : problem.kv_lengths;
  };
  problem.rotary = rotary_operands(tensors, rotary, problem.k.from.dims[3]);
  problem.k.positions = positions_of(rotary.positions, "positions", problem.k.from);
  if (!rotary.q) {
    if (rotary.q_positions) refuse("q_positions is given without q; give both, or neither");
    return;
  }
  const Argument k = argument_of(tensors, node.inputs.k, "k");
  const Argument q = argument_of(tensors, *rotary.q, "q");
  require_rows(q);
  require_type_of(q, k, "they must have one type");
  require_same_dims(q, k, {0, 3});
  Transfer transfer;
  transfer.from = sequence_operand(tensors, q, "q's offsets");
  transfer.positions = rotary.q_positions
                           ? positions_of(rotary.q_positions, "q_positions", transfer.from)
                           : positions_of(rotary.positions, "positions", transfer.from);
  const Argument rotated =
      describe_rows_like(tensors, *node.result.q, "rotated q", q.spec.type, q.spec.dims, q.spec);
  require_packed_alike(rotated, q);
  transfer.to = sequence_operand(tensors, rotated, "rotated q's offsets");
  if (tensors[rotated.id].is_needed()) problem.q = std::move(transfer);
}

}  // namespace

AppendNode add_append(TensorTable& tensors, const AppendInputs& inputs,
                      const AppendOptions& options) {
  mark_as_read(tensors, tensors_of(inputs, options));
  AppendResult result = {.kv_lengths = add_result(tensors), .q = std::nullopt};
  if (options.rotary && options.rotary->q) result.q = add_result(tensors);
  return {inputs, options, result};
}

std::vector<Tensor> results_of(const AppendNode& node) {
  std::vector results = {node.inputs.k_cache, node.inputs.v_cache, node.result.kv_lengths};
  if (node.result.q) results.push_back(*node.result.q);
  return results;
}

AppendProblem validate(const AppendNode& node, TensorTable& tensors) {
  AppendProblem problem;
  resolve_transfers(node, tensors, problem);
  const std::int64_t batch = problem.k.from.dims[0];
  problem.kv_lengths =
      index_vector(argument_of(tensors, node.inputs.kv_lengths, "kv_lengths"), batch, "batch");

  const TensorRecord& record = tensors[node.result.kv_lengths.id];
  if (record.layout.ragged) refuse("the new lengths are ragged; they must be a dense tensor");
  const Argument lengths =
      describe_result(tensors, node.result.kv_lengths, "the new lengths", problem.kv_lengths.type,
                      {batch}, record.layout, std::array{0});
  if (record.is_needed()) problem.new_lengths = dense_operand(lengths);
  if (node.options.rotary) resolve_rotary(node, tensors, problem);
  return problem;
}

std::vector<OperandUse> operands_of(const AppendProblem& problem) {
  std::vector<OperandUse> uses = {
      {"k_cache", &problem.k.to}, {"v_cache", &problem.v.to}, {"kv_lengths", &problem.kv_lengths}};
  const auto add = [&uses](std::string_view role, const std::optional<Operand>& operand) {
    if (operand) uses.push_back({role, &*operand});
  };
  add_use(uses, problem.k.from, "k", "k's offsets");
  add_use(uses, problem.v.from, "v", "v's offsets");
  add("k_page_table", problem.k.to.page_table);
  add("v_page_table", problem.v.to.page_table);
  add("k_descale", problem.k.descale);
  add("v_descale", problem.v.descale);
  add("positions", problem.k.positions);
  add("the new lengths", problem.new_lengths);
  if (problem.rotary) {
    uses.insert(uses.end(), {{"cos", &problem.rotary->cos}, {"sin", &problem.rotary->sin}});
  }
  if (problem.q) {
    add_use(uses, problem.q->from, "q", "q's offsets");
    add_use(uses, problem.q->to, "rotated q", "rotated q's offsets");
    add("q_positions", problem.q->positions);
  }
  return uses;
}

std::vector<const Operand*> updated_by(const AppendProblem& problem) {
  return {&problem.k.to, &problem.v.to};
}

}  // namespace treadle::graph
