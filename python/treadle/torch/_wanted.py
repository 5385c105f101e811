"""Operators return only the results that are wanted, since a list of tensors cannot hold None."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor


def with_gaps(results: Sequence[Tensor], wanted: Sequence[bool]) -> tuple[Any, ...]:
    """Return the results with None for each that is not wanted."""
    found = iter(results)
    return tuple(next(found) if is_wanted else None for is_wanted in wanted)
