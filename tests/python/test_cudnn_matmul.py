"""cuDNN's matmuls. Small integers make every sum exact."""

from typing import Any

import pytest
import torch
from torch import Tensor

from harness import device
from harness.cudnn import FLOAT, POINTWISE_ENGINE, Session, engines, execute, integers, random
from harness.memory import guards_are_intact, poisoned
from treadle import cudnn
from treadle.cudnn.experimental.ops import moe_grouped_matmul

# Lowering is the same for every device, and the emulator compiles slowly.
not_emulated = pytest.mark.devices("cpu", "cuda")
Mode = cudnn.moe_grouped_matmul_mode


def whole(*shape: int, dtype: torch.dtype = torch.float16, seed: int = 0) -> Tensor:
    return random(*shape, seed=seed).round().to(dtype)


def test_the_plans_of_a_linear_layer_give_the_product() -> None:
    a, weight, bias = (random(*shape).round() for shape in ((3, 72, 64), (1, 40, 64), (1, 1, 40)))
    session = Session()
    graph = session.graph
    product = graph.matmul(A=session.input(a), B=session.input(weight.mT))
    (out,) = session.run(graph.relu(graph.bias(product, session.input(bias))))
    wanted = (a.double() @ weight.double().mT + bias).relu().half()
    assert set(engines(graph)) == {device.ENGINE}
    assert out.stride() == (72 * 40, 40, 1)
    assert torch.equal(out, wanted)

    count = graph.get_execution_plan_count()
    for index in device.sample([count // 2, count - 1], emulator=[count - 1]):
        graph.build_plan_at_index(index)
        out.fill_(torch.nan)
        execute(graph, session.pack)
        assert torch.equal(out, wanted), graph.get_plan_name_at_index(index)


@not_emulated
@pytest.mark.parametrize(
    ("a_type", "b_type"),
    [
        (torch.float32, torch.float32),
        (torch.int8, torch.int8),
        (torch.int8, torch.bfloat16),
        (torch.float8_e4m3fn, torch.float8_e5m2),
    ],
    ids=str,
)
def test_operands_may_have_any_types(a_type: torch.dtype, b_type: torch.dtype) -> None:
    a, b = whole(2, 33, 48, dtype=a_type), whole(1, 24, 48, dtype=b_type).mT
    session = Session(FLOAT)
    (out,) = session.run(session.graph.matmul(session.input(a), session.input(b)))
    assert torch.equal(out.double(), a.double() @ b.double())


@pytest.mark.devices("cuda")
@pytest.mark.parametrize("is_asked", [False, True])
def test_float32_becomes_tf32_only_if_its_note_is_selected(is_asked: bool) -> None:
    a = torch.full((1, 128, 128), 1 + 2**-12, device=device.MEMORY)
    session = Session(FLOAT)
    graph = session.graph
    c = graph.matmul(session.input(a), session.input(torch.eye(128, device=device.MEMORY)[None]))
    if is_asked:
        graph.select_numeric_notes([cudnn.numerical_note.DOWN_CONVERT_INPUTS])
    else:
        graph.deselect_numeric_notes([cudnn.numerical_note.TENSOR_CORE])
    assert torch.equal(session.run(c)[0], torch.ones_like(a) if is_asked else a)
    session.assert_survives_serialisation(c)


@not_emulated
def test_a_complex_product_follows_any_strides() -> None:
    a, b = (
        torch.view_as_complex(whole(*shape, 2, dtype=torch.float32))
        for shape in ((3, 20, 40), (1, 12, 40))
    )
    session, kind = Session(), cudnn.data_type.COMPLEX_FP32
    c = session.graph.matmul(session.input(a, dtype=kind), session.input(b.mT, dtype=kind))
    pairs = poisoned((3, 20, 12, 2), torch.float32, order=(2, 0, 1, 3))
    session.pack[c.set_stride([20, 1, 60])] = pairs
    session.run(c)
    assert torch.equal(torch.view_as_complex(pairs).cdouble(), a.cdouble() @ b.mT.cdouble())
    assert guards_are_intact(pairs)
    session.assert_survives_serialisation(c)

    session.graph.neg(c).set_output(True)
    with pytest.raises(cudnn.cudnnGraphNotSupportedError, match="COMPLEX_FP32"):
        session.graph.validate()


STARTS = (0, 0, 70, 71, 130, 150)


def routed_product(token: Tensor, weight: Tensor) -> Tensor:
    """Two batch entries, with a group for each of three experts."""
    parts = token[0].double().tensor_split(STARTS[1:])
    return torch.cat([rows @ weight[group % 3].double() for group, rows in enumerate(parts)])


def routing(mode: str) -> tuple[dict[str, Tensor], Tensor]:
    """Returns the arguments for 80 tokens with two experts each, and the result."""
    slots = torch.randperm(160, generator=torch.Generator().manual_seed(0)).to(device.MEMORY)
    token, weight = whole(1, 80 if mode == "gather" else 160, 64), whole(3, 40, 64).mT
    arguments = {"token": token, "weight": weight, "first_token_offset": integers(*STARTS)[..., 0]}
    if mode != "none":
        arguments["token_index"] = (slots // 2).int().view(1, -1, 1)
    wanted = routed_product(token[:, slots // 2] if mode == "gather" else token, weight)
    if mode == "scatter":
        arguments["token_ks"] = (slots % 2).int().view(1, -1, 1)
        wanted = wanted[slots.argsort()]
    return arguments, wanted[None]


@pytest.mark.parametrize("mode", device.sample(["none", "gather", "scatter"], emulator=["scatter"]))
def test_a_grouped_matmul_routes_its_rows_and_takes_an_epilogue(mode: str) -> None:
    session, (arguments, wanted) = Session(), routing(mode)
    declared = {name: session.input(values) for name, values in arguments.items()}
    product = session.graph.moe_grouped_matmul(**declared, mode=Mode[mode.upper()], top_k=2)
    result = session.graph.relu(product)
    assert torch.equal(session.run(result)[0].double(), wanted.relu())
    assert engines(session.graph) == [POINTWISE_ENGINE] * (mode == "scatter") + [device.ENGINE]
    session.assert_survives_serialisation(result)


@not_emulated
@pytest.mark.parametrize("mode", ["none", "gather", "scatter"])
def test_the_operator_of_grouped_matmul(mode: str) -> None:
    arguments, wanted = routing(mode)
    assert torch.equal(moe_grouped_matmul(**arguments, mode=mode, top_k=2).double(), wanted)
    shapes = {name: values.to("meta") for name, values in arguments.items()}
    assert moe_grouped_matmul(**shapes, mode=mode, top_k=2).shape == wanted.shape


@not_emulated
def test_the_gradient_of_the_weight_is_column_major_and_zero_for_an_empty_group() -> None:
    session, token, gradient = Session(), whole(1, 160, 64), whole(1, 160, 40)
    starts = session.input(integers(*STARTS)[..., 0])
    result = session.graph.moe_grouped_matmul_bwd(
        session.input(gradient), session.input(token), starts
    )
    (out,) = session.run(result)
    groups = (x[0].double().tensor_split(STARTS[1:]) for x in (token, gradient))
    assert torch.equal(out.double(), torch.stack([a.T @ b for a, b in zip(*groups, strict=True)]))
    assert out.stride() == (64 * 40, 1, 64)
    assert engines(session.graph) == [device.ENGINE]
    session.assert_survives_serialisation(result)


@pytest.mark.devices("cpu")
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"top_k": 0}, "a positive top_k"),
        ({"token_ks": None}, "needs token_index, token_ks"),
        ({"mode": Mode.GATHER, "token_index": None}, "GATHER needs token_index"),
        ({"mode": Mode.NOT_SET}, "mode is not set"),
        ({"token": (2, 80, 64)}, r"must be \(1, tokens, size\)"),
        ({"weight": (4, 64, 40)}, "multiple of the 4 experts"),
    ],
)
def test_a_wrong_grouped_matmul_is_refused(change: dict[str, Any], message: str) -> None:
    session = Session()
    keywords = routing("scatter")[0] | {"mode": Mode.SCATTER, "top_k": 2} | change
    for name, value in keywords.items():
        if isinstance(value, Tensor | tuple):
            keywords[name] = session.input(whole(*value) if isinstance(value, tuple) else value)
    with pytest.raises(ValueError, match=message):
        session.run(session.graph.moe_grouped_matmul(**keywords))
