// The causal convolutions, as `treadle._core` offers them.
#include "causal_conv.h"

#include <array>
#include <optional>
#include <utility>
#include <vector>

#include "arguments.h"
#include "call.h"
#include "graph/causal_conv_node.h"
#include "support/text.h"
#include "torch.h"

namespace treadle::python {
namespace {

using support::refuse;

class ConvCall {
  using enum graph::CausalConv::Role;
  using Role = graph::CausalConv::Role;
  using Form = graph::CausalConv::Form;

 public:
  /// `arrays` has the fields of `treadle._causal_conv.Arrays`, which are the roles.
  ConvCall(nb::handle form, const nb::tuple& arrays, bool silu, nb::handle state_length,
           nb::handle stream)
      : call_(arrays[0], "x", stream),
        given_(arrays),
        form_(static_cast<Form>(to_choice(form, "form", {"direct", "update", "b2b", "fft"}))),
        silu_(silu),
        state_length_(to_optional_integer(state_length, "state_length")) {
    if (arrays.size() != kRoleCount) refuse("arrays needs one entry for each role");
    call_.make_readable(call_.first(), Access::kElements);
    arrays_[kX] = &call_.first();
    for (int role = kWeight; role < kRoleCount; ++role) {
      const nb::handle object = arrays[role];
      if (object.is_none() && !is_required(role)) continue;
      if (role >= kOutput || is_updated(role)) {
        keep(role, read_written(object, name(role)));
      } else {
        keep(role, call_.read_elements(object, name(role)));
      }
    }
  }

  /// A forward pass makes the results that are not given, and returns (out, final_state). A
  /// backward pass computes those that are.
  nb::object run(bool wants_final_state) {
    const bool backward = has(kOutputGradient);
    if (!backward) allocate(wants_final_state);
    constexpr std::array<std::array<const char*, 2>, 4> kOperations = {
        {{"causal_conv1d", "causal_conv1d_backward"},
         {"causal_conv1d_update", "causal_conv1d_update"},
         {"b2b_causal_conv1d", "b2b_causal_conv1d_backward"},
         {"fft_causal_conv1d", "fft_causal_conv1d_backward"}}};
    const char* operation = kOperations[static_cast<int>(form_)][backward ? 1 : 0];
    PlanKey key(operation, arrays_);
    key.add(silu_, state_length_);
    call_.run(operation, std::move(key), arrays_, nb::none(),
              [this](Graph& graph) { return describe(graph); });
    if (is_updated(kState) && framework_of(given(kState)).is_torch) {
      torch::mark_written(given(kState));
    }
    const auto finish = [this](Role role) {
      return has(role) ? call_.finish(*arrays_[role], given(role)) : nb::none();
    };
    return nb::make_tuple(finish(kOutput), finish(kFinalState));
  }

 private:
  [[nodiscard]] const char* name(int role) const {
    // clang-format off
    constexpr std::array<const char*, kRoleCount> kNames = {
        "x", "weight", "bias", "mixer", "initial_state", "sequence_ids", "offsets", "slots",
        "grad_out", "grad_final_state", "out", "final_state", "grad_x", "grad_weight", "grad_bias",
        "grad_mixer", "grad_initial_state"};
    // clang-format on
    if (form_ == Form::kBackToBack && role <= kBias) return role == kBias ? "skip" : "projection";
    return is_updated(role) ? "state" : kNames[role];
  }

  [[nodiscard]] nb::handle given(int role) const { return given_[role]; }
  [[nodiscard]] bool has(int role) const { return arrays_[role] != nullptr; }
  [[nodiscard]] bool is_updated(int role) const { return form_ == Form::kUpdate && role == kState; }
  [[nodiscard]] bool is_required(int role) const {
    return role == kWeight || is_updated(role) || (form_ == Form::kBackToBack && role <= kMixer);
  }
  void keep(int role, Array&& array) { arrays_[role] = &kept_[role].emplace(std::move(array)); }

  [[nodiscard]] Array read_written(nb::handle object, const char* name) const {
    Array array = call_.read(object, name);
    if (!array.writable) refuse(name, " is read-only, but is written in place");
    if (const auto obstacle = layout_obstacle(array, Access::kElements)) {
      refuse(name, ' ', *obstacle, ". It is written in place; allocate it contiguous");
    }
    return array;
  }

  /// Wrong inputs get a result of some shape, and then their error from `Graph::validate`.
  void allocate(bool wants_final_state) {
    const Array& x = *arrays_[kX];
    const auto make = [this](Role role, DataType type, const Shape& dims, const Shape& strides) {
      if (has(role)) return;
      keep(role, call_.result(nb::none(), {name(role), type, dims, strides, Access::kElements}));
    };
    Shape dims = x.dims;
    Shape strides = row_major_strides(dims);
    if (x.rank() == 3) {
      if (form_ == Form::kBackToBack) dims[1] /= 3;
      const bool channels_last = x.strides[1] > 0 && x.strides[1] < x.strides[2] && dims[2] > 1;
      strides = channels_last ? Shape{dims[1] * dims[2], 1, dims[1]} : row_major_strides(dims);
    }
    make(kOutput, x.type, dims, strides);
    if (!wants_final_state) return;
    if (has(kIds)) refuse("a final state is wanted with sequence_ids; use offsets to have states");
    const Array& model = has(kState) ? *arrays_[kState] : x;
    Shape state = model.dims;
    if (!has(kState)) {
      const std::int64_t count = has(kOffsets) ? arrays_[kOffsets]->dims[0] - 1 : dims[0];
      const std::int64_t length = state_length_.value_or(arrays_[kWeight]->dims[1] - 1);
      state = {std::max<std::int64_t>(count, 0), dims[1], std::max<std::int64_t>(length, 0)};
    }
    make(kFinalState, model.type, state, row_major_strides(state));
  }

  using Tensors = std::array<std::optional<Tensor>, kRoleCount>;

  void add_operation(Graph& graph, Tensors& all) const {
    const Tensor x = all[kX].value();
    const Tensor weight = all[kWeight].value();
    const std::optional<Tensor> dy = all[kOutputGradient];
    const auto note = [&all](const CausalConvGradients& gradients) {
      all[kXGradient] = gradients.x;
      all[kWeightGradient] = gradients.weight;
      all[kBiasGradient] = gradients.bias;
      all[kStateGradient] = gradients.initial_state;
    };
    if (form_ == Form::kUpdate) {
      all[kOutput] = graph.causal_conv1d_update(x, all[kState].value(), weight,
                                                {all[kBias], silu_, all[kSlots]});
    } else if (form_ == Form::kFft) {
      if (dy) return note(graph.fft_causal_conv1d_backward(x, weight, *dy));
      all[kOutput] = graph.fft_causal_conv1d(x, weight);
    } else if (form_ == Form::kBackToBack) {
      const B2bConvTensors inputs = {x, weight, all[kMixer].value(), all[kBias].value()};
      if (dy) {
        const B2bConvTensors gradients = graph.b2b_causal_conv1d_backward(inputs, *dy);
        all[kMixerGradient] = gradients.mixer;
        return note({gradients.x, gradients.projection, gradients.skip});
      }
      all[kOutput] = graph.b2b_causal_conv1d(inputs);
    } else {
      const CausalConvOptions options = {all[kBias],    silu_,       all[kIds],
                                         all[kOffsets], all[kState], state_length_};
      if (dy) {
        return note(
            graph.causal_conv1d_backward({x, weight, *dy, all[kFinalStateGradient]}, options));
      }
      const CausalConvResult result = graph.causal_conv1d(x, weight, options);
      all[kOutput] = result.output;
      all[kFinalState] = result.final_state;
    }
  }

  std::vector<Tensor> describe(Graph& graph) const {
    Tensors all;
    for (int role = 0; role < kOutput; ++role) {
      if (has(role)) all[role] = graph.input(arrays_[role]->spec());
    }
    add_operation(graph, all);
    graph.validate();
    std::vector<Tensor> tensors(kRoleCount);
    for (int role = 0; role < kRoleCount; ++role) {
      if (!has(role)) continue;
      if (!all[role]) refuse(name(role), " is given, but this call has no such result");
      tensors[role] = all[role].value();
      if (role < kOutput) continue;
      const TensorSpec& spec = graph.spec(tensors[role]);
      check_type_and_dims(*arrays_[role], spec.type,
                          {spec.dims.data(), static_cast<int>(spec.dims.size())});
      graph.output(tensors[role], {arrays_[role]->strides.vector(), {}, name(role)});
    }
    return tensors;
  }

  Call call_;
  const nb::tuple& given_;
  Form form_;
  bool silu_;
  std::optional<std::int64_t> state_length_;
  std::array<std::optional<Array>, kRoleCount> kept_;
  std::array<const Array*, kRoleCount> arrays_ = {};
};

nb::object causal_conv(nb::handle form, const nb::tuple& arrays, bool silu, nb::handle state_length,
                       bool wants_final_state, nb::handle stream) {
  return ConvCall(form, arrays, silu, state_length, stream).run(wants_final_state);
}

}  // namespace

void bind_causal_conv(nb::module_& module) {
  const auto any = nb::arg().none();
  module.def("causal_conv", &causal_conv, any, any, any, any, any, any);
}

}  // namespace treadle::python
