// DeepSeek's sparse attention, as `treadle._core` offers it.
#include "sparse_attention.h"

#include <algorithm>
#include <array>
#include <optional>
#include <utility>
#include <vector>

#include "arguments.h"
#include "array_table.h"
#include "graph/arithmetic_types.h"
#include "support/text.h"

namespace treadle::python {
namespace {

// The fields of `treadle._sparse_attention.Arrays`.
enum Role : std::uint8_t {
  kQ,
  kKv,
  kIndices,
  kLengths,
  kSinks,
  kScales,
  kTail,
  kOutGradient,
  // Inputs of the backward pass.
  kOut,
  kLse,
  kRowMax,
  kIndexerLse,
  kQGradient,
  kKvGradient,
  kSinksGradient,
  kRoleCount,
};

constexpr std::array<const char*, kRoleCount> kNames = {
    "q",   "kv",  "indices", "lengths",     "sinks",  "kv_scales", "kv_tail",   "grad_out",
    "out", "lse", "row_max", "indexer_lse", "grad_q", "grad_kv",   "grad_sinks"};

Access access_of(int role) {
  constexpr std::array kByRows = {kQ, kKv, kTail, kOutGradient, kOut, kQGradient, kKvGradient};
  return std::ranges::count(kByRows, role) > 0 ? Access::kRows : Access::kElements;
}

class SparseCall {
 public:
  SparseCall(const nb::tuple& arrays, bool backward, const SparseAttentionOptions& options,
             nb::handle stream)
      : call_(arrays[0], "q", stream),
        given_(arrays),
        options_(options),
        first_result_(backward ? kRowMax : kOut) {
    if (arrays.size() != kRoleCount) support::refuse("arrays needs one entry for each role");
    call_.make_readable(call_.first(), Access::kRows);
    arrays_[kQ] = &call_.first();
    for (int role = kKv; role < first_result_; ++role) {
      const bool is_required = role <= kIndices || (backward && role >= kOutGradient);
      if (given(role).is_none() && !is_required) continue;
      arrays_[role] = &kept_[role].emplace(call_.read(given(role), kNames[role]));
      call_.make_readable(*kept_[role], access_of(role));
    }
    const Array& q = call_.first();
    if (q.rank() != 3) refuse_shape(q, "(tokens, heads, head size)");
    if (backward && arrays_[kOut]->rank() == 3) options_.v_size = arrays_[kOut]->dims[2];
  }

  nb::list run() {
    for (int role = first_result_; role < kRoleCount; ++role) {
      if (!given(role).is_none()) add_result(role);
    }
    const char* operation = is_backward() ? "sparse_attention_backward" : "sparse_attention";
    PlanKey key(operation, arrays_);
    key.add(options_.scale, options_.v_size, options_.indexer_topk);
    call_.run(operation, std::move(key), arrays_, nb::none(),
              [this](Graph& graph) { return describe(graph); });
    nb::list results;
    for (int role = first_result_; role < kRoleCount; ++role) {
      if (arrays_[role] != nullptr) results.append(call_.finish(*arrays_[role], buffer(role)));
    }
    return results;
  }

 private:
  using Tensors = std::array<std::optional<Tensor>, kRoleCount>;

  [[nodiscard]] bool is_backward() const { return first_result_ != kOut; }
  [[nodiscard]] nb::handle given(int role) const { return given_[role]; }
  [[nodiscard]] nb::handle buffer(int role) const {
    return given(role).ptr() == Py_True ? nb::handle(Py_None) : given(role);
  }

  // Wrong inputs get a result of some shape, and then their error from `Graph::validate`.
  void add_result(int role) {
    const Array* like =
        arrays_[role >= kQGradient ? std::array{kQ, kKv, kSinks}[role - kQGradient] : kQ];
    if (like == nullptr) support::refuse(kNames[role], " is given without sinks");
    DataType type = like->type;
    Shape dims = like->dims;
    if (role == kOut) {
      dims[2] = std::clamp<std::int64_t>(options_.v_size.value_or(512), 0, dims[2]);
    } else if (role < kQGradient) {
      type = graph::held_as(type);
      dims = {dims[0], dims[1]};
    }
    arrays_[role] = &kept_[role].emplace(call_.result(
        buffer(role), {kNames[role], type, dims, row_major_strides(dims), access_of(role)}));
  }

  void add_operation(Graph& graph, Tensors& all) const {
    const SparseAttentionInputs inputs = {all[kQ].value(), all[kKv].value(), all[kIndices].value(),
                                          all[kLengths],   all[kSinks],      all[kScales],
                                          all[kTail]};
    if (is_backward()) {
      const SparseAttentionGradients gradients = graph.sparse_attention_backward(
          inputs, {all[kOut].value(), all[kLse].value(), all[kOutGradient].value()}, options_);
      all[kQGradient] = gradients.q;
      all[kKvGradient] = gradients.kv;
      all[kSinksGradient] = gradients.sinks;
    } else {
      const SparseAttentionResult result = graph.sparse_attention(inputs, options_);
      all[kOut] = result.output;
      all[kLse] = result.lse;
      all[kRowMax] = result.row_max;
      all[kIndexerLse] = result.indexer_lse;
    }
  }

  std::vector<Tensor> describe(Graph& graph) const {
    Tensors all;
    for (int role = 0; role < first_result_; ++role) {
      if (arrays_[role] != nullptr) all[role] = graph.input(arrays_[role]->spec());
    }
    add_operation(graph, all);
    graph.validate();
    std::vector<Tensor> tensors(kRoleCount);
    for (int role = 0; role < kRoleCount; ++role) {
      if (arrays_[role] == nullptr) continue;
      if (!all[role]) support::refuse(kNames[role], " is given, but this call has no such result");
      tensors[role] = all[role].value();
      if (role < first_result_) continue;
      graph.output(tensors[role], {arrays_[role]->strides.vector(), {}, kNames[role]});
    }
    return tensors;
  }

  Call call_;
  const nb::tuple& given_;
  SparseAttentionOptions options_;
  Role first_result_;
  std::array<std::optional<Array>, kRoleCount> kept_;
  std::array<const Array*, kRoleCount> arrays_ = {};
};

/// The entry of a result is the array to write to, True for a new one, or None to leave it out.
/// Returns the results in order.
nb::list sparse_attention(const nb::tuple& arrays, bool backward, nb::handle scale,
                          nb::handle v_size, nb::handle indexer_topk, nb::handle stream) {
  const SparseAttentionOptions options = {
      to_optional_number(scale, "scale"), to_optional_integer(v_size, "v_size"),
      to_optional_integer(indexer_topk, "indexer_topk").value_or(0)};
  return SparseCall(arrays, backward, options, stream).run();
}

}  // namespace

void bind_sparse_attention(nb::module_& module) {
  const auto any = nb::arg().none();
  module.def("sparse_attention", &sparse_attention, any, any, any, any, any, any);
}

}  // namespace treadle::python
