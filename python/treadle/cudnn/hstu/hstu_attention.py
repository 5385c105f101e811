"""cuDNN Frontend's HSTU attention, on packed (tokens, heads, size) tensors.

`window_size` has -1 for no limit, and `scaling_seqlen` is `max_seqlen_q` by default. `func_tensor`
is int32 (1, n, at least all queries), n odd: a row sees [0, F0), [F1, F2) and so on.
"""

from typing import Any

import torch
from torch import Tensor

from treadle import _flash, _hstu
from treadle._dtensors import whole
from treadle._errors import InvalidArgumentError
from treadle._mask import MaskPlan
from treadle.cudnn._operation import on_stream
from treadle.cudnn._prepared import Prepared
from treadle.cudnn.api_base import TupleDict

__all__ = [
    "HSTUBwdSm100",
    "HSTUFwdSm100",
    "hstu_attention_backward",
    "hstu_attention_forward",
    "hstu_attn_varlen_func",
]

Window = tuple[int, int]


def hstu_attention_forward(
    q_tensor: Tensor,
    k_tensor: Tensor,
    v_tensor: Tensor,
    cu_seqlens_q_tensor: Tensor,
    cu_seqlens_k_tensor: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    window_size: Window = (-1, -1),
    alpha: float = 1.0,
    scaling_seqlen: float | None = None,
    func_tensor: Tensor | None = None,
    paged_kv_tensor: Tensor | None = None,
    page_ids_tensor: Tensor | None = None,
    page_indptrs_tensor: Tensor | None = None,
    stream: Any = None,
) -> TupleDict:
    """Return `o_tensor`.

    With pages, (pages, 2, page size, H, D), all keys and values come from them, and
    `cu_seqlens_k_tensor` gives only their numbers.
    """
    with on_stream(q_tensor, stream):
        out = _attend(
            (q_tensor, k_tensor, v_tensor, cu_seqlens_q_tensor, cu_seqlens_k_tensor),
            (max_seqlen_q, max_seqlen_k, window_size, alpha, scaling_seqlen),
            func_tensor,
            (paged_kv_tensor, page_ids_tensor, page_indptrs_tensor),
        )
    return TupleDict(o_tensor=out)


def hstu_attention_backward(
    do_tensor: Tensor,
    q_tensor: Tensor,
    k_tensor: Tensor,
    v_tensor: Tensor,
    cu_seqlens_q_tensor: Tensor,
    cu_seqlens_k_tensor: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    window_size: Window = (-1, -1),
    alpha: float = 1.0,
    scaling_seqlen: float | None = None,
    func_tensor: Tensor | None = None,
    deterministic: bool = False,
    stream: Any = None,
    dq_tensor: Tensor | None = None,
    dk_tensor: Tensor | None = None,
    dv_tensor: Tensor | None = None,
) -> TupleDict:
    """Return `dq_tensor`, `dk_tensor` and `dv_tensor`, in the caller's tensors if there are any."""
    tensors = (q_tensor, k_tensor, v_tensor, cu_seqlens_q_tensor, cu_seqlens_k_tensor)
    numbers = (max_seqlen_q, max_seqlen_k, window_size, alpha, scaling_seqlen)
    with on_stream(q_tensor, stream):
        gradients = _hstu.hstu_attention_backward(
            q_tensor, k_tensor, v_tensor, do_tensor, deterministic=deterministic,
            grad_q=dq_tensor, grad_k=dk_tensor, grad_v=dv_tensor,
            **_options(tensors, numbers, func_tensor),
        )  # fmt: skip
    return TupleDict(dq_tensor=gradients.q, dk_tensor=gradients.k, dv_tensor=gradients.v)


def hstu_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    *,
    window_size: Window = (-1, -1),
    alpha: float = 1.0,
    scaling_seqlen: float | None = None,
    func: Tensor | None = None,
    deterministic: bool = False,
) -> Any:
    """Return the output, which is differentiable."""
    numbers = (max_seqlen_q, max_seqlen_k, window_size, alpha, scaling_seqlen)
    options = _options((q, k, v, cu_seqlens_q, cu_seqlens_k), numbers, func)
    return _hstu.hstu_attention(q, k, v, deterministic=deterministic, **options)


class HSTUFwdSm100(Prepared):
    """The forward pass, into the caller's tensor. It needs no Blackwell."""

    def __init__(
        self,
        sample_q: Tensor,
        sample_k: Tensor,
        sample_v: Tensor,
        sample_o: Tensor,
        sample_cu_seqlens_q: Tensor,
        sample_cu_seqlens_k: Tensor,
        max_seqlen_q: int,
        max_seqlen_k: int,
        window_size: Window = (-1, -1),
        alpha: float = 1.0,
        scaling_seqlen: float | None = None,
        sample_func: Tensor | None = None,
        sample_paged_kv: Tensor | None = None,
        sample_page_ids: Tensor | None = None,
        sample_page_indptrs: Tensor | None = None,
    ) -> None:
        super().__init__(
            sample_q, sample_k, sample_v, sample_o, sample_cu_seqlens_q, sample_cu_seqlens_k,
            sample_func, sample_paged_kv, sample_page_ids, sample_page_indptrs,
        )  # fmt: skip
        self._numbers = (max_seqlen_q, max_seqlen_k, window_size, alpha, scaling_seqlen)

    def execute(
        self,
        q_tensor: Tensor,
        k_tensor: Tensor,
        v_tensor: Tensor,
        o_tensor: Tensor,
        cu_seqlens_q_tensor: Tensor,
        cu_seqlens_k_tensor: Tensor,
        func_tensor: Tensor | None = None,
        paged_kv_tensor: Tensor | None = None,
        page_ids_tensor: Tensor | None = None,
        page_indptrs_tensor: Tensor | None = None,
        current_stream: Any = None,
    ) -> None:
        tensors = (q_tensor, k_tensor, v_tensor, cu_seqlens_q_tensor, cu_seqlens_k_tensor)
        pages = (paged_kv_tensor, page_ids_tensor, page_indptrs_tensor)
        with on_stream(q_tensor, current_stream):
            _attend(tensors, self._numbers, func_tensor, pages, o_tensor)


class HSTUBwdSm100(Prepared):
    """The backward pass, into the caller's tensors. It needs no Blackwell."""

    def __init__(
        self,
        sample_do: Tensor,
        sample_q: Tensor,
        sample_k: Tensor,
        sample_v: Tensor,
        sample_dq: Tensor,
        sample_dk: Tensor,
        sample_dv: Tensor,
        sample_cu_seqlens_q: Tensor,
        sample_cu_seqlens_k: Tensor,
        max_seqlen_q: int,
        max_seqlen_k: int,
        window_size: Window = (-1, -1),
        alpha: float = 1.0,
        scaling_seqlen: float | None = None,
        sample_func: Tensor | None = None,
        deterministic: bool = False,
    ) -> None:
        super().__init__(
            sample_do, sample_q, sample_k, sample_v, sample_dq, sample_dk, sample_dv,
            sample_cu_seqlens_q, sample_cu_seqlens_k, sample_func,
        )  # fmt: skip
        self._numbers = (max_seqlen_q, max_seqlen_k, window_size, alpha, scaling_seqlen)
        self._deterministic = deterministic

    def execute(
        self,
        do_tensor: Tensor,
        q_tensor: Tensor,
        k_tensor: Tensor,
        v_tensor: Tensor,
        dq_tensor: Tensor,
        dk_tensor: Tensor,
        dv_tensor: Tensor,
        cu_seqlens_q_tensor: Tensor,
        cu_seqlens_k_tensor: Tensor,
        func_tensor: Tensor | None = None,
        current_stream: Any = None,
    ) -> None:
        hstu_attention_backward(
            do_tensor, q_tensor, k_tensor, v_tensor, cu_seqlens_q_tensor, cu_seqlens_k_tensor,
            *self._numbers, func_tensor, self._deterministic, current_stream,
            dq_tensor, dk_tensor, dv_tensor,
        )  # fmt: skip


def _options(
    tensors: tuple[Tensor, ...], numbers: tuple[Any, ...], func: Tensor | None, paged: bool = False
) -> dict[str, Any]:
    q, k, _, q_offsets, kv_offsets = tensors
    most_queries, most_keys, window_size, alpha, divisor = numbers
    band = _flash.options(window_size, 0)
    options = {
        "divisor": max(most_queries, 1) if divisor is None else divisor,
        "scale": alpha,
        "window": (band.window_left, band.window_right),
        "q_offsets": q_offsets,
        "kv_offsets": None if paged else kv_offsets,
        "max_q_length": most_queries,
    }
    if func is None:
        return options
    if func.dim() != 3 or func.shape[1] % 2 == 0 or func.shape[2] < len(q):
        raise InvalidArgumentError(
            f"func_tensor has shape {tuple(func.shape)}, but must be (1, an odd number, "
            f"{len(q)} or more)"
        )
    options["mask"] = MaskPlan.from_intervals(
        func[..., : len(q)].transpose(1, 2),
        most_keys if paged else len(k),
        q_offsets=q_offsets,
        kv_offsets=options["kv_offsets"],
        max_q_length=most_queries,
        max_kv_length=None if paged else most_keys,
    )
    return options


def _attend(
    tensors: tuple[Tensor, ...],
    numbers: tuple[Any, ...],
    func: Tensor | None,
    pages: tuple[Any, Any, Any],
    out: Tensor | None = None,
) -> Any:
    q, k, v, _, kv_offsets = tensors
    if all(each is None for each in pages):
        return _hstu.hstu_attention(q, k, v, out=out, **_options(tensors, numbers, func))
    pool, ids, starts = pages
    if (
        any(each is None for each in pages)
        or pool.dim() != 5
        or pool.shape[1] != 2
        or 0 in (pool.shape[2], ids.numel())
    ):
        raise InvalidArgumentError(
            "pages need paged_kv_tensor as (pages, 2, page size, heads, size), an entry or more in "
            "page_ids_tensor, and page_indptrs_tensor"
        )
    columns = torch.arange(-(-numbers[1] // pool.shape[2]), device=ids.device)
    table = whole(ids)[(whole(starts)[:-1, None] + columns).clamp(0, len(ids) - 1)]
    options = _options(tensors, numbers, func, paged=True)
    k, v = pool[:, 0], pool[:, 1]
    return _hstu.hstu_attention(
        q, k, v, page_table=table, kv_lengths=kv_offsets.diff(), out=out, **options
    )
