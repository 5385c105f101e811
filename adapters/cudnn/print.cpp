// A graph as JSON, for people to read.
#include <cmath>
#include <iomanip>

#include "description.h"
#include "support/text.h"

namespace treadle::cudnn {
namespace {

using support::concat;

std::string json(const std::string& text) {
  std::string result = "\"";
  for (const char letter : text) {
    if (static_cast<unsigned char>(letter) < ' ' || letter == '"' || letter == '\\') {
      result += concat("\\u", std::hex, std::setw(4), std::setfill('0'), static_cast<int>(letter));
    } else {
      result += letter;
    }
  }
  return result + '"';
}

std::string json(std::int64_t number) { return std::to_string(number); }

std::string json(double number) {
  const std::string text = concat(std::setprecision(9), number);
  return std::isfinite(number) ? text : json(text);
}

template <class Items, class Text>
std::string joined(const Items& items, const char* separator, Text text) {
  std::string result;
  for (const auto& item : items) result += (result.empty() ? "" : separator) + text(item);
  return result;
}

std::string json(const Dims& list) {
  return '[' + joined(list, ", ", [](std::int64_t number) { return json(number); }) + ']';
}

template <class... Kinds>
std::string json(const std::variant<Kinds...>& value) {
  return std::visit([](const auto& held) { return json(held); }, value);
}

template <class Map, class Text>
std::string object(const Map& map, Text text) {
  const auto member = [&](const auto& entry) {
    return json(entry.first) + ": " + text(entry.second);
  };
  return '{' + joined(map, ", ", member) + '}';
}

}  // namespace

std::string json_of(const Description& description) {
  const auto uid = [&](Index index) { return json(description.tensors[index].uid.value()); };
  const auto tensor_text = [&](const TensorEntry& tensor) {
    return concat(std::boolalpha, R"({"uid": )", tensor.uid.value(), R"(, "name": )",
                  json(tensor.name), R"(, "data_type": ")", name_of(tensor.type), R"(", "dim": )",
                  json(tensor.dims), R"(, "stride": )", json(tensor.strides), R"(, "is_virtual": )",
                  tensor.is_virtual, R"(, "is_pass_by_value": )", tensor.is_pass_by_value,
                  tensor.value ? R"(, "value": )" + json(*tensor.value) : "",
                  tensor.ragged_offset ? R"(, "ragged_offset": )" + uid(*tensor.ragged_offset) : "",
                  '}');
  };
  const auto node_text = [&](const Node& node) {
    return concat(R"({"operation": )", json(node.operation), R"(, "name": )", json(node.name),
                  R"(, "inputs": )", object(node.inputs, uid), R"(, "outputs": )",
                  object(node.outputs, uid), R"(, "attributes": )",
                  object(node.attributes, [](const Attribute& value) { return json(value); }), '}');
  };
  return concat("{\n  \"nodes\": [\n    ", joined(description.nodes, ",\n    ", node_text),
                "\n  ],\n  \"tensors\": [\n    ",
                joined(description.tensors, ",\n    ", tensor_text), "\n  ]\n}");
}

}  // namespace treadle::cudnn
