// The quality of the dropout mask. Seeds are fixed, and each bound is some five standard
// deviations.
#include "attention/dropout.h"

#include <gtest/gtest.h>

#include <cmath>
#include <vector>

namespace treadle::attention {
namespace {

constexpr int kRows = 1024;
constexpr int kColumns = 4096;

struct Stream {
  u64 seed = 1234, offset = 8;
  u32 head = 3;
};

/// Scaled so that ideal elements have mean 0 and variance 1.
class Mask {
 public:
  explicit Mask(double probability, Stream stream = {}) {
    const double deviation = std::sqrt(probability * (1 - probability));
    const auto threshold = static_cast<u32>(probability * 0x1p32);
    values_.reserve(kRows * kColumns);
    for (int query = 0; query < kRows; ++query) {
      const DropoutRow row = dropout_row(stream.seed, stream.offset, stream.head, query);
      for (int key = 0; key < kColumns; ++key) {
        values_.push_back((probability - (row.keeps(key, threshold) ? 0 : 1)) / deviation);
      }
    }
  }

  float operator()(int row, int column) const { return values_[row * kColumns + column]; }

 private:
  std::vector<float> values_;
};

/// Expects the sum of each line's terms to be normal, as it is if they are independent. A bias
/// that all lines share moves the mean; biases that cancel between lines widen the variance.
void expect_normal_sums(const std::vector<double>& sums, int terms) {
  double total = 0;
  double squares = 0;
  for (const double sum : sums) {
    total += sum;
    squares += sum * sum;
  }
  const auto lines = static_cast<double>(sums.size());
  EXPECT_NEAR(total / std::sqrt(lines * terms), 0, 5);
  EXPECT_NEAR(squares / (lines * terms), 1, 5 * std::sqrt(2 / lines));
}

/// Does so for the sums along rows, and for those down columns.
template <class Term>
void expect_independent(int rows, int columns, const Term& term) {
  std::vector<double> along_rows(rows);
  std::vector<double> down_columns(columns);
  for (int row = 0; row < rows; ++row) {
    double sum = 0;
    for (int column = 0; column < columns; ++column) {
      const double value = term(row, column);
      sum += value;
      down_columns[column] += value;
    }
    along_rows[row] = sum;
  }
  expect_normal_sums(along_rows, columns);
  expect_normal_sums(down_columns, rows);
}

TEST(DropoutRow, IsPhiloxOfTheOffsetQueryAndHead) {
  // The first two words of the known answers for Philox 4x32-10 that come with Random123.
  const auto words = [](DropoutRow row) { return std::vector{row.start, row.mask}; };
  EXPECT_EQ(words(dropout_row(0, 0, 0, 0)), (std::vector{0x6627e8d5U, 0xe169c58dU}));
  EXPECT_EQ(words(dropout_row(~u64{0}, ~u64{0}, ~0U, ~0U)),
            (std::vector{0x408f276dU, 0x41c83b0eU}));
  EXPECT_EQ(words(dropout_row(0x299f31d0a4093822, 0x85a308d3243f6a88, 0x03707344, 0x13198a2e)),
            (std::vector{0xd16cfe09U, 0x94fdccebU}));
}

// A weak hash ties a few rows to themselves at some lag, which an average over rows hides.
TEST(DropoutRow, NoLongRowEchoesItself) {
  constexpr int kKeys = 1 << 16;
  std::vector<char> kept(2 * kKeys);
  for (int query = 0; query < 256; ++query) {
    const DropoutRow row = dropout_row(1234, 8, 3, query);
    for (int key = 0; key < 2 * kKeys; ++key) kept[key] = row.keeps(key, 1U << 31) ? 1 : 0;
    for (const int lag : {1, 2, 3, 13, 64, 89, 256, 610, 1024, 2584, 4096, 8192, 32768}) {
      int changes = 0;
      for (int key = 0; key < kKeys; ++key) changes += kept[key] ^ kept[key + lag];
      ASSERT_NEAR(changes, kKeys / 2.0, 2.5 * std::sqrt(kKeys)) << query << " at lag " << lag;
    }
  }
}

class DropoutMask : public testing::TestWithParam<double> {
 protected:
  const Mask mask_{GetParam()};
};

TEST_P(DropoutMask, EachRowAndColumnKeepsItsShare) { expect_independent(kRows, kColumns, mask_); }

TEST_P(DropoutMask, NeighboursAreUncorrelated) {
  for (const int lag : {1, 2, 3, 8, 21, 64, 128}) {
    for (const auto& [down, across] : {std::pair{0, lag}, std::pair{lag, 0}, std::pair{lag, lag}}) {
      SCOPED_TRACE(testing::Message() << down << " down, " << across << " across");
      expect_independent(kRows - down, kColumns - across,
                         [this, down = down, across = across](int row, int column) {
                           return mask_(row, column) * mask_(row + down, column + across);
                         });
    }
  }
}

TEST_P(DropoutMask, AdjacentHeadsOffsetsAndSeedsAreUncorrelated) {
  constexpr u64 kHighWord = u64{1} << 32;
  for (const Stream stream :
       {Stream{.head = 4}, Stream{.offset = 9}, Stream{.offset = 12},
        Stream{.offset = 8 + kHighWord}, Stream{.seed = 1235}, Stream{.seed = 1234 + kHighWord}}) {
    SCOPED_TRACE(testing::Message() << stream.seed << ' ' << stream.offset << ' ' << stream.head);
    const Mask other(GetParam(), stream);
    expect_independent(kRows, kColumns, [&](int row, int column) {
      return mask_(row, column) * other(row, column);
    });
  }
}

INSTANTIATE_TEST_SUITE_P(Probabilities, DropoutMask, testing::Values(0.02, 0.1, 0.5, 0.9));

}  // namespace
}  // namespace treadle::attention
