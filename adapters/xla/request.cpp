#include "xla/request.h"

#include <algorithm>
#include <charconv>
#include <utility>

#include "treadle/error.h"

namespace treadle::xla {
namespace {

/// Removes the text up to the first `separator`, and that too.
std::string_view take_until(std::string_view& text, char separator) {
  const std::string_view first = text.substr(0, text.find(separator));
  text.remove_prefix(std::min(first.size() + 1, text.size()));
  return first;
}

template <class Number>
Number parse_number(std::string_view text, const std::string& name, const char* expected) {
  Number value = {};
  const char* const end = text.data() + text.size();
  const auto [stop, error] = std::from_chars(text.data(), end, value);
  if (error == std::errc() && stop == end) return value;
  throw InvalidArgument(name + " is " + std::string(text) + ", but must be " + expected);
}

DataType parse_type(std::string_view text, const std::string& name) {
  using enum DataType;
  for (const DataType type : {kBFloat16, kFloat16, kFloat32, kFloat64, kInt32, kInt64, kBool}) {
    if (text == name_of(type)) return type;
  }
  throw InvalidArgument(name + " has type " + std::string(text) +
                        "; treadle.jax takes float16, bfloat16, float32, float64, int32, int64 "
                        "and bool");
}

TensorSpec parse_array(std::string_view text, const std::string& name) {
  TensorSpec array = {.type = parse_type(take_until(text, '['), name), .name = name};
  for (std::string_view dims = take_until(text, ']'); !dims.empty();) {
    array.dims.push_back(
        parse_number<std::int64_t>(take_until(dims, ','), "a dim of " + name, "a known integer"));
  }
  return array;
}

}  // namespace

Request::Request(std::string_view text) : operation(take_until(text, ' ')) {
  while (!text.empty()) {
    std::string_view value = take_until(text, ' ');
    if (value == "->") break;
    const std::string name(take_until(value, '='));
    if (value.ends_with(']')) {
      inputs.push_back(parse_array(value, name));
    } else {
      options_.emplace(name, value);
    }
  }
  while (!text.empty()) results.emplace_back(take_until(text, ' '));
}

std::optional<std::string> Request::word(const std::string& name) {
  auto option = options_.extract(name);
  return option ? std::optional(std::move(option.mapped())) : std::nullopt;
}

std::optional<double> Request::number(const std::string& name) {
  const auto text = word(name);
  return text ? std::optional(parse_number<double>(*text, name, "a number")) : std::nullopt;
}

std::optional<std::int64_t> Request::integer(const std::string& name) {
  const auto text = word(name);
  if (!text) return std::nullopt;
  return parse_number<std::int64_t>(*text, name, "an integer of 64 bits");
}

int Request::choice(const std::string& name, const std::vector<std::string>& choices) {
  const std::string given = word(name).value_or(choices.front());
  const auto found = std::ranges::find(choices, given);
  if (found != choices.end()) return static_cast<int>(found - choices.begin());
  std::string message = name + " is '" + given + "', but must be one of";
  for (const std::string& each : choices) message += " '" + each + "'";
  throw InvalidArgument(message);
}

void Request::check_options_are_used() const {
  if (options_.empty()) return;
  throw Unsupported(operation + " has no option " + options_.begin()->first +
                    " in this release of Treadle");
}

}  // namespace treadle::xla
