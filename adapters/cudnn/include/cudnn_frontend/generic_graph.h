// The graph under both <cudnn_frontend.h> and Python's treadle.cudnn. It is no interface of its
// own, and any release may change it.
#pragma once

#include <cstdint>
#include <limits>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "cudnn_frontend/enums.h"
#include "treadle/error.h"
#include "treadle/plan.h"

namespace treadle::cudnn {

namespace fe = cudnn_frontend;

using Dims = std::vector<std::int64_t>;
using Bytes = std::vector<std::uint8_t>;
using Scalar = std::variant<std::int64_t, double>;

/// Something that the graph needs was never set.
class MissingAttribute : public InvalidArgument {
 public:
  using InvalidArgument::InvalidArgument;
};

struct TensorProperties {
  std::string name;
  std::optional<std::int64_t> uid;
  fe::DataType_t type = fe::DataType_t::NOT_SET;
  Dims dims, strides;
  bool is_virtual = false;
  bool is_pass_by_value = false;
  /// Carried by the graph, so that no buffer is bound.
  std::optional<Scalar> value;
  std::int64_t ragged_multiplier = 1;
  fe::TensorReordering_t reordering = fe::TensorReordering_t::NONE;
  std::int64_t alignment = 16;
  std::int64_t vector_count = 1;
  std::int64_t vector_dimension = -1;
};

/// The caller may change it until the graph is validated, which fills in what is left unset.
struct SharedTensor : TensorProperties {
  std::shared_ptr<SharedTensor> ragged_offset;
};

/// A flag is the integer 1, or absent.
using Attribute = std::variant<std::int64_t, double, Dims>;

template <class Reference>
struct BasicNode {
  std::string operation;
  std::string name;
  std::map<std::string, Reference> inputs, outputs;
  std::map<std::string, Attribute> attributes;
};
using RecordedNode = BasicNode<std::shared_ptr<SharedTensor>>;

struct PlanChoice {
  std::int64_t engine = 0;
  std::map<fe::KnobType_t, std::int64_t> knobs;
};

struct KnobRange {
  fe::KnobType_t type = fe::KnobType_t::NOT_SET;
  std::int64_t least = 0, most = 0, step = 1;
};

/// Other dims and strides for some tensors, during one execution.
struct Overrides {
  Dims uids;
  std::vector<Dims> dims, strides;
};

/// Where an address points, if the caller knows.
enum class Memory { kAny, kHost, kDevice };

struct Buffer {
  std::int64_t uid = 0;
  void* data = nullptr;
  Memory memory = Memory::kAny;
};

inline constexpr std::size_t kUnknownBytes = std::numeric_limits<std::size_t>::max();

struct Call {
  std::vector<Buffer> buffers;
  Workspace workspace = {nullptr, kUnknownBytes};
  Memory workspace_memory = Memory::kAny;
  void* stream = nullptr;
  /// Unset means the chosen plan.
  std::optional<std::int64_t> plan;
  Overrides overrides;
};

/// Where graphs run: the CPU for -1, and otherwise the GPU that is current when one is validated.
struct DeviceChoice {
  int id = 0;

  [[nodiscard]] std::string serialize() const;
  static DeviceChoice deserialize(const std::string& text);
};

/// Treadle shares kernels between all graphs anyway. This remembers one graph for each set of
/// kernels, so that another process can load them ahead of their use. Safe between threads.
class KernelRecord {
 public:
  void add(std::uint64_t family, Bytes graph);
  [[nodiscard]] std::int64_t size() const;
  [[nodiscard]] std::int64_t revision() const;
  [[nodiscard]] std::string serialize() const;
  /// Replaces the contents, and builds each graph.
  void deserialize(const std::string& text);

 private:
  mutable std::mutex mutex_;
  std::map<std::uint64_t, Bytes> graphs_;
  std::int64_t revision_ = 0;
};

struct Settings {
  fe::DataType_t io_type = fe::DataType_t::NOT_SET;
  fe::DataType_t intermediate_type = fe::DataType_t::NOT_SET;
  fe::DataType_t compute_type = fe::DataType_t::NOT_SET;
  DeviceChoice device;
  /// The most SMs to plan for, if it is positive.
  int sm_count = 0;
  std::shared_ptr<KernelRecord> kernel_record;
  /// Plans then ask for the least workspace.
  bool overrides_shapes = false;
};

/// What rules plans out.
struct PlanFilter {
  std::vector<fe::NumericalNote_t> with_numerical_notes, without_numerical_notes;
  std::vector<fe::BehaviorNote_t> with_behavior_notes, without_behavior_notes;
  std::vector<std::string> without_names;
  std::optional<std::int64_t> most_workspace_bytes;
};

/// Its functions throw Treadle's errors. The const ones may be called from several threads.
class GenericGraph {
 public:
  GenericGraph();
  GenericGraph(const GenericGraph&) = delete;
  GenericGraph& operator=(const GenericGraph&) = delete;
  ~GenericGraph();

  Settings settings;
  PlanFilter filter;

  void add_tensor(std::shared_ptr<SharedTensor> tensor);
  /// Null tensors are left out.
  void add_node(RecordedNode node);

  /// Assigns uids, infers results, and forgets the plans.
  void validate();
  [[nodiscard]] TensorProperties tensor_of(std::int64_t uid) const;
  /// Of the tensors that a validated graph takes buffers for, in ascending order.
  [[nodiscard]] const Dims& bound_uids() const;
  [[nodiscard]] std::uint64_t key() const;
  /// JSON.
  [[nodiscard]] std::string print() const;

  /// Lists the planner's candidates, best first.
  void create_plans();
  void create_plan(const PlanChoice& choice);
  void check_support() const;
  /// Builds and chooses the best plan that the filter allows. With `all`, builds the others too.
  void build_plans(bool all);
  /// Builds a plan and chooses it.
  void build_plan(std::int64_t index);

  [[nodiscard]] std::int64_t plan_count() const;
  [[nodiscard]] std::int64_t chosen_plan() const;
  [[nodiscard]] PlanChoice plan_choice(std::int64_t index) const;
  [[nodiscard]] std::string plan_name(std::int64_t index) const;
  [[nodiscard]] std::vector<fe::BehaviorNote_t> behavior_notes(std::int64_t index) const;
  [[nodiscard]] std::int64_t workspace_bytes(std::int64_t index,
                                             const Overrides& overrides = {}) const;
  /// The most that any built plan needs.
  [[nodiscard]] std::int64_t most_workspace_bytes() const;
  [[nodiscard]] std::string explain() const;
  static std::int64_t engine_count();
  [[nodiscard]] std::vector<KnobRange> knobs_of(std::int64_t engine) const;

  [[nodiscard]] bool runs_on_gpu() const;
  void execute(const Call& call) const;
  /// Times every built plan on these buffers, and chooses the fastest. Waits for the device.
  void autotune(const Call& call);
  /// Makes `cuda_graph` hold one execution. With `replace` false it must be empty.
  void write_cuda_graph(Call call, void* cuda_graph, bool replace) const;

  [[nodiscard]] Bytes serialize() const;
  /// Replaces the graph, and builds the plan that was chosen.
  void deserialize(const Bytes& bytes);

  struct State;

 private:
  std::unique_ptr<State> state_;
};

}  // namespace treadle::cudnn
