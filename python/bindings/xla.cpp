// What treadle.jax needs of adapters/xla.
#include "xla.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "xla/handler.h"
#include "xla/plans.h"

namespace treadle::python {
namespace {

nanobind::capsule xla_handler(bool on_gpu) {
  return {reinterpret_cast<void*>(on_gpu ? &xla::handle_on_gpu : &xla::handle_on_cpu)};
}

nanobind::list xla_results(const std::string& request) {
  const xla::Description call(request);
  nanobind::list results;
  for (const xla::Operand& result : call.results) {
    results.append(nanobind::make_tuple(name_of(result.spec.type), result.spec.dims));
  }
  return results;
}

std::size_t xla_workspace_bytes(const std::string& request, int gpu) {
  const nanobind::gil_scoped_release unlocked;
  const Device device = gpu < 0 ? Device::cpu() : Device::cuda(gpu);
  return xla::plan_for(request, device)->plan.workspace_bytes();
}

}  // namespace

void bind_xla(nanobind::module_& module) {
  module.def("xla_handler", &xla_handler);
  module.def("xla_results", &xla_results);
  module.def("xla_workspace_bytes", &xla_workspace_bytes);
}

}  // namespace treadle::python
