"""Turns a `score_mod` into a program for the extension, and remembers those that cannot change."""

import functools
import sys
import types
from collections.abc import Callable, Hashable
from typing import Any

from treadle._errors import InvalidArgumentError
from treadle._score_symbol import Program

ScoreMod = Callable[..., Any]
# The `score_program` and `score_arrays` of `Options`.
Traced = tuple[str | None, tuple[Any, ...]]

NO_SCORE_FUNCTION: Traced = (None, ())

_MOST_REMEMBERED = 256
_MOST_DEPTH = 8
_PURE_MODULES = ("math", "numpy", "torch")
_remembered: dict[Hashable, Traced] = {}


class _MutableError(Exception):
    """A function can reach something that may change while the function stays the same."""


def trace(q: Any, function: ScoreMod | None, gradient: ScoreMod | None) -> Traced:
    """Return the program of a score function and of its gradient, and the arrays that it reads."""
    torch = sys.modules.get("torch")
    if torch is not None and torch.compiler.is_dynamo_compiling():
        import treadle.torch._calls as calls

        return calls.trace_outside_graph(q, function, gradient)  # type: ignore[no-any-return]
    return trace_eagerly(q, function, gradient)


def trace_eagerly(q: Any, function: ScoreMod | None, gradient: ScoreMod | None) -> Traced:
    """Do the same where `torch.compile` is not looking."""
    if not callable(function):
        raise InvalidArgumentError(
            f"score_mod is {function!r}, but must be a function of (score, b, h, q_idx, kv_idx)"
        )
    if gradient is not None and not callable(gradient):
        raise InvalidArgumentError(
            f"score_mod_gradient is {gradient!r}, but must be None or a function of "
            "(grad, score, b, h, q_idx, kv_idx)"
        )
    score_type = "float64" if "float64" in str(getattr(q, "dtype", "")) else "float32"
    try:
        key = score_type, _snapshot(function, 0), _snapshot(gradient, 0)
    except _MutableError:
        return _run(score_type, function, gradient)
    traced = _remembered.get(key)
    if traced is None:
        traced = _run(score_type, function, gradient)
        if len(_remembered) >= _MOST_REMEMBERED:
            _remembered.clear()
        if not traced[1]:
            _remembered[key] = traced
    return traced


def _run(score_type: str, function: ScoreMod, gradient: ScoreMod | None) -> Traced:
    program = Program(score_type)
    arguments = [program.add("score", float)]
    arguments += [program.add(f"position {axis}", int, axis) for axis in range(4)]
    ends = [f"result {program.lift(function(*arguments)).number}"]
    if gradient is not None:
        value = gradient(program.add("score_gradient", float), *arguments)
        ends.append(f"gradient {program.lift(value).number}")
    return "\n".join([*program.steps, *ends]), tuple(program.arrays)


def positions_read(program: str) -> list[int]:
    """Return the axes, from 0 for b to 3 for kv_idx, on which a program without arrays depends."""
    uses = [x for x in program.splitlines() if not x.startswith(("position", "constant"))]
    numbers = {word for step in uses for word in step.split()}
    # The positions are the steps after the score.
    return [axis for axis in range(4) if str(axis + 1) in numbers]


def _snapshot(value: Any, depth: int) -> Any:
    """Return something that is equal for two values only if they trace alike."""
    kind = type(value)
    if kind is float:
        return value.hex(), kind
    if value is None or kind in (int, bool, str):
        return value, kind
    if kind is types.ModuleType and value.__name__.partition(".")[0] in _PURE_MODULES:
        return value
    if kind is types.BuiltinFunctionType and value.__module__ in _PURE_MODULES:
        return value
    if depth == _MOST_DEPTH:
        raise _MutableError
    if kind is tuple:
        return tuple([_snapshot(each, depth + 1) for each in value])
    if kind is functools.partial:
        return _snapshot((value.func, value.args, *value.keywords.items()), depth + 1)
    if kind is not types.FunctionType or value.__dict__:
        raise _MutableError
    try:
        reached = [cell.cell_contents for cell in value.__closure__ or ()]
    except ValueError:  # A variable that is not assigned yet.
        raise _MutableError from None
    reached += [value.__globals__.get(name) for name in _names_in(value.__code__)]
    reached += [value.__defaults__, *(value.__kwdefaults__ or {}).items()]
    return value.__code__, _snapshot(tuple(reached), depth + 1)


@functools.lru_cache(_MOST_REMEMBERED)
def _names_in(code: types.CodeType) -> tuple[str, ...]:
    inner = [_names_in(each) for each in code.co_consts if isinstance(each, types.CodeType)]
    return sum(inner, code.co_names)
