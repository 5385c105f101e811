"""HSTU's output stage: LayerNorm, multiplication, SiLU and dropout."""

import sys
from typing import Any

from treadle import _core
from treadle._dtensors import draw_rng_state
from treadle._frameworks import Array
from treadle._matmul import needs_operator


def lmsd(
    x: Array,
    u: Array,
    weight: Array,
    bias: Array,
    *,
    eps: float = 1e-6,
    silu: bool = True,
    concat_u: bool = False,
    concat_x: bool = False,
    dropout: float = 0.0,
    rng_state: Array | None = None,
) -> Any:
    """Compute dropout(layer_norm(x, weight, bias) * SiLU(u)), reading each element once.

    With PyTorch tensors it is differentiable in the first four, and can be compiled.

    Args:
        x: (N, D), of any float type. Its strides and u's are independent.
        u: In the shape and type of x.
        weight: (D,), of any float type.
        bias: Likewise.
        eps: Compiled in, as `dropout` is, so each new value compiles a kernel.
        silu: False multiplies by u itself.
        concat_u: Put SiLU(u), or u, first in the result, with a dropout of its own.
        concat_x: Put x next, likewise.
        dropout: The probability of dropping each element.
        rng_state: (2,), int64: the seed and offset that decide what is dropped. For PyTorch tensors
            it is drawn from PyTorch's generator by default.

    Returns:
        (N, D), (N, 2 D) or (N, 3 D), in the type of x.
    """
    torch = sys.modules.get("torch")
    if dropout and rng_state is None and torch is not None and isinstance(x, torch.Tensor):
        rng_state = draw_rng_state(x)
    return run((x, u, weight, bias, rng_state), (eps, dropout, silu, concat_u, concat_x))[0]


def run(arrays: tuple[Any, ...], options: tuple[Any, ...]) -> list[Any]:
    """Return the result, each row's mean and inverse deviation, and with dropout the mask."""
    if needs_operator(arrays):
        import treadle.torch._lmsd as operators

        return operators.lmsd(arrays, options)
    return _core.lmsd(arrays, options)


def run_backward(
    arrays: tuple[Any, ...], options: tuple[Any, ...], buffers: tuple[Any, ...]
) -> list[Any]:
    """Return the gradients of x, u, the bias and, if `buffers` has a fourth entry, the weight."""
    if needs_operator(arrays):
        import treadle.torch._lmsd as operators

        return operators.backward(arrays, options, buffers)
    return _core.lmsd_backward(arrays, options, buffers)
