// treadle._core.cudnn: the generic graph, over which treadle/cudnn/ puts cuDNN's signatures.
#include "cudnn.h"

#include <nanobind/nanobind.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "cudnn_buffers.h"
#include "cudnn_frontend/generic_graph.h"

namespace nanobind::detail {

/// Enumerations cross as their numbers; Python has its own classes for them.
template <class Enum>
struct numbered_caster {
  NB_TYPE_CASTER(Enum, const_name("int"))

  template <class Flags>
  bool from_python(handle source, Flags /*flags*/, cleanup_list* /*cleanup*/) noexcept {
    int number = 0;
    if (!try_cast(source, number)) return false;
    value = static_cast<Enum>(number);
    return true;
  }
  static handle from_cpp(Enum member, rv_policy /*policy*/, cleanup_list* /*cleanup*/) noexcept {
    return PyLong_FromLong(static_cast<int>(member));
  }
};

#define TREADLE_NUMBERED(Enum) \
  template <>                  \
  struct type_caster<cudnn_frontend::Enum> : numbered_caster<cudnn_frontend::Enum> {}
TREADLE_NUMBERED(DataType_t);
TREADLE_NUMBERED(TensorReordering_t);
TREADLE_NUMBERED(NumericalNote_t);
TREADLE_NUMBERED(BehaviorNote_t);
TREADLE_NUMBERED(KnobType_t);
#undef TREADLE_NUMBERED

}  // namespace nanobind::detail

namespace treadle::python {
namespace {

using cudnn::GenericGraph;
using cudnn::SharedTensor;
using WithoutGil = nb::call_guard<nb::gil_scoped_release>;
using Shapes = std::vector<cudnn::Dims>;

void bind_tensor(nb::module_& module) {
  nb::class_<SharedTensor>(module, "Tensor")
      .def(nb::init<>())
      .def_rw("_name", &SharedTensor::name)
      .def_rw("_uid", &SharedTensor::uid, nb::arg().none())
      .def_rw("_type", &SharedTensor::type)
      .def_rw("_dims", &SharedTensor::dims)
      .def_rw("_strides", &SharedTensor::strides)
      .def_rw("_is_virtual", &SharedTensor::is_virtual)
      .def_rw("_is_pass_by_value", &SharedTensor::is_pass_by_value)
      .def_rw("_value", &SharedTensor::value, nb::arg().none())
      .def_rw("_ragged_offset", &SharedTensor::ragged_offset, nb::arg().none())
      .def_rw("_ragged_multiplier", &SharedTensor::ragged_multiplier)
      .def_rw("_reordering", &SharedTensor::reordering)
      .def_rw("_alignment", &SharedTensor::alignment)
      .def_rw("_vector_count", &SharedTensor::vector_count)
      .def_rw("_vector_dimension", &SharedTensor::vector_dimension);
}

void bind_settings(nb::module_& module) {
  using cudnn::DeviceChoice, cudnn::KernelRecord, cudnn::PlanFilter, cudnn::Settings;
  nb::class_<DeviceChoice>(module, "DeviceProperties")
      .def(nb::init<int>())
      .def("serialize", &DeviceChoice::serialize)
      .def_static("deserialize", &DeviceChoice::deserialize);
  nb::class_<KernelRecord>(module, "KernelCache")
      .def(nb::init<>())
      .def("size", &KernelRecord::size)
      .def("revision", &KernelRecord::revision)
      .def("serialize", &KernelRecord::serialize)
      .def("deserialize", &KernelRecord::deserialize, nb::arg("data"), WithoutGil());
  nb::class_<Settings>(module, "Settings")
      .def_rw("io_type", &Settings::io_type)
      .def_rw("intermediate_type", &Settings::intermediate_type)
      .def_rw("compute_type", &Settings::compute_type)
      .def_rw("device", &Settings::device)
      .def_rw("sm_count", &Settings::sm_count)
      .def_rw("overrides_shapes", &Settings::overrides_shapes)
      .def_rw("kernel_record", &Settings::kernel_record);
  nb::class_<PlanFilter>(module, "PlanFilter")
      .def_rw("with_numerical_notes", &PlanFilter::with_numerical_notes)
      .def_rw("without_numerical_notes", &PlanFilter::without_numerical_notes)
      .def_rw("with_behavior_notes", &PlanFilter::with_behavior_notes)
      .def_rw("without_behavior_notes", &PlanFilter::without_behavior_notes)
      .def_rw("without_names", &PlanFilter::without_names)
      .def_rw("most_workspace_bytes", &PlanFilter::most_workspace_bytes);
  nb::class_<cudnn::Overrides>(module, "Overrides").def(nb::init<cudnn::Dims, Shapes, Shapes>());
}

void add_node(GenericGraph& graph, std::string operation, std::string name,
              decltype(cudnn::RecordedNode::inputs) inputs,
              decltype(cudnn::RecordedNode::outputs) outputs,
              std::map<std::string, cudnn::Attribute> attributes) {
  // C++ callers give floats, and both languages must serialise to the same bytes.
  for (auto& [key, value] : attributes) {
    if (auto* number = std::get_if<double>(&value)) *number = static_cast<float>(*number);
  }
  graph.add_node({std::move(operation), std::move(name), std::move(inputs), std::move(outputs),
                  std::move(attributes)});
}

cudnn::Call call_of(const nb::dict& pack, nb::handle workspace, std::uintptr_t stream) {
  cudnn::Call call;
  call.buffers = buffers_of(pack);
  call.stream = reinterpret_cast<void*>(stream);
  const Extent extent = extent_of(workspace);
  call.workspace = {extent.data, extent.bytes};
  call.workspace_memory = extent.memory;
  return call;
}

void execute(const GenericGraph& graph, const nb::dict& pack, nb::handle workspace,
             std::uintptr_t stream, std::optional<std::int64_t> plan,
             const cudnn::Overrides* overrides) {
  cudnn::Call call = call_of(pack, workspace, stream);
  call.plan = plan;
  if (overrides != nullptr) call.overrides = *overrides;
  // A launch is over sooner than the GIL could be handed around.
  std::optional<nb::gil_scoped_release> release;
  if (!graph.runs_on_gpu() || overrides != nullptr) release.emplace();
  graph.execute(call);
}

void bind_plans(nb::class_<GenericGraph>& graph) {
  graph.def("create_plans", &GenericGraph::create_plans, WithoutGil())
      .def("create_plan",
           [](GenericGraph& self, std::int64_t engine, decltype(cudnn::PlanChoice::knobs) knobs) {
             self.create_plan({engine, std::move(knobs)});
           })
      .def("check_support", &GenericGraph::check_support)
      .def("build_plans", &GenericGraph::build_plans, WithoutGil())
      .def("build_plan", &GenericGraph::build_plan, WithoutGil())
      .def("plan_count", &GenericGraph::plan_count)
      .def("chosen_plan", &GenericGraph::chosen_plan)
      .def("plan_choice",
           [](const GenericGraph& self, std::int64_t index) {
             const cudnn::PlanChoice choice = self.plan_choice(index);
             return nb::make_tuple(choice.engine, choice.knobs);
           })
      .def("plan_name", &GenericGraph::plan_name)
      .def("behavior_notes", &GenericGraph::behavior_notes)
      .def("workspace_bytes", &GenericGraph::workspace_bytes, WithoutGil())
      .def("explain", &GenericGraph::explain)
      .def_static("engine_count", &GenericGraph::engine_count)
      .def("knobs_of", [](const GenericGraph& self, std::int64_t engine) {
        nb::list knobs;
        for (const auto& [type, least, most, step] : self.knobs_of(engine)) {
          knobs.append(nb::make_tuple(type, least, most, step));
        }
        return knobs;
      });
}

}  // namespace

void bind_cudnn(nb::module_& core) {
  nb::module_ module = core.def_submodule("cudnn");
  bind_tensor(module);
  bind_settings(module);
  module.def("describe_array", &describe_array);

  nb::class_<GenericGraph> graph(module, "Graph");
  bind_plans(graph);
  graph.def(nb::init<>())
      .def_rw("settings", &GenericGraph::settings)
      .def_rw("filter", &GenericGraph::filter)
      .def("add_tensor", &GenericGraph::add_tensor)
      .def("add_node", &add_node)
      .def("validate", &GenericGraph::validate)
      .def("copy_tensor",
           [](const GenericGraph& self, std::int64_t uid, SharedTensor& to) {
             static_cast<cudnn::TensorProperties&>(to) = self.tensor_of(uid);
           })
      .def("key", &GenericGraph::key)
      .def("print", &GenericGraph::print)
      .def("runs_on_gpu", &GenericGraph::runs_on_gpu)
      .def("execute", &execute, nb::arg(), nb::arg().none(), nb::arg(), nb::arg().none(),
           nb::arg().none())
      .def(
          "write_cuda_graph",
          [](const GenericGraph& self, const nb::dict& pack, nb::handle workspace,
             std::uintptr_t cuda_graph, bool replace) {
            self.write_cuda_graph(call_of(pack, workspace, 0), reinterpret_cast<void*>(cuda_graph),
                                  replace);
          },
          nb::arg(), nb::arg().none(), nb::arg(), nb::arg())
      .def("serialize",
           [](const GenericGraph& self) {
             const cudnn::Bytes bytes = self.serialize();
             return nb::bytes(bytes.data(), bytes.size());
           })
      .def("deserialize", [](GenericGraph& self, const nb::bytes& bytes) {
        const auto* first = static_cast<const std::uint8_t*>(bytes.data());
        const nb::gil_scoped_release release;
        self.deserialize({first, first + bytes.size()});
      });
}

}  // namespace treadle::python
