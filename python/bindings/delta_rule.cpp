// The delta rule, as `treadle._core` offers it.
#include "delta_rule.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include "arguments.h"
#include "call.h"
#include "support/text.h"

namespace treadle::python {
namespace {

using support::refuse;

/// The inputs come first, in the order of `Arrays` in _delta_rule.py. The gradient of the input
/// with role r has role kGradients + r.
enum DeltaRole {
  kQ,
  kK,
  kV,
  kBeta,
  kDecay,
  kWrite,
  kInitialState,
  kALog,
  kDtBias,
  kOffsets,
  kStateSlots,
  kOut,
  kFinalState,
  kGradOut,
  kGradFinalState,
  kGradients,
  kDeltaRoleCount = kGradients + kOffsets,
};
constexpr std::array<const char*, kDeltaRoleCount> kDeltaNames = {"q",
                                                                  "k",
                                                                  "v",
                                                                  "beta",
                                                                  "decay",
                                                                  "write",
                                                                  "initial_state",
                                                                  "a_log",
                                                                  "dt_bias",
                                                                  "offsets",
                                                                  "state_slots",
                                                                  "out",
                                                                  "final_state",
                                                                  "grad_out",
                                                                  "grad_final_state",
                                                                  "grad_q",
                                                                  "grad_k",
                                                                  "grad_v",
                                                                  "grad_beta",
                                                                  "grad_decay",
                                                                  "grad_write",
                                                                  "grad_initial_state",
                                                                  "grad_a_log",
                                                                  "grad_dt_bias"};

std::optional<float> to_optional_float(nb::handle value, const char* name) {
  const std::optional<double> number = to_optional_number(value, name);
  return number ? std::optional(static_cast<float>(*number)) : std::nullopt;
}

/// `given` is `Options` of _delta_rule.py. Tensors are left unset.
DeltaRuleOptions options_from(const nb::tuple& given) {
  DeltaRuleOptions options;
  options.scale = to_optional_float(given[0], "scale");
  const std::int64_t updates = to_optional_integer(given[1], "updates_per_token").value_or(0);
  if (updates < 1 || updates >= 1 << 30) {
    refuse_value("updates_per_token", given[1], "an integer from 1 to 2^30 - 1");
  }
  options.updates_per_token = static_cast<int>(updates);
  options.normalize_qk = to_bool(given[2], "normalize_qk");
  const std::size_t form = to_choice(given[3], "decay_activation", {"none", "softplus", "sigmoid"});
  const std::optional<float> bound = to_optional_float(given[4], "lower_bound");
  if (bound.has_value() != (form == 2)) {
    refuse_value("lower_bound", given[4], "given exactly if decay_activation is 'sigmoid'");
  }
  if (form != 0) options.decay_activation = DecayActivation{.lower_bound = bound};
  options.beta_activation = static_cast<BetaActivation>(
      to_choice(given[5], "beta_activation", {"none", "sigmoid", "doubled_sigmoid"}));
  options.transposed_states = to_bool(given[6], "transposed_states");
  options.batch_invariant = to_bool(given[7], "batch_invariant");
  return options;
}

/// The arrays of one call, by role, and their tensors while it is described.
class DeltaCall {
 public:
  DeltaCall(const nb::tuple& inputs, const nb::tuple& options, bool update_state, nb::handle stream)
      : call_(inputs[0], "q", stream), options_(options_from(options)) {
    options_.update_state = update_state;
    keep_input(kQ, call_.first());
    for (int role = kK; role <= kStateSlots; ++role) {
      const nb::handle object = inputs[role];
      if (role <= kBeta && object.is_none()) refuse_value(kDeltaNames[role], object, "an array");
      if (role != kInitialState || !update_state) read(role, object);
    }
    for (const int role : {kQ, kV}) {
      if ((*this)[role].rank() == 4) continue;
      refuse(kDeltaNames[role], " has shape ", (*this)[role].dims.text(),
             ", but must be (batch, tokens, heads, size)");
    }
    if (!options_.decay_activation && (has(kALog) || has(kDtBias))) {
      refuse("a_log or dt_bias is given, but decay_activation is 'none', which takes neither");
    }
  }

  [[nodiscard]] bool has(int role) const { return arrays_[role] != nullptr; }
  [[nodiscard]] const Array& operator[](int role) const { return *arrays_[role]; }

  void read(int role, nb::handle object) {
    if (!object.is_none()) keep_input(role, call_.read(object, kDeltaNames[role]));
  }

  void read_updated_state(nb::handle object) {
    if (object.is_none()) return;
    Array state = call_.read(object, kDeltaNames[kInitialState]);
    if (!state.writable) refuse("initial_state is read-only, but update_state writes it");
    if (const auto obstacle = layout_obstacle(state, Access::kElements)) {
      refuse("initial_state ", *obstacle, " for update_state");
    }
    keep(kInitialState, std::move(state));
  }

  /// `given` is an array, or None to have one allocated.
  void prepare(int role, nb::handle given, DataType type, const Shape& dims) {
    keep(role, call_.result(given, {kDeltaNames[role], type, dims, row_major_strides(dims),
                                    Access::kElements}));
  }

  [[nodiscard]] Shape output_dims() const {
    Shape dims = (*this)[kV].dims;
    dims[1] = (*this)[kQ].dims[1];
    return dims;
  }

  [[nodiscard]] Shape state_dims() const {
    const Shape& v = (*this)[kV].dims;
    const std::int64_t count =
        has(kOffsets) ? std::max<std::int64_t>((*this)[kOffsets].dims.product() - 1, 0) : v[0];
    Shape dims = {count, v[2], (*this)[kQ].dims[3], v[3]};
    if (options_.transposed_states) std::swap(dims[2], dims[3]);
    return dims;
  }

  std::optional<Tensor> input(Graph& graph, int role) {
    if (!has(role)) return std::nullopt;
    return tensors_[role] = graph.input((*this)[role].spec());
  }

  void output(Graph& graph, int role, std::optional<Tensor> result) {
    if (!has(role)) return;
    graph.output(tensors_[role] = *result, {(*this)[role].strides.vector()});
  }

  /// Calls `describe(graph, inputs, options)` unless the plan is cached.
  template <class DescribeGraph>
  void run(const char* operation, nb::handle engine, const DescribeGraph& describe) {
    PlanKey key(operation, arrays_);
    const auto& activation = options_.decay_activation;
    key.add(options_.scale, options_.updates_per_token, options_.normalize_qk,
            activation.has_value(), activation ? activation->lower_bound : std::nullopt,
            options_.beta_activation, options_.transposed_states, options_.batch_invariant,
            options_.update_state);
    call_.run(operation, std::move(key), arrays_, engine, [&](Graph& graph) {
      const DeltaRuleInputs inputs = {*input(graph, kQ),           *input(graph, kK),
                                      *input(graph, kV),           *input(graph, kBeta),
                                      input(graph, kDecay),        input(graph, kWrite),
                                      input(graph, kInitialState), input(graph, kOffsets)};
      DeltaRuleOptions options = options_;
      options.state_slots = input(graph, kStateSlots);
      if (options.decay_activation) {
        options.decay_activation->a_log = input(graph, kALog);
        options.decay_activation->dt_bias = input(graph, kDtBias);
      }
      describe(graph, inputs, options);
      return std::vector(tensors_.begin(), tensors_.end());
    });
  }

  [[nodiscard]] nb::object finish(int role, nb::handle given) const {
    return has(role) ? call_.finish((*this)[role], given) : nb::none();
  }

 private:
  void keep(int role, Array array) { arrays_[role] = &kept_[role].emplace(std::move(array)); }

  /// A copy costs far less than losing the chunked kernels, which load aligned rows.
  void keep_input(int role, Array array) {
    const bool is_state = role == kInitialState || role == kGradFinalState;
    const bool has_rows = array.rank() == 4 && array.device.kind == Device::Kind::kCuda;
    call_.make_readable(array, has_rows && !is_state ? Access::kRows : Access::kElements);
    if (has_rows && reinterpret_cast<std::uintptr_t>(array.data) % 16 != 0) {
      call_.copy(array, "is not aligned to 16 bytes");
    }
    keep(role, std::move(array));
  }

  Call call_;
  DeltaRuleOptions options_;
  std::array<std::optional<Array>, kDeltaRoleCount> kept_;
  std::array<const Array*, kDeltaRoleCount> arrays_ = {};
  std::array<Tensor, kDeltaRoleCount> tensors_;
};

/// Each result is an array to write, None to have one allocated, or False if it is not wanted.
nb::object delta_rule(const nb::tuple& inputs, const nb::tuple& options, nb::handle update_state,
                      nb::handle out, nb::handle final_state, nb::handle engine,
                      nb::handle stream) {
  const bool updates = to_bool(update_state, "update_state");
  DeltaCall call(inputs, options, updates, stream);
  const nb::handle state = inputs[int{kInitialState}];
  if (out.ptr() != Py_False) call.prepare(kOut, out, call[kV].type, call.output_dims());
  if (updates) {
    call.read_updated_state(state);
  } else if (final_state.ptr() != Py_False) {
    call.prepare(kFinalState, final_state, DataType::kFloat32, call.state_dims());
  }
  call.run("delta_rule", engine, [&](Graph& graph, const auto& tensors, const auto& settings) {
    const DeltaRuleResult result = graph.delta_rule(tensors, settings);
    call.output(graph, kOut, result.output);
    call.output(graph, kFinalState, result.final_state);
  });
  return nb::make_tuple(call.finish(kOut, out), updates ? call.finish(kInitialState, state)
                                                        : call.finish(kFinalState, final_state));
}

/// `gradients` has an array for each differentiable input, or None where that is not wanted.
void delta_rule_backward(const nb::tuple& inputs, const nb::tuple& options, nb::handle grad_out,
                         nb::handle grad_final_state, const nb::tuple& gradients,
                         nb::handle engine) {
  DeltaCall call(inputs, options, false, nb::none());
  if (grad_out.is_none()) refuse_value("grad_out", grad_out, "an array");
  call.read(kGradOut, grad_out);
  call.read(kGradFinalState, grad_final_state);
  for (int role = kQ; role < kOffsets; ++role) {
    if (gradients[role].is_none()) continue;
    if (!call.has(role)) refuse(kDeltaNames[kGradients + role], " is given without its input");
    call.prepare(kGradients + role, gradients[role], call[role].type, call[role].dims);
  }
  const auto describe = [&](Graph& graph, const auto& tensors, const auto& settings) {
    const DeltaRuleGradients all = graph.delta_rule_backward(
        tensors, {*call.input(graph, kGradOut), call.input(graph, kGradFinalState)}, settings);
    const std::array<std::optional<Tensor>, kOffsets> results = {
        all.q,     all.k,      all.v, all.beta, all.decay, all.write, all.initial_state,
        all.a_log, all.dt_bias};
    for (int role = kQ; role < kOffsets; ++role)
      call.output(graph, kGradients + role, results[role]);
  };
  call.run("delta_rule_backward", engine, describe);
  for (int role = kQ; role < kOffsets; ++role) {
    static_cast<void>(call.finish(kGradients + role, gradients[role]));
  }
}

}  // namespace

void bind_delta_rule(nb::module_& module) {
  const auto any = nb::arg().none();
  module.def("delta_rule", &delta_rule, any, any, any, any, any, any, any);
  module.def("delta_rule_backward", &delta_rule_backward, any, any, any, any, any, any);
}

}  // namespace treadle::python
