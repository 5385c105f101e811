// LayerNorm and RMSNorm over the last dim, as `treadle._core` offers them.
#include "norm.h"

#include <array>
#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include "arguments.h"
#include "call.h"
#include "graph/operands.h"
#include "support/text.h"

namespace treadle::python {
namespace {

using support::refuse;

constexpr std::uintptr_t kGpuAlignment = 16;

/// `total` is x plus the residual. The backward pass takes that as its x.
enum NormRole {
  kX,
  kWeight,
  kBias,
  kResidual,
  kOut,
  kTotal,
  kMean,
  kInvStd,
  kGradOut,
  kGradTotal,
  kGradX,
  kGradWeight,
  kGradBias,
  kNormRoleCount,
};
constexpr std::array<const char*, kNormRoleCount> kNormNames = {
    "x",       "weight",   "bias",       "residual", "out",         "total",    "mean",
    "inv_std", "grad_out", "grad_total", "grad_x",   "grad_weight", "grad_bias"};

/// The arrays of one call, by role, and their tensors while it is described.
class NormCall {
 public:
  NormCall(nb::handle x, nb::handle stream) : call_(x, "x", stream) {
    if (call_.first().rank() == 0) refuse("x has no dims, but must have at least one");
    keep_input(kX, call_.first());
  }

  [[nodiscard]] bool has(NormRole role) const { return arrays_[role] != nullptr; }
  [[nodiscard]] const Array& operator[](NormRole role) const { return *arrays_[role]; }

  void read(NormRole role, nb::handle object) {
    if (!object.is_none()) keep_input(role, call_.read(object, kNormNames[role]));
  }

  void read_like_x(NormRole role, nb::handle object) {
    read(role, object);
    if (has(role)) check_type_and_dims((*this)[role], (*this)[role].type, (*this)[kX].dims);
  }

  /// Allocates the result unless it is given.
  void prepare(NormRole role, nb::handle given, DataType type, const Shape& dims) {
    keep(role, call_.result(given, {kNormNames[role], type, dims, row_major_strides(dims),
                                    Access::kElements}));
  }

  /// For a result that is computed only if the caller gives its memory.
  void accept(NormRole role, nb::handle given) {
    if (!given.is_none()) keep(role, call_.read(given, kNormNames[role]));
  }

  std::optional<Tensor> input(Graph& graph, NormRole role) {
    if (!has(role)) return std::nullopt;
    const TensorSpec spec = (*this)[role].spec();
    // A pointwise sum would take integers too.
    graph::require_float({{spec.name, {}}, -1, spec});
    return tensors_[role] = graph.input(spec);
  }

  void output(Graph& graph, NormRole role, std::optional<Tensor> result) {
    if (!has(role)) return;
    if (!result) refuse(kNormNames[role], " is given, but this call has no such result");
    graph.output(tensors_[role] = *result, {(*this)[role].strides.vector(), {}, kNormNames[role]});
    graph.validate();
    const std::vector<std::int64_t>& dims = graph.spec(*result).dims;
    check_type_and_dims((*this)[role], graph.spec(*result).type,
                        {dims.data(), static_cast<int>(dims.size())});
  }

  template <class DescribeGraph>
  void run(const char* operation, double epsilon, const DescribeGraph& describe) {
    PlanKey key(operation, arrays_);
    key.add(epsilon);
    call_.run(operation, std::move(key), arrays_, nb::none(), [&](Graph& graph) {
      describe(graph);
      return std::vector(tensors_.begin(), tensors_.end());
    });
  }

  [[nodiscard]] nb::object finish(NormRole role, nb::handle given) const {
    return has(role) ? call_.finish((*this)[role], given) : nb::none();
  }

 private:
  void keep(NormRole role, Array array) { arrays_[role] = &kept_[role].emplace(std::move(array)); }

  void keep_input(NormRole role, Array array) {
    call_.make_readable(array, Access::kElements);
    if (array.device.kind == Device::Kind::kCuda &&
        reinterpret_cast<std::uintptr_t>(array.data) % kGpuAlignment != 0) {
      call_.copy(array, "is not aligned to 16 bytes");
    }
    keep(role, std::move(array));
  }

  Call call_;
  std::array<std::optional<Array>, kNormRoleCount> kept_;
  std::array<const Array*, kNormRoleCount> arrays_ = {};
  std::array<Tensor, kNormRoleCount> tensors_;
};

/// `results` has `out`, `total`, `mean` and `inv_std`, each an array or None.
nb::object norm(nb::handle x, nb::handle weight, nb::handle bias, nb::handle residual,
                nb::handle eps, bool subtract_mean, const nb::tuple& results, nb::handle stream) {
  const std::optional<double> epsilon = to_optional_number(eps, "eps");
  if (!epsilon || !(*epsilon >= 0)) refuse_value("eps", eps, "a number that is not negative");
  NormCall call(x, stream);
  call.read(kWeight, weight);
  call.read(kBias, bias);
  call.read_like_x(kResidual, residual);
  call.prepare(kOut, results[0], call[kX].type, call[kX].dims);
  if (call.has(kResidual)) call.prepare(kTotal, results[1], call[kResidual].type, call[kX].dims);
  call.accept(kMean, results[2]);
  call.accept(kInvStd, results[3]);

  call.run(subtract_mean ? "layer_norm" : "rms_norm", *epsilon, [&](Graph& graph) {
    Tensor total = *call.input(graph, kX);
    if (const auto addend = call.input(graph, kResidual)) {
      total = graph.pointwise(Pointwise::kAdd, {total, *addend}, {call[kResidual].type});
      call.output(graph, kTotal, total);
    }
    const NormResult result = graph.norm(total, {.subtract_mean = subtract_mean,
                                                 .scale = call.input(graph, kWeight),
                                                 .bias = call.input(graph, kBias),
                                                 .epsilon = *epsilon,
                                                 .type = call[kX].type});
    call.output(graph, kOut, result.output);
    call.output(graph, kMean, result.statistics->mean);
    call.output(graph, kInvStd, result.statistics->inv_std);
  });
  return nb::make_tuple(call.finish(kOut, results[0]), call.finish(kTotal, results[1]));
}

/// `results` has `grad_x`, `grad_weight` and `grad_bias`, each an array, or None if it is not
/// wanted.
void norm_backward(nb::handle x, nb::handle weight, nb::handle mean, nb::handle inv_std,
                   nb::handle grad_out, nb::handle grad_total, const nb::tuple& results) {
  NormCall call(x, nb::none());
  call.read(kWeight, weight);
  call.read(kMean, mean);
  call.read(kInvStd, inv_std);
  call.read(kGradOut, grad_out);
  call.read_like_x(kGradTotal, grad_total);
  for (int role = kGradX; role <= kGradBias; ++role) {
    call.accept(static_cast<NormRole>(role), results[role - kGradX]);
  }
  if (!call.has(kGradOut) || !call.has(kInvStd)) refuse("grad_out and inv_std must be given");

  call.run(call.has(kMean) ? "layer_norm_backward" : "rms_norm_backward", 0, [&](Graph& graph) {
    const bool adds = call.has(kGradTotal) && call.has(kGradX);
    NormBackwardOptions options;
    if (adds) options.x_type = call[kInvStd].type;
    if (call.has(kGradBias)) {
      options.bias_dims = call[kGradBias].dims.vector();
      options.bias_type = call[kGradBias].type;
    }
    NormGradients gradients =
        graph.norm_backward({*call.input(graph, kGradOut),
                             *call.input(graph, kX),
                             {call.input(graph, kMean), *call.input(graph, kInvStd)},
                             call.input(graph, kWeight)},
                            options);
    if (const auto addend = call.input(graph, kGradTotal); adds) {
      gradients.x = graph.pointwise(Pointwise::kAdd, {gradients.x, *addend}, {call[kX].type});
    }
    call.output(graph, kGradX, gradients.x);
    call.output(graph, kGradWeight, gradients.scale);
    call.output(graph, kGradBias, gradients.bias);
  });
}

}  // namespace

void bind_norm(nb::module_& module) {
  const auto any = nb::arg().none();
  module.def("norm", &norm, any, any, any, any, any, any, any, any);
  module.def("norm_backward", &norm_backward, any, any, any, any, any, any, any);
}

}  // namespace treadle::python
