// Finds and opens NVRTC. The part of its API that Treadle calls is declared here, so that building
// needs no toolkit.
#pragma once

#include <cstddef>
#include <string>

namespace treadle::runtime {

namespace rtc {

using Result = int;
using Program = void*;

inline constexpr Result kSuccess = 0;

}  // namespace rtc

/// X(member, exported symbol, result, parameters).
// clang-format off
#define TREADLE_NVRTC_FUNCTIONS(X)                                                                 \
  X(get_version, nvrtcVersion, rtc::Result, (int* major, int* minor))                              \
  X(error_string, nvrtcGetErrorString, const char*, (rtc::Result result))                          \
  X(create, nvrtcCreateProgram, rtc::Result,                                                       \
    (rtc::Program* program, const char* text, const char* name, int header_count,                  \
     const char* const* header_texts, const char* const* header_names))                            \
  X(destroy, nvrtcDestroyProgram, rtc::Result, (rtc::Program* program))                            \
  X(compile, nvrtcCompileProgram, rtc::Result,                                                     \
    (rtc::Program program, int option_count, const char* const* options))                          \
  X(log_size, nvrtcGetProgramLogSize, rtc::Result, (rtc::Program program, std::size_t* bytes))     \
  X(log, nvrtcGetProgramLog, rtc::Result, (rtc::Program program, char* log))                       \
  X(cubin_size, nvrtcGetCUBINSize, rtc::Result, (rtc::Program program, std::size_t* bytes))        \
  X(cubin, nvrtcGetCUBIN, rtc::Result, (rtc::Program program, char* cubin))
// clang-format on

struct Nvrtc {
// NOLINTNEXTLINE(bugprone-macro-parentheses)
#define TREADLE_MEMBER(member, symbol, result, parameters) result(*member) parameters = nullptr;
  TREADLE_NVRTC_FUNCTIONS(TREADLE_MEMBER)
#undef TREADLE_MEMBER

  // Only for a GPU that is newer than the library. The tests' stand-ins lack them.
  rtc::Result (*count_architectures)(int* count) = nullptr;
  rtc::Result (*list_architectures)(int* capabilities) = nullptr;
  decltype(cubin_size) ptx_size = nullptr;
  decltype(cubin) ptx = nullptr;

  /// 12040 for 12.4, as the driver counts.
  int version = 0;
  std::string path;
  /// A fingerprint of the file. It tells apart two builds that report one version.
  std::string identity;
};

/// Opens NVRTC on first use. Throws Error, naming every library tried, if none is usable.
const Nvrtc& nvrtc();

/// The identity that `nvrtc()` has, or will have if the first library found is usable. A cache hit
/// needs no more, which saves opening 100 MB of compiler.
std::string expected_nvrtc_identity();

}  // namespace treadle::runtime
