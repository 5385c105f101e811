#include "engines/rowwise/parameters.h"

#include "engines/attention/batch_layout.h"

namespace treadle::engines {
namespace {

using graph::Operand;
using graph::SequenceOperand;

rowwise::Rows rows_of(const SequenceOperand& tensor, const Execution& execution) {
  rowwise::Rows rows = {};
  rows.data = execution.addresses[tensor.id];
  rows.column_stride = tensor.strides.back();
  rows.layout.batch_stride = tensor.strides[0];
  rows.layout.head_stride = tensor.strides[1];
  rows.layout.row_stride = tensor.strides[2];
  if (const auto& ragged = tensor.ragged) {
    rows.layout.offsets = index_array(ragged->offsets, execution);
    rows.layout.multiplier = ragged->multiplier;
    rows.layout.limit =
        ragged->total_rows ? *ragged->total_rows * tensor.strides[2] : graph::kMaxBytes;
    rows.layout.last_offset = rows.layout.limit / ragged->multiplier;
  }
  return rows;
}

rowwise::Transfer transfer_of(const graph::Transfer& given, bool to_cache,
                              const Execution& execution) {
  rowwise::Transfer transfer = {};
  transfer.from = rows_of(given.from, execution);
  transfer.to = rows_of(given.to, execution);
  transfer.numbers = row_numbers(given.from);
  transfer.cache = cache_rows(given.to, execution);
  transfer.to_cache = to_cache;
  if (const auto& descale = given.descale) {
    transfer.descale = static_cast<const float*>(execution.addresses[descale->id]);
    transfer.descale_batch_stride = descale->strides[0];
    transfer.descale_head_stride = descale->strides[1];
  }
  if (const auto& positions = given.positions) {
    transfer.positions = index_array(*positions, execution);
    transfer.position_for_each_row = positions->dims.size() == 2;
    if (transfer.position_for_each_row) transfer.position_row_stride = positions->strides[1];
  }
  return transfer;
}

rowwise::AngleTable angles_of(const Operand& table, const Execution& execution) {
  return {execution.addresses[table.id], table.strides[0], table.strides[1]};
}

}  // namespace

rowwise::RowNumbers row_numbers(const SequenceOperand& tensor) {
  const std::int64_t padded = tensor.dims[0] * tensor.dims[2];
  const std::int64_t packed = tensor.ragged ? tensor.ragged->total_rows.value_or(padded) : padded;
  return {.count = tile::lesser(packed, padded),
          .batch = static_cast<int>(tensor.dims[0]),
          .extent = static_cast<int>(tensor.dims[2]),
          .by_token = packed < padded};
}

rowwise::AppendParameters parameters_of(const graph::AppendProblem& problem,
                                        const Execution& execution) {
  rowwise::AppendParameters parameters = {};
  parameters.k = transfer_of(problem.k, true, execution);
  parameters.v = transfer_of(problem.v, true, execution);
  if (problem.q) parameters.q = transfer_of(*problem.q, false, execution);
  parameters.kv_lengths = index_array(problem.kv_lengths, execution);
  if (const auto& lengths = problem.new_lengths) {
    parameters.new_lengths = execution.addresses[lengths->id];
    parameters.new_lengths_stride = lengths->strides[0];
  }
  parameters.capacity = static_cast<int>(problem.capacity);
  if (const auto& rotary = problem.rotary) {
    parameters.cos = angles_of(rotary->cos, execution);
    parameters.sin = angles_of(rotary->sin, execution);
    parameters.last_position = rotary->cos.dims[0] - 1;
    parameters.pairs = static_cast<int>(rotary->cos.dims[1]);
  }
  return parameters;
}

rowwise::MergeParameters parameters_of(const graph::MergeProblem& problem,
                                       const Execution& execution) {
  rowwise::MergeParameters parameters = {};
  for (std::size_t i = 0; i < problem.parts.size(); ++i) {
    parameters.parts[i] = {rows_of(problem.parts[i].output, execution),
                           rows_of(problem.parts[i].lse, execution)};
  }
  parameters.result.output = rows_of(problem.output, execution);
  if (problem.lse) parameters.result.lse = rows_of(*problem.lse, execution);
  parameters.numbers = row_numbers(problem.parts[0].output);
  return parameters;
}

}  // namespace treadle::engines
