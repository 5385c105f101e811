#include "plan_cache.h"

#include <list>
#include <unordered_map>
#include <utility>

#include "runtime/partition.h"

namespace treadle::python {
namespace {

// A plan is a few kilobytes. Its kernels are cached apart, so an evicted one is cheap to rebuild.
constexpr std::size_t kMostPlans = 1024;
// Small enough for malloc's fastest path.
constexpr std::size_t kUsualKeyWords = 128;

/// Guarded by the GIL, which unlike a mutex is never left locked in a forked child.
class PlanCache {
 public:
  std::shared_ptr<const CachedPlan> find(std::string_view key) {
    const auto found = index_.find(key);
    if (found == index_.end()) return nullptr;
    entries_.splice(entries_.begin(), entries_, found->second);
    return found->second->plan;
  }

  void insert(std::string_view key, std::shared_ptr<const CachedPlan> plan) {
    // Another thread may have built the same plan meanwhile.
    if (index_.contains(key)) return;
    entries_.push_front({std::string(key), std::move(plan)});
    index_.emplace(entries_.front().key, entries_.begin());
    if (entries_.size() > kMostPlans) {
      index_.erase(entries_.back().key);
      entries_.pop_back();
    }
  }

 private:
  struct Entry {
    std::string key;
    std::shared_ptr<const CachedPlan> plan;
  };

  /// Most recently used first.
  std::list<Entry> entries_;
  std::unordered_map<std::string_view, std::list<Entry>::iterator> index_;
};

std::shared_ptr<const CachedPlan> build(const PlanOptions& options, const Describe& describe) {
  const nb::gil_scoped_release unlocked;
  Graph graph;
  std::vector<Tensor> tensors = describe(graph);
  return std::make_shared<const CachedPlan>(CachedPlan{graph.build(options), std::move(tensors)});
}

}  // namespace

PlanKey::PlanKey(std::string_view operation, Arrays arrays) {
  words_.reserve(kUsualKeyWords);
  add(operation);
  for (std::size_t i = 0; i < arrays.size(); ++i) {
    if (const Array* array = arrays[i]) add(i, array->type, array->dims, array->strides);
  }
  add(arrays.size());  // No array has this position, so it ends the list.
}

void PlanKey::add_one(std::string_view text) {
  add(text.size());
  for (std::size_t start = 0; start < text.size(); start += sizeof(std::int64_t)) {
    std::int64_t word = 0;
    text.copy(reinterpret_cast<char*>(&word), sizeof(word), start);
    add(word);
  }
}

void PlanKey::add_one(const Shape& shape) {
  add(shape.rank());
  for (const std::int64_t value : shape) add(value);
}

std::shared_ptr<const CachedPlan> find_plan(PlanKey key, const PlanOptions& options,
                                            const Describe& describe) {
  // Never destroyed: at exit the driver may be gone before the plans are.
  static auto* const cache = new PlanCache;
  key.add(options.device.kind, options.device.index, options.engine,
          runtime::SmLimit::of_this_thread(), runtime::SmLimit::leaves_margin());
  for (const auto& [knob, value] : options.knobs) key.add(knob, value);
  auto plan = cache->find(key.bytes());
  if (plan == nullptr) {
    plan = build(options, describe);
    cache->insert(key.bytes(), plan);
  }
  return plan;
}

}  // namespace treadle::python
