#include "engines/attention/batch_layout.h"

namespace treadle::engines {
namespace {

// Leaves room to add a sequence's length to any clamped offset without overflow.
constexpr attention::i64 kUnknownLimit = attention::i64{1} << 46;

attention::IndexArray index_array(const graph::Operand& operand, const Execution& execution) {
  return {.data = execution.addresses[operand.id],
          .stride = operand.strides[0],
          .wide = operand.type == DataType::kInt64};
}

attention::RowLayout row_layout(const graph::SequenceOperand& operand, const Execution& execution) {
  attention::RowLayout layout = {};
  layout.batch_stride = operand.strides[0];
  layout.head_stride = operand.strides[1];
  layout.row_stride = operand.strides[2];
  if (const auto& ragged = operand.ragged) {
    layout.offsets = index_array(ragged->offsets, execution);
    layout.multiplier = ragged->multiplier;
    layout.limit = ragged->total_rows ? *ragged->total_rows * layout.row_stride : kUnknownLimit;
  }
  return layout;
}

}  // namespace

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
  layout.batch = static_cast<int>(problem.batch());
  layout.q_extent = static_cast<int>(problem.q_extent());
  layout.kv_extent = static_cast<int>(problem.kv_extent());
  layout.has_lse = problem.lse.has_value();
  layout.fill_unused_rows = problem.fill_unused_rows;
  return layout;
}

}  // namespace treadle::engines
