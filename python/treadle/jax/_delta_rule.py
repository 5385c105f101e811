"""Linear attention by the gated delta rule."""

from typing import Any

from jax.typing import ArrayLike

from treadle._delta_rule import BetaActivation, DecayActivation
from treadle.jax._call import BATCH, WHOLE, Call, as_arrays, option_words
from treadle.jax._transforms import Backward, apply


def _letters(batch: str) -> tuple[tuple[str, str], ...]:
    return (
        *((name, f"{batch}.h") for name in ("q", "k", "v", "beta", "decay", "write", "out")),
        *((name, f"{batch}h") for name in ("initial_state", "state")),
        *((name, "h") for name in ("a_log", "dt_bias")),
        ("offsets", ""),
    )


def delta_rule(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    beta: ArrayLike,
    *,
    decay: ArrayLike | None = None,
    write: ArrayLike | None = None,
    initial_state: ArrayLike | None = None,
    offsets: ArrayLike | None = None,
    scale: float | None = None,
    updates_per_token: int = 1,
    normalize_qk: bool = False,
    decay_activation: DecayActivation = "none",
    a_log: ArrayLike | None = None,
    dt_bias: ArrayLike | None = None,
    lower_bound: float | None = None,
    beta_activation: BetaActivation = "none",
    transposed_states: bool = False,
    batch_invariant: bool = False,
    return_state: bool = False,
    engine: str | None = None,
) -> Any:
    """Run the gated delta rule: GDN, KDA, GDN-2 or GDP, as the gates' shapes say.

    The arguments and results are those of `treadle.delta_rule`, but no state is updated in place.
    It is differentiable once in every float array.
    """
    arrays = as_arrays(
        q=q, k=k, v=v, beta=beta, decay=decay, write=write, initial_state=initial_state,
        a_log=a_log, dt_bias=dt_bias, offsets=offsets,
    )  # fmt: skip
    options = {
        "scale": (scale, float),
        "updates_per_token": (updates_per_token, int),
        "normalize_qk": (normalize_qk, bool),
        "decay_activation": (decay_activation, str),
        "lower_bound": (lower_bound, float),
        "beta_activation": (beta_activation, str),
        "transposed_states": (transposed_states, bool),
        "batch_invariant": (batch_invariant, bool),
        "engine": (engine, str),
    }
    letters = _letters(BATCH if offsets is None else WHOLE)
    names = ("out", "state") if return_state else ("out",)
    call = Call("delta_rule", option_words(options), letters, tuple(arrays), names)
    results = apply(call, Backward(), *arrays.values())
    return results if return_state else results[0]
