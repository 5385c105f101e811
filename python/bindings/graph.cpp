// The pointwise work and the norms of the C++ Graph, by name and by address, for the tests and the
// benchmark.
#include "graph.h"

#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "names.h"
#include "treadle/treadle.h"

namespace treadle::python {
namespace {

namespace nb = nanobind;
using Dims = std::vector<std::int64_t>;
using Name = const std::string&;
using OptionalName = const std::optional<std::string>&;

std::optional<DataType> optional_type(OptionalName name) {
  return name ? std::optional(type_named(*name)) : std::nullopt;
}

Device device_of(int gpu) { return gpu < 0 ? Device::cpu() : Device::cuda(gpu); }

Tensor pointwise(Graph& graph, Name name, const std::vector<Tensor>& arguments, OptionalName type,
                 const std::map<std::string, double>& options) {
  const auto option = [&options](const char* key) {
    return options.contains(key) ? std::optional(options.at(key)) : std::nullopt;
  };
  return graph.pointwise(pointwise_named(name), arguments,
                         {optional_type(type), option("negative_slope"), option("lower_clip"),
                          option("upper_clip"), option("alpha"), option("beta")});
}

Tensor reduce(Graph& graph, Name name, Tensor tensor, std::vector<int> axes, OptionalName type) {
  return graph.reduce(named(name, Reduction::kProductOfNonzeros, graph::name_of), tensor,
                      std::move(axes), optional_type(type));
}

Tensor slice(Graph& graph, Tensor tensor, const nb::list& slices) {
  using Bound = std::optional<std::int64_t>;
  std::vector<Slice> all;
  for (const nb::handle one : slices) {
    all.push_back({nb::cast<Bound>(one.attr("start")), nb::cast<Bound>(one.attr("stop")),
                   nb::cast<Bound>(one.attr("step")).value_or(1)});
  }
  return graph.slice(tensor, std::move(all));
}

using OptionalTensor = std::optional<Tensor>;

/// The operands are in the order of the pass's method.
Tensor conv(Graph& graph, Name pass, Tensor a, Tensor b, const Dims& dims,
            const std::tuple<Dims, Dims, Dims, Dims>& window, bool flip_filter, OptionalName type,
            bool allow_tf32) {
  const auto& [stride, dilation, before, after] = window;
  const ConvOptions options = {
      {stride, dilation, before, after}, flip_filter, optional_type(type), allow_tf32};
  if (pass == "forward") return graph.conv(a, b, options);
  return pass == "data" ? graph.conv_data_gradient(a, b, dims, options)
                        : graph.conv_weight_gradient(a, b, dims, options);
}

GroupOffsets offsets_form(bool are_starts) {
  return are_starts ? GroupOffsets::kStarts : GroupOffsets::kBounds;
}

Tensor grouped_matmul(Graph& graph, Tensor a, Tensor b, Tensor offsets, bool are_starts,
                      OptionalTensor gather, OptionalTensor scatter,
                      std::optional<std::int64_t> result_rows, OptionalTensor scale,
                      OptionalTensor bias, OptionalName type) {
  return graph.grouped_matmul(
      a, b, offsets,
      {offsets_form(are_starts), gather, scatter, result_rows, scale, bias, optional_type(type)});
}

Tensor weight_gradient(Graph& graph, Tensor a, Tensor b, Tensor offsets, bool are_starts,
                       OptionalTensor gather_a, OptionalTensor gather_b, OptionalName type) {
  return graph.grouped_weight_gradient(
      a, b, offsets, {offsets_form(are_starts), gather_a, gather_b, optional_type(type)});
}

Tensor grouped_reduce(Graph& graph, Name name, Tensor x, Tensor offsets, bool are_starts,
                      OptionalTensor gather, OptionalTensor weights, bool over_columns,
                      OptionalName type) {
  return graph.grouped_reduce(
      named(name, Reduction::kProductOfNonzeros, graph::name_of), x, offsets,
      {offsets_form(are_starts), gather, weights, over_columns, optional_type(type)});
}

nb::tuple route_top_k(Graph& graph, Tensor logits, std::int64_t k) {
  const Routing routing = graph.route_top_k(logits, k);
  return nb::make_tuple(routing.experts, routing.scores);
}

nb::tuple sort_by_expert(Graph& graph, Tensor experts, std::int64_t count, OptionalTensor scores) {
  const SortedChoices sorted = graph.sort_by_expert(experts, count, scores);
  return nb::make_tuple(sorted.offsets, sorted.tokens, sorted.rows, sorted.scores);
}

Tensor combine_rows(Graph& graph, Tensor x, Tensor rows, OptionalTensor scores, OptionalName type) {
  return graph.combine_rows(x, rows, {scores, optional_type(type)});
}

nb::tuple norm(Graph& graph, Tensor x, std::vector<int> axes, bool subtract_mean,
               OptionalTensor scale, OptionalTensor bias, Scalar epsilon, OptionalName type,
               const std::optional<std::tuple<Tensor, Tensor, Scalar>>& running,
               const std::optional<std::pair<OptionalTensor, Tensor>>& statistics) {
  NormOptions options = {std::move(axes), subtract_mean, scale, bias, epsilon, optional_type(type)};
  if (running) options.running = {get<0>(*running), get<1>(*running), get<2>(*running)};
  if (statistics) options.statistics = {statistics->first, statistics->second};
  const auto [output, own, running_mean, running_variance] = graph.norm(x, options);
  return nb::make_tuple(output, own ? own->mean : std::nullopt,
                        own ? OptionalTensor(own->inv_std) : std::nullopt, running_mean,
                        running_variance);
}

nb::tuple norm_backward(Graph& graph, Tensor grad_output, Tensor x, std::vector<int> axes,
                        OptionalTensor mean, Tensor inv_std, OptionalTensor scale,
                        std::optional<Dims> bias_dims) {
  const NormGradients gradients = graph.norm_backward({grad_output, x, {mean, inv_std}, scale},
                                                      {std::move(axes), std::move(bias_dims)});
  return nb::make_tuple(gradients.x, gradients.scale, gradients.bias);
}

ScaleBlock block_of(const std::pair<std::int64_t, std::int64_t>& block) {
  return {block.first, block.second};
}

ScaleLayout layout_of(bool is_swizzled) {
  return is_swizzled ? ScaleLayout::kSwizzled : ScaleLayout::kStrided;
}

nb::tuple quantize(Graph& graph, Tensor x, Name type, Name scale_type,
                   std::pair<std::int64_t, std::int64_t> block, bool is_swizzled,
                   std::optional<int> rule, float amax_floor, OptionalTensor global_scale,
                   bool computes_global_scale, std::optional<std::uint16_t> hadamard_signs) {
  const QuantizeResult result = graph.quantize(
      x, {type_named(type), type_named(scale_type), block_of(block), layout_of(is_swizzled),
          rule ? std::optional(static_cast<ScaleRule>(*rule)) : std::nullopt, amax_floor,
          global_scale, computes_global_scale, hadamard_signs});
  return nb::make_tuple(result.values, result.scales, result.global_scale);
}

Tensor dequantize(Graph& graph, Tensor values, Tensor scales,
                  std::pair<std::int64_t, std::int64_t> block, bool is_swizzled,
                  OptionalTensor global_scale, Name type) {
  return graph.dequantize(
      values, scales, {block_of(block), layout_of(is_swizzled), global_scale, type_named(type)});
}

nb::tuple describe(Graph& graph, Tensor tensor) {
  graph.validate();
  const TensorSpec& spec = graph.spec(tensor);
  return nb::make_tuple(name_of(spec.type), spec.dims, spec.strides);
}

nb::list candidates(Graph& graph, int gpu) {
  nb::list all;
  for (const PlanOptions& options : graph.candidates(device_of(gpu))) {
    all.append(nb::make_tuple(options.engine, options.knobs));
  }
  return all;
}

void execute(const Plan& plan, const std::vector<std::pair<Tensor, std::uintptr_t>>& addresses,
             std::uintptr_t workspace, std::uintptr_t stream) {
  std::vector<Binding> bindings;
  bindings.reserve(addresses.size());
  for (const auto& [tensor, address] : addresses) {
    bindings.push_back({tensor, reinterpret_cast<void*>(address)});
  }
  plan.execute(bindings, {reinterpret_cast<void*>(workspace), plan.workspace_bytes()},
               reinterpret_cast<void*>(stream));
}

}  // namespace

void bind_graph(nb::module_& module) {
  using WithoutGil = nb::call_guard<nb::gil_scoped_release>;
  const nb::class_<Tensor> tensor(module, "GraphTensor");
  const auto any = nb::arg().none();
  nb::class_<Plan>(module, "Plan")
      .def("workspace_bytes", &Plan::workspace_bytes)
      .def("engines", &Plan::engines)
      .def("explain", &Plan::explain)
      .def("execute", &execute, WithoutGil());
  nb::class_<Graph>(module, "Graph")
      .def(nb::init<>())
      .def("input",
           [](Graph& graph, Name type, Dims dims, Dims strides, std::string name) {
             return graph.input(
                 {type_named(type), std::move(dims), std::move(strides), {}, std::move(name)});
           })
      .def("constant", [](Graph& graph, double value,
                          Name type) { return graph.constant(value, type_named(type)); })
      .def("host_scalar",
           [](Graph& graph, Name type) { return graph.host_scalar(type_named(type)); })
      .def("pointwise", &pointwise, nb::arg(), nb::arg(), nb::arg().none(), nb::arg())
      .def("index", [](Graph& graph, Tensor like, int axis,
                       Name type) { return graph.index(like, axis, type_named(type)); })
      .def("reduce", &reduce, nb::arg(), nb::arg(), nb::arg(), nb::arg().none())
      .def(
          "matmul",
          [](Graph& graph, Tensor a, Tensor b, OptionalName type, bool allow_tf32) {
            return graph.matmul(a, b, {optional_type(type), allow_tf32});
          },
          any, any, any, nb::arg("allow_tf32") = false)
      .def("conv", &conv, any, any, any, any, any, any, any, any)
      .def("grouped_matmul", &grouped_matmul, any, any, any, any, any, any, any, any, any, any)
      .def("grouped_weight_gradient", &weight_gradient, any, any, any, any, any, any, any)
      .def("quantize", &quantize, any, any, any, any, any, any, any, any, any, any)
      .def("dequantize", &dequantize, any, any, any, any, any, any)
      .def("grouped_reduce", &grouped_reduce, any, any, any, any, any, any, any, any)
      .def("route_top_k", &route_top_k)
      .def("sort_by_expert", &sort_by_expert, any, any, any)
      .def("combine_rows", &combine_rows, any, any, any, any)
      .def("reshape", &Graph::reshape)
      .def("slice", &slice)
      .def("transpose", &Graph::transpose)
      .def("concatenate", &Graph::concatenate)
      .def("norm", &norm, any, any, any, any, any, any, any, any, any)
      .def("norm_backward", &norm_backward, any, any, any, any, any, any, any)
      .def("output", [](Graph& graph, Tensor result,
                        Dims strides) { graph.output(result, {std::move(strides)}); })
      .def("describe", &describe)
      .def("candidates", &candidates)
      .def(
          "build",
          [](Graph& graph, int gpu, std::string engine, Knobs knobs) {
            return graph.build({device_of(gpu), std::move(engine), std::move(knobs)});
          },
          WithoutGil());
}

}  // namespace treadle::python
