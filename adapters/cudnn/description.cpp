#include "description.h"

#include <algorithm>
#include <array>
#include <set>
#include <unordered_map>

namespace treadle::cudnn {
namespace {

using support::concat;
using support::refuse;

constexpr std::array kTypeNames = {"NOT_SET",
                                   "FLOAT",
                                   "DOUBLE",
                                   "HALF",
                                   "INT8",
                                   "INT32",
                                   "INT8x4",
                                   "UINT8",
                                   "UINT8x4",
                                   "INT8x32",
                                   "BFLOAT16",
                                   "INT64",
                                   "BOOLEAN",
                                   "BYTE_BOOLEAN",
                                   "FP8_E4M3",
                                   "FP8_E5M2",
                                   "FAST_FLOAT_FOR_FP8",
                                   "FP8_E8M0",
                                   "FP8_E5M3",
                                   "FP4_E2M1",
                                   "INT4",
                                   "COMPLEX_FP32",
                                   "COMPLEX_FP64"};

void check_limit(std::size_t count, std::size_t most, const char* what) {
  if (count > most) refuse("the graph has ", count, ' ', what, "; the most is ", most);
}

void check_name(const std::string& name) {
  check_limit(name.size(), kLongestName, "bytes in a name");
}

void check_list(const Dims& list) {
  check_limit(list.size(), kLongestList, "numbers in a list, such as dims");
}

void check_type(fe::DataType_t type) { checked_type(static_cast<int>(type)); }

void check_index(const Description& description, Index index) {
  if (index < 0 || index >= std::ssize(description.tensors)) {
    refuse("the graph refers to tensor ", index, " but has ", description.tensors.size());
  }
}

void check_tensor(const Description& description, const TensorEntry& tensor) {
  check_name(tensor.name);
  check_list(tensor.dims);
  check_list(tensor.strides);
  check_type(tensor.type);
  if (!tensor.ragged_offset) return;
  check_index(description, *tensor.ragged_offset);
  if (description.tensors[*tensor.ragged_offset].ragged_offset) {
    refuse("the ragged offset of ", label_of(tensor), " is ragged itself; it must be dense");
  }
}

void check_node(const Description& description, const Node& node) {
  check_name(node.operation);
  check_name(node.name);
  for (const auto* tensors : {&node.inputs, &node.outputs}) {
    check_limit(tensors->size(), kMostEntries, "inputs or outputs in one operation");
    for (const auto& [role, index] : *tensors) {
      check_name(role);
      check_index(description, index);
    }
  }
  check_limit(node.attributes.size(), kMostEntries, "attributes in one operation");
  for (const auto& [name, value] : node.attributes) {
    check_name(name);
    if (const auto* list = std::get_if<Dims>(&value)) check_list(*list);
  }
}

/// Gives the lowest free ones, in order.
void assign_uids(const std::vector<TensorProperties*>& tensors) {
  std::set<std::int64_t> taken;
  for (const TensorProperties* tensor : tensors) {
    if (tensor->uid) taken.insert(*tensor->uid);
  }
  std::int64_t next = 1;
  for (TensorProperties* tensor : tensors) {
    if (tensor->uid) continue;
    while (taken.contains(next)) ++next;
    tensor->uid = next++;
  }
}

/// The shapes of virtual results followed from the old ones, unless only the caller can give them.
void forget_inferred_shapes(Description& description) {
  for (const Node& node : description.nodes) {
    if (node.operation == "reduction" || node.operation == "reshape" || node.operation == "rng")
      continue;
    for (const auto& [role, index] : node.outputs) {
      TensorEntry& tensor = description.tensors[index];
      if (!tensor.is_virtual) continue;
      tensor.dims.clear();
      tensor.strides.clear();
    }
  }
}

}  // namespace

Snapshot take_snapshot(const Settings& settings, const std::vector<RecordedNode>& nodes) {
  check_limit(nodes.size(), kMostNodes, "operations");
  Snapshot snapshot = {
      {settings.io_type, settings.intermediate_type, settings.compute_type, {}, {}}, {}};
  auto& [description, sources] = snapshot;
  std::unordered_map<const SharedTensor*, Index> indices;
  const auto index_of = [&](const std::shared_ptr<SharedTensor>& tensor) {
    const auto [place, is_new] = indices.emplace(tensor.get(), std::ssize(snapshot.sources));
    if (is_new) snapshot.sources.push_back(tensor.get());
    return place->second;
  };
  for (const RecordedNode& recorded : nodes) {
    Node node = {recorded.operation, recorded.name, {}, {}, recorded.attributes};
    for (const auto& [role, tensor] : recorded.inputs) node.inputs[role] = index_of(tensor);
    for (const auto& [role, tensor] : recorded.outputs) node.outputs[role] = index_of(tensor);
    description.nodes.push_back(std::move(node));
  }
  // Offsets join the list while it is walked.
  for (std::size_t i = 0; i < sources.size(); ++i) {  // NOLINT(modernize-loop-convert)
    const auto& offset = sources[i]->ragged_offset;
    description.tensors.push_back(
        {*sources[i], offset ? std::optional(index_of(offset)) : std::nullopt});
  }
  std::vector<TensorProperties*> entries;
  for (TensorEntry& entry : description.tensors) entries.push_back(&entry);
  assign_uids(entries);
  check_structure(description);
  return snapshot;
}

void write_back(const Description& description, const std::vector<SharedTensor*>& sources,
                const std::vector<std::shared_ptr<SharedTensor>>& declared) {
  std::vector<TensorProperties*> all(sources.begin(), sources.end());
  for (std::size_t i = 0; i < all.size(); ++i) *all[i] = description.tensors[i];
  for (const auto& tensor : declared) all.push_back(tensor.get());
  assign_uids(all);
}

void check_structure(const Description& description) {
  check_limit(description.nodes.size(), kMostNodes, "operations");
  check_limit(description.tensors.size(), kMostTensors, "tensors");
  for (const auto type :
       {description.io_type, description.intermediate_type, description.compute_type}) {
    check_type(type);
  }
  std::unordered_map<std::int64_t, const TensorEntry*> owners;
  for (const TensorEntry& tensor : description.tensors) {
    check_tensor(description, tensor);
    const auto [owner, is_new] = owners.emplace(tensor.uid.value(), &tensor);
    if (!is_new) {
      refuse(label_of(tensor), " has the uid of ", label_of(*owner->second),
             "; give each its own, and bind both to one buffer if they share it");
    }
  }
  for (const Node& node : description.nodes) check_node(description, node);
}

Description with_overrides(Description description, const Overrides& overrides) {
  const auto& [uids, dims, strides] = overrides;
  if (dims.size() != uids.size() || strides.size() != uids.size()) {
    refuse("there are ", uids.size(), " override uids, ", dims.size(), " shapes and ",
           strides.size(), " strides; give one of each for every tensor");
  }
  if (uids.empty()) return description;
  forget_inferred_shapes(description);
  for (std::size_t i = 0; i < uids.size(); ++i) {
    const auto tensor = std::ranges::find(description.tensors, uids[i], &TensorEntry::uid);
    if (tensor == description.tensors.end()) {
      refuse("override uid ", uids[i], " is not that of a tensor which the graph uses");
    }
    tensor->dims = dims[i];
    tensor->strides = strides[i];
    // Callers pass the strides of a packed (token, head, column) array.
    if (const Dims& given = strides[i]; tensor->ragged_offset && given.size() == 3) {
      tensor->strides = {0, given[1], given[0], given[2]};
    }
  }
  check_structure(description);
  return description;
}

bool has_attention(const Description& description) {
  return std::ranges::any_of(description.nodes,
                             [](const Node& node) { return node.operation.starts_with("sdpa"); });
}

const char* name_of(fe::DataType_t type) { return kTypeNames.at(static_cast<std::size_t>(type)); }

fe::DataType_t checked_type(std::int64_t number) {
  if (number < 0 || number >= std::ssize(kTypeNames)) {
    refuse("a data type is ", number, ", which is not a member of DataType_t");
  }
  return static_cast<fe::DataType_t>(number);
}

std::string label_of(const TensorProperties& tensor) {
  const std::string uid = tensor.uid ? concat("uid ", *tensor.uid) : "no uid";
  return tensor.name.empty() ? concat("the tensor with ", uid)
                             : concat("tensor \"", tensor.name, "\" (", uid, ')');
}

}  // namespace treadle::cudnn
