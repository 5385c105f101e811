"""What the code around the operators must do for a DTensor. It leaves other arrays as they are."""

import contextlib
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any


def is_dtensor(array: Any) -> bool:
    """Tell it without the import, which is slow."""
    return hasattr(array, "device_mesh")


def _api() -> Any:
    return sys.modules["torch.distributed.tensor"]


def whole(array: Any) -> Any:
    """Return all of an array as a plain tensor, for small ones such as offsets."""
    return array.full_tensor() if is_dtensor(array) else array


def beside(model: Any, array: Any) -> Any:
    """Return a plain tensor that is the same on all ranks as one that can meet the model."""
    if not is_dtensor(model) or array is None or is_dtensor(array):
        return array
    return _api().DTensor.from_local(array, model.device_mesh)


def plain_as_replicated(model: Any) -> AbstractContextManager[Any]:
    """Let plain tensors meet the model as `beside` does. It does not hold for a backward pass."""
    if not is_dtensor(model):
        return contextlib.nullcontext()
    # PyTorch's own context ends by switching it off, even within another.
    dispatcher = model._op_dispatcher
    stack = contextlib.ExitStack()
    name = "_allow_implicit_replication"
    stack.callback(setattr, dispatcher, name, getattr(dispatcher, name))
    setattr(dispatcher, name, True)
    return stack


def draw_rng_state(model: Any) -> Any:
    """Return a seed and an offset. They follow seeding, checkpointing and replays of a graph."""
    state = sys.modules["torch"].randint(2**62, (2,), device=model.device)
    if not is_dtensor(model):
        return state
    # The ranks' generators may differ, but replicas must drop the same.
    mesh, api = model.device_mesh, _api()
    drawn = api.DTensor.from_local(state, mesh, [api.Partial("max")] * mesh.ndim)
    return drawn.redistribute(mesh, [api.Replicate()] * mesh.ndim)


def mark_written(*arrays: Any) -> None:
    """Tell autograd of an update in place, of which the extension tells only the local tensor."""
    torch = sys.modules["torch"]
    for array in arrays:
        if is_dtensor(array) and not torch.compiler.is_compiling():
            torch.autograd.graph.increment_version(array)


def on_shards(function: Callable[..., Any], equation: str, *tensors: Any) -> Any:
    """Run a differentiable function of plain tensors, where PyTorch's rules would gather or fail.

    In an equation such as "ab.,b.->a.", the function is independent along each letter, and sums
    over one that the result lacks. A dot is a dim that it needs whole.
    """
    if not is_dtensor(tensors[0]):
        return function(*tensors)
    mesh, api, torch = tensors[0].device_mesh, _api(), sys.modules["torch"]
    sources, result = equation.split("->")
    inputs = [(x, beside(tensors[0], y)) for x, y in zip(sources.split(","), tensors, strict=True)]
    cuts = [_cut_along(axis, inputs) for axis in range(mesh.ndim)]

    def placed(letters: str, otherwise: Any) -> list[Any]:
        return [
            api.Replicate()
            if x is None
            else api.Shard(letters.index(x))
            if x in letters
            else otherwise
            for x in cuts
        ]

    local = function(
        *(
            x.redistribute(mesh, placed(letters, api.Replicate())).to_local(
                grad_placements=placed(letters, api.Partial())
            )
            for letters, x in inputs
        )
    ).contiguous()
    sizes = {letter: n for letters, x in inputs for letter, n in zip(letters, x.shape, strict=True)}
    shape = torch.Size(
        n if x == "." else sizes[x] for x, n in zip(result, local.shape, strict=True)
    )
    strides = torch.empty(shape, device="meta").stride()
    return api.DTensor.from_local(
        local, mesh, placed(result, api.Partial()), shape=shape, stride=strides
    )


def _cut_along(axis: int, inputs: Sequence[tuple[str, Any]]) -> str | None:
    """Return the first letter that this dim of the mesh cuts."""
    for letters, x in inputs:
        placement = x.placements[axis]
        if type(placement) is _api().Shard and letters[placement.dim] != ".":
            return str(letters[placement.dim])
    return None


def row_letters(tensor: Any) -> str:
    """Return the letters of a tensor whose last dim is needed whole."""
    return "abcdefghij"[: tensor.ndim - 1] + "."
