"""Operations that have no kernel yet.

They are recorded all the same, since callers look for a decline from `validate` onwards.
"""

from collections.abc import Callable
from typing import Any

from treadle.cudnn._recorder import Recorder, numbered
from treadle.cudnn._tensor import tensor


def _declined(operation: str, role: str) -> Callable[..., Any]:
    def method(self: Recorder, *positional: Any, name: str = "", **keywords: Any) -> Any:
        inputs = [x for x in (*positional, *keywords.values()) if isinstance(x, tensor)]
        return self._add_one(operation, name, None, numbered(inputs), role)

    return method


class Declined(Recorder):
    rope = _declined("rope", "OUTPUT")
    rope_backward = _declined("rope_backward", "DX")
