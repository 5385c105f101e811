"""How a rule is written, in the manner of einsum.

A letter names a dim that may be cut in all the tensors that have it, and a dot one that may not.
An input without the letter is replicated. A result without it is a partial sum. A dim of size 1 in
an input is broadcast, and so has no letter. Dims of one letter but unequal sizes are cut evenly.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

_LEADING = "ABCDEFGHIJKLMNOP"
# Sequences and rows. The operators take none of those, but not always no heads or channels.
MAY_BE_EMPTY = "bst" + _LEADING

# Letters, each with a number of equal pieces of its dim that must stay whole.
Pieces = Sequence[tuple[str, int]]


@dataclass(frozen=True)
class Like:
    """A result with the dims of an input, such as its gradient."""

    name: str


@dataclass(frozen=True)
class Repeated:
    """A result that is no sum: ranks that differ only in a letter that it lacks hold the same."""

    letters: str | Like


Result = str | Like | Repeated
# A result that is the same on every rank, such as one without elements.
WHOLE = Repeated("")


@dataclass(frozen=True)
class Rule:
    """The letters of the inputs, which match their last dims, and those of the results.

    Attributes:
        kept: Letters that may not be cut in this call.
        private: A list of tensors that mean something only on the rank that made them. They stay
            where they are, as do the arguments that the operator writes.
    """

    inputs: Mapping[str, str | Sequence[str]]
    results: Sequence[Result]
    kept: str = ""
    pieces: Pieces = ()
    private: str | None = None


# By the operator's full name. Each takes the operator's arguments as attributes, with only the
# `shape`, `ndim` and `dtype` of a tensor.
Rules = dict[str, Callable[[Any], Rule]]


def leading(count: int) -> str:
    """Return letters for so many dims, which are aligned on the right as in broadcasting."""
    return _LEADING[len(_LEADING) - max(count, 0) :]


def alike(names: str, letters: str) -> dict[str, str]:
    return dict.fromkeys(names.split(), letters)


def from_the_left(a: Any, names: str, letters: str) -> dict[str, str]:
    """Match letters to the first dims of those of the arguments that are given."""
    tensors = {name: getattr(a, name, None) for name in names.split()}
    return {name: letters.ljust(x.ndim, ".")[: x.ndim] for name, x in tensors.items() if x}


def any_given(a: Any, names: str) -> bool:
    return any(getattr(a, name) is not None for name in names.split())


def gradients(names: str, wanted: Sequence[bool]) -> list[Like]:
    return [Like(name) for name, is_wanted in zip(names.split(), wanted, strict=True) if is_wanted]


def unequal(a: Any, inputs: Mapping[str, str], written: str, source: str) -> str:
    """Return the letters in whose size an argument differs from that which is written to it.

    A cut would pair the wrong parts, or have replicas written differently.
    """
    ours, theirs = (
        dict(zip(inputs[name][::-1], getattr(a, name).shape[::-1], strict=False))
        for name in (written, source)
    )
    return "".join(letter for letter, size in theirs.items() if ours.get(letter) != size)
