#include "harness.h"

#include <dlfcn.h>
#include <regex.h>

#include <cstdlib>
#include <iostream>

#include "runtime/context.h"

namespace treadle::tile {
namespace {

std::string device_name() {
  const char* name = std::getenv("TREADLE_TEST_DEVICE");
  return name == nullptr ? "emulator" : name;
}

/// Returns false, having said why, if there is nothing to run the tests on.
bool choose_device() {
  if (device_name() == "cuda") {
    // What follows the dash in a filter is left out.
    const std::string filter = GTEST_FLAG_GET(filter);
    const bool has_dash = filter.find('-') != std::string::npos;
    GTEST_FLAG_SET(filter, filter + (has_dash ? ":" : "-") + "*Emulated*");
    return true;
  }
#ifdef TREADLE_EMULATOR
  if (is_emulated()) {
    setenv("TREADLE_CUDA_DRIVER", TREADLE_EMULATOR, 1);
    setenv("TREADLE_NVRTC", TREADLE_EMULATOR, 1);
    return true;
  }
#endif
  std::cout << "Skipped: TREADLE_TEST_DEVICE is " << device_name()
            << ", and these tests need cuda, or emulator in a build that has it.\n";
  return false;
}

}  // namespace

bool is_emulated() { return device_name() == "emulator"; }

const std::map<std::string, std::string>& kernel_files() {
  static const std::map<std::string, std::string> kFiles = {
#include "test_kernels.inc"
  };
  return kFiles;
}

runtime::KernelSource source_of(const std::string& text) {
  return {"test", kernel_files().at("parameters.h") + text, "sm_90a"};
}

void run(const std::string& text, const runtime::LaunchShape& shape, const Parameters& parameters) {
  use_device();
  runtime::load_kernel(source_of(text), kSharedBytes, 0).launch(shape, &parameters, nullptr);
  runtime::check(runtime::driver().synchronize(), "running a kernel");
}

void use_device() { thread_local const runtime::ContextScope scope(runtime::primary_context(0)); }

void Emulated::SetUp() { ASSERT_TRUE(is_emulated()) << "the fixture's name must contain Emulated"; }

void Emulated::TearDown() {
  if (is_emulated()) set_seed(0);
}

void* Emulated::emulator_function(const char* name) {
  static void* const library = dlopen(runtime::driver().path.c_str(), RTLD_NOW);
  return dlsym(library, name);
}

void Emulated::set_seed(std::uint64_t seed) { TREADLE_EMULATOR_CALL(set_seed)(seed); }

std::int64_t Emulated::counter(const char* name) { return TREADLE_EMULATOR_CALL(counter)(name); }

testing::AssertionResult matches(const std::string& text, const std::string& pattern) {
  regex_t expression;
  if (regcomp(&expression, pattern.c_str(), REG_EXTENDED | REG_NOSUB) != 0) {
    return testing::AssertionFailure() << "bad pattern: " << pattern;
  }
  const bool found = regexec(&expression, text.c_str(), 0, nullptr, 0) == 0;
  regfree(&expression);
  if (found) return testing::AssertionSuccess();
  return testing::AssertionFailure() << text << "\ndoes not match\n" << pattern;
}

runtime::TensorMapSpec matrix_map(DataType type, int rows, int columns, int box_rows,
                                  int box_columns, int swizzle_bytes) {
  const std::uint64_t row_bytes = columns * (type == DataType::kFloat32 ? 4 : 2);
  const std::uint64_t bytes = rows * row_bytes;
  return {.type = type,
          .rank = 5,
          .extents = {static_cast<u32>(columns), static_cast<u32>(rows), 1, 1, 1},
          .strides = {row_bytes, bytes, bytes, bytes},
          .box = {static_cast<u32>(box_columns), static_cast<u32>(box_rows), 1, 1, 1},
          .swizzle_bytes = swizzle_bytes,
          .footprint = bytes};
}

TensorMap encode(const runtime::TensorMapSpec& spec, const void* base) {
  TensorMap map = {};
  runtime::encode_tensor_map(spec, base, map);
  // A copy, because GCC 12 does not always align the place where a result is returned.
  return {map};
}

}  // namespace treadle::tile

int main(int argc, char** argv) {
  testing::InitGoogleTest(&argc, argv);
  setenv("TREADLE_CACHE_DIR", TREADLE_TEST_CACHE, 0);
  return treadle::tile::choose_device() ? RUN_ALL_TESTS() : 0;
}
