"""Sparse attention's functions: autograd, torch.compile, cuDNN's names and the benchmark."""

import numpy as np
import pytest
import torch

import treadle
from harness import device
from harness.autograd import noise_like
from harness.sparse import Reference, SparseCase, assert_within, check_sparse_backward
from treadle.bench import sparse
from treadle.bench.contest import time_contenders
from treadle.bench.results import Result
from treadle.bench.timing import Schedule
from treadle.cudnn import DSA

pytestmark = pytest.mark.devices("cpu", "cuda")

RICH = SparseCase(lengths=(70, 0, 33), sinks=True, scale=0.05)


@pytest.mark.parametrize("case", [RICH, SparseCase()], ids=["rich", "plain"])
@pytest.mark.parametrize("compiled", [False, True])
def test_autograd(case: SparseCase, compiled: bool) -> None:
    def call(given: dict) -> tuple:
        return treadle.sparse_attention(**given, indexer_topk=20, return_statistics=True)

    arguments = case.arguments()
    reference = Reference(arguments)
    leaves = {name: arguments[name].detach().requires_grad_() for name in reference.leaves}
    function = torch.compile(call, fullgraph=True, backend="aot_eager") if compiled else call
    out, statistics = function(arguments | leaves)
    assert treadle.last_engine() == device.ENGINE
    assert not any(x.requires_grad for x in statistics)
    assert_within({"out": out.detach(), **statistics._asdict()}, reference.results(20))
    arriving = noise_like(out)
    gradients = torch.autograd.grad(out, list(leaves.values()), arriving)
    wanted = reference.gradients(out.detach(), arriving, arguments.get("sinks"))
    assert_within(dict(zip(leaves, gradients, strict=True)), wanted)


def test_the_gradient_of_a_sum_has_no_strides() -> None:
    arguments = SparseCase().arguments()
    reference = Reference(arguments)
    leaves = {name: arguments[name].detach().requires_grad_() for name in reference.leaves}
    out = treadle.sparse_attention(**arguments | leaves)
    out.sum().backward()
    wanted = reference.gradients(out.detach(), torch.ones_like(out), None)
    assert_within({name: x.grad for name, x in leaves.items()}, wanted)


def test_cudnns_wrappers_and_their_classes() -> None:
    arguments = RICH.arguments()
    reference = Reference(arguments)
    q, kv, indices, sinks = (arguments[name] for name in ("q", "kv", "indices", "sinks"))
    options = {"topk_length": arguments["lengths"], "softmax_scale": RICH.scale}
    forward = DSA.sparse_attention_forward_wrapper(q, kv, indices, attn_sink=sinks, **options)
    assert list(forward.keys()) == ["out", "max_logits", "lse", "lse_indexer"]
    out, row_max, lse, absent = forward
    assert absent is None
    assert_within({"out": out, "row_max": row_max, "lse": lse}, reference.results(0))

    saved, buffer = (q, kv, out, noise_like(out), lse, sinks, indices), torch.empty_like(kv)
    backward = DSA.sparse_attention_backward_wrapper(*saved, dkv=buffer, **options)
    assert backward["dkv"] is buffer
    gradients = {"q": backward["dq"], "kv": buffer, "sinks": backward["d_sink"]}
    assert_within(gradients, reference.gradients(out, saved[3], sinks))

    operation = DSA.SparseAttentionForward(q, kv, indices, sinks, indexer_topk=70)
    assert operation.check_support()
    given = torch.empty_like(out)
    results = operation.execute(q, kv, indices, attn_sink=sinks, out=given, **options)
    assert results[0] is given
    torch.testing.assert_close(results, (out, row_max, lse, lse))
    operation = DSA.SparseAttentionBackward(*saved, deterministic=True)
    operation.compile()
    assert all(map(torch.equal, operation.execute(*saved, **options), backward))


def test_autocast_reaches_only_our_own_forward_function() -> None:
    arguments = SparseCase(dtype=torch.float16).arguments()
    inputs = [arguments[name] for name in ("q", "kv", "indices")]
    wanted = treadle.sparse_attention(inputs[0].bfloat16(), inputs[1].bfloat16(), inputs[2])
    out, _, lse, _ = DSA.sparse_attention_forward_wrapper(*inputs)
    gradients = treadle.sparse_attention_backward(*inputs, out, lse, out)
    with torch.autocast(out.device.type, torch.bfloat16):
        assert treadle.sparse_attention(*inputs).equal(wanted)
        assert DSA.sparse_attention_forward_wrapper(*inputs)["out"].equal(out)
        buffer = torch.empty_like(inputs[1])
        found = treadle.sparse_attention_backward(*inputs, out, lse, out, grad_kv=buffer)
    assert found[0].equal(gradients[0]) and buffer.equal(gradients[1])


def test_what_has_no_derivative_is_refused() -> None:
    arguments = SparseCase().arguments()
    q = arguments["q"].detach().requires_grad_()
    with pytest.raises(treadle.UnsupportedError, match="FP8 rows have no backward pass"):
        treadle.sparse_attention(q, arguments["kv"].to(torch.float8_e4m3fn), arguments["indices"])
    out = treadle.sparse_attention(**arguments | {"q": q})
    (gradient,) = torch.autograd.grad(out.sum(), q, create_graph=True)
    with pytest.raises(treadle.UnsupportedError, match="no second derivative"):
        gradient.sum().backward()


@pytest.mark.devices("cpu")
def test_numpy_arrays() -> None:
    kv, indices = np.array([[1.0, 0], [4, 0], [np.nan, 0]]), np.array([[0, 1, 1, -1]], np.int32)
    out = treadle.sparse_attention(np.zeros((1, 1, 2)), kv, indices, v_size=1)
    assert out.round(12).tolist() == [[[3]]]


@pytest.mark.devices("cuda")
def test_a_cuda_graph_reads_new_indices() -> None:
    arguments, wanted = check_sparse_backward(RICH)
    indices = arguments["indices"].clone()
    arguments["indices"].fill_(-1)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        gradients = treadle.sparse_attention_backward(**arguments)
    arguments["indices"].copy_(indices)
    graph.replay()
    assert all(map(torch.equal, gradients, wanted.values()))


@pytest.mark.devices("cpu")
@pytest.mark.parametrize("backward", [False, True])
def test_the_benchmarks_work_agrees_with_pytorch(backward: bool) -> None:
    work = sparse.Work(70, 30, 2, 16, 9, backward, torch.float32)
    result, inputs = Result(work.name), work.inputs("cpu", 0)
    entries, schedule = sparse.entries(work, [], inputs), Schedule(1, 0.001, 0)
    time_contenders(result, entries, schedule, "cpu", reference=lambda: work.in_float32(inputs))
    assert result.error is None
    assert list(result.differences) == ["the reference"]
    assert sparse.random_work(3) == sparse.random_work(3) != sparse.random_work(4)
