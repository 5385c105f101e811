// The files of kernels/, which the build embeds in the library as text.
#pragma once

#include <span>

namespace treadle::runtime {

struct EmbeddedFile {
  /// The path below kernels/.
  const char* name;
  const char* text;
};

std::span<const EmbeddedFile> embedded_files();
/// SHA-256 over every name and text.
const char* embedded_digest();

}  // namespace treadle::runtime
