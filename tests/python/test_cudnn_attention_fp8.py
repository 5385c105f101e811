"""cuDNN's sdpa_fp8 and sdpa_mxfp8 with their backward passes: every scale and every amax."""

import json
from itertools import accumulate
from pathlib import Path
from typing import Any

import pytest
import torch
from torch import Tensor

from harness import device
from harness.check import describe_mismatch
from harness.cudnn import Session, engines, integers, random
from harness.float8 import CONVERTED, E4M3, E5M2, Float8Case, amax_mismatch, stored, widened
from harness.gradients import Bounded, expected_gradients
from harness.memory import placed, poisoned
from harness.quantization import swizzle_order
from harness.reference import Arguments, densify, expected, softmax_lse
from treadle import cudnn

not_emulated = pytest.mark.devices("cpu", "cuda")
SHAPE: dict[str, Any] = {"layout": "bhsd", "diagonal": "top_left", "scale": 0.1, "causal": True}
MASK = {"attn_scale": 0.1, "use_causal_mask": True}


def scalars(session: Session, **values: float) -> dict[str, Any]:
    return {
        name: session.input(placed(torch.full((1, 1, 1, 1), float(x))))
        for name, x in values.items()
    }


def declare(session: Session, arguments: Arguments) -> dict[str, Any]:
    descales = {f"descale_{name}": arguments[f"{name}_descale"].item() for name in "qkv"}
    return {name: session.input(arguments[name]) for name in "qkv"} | scalars(session, **descales)


def lengths(session: Session, case: Float8Case) -> dict[str, Any]:
    sides = {"seq_len_q": case.q_lengths, "seq_len_kv": case.kv_lengths}
    tensors = {name: session.input(integers(*x)) for name, x in sides.items() if x is not None}
    return tensors | {"use_padding_mask": True}


def mismatch(name: str, actual: Tensor, wanted: Bounded) -> str:
    return describe_mismatch(name, actual, wanted.value, wanted.bound)


def times(exact: Bounded, factor: float) -> Bounded:
    return Bounded(exact.value * factor, exact.bound * factor)


@not_emulated
@pytest.mark.parametrize("out_type", [E4M3, torch.float16])
def test_the_forward_pass_applies_every_scale(out_type: torch.dtype) -> None:
    # Each row sees so many keys that none has a weight of 1. The bias keeps the weights in 16 bits.
    case = Float8Case(
        **SHAPE | {"causal": False}, descales="", q_lengths=[70, 9], kv_lengths=[150, 80], bias="k"
    )
    arguments, session = case.arguments(), Session(E4M3)
    results = session.graph.sdpa_fp8(
        **declare(session, arguments), **lengths(session, case), attn_scale=0.1,
        **scalars(session, scale_s=64, descale_s=1 / 128, scale_o=100),
        bias=session.input(arguments["bias"]), generate_stats=True,
    )  # fmt: skip
    results[0].set_data_type(out_type)
    out, stats, weights_amax, amax = session.run(*results)
    assert engines(session.graph) == [CONVERTED]
    assert f"  runs attention on the engine {device.ENGINE}\n" in session.graph.explain()

    wanted, dense = expected(widened(arguments)), densify(widened(arguments), torch.bfloat16, 0)
    exact = times(Bounded(wanted.out, wanted.out_bound), 0.5)
    report = mismatch("O", out, stored(exact, 100, out_type)) + amax_mismatch("Amax_O", amax, exact)
    report += describe_mismatch("Stats", stats[..., 0], wanted.lse, wanted.lse_bound)
    assert not report, report
    largest = softmax_lse(dense.scores, dense.sink)[0].max().item()
    assert weights_amax.item() == pytest.approx(largest, rel=1e-4)
    session.assert_survives_serialisation(*results[1:])


@not_emulated
def test_packed_tensors_need_no_total() -> None:
    rows = [40, 0, 23]
    offsets = [0, *accumulate(rows)]
    case = Float8Case(
        sq=63,
        skv=63,
        q_offsets=offsets,
        kv_offsets=offsets,
        scale=0.1,
        causal=True,
        descales="",
        bias="",
    )
    arguments, session = case.arguments(), Session(E4M3)
    starts = session.input(integers(*(128 * x for x in offsets)))
    shape = ([3, 2, 40, 64], [128 * 40, 64, 128, 1])
    packed = {x: session.input(arguments[x], *shape).set_ragged_offset(starts) for x in "qkv"}
    descales = {f"descale_{name}": arguments[f"{name}_descale"].item() for name in "qkv"}
    counts = session.input(integers(*rows))
    out, _, _, amax = session.graph.sdpa_fp8(
        **packed, **scalars(session, **descales, scale_s=1, descale_s=1, scale_o=32), **MASK,
        bias=session.input(arguments["bias"].zero_()), generate_stats=False,
        use_padding_mask=True, seq_len_q=counts, seq_len_kv=counts,
    )  # fmt: skip
    out.set_dim(shape[0]).set_stride(shape[1]).set_ragged_offset(starts)
    session.pack[out] = poisoned([70, 2, 64], E4M3)
    buffer, largest = session.run(out, amax)
    wanted = expected(widened(arguments))
    exact = Bounded(wanted.out, wanted.out_bound)
    report = mismatch("O", buffer[:63], stored(exact, 32, E4M3)) + amax_mismatch(
        "Amax_O", largest, exact
    )
    assert not report, report
    assert buffer[63:].float().isnan().all()


def rounded(values: Tensor, error: Tensor, scale: float, dtype: torch.dtype) -> Bounded:
    """A value near a tie may go either way."""
    top = torch.finfo(dtype).max
    low, middle, high = (
        ((values + side * error) * scale).clamp(-top, top).to(dtype).double() for side in (-1, 0, 1)
    )
    return Bounded(middle, torch.maximum(high - middle, middle - low))


def product(left: Bounded, right: Tensor, heads: int, factor: float) -> Bounded:
    """Sums over the query heads that share each of `heads`, and passes through bfloat16."""
    sums = (left.value @ right, (left.bound + 1e-5 * left.value.abs()) @ right.abs())
    value, bound = (x.unflatten(1, (heads, -1)).sum(2) * factor for x in sums)
    return Bounded(value, bound + 2.0**-8 * (value.abs() + bound))


BACKWARD = [
    (E5M2, E5M2, {"d": 128}, False),
    (E4M3, torch.float16, {"d": 64, "sinks": True}, True),
    (E4M3, E4M3, {"d": 256}, False),
]


@pytest.mark.parametrize(
    ("arriving", "leaving", "fields", "deterministic"),
    device.sample(BACKWARD, emulator=BACKWARD[:1]),
)
def test_the_backward_pass_rounds_what_cudnn_rounds(
    arriving: torch.dtype, leaving: torch.dtype, fields: dict[str, Any], deterministic: bool
) -> None:
    case = Float8Case(
        **SHAPE, **fields, heads=4, k_heads=2, descales="", q_lengths=[70, 33], kv_lengths=[150, 20]
    )
    arguments, session = case.arguments(), Session(E4M3)
    wide = widened(arguments)
    forward, dense = expected(wide), densify(wide, torch.bfloat16, 0)
    out = placed((forward.out * 16).to(E4M3))
    grad_out = random(*out.shape, dtype=torch.float32).to(arriving)
    results = session.graph.sdpa_fp8_backward(
        **declare(session, arguments), **lengths(session, case), **MASK,
        o=session.input(out), dO=session.input(grad_out),
        stats=session.input(placed(forward.lse.float()[..., None])),
        **scalars(session, descale_o=1 / 16, descale_dO=0.75, scale_s=200, descale_s=1 / 100),
        **scalars(session, scale_dP=3, descale_dP=0.5, scale_dQ=2, scale_dK=3, scale_dV=5),
        use_deterministic_algorithm=deterministic,
        sink_token=session.input(arguments["sinks"].view(1, -1, 1, 1)) if case.sinks else None,
    )  # fmt: skip
    for gradient in results[:3]:
        gradient.set_data_type(leaving)
    *actual, score_amax = session.run(*results)
    assert engines(session.graph) == [CONVERTED]

    p, arrived = softmax_lse(dense.scores, dense.sink)[0], grad_out.double() * 0.75
    delta = (arrived * out.double() / 16).sum(-1, keepdim=True)
    ds = 0.1 * p * (arrived @ dense.v.mT - delta)
    ds_error = 2e-5 * ds.abs() + 1e-7 * p * (arrived.abs() @ dense.v.abs().mT + delta.abs())
    report = amax_mismatch("Amax_dP", score_amax, Bounded(ds, ds_error))
    exact = {
        "dQ": (product(rounded(ds, ds_error, 3, arriving), dense.k, 4, 0.5), 2),
        "dK": (product(rounded(ds.mT, ds_error.mT, 3, arriving), dense.q, 2, 0.5), 3),
        "dV": (product(rounded(p.mT, 2e-5 * p.mT, 200, E4M3), arrived, 2, 0.01), 5),
    }
    for place, (name, (wanted, scale)) in enumerate(exact.items()):
        report += mismatch(name, actual[place], stored(wanted, scale, leaving))
        report += amax_mismatch(f"Amax_{name}", actual[3 + place], wanted)
    assert not report, report
    if deterministic:
        session.assert_survives_serialisation(*results)


def swizzled(session: Session, scales: Tensor, *, order: str = "rows") -> Any:
    """Leaves NaN in the padding. Blocks along the sequence are tiled "by head" or "by batch"."""
    rows = scales.view(torch.uint8).cpu()
    rows = rows if order == "rows" else rows.mT
    down, across = -(-rows.shape[2] // 128) * 128, -(-rows.shape[3] // 4) * 4
    tiles = torch.full((*rows.shape[:2], down * across), 255, dtype=torch.uint8)
    tiles[..., swizzle_order(down, across)[: rows.shape[2], : rows.shape[3]]] = rows
    declared = tiles.unflatten(2, (down, across))
    if order == "by head":
        declared = declared.mT
    elif order == "by batch":
        tiles = tiles.unflatten(2, (down // 128, -1)).permute(2, 0, 1, 3)
        declared = tiles.reshape(declared.mT.shape)
    tensor = session.input(declared.to(device.MEMORY), dtype=cudnn.data_type.FP8_E8M0)
    return tensor.set_reordering_type(cudnn.tensor_reordering.F8_128x4)


@not_emulated
@pytest.mark.parametrize("order", ["by head", "by batch"])
def test_mxfp8_reads_scales_in_tiles(order: str) -> None:
    case = Float8Case(**SHAPE, blocks="dds", batch=2, sq=140, d=192, dv=160)
    arguments, session = case.arguments(), Session(E4M3)
    results = session.graph.sdpa_mxfp8(
        *(session.input(arguments[name]) for name in "qkv"),
        *(swizzled(session, arguments[f"{name}_descale"]) for name in "qk"),
        swizzled(session, arguments["v_descale"], order=order),
        **MASK, generate_stats=True,
    )  # fmt: skip
    results[0].set_data_type(torch.bfloat16)
    out, stats, amax = session.run(*results)
    assert engines(session.graph) == [CONVERTED]
    wanted = expected(widened(arguments))
    exact = Bounded(wanted.out, wanted.out_bound)
    report = mismatch("O", out, exact) + amax_mismatch("Amax_O", amax, exact)
    report += describe_mismatch("Stats", stats[..., 0], wanted.lse, wanted.lse_bound)
    assert not report, report
    session.assert_survives_serialisation(*results)


@not_emulated
def test_mxfp8_backward_needs_only_one_copy_of_each_tensor() -> None:
    arguments = Float8Case(**SHAPE, blocks="ddd", batch=2, sq=140, d=192, dv=128).arguments()
    wide, session = widened(arguments), Session(E4M3)
    forward = expected(wide)
    wide |= {"out": placed(forward.out.bfloat16()), "lse": placed(forward.lse.float())}
    wide["grad_out"] = random(*forward.out.shape, dtype=torch.bfloat16)
    unread = (
        "q_T",
        "k_T",
        "dO",
        "dO_T",
        "descale_q_T",
        "descale_k_T",
        "descale_dO",
        "descale_dO_T",
    )
    results = session.graph.sdpa_mxfp8_backward(
        **{name: session.input(arguments[name]) for name in "qkv"},
        **{f"descale_{x}": swizzled(session, arguments[f"{x}_descale"]) for x in "qkv"},
        **{name: session.input(poisoned([1, 1, 1, 1], E4M3)) for name in unread},
        o_f16=session.input(wide["out"]), dO_f16=session.input(wide["grad_out"]),
        stats=session.input(wide["lse"][..., None]), **MASK, use_deterministic_algorithm=True,
    )  # fmt: skip
    for gradient in results[:3]:
        gradient.set_data_type(torch.bfloat16)
    actual, report = session.run(*results), ""
    dense = densify(wide, torch.bfloat16, 0)
    p = softmax_lse(dense.scores, dense.sink)[0].mT
    dv = product(rounded(p, 2e-5 * p, 256, E4M3), wide["grad_out"].double(), 2, 1 / 256)
    for place, (name, wanted) in enumerate((expected_gradients(wide) | {"v": dv}).items()):
        report += mismatch(
            name, actual[place], stored(wanted, 1, torch.bfloat16) if name == "v" else wanted
        )
        report += amax_mismatch(f"the amax of {name}", actual[3 + place], wanted)
    assert not report, report
    session.assert_survives_serialisation(*results)


@pytest.mark.devices("cpu")
def test_each_operation_keeps_to_its_types() -> None:
    for dtype, operation, count in ((E4M3, "sdpa", 0), (torch.float16, "sdpa_fp8", 6)):
        session = Session(dtype)
        q, (one,) = session.input(random(1, 2, 8, 64, dtype=dtype)), scalars(session, x=1).values()
        out = getattr(session.graph, operation)(q, q, q, *[one] * count, generate_stats=False)[0]
        out.set_output(True)
        with pytest.raises(cudnn.cudnnGraphNotSupportedError, match="FP8 is for sdpa_fp8"):
            session.graph.validate()


@pytest.mark.devices("cpu")
def test_validated_graphs_are_logged_on_request(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    session = Session(E4M3)
    q, (one,) = session.input(random(1, 2, 8, 64, dtype=E4M3)), scalars(session, x=1).values()
    session.graph.sdpa_fp8(q, q, q, *[one] * 6, generate_stats=False)[0].set_output(True)
    monkeypatch.setenv("CUDNN_FRONTEND_LOG_FILE", str(tmp_path / "log"))
    for level in "011":
        monkeypatch.setenv("CUDNN_FRONTEND_LOG_INFO", level)
        session.graph.validate()
    _, last = map(json.loads, (tmp_path / "log").read_text().splitlines())
    assert last["context"]["io_data_type"] == "FP8_E4M3"
    assert [node["tag"] for node in last["nodes"]] == ["SDPA_FP8_FWD"]
