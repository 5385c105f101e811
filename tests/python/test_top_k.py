"""treadle.top_k. A choice rounds nothing, so every comparison is exact."""

import pytest
import torch
from torch import bfloat16, float16, float64, inf, nan

import treadle
from harness import device, memory, selection
from harness.fusion import ENGINE
from treadle import _tuning

with_pytorch = pytest.mark.devices("cpu", "cuda")
# So few candidates fit that short rows take every path of the kernel.
SMALL = {"top_k_threads": 64, "capacity": 128} if ENGINE == "cuda" else {}


def check(scores, k, lengths=None, **placement):
    values, indices = selection.call(
        treadle.top_k,
        memory.placed(scores, **placement),
        k,
        lengths=None if lengths is None else memory.placed(lengths),
    )
    assert treadle.last_engine() == ENGINE
    wanted_values, wanted_indices = selection.top_k(scores, k, lengths)
    torch.testing.assert_close(indices, wanted_indices, rtol=0, atol=0)
    torch.testing.assert_close(values, wanted_values, rtol=0, atol=0, equal_nan=True)


def hard_rows(columns, seed=0):
    generator = torch.Generator().manual_seed(seed)
    noise = torch.randn(12, columns, generator=generator)
    place = torch.arange(columns)
    rows = [
        noise[0],
        place.float(),
        -place.float(),
        torch.zeros(columns),
        noise[1].round(),
        noise[2].relu() * noise[3].sign(),
        noise[4].masked_fill(noise[5] < 2, -inf),
        noise[6].masked_fill(noise[7] > 1, nan).masked_fill(noise[7] < -1, inf),
        1 + noise[8] * 1e-6,
        # What a sample sees is unlike the rest.
        noise[9] + 100 * (place % 128 < 8),
        noise[10] - 100 * (place % 128 < 8),
        torch.full((columns,), -inf),
    ]
    return torch.stack(rows)


@pytest.mark.parametrize(("columns", "k"), [(5, 2048), (127, 1), (1030, 40), (2049, 300)])
def test_ties_infinities_and_misleading_samples(columns, k):
    with _tuning.knobs(**SMALL):
        check(hard_rows(columns), k)


@pytest.mark.parametrize(("columns", "k"), [(20, 12), (777, 12), (300, 32), (300, 33)])
def test_a_warp_for_each_row(columns, k):
    with _tuning.knobs(**({"top_k_threads": 32, "capacity": 32} if SMALL else {})):
        check(hard_rows(columns), k)


def test_what_lies_past_a_length_is_not_read():
    lengths = torch.tensor([[0, 1, 63, 64], [65, 700, 10**12, -5]])
    scores = hard_rows(701)[:8].view(2, 4, -1)
    with _tuning.knobs(**SMALL):
        check(scores.masked_fill(torch.arange(701) >= lengths[..., None], nan), 64, lengths)


@pytest.mark.parametrize("placement", [{"gaps": True}, {"order": (1, 0)}], ids=str)
def test_strides(placement):
    with _tuning.knobs(**SMALL):
        check(hard_rows(333), 17, **placement)


@pytest.mark.parametrize(
    "dtype",
    device.sample([bfloat16, float16], emulator=[bfloat16], cpu=[bfloat16, float16, float64]),
    ids=str,
)
def test_types(dtype):
    check(hard_rows(901).to(dtype), 50)


@pytest.mark.devices("cuda")
@pytest.mark.parametrize(
    ("repeats", "columns", "k"),
    [(12, 32768, 2048), (1, 200003, 2048), (12, 50000, 6000), (1, 70000, 30000), (40, 1024, 16)],
)
def test_long_rows(repeats, columns, k):
    check(torch.cat([hard_rows(columns, seed) for seed in range(repeats)]), k)


def test_empty_shapes():
    with _tuning.knobs(**SMALL):
        check(torch.zeros(0, 7), 3)
        check(torch.zeros(2, 0), 3)


@with_pytorch
def test_gradients_reach_the_chosen_scores_and_the_call_compiles():
    scores = torch.tensor([[3.0, -inf, 1, 2], [-inf, 5, -inf, -inf]], device=device.MEMORY)
    scores.requires_grad_()
    values, _ = torch.compile(treadle.top_k, fullgraph=True, backend="aot_eager")(scores, 2)
    values.backward(scores.new_tensor([[1, 2], [3, 4]]))
    torch.compiler.reset()
    assert scores.grad.tolist() == [[1, 0, 0, 2], [0, 3, 0, 0]]


@pytest.mark.devices("cpu")
@pytest.mark.parametrize(
    ("scores", "k", "lengths", "message"),
    [
        (torch.zeros(2, 3), 0, None, "k is 0"),
        (torch.zeros(()), 1, None, "scores has shape"),
        (torch.zeros(2, 3).int(), 1, None, "scores has type int32"),
        (torch.zeros(2, 3), 1, torch.zeros(3).int(), "lengths has shape"),
        (torch.zeros(2, 3), 1, torch.zeros(2), "lengths has type float32"),
    ],
)
def test_bad_arguments(scores, k, lengths, message):
    with pytest.raises(treadle.InvalidArgumentError, match=message):
        treadle.top_k(scores, k, lengths=lengths)
