"""HSTU's LayerNorm, multiplication, SiLU and dropout, as cuDNN Frontend spells it."""

from types import MappingProxyType as Frozen
from typing import Any

import torch
from torch import Tensor

from treadle import _lmsd
from treadle._errors import InvalidArgumentError
from treadle.cudnn._operation import Operation, on_stream, samples, tensors
from treadle.cudnn.api_base import TupleDict

__all__ = ["HSTULMSDBwd", "HSTULMSDFwd", "hstu_lmsd_backward", "hstu_lmsd_forward"]

_OPTIONS = "dropout_ratio apply_u_silu concat_u concat_x"


def hstu_lmsd_forward(
    x_tensor: Tensor,
    u_tensor: Tensor,
    weight_tensor: Tensor,
    bias_tensor: Tensor,
    eps: float = 1e-6,
    dropout_ratio: float = 0.1,
    seed: int = 0,
    stream: Any = None,
    apply_u_silu: bool = True,
    concat_u: bool = True,
    concat_x: bool = True,
) -> TupleDict:
    """Return `y_tensor`, `mean_tensor`, `rstd_tensor` and, with dropout, `mask_tensor`.

    Bits 2, 1 and 0 of the mask say what is kept of u, x and the product.
    """
    with on_stream(x_tensor, stream):
        signed = (seed + 2**63) % 2**64 - 2**63
        rng_state = x_tensor.new_full((2,), signed, dtype=torch.int64) if dropout_ratio else None
        arrays = (x_tensor, u_tensor, weight_tensor, bias_tensor, rng_state)
        results = _lmsd.run(arrays, (eps, dropout_ratio, apply_u_silu, concat_u, concat_x))
    return TupleDict(zip(tensors("y mean rstd mask").split(), [*results, None], strict=False))


def hstu_lmsd_backward(
    dy_tensor: Tensor,
    x_tensor: Tensor,
    u_tensor: Tensor,
    weight_tensor: Tensor,
    bias_tensor: Tensor,
    mean_tensor: Tensor,
    rstd_tensor: Tensor,
    mask_tensor: Tensor | None = None,
    dropout_ratio: float | None = None,
    stream: Any = None,
    dx_tensor: Tensor | None = None,
    du_tensor: Tensor | None = None,
    dweight_tensor: Tensor | None = None,
    dbias_tensor: Tensor | None = None,
    apply_u_silu: bool | None = None,
    concat_u: bool | None = None,
    concat_x: bool | None = None,
    compute_dweight: bool = True,
) -> TupleDict:
    """Return the four gradients. The dropout and the three flags must be the forward pass's."""
    if mask_tensor is not None and dropout_ratio == 0:
        raise InvalidArgumentError("mask_tensor is given, but dropout_ratio is 0")
    if dweight_tensor is not None and not compute_dweight:
        raise InvalidArgumentError("dweight_tensor is given, but compute_dweight is False")
    inputs = (x_tensor, u_tensor, weight_tensor, bias_tensor)
    options = (0.0, dropout_ratio, apply_u_silu, concat_u, concat_x)
    buffers = (dx_tensor, du_tensor, dbias_tensor, dweight_tensor)[: 3 + bool(compute_dweight)]
    with on_stream(x_tensor, stream):
        arrays = (*inputs, mean_tensor, rstd_tensor, mask_tensor, dy_tensor)
        dx, du, dbias, dweight = [*_lmsd.run_backward(arrays, options, buffers), None][:4]
    return TupleDict(dx_tensor=dx, du_tensor=du, dweight_tensor=dweight, dbias_tensor=dbias)


class HSTULMSDFwd(Operation):
    _function = hstu_lmsd_forward
    _constructor = samples("x u weight bias y mean rstd mask") + f"eps {_OPTIONS}"
    _execute = tensors("x u weight bias y mean rstd mask") + "seed current_stream"
    _results = Frozen({name: f"{name}_tensor" for name in ("y", "mean", "rstd", "mask")})


class HSTULMSDBwd(Operation):
    _function = hstu_lmsd_backward
    _ARRAYS = "dy x u weight bias mean rstd mask dx du dweight dbias"
    _constructor = (
        samples(f"{_ARRAYS} dweight_workspace dbias_workspace") + f"{_OPTIONS} compute_dweight"
    )
    _execute = tensors(_ARRAYS) + "dweight_workspace dbias_workspace current_stream"
    _results = Frozen({name: f"{name}_tensor" for name in ("dx", "du", "dweight", "dbias")})
    _defaults = Frozen(dict(zip(_OPTIONS.split(), (0.1, True, True, True), strict=True)))
