"""Treadle's functions on DTensors, against plain tensors in one process."""

import importlib
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import float32, float64
from torch.distributed.tensor import DTensor

import treadle
from harness import dtensor, ranks
from harness.distributed import IS_BRIEF, ON_GPU, assert_as_one_process
from harness.dtensor import case
from harness.dtensor_cases import CASES, CUDNN, LOST, each, rows_of

pytestmark = [pytest.mark.devices("cpu", "cuda"), pytest.mark.timeout(300, method="thread")]

# With Gloo, PyTorch ends the process when it gathers a CUDA DTensor.
RUNNABLE = [x for x in CASES if not ON_GPU or ranks.BACKEND == "nccl" or CASES[x].placed]
FEW = ["attention", "norm", "mxfp8", "decode", "conv1d step"]


# To save time: those that use one dim of the mesh, and those of many calls.
ON_TWO_RANKS = [name for name, x in CASES.items() if (x.placed or "").startswith("R")]
ON_TWO_RANKS += [*CUDNN, "indexer's loss", "transitions", "merge", "FlashAttention's chunks"]
ON_TWO_RANKS += ["given results", "mlp whose halves must meet", "score function of positions"]


def run_case(name, mesh):
    return dtensor.on_a_rank(CASES[name], mesh)


def check(pool, name, mesh):
    one = CASES[name]
    found = dtensor.joined(pool.run(run_case, name, mesh), one.placed)
    if "grad" in one.inputs:
        widest = float32 if one.dtype == float32 else float64
        assert_as_one_process(found, one.function, one.tensors(), widest)
    else:
        dtensor.assert_results_as_one_process(found, one)


@pytest.mark.parametrize("name", FEW if IS_BRIEF else RUNNABLE)
def test_dtensors(pool, name):
    check(pool, name, (1, 2) if name in ON_TWO_RANKS else None)


@pytest.mark.devices("cpu")
@pytest.mark.parametrize("name", ["attention", "decode", "moe by width", "nvfp4"])
def test_a_rank_may_have_no_rows(pool, name):
    check(pool, name, (4, 1))


def refuse_lost_updates():
    for message, one in LOST.items():
        inputs = dtensor.distributed(one)
        before = [x.to_local().clone() for x in inputs.values()]
        with pytest.raises(RuntimeError, match=message):
            one.function(**inputs)
        assert all(map(torch.equal, before, (x.to_local() for x in inputs.values())))


def test_an_update_that_would_be_lost_is_refused(pool):
    pool.run(refuse_lost_updates)


def differentiate_after_updates():
    for name, state in (
        ("decode", "v_cache"),
        ("delta step", "initial_state"),
        ("conv1d step", "state"),
    ):
        inputs = dtensor.distributed(CASES[name])
        factor = torch.ones_like(inputs[state]).requires_grad_()
        product = factor * inputs[state]
        CASES[name].function(**inputs)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            product.backward(torch.ones_like(product))


@pytest.mark.devices("cpu")
def test_autograd_learns_of_an_update(pool):
    pool.run(differentiate_after_updates)


def drop_with_own_seeds():
    torch.manual_seed(dist.get_rank())
    attention = dtensor.distributed(case(None, None, **each("q k v", rows_of(2))))
    lmsd = dtensor.distributed(
        case(None, None, **each("x u", ((7, 8),)), **each("weight bias", ((8,),)))
    )
    return [
        x.to_local()
        for _ in range(2)
        for x in (treadle.attention(**attention, dropout=0.5), treadle.lmsd(**lmsd, dropout=0.5))
    ]


@pytest.mark.devices("cpu")
def test_replicas_drop_the_same(pool):
    first, *others = pool.run(drop_with_own_seeds)
    assert all(all(map(torch.equal, first, other)) for other in others)
    assert not any(map(torch.equal, first[:2], first[2:]))


def operators_without_a_rule():
    package = Path(treadle.__file__).parent
    for path in package.rglob("*.py"):
        if "torch.library." in path.read_text():
            importlib.import_module(
                ".".join(["treadle", *path.relative_to(package).with_suffix("").parts])
            )
    names = [
        x for x in torch._C._dispatch_get_all_op_names() if x.startswith(("treadle::", "cudnn::"))
    ]
    ruled = {x.name() for x in DTensor._op_dispatcher.sharding_propagator.op_strategy_funcs}
    # DTensor sees the operators that a composite calls.
    is_composite = torch._C._dispatch_has_kernel_for_dispatch_key
    return names, [
        x for x in names if x not in ruled and not is_composite(x, "CompositeImplicitAutograd")
    ]


@pytest.mark.devices("cpu")
def test_every_operator_has_a_rule(pool):
    names, lacking = pool.run(operators_without_a_rule)[0]
    assert {"treadle::attention", "cudnn::moe_grouped_matmul"} < set(names)
    assert lacking == []
