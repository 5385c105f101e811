"""Overrides of an engine's own choices, for tuning and tests. Not a stable interface."""

import contextlib
from collections.abc import Iterator

from treadle import _core


@contextlib.contextmanager
def knobs(**values: int) -> Iterator[None]:
    """Build this thread's plans with exactly these knobs."""
    previous = _core.exchange_knobs({name: int(value) for name, value in values.items()})
    try:
        yield
    finally:
        _core.exchange_knobs(previous)


@contextlib.contextmanager
def engine(name: str) -> Iterator[None]:
    """Use this engine for this thread's calls that name none."""
    previous = _core.exchange_engine(name)
    try:
        yield
    finally:
        _core.exchange_engine(previous)
