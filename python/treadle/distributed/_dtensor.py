"""Turns the sharding rules into DTensor's strategies.

The public `register_sharding` cannot describe a list of results, nor see a whole mesh at once, so
this uses the calls that it is made of.
"""

import functools
import importlib
import itertools
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor._dtensor_spec import DTensorSpec
from torch.distributed.tensor._op_schema import OpSpec, OpStrategy, RuntimeSchemaInfo, TupleStrategy
from torch.distributed.tensor._ops.utils import generate_redistribute_costs

from treadle._errors import InvalidArgumentError
from treadle.distributed._rules import RULES
from treadle.distributed._rules.notation import MAY_BE_EMPTY, Like, Repeated, Result, Rule

_MODULES = (
    "causal_conv", "conv", "delta_rule", "gated_mlp", "hstu", "lmsd", "mask", "moe", "norm",
    "rowwise", "selection", "sparse_attention",
)  # fmt: skip

# The letter that each dim of the mesh cuts, if any.
Cuts = Sequence[str | None]


@dataclass(frozen=True)
class _Input:
    name: str
    letters: str
    strategy: Any

    @property
    def spec(self) -> Any:
        return self.strategy.strategies[0].output_spec

    def spec_under(self, cuts: Cuts) -> Any:
        placements = _placements(self.letters, cuts, Replicate())
        return DTensorSpec(self.spec.mesh, placements, self.spec.tensor_meta)


def register() -> None:
    """Define Treadle's operators, and give DTensor the rules of all that are defined.

    Those in cudnn:: are not defined here, since NVIDIA's package has the same names.
    """
    for name in _MODULES:
        importlib.import_module(f"treadle.torch._{name}")
    for name in RULES:
        if name.startswith("treadle::") or "treadle.cudnn.experimental.ops" in sys.modules:
            add_rule(name)


def add_rule(name: str) -> None:
    """Give DTensor the rule of the operator with this full name."""
    operator = functools.reduce(getattr, name.split("::"), torch.ops).default
    # Every argument counts in the key under which DTensor keeps its choice.
    key = RuntimeSchemaInfo(static_argnum=0, needs_pytree=True)
    strategy = functools.partial(_strategy, RULES[name])
    DTensor._op_dispatcher.sharding_propagator.register_op_strategy(operator, strategy, key)


def _tensors(argument: Any) -> Sequence[Any]:
    if isinstance(argument, TupleStrategy):
        return list(argument.children)
    return [argument] if isinstance(argument, OpStrategy) else []


def _as_rules_see(argument: Any) -> Any:
    if isinstance(argument, TupleStrategy):
        return [_as_rules_see(x) for x in argument.children]
    if not isinstance(argument, OpStrategy):
        return argument
    meta = argument.strategies[0].output_spec.tensor_meta
    return SimpleNamespace(shape=meta.shape, ndim=len(meta.shape), dtype=meta.dtype)


def _letters(given: str, tensor: Any) -> str:
    """Match letters to the last dims. One of size 1 is broadcast, and so has none."""
    padded = given.rjust(tensor.ndim, ".")[-tensor.ndim :] if tensor.ndim else ""
    return "".join("." if n == 1 else x for x, n in zip(padded, tensor.shape, strict=True))


def _fills_all(size: int, ways: Sequence[int]) -> bool:
    """Tell whether no shard is empty. Each is rounded up, and the last has what is left."""
    if size <= 0 or not ways:
        return size > 0
    first = (size + ways[0] - 1) // ways[0]
    return all(_fills_all(x, ways[1:]) for x in (first, size - first * (ways[0] - 1)))


def _can_cut(letter: str, ways: Sequence[int], inputs: Sequence[_Input], rule: Rule) -> bool:
    cut = [x for x in inputs if letter in x.letters and x.name != rule.private]
    sizes = [x.spec.shape[x.letters.index(letter)] for x in cut]
    pieces = [count for its, count in rule.pieces if its == letter]
    if not sizes:
        return False
    if pieces or any(size != sizes[0] for size in sizes):
        return all(count > 0 and count % math.prod(ways) == 0 for count in (*sizes, *pieces))
    return letter in MAY_BE_EMPTY or _fills_all(sizes[0], ways)


def _choices(mesh: Any, inputs: Sequence[_Input], rule: Rule) -> Iterator[Cuts]:
    letters = sorted({letter for x in inputs for letter in x.letters} - {".", *rule.kept})
    for cuts in itertools.product([None, *letters], repeat=mesh.ndim):
        ways = {x: [n for n, y in zip(mesh.shape, cuts, strict=True) if y == x] for x in cuts if x}
        if all(_can_cut(x, counts, inputs, rule) for x, counts in ways.items()):
            yield cuts


def _placements(letters: str, cuts: Cuts, otherwise: Any) -> tuple[Any, ...]:
    return tuple(
        Replicate() if x is None else Shard(letters.index(x)) if x in letters else otherwise
        for x in cuts
    )


def _placed(result: Result, inputs: Sequence[_Input], cuts: Cuts) -> tuple[Any, ...]:
    dims = result.letters if isinstance(result, Repeated) else result
    if isinstance(dims, Like):
        dims = next(x.letters for x in inputs if x.name == dims.name)
    return _placements(dims, cuts, Replicate() if isinstance(result, Repeated) else Partial())


def _refusal(fixed: Sequence[_Input], choices: Sequence[Cuts]) -> InvalidArgumentError:
    now = " and ".join(f"{x.name} is placed as {x.spec.placements}" for x in fixed)
    specs = [x.spec_under(cuts) for x in fixed[:1] for cuts in choices]
    dims = sorted({x.dim for spec in specs for x in spec.placements if x.is_shard()})
    return InvalidArgumentError(
        f"{now}, but this call cannot update such shards in place, and the update of a "
        f"redistributed copy would be lost; replicate {fixed[0].name}"
        + (f", or shard it along one of the dims {dims}" if dims else "")
        + "".join(f", and place {x.name} alike" for x in fixed[1:])
    )


def _strategy(make_rule: Callable[[Any], Rule], schema: Any) -> Any:
    signature = schema.op._schema
    # The dispatcher leaves out trailing arguments that have their defaults.
    arguments = {x.name: y for x, y in zip(signature.arguments, schema.args_schema, strict=False)}
    rule = make_rule(SimpleNamespace(**{name: _as_rules_see(x) for name, x in arguments.items()}))
    inputs = []
    for name, argument in arguments.items():
        given = rule.inputs.get(name, "")
        for number, x in enumerate(_tensors(argument)):
            letters = given if isinstance(given, str) else given[number]
            inputs.append(_Input(name, _letters(letters, x), x))
    written = [x.name for x in signature.arguments if x.alias_info and x.alias_info.is_write]
    fixed = [x for x in inputs if x.name in (*written, rule.private)]
    is_single = len(rule.results) == 1 and isinstance(signature.returns[0].type, torch.TensorType)

    mesh, options = inputs[0].spec.mesh, []
    choices = list(_choices(mesh, inputs, rule))
    for cuts in choices:
        if any(x.spec_under(cuts) != x.spec for x in fixed):
            continue
        wanted = [x.spec_under(cuts) for x in inputs]
        made = tuple(DTensorSpec(mesh, _placed(x, inputs, cuts)) for x in rule.results)
        pairs = zip(inputs, wanted, strict=True)
        costs = [generate_redistribute_costs(x.strategy, spec) for x, spec in pairs]
        options.append(OpSpec(made[0] if is_single else made, wanted, costs))
    if not options:
        raise _refusal(fixed, choices)
    return OpStrategy(options)
