"""Compares what several ranks found with what one process does."""

import os

import torch
from torch import bfloat16, float64

from harness import device
from harness.check import describe_mismatch

ON_GPU = device.NAME == "cuda"
# On a GPU every rank compiles every kernel, so by default there are few of both.
IS_BRIEF = ON_GPU and not os.environ.get("TREADLE_TEST_MORE_KERNELS")
SIZES = [2] if IS_BRIEF else [2, 4]
DTYPE = bfloat16 if ON_GPU else float64
# On a GPU, pieces must span several tiles.
STRETCH, HEAD = (9, 64) if ON_GPU else (1, 8)


def few_on_a_gpu(everything, *few):
    return list(few if IS_BRIEF else everything)


def normal(seed, dtype=DTYPE, **shapes):
    generator = torch.Generator().manual_seed(seed)
    return {name: torch.randn(x, generator=generator).to(dtype) for name, x in shapes.items()}


def both_passes(function, tensors, where=device.MEMORY):
    """Returns the result and every gradient, on the host. `grad` is the result's gradient."""
    inputs = {name: x.detach().to(where) for name, x in tensors.items()}
    grad = inputs.pop("grad")
    leaves = {name: x.requires_grad_() for name, x in inputs.items() if x.is_floating_point()}
    out = function(**inputs)
    gradients = torch.autograd.grad(out, list(leaves.values()), grad)
    return {
        name: x.detach().cpu() for name, x in zip(("out", *leaves), (out, *gradients), strict=True)
    }


def assert_as_one_process(found, function, tensors, widest=float64):
    """Every element is as near the CPU's widest result as one process's roundings allow."""
    widened = {name: x.to(widest) if x.is_floating_point() else x for name, x in tensors.items()}
    exact, alone = both_passes(function, widened, "cpu"), both_passes(function, tensors)
    assert found.keys() == exact.keys()
    for name, wanted in exact.items():
        assert (found[name].dtype, found[name].shape) == (alone[name].dtype, wanted.shape), name
        if wanted.numel() == 0:
            continue
        ours, own = (x[name].double() - wanted for x in (found, alone))
        eps = torch.finfo(found[name].dtype).eps
        floor = wanted.abs().max().clamp(min=1) * (eps / 2 if eps > 1e-4 else 64 * eps)
        bound = (3 * own.abs().max() + floor).expand(wanted.shape)
        assert not (report := describe_mismatch(name, found[name], wanted.double(), bound)), report
        if wanted.numel() > 256:
            assert ours.norm() <= 1.8 * own.norm() + floor * (eps < 1e-4) * wanted.numel() ** 0.5, (
                name
            )
