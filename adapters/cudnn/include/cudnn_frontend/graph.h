// `Graph`: its settings, plans and execution. Its operations are in operations.h.
#pragma once

#include <cudnn.h>

#include <memory>
#include <optional>
#include <ostream>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "cudnn_frontend/error.h"
#include "cudnn_frontend/operations.h"

struct CUgraph_st;

namespace cudnn_frontend {

namespace detail {

/// The cuDNN release whose features callers may assume.
inline std::size_t get_backend_version() { return 92600; }
inline std::size_t get_compiled_version() { return get_backend_version(); }

}  // namespace detail

struct Knob {
  KnobType_t type = KnobType_t::NOT_SET;
  std::int64_t maxValue = 0, minValue = 0, stride = 1;
};

class KernelCache : public treadle::cudnn::KernelRecord {
 public:
  error_t to_json(std::string& text) const {
    return detail::attempt([&] { text = serialize(); });
  }
  error_t from_json(const std::string& text) {
    return detail::attempt([&] { deserialize(text); }, error_code_t::UNSUPPORTED_GRAPH_FORMAT);
  }
};

class DeviceProperties {
 public:
  /// -1 is the CPU.
  DeviceProperties& set_device_id(std::int32_t id) {
    choice.id = id;
    return *this;
  }
  /// A handle has no device of its own here, so this means the current GPU.
  DeviceProperties& set_handle(cudnnHandle_t /*handle*/) { return set_device_id(0); }
  error_t build() const { return {}; }
  error_t serialize(std::vector<std::uint8_t>& bytes) const {
    const std::string text = choice.serialize();
    bytes.assign(text.begin(), text.end());
    return {};
  }
  error_t deserialize(const std::vector<std::uint8_t>& bytes) {
    return detail::attempt([&] {
      choice = treadle::cudnn::DeviceChoice::deserialize({bytes.begin(), bytes.end()});
    });
  }

  treadle::cudnn::DeviceChoice choice;
};

namespace graph {

/// A handle matters only where it gives the stream.
class Graph : public detail::Operations<Graph> {
 public:
  using uid_t = Tensor_attributes::uid_t;
  using Dims = std::vector<std::int64_t>;
  using Shapes = std::vector<Dims>;
  using Knobs = std::unordered_map<KnobType_t, std::int64_t>;
  using Modes = std::vector<HeurMode_t>;

  Graph& set_name(const std::string& /*name*/) { return *this; }
  Graph& set_io_data_type(DataType_t type) { return set(graph_->settings.io_type, type); }
  Graph& set_intermediate_data_type(DataType_t type) {
    return set(graph_->settings.intermediate_type, type);
  }
  Graph& set_compute_data_type(DataType_t type) { return set(graph_->settings.compute_type, type); }
  Graph& set_kernel_cache(const std::shared_ptr<KernelCache>& cache) {
    return set(graph_->settings.kernel_record, cache);
  }
  Graph& set_device_properties(const std::shared_ptr<const DeviceProperties>& device) {
    return set(graph_->settings.device, device ? device->choice : treadle::cudnn::DeviceChoice());
  }
  /// Kernels are always shared between sizes, and shapes can always be overridden.
  Graph& set_dynamic_shape_enabled(bool /*on*/) { return *this; }
  Graph& set_override_shape_enabled(bool on) { return set(graph_->settings.overrides_shapes, on); }
  /// Plans for that many SMs, if it is positive and the current context has more.
  Graph& set_sm_count(std::int32_t count) { return set(graph_->settings.sm_count, count); }
  /// A hint that changes nothing. Plans are for the current GPU.
  Graph& set_sm_version(std::int32_t /*version*/) { return *this; }

  error_t validate() {
    return detail::attempt([&] { graph_->validate(); });
  }
  error_t build_operation_graph(cudnnHandle_t /*handle*/ = nullptr) { return validate(); }
  error_t create_execution_plans(const Modes& /*modes*/) {
    return detail::attempt([&] { graph_->create_plans(); });
  }
  error_t create_execution_plan(std::int64_t engine, const Knobs& knobs) {
    return detail::attempt([&] { graph_->create_plan({engine, {knobs.begin(), knobs.end()}}); });
  }
  error_t check_support(cudnnHandle_t /*handle*/ = nullptr) {
    return detail::attempt([&] { graph_->check_support(); });
  }
  error_t build_plans(BuildPlanPolicy_t policy = {}, bool /*in_threads*/ = false) {
    return detail::attempt([&] { graph_->build_plans(policy == BuildPlanPolicy_t::ALL); });
  }
  error_t build_plans(cudnnHandle_t /*handle*/, BuildPlanPolicy_t policy = {},
                      bool /*in_threads*/ = false) {
    return build_plans(policy);
  }
  error_t build_plan_at_index(std::int64_t index) {
    return detail::attempt([&] { graph_->build_plan(index); });
  }
  error_t build_plan_at_index(cudnnHandle_t /*handle*/, std::int64_t index) {
    return build_plan_at_index(index);
  }
  error_t build(const Modes& modes, BuildPlanPolicy_t policy = {}, bool /*in_threads*/ = false) {
    error_t status = validate();
    if (status.is_good()) status = create_execution_plans(modes);
    return status.is_good() ? build_plans(policy) : status;
  }
  error_t build(cudnnHandle_t /*handle*/, const Modes& modes, BuildPlanPolicy_t policy = {},
                bool /*in_threads*/ = false) {
    return build(modes, policy);
  }
  /// Building has loaded every kernel already, so this only checks that it was done.
  error_t warmup(cudnnHandle_t /*handle*/) const {
    return detail::attempt([&] { static_cast<void>(graph_->chosen_plan()); });
  }

  Graph& select_numeric_notes(const std::vector<NumericalNote_t>& notes) {
    return extend(graph_->filter.with_numerical_notes, notes);
  }
  Graph& deselect_numeric_notes(const std::vector<NumericalNote_t>& notes) {
    return extend(graph_->filter.without_numerical_notes, notes);
  }
  Graph& select_behavior_notes(const std::vector<BehaviorNote_t>& notes) {
    return extend(graph_->filter.with_behavior_notes, notes);
  }
  Graph& deselect_behavior_notes(const std::vector<BehaviorNote_t>& notes) {
    return extend(graph_->filter.without_behavior_notes, notes);
  }
  Graph& deselect_engines(const std::vector<std::string>& names) {
    return extend(graph_->filter.without_names, names);
  }
  Graph& deselect_workspace_greater_than(std::int64_t bytes) {
    return set(graph_->filter.most_workspace_bytes, bytes);
  }

  /// A hint that changes no result: kernels take the shared memory that the GPU has.
  Graph& deselect_shared_mem_greater_than(std::int64_t /*bytes*/) { return *this; }

  [[nodiscard]] std::int64_t get_execution_plan_count() const { return graph_->plan_count(); }
  error_t get_engine_count(std::int64_t& count) const {
    count = treadle::cudnn::GenericGraph::engine_count();
    return {};
  }
  error_t get_knobs_for_engine(std::int64_t engine, std::vector<Knob>& knobs) const {
    return detail::attempt([&] {
      knobs.clear();
      for (const auto& knob : graph_->knobs_of(engine))
        knobs.push_back({knob.type, knob.most, knob.least, knob.step});
    });
  }
  error_t get_engine_and_knobs_at_index(std::int64_t index, std::int64_t& engine,
                                        Knobs& knobs) const {
    return detail::attempt([&] {
      const auto choice = graph_->plan_choice(index);
      engine = choice.engine;
      knobs = Knobs(choice.knobs.begin(), choice.knobs.end());
    });
  }
  error_t get_plan_name_at_index(std::int64_t index, std::string& name) const {
    return detail::attempt([&] { name = graph_->plan_name(index); });
  }
  error_t get_plan_name(std::string& name) const {
    return detail::attempt([&] { name = graph_->plan_name(graph_->chosen_plan()); });
  }
  error_t get_behavior_notes_for_plan_at_index(std::int64_t index,
                                               std::vector<BehaviorNote_t>& notes) const {
    return detail::attempt([&] { notes = graph_->behavior_notes(index); });
  }
  error_t get_behavior_notes(std::vector<BehaviorNote_t>& notes) const {
    return detail::attempt([&] { notes = graph_->behavior_notes(graph_->chosen_plan()); });
  }
  /// Treadle's own: what was fused and chosen, and why each other engine declined.
  error_t explain(std::string& text) const {
    return detail::attempt([&] { text = graph_->explain(); });
  }

  error_t get_workspace_size(std::int64_t& bytes) const {
    return get_workspace_size(nullptr, bytes, {}, {}, {});
  }
  error_t get_workspace_size(cudnnHandle_t /*handle*/, std::int64_t& bytes, const Dims& uids,
                             const Shapes& dims, const Shapes& strides) const {
    return detail::attempt([&] {
      bytes = graph_->workspace_bytes(graph_->chosen_plan(), {uids, dims, strides});
    });
  }
  error_t get_workspace_size_plan_at_index(std::int64_t index, std::int64_t& bytes) const {
    return get_workspace_size_plan_at_index(nullptr, index, bytes, {}, {}, {});
  }
  error_t get_workspace_size_plan_at_index(cudnnHandle_t /*handle*/, std::int64_t index,
                                           std::int64_t& bytes, const Dims& uids,
                                           const Shapes& dims, const Shapes& strides) const {
    return detail::attempt([&] { bytes = graph_->workspace_bytes(index, {uids, dims, strides}); });
  }
  /// These have no status to return, so they give 0 on failure. Executing then fails too.
  [[nodiscard]] std::int64_t get_workspace_size(cudnnHandle_t handle = nullptr,
                                                const Dims& uids = {}, const Shapes& dims = {},
                                                const Shapes& strides = {}) const {
    std::int64_t bytes = 0;
    return get_workspace_size(handle, bytes, uids, dims, strides).is_good() ? bytes : 0;
  }
  [[nodiscard]] std::int64_t get_workspace_size_plan_at_index(std::int64_t index) const {
    return get_workspace_size_plan_at_index(nullptr, index, {}, {}, {});
  }
  [[nodiscard]] std::int64_t get_workspace_size_plan_at_index(cudnnHandle_t handle,
                                                              std::int64_t index, const Dims& uids,
                                                              const Shapes& dims,
                                                              const Shapes& strides) const {
    std::int64_t bytes = 0;
    return get_workspace_size_plan_at_index(handle, index, bytes, uids, dims, strides).is_good()
               ? bytes
               : 0;
  }
  [[nodiscard]] std::int64_t get_autotune_workspace_size() const {
    return graph_->most_workspace_bytes();
  }

  /// `Key` is a uid, or a pointer to a tensor.
  template <class Key>
  using Pack = std::unordered_map<Key, void*>;

  template <class Key>
  error_t execute(cudnnHandle_t handle, const Pack<Key>& pack, void* workspace,
                  const Dims& uids = {}, const Shapes& dims = {},
                  const Shapes& strides = {}) const {
    return run_plan(handle, pack, workspace, std::nullopt, {uids, dims, strides});
  }
  template <class Key>
  error_t execute_plan_at_index(cudnnHandle_t handle, const Pack<Key>& pack, void* workspace,
                                std::int64_t index, const Dims& uids = {}, const Shapes& dims = {},
                                const Shapes& strides = {}) const {
    return run_plan(handle, pack, workspace, index, {uids, dims, strides});
  }

  /// The order of `execute`'s array of pointers, once the graph is validated.
  [[nodiscard]] Dims get_variant_pack_uids_sorted() const { return graph_->bound_uids(); }
  /// Validating has done that already.
  error_t prepare_variant_pack_template() const { return {}; }
  error_t execute(cudnnHandle_t handle, void** pointers, int count, void* workspace) const {
    return run_plan(handle, Sorted{pointers, count}, workspace, std::nullopt, {});
  }
  error_t execute_plan_at_index(cudnnHandle_t handle, void** pointers, int count, void* workspace,
                                std::int64_t index, const Dims& uids = {}, const Shapes& dims = {},
                                const Shapes& strides = {}) const {
    return run_plan(handle, Sorted{pointers, count}, workspace, index, {uids, dims, strides});
  }

  template <class Key>
  error_t autotune(cudnnHandle_t handle, const Pack<Key>& pack, void* workspace,
                   void* /*unused*/ = nullptr) {
    return run(handle, pack, workspace, [&](Call& call) { graph_->autotune(call); });
  }
  template <class Key>
  error_t populate_cuda_graph(cudnnHandle_t handle, const Pack<Key>& pack, void* workspace,
                              CUgraph_st* cuda_graph) const {
    return run(handle, pack, workspace,
               [&](Call& call) { graph_->write_cuda_graph(call, cuda_graph, false); });
  }
  template <class Key>
  error_t update_cuda_graph(cudnnHandle_t handle, const Pack<Key>& pack, void* workspace,
                            CUgraph_st* cuda_graph) const {
    return run(handle, pack, workspace,
               [&](Call& call) { graph_->write_cuda_graph(call, cuda_graph, true); });
  }

  /// The structure is always written, since the plan is made from it.
  error_t serialize(std::vector<std::uint8_t>& bytes, bool /*with_structure*/ = true) const {
    return detail::attempt([&] { bytes = graph_->serialize(); });
  }
  error_t deserialize(const std::vector<std::uint8_t>& bytes, bool enforce_precompiled = false) {
    if (enforce_precompiled)
      return {error_code_t::GRAPH_NOT_SUPPORTED,
              "enforce_precompiled is set, but the bytes hold no machine code"};
    return detail::attempt([&] { graph_->deserialize(bytes); },
                           error_code_t::UNSUPPORTED_GRAPH_FORMAT);
  }
  error_t deserialize(cudnnHandle_t /*handle*/, const std::vector<std::uint8_t>& bytes,
                      bool enforce_precompiled = false, bool /*warm_up*/ = true) {
    return deserialize(bytes, enforce_precompiled);
  }
  error_t query_tensor_attributes_of_uid(uid_t uid, Tensor_attributes& attributes) const {
    return detail::attempt([&] {
      static_cast<treadle::cudnn::TensorProperties&>(attributes) = graph_->tensor_of(uid);
    });
  }
  [[nodiscard]] std::size_t key() const { return graph_->key(); }
  [[nodiscard]] std::string print() const { return graph_->print(); }

 private:
  using Call = treadle::cudnn::Call;

  struct Sorted {
    void** pointers;
    int count;
  };

  template <class Field, class Value>
  Graph& set(Field& field, const Value& value) {
    field = value;
    return *this;
  }
  template <class Item>
  Graph& extend(std::vector<Item>& list, const std::vector<Item>& more) {
    list.insert(list.end(), more.begin(), more.end());
    return *this;
  }

  static void bind(Call& call, uid_t uid, void* data) { call.buffers.push_back({uid, data}); }
  static void bind(Call& call, const detail::Tensor& tensor, void* data) {
    if (tensor && tensor->has_uid()) bind(call, tensor->get_uid(), data);
  }
  template <class Key>
  static void bind(Call& call, const Pack<Key>& pack) {
    for (const auto& [key, data] : pack) bind(call, key, data);
  }
  void bind(Call& call, Sorted pack) const {
    const Dims& uids = graph_->bound_uids();
    if (pack.count != static_cast<int>(uids.size())) {
      throw treadle::InvalidArgument("there are " + std::to_string(pack.count) +
                                     " pointers, but get_variant_pack_uids_sorted has " +
                                     std::to_string(uids.size()) + " uids");
    }
    if (pack.count > 0 && pack.pointers == nullptr)
      throw treadle::InvalidArgument("the array of pointers is null");
    for (std::size_t i = 0; i < uids.size(); ++i) bind(call, uids[i], pack.pointers[i]);
  }

  template <class Buffers>
  error_t run_plan(cudnnHandle_t handle, const Buffers& pack, void* workspace,
                   std::optional<std::int64_t> plan, treadle::cudnn::Overrides overrides) const {
    return run(handle, pack, workspace, [&](Call& call) {
      call.plan = plan;
      call.overrides = std::move(overrides);
      graph_->execute(call);
    });
  }

  template <class Buffers, class Action>
  error_t run(cudnnHandle_t handle, const Buffers& pack, void* workspace, Action action) const {
    cudaStream_t stream = nullptr;
    if (handle != nullptr && cudnnGetStream(handle, &stream) != CUDNN_STATUS_SUCCESS) {
      return {error_code_t::HANDLE_ERROR, "cudnnGetStream failed; pass a handle from cudnnCreate"};
    }
    const auto call_with_pack = [&] {
      // Kept between calls, so that they allocate nothing.
      thread_local Call call;
      call.buffers.clear();
      bind(call, pack);
      call.workspace.data = workspace;
      call.stream = stream;
      call.plan.reset();
      call.overrides = {};
      action(call);
    };
    return detail::attempt(call_with_pack, error_code_t::INVALID_VARIANT_PACK,
                           error_code_t::GRAPH_EXECUTION_FAILED);
  }
};

inline std::ostream& operator<<(std::ostream& out, const Graph& graph) {
  return out << graph.print();
}

}  // namespace graph
}  // namespace cudnn_frontend
