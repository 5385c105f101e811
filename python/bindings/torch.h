// The calls into PyTorch that every eager call makes. They are here, and not in
// treadle/_frameworks.py, because Python would double their cost. PyTorch must be imported already.
#pragma once

#include <nanobind/nanobind.h>

#include <span>

namespace treadle::python::torch {

namespace nb = nanobind;

/// True only if no tracer, transform, subclass, autocast or autograd has a part in a call on these
/// arrays, of which the first is a tensor and others may be None. It does not look for Dynamo. When
/// it is false, treadle/_torch_state.py tells what to do.
bool is_plain_call(std::span<const nb::handle> arrays);

/// Refuses a tensor whose meaning its memory does not carry.
void check_tensor(nb::handle tensor, const char* name);

nb::object empty_like(nb::handle tensor);

/// Lets autograd notice if a backward pass needs the values that were overwritten.
void mark_written(nb::handle tensor);

}  // namespace treadle::python::torch
