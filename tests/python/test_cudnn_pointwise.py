"""cuDNN's names, defaults and layouts for pointwise operations, reductions and views.

test_pointwise.py bounds the arithmetic. Here it is in float64, so that only the meaning is tested.
"""

from collections.abc import Callable
from typing import Any

import pytest
import torch
import torch.nn.functional as F  # noqa: N812
from torch import Tensor
from torch.testing import assert_close

from harness import device
from harness.cudnn import POINTWISE_ENGINE, Session, engines, random
from treadle import cudnn

pytestmark = pytest.mark.devices("cpu", "cuda")

DOUBLE = cudnn.data_type.DOUBLE
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": F.relu, "tanh": torch.tanh, "sigmoid": torch.sigmoid, "elu": F.elu, "gelu": F.gelu,
    "gelu_approx_tanh": lambda x: F.gelu(x, approximate="tanh"), "softplus": F.softplus,
    "swish": F.silu,
}  # fmt: skip
UNARY = [
    "abs", "neg", "ceil", "floor", "exp", "log", "sqrt", "rsqrt", "reciprocal", "sin", "cos", "tan",
    "erf", "logical_not",
]  # fmt: skip
BINARY: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "add": torch.add, "bias": torch.add, "sub": torch.sub, "mul": torch.mul, "scale": torch.mul,
    "div": torch.div, "add_square": lambda a, b: a + b * b, "max": torch.maximum,
    "min": torch.minimum, "mod": torch.fmod, "pow": torch.pow, "cmp_eq": torch.eq,
    "cmp_neq": torch.ne, "cmp_gt": torch.gt, "cmp_ge": torch.ge, "cmp_lt": torch.lt,
    "cmp_le": torch.le, "logical_and": torch.logical_and, "logical_or": torch.logical_or,
}  # fmt: skip


def doubles(*shape: int, seed: int = 0) -> Tensor:
    return random(*shape, dtype=torch.float64, seed=seed)


def check(session: Session, pairs: list[tuple[Any, Tensor]]) -> None:
    results = session.run(*(tensor for tensor, _ in pairs))
    assert set(engines(session.graph)) == {POINTWISE_ENGINE}
    for actual, (tensor, wanted) in zip(results, pairs, strict=True):
        assert_close(actual, wanted.to(actual), equal_nan=True, msg=tensor.get_name())


def test_every_operation_has_its_meaning() -> None:
    session = Session(DOUBLE)
    graph = session.graph
    a, b = (doubles(2, 3, 8) * 4).round() / 2, (doubles(2, 1, 8) * 2).round()
    x, y = session.input(a), session.input(b)
    pairs = [(getattr(graph, name)(x, name=name), getattr(torch, name)(a)) for name in UNARY]
    pairs += [(getattr(graph, name)(x, y, name=name), f(a, b)) for name, f in BINARY.items()]
    for name, function in ACTIVATIONS.items():
        leaf = a.clone().requires_grad_()
        (function(leaf) * b).sum().backward()
        pairs.append((getattr(graph, name)(input=x, name=name), function(a)))
        pairs.append((getattr(graph, f"{name}_backward")(loss=y, input=x, name=name), leaf.grad))
    pairs += [
        (graph.leaky_relu(x, 0.25), F.leaky_relu(a, 0.25)),
        (graph.relu(x, lower_clip=-1, upper_clip=2), a.clamp(-1, 2)),
        (graph.swish(x, 2), a * (2 * a).sigmoid()),
        (graph.binary_select(x, y, graph.cmp_gt(x, y)), a.maximum(b)),
        (graph.gen_index(x, 1), torch.arange(3).view(3, 1).expand(a.shape)),
        (graph.mul(x, session.by_value(3).set_dim([1]).set_stride([1])), a * 3),
        (graph.add(x, graph.tensor_scalar(1.5, cudnn.scalar_type.COMPILE_TIME_CONST)), a + 1.5),
    ]
    check(session, pairs)


def test_every_reduction_has_its_meaning() -> None:
    session, a = Session(DOUBLE), doubles(2, 3, 5).round()
    wanted = {
        "ADD": a.sum(1), "MUL": a.prod(1), "MIN": a.amin(1), "MAX": a.amax(1),
        "AMAX": a.abs().amax(1), "AVG": a.mean(1), "NORM1": a.abs().sum(1), "NORM2": a.norm(dim=1),
        "MUL_NO_ZEROS": a.where(a != 0, 1).prod(1),
    }  # fmt: skip
    x = session.input(a)
    reduce = lambda mode: session.graph.reduction(x, cudnn.reduction_mode[mode], name=mode)  # noqa: E731
    check(session, [(reduce(mode).set_dim([2, 1, 5]), y[:, None]) for mode, y in wanted.items()])


def test_a_reshape_is_of_memory_unless_it_is_logical() -> None:
    session, memory = Session(DOUBLE), doubles(4, 6)
    graph, x = session.graph, session.input(memory.T)
    view = graph.reshape(x).set_dim([3, 8]).set_stride([8, 1])
    logical = graph.reshape(x, reshape_mode=cudnn.reshape_mode.LOGICAL).set_dim([3, 8])
    check(session, [(view, memory.view(3, 8)), (logical, memory.T.reshape(3, 8))])


def test_slices_transposes_and_concatenation() -> None:
    session, a = Session(DOUBLE), doubles(4, 6, 8)
    graph, x = session.graph, session.input(a)
    part = graph.slice(x, [slice(1, None), slice(None), slice(2, 8, 3)])
    pairs = [
        (part, a[1:, :, 2::3]),
        (graph.transpose(part, [2, 0, 1]), a[1:, :, 2::3].permute(2, 0, 1)),
        (graph.concatenate([x, x], 1), torch.cat([a, a], 1)),
    ]
    check(session, pairs)


def test_the_compute_type_and_a_virtual_tensors_type_are_honoured() -> None:
    session = Session(torch.float32)
    graph, a = session.graph, random(64, dtype=torch.float32)
    counts = session.input(torch.arange(64, dtype=torch.int32, device=device.MEMORY))
    x = session.input(a)
    rounded = graph.identity(x).set_data_type(torch.bfloat16)
    whole = graph.add(x, x, compute_data_type=cudnn.data_type.INT32)
    half = graph.div(counts, graph.tensor_scalar(2, cudnn.scalar_type.RUNTIME_PARAM))
    pairs = [
        (graph.neg(rounded), -a.bfloat16()),
        (whole, 2 * a.trunc()),
        (half, torch.arange(64) / 2),
    ]
    check(session, pairs)


def test_results_inherit_strides_so_that_they_can_replace_their_arguments() -> None:
    session, whole = Session(DOUBLE), doubles(5, 300, 32)
    before = whole.clone()
    left, right = whole[..., :8], whole[..., 8:16]
    x, y = session.input(left), session.input(right)
    difference, total = session.graph.sub(x, y), session.graph.add(y, x)
    session.pack |= {difference: left, total: right}
    session.run(difference, total)
    a, b = before[..., :8], before[..., 8:16]
    assert torch.equal(whole, torch.cat([a - b, a + b, before[..., 16:]], -1))


def test_booleans_are_bytes_in_a_pointwise_graph() -> None:
    session, a = Session(DOUBLE), doubles(3, 7)
    flags = doubles(3, 7, seed=1) > 0
    both = session.graph.logical_and(session.input(a > 0), session.input(flags))
    check(session, [(both.set_data_type(cudnn.data_type.BOOLEAN), (a > 0) & flags)])
