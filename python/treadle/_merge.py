"""Merging partial attention results."""

import contextlib
import sys
from collections.abc import Sequence
from typing import Any, Literal

from treadle import _core
from treadle._errors import InvalidArgumentError
from treadle._frameworks import Array, use_stream
from treadle._torch_state import is_differentiated, is_intercepted


def merge_attention(
    outputs: Sequence[Array],
    lses: Sequence[Array],
    *,
    layout: Literal["bshd", "bhsd"] = "bshd",
    stream: int | None = None,
) -> tuple[Any, Any]:
    """Combine the attention of the same queries over 2 to 16 sets of keys into that over all.

    A part's row is empty where its LSE is -inf or +inf, and its output may then hold anything. With
    PyTorch tensors, both results are differentiable in every argument.

    Args:
        outputs: Each (B, Sq, Hq, Dv), or packed as (T, Hq, Dv). Their types may differ.
        lses: Each (B, Hq, Sq) or (Hq, T), as `attention` returns it.
        layout: "bhsd" if outputs with 4 dims have heads before rows.
        stream: As for `attention`.

    Returns:
        (out, lse), with out in the first output's type. A row with no keys gives 0 and -inf.

    Raises:
        InvalidArgumentError: An argument is wrong.
        UnsupportedError: No engine serves the request.
    """
    for name, parts in (("outputs", outputs), ("lses", lses)):
        if not isinstance(parts, (tuple, list)):
            raise InvalidArgumentError(
                f"{name} is a {type(parts).__name__}, but must be a list or tuple of arrays"
            )
    if len(outputs) != len(lses) or len(outputs) < 2:
        raise InvalidArgumentError(
            f"outputs has {len(outputs)} arrays and lses has {len(lses)}, but both must have one "
            "for each of 2 or more parts"
        )
    arrays = (*outputs, *lses)
    torch = sys.modules.get("torch")
    with contextlib.nullcontext() if stream is None else use_stream(outputs[0], stream):
        if (
            torch is not None
            and all(isinstance(array, torch.Tensor) for array in arrays)
            and (is_intercepted(torch, arrays) or is_differentiated(torch, arrays))
        ):
            import treadle.torch._rowwise as rowwise

            out, lse = rowwise.merge_attention(list(outputs), list(lses), layout)
            return out, lse
        return _core.merge_attention(tuple(outputs), tuple(lses), layout, None, None, stream)
