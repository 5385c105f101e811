"""Differentiates a call through autograd, and compares with the reference."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

import treadle
from harness import device
from harness.backward import assert_gradients_match
from harness.check import assert_matches, forward_engine
from harness.gradients import differentiable
from harness.reference import Arguments


@contextlib.contextmanager
def served(forward: int, backward: int = 0, engine: str = device.ENGINE) -> Iterator[None]:
    """Asserts that the device's engine runs each pass so many times, and that no other does.

    `engine` is that of the forward pass.
    """
    before = Counter(treadle.engine_calls())
    yield
    wanted = {
        ("attention", engine): forward,
        ("attention_backward", engine if engine == "sm90_wide" else device.ENGINE): backward,
    }
    calls = Counter(treadle.engine_calls()) - before
    assert {key: n for key, n in calls.items() if key[0] != "plan_mask"} == +Counter(wanted)


def leaves(arguments: Arguments) -> dict[str, Tensor]:
    return {name: arguments[name].detach().requires_grad_() for name in differentiable(arguments)}


def noise_like(tensor: Tensor) -> Tensor:
    return torch.randn(tensor.shape, generator=torch.Generator().manual_seed(1)).to(tensor)


def check_autograd(arguments: Arguments, call: Callable[[Arguments], Any]) -> dict[str, Tensor]:
    """Checks the results of `call`, out or (out, lse), and the gradients that it gives.

    It receives the arguments with leaves in place of all that can be differentiated.
    """
    inputs = leaves(arguments)
    with served(1, 1, forward_engine(arguments)):
        results = call(arguments | inputs)
        results = results if isinstance(results, tuple) else (results,)
        arriving = [noise_like(result) for result in results]
        gradients = torch.autograd.grad(results, list(inputs.values()), arriving)
    results = [result.detach() for result in results]
    assert_matches(arguments, *results)

    lse = results[1] if len(results) == 2 else treadle.attention(**arguments, return_lse=True)[1]
    passed = dict(zip(("grad_out", "grad_lse"), arriving, strict=False))
    named = dict(zip(inputs, gradients, strict=True))
    assert_gradients_match(arguments | passed | {"out": results[0], "lse": lse}, named)
    return named
