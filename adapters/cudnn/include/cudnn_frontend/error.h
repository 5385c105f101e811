#pragma once

#include <exception>
#include <ostream>
#include <string>
#include <utility>

#include "cudnn_frontend/generic_graph.h"

namespace cudnn_frontend {

struct [[nodiscard]] error_object {
  error_code_t code = error_code_t::OK;
  std::string err_msg;

  error_object() = default;
  error_object(error_code_t error_code, std::string message)
      : code(error_code), err_msg(std::move(message)) {}

  [[nodiscard]] error_code_t get_code() const { return code; }
  [[nodiscard]] const std::string& get_message() const { return err_msg; }
  [[nodiscard]] bool is_good() const { return code == error_code_t::OK; }
  [[nodiscard]] bool is_bad() const { return !is_good(); }
  bool operator==(error_code_t other) const { return code == other; }
  bool operator!=(error_code_t other) const { return code != other; }
};
using error_t = error_object;

inline std::ostream& operator<<(std::ostream& out, error_code_t code) {
  return out << "error code " << static_cast<int>(code);
}

inline std::ostream& operator<<(std::ostream& out, const error_t& error) {
  return error.is_good() ? out << "OK" : out << error.code << ": " << error.err_msg;
}

namespace detail {

/// Runs `action`. `invalid` is the code for a wrong request, `failed` for any other failure.
template <class Action>
error_t attempt(Action action, error_code_t invalid = error_code_t::INVALID_VALUE,
                error_code_t failed = error_code_t::GRAPH_EXECUTION_PLAN_CREATION_FAILED) {
  try {
    action();
    return {};
  } catch (const treadle::Unsupported& error) {
    return {error_code_t::GRAPH_NOT_SUPPORTED, error.what()};
  } catch (const treadle::cudnn::MissingAttribute& error) {
    return {error_code_t::ATTRIBUTE_NOT_SET, error.what()};
  } catch (const treadle::InvalidArgument& error) {
    return {invalid, error.what()};
  } catch (const std::exception& error) {
    return {failed, error.what()};
  }
}

}  // namespace detail
}  // namespace cudnn_frontend
