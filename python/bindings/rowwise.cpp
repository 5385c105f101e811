// Append and merge, as `treadle._core` offers them.
#include "rowwise.h"

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "arguments.h"
#include "call.h"
#include "support/text.h"
#include "torch.h"

namespace treadle::python {
namespace {

using support::refuse;

bool is_heads_first(nb::handle layout) {
  return to_choice(layout, "layout", {"bshd", "bhsd"}) == 1;
}

/// An array of 4 dims, or the 3 dims (tokens, heads, size), as (batch, heads, rows, size).
TensorSpec rows_spec(const Array& array, bool heads_first) {
  TensorSpec spec = array.spec();
  if (array.rank() == 3) {
    spec.dims.insert(spec.dims.begin(), 1);
    spec.strides.insert(spec.strides.begin(), 0);
  }
  if (array.rank() == 3 || !heads_first) {
    std::swap(spec.dims[1], spec.dims[2]);
    std::swap(spec.strides[1], spec.strides[2]);
  }
  return spec;
}

void add_output(Graph& graph, Tensor result, TensorSpec spec) {
  graph.output(result, {std::move(spec.strides), spec.ragged, std::move(spec.name)});
}

ResultSpec spec_like(const char* name, const Array& model) {
  return {name, model.type, model.dims, dense_strides(model.dims, model.strides),
          Access::kElements};
}

class AppendCall {
 public:
  /// `arrays` has the fields of `treadle._append.Arrays`.
  AppendCall(const nb::tuple& arrays, nb::handle layout, nb::handle interleaved, nb::handle stream)
      : call_(arrays[0], "k", stream),
        heads_first_(is_heads_first(layout)),
        interleaved_(to_bool(interleaved, "interleaved")) {
    call_.make_readable(call_.first(), Access::kElements);
    arrays_[kK] = &call_.first();
    for (int role = kV; role < kNewLengths; ++role) {
      const nb::handle object = PyTuple_GetItem(arrays.ptr(), role);
      if (!object.is_valid()) throw nb::python_error();
      if (role == kKCache || role == kVCache) {
        keep(role, read_cache(object, kNames[role]));
      } else if (role <= kLengths || !object.is_none()) {
        keep(role, call_.read_elements(object, kNames[role]));
      }
    }
    check_all_is_used();
    prepare_rows(call_.first(), kKvOffsets);
    for (const Role role : {kV, kQ}) {
      if (auto& array = kept_[role]) prepare_rows(*array, offsets_role(role));
    }
  }

  nb::object run(nb::handle lengths_out, nb::handle q_out) {
    const Array& lengths = *arrays_[kLengths];
    keep(kNewLengths,
         call_.result(
             lengths_out,
             {"the new lengths", lengths.type, {lengths.dims.product()}, {1}, Access::kElements}));
    if (has(kQ)) keep(kRotatedQ, call_.result(q_out, spec_like("rotated q", *arrays_[kQ])));
    PlanKey key("append_kv", arrays_);
    key.add(heads_first_, interleaved_);
    call_.run("append_kv", std::move(key), arrays_, nb::none(),
              [this](Graph& graph) { return describe(graph); });
    for (const Role role : {kKCache, kVCache}) {
      const nb::handle cache = arrays_[role]->object;
      if (framework_of(cache).is_torch) torch::mark_written(cache);
    }
    nb::object new_lengths = call_.finish(*arrays_[kNewLengths], lengths_out);
    if (!has(kQ)) return new_lengths;
    return nb::make_tuple(new_lengths, call_.finish(*arrays_[kRotatedQ], q_out));
  }

 private:
  // clang-format off
  enum Role : std::uint8_t {
    kK, kV, kKCache, kVCache, kLengths, kKvOffsets, kPageTable, kVPageTable, kKDescale, kVDescale,
    kCos, kSin, kPositions, kQ, kQOffsets, kQPositions, kNewLengths, kRotatedQ, kRoleCount
  };
  static constexpr std::array<const char*, kNewLengths> kNames = {
      "k", "v", "k_cache", "v_cache", "kv_lengths", "kv_offsets", "page_table", "v_page_table",
      "k_descale", "v_descale", "cos", "sin", "positions", "q", "q_offsets", "q_positions"};
  // clang-format on

  static Role offsets_role(int role) { return role <= kV ? kKvOffsets : kQOffsets; }

  [[nodiscard]] bool has(int role) const { return arrays_[role] != nullptr; }
  void keep(int role, Array&& array) { arrays_[role] = &kept_[role].emplace(std::move(array)); }

  [[nodiscard]] Array read_cache(nb::handle object, const char* name) const {
    Array cache = call_.read(object, name);
    if (!cache.writable) refuse(name, " is read-only, but is written in place");
    if (const auto obstacle = layout_obstacle(cache, Access::kElements)) {
      refuse(name, ' ', *obstacle, ". A cache is never copied; allocate it contiguous");
    }
    if (cache.rank() != 4) {
      refuse(name, " has shape ", cache.dims.text(), ", but must have the 4 dims (batch or pages, ",
             heads_first_ ? "heads, rows" : "rows, heads", ", size)");
    }
    return cache;
  }

  void check_all_is_used() const {
    constexpr std::array<std::pair<Role, Role>, 6> kNeeds = {{{kCos, kSin},
                                                              {kSin, kCos},
                                                              {kPositions, kCos},
                                                              {kQ, kCos},
                                                              {kQOffsets, kQ},
                                                              {kQPositions, kQ}}};
    for (const auto& [role, needed] : kNeeds) {
      if (has(role) && !has(needed)) {
        refuse(kNames[role], " is given without ", kNames[needed], "; it needs that too");
      }
    }
    if (interleaved_ && !has(kCos)) refuse("interleaved is set without cos and sin; it needs them");
  }

  /// The rest is for `Graph::validate`. This much is needed to tell which dim is which.
  void prepare_rows(Array& rows, Role offsets_role) {
    const Array* offsets = arrays_[offsets_role];
    if (rows.rank() != (offsets != nullptr ? 3 : 4)) {
      refuse(rows.name, " has shape ", rows.dims.text(), ", but must have 4 dims without ",
             kNames[offsets_role], ", and the 3 dims (tokens, heads, size) with them");
    }
    if (offsets == nullptr) return;
    if (offsets->rank() != 1 || offsets->dims[0] == 0) {
      refuse(offsets->name, " has shape ", offsets->dims.text(),
             ", but must have shape (batch + 1,)");
    }
    if (rows.strides[0] == 0) call_.copy(rows, "repeats one token, but offsets need them apart");
  }

  [[nodiscard]] TensorSpec spec(int role, const std::vector<Tensor>& tensors) const {
    const Array& array = *arrays_[role];
    if (role > kVCache && role != kQ && role != kRotatedQ) return array.spec();
    TensorSpec spec = rows_spec(array, heads_first_);
    if (array.rank() == 3) {
      spec.dims[0] = arrays_[offsets_role(role)]->dims[0] - 1;
      spec.ragged = Ragged{tensors[offsets_role(role)], array.strides[0], array.dims[0]};
    }
    return spec;
  }

  std::vector<Tensor> describe(Graph& graph) const {
    std::vector<Tensor> tensors(kRoleCount);
    const auto input = [&](Role role) -> std::optional<Tensor> {
      if (!has(role)) return std::nullopt;
      return tensors[role] = graph.input(spec(role, tensors));
    };
    for (const Role role :
         {kKvOffsets, kQOffsets, kK, kV, kKCache, kVCache, kLengths, kCos, kSin}) {
      input(role);
    }
    AppendOptions options = {input(kPageTable), input(kVPageTable), input(kKDescale),
                             input(kVDescale)};
    if (!options.v_page_table) options.v_page_table = options.k_page_table;
    if (has(kCos)) {
      options.rotary = {tensors[kCos],     tensors[kSin], interleaved_,
                        input(kPositions), input(kQ),     input(kQPositions)};
    }
    const AppendResult result = graph.append_kv(
        {tensors[kK], tensors[kV], tensors[kKCache], tensors[kVCache], tensors[kLengths]}, options);
    add_output(graph, tensors[kNewLengths] = result.kv_lengths, spec(kNewLengths, tensors));
    if (result.q) add_output(graph, tensors[kRotatedQ] = *result.q, spec(kRotatedQ, tensors));
    return tensors;
  }

  Call call_;
  bool heads_first_;
  bool interleaved_;
  std::array<std::optional<Array>, kRoleCount> kept_;
  std::array<const Array*, kRoleCount> arrays_ = {};
};

nb::object append(const nb::tuple& arrays, nb::handle layout, nb::handle interleaved,
                  nb::handle lengths_out, nb::handle q_out, nb::handle stream) {
  return AppendCall(arrays, layout, interleaved, stream).run(lengths_out, q_out);
}

TensorSpec lse_spec(const Array& lse) {
  TensorSpec spec = lse.spec();
  if (lse.rank() == 2) {
    spec.dims.insert(spec.dims.begin(), 1);
    spec.strides.insert(spec.strides.begin(), 0);
  }
  return spec;
}

/// The shape of the LSE that belongs to an output.
Shape lse_dims(const Array& output, bool heads_first) {
  const Shape& dims = output.dims;
  if (output.rank() == 3) return {dims[1], dims[0]};
  if (output.rank() != 4) {
    refuse(output.name, " has shape ", dims.text(),
           ", but must have 4 dims, or the 3 dims (tokens, heads, size)");
  }
  return {dims[0], dims[heads_first ? 1 : 2], dims[heads_first ? 2 : 1]};
}

/// `arrays` has the output and the LSE of each part, and then those of the result.
std::vector<Tensor> describe_merge(Graph& graph, const std::vector<Array>& arrays,
                                   bool heads_first) {
  std::vector<AttentionResult> parts;
  std::vector<Tensor> tensors;
  for (std::size_t i = 0; i + 2 < arrays.size(); i += 2) {
    parts.push_back(
        {graph.input(rows_spec(arrays[i], heads_first)), graph.input(lse_spec(arrays[i + 1]))});
    tensors.insert(tensors.end(), {parts.back().output, parts.back().lse});
  }
  const AttentionResult result = graph.merge_attention(parts);
  add_output(graph, result.output, rows_spec(arrays[arrays.size() - 2], heads_first));
  add_output(graph, result.lse, lse_spec(arrays.back()));
  tensors.insert(tensors.end(), {result.output, result.lse});
  return tensors;
}

nb::object merge(const nb::tuple& outputs, const nb::tuple& lses, nb::handle layout, nb::handle out,
                 nb::handle lse, nb::handle stream) {
  const bool heads_first = is_heads_first(layout);
  Call call(outputs[0], "outputs[0]", stream);
  const ResultSpec out_spec = spec_like("out", call.first());
  const Shape dims = lse_dims(call.first(), heads_first);
  const DataType type = out_spec.type == DataType::kFloat64 ? out_spec.type : DataType::kFloat32;

  std::vector<std::string> names(2 * outputs.size());
  std::vector<Array> arrays;
  for (std::size_t i = 0; i < outputs.size(); ++i) {
    names[2 * i] = "outputs[" + std::to_string(i) + "]";
    names[2 * i + 1] = "lses[" + std::to_string(i) + "]";
    arrays.push_back(call.read_elements(outputs[i], names[2 * i].c_str()));
    check_type_and_dims(arrays.back(), arrays.back().type, out_spec.dims);
    arrays.push_back(call.read_elements(lses[i], names[2 * i + 1].c_str()));
    check_type_and_dims(arrays.back(), type, dims);
  }
  arrays.push_back(call.result(out, out_spec));
  arrays.push_back(
      call.result(lse, {"lse", type, dims, row_major_strides(dims), Access::kElements}));

  std::vector<const Array*> pointers(arrays.size());
  for (std::size_t i = 0; i < arrays.size(); ++i) pointers[i] = &arrays[i];
  PlanKey key("merge_attention", pointers);
  key.add(heads_first);
  call.run("merge_attention", std::move(key), pointers, nb::none(),
           [&](Graph& graph) { return describe_merge(graph, arrays, heads_first); });
  return nb::make_tuple(call.finish(arrays[arrays.size() - 2], out),
                        call.finish(arrays.back(), lse));
}

}  // namespace

void bind_rowwise(nb::module_& module) {
  const auto any = nb::arg().none();
  module.def("append_kv", &append, any, any, any, any, any, any);
  module.def("merge_attention", &merge, any, any, any, any, any, any);
}

}  // namespace treadle::python
