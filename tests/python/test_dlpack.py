"""Arrays of other libraries, and the DLPack protocol."""

import gc
import weakref
from typing import Any

import numpy as np
import pytest
import torch

import treadle
from harness import emulator
from harness.case import Case
from harness.check import assert_matches, poisoned_results
from harness.memory import is_untouched
from harness.reference import Arguments
from treadle import _frameworks

on_cpu = pytest.mark.devices("cpu")

SMALL = Case(batch=2, heads=4, k_heads=2, sq=20, skv=33, causal=True, dtype=torch.float16)
PACKED = Case(q_offsets=(0, 9, 60), kv_offsets=(0, 9, 150), dtype=torch.float16)


class Bare:
    """An array of an unknown library, which has nothing but the protocol."""

    def __init__(self, array: Any) -> None:
        self.array = array
        self.requests: list[dict[str, Any]] = []

    def __dlpack_device__(self) -> Any:
        return self.array.__dlpack_device__()

    def __dlpack__(self, **request: Any) -> Any:
        self.requests.append(request)
        return self.array.__dlpack__(**request)


class Legacy(Bare):
    def __dlpack__(self, stream: int | None = None) -> Any:  # type: ignore[override]
        return self.array.__dlpack__(stream=stream)


class Standard(Bare):
    """An array of a library that follows the array API standard."""

    def __array_namespace__(self) -> Any:
        return np


def convert(arguments: Arguments, wrap: Any) -> Arguments:
    return {name: wrap(x) if isinstance(x, torch.Tensor) else x for name, x in arguments.items()}


def as_numpy(arguments: Arguments) -> Arguments:
    return convert(arguments, torch.Tensor.numpy)


@on_cpu
@pytest.mark.parametrize(
    "case", [SMALL, PACKED, Case(storage="bhsd", dtype=torch.float64)], ids=str
)
def test_numpy_in_gives_numpy_out(case: Case) -> None:
    arguments = case.arguments()
    out, lse = treadle.attention(**as_numpy(arguments), return_lse=True)
    assert type(out) is type(lse) is np.ndarray
    assert out.flags.writeable
    assert out.strides[-3:] == arguments["q"].numpy().strides[-3:]
    assert_matches(arguments, torch.from_numpy(out), torch.from_numpy(lse))


@on_cpu
@pytest.mark.parametrize("name", ["q", "k", "bias", "kv_lengths", "out", "lse"])
def test_negative_strides_go_through_a_copy(name: str) -> None:
    arguments = Case(kv_lengths=(9, 100), bias="bk", dtype=torch.float32).arguments()
    arrays = as_numpy(arguments | poisoned_results(arguments))
    arrays[name] = arrays[name][::-1].copy()[::-1]
    out, lse = treadle.attention(**arrays)
    assert out is arrays["out"]
    assert lse is arrays["lse"]
    assert_matches(arguments, torch.from_numpy(out.copy()), torch.from_numpy(lse.copy()))


@pytest.mark.devices("cpu", "cuda")
def test_a_torch_output_with_an_inner_stride_is_filled() -> None:
    arguments = SMALL.arguments()
    both = arguments["q"].new_full((*arguments["q"].shape, 2), 7)
    assert_matches(arguments, treadle.attention(**arguments, out=both[..., 0]))
    assert (both[..., 1] == 7).all()


@on_cpu
@pytest.mark.parametrize("name", ["k", "out"])
def test_an_array_that_cannot_be_copied_is_refused(name: str) -> None:
    arguments = SMALL.arguments()
    arrays = as_numpy(arguments | poisoned_results(arguments))
    arrays[name] = Bare(arrays[name][::-1])
    with pytest.raises(treadle.InvalidArgumentError, match=rf"^{name} has strides \(-.*contiguous"):
        treadle.attention(**arrays)


@on_cpu
def test_read_only_arrays_are_read_but_not_written() -> None:
    arguments = SMALL.arguments()
    results = poisoned_results(arguments)
    arrays = as_numpy(arguments | results)
    arrays["q"].flags.writeable = arrays["out"].flags.writeable = False
    with pytest.raises(treadle.InvalidArgumentError, match=r"^out is read-only"):
        treadle.attention(**arrays)
    assert is_untouched(results["out"])
    assert_matches(arguments, torch.from_numpy(treadle.attention(**arrays | {"out": None})[0]))


@on_cpu
def test_a_jax_array_is_not_written_though_its_export_allows_it() -> None:
    stand_in = type("ArrayImpl", (Legacy,), {"__module__": "jaxlib._jax"})
    arguments = SMALL.arguments()
    with pytest.raises(treadle.InvalidArgumentError, match=r"^out is read-only"):
        treadle.attention(**arguments, out=stand_in(poisoned_results(arguments)["out"]))


@pytest.mark.devices("cpu", "cuda")
@pytest.mark.parametrize("producer", [Bare, Legacy])
@pytest.mark.parametrize("case", [Case(), PACKED], ids=str)
def test_an_unknown_library_gets_dlpack_arrays(producer: type[Bare], case: Case) -> None:
    arguments = case.arguments()
    results = treadle.attention(**convert(arguments, producer), return_lse=True)
    assert not any(isinstance(result, torch.Tensor) for result in results)
    out, lse = map(torch.from_dlpack, results)
    del results
    assert_matches(arguments, out, lse)


@pytest.mark.devices("emulator")
def test_results_made_on_the_gpu_can_be_passed_back() -> None:
    arguments = Case(q_lengths=(50,)).arguments()
    second = poisoned_results(arguments)
    with emulator.on_device(arguments | {"second": second["out"]}) as arrays:
        target = arrays.pop("second")
        first = treadle.attention(**arrays)
        assert first.__dlpack_device__() == (emulator.DLPACK_CUDA, 0)
        # With one visible key, attention copies V.
        treadle.attention(first, first, first, window=(0, 0), out=target)
    assert_matches(arguments, second["out"])


@on_cpu
def test_results_go_to_the_array_namespace_of_q() -> None:
    arguments = SMALL.arguments()
    out = treadle.attention(**arguments | {"q": Standard(arguments["q"])})
    assert type(out) is np.ndarray
    assert_matches(arguments, torch.from_numpy(out))


@on_cpu
def test_every_export_is_released() -> None:
    arrays = [np.zeros((1, 4, 1, 8), np.float32) for _ in range(4)]
    watched = [weakref.ref(array) for array in arrays]
    treadle.attention(Bare(arrays[0]), Legacy(arrays[1]), arrays[2])
    with pytest.raises(treadle.InvalidArgumentError):
        treadle.attention(arrays[0], arrays[1], arrays[3], softcap=-1)
    del arrays
    gc.collect()
    assert [array() for array in watched] == [None] * 4


@pytest.mark.devices("emulator")
@pytest.mark.parametrize("stream", [None, 0])
def test_a_gpu_producer_is_told_the_stream(stream: int | None) -> None:
    arguments = Case().arguments()
    with emulator.on_device(arguments | poisoned_results(arguments)) as arrays:
        spies = {name: Bare(arrays[name]) for name in ("q", "v", "out")}
        treadle.attention(**arrays | spies, stream=stream)
    # DLPack's number for the default stream.
    assert [spy.requests[0]["stream"] for spy in spies.values()] == [1, 1, 1]


@on_cpu
def test_a_cpu_producer_is_told_no_stream() -> None:
    arguments = convert(SMALL.arguments(), Bare)
    treadle.attention(**arguments, stream=5)
    assert "stream" not in arguments["q"].requests[0]


@pytest.mark.devices("emulator")
def test_arrays_on_different_devices_are_refused() -> None:
    arguments = Case().arguments()
    with (
        emulator.on_device(arguments) as arrays,
        pytest.raises(treadle.InvalidArgumentError, match="k is on the CPU, but q is on cuda:0"),
    ):
        treadle.attention(**arrays | {"k": arguments["k"]})


@on_cpu
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda k: k.to(torch.int16), treadle.InvalidArgumentError, "has type int16"),
        (lambda k: k.to(torch.float8_e4m3fnuz), treadle.UnsupportedError, "has type float8"),
        (lambda k: k.to("meta"), treadle.InvalidArgumentError, "cannot be read"),
        (lambda k: k.to_sparse(), treadle.InvalidArgumentError, "cannot be read"),
        (lambda k: (k.float() * 1j).conj().imag, treadle.InvalidArgumentError, "is a lazily neg"),
        (lambda k: np.array(["text"]), treadle.InvalidArgumentError, "cannot be read"),
    ],
)
def test_unreadable_arrays_are_named(change: Any, error: type[Exception], message: str) -> None:
    arguments = SMALL.arguments()
    with pytest.raises(error, match=f"^k {message}"):
        treadle.attention(**arguments | {"k": change(arguments["k"])})


@pytest.mark.devices("cpu", "cuda")
@pytest.mark.parametrize("name", ["q", "v", "sinks"])
def test_a_tensor_that_requires_grad_is_not_silently_detached(name: str) -> None:
    arguments = Case(sinks=True).arguments()
    learned = arguments | {name: torch.nn.Parameter(arguments[name])}
    assert treadle.attention(**learned).requires_grad
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            out = treadle.attention(**learned)
            treadle.attention(**learned, out=out)
        assert_matches(arguments, out)


@on_cpu
def test_autograd_notices_an_overwritten_output() -> None:
    arguments = SMALL.arguments()
    out = torch.ones_like(arguments["q"])
    loss = (out * torch.ones(1, requires_grad=True)).sum()
    treadle.attention(**arguments, out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.devices("cpu", "cuda")
def test_a_pytorch_without_the_exchange_api(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(_frameworks.framework_of(torch.Tensor), "exchange_api", None)
    # A new type, since the extension remembers the last one that it saw.
    subclass = type("Subclass", (torch.Tensor,), {})
    arguments = PACKED.arguments()
    out = treadle.attention(**arguments | {"q": arguments["q"].as_subclass(subclass)})
    assert_matches(arguments, out)


@on_cpu
def test_an_evicted_plan_is_built_again() -> None:
    # More lengths than there is room for plans. The mean of 0, 1, ..., n - 1 tells them apart.
    values = np.arange(1100, dtype=np.float64).reshape(1, -1, 1, 1)
    for length in [*range(1, 1100), 1, 2]:
        v = values[:, :length]
        assert treadle.attention(v[:, :1], v, v).item() == pytest.approx((length - 1) / 2)
