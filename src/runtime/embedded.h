// The files of kernels/, which the build embeds in the library as text.
#pragma once

#include <span>

namespace treadle::runtime {

struct EmbeddedFile {
  /// The path below kernels/.
  const char* name;
  const char* text;
  /// SHA-256 of the text.
  const char* digest;
  /// Its `#include` directives alone, so that making a key reads no text.
  const char* includes;
};

std::span<const EmbeddedFile> embedded_files();

}  // namespace treadle::runtime
