// Translates `treadle.attention`'s arguments to a graph.
#include "attention.h"

#include <array>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "arguments.h"
#include "call.h"
#include "treadle/treadle.h"

namespace treadle::python {
namespace {

enum Role {
  kQ,
  kK,
  kV,
  kQLengths,
  kKvLengths,
  kQOffsets,
  kKvOffsets,
  kBias,
  kAlibiSlopes,
  kSinks,
  kOut,
  kLse,
  kRoleCount
};

/// Where a caller's array has the graph's head and row dims. A packed array has no batch dim.
struct Axes {
  int head;
  int row;
};

constexpr Axes kBshd = {.head = 2, .row = 1};
constexpr Axes kBhsd = {.head = 1, .row = 2};
constexpr Axes kPacked = {.head = 1, .row = 0};
constexpr Axes kPackedLse = {.head = 0, .row = 1};

/// Everything the graph depends on.
struct Request {
  std::array<const Array*, kRoleCount> arrays = {};
  bool heads_first = false;
  /// Only the options that are not tensors.
  AttentionOptions options;

  [[nodiscard]] const Array* offsets(Role role) const { return arrays[offsets_role(role)]; }

  [[nodiscard]] static Role offsets_role(Role role) {
    return role == kK || role == kV ? kKvOffsets : kQOffsets;
  }

  [[nodiscard]] Axes axes(Role role) const {
    if (offsets(role) != nullptr) return role == kLse ? kPackedLse : kPacked;
    return role == kLse || heads_first ? kBhsd : kBshd;
  }

  [[nodiscard]] PlanKey key() const {
    PlanKey key("attention", arrays);
    key.add(heads_first, options.scale, options.causal, options.diagonal, options.window_left,
            options.window_right, options.softcap);
    return key;
  }
};

/// Q, K, V or a result in the graph's order: batch, head, row, and column if it has any.
TensorSpec sequence_spec(const Request& request, Role role, const std::vector<Tensor>& tensors) {
  const Array& array = *request.arrays[role];
  const Axes axes = request.axes(role);
  TensorSpec spec = {
      .type = array.type,
      .dims = {array.dims[0], array.dims[axes.head], array.dims[axes.row]},
      .strides = {array.strides[0], array.strides[axes.head], array.strides[axes.row]},
      .name = array.name};
  if (role != kLse) {
    spec.dims.push_back(array.dims.back());
    spec.strides.push_back(array.strides.back());
  }
  if (const Array* offsets = request.offsets(role)) {
    spec.dims[0] = offsets->dims[0] - 1;
    spec.strides[0] = 0;
    spec.ragged = Ragged{.offsets = tensors[Request::offsets_role(role)],
                         .multiplier = array.strides[axes.row],
                         .total_rows = array.dims[axes.row]};
  }
  return spec;
}

TensorSpec bias_spec(const Array& bias) {
  TensorSpec spec = bias.spec();
  while (spec.dims.size() < 4) {
    spec.dims.insert(spec.dims.begin(), 1);
    spec.strides.insert(spec.strides.begin(), 0);
  }
  return spec;
}

std::vector<Tensor> describe(const Request& request, Graph& graph) {
  std::vector<Tensor> tensors(kRoleCount);
  const auto optional_input = [&](Role role) -> std::optional<Tensor> {
    const Array* array = request.arrays[role];
    if (array == nullptr) return std::nullopt;
    return tensors[role] = graph.input(role == kBias ? bias_spec(*array) : array->spec());
  };
  const auto output = [&](Role role, Tensor result) {
    if (request.arrays[role] == nullptr) return;
    TensorSpec spec = sequence_spec(request, role, tensors);
    graph.output(result, {std::move(spec.strides), spec.ragged, std::move(spec.name)});
    tensors[role] = result;
  };

  AttentionOptions options = request.options;
  options.q_lengths = optional_input(kQLengths);
  options.kv_lengths = optional_input(kKvLengths);
  options.bias = optional_input(kBias);
  options.alibi_slopes = optional_input(kAlibiSlopes);
  options.sinks = optional_input(kSinks);
  options.fill_unused_rows = optional_input(kQOffsets).has_value();
  optional_input(kKvOffsets);
  for (const Role role : {kQ, kK, kV}) {
    tensors[role] = graph.input(sequence_spec(request, role, tensors));
  }
  const AttentionResult result = graph.attention(tensors[kQ], tensors[kK], tensors[kV], options);
  output(kOut, result.output);
  output(kLse, result.lse);
  return tensors;
}

/// The rest is for `Graph::validate`. This much is needed to tell which dim is which.
void check_ranks(const Request& request) {
  for (const Role role : {kQ, kK, kV}) {
    const Array& array = *request.arrays[role];
    const Array* offsets = request.offsets(role);
    if (offsets != nullptr && (offsets->rank() != 1 || offsets->dims[0] == 0)) {
      throw InvalidArgument(std::string(offsets->name) + " has shape " + offsets->dims.text() +
                            ", but must have shape (batch + 1,)");
    }
    if (array.rank() == (offsets != nullptr ? 3 : 4)) continue;
    const std::string dense =
        request.heads_first ? "(batch, heads, rows, size)" : "(batch, rows, heads, size)";
    const char* offsets_name = role == kQ ? "q_offsets" : "kv_offsets";
    throw InvalidArgument(std::string(array.name) + " has shape " + array.dims.text() +
                          ", but must have the 4 dims " + dense + " without " + offsets_name +
                          ", and the 3 dims (tokens, heads, size) with them");
  }
}

void make_rows_readable(Call& call, const Request& request, Role role, Array& array) {
  call.make_readable(array, Access::kRows);
  // Offsets are measured in rows, and TMA cannot stand still between rows.
  const bool rows_must_advance =
      request.offsets(role) != nullptr || array.device.kind == Device::Kind::kCuda;
  if (rows_must_advance && array.strides[request.axes(role).row] == 0) {
    call.copy(array, "has strides " + array.strides.text() + ", but that of its rows may not be 0");
  }
}

ResultSpec out_spec(const Array& q, const Array& v) {
  Shape dims = q.dims;
  dims.back() = v.dims.back();
  return {"out", q.type, dims, dense_strides(dims, q.strides), Access::kRows};
}

ResultSpec lse_spec(const Request& request) {
  const Array& q = *request.arrays[kQ];
  const Axes axes = request.axes(kQ);
  const Shape dims = request.offsets(kQ) != nullptr
                         ? Shape{q.dims[axes.head], q.dims[axes.row]}
                         : Shape{q.dims[0], q.dims[axes.head], q.dims[axes.row]};
  const DataType type = q.type == DataType::kFloat64 ? DataType::kFloat64 : DataType::kFloat32;
  return {"lse", type, dims, row_major_strides(dims), Access::kElements};
}

AttentionOptions scalar_options(nb::handle scale, nb::handle causal, nb::handle diagonal,
                                nb::handle window, nb::handle softcap) {
  if (!(nb::isinstance<nb::tuple>(window) || nb::isinstance<nb::list>(window)) ||
      nb::len(window) != 2) {
    refuse_value("window", window, "a pair (left, right), each a number of keys or None");
  }
  const bool top_left = to_choice(diagonal, "diagonal", {"bottom_right", "top_left"}) == 1;
  return {.scale = to_optional_number(scale, "scale"),
          .causal = to_bool(causal, "causal"),
          .diagonal = top_left ? Diagonal::kTopLeft : Diagonal::kBottomRight,
          .window_left = to_optional_integer(nb::object(window[0]), "window[0]"),
          .window_right = to_optional_integer(nb::object(window[1]), "window[1]"),
          .softcap = to_optional_number(softcap, "softcap")};
}

nb::object attention(nb::handle q_object, nb::handle k_object, nb::handle v_object,
                     nb::handle layout, nb::handle scale, nb::handle causal, nb::handle diagonal,
                     nb::handle window, nb::handle softcap, nb::handle q_lengths,
                     nb::handle kv_lengths, nb::handle q_offsets, nb::handle kv_offsets,
                     nb::handle bias, nb::handle alibi_slopes, nb::handle sinks,
                     nb::handle return_lse, nb::handle given_out, nb::handle given_lse,
                     nb::handle engine, nb::handle stream) {
  Request request = {.heads_first = to_choice(layout, "layout", {"bshd", "bhsd"}) == 1,
                     .options = scalar_options(scale, causal, diagonal, window, softcap)};
  Call call(q_object, "q", stream);
  Array& q = call.first();
  Array k = call.read(k_object, "k");
  Array v = call.read(v_object, "v");
  const std::array optional_inputs = {call.optional_input(q_lengths, "q_lengths"),
                                      call.optional_input(kv_lengths, "kv_lengths"),
                                      call.optional_input(q_offsets, "q_offsets"),
                                      call.optional_input(kv_offsets, "kv_offsets"),
                                      call.optional_input(bias, "bias"),
                                      call.optional_input(alibi_slopes, "alibi_slopes"),
                                      call.optional_input(sinks, "sinks")};
  request.arrays = {&q, &k, &v};
  for (std::size_t i = 0; i < optional_inputs.size(); ++i) {
    if (const auto& input = optional_inputs[i]) request.arrays[kQLengths + i] = &*input;
  }
  check_ranks(request);

  // Before q is copied, which would lose its dimension order.
  const Result out = call.result(given_out, out_spec(q, v));
  request.arrays[kOut] = &out.array;
  std::optional<Result> lse;
  if (to_bool(return_lse, "return_lse") || !given_lse.is_none()) {
    request.arrays[kLse] = &lse.emplace(call.result(given_lse, lse_spec(request))).array;
  }
  make_rows_readable(call, request, kQ, q);
  make_rows_readable(call, request, kK, k);
  make_rows_readable(call, request, kV, v);

  call.run(request.key(), request.arrays, engine,
           [&](Graph& graph) { return describe(request, graph); });
  if (lse) return nb::make_tuple(call.finish(out), call.finish(*lse));
  return call.finish(out);
}

/// Lets None through to every argument of a function of handles.
template <class... Handles>
void define(nb::module_& module, const char* name, nb::object (*function)(Handles...)) {
  module.def(name, function, (static_cast<void>(sizeof(Handles)), nb::arg().none())...);
}

}  // namespace

void bind_attention(nb::module_& module) { define(module, "attention", &attention); }

}  // namespace treadle::python
