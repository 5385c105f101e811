"""The operators treadle::append_kv and treadle::merge_attention, and the latter's derivative."""

from typing import Any

import torch
from torch import Tensor

from treadle import _core
from treadle._append import Arrays
from treadle._dtensors import mark_written
from treadle._errors import UnsupportedError
from treadle._torch_state import is_differentiated
from treadle.torch._operators import _TAGS, _rows_like

_OPTIONAL_ARRAYS = ", ".join(f"Tensor? {name}" for name in Arrays._fields[5:])

_library = torch.library.Library("treadle", "FRAGMENT")
# Its second result is empty if there is no q.
_library.define(
    "append_kv(Tensor k, Tensor v, Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor kv_lengths, "
    f"{_OPTIONAL_ARRAYS}, str layout, bool interleaved) -> (Tensor, Tensor)",
    tags=_TAGS,
)
_library.define(
    "merge_attention(Tensor[] outputs, Tensor[] lses, str layout) -> (Tensor, Tensor)", tags=_TAGS
)
_append_kv = torch.ops.treadle.append_kv.default
merge_attention = torch.ops.treadle.merge_attention.default


def append_kv(arrays: Arrays, layout: str, interleaved: bool) -> Any:
    """Serve `treadle.append_kv` where PyTorch has to see the call."""
    for name, array in zip(Arrays._fields, arrays, strict=True):
        if is_differentiated(torch, (array,)):
            raise UnsupportedError(
                f"autograd follows {name}, but KV caches have no backward pass; call it under "
                "torch.no_grad()"
            )
    lengths, q = _append_kv(*arrays, layout, interleaved)
    mark_written(arrays.k_cache, arrays.v_cache)
    return lengths if arrays.q is None else (lengths, q)


# The fake kernels also allocate for the real ones, so traced and real strides cannot disagree.
def _empty_appended(*arguments: Any) -> tuple[Tensor, Tensor]:
    arrays = Arrays(*arguments[:-2])
    q = (
        arrays.k.new_empty(0)
        if arrays.q is None
        else _rows_like(arrays.q, arrays.q.shape[-1], arrays.q.dtype)
    )
    return arrays.kv_lengths.new_empty(arrays.kv_lengths.numel()), q


def _run_append(*arguments: Any) -> tuple[Tensor, Tensor]:
    results = _empty_appended(*arguments)
    _core.append_kv(arguments[:-2], *arguments[-2:], *results, None)
    return results


def _empty_merged(outputs: list[Tensor], lses: list[Tensor], layout: str) -> tuple[Tensor, Tensor]:
    return _rows_like(outputs[0], outputs[0].shape[-1], outputs[0].dtype), lses[0].new_empty(
        lses[0].shape
    )


def _run_merge(outputs: list[Tensor], lses: list[Tensor], layout: str) -> Any:
    results = _empty_merged(outputs, lses, layout)
    return _core.merge_attention(tuple(outputs), tuple(lses), layout, *results, None)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    outputs, lses, ctx.layout = inputs
    ctx.save_for_backward(*outputs, *lses)
    # Autograd's zeros would be plain tensors, even beside a DTensor.
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, grad_out: Any, grad_lse: Any) -> tuple[Any, ...]:
    saved = ctx.saved_tensors
    outputs, lses = saved[: len(saved) // 2], torch.stack(saved[len(saved) // 2 :])
    grad_out = torch.zeros_like(outputs[0]) if grad_out is None else grad_out
    grad_lse = 0 if grad_lse is None else grad_lse

    def swapped(rows: Tensor) -> Tensor:
        """Go between the order of an LSE's dims and that of an output's."""
        return rows if grad_out.dim() == 4 and ctx.layout == "bhsd" else rows.transpose(-1, -2)

    # From the parts alone: the rounded results would leave the LSEs' gradients with a bias.
    empty = lses.isinf()
    weights = lses.masked_fill(empty, torch.finfo(lses.dtype).min).softmax(0).masked_fill(empty, 0)
    grad_out = grad_out.to(lses.dtype)
    dots = torch.stack([swapped((grad_out * output).sum(-1)) for output in outputs])
    dots = dots.masked_fill(empty, 0)
    grad_lses = weights * (grad_lse + dots - (weights * dots).sum(0))
    grad_outputs = [
        (swapped(weight)[..., None] * grad_out).to(output.dtype)
        for weight, output in zip(weights.unbind(), outputs, strict=True)
    ]
    return grad_outputs, list(grad_lses.unbind()), None


for _operator, _kernel, _fake in (
    (_append_kv, _run_append, _empty_appended),
    (merge_attention, _run_merge, _empty_merged),
):
    torch.library.register_kernel(_operator, None, _kernel, lib=_library)
    torch.library.register_fake(_operator, _fake, lib=_library)
torch.library.register_autograd(merge_attention, _differentiate, setup_context=_save, lib=_library)
