// Scalar arguments, converted with errors that name the argument.
#pragma once

#include <nanobind/nanobind.h>

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <optional>
#include <string_view>

namespace treadle::python {

namespace nb = nanobind;

/// Throws InvalidArgument: "<name> is <value>, but must be <expected>".
[[noreturn]] void refuse_value(std::string_view name, nb::handle value, std::string_view expected);

bool to_bool(nb::handle value, const char* name);
std::optional<double> to_optional_number(nb::handle value, const char* name);
std::optional<std::int64_t> to_optional_integer(nb::handle value, const char* name);
/// Empty for None. Lives as long as `value`.
std::string_view to_optional_text(nb::handle value, const char* name);
/// The position of `value` among `choices`.
std::size_t to_choice(nb::handle value, const char* name,
                      std::initializer_list<const char*> choices);

}  // namespace treadle::python
