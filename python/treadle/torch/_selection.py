"""The operators top_k, selection and gated_sum in treadle::, and their derivatives."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from treadle import _core
from treadle._dtensors import on_shards, row_letters
from treadle._errors import InvalidArgumentError, UnsupportedError
from treadle._selection import ARRAY_COUNT, Request
from treadle.torch._operators import autocast, deliver

# The results are contiguous whatever the inputs' strides.
_TAGS = (torch.Tag.pt2_compliant_tag,)

_library = torch.library.Library("treadle", "FRAGMENT")
_library.define("top_k(Tensor scores, int k, Tensor? lengths) -> (Tensor, Tensor)", tags=_TAGS)
# It takes the fields of a Request, whose form says what it computes.
_library.define(
    "selection(Tensor q, Tensor k, "
    + "".join(f"Tensor? {name}, " for name in Request._fields[2:ARRAY_COUNT])
    + "str form, bool causal, int ratio, float? scale, SymInt? max_kv_length, int block, "
    "int top_k, int reserved_first, int reserved_last, bool deterministic) -> Tensor[]",
    tags=_TAGS,
)
# Given the sum's gradient, it returns those of the branches and of the gates.
_library.define(
    "gated_sum(Tensor gates, Tensor[] branches, Tensor? gradient) -> Tensor[]", tags=_TAGS
)
gated_sum = torch.ops.treadle.gated_sum.default
_top_k = torch.ops.treadle.top_k.default
_selection = torch.ops.treadle.selection.default
_FIELDS = Request._fields


def require_tensors(names: Sequence[str], arrays: Sequence[Any]) -> None:
    """Refuse another library's array in a call that PyTorch follows."""
    for name, array in zip(names, arrays, strict=False):
        if array is not None and not isinstance(array, Tensor):
            raise InvalidArgumentError(
                f"{name} is a {type(array).__name__}, but must be a tensor, as PyTorch follows "
                f"{names[0]}"
            )


def top_k(scores: Any, k: int, lengths: Any) -> tuple[Tensor, Tensor]:
    require_tensors(("scores", "lengths"), (scores, lengths))
    values, indices = _top_k(scores, k, lengths)
    return values, indices


def _empty_top_k(scores: Tensor, k: int, _lengths: Tensor | None) -> tuple[Tensor, Tensor]:
    shape = (*scores.shape[:-1], k)
    return scores.new_empty(shape), scores.new_empty(shape, dtype=torch.int32)


def _save_top_k(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    ctx.columns = inputs[0].shape[-1]
    ctx.save_for_backward(output[1])


def _differentiate_top_k(ctx: Any, gradient: Tensor, _: Any) -> tuple[Any, ...]:
    def spread(indices: Tensor, values: Tensor) -> Tensor:
        # The spare slots go to one more column, on the left.
        wider = values.new_zeros(*values.shape[:-1], ctx.columns + 1)
        return wider.scatter(-1, indices.long() + 1, values)[..., 1:]

    rows = row_letters(gradient)
    return on_shards(spread, f"{rows},{rows}->{rows}", *ctx.saved_tensors, gradient), None, None


def run(request: Request, out: Tensor | None) -> list[Any]:
    require_tensors(_FIELDS, request[:ARRAY_COUNT])
    first, *others = _selection(*map(autocast, request[:3]), *request[3:])
    return [deliver("out", first, out), *others]


def _empty_results(*arguments: Any) -> list[Tensor]:
    request = Request(*arguments)
    q, k = request.q, request.k
    if request.gradient is not None:
        third = request.weights if request.v is None else request.v
        return [x.new_empty(x.shape) for x in (q, k, third)]
    wide = torch.float64 if q.dtype == torch.float64 else torch.float32
    if request.v is not None:
        rows = q.shape[:-1]
        return [q.new_empty(*rows, request.v.shape[-1]), q.new_empty(rows, dtype=wide)]
    rows = (*q.shape[:-2], *k.shape[q.ndim - 2 : -1])
    if request.top_k:
        return [q.new_empty(*rows, request.top_k, dtype=dtype) for dtype in (wide, torch.int32)]
    if request.indices is not None:
        return [q.new_empty(*rows, request.indices.shape[-1], dtype=wide)]
    keys = k.shape[q.ndim - 3] if request.max_kv_length is None else request.max_kv_length
    return [q.new_empty(*rows, (keys + request.block - 1) // request.block, dtype=wide)]


def _save(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    request = Request(*inputs)
    ctx.is_backward = request.gradient is not None
    if ctx.is_backward:
        return
    if request.lse is not None:
        ctx.mark_non_differentiable(*output)
        return
    ctx.mark_non_differentiable(*output[1:])
    if request.v is not None:
        request = request._replace(form="selected_attention_backward", out=output[0], lse=output[1])
    else:
        indices = output[1] if request.top_k else request.indices
        request = request._replace(form="key_scores_backward", indices=indices, top_k=0)
    ctx.options = request[ARRAY_COUNT:]
    ctx.save_for_backward(*request[:ARRAY_COUNT])


def _differentiate(ctx: Any, gradients: Sequence[Tensor]) -> tuple[Any, ...]:
    if ctx.is_backward:
        raise UnsupportedError("the indexer and selected attention have no second derivative")
    request = Request(*ctx.saved_tensors, *ctx.options)
    if request.q_descale is not None or request.k_descale is not None or request.q.itemsize == 1:
        raise UnsupportedError(
            "scores of FP8 or descaled inputs have no gradients; choose the keys under "
            "torch.no_grad(), and score those again in bfloat16 with indices="
        )
    q, k, third = _selection(*request._replace(gradient=gradients[0]))
    found = (q, k, None, third) if request.v is None else (q, k, third, None)
    return (*found, *[None] * (len(request) - len(found)))


def _empty_sum(gates: Tensor, branches: list[Tensor], gradient: Tensor | None) -> list[Tensor]:
    return [
        x.new_empty(x.shape) for x in (branches[:1] if gradient is None else [*branches, gates])
    ]


def _save_sum(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    ctx.is_backward = inputs[2] is not None
    ctx.save_for_backward(inputs[0], *inputs[1])


def _differentiate_sum(ctx: Any, gradients: Sequence[Tensor]) -> tuple[Any, ...]:
    if ctx.is_backward:
        raise UnsupportedError("native sparse attention has no second derivative")
    gates, *branches = ctx.saved_tensors
    *of_branches, of_gates = gated_sum(gates, branches, gradients[0])
    return of_gates, of_branches, None


torch.library.register_kernel(gated_sum, None, lambda *x: _core.gated_sum(*x), lib=_library)
torch.library.register_fake(gated_sum, _empty_sum, lib=_library)
torch.library.register_autograd(
    gated_sum, _differentiate_sum, setup_context=_save_sum, lib=_library
)
torch.library.register_kernel(_top_k, None, lambda *x: tuple(_core.top_k(*x)), lib=_library)
torch.library.register_fake(_top_k, _empty_top_k, lib=_library)
torch.library.register_autograd(
    _top_k, _differentiate_top_k, setup_context=_save_top_k, lib=_library
)
torch.library.register_kernel(_selection, None, lambda *x: _core.selection(x, ()), lib=_library)
torch.library.register_fake(_selection, _empty_results, lib=_library)
torch.library.register_autograd(_selection, _differentiate, setup_context=_save, lib=_library)
