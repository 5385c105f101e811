// How often the Python extension and the adapters in it have run each operation on each engine.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <mutex>
#include <string>
#include <string_view>
#include <utility>

namespace treadle::support {

class CallCounts {
 public:
  using Key = std::pair<std::string, std::string>;

  void add(std::string_view operation, std::string_view engine) {
    const std::lock_guard lock(mutex_);
    const auto found = counts_.find(View(operation, engine));
    ++(found != counts_.end() ? found->second : counts_[Key(operation, engine)]);
  }

  [[nodiscard]] std::map<Key, std::int64_t> read() const {
    const std::lock_guard lock(mutex_);
    return {counts_.begin(), counts_.end()};
  }

 private:
  using View = std::pair<std::string_view, std::string_view>;

  /// So that a call copies no name.
  struct ViewOrder : std::less<> {
    bool operator()(const View& first, const View& second) const { return first < second; }
  };

  mutable std::mutex mutex_;
  std::map<Key, std::int64_t, ViewOrder> counts_;
};

inline CallCounts& call_counts() {
  // Never destroyed: a framework's threads may outlive the process's static objects.
  static auto* const counts = new CallCounts;
  return *counts;
}

}  // namespace treadle::support
