// The entry points of NVRTC.
#include <cstring>

#include "compiler.h"

namespace {

using namespace treadle::emulator;

constexpr int kSuccess = 0;
constexpr int kCompilationFailed = 6;

struct Compilation {
  Program program;
  std::string log;
  std::string image;
};

}  // namespace

extern "C" {

int nvrtcVersion(int* major, int* minor) {
  *major = 13;
  *minor = 0;
  return kSuccess;
}

const char* nvrtcGetErrorString(int result) {
  return result == kSuccess ? "NVRTC_SUCCESS" : "NVRTC_ERROR_COMPILATION";
}

int nvrtcCreateProgram(Compilation** compilation, const char* source, const char* /*name*/,
                       int header_count, const char* const* headers, const char* const* names) {
  *compilation = new Compilation();
  Program& program = (*compilation)->program;
  program.source = source;
  for (int i = 0; i < header_count; ++i) program.headers[names[i]] = headers[i];
  return kSuccess;
}

int nvrtcDestroyProgram(Compilation** compilation) {
  delete *compilation;
  *compilation = nullptr;
  return kSuccess;
}

int nvrtcCompileProgram(Compilation* compilation, int /*count*/, const char* const* /*options*/) {
  try {
    compilation->image = compile(compilation->program);
    return kSuccess;
  } catch (const std::exception& error) {
    compilation->log = error.what();
    return kCompilationFailed;
  }
}

int nvrtcGetProgramLogSize(const Compilation* compilation, std::size_t* size) {
  *size = compilation->log.size() + 1;
  return kSuccess;
}

int nvrtcGetProgramLog(const Compilation* compilation, char* log) {
  std::memcpy(log, compilation->log.c_str(), compilation->log.size() + 1);
  return kSuccess;
}

int nvrtcGetCUBINSize(const Compilation* compilation, std::size_t* size) {
  *size = compilation->image.size();
  return kSuccess;
}

int nvrtcGetCUBIN(const Compilation* compilation, char* image) {
  compilation->image.copy(image, compilation->image.size());
  return kSuccess;
}
}
