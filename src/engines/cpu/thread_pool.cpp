#include "engines/cpu/thread_pool.h"

#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <atomic>
#include <cfenv>
#include <charconv>
#include <chrono>
#include <condition_variable>
#include <cstdlib>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>
#include <system_error>
#include <thread>

#include "treadle/error.h"

namespace treadle::engines::cpu {
namespace {

/// Lives on the stack of the thread that started it.
struct Loop {
  LoopBody body = nullptr;
  const void* context = nullptr;
  std::int64_t count = 0;
  int workers = 1;
  /// The caller's rounding and flush-to-zero modes, so that no result depends on who computed it.
  std::fenv_t float_modes = {};
  std::atomic<std::int64_t> next_index = 0;
  /// The rest changes only under the pool's mutex.
  std::atomic<int> active_helpers = 0;
  int joined = 1;
  Loop* next = nullptr;

  void work(int worker) {
    for (std::int64_t index = next_index++; index < count; index = next_index++) {
      body(context, index, worker);
    }
  }
};

/// Waking a sleeping thread takes about as long as a small loop, so a wait first polls this long.
constexpr std::chrono::microseconds kPollTime{50};

template <class Condition>
void poll_briefly(const Condition& condition) {
  const auto deadline = std::chrono::steady_clock::now() + kPollTime;
  while (!condition() && std::chrono::steady_clock::now() < deadline) {
  }
}

class Pool {
 public:
  void reserve(int threads) {
    const std::lock_guard lock(mutex_);
    for (; threads_ < threads; ++threads_) {
      try {
        std::thread([this] { serve(); }).detach();
      } catch (const std::system_error&) {
        threads_ = kMostThreads;  // The system allows no more, and loops finish without them.
        return;
      }
    }
  }

  void run(Loop& loop) {
    {
      const std::lock_guard lock(mutex_);
      loop.next = loops_;
      loops_ = &loop;
      ++loops_started_;
    }
    for (int helper = 1; helper < loop.workers; ++helper) loop_started_.notify_one();
    loop.work(0);

    const auto finished = [&loop] { return loop.active_helpers == 0; };
    poll_briefly(finished);
    std::unique_lock lock(mutex_);
    Loop** link = &loops_;
    while (*link != &loop) link = &(*link)->next;
    *link = loop.next;
    helper_left_.wait(lock, finished);
  }

 private:
  [[nodiscard]] Loop* loop_needing_help() const {
    for (Loop* loop = loops_; loop != nullptr; loop = loop->next) {
      if (loop->joined < loop->workers && loop->next_index < loop->count) return loop;
    }
    return nullptr;
  }

  [[noreturn]] void serve() {
    std::unique_lock lock(mutex_);
    for (;;) {
      while (Loop* loop = loop_needing_help()) {
        const int worker = loop->joined++;
        ++loop->active_helpers;
        lock.unlock();
        std::fesetenv(&loop->float_modes);
        loop->work(worker);
        lock.lock();
        if (--loop->active_helpers == 0) helper_left_.notify_all();
      }
      const auto another_started = [this, seen = loops_started_.load()] {
        return loops_started_ != seen;
      };
      lock.unlock();
      poll_briefly(another_started);
      lock.lock();
      loop_started_.wait(lock, another_started);
    }
  }

  std::mutex mutex_;
  std::condition_variable loop_started_, helper_left_;
  std::atomic<std::uint64_t> loops_started_ = 0;
  Loop* loops_ = nullptr;
  int threads_ = 1;
};

/// Never destroyed, because other threads may still run loops while the process exits. A child of
/// fork has none of the pool's threads and may find its mutex held, so it abandons the pool.
Pool& pool() {
  static std::atomic<Pool*> current = nullptr;
  Pool* existing = current;
  if (existing != nullptr) return *existing;
  // Not guarded by a once-flag, which fork could copy while it is held. Registering twice is safe.
  pthread_atfork(nullptr, nullptr, [] { current = nullptr; });
  auto fresh = std::make_unique<Pool>();
  return current.compare_exchange_strong(existing, fresh.get()) ? *fresh.release() : *existing;
}

int usable_cores() {
#ifdef __linux__
  cpu_set_t cores;
  if (sched_getaffinity(0, sizeof(cores), &cores) == 0) return CPU_COUNT(&cores);
#endif
  return static_cast<int>(std::thread::hardware_concurrency());
}

}  // namespace

int default_thread_count() {
  const char* setting = std::getenv("TREADLE_NUM_THREADS");
  const std::string_view text = setting == nullptr ? "" : setting;
  if (text.empty()) return std::clamp(usable_cores(), 1, kMostThreads);
  int threads = 0;
  const char* end = text.data() + text.size();
  if (std::from_chars(text.data(), end, threads).ptr != end || threads < 1 ||
      threads > kMostThreads) {
    throw InvalidArgument("TREADLE_NUM_THREADS is \"" + std::string(text) +
                          "\"; use a whole number from 1 to " + std::to_string(kMostThreads) +
                          ", or unset it");
  }
  return threads;
}

void reserve_threads(int threads) {
  if (threads > 1) pool().reserve(threads);
}

void run_loop(std::int64_t count, int workers, LoopBody body, const void* context) {
  Loop loop = {.body = body,
               .context = context,
               .count = count,
               .workers = static_cast<int>(std::min<std::int64_t>(workers, count))};
  if (loop.workers <= 1) {
    loop.work(0);
    return;
  }
  std::fegetenv(&loop.float_modes);
  reserve_threads(loop.workers);
  pool().run(loop);
}

}  // namespace treadle::engines::cpu
