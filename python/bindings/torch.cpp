#include "torch.h"

#include <algorithm>
#include <array>
#include <string>

#include "treadle/error.h"

namespace treadle::python::torch {
namespace {

nb::object interned(const char* text) { return nb::steal(PyUnicode_InternFromString(text)); }

/// Takes over the result of a call into Python.
bool is_true(PyObject* result) {
  const nb::object value = nb::steal(result);
  if (value.is(Py_False)) return false;
  const int truth = value.is_valid() ? PyObject_IsTrue(result) : -1;
  if (truth < 0) throw nb::python_error();
  return truth != 0;
}

/// A boolean property of tensors, which for all but subclasses is looked up only once.
class Flag {
 public:
  Flag(nb::handle type, const char* name)
      : type_(type),
        name_(interned(name)),
        property_(type.attr(name)),
        get_(reinterpret_cast<descrgetfunc>(
            PyType_GetSlot(Py_TYPE(property_.ptr()), Py_tp_descr_get))) {}

  [[nodiscard]] bool of(nb::handle tensor) const {
    return is_true(get_ != nullptr && tensor.type().is(type_)
                       ? get_(property_.ptr(), tensor.ptr(), type_.ptr())
                       : PyObject_GetAttr(tensor.ptr(), name_.ptr()));
  }

 private:
  nb::handle type_;
  nb::object name_;
  nb::object property_;
  descrgetfunc get_;
};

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
  nb::object is_neg = interned("is_neg");
  Flag is_meta = Flag(tensor_type, "is_meta");
  Flag requires_grad = Flag(tensor_type, "requires_grad");
};

const Api& api() {
  // Guarded by the GIL: a static's own lock could deadlock with it. Never destroyed.
  static const Api* found = nullptr;
  if (found == nullptr) found = new Api;
  return *found;
}

bool is_on(nb::handle mode) { return is_true(PyObject_CallNoArgs(mode.ptr())); }

bool is_recorded(nb::handle tensor) {
  return api().requires_grad.of(tensor) && is_on(api().is_grad_enabled);
}

bool is_plain(nb::handle array) {
  if (array.is_none()) return true;
  const nb::handle type = array.type();
  return (type.is(api().tensor_type) || type.is(api().parameter_type)) && !is_recorded(array);
}

}  // namespace

bool is_plain_call(std::span<const nb::handle> arrays) {
  return std::ranges::none_of(api().modes, is_on) && std::ranges::all_of(arrays, is_plain) &&
         !api().is_meta.of(arrays.front()) &&
         nb::cast<int>(api().forward_ad.attr(api().current_level)) < 0;
}

void check_tensor(nb::handle tensor, const char* name) {
  if (is_recorded(tensor)) {
    throw Unsupported(std::string(name) +
                      " requires grad, but autograd can follow a call only if all its arrays are "
                      "PyTorch tensors; call it under torch.no_grad(), or pass " +
                      name + ".detach()");
  }
  PyObject* self = tensor.ptr();
  if (is_true(PyObject_VectorcallMethod(api().is_neg.ptr(), &self,
                                        1 | PY_VECTORCALL_ARGUMENTS_OFFSET, nullptr))) {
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
