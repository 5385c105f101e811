// Runs small kernels on the device that TREADLE_TEST_DEVICE names: emulator (the default) or cuda.
#pragma once

#include <gtest/gtest.h>

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "../emulator/treadle_emulator.h"
#include "kernels/parameters.h"
#include "runtime/driver.h"
#include "runtime/kernel.h"
#include "runtime/tensor_map.h"
#include "treadle/error.h"

namespace treadle::tile {

bool is_emulated();

/// The files of kernels/, by name.
const std::map<std::string, std::string>& kernel_files();

/// `text` defines a kernel called `test` that takes `Parameters`.
runtime::KernelSource source_of(const std::string& text);

/// Makes device 0 current for the rest of this thread's life, the first time it is called.
void use_device();

/// Launches on device 0 and waits.
void run(const std::string& text, const runtime::LaunchShape& shape, const Parameters& parameters);

/// What every test kernel gets.
inline constexpr int kSharedBytes = 64 * 1024;

/// For the tests that make sense only in the emulator. On a GPU, a filter leaves out every test
/// with Emulated in its name.
class Emulated : public testing::Test {
 protected:
  void SetUp() override;
  void TearDown() override;

  /// One of the functions of treadle_emulator.h.
  static void* emulator_function(const char* name);
  static void set_seed(std::uint64_t seed);
  static std::int64_t counter(const char* name);
};

#define TREADLE_EMULATOR_CALL(name)                     \
  reinterpret_cast<decltype(&treadle_emulator_##name)>( \
      emulator_function("treadle_"                      \
                        "emulator_" #name))

/// The message of the `Error` that `action` throws, or "no error".
template <class Action>
std::string error_of(Action action) {
  try {
    action();
  } catch (const Error& error) {
    return error.what();
  }
  return "no error";
}

/// Whether an extended regular expression matches some part of `text`.
testing::AssertionResult matches(const std::string& text, const std::string& pattern);

/// Device memory on the current device.
template <class T>
class Buffer {
 public:
  explicit Buffer(const std::vector<T>& values) : size_(values.size()) {
    use_device();
    runtime::check(runtime::driver().allocate(&address_, bytes()), "allocating");
    runtime::check(runtime::driver().copy_to_device(address_, values.data(), bytes()), "copying");
  }
  Buffer(std::size_t size, T value) : Buffer(std::vector<T>(size, value)) {}
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;
  ~Buffer() { runtime::driver().release(address_); }

  [[nodiscard]] T* data() const { return reinterpret_cast<T*>(address_); }
  [[nodiscard]] std::size_t bytes() const { return size_ * sizeof(T); }

  [[nodiscard]] std::vector<T> read() const {
    std::vector<T> values(size_);
    runtime::check(runtime::driver().copy_to_host(values.data(), address_, bytes()), "copying");
    return values;
  }

 private:
  runtime::cu::Address address_ = 0;
  std::size_t size_;
};

/// A dense row-major matrix, as a map of rank 5.
runtime::TensorMapSpec matrix_map(DataType type, int rows, int columns, int box_rows,
                                  int box_columns, int swizzle_bytes);

TensorMap encode(const runtime::TensorMapSpec& spec, const void* base);

/// Says where two arrays first differ, and in how many places.
template <class T>
testing::AssertionResult same(const std::vector<T>& actual, const std::vector<T>& expected) {
  if (actual.size() != expected.size()) return testing::AssertionFailure() << "the sizes differ";
  testing::AssertionResult failure = testing::AssertionFailure();
  int differences = 0;
  for (std::size_t i = 0; i < actual.size(); ++i) {
    if (actual[i] != expected[i] && ++differences <= 4) {
      failure << "[" << i << "] is " << actual[i] << ", not " << expected[i] << "; ";
    }
  }
  if (differences == 0) return testing::AssertionSuccess();
  return failure << differences << " of " << actual.size() << " differ";
}

}  // namespace treadle::tile
