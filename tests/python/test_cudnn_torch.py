"""The parts of cuDNN Frontend that take PyTorch tensors: Graph, the operators and the provider."""

import re
from pathlib import Path
from typing import Any

import pytest
import torch
from torch.testing import assert_close

import treadle
from harness import device
from harness.check import assert_matches
from harness.cudnn import FLOAT, integers, random
from treadle import cudnn

pytestmark = pytest.mark.devices("cpu", "cuda")

ON_DEVICE = {"device_property": cudnn.create_device_properties(-1 if device.NAME == "cpu" else 0)}
TYPES = {"io_data_type": torch.float16, "intermediate_data_type": FLOAT, "compute_data_type": FLOAT}


def operands(*shape: int) -> dict[str, torch.Tensor]:
    return {name: random(*shape, seed=seed).requires_grad_() for seed, name in enumerate("qkv")}


def test_a_graph_is_called_with_a_tuple_or_a_mapping() -> None:
    a, b = random(4, 8), random(4, 8, seed=1)
    with cudnn.Graph(
        inputs=["add.0::a", b], outputs=["last::OUT_0"], **TYPES, **ON_DEVICE
    ) as graph:
        graph.neg(graph.add(a=a, b=b), name="last")
    assert torch.equal(graph(b, b), -(b + b))
    assert torch.equal(graph({"add.0::a": a, "add.0::b": b})["last::OUT_0"], -(a + b))
    with pytest.raises(RuntimeError, match="is not bound"):
        graph({"add.0::a": a})
    with pytest.raises(RuntimeError, match="built on leaving its block"):
        graph.validate()


def test_a_graph_may_be_told_its_tuples_inside_its_block() -> None:
    a = random(4, 8)
    with cudnn.Graph(**TYPES, **ON_DEVICE) as graph:
        graph.set_io_tuples([a], [graph.neg(a)])
    assert torch.equal(graph(a), -a)


def test_a_graph_refuses_a_repeated_name() -> None:
    with pytest.raises(ValueError, match="named 'same' already"), cudnn.Graph(**TYPES) as graph:
        graph.neg(graph.neg(random(8), name="same"), name="same")


def test_the_operator_counts_the_diagonal_in_its_left_window() -> None:
    tensors = operands(2, 2, 40, 64)
    out, lse = cudnn.sdpa_torch(*tensors.values(), is_causal=True, window_left=5, return_lse=True)
    assert treadle.last_engine() == device.ENGINE
    with torch.no_grad():
        assert_matches(tensors | {"layout": "bhsd", "window": (4, 0)}, out, lse.squeeze(-1))


def test_the_backward_operator_takes_padded_statistics_for_packed_input() -> None:
    from treadle.cudnn.sdpa.fwd.torch_op import thd_lse_to_padded

    tensors, offsets = operands(50, 2, 64), integers(0, 30, 30, 50).flatten()
    packing = {
        "cu_seqlens_q": offsets,
        "cu_seqlens_kv": offsets,
        "max_seqlen_q": 32,
        "max_seqlen_kv": 32,
    }
    out, lse = torch.ops.cudnn.sdpa_fwd(*tensors.values(), 0.125, **packing)
    grad_out = random(*out.shape, seed=4)
    wanted = torch.autograd.grad(out, list(tensors.values()), grad_out)
    with torch.no_grad():
        assert_matches(tensors | {"q_offsets": offsets, "kv_offsets": offsets}, out, lse[..., 0].T)
        padded = thd_lse_to_padded(lse[..., 0], offsets, 32)
        gradients = torch.ops.cudnn.sdpa_bwd(
            grad_out, *tensors.values(), out, padded, 0.125, **packing
        )
    assert_close(gradients, wanted)


@pytest.mark.devices("cuda")
def test_the_provider_serves_pytorchs_cudnn_backend_until_it_is_removed() -> None:
    from torch.nn import attention

    import treadle.cudnn.torch

    tensors = operands(2, 2, 200, 64)
    before = dict(treadle.engine_calls())
    attention.activate_flash_attention_impl("CUDNN")
    try:
        with attention.sdpa_kernel(attention.SDPBackend.CUDNN_ATTENTION):
            out = torch.nn.functional.scaled_dot_product_attention(
                *tensors.values(), is_causal=True
            )
        gradients = torch.autograd.grad(out, list(tensors.values()), out)
    finally:
        attention.restore_flash_attention_impl()
    for key in (("attention", device.ENGINE), ("attention_backward", device.ENGINE)):
        assert treadle.engine_calls()[key] == before.get(key, 0) + 1
    own = treadle.attention(**tensors, layout="bhsd", causal=True)
    assert torch.equal(out, own)
    assert_close(gradients, torch.autograd.grad(own, list(tensors.values()), own))


def test_the_code_in_the_manual_runs() -> None:
    manual = (Path(__file__).resolve().parents[2] / "docs" / "cudnn.md").read_text()
    (block,) = (x for x in re.findall(r"```python\n(.*?)```", manual, re.DOTALL) if "pygraph" in x)
    names: dict[str, Any] = {}
    exec(block, names)
    tensors = {name: names[name] for name in "qkv"}
    assert_matches(tensors | {"layout": "bhsd", "causal": True}, names["out"])
