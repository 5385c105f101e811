"""PyTorch's own attention functions while Treadle is active.

Without a GPU, the same overrides stand under the dispatcher's CPU keys.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import pytest
import torch
import torch.nn.attention as registry
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.varlen import AuxRequest, varlen_attn
from torch.nn.functional import scaled_dot_product_attention

import treadle
import treadle.torch
from harness import device, process
from harness.autograd import check_autograd, leaves, noise_like, served
from harness.case import Case
from harness.check import assert_matches
from harness.reference import Arguments
from treadle.torch import _overrides, _stock_calls

pytestmark = [pytest.mark.devices("cpu", "cuda"), pytest.mark.timeout(300, method="thread")]

Dense = functools.partial(Case, batch=2, layout="bhsd", storage="bshd", diagonal="top_left")
Packed = functools.partial(Case, q_offsets=(0, 30, 30, 70), kv_offsets=(0, 40, 60, 150))
OPERATORS = (
    "aten::scaled_dot_product_attention",
    "torch_attn::_varlen_attn",
    "torch_attn::_varlen_attn_backward",
)


@pytest.fixture(autouse=True)
def _inactive_afterwards() -> Iterator[None]:
    yield
    treadle.torch.deactivate()


@pytest.fixture
def active(monkeypatch: pytest.MonkeyPatch) -> None:
    if device.NAME == "cpu":
        on_cpu = functools.partial(_overrides.Overrides, "CPU")
        monkeypatch.setitem(registry._registry._FLASH_ATTENTION_IMPLS, "TREADLE", on_cpu)
    treadle.torch.activate()


while_active = pytest.mark.usefixtures("active")


def sdpa(arguments: Arguments, **options: Any) -> Tensor:
    q, k, v = (arguments[name] for name in "qkv")
    return scaled_dot_product_attention(
        q,
        k,
        v,
        arguments.get("bias"),
        is_causal=arguments["causal"],
        scale=arguments["scale"],
        **{"enable_gqa": True, **options},
    )


def varlen(arguments: Arguments) -> Any:
    left, right = (-1 if side is None else side for side in arguments["window"])
    return varlen_attn(
        *(arguments[name] for name in ("q", "k", "v", "q_offsets", "kv_offsets")),
        40,
        90,
        return_aux=AuxRequest(lse=True),
        scale=arguments["scale"],
        window_size=(left, right),
    )


def test_importing_registers_and_activates_nothing() -> None:
    script = """
import treadle
treadle.torch
import torch.nn.attention as registry
print("TREADLE" in registry.list_flash_attention_impls(), registry.current_flash_attention_impl())
"""
    assert process.output("-c", script) == "True None\n"


def test_deactivating_restores_everything() -> None:
    def state() -> list[object]:
        tables = [torch._C._dispatch_dump_table(name) for name in OPERATORS]
        tag = torch.compiler.config.cache_key_tag
        return [*tables, tag, registry.current_flash_attention_impl()]

    before = state()
    for activate, deactivate in [
        (treadle.torch.activate, registry.restore_flash_attention_impl),
        (lambda: registry.activate_flash_attention_impl("TREADLE"), treadle.torch.deactivate),
    ]:
        activate()
        activate()
        assert all(now != then for now, then in zip(state(), before, strict=True))
        deactivate()
        assert state() == before


@pytest.mark.devices("cpu")
@pytest.mark.parametrize(
    ("capability", "rocm", "is_served"),
    [((7, 5), None, False), ((8, 0), None, True), ((12, 1), None, True), ((9, 4), "7.0", False)],
)
def test_cuda_calls_reach_treadle_from_ampere_on(
    monkeypatch: pytest.MonkeyPatch, capability: tuple[int, int], rocm: str | None, is_served: bool
) -> None:
    monkeypatch.setattr(torch.version, "hip", rocm)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(_stock_calls, "_has_engine", _stock_calls._has_engine.__wrapped__)
    treadle.torch.activate()
    with FakeTensorMode() as mode:
        x = torch.empty(70, 2, 64, dtype=torch.bfloat16, device="cuda")
        offsets = torch.empty(3, dtype=torch.int32, device="cuda")
        seen, dispatch = [], mode.dispatch
        monkeypatch.setattr(mode, "dispatch", lambda op, *a: seen.append(op) or dispatch(op, *a))
        varlen_attn(x, x, x, offsets, offsets, 70, 70)
        if is_served:  # PyTorch's own choice of a backend would ask the GPU.
            scaled_dot_product_attention(x, x, x)
    assert seen.count(torch.ops.treadle.attention.default) == 2 * is_served


@while_active
@pytest.mark.parametrize(
    "case",
    [
        Dense(scale=0.3),
        Dense(causal=True, heads=4, k_heads=2),
        Dense(bias="bk", bias_dtype=torch.bool),
        Dense(bias="hqk", heads=4, k_heads=2),
    ],
    ids=repr,
)
def test_sdpa_runs_on_treadle_both_ways(case: Case) -> None:
    check_autograd(case.arguments(), sdpa)


@while_active
def test_sdpa_means_what_it_does_in_pytorch() -> None:
    arguments = Dense(causal=True, heads=4, k_heads=1).arguments()
    unbatched = arguments | {name: arguments[name][0] for name in "qkv"}
    for given in (arguments, unbatched):
        with served(1):
            out = sdpa(given, enable_gqa=False)
        with served(0), sdpa_kernel(SDPBackend.MATH):
            stock = sdpa(given, enable_gqa=False)
        assert out.shape == stock.shape
        torch.testing.assert_close(out, stock, rtol=2**-7, atol=2**-6)


@while_active
def test_sdpa_dropout_follows_the_generator() -> None:
    arguments = Dense().arguments()
    torch.manual_seed(3)
    dropout = {"dropout": 0.5, "rng_state": torch.randint(2**62, (2,), device=device.MEMORY)}
    torch.manual_seed(3)
    check_autograd(arguments | dropout, lambda given: sdpa(given, dropout_p=0.5))


@while_active
@pytest.mark.parametrize(
    "context",
    [
        torch.inference_mode,
        lambda: sdpa_kernel(SDPBackend.FLASH_ATTENTION),
        lambda: sdpa_kernel(SDPBackend.CUDNN_ATTENTION),
    ],
)
def test_sdpa_is_served_in_inference_mode_and_as_any_fused_backend(context: Any) -> None:
    arguments = Dense().arguments()
    with served(1), context():
        out = sdpa(arguments)
    assert_matches(arguments, out)


@while_active
def test_a_module_under_autocast_is_served() -> None:
    module = torch.nn.MultiheadAttention(128, 2, device=device.MEMORY)
    x = torch.randn(70, 2, 128, device=device.MEMORY)
    with served(1, 1):
        with torch.autocast(device.MEMORY.type, torch.bfloat16):
            out, _ = module(x, x, x, need_weights=False)
        out.sum().backward()
    assert module.in_proj_weight.grad.any()


@while_active
def test_wide_heads_are_served() -> None:
    check_autograd(Dense(d=512).arguments(), sdpa)


@while_active
@pytest.mark.parametrize("case", [Dense(dtype=torch.float32), Dense(d=520), Dense(d=20)], ids=repr)
def test_the_rest_stays_with_pytorch(case: Case) -> None:
    def step() -> list[Tensor]:
        inputs = leaves(arguments)
        out = sdpa(arguments | inputs)
        with torch.inference_mode():
            inferred = sdpa(arguments)
        # The other gradients are added up in any order.
        return [out, inferred, *torch.autograd.grad(out, inputs["v"], noise_like(out))]

    arguments = case.arguments()
    with served(0):
        while_overridden = step()
    treadle.torch.deactivate()
    torch.testing.assert_close(while_overridden, step())


@while_active
def test_errors_and_function_transforms_stay_with_pytorch() -> None:
    arguments = Dense(heads=4, k_heads=2).arguments()
    with served(0):
        with pytest.raises(RuntimeError, match="must match the size"):
            sdpa(arguments, enable_gqa=False)
        assert torch.func.grad(lambda q: sdpa(arguments | {"q": q}).sum())(arguments["q"]).any()


@while_active
def test_a_backward_after_deactivating_still_runs_on_treadle() -> None:
    def call(arguments: Arguments) -> Tensor:
        out = sdpa(arguments)
        treadle.torch.deactivate()
        return out

    check_autograd(Dense().arguments(), call)


@while_active
@pytest.mark.parametrize(
    "case", [Packed(scale=0.3), Packed(window=(None, 0)), Packed(window=(20, 3))], ids=repr
)
def test_varlen_attn_runs_on_treadle_both_ways(case: Case) -> None:
    check_autograd(case.arguments(), varlen)


@while_active
def test_varlen_attn_has_a_backward_operator() -> None:
    arguments = Packed(causal=True).arguments()
    tensors = [arguments[name] for name in "qkv"]
    batch = (arguments["q_offsets"], arguments["kv_offsets"], 40, 90, True)
    with served(1, 1):
        out, lse, state = torch.ops.torch_attn._varlen_attn(*tensors, *batch)
        got = torch.ops.torch_attn._varlen_attn_backward(out, *tensors, out, lse, *batch, state)
    wanted = treadle.attention_backward(**arguments, out=out, lse=lse, grad_out=out)
    torch.testing.assert_close(got, (wanted.q, wanted.k, wanted.v))


@pytest.mark.devices("cuda")
@while_active
def test_varlen_attn_means_what_it_does_in_pytorch() -> None:
    arguments = Packed(window=(None, 0)).arguments()
    results = varlen(arguments)
    treadle.torch.deactivate()
    with served(0):
        torch.testing.assert_close(results, varlen(arguments), rtol=2**-7, atol=2**-6)


@while_active
@pytest.mark.parametrize(
    ("call", "case"), [(sdpa, Dense(bias="hqk", heads=4, k_heads=2)), (varlen, Packed())]
)
def test_compiled_calls_are_served(call: Any, case: Case) -> None:
    function = torch.compile(call, fullgraph=True, dynamic=True, backend="aot_eager")
    arguments = case.arguments()
    check_autograd(arguments, function)
    with served(1), torch.inference_mode():
        function(arguments)


@while_active
@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
def test_a_compiled_function_follows_activation(mode: Any) -> None:
    function, arguments = torch.compile(sdpa, fullgraph=True), Dense().arguments()
    for switch, calls in [(treadle.torch.activate, 1), (treadle.torch.deactivate, 0)] * 2:
        switch()
        with served(calls), mode():
            out = function(arguments)
        assert_matches(arguments, out)
