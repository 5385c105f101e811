// Writes the few lines of source that instantiate a kernel.
#pragma once

#include <string>
#include <type_traits>

#include "runtime/kernel.h"

namespace treadle::engines {

/// A braced list of designated initialisers.
class FieldList {
 public:
  FieldList& add(const char* name, const std::string& value) {
    text_.append(" .").append(name).append(" = ").append(value).append(",");
    return *this;
  }
  FieldList& add(const char* name, int value) { return add(name, std::to_string(value)); }
  FieldList& add(const char* name, bool value) {
    return add(name, std::string(value ? "true" : "false"));
  }

  [[nodiscard]] std::string text() const { return "{" + text_ + " }"; }

 private:
  std::string text_;
};

struct KernelText {
  std::string entry;
  /// Below kernels/.
  std::string header;
  std::string name_space;
  std::string parameter_type;
  std::string declarations = {};
  /// Threads in a block, and perhaps blocks on an SM.
  std::string launch_bounds;
  /// May use `parameters`.
  std::string body;
};

inline runtime::KernelSource source_for(const KernelText& kernel, const std::string& architecture) {
  return {.entry = kernel.entry,
          .text = "#include \"" + kernel.header + "\"\nusing namespace " + kernel.name_space +
                  ";\n" + kernel.declarations +
                  "\nextern \"C\" __global__ void __launch_bounds__(" + kernel.launch_bounds +
                  ")\n" + kernel.entry + "(const __grid_constant__ " + kernel.parameter_type +
                  " parameters) {\n  " + kernel.body + "\n}\n",
          .architecture = architecture};
}

inline runtime::KernelSource sm90_source(const KernelText& kernel) {
  return source_for(kernel, "sm_90a");
}

/// For a kernel that runs on any GPU. `capability` is 90 for compute capability 9.0.
inline runtime::KernelSource portable_source(const KernelText& kernel, int capability) {
  return source_for(kernel, "sm_" + std::to_string(capability));
}

}  // namespace treadle::engines
