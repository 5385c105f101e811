"""cuDNN's rotary embedding, and the angles of YaRN."""

import math
from typing import Any

import pytest
import torch
from torch import Tensor

from harness import device
from harness.check import assert_matches
from harness.cudnn import POINTWISE_ENGINE, Session, engines, random
from harness.memory import guards_are_intact, poisoned
from treadle import cudnn

pytestmark = pytest.mark.devices("cpu", "cuda")


def angles(rows: int, width: int) -> Tensor:
    """The second half is not to be read."""
    freqs = random(rows, 1, 1, width, dtype=torch.float32) * 3e4
    freqs[..., width // 2 :] = torch.nan
    return freqs


def rotated(x: Tensor, freqs: Tensor, scale: float = 1) -> Tensor:
    width = freqs.shape[-1]
    kept, low, high = x.double().split([x.shape[-1] - width, width // 2, width // 2], -1)
    turn = torch.exp(1j * freqs[: x.shape[2], 0, 0, : width // 2].double())
    pairs = torch.complex(low, high) * turn
    return torch.cat([kept, pairs.real, pairs.imag], -1) * scale


def assert_rounded_from(actual: Tensor, wanted: Tensor) -> None:
    # One rounding, after float32 arithmetic on values below 8.
    precision = torch.finfo(actual.dtype).eps / 2
    torch.testing.assert_close(actual.double(), wanted, rtol=precision, atol=2**-18)


@pytest.mark.parametrize(
    ("dtype", "size", "width", "steps"),
    [(torch.bfloat16, 64, 0, 1), (torch.float16, 192, 64, 1), (torch.float32, 11, 6, 2)],
)
def test_both_passes_turn_the_last_columns(dtype: Any, size: int, width: int, steps: int) -> None:
    x, freqs = random(2, 37, 3, size, dtype=dtype).transpose(1, 2), angles(40, width or size)
    leaf, grad = x.double().requires_grad_(), random(*x.shape, dtype=dtype, seed=1)
    y = rotated(leaf, freqs, 0.75)
    cases = {
        "rope": (x, y.detach()),
        "rope_backward": (grad, torch.autograd.grad(y, leaf, grad.double())[0]),
    }
    for name, (values, wanted) in cases.items():
        session = Session(dtype)
        inputs = (session.input(values), session.input(freqs))
        result = getattr(session.graph, name)(*inputs, output_scale=0.75, rope_dim=width)
        (actual,) = session.run(result)
        assert engines(session.graph) == [POINTWISE_ENGINE] * steps
        assert actual.stride() == values.stride()
        assert guards_are_intact(actual)
        assert_rounded_from(actual, wanted)
    session.assert_survives_serialisation(result)


def test_many_heads_share_one_table_of_sines() -> None:
    session, x, freqs = Session(), random(2, 1024, 32, 128).transpose(1, 2), angles(1030, 128)
    (actual,) = session.run(session.graph.rope(session.input(x), session.input(freqs)))
    assert engines(session.graph) == [POINTWISE_ENGINE] * 2
    assert_rounded_from(actual, rotated(x, freqs))


def test_the_result_is_an_output_unless_made_virtual_and_feeds_attention() -> None:
    session, freqs = Session(), angles(56, 64)
    q, k, v = (random(2, 2, rows, 64, seed=seed) / 2 for seed, rows in enumerate((40, 56, 56)))
    table = session.input(freqs)
    q_turned, k_turned = (session.graph.rope(session.input(x), table) for x in (q, k))
    saved_q = session.pack[q_turned] = poisoned(q.shape, q.dtype)
    k_turned.set_output(False).set_data_type(k.dtype)
    o, _ = session.graph.sdpa(q_turned, k_turned, session.input(v), generate_stats=False)
    (out,) = session.run(o)
    assert engines(session.graph) == [POINTWISE_ENGINE, POINTWISE_ENGINE, device.ENGINE]
    assert_rounded_from(saved_q, rotated(q, freqs))
    arguments = {"q": saved_q, "k": rotated(k, freqs).half(), "v": v}
    assert_matches(arguments | {"layout": "bhsd", "scale": 1.0}, out)


def test_the_backward_pass_takes_attentions_gradients_bound_or_virtual() -> None:
    forward, freqs = Session(), angles(40, 64)
    q, k, v, grad = (random(2, 2, 40, 64, seed=seed) / 2 for seed in range(4))
    out, stats = forward.run(
        *forward.graph.sdpa(*map(forward.input, (q, k, v)), generate_stats=True)
    )

    def run(binds: bool) -> list[Tensor]:
        session = Session()
        dq, dk, dv = session.graph.sdpa_backward(
            *map(session.input, (q, k, v, out, grad, stats)), use_deterministic_algorithm=True
        )
        turned = [session.graph.rope_backward(x, session.input(freqs)) for x in (dq, dk)]
        return session.run(*turned, dv, *((dq, dk) if binds else ()))

    bound = run(binds=True)
    for turned, gradient in zip(run(binds=False)[:2], bound[3:], strict=True):
        assert_rounded_from(turned, rotated(gradient, -freqs))


@pytest.mark.devices("cpu")
@pytest.mark.parametrize(
    ("dims", "freqs", "width", "message"),
    [
        ([2, 8, 16], [8, 1, 1, 16], 0, "it needs four"),
        ([1, 2, 8, 16], [8, 1, 1, 7], 7, "make rope_dim even"),
        ([1, 2, 8, 16], [8, 1, 1, 18], 18, "18 of 16 columns"),
        ([1, 2, 8, 16], [7, 1, 1, 16], 0, "S at least 8"),
        ([1, 2, 8, 16], [8, 1, 1, 16], 8, r"needs \(S, 1, 1, 8\)"),
    ],
)
def test_wrong_dims_are_refused(dims: Any, freqs: Any, width: int, message: str) -> None:
    graph = Session().graph
    graph.rope(graph.tensor(dims), graph.tensor(freqs, data_type=torch.float32), rope_dim=width)
    with pytest.raises(ValueError, match=message):
        graph.validate()
    assert cudnn.get_last_error_string().startswith("rope")


@pytest.mark.devices("cpu")
def test_a_ragged_input_is_refused() -> None:
    graph = Session().graph
    x = graph.tensor([1, 2, 8, 16], ragged_offset=graph.tensor([2, 1, 1, 1], data_type=torch.int32))
    graph.rope(x, graph.tensor([8, 1, 1, 16], data_type=torch.float32))
    with pytest.raises(RuntimeError, match="ragged"):
        graph.validate()


@pytest.mark.devices("cpu")
def test_yarn_slows_only_the_pairs_that_turn_seldom() -> None:
    freqs, scale = cudnn.yarn.compute_yarn_freqs(3, 64, scaling_factor=40, device="cpu")
    assert freqs.shape == (3, 1, 1, 64)
    assert not freqs[..., 32:].any()
    assert scale == pytest.approx(1 + 0.1 * math.log(40))
    # In 4096 positions, pair 10.5 turns 32 times and pair 22.5 once.
    pairs = torch.arange(32.0)
    slowed = ((pairs - 10) / 13).clamp(0, 1)
    wanted = 2 * 1e4 ** (-pairs / 32) * (1 - slowed + slowed / 40)
    torch.testing.assert_close(freqs[2, 0, 0, :32], wanted, atol=0, rtol=1e-5)
