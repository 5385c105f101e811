"""treadle.attention under PyTorch's autograd, autocast and generator."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pytest
import torch
import torch.nn.functional as functional
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import treadle
from harness import device
from harness.autograd import check_autograd, leaves, noise_like, served
from harness.case import Case
from harness.reference import Arguments
from treadle import _frameworks

pytestmark = pytest.mark.devices("cpu", "cuda")

PLAIN = Case(deterministic=True)
CASES = [
    Case(),
    Case(batch=2, layout="bhsd", storage="bshd", heads=4, k_heads=2, causal=True),
    Case(batch=2, bias="hk", sinks=True, dropout=0.25),
    Case(q_offsets=(0, 30, 30, 60), kv_offsets=(0, 20, 60, 140), causal=True),
]


def with_lse(arguments: Arguments) -> Any:
    return treadle.attention(**arguments, return_lse=True)


def qkv(case: Case = PLAIN) -> list[Tensor]:
    return list(leaves(case.arguments()).values())


def step(function: Callable[..., Tensor], inputs: list[Tensor]) -> list[Tensor]:
    out = function(*inputs)
    return [out, *torch.autograd.grad(out, inputs, noise_like(out))]


def with_dropout(q: Tensor, k: Tensor, v: Tensor) -> Any:
    return treadle.attention(q, k, v, dropout=0.5, deterministic=True)


def all_equal(first: Any, second: Any) -> bool:
    return all(torch.equal(a, b) for a, b in zip(first, second, strict=True))


@pytest.fixture
def _global_switch() -> Iterator[None]:
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("case", CASES, ids=repr)
def test_gradients_through_the_output(case: Case) -> None:
    arguments = case.arguments()
    gradients = check_autograd(arguments, lambda given: treadle.attention(**given))
    for name in "qkv":
        assert gradients[name].stride() == arguments[name].stride()


@pytest.mark.parametrize("case", CASES, ids=repr)
def test_gradients_through_both_results(case: Case) -> None:
    check_autograd(case.arguments(), with_lse)


def test_a_loss_of_the_lse_alone_and_one_of_a_plain_sum() -> None:
    inputs = qkv()
    results = treadle.attention(*inputs, return_lse=True, deterministic=True)
    for used in results:
        gradients = torch.autograd.grad(used.sum(), inputs, retain_graph=True)
        dense = [torch.full_like(result, result is used) for result in results]
        assert all_equal(gradients, torch.autograd.grad(results, inputs, dense, retain_graph=True))
        assert bool(gradients[2].any()) == (used is results[0])


@pytest.mark.devices("cpu")
def test_gradients_agree_with_finite_differences() -> None:
    case = Case(sq=3, skv=4, d=2, dtype=torch.float64, sinks=True, softcap=2, dropout=0.3)
    arguments = case.arguments() | {"bias": noise_like(torch.empty(3, 4, dtype=torch.float64))}
    inputs = {name: x.detach().double().requires_grad_() for name, x in leaves(arguments).items()}

    def call(*values: Tensor) -> Any:
        return with_lse(arguments | dict(zip(inputs, values, strict=True)))

    assert torch.autograd.gradcheck(call, list(inputs.values()))


def test_only_inputs_and_results_are_saved_and_an_unused_lse_gets_no_gradient() -> None:
    inputs, saved, arriving = qkv(), [], []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        out, lse = treadle.attention(*inputs, return_lse=True)
    assert sorted(x.data_ptr() for x in saved) == sorted(x.data_ptr() for x in (*inputs, out, lse))
    out.grad_fn.register_prehook(arriving.extend)
    out.sum().backward()
    assert arriving[1] is None


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_lowers_q_k_and_v_only(dtype: torch.dtype) -> None:
    arguments = Case(dtype=torch.float32, batch=2, bias="hk", sinks=True).arguments()
    inputs = leaves(arguments)
    lowered = {name: inputs[name].to(dtype) for name in "qkv"}
    with torch.autocast(device.MEMORY.type, dtype):
        results = [with_lse(arguments | inputs), with_lse(arguments)]
    for result in results:
        assert all_equal(result, with_lse(arguments | lowered))
        assert result[0].dtype == dtype
    results[0][0].sum().backward()
    assert all(x.grad.dtype == torch.float32 for x in inputs.values())


def test_autocast_lowers_qv_with_q() -> None:
    arguments = Case(dtype=torch.float32, dv=256, qv=True).arguments()
    lowered = {name: arguments[name].bfloat16() for name in ("q", "k", "v", "qv")}
    with torch.autocast(device.MEMORY.type, torch.bfloat16):
        result = with_lse(arguments)
    assert all_equal(result, with_lse(arguments | lowered))


def test_dropout_follows_the_seed() -> None:
    inputs = qkv()
    torch.manual_seed(3)
    first, second = step(with_dropout, inputs), step(with_dropout, inputs)
    torch.manual_seed(3)
    assert all_equal(step(with_dropout, inputs), first)
    with torch.no_grad():
        assert torch.equal(with_dropout(*inputs), second[0])
    assert not torch.equal(first[0], second[0])


def test_no_dropout_leaves_the_generator_alone() -> None:
    torch.manual_seed(3)
    wanted = torch.rand(4, device=device.MEMORY)
    torch.manual_seed(3)
    treadle.attention(*qkv(), dropout=0.0)
    assert torch.equal(torch.rand(4, device=device.MEMORY), wanted)


def test_a_checkpoint_recomputes_the_same_dropout() -> None:
    inputs = qkv()
    torch.manual_seed(3)
    wanted = step(with_dropout, inputs)
    torch.manual_seed(3)
    with served(2, 1):
        got = step(lambda *x: checkpoint(with_dropout, *x, use_reentrant=False), inputs)
    assert all_equal(got, wanted)


@pytest.mark.devices("cuda")
def test_a_captured_training_step_draws_new_dropout_at_each_replay() -> None:
    def run(inputs: list[Tensor]) -> list[Tensor]:
        out = with_dropout(*inputs)
        return [out.detach(), *torch.autograd.grad(out, inputs, out.detach())]

    torch.manual_seed(3)
    wanted = [run(qkv()), run(qkv())]
    graph, inputs = torch.cuda.CUDAGraph(), qkv()
    with torch.cuda.graph(graph):
        results = run(inputs)
    torch.manual_seed(3)
    for eager in wanted:
        graph.replay()
        assert all_equal(results, eager)


@pytest.mark.usefixtures("_global_switch")
def test_the_global_switch_is_read_when_the_backward_runs(monkeypatch: pytest.MonkeyPatch) -> None:
    adapter, answers = type(_frameworks.framework_of(torch.Tensor)), []
    ask = adapter.is_deterministic
    monkeypatch.setattr(adapter, "is_deterministic", lambda x: answers.append(ask(x)) or ask(x))
    inputs = qkv(Case(sq=1000, skv=1000))
    wanted = step(lambda *x: treadle.attention(*x, deterministic=True), inputs)[1:]
    out = treadle.attention(*inputs)
    torch.use_deterministic_algorithms(True)
    for _ in range(5):
        assert all_equal(torch.autograd.grad(out, inputs, noise_like(out), True), wanted)
    assert answers == [True] * 5


@pytest.mark.parametrize("name", ["out", "lse"])
def test_a_given_result_is_refused_with_grad(name: str) -> None:
    given = dict(zip(("out", "lse"), with_lse(PLAIN.arguments()), strict=True))
    with pytest.raises(treadle.InvalidArgumentError, match=f"^{name} is given while"):
        treadle.attention(*qkv(), **{name: given[name]})


def test_a_given_gradient_is_refused_with_grad() -> None:
    q, k, v = qkv()
    out, lse = treadle.attention(q, k, v, return_lse=True)
    with pytest.raises(treadle.InvalidArgumentError, match=r"^grad_k is given while"):
        treadle.attention_backward(q, k, v, out, lse, out, grad_k=torch.empty_like(k))


def test_slopes_that_require_grad_are_refused() -> None:
    slopes = torch.ones(2, device=device.MEMORY, requires_grad=True)
    with pytest.raises(treadle.UnsupportedError, match=r"^alibi_slopes requires grad"):
        treadle.attention(**PLAIN.arguments(), alibi_slopes=slopes)


@pytest.mark.devices("cpu")
def test_grad_is_refused_beside_arrays_of_another_library() -> None:
    x, array = torch.ones(1, 2, 1, 8, requires_grad=True), np.ones((1, 2, 1, 8), "float32")
    with pytest.raises(treadle.InvalidArgumentError, match=r"^k is a ndarray"):
        treadle.attention(x, array, x)
    with pytest.raises(treadle.UnsupportedError, match=r"^k requires grad"):
        treadle.attention(array, x, array)


def test_second_and_forward_derivatives_are_refused() -> None:
    q, k, v = qkv()
    (gradient,) = torch.autograd.grad(treadle.attention(q, k, v).sum(), q, create_graph=True)
    with pytest.raises(treadle.UnsupportedError, match="no second derivative"):
        gradient.sum().backward()
    q, k, v = (x.detach() for x in (q, k, v))
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward mode"):
        treadle.attention(forward_ad.make_dual(q, q), k, v)


def test_an_input_changed_before_the_backward_is_noticed() -> None:
    q, k, v = qkv()
    out = treadle.attention(q, k, v)
    k.detach().zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


@pytest.mark.devices("cuda")
def test_a_step_takes_no_more_memory_than_pytorch_flash_attention() -> None:
    def peak(function: Callable[..., Tensor]) -> int:
        torch.cuda.reset_peak_memory_stats()
        torch.autograd.grad(function(*inputs), inputs, arriving)
        return int(torch.cuda.max_memory_allocated() - before)

    def flash(*tensors: Tensor) -> Tensor:
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            heads_first = (x.transpose(1, 2) for x in tensors)
            return functional.scaled_dot_product_attention(*heads_first).transpose(1, 2)

    inputs = qkv(Case(batch=2, heads=8, sq=4096, skv=4096))
    arriving = noise_like(inputs[0])
    before = torch.cuda.memory_allocated()
    assert peak(treadle.attention) <= 1.05 * peak(flash)
