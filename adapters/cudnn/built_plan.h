#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "plans.h"

namespace treadle::cudnn {

/// A candidate, ready to run. Shape overrides and a scale that is passed by value are part of
/// Treadle's plan, so it keeps a variant for each that it has met. Safe between threads.
class BuiltPlan {
 public:
  /// Where the best workspace is above `most_bytes`, it asks for the least.
  BuiltPlan(Description description, Candidate candidate, bool deterministic, int sms,
            std::size_t most_bytes);

  [[nodiscard]] const Plan& plan() const { return base_.plan; }
  [[nodiscard]] bool is_deterministic() const { return deterministic_; }
  [[nodiscard]] std::size_t workspace_bytes(const Overrides& overrides) const;
  void execute(const Call& call) const;

 private:
  struct Variant {
    Plan plan;
    std::size_t workspace_bytes;
    std::vector<Port> ports;
    std::vector<HostNumber> host_numbers;
  };

  [[nodiscard]] Variant build(const Overrides& overrides, std::vector<double> numbers) const;
  [[nodiscard]] std::shared_ptr<const Variant> variant(const Overrides& overrides,
                                                       const std::vector<double>& numbers) const;
  void run(const Variant& variant, const Call& call) const;

  Description description_;
  Candidate candidate_;
  bool deterministic_;
  int sms_;
  std::size_t most_bytes_;
  Variant base_;
  /// The largest workspace that the caller was told of.
  mutable std::atomic<std::size_t> most_told_bytes_;
  mutable std::mutex mutex_;
  mutable std::map<Dims, std::shared_ptr<const Variant>> variants_;
};

}  // namespace treadle::cudnn
