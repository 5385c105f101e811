#include <algorithm>
#include <cmath>
#include <numeric>

#include "harness.h"
#include "matrix.h"

namespace treadle::tile {
namespace {

template <class T>
std::vector<T> counting(int count, T first = 0) {
  std::vector<T> values(count);
  std::iota(values.begin(), values.end(), first);
  return values;
}

/// Runs one action of warp.cuh, and returns what it leaves in the two outputs.
template <class Input, class First, class Second = First>
std::pair<std::vector<First>, std::vector<Second>> run_action(
    const Parameters& action, const runtime::LaunchShape& shape, const std::vector<Input>& input,
    const std::vector<First>& first, const std::vector<Second>& second = {0}) {
  const Buffer<Input> device_input(input);
  const Buffer<First> device_first(first);
  const Buffer<Second> device_second(second);
  Parameters parameters = action;
  parameters.inputs[0] = device_input.data();
  parameters.outputs[0] = device_first.data();
  parameters.outputs[1] = device_second.data();
  run(kernel_files().at("warp.cuh"), shape, parameters);
  return {device_first.read(), device_second.read()};
}

Parameters doing(Action action, bool bfloat16 = false) {
  Parameters parameters = {};
  parameters.action = action;
  parameters.bfloat16 = bfloat16;
  return parameters;
}

const std::vector<u32> kNoInput = {0};

TEST(Warp, ShufflesAndVotesStayWithinTheWarp) {
  std::vector<u32> expected;
  for (u32 thread = 0; thread < 64; ++thread) {
    const u32 multiples_of_three = thread < 32 ? 0x49249249 : 0x92492492;
    expected.insert(expected.end(),
                    {thread ^ 31, thread ^ 5, multiples_of_three, thread / 32, 1, 1});
  }
  const auto results = run_action(doing(Action::kShuffleAndVote), {.threads = 64}, kNoInput,
                                  std::vector<u32>(64 * 6));
  EXPECT_TRUE(same(results.first, expected));
}

TEST(Warp, EveryLaneGetsItsWarpsSum) {
  std::vector<u32> values = counting<u32>(64);
  values[40] += 0xffffff00;  // The second sum wraps.
  std::vector<u32> expected(32, 496);
  expected.resize(64, 1520 - 256);
  const auto results =
      run_action(doing(Action::kWarpSum), {.threads = 64}, values, std::vector<u32>(64));
  EXPECT_TRUE(same(results.first, expected));
}

TEST(Warp, EveryLaneGetsItsWarpsMaximum) {
  std::vector<u32> values = counting<u32>(64);
  values[40] = 0x80000000;
  std::vector<u32> expected(32, 31);
  expected.resize(64, values[40]);
  const auto results =
      run_action(doing(Action::kWarpMaximum), {.threads = 64}, values, std::vector<u32>(64));
  EXPECT_TRUE(same(results.first, expected));
}

TEST(Warp, AtomicsHandOutEachTicketOnce) {
  Parameters parameters = doing(Action::kAtomics);
  parameters.count = 80;
  auto [tickets, total] =
      run_action(parameters, {.blocks = 7, .threads = 80}, kNoInput, std::vector<int>(7 * 80, -1));
  std::ranges::sort(tickets);
  EXPECT_TRUE(same(tickets, counting<int>(7 * 80)));
  EXPECT_EQ(total[0], 7 * 80);
}

TEST(Warp, AtomicSumsLoseNoTerm) {
  // Each block's terms, -30 to 49, add up to 760. In 64 bits they carry and wrap.
  const auto [floats, integers] =
      run_action(doing(Action::kAccumulate), {.blocks = 7, .threads = 80}, counting<int>(80, -30),
                 std::vector<float>{0.5F}, std::vector<u64>{5});
  EXPECT_EQ(floats[0], 0.5F + 7 * 760 / 4.0F);
  EXPECT_EQ(integers[0], 5 + u64{0x7fffffff} * 7 * 760);
}

TEST(Warp, AtomicMaximumIsUnsignedAndNeverLowers) {
  std::vector<u32> values = counting<u32>(80);
  values[42] = 0x80000001;
  const auto results = run_action(doing(Action::kMaximum), {.blocks = 7, .threads = 80}, values,
                                  std::vector<u32>{0, 1000});
  EXPECT_TRUE(same(results.first, {0x80000001, 1000}));
}

TEST(Warp, StoresOnlyWhereWanted) {
  const std::vector<u32> before(2 * 64, 0xdead);
  std::vector<u32> expected = before;
  for (u32 thread = 0; thread < 64; thread += 3) {
    expected[2 * thread] = thread;
    expected[2 * thread + 1] = ~thread;
  }
  const auto results = run_action(doing(Action::kStoreIf), {.threads = 64}, kNoInput, before);
  EXPECT_TRUE(same(results.first, expected));
}

struct Rounding {
  float value;
  u16 bits;
  float rounded;
};

void expect_roundings(bool bfloat16, const std::vector<Rounding>& cases) {
  std::vector<float> values;
  std::vector<u32> pairs;
  std::vector<float> rounded;
  for (const Rounding& rounding : cases) {
    values.push_back(rounding.value);
    pairs.push_back(u32{bits_of(1, bfloat16)} << 16 | rounding.bits);
    rounded.push_back(rounding.rounded);
  }
  const auto count = static_cast<unsigned>(cases.size());
  const auto results = run_action(doing(Action::kRound, bfloat16), {.threads = count}, values,
                                  std::vector<u32>(count), std::vector<float>(count));
  EXPECT_TRUE(same(results.first, pairs));
  EXPECT_TRUE(same(results.second, rounded));
}

TEST(Warp, Float16RoundsToNearestEven) {
  expect_roundings(false, {{-2.5F, 0xc100, -2.5F},
                           {2049, 0x6800, 2048},
                           {2051, 0x6802, 2052},
                           {65519, 0x7bff, 65504},
                           {65520, 0x7c00, INFINITY},
                           {-1e30F, 0xfc00, -INFINITY},
                           {0x1p-25F, 0x0000, 0},
                           {0x3p-25F, 0x0002, 0x1p-23F},
                           {0x1.ffep-15F, 0x0400, 0x1p-14F}});
}

TEST(Warp, BFloat16RoundsToNearestEven) {
  expect_roundings(true, {{-2.5F, 0xc020, -2.5F},
                          {257, 0x4380, 256},
                          {259, 0x4382, 260},
                          {0x1.fffp127F, 0x7f80, INFINITY},
                          {-INFINITY, 0xff80, -INFINITY}});
}

constexpr u16 kFloat16NaN = 0x7fff;

/// Which NaN an instruction gives is not promised.
u16 with_one_nan(u16 bits) { return (bits & 0x7fff) > 0x7c00 ? kFloat16NaN : bits; }

u16 float16_of_e4m3(int byte) {
  const int sign = (byte & 0x80) << 8;
  const int magnitude = byte & 0x7f;
  if (magnitude == 0x7f) return kFloat16NaN;
  constexpr u16 kSubnormals[8] = {0, 0x1800, 0x1c00, 0x1e00, 0x2000, 0x2100, 0x2200, 0x2300};
  // The exponents' biases are 7 and 15.
  return sign | (magnitude < 8 ? kSubnormals[magnitude] : (magnitude << 7) + (8 << 10));
}

TEST(Warp, EveryFloat8WidensExactlyInBothHalves) {
  std::vector<u8> bytes;
  for (int byte = 0; byte < 256; ++byte) {
    bytes.insert(bytes.end(), {static_cast<u8>(byte), static_cast<u8>(byte + 77)});
  }
  const auto [e4m3, e5m2] = run_action(doing(Action::kWidenFloat8), {.threads = 256}, bytes,
                                       std::vector<u16>(512), std::vector<u16>(512));
  for (std::size_t i = 0; i < bytes.size(); ++i) {
    EXPECT_EQ(with_one_nan(e4m3[i]), float16_of_e4m3(bytes[i])) << "byte " << i;
    EXPECT_EQ(with_one_nan(e5m2[i]), with_one_nan(bytes[i] << 8)) << "byte " << i;
  }
}

TEST(Warp, Float8RoundsToNearestEvenAndSaturates) {
  struct Float8Rounding {
    float value;
    u8 e4m3, e5m2;
  };
  const std::vector<Float8Rounding> cases = {
      {-2.5F, 0xc2, 0xc1},     {-0.0F, 0x80, 0x80},    {17, 0x58, 0x4c},
      {19, 0x5a, 0x4d},        {18, 0x59, 0x4c},       {22, 0x5b, 0x4e},
      {448, 0x7e, 0x5f},       {480, 0x7e, 0x60},      {61440, 0x7e, 0x7b},
      {-INFINITY, 0xfe, 0xfb}, {0x1p-10F, 0x00, 0x14}, {0x3p-10F, 0x02, 0x1a},
      {0x1p-17F, 0x00, 0x00},  {0x3p-17F, 0x00, 0x02}};
  std::vector<float> values(cases.size() + 1, NAN);
  std::ranges::transform(cases, values.begin(), &Float8Rounding::value);
  const auto count = static_cast<unsigned>(values.size());
  const auto [e4m3, e5m2] = run_action(doing(Action::kRoundToFloat8), {.threads = count}, values,
                                       std::vector<u16>(count), std::vector<u16>(count));
  // The high byte holds 1.
  for (std::size_t i = 0; i < cases.size(); ++i) {
    EXPECT_EQ(e4m3[i], 0x3800 | cases[i].e4m3) << values[i];
    EXPECT_EQ(e5m2[i], 0x3c00 | cases[i].e5m2) << values[i];
  }
  EXPECT_EQ(e4m3.back() & 0x7f, 0x7f);
  EXPECT_GT(e5m2.back() & 0x7f, 0x7c);
}

TEST(Warp, PicksAnyOfEightBytes) {
  const std::vector<u32> nibbles = {0x3210, 0x7654, 0x3120, 0x0527, 0x4444};
  const auto results =
      run_action(doing(Action::kPickBytes), {.threads = 5}, nibbles, std::vector<u32>(5));
  EXPECT_TRUE(same(results.first, {0x83a2c1e0, 0xf7d6b594, 0x83c1a2e0, 0xe0b5a2f7, 0x94949494}));
}

TEST(Warp, PairsKeepSubnormalsAndRoundOnce) {
  // High halves: a subnormal by a power of two, plus -0. Low ones: (1 + e)(1 - e) - 1 = -e^2.
  const std::vector<u32> bfloat16 = {0x80403f81, 0x7e803f7e, 0x8000bf80};
  const std::vector<u32> float16 = {0x82003c01, 0x74003bfe, 0x8000bc00};
  const auto results = [](bool is_bfloat16, const std::vector<u32>& input) {
    return run_action(doing(Action::kWorkOnPairs, is_bfloat16), {.threads = 1}, input, kNoInput);
  };
  const auto [products, selected] = results(true, bfloat16);
  EXPECT_TRUE(same(products, {0xbf00b880}));
  EXPECT_TRUE(same(selected, {0x80803fbd}));
  EXPECT_TRUE(same(results(false, float16).first, {0xb8008010}));
}

TEST(Warp, ArithmeticIsAsGoodAsPromised) {
  const std::vector<float> values = {-130, -7.25F, -0.3F, 0.5F, 1 + 0x1p-13F, 3, 20.5F};
  const auto count = static_cast<unsigned>(values.size());
  const auto [results, bits] =
      run_action(doing(Action::kArithmetic), {.threads = count}, values,
                 std::vector<float>(7 * count), std::vector<u32>(2 * count));
  for (u32 i = 0; i < count; ++i) {
    const double x = values[i];
    const float* out = &results[7 * i];
    SCOPED_TRACE(x);
    EXPECT_NEAR(out[0], x < -126 ? 0 : std::exp2(x), std::exp2(x - 21));
    EXPECT_NEAR(out[1], std::log2(std::abs(x)), 0x1p-21 * std::max(1.0F, std::abs(out[1])));
    EXPECT_NEAR(out[2], 1 / x, 0x1p-22 / std::abs(x));
    EXPECT_NEAR(out[3], std::tanh(x), 0x1p-10 * std::abs(std::tanh(x)));
    EXPECT_EQ(out[4], x);
    EXPECT_EQ(out[5], x);
    EXPECT_EQ(out[6], static_cast<float>(x * x - 1));
    EXPECT_EQ(bits[2 * i], static_cast<u32>(std::countl_zero(i)));
    EXPECT_EQ(bits[2 * i + 1], 3 * i / 4);
  }
}

/// Which element of shared memory each 16 bits of the warp's registers belong to.
std::vector<u16> matrix_fragments(bool transposed) {
  std::vector<u16> elements;
  for (int lane = 0; lane < 32; ++lane) {
    for (int i = 0; i < 8; ++i) {
      int row = lane / 4;
      int column = lane % 4 * 2 + i % 2;
      if (transposed) std::swap(row, column);
      elements.push_back((31 - (i / 2 * 8 + row)) * 8 + column);
    }
  }
  return elements;
}

TEST(Warp, LoadsMatricesPlainAndTransposed) {
  const auto [plain, transposed] =
      run_action(doing(Action::kLoadMatrices), {.threads = 32}, counting<u16>(256),
                 std::vector<u16>(256), std::vector<u16>(256));
  EXPECT_TRUE(same(plain, matrix_fragments(false)));
  EXPECT_TRUE(same(transposed, matrix_fragments(true)));
}

TEST(Warp, StoresMatrices) {
  const auto results = run_action(doing(Action::kStoreMatrices), {.threads = 32},
                                  matrix_fragments(false), std::vector<u16>(256));
  EXPECT_TRUE(same(results.first, counting<u16>(256)));
}

TEST(Warp, TransposesMatrices) {
  const auto results = run_action(doing(Action::kTransposeMatrices), {.threads = 32},
                                  matrix_fragments(false), std::vector<u16>(256));
  EXPECT_TRUE(same(results.first, matrix_fragments(true)));
}

TEST(Warp, MmaAddsAProduct) {
  const Matrix a = Matrix::random(16, 16, 7, 1);
  const Matrix b = Matrix::random(16, 8, 7, 2);
  const Matrix before = Matrix::random(16, 8, 7, 3);
  Matrix after = a * b;
  for (int i = 0; i < 16 * 8; ++i) after.values[i] += before.values[i];

  const Matrix a_fragments = fragments_of(a);
  Matrix registers(32, 12);
  for (int lane = 0; lane < 32; ++lane) {
    for (int i = 0; i < 8; ++i) registers(lane, i) = a_fragments(lane, i);
    for (int i = 0; i < 4; ++i) {
      registers(lane, 8 + i) = b(i / 2 * 8 + lane % 4 * 2 + i % 2, lane / 4);
    }
  }
  for (const bool bfloat16 : {false, true}) {
    const auto results = run_action(doing(Action::kMma, bfloat16), {.threads = 32},
                                    registers.bits(bfloat16), fragments_of(before).values);
    EXPECT_TRUE(same(results.first, fragments_of(after).values)) << "bfloat16: " << bfloat16;
  }
}

/// Each lane's six registers of an mma.sync whose depth has 8 words.
template <class Element>
std::vector<Element> registers_of(const Matrix& a, const Matrix& b) {
  const int per_word = a.columns / 8;
  std::vector<Element> elements;
  for (int lane = 0; lane < 32; ++lane) {
    for (int word = 0; word < 6; ++word) {
      const int first = (lane % 4 + 4 * (word < 4 ? word / 2 : word - 4)) * per_word;
      for (int k = first; k < first + per_word; ++k) {
        elements.push_back(
            static_cast<Element>(word < 4 ? a(lane / 4 + word % 2 * 8, k) : b(k, lane / 4)));
      }
    }
  }
  return elements;
}

TEST(Warp, MmaTakesTf32) {
  const Matrix a = Matrix::random(16, 8, 2047, 1);
  const Matrix b = Matrix::random(8, 8, 7, 2);
  std::vector<float> registers = registers_of<float>(a, b);
  for (float& x : registers) x *= 1 + 0x1p-12F;
  const auto results =
      run_action(doing(Action::kMmaTf32), {.threads = 32}, registers, std::vector<float>(128));
  EXPECT_TRUE(same(results.first, fragments_of(a * b).values));
}

TEST(Warp, MmaTakesBytesAndWraps) {
  const Matrix a = Matrix::random(16, 32, 127, 1);
  const Matrix b = Matrix::random(32, 8, 127, 2);
  const auto read = [](Matrix bytes, bool is_signed) {
    for (float& x : bytes.values) x += x < 0 && !is_signed ? 256 : 0;
    return bytes;
  };
  std::vector<u32> expected(32 * 16, 0x7fffff00);
  const std::vector<u32> before = expected;
  for (int kind = 0; kind < 4; ++kind) {
    const Matrix sums = fragments_of(read(a, kind / 2 == 1) * read(b, kind % 2 == 1));
    for (int i = 0; i < 128; ++i) {
      expected[i / 4 * 16 + 4 * kind + i % 4] += static_cast<int>(sums.values[i]);
    }
  }
  const auto results = run_action(doing(Action::kMmaBytes), {.threads = 32},
                                  registers_of<std::int8_t>(a, b), before);
  EXPECT_TRUE(same(results.first, expected));
}

void expect_copy(Action action) {
  const std::vector<u32> words = counting<u32>(64 * 8, 1);
  std::vector<u32> expected = words;
  for (std::size_t i = 3; i < expected.size(); i += 4) expected[i] = 0;
  const auto results =
      run_action(doing(action), {.threads = 64}, words, std::vector<u32>(64 * 8, 0xdead));
  EXPECT_TRUE(same(results.first, expected));
}

TEST(CopyAsync, LandsByItsGroupsWait) { expect_copy(Action::kCopyInGroups); }

TEST(CopyAsync, LandsBeforeItsArrival) { expect_copy(Action::kCopyToBarrier); }

}  // namespace
}  // namespace treadle::tile
