#include "arguments.h"

#include <string>

#include "treadle/error.h"

namespace treadle::python {

void refuse_value(std::string_view name, nb::handle value, std::string_view expected) {
  PyErr_Clear();
  throw InvalidArgument(std::string(name) + " is " + nb::repr(value).c_str() + ", but must be " +
                        std::string(expected));
}

bool to_bool(nb::handle value, const char* name) {
  const int truth = PyObject_IsTrue(value.ptr());
  if (truth < 0 || nb::isinstance<nb::str>(value)) refuse_value(name, value, "True or False");
  return truth != 0;
}

std::optional<double> to_optional_number(nb::handle value, const char* name) {
  if (value.is_none()) return std::nullopt;
  double number = 0;
  if (!nb::try_cast(value, number)) refuse_value(name, value, "a number or None");
  return number;
}

std::optional<std::int64_t> to_optional_integer(nb::handle value, const char* name) {
  if (value.is_none()) return std::nullopt;
  const std::int64_t integer = PyLong_AsLongLong(value.ptr());
  if (integer == -1 && PyErr_Occurred() != nullptr) {
    refuse_value(name, value, "a 64-bit integer or None");
  }
  return integer;
}

std::string_view to_optional_text(nb::handle value, const char* name) {
  if (value.is_none()) return {};
  Py_ssize_t size = 0;
  const char* text = PyUnicode_AsUTF8AndSize(value.ptr(), &size);
  if (text == nullptr) refuse_value(name, value, "a string or None");
  return {text, static_cast<std::size_t>(size)};
}

std::size_t to_choice(nb::handle value, const char* name,
                      std::initializer_list<const char*> choices) {
  if (nb::isinstance<nb::str>(value)) {
    std::size_t position = 0;
    for (const char* choice : choices) {
      if (PyUnicode_CompareWithASCIIString(value.ptr(), choice) == 0) return position;
      ++position;
    }
  }
  std::string expected;
  for (const char* choice : choices) {
    expected += std::string(expected.empty() ? "'" : " or '") + choice + "'";
  }
  refuse_value(name, value, expected);
}

}  // namespace treadle::python
