"""Makes an operation follow `jit`, `grad`, `vmap` and sharding."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.custom_batching import custom_vmap
from jax.custom_derivatives import SymbolicZero
from jax.interpreters import ad

from treadle._errors import UnsupportedError
from treadle.jax._call import Call
from treadle.jax._sharding import Arrays, run_sharded, sharded_as, varying_alike


@dataclass(frozen=True)
class Backward:
    """What an operation's backward pass reads, besides the inputs and the cotangents.

    Attributes:
        saved: Results of the forward pass.
        summed: Inputs that matter only through their sum, which is the result `total`.
    """

    saved: tuple[str, ...] = ()
    summed: tuple[str, ...] = ()

    def source(self, name: str) -> str:
        return "total" if name in self.summed else name


def _run_mapped(call: Call, *arrays: jax.Array) -> Arrays:
    def rule(_size: int, is_mapped: Sequence[bool], *given: jax.Array) -> tuple[Arrays, Any]:
        deeper = [x if mapped else x[None] for x, mapped in zip(given, is_mapped, strict=True)]
        results = _run_mapped(replace(call, depth=call.depth + 1), *deeper)
        return results, (True,) * len(results)

    run = custom_vmap(lambda *given: run_sharded(call, *given))
    run.def_vmap(rule)
    return tuple(run(*arrays))


def _refuse_second_derivative(call: Call, *_: Any) -> Any:
    raise UnsupportedError(
        f"Treadle's {call.operation.removesuffix('_backward')} has no second derivative"
    )


_run_pass = jax.custom_jvp(_run_mapped, nondiff_argnums=(0,))
_run_pass.defjvp(_refuse_second_derivative)


def _run_named(
    call: Call, arrays: Mapping[str, jax.Array], results: Sequence[str]
) -> dict[str, Any]:
    call = replace(call, inputs=tuple(arrays), results=tuple(dict.fromkeys(results)))
    return dict(zip(call.results, _run_pass(call, *arrays.values()), strict=True))


@functools.partial(
    jax.tree_util.register_dataclass, data_fields=["arrays"], meta_fields=["names", "wanted"]
)
@dataclass
class _Saved:
    arrays: Arrays
    names: tuple[str, ...]
    # The type of each input's gradient, or None if nothing needs it.
    wanted: tuple[Any, ...]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _differentiable(call: Call, _backward: Backward, *arrays: jax.Array) -> Arrays:
    return tuple(_run_pass(call, *arrays))


def _forward(call: Call, backward: Backward, *primals: Any) -> tuple[Arrays, _Saved]:
    inputs = {name: x.value for name, x in zip(call.inputs, primals, strict=True)}
    results = _run_named(call, inputs, call.results + backward.saved)
    saved = {x: checkpoint_name(results[x], f"treadle_{call.operation}") for x in backward.saved}
    results |= saved
    kept = {backward.source(name): x for name, x in inputs.items()} | saved
    wanted = tuple(
        jax.typeof(x.value) if x.perturbed and jnp.issubdtype(x.value.dtype, jnp.floating) else None
        for x in primals
    )
    outputs = tuple(results[x] for x in call.results)
    return outputs, _Saved(tuple(kept.values()), tuple(kept), wanted)


def _backward(call: Call, backward: Backward, saved: _Saved, cotangents: Any) -> tuple[Any, ...]:
    arrays = dict(zip(saved.names, saved.arrays, strict=True))
    for name, cotangent in zip(call.results, cotangents, strict=True):
        if not isinstance(cotangent, SymbolicZero):
            arrays[f"{name}_cotangent"] = cotangent
        elif name == "out":
            arrays["out_cotangent"] = ad.zeros_like_aval(cotangent.aval)
    sources = [f"grad_{backward.source(name)}" for name in call.inputs]
    pairs = list(zip(sources, saved.wanted, strict=True))
    wanted = [name for name, like in pairs if like is not None]
    reverse = replace(call, operation=f"{call.operation}_backward")
    gradients = _run_named(reverse, arrays, wanted) if wanted else {}
    return tuple(
        None if like is None else sharded_as(gradients[name].astype(like.dtype), like.sharding)
        for name, like in pairs
    )


_differentiable.defvjp(_forward, _backward, symbolic_zeros=True)


@functools.partial(jax.jit, static_argnums=(0, 1))
def apply(call: Call, backward: Backward, *arrays: jax.Array) -> Arrays:
    """Return the results of a forward pass. Outside `jit`, this compiles once for each call."""
    results = _differentiable(call, backward, *varying_alike(arrays))
    # A result like the first input has its sharding too, as a loop's carry must.
    first = jax.typeof(arrays[0])
    return tuple(sharded_as(x, first.sharding) if x.shape == first.shape else x for x in results)
