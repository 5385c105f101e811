// A graph as JSON, for people to read.
#include <cmath>
#include <cstdlib>
#include <fstream>
#include <iomanip>
#include <iostream>
#include <mutex>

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

/// What cuDNN Frontend's log calls an attention node. Empty for any other.
std::string tag_member(const std::string& operation) {
  static const std::map<std::string, std::string> kTags = {
      {"sdpa", "SDPA"},
      {"sdpa_backward", "SDPA_BWD"},
      {"sdpa_fp8", "SDPA_FP8_FWD"},
      {"sdpa_fp8_backward", "SDPA_FP8_BWD"},
      {"sdpa_mxfp8", "SDPA_MXFP8_FWD"},
      {"sdpa_mxfp8_backward", "SDPA_MXFP8_BWD"}};
  const auto tag = kTags.find(operation);
  return tag == kTags.end() ? "" : R"(, "tag": )" + json(tag->second);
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
    return concat(R"({"operation": )", json(node.operation), tag_member(node.operation),
                  R"(, "name": )", json(node.name), R"(, "inputs": )", object(node.inputs, uid),
                  R"(, "outputs": )", object(node.outputs, uid), R"(, "attributes": )",
                  object(node.attributes, [](const Attribute& value) { return json(value); }), '}');
  };
  const std::string context =
      concat(R"({"io_data_type": ")", name_of(description.io_type),
             R"(", "intermediate_data_type": ")", name_of(description.intermediate_type),
             R"(", "compute_data_type": ")", name_of(description.compute_type), R"("})");
  return concat("{\n  \"context\": ", context, ",\n  \"nodes\": [\n    ",
                joined(description.nodes, ",\n    ", node_text), "\n  ],\n  \"tensors\": [\n    ",
                joined(description.tensors, ",\n    ", tensor_text), "\n  ]\n}");
}

void log_if_asked(const Description& description) {
  const char* const level = std::getenv("CUDNN_FRONTEND_LOG_INFO");
  const char* const path = std::getenv("CUDNN_FRONTEND_LOG_FILE");
  if (level == nullptr || path == nullptr || std::strtol(level, nullptr, 10) <= 0) return;
  std::string line = json_of(description);
  std::erase(line, '\n');
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  const std::string_view name = path;
  if (name == "stdout" || name == "stderr") {
    (name == "stdout" ? std::cout : std::cerr) << line << '\n' << std::flush;
  } else {
    std::ofstream(path, std::ios::app) << line << '\n';
  }
}

}  // namespace treadle::cudnn
