"""The arguments that both passes of attention share."""

from typing import Any, NamedTuple

from treadle._errors import InvalidArgumentError

# The options start with this many arrays.
ARRAY_COUNT = 21

# The indices at which q, k and v, or only k and v, lie in one array.
Parts = tuple[tuple[Any, ...], ...]


class Options(NamedTuple):
    """The extension and the PyTorch operators take these by position, so a plain tuple will do."""

    bias: Any = None
    sinks: Any = None
    alibi_slopes: Any = None
    q_lengths: Any = None
    kv_lengths: Any = None
    q_offsets: Any = None
    kv_offsets: Any = None
    page_table: Any = None
    v_page_table: Any = None
    kv_starts: Any = None
    k_descale: Any = None
    v_descale: Any = None
    q_descale: Any = None
    qv: Any = None
    out_scale: Any = None
    out_amax: Any = None
    # The arrays of a `MaskPlan`.
    mask_by_queries: Any = None
    mask_by_keys: Any = None
    mask_intervals: Any = None
    mask_bits: Any = None
    rng_state: Any = None
    layout: str = "bshd"
    scale: float | None = None
    causal: bool = False
    diagonal: str = "bottom_right"
    window_left: int | None = None
    window_right: int | None = None
    softcap: float | None = None
    dropout: float = 0.0
    deterministic: bool = False
    engine: str | None = None
    batch_invariant: bool = False
    max_q_length: int | None = None
    # The name of a type.
    out_dtype: str | None = None
    simulate_nvfp4: bool = False
    mask_block: int = 0
    silu_divisor: float | None = None
    # A traced score function, and the arrays that it reads.
    score_program: str | None = None
    score_arrays: Any = ()
    sm_margin: int = 0


DROPOUT = Options._fields.index("dropout")
SCORE_ARRAYS = Options._fields.index("score_arrays")
# The arrays that describe a KV cache, with which there is no backward pass.
CACHE_ARRAYS = ("page_table", "v_page_table", "kv_starts", "k_descale", "v_descale", "qv")


def cut(q: Any, fused: Any, parts: Parts) -> list[Any]:
    """Return q, k and v, of which `fused` holds the last two or all."""
    views = [fused[part] for part in parts]
    return views if len(views) == 3 else [q, *views]


def type_name(dtype: Any) -> str | None:
    """Return the name of a type of PyTorch, NumPy or JAX, which may be given by name."""
    if dtype is None:
        return None
    return str(getattr(dtype, "__name__", dtype)).removeprefix("torch.")


def check_window(window: Any) -> None:
    """Refuse anything but a pair. The extension checks its two sides."""
    if not isinstance(window, (tuple, list)) or len(window) != 2:
        raise InvalidArgumentError(
            f"window is {window!r}, but must be a pair (left, right), each a number of keys or None"
        )
