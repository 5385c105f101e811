"""The operators treadle::attention and treadle::attention_backward, and their derivative."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from treadle import _core
from treadle._errors import InvalidArgumentError, UnsupportedError
from treadle._options import ARRAY_COUNT, SCORE_ARRAYS, Options
from treadle._torch_state import is_differentiated, is_intercepted

FLOAT8 = (torch.float8_e4m3fn, torch.float8_e5m2)
NO_BUFFERS = (None,) * 5
SLOPES_HAVE_NO_GRADIENT = (
    "alibi_slopes requires grad, but Treadle computes no gradient for them; pass "
    "alibi_slopes.detach(), or learn them through a bias"
)
SCORE_ARRAYS_HAVE_NO_GRADIENT = (
    "score_mod reads a tensor that requires grad, but Treadle computes no gradient for those; "
    "detach it, or learn it through a bias"
)

_GRADIENT_NAMES = ("grad_q", "grad_k", "grad_v", "grad_bias", "grad_sinks")
# The list is never None, but vmap refuses an operator with a list that is not optional.
_OPTIONS = (
    "Tensor? bias, Tensor? sinks, Tensor? alibi_slopes, Tensor? q_lengths, Tensor? kv_lengths, "
    "Tensor? q_offsets, Tensor? kv_offsets, Tensor? page_table, Tensor? v_page_table, "
    "Tensor? kv_starts, Tensor? k_descale, Tensor? v_descale, Tensor? q_descale, "
    "Tensor? qv, Tensor? out_scale, Tensor? out_amax, Tensor? mask_by_queries, "
    "Tensor? mask_by_keys, Tensor? mask_intervals, Tensor? mask_bits, Tensor? rng_state, "
    "str layout, float? scale, bool causal, str diagonal, SymInt? window_left, "
    "SymInt? window_right, float? softcap, float dropout, bool deterministic, str? engine, "
    "bool batch_invariant, SymInt? max_q_length, str? out_dtype, bool simulate_nvfp4, "
    "int mask_block, float? silu_divisor, str? score_program, Tensor[]? score_arrays, "
    # With a default, programs that were exported without it still load.
    "int sm_margin=0"
)
# The results follow the inputs' strides, so a compiler must keep those as it traced them.
# Older releases of PyTorch can keep only their order.
_STRIDES = getattr(torch.Tag, "needs_exact_strides", None) or torch.Tag.needs_fixed_stride_order
_TAGS = (_STRIDES, torch.Tag.pt2_compliant_tag)

_library = torch.library.Library("treadle", "DEF")
_library.define(
    f"attention(Tensor q, Tensor k, Tensor v, {_OPTIONS}) -> (Tensor, Tensor)", tags=_TAGS
)
# It returns the gradients that were asked for.
_library.define(
    "attention_backward(Tensor q, Tensor k, Tensor v, Tensor out, Tensor lse, Tensor grad_out, "
    f"Tensor? grad_lse, bool bias_gradient, bool sinks_gradient, {_OPTIONS}) -> Tensor[]",
    tags=_TAGS,
)
attention = torch.ops.treadle.attention.default
attention_backward = torch.ops.treadle.attention_backward.default


def _rows_like(model: Tensor, columns: int, dtype: torch.dtype) -> Tensor:
    """Return a dense tensor whose outer dims lie in memory as the model's do."""
    *outer, last = range(model.dim())
    strides = model.stride()
    if all(stride > 0 for stride in strides):
        outer.sort(key=lambda dim: -strides[dim])
    shape = (*model.shape[:-1], columns)
    return torch.empty_permuted(shape, (*outer, last), dtype=dtype, device=model.device)


def _result_type(q: Tensor, options: Options) -> torch.dtype:
    usual = torch.bfloat16 if q.dtype in FLOAT8 else q.dtype
    # The extension refuses a name that is not that of a type.
    named = getattr(torch, options.out_dtype or "", None)
    return named if isinstance(named, torch.dtype) else usual


def _are_pools(options: Options) -> tuple[bool, bool]:
    """Tell whether k is paged, and whether v is."""
    paged = options.page_table is not None
    return paged, paged or options.v_page_table is not None


def _check_ranks(q: Tensor, k: Tensor, v: Tensor, options: Options) -> None:
    kv_offsets = [None if paged else options.kv_offsets for paged in _are_pools(options)]
    offsets = (options.q_offsets, *kv_offsets)
    for name, tensor, its_offsets in zip("qkv", (q, k, v), offsets, strict=True):
        if tensor.dim() != (4 if its_offsets is None else 3):
            raise InvalidArgumentError(
                f"{name} has shape {tuple(tensor.shape)}, but must have 4 dims without offsets, "
                "and the 3 dims (tokens, heads, size) with them"
            )


# The fake kernels also allocate for the real ones, so traced and real strides cannot disagree.
def _empty_results(q: Tensor, k: Tensor, v: Tensor, *values: Any) -> tuple[Tensor, Tensor]:
    options = Options(*values)
    _check_ranks(q, k, v, options)
    if options.out_amax is not None:
        raise UnsupportedError(
            "out_amax is given, but a traced call cannot write to it; take out.abs().amax() instead"
        )
    *batch, heads, rows, _ = q.shape
    if q.dim() == 3 or options.layout == "bshd":
        heads, rows = rows, heads
    lse_type = torch.float64 if q.dtype == torch.float64 else torch.float32
    out = _rows_like(q, v.shape[-1], _result_type(q, options))
    return out, q.new_empty((*batch, heads, rows), dtype=lse_type)


def _empty_gradients(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> list[Tensor]:
    out, _lse, _grad_out, _grad_lse, bias_gradient, sinks_gradient, *values = rest
    options = Options(*values)
    _check_ranks(q, k, v, options)
    dtype = out.dtype if q.dtype in FLOAT8 else q.dtype
    gradients = [_rows_like(tensor, tensor.shape[-1], dtype) for tensor in (q, k, v)]
    for name, wanted in (("bias", bias_gradient), ("sinks", sinks_gradient)):
        tensor = getattr(options, name)
        if wanted and tensor is None:
            raise InvalidArgumentError(f"{name} is None, but its gradient is asked for")
        if wanted:
            gradients.append(tensor.new_empty(tensor.shape))
    return gradients


def _with_gaps(gradients: list[Tensor], bias: bool, sinks: bool) -> tuple[Tensor | None, ...]:
    return (*gradients[:3], gradients[3] if bias else None, gradients[-1] if sinks else None)


def _run_forward(q: Tensor, k: Tensor, v: Tensor, *options: Any) -> Any:
    return _core.attention(q, k, v, options, True, *_empty_results(q, k, v, *options), None)


def _run_backward(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> list[Tensor]:
    results, wanted, options = rest[:4], rest[4:6], rest[6:]
    gradients = _empty_gradients(q, k, v, *rest)
    buffers = _with_gaps(gradients, *wanted)
    _core.attention_backward(q, k, v, options, *results, *wanted, *buffers, None)
    return gradients


def refuse_given_results(names: Sequence[str], given: Sequence[Tensor | None]) -> None:
    """Check a call that autograd records."""
    for name, tensor in zip(names, given, strict=True):
        if tensor is not None:
            raise InvalidArgumentError(
                f"{name} is given while an input requires grad, but autograd cannot follow a "
                "write to it; leave it out, or use torch.no_grad()"
            )


def deliver(name: str, result: Tensor | None, given: Tensor | None) -> Tensor | None:
    """Return an operator's result, copied to the caller's tensor if there is one."""
    if given is None or result is None:
        return result
    if given.shape != result.shape or given.dtype != result.dtype:
        raise InvalidArgumentError(
            f"{name} is {given.dtype} with shape {tuple(given.shape)}, but must be {result.dtype} "
            f"with shape {tuple(result.shape)}"
        )
    return given.copy_(result)


def backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    options: tuple[Any, ...],
    out: Tensor,
    lse: Tensor,
    grad_out: Tensor,
    grad_lse: Tensor | None,
    bias_gradient: bool,
    sinks_gradient: bool,
    buffers: Sequence[Tensor | None] = NO_BUFFERS,
) -> Sequence[Tensor | None]:
    """Return the five gradients, by way of the operator only if PyTorch has to see it."""
    results = (out, lse, grad_out, grad_lse)
    wanted = (bias_gradient or buffers[3] is not None, sinks_gradient or buffers[4] is not None)
    tensors = (q, k, v, *results, *options[:ARRAY_COUNT], *options[SCORE_ARRAYS])
    if is_differentiated(torch, tensors):
        refuse_given_results(_GRADIENT_NAMES, buffers)
    elif not is_intercepted(torch, tensors):
        return _core.attention_backward(q, k, v, options, *results, *wanted, *buffers, None)
    gradients = _with_gaps(attention_backward(q, k, v, *results, *wanted, *options), *wanted)
    return [deliver(*each) for each in zip(_GRADIENT_NAMES, gradients, buffers, strict=True)]


def save(ctx: Any, inputs: Sequence[Any], output: tuple[Tensor, Tensor]) -> None:
    """Keep what `differentiate` needs of the forward operator's inputs and results."""
    ctx.save_for_backward(*output, *inputs[: 3 + ARRAY_COUNT], *inputs[3 + SCORE_ARRAYS])
    ctx.scalars = inputs[3 + ARRAY_COUNT : 3 + SCORE_ARRAYS], inputs[4 + SCORE_ARRAYS :]
    ctx.set_materialize_grads(False)


def differentiate(
    ctx: Any,
    grad_out: Tensor | None,
    grad_lse: Tensor | None,
    buffers: Sequence[Tensor | None] = NO_BUFFERS,
) -> tuple[Tensor | None, ...]:
    """Return a gradient for each input of a function whose fourth and later ones are `Options`."""
    out, lse, q, k, v, *arrays = ctx.saved_tensors
    if grad_out is None:
        grad_out = torch.zeros_like(out)
    score_arrays = arrays[ARRAY_COUNT:]
    options = (*arrays[:ARRAY_COUNT], *ctx.scalars[0], score_arrays, *ctx.scalars[1])
    bias_gradient, sinks_gradient, slopes_gradient = ctx.needs_input_grad[3:6]
    if slopes_gradient:
        raise UnsupportedError(SLOPES_HAVE_NO_GRADIENT)
    if any(array.requires_grad for array in score_arrays):
        raise UnsupportedError(SCORE_ARRAYS_HAVE_NO_GRADIENT)
    gradients = backward(
        q, k, v, options, out, lse, grad_out, grad_lse, bias_gradient, sinks_gradient, buffers
    )
    return with_no_others(ctx, gradients)


def with_no_others(ctx: Any, gradients: Sequence[Any]) -> tuple[Any, ...]:
    """Return the gradients of the first inputs, then None for each other, or a list for a list."""
    others: list[Any] = [None] * (len(ctx.needs_input_grad) - len(gradients))
    if isinstance(arrays := ctx.needs_input_grad[3 + SCORE_ARRAYS], list):
        others[3 + SCORE_ARRAYS - len(gradients)] = [None] * len(arrays)
    return *gradients, *others


def _refuse_second_derivative(ctx: Any, *gradients: Any) -> None:
    raise UnsupportedError(
        "Treadle's attention has no second derivative; for double backward use PyTorch's "
        "scaled_dot_product_attention under sdpa_kernel(SDPBackend.MATH)"
    )


def autocast(tensor: Any) -> Any:
    """Return q, k or v in autocast's type. Bias, sinks and slopes are read in their own."""
    if not isinstance(tensor, Tensor) or tensor.dtype == torch.float64 or tensor.dtype in FLOAT8:
        return tensor
    device = "cuda" if tensor.is_cuda else "cpu"
    if tensor.is_floating_point() and torch.is_autocast_enabled(device):
        return tensor.to(torch.get_autocast_dtype(device))
    return tensor


def autocast_all(q: Any, k: Any, v: Any, options: Options) -> tuple[Any, Any, Any, Options]:
    """Cast q, k, v and qv to autocast's type, except that a pool of pages is never copied."""
    k_is_pool, v_is_pool = _are_pools(options)
    if options.qv is not None:
        options = options._replace(qv=autocast(options.qv))
    return autocast(q), k if k_is_pool else autocast(k), v if v_is_pool else autocast(v), options


def _run_under_autocast(q: Tensor, k: Tensor, v: Tensor, *options: Any) -> Any:
    q, k, v, options = autocast_all(q, k, v, Options(*options))
    with torch.autocast(q.device.type, enabled=False):
        return attention(q, k, v, *options)


for _operator, _kernel, _fake in (
    (attention, _run_forward, _empty_results),
    (attention_backward, _run_backward, _empty_gradients),
):
    torch.library.register_kernel(_operator, None, _kernel, lib=_library)
    torch.library.register_fake(_operator, _fake, lib=_library)
torch.library.register_autograd(attention, differentiate, setup_context=save, lib=_library)
torch.library.register_autograd(attention_backward, _refuse_second_derivative, lib=_library)
# torch.library.register_autocast would fix the type, and cast the bias and sinks too.
for _key in ("AutocastCPU", "AutocastCUDA"):
    _library.impl(attention, _run_under_autocast, _key)
