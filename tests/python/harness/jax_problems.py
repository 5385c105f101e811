"""Calls of treadle.jax, each with its data and a comparison with the float64 reference."""

import contextlib
import math
import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch import Tensor

import treadle.jax
from harness import delta_rule, device, norm
from harness.check import describe_mismatch, forward_engine
from harness.gradients import expected_gradients
from harness.reference import expected

# PyTorch and other workers share the GPU.
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
jax.config.update("jax_platforms", "cuda,cpu" if device.NAME == "cuda" else "cpu")
jax.config.update("jax_num_cpu_devices", 4)

Arrays = dict[str, Any]


def to_jax(tensor: Tensor) -> jax.Array:
    values = tensor.double() if tensor.is_floating_point() else tensor
    return jax.device_put(values.numpy().astype(jnp.dtype(str(tensor.dtype).split(".")[1])))


def to_torch(array: Any) -> Tensor:
    values = np.asarray(array).astype(np.float64)
    return torch.from_numpy(values).to(getattr(torch, array.dtype.name))


def normal(seed: int, dtype: Any, **shapes: tuple[int, ...]) -> Arrays:
    random = np.random.default_rng(seed)
    return {name: random.standard_normal(shape).astype(dtype) for name, shape in shapes.items()}


@contextlib.contextmanager
def expect_calls(calls: dict[tuple[str, str], int]) -> Iterator[None]:
    """The block must wait for its results."""
    before = Counter(treadle.engine_calls())
    yield
    assert Counter(treadle.engine_calls()) - before == Counter(calls)


@dataclass
class Problem:
    """`arrays` has NumPy inputs, and `cotangents` one array for each result."""

    operation: str
    engine: str
    arrays: Arrays
    cotangents: tuple[Any, ...]
    options: dict[str, Any] = field(default_factory=dict)
    frozen: tuple[str, ...] = ()

    def forward(self, arrays: Arrays) -> tuple[jax.Array, ...]:
        name = "dot_product_attention" if self.operation == "attention" else self.operation
        results = getattr(treadle.jax, name)(**arrays, **self.options)
        return results if isinstance(results, tuple) else (results,)

    def step(self, arrays: Arrays, cotangents: Any, forward: Any = None) -> tuple[Any, Arrays]:
        """Returns the results and the gradients."""
        floats = [name for name, x in arrays.items() if jnp.issubdtype(x.dtype, jnp.floating)]
        free = {name: arrays[name] for name in floats if name not in self.frozen}
        results, pull_back = jax.vjp(lambda x: (forward or self.forward)(arrays | x), free)
        return results, pull_back(tuple(cotangents))[0]

    def passes(self, forward: int = 1, backward: int | None = None) -> Any:
        counts = {"": forward, "_backward": forward if backward is None else backward}
        return expect_calls({(self.operation + x, self.engine): n for x, n in counts.items()})

    def check(self, found: Any, arrays: Arrays | None = None, cotangents: Any = None) -> None:
        """Compares what `step` returned, by default for the problem's own data."""
        results, gradients = jax.tree.map(to_torch, found)
        given = jax.tree.map(to_torch, (arrays or self.arrays, cotangents or self.cotangents))
        assert all(x.dtype == given[0][name].dtype for name, x in gradients.items())
        compare = {"attention": _check_attention, "delta_rule": _check_delta_rule}
        compare.get(self.operation, _check_norm)(self, *given, results, gradients)


def _check_attention(problem: Problem, arrays: Any, cotangents: Any, results: Any, found: Any):
    names = {"query": "q", "key": "k", "value": "v", "bias": "bias"}
    names |= {"query_seq_lengths": "q_lengths", "key_value_seq_lengths": "kv_lengths"}
    window = problem.options.get("local_window_size")
    arguments = {names[name]: x for name, x in arrays.items() if name != "mask"} | {
        "scale": problem.options.get("scale"),
        "causal": problem.options.get("is_causal", False),
        "window": window if isinstance(window, tuple) else (window, window),
        "diagonal": "top_left",
        "grad_out": cotangents[0],
    }
    if (mask := arrays.get("mask")) is not None:
        bias = arrays.get("bias")
        arguments["bias"] = mask if bias is None else bias.where(mask, -math.inf)
    wanted = expected(arguments)
    report = describe_mismatch("out", results[0], wanted.out, wanted.out_bound)
    if len(results) > 1:
        bound = wanted.lse_bound + torch.finfo(results[1].dtype).eps / 2 * wanted.lse.abs()
        report += describe_mismatch("lse", results[1].mT, wanted.lse, bound.nan_to_num(posinf=0))
    lse = wanted.lse.to(torch.promote_types(results[0].dtype, torch.float32))
    gradients = expected_gradients(arguments | {"out": results[0], "lse": lse})
    for name, result in found.items():
        right = gradients[names[name]]
        value, bound = (x.sum_to_size(result.shape) for x in (right.value, right.bound))
        report += describe_mismatch(name, result, value, bound)
    assert not report, report


def _check_delta_rule(problem: Problem, arrays: Any, cotangents: Any, results: Any, found: Any):
    seeds = dict(zip(("grad_out", "grad_final_state"), cotangents, strict=False))
    named = dict(zip(("out", "final_state"), results, strict=False))
    named |= {f"grad_{name}": x for name, x in found.items()}
    wanted = delta_rule.expected(arrays | seeds | problem.options)
    delta_rule.assert_close(named, wanted, problem.engine)


def _check_norm(problem: Problem, arrays: Any, cotangents: Any, results: Any, found: Any):
    wide = {name: x.double().requires_grad_() for name, x in arrays.items()}
    total = wide["x"] + wide.get("residual", 0)
    total = total + (total.to(results[-1].dtype).double() - total).detach()
    mean, variance = norm.moments(total, [-1], problem.operation == "layer_norm")
    unit = (total - mean) / (variance + problem.options.get("eps", 1e-5)).sqrt()
    wanted = (unit * wide.get("weight", 1) + wide.get("bias", 0), total)[: len(results)]
    torch.autograd.backward(wanted, [x.double() for x in cotangents])
    for result, right in zip(results, wanted, strict=True):
        norm.assert_close(result, right.detach(), bits=8)
    for name, gradient in found.items():
        norm.assert_close(gradient, wide[name].grad, bits=16, message=name)


def attention(
    dtype: Any = jnp.bfloat16,
    *,
    batch: int = 2,
    rows: tuple[int, int] = (70, 50),
    heads: tuple[int, int] = (4, 2),
    sizes: tuple[int, int] = (64, 64),
    bias: tuple[int, ...] | None = None,
    mask: tuple[int, ...] | None = None,
    lengths: tuple[Any, Any] = (None, None),
    frozen: tuple[str, ...] = (),
    seed: int = 0,
    **options: Any,
) -> Problem:
    arrays = normal(
        seed,
        dtype,
        query=(batch, rows[0], heads[0], sizes[0]),
        key=(batch, rows[1], heads[1], sizes[0]),
        value=(batch, rows[1], heads[1], sizes[1]),
        out=(batch, rows[0], heads[0], sizes[1]),
        residual=(batch, rows[0], heads[0]),
        **({} if bias is None else {"bias": bias}),
    )
    cotangents = (arrays.pop("out"), arrays.pop("residual"))
    shapes = {x: to_torch(arrays[name]) for x, name in zip("qkv", arrays, strict=False)}
    engine = forward_engine(shapes | {"engine": options.get("engine")})
    if mask is not None:
        arrays["mask"] = np.random.default_rng(seed + 1).random(mask) < 0.7
    for name, padded, given in (
        ("query_seq_lengths", ["query"], lengths[0]),
        ("key_value_seq_lengths", ["key", "value"], lengths[1]),
    ):
        if given is not None:
            arrays[name] = np.array(given, np.int32)
            for entry, length in enumerate(given):
                for x in padded:
                    arrays[x][entry, length:] = math.nan
    count = 1 + options.get("return_residual", False)
    return Problem("attention", engine, arrays, cotangents[:count], options, frozen)


def linear_attention(*arguments: Any, **options: Any) -> Problem:
    """Takes what `delta_rule.draw` does."""
    case = delta_rule.draw(*arguments, **options)
    arrays = {name: np.asarray(to_jax(x)) for name, x in case.items() if isinstance(x, Tensor)}
    options = {name: x for name, x in case.items() if name not in arrays}
    cotangents = tuple(arrays.pop(x) for x in ("grad_out", "grad_final_state") if x in arrays)
    engine = delta_rule.RECURRENT if case["q"].dtype == torch.float32 else device.ENGINE
    options["return_state"] = len(cotangents) == 2
    return Problem("delta_rule", engine, arrays, cotangents, options)


def normalisation(
    operation: str,
    dtype: Any = jnp.bfloat16,
    *,
    shape: tuple[int, ...] = (4, 6, 328),
    frozen: tuple[str, ...] = (),
    seed: int = 0,
    **others: tuple[int, ...],
) -> Problem:
    """`others` has the shapes of the weight, the bias and the residual, which are float32."""
    arrays = normal(seed, dtype, x=shape, out=shape) | normal(seed + 1, np.float32, **others)
    cotangents = [arrays.pop("out")]
    if "residual" in others:
        cotangents += normal(seed + 2, np.float32, total=shape).values()
    engine = "cpu" if device.NAME == "cpu" else "cuda"
    return Problem(operation, engine, arrays, tuple(cotangents), {"eps": 1e-3}, frozen)
