// treadle._core. Its Python signatures are in treadle/_core.pyi.
#include <nanobind/nanobind.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <exception>
#include <utility>

#include "attention.h"
#include "call.h"
#include "causal_conv.h"
#include "conv.h"
#include "cudnn.h"
#include "delta_rule.h"
#include "graph.h"
#include "grouped_matmul.h"
#include "hold_sms.h"
#include "lmsd.h"
#include "mask.h"
#include "matmul.h"
#include "moe.h"
#include "norm.h"
#include "quantized.h"
#include "rowwise.h"
#include "selection.h"
#include "sparse_attention.h"
#include "support/call_counts.h"
#include "treadle/treadle.h"
#include "xla.h"

namespace treadle::python {
namespace {

void set_error(const char* type, const std::exception& error) {
  const nb::object errors = nb::module_::import_("treadle._errors");
  // Messages may quote paths and compiler output, which need not be UTF-8.
  const nb::object message = nb::bytes(error.what()).attr("decode")("utf-8", "replace");
  PyErr_SetObject(errors.attr(type).ptr(), message.ptr());
}

void translate_exception(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const InvalidArgument& error) {
    set_error("InvalidArgumentError", error);
  } catch (const Unsupported& error) {
    set_error("UnsupportedError", error);
  } catch (const Error& error) {
    set_error("Error", error);
  }
}

void bind_system(nb::module_& module) {
  using WithoutGil = nb::call_guard<nb::gil_scoped_release>;
  nb::class_<Finding>(module, "Finding")
      .def_ro("subject", &Finding::subject)
      .def_ro("ok", &Finding::ok)
      .def_ro("detail", &Finding::detail)
      .def_ro("remedy", &Finding::remedy);
  nb::class_<CachedKernel>(module, "CachedKernel")
      .def_ro("name", &CachedKernel::name)
      .def_ro("architecture", &CachedKernel::architecture)
      .def_ro("path", &CachedKernel::path)
      .def_ro("bytes", &CachedKernel::bytes);
  module.def("version", &version);
  module.def("diagnose", &diagnose, WithoutGil());
  module.def("add_nvrtc_directory", &add_nvrtc_directory);
  module.def("cache_directory", &cache_directory);
  module.def("list_cache", &list_cache, WithoutGil());
  module.def("clear_cache", &clear_cache, WithoutGil());
  module.def("engine_calls", [] { return support::call_counts().read(); });
  module.def("kernel_counts", [] {
    const KernelCounts counts = kernel_counts();
    return nb::make_tuple(counts.compiled, counts.loaded_from_disk);
  });
}

void bind_thread_state(nb::module_& module) {
  module.def("last_engine", [] { return this_thread().last_engine; });
  module.def("exchange_knobs",
             [](Knobs knobs) { return std::exchange(this_thread().knobs, std::move(knobs)); });
  module.def("exchange_engine",
             [](std::string name) { return std::exchange(this_thread().engine, std::move(name)); });
}

}  // namespace
}  // namespace treadle::python

NB_MODULE(_core, module) {
  nanobind::register_exception_translator(&treadle::python::translate_exception);
  treadle::python::bind_system(module);
  treadle::python::bind_thread_state(module);
  treadle::python::bind_graph(module);
  treadle::python::bind_attention(module);
  treadle::python::bind_sparse_attention(module);
  treadle::python::bind_mask(module);
  treadle::python::bind_rowwise(module);
  treadle::python::bind_norm(module);
  treadle::python::bind_lmsd(module);
  treadle::python::bind_selection(module);
  treadle::python::bind_delta_rule(module);
  treadle::python::bind_causal_conv(module);
  treadle::python::bind_matmul(module);
  treadle::python::bind_conv(module);
  treadle::python::bind_grouped_matmul(module);
  treadle::python::bind_moe(module);
  treadle::python::bind_quantized(module);
  treadle::python::bind_hold_sms(module);
  treadle::python::bind_xla(module);
  treadle::python::bind_cudnn(module);
}
