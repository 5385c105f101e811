// A product along rows, and each way of writing it out.
#include "harness.h"
#include "matrix.h"

namespace treadle::tile {
namespace {

constexpr int kDepth = 32;
constexpr int kColumns = 40;
constexpr int kWider = 48;
/// No result is as large.
constexpr float kUntouched = 255;

const Matrix kA = Matrix::random(kDepth, 64, 1, 1);
const Matrix kB = Matrix::random(kDepth, kWider, 1, 2);

template <class T>
std::vector<T> written_by(Action action, const std::vector<T>& before, int rows = 64) {
  const Buffer<u16> a(kA.bits());
  const Buffer<u16> b(kB.bits());
  const Buffer<T> output(before);
  const auto spec_of = [](int height, int width) {
    return matrix_map(DataType::kBFloat16, height, width, height, 64, 128);
  };
  Parameters parameters = {};
  parameters.maps[0] = encode(spec_of(kDepth, 64), a.data());
  parameters.maps[1] = encode(spec_of(kDepth, kWider), b.data());
  parameters.maps[2] = encode(spec_of(64, kWider), output.data());
  parameters.outputs[0] = output.data();
  parameters.action = action;
  parameters.count = rows;
  run(kernel_files().at("stores.cuh"), {.threads = 128}, parameters);
  return output.read();
}

/// The first `rows` of the scaled product, with `elsewhere` around them.
std::vector<u16> scaled_product(int rows, float elsewhere) {
  const Matrix product = kA.transposed() * kB;
  Matrix result(64, kWider);
  for (int row = 0; row < 64; ++row) {
    const float scale = row % 16 < 8 ? 2 : 3;
    for (int column = 0; column < kWider; ++column) {
      const bool written = row < rows && column < kColumns;
      result(row, column) = written ? 2 * product(row, column) * scale : elsewhere;
    }
  }
  return result.bits();
}

TEST(Stores, AProductAlongRowsGoesThroughSharedMemory) {
  const Matrix product = kA.transposed() * kB;
  std::vector<float> expected(64 * kColumns);
  for (int i = 0; i < 64 * kColumns; ++i) expected[i] = 2 * product(i / kColumns, i % kColumns);
  EXPECT_TRUE(same(written_by(Action::kStoreShared, std::vector<float>(64 * kColumns, kUntouched)),
                   expected));
}

TEST(Stores, AScaledTileIsPaddedWithZeros) {
  EXPECT_TRUE(
      same(written_by(Action::kStoreScaled, scaled_product(0, kUntouched)), scaled_product(64, 0)));
}

TEST(Stores, ScaledRowsLeaveTheirSurroundingsAlone) {
  for (const int rows : {0, 27, 64}) {
    EXPECT_TRUE(same(written_by(Action::kStoreScaledRows, scaled_product(0, kUntouched), rows),
                     scaled_product(rows, kUntouched)))
        << rows << " rows";
  }
}

}  // namespace
}  // namespace treadle::tile
