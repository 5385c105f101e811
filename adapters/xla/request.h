// One call, as the text that treadle.jax writes into an XLA program:
//
//   attention query=bfloat16[2,64,8,128] key=... value=... is_causal=1 -> out lse
//
// The text says everything, so a program that another process compiled or exported runs here too.
// Such programs are stored, so a word never changes its meaning.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "treadle/tensor.h"

namespace treadle::xla {

class Request {
 public:
  explicit Request(std::string_view text);

  std::string operation;
  /// Row-major arrays, in the order of the call's operands.
  std::vector<TensorSpec> inputs;
  /// The names of the call's results, in their order.
  std::vector<std::string> results;

  // Each of these uses its option up.
  std::optional<std::string> word(const std::string& name);
  std::optional<double> number(const std::string& name);
  std::optional<std::int64_t> integer(const std::string& name);
  bool flag(const std::string& name) { return integer(name).value_or(0) != 0; }
  /// The position of the option among `choices`, or 0 without it.
  int choice(const std::string& name, const std::vector<std::string>& choices);

  /// Refuses an option that is left, such as one of a later release.
  void check_options_are_used() const;

 private:
  std::map<std::string, std::string> options_;
};

}  // namespace treadle::xla
