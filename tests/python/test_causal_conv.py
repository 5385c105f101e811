"""The engines of the causal convolutions, element by element against float64."""

import random
from dataclasses import replace

import pytest
import torch
from torch import bfloat16, float16, float32, float64
from torch.nn import functional

from harness import device, memory
from harness.causal_conv import FIRST, LAST, Case, assert_close, call, filtered

ORDERS = pytest.mark.parametrize("order", [LAST, FIRST], ids=["channels_last", "channels_first"])
# Compiling for the emulator is slow, so it gets one case of each kernel.
NOT_EMULATED = pytest.mark.devices("cpu", "cuda")
TYPES = [bfloat16, float16, float32] + [float64] * (device.NAME == "cpu")
OFFSETS = (3, 3, 4, 6, 39, 39, 64, 90)


def on_device(values, dtype=float32):
    return memory.placed(torch.tensor(values, dtype=dtype))


@NOT_EMULATED
@ORDERS
@pytest.mark.parametrize("tokens", [1, 2, 64, 77, 2500])
def test_lengths(order, tokens):
    Case(order=order, tokens=tokens).check()


@ORDERS
def test_packed_sequences_with_states_and_nan_padding(order):
    Case(order=order, tokens=96, offsets=OFFSETS, initial=True, final=True).check()


@pytest.mark.parametrize("order", device.sample([LAST, FIRST], emulator=[FIRST]))
def test_wide_filters(order):
    Case(order=order, channels=3, tokens=101, width=19, offsets=OFFSETS, initial=True).check()


def random_case(seed):
    draw = random.Random(seed)
    tokens = draw.choice([draw.randint(1, 9), draw.randint(10, 300), 8 * draw.randint(1, 90)])
    case = Case(
        batch=draw.randint(1, 3),
        channels=draw.choice([draw.randint(1, 20), 8 * draw.randint(1, 9)]),
        tokens=tokens,
        width=draw.choice([1, 2, 3, 4, 4, 5, 8, 9, 16, 37]),
        silu=draw.random() < 0.6,
        bias=draw.random() < 0.6,
        order=draw.choice([FIRST, LAST, FIRST, LAST, (2, 0, 1), (1, 2, 0)]),
        gaps=draw.random() < 0.4,
        dtype=draw.choice(TYPES),
        weight_dtype=draw.choice([None, float32]),
        seed=seed,
    )
    if seed % 3 == 0:
        return replace(case, ids=True)
    if seed % 3 == 1:
        bounds = sorted(draw.randint(0, tokens + 1) for _ in range(draw.randint(2, 12)))
        case = replace(case, offsets=tuple(bounds))
    initial, final = draw.random() < 0.6, draw.random() < 0.6
    return replace(case, initial=initial, final=final, extra_columns=draw.choice([0, 0, 1, 5]))


@NOT_EMULATED
@pytest.mark.parametrize("seed", device.sample(range(9), cpu=range(40), emulator=[]))
def test_random_cases(seed):
    random_case(seed).check()


@pytest.mark.devices("cuda")
@ORDERS
@pytest.mark.parametrize("knobs", [{"steps": 3, "patches": 2}, {"tokens": 16, "threads": 96}])
def test_knobs(order, knobs):
    Case(order=order, tokens=3000, ids=True).check(**knobs)


@NOT_EMULATED
@pytest.mark.parametrize("names", [["x"], ["weight"], ["bias"], ["state"]])
def test_each_gradient_alone(names):
    Case(initial=True, final=True).check(names)


@NOT_EMULATED
@pytest.mark.parametrize("empty", [{"batch": 0}, {"channels": 0}, {"tokens": 0}])
def test_nothing_to_do(empty):
    case = Case(initial=True, final=True, **empty)
    inputs = case.inputs()
    results = case.run(inputs)
    assert not results["weight"].any()
    assert not results["bias"].any()
    assert torch.equal(results["final"], inputs["state"])
    assert torch.equal(results["state"], inputs["grad_state"])


@NOT_EMULATED
@ORDERS
def test_gradients_are_the_same_on_every_run(order):
    case = Case(order=order, channels=64, tokens=3000, weight_dtype=float32)
    inputs = case.inputs()
    first, second = case.run(inputs), case.run(inputs)
    assert all(torch.equal(first[name], second[name]) for name in first)


@NOT_EMULATED
@ORDERS
def test_nan_stays_in_its_sequence(order):
    case = Case(order=order, tokens=96, offsets=(0, 40, 50, 96))
    inputs = case.inputs()
    clean = case.run(inputs)
    inputs["x"][..., 40:50] = inputs["grad_out"][..., 40:50] = torch.nan
    dirty = case.run(inputs)
    others = [*range(40), *range(50, 96)]
    assert all(torch.equal(dirty[x][..., others], clean[x][..., others]) for x in ("out", "x"))


@NOT_EMULATED
def test_offsets_in_disorder_stay_inside_the_tensors():
    case = Case(tokens=96, offsets=OFFSETS, initial=True, final=True)
    inputs = case.inputs()
    inputs["offsets"].copy_(torch.tensor([-5, 2**31 - 1, 7, 3, -(2**31), 95, 200, 1]))
    assert all(map(memory.guards_are_intact, case.run(inputs).values()))


@NOT_EMULATED
def test_h39_sequence_ids_are_not_crossed():
    inputs = {
        "x": on_device([[[1, 2, 3, 4, 5]]]),
        "weight": on_device([[1] * 4]),
        "sequence_ids": on_device([[0, 0, 1, 1, 1]], torch.int32),
    }
    results = Case(silu=False).run(inputs | {"grad_out": inputs["x"]}, ["out"])
    assert results["out"].flatten().tolist() == [1, 3, 3, 7, 12]


@pytest.mark.parametrize("tokens", device.sample([65, 4099], emulator=[65]))
def test_h39_sequence_ids_end_with_their_allocation(tokens):
    case = Case(channels=8, tokens=tokens, batch=1, ids=True)
    inputs = case.inputs()
    inputs["sequence_ids"] = inputs["sequence_ids"].to(torch.int32)
    case.compare(inputs, case.run(inputs))


@NOT_EMULATED
def test_h40_a_chunk_shorter_than_the_filter():
    inputs = {
        "x": on_device([[[4]]]),
        "weight": on_device([[1] * 4]),
        "state": on_device([[[1, 2, 3]]]),
        "grad_out": on_device([[[0]]]),
        "grad_state": on_device([[[5, 6, 7]]]),
    }
    results = Case(silu=False, final=True).run(inputs)
    found = [results[name].flatten().tolist() for name in ("out", "final", "x", "state")]
    assert found == [[10], [2, 3, 4], [7], [0, 5, 6]]


@NOT_EMULATED
@pytest.mark.parametrize("ids", [False, True])
@pytest.mark.parametrize(("row", "start"), [(514, 2), (514, 129), (512, 3)])
def test_h41_a_slice_of_wider_rows(row, start, ids):
    case = Case(channels=384, tokens=7, weight_dtype=float32, ids=ids)
    inputs = case.inputs()
    rows = memory.poisoned((2, 7, row), bfloat16)
    inputs["x"] = rows[..., start : start + 384].mT.copy_(inputs["x"])
    case.compare(inputs, case.run(inputs))
    inputs["grad_out"] = on_device(0.75, bfloat16).expand(2, 384, 7)
    case.compare(inputs, case.run(inputs))


@NOT_EMULATED
def test_the_gradient_may_have_the_other_layout():
    case = Case(order=FIRST)
    inputs = case.inputs() | {"x": Case(order=LAST).inputs()["x"]}
    case.compare(inputs, case.run(inputs))


UPDATES = [(4, 4, bfloat16), (4, 3, float32), (1, 0, float16), (3, 9, bfloat16), (20, 22, float32)]


@pytest.mark.parametrize(("width", "length", "dtype"), device.sample(UPDATES, emulator=UPDATES[:1]))
@pytest.mark.parametrize("slots", [None, (6, -1, 0, 7, 3)])
def test_update(width, length, dtype, slots):
    torch.manual_seed(width)
    x, weight, bias = (
        memory.placed(torch.randn(shape).bfloat16(), gaps=slots is not None)
        for shape in ((5, 37), (37, width), (37,))
    )
    state = memory.placed(torch.randn(7, 37, length).to(dtype))
    wanted_state, wanted = state.cpu().double(), torch.zeros(5, 37, dtype=float64)
    for row, slot in enumerate(slots or range(5)):
        if 0 <= slot < 7:
            joined = torch.cat([wanted_state[slot], x[row, :, None].cpu()], 1)
            z = filtered(joined, weight.cpu().double(), 1)[:, 0] + bias.cpu()
            wanted[row], wanted_state[slot] = functional.silu(z), joined[:, 1:]
    out = memory.poisoned((5, 37), bfloat16)
    indices = slots and on_device(slots, torch.int32)
    call("update", (x, weight, bias, None, state, None, None, indices, None, None, out), True, None)
    assert_close("out", out, wanted, 2**-21 * 4 * width)
    assert_close("state", state, wanted_state, 0)
    assert memory.guards_are_intact(out)
    assert memory.guards_are_intact(state)


BLOCKS = [
    Case("b2b", channels=5, tokens=77, width=3, order=FIRST),
    Case("b2b", channels=5, tokens=1200, width=4, mixer_width=8, order=FIRST, dtype=float32),
    Case("b2b", tokens=50, width=2, mixer_width=1, dtype=float16, weight_dtype=float32, gaps=True),
    Case("b2b", tokens=3, width=8, mixer_width=3, order=FIRST),
]


@pytest.mark.parametrize("case", device.sample(BLOCKS, emulator=BLOCKS[:1]))
def test_back_to_back(case):
    case.check()


# Every size of transform, and rows and filters of one chunk and of several.
LONG = [(1, 1), (700, 300), (900, 5000), (2048, 2048), (9000, 3000), (8192, 8192), (20000, 17000)]


@NOT_EMULATED
@pytest.mark.parametrize(("tokens", "width"), LONG)
def test_fft(tokens, width):
    dtype, order = [(float32, FIRST), (bfloat16, LAST)][width in (300, 2048)]
    Case("fft", channels=2, tokens=tokens, width=width, order=order, dtype=dtype).check()


@pytest.mark.devices("emulator", "cuda")
def test_fft_with_a_filter_of_several_chunks():
    case = Case("fft", channels=1, tokens=2300, width=1100, order=FIRST, dtype=float32)
    case.check(points=1024)
