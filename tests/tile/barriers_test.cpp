#include "harness.h"

namespace treadle::tile {
namespace {

constexpr int kRounds = 7;

void expect_turns_in_order(Action action, const runtime::LaunchShape& shape, int players) {
  const Buffer<int> log(kRounds * players, -1);
  const Buffer<int> length(1, 0);
  Parameters parameters = {};
  parameters.action = action;
  parameters.count = kRounds;
  parameters.outputs[0] = log.data();
  parameters.outputs[1] = length.data();
  run(kernel_files().at("barriers.cuh"), shape, parameters);

  std::vector<int> expected(kRounds * players);
  for (int turn = 0; turn < kRounds * players; ++turn) expected[turn] = turn % players;
  EXPECT_TRUE(same(log.read(), expected));
}

TEST(Barriers, NamedOnesOrderWarps) {
  expect_turns_in_order(Action::kNamedBarriers, {.threads = 96}, 3);
}

TEST(Barriers, MbarrierPhasesOrderWarps) {
  expect_turns_in_order(Action::kMbarrierPhases, {.threads = 96, .overlaps_previous = true}, 3);
}

TEST(Barriers, SleepingWaitsOrderWarps) {
  expect_turns_in_order(Action::kMbarrierSleep, {.threads = 96}, 3);
}

TEST(Barriers, RemoteArrivalsOrderTheBlocksOfACluster) {
  for (const unsigned size : {2U, 8U}) {
    expect_turns_in_order(Action::kCluster, {.blocks = size, .threads = 32, .cluster = size},
                          static_cast<int>(size));
  }
}

}  // namespace
}  // namespace treadle::tile
