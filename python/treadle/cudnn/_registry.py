"""What Python knows of a graph's tensors before C++ has validated it."""

from typing import Any

from treadle._errors import InvalidArgumentError
from treadle.cudnn._tensor import tensor, tensor_like


class Registry:
    def __init__(self) -> None:
        self.tensors: list[tensor] = []
        self.results: set[tensor] = set()
        # Arrays that were given in place of graph tensors. Holding them keeps their ids theirs.
        self.buffers: dict[tensor, Any] = {}
        self._stand_ins: dict[int, tensor] = {}

    def add(self, new: tensor) -> tensor:
        self.tensors.append(new)
        return new

    def stand_in(self, array: Any, name: str) -> tensor:
        if id(array) not in self._stand_ins:
            new = self._stand_ins[id(array)] = self.add(tensor_like(array).set_name(name))
            self.buffers[new] = array
        return self._stand_ins[id(array)]

    def find(self, key: str | int) -> tensor | None:
        field = "_name" if isinstance(key, str) else "_uid"
        found = [each for each in self.tensors if getattr(each, field) == key]
        if len(found) > 1:
            raise InvalidArgumentError(
                f"{key!r} is ambiguous: it names {len(found)} tensors; use the tensor or its uid"
            )
        return found[0] if found else None

    def completed(self, pack: dict[Any, Any]) -> dict[Any, Any]:
        """Return the pack without names, and with the arrays that operations were given."""
        if not self.buffers and str not in map(type, pack):
            return pack
        buffers = {}
        for key, value in (*self.buffers.items(), *pack.items()):
            found = self.find(key) if isinstance(key, str) else key
            if found is None and key is not None:
                raise InvalidArgumentError(f"the graph has no tensor named {key!r}")
            buffers[found._uid if isinstance(found, tensor) else found] = value
        return buffers
