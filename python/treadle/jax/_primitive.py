"""The primitive for one device's share of a call, and its lowering to XLA's custom call."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.extend
import numpy as np
from jax.interpreters import mlir

import treadle
from treadle import _core
from treadle.jax._call import Call

_TARGET = "treadle"
_CPU = -1


def new_primitive(name: str, abstract_results: Callable[..., list[Any]]) -> Any:
    """Return a primitive that takes a call's arrays, and the call as its parameter."""
    made = jax.extend.core.Primitive(name)
    made.multiple_results = True
    made.def_abstract_eval(abstract_results)
    compiled = jax.jit(made.bind, static_argnames="call")

    def run_now(*arrays: jax.Array, call: Call) -> Any:
        with jax.disable_jit(False):
            return compiled(*arrays, call=call)

    made.def_impl(run_now)
    return made


def abstract_like(first: Any, result: jax.ShapeDtypeStruct, sharding: Any) -> Any:
    """Return a result's type, which varies over the manual axes that the first input's does."""
    return first.update(shape=result.shape, dtype=result.dtype, weak_type=False, sharding=sharding)


def _local_results(*types: Any, call: Call) -> list[Any]:
    whole = types[0].sharding.update(spec=jax.P())
    return [abstract_like(types[0], x, whole) for x in call.result_types(types)]


def _lower(on_gpu: bool, context: Any, *operands: Any, call: Call) -> Sequence[Any]:
    request = call.request(context.avals_in)
    # A process may own any of its machine's GPUs, and must not start CUDA on another.
    gpu = jax.local_devices(backend="cuda")[0].local_hardware_id if on_gpu else _CPU
    size = _core.xla_workspace_bytes(request, gpu)
    workspace = [jax.core.ShapedArray((size,), np.dtype(np.uint8))] if size else []
    rule = jax.ffi.ffi_lowering(_TARGET)
    with_workspace = context.replace(avals_out=[*context.avals_out, *workspace])
    # The release tells a reader of a stored program what wrote it.
    results = rule(with_workspace, *operands, request=request, release=treadle.__version__)
    return list(results)[: len(call.results)]


primitive = new_primitive(_TARGET, _local_results)
mlir.register_lowering(primitive, functools.partial(_lower, False), platform="cpu")
mlir.register_lowering(primitive, functools.partial(_lower, True), platform="cuda")

jax.ffi.register_ffi_target(_TARGET, _core.xla_handler(False), platform="cpu")
jax.ffi.register_ffi_target(
    _TARGET, dict.fromkeys(("initialize", "execute"), _core.xla_handler(True)), platform="CUDA"
)
