#include <gtest/gtest.h>

#include <array>
#include <cmath>
#include <cstdint>
#include <limits>

#include "engines/cpu/convert.h"
#include "engines/cpu/vector_math.h"

namespace treadle::engines::cpu {
namespace {

template <class T>
class CpuVectorMath : public testing::Test {
 protected:
  static T exp_of(T x) { return exp_nonpositive<T>(broadcast(x))[0]; }
  static T tanh_of(T x) { return tanh<T>(broadcast(x))[0]; }

  static double error_in_epsilons(T actual, long double expected) {
    return static_cast<double>(std::abs(actual / expected - 1) / std::numeric_limits<T>::epsilon());
  }
};

using FloatTypes = testing::Types<float, double>;
TYPED_TEST_SUITE(CpuVectorMath, FloatTypes, );

TYPED_TEST(CpuVectorMath, ExpIsAccurateWhereverTheResultIsNormal) {
  const TypeParam lowest = std::log(std::numeric_limits<TypeParam>::min());
  constexpr int kSteps = 100000;
  for (int step = 0; step < kSteps; ++step) {
    const TypeParam x = lowest * static_cast<TypeParam>(step) / kSteps;
    ASSERT_LE(this->error_in_epsilons(this->exp_of(x), std::exp(static_cast<long double>(x))), 1.5)
        << x;
  }
}

TYPED_TEST(CpuVectorMath, ExpIsExactAtItsEnds) {
  EXPECT_EQ(this->exp_of(0), 1);
  EXPECT_EQ(this->exp_of(-1000), 0);
  EXPECT_EQ(this->exp_of(std::numeric_limits<TypeParam>::lowest()), 0);
  EXPECT_EQ(this->exp_of(-kInfinity<TypeParam>), 0);
  EXPECT_TRUE(std::isnan(this->exp_of(NAN)));
}

TYPED_TEST(CpuVectorMath, TanhIsAccurateAtEveryMagnitude) {
  for (int step = -60000; step < 10000; ++step) {
    const auto x = static_cast<TypeParam>(std::exp2(step / 1000.0) * (step % 2 == 0 ? 1 : -1));
    ASSERT_LE(this->error_in_epsilons(this->tanh_of(x), std::tanh(static_cast<long double>(x))), 3)
        << x;
  }
  EXPECT_EQ(this->tanh_of(0), 0);
  EXPECT_EQ(this->tanh_of(-kInfinity<TypeParam>), -1);
  EXPECT_TRUE(std::isnan(this->tanh_of(NAN)));
}

TEST(CpuConvert, ReadsEveryFiniteFloat16Exactly) {
  for (std::uint16_t bits = 0; bits < 0x7C00; ++bits) {
    const int exponent = bits >> 10;
    const int fraction = bits & 0x3FF;
    const double expected =
        exponent == 0 ? std::ldexp(fraction, -24) : std::ldexp(1024 + fraction, exponent - 25);
    ASSERT_EQ(read_one<double>({&bits, DataType::kFloat16, 0, 1}), expected) << bits;
  }
}

TEST(CpuConvert, OverflowsFloat16AtTheMidpointAboveItsLargest) {
  const auto bits = [](float x) { return to_float16(broadcast(x))[0]; };
  EXPECT_EQ(bits(std::nextafter(65520.0F, 0.0F)), 0x7BFFU);
  EXPECT_EQ(bits(65520), 0x7C00U);
  EXPECT_EQ(bits(-1e30F), 0xFC00U);
}

TEST(CpuConvert, KeepsFiniteDoublesFinite) {
  std::array values = {std::numeric_limits<double>::lowest(), -kInfinity<double>};
  EXPECT_EQ(read_one<float>({values.data(), DataType::kFloat64, 0, 1}),
            std::numeric_limits<float>::lowest());
  EXPECT_EQ(read_one<float>({values.data(), DataType::kFloat64, 1, 1}), -kInfinity<float>);
}

}  // namespace
}  // namespace treadle::engines::cpu
