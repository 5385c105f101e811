"""Turns the sharding rules into DTensor's strategies.

The public `register_sharding` cannot describe a list of results, nor see a whole mesh at once, so
this uses the calls that it is made of.
"""

import functools
import importlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor._dtensor_spec import DTensorSpec
from torch.distributed.tensor._op_schema import OpSpec, OpStrategy, RuntimeSchemaInfo, TupleStrategy
from torch.distributed.tensor._ops.utils import generate_redistribute_costs

from treadle.distributed._sharding_rules import GRANULES, RULES, WHOLE, Like, Rule

_MODULES = (
    "causal_conv", "conv", "delta_rule", "gated_mlp", "hstu", "moe", "norm", "rowwise",
    "selection", "sparse_attention",
)  # fmt: skip

# The letter that each dim of the mesh cuts, if any.
Cuts = Sequence[str | None]


def register() -> None:
    """Define the operators, and give DTensor their rules."""
    for name in _MODULES:
        importlib.import_module(f"treadle.torch._{name}")
    propagator = DTensor._op_dispatcher.sharding_propagator
    for name, rule in RULES.items():
        # Every argument counts in the key under which DTensor keeps its choice.
        key = RuntimeSchemaInfo(static_argnum=0, needs_pytree=True)
        operator = getattr(torch.ops.treadle, name).default
        propagator.register_op_strategy(operator, functools.partial(_strategy, rule), key)
    # Its third argument is the result's shape, of which each rank must be given its own.
    propagator.op_to_shape_and_stride_idx[torch.ops.treadle.conv_gradient.default] = 2


def _tensors(argument: Any) -> Sequence[Any]:
    if isinstance(argument, TupleStrategy):
        return list(argument.children)
    return [argument] if isinstance(argument, OpStrategy) else []


def _letters(given: str, tensor: Any) -> str:
    """Match letters to the last dims. One of size 1 is broadcast, and so has none."""
    padded = given.rjust(tensor.ndim, ".")[-tensor.ndim :] if tensor.ndim else ""
    return "".join("." if n == 1 else x for x, n in zip(padded, tensor.shape, strict=True))


def _can_cut(letter: str, parts: int, inputs: Sequence[tuple[str, Any]]) -> bool:
    sizes = [x.shape[letters.index(letter)] for letters, x in inputs if letter in letters]
    if letter not in GRANULES and all(size == sizes[0] for size in sizes):
        return bool(sizes[0] >= parts)
    is_granular = max(sizes) % (parts * GRANULES.get(letter, 1)) == 0
    return is_granular and all(size >= parts and size % parts == 0 for size in sizes)


def _choices(mesh: Any, inputs: Sequence[tuple[str, Any]], kept: str) -> Iterator[Cuts]:
    letters = sorted({x for its, _ in inputs for x in its} - {".", *kept})
    for cuts in itertools.product([None, *letters], repeat=mesh.ndim):
        parts = {
            x: math.prod(n for n, y in zip(mesh.shape, cuts, strict=True) if y == x) for x in cuts
        }
        if all(x is None or _can_cut(x, count, inputs) for x, count in parts.items()):
            yield cuts


def _placements(letters: str | None, cuts: Cuts, otherwise: Any) -> tuple[Any, ...]:
    return tuple(
        Replicate()
        if x is None or letters is WHOLE
        else Shard(letters.index(x))
        if x in letters
        else otherwise
        for x in cuts
    )


def _strategy(make_rule: Callable[[Any], Rule], schema: Any) -> Any:
    signature = schema.op._schema
    arguments = {x.name: y for x, y in zip(signature.arguments, schema.args_schema, strict=True)}
    plain = {
        name: _tensors(x) if isinstance(x, TupleStrategy) else x for name, x in arguments.items()
    }
    rule = make_rule(SimpleNamespace(**plain))
    inputs, names = [], []
    for name, argument in arguments.items():
        given = rule.inputs.get(name, "")
        for number, x in enumerate(_tensors(argument)):
            inputs.append((_letters(given if isinstance(given, str) else given[number], x), x))
            names.append(name)
    results = [inputs[names.index(x.name)][0] if isinstance(x, Like) else x for x in rule.results]
    is_single = len(results) == 1 and isinstance(signature.returns[0].type, torch.TensorType)

    mesh, options = inputs[0][1].mesh, []
    present = [x.strategies[0].output_spec for _, x in inputs]
    for cuts in _choices(mesh, inputs, rule.kept):
        wanted = [
            DTensorSpec(mesh, _placements(letters, cuts, Replicate()), now.tensor_meta)
            for (letters, _), now in zip(inputs, present, strict=True)
        ]
        pairs = zip(names, wanted, present, strict=True)
        if any(name == rule.pinned and x.placements != y.placements for name, x, y in pairs):
            continue
        made = tuple(DTensorSpec(mesh, _placements(x, cuts, Partial())) for x in results)
        costs = [
            generate_redistribute_costs(x, y) for (_, x), y in zip(inputs, wanted, strict=True)
        ]
        options.append(OpSpec(made[0] if is_single else made, wanted, costs))
    return OpStrategy(options)
