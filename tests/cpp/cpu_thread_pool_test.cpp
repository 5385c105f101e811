#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cfenv>
#include <chrono>
#include <cstdint>
#include <cstdlib>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "engines/cpu/thread_pool.h"
#include "treadle/error.h"

namespace treadle::engines::cpu {
namespace {

/// Whether a loop visits each index once, and never lends one worker number to two threads.
bool loop_is_sound(int count, int workers) {
  std::vector<std::atomic<int>> visits(count);
  std::vector<std::atomic<bool>> busy(workers);
  std::atomic<bool> sound = true;
  parallel_for(count, workers, [&](std::int64_t index, int worker) {
    if (busy.at(worker).exchange(true)) sound = false;
    if (index % 64 == 0) std::this_thread::yield();
    ++visits.at(index);
    busy.at(worker) = false;
  });
  return sound && std::all_of(visits.begin(), visits.end(), [](const auto& n) { return n == 1; });
}

/// Whether `check` holds on that many threads, all inside one loop at the same time.
template <class Check>
bool holds_on_threads(int workers, const Check& check) {
  const auto give_up = std::chrono::steady_clock::now() + std::chrono::minutes(1);
  std::atomic<int> arrived = 0;
  std::atomic<int> passed = 0;
  parallel_for(workers, workers, [&](std::int64_t /*index*/, int /*worker*/) {
    ++arrived;
    while (arrived < workers && std::chrono::steady_clock::now() < give_up) {
      std::this_thread::yield();
    }
    if (arrived == workers && check()) ++passed;
  });
  return passed == workers;
}

bool threads_meet(int workers) {
  return holds_on_threads(workers, [] { return true; });
}

TEST(CpuThreadPool, VisitsEachIndexOnce) {
  for (const int workers : {1, 2, 5}) {
    for (const int count : {0, 1, 3, 1000}) EXPECT_TRUE(loop_is_sound(count, workers));
  }
}

TEST(CpuThreadPool, UsesAsManyThreadsAsAsked) { EXPECT_TRUE(threads_meet(4)); }

TEST(CpuThreadPool, ServesSeveralCallersAtOnce) {
  std::vector<std::jthread> callers(4);
  for (std::jthread& caller : callers) {
    caller = std::jthread([] {
      for (int round = 0; round < 20; ++round) EXPECT_TRUE(loop_is_sound(200, 3));
    });
  }
}

TEST(CpuThreadPool, RunsNestedLoops) {
  EXPECT_TRUE(holds_on_threads(3, [] { return loop_is_sound(100, 3); }));
}

TEST(CpuThreadPool, FollowsTheCallersRoundingMode) {
  reserve_threads(3);
  std::fesetround(FE_UPWARD);
  EXPECT_TRUE(holds_on_threads(3, [] { return std::fegetround() == FE_UPWARD; }));
  std::fesetround(FE_TONEAREST);
  EXPECT_TRUE(holds_on_threads(3, [] { return std::fegetround() == FE_TONEAREST; }));
}

TEST(CpuThreadPool, StartsAfreshInAChildForkedDuringALoop) {
  const std::jthread busy([](const std::stop_token& stop) {
    while (!stop.stop_requested()) EXPECT_TRUE(loop_is_sound(100, 3));
  });
  ASSERT_TRUE(threads_meet(3));
  const pid_t child = fork();
  if (child == 0) _exit(threads_meet(3) && loop_is_sound(100, 3) ? 0 : 1);
  int status = -1;
  ASSERT_EQ(waitpid(child, &status, 0), child);
  EXPECT_EQ(status, 0);
}

class CpuThreadCount : public testing::Test {
 protected:
  static constexpr const char* kVariable = "TREADLE_NUM_THREADS";

  void SetUp() override {
    if (const char* value = std::getenv(kVariable)) original_ = value;
    unsetenv(kVariable);
  }
  void TearDown() override {
    unsetenv(kVariable);
    if (original_) setenv(kVariable, original_->c_str(), 1);
  }

 private:
  std::optional<std::string> original_;
};

TEST_F(CpuThreadCount, ComesFromTheEnvironment) {
  setenv(kVariable, "7", 1);
  EXPECT_EQ(default_thread_count(), 7);
  for (const char* bad : {"0", "-1", "many", "2 ", "1025", "99999999999"}) {
    setenv(kVariable, bad, 1);
    EXPECT_THROW(default_thread_count(), InvalidArgument) << bad;
  }
}

#ifdef __linux__
TEST_F(CpuThreadCount, OtherwiseFollowsTheAffinityMask) {
  std::thread([] {
    cpu_set_t one_core;
    CPU_ZERO(&one_core);
    CPU_SET(sched_getcpu(), &one_core);
    ASSERT_EQ(sched_setaffinity(0, sizeof(one_core), &one_core), 0);
    EXPECT_EQ(default_thread_count(), 1);
  }).join();
}
#endif

}  // namespace
}  // namespace treadle::engines::cpu
