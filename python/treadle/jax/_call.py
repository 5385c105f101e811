"""What is known of a call before it has data, and the text that describes it to adapters/xla."""

import functools
import numbers
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from treadle import _core
from treadle._errors import InvalidArgumentError

BATCH = "b"
WHOLE = "."


@dataclass(frozen=True)
class Call:
    """One pass of an operation.

    Attributes:
        operation: Its name in adapters/xla/operations.cpp.
        options: Words such as `is_causal=1`.
        letters: For each input and result, a letter for each of its first dims. The work can be
            split along the dims that share a letter. WHOLE marks a dim along which it cannot.
        inputs: The names of the arrays.
        results: The names of those to compute.
        depth: How many dims `vmap` has put before each array's own. Their size is 1 in an input
            that it does not map.
    """

    operation: str
    options: tuple[str, ...]
    letters: tuple[tuple[str, str], ...]
    inputs: tuple[str, ...]
    results: tuple[str, ...]
    depth: int = 0

    def letters_of(self, name: str, rank: int) -> str:
        """Return a letter for each dim of an array, or of its gradient."""
        own = dict(self.letters)[name.removeprefix("grad_").removesuffix("_cotangent")]
        mapped = "".join(chr(ord("A") + i) for i in range(self.depth))
        return (mapped + own).ljust(rank, WHOLE)[:rank]

    def request(self, arrays: Sequence[Any]) -> str:
        """Return the text for one example of these inputs."""
        shapes = (",".join(str(n).replace(" ", "") for n in x.shape[self.depth :]) for x in arrays)
        inputs = map("{}={}[{}]".format, self.inputs, (x.dtype.name for x in arrays), shapes)
        return " ".join([self.operation, *inputs, *self.options, "->", *self.results])

    def result_types(self, arrays: Sequence[Any]) -> list[jax.ShapeDtypeStruct]:
        """Check the call, and return the shape and type of each result."""
        mapped = np.broadcast_shapes(*(x.shape[: self.depth] for x in arrays))
        found = _results(self.request(arrays))
        return [jax.ShapeDtypeStruct((*mapped, *dims), jnp.dtype(name)) for name, dims in found]


_results = functools.lru_cache(maxsize=1024)(_core.xla_results)


def as_arrays(**given: Any) -> dict[str, jax.Array]:
    """Convert the arguments that are not None."""
    arrays = {}
    for name, value in given.items():
        if value is not None:
            try:
                arrays[name] = value if isinstance(value, jax.Array) else jnp.asarray(value)
            except (TypeError, ValueError) as error:
                kind = type(value).__name__
                raise InvalidArgumentError(f"{name} is a {kind}, but must be an array") from error
    return arrays


def _spelling(value: Any, kind: type) -> str | None:
    if kind is str:
        return value if isinstance(value, str) and value.isidentifier() else None
    if isinstance(value, np.ndarray | np.generic | jax.Array) and value.ndim == 0:
        value = value.item()
    if kind is float:
        return repr(float(value)) if isinstance(value, numbers.Real) else None
    if not isinstance(value, numbers.Integral):
        return None
    return str(int(operator.truth(value) if kind is bool else value))


def option_words(options: Mapping[str, tuple[Any, type]]) -> tuple[str, ...]:
    """Spell each option that is not None, given with the type that it must have."""
    words = []
    for name, (value, kind) in options.items():
        if isinstance(value, jax.core.Tracer):
            raise InvalidArgumentError(
                f"{name} is traced, but must be known when the call is compiled; make it static"
            )
        if value is not None:
            if (spelling := _spelling(value, kind)) is None:
                expected = {str: "a name", float: "a number", int: "an integer", bool: "a bool"}
                raise InvalidArgumentError(f"{name} is {value!r}, but must be {expected[kind]}")
            words.append(f"{name}={spelling}")
    return tuple(words)
