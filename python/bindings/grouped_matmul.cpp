// Grouped matmul and its gradients, as `treadle._core` offers them.
#include "grouped_matmul.h"

#include "array_table.h"
#include "graph/arithmetic_types.h"
#include "matmul.h"
#include "support/text.h"

namespace treadle::python {
namespace {

using support::concat;

nb::object grouped_matmul(nb::handle a_object, nb::handle b_object, nb::handle offsets_object,
                          nb::handle bias_object, nb::handle gather_object,
                          nb::handle scatter_object, nb::handle dtype, nb::handle stream) {
  Call call(MatrixArgument::first_array(a_object), "a", stream);
  const MatrixArgument left(call, a_object, "a");
  const MatrixArgument right(call, b_object, "b");
  ArrayTable table(call);
  const Slot a = table.add(left);
  const Slot b = table.add(right);
  const Slot offsets = table.read(offsets_object, "offsets");
  const Slot bias = table.read(bias_object, "bias");
  const Slot gather = table.read(gather_object, "gather");
  const Slot scatter = table.read(scatter_object, "scatter");
  if (a->rank() != 2) refuse_shape(*a.array, "(rows, K)");
  if (b->rank() != 3) refuse_shape(*b.array, "(experts, K, N)");
  if (!offsets) support::refuse("offsets is None, but must be an array");
  if (offsets->dims != Shape{b->dims[0] + 1}) {
    refuse_shape(*offsets.array, concat("(", b->dims[0] + 1, ",), one more than the experts of b"));
  }
  if (gather && gather->rank() != 1) refuse_shape(*gather.array, "(rows,)");

  const std::optional<DataType> wide = wide_type(left, right);
  const DataType type =
      dtype.is_none() ? product_type(left, right, bias.array, false) : requested_type(dtype);
  const Slot result =
      table.allocate("the result", type, {(gather ? gather : a)->dims[0], b->dims[2]});
  PlanKey key("grouped_matmul", table.arrays());
  left.add_to(key);
  right.add_to(key);
  call.run("grouped_matmul", std::move(key), table.arrays(), nb::none(), [&](Graph& graph) {
    SlotTensors tensors(graph, table);
    const DataType dequantized = dequantized_type(wide.value_or(DataType::kBFloat16));
    const Tensor rows = tensors.matrix(a, left, dequantized);
    const Tensor weights = tensors.matrix(b, right, dequantized);
    tensors.output(result, graph.grouped_matmul(rows, weights, tensors.input(offsets),
                                                {.gather = tensors.optional_input(gather),
                                                 .scatter = tensors.optional_input(scatter),
                                                 .bias = tensors.optional_input(bias),
                                                 .type = type}));
    return std::move(tensors).finish();
  });
  return table.results()[0];
}

/// The arrays are those of a call that succeeded, and each result is contiguous or None.
/// `grad_rows` is at the rows after gathering. With `transposes`, `grad_b` is (experts, N, K).
void grouped_matmul_backward(nb::handle grad_object, nb::handle a_object, nb::handle b_object,
                             nb::handle offsets_object, nb::handle gather_object,
                             nb::handle scatter_object, nb::handle grad_rows_object,
                             nb::handle grad_b_object, nb::handle grad_bias_object,
                             bool transposes) {
  Call call(grad_object, "grad_out", nb::none());
  ArrayTable table(call);
  const Slot grad = table.read(grad_object, "grad_out");
  const Slot a = table.read(a_object, "a");
  const Slot b = table.read(b_object, "b");
  const Slot offsets = table.read(offsets_object, "offsets");
  const Slot gather = table.read(gather_object, "gather");
  const Slot scatter = table.read(scatter_object, "scatter");
  const Slot grad_rows = table.read(grad_rows_object, "the gradient of a");
  const Slot grad_b = table.read(grad_b_object, "the gradient of b");
  const Slot grad_bias = table.read(grad_bias_object, "the gradient of bias");

  const char* const operation = "grouped_matmul_backward";
  PlanKey key(operation, table.arrays());
  key.add(transposes);
  call.run(operation, std::move(key), table.arrays(), nb::none(), [&](Graph& graph) {
    SlotTensors tensors(graph, table);
    const Tensor bounds = tensors.input(offsets);
    const GatheredRows incoming = {tensors.input(grad), tensors.optional_input(scatter)};
    if (grad_rows) {
      tensors.output(grad_rows, graph.grouped_matmul(
                                    incoming.rows, graph.transpose(tensors.input(b), {0, 2, 1}),
                                    bounds, {.gather = incoming.gather, .type = grad_rows->type}));
    }
    if (grad_b) {
      tensors.output(grad_b,
                     weight_gradient(graph, {tensors.input(a), tensors.optional_input(gather)},
                                     incoming, bounds, grad_b->type, transposes));
    }
    if (grad_bias) {
      tensors.output(grad_bias,
                     graph.grouped_reduce(Reduction::kSum, incoming.rows, bounds,
                                          {.gather = incoming.gather, .type = grad_bias->type}));
    }
    return std::move(tensors).finish();
  });
}

}  // namespace

Tensor weight_gradient(Graph& graph, GatheredRows inputs, GatheredRows gradients, Tensor offsets,
                       DataType type, bool transposes) {
  if (transposes) std::swap(inputs, gradients);
  return graph.grouped_weight_gradient(
      inputs.rows, gradients.rows, offsets,
      {.gather_a = inputs.gather, .gather_b = gradients.gather, .type = type});
}

void bind_grouped_matmul(nb::module_& module) {
  const auto any = nb::arg().none();
  module.def("grouped_matmul", &grouped_matmul, any, any, any, any, any, any, any, any);
  module.def("grouped_matmul_backward", &grouped_matmul_backward, any, any, any, any, any, any, any,
             any, any, any);
}

}  // namespace treadle::python
