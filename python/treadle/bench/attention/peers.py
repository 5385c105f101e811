"""Each peer's way to compute what `treadle.attention(**inputs)` does."""

import contextlib
import functools
import importlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import treadle
from treadle.bench.attention.work import Inputs
from treadle.bench.contest import OUTPUT, Entries, Outputs, RefusedError, not_a_peer
from treadle.bench.results import TREADLE
from treadle.bench.timing import Call

GRADIENTS = ("dQ", "dK", "dV")
_EVERY_PEER_TAKES = {"q", "k", "v", "causal", "scale"}
_PACKING = ("q_offsets", "kv_offsets")
MODULES = {
    "fa3": "flash_attn_interface",
    "flash_attn": "flash_attn.flash_attn_interface",
    "varlen": "torch.nn.attention.varlen",
    "flex": "torch.nn.attention.flex_attention",
}


def serve_only(inputs: Inputs, *options: str) -> None:
    if lacking := inputs.keys() - _EVERY_PEER_TAKES - set(options):
        raise RefusedError(f"does not take {', '.join(sorted(lacking))}")


def _longest(offsets: torch.Tensor) -> int:
    return int(offsets.diff().max())


def sdpa(backend: SDPBackend | None, inputs: Inputs) -> Call:
    """PyTorch's scaled_dot_product_attention, held to one backend unless that is None."""
    serve_only(inputs, "bias", "dropout")
    options = {
        "attn_mask": inputs.get("bias"),
        "dropout_p": inputs.get("dropout", 0.0),
        "is_causal": inputs["causal"],
        "scale": inputs.get("scale"),
        "enable_gqa": inputs["q"].shape[2] != inputs["k"].shape[2],
    }

    def call() -> torch.Tensor:
        q, k, v = (inputs[name].transpose(1, 2) for name in "qkv")
        with contextlib.nullcontext() if backend is None else sdpa_kernel(backend):
            out = torch.nn.functional.scaled_dot_product_attention(q, k, v, **options)
        return out.transpose(1, 2)

    return call


def _flash_attention_2(inputs: Inputs) -> Call:
    """It takes only one head size, so a narrower V is padded: in a training step, on the clock."""
    v = inputs["v"]
    if (lacking := inputs["q"].shape[-1] - v.shape[-1]) <= 0:
        return sdpa(SDPBackend.FLASH_ATTENTION, inputs)

    def padded() -> Call:
        wider = torch.nn.functional.pad(v, (0, lacking))
        return sdpa(SDPBackend.FLASH_ATTENTION, inputs | {"v": wider})

    ahead = None if v.requires_grad else padded()
    return lambda: (ahead or padded())()[..., : v.shape[-1]]


def _flash_attention(peer: str, extra: Sequence[str], inputs: Inputs) -> Call:
    serve_only(inputs, "window", *_PACKING, "softcap", *extra)
    module = importlib.import_module(MODULES[peer])
    function, arguments = module.flash_attn_func, [inputs[name] for name in "qkv"]
    if (offsets := inputs.get("q_offsets")) is not None:
        function = module.flash_attn_varlen_func
        arguments += [offsets, offsets, _longest(offsets), _longest(offsets)]
    options = {name: inputs[name] for name in ("causal", "softcap", *extra) if name in inputs}
    options |= {"softmax_scale": inputs.get("scale"), "window_size": inputs.get("window", (-1, -1))}

    def call() -> Any:
        out = function(*arguments, **options)
        # Older releases of version 3 always return the LSE too.
        return out[0] if isinstance(out, tuple) else out

    return call


def _varlen(inputs: Inputs) -> Call:
    serve_only(inputs, "window", *_PACKING)
    varlen_attn = importlib.import_module(MODULES["varlen"]).varlen_attn
    rows, offsets = inputs["q"].shape[:-2], inputs.get("q_offsets")
    if offsets is None:
        offsets = torch.arange(rows[0] + 1, dtype=torch.int32, device=inputs["q"].device) * rows[1]
    longest = _longest(offsets)
    window = inputs.get("window", (-1, 0) if inputs["causal"] else (-1, -1))
    options = {"scale": inputs.get("scale"), "window_size": window}

    def call() -> Any:
        q, k, v = (inputs[name].flatten(0, -3) for name in "qkv")
        out = varlen_attn(q, k, v, offsets, offsets, longest, longest, **options)
        return out.unflatten(0, rows)

    return call


def _flex(inputs: Inputs) -> Call:
    serve_only(inputs, "window", *_PACKING, "kv_lengths", "bias", "softcap", "alibi_slopes")
    flex = importlib.import_module(MODULES["flex"])
    offsets, lengths = inputs.get("q_offsets"), inputs.get("kv_lengths")
    causal, left = inputs["causal"], inputs.get("window", (None,))[0]
    softcap, bias, slopes = (inputs.get(name) for name in ("softcap", "bias", "alibi_slopes"))
    document = None if offsets is None else torch.repeat_interleave(offsets.diff())

    def views() -> list[torch.Tensor]:
        return [(inputs[x] if offsets is None else inputs[x][None]).transpose(1, 2) for x in "qkv"]

    def visible(batch: Any, head: Any, row: Any, key: Any) -> Any:
        seen = key <= row if causal else key >= 0
        if left is not None:
            seen = seen & (key >= row - left)
        if document is not None:
            seen = seen & (document[row] == document[key])
        return seen if lengths is None else seen & (key < lengths[batch])

    def modify(score: Any, batch: Any, head: Any, row: Any, key: Any) -> Any:
        if softcap is not None:
            score = softcap * torch.tanh(score / softcap)
        if bias is not None:
            score = score + bias[0, head, row, key]
        return score if slopes is None else score - slopes[head] * (row - key).abs()

    q, k, v = views()
    batch = None if lengths is None else len(q)
    mask = flex.create_block_mask(visible, batch, None, q.shape[2], k.shape[2], device=q.device)
    # Otherwise the compiler gives up after a few rows, and runs the slow eager version.
    torch.compiler.reset()
    compiled = torch.compile(flex.flex_attention, dynamic=False)
    options = {"block_mask": mask, "scale": inputs.get("scale"), "enable_gqa": True}
    shape = (*inputs["q"].shape[:-1], v.shape[-1])
    return lambda: compiled(*views(), modify, **options).transpose(1, 2).view(shape)


_PEERS: dict[str, Callable[[Inputs], Call]] = {
    "cudnn": functools.partial(sdpa, SDPBackend.CUDNN_ATTENTION),
    "fa2": _flash_attention_2,
    "fa3": functools.partial(_flash_attention, "fa3", []),
    "flash_attn": functools.partial(_flash_attention, "flash_attn", ["alibi_slopes"]),
    "varlen": _varlen,
    "flex": _flex,
    "torch": functools.partial(sdpa, None),
}


@functools.cache
def is_importable(peer: str) -> bool:
    try:
        importlib.import_module(MODULES.get(peer, "torch"))
    except (ImportError, OSError):
        return False
    return True


def _treadle(inputs: Inputs) -> Call:
    return functools.partial(treadle.attention, **inputs)


def pinned(engine: str, inputs: Inputs) -> Inputs:
    return inputs | {"engine": engine} if engine else inputs


def set_up(contender: Callable[[Inputs], Call], inputs: Inputs) -> Call:
    """Return the contender's call. With `grad_out` it is a training step, which returns `Outputs`.

    No autograd node outlives a step, so none is tied to another stream than the one that a CUDA
    graph captures. For that, a contender takes its views of Q, K and V inside its call.
    """
    if "grad_out" not in inputs:
        return contender(inputs)
    leaves = {name: inputs[name].detach().requires_grad_() for name in "qkv"}
    forward = contender({name: x for name, x in inputs.items() if name != "grad_out"} | leaves)

    def step() -> Outputs:
        with torch.enable_grad():
            out = forward()
        gradients = torch.autograd.grad(out, list(leaves.values()), inputs["grad_out"])
        return dict(zip((OUTPUT, *GRADIENTS), (out.detach(), *gradients), strict=True))

    return step


def entries(
    inputs: Inputs,
    named: Sequence[str] | None,
    usual: Sequence[str],
    ways: Mapping[str, Callable[[Inputs], Call]] = _PEERS,
    engine: str = "",
) -> Entries:
    """Return Treadle and the peers that the user named, or else the usual ones at hand."""
    peers = filter(is_importable, usual) if named is None else named
    return {
        TREADLE: functools.partial(set_up, _treadle, pinned(engine, inputs)),
        **{peer: functools.partial(set_up, ways.get(peer, not_a_peer), inputs) for peer in peers},
    }
