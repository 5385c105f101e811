"""The causal convolutions' functions: autograd, torch.compile, errors, and others' names."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import float32

import treadle
from harness import device
from harness.causal_conv import ENGINE, FIRST, FLOATS, LAST, Case, back_to_back
from treadle.bench import conv1d
from treadle.bench.contest import time_contenders
from treadle.bench.results import Result
from treadle.bench.timing import Schedule
from treadle.cudnn import ops
from treadle.fla.modules import convolution

pytestmark = pytest.mark.devices("cpu", "cuda")

RICH = Case(offsets=(0, 1, 40, 75), initial=True, final=True, dtype=float32)
CASES = [RICH, Case("b2b", order=FIRST, width=3), Case("fft", width=300, order=FIRST)]


def forward(form, x, weight, bias=None, mixer=None, state=None, offsets=None):
    if form == "b2b":
        return (treadle.b2b_causal_conv1d(x, weight, mixer, bias),)
    if form == "fft":
        return (treadle.fft_causal_conv1d(x, weight),)
    return ops.causal_conv1d(
        x, weight, bias, "silu", cu_seqlens=offsets, initial_states=state, return_final_states=True
    )


def zeros(*shape, dtype=float32):
    return torch.zeros(shape, dtype=dtype, device=device.MEMORY)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.form)
@pytest.mark.parametrize("compiled", [False, True])
def test_autograd(case, compiled):
    inputs = case.inputs()
    arguments = {name: x.detach() for name, x in inputs.items() if not name.startswith("grad")}
    leaves = {name: arguments[name].requires_grad_() for name in FLOATS if name in arguments}
    function = torch.compile(forward, fullgraph=True, backend="aot_eager") if compiled else forward
    results = function(case.form, **arguments)
    assert treadle.last_engine() == ENGINE
    seeds = [inputs[name] for name in ("grad_out", "grad_state")[: len(results)]]
    gradients = torch.autograd.grad(results, list(leaves.values()), seeds)
    found = dict(zip(("out", "final"), (x.detach() for x in results), strict=False))
    case.compare(inputs, found | dict(zip(leaves, gradients, strict=True)))


@pytest.mark.parametrize("order", [FIRST, LAST])
def test_the_result_is_laid_out_like_x(order):
    inputs = Case(order=order).inputs()
    for weight in (inputs["weight"], inputs["weight"].detach().requires_grad_()):
        assert treadle.causal_conv1d(inputs["x"], weight).stride() == inputs["x"].stride()


def test_the_final_state_alone_has_a_gradient():
    x = zeros(1, 2, 5).requires_grad_()
    treadle.causal_conv1d(x, zeros(2, 3), return_final_state=True)[1].sum().backward()
    assert x.grad.tolist() == [[[0, 0, 0, 1, 1]] * 2]


@pytest.mark.parametrize("compiled", [False, True])
def test_decoding_continues_a_prefill(compiled):
    inputs = Case(dtype=float32, tokens=9).inputs()
    x, weight, bias = inputs["x"], inputs["weight"], inputs["bias"]
    whole = treadle.causal_conv1d(x, weight, bias, activation="silu")
    _, state = treadle.causal_conv1d(x[..., :2], weight, return_final_state=True, state_length=4)
    step = ops.causal_conv1d_update
    step = torch.compile(step, fullgraph=True, backend="aot_eager") if compiled else step
    for token in range(2, 9):
        out = step(x[..., token].contiguous(), state, weight, bias, "silu")
        torch.testing.assert_close(out, whole[..., token])
    assert torch.equal(state, x[..., -4:])


@pytest.mark.devices("cpu")
def test_numpy_arrays():
    x, weight = np.arange(1.0, 6).reshape(1, 1, 5), np.array([[10.0, 1]])
    out, state = treadle.causal_conv1d(x, weight, return_final_state=True)
    assert (out.tolist(), state.tolist()) == ([[[1, 12, 23, 34, 45]]], [[[5]]])
    assert treadle.fft_causal_conv1d(x, weight).round(9).tolist() == [[[10, 21, 32, 43, 54]]]


def test_cudnns_block_takes_filters_too_wide_to_fuse():
    inputs = Case("b2b", mixer_width=20, order=FIRST, dtype=float32).inputs()
    arguments = [inputs[name] for name in ("x", "weight", "mixer", "bias")]
    wanted = back_to_back(*(x.double() for x in arguments)).float()
    torch.testing.assert_close(ops.b2b_causal_conv1d(*arguments), wanted, rtol=1e-5, atol=1e-4)
    if ENGINE == "cuda":
        with pytest.raises(treadle.UnsupportedError, match="at most 8"):
            treadle.b2b_causal_conv1d(*arguments)


def test_cudnns_final_states_out():
    x, given = zeros(2, 3, 5) + 1, zeros(2, 3, 2)
    _, state = ops.causal_conv1d(x, zeros(3, 3), return_final_states=True, final_states_out=given)
    assert state is given
    assert given.eq(1).all()


def test_flas_functions():
    case = replace(RICH, extra_columns=1)
    inputs = case.inputs()
    x, weight, bias, residual = (
        inputs["x"].mT,
        inputs["weight"],
        inputs["bias"],
        inputs["grad_out"].mT,
    )
    options = {"activation": "swish", "cu_seqlens": inputs["offsets"]}
    out, state = convolution.causal_conv1d(x, weight, bias, None, inputs["state"], True, **options)
    assert out.is_contiguous()
    case.compare(inputs, {"out": out.mT, "final": state})
    added, absent = convolution.causal_conv1d(x, weight, bias, residual, inputs["state"], **options)
    assert torch.equal(added, out + residual)
    assert absent is None

    whole, _ = convolution.causal_conv1d(x, weight, bias, residual)
    _, cache = convolution.causal_conv1d(x[:, :-1], weight, output_final_state=True)
    last, same = convolution.causal_conv1d_update(x[:, -1:], cache, residual[:, -1:], weight, bias)
    torch.testing.assert_close(last, whole[:, -1:])
    assert same is cache
    assert torch.equal(cache, x[:, -4:].mT)


BAD = [
    ({"x": (3, 5)}, "x has (dims|shape)"),
    ({"weight": (4, 3)}, "needs 3 channels"),
    ({"weight": (3, 0)}, "width of at least 1"),
    ({"weight": (3,)}, r"needs \(channels, width\)"),
    ({"bias": (4,)}, r"bias has dims \(4\)"),
    ({"initial_state": (2, 3, 1)}, "needs at least 2"),
    ({"initial_state": (1, 3, 2)}, r"needs \(2, 3, 2\)"),
    ({"offsets": (3,)}, "batch must be 1"),
    ({"sequence_ids": (2, 4)}, r"needs \(2, 5\)"),
    ({"sequence_ids": (2, 5), "initial_state": (2, 3, 2)}, "use offsets"),
    ({"sequence_ids": (2, 5), "return_final_state": True}, "use offsets"),
    ({"activation": "relu"}, "activation is 'relu'"),
    ({"state_length": -1, "return_final_state": True}, "length is -1"),
    ({"weight": None}, "weight"),
]


@pytest.mark.parametrize(("changes", "message"), BAD)
@pytest.mark.parametrize("differentiated", [False, True])
def test_bad_input(changes, message, differentiated):
    arguments = {"x": (2, 3, 5), "weight": (3, 3)} | changes
    for name, value in arguments.items():
        if isinstance(value, tuple):
            integers = name in ("offsets", "sequence_ids")
            arguments[name] = zeros(*value, dtype=torch.int32 if integers else float32)
    arguments["x"].requires_grad_(differentiated)
    with pytest.raises(treadle.InvalidArgumentError, match=message):
        treadle.causal_conv1d(**arguments)


def test_bad_input_to_the_other_forms():
    x, weight = zeros(2, 3), zeros(3, 3)
    for state, message in [
        (zeros(1, 3, 2), "state has dims"),
        (zeros(2).expand(2, 3, 2), "overlaps"),
    ]:
        with pytest.raises(treadle.InvalidArgumentError, match=message):
            treadle.causal_conv1d_update(x, state, weight)
    with pytest.raises(treadle.InvalidArgumentError, match="multiple of 3"):
        treadle.b2b_causal_conv1d(zeros(1, 4, 5), zeros(4, 2), zeros(1, 2), zeros(1))
    with pytest.raises(treadle.UnsupportedError, match="no backward pass"):
        treadle.causal_conv1d_update(x, zeros(2, 3, 2), weight.requires_grad_())


@pytest.mark.devices("cuda")
def test_a_cuda_graph_reads_new_offsets():
    inputs = RICH.inputs()
    arguments = {name: x for name, x in inputs.items() if not name.startswith("grad")}
    forward("direct", **arguments)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out, final = forward("direct", **arguments)
    inputs["offsets"].copy_(torch.tensor([0, 30, 30, 70]))
    graph.replay()
    RICH.compare(inputs, {"out": out, "final": final})


@pytest.mark.devices("cpu")
@pytest.mark.parametrize("form", [conv1d.DIRECT, conv1d.UPDATE, conv1d.B2B, conv1d.FFT])
def test_the_benchmarks_work_agrees_with_pytorch(form):
    is_update = form == conv1d.UPDATE
    work = conv1d.Work(form, 2, 1 if is_update else 20, 6, 3, not is_update, dtype=float32)
    result, inputs = Result(work.name), work.inputs("cpu", 0)
    time_contenders(result, conv1d.entries(work, ["torch"], inputs), Schedule(1, 0.001, 0), "cpu")
    assert result.error is None
    assert list(result.differences) == ["torch"]
    assert conv1d.random_work(3) == conv1d.random_work(3) != conv1d.random_work(4)
