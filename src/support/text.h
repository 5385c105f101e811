// Builds messages. Nothing here belongs on a path that succeeds.
#pragma once

#include <cstdint>
#include <locale>
#include <sstream>
#include <string>
#include <vector>

#include "treadle/error.h"

namespace treadle::support {

template <class Part>
void print(std::ostream& out, const Part& part) {
  out << part;
}

/// Dims or strides, as "(2, 8, 64)".
inline void print(std::ostream& out, const std::vector<std::int64_t>& values) {
  out << '(';
  for (std::size_t i = 0; i < values.size(); ++i) out << (i == 0 ? "" : ", ") << values[i];
  out << ')';
}

template <class... Parts>
[[gnu::cold]] std::string concat(const Parts&... parts) {
  std::ostringstream out;
  out.imbue(std::locale::classic());
  (print(out, parts), ...);
  return out.str();
}

template <class... Parts>
[[noreturn, gnu::cold]] void refuse(const Parts&... parts) {
  throw InvalidArgument(concat(parts...));
}

}  // namespace treadle::support
