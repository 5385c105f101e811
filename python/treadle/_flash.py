"""What the two versions of FlashAttention's interface share."""

from typing import Any

from treadle._errors import InvalidArgumentError
from treadle._options import Options, Parts


def options(window_size: tuple[int, int], softcap: float, **others: Any) -> Options:
    """Return Treadle's options, in which None stands where FlashAttention has -1 or 0."""
    try:
        left, right = window_size
        window = (None if left < 0 else left, None if right < 0 else right)
    except (TypeError, ValueError):
        raise InvalidArgumentError(
            f"window_size is {window_size!r}, but must be a pair of integers, with -1 for no limit"
        ) from None
    return Options(window_left=window[0], window_right=window[1], softcap=softcap or None, **others)


def stacked_parts(name: str, array: Any, *outer_dims: str) -> Parts:
    """Return where the arrays lie that are stacked in "qkv" or "kv"."""
    count, shape = len(name), tuple(array.shape)
    if len(shape) != len(outer_dims) + 3 or shape[-3] != count:
        raise InvalidArgumentError(
            f"{name} has shape {shape}, but must be ({', '.join(outer_dims)}, {count}, heads, size)"
        )
    return tuple((..., index, slice(None), slice(None)) for index in range(count))
