// The operation that makes a mask plan, as `treadle._core` offers it.
#include "mask.h"

#include <array>
#include <optional>
#include <utility>
#include <vector>

#include "arguments.h"
#include "call.h"
#include "treadle/error.h"
#include "treadle/graph.h"

namespace treadle::python {
namespace {

enum Role : std::uint8_t {
  kIntervals,
  kBits,
  kBlocks,
  kCounts,
  kQOffsets,
  kKvOffsets,
  kByQueries,
  kByKeys,
  kRoleCount
};
constexpr std::array<const char*, kRoleCount> kNames = {
    "intervals", "bits", "blocks", "counts", "q_offsets", "kv_offsets", "by_queries", "by_keys"};

enum Size : std::uint8_t { kQueries, kKeys, kQueryBlock, kKeyBlock, kQTotal, kKvTotal, kSizeCount };

Shape shape_of(nb::handle values, const char* name) {
  const auto tuple = nb::cast<nb::tuple>(values);
  if (tuple.size() > Shape::kMaxRank) refuse_value(name, values, "a shorter tuple");
  std::array<std::int64_t, Shape::kMaxRank> numbers = {};
  for (std::size_t i = 0; i < tuple.size(); ++i) {
    numbers[i] = to_optional_integer(tuple[i], name).value_or(0);
    if (numbers[i] < 0) refuse_value(name, values, "0 or more each");
  }
  return {numbers.data(), static_cast<int>(tuple.size())};
}

std::vector<Tensor> describe(Graph& graph, Arrays arrays, const Shape& sizes) {
  std::vector<Tensor> tensors(kRoleCount);
  const auto input = [&](Role role) -> std::optional<Tensor> {
    if (arrays[role] == nullptr) return std::nullopt;
    return tensors[role] = graph.input(arrays[role]->spec());
  };
  const auto packed = [&](Role role, Size total) -> std::optional<PackedTokens> {
    if (const auto offsets = input(role)) return PackedTokens{*offsets, sizes[total]};
    return std::nullopt;
  };
  const MaskPlan plan = graph.plan_mask({.q_extent = sizes[kQueries],
                                         .kv_extent = sizes[kKeys],
                                         .intervals = input(kIntervals),
                                         .bits = input(kBits),
                                         .query_block = sizes[kQueryBlock],
                                         .key_block = sizes[kKeyBlock],
                                         .blocks = input(kBlocks),
                                         .block_counts = input(kCounts),
                                         .packed_queries = packed(kQOffsets, kQTotal),
                                         .packed_keys = packed(kKvOffsets, kKvTotal)});
  tensors[kByQueries] = plan.by_queries;
  tensors[kByKeys] = plan.by_keys.value_or(Tensor{});
  for (const Role role : {kByQueries, kByKeys}) graph.output(tensors[role]);
  graph.validate();
  for (const Role role : {kByQueries, kByKeys}) {
    const auto& dims = graph.spec(tensors[role]).dims;
    check_type_and_dims(*arrays[role], DataType::kInt32,
                        {dims.data(), static_cast<int>(dims.size())});
  }
  return tensors;
}

/// `inputs` has an array or None for each role before the maps, and `shapes` the maps' shapes.
nb::object plan_mask(const nb::tuple& inputs, const nb::tuple& sizes, const nb::tuple& shapes) {
  int first = 0;
  if (inputs.size() != kByQueries || sizes.size() != kSizeCount || shapes.size() != 2) {
    throw InvalidArgument("plan_mask takes whole tuples of arrays, sizes and shapes");
  }
  while (first < kBlocks && inputs[first].is_none()) ++first;
  Call call(inputs[first], kNames[first], nb::none());
  std::array<std::optional<Array>, kRoleCount> kept;
  std::array<const Array*, kRoleCount> arrays = {};
  for (int role = 0; role < kRoleCount; ++role) {
    if (role >= kByQueries) {
      const Shape dims = shape_of(shapes[role - kByQueries], kNames[role]);
      arrays[role] = &kept[role].emplace(call.result(
          nb::none(),
          {kNames[role], DataType::kInt32, dims, row_major_strides(dims), Access::kElements}));
    } else if (!inputs[role].is_none()) {
      arrays[role] = &kept[role].emplace(call.read_elements(inputs[role], kNames[role]));
    }
  }
  const Shape numbers = shape_of(sizes, "the mask's sizes");
  PlanKey key("plan_mask", arrays);
  key.add(numbers);
  call.run("plan_mask", std::move(key), arrays, nb::none(),
           [&](Graph& graph) { return describe(graph, arrays, numbers); });
  return nb::make_tuple(call.finish(*arrays[kByQueries], nb::none()),
                        call.finish(*arrays[kByKeys], nb::none()));
}

}  // namespace

void bind_mask(nb::module_& module) { module.def("plan_mask", &plan_mask); }

}  // namespace treadle::python
