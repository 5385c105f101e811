"""Shares a call among devices, along the dims that have letters. Other dims are gathered."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.experimental.xla_metadata import set_xla_metadata
from jax.interpreters import mlir
from jax.sharding import NamedSharding

import treadle
from treadle.jax._call import WHOLE, Call
from treadle.jax._examples import run_examples
from treadle.jax._primitive import abstract_like, new_primitive

Axes = tuple[Any, ...]
Arrays = tuple[jax.Array, ...]


def _axes_of(entry: Any) -> Axes:
    return () if entry is None else entry if isinstance(entry, tuple) else (entry,)


class _Dims:
    """The letters of a call's inputs and then of its results. A dim of size 1 is never split."""

    def __init__(self, call: Call, arrays: Sequence[Any]) -> None:
        self.count = len(arrays)
        self.shapes = [x.shape for x in (*arrays, *call.result_types(arrays))]
        self.letters = [
            [WHOLE if n == 1 else x for x, n in zip(call.letters_of(name, len(s)), s, strict=True)]
            for name, s in zip(call.inputs + call.results, self.shapes, strict=True)
        ]
        # With grouped heads, the dims of one letter differ in size.
        self.most_parts: dict[str, int] = {}
        for letters, shape in zip(self.letters, self.shapes, strict=True):
            for letter, size in zip(letters, shape, strict=True):
                if letter != WHOLE:
                    self.most_parts[letter] = math.gcd(self.most_parts.get(letter, 0), size)

    def specs(self, mesh: Any, given: Sequence[Any]) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        """Split each letter as the first input does that splits it evenly."""
        chosen: dict[str, Axes] = {}
        for letters, spec in zip(self.letters, given, strict=False):
            for letter, entry in zip(letters, spec, strict=False):
                axes = _axes_of(entry)
                is_free = letter not in chosen and not set(axes) & set(sum(chosen.values(), ()))
                parts = math.prod(mesh.shape[x] for x in axes)
                if axes and is_free and letter != WHOLE and self.most_parts[letter] % parts == 0:
                    chosen[letter] = axes
        specs = tuple(jax.P(*map(chosen.get, letters)) for letters in self.letters)
        return specs[: self.count], specs[self.count :]

    def rule(self) -> tuple[str, dict[str, int]]:
        """Return the rule by which Shardy carries shardings across the call."""
        sizes: dict[str, int] = {}
        texts = []
        for i, (letters, shape) in enumerate(zip(self.letters, self.shapes, strict=True)):
            factors = []
            for axis, (letter, size) in enumerate(zip(letters, shape, strict=True)):
                own, parts = f"x{i}_{axis}", self.most_parts.get(letter, 1)
                if parts <= 1 or size == 0:
                    factors.append(own)
                elif size == parts:
                    factors.append(letter)
                else:
                    factors.append(f"({letter} {own})")
                    sizes |= {letter: parts, own: size // parts}
            texts.append(" ".join(factors))
        alone = {factor for text in texts for factor in text.split()}
        rule = f"{', '.join(texts[: self.count])} -> {', '.join(texts[self.count :])}"
        return rule, {name: size for name, size in sizes.items() if name not in alone}


def _share(call: Call, mesh: Any, arrays: Sequence[Any]) -> tuple[Callable[..., Arrays], Any, Any]:
    """Return what each device runs, and how the inputs and the results are split."""
    input_specs, result_specs = _Dims(call, arrays).specs(mesh, [x.sharding.spec for x in arrays])
    used = {x for spec in input_specs for entry in spec for x in _axes_of(entry)}

    def run(*shares: jax.Array) -> Arrays:
        results = []
        for result, spec in zip(run_examples(call, *shares), result_specs, strict=True):
            # The gradient of an input that devices share is the sum of theirs.
            shared = used.difference(*map(_axes_of, spec))
            results.append(jax.lax.psum(result, tuple(x for x in mesh.axis_names if x in shared)))
        return tuple(results)

    return run, input_specs, result_specs


def _partition(call: Call, mesh: Any, arrays: Sequence[Any], _results: Any) -> tuple[Any, ...]:
    run, *specs = _share(call, mesh, arrays)
    inputs, results = jax.tree.map(functools.partial(NamedSharding, mesh), specs)
    return mesh, run, results, inputs


def _run_on_auto_axes(call: Call, *arrays: jax.Array) -> Arrays:
    partitioned = custom_partitioning(lambda *given: run_examples(call, *given))
    rule, sizes = _Dims(call, arrays).rule()
    partitioned.def_partition(functools.partial(_partition, call), sharding_rule=rule, **sizes)
    # The shares are lowered only after JAX has made its cache's key, which must tell calls apart.
    with set_xla_metadata(treadle=f"{treadle.__version__} {call.request(arrays)}"):
        return tuple(partitioned(*arrays))


def _explicit_mesh(types: Sequence[Any]) -> Any:
    return next((x.sharding.mesh for x in types if x.sharding.mesh.explicit_axes), None)


def _explicit_results(*types: Any, call: Call) -> list[Any]:
    mesh = _explicit_mesh(types)
    pairs = zip(call.result_types(types), _share(call, mesh, types)[2], strict=True)
    return [abstract_like(types[0], x, NamedSharding(mesh, spec)) for x, spec in pairs]


def _run_on_explicit_axes(*arrays: jax.Array, call: Call) -> Arrays:
    types = [jax.typeof(x) for x in arrays]
    mesh = _explicit_mesh(types)
    run, input_specs, result_specs = _share(call, mesh, types)
    placed = jax.sharding.reshard(arrays, tuple(NamedSharding(mesh, x) for x in input_specs))
    specs = {"in_specs": input_specs, "out_specs": result_specs}
    axes = set(mesh.explicit_axes)
    return tuple(jax.shard_map(run, mesh=mesh, axis_names=axes, check_vma=False, **specs)(*placed))


# Inside a `vmap`, `shard_map` cannot split the mapped dim. So it waits for the lowering.
_explicit = new_primitive("treadle_sharded", _explicit_results)
mlir.register_lowering(_explicit, mlir.lower_fun(_run_on_explicit_axes))


def run_sharded(call: Call, *arrays: jax.Array) -> Arrays:
    """Run a call on however many devices hold its arrays."""
    types = [jax.typeof(x) for x in arrays]
    if _explicit_mesh(types) is not None:
        return tuple(_explicit.bind(*arrays, call=call))
    if any(x.sharding.mesh.manual_axes for x in types):
        return run_examples(call, *arrays)
    return _run_on_auto_axes(call, *arrays)


def sharded_as(array: jax.Array, sharding: Any) -> jax.Array:
    """Give an array's type this sharding, if types have one."""
    return jax.sharding.reshard(array, sharding) if sharding.mesh.explicit_axes else array


def _varying_axes(array: jax.Array) -> frozenset[Any]:
    kind = jax.typeof(array)
    return frozenset(kind.manual_axis_type.varying if hasattr(kind, "mat") else kind.vma)


def varying_alike(arrays: Sequence[jax.Array]) -> list[jax.Array]:
    """Under `shard_map`, this is what makes JAX sum the gradients of a replicated input."""
    axes = frozenset().union(*map(_varying_axes, arrays))
    lacking = [tuple(sorted(axes - _varying_axes(x), key=str)) for x in arrays]
    return [
        jax.lax.pcast(x, names, to="varying") if names else x
        for x, names in zip(arrays, lacking, strict=True)
    ]
