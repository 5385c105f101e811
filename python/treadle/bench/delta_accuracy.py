"""The delta rules' relative L2 errors against their recurrence in float64."""

import argparse
import functools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

import treadle
from treadle.bench.contest import Outputs, relative_error
from treadle.bench.delta_rule import GDN, GDN2, GDP, KDA, Inputs, Work, error_limit, recurrence
from treadle.bench.results import TREADLE, Result, Row

# The reference keeps some states for each update: about 5 GB here.
_WORKS = (
    Work(GDN, 1, 1024, 16, backward=True, group=2),
    Work(KDA, 1, 1024, 16, backward=True),
    Work(GDN2, 1, 1024, 16, backward=True),
    Work(GDP, 1, 512, 16, backward=True),
    # Long enough to be cut into segments.
    Work(GDN, 1, 4096, 4, backward=True),
)
_RESULTS = ("out", "final_state")
_LEAVES = ("q", "k", "v", "beta", "decay", "write", "initial_state", "a_log", "dt_bias")


def _inputs(work: Work, device: str, seed: int) -> Inputs:
    """Add states, and a decay that the kernel activates. It lasts from a few tokens to hundreds."""
    inputs = work.inputs(device, seed)
    generator = torch.Generator(device).manual_seed(seed + 1)
    draw = functools.partial(torch.randn, device=device, generator=generator)
    state, decay = (work.batch, work.heads, work.size, work.size), inputs["decay"].shape
    return inputs | {
        "initial_state": draw(state),
        "grad_final_state": draw(state) * work.size**-0.5,
        "decay": draw(decay),
        "a_log": 0.5 * draw(work.heads),
        "dt_bias": 1.5 * draw(decay[2:]) - 4,
    }


def _exact(a_log: Tensor, dt_bias: Tensor, decay: Tensor, **rest: Tensor) -> tuple[Tensor, Tensor]:
    rate = a_log.exp()[:, None] if decay.dim() == 4 else a_log.exp()
    return recurrence(decay=-rate * functional.softplus(decay + dt_bias), **rest)


def _results(function: Callable[..., tuple[Tensor, Tensor]], inputs: Inputs) -> Outputs:
    leaves = {name: inputs[name].detach().requires_grad_() for name in _LEAVES if name in inputs}
    with torch.enable_grad():
        results = function(**leaves)
    upstream = [inputs[f"grad_{name}"] for name in _RESULTS]
    gradients = torch.autograd.grad(results, list(leaves.values()), upstream)
    names = [*_RESULTS, *(f"grad_{name}" for name in leaves)]
    return {name: x.detach() for name, x in zip(names, (*results, *gradients), strict=True)}


def rows_of(work: Work, args: argparse.Namespace, device: str) -> list[Row]:
    """Return a row for each result and gradient. The first that runs computes them all."""
    ours = functools.partial(
        treadle.delta_rule, updates_per_token=work.updates, normalize_qk=True,
        decay_activation="softplus", return_state=True, engine=args.engine or None,
    )  # fmt: skip

    @functools.cache
    def errors() -> dict[str, float]:
        inputs = _inputs(work, device, args.seed)
        exact = _results(_exact, {name: x.double() for name, x in inputs.items()})
        return {name: relative_error(x, exact[name]) for name, x in _results(ours, inputs).items()}

    def fill(name: str, result: Result) -> None:
        result.unit, result.measured = "", {TREADLE: errors()[name]}
        if not errors()[name] <= error_limit(name):
            result.error = f"the error is above {error_limit(name)}"

    label = work.name.removesuffix(" fwd+bwd")
    gradients = [f"grad_{name}" for name in _LEAVES if name != "write" or work.kind == GDN2]
    return [Row(f"{label} {x}", functools.partial(fill, x)) for x in (*_RESULTS, *gradients)]


def rows(args: argparse.Namespace) -> list[Row]:
    return [row for work in _WORKS for row in rows_of(work, args, "cuda")]
