"""Treadle's functions on DTensors, against plain tensors in one process."""

import re
from contextlib import nullcontext
from functools import cache, partial

import pytest
import torch
import torch.distributed as dist
from torch import float32, float64
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode

import treadle
from harness import device
from harness.distributed import DTYPE, ON_GPU, assert_as_one_process, normal

pytestmark = [pytest.mark.devices("cpu", "cuda"), pytest.mark.timeout(300, method="thread")]

# These need no transfer in either pass.
IN_PLACE = ["attention", "norm"]
FUSED = {"normalize_qk": True, "decay_activation": "softplus", "beta_activation": "sigmoid"}


def dtensor_on_a_rank(name):
    """Returns the results, and where the output lay."""
    function, tensors, dims, _ = DTENSOR[name]()
    mesh = mesh_on(device.MEMORY.type)
    placed = {}
    for key, x in tensors.items():
        placements = [
            Replicate() if dim is None else Shard(dim) for dim in dims.get(key, [None] * 2)
        ]
        placed[key] = distribute_tensor(x, mesh, placements, src_data_rank=None)
    grad = placed.pop("grad")
    leaves = {key: x.requires_grad_() for key, x in placed.items() if x.is_floating_point()}
    with CommDebugMode() if name in IN_PLACE else nullcontext() as transfers:
        out = function(**placed)
        gradients = torch.autograd.grad(out, list(leaves.values()), grad)
    assert transfers is None or transfers.get_total_counts() == 0
    found = zip(("out", *leaves), (out, *gradients), strict=True)
    return {key: whole(x) for key, x in found}, "".join(map(str, out.placements))


@cache
def mesh_on(kind):
    return init_device_mesh(kind, (dist.get_world_size() // 2, 2))


def whole(x):
    """Gathers on the CPU: with Gloo, full_tensor on CUDA ends the process."""
    strides = torch.empty(x.shape, device="meta").stride()
    local, mesh = x.detach().to_local().cpu().contiguous(), mesh_on("cpu")
    return DTensor.from_local(
        local, mesh, x.placements, shape=x.shape, stride=strides
    ).full_tensor()


def sharded(function, placed, dtype=DTYPE, integers=None, **tensors):
    """Each tensor is its shape, and the dims that a mesh of 2 x 2 cuts."""
    shapes = {name: x[0] for name, x in tensors.items()}
    dims = {name: x[1:] for name, x in tensors.items() if x[1:]}
    return lambda: (function, normal(0, dtype, **shapes) | (integers or {}), dims, placed)


def merged(q, k, v):
    parts = [treadle.attention(q, k * x, v, return_lse=True, layout="bhsd") for x in (1, -1)]
    return treadle.merge_attention(*zip(*parts, strict=True), layout="bhsd")[0]


def rows_of(heads, *dims):
    return ((2, 6, heads, 8), *dims)


DTENSOR = {
    "attention": sharded(
        partial(treadle.attention, causal=True),
        "S(0)S(2)",
        q=rows_of(4, 0, 2), k=rows_of(2, 0, 2), v=rows_of(1, 0, None), grad=rows_of(4),
        bias=((4, 6, 6), None, 0), sinks=((4,), None, 0),
    ),
    # Two heads of keys cannot be cut in four, nor can tokens be cut at all.
    "attention that must move": sharded(
        treadle.attention, None,
        q=rows_of(4, 2, 2), k=rows_of(2, 2, 1), v=rows_of(2, 1, 2), grad=rows_of(4, 1, 1),
    ),
    "packed attention": sharded(
        treadle.attention, "RS(1)",
        integers=dict.fromkeys(("q_offsets", "kv_offsets"), torch.tensor([0, 2, 6])),
        **dict.fromkeys(("q", "k", "v", "grad"), ((6, 2, 8), None, 1)),
    ),
    "hstu": sharded(
        partial(treadle.hstu_attention, divisor=6.0), "S(0)S(2)",
        **dict.fromkeys(("q", "k", "v", "grad"), rows_of(2, 0, 2)),
    ),
    "merge": sharded(
        merged, "S(0)S(1)", **dict.fromkeys(("q", "k", "v", "grad"), rows_of(3, 0, 1))
    ),
    "norm": sharded(
        treadle.layer_norm, "S(0)S(1)",
        x=((2, 5, 8), 0, 1), weight=((2, 1, 8), 0, None), bias=((8,),), grad=((2, 5, 8),),
    ),
    "norm of cut rows": sharded(
        lambda **tensors: torch.mul(*treadle.rms_norm(**tensors)), None,
        x=((4, 8), 1, 1), residual=((4, 8), 0, None), weight=((8,), 0, None), grad=((4, 8),),
    ),
    "matmul by columns": sharded(
        partial(treadle.matmul, activation="gelu"), "S(0)S(2)",
        a=((2, 5, 8), 0, None), b=((8, 6), None, 1), bias=((6,), None, 0), grad=((2, 5, 6),),
    ),
    "matmul by depth": sharded(
        treadle.matmul, "S(0)P", a=((5, 8), 0, 1), b=((8, 6), None, 0), grad=((5, 6),)
    ),
    "interleaved mlp": sharded(
        partial(treadle.gated_mlp, interleaved=True), "S(0)P",
        x=((6, 8), 0, None), w1=((8, 12), None, 1), w2=((6, 8), None, 0), grad=((6, 8),),
    ),
    "mlp whose halves must meet": sharded(
        treadle.gated_mlp, None,
        x=((6, 8), 0, None), w1=((8, 12), None, 1), w2=((6, 8), None, 0), grad=((6, 8),),
    ),
    "grouped matmul": sharded(
        treadle.grouped_matmul, "RS(1)", integers={"offsets": torch.tensor([0, 2, 2, 7])},
        a=((7, 8),), b=((3, 8, 6), None, 2), bias=((3, 6), None, 1), grad=((7, 6),),
    ),
    "moe": sharded(
        partial(treadle.moe, top_k=2), "S(0)S(0)",
        x=((8, 3, 8), 0, 0), logits=((8, 3, 5), 0, 0), w1=((5, 8, 12),), w2=((5, 6, 8),),
        grad=((8, 3, 8),),
    ),
    "delta rule": sharded(
        partial(treadle.delta_rule, **FUSED), "S(0)S(2)", float32,
        q=rows_of(2, 0, 2), k=rows_of(2, 0, 2), v=rows_of(4, 0, 2), grad=rows_of(4),
        beta=((2, 6, 4), 0, 2), decay=((2, 6, 4), 0, 2), a_log=((4,), None, 0),
    ),
    "conv1d": sharded(
        treadle.causal_conv1d, "S(0)S(1)",
        x=((2, 5, 9), 0, 1), weight=((5, 3), None, 0), bias=((5,), None, 0), grad=((2, 5, 9),),
    ),
    "conv and pooling": sharded(
        lambda **tensors: treadle.max_pool(treadle.conv(**tensors, activation="relu"), 2),
        "S(0)S(0)",
        x=((4, 3, 6, 6), 0, 0), weight=((4, 3, 3, 3),), bias=((4,),), grad=((4, 4, 2, 2), 0, 0),
    ),
    "top-k": sharded(
        lambda scores: treadle.top_k(scores, 2)[0], "S(0)S(1)",
        scores=((2, 4, 7), 0, 1), grad=((2, 4, 2),),
    ),
    "sparse attention": sharded(
        treadle.sparse_attention, "S(0)S(1)",
        integers={"indices": torch.arange(12, dtype=torch.int32).view(4, 3) % 5},
        q=((4, 2, 8), 0, 1), kv=((5, 8),), sinks=((2,), None, 0), grad=((4, 2, 8),),
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", IN_PLACE if ON_GPU else DTENSOR)
def test_dtensors(pool, name):
    function, tensors, _, wanted = DTENSOR[name]()
    for found, placed in pool.run(dtensor_on_a_rank, name)[:: pool.size - 1]:
        assert_as_one_process(
            found, function, tensors, float32 if name == "delta rule" else float64
        )
        assert wanted in (None, re.sub(r"\(sum\)", "", placed))
