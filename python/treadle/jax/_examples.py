"""Runs the examples of a `vmap` as one larger batch where that can be, and otherwise in turn."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from treadle.jax._call import BATCH, Call
from treadle.jax._primitive import primitive

# The kernels broadcast these along the batch.
_BROADCAST = ("bias", "mask", "weight")


def _run_one(call: Call, arrays: Sequence[jax.Array]) -> list[jax.Array]:
    types = call.result_types(arrays)
    # A command buffer should not have to record a call that launches nothing.
    if all(x.size == 0 for x in types):
        return [jnp.zeros_like(arrays[0], x.dtype, x.shape) for x in types]
    return list(primitive.bind(*arrays, call=call))


def run_examples(call: Call, *arrays: jax.Array) -> tuple[jax.Array, ...]:
    """Run a call on one device."""
    depth, single = call.depth, replace(call, depth=0)
    types = call.result_types(arrays)
    mapped_shape = types[0].shape[:depth]
    count = math.prod(mapped_shape)
    named = dict(zip(call.inputs, arrays, strict=True))
    mapped = [name for name, x in named.items() if math.prod(x.shape[:depth]) != 1]

    def has_batch(name: str) -> bool:
        return single.letters_of(name, 1) == BATCH

    def listed(name: str) -> jax.Array:
        own = named[name].shape[depth:]
        return jnp.broadcast_to(named[name], (*mapped_shape, *own)).reshape(count, *own)

    def run_with(changed: dict[str, Any]) -> list[jax.Array]:
        shared = {k: x.reshape(x.shape[depth:]) for k, x in named.items() if k not in changed}
        return _run_one(single, [(shared | changed)[name] for name in named])

    # A gradient is of one example, even if they all share the input.
    apart = [
        name
        for name in named
        if name in mapped
        or f"grad_{name}" in call.results
        or (has_batch(name) and (name not in _BROADCAST or named[name].shape[depth] != 1))
    ]
    batch = arrays[0].shape[depth]
    if not mapped:
        results = run_with({})
    elif all(has_batch(name) and named[name].shape[depth] == batch for name in apart):
        results = run_with({name: jax.lax.collapse(listed(name), 0, 2) for name in apart})
    else:
        results = jax.lax.map(run_with, {name: listed(name) for name in mapped})
    return tuple(x.reshape(like.shape) for x, like in zip(results, types, strict=True))
