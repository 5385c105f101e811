// TensorScatter, as `Graph::append_kv` on its output, after a copy unless that is its input.
#include <algorithm>
#include <array>

#include "operators.h"
#include "support/text.h"

namespace treadle::onnx {
namespace {

struct ScatterMode {
  explicit ScatterMode(const Node& node)
      : axis(node.attribute<std::int64_t>("axis").value_or(-2)),
        name(node.attribute<std::string>("mode").value_or("linear")) {}

  bool operator==(const ScatterMode&) const = default;

  std::int64_t axis;
  std::string name;
};

struct ScatterPlaces {
  Place past, update, present;
};

/// Both have dims (batch, all before the axis, rows, all after it).
struct Write {
  Array update, cache;

  /// Whether one append can make both writes.
  [[nodiscard]] bool goes_with(const Write& other) const {
    return update.dims[0] == other.update.dims[0] && update.dims[2] == other.update.dims[2] &&
           cache.dims[2] == other.cache.dims[2];
  }
};

Dims around_axis(const Dims& dims, std::int64_t axis) {
  const std::span all(dims);
  return {dims[0], product(all.subspan(1, axis - 1)), dims[axis], product(all.subspan(axis + 1))};
}

/// Returns the axis, counted from the first.
std::int64_t check_scatter(const Array& past, const Array& update,
                           const std::optional<Array>& indices, std::int64_t given_axis) {
  const std::int64_t rank = std::ssize(past.dims);
  const std::int64_t axis = given_axis < 0 ? given_axis + rank : given_axis;
  if (axis < 1 || axis >= rank) {
    support::refuse("axis is ", given_axis, " but past_cache has dims ", past.dims,
                    "; it must name one of them other than the first");
  }
  Dims fitting = past.dims;
  if (std::ssize(update.dims) == rank) fitting[axis] = std::min(update.dims[axis], past.dims[axis]);
  if (update.dims != fitting) {
    support::refuse("update has dims ", update.dims, " but past_cache has ", past.dims,
                    "; they must be equal, except that update may be shorter along axis ", axis);
  }
  if (indices && indices->dims != Dims{past.dims[0]}) {
    support::refuse("write_indices has dims ", indices->dims,
                    "; it needs one index for each batch entry, as (", past.dims[0], ")");
  }
  return axis;
}

enum ScatterAddress { kFirstUpdate, kFirstCache, kSecondUpdate, kSecondCache, kWriteIndices };

/// The first columns of the first head, as many as keep the kernel's accesses wide.
TensorSpec corner_of(const Array& array, const char* name) {
  const Dims& dims = array.dims;
  return {.type = array.type,
          .dims = {dims[0], 1, dims[2], std::min<std::int64_t>(dims[3], 8)},
          .strides = {dims[1] * dims[2] * dims[3], dims[2] * dims[3], dims[3], 1},
          .name = name};
}

void describe_append(Recipe& recipe, std::span<const Write> writes, bool has_indices, bool wraps) {
  Graph& graph = recipe.graph;
  const auto whole = [](const Array& array, const char* name) {
    return TensorSpec{.type = array.type, .dims = array.dims, .name = name};
  };
  // An append takes two caches. A lone one's corner stands in for the second, and is written twice.
  const bool is_lone = writes.size() == 1;
  const auto second = is_lone ? corner_of : +whole;
  recipe.checks_overlap = !is_lone;
  AppendInputs inputs = {
      .k = recipe.input(kFirstUpdate, whole(writes.front().update, "update")),
      .v = recipe.input(kSecondUpdate, second(writes.back().update, "update")),
      .k_cache = recipe.input(kFirstCache, whole(writes.front().cache, "present_cache")),
      .v_cache = recipe.input(kSecondCache, second(writes.back().cache, "present_cache")),
      .kv_lengths = {}};

  const Dims& dims = writes.front().update.dims;
  const auto positions = [&](Dims shape, int axis) {
    Dims strides(shape.size());
    const TensorSpec like = {writes.front().update.type, std::move(shape), std::move(strides)};
    return graph.index(recipe.input(kFirstUpdate, like), axis);
  };
  inputs.kv_lengths = has_indices ? recipe.input(kWriteIndices, {DataType::kInt64, {dims[0]}})
                                  : positions({dims[0], 1}, 1);
  AppendOptions options;
  if (wraps && has_indices) {
    const Tensor capacity = recipe.integer(writes.front().cache.dims[2]);
    const Tensor signed_rest = graph.pointwise(Pointwise::kMod, {inputs.kv_lengths, capacity});
    inputs.kv_lengths = graph.pointwise(
        Pointwise::kMod, {graph.pointwise(Pointwise::kAdd, {signed_rest, capacity}), capacity});
    // As a page that its sequence lists twice, a cache continues at its own start.
    if (dims[2] > 1) options.k_page_table = options.v_page_table = positions({dims[0], 2}, 0);
  }
  graph.append_kv(inputs, options);
}

void append(const Call& call, std::span<const Write> writes, const std::optional<Array>& indices,
            bool wraps) {
  // No key of Attention's starts with a negative number.
  PlanKey key = {-1, indices ? 1 : 0, wraps ? 1 : 0};
  for (const Write& write : writes) {
    add_to_key(key, write.update);
    add_to_key(key, write.cache);
  }
  const std::array addresses = {writes.front().update.data, writes.front().cache.data,
                                writes.back().update.data, writes.back().cache.data,
                                indices ? indices->data : nullptr};
  call.run(kScatter, key, addresses,
           [&](Recipe& recipe) { describe_append(recipe, writes, indices.has_value(), wraps); });
}

void scatter(const Call& call, const std::vector<ScatterPlaces>& nodes, Place indices_place,
             const ScatterMode& mode) {
  if (mode.name != "linear" && mode.name != "circular") {
    support::refuse("mode is \"", mode.name, "\"; it must be linear or circular");
  }
  const std::optional<Array> indices = call.input(indices_place);
  std::vector<Write> writes;
  for (const ScatterPlaces& places : nodes) {
    const Array past = call.input(places.past).value();
    const Array update = call.input(places.update).value();
    const std::int64_t axis = check_scatter(past, update, indices, mode.axis);
    void* present = call.output(places.present, past.dims);
    if (present == nullptr) continue;
    if (present != past.data)
      call.copy(present, past.data, product(past.dims) * size_of(past.type));
    if (product(update.dims) == 0) continue;
    writes.push_back({{update.type, around_axis(update.dims, axis), update.data},
                      {past.type, around_axis(past.dims, axis), present}});
  }
  const bool wraps = mode.name == "circular";
  if (writes.size() == 2 && writes[0].goes_with(writes[1])) {
    return append(call, writes, indices, wraps);
  }
  for (const Write& write : writes) append(call, {&write, 1}, indices, wraps);
}

}  // namespace

std::optional<std::string> decline_scatter(const Node& node, Device device) {
  if (node.version != 24) return support::concat("it has the form of opset ", node.version);
  const std::optional<DataType> type = type_of(node.input(0).type);
  if (type == DataType::kFloat16 || type == DataType::kBFloat16 || type == DataType::kFloat32 ||
      (type == DataType::kFloat64 && device.kind == Device::Kind::kCpu)) {
    return std::nullopt;
  }
  return "its cache must be float16, bfloat16 or float32, or on the CPU float64";
}

bool scatter_alike(const Node& first, const Node& second) {
  return ScatterMode(first) == ScatterMode(second) && first.input(0).type == second.input(0).type &&
         first.input(2).name == second.input(2).name;
}

Operator scatter_operator(const std::vector<Node>& nodes, const Node& fused) {
  std::vector<ScatterPlaces> places;
  places.reserve(nodes.size());
  for (const Node& node : nodes) {
    places.push_back({place_among(fused.inputs, node.input(0)),
                      place_among(fused.inputs, node.input(1)),
                      place_among(fused.outputs, node.output(0))});
  }
  return [places, indices = place_among(fused.inputs, nodes.front().input(2)),
          mode = ScatterMode(nodes.front())](const Call& call) {
    scatter(call, places, indices, mode);
  };
}

}  // namespace treadle::onnx
