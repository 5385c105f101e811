"""treadle.jax's functions: their arguments, results, gradients and errors."""

import argparse
import inspect
import pickle
import re
import subprocess
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax.experimental.serialize_executable import serialize

import treadle
from harness import device, process
from harness import jax_problems as problems
from harness.jax_problems import attention, expect_calls, linear_attention, normalisation
from treadle.bench import command
from treadle.bench.attention import in_jax
from treadle.bench.attention.work import Work
from treadle.jax import delta_rule, dot_product_attention, layer_norm, rms_norm

pytestmark = [pytest.mark.devices("cpu", "cuda"), pytest.mark.timeout(120, method="thread")]

ROOT = Path(__file__).resolve().parents[2]
on_cpu = pytest.mark.devices("cpu")

PROBLEMS = {
    "causal": lambda: attention(is_causal=True, rows=(150, 200), return_residual=True),
    "padded window": lambda: attention(
        jnp.float16, local_window_size=(20, 3), lengths=([70, 9], [0, 33]), scale=0.3
    ),
    "bias and mask": lambda: attention(bias=(4, 70, 50), mask=(2, 1, 1, 50), deterministic=True),
    "frozen": lambda: attention(
        bias=(2, 1, 70, 50), frozen=("bias", "key"), sizes=(64, 32), local_window_size=7
    ),
    "float32 mask": lambda: attention(jnp.float32, mask=(70, 50), heads=(3, 1)),
    "gdn": lambda: linear_attention("gdn", (70, 70), heads=(1, 2), states=False, scale=0.2),
    "packed kda": lambda: linear_attention(
        "kda", (20, 0, 50), packed=True, margins=(2, 3), normalize_qk=True, transposed_states=True,
        decay_activation="sigmoid", lower_bound=-4.0, beta_activation="doubled_sigmoid",
    ),
    "gdn2": lambda: linear_attention("gdn2", dtype=torch.float32, updates_per_token=2),
    "layer norm": lambda: normalisation("layer_norm", weight=(4, 1, 328), bias=(328,)),
    "residual": lambda: normalisation("rms_norm", weight=(328,), residual=(4, 6, 328)),
    "only bias": lambda: normalisation(
        "layer_norm", shape=(40,), bias=(40,), residual=(40,), frozen=("x", "residual")
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", PROBLEMS)
def test_results_and_gradients_match_float64(name):
    problem = PROBLEMS[name]()
    with problem.passes():
        problem.check(jax.jit(problem.step)(problem.arrays, problem.cotangents))


@on_cpu
def test_float64_keeps_its_precision():
    with jax.enable_x64():
        problem = attention(np.float64, bias=(50,), is_causal=True)
        with problem.passes():
            problem.check(jax.jit(problem.step)(problem.arrays, problem.cotangents))


def test_the_signature_starts_with_that_of_jax():
    def described(function):
        parameters = inspect.signature(function).parameters.values()
        return [(x.name, x.kind, x.default) for x in parameters]

    theirs = described(jax.nn.dot_product_attention)
    assert described(dot_product_attention)[: len(theirs)] == theirs


@pytest.mark.parametrize("implementation", [None, "cudnn", "xla"])
def test_it_is_a_twin_of_jaxs_function(implementation):
    """Without a batch dim, with a bias of booleans, and with a scale that is traced."""
    arrays = problems.normal(0, np.float32, query=(9, 4, 16), key=(12, 2, 16), value=(12, 2, 16))
    arrays |= {"bias": np.tri(9, 12, 2, bool), "mask": ~np.eye(9, 12, -1, bool)}
    arrays |= {"key_value_seq_lengths": np.array([11], np.int32), "scale": np.float32(0.4)}
    options = {"local_window_size": (3, 2), "return_residual": True}
    with jax.default_matmul_precision("highest"):
        wanted = jax.jit(lambda x: jax.nn.dot_product_attention(**x, **options))(arrays)
        ours = jax.jit(
            lambda x: dot_product_attention(**x, **options, implementation=implementation)
        )
        engine = "cpu" if device.NAME == "cpu" else "sm80"
        with expect_calls({} if implementation == "xla" else {("attention", engine): 1}):
            for found, right in zip(ours(arrays), wanted, strict=True):
                np.testing.assert_allclose(found, right, atol=1e-5, strict=True)


def test_eager_calls_and_results_that_take_no_gradient():
    problem = normalisation("rms_norm", jnp.float32, residual=(4, 6, 328))
    with problem.passes(), jax.disable_jit():
        results, gradients = problem.step(
            problem.arrays, problem.cotangents[1:], lambda x: problem.forward(x)[1:]
        )
        np.testing.assert_array_equal(gradients["x"], problem.cotangents[1])
    np.testing.assert_array_equal(results[0], problem.arrays["x"] + problem.arrays["residual"])


@pytest.mark.parametrize(("batch", "rows"), [(0, (20, 20)), (2, (0, 20)), (2, (20, 0))])
def test_empty_arrays_give_zeros(batch, rows):
    problem = attention(batch=batch, rows=rows)
    results, gradients = jax.jit(problem.step)(problem.arrays, problem.cotangents)
    assert results[0].shape == problem.cotangents[0].shape
    assert not any(np.asarray(x, np.float32).any() for x in (*results, *gradients.values()))


X = np.ones((2, 8, 4, 16), np.float32)
REFUSALS = {
    "key.* has 3 heads but": lambda: dot_product_attention(X, X[:, :, :3], X[:, :, :3]),
    "value is None": lambda: dot_product_attention(X, X, None),
    "query is a dict": lambda: dot_product_attention({}, X, X),
    "mask has type float32": lambda: dot_product_attention(X, X, X, mask=X),
    "do not broadcast": lambda: dot_product_attention(X, X, X, X),
    "a pair": lambda: dot_product_attention(X, X, X, local_window_size=(1, 2, 3)),
    "window_left is -1": lambda: dot_product_attention(X, X, X, local_window_size=(-1, 0)),
    "scale is nan": lambda: dot_product_attention(X, X, X, scale=np.nan),
    "implementation is 'flash'": lambda: dot_product_attention(X, X, X, implementation="flash"),
    "is_causal is traced": lambda: jax.jit(dot_product_attention)(X, X, X, is_causal=True),
    "engine is 'a b'": lambda: dot_product_attention(X, X, X, engine="a b"),
    "q has type int8": lambda: delta_rule(X.astype(np.int8), X, X, X[..., 0]),
    "one of 'none' 'sigmoid'": lambda: delta_rule(X, X, X, X[..., 0], beta_activation="tanh"),
    "takes neither": lambda: delta_rule(X, X, X, X[..., 0], a_log=X[0, 0, :, 0]),
    "residual has shape": lambda: rms_norm(X, residual=X[0]),
    r"dims \(3\)": lambda: layer_norm(X, X[0, 0, 0, :3]),
    "-1": lambda: layer_norm(X, eps=-1),
}


@on_cpu
@pytest.mark.parametrize("message", REFUSALS)
def test_a_wrong_argument_is_named(message):
    with pytest.raises(treadle.InvalidArgumentError, match=message):
        REFUSALS[message]()


def test_what_is_not_served_raises_and_runs_nothing():
    other = "sm90" if device.NAME == "cpu" else "cpu"
    with expect_calls({}):
        with pytest.raises(treadle.UnsupportedError, match=other):
            dot_product_attention(X, X, X, engine=other)
        with pytest.raises(treadle.UnsupportedError, match="rms_norm has no second derivative"):
            jax.jit(jax.grad(lambda x: jax.grad(lambda y: rms_norm(y).sum())(x).sum()))(X)


@pytest.mark.parametrize(
    ("request_text", "message"),
    [
        ("rms_norm x=float32[2,8,4,32] -> out", "no buffer with the type and dims of x"),
        ("rms_norm x=float32[2,8,4,16] -> out inv_std", "no buffer .* of inv_std"),
        ("rms_norm x=float32[2,8,4,16] later=1 -> out", "no option later in this release"),
        ("rms_norm x=float32[2,8,4,16] -> other", "has no result other"),
    ],
)
def test_the_handler_refuses_a_program_that_does_not_fit(request_text, message):
    call = jax.ffi.ffi_call("treadle", jax.ShapeDtypeStruct(X.shape, X.dtype))
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=message):
        call(X, request=request_text).block_until_ready()


@on_cpu
def test_the_declared_interface_is_that_of_jaxlibs_header():
    folders = [f"-I{ROOT / 'adapters'}", f"-isystem{jax.ffi.include_dir()}"]
    compiler = ["c++", "-std=c++20", "-fsyntax-only", *folders, ROOT / "tests/xla/ffi_check.cpp"]
    result = subprocess.run(compiler, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr


def test_the_code_in_the_manual_runs():
    names = {}
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/jax.md").read_text(), re.DOTALL)
    assert blocks
    for block in blocks:
        exec(block, names)
        assert np.isfinite(np.asarray(names.pop("out"), np.float32)).all()


def test_the_benchmark_times_and_compares_a_step():
    args = argparse.Namespace(seed=0, rounds=1, peers=["xla", "fa2"], engine="")
    work = Work(2, 40, 4, 2, 32, 16, causal=True, window=9, backward=True)
    result = command.run_row(in_jax.timed_row(work, args, device.NAME))
    assert result.error is None
    assert result.measured.keys() == {"treadle", "xla"} and result.refused.keys() == {"fa2"}
    assert 0 < result.differences["xla"] < 0.01


# A new process has no plans, and gets the program without tracing anything.
ELSEWHERE = """
import pickle, runpy, sys
sys.modules["torch"] = None
import jax, numpy, treadle.jax
from jax.experimental.serialize_executable import deserialize_and_load
program, arrays, wanted = pickle.load(open(sys.argv[1], "rb"))
found = deserialize_and_load(*program, execution_devices=jax.devices()[:1])(arrays)
numpy.testing.assert_array_equal(found[0], wanted)
runpy.run_path(sys.argv[2], run_name="__main__")
"""


def test_a_process_without_pytorch_runs_a_stored_program_and_the_example(tmp_path):
    problem = attention(is_causal=True)
    compiled = jax.jit(problem.forward).lower(problem.arrays).compile()
    wanted = np.asarray(compiled(problem.arrays)[0])
    (tmp_path / "stored").write_bytes(pickle.dumps((serialize(compiled), problem.arrays, wanted)))
    paths = (tmp_path / "stored", ROOT / "examples" / "python" / "train_jax.py")
    printed = process.output("-c", ELSEWHERE, *map(str, paths), JAX_PLATFORMS=device.NAME)
    for operation in ("attention", "delta_rule", "rms_norm", "layer_norm"):
        assert f"{operation}_backward: " in printed
    assert f"attention_backward: {device.ENGINE}\n" in printed
