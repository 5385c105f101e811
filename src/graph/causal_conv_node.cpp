#include "graph/causal_conv_node.h"

#include <algorithm>
#include <utility>

#include "graph/results.h"
#include "support/text.h"

namespace treadle::graph {
namespace {

using enum CausalConv::Role;
using Form = CausalConv::Form;
using Role = CausalConv::Role;
using Dims = std::vector<std::int64_t>;
using support::refuse;

std::string_view role_name(Form form, int role) {
  // clang-format off
  constexpr std::array<std::string_view, Role::kRoleCount> kNames = {
      "x", "weight", "bias", "mixer", "initial_state", "sequence_ids", "offsets", "slots",
      "output_gradient", "final_state_gradient", "output", "final_state", "x's gradient",
      "weight's gradient", "bias's gradient", "mixer's gradient", "initial_state's gradient"};
  // clang-format on
  if (form == Form::kUpdate && role == kState) return "state";
  if (form == Form::kBackToBack && role == kWeight) return "projection";
  if (form == Form::kBackToBack && role == kBias) return "skip";
  return kNames[role];
}

/// Not `mark_as_read`, which would have a view with its channels innermost copied.
void mark_inputs(const CausalConvNode& node, TensorTable& table) {
  for (int role = 0; role < Role::kOutput; ++role) {
    if (const auto& tensor = node.tensors[role]) {
      table.check_handle(*tensor, role_name(node.form, role));
    }
  }
  for (const auto& tensor : node.tensors) {
    if (tensor) table[tensor->id].is_read = true;
  }
}

class Validator {
 public:
  Validator(const CausalConvNode& node, TensorTable& table) : node_(node), table_(table) {
    static_cast<CausalConv&>(problem_) = node;
  }

  CausalConvProblem run() {
    read_x();
    problem_.width = read_filter(kWeight, problem_[kX].dims[1]);
    if (has(kMixer)) problem_.mixer_width = read_filter(kMixer, problem_.channels);
    if (has(kBias)) require_dims(read_floats(kBias, 1, "(channels)"), {problem_.channels});
    read_sequences();
    read_states();
    if (has(kOutputGradient)) read_output_gradient();
    describe_results();
    return std::move(problem_);
  }

 private:
  [[nodiscard]] bool has(Role role) const { return node_.tensors[role].has_value(); }
  [[nodiscard]] bool is_update() const { return node_.form == Form::kUpdate; }

  Argument argument(Role role) {
    return argument_of(table_, node_.tensors[role].value(), role_name(node_.form, role));
  }

  static void require_dims(const Argument& given, const Dims& dims) {
    if (given.spec.dims != dims) {
      refuse(given.label, " has dims ", given.spec.dims, "; it needs ", dims);
    }
  }

  void keep(Role role, const Argument& floats) {
    Operand operand = dense_operand(floats);
    if (operand.dims.size() == 1 || (is_update() && (role == kX || role == kOutput))) {
      operand.dims.push_back(1);
      operand.strides.push_back(0);
    }
    pad_to_rank(operand, 3);
    problem_.operands[role] = std::move(operand);
  }

  Argument read_floats(Role role, std::size_t rank, const char* meaning) {
    const Argument given = argument(role);
    const Dims& dims = given.spec.dims;
    require_float(given);
    if (dims.size() != rank) refuse(given.label, " has dims ", dims, "; it needs ", meaning);
    if (std::ranges::max(dims) >= kDimLimit) {
      refuse(given.label, " has dims ", dims, "; each must be below 2^30");
    }
    keep(role, given);
    return given;
  }

  void read_x() {
    const Argument x = is_update() ? read_floats(kX, 2, "(rows, channels)")
                                   : read_floats(kX, 3, "(batch, channels, tokens)");
    const Dims& dims = problem_[kX].dims;
    if (has(kMixer) && dims[1] % 3 != 0) {
      refuse(x.label, " has dims ", dims, "; its channels must be a multiple of 3");
    }
    problem_.batch = problem_.sequences = dims[0];
    problem_.channels = has(kMixer) ? dims[1] / 3 : dims[1];
    problem_.tokens = dims[2];
  }

  std::int64_t read_filter(Role role, std::int64_t channels) {
    const Argument filter = read_floats(role, 2, "(channels, width)");
    const Dims& dims = filter.spec.dims;
    if (dims[0] != channels || dims[1] == 0) {
      refuse(filter.label, " has dims ", dims, "; it needs ", channels,
             " channels and a width of at least 1");
    }
    return dims[1];
  }

  void read_sequences() {
    if (has(kSlots)) {
      problem_.operands[kSlots] = index_vector(argument(kSlots), problem_.batch, "rows");
    }
    if (has(kIds)) {
      if (has(kOffsets) || has(kState) || has(kFinalStateGradient) || node_.state_length) {
        refuse("sequence_ids is given with offsets or a state; use offsets alone to have states");
      }
      require_dims(argument(kIds), {problem_.batch, problem_.tokens});
      problem_.operands[kIds] = index_operand(argument(kIds));
    }
    if (!has(kOffsets)) return;
    const Argument offsets = argument(kOffsets);
    const Dims& dims = offsets.spec.dims;
    if (dims.size() != 1 || dims[0] == 0 || dims[0] >= kDimLimit) {
      refuse(offsets.label, " has dims ", dims, "; it needs (sequences + 1), below 2^30");
    }
    if (problem_.batch != 1) {
      refuse("x has dims ", problem_[kX].dims, "; with offsets its batch must be 1");
    }
    problem_.operands[kOffsets] = index_operand(offsets);
    problem_.sequences = dims[0] - 1;
  }

  void read_states() {
    std::optional<std::int64_t> length = node_.state_length;
    for (const Role role : {kState, kFinalStateGradient}) {
      if (!has(role)) continue;
      const Argument state = read_floats(role, 3, "(sequences, channels, length)");
      const Dims& dims = state.spec.dims;
      if (!length) length = dims[2];
      const bool has_own_count = is_update() && (has(kSlots) || dims[0] > problem_.batch);
      require_dims(state,
                   {has_own_count ? dims[0] : problem_.sequences, problem_.channels, *length});
      if (is_update()) require_updatable(state);
    }
    problem_.state_length = length.value_or(problem_.width - 1);
    if (problem_.state_length < problem_.width - 1 || problem_.state_length >= kDimLimit) {
      refuse("the state's length is ", problem_.state_length, "; a filter of width ",
             problem_.width, " needs at least ", problem_.width - 1, ", and below 2^30");
    }
  }

  void require_updatable(const Argument& state) {
    if (table_[state.id].storage != Storage::kInput) {
      refuse(state.label, " is written in place, so it must be an input of the graph");
    }
    for (const Role role : {kX, kWeight, kBias}) {
      if (has(role) && problem_[role].id == state.id) {
        refuse(state.label, " is also given as ", role_name(node_.form, role));
      }
    }
    check_writable(state.label, state.spec);
  }

  void read_output_gradient() {
    const Argument gradient = read_floats(kOutputGradient, 3, "the output's");
    require_dims(gradient, {problem_.batch, problem_.channels, problem_.tokens});
    if (gradient.spec.type != problem_[kX].type) {
      refuse(gradient.label, " has type ", name_of(gradient.spec.type), "; it needs x's, ",
             name_of(problem_[kX].type));
    }
  }

  void describe(Role role, DataType type, Dims dims, bool like_x) {
    if (!has(role)) return;
    const Tensor tensor = *node_.tensors[role];
    const TensorRecord& record = table_[tensor.id];
    const std::string_view name = role_name(node_.form, role);
    if (record.layout.ragged) refuse(name, " is ragged; it must be a dense tensor");
    const Dims& strides = problem_[kX].strides;
    const bool channels_last =
        like_x && strides[1] > 0 && strides[1] < strides[2] && !record.is_read_by_rows;
    const Argument result =
        describe_result(table_, tensor, name, type, std::move(dims), record.layout,
                        channels_last ? std::array{0, 2, 1} : std::array{0, 1, 2});
    if (record.is_needed()) keep(role, result);
  }

  void describe_results() {
    Dims dims = {problem_.batch, problem_.channels};
    if (!is_update()) dims.push_back(problem_.tokens);
    describe(kOutput, problem_[kX].type, dims, true);
    describe(kFinalState, problem_[has(kState) ? kState : kX].type,
             {problem_.sequences, problem_.channels, problem_.state_length}, false);
    for (const Role role : {kX, kWeight, kBias, kMixer, kState}) {
      if (!has(role)) continue;
      const TensorSpec& spec = argument(role).spec;
      describe(static_cast<Role>(kXGradient + role), spec.type, spec.dims, role == kX);
    }
  }

  const CausalConvNode& node_;
  TensorTable& table_;
  CausalConvProblem problem_;
};

CausalConvNode node_of(Form form, Tensor x, Tensor weight, std::optional<Tensor> bias, bool silu) {
  return {{form, silu}, {}, {x, weight, bias}};
}

}  // namespace

CausalConvNode CausalConvNode::direct(Tensor x, Tensor weight, const CausalConvOptions& options) {
  CausalConvNode node = node_of(Form::kDirect, x, weight, options.bias, options.silu);
  node.state_length = options.state_length;
  node.tensors[kState] = options.initial_state;
  node.tensors[kIds] = options.sequence_ids;
  node.tensors[kOffsets] = options.offsets;
  return node;
}

CausalConvNode CausalConvNode::update(Tensor x, Tensor state, Tensor weight,
                                      const CausalConvUpdateOptions& options) {
  CausalConvNode node = node_of(Form::kUpdate, x, weight, options.bias, options.silu);
  node.tensors[kState] = state;
  node.tensors[kSlots] = options.slots;
  return node;
}

CausalConvNode CausalConvNode::back_to_back(const B2bConvTensors& inputs) {
  CausalConvNode node = node_of(Form::kBackToBack, inputs.x, inputs.projection, inputs.skip, false);
  node.tensors[kMixer] = inputs.mixer;
  return node;
}

CausalConvNode CausalConvNode::fft(Tensor x, Tensor weight) {
  return node_of(Form::kFft, x, weight, {}, false);
}

CausalConvResult CausalConvNode::add_forward(TensorTable& table) {
  mark_inputs(*this, table);
  const Tensor output = tensors[kOutput].emplace(add_result(table));
  if (form == Form::kDirect && !tensors[kIds]) tensors[kFinalState] = add_result(table);
  return {output, tensors[kFinalState]};
}

CausalConvGradients CausalConvNode::add_backward(TensorTable& table, Tensor output_gradient,
                                                 std::optional<Tensor> final_state_gradient) {
  tensors[kOutputGradient] = output_gradient;
  tensors[kFinalStateGradient] = final_state_gradient;
  mark_inputs(*this, table);
  for (int role = kX; role <= kState; ++role) {
    if (tensors[role]) tensors[kXGradient + role] = add_result(table);
  }
  return {tensors[kXGradient].value(), tensors[kWeightGradient].value(), tensors[kBiasGradient],
          tensors[kStateGradient]};
}

std::vector<Tensor> results_of(const CausalConvNode& node) {
  std::vector<Tensor> results;
  if (node.form == Form::kUpdate) results.push_back(node.tensors[kState].value());
  for (int role = kOutput; role < Role::kRoleCount; ++role) {
    if (const auto& tensor = node.tensors[role]) results.push_back(*tensor);
  }
  return results;
}

CausalConvProblem validate(const CausalConvNode& node, TensorTable& tensors) {
  return Validator(node, tensors).run();
}

std::vector<OperandUse> operands_of(const CausalConvProblem& problem) {
  std::vector<OperandUse> uses;
  for (int role = 0; role < Role::kRoleCount; ++role) {
    if (const auto& operand = problem.operands[role]) {
      uses.push_back({role_name(problem.form, role), &*operand});
    }
  }
  return uses;
}

std::vector<const Operand*> updated_by(const CausalConvProblem& problem) {
  if (problem.form != Form::kUpdate) return {};
  return {&problem[kState]};
}

}  // namespace treadle::graph
