// Turns a description into a Graph of Treadle's own, and fills in what the description left unset.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "description.h"
#include "layouts.h"
#include "treadle/graph.h"

namespace treadle::cudnn {

/// A tensor that the caller binds.
struct Port {
  std::int64_t uid = 0;
  Tensor tensor;
  bool is_on_host = false;
};

/// A number in host memory that Treadle's graph holds by value, so each needs a plan of its own.
struct HostNumber {
  std::int64_t uid = 0;
  DataType type = DataType::kFloat32;
};

struct LoweringOptions {
  Device device;
  bool deterministic = false;
  /// One for each of `Lowered::host_numbers`. Those that are missing count as 1.
  std::vector<double> host_numbers = {};
};

struct Lowered {
  Graph graph;
  Description description;
  /// Sorted by uid.
  std::vector<Port> ports;
  std::vector<HostNumber> host_numbers;
};

Lowered lower(Description description, const LoweringOptions& options);

/// An attribute that no caller sets: see `set_tf32_as_asked`. Without it convolutions use TF32, as
/// cuDNN's do, and matmuls do not.
inline constexpr const char* kAllowTf32 = "allow_tf32";

/// Declines a tensor that is reordered or vectorised.
void require_plain(const TensorProperties& tensor);

/// What an operation gives, before the caller's wishes for it apply.
struct Result {
  Tensor tensor;
  DataType type = DataType::kFloat32;
  Dims dims;
  /// Used if the caller set none.
  Dims strides;
  /// Bounds a ragged result.
  std::optional<std::int64_t> total_rows = {};
};

/// The state of one lowering. It notes which parts of a node were looked at, and declines the rest.
class Lowering {
 public:
  Lowering(Description description, const LoweringOptions& options);
  Lowered run() &&;

  Graph& graph() { return lowered_.graph; }
  [[nodiscard]] const LoweringOptions& options() const { return options_; }

  [[nodiscard]] const std::string& operation() const { return node_->operation; }
  [[nodiscard]] const Description& description() const { return lowered_.description; }
  std::optional<Index> optional_input(const std::string& role);
  Index input(const std::string& role);
  /// The inputs named "0", "1" and so on.
  std::vector<Index> numbered_inputs();
  /// Nothing if the node lacks the result, or if nobody uses it.
  std::optional<Index> optional_output(const std::string& role);
  Index output(const std::string& role);
  std::optional<std::int64_t> integer(const std::string& name);
  std::optional<double> number(const std::string& name);
  std::optional<Dims> list(const std::string& name);
  bool flag(const std::string& name) { return integer(name).value_or(0) != 0; }
  fe::DataType_t compute_type();

  TensorEntry& entry(Index index) { return lowered_.description.tensors[index]; }
  /// The type that the caller set, or else the graph's.
  DataType declared_type(Index index);
  /// The same, but it may be a type that only block scaling takes.
  DataType stored_type(Index index);
  /// The type of what `read` gives, which for a virtual tensor may be narrower.
  DataType held_type(Index index);

  /// A scalar that is passed by value comes with its dims, as a result on the device.
  Tensor read(Index index);
  std::optional<Tensor> read(std::optional<Index> index);
  /// The same, but such a scalar has rank 0 and stays on the host.
  Tensor read_for_broadcast(Index index) { return value(index).tensor; }
  /// In its `stored_type`, or in a narrower one if it is virtual.
  Tensor read_stored(Index index);
  /// An input whose memory Treadle describes otherwise than the caller did.
  Tensor read_as(Index index, TensorSpec spec);
  /// A scalar that the graph carries or that lies in host memory.
  double read_number(Index index);

  using Builder = std::function<Tensor(Graph&, const std::vector<Tensor>&)>;
  /// What `build` gives for these arguments. A graph of its own keeps lowering linear in the nodes.
  TensorSpec infer(const std::vector<Index>& arguments, const Builder& build);
  /// Adds it to the graph too.
  Result apply(const std::vector<Index>& arguments, const Builder& build);

  void define(Index index, Result result);
  /// Does nothing if nobody uses the result.
  void define(const std::string& role, Result result);

  // The parts of `define`, for a result that Treadle describes otherwise than the caller did.

  /// Checks its dims, and fills in what the caller left unset.
  TensorEntry& complete(Index index, const Dims& dims, Dims default_strides);
  void store_as(Index index, Tensor tensor, Dims strides);
  /// Whether a later operation reads it. Then it must be held.
  [[nodiscard]] bool is_read(Index index) const { return is_read_[index]; }
  void hold(Index index, Tensor tensor);

  /// Inside a `score_mod`, where a tensor has neither memory nor dims of its own.
  bool depends_on_scores(Index index) { return value(index).depends_on_scores; }
  void define_score(Index index, Tensor tensor, DataType type);

  Tensor cast(Tensor tensor, DataType type);

 private:
  struct Value {
    Tensor tensor;
    DataType type = DataType::kFloat32;
    bool is_scalar = false;
    bool depends_on_scores = false;
  };

  std::vector<bool> find_used_nodes();
  void lower_node(const Node& node);
  template <class Kind>
  std::optional<Kind> attribute(const std::string& name);
  const Value& stored_value(Index index);
  const Value& value(Index index);
  Tensor with_dims(Index index, const Value& value);
  [[nodiscard]] bool is_bit_mask(const TensorEntry& tensor) const;
  Value declare(Index index);
  Value declare_scalar(Index index);
  std::optional<Ragged> ragged_of(Index index, std::optional<std::int64_t> total_rows);
  void add_port(Index index, Tensor tensor, bool is_on_host = false);

  Lowered lowered_;
  const LoweringOptions& options_;
  std::vector<std::optional<Value>> values_;
  std::vector<bool> is_used_, is_read_;
  /// Those that `read_as` or `store_as` has bound. The latter leaves no description.
  std::map<Index, std::pair<Tensor, std::optional<TensorSpec>>> redescribed_;
  const Node* node_ = nullptr;
  std::set<const void*> seen_;
};

/// Each lowers the current node. They are null for an operation of another family.
using Rule = void (*)(Lowering&);
Rule attention_rule(std::string_view operation);
Rule block_scale_rule(std::string_view operation);
Rule conv_rule(std::string_view operation);
Rule resample_rule(std::string_view operation);
Rule fusible_rule(std::string_view operation);
Rule matmul_rule(std::string_view operation);
Rule norm_rule(std::string_view operation);
Rule rope_rule(std::string_view operation);

/// Batch norm with `peer_stats` of several GPUs.
void lower_peer_norm(Lowering& lowering);
void lower_peer_norm_backward(Lowering& lowering);

}  // namespace treadle::cudnn
