#include <numeric>

#include "harness.h"
#include "matrix.h"
#include "tile/row_window.h"

namespace treadle::tile {
namespace {

constexpr int kRows = 40;
constexpr int kColumns = 200;
constexpr int kBoxRows = 16;
constexpr u16 kUntouched = 0xdead;

/// 1, 2, 3 and so on: no two elements are alike, and none looks like the fill.
std::vector<u16> numbered(int count) {
  std::vector<u16> values(count);
  std::iota(values.begin(), values.end(), 1);
  return values;
}

Parameters describe(Action action, const TensorMap& map, const std::array<int, 5>& at, int bytes) {
  Parameters parameters = {};
  parameters.action = action;
  parameters.maps[0] = map;
  parameters.count = bytes;
  std::copy(at.begin(), at.end(), parameters.at);
  return parameters;
}

/// Returns shared memory after the load.
std::vector<u16> load(const TensorMap& map, const std::array<int, 5>& at, int elements,
                      Action action = Action::kLoad) {
  const Buffer<u16> shared(elements, kUntouched);
  Parameters parameters = describe(action, map, at, 2 * elements);
  parameters.outputs[0] = shared.data();
  run(kernel_files().at("tma.cuh"), {.threads = 128}, parameters);
  return shared.read();
}

template <class T>
void store(Action action, const TensorMap& map, const std::array<int, 5>& at,
           const std::vector<T>& box) {
  const Buffer<T> shared(box);
  Parameters parameters = describe(action, map, at, static_cast<int>(shared.bytes()));
  parameters.inputs[0] = shared.data();
  run(kernel_files().at("tma.cuh"), {.threads = 128}, parameters);
}

/// The parameter is the swizzle's width.
class TmaSwizzle : public testing::TestWithParam<int> {
 protected:
  static int box_columns() { return GetParam() == 0 ? 24 : GetParam() / 2; }

  static TensorMap map_of(const Buffer<u16>& matrix) {
    return encode(
        matrix_map(DataType::kFloat16, kRows, kColumns, kBoxRows, box_columns(), GetParam()),
        matrix.data());
  }

  /// Calls `visit(index in shared memory, index in the matrix)` for each element in bounds.
  template <class Visit>
  static void for_each_element(int first_row, int first_column, int rows, Visit visit) {
    for (int row = 0; row < rows; ++row) {
      for (int column = 0; column < box_columns(); ++column) {
        const int r = first_row + row;
        const int c = first_column + column;
        if (r < 0 || r >= kRows || c < 0 || c >= kColumns) continue;
        visit(GetParam() == 0 ? row * box_columns() + column
                              : swizzled_index(row, column, GetParam()),
              r * kColumns + c);
      }
    }
  }

  static std::vector<u16> expected_box(int first_row, int first_column, int rows = kBoxRows) {
    std::vector<u16> box(rows * box_columns(), 0);
    for_each_element(first_row, first_column, rows,
                     [&](int shared, int global) { box[shared] = global + 1; });
    return box;
  }
};

TEST_P(TmaSwizzle, LoadLaysOutTheBox) {
  const Buffer<u16> matrix(numbered(kRows * kColumns));
  EXPECT_TRUE(same(load(map_of(matrix), {8, 3}, kBoxRows * box_columns()), expected_box(3, 8)));
}

TEST_P(TmaSwizzle, LoadFillsWhatIsOutOfBoundsWithZeros) {
  const Buffer<u16> matrix(numbered(kRows * kColumns));
  for (const auto& [row, column] : {std::pair(kRows - 5, kColumns - 8), {-3, -8}, {kRows, 0}}) {
    EXPECT_TRUE(same(load(map_of(matrix), {column, row}, kBoxRows * box_columns()),
                     expected_box(row, column)))
        << "from row " << row;
  }
}

TEST_P(TmaSwizzle, StoreUndoesTheLayoutAndClips) {
  const std::vector<u16> box = numbered(kBoxRows * box_columns());
  for (const auto& [row, column] : {std::pair(3, 8), {kRows - 5, kColumns - 8}}) {
    std::vector<u16> expected(kRows * kColumns + 4096, kUntouched);
    const Buffer<u16> matrix(expected);
    store(Action::kStore, map_of(matrix), {column, row}, box);
    for_each_element(row, column, kBoxRows,
                     [&](int shared, int global) { expected[global] = box[shared]; });
    EXPECT_TRUE(same(matrix.read(), expected)) << "from row " << row;
  }
}

TEST_P(TmaSwizzle, MulticastGivesBothBlocksBothHalves) {
  const int elements = kBoxRows * box_columns();
  const Buffer<u16> matrix(numbered(kRows * kColumns));
  const Buffer<u16> shared(4 * elements, kUntouched);
  Parameters parameters = describe(Action::kMulticast, map_of(matrix), {16, 10}, 2 * elements);
  parameters.width = kBoxRows;
  parameters.outputs[0] = shared.data();
  run(kernel_files().at("tma.cuh"), {.blocks = 2, .threads = 128, .cluster = 2}, parameters);

  const std::vector<u16> one_block = expected_box(10, 16, 2 * kBoxRows);
  std::vector<u16> expected = one_block;
  expected.insert(expected.end(), one_block.begin(), one_block.end());
  EXPECT_TRUE(same(shared.read(), expected));
}

INSTANTIATE_TEST_SUITE_P(Bytes, TmaSwizzle, testing::Values(0, 32, 64, 128),
                         testing::PrintToStringParamName());

TEST(Tma, StoreAddsFloats) {
  const Matrix term = Matrix::random(8, 16, 50, 1);
  Matrix sum = Matrix::random(12, 32, 50, 2);
  const Buffer<float> matrix(sum.values);
  store(Action::kStoreAdd, encode(matrix_map(DataType::kFloat32, 12, 32, 8, 16, 0), matrix.data()),
        {4, 6}, term.values);
  for (int i = 0; i < 6 * 16; ++i) sum(6 + i / 16, 4 + i % 16) += term.values[i];
  EXPECT_TRUE(same(matrix.read(), sum.values));
}

TEST(Tma, StoreAddsSixteenBitElements) {
  for (const DataType type : {DataType::kFloat16, DataType::kBFloat16}) {
    const bool bfloat16 = type == DataType::kBFloat16;
    const Matrix term = Matrix::random(8, 16, 50, 1);
    Matrix sum = Matrix::random(8, 16, 50, 2);
    const Buffer<u16> matrix(sum.bits(bfloat16));
    store(Action::kStoreAdd, encode(matrix_map(type, 8, 16, 8, 16, 0), matrix.data()), {},
          term.bits(bfloat16));
    for (int i = 0; i < 8 * 16; ++i) sum.values[i] += term.values[i];
    EXPECT_TRUE(same(matrix.read(), sum.bits(bfloat16))) << name_of(type);
  }
}

/// The map of tile/row_window.h, whose row dimension can end after any row.
class TmaRowWindow : public testing::Test {
 protected:
  static constexpr int kHeads = 2;
  static constexpr int kRowElements = kHeads * 64;
  static constexpr int kBoxElements = kBoxRows * kRowElements;

  static TensorMap map_of(const Buffer<u16>& tensor) {
    return encode(
        {.type = DataType::kBFloat16,
         .rank = 5,
         .extents = {64, kHeads, kBoxRows, kOffsetSteps, kOffsetSteps},
         .strides = {128, 2 * kRowElements, kFineStepBytes, kOffsetSteps * kFineStepBytes},
         .box = {64, kHeads, kBoxRows, 1, 1},
         .swizzle_bytes = 128,
         .footprint = tensor.bytes()},
        tensor.data());
  }

  static std::array<int, 5> coordinates(int first, int rows) {
    const RowBox box = row_box({kRowElements, kBoxRows}, 0, first, first + rows);
    return {0, 0, box.row, box.fine, box.coarse};
  }

  /// First rows and lengths, at both ends of the tensor and inside it.
  static constexpr std::array<std::pair<int, int>, 5> kRuns = {
      {{0, 1}, {0, kBoxRows}, {7, 5}, {9, 0}, {kRows - 3, 3}}};
};

TEST_F(TmaRowWindow, LoadsOnlyTheRunOfRows) {
  const Buffer<u16> tensor(numbered(kRows * kRowElements));
  for (const auto& [first, rows] : kRuns) {
    std::vector<u16> expected(kBoxElements, 0);
    for (int i = 0; i < rows * kRowElements; ++i) {
      expected[swizzled_index(i / 64, i % 64, 128)] = first * kRowElements + i + 1;
    }
    for (const Action action : {Action::kLoad, Action::kLoadOnce}) {
      EXPECT_TRUE(
          same(load(map_of(tensor), coordinates(first, rows), kBoxElements, action), expected))
          << rows << " rows from " << first << (action == Action::kLoadOnce ? ", read once" : "");
    }
  }
}

TEST_F(TmaRowWindow, StoresOnlyTheRunOfRows) {
  const std::vector<u16> box = numbered(kBoxElements);
  for (const auto& [first, rows] : kRuns) {
    std::vector<u16> expected(kRows * kRowElements, kUntouched);
    const Buffer<u16> tensor(expected);
    store(Action::kStore, map_of(tensor), coordinates(first, rows), box);
    for (int i = 0; i < rows * kRowElements; ++i) {
      expected[first * kRowElements + i] = box[swizzled_index(i / 64, i % 64, 128)];
    }
    EXPECT_TRUE(same(tensor.read(), expected)) << rows << " rows from " << first;
  }
}

}  // namespace
}  // namespace treadle::tile
