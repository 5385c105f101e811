"""The PyTorch operators, and treadle.attention under tracers."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any
from unittest import mock

import pytest
import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import treadle
import treadle.torch
from harness import device, process
from harness.autograd import check_autograd, leaves, noise_like, served
from harness.case import Case
from harness.check import assert_matches
from harness.reference import Arguments
from treadle import _core
from treadle._options import Options
from treadle.flash_attn import flash_attn_func

pytestmark = [pytest.mark.devices("cpu", "cuda"), pytest.mark.timeout(300, method="thread")]

TRANSPOSED = Case(batch=2, layout="bhsd", storage="bshd", heads=4, k_heads=2, causal=True)
RICH = Case(batch=2, bias="hk", sinks=True, dropout=0.25)
PACKED = Case(q_offsets=(0, 30, 30, 70), kv_offsets=(0, 20, 60, 150), causal=True)

# Calls Treadle for the first time inside a compiled function.
FIRST_CALL = """
import {imports}

@torch.compile(fullgraph=True, backend="aot_eager")
def attend(x):
    return treadle.attention(x, x, x)

x = torch.ones(1, 8, 2, 64, dtype=torch.bfloat16, device="{device}", requires_grad=True)
attend(x).sum().backward()
print(x.grad.mean().item(), *treadle.engine_calls().values())
"""


@pytest.fixture(autouse=True)
def _fresh_compiler() -> Iterator[None]:
    yield
    torch.compiler.reset()


def with_lse(arguments: Arguments) -> Any:
    return treadle.attention(**arguments, return_lse=True)


def compiled(function: Any) -> Any:
    return torch.compile(function, fullgraph=True, backend="aot_eager")


def operator_options(arguments: Arguments) -> Options:
    given = {name: arguments[name] for name in Options._fields if name in arguments}
    return Options(**given, deterministic=True)


@pytest.mark.parametrize("case", [TRANSPOSED, RICH, PACKED], ids=repr)
def test_the_operators_pass_opcheck(case: Case) -> None:
    arguments = case.arguments()
    learned = arguments | leaves(arguments)
    inputs = (*(learned[name] for name in "qkv"), *operator_options(learned))
    torch.library.opcheck(torch.ops.treadle.attention.default, inputs)

    out, lse = with_lse(arguments)
    results = (out, lse, noise_like(out), noise_like(lse), case.bias is not None, case.sinks)
    inputs = (*(arguments[name] for name in "qkv"), *results, *operator_options(arguments))
    torch.library.opcheck(torch.ops.treadle.attention_backward.default, inputs)


@pytest.mark.parametrize("case", [RICH, PACKED], ids=repr)
def test_a_compiled_call_matches(case: Case) -> None:
    check_autograd(case.arguments(), compiled(with_lse))


@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_margin_reaches_both_passes(is_compiled: bool) -> None:
    def attend(given: Arguments) -> Any:
        return flash_attn_func(given["q"], given["k"], given["v"], sm_margin=5)

    with (
        mock.patch.object(_core, "attention", wraps=_core.attention) as forward,
        mock.patch.object(_core, "attention_backward", wraps=_core.attention_backward) as backward,
    ):
        check_autograd(Case().arguments(), compiled(attend) if is_compiled else attend)
    assert [Options(*x.call_args_list[0].args[3]).sm_margin for x in (forward, backward)] == [5, 5]


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_one_graph_serves_transposed_inputs_of_any_length(backend: str) -> None:
    attend = torch.compile(with_lse, fullgraph=True, dynamic=True, backend=backend)
    for length, stance in ((50, "default"), (70, "fail_on_recompile")):
        arguments = replace(TRANSPOSED, sq=length, skv=length + 9).arguments()
        with torch.compiler.set_stance(stance):
            gradients = check_autograd(arguments, attend)
        assert gradients["q"].stride() == arguments["q"].stride()


@pytest.mark.parametrize("storage", ["bshd", "bhsd", "sbhd", "hsbd", "dbsh"])
def test_traced_strides_are_those_of_an_eager_call(storage: str) -> None:
    arguments = Case(batch=3, storage=storage, gaps=True).arguments()
    arguments["k"] = arguments["k"][:1].expand_as(arguments["k"])

    def strides(q: Tensor, k: Tensor, v: Tensor) -> list[tuple[int, ...]]:
        out, lse = treadle.attention(q, k, v, return_lse=True)
        gradients = treadle.attention_backward(q, k, v, out, lse, out)
        return [x.stride() for x in (out, lse, gradients.q, gradients.k, gradients.v)]

    real = [arguments[name] for name in "qkv"]
    wanted = strides(*real)
    with FakeTensorMode() as mode, served(0):
        assert strides(*map(mode.from_tensor, real)) == wanted


@pytest.mark.parametrize("imports", ["treadle, torch", "torch, treadle"])
def test_the_first_call_may_be_a_compiled_one(imports: str) -> None:
    script = FIRST_CALL.format(imports=imports, device=device.MEMORY.type)
    assert process.output("-c", script) == "1.0 1 1\n"


def test_compiled_dropout_draws_as_eager_dropout_does() -> None:
    def attend(arguments: Arguments) -> Any:
        return treadle.attention(**arguments, dropout=0.5)

    arguments, outputs = Case().arguments(), []
    for function in (attend, compiled(attend)):
        torch.manual_seed(3)
        outputs.append(torch.stack([function(arguments), function(arguments)]))
    assert torch.equal(*outputs)
    assert not torch.equal(*outputs[1])


def test_a_compiled_call_follows_autocast() -> None:
    arguments = Case(dtype=torch.float32).arguments()
    with torch.autocast(device.MEMORY.type, torch.bfloat16):
        out, lse = compiled(with_lse)(arguments)
    assert out.dtype == torch.bfloat16
    assert_matches(arguments | {name: arguments[name].bfloat16() for name in "qkv"}, out, lse)


def test_a_compiled_function_returns_gradients() -> None:
    def both_passes(q: Tensor, k: Tensor, v: Tensor) -> treadle.Gradients:
        out, lse = treadle.attention(q, k, v, return_lse=True)
        return treadle.attention_backward(q, k, v, out, lse, q, deterministic=True)

    inputs = [Case().arguments()[name] for name in "qkv"]
    traced, eager = compiled(both_passes)(*inputs), both_passes(*inputs)
    torch.testing.assert_close(vars(traced), vars(eager), rtol=0, atol=0)


def test_compiled_calls_write_to_given_results() -> None:
    def both_passes(q: Tensor, k: Tensor, v: Tensor, out: Tensor, grad_k: Tensor) -> None:
        _, lse = treadle.attention(q, k, v, out=out, return_lse=True)
        treadle.attention_backward(q, k, v, out, lse, q, grad_k=grad_k, deterministic=True)

    q, k, v = (Case().arguments()[name] for name in "qkv")
    eager, traced = ([torch.zeros_like(q), torch.zeros_like(k)] for _ in range(2))
    both_passes(q, k, v, *eager)
    compiled(both_passes)(q, k, v, *traced)
    torch.testing.assert_close(traced, eager, rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:.*(torch.jit|batching rule)")
def test_other_tracers_and_transforms_see_the_operator() -> None:
    def attend(q: Tensor, k: Tensor, v: Tensor) -> Any:
        return treadle.attention(q, k, v)

    example, inputs = ([Case(seed=seed).arguments()[x] for x in "qkv"] for seed in (0, 1))
    wanted = attend(*inputs)
    assert torch.equal(make_fx(attend)(*example)(*inputs), wanted)
    assert torch.equal(torch.jit.trace(attend, example)(*inputs), wanted)
    assert torch.equal(torch.vmap(attend)(*(x[None] for x in inputs))[0], wanted)
    assert attend(*(x.to("meta") for x in inputs)).shape == wanted.shape
