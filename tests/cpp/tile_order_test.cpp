// The kernels' arithmetic for handing out tiles and for masks, against brute force on the host.
#include "attention/tile_order.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>
#include <random>
#include <string>
#include <vector>

#include "attention/band.h"
#include "support/text.h"

namespace treadle::attention {
namespace {

using support::concat;
using testing::Each;

class Draws {
 public:
  /// Unlike the standard distributions, this gives the same numbers with every library.
  i32 between(i32 least, i32 most) {
    return least + static_cast<i32>(engine_() % (most - least + 1));
  }

  /// As likely to be small as large.
  i32 up_to_power(i32 bits) { return between(1, 1 << between(0, bits)); }

  TileShape shape() {
    const i32 sharing = between(1, 7);
    return {.tokens = 4 * up_to_power(6),
            .units = sharing * up_to_power(3),
            .sharing_units = sharing,
            .section_rows = up_to_power(16) - 1};
  }

  Band band() {
    const auto side = [this] { return between(0, 3) == 0 ? kUnbounded : up_to_power(5) - 1; };
    return {side(), side(), between(0, 1) == 1};
  }

 private:
  std::mt19937 engine_{7};
};

struct DenseLaunch {
  TileShape shape;
  i32 sequences, tiles_per_unit, rows, blocks;

  static DenseLaunch draw(Draws& draws) {
    DenseLaunch launch = {draws.shape(), draws.up_to_power(3), draws.up_to_power(6), 0, 0};
    const i32 tokens = launch.shape.tokens;
    launch.rows = launch.tiles_per_unit * tokens - draws.between(0, tokens - 1);
    const i32 most_blocks = draws.between(0, 1) == 1 ? 132 : draws.up_to_power(8);
    launch.blocks = std::min(most_blocks, launch.tiles());
    return launch;
  }

  [[nodiscard]] i32 units() const { return shape.units * sequences; }
  [[nodiscard]] i32 tiles() const { return units() * tiles_per_unit; }

  [[nodiscard]] std::string text() const {
    return concat(units(), " units sharing by ", shape.sharing_units, ", of ", tiles_per_unit,
                  " tiles, on ", blocks, " blocks");
  }

  /// As in a kernel, a block stops at its first empty turn.
  template <class Visit>
  void run(Visit visit) const {
    const FixedOrder order = FixedOrder::of(shape, sequences, rows, blocks);
    for (i32 block = 0; block < blocks; ++block) {
      for (i32 round = 0; round <= tiles(); ++round) {
        const TilePlace place = order.place(round, block, blocks);
        if (place.unit < 0) break;
        visit(block, place);
      }
    }
  }
};

/// Counts the visits to each tile.
class Visits {
 public:
  Visits(i32 units, i32 ranks) : units_(units), ranks_(ranks), counts_(units * ranks) {}

  void add(TilePlace place) {
    ASSERT_TRUE(place.unit >= 0 && place.unit < units_ && place.rank >= 0 && place.rank < ranks_)
        << "unit " << place.unit << ", rank " << place.rank;
    ++counts_[place.unit * ranks_ + place.rank];
  }

  [[nodiscard]] const std::vector<int>& counts() const { return counts_; }

 private:
  i32 units_, ranks_;
  std::vector<int> counts_;
};

TEST(FixedOrder, VisitsEveryTileOnce) {
  Draws draws;
  for (int trial = 0; trial < 5000; ++trial) {
    const DenseLaunch launch = DenseLaunch::draw(draws);
    SCOPED_TRACE(launch.text());
    Visits visits(launch.units(), launch.tiles_per_unit);
    launch.run([&](i32 /*block*/, TilePlace place) { visits.add(place); });
    ASSERT_THAT(visits.counts(), Each(1));
  }
}

/// How far the most loaded block is above the mean.
template <class Cost>
double excess_load(const DenseLaunch& launch, Cost cost) {
  std::vector<double> loads(launch.blocks);
  launch.run([&](i32 block, TilePlace place) { loads[block] += cost(place.rank); });
  return *std::max_element(loads.begin(), loads.end()) -
         std::accumulate(loads.begin(), loads.end(), 0.0) / launch.blocks;
}

TEST(FixedOrder, BalancesCausalWorkToWithinTheDearestTile) {
  Draws draws;
  for (int trial = 0; trial < 5000; ++trial) {
    const DenseLaunch launch = DenseLaunch::draw(draws);
    const auto cost = [&](i32 rank) { return launch.tiles_per_unit - rank; };
    ASSERT_LE(excess_load(launch, cost), cost(0)) << launch.text();
  }
}

TEST(FixedOrder, BalancesEqualWorkToWithinOneTile) {
  Draws draws;
  for (int trial = 0; trial < 5000; ++trial) {
    const DenseLaunch launch = DenseLaunch::draw(draws);
    ASSERT_LT(excess_load(launch, [](i32 /*rank*/) { return 1; }), 1) << launch.text();
  }
}

/// An entry that follows `tiles_before` tiles of other sequences.
TableEntry<Sequence> draw_entry(Draws& draws, const TileShape& shape, u32 tiles_before) {
  TableEntry<Sequence> entry = {};
  entry.sequence.q_length = draws.up_to_power(9) - 1;
  entry.sequence.kv_length = draws.up_to_power(14) - 1;
  entry.sequence.output_rows = entry.sequence.q_length + draws.up_to_power(6) - 1;
  entry.sequence.lse_rows = entry.sequence.q_length + draws.up_to_power(6) - 1;
  entry.divide(shape);
  entry.tile_end = tiles_before + shape.units * entry.tiles_per_unit;
  return entry;
}

TEST(TableEntry, VisitsEveryTileOfTheWrittenRowsOnce) {
  Draws draws;
  for (int trial = 0; trial < 3000; ++trial) {
    SCOPED_TRACE(trial);
    const TileShape shape = draws.shape();
    const u32 first = draws.up_to_power(24) - 1;
    const TableEntry<Sequence> entry = draw_entry(draws, shape, first);
    const i32 rows = std::max(entry.sequence.output_rows, entry.sequence.lse_rows);
    Visits visits(shape.units, (rows + shape.tokens - 1) / shape.tokens);
    for (u32 index = first; index < entry.tile_end; ++index) visits.add(entry.place(shape, index));
    ASSERT_THAT(visits.counts(), Each(1));
    ASSERT_LT(entry.place(shape, first - 1).unit, 0);
    ASSERT_LT(entry.place(shape, entry.tile_end).unit, 0);
  }
}

TEST(TableEntry, GoesThroughSectionsThatFitInL2DearestTilesFirst) {
  Draws draws;
  for (int trial = 0; trial < 3000; ++trial) {
    SCOPED_TRACE(trial);
    const TileShape shape = draws.shape();
    const TableEntry<Sequence> entry = draw_entry(draws, shape, 0);
    ASSERT_EQ(entry.section_units % shape.sharing_units, 0);
    const i32 heads = entry.section_units / shape.sharing_units;
    ASSERT_TRUE(heads == 1 || heads * entry.sequence.kv_length <= shape.section_rows);

    std::vector<std::pair<u32, i32>> sections_and_ranks;
    for (u32 index = 0; index < entry.tile_end; ++index) {
      const TilePlace place = entry.place(shape, index);
      sections_and_ranks.emplace_back(place.unit / entry.section_units, place.rank);
    }
    ASSERT_TRUE(std::is_sorted(sections_and_ranks.begin(), sections_and_ranks.end()));
  }
}

bool sees(const Band& band, i64 rows, i64 columns, i64 row, i64 column) {
  const i64 distance = column - row - (band.bottom_right ? columns - rows : 0);
  return row < rows && column >= 0 && column < columns && -distance <= band.left &&
         distance <= band.right;
}

bool holds(const ColumnRange& range, i32 column) {
  return column >= range.begin && column < range.end;
}

TEST(Visibility, AgreesWithBruteForce) {
  Draws draws;
  for (int trial = 0; trial < 20000; ++trial) {
    const Band band = draws.band();
    const i32 rows = draws.between(0, 40);
    const i32 columns = draws.between(0, 40);
    const i32 first = draws.between(0, rows + 2);
    const i32 count = draws.up_to_power(4);
    const Visibility visibility = Visibility::of(band, rows, columns);
    const i32 real_rows = std::clamp(rows - first, 0, count);
    for (i32 column = -2; column < columns + 2; ++column) {
      i32 seeing = 0;
      for (i32 row = first; row < first + real_rows; ++row) {
        const bool seen = sees(band, rows, columns, row, column);
        ASSERT_EQ(holds({visibility.begin(band, row), visibility.end(band, row)}, column), seen)
            << "trial " << trial;
        seeing += seen ? 1 : 0;
      }
      ASSERT_EQ(holds(visibility.any(band, first, count), column), seeing > 0) << "trial " << trial;
      ASSERT_EQ(holds(visibility.all(band, first, count), column),
                real_rows > 0 && seeing == real_rows)
          << "trial " << trial;
    }
  }
}

TEST(Visibility, DoesNotOverflowAtTheLongestSequences) {
  constexpr i32 kLongest = kUnbounded / 2 - 1;
  Draws draws;
  for (int trial = 0; trial < 2000; ++trial) {
    const Band band = draws.band();
    const i32 rows = trial % 3 == 0 ? 1 : kLongest;
    const i32 columns = trial % 3 == 1 ? 1 : kLongest;
    const Visibility visibility = Visibility::of(band, rows, columns);
    for (const i32 row : {0, rows - 1}) {
      const ColumnRange range = visibility.any(band, row, 1);
      for (const i32 column :
           {0, range.begin - 1, range.begin, range.end - 1, range.end, columns - 1}) {
        ASSERT_EQ(holds(range, column), sees(band, rows, columns, row, column))
            << "trial " << trial;
      }
    }
  }
}

TEST(LastBlock, IsWhereALoopOverTheRangeEnds) {
  Draws draws;
  for (int trial = 0; trial < 5000; ++trial) {
    const ColumnRange range = {draws.between(0, 300), draws.between(0, 900)};
    const i32 block = 16 * draws.between(1, 16);
    i32 start = range.begin;
    while (start + block < range.end) start += block;
    ASSERT_EQ(last_block(range, block), start) << range.begin << " to " << range.end;
  }
}

}  // namespace
}  // namespace treadle::attention
