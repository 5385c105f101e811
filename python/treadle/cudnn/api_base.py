"""What the wrapper functions of cuDNN Frontend return."""

from collections.abc import Iterator
from typing import Any


class TupleDict(dict[str, Any]):
    """Results by name, which also unpack and index in order as a tuple does."""

    def __iter__(self) -> Iterator[Any]:
        return iter(self.values())

    def __getitem__(self, key: str | int) -> Any:
        return list(self.values())[key] if isinstance(key, int) else super().__getitem__(key)
