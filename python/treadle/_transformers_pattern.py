"""Finds out what a transformers mask function means, by calling it on symbols.

Its closure would tell the same, but torch.compile cannot read closures.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

import torch


@dataclass
class Pattern:
    """The keys that a query sees, with `left` and `right` as in Treadle's `window`."""

    left: int | None = None
    right: int | None = None
    # (B, S). A query sees only the keys that have its own id.
    sequence_ids: torch.Tensor | None = None


class _Formula:
    """Records the arithmetic done on it, as text with a # in place of each constant."""

    def __init__(self, text: str, constants: tuple[Any, ...] = ()) -> None:
        self.text = text
        self.constants = constants

    def _apply(self, operator: str, other: object) -> "_Formula":
        right = other if isinstance(other, _Formula) else _Formula("#", (other,))
        return _Formula(f"({self.text} {operator} {right.text})", self.constants + right.constants)

    def __sub__(self, other: object) -> "_Formula":
        return self._apply("-", other)

    def __le__(self, other: object) -> "_Formula":
        return self._apply("<=", other)

    def __ge__(self, other: object) -> "_Formula":
        return self._apply(">=", other)

    def __gt__(self, other: object) -> "_Formula":
        return self._apply(">", other)

    def __eq__(self, other: object) -> "_Formula":  # type: ignore[override]
        return self._apply("==", other)

    def __abs__(self) -> "_Formula":
        return _Formula(f"abs{self.text}", self.constants)

    def __bool__(self) -> NoReturn:
        raise TypeError("a branch cannot be recorded")

    def new_ones(self, *_shape: object, **_options: object) -> "_Conjunction":
        return _Conjunction([])

    def to(self, _device: object) -> "_Conjunction":
        return _Conjunction([self])


class _Conjunction:
    """What `transformers.masking_utils.and_masks` makes of formulas."""

    device = None

    def __init__(self, terms: list[_Formula]) -> None:
        self.terms = terms

    def __and__(self, other: "_Conjunction") -> "_Conjunction":
        return _Conjunction(self.terms + other.terms)

    def to(self, _device: object) -> "_Conjunction":
        return self


class _RecordLookups(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Turns `tensor[formula, formula]` into a formula, and refuses any other use of a tensor."""

    def __torch_function__(
        self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> _Formula:
        if function is not torch.Tensor.__getitem__ or not isinstance(args[1], tuple):
            raise TypeError("only a lookup in a table can be recorded")
        table, (row, column) = args
        return _Formula(f"#[{row.text}, {column.text}]", (table, *row.constants, *column.constants))


def recognize(mask_function: Callable[..., Any]) -> Pattern | None:
    """Return the pattern of `mask_function(batch, head, q, kv)`, or None if it is any other."""
    try:
        with _RecordLookups():
            result = mask_function(_Formula("b"), _Formula("h"), _Formula("q"), _Formula("kv"))
        terms = result.to(None).terms
    except Exception:
        # It does more than can be recorded. A real error recurs when it is called on tensors.
        return None

    lefts: list[int] = []
    rights: list[int] = []
    tables: list[torch.Tensor] = []
    for term in terms:
        constant = term.constants[0] if term.constants else None
        is_size = isinstance(constant, int) and constant > 0
        if term.text == "(kv <= q)":
            rights.append(0)
        elif term.text == "(kv > (q - #))" and is_size:
            lefts.append(term.constants[0] - 1)
        elif term.text == "(abs(q - kv) <= #)" and is_size:
            lefts.append(term.constants[0])
            rights.append(term.constants[0])
        elif term.text == "(#[b, q] == #[b, kv])" and constant is term.constants[1] and not tables:
            tables.append(constant)
        elif not (term.text == "(q >= #)" and isinstance(constant, int) and constant <= 0):
            return None
    return Pattern(min(lefts) if lefts else None, min(rights) if rights else None, *tables)
