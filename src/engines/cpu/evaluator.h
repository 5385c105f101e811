// Evaluates an expression on a batch of elements at a time, each operation as one vector loop.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "codegen/region.h"

namespace treadle::engines::cpu {

inline constexpr int kBatchElements = 512;
/// Loops run over whole groups of so many elements, and over whatever lies past the last.
inline constexpr int kBatchGroup = 16;
inline constexpr std::size_t kBatchBytes = kBatchElements * sizeof(double);

/// Fills the array `result` from as many arrays as the operation has arguments.
using BatchOperation = void (*)(void* result, const void* a, const void* b, const void* c,
                                int count);
/// Between evenly spaced elements of a tensor, and an array of the type that they are held in.
using BatchReader = void (*)(const void* from, std::int64_t stride, int count, void* to);
using BatchWriter = void (*)(const void* from, int count, void* to, std::int64_t stride);

/// The loops of one instruction set.
struct BatchKernels {
  /// `argument` is the held type of the term's first argument.
  BatchOperation (*operation)(const codegen::Term& term, DataType argument);
  BatchReader (*reader)(DataType type);
  BatchWriter (*writer)(DataType type);
};

extern const BatchKernels kBaselineBatches, kAvx2Batches;

const BatchKernels& batch_kernels(int vector_bytes);

/// Reads evenly spaced elements of an input, or makes up its positions. `reader` is for its type.
void read_access(const codegen::Access& access, BatchReader reader,
                 std::span<void* const> addresses, std::int64_t offset, std::int64_t stride,
                 int count, std::byte* to);

/// Immutable. Each thread brings scratch memory of its own, aligned to 8 bytes.
class Evaluator {
 public:
  /// `elements` is the most in a run, and a multiple of `kBatchGroup`.
  Evaluator(const codegen::Expression& expression, const BatchKernels& kernels,
            int elements = kBatchElements);

  [[nodiscard]] std::size_t scratch_bytes() const { return batches_ * batch_bytes_; }
  /// Sets the constants. Once is enough for any number of runs.
  void prepare(std::byte* scratch) const;
  /// Where the elements of an input go, in the type that they are held in. A run leaves them as
  /// they were.
  [[nodiscard]] std::byte* input(std::byte* scratch, int number) const {
    return scratch + number * batch_bytes_;
  }
  void run(std::byte* scratch, int count) const;
  [[nodiscard]] const std::byte* result(const std::byte* scratch, int number) const {
    return scratch + results_[number];
  }

 private:
  struct Instruction {
    BatchOperation operation;
    std::size_t result;
    std::array<std::size_t, 3> arguments;
  };
  struct Constant {
    codegen::Term term;
    std::size_t place;
  };

  std::vector<Instruction> instructions_;
  std::vector<Constant> constants_;
  std::vector<std::size_t> results_;
  std::size_t batch_bytes_;
  std::size_t batches_ = 0;
};

/// Calls `body(T{})` with the C++ type of a held type.
template <class Body>
auto with_held_type(DataType held, const Body& body) {
  switch (held) {
    case DataType::kFloat64:
      return body(double{});
    case DataType::kFloat32:
      return body(float{});
    case DataType::kInt64:
      return body(0LL);
    case DataType::kInt32:
      return body(0);
    default:
      return body(false);
  }
}

}  // namespace treadle::engines::cpu
