#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "treadle/tensor.h"

namespace treadle {

struct Device {
  enum class Kind { kCpu, kCuda };
  Kind kind = Kind::kCpu;
  int index = 0;

  static Device cpu() { return {Kind::kCpu, 0}; }
  static Device cuda(int index = 0) { return {Kind::kCuda, index}; }
};

/// An engine's tuning choices, by name.
using Knobs = std::map<std::string, std::int64_t>;

struct PlanOptions {
  Device device = {};
  /// The steps for which this engine exists use it or fail. The other steps, and all of them if it
  /// is empty, use the first that accepts. A name stays valid in later releases.
  std::string engine = {};
  /// Overrides of the engine's own choices, for the steps that `engine` applies to. Pointwise
  /// regions get them only if no other step does. Their names are not stable: any release may
  /// change them.
  Knobs knobs = {};
  /// Whether `execute` refuses a result or a workspace that overlaps another tensor. Without the
  /// check, a plan of one pointwise region may write a result over an input of the same layout.
  bool check_overlap = true;
};

/// Where a tensor lies during one execution.
struct Binding {
  Tensor tensor;
  const void* data = nullptr;
};

/// Scratch memory on the plan's device, aligned to 16 bytes. Its contents do not matter.
struct Workspace {
  void* data = nullptr;
  std::size_t bytes = 0;
};

/// A compiled graph. Immutable, cheap to copy, safe to share between threads, and independent of
/// the Graph that built it.
class Plan {
 public:
  [[nodiscard]] std::size_t workspace_bytes() const;
  /// `execute` also takes a workspace of exactly this size. If it is less than `workspace_bytes`,
  /// the plan then runs slower, and last bits may differ. Some plans take the sizes in between too.
  [[nodiscard]] std::size_t least_workspace_bytes() const;
  /// The engine of each step, in order. A step is an operation, or a region of fused ones.
  [[nodiscard]] const std::vector<std::string>& engines() const;
  /// For people to read: each step, what was fused into it, its engine, and why not the others.
  [[nodiscard]] const std::string& explain() const;

  /// Runs the plan on `stream` (a cudaStream_t; ignored on the CPU, where the call blocks). On a
  /// GPU it never allocates, compiles or synchronises, so it can be captured in a CUDA graph.
  void execute(const std::vector<Binding>& bindings, Workspace workspace = {},
               void* stream = nullptr) const;

  struct State;

 private:
  friend class Graph;
  explicit Plan(std::shared_ptr<const State> state);
  [[nodiscard]] const State& state() const;

  std::shared_ptr<const State> state_;
};

}  // namespace treadle
