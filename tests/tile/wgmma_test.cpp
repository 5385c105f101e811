#include <algorithm>

#include "harness.h"
#include "matrix.h"

namespace treadle::tile {
namespace {

constexpr int kDepth = 16 * Operand::kSteps;
constexpr u16 kNan = 0xffff;

enum class Source { kRegisters, kKMajor, kMnMajor };

u64 descriptor(int address, int leading_bytes, int stride_bytes, int swizzle) {
  const u64 mode = swizzle == 0 ? 0 : swizzle == 128 ? 1 : swizzle == 64 ? 2 : 3;
  return address / 16 | u64(leading_bytes / 16) << 16 | u64(stride_bytes / 16) << 32 | mode << 62;
}

/// Appends `matrix`, M or N by K, to an image of shared memory as panels: each as wide as the
/// swizzle, or 16 bytes without one. Whatever the operand leaves unused is NaN.
Operand lay_out(const Matrix& matrix, bool mn_major, int swizzle, bool bfloat16,
                std::vector<u16>& shared) {
  const Matrix stored = mn_major ? matrix.transposed() : matrix;
  const int row_bytes = std::max(swizzle, 16);
  const int panel_columns = row_bytes / 2;
  const int panel_bytes = stored.rows * row_bytes;
  const int start = 2 * static_cast<int>(shared.size());
  shared.resize(round_up(start + ceil_div(stored.columns, panel_columns) * panel_bytes, 1024) / 2,
                kNan);
  for (int row = 0; row < stored.rows; ++row) {
    for (int column = 0; column < stored.columns; ++column) {
      const int panel = (start + column / panel_columns * panel_bytes) / 2;
      shared[panel + swizzled_index(row, column % panel_columns, row_bytes)] =
          bits_of(stored(row, column), bfloat16);
    }
  }

  Operand operand = {.descriptors = {}, .transposed = mn_major};
  const int eight_rows = 8 * row_bytes;
  for (int step = 0; step < Operand::kSteps; ++step) {
    const int offset = mn_major ? step * 16 * row_bytes
                                : step * 32 / row_bytes * panel_bytes + step * 32 % row_bytes;
    // The two strides trade places in the one layout that is MN-major with no swizzle.
    operand.descriptors[step] = mn_major && swizzle == 0
                                    ? descriptor(start + offset, eight_rows, panel_bytes, swizzle)
                                    : descriptor(start + offset, panel_bytes, eight_rows, swizzle);
  }
  return operand;
}

testing::AssertionResult multiplies(Source a_source, Source b_source, int swizzle, int width,
                                    bool bfloat16) {
  const Matrix a = Matrix::random(64, kDepth, 7, 1);
  const Matrix b = Matrix::random(width, kDepth, 7, 2);
  Parameters parameters = {};
  std::vector<u16> image;
  parameters.a = lay_out(a, a_source == Source::kMnMajor, swizzle, bfloat16, image);
  parameters.b = lay_out(b, b_source == Source::kMnMajor, swizzle, bfloat16, image);

  const Buffer<u16> shared(image);
  const Buffer<u16> registers(fragments_of(a).bits(bfloat16));
  const Buffer<float> d(64 * width, -1);
  parameters.inputs[0] = shared.data();
  parameters.inputs[1] = registers.data();
  parameters.outputs[0] = d.data();
  parameters.count = static_cast<int>(shared.bytes());
  parameters.bfloat16 = bfloat16;
  parameters.a_in_registers = a_source == Source::kRegisters;
  parameters.width = width;
  run(kernel_files().at("wgmma.cuh"), {.threads = 128}, parameters);
  return same(d.read(), fragments_of(a * b.transposed()).values);
}

using Layout = std::tuple<Source, Source, int>;
class WgmmaLayout : public testing::TestWithParam<Layout> {};

TEST_P(WgmmaLayout, MultipliesBFloat16) {
  const auto [a, b, swizzle] = GetParam();
  for (const int width : {8, 24, 72, 128, 176, 256}) {
    EXPECT_TRUE(multiplies(a, b, swizzle, width, true)) << "N is " << width;
  }
}

TEST_P(WgmmaLayout, MultipliesFloat16) {
  const auto [a, b, swizzle] = GetParam();
  for (const int width : {24, 128}) {
    EXPECT_TRUE(multiplies(a, b, swizzle, width, false)) << "N is " << width;
  }
}

std::string layout_name(const testing::TestParamInfo<Layout>& info) {
  const std::array<std::string, 3> names = {"Registers", "KMajor", "MnMajor"};
  const auto [a, b, swizzle] = info.param;
  return names[static_cast<int>(a)] + "By" + names[static_cast<int>(b)] + std::to_string(swizzle);
}

INSTANTIATE_TEST_SUITE_P(Every, WgmmaLayout,
                         testing::Combine(testing::Values(Source::kRegisters, Source::kKMajor,
                                                          Source::kMnMajor),
                                          testing::Values(Source::kKMajor, Source::kMnMajor),
                                          testing::Values(0, 32, 64, 128)),
                         layout_name);

/// The parameter is whether Q goes through registers, in which case only 32 keys count.
class Tiles : public testing::TestWithParam<bool> {};

TEST_P(Tiles, ChainTwoProducts) {
  constexpr int kKeys = 48;
  constexpr int kColumns = 80;
  const Matrix q = Matrix::random(64, kColumns, 1, 1);
  const Matrix k = Matrix::random(kKeys, kColumns, 1, 2);
  const Matrix v = Matrix::random(kKeys, kColumns, 1, 3);
  const std::array<Buffer<u16>, 4> tensors = {Buffer(q.bits()), Buffer(k.bits()), Buffer(v.bits()),
                                              Buffer<u16>(64 * kColumns, kNan)};
  const Buffer<float> scores(64 * kKeys, -1);
  const Buffer<float> reductions(2 * 64, -1);
  Parameters parameters = {};
  for (int i = 0; i < 4; ++i) {
    const int rows = i == 1 || i == 2 ? kKeys : 64;
    parameters.maps[i] =
        encode(matrix_map(DataType::kBFloat16, rows, kColumns, rows, 64, 128), tensors[i].data());
  }
  parameters.outputs[0] = scores.data();
  parameters.outputs[1] = reductions.data();
  parameters.a_in_registers = GetParam();
  run(kernel_files().at("tiles.cuh"), {.threads = 128}, parameters);

  Matrix expected = q * k.transposed();
  Matrix expected_reductions(64, 2);
  for (int row = 0; row < 64; ++row) {
    if (GetParam()) std::fill_n(&expected(row, 32), kKeys - 32, 0);
    expected_reductions(row, 0) = *std::max_element(&expected(row, 0), &expected(row, 0) + kKeys);
    for (int key = 0; key < kKeys; ++key) expected_reductions(row, 1) += expected(row, key);
  }
  EXPECT_TRUE(same(scores.read(), expected.values));
  EXPECT_TRUE(same(reductions.read(), expected_reductions.values));
  EXPECT_TRUE(same(tensors[3].read(), (expected * v).bits()));
}

INSTANTIATE_TEST_SUITE_P(FromRegisters, Tiles, testing::Bool(), testing::PrintToStringParamName());

}  // namespace
}  // namespace treadle::tile
