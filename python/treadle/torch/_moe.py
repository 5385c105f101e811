"""The operators treadle::moe and treadle::moe_backward, and the former's derivative."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from treadle import _core
from treadle._errors import InvalidArgumentError, UnsupportedError
from treadle._matmul import GATED
from treadle.torch._grouped_matmul import (
    check_arrays,
    lies_by_columns,
    refuse_second_derivative,
)
from treadle.torch._operators import autocast
from treadle.torch._quantized import WIDTH, flattened, restored, schema_of
from treadle.torch._wanted import with_gaps

# The results are contiguous whatever the inputs' strides.
_TAGS = (torch.Tag.pt2_compliant_tag,)
_ACTIVATION = "str activation, float[] constants, bool interleaved"

_library = torch.library.Library("treadle", "FRAGMENT")
# It returns the result and, with `keeps`, what the backward takes as `saved`.
_library.define(
    f"moe(Tensor x, {schema_of('w1')}, {schema_of('w2')}, Tensor? bias1, Tensor? bias2, "
    f"Tensor? logits, Tensor? experts, Tensor? scores, int? top_k, {_ACTIVATION}, bool keeps) "
    "-> Tensor[]",
    tags=_TAGS,
)
# `routing` is the logits or the scores. It returns the wanted gradients of x and the next five.
_library.define(
    "moe_backward(Tensor grad_out, Tensor x, Tensor w1, Tensor w2, Tensor? bias1, Tensor? bias2, "
    f"Tensor routing, Tensor[] saved, {_ACTIVATION}, bool[6] wanted, bool[2] transposed) "
    "-> Tensor[]",
    tags=_TAGS,
)
_forward = torch.ops.treadle.moe.default
_backward = torch.ops.treadle.moe_backward.default


def moe(x: Tensor, w1: Any, w2: Any, others: tuple[Any, ...], options: tuple[Any, ...]) -> Any:
    """Serve `treadle.moe` where PyTorch has to see the call."""
    names = "bias1", "bias2", "logits", "experts", "scores"
    keeps = check_arrays({"x": x, "w1": w1, "w2": w2}, dict(zip(names, others, strict=True)))
    top_k = options[0]
    if top_k is not None and (not isinstance(top_k, int) or isinstance(top_k, bool)):
        raise InvalidArgumentError(f"top_k is {top_k!r}, but must be an integer or None")
    weights = *flattened(autocast(w1)), *flattened(autocast(w2))
    return _forward(autocast(x), *weights, *others, *options, keeps)[0]


def _restored(arguments: Sequence[Any]) -> tuple[Any, ...]:
    """Return the arguments of `_core.moe`, but for the stream."""
    w1, w2 = (restored(arguments[first : first + WIDTH]) for first in (1, 1 + WIDTH))
    return arguments[0], w1, w2, *arguments[1 + 2 * WIDTH :]


def _run_forward(*arguments: Any) -> list[Tensor]:
    return _core.moe(*_restored(arguments), None)


def _fake_forward(*arguments: Any) -> list[Tensor]:
    x, _, w2, _, _, logits, experts, scores, top_k, activation, _, _, keeps = _restored(arguments)
    results = [x.new_empty(*x.shape[:-1], w2.shape[-1])]
    if not keeps:
        return results
    given = [one is not None for one in (logits, top_k, experts, scores)]
    if given not in ([True, True, False, False], [False, False, True, True]):
        raise InvalidArgumentError(
            "the routing must be given either as logits and top_k, or as experts and scores"
        )
    tokens = x.shape[:-1].numel()
    k = experts.shape[-1] if logits is None else top_k
    own = scores.dtype if logits is None else torch.promote_types(logits.dtype, torch.float32)
    int32, rows = torch.int32, tokens * k
    saved = [((w2.shape[0] + 1,), int32), ((rows,), int32), ((tokens, k), int32), ((rows,), own)]
    saved += [] if logits is None else [((tokens, k), int32), ((tokens, k), own)]
    saved += [((rows, w2.shape[1]), x.dtype)] * (2 if activation in GATED else 1)
    return results + [x.new_empty(shape, dtype=dtype) for shape, dtype in saved]


def _fake_backward(grad_out: Tensor, x: Tensor, w1: Tensor, w2: Tensor, *rest: Any) -> list[Tensor]:
    wanted, transposed = rest[-2:]
    weights = [w.mT if flag else w for w, flag in zip((w1, w2), transposed, strict=True)]
    pairs = zip((x, *weights, *rest[:3]), wanted, strict=True)
    return [like.new_empty(like.shape) for like, is_wanted in pairs if is_wanted]


def _save(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    *tensors, logits, _experts, scores, _top_k, activation, constants, interleaved, _keeps = (
        _restored(inputs)
    )
    ctx.activation = activation, constants, interleaved
    biases = 1 + 2 * WIDTH
    ctx.places = 0, 1, 1 + WIDTH, biases, biases + 1, biases + (4 if logits is None else 2)
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*tensors, scores if logits is None else logits, *output[1:])


def _differentiate(ctx: Any, gradients: Sequence[Any]) -> tuple[Any, ...]:
    found: list[Tensor | None] = [None] * len(ctx.needs_input_grad)
    if gradients[0] is None:
        return tuple(found)
    kept = ctx.saved_tensors
    tensors, saved = kept[:6], list(kept[6:])
    if not saved:
        raise UnsupportedError("this moe was traced without gradients; trace it with them")
    wanted = [ctx.needs_input_grad[place] for place in ctx.places]
    transposed = [lies_by_columns(weights) for weights in tensors[1:3]]
    results = _backward(gradients[0], *tensors, saved, *ctx.activation, wanted, transposed)
    for place, result in zip(ctx.places, with_gaps(results, wanted), strict=True):
        found[place] = result
    for place, is_transposed in zip(ctx.places[1:3], transposed, strict=True):
        if is_transposed and (result := found[place]) is not None:
            found[place] = result.mT
    return tuple(found)


for _operator, _kernel, _fake in (
    (_forward, _run_forward, _fake_forward),
    (_backward, _core.moe_backward, _fake_backward),
):
    torch.library.register_kernel(_operator, None, _kernel, lib=_library)
    torch.library.register_fake(_operator, _fake, lib=_library)
torch.library.register_autograd(_forward, _differentiate, setup_context=_save, lib=_library)
torch.library.register_autograd(_backward, refuse_second_derivative, lib=_library)
