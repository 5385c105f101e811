#include "engines/attention/batch_layout.h"

namespace treadle::engines {
namespace {

// Leaves room to add a sequence's length to any clamped offset without overflow.
constexpr attention::i64 kUnknownLimit = attention::i64{1} << 46;

}  // namespace

attention::IndexArray index_array(const graph::Operand& operand, const Execution& execution) {
  return {.data = execution.addresses[operand.id],
          .stride = operand.strides[0],
          .wide = operand.type == DataType::kInt64};
}

attention::RowLayout row_layout(const graph::SequenceOperand& operand, const Execution& execution) {
  attention::RowLayout layout = {};
  if (operand.ragged) layout = ragged_rows(*operand.ragged, operand.strides[2], execution);
  layout.batch_stride = operand.page_table ? 0 : operand.strides[0];
  layout.head_stride = operand.strides[1];
  layout.row_stride = operand.strides[2];
  return layout;
}

attention::RowLayout ragged_rows(const graph::RaggedOperand& ragged, std::int64_t row_stride,
                                 const Execution& execution) {
  attention::RowLayout layout = {};
  layout.row_stride = row_stride;
  layout.offsets = index_array(ragged.offsets, execution);
  layout.multiplier = ragged.multiplier;
  layout.limit = ragged.total_rows ? *ragged.total_rows * row_stride : kUnknownLimit;
  layout.last_offset = layout.limit / layout.multiplier;
  return layout;
}

attention::BatchLayout batch_layout(const graph::AttentionProblem& problem,
                                    const Execution& execution) {
  attention::BatchLayout layout = {};
  layout.q = row_layout(problem.q, execution);
  layout.k = row_layout(problem.k, execution);
  layout.v = row_layout(problem.v, execution);
  layout.output = row_layout(problem.output, execution);
  if (problem.lse) layout.lse = row_layout(*problem.lse, execution);
  if (problem.q_lengths) layout.q_lengths = index_array(*problem.q_lengths, execution);
  if (problem.kv_lengths) layout.kv_lengths = index_array(*problem.kv_lengths, execution);
  if (problem.kv_starts) layout.kv_starts = index_array(*problem.kv_starts, execution);
  layout.batch = static_cast<int>(problem.batch());
  layout.q_extent = static_cast<int>(problem.q_extent());
  layout.kv_extent = static_cast<int>(problem.kv_extent());
  layout.has_lse = problem.lse.has_value();
  layout.fill_unused_rows = problem.fill_unused_rows;
  return layout;
}

attention::BackwardLayout backward_layout(const graph::AttentionBackwardProblem& problem,
                                          const Execution& execution) {
  attention::BackwardLayout layout = {};
  layout.forward = batch_layout(problem.forward, execution);
  if (!problem.forward.lse) {
    // A query counts only where LSE has a row, so without one the output stands in.
    layout.forward.lse = layout.forward.output;
    layout.forward.has_lse = true;
  }
  layout.output_gradient = row_layout(problem.output_gradient, execution);
  if (problem.lse_gradient) layout.lse_gradient = row_layout(*problem.lse_gradient, execution);
  layout.q_gradient = row_layout(problem.q_gradient, execution);
  layout.k_gradient = row_layout(problem.k_gradient, execution);
  layout.v_gradient = row_layout(problem.v_gradient, execution);
  layout.fill_unused_rows = problem.fill_unused_rows;
  return layout;
}

attention::CacheRows cache_rows(const graph::SequenceOperand& cache, const Execution& execution) {
  attention::CacheRows rows = {};
  rows.head_stride = cache.strides[1];
  rows.row_stride = cache.strides[2];
  if (const auto& table = cache.page_table) {
    rows.table = {execution.addresses[table->id], table->strides[1],
                  table->type == DataType::kInt64};
    rows.table_batch_stride = table->strides[0];
    rows.page_stride = cache.strides[0];
    rows.page_size = tile::Divisor::of(tile::greater(static_cast<int>(cache.dims[2]), 1));
    rows.last_page = tile::greater(static_cast<int>(cache.dims[0]) - 1, 0);
  }
  return rows;
}

attention::TermArrays term_arrays(const graph::AttentionProblem& problem,
                                  const Execution& execution) {
  return {address_of<float>(problem.row_max, execution),
          address_of<float>(problem.row_sum, execution)};
}

attention::DropoutParameters dropout_parameters(const graph::DropoutOperands& dropout,
                                                const Execution& execution) {
  return {.seed = index_array(dropout.seed, execution),
          .offset = index_array(dropout.offset, execution),
          .threshold = static_cast<attention::u32>(dropout.probability * 0x1p32),
          .keep_scale = static_cast<float>(1 / (1 - dropout.probability))};
}

}  // namespace treadle::engines
