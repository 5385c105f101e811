"""What Attention and TensorScatter compute in ONNX Runtime, and what they refuse."""

from math import inf, nan
from random import Random
from typing import Any

import pytest
import torch
from onnx import helper
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument
from torch import Tensor

from harness import device, onnx_models, rowwise
from harness.memory import placed
from harness.onnx_models import assert_close, attention_node, expected, model_of, run, session_of

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


def rows_first(x: Tensor) -> Tensor:
    return x.transpose(1, 2).flatten(2).contiguous()


def draw_mask(random: Random, dims: list[int], dtype: torch.dtype) -> Tensor:
    dims = [random.choice([1, n]) for n in dims[:-1]] + dims[-1:]
    kept = torch.rand(dims[random.randrange(4) :]) < 0.8
    kind = random.choice(["bool", "bool", "float", "float", "integer"])
    if kind == "integer":
        return kept.int() * 2
    return kept if kind == "bool" else torch.randn(kept.shape).where(kept, -inf).to(dtype)


def draw_attention(seed: int) -> tuple[dict[str, Tensor], list[str], dict[str, Any], int]:
    """Returns the inputs, the outputs' names, the attributes and the opset."""
    random, dtype = Random(seed), FLOATS[seed % 4]
    torch.manual_seed(seed)
    opset = random.choice([23, 24, 25, 25])
    batch, kv_heads, group = random.randint(1, 3), random.randint(1, 2), random.randint(1, 3)
    rows, keys = random.choice([1, 1, 3, 20, 70]), random.choice([1, 5, 20, 70, 140])
    size, v_size = random.choice([(32, 32), (32, 32), (64, 32), (20, 6)])
    v_type = random.choice(FLOATS) if random.random() < 0.1 else dtype
    inputs = {
        "q": torch.randn(batch, kv_heads * group, rows, size).to(dtype),
        "k": torch.randn(batch, kv_heads, keys, size).to(dtype),
        "v": torch.randn(batch, kv_heads, keys, v_size).to(v_type),
    }
    cache = random.choice(["none", "past"] + ["external"] * (opset > 23))
    past = random.choice([0, 2, 30]) if cache == "past" else 0
    reached = past + keys
    if random.random() < 0.5:
        is_narrow = random.random() < 0.3
        reached = random.randint(1, reached) if is_narrow and opset > 23 else reached
        columns = 1 if is_narrow and opset == 23 else reached
        inputs["mask"] = draw_mask(random, [batch, kv_heads * group, rows, columns], dtype)

    outputs = ["y", "scores"] if random.random() < 0.3 else ["y"]
    attributes: dict[str, Any] = {"is_causal": random.randint(0, 1)}
    attributes["qk_matmul_output_mode"] = random.randint(0, 3)
    if cache == "past":
        inputs["past_k"] = torch.randn(batch, kv_heads, past, size).to(dtype)
        inputs["past_v"] = torch.randn(batch, kv_heads, past, v_size).to(v_type)
    if cache == "external":
        inputs["lengths"] = torch.randint(0, reached + 1, [batch])
        unused = (torch.arange(keys) >= inputs["lengths"][:, None])[:, None, :, None]
        for name in "v" if "scores" in outputs else "kv":
            inputs[name].masked_fill_(unused, nan)
    elif random.random() < 0.6:
        outputs += ["present_k", "present_v"]

    optional = {"scale": 0.125, "softcap": 2.0, "softmax_precision": random.choice([1, 11])}
    if opset == 25 and onnx_models.HAS_WINDOWS:
        optional |= {f"{side}_window_size": random.randint(0, 9) for side in ("left", "right")}
    attributes |= {name: value for name, value in optional.items() if random.random() < 0.35}
    if random.random() < 0.4:
        inputs |= {name: rows_first(inputs[name]) for name in "qkv"}
        attributes |= {"q_num_heads": kv_heads * group, "kv_num_heads": kv_heads}
    if random.random() < 0.25:
        outputs = random.sample(outputs, random.randint(1, len(outputs)))
    return inputs, outputs, attributes, opset


def check_attention(
    inputs: dict[str, Tensor], outputs: list[str], attributes: dict[str, Any], opset: int = 24
) -> dict[str, Tensor]:
    """The node has a Y, and both presents or neither, whichever of them the model uses."""
    presents = ["present_k", "present_v"] if any("present" in x for x in outputs) else []
    nodes = [attention_node(inputs, ["y", *presents, *outputs], **attributes)]
    wanted = expected(nodes, inputs, opset)
    like = {x: wanted[x].to(inputs["v" if x == "present_v" else "q"].dtype) for x in outputs}
    with onnx_models.counted() as calls:
        results = run(session_of(model_of(nodes, inputs, like, opset)), inputs, like)
    assert calls
    assert device.NAME == "cpu" or ("Attention", "cpu") not in calls
    assert_close(results, wanted, ({n: tuple(x.shape) for n, x in inputs.items()}, attributes))
    return results


@pytest.mark.devices("cpu", "cuda")
@pytest.mark.parametrize("seed", range(100 if device.NAME == "cpu" else 16))
def test_random_attention_matches_the_reference(seed: int) -> None:
    check_attention(*draw_attention(seed))


@pytest.mark.parametrize("dtype", device.sample(FLOATS[:2], emulator=FLOATS[:1]))
@pytest.mark.parametrize("rank", [3, 4])
@pytest.mark.parametrize("causal", [0, 1])
def test_decoding_sees_the_rows_in_use_and_gives_zeros_for_none(
    dtype: torch.dtype, rank: int, causal: int
) -> None:
    """H62."""
    v = torch.arange(8.0)[:, None].expand(2, 2, 8, 32)
    inputs = {"q": torch.zeros(2, 4, 1, 32), "k": torch.randn(2, 2, 8, 32), "v": v}
    inputs = {n: (rows_first(x) if rank == 3 else x).to(dtype) for n, x in inputs.items()}
    heads = {"q_num_heads": 4, "kv_num_heads": 2} if rank == 3 else {}
    inputs["lengths"] = torch.tensor([0, 3])
    with onnx_models.counted() as calls:
        y = check_attention(inputs, ["y"], {"is_causal": causal, **heads})["y"]
    assert y.flatten(1).unique(dim=1).tolist() == [[0], [1]]
    assert calls == {("Attention", device.DECODE_ENGINE): 1}


@pytest.mark.devices("cpu", "cuda")
def test_causal_attention_without_a_cache_starts_at_the_first_key() -> None:
    """H63."""
    v = torch.arange(1.0, 5)[:, None].expand(1, 1, 4, 32).half()
    inputs = {"q": torch.zeros(1, 1, 1, 32).half(), "k": torch.randn(1, 1, 4, 32).half(), "v": v}
    assert (check_attention(inputs, ["y"], {"is_causal": 1}, 23)["y"] == 1).all()


@pytest.mark.devices("cpu", "cuda")
def test_a_head_wider_than_any_kernel_is_served() -> None:
    inputs = {name: torch.randn(1, 2, 3, 600).half() for name in "qkv"}
    check_attention(inputs, ["y"], {"is_causal": 1})


@pytest.mark.devices("cpu", "cuda")
@pytest.mark.parametrize(("batch", "rows", "keys"), [(0, 2, 3), (2, 0, 3), (2, 3, 0)])
def test_empty_tensors_are_ordinary(batch: int, rows: int, keys: int) -> None:
    q, k = torch.randn(batch, 2, rows, 32).half(), torch.randn(batch, 2, keys, 32).half()
    inputs = {"q": q, "k": k, "v": k + 1}
    wanted = {"y": torch.zeros_like(q), "present_k": k, "present_v": k + 1}
    wanted["scores"] = q.new_zeros(batch, 2, rows, keys)
    node = attention_node(inputs, list(wanted), is_causal=1, qk_matmul_output_mode=3)
    results = run(session_of(model_of([node], inputs, wanted)), inputs, wanted)
    torch.testing.assert_close(results, wanted, rtol=0, atol=0)


@pytest.mark.parametrize("seed", device.sample(range(24), cpu=range(60), emulator=[0, 3]))
def test_random_scatters_write_just_their_rows(seed: int) -> None:
    random = Random(seed)
    dtype = FLOATS[seed % (4 if device.NAME == "cpu" else 3) if device.NAME != "emulator" else 0]
    dims = [random.choice([1, 2, 3, 8, 16]) for _ in range(random.randint(2, 5))]
    axis = random.randrange(1, len(dims))
    capacity, mode = dims[axis], random.choice(["linear", "circular"])
    inputs = {"past": torch.randn(dims).to(dtype)}
    inputs["update"] = torch.randn(dims).to(dtype).narrow(axis, 0, random.randint(0, capacity))
    if random.random() < 0.8:
        inputs["starts"] = torch.tensor([random.randint(-9, 2 * capacity) for _ in range(dims[0])])
    axis -= random.choice([0, len(dims)])
    nodes = [helper.make_node("TensorScatter", list(inputs), ["present"], axis=axis, mode=mode)]
    wanted, like = expected(nodes, inputs), {"present": inputs["past"]}
    session = session_of(model_of(nodes, inputs, like))
    assert_close(run(session, inputs, like), wanted)

    given = {name: placed(x) for name, x in inputs.items()}
    with onnx_models.bound(session, given, {"present": given["past"]}) as binding:
        session.run_with_iobinding(binding)
    assert_close({"present": given["past"]}, wanted)


@pytest.mark.parametrize(("v_capacity", "appends"), [(40, 1), (9, 2)])
def test_two_scatters_share_a_launch_if_their_shapes_allow(v_capacity: int, appends: int) -> None:
    inputs = onnx_models.decode_inputs([5, 0, 8])
    inputs["cache_v"] = inputs["cache_v"][:, :, :v_capacity]
    nodes = onnx_models.decode_nodes()[:2]
    nodes.append(helper.make_node("Concat", ["present_k", "present_v"], ["present"], axis=2))
    values = expected(nodes[:2], inputs)
    wanted = {"present": torch.cat([values["present_k"], values["present_v"]], 2)}
    like = {"present": wanted["present"].half()}
    session = session_of(model_of(nodes, inputs, like))
    with onnx_models.counted() as calls:
        (present,) = session.run(None, {name: x.numpy() for name, x in inputs.items()})
    assert_close({"present": torch.from_numpy(present)}, wanted)
    assert calls == {("TensorScatter", rowwise.ENGINE): appends}


def refusal(node: Any, shapes: dict[str, tuple[int, ...]]) -> str:
    types = {"lengths": torch.int64, "starts": torch.int64}
    inputs = {name: torch.zeros(dims, dtype=types.get(name)) for name, dims in shapes.items()}
    session = session_of(model_of([node], inputs, {node.output[0]: torch.zeros(1)}))
    with pytest.raises(InvalidArgument) as failure:
        session.run(None, {name: x.numpy() for name, x in inputs.items()})
    return str(failure.value)


PAST = {"past_k": (2, 2, 7, 8), "past_v": (2, 2, 7, 8)}


@pytest.mark.devices("cpu")
@pytest.mark.parametrize(
    ("changes", "attributes", "message"),
    [
        ({"q": (2, 8)}, {}, "Q has dims (2, 8); it needs (batch, heads"),
        ({"q": (2, 3, 32)}, {}, "it needs the attribute q_num_heads, dividing 32"),
        ({"q": (2, 3, 32)}, {"q_num_heads": 5}, "it needs the attribute q_num_heads"),
        ({}, {"kv_num_heads": 4}, "K has dims (2, 2, 5, 8) but kv_num_heads is 4"),
        ({"q": (2, 3, 3, 8)}, {}, "K has 2 heads; they must divide Q's 3"),
        ({"k": (2, 0, 5, 8)}, {}, "the heads and the head size must be at least 1"),
        ({"k": (1, 2, 5, 8)}, {}, "K has dims (1, 2, 5, 8); it needs (2, 2, 5, 8)"),
        ({"v": (2, 2, 6, 8)}, {}, "V has dims (2, 2, 6, 8); it needs (2, 2, 5, 8)"),
        ({"mask": (3, 6)}, {}, "attn_mask has dims (3, 6); they must broadcast to"),
        ({"mask": (1, 1, 1, 3, 5)}, {}, "attn_mask has dims (1, 1, 1, 3, 5)"),
        ({"past_k": (2, 2, 7, 8)}, {}, "only one of past_key and past_value"),
        (PAST | {"past_v": (2, 2, 6, 8)}, {}, "past_value has dims (2, 2, 6, 8)"),
        (PAST | {"past_k": (2, 7)}, {}, "past_key has dims (2, 7)"),
        (PAST | {"lengths": (2,)}, {}, "nonpad_kv_seqlen is given with a past"),
        ({"lengths": (3,)}, {}, "nonpad_kv_seqlen has dims (3); it needs (2)"),
        ({}, {"qk_matmul_output_mode": 4}, "qk_matmul_output_mode is 4"),
        ({}, {"scale": inf}, "scale is inf"),
    ],
)
def test_bad_attention_is_refused(
    changes: dict[str, tuple[int, ...]], attributes: dict[str, Any], message: str
) -> None:
    shapes = {"q": (2, 4, 3, 8), "k": (2, 2, 5, 8), "v": (2, 2, 5, 8)} | changes
    text = refusal(attention_node(shapes, ["y"], **attributes), shapes)
    assert "Attention 'attend': " in text
    assert message in text


@pytest.mark.devices("cpu")
@pytest.mark.parametrize(
    ("changes", "attributes", "message"),
    [
        ({}, {"axis": 0}, "axis is 0 but past_cache has dims (2, 4, 8)"),
        ({}, {"axis": 3}, "axis is 3"),
        ({}, {"mode": "spiral"}, 'mode is "spiral"; it must be linear or circular'),
        ({"update": (2, 5, 8)}, {}, "update has dims (2, 5, 8) but past_cache has (2, 4, 8)"),
        ({"update": (2, 8)}, {}, "update has dims (2, 8)"),
        ({"starts": (1,)}, {}, "write_indices has dims (1)"),
    ],
)
def test_a_bad_scatter_is_refused(
    changes: dict[str, tuple[int, ...]], attributes: dict[str, Any], message: str
) -> None:
    shapes = {"past": (2, 4, 8), "update": (2, 1, 8), "starts": (2,)} | changes
    node = helper.make_node("TensorScatter", list(shapes), ["present"], **attributes)
    assert message in refusal(node, shapes)
