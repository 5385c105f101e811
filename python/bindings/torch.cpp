#include "torch.h"

#include <algorithm>
#include <array>
#include <string>

#include "treadle/error.h"

namespace treadle::python::torch {
namespace {

nb::object interned(const char* text) { return nb::steal(PyUnicode_InternFromString(text)); }

struct Api {
  nb::object torch = nb::module_::import_("torch");
  nb::object state = torch.attr("_C");
  nb::object tensor_type = torch.attr("Tensor");
  nb::object parameter_type = torch.attr("nn").attr("Parameter");
  nb::object forward_ad = torch.attr("autograd").attr("forward_ad");
  nb::object is_grad_enabled = torch.attr("is_grad_enabled");
  nb::object empty_like = torch.attr("empty_like");
  nb::object increment_version = state.attr("_increment_version");
  bool increments_many = nb::object(torch.attr("__version__")) >= nb::str("2.5");
  /// Each returns something true while its mode is on.
  std::array<nb::object, 4> modes = {
      state.attr("_len_torch_dispatch_stack"), state.attr("_are_functorch_transforms_active"),
      state.attr("_is_tracing"), state.attr("_is_any_autocast_enabled")};

  nb::object current_level = interned("_current_level");
  nb::object is_meta = interned("is_meta");
  nb::object is_neg = interned("is_neg");
  nb::object requires_grad = interned("requires_grad");
};

const Api& api() {
  // Guarded by the GIL: a static's own lock could deadlock with it. Never destroyed.
  static const Api* found = nullptr;
  if (found == nullptr) found = new Api;
  return *found;
}

/// Takes over the result of a call into Python.
bool is_true(PyObject* result) {
  const int truth = result == nullptr ? -1 : PyObject_IsTrue(nb::steal(result).ptr());
  if (truth < 0) throw nb::python_error();
  return truth != 0;
}

bool is_on(nb::handle mode) { return is_true(PyObject_CallNoArgs(mode.ptr())); }

bool has_flag(nb::handle tensor, nb::handle name) {
  return is_true(PyObject_GetAttr(tensor.ptr(), name.ptr()));
}

bool is_recorded(nb::handle tensor) {
  return has_flag(tensor, api().requires_grad) && is_on(api().is_grad_enabled);
}

bool is_plain(nb::handle array) {
  if (array.is_none()) return true;
  const nb::handle type = array.type();
  return (type.is(api().tensor_type) || type.is(api().parameter_type)) && !is_recorded(array);
}

}  // namespace

bool is_plain_call(std::span<const nb::handle> arrays) {
  return std::ranges::none_of(api().modes, is_on) && std::ranges::all_of(arrays, is_plain) &&
         !has_flag(arrays.front(), api().is_meta) &&
         nb::cast<int>(api().forward_ad.attr(api().current_level)) < 0;
}

void check_tensor(nb::handle tensor, const char* name) {
  if (is_recorded(tensor)) {
    throw Unsupported(std::string(name) +
                      " requires grad, but autograd can follow a call only if all its arrays are "
                      "PyTorch tensors; call it under torch.no_grad(), or pass " +
                      name + ".detach()");
  }
  if (is_true(PyObject_CallMethodNoArgs(tensor.ptr(), api().is_neg.ptr()))) {
    throw InvalidArgument(std::string(name) + " is a lazily negated view; pass " + name +
                          ".resolve_neg()");
  }
}

nb::object empty_like(nb::handle tensor) { return api().empty_like(tensor); }

void mark_written(nb::handle tensor) {
  if (api().increments_many) {
    api().increment_version(nb::make_tuple(tensor));
  } else {
    api().increment_version(tensor);
  }
}

}  // namespace treadle::python::torch
