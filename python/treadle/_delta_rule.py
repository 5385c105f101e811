"""Linear attention by the gated delta rule."""

import contextlib
import sys
from typing import Any, Literal, NamedTuple

from treadle import _core
from treadle._dtensors import is_dtensor, on_shards, row_letters
from treadle._errors import InvalidArgumentError
from treadle._frameworks import Array, use_stream
from treadle._torch_state import is_differentiated, is_intercepted

DecayActivation = Literal["none", "softplus", "sigmoid"]
BetaActivation = Literal["none", "sigmoid", "doubled_sigmoid"]


class Arrays(NamedTuple):
    """The extension and the PyTorch operators take these by position."""

    q: Any
    k: Any
    v: Any
    beta: Any
    decay: Any = None
    write: Any = None
    initial_state: Any = None
    a_log: Any = None
    dt_bias: Any = None
    offsets: Any = None
    state_slots: Any = None


class Options(NamedTuple):
    """Likewise."""

    scale: float | None = None
    updates_per_token: int = 1
    normalize_qk: bool = False
    decay_activation: str = "none"
    lower_bound: float | None = None
    beta_activation: str = "none"
    transposed_states: bool = False
    batch_invariant: bool = False


def delta_rule(
    q: Array,
    k: Array,
    v: Array,
    beta: Array,
    *,
    decay: Array | None = None,
    write: Array | None = None,
    initial_state: Array | None = None,
    offsets: Array | None = None,
    scale: float | None = None,
    updates_per_token: int = 1,
    normalize_qk: bool = False,
    decay_activation: DecayActivation = "none",
    a_log: Array | None = None,
    dt_bias: Array | None = None,
    lower_bound: float | None = None,
    beta_activation: BetaActivation = "none",
    transposed_states: bool = False,
    batch_invariant: bool = False,
    return_state: bool = False,
    update_state: bool = False,
    state_slots: Array | None = None,
    engine: str | None = None,
    stream: int | None = None,
) -> Any:
    """Run the gated delta rule: GDN, KDA, GDN-2 or GDP, as the gates' shapes say.

    Each value head of each of the N sequences keeps a state S of K x V, and each token does::

        S = diag(exp(decay)) @ S
        S = S + outer(k, write * v - S.T @ (beta * k))    # For each of its n updates.
        out = scale * S.T @ q

    With PyTorch tensors it is differentiable in every float array, and can be compiled.

    Args:
        q: (B, T, H, K), in float16, bfloat16 or float32. Each gate may have any of those types.
        k: (B, T * n, H, K), in q's type.
        v: (B, T * n, HV, V), in q's type. HV is a multiple of H.
        beta: (B, T * n, HV), or (B, T * n, HV, K) with `write`.
        decay: A natural logarithm, at most 0: (B, T, HV) or (B, T, HV, K). By default 0.
        write: (B, T * n, HV) or (B, T * n, HV, V). By default beta, after its activation.
        initial_state: float32 (N, HV, K, V). By default zeros.
        offsets: (N + 1,), int32 or int64, not decreasing: the token at which each sequence of a
            packed batch starts. B must be 1. Tokens of no sequence give zeros.
        scale: By default 1 / sqrt(K).
        updates_per_token: n. Row t * n + j is update j of token t.
        normalize_qk: Divide each row x of q and k by sqrt(sum(x * x) + 1e-6).
        decay_activation: With z = decay + dt_bias and a = exp(a_log), the logarithm is
            -a * softplus(z) for "softplus", and lower_bound * sigmoid(a * z) for "sigmoid".
        a_log: (HV,). By default zeros.
        dt_bias: (HV,) or (HV, K), as `decay` is. By default zeros.
        lower_bound: Negative. "sigmoid" needs it.
        beta_activation: "doubled_sigmoid" is 2 * sigmoid(beta), for negative eigenvalues.
        transposed_states: The states are (N, HV, V, K).
        batch_invariant: A sequence's results have the same bits whatever else is in the batch.
        return_state: Return the final state too.
        update_state: Write the final state over `initial_state`. There are no gradients then.
        state_slots: (N,), int32 or int64, with `update_state`: `initial_state` is a pool, and these
            are the distinct slots of the sequences. One whose slot is outside the pool starts from
            zeros, and its state is dropped.
        engine: As for `attention`. It applies to the backward pass too.
        stream: As for `attention`.

    Returns:
        out, (B, T, HV, V) in v's type, or with `return_state` (out, final state).

    Raises:
        InvalidArgumentError: An argument is wrong.
        UnsupportedError: No engine serves the request.
    """
    arrays = Arrays(
        q, k, v, beta, decay, write, initial_state, a_log, dt_bias, offsets, state_slots
    )
    options = Options(
        scale, updates_per_token, normalize_qk, decay_activation, lower_bound, beta_activation,
        transposed_states, batch_invariant,
    )  # fmt: skip
    torch = sys.modules.get("torch")
    with contextlib.nullcontext() if stream is None else use_stream(q, stream):
        if (
            torch is not None
            and isinstance(q, torch.Tensor)
            and (is_intercepted(torch, arrays) or is_differentiated(torch, arrays))
        ):
            import treadle.torch._delta_rule as operators

            out, state = operators.delta_rule(arrays, options, update_state, return_state, engine)
        else:
            wanted = None if return_state else False
            out, state = _core.delta_rule(
                arrays, options, update_state, None, wanted, engine, stream
            )
    return (out, state) if return_state else out


def _product(left: Any, right: Any) -> Any:
    """Multiply matrices in float64, which neither autocast nor TF32 makes coarser than a state."""
    if is_dtensor(left) and is_dtensor(right) and left.shape[:-2] == right.shape[:-2]:
        letters = row_letters(left)[:-2] + ".."
        return on_shards(_product, f"{letters},{letters}->{letters}", left, right)
    return (left.double() @ right.double()).to(left.dtype)


class Transition(NamedTuple):
    """What a segment of a sequence does to any state: it becomes `matrix @ state + offset`.

    Attributes:
        matrix: float32 (N, HV, K, K).
        offset: float32 (N, HV, K, V), the state that the segment reaches from zeros.
    """

    matrix: Any
    offset: Any

    def apply(self, state: Any) -> Any:
        """Return the state after the segment, given (N, HV, K, V) before it."""
        return _product(self.matrix, state) + self.offset

    def then(self, later: "Transition") -> "Transition":
        """Return the transition of this segment followed by `later`. This is associative."""
        return Transition(_product(later.matrix, self.matrix), later.apply(self.offset))


def delta_rule_transition(
    k: Any,
    v: Any,
    beta: Any,
    *,
    decay: Any = None,
    write: Any = None,
    offsets: Any = None,
    updates_per_token: int = 1,
    normalize_qk: bool = False,
    decay_activation: DecayActivation = "none",
    a_log: Any = None,
    dt_bias: Any = None,
    lower_bound: float | None = None,
    beta_activation: BetaActivation = "none",
    batch_invariant: bool = False,
    engine: str | None = None,
) -> Transition:
    """Return the transition of each sequence, so that the segments of one can run side by side.

    The arguments are those of `delta_rule`, as PyTorch tensors. It is differentiable.
    """
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(k, torch.Tensor):
        raise InvalidArgumentError(f"k is a {type(k).__name__}, but must be a PyTorch tensor")
    import treadle.torch._delta_rule as operators

    arrays = Arrays(k, k, v, beta, decay, write, None, a_log, dt_bias, offsets)
    options = Options(
        None, updates_per_token, normalize_qk, decay_activation, lower_bound, beta_activation,
        False, batch_invariant,
    )  # fmt: skip
    return Transition(*operators.transition(arrays, options, engine))
