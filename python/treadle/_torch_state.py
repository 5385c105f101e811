"""Whether PyTorch has to see a call. It is passed in, since this module must not import it.

A reason added here must also make `is_plain_call` in python/bindings/torch.cpp false.
"""

from typing import Any


def is_intercepted(torch: Any, arrays: tuple[Any, ...]) -> bool:
    """Tell whether a tracer, transform or tensor subclass needs to see an operator."""
    if torch.compiler.is_dynamo_compiling():
        return True
    state = torch._C
    if (
        state._len_torch_dispatch_stack()
        or state._are_functorch_transforms_active()
        or state._is_tracing()
        or arrays[0].is_meta
    ):
        return True
    tensor = torch.Tensor
    for array in arrays:
        if array is None or type(array) is tensor:
            continue
        if type(array) is not torch.nn.Parameter and isinstance(array, tensor):
            return True
    return False


def is_differentiated(torch: Any, arrays: tuple[Any, ...]) -> bool:
    """Tell whether autograd records a call on these arrays, or may want a forward derivative."""
    if torch.autograd.forward_ad._current_level >= 0:
        return True
    if torch.is_grad_enabled():
        for array in arrays:
            if array is not None and getattr(array, "requires_grad", False):
                return True
    return False
