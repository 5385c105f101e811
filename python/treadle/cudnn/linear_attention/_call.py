"""Translates the arguments that cuDNN's delta rules share."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from treadle._delta_rule import delta_rule, delta_rule_transition
from treadle._errors import InvalidArgumentError, UnsupportedError
from treadle.fla._rule import beta_keywords, chunk_states

Pair = tuple[Tensor, Tensor]
# The output, the final state, and if they are asked for the checkpoints.
Results = tuple[Tensor, ...]

_LOWER_BOUND = -5.0
_LEAST_LINEAR_DECAY = 1e-10


class Options(NamedTuple):
    use_qk_l2norm_in_kernel: bool = False
    batch_invariant: bool = False
    use_beta_sigmoid_in_kernel: bool = False
    allow_neg_eigval: bool = False
    beta_guard: bool = False
    safe_gate: bool = False
    gate_lower_bound: float | None = None
    gate_domain: str = "log"
    a_log: Tensor | None = None
    dt_bias: Tensor | None = None
    checkpoint_every_n_tokens: int = 0
    # One of Treadle's engines.
    plan_name: str | None = None


def _with_heads(x: Tensor, heads: int, name: str) -> Tensor:
    """Return (1, T, heads, size), with each head of x repeated."""
    if x.dim() != 3 or x.shape[1] == 0 or heads % x.shape[1] != 0:
        raise InvalidArgumentError(
            f"{name} has shape {tuple(x.shape)}, but must be (tokens, heads, size), with heads "
            f"that divide {heads}"
        )
    return (x if x.shape[1] == heads else x.repeat_interleave(heads // x.shape[1], 1))[None]


def _decay_keywords(g: Tensor, options: Options) -> dict[str, Any]:
    if options.gate_domain not in (("log",) if options.safe_gate else ("log", "linear")):
        raise InvalidArgumentError(
            f"gate_domain is {options.gate_domain!r}, but must be 'log', or without safe_gate "
            "'linear'"
        )
    if options.gate_domain == "linear":
        g = g.float().clamp(min=_LEAST_LINEAR_DECAY).log()
    keywords = {"decay": g[None], "a_log": options.a_log, "dt_bias": options.dt_bias}
    if not options.safe_gate:
        if options.a_log is not None or options.dt_bias is not None:
            raise InvalidArgumentError("a_log and dt_bias need safe_gate")
        return keywords
    if g.dim() == 2:
        return keywords | {"decay_activation": "softplus"}
    bound = _LOWER_BOUND if options.gate_lower_bound is None else options.gate_lower_bound
    return keywords | {"decay_activation": "sigmoid", "lower_bound": bound}


class Call:
    """What decides how a state changes, but for v."""

    def __init__(
        self,
        k: Tensor,
        g: Tensor,
        beta: Tensor,
        cu_seqlens: Tensor,
        options: Options,
        w: Tensor | None = None,
        updates: int = 1,
    ) -> None:
        if options.beta_guard:
            raise UnsupportedError("beta_guard is not served; limit beta before the call")
        if not isinstance(cu_seqlens, Tensor):
            raise InvalidArgumentError(
                f"cu_seqlens is a {type(cu_seqlens).__name__}, but must be a tensor of the "
                "sequences' bounds"
            )
        # As upstream does, it counts the updates.
        self.spacing, rest = divmod(options.checkpoint_every_n_tokens, max(updates, 1))
        if self.spacing < 0 or rest:
            raise InvalidArgumentError(
                f"checkpoint_every_n_tokens is {options.checkpoint_every_n_tokens}, but must be 0 "
                f"or a positive multiple of {updates}, the updates of a token"
            )
        for name, x, ranks in (("k", k, (3,)), ("g", g, (2, 3))):
            if x.dim() not in ranks:
                raise InvalidArgumentError(
                    f"{name} has shape {tuple(x.shape)}, but must be packed: (tokens, heads, ...)"
                )
        self.k, self.beta, self.heads = k, beta[None], g.shape[1]
        self.keywords = {
            "write": None if w is None else w[None],
            "offsets": cu_seqlens,
            "updates_per_token": updates,
            "normalize_qk": options.use_qk_l2norm_in_kernel,
            "batch_invariant": options.batch_invariant,
            "engine": options.plan_name,
            **beta_keywords(options.use_beta_sigmoid_in_kernel, options.allow_neg_eigval),
            **_decay_keywords(g, options),
        }

    def run(
        self, q: Tensor, v: Tensor, scale: float | None, state: Tensor | None, wants_state: bool
    ) -> Results:
        heads = max((*q.shape[1:2], self.k.shape[1]))
        k, v = _with_heads(self.k, heads, "k"), _with_heads(v, self.heads, "v")
        results = delta_rule(
            _with_heads(q, heads, "q"),
            k,
            v,
            self.beta,
            scale=scale,
            initial_state=None if state is None else state.float(),
            transposed_states=True,
            return_state=wants_state,
            **self.keywords,
        )
        out, final = results if wants_state else (results, q.new_empty(0, dtype=torch.float32))
        pair = out[0], final if state is None else final.to(state.dtype)
        return (*pair, self._checkpoints(k, v, state, len(q))) if self.spacing else pair

    def _checkpoints(self, k: Tensor, v: Tensor, state: Tensor | None, tokens: int) -> Tensor:
        """Return each sequence's states in turn, and zeros up to the most that there could be."""
        keywords = self.keywords | {"transposed_states": True}
        states = chunk_states(k, v, self.beta, state, self.spacing, keywords)[0]
        most = max(tokens // self.spacing + len(self.keywords["offsets"]) - 1, 1)
        return torch.cat([states, states.new_zeros(most - len(states), *states.shape[1:])])

    def summary(self, v: Tensor, state: Tensor | None) -> Pair:
        values = _with_heads(v, self.heads, "v")
        with torch.no_grad():
            transition = delta_rule_transition(self.k[None], values, self.beta, **self.keywords)
            final = transition.offset if state is None else transition.apply(state.mT)
        return final.mT.contiguous(), transition.matrix.mT.contiguous()

    def summary_backward(
        self, q: Tensor, d_out: Tensor, scale: float | None, d_state: Tensor | None, both: bool
    ) -> Tensor | Pair:
        # What is written changes neither the transition nor the state's gradient.
        v = d_out.new_zeros(len(self.k), *d_out.shape[1:])
        if self.beta.dim() == 4:
            self.keywords["write"] = v[None, ..., 0]
        shape = (len(self.keywords["offsets"]) - 1, *d_out.shape[1:], self.k.shape[2])
        with torch.enable_grad():
            state = q.new_zeros(shape, dtype=torch.float32).requires_grad_()
            results = self.run(q, v, scale, state, True)[:2]
            given = (d_out, torch.zeros_like(state) if d_state is None else d_state)
            (gradient,) = torch.autograd.grad(results, state, given)
        return (gradient, self.summary(v, None)[1].mT.contiguous()) if both else gradient
