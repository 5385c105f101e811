"""The operator treadle::gated_mlp, whose derivative makes the activation's in an epilogue."""

from collections.abc import Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from treadle import _core
from treadle._matmul import NO_CONSTANTS, both_products
from treadle.torch import _matmul
from treadle.torch._operators import autocast

_library = torch.library.Library("treadle", "FRAGMENT")
# It returns the result, the activation and each of its arguments, all contiguous.
_library.define(
    "gated_mlp(Tensor x, Tensor w1, Tensor? bias1, Tensor w2, Tensor? bias2, str activation, "
    "float[] constants, bool interleaved) -> Tensor[]",
    tags=(torch.Tag.pt2_compliant_tag,),
)
_forward = torch.ops.treadle.gated_mlp.default


def gated_mlp(arrays: tuple[Any, ...], activation: tuple[Any, ...]) -> Any:
    """Serve `treadle.gated_mlp` where autograd records it."""
    x, w1, bias1, w2, bias2 = arrays
    return _forward(autocast(x), autocast(w1), bias1, autocast(w2), bias2, *activation)[0]


def _run_matmul(operands: tuple[Any, ...], *options: Any) -> list[Tensor]:
    return _core.matmul(*operands, *options, True, None, None)


def _fake_matmul(operands: tuple[Any, Any, Any], *options: Any) -> list[Tensor]:
    return _matmul.fake_forward(*operands, *options, True)


def _multiply_twice(multiply: Any, *arguments: Any) -> list[Tensor]:
    return both_products(multiply, arguments[:5], arguments[5:])


def _save(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    x, w1, bias1, w2, bias2, *ctx.activation = inputs
    _result, hidden, *kept = output
    ctx.set_materialize_grads(False)
    ctx.first, ctx.second = SimpleNamespace(), SimpleNamespace()
    plain = None, NO_CONSTANTS, False, False, None, False
    _matmul.note_arguments(ctx.first, (x, w1, bias1, *plain))
    _matmul.note_arguments(ctx.second, (hidden, w2, bias2, *plain))
    ctx.save_for_backward(
        x if w1.requires_grad else None,
        w1 if x.requires_grad else None,
        hidden if w2.requires_grad else None,
        w2,
        *kept,
    )


def _differentiate(ctx: Any, gradients: Sequence[Any]) -> tuple[Any, ...]:
    x, w1, hidden, w2, *kept = ctx.saved_tensors
    needs = ctx.needs_input_grad
    second = _matmul.find_gradients(ctx.second, (hidden, w2), gradients[0], (False, *needs[3:5]))
    grad_sums = None
    # The activation has a gradient of its own only in a second derivative by way of w2's.
    for grad, weights in zip(gradients[:2], (w2, None), strict=True):
        if grad is not None:
            part = _matmul.activation_backward(grad, weights, kept, *ctx.activation)
            grad_sums = part if grad_sums is None else grad_sums + part
    first = _matmul.find_gradients(ctx.first, (x, w1), grad_sums, needs)
    return *first, *second[1:], None, None, None


torch.library.register_kernel(_forward, None, partial(_multiply_twice, _run_matmul), lib=_library)
torch.library.register_fake(_forward, partial(_multiply_twice, _fake_matmul), lib=_library)
torch.library.register_autograd(_forward, _differentiate, setup_context=_save, lib=_library)
