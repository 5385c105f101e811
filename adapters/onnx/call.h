// What an operator does between the runtime's tensors and `Plan::execute`.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "gpu.h"
#include "node.h"
#include "treadle/graph.h"

namespace treadle::onnx {

using Dims = std::vector<std::int64_t>;

std::int64_t product(std::span<const std::int64_t> dims);

/// One of the runtime's tensors, which are row-major.
struct Array {
  DataType type;
  Dims dims;
  void* data;
};

struct RecipeInputs {
  std::vector<std::pair<Tensor, int>> addressed;
  /// With the bytes of each.
  std::vector<std::pair<Tensor, std::uint64_t>> scalars;
};

/// A graph whose tensors are bound by number, to the addresses that `Call::run` is given.
class Recipe {
 public:
  Tensor input(int address, TensorSpec spec);
  void output(int address, Tensor result, OutputLayout layout);
  /// Unlike a constant, a new value of these compiles no kernel.
  Tensor integer(std::int64_t value);
  Tensor real(double value, DataType type);

  Graph graph;
  bool checks_overlap = true;

 private:
  friend class Call;

  template <class Value>
  Tensor scalar(Value value, DataType type);

  RecipeInputs inputs_;
};

/// Everything that a plan depends on.
using PlanKey = std::vector<std::int64_t>;

void add_to_key(PlanKey& key, const std::optional<Array>& array);

/// What the nodes of a session share.
struct Session {
  struct Program;

  Device device;
  /// Null on the CPU.
  std::unique_ptr<Queue> queue;
  std::mutex programs_mutex;
  std::map<PlanKey, std::shared_ptr<const Program>> programs;
};

/// A place among the inputs or outputs of the node that the runtime made of one or two of ours.
/// Unset for what the model leaves out, and for an output that nothing uses.
using Place = std::optional<std::size_t>;

Place place_among(const std::vector<Port>& ports, const Port& port);

/// One execution of such a node.
class Call {
 public:
  Call(Session& session, ort::KernelContext* context);

  [[nodiscard]] Device device() const { return session_.device; }
  [[nodiscard]] bool on_gpu() const { return session_.queue != nullptr; }
  [[nodiscard]] std::optional<Array> input(Place place) const;
  /// Null if it is not wanted, or empty.
  [[nodiscard]] void* output(Place place, const Dims& dims) const;

  void copy(void* to, const void* from, std::size_t bytes) const;
  /// Runs the plan for `key`, which `describe` is asked for if the session does not have it.
  void run(const char* op, const PlanKey& key, std::span<void* const> addresses,
           const std::function<void(Recipe&)>& describe) const;

 private:
  [[nodiscard]] std::shared_ptr<const Session::Program> program_for(
      const PlanKey& key, const std::function<void(Recipe&)>& describe) const;

  Session& session_;
  ort::KernelContext* context_;
  void* stream_ = nullptr;
};

using Operator = std::function<void(const Call&)>;

}  // namespace treadle::onnx
