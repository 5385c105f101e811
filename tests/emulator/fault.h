#pragma once

#include <sstream>
#include <stdexcept>
#include <string>

#include "device/instructions.h"

namespace treadle::emulator {

/// Something that a GPU or its driver would refuse, hang on or get wrong.
class Fault : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

template <class... Parts>
std::string text(const Parts&... parts) {
  std::ostringstream stream;
  (stream << ... << parts);
  return stream.str();
}

inline std::string hex(u64 value) { return text("0x", std::hex, value); }

template <class... Parts>
[[noreturn]] void fail(const Parts&... parts) {
  throw Fault(text(parts...));
}

}  // namespace treadle::emulator
