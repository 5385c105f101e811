// The enumerations that Python gives by name.
#pragma once

#include <string>

#include "graph/pointwise.h"
#include "treadle/error.h"
#include "treadle/tensor.h"

namespace treadle::python {

template <class Enum, class NameOf>
Enum named(const std::string& name, Enum last, const NameOf& name_of) {
  for (int i = 0; i <= static_cast<int>(last); ++i) {
    if (name == name_of(static_cast<Enum>(i))) return static_cast<Enum>(i);
  }
  throw InvalidArgument("nothing is called " + name);
}

inline DataType type_named(const std::string& name) {
  return named(name, DataType::kFloat8E8M0, name_of);
}

inline Pointwise pointwise_named(const std::string& name) {
  return named(name, Pointwise::kHash, [](Pointwise each) { return graph::facts_of(each).name; });
}

}  // namespace treadle::python
