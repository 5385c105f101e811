#include "node.h"

#include <array>

namespace treadle::onnx {
namespace {

template <class Object, class Item>
std::vector<Item> list(ort::Status* (*count)(const Object*, std::size_t*),
                       ort::Status* (*fill)(const Object*, Item*, std::size_t),
                       const Object* object) {
  std::vector<Item> items(ort::get(count, object));
  if (!items.empty()) ort::check(fill(object, items.data(), items.size()));
  return items;
}

std::string text_or_empty(const char* text) { return text == nullptr ? "" : text; }

int element_type_of(const ort::ValueInfo* value) {
  const ort::Api& api = ort::api();
  const ort::TypeInfo* type = nullptr;
  if (ort::Status* failure = api.value_type(value, &type)) api.destroy_status(failure);
  const ort::TensorInfo* tensor = type == nullptr ? nullptr : ort::get(api.tensor_info, type);
  return tensor == nullptr ? 0 : ort::get(api.element_type, tensor);
}

std::vector<Port> ports_of(const std::vector<const ort::ValueInfo*>& values) {
  std::vector<Port> ports(values.size());
  for (std::size_t i = 0; i < values.size(); ++i) {
    if (values[i] == nullptr) continue;
    ports[i] = {ort::get(ort::api().value_name, values[i]), element_type_of(values[i])};
  }
  return ports;
}

template <class Value>
Value number_of(const ort::Attribute* attribute, ort::AttributeType type) {
  Value value = {};
  std::size_t bytes = 0;
  ort::check(ort::api().read_attribute(attribute, type, &value, sizeof(value), &bytes));
  return value;
}

std::string text_of(const ort::Attribute* attribute) {
  const ort::Api& api = ort::api();
  constexpr auto kText = ort::AttributeType::kText;
  std::size_t bytes = 0;
  // Without room it fails, and tells the size.
  if (ort::Status* failure = api.read_attribute(attribute, kText, nullptr, 0, &bytes)) {
    api.destroy_status(failure);
  }
  std::string text(bytes, '\0');
  if (bytes > 0) ort::check(api.read_attribute(attribute, kText, text.data(), bytes, &bytes));
  return text;
}

}  // namespace

std::optional<DataType> type_of(int number) {
  constexpr std::array<std::pair<int, DataType>, 9> kTypes = {{{1, DataType::kFloat32},
                                                               {2, DataType::kUInt8},
                                                               {3, DataType::kInt8},
                                                               {6, DataType::kInt32},
                                                               {7, DataType::kInt64},
                                                               {9, DataType::kBool},
                                                               {10, DataType::kFloat16},
                                                               {11, DataType::kFloat64},
                                                               {16, DataType::kBFloat16}}};
  for (const auto& [known, type] : kTypes) {
    if (known == number) return type;
  }
  return std::nullopt;
}

Node::Node(const ort::Node* node) : handle(node) {
  const ort::Api& api = ort::api();
  name = text_or_empty(ort::get(api.node_name, node));
  const std::string domain = text_or_empty(ort::get(api.node_domain, node));
  if (domain.empty() || domain == "ai.onnx") op = ort::get(api.node_operator, node);
  version = ort::get(api.node_version, node);
  is_taken = !text_or_empty(ort::get(api.node_provider, node)).empty();
  inputs = ports_of(list(api.input_count, api.inputs, node));
  outputs = ports_of(list(api.output_count, api.outputs, node));
  captured = ports_of(list(api.captured_count, api.captured, node));
  if (op != kAttention && op != kScatter) return;

  for (const ort::Attribute* given : list(api.attribute_count, api.attributes, node)) {
    auto& value = attributes[ort::get(api.attribute_name, given)];
    const ort::AttributeType type = ort::get(api.attribute_type, given);
    if (type == ort::AttributeType::kInteger) value = number_of<std::int64_t>(given, type);
    if (type == ort::AttributeType::kReal) value = number_of<float>(given, type);
    if (type == ort::AttributeType::kText) value = text_of(given);
  }
}

Port Node::input(std::size_t index) const { return index < inputs.size() ? inputs[index] : Port{}; }

Port Node::output(std::size_t index) const {
  return index < outputs.size() ? outputs[index] : Port{};
}

std::vector<Node> nodes_of(const ort::Graph* graph) {
  const std::vector handles = list(ort::api().node_count, ort::api().nodes, graph);
  return {handles.begin(), handles.end()};
}

}  // namespace treadle::onnx
