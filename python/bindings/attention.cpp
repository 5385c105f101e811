// The two passes of attention, as `treadle._core` offers them.
#include "attention.h"

#include <optional>
#include <string>

#include "arguments.h"
#include "attention_call.h"
#include "treadle/error.h"

namespace treadle::python {
namespace attention {
namespace {

void describe_forward(const Request& request, Graph& graph, Description& tensors) {
  const AttentionResult result =
      graph.attention(tensors[kQ], tensors[kK], tensors[kV], tensors.options());
  tensors.output(kOut, result.output);
  tensors.output(kLse, result.lse);
  if (request.arrays[kOutAmax] != nullptr) {
    tensors.output(kOutAmax, graph.attention_amax(result).output);
  }
}

nb::object forward(nb::handle q, nb::handle k, nb::handle v, const nb::tuple& options,
                   nb::handle return_lse, nb::handle out, nb::handle lse, nb::handle stream) {
  AttentionCall call(q, k, v, options, stream);
  call.result(kOut, out, call.out_spec("out"));
  const bool with_lse = to_bool(return_lse, "return_lse") || !lse.is_none();
  if (with_lse) call.result(kLse, lse, call.lse_spec("lse"));
  call.run("attention", &describe_forward);
  static_cast<void>(call.finish(kOutAmax));
  if (with_lse) return nb::make_tuple(call.finish(kOut), call.finish(kLse));
  return call.finish(kOut);
}

void describe_backward(const Request& request, Graph& graph, Description& tensors) {
  const AttentionBackwardInputs inputs = {.q = tensors[kQ],
                                          .k = tensors[kK],
                                          .v = tensors[kV],
                                          .output = tensors.optional_input(kOut).value_or(Tensor{}),
                                          .lse = tensors.optional_input(kLse).value_or(Tensor{}),
                                          .output_gradient = tensors.input(kGradOut),
                                          .lse_gradient = tensors.optional_input(kGradLse),
                                          .deterministic = request.deterministic,
                                          .gradient_type = request.options.output_type};
  const AttentionGradients gradients = graph.attention_backward(inputs, tensors.options());
  tensors.output(kGradQ, gradients.q);
  tensors.output(kGradK, gradients.k);
  tensors.output(kGradV, gradients.v);
  if (gradients.bias) tensors.output(kGradBias, *gradients.bias);
  if (gradients.sinks) tensors.output(kGradSinks, *gradients.sinks);
}

ResultSpec sequence_gradient_spec(const char* name, const Array& input, DataType type) {
  return {name, type, input.dims, dense_strides(input.dims, input.strides), Access::kRows};
}

ResultSpec optional_gradient_spec(const char* name, const Array* input, const char* input_name) {
  if (input == nullptr || input->type == DataType::kBool) {
    throw InvalidArgument(std::string(input_name) + (input == nullptr ? " is None" : " is bool") +
                          ", but must hold floats if its gradient is asked for");
  }
  return {name, input->type, input->dims, row_major_strides(input->dims), Access::kElements};
}

nb::object backward(nb::handle q, nb::handle k, nb::handle v, const nb::tuple& options,
                    nb::handle out, nb::handle lse, nb::handle grad_out, nb::handle grad_lse,
                    nb::handle bias_gradient, nb::handle sinks_gradient, nb::handle grad_q,
                    nb::handle grad_k, nb::handle grad_v, nb::handle grad_bias,
                    nb::handle grad_sinks, nb::handle stream) {
  AttentionCall call(q, k, v, options, stream);
  call.follow_library_determinism();
  if (!call.request().options.silu_divisor) {
    call.follow_type_of(out);
    call.input(kOut, out, call.out_spec("out"));
    call.input(kLse, lse, call.lse_spec("lse"));
  }
  call.input(kGradOut, grad_out, call.out_spec("grad_out"));
  if (!grad_lse.is_none()) call.input(kGradLse, grad_lse, call.lse_spec("grad_lse"));

  const auto& arrays = call.request().arrays;
  const DataType type = arrays[kGradOut]->type;
  call.result(kGradQ, grad_q, sequence_gradient_spec("grad_q", *arrays[kQ], type));
  call.result(kGradK, grad_k, sequence_gradient_spec("grad_k", *arrays[kK], type));
  call.result(kGradV, grad_v, sequence_gradient_spec("grad_v", *arrays[kV], type));
  if (to_bool(bias_gradient, "bias_gradient") || !grad_bias.is_none()) {
    call.result(kGradBias, grad_bias, optional_gradient_spec("grad_bias", arrays[kBias], "bias"));
  }
  if (to_bool(sinks_gradient, "sinks_gradient") || !grad_sinks.is_none()) {
    call.result(kGradSinks, grad_sinks,
                optional_gradient_spec("grad_sinks", arrays[kSinks], "sinks"));
  }
  call.run("attention_backward", &describe_backward);
  return nb::make_tuple(call.finish(kGradQ), call.finish(kGradK), call.finish(kGradV),
                        call.finish(kGradBias), call.finish(kGradSinks));
}

}  // namespace
}  // namespace attention

namespace {

/// Lets None through to every argument that is a handle.
template <class Result, class... Arguments>
void define(nb::module_& module, const char* name, Result (*function)(Arguments...)) {
  module.def(name, function, (static_cast<void>(sizeof(Arguments)), nb::arg().none())...);
}

}  // namespace

void bind_attention(nb::module_& module) {
  define(module, "is_plain_torch_call", &attention::is_plain_torch_call);
  define(module, "attention", &attention::forward);
  define(module, "attention_backward", &attention::backward);
}

}  // namespace treadle::python
