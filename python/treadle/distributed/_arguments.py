"""What the public functions share in taking their arguments."""

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import _disable_current_modes

from treadle._errors import InvalidArgumentError

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


def eager(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """Keep a function out of compiled graphs, and its inner calls from dispatch modes.

    Unlike `disable`, this imports no compiler. A selective checkpoint would otherwise keep every
    partial result, and find some of them changed.
    """
    outside_graph: Callable[_Parameters, _Result] = torch._disable_dynamo(function)

    @functools.wraps(function)
    def call(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        if torch.compiler.is_compiling():
            return outside_graph(*args, **kwargs)
        has_modes = torch._C._len_torch_dispatch_stack()
        with _disable_current_modes() if has_modes else contextlib.nullcontext():
            return function(*args, **kwargs)

    return call


def require_tensors(required: Mapping[str, Any], optional: Mapping[str, Any]) -> None:
    """Refuse anything but plain tensors on one device."""
    given = {**required, **{name: x for name, x in optional.items() if x is not None}}
    first = next(iter(given))
    for name, x in given.items():
        if not isinstance(x, Tensor) or isinstance(x, DTensor):
            raise InvalidArgumentError(
                f"{name} is a {type(x).__name__}, but must be a tensor of this rank alone"
            )
        if x.device != given[first].device:
            raise InvalidArgumentError(
                f"{name} is on {x.device}, but must be on {given[first].device}, as {first} is"
            )


def describe(tensor: Any, own_dim: int | None = None) -> str:
    """Return what ranks must have alike of a tensor: all but the size of their own dim."""
    if tensor is None:
        return "None"
    sizes = ", ".join("*" if dim == own_dim else str(x) for dim, x in enumerate(tensor.shape))
    # A rank without a gradient would be missed in the backward pass.
    is_followed = torch.is_grad_enabled() and getattr(tensor, "requires_grad", False)
    return f"{tensor.dtype} ({sizes}){' with a gradient' if is_followed else ''}"


def wide_zeros(like: Tensor) -> Tensor:
    """Return a tensor in which to add up parts of `like`, in float32 at least."""
    return like.new_zeros(like.shape, dtype=torch.promote_types(like.dtype, torch.float32))
