// Compiles a kernel for the host, against the stand-ins in device/.
#pragma once

#include <map>
#include <string>

namespace treadle::emulator {

inline constexpr const char* kEntryPrefix = "treadle_entry_";

struct Program {
  std::string source;
  /// By the name that includes them.
  std::map<std::string, std::string> headers;
};

/// Returns the bytes of a shared object. A fault holds the compiler's messages.
std::string compile(const Program& program);

}  // namespace treadle::emulator
