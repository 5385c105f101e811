"""What a `score_mod` may be written with, when it is traced, and how it meets PyTorch."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import pytest
import torch
from torch import Tensor
from torch.nn import functional

import treadle
from harness import device
from harness.autograd import check_autograd
from harness.case import Case
from treadle import _score_function
from treadle.bench.attention.score_functions import as_function
from treadle.bench.attention.work import Work

pytestmark = pytest.mark.devices("cpu", "cuda")
on_cpu = pytest.mark.devices("cpu")

SHAPE = (2, 3, 5, 7)
Q = torch.randn(2, 3, 5, 8, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
K = torch.randn(2, 3, 7, 8, dtype=torch.float64, generator=torch.Generator().manual_seed(1))
TABLE = torch.randn(9, 9, dtype=torch.float64, generator=torch.Generator().manual_seed(2))
GLOBAL_FACTOR = 2.0


def attend(score_mod: Any, **options: Any) -> Any:
    return treadle.attention(Q, K, K, layout="bhsd", scale=0.5, score_mod=score_mod, **options)


def assert_means_the_same(score_mod: Callable[..., Any]) -> None:
    positions = torch.meshgrid(*map(torch.arange, SHAPE), indexing="ij")
    scores = torch.as_tensor(score_mod(Q @ K.mT * 0.5, *positions)).double().expand(SHAPE)
    # PyTorch takes the functions of integers in float32.
    torch.testing.assert_close(attend(score_mod), scores.softmax(-1) @ K, rtol=0, atol=2e-6)


FORMULAS: list[Callable[..., Any]] = [
    lambda s, b, h, i, j: s,
    lambda s, b, h, i, j: 0.5,
    lambda s, b, h, i, j: j * b - h,
    lambda s, b, h, i, j: -s + (i - j) // 2 + (i - j) % 3 + (i - j) % -3 + 7 // (j + 1),
    lambda s, b, h, i, j: (i - j) % (h * 2 - 3) + torch.fmod(i - j, 3) + s // 0.7 + s % 0.7,
    lambda s, b, h, i, j: i / (j + 1) + 2**s + s**3 + abs(s) ** 0.3 + torch.square(s),
    lambda s, b, h, i, j: s.exp().log() + (j + 1).log2() + (s * s).sqrt() + (j + 1.0).rsqrt(),
    lambda s, b, h, i, j: s.erf() + s.sigmoid() + s.floor() - s.ceil() + (s / 9).tan(),
    lambda s, b, h, i, j: functional.relu(s) + functional.gelu(s) + functional.silu(s),
    lambda s, b, h, i, j: functional.softplus(s) + (j + 2).reciprocal(),
    lambda s, b, h, i, j: s.clamp(min=-1) + torch.clamp(s, -0.5, 2) + torch.maximum(i, j),
    lambda s, b, h, i, j: s * ((i > j) ^ (j >= 3)) + s.where(~(i != j) | (h <= b) & (j < 2), 1),
    lambda s, b, h, i, j: s.to(torch.bfloat16).to(s.dtype) + (3 * s).long() + j.float(),
    lambda s, b, h, i, j: s.masked_fill(j > i, torch.finfo(s.dtype).min),
    lambda s, b, h, i, j: TABLE[i, j] * s + TABLE[j, j] - TABLE[-1, h] + TABLE[3][b] * j,
    lambda s, b, h, i, j: TABLE[:5, :7] * s + TABLE[:3, :1, None] * j - TABLE[0, 0] * j,
]


@on_cpu
@pytest.mark.parametrize("number", range(len(FORMULAS)))
def test_a_formula_means_what_it_does_on_tensors(number: int) -> None:
    assert_means_the_same(FORMULAS[number])


@on_cpu
def test_indices_may_come_one_at_a_time() -> None:
    chained = attend(lambda s, b, h, i, j: s + TABLE[i][j] * TABLE[h][2])
    assert torch.equal(chained, attend(lambda s, b, h, i, j: s + TABLE[i, j] * TABLE[h, 2]))


@on_cpu
def test_numpy() -> None:
    q, k, table = Q.numpy(), K.numpy(), TABLE[:5, :7].numpy()

    def score_mod(s: Any, b: Any, h: Any, i: Any, j: Any) -> Any:
        return np.where(i >= j, table + np.float32(2) * np.tanh(s), np.clip(s, -1, 1))

    weights = np.exp(score_mod(q @ k.swapaxes(2, 3), *np.indices(SHAPE)))
    out = treadle.attention(q, k, k, layout="bhsd", scale=1, score_mod=score_mod)
    np.testing.assert_allclose(out, weights / weights.sum(-1, keepdims=True) @ k, atol=1e-12)


@on_cpu
def test_a_function_of_constants_is_traced_once(monkeypatch: pytest.MonkeyPatch) -> None:
    runs = []
    run = _score_function._run
    monkeypatch.setattr(_score_function, "_run", lambda *given: runs.append(1) or run(*given))
    cap = 3.25
    for _ in range(3):
        attend(lambda s, b, h, i, j: cap * torch.tanh(s / cap))
    assert len(runs) == 1


@on_cpu
def test_whatever_a_function_reaches_may_change(monkeypatch: pytest.MonkeyPatch) -> None:
    factor, factors, tensor = 1.0, [1.0], torch.ones(7, dtype=torch.float64)

    def helper(s: Any) -> Any:
        return s * GLOBAL_FACTOR

    def scaled(s: Any, *_: Any, by: float) -> Any:
        return s * by

    functions = [
        lambda s, b, h, i, j: s * factor,
        lambda s, b, h, i, j: s * factors[0],
        lambda s, b, h, i, j: helper(s),
        lambda s, b, h, i, j: s * tensor[j],
        lambda s, b, h, i, j: s * tensor[0].item(),
    ]
    for value in (1.0, 3.0):
        factor, factors[0], tensor = value, value, tensor * value
        monkeypatch.setitem(globals(), "GLOBAL_FACTOR", value)
        for function in (*functions, functools.partial(scaled, by=value)):
            assert_means_the_same(function)


@on_cpu
@pytest.mark.parametrize("option", [{"softcap": 2.0}, {"alibi": True}])
def test_the_benchmark_writes_the_built_in_options_faithfully(option: dict[str, Any]) -> None:
    inputs = Work(1, 20, 4, 2, 8, dtype=torch.float32, **option).inputs("cpu", seed=0)
    written = as_function(inputs)
    assert written.keys() == {"q", "k", "v", "causal", "score_mod"}
    torch.testing.assert_close(treadle.attention(**written), treadle.attention(**inputs))


def chain(s: Any, *_: Any) -> Any:
    for _step in range(300):
        s = s.sin()
    return s


@on_cpu
@pytest.mark.parametrize(
    ("score_mod", "error", "words"),
    [
        (3, treadle.InvalidArgumentError, "must be a function of"),
        (lambda s, b, h, i, j: None, treadle.InvalidArgumentError, "uses a NoneType"),
        (lambda s, b, h, i, j: i >= j, treadle.InvalidArgumentError, "gives bool"),
        (lambda s, b, h, i, j: s if i > j else 0, treadle.InvalidArgumentError, "branches"),
        (lambda s, b, h, i, j: math.tanh(s), treadle.InvalidArgumentError, "not those of math"),
        (lambda s, b, h, i, j: s + TABLE[i], treadle.InvalidArgumentError, "one for each dim"),
        (lambda s, b, h, i, j: TABLE[b, i, j], treadle.InvalidArgumentError, "gives 3 indices"),
        (lambda s, b, h, i, j: TABLE[0, :6][j], treadle.InvalidArgumentError, "at least 7"),
        (lambda s, b, h, i, j: s + TABLE, treadle.InvalidArgumentError, "do not broadcast"),
        (chain, treadle.InvalidArgumentError, "more than 256"),
        (lambda s, b, h, i, j: TABLE[0, i - j], treadle.UnsupportedError, "computed value"),
        (lambda s, b, h, i, j: TABLE.numpy()[i, j], treadle.UnsupportedError, "other than a Py"),
        (lambda s, b, h, i, j: s.softmax(-1), treadle.UnsupportedError, "calls softmax"),
        (lambda s, b, h, i, j: s.add(1, alpha=2), treadle.UnsupportedError, "calls add with"),
        (lambda s, b, h, i, j: s + (i & j), treadle.UnsupportedError, "only bool"),
        (lambda s, b, h, i, j: sum(t[j] for t in TABLE), treadle.UnsupportedError, "more than 8"),
    ],
)
def test_refusals(score_mod: Any, error: type[Exception], words: str) -> None:
    with pytest.raises(error, match=words):
        attend(score_mod)


@on_cpu
def test_options_that_do_not_go_with_it() -> None:
    with pytest.raises(treadle.InvalidArgumentError, match="write the cap in the function"):
        attend(FORMULAS[0], softcap=3.0)
    with pytest.raises(treadle.InvalidArgumentError, match="score_mod is None"):
        attend(None, score_mod_gradient=lambda g, *_: g)


def test_a_learned_tensor_is_refused_unless_autograd_is_off() -> None:
    slopes = torch.ones(2, device=device.MEMORY, requires_grad=True)
    arguments = Case().arguments() | {"score_mod": lambda s, b, h, i, j: s * slopes[h]}
    with pytest.raises(treadle.UnsupportedError, match="reads a tensor that requires grad"):
        treadle.attention(**arguments)
    with torch.no_grad():
        assert treadle.attention(**arguments).isfinite().all()


@pytest.mark.parametrize("name", ["cap", "mixed", "clipped"])
def test_autograd(name: str) -> None:
    check_autograd(Case(score_function=name).arguments(), lambda given: treadle.attention(**given))


@pytest.mark.parametrize("name", ["cap", "mixed"])
def test_torch_compile(name: str) -> None:
    def call(given: dict[str, Any]) -> Tensor:
        return treadle.attention(**given)  # type: ignore[no-any-return]

    compiled = torch.compile(call, backend="aot_eager")
    check_autograd(Case(score_function=name).arguments(), compiled)
    torch.compiler.reset()


@on_cpu
def test_a_compiled_call_follows_the_numbers_that_change() -> None:
    def call(cap: float, shift: int) -> Any:
        return attend(lambda s, b, h, i, j: cap * torch.tanh(s) * (j < i + shift))

    compiled = torch.compile(call, backend="eager")
    for numbers in ((3.0, 2), (4.5, 3), (5.5, 4)):
        assert torch.equal(compiled(*numbers), call(*numbers))
    torch.compiler.reset()


def test_autograd_notices_a_write_to_a_tensor_that_was_read() -> None:
    slopes = torch.ones(2, device=device.MEMORY)
    arguments = Case().arguments() | {"score_mod": lambda s, b, h, i, j: s * slopes[h]}
    arguments["q"].requires_grad_()
    out = treadle.attention(**arguments)
    slopes += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()
