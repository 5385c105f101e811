"""Runs a function on DTensors over a mesh of two dims, and joins the shards."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode

from harness import device
from harness.distributed import DTYPE, ON_GPU, normal


@dataclass
class Case:
    """With an input `grad` the function has one result, whose gradient that is. Otherwise a list.

    If `placed` says where the first result lies, neither pass may make a transfer.
    """

    function: Callable[..., Any]
    placed: str | None
    inputs: dict[str, tuple[Any, ...]]
    dtype: torch.dtype

    def tensors(self):
        given = {name: x[0] for name, x in self.inputs.items()}
        shapes = {name: x for name, x in given.items() if isinstance(x, tuple)}
        drawn = normal(0, self.dtype, **shapes)
        return {name: drawn[name] if name in drawn else x.clone() for name, x in given.items()}


def case(function, placed, dtype=DTYPE, **inputs):
    """Each input is a tensor or the shape of a random one, and then the dims that the mesh cuts."""
    return Case(function, placed, inputs, dtype)


def integers(values, *dims):
    return (torch.as_tensor(values, dtype=torch.int32), *dims)


@cache
def mesh_of(shape):
    """On a rank: a mesh of the first ranks, or by default of all, in pairs."""
    shape = shape or (dist.get_world_size() // 2, 2)
    return DeviceMesh(device.MEMORY.type, torch.arange(math.prod(shape)).view(shape))


def distributed(one, shape=None):
    """On a rank: the inputs of a case."""
    mesh, found = mesh_of(shape), {}
    for name, x in one.tensors().items():
        dims = one.inputs[name][1:] or [None] * mesh.ndim
        placements = [Replicate() if dim is None else Shard(dim) for dim in dims]
        found[name] = distribute_tensor(x, mesh, placements, src_data_rank=None)
    return found


def plain(x):
    """Types of up to 8 bits become bytes, which can be joined and compared."""
    return (x.view(torch.uint8) if x.itemsize == 1 else x).detach().cpu()


def on_a_rank(one, shape=None):
    """Returns each result's and gradient's shard and placements, and the number of transfers."""
    if mesh_of(shape).get_coordinate() is None:
        return None
    inputs = distributed(one, shape)
    grad = inputs.pop("grad", None)
    with CommDebugMode() if one.placed else nullcontext() as transfers:
        if grad is None:
            found = dict(enumerate(one.function(**inputs)))
        else:
            leaves = {
                name: x.requires_grad_() for name, x in inputs.items() if x.is_floating_point()
            }
            found = {"out": one.function(**inputs)}
            gradients = torch.autograd.grad(found["out"], list(leaves.values()), grad)
            found |= zip(leaves, gradients, strict=True)
    shards = {
        name: (plain(x.to_local()).clone(), x.placements, x.shape, x.device_mesh.shape)
        for name, x in found.items()
    }
    return shards, transfers and transfers.get_total_counts()


def _join(shards, placements, sizes):
    if not placements:
        return shards[0]
    step = math.prod(sizes[1:])
    starts = range(0, len(shards), step)
    parts = [_join(shards[i : i + step], placements[1:], sizes[1:]) for i in starts]
    if isinstance(placements[0], Shard):
        return torch.cat(parts, placements[0].dim)
    if isinstance(placements[0], Partial):
        reduce = {"sum": torch.sum, "avg": torch.mean}[placements[0].reduce_op]
        return reduce(torch.stack(parts), 0)
    # A GPU sums some gradients in any order.
    assert ON_GPU or all(torch.equal(x, parts[0]) for x in parts), "replicas differ"
    return parts[0]


def joined(ranks, placed):
    """Returns the whole results, after checking where the first lay and that none was sent."""
    shards, transfers = zip(*filter(None, ranks), strict=True)
    found = {}
    for name, (_, placements, shape, sizes) in shards[0].items():
        found[name] = _join([rank[name][0] for rank in shards], placements, sizes)
        assert found[name].shape == shape, name
    if placed is not None:
        first = next(iter(shards[0].values()))[1]
        assert "".join(map(str, first)).replace("(sum)", "") == placed
        assert not any(transfers)
    return found


def assert_results_as_one_process(found, one):
    """For a case without gradients. Integers and bytes are exact."""
    inputs = {name: x.to(device.MEMORY) for name, x in one.tensors().items()}
    for (name, ours), theirs in zip(found.items(), one.function(**inputs), strict=True):
        wanted, bound = plain(theirs), 0.0
        if wanted.is_floating_point() and wanted.numel():
            eps = torch.finfo(wanted.dtype).eps
            bound = wanted.nan_to_num(0, 0, 0).abs().max().item() * eps * (2 if eps > 1e-4 else 64)
        torch.testing.assert_close(
            ours, wanted, rtol=0, atol=bound, msg=lambda x, n=name: f"{n}: {x}"
        )
