"""treadle.moe and treadle.grouped_matmul."""

import dataclasses
import itertools
import math
import random
import re
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import bfloat16, float32, float64

import treadle
from harness import device, emulator, groups, memory
from harness.device import sample
from test_matmul_functions import GATED, UNGATED, WIDEST, assert_close, draw, plain_mlp
from treadle import _core
from treadle.bench import moe as bench
from treadle.bench.contest import relative_error, time_contenders
from treadle.bench.results import Result
from treadle.bench.timing import Schedule

with_pytorch = pytest.mark.devices("cpu", "cuda")
on_cpu = pytest.mark.devices("cpu")
ROOT = Path(__file__).resolve().parents[2]


def plain_moe(x, w1, w2, logits=None, top_k=None, experts=None, scores=None, **options):
    if logits is not None:
        experts, scores = groups.top_k(logits, top_k)
    biases = {name: options.pop(name) for name in ("bias1", "bias2") if name in options}
    y = 0
    for expert in range(len(w1)):
        share = torch.where(experts == expert, scores, 0).sum(-1, keepdim=True)
        own = {name: bias[expert] for name, bias in biases.items()}
        y = y + share * plain_mlp(x, w1[expert], w2[expert], **own, **options)
    return y


def plain_grouped_matmul(a, b, offsets, bias=None, gather=None, scatter=None):
    """A row that no group gives is 0."""
    rows = groups.gathered(a, gather)
    out = rows.new_zeros(len(rows), b.shape[2])
    for expert, ends in enumerate(itertools.pairwise(groups.bounds_of(offsets, len(rows)))):
        own = slice(*ends)
        product = rows[own] @ b[expert] + (0 if bias is None else bias[expert])
        out[own if scatter is None else scatter[own]] = product
    return out


def layer(dtype, tokens=(2, 19), experts=5, k=2, sizes=(32, 24, 40), parts=2, **features):
    """With `logits` it has those, and otherwise experts, of which some are dropped or repeated."""
    depth, width, columns = sizes
    shapes = {"x": (*tokens, depth), "w1": (experts, depth, parts * width)}
    shapes["w2"] = experts, width, columns
    if features.get("biases"):
        shapes |= {"bias1": (experts, parts * width), "bias2": (experts, columns)}
    arrays = draw(dtype, **shapes)
    for name in features.get("by_columns", ()):
        arrays[name] = memory.placed(arrays[name], order=[0, 2, 1])
    generator = torch.Generator().manual_seed(1)
    if features.get("logits"):
        logits = torch.randn(*tokens, experts, generator=generator)
        return arrays | {"logits": memory.placed(logits.to(dtype))}
    # The last expert has no tokens.
    chosen = torch.randint(-1, max(experts - 1, 1), (*tokens, k), generator=generator)
    scores = torch.rand(*tokens, k, generator=generator).to(torch.promote_types(dtype, float32))
    return arrays | {"experts": memory.placed(chosen), "scores": memory.placed(scores)}


def as_leaves(arrays, frozen=()):
    return {
        name: x.detach().requires_grad_(x.is_floating_point() and name not in frozen)
        for name, x in arrays.items()
    }


def widened(arrays):
    return {
        name: x.cpu().double() if x.is_floating_point() else x.cpu() for name, x in arrays.items()
    }


def check(function, plain, arrays, dtype=None, frozen=(), **options):
    """Compares the result and the gradients, and that a second run gives the same bits."""
    dtype = dtype or next(iter(arrays.values())).dtype
    wide = as_leaves(widened(arrays), frozen)
    wanted = plain(**wide, **options)
    seed = draw(dtype, seed=wanted.shape)["seed"]
    names = [name for name, x in wide.items() if x.requires_grad]
    gradients = torch.autograd.grad(wanted, [wide[x] for x in names], seed.cpu().double())

    def run():
        leaves = as_leaves(arrays, frozen)
        found = function(**leaves, **options)
        return found.detach(), *torch.autograd.grad(found, [leaves[x] for x in names], seed)

    results = run()
    assert results[0].dtype == dtype and results[0].is_contiguous()
    for name, *pair in zip(["out", *names], results, [wanted.detach(), *gradients], strict=True):
        assert_close(*pair, dtype, name)
    assert all(map(torch.equal, results, run()))
    assert torch.equal(function(**arrays, **options), results[0])
    return dict(zip(names, results[1:], strict=True))


ACTIVATIONS = [
    *({"activation": name} for name in [*GATED, *UNGATED] if name is not None),
    {"activation": "clamped_swiglu", "interleaved": True, "constants": {"limit": 1}},
]


@with_pytorch
@pytest.mark.parametrize("options", ACTIVATIONS, ids=str)
@pytest.mark.parametrize("dtype", sample([bfloat16], emulator=[], cpu=[bfloat16, float64]), ids=str)
def test_every_activation(options, dtype):
    parts = 2 if options["activation"] in GATED else 1
    check(treadle.moe, plain_moe, layer(dtype, parts=parts, biases=True), **options)


@with_pytorch
@pytest.mark.parametrize("dtype", device.DTYPES, ids=str)
def test_routing_from_logits(dtype):
    check(treadle.moe, plain_moe, layer(dtype, logits=True, biases=True), top_k=3)


@with_pytorch
@pytest.mark.parametrize("name", ["w1", "w2"])
def test_a_weights_gradient_has_its_layout(name):
    arrays = layer(bfloat16, by_columns=[name])
    gradients = check(treadle.moe, plain_moe, arrays)
    assert all(gradients[x].stride() == arrays[x].stride() for x in ("w1", "w2"))
    assert (gradients[name][-1] == 0).all()


NAMES = ["x", "w1", "w2", "bias1", "bias2", "scores"]


@with_pytorch
@pytest.mark.parametrize("name", NAMES)
def test_one_gradient_alone(name):
    frozen = set(NAMES) - {name}
    assert list(check(treadle.moe, plain_moe, layer(WIDEST, biases=True), frozen=frozen)) == [name]


@with_pytorch
@pytest.mark.parametrize(
    "shape",
    [
        {"tokens": ()},
        {"tokens": (0,)},
        {"k": 0},
        {"experts": 1},
        {"sizes": (8, 0, 8)},
        {"sizes": (0, 8, 0)},
    ],
    ids=str,
)
def test_small_and_empty_layers(shape):
    check(treadle.moe, plain_moe, layer(WIDEST, biases=True, **shape))


@with_pytorch
def test_a_dropped_token_may_hold_nan():
    arrays = layer(bfloat16, tokens=(40,), biases=True)
    arrays["experts"][::3] = -1
    clean = check(treadle.moe, plain_moe, arrays)
    arrays["x"][::3], arrays["scores"][::3] = math.nan, math.nan
    leaves = as_leaves(arrays)
    out = treadle.moe(**leaves)
    seed = draw(bfloat16, seed=out.shape)["seed"]
    seed[::3] = math.nan
    out.backward(seed)
    assert (out[::3] == 0).all()
    assert all(torch.equal(leaves[name].grad, wanted) for name, wanted in clean.items())


@with_pytorch
@pytest.mark.parametrize("seed", sample(range(6), emulator=[], cpu=range(25)))
def test_random_layers(seed):
    pick = random.Random(seed)
    step, experts = pick.choice([1, 8, 8]), pick.randint(1, 12)
    options = dict(pick.choice(ACTIVATIONS))
    k, has_logits = pick.randint(1, experts), pick.random() < 0.5
    arrays = layer(
        WIDEST,
        (round(2 ** pick.uniform(0, 8 if device.NAME == "cpu" else 11)),),
        experts,
        k,
        [step * pick.randint(1, 100 // step) for _ in range(3)],
        2 if options["activation"] in GATED else 1,
        logits=has_logits,
        biases=pick.random() < 0.5,
        by_columns=pick.sample(["w1", "w2"], pick.randint(0, 2)),
    )
    check(treadle.moe, plain_moe, arrays, **options, **({"top_k": k} if has_logits else {}))


@pytest.mark.devices("emulator")
def test_each_pass_has_no_step_to_spare():
    """A matmul is two launches, since the first lists its tiles."""
    arrays = layer(bfloat16, tokens=(40,), by_columns=["w1", "w2"])
    arrays["grad"] = draw(bfloat16, grad=(40, 40))["grad"]
    wide = as_leaves(widened(arrays))
    seed = wide.pop("grad").detach()
    wanted = plain_moe(**wide)
    wanted.backward(seed)
    options, launches = ("swiglu", [0.0], False), [emulator.counter("launches")]
    with emulator.on_device(arrays) as on:
        x, w1, w2, experts, scores, grad = on.values()
        out, *saved = _core.moe(x, w1, w2, *[None] * 3, experts, scores, None, *options, True, None)
        launches.append(emulator.counter("launches"))
        flags = [True, True, True, False, False, True], [True, True]
        found = _core.moe_backward(grad, x, w1, w2, None, None, scores, saved, *options, *flags)
        launches.append(emulator.counter("launches"))
        out, grad_x, grad_w1, grad_w2, grad_scores = map(emulator.to_host, [out, *found])
    # The sort and the sum; then the scores' totals and two sums.
    assert list(np.diff(launches)) == [2 * 2 + 2, 4 * 2 + 3]
    assert_close(out, wanted.detach(), bfloat16)
    for name, one in {
        "x": grad_x,
        "w1": grad_w1.mT,
        "w2": grad_w2.mT,
        "scores": grad_scores,
    }.items():
        assert_close(one, wide[name].grad, bfloat16, name)


@pytest.mark.devices("cuda")
def test_a_captured_step_follows_new_routing():
    arrays = layer(bfloat16, tokens=(300,), logits=True)

    def step():
        leaves = as_leaves(arrays)
        out = treadle.moe(**leaves, top_k=2)
        return out, *torch.autograd.grad(out, list(leaves.values()), out.detach())

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = step()
    arrays["logits"].neg_()[:, 0] += 9
    graph.replay()
    assert all(map(torch.equal, captured, step()))


@with_pytorch
def test_autocast_takes_float32_to_its_own_type():
    call = torch.autocast(device.NAME, bfloat16)(treadle.moe)
    check(call, plain_moe, layer(float32, biases=True), bfloat16)


def grouped_arrays(dtype, rows=70, gathers=False, scatters=False):
    arrays = draw(dtype, a=(30 if gathers else rows, 32), b=(4, 32, 24), bias=(4, 24))
    generator = torch.Generator().manual_seed(0)
    indices = {"offsets": torch.tensor([0, 9, 9, 40, rows], dtype=torch.int32)}
    if gathers:
        indices["gather"] = torch.randint(-1, 32, [rows], generator=generator)
    if scatters:
        indices["scatter"] = torch.randperm(rows, generator=generator)
    return arrays | {name: memory.placed(x) for name, x in indices.items()}


@with_pytorch
@pytest.mark.parametrize(("gathers", "scatters"), [*itertools.product([False, True], repeat=2)])
def test_grouped_matmul_and_its_gradients(gathers, scatters):
    arrays = grouped_arrays(bfloat16, 70, gathers, scatters)
    arrays["b"] = memory.placed(arrays["b"], order=[0, 2, 1] if scatters else None)
    gradients = check(treadle.grouped_matmul, plain_grouped_matmul, arrays)
    assert gradients["b"].stride() == arrays["b"].stride()
    assert treadle.last_engine() == device.ENGINE


@with_pytorch
def test_the_rows_of_no_group_have_a_gradient_of_zero():
    arrays = grouped_arrays(bfloat16)
    arrays["offsets"][0], arrays["offsets"][-1] = 4, 60
    check(
        lambda **given: treadle.grouped_matmul(**given)[4:60],
        lambda **given: plain_grouped_matmul(**given)[4:60],
        arrays,
    )


@with_pytorch
@pytest.mark.timeout(300, method="thread")
def test_both_compile_whole_with_dynamic_shapes():
    options = {"fullgraph": True, "dynamic": True, "backend": "aot_eager"}
    moe, grouped = (torch.compile(x, **options) for x in (treadle.moe, treadle.grouped_matmul))
    for rows in (50, 70):
        check(moe, plain_moe, layer(WIDEST, (2, rows), logits=True, by_columns=["w1"]), top_k=2)
    check(grouped, plain_grouped_matmul, grouped_arrays(WIDEST, gathers=True))
    torch.compiler.reset()


@on_cpu
@pytest.mark.parametrize("has_logits", [False, True])
def test_the_fake_operators_agree_with_the_real_ones(has_logits):
    arrays = as_leaves(layer(bfloat16, logits=has_logits, biases=True, by_columns=["w2"]))
    options = {"top_k": 2} if has_logits else {}
    with torch._subclasses.CrossRefFakeMode():
        out = treadle.moe(**arrays, **options)
        (gradient,) = torch.autograd.grad(out.sum(), arrays["x"], create_graph=True)
    with pytest.raises(treadle.UnsupportedError, match="no second derivative"):
        gradient.sum().backward()


@on_cpu
def test_numpy():
    arrays = layer(float64, logits=True, biases=True)
    out = treadle.moe(**{name: x.numpy() for name, x in arrays.items()}, top_k=2)
    assert_close(torch.from_numpy(out), plain_moe(**arrays, top_k=2), float64)
    arrays = grouped_arrays(float64, gathers=True)
    out = treadle.grouped_matmul(**{name: x.numpy() for name, x in arrays.items()})
    assert (out == plain_grouped_matmul(**arrays).numpy()).all()


def run_moe(arrays, **options):
    if device.NAME != "emulator":
        return treadle.moe(**arrays, **options).cpu()
    parts = {(x, y): getattr(arrays[x], y) for x in ("w1", "w2") for y in ("values", "scales")}
    with emulator.on_device(arrays | parts) as on:
        for name in ("w1", "w2"):
            values, scales = on.pop((name, "values")), on.pop((name, "scales"))
            on[name] = dataclasses.replace(on[name], values=values, scales=scales)
        return emulator.to_host(treadle.moe(**on, **options))


def through_fp8(x):
    return treadle.dequantize(treadle.quantize(x.float(), "fp8", block=(1, 128))).double()


def quantized_layer(format, block, sizes=(256, 128, 128)):
    """Returns the arguments, and the same with the weights that they stand for."""
    arrays = layer(bfloat16, tokens=(150,), sizes=sizes, biases=True)
    wide = widened(arrays)
    for name in ("w1", "w2"):
        weights = arrays[name].mT * (0.1 + torch.rand_like(arrays[name].mT[..., :1]) / 8)
        arrays[name] = treadle.quantize(weights, format, block=block).mT
        wide[name] = treadle.dequantize(arrays[name]).cpu().double()
    return arrays, wide


@pytest.mark.parametrize(
    ("sizes", "interleaved"),
    sample(
        [((256, 128, 128), False), ((128, 256, 256), True), ((176, 80, 48), False)],
        emulator=[((256, 128, 128), False)],
    ),
)
def test_fp8_weights_in_blocks_take_fp8_inputs(sizes, interleaved, monkeypatch):
    torch.manual_seed(0)
    arrays, wide = quantized_layer("fp8", (128, 128), sizes)
    arrays["x"].mul_(torch.rand_like(arrays["x"]) + 0.5)
    wide["x"] = arrays["x"].cpu().double()
    unrounded = plain_moe(**wide, interleaved=interleaved)
    swiglu = GATED["swiglu"]
    monkeypatch.setitem(GATED, "swiglu", lambda *x: through_fp8(swiglu(*x).bfloat16()))
    wanted = plain_moe(**wide | {"x": through_fp8(wide["x"])}, interleaved=interleaved)
    found = run_moe(arrays, interleaved=interleaved)
    # A few activations lie so near a boundary that the sums' last bits decide how they round.
    assert relative_error(found, wanted) < min(0.01, relative_error(found, unrounded) / 2)
    assert relative_error(found, wanted, math.inf) < 0.04


@with_pytorch
@pytest.mark.parametrize(
    ("format", "block"), [("mxfp4", None), ("nvfp4", None), ("mxfp8", None), ("fp8", (1, None))]
)
def test_other_formats_take_their_inputs_as_they_are(format, block):
    torch.manual_seed(0)
    arrays, wide = quantized_layer(format, block, (64, 32, 48))
    assert_close(treadle.moe(**arrays), plain_moe(**wide), bfloat16)
    offsets = torch.tensor([0, 9, 9, 70, 100, 150])
    found = treadle.grouped_matmul(arrays["x"], arrays["w1"], memory.placed(offsets))
    assert_close(found, plain_grouped_matmul(wide["x"], wide["w1"], offsets), bfloat16)
    with torch.autocast(device.NAME, bfloat16):
        assert_close(treadle.moe(**arrays), plain_moe(**wide), bfloat16)
    with pytest.raises(treadle.UnsupportedError, match="w1 is a Quantized"):
        treadle.moe(**arrays | {"x": arrays["x"].requires_grad_()})


@on_cpu
@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"w1": torch.ones(3, 8, 7)}, r"w1 has shape .* must be \(experts, 8, 2 \* I\)"),
        ({"w1": torch.ones(8, 6)}, "w1 has shape"),
        ({"w2": torch.ones(3, 6, 8)}, r"w2 has shape .* must be \(3, 3, D_out\)"),
        ({"w2": torch.ones(3, 3, 8, dtype=bfloat16)}, "w2 has type bfloat16"),
        ({"w2": None}, "w2 is a NoneType"),
        ({"bias1": torch.ones(6)}, r"bias1 has shape .* must be \(3, 6\)"),
        ({"logits": torch.ones(2, 4)}, "logits has shape .* with 3 for its last dim"),
        ({"logits": torch.ones(2, 3, dtype=torch.int32)}, "logits has type int32"),
        ({"top_k": 4}, "top_k is 4, but must be from 1 to 3"),
        ({"top_k": 1.5}, "top_k is 1.5"),
        ({"top_k": None}, "either as logits and top_k"),
        ({"scores": torch.ones(2, 2)}, "either as logits and top_k"),
        ({"activation": "tanh"}, "activation is 'tanh'"),
        *(
            (
                {"logits": None, "top_k": None, "experts": experts, "scores": torch.ones(2, 2)},
                message,
            )
            for experts, message in [
                (torch.ones(2, 2), "experts has type float32"),
                (torch.ones(3, 2, dtype=torch.int32), "experts has shape"),
                (torch.ones(2, 1, dtype=torch.int32), "scores has shape"),
            ]
        ),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_bad_arguments_are_named(arguments, message, requires_grad):
    usual = {"x": torch.ones(2, 8, requires_grad=requires_grad), "logits": torch.ones(2, 3)}
    usual |= {"w1": torch.ones(3, 8, 6), "w2": torch.ones(3, 3, 8), "top_k": 2}
    with pytest.raises(treadle.InvalidArgumentError, match=message):
        treadle.moe(**usual | arguments)


@on_cpu
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"a": torch.ones(2, 35, 32)}, r"a has shape .* \(rows, K\)"),
        ({"a": torch.ones(70, 31)}, "as many as the rows of each expert"),
        ({"b": torch.ones(32, 24)}, "b has shape"),
        ({"offsets": torch.ones(4, dtype=torch.int32)}, "one more than the experts"),
        ({"offsets": torch.ones(5)}, "offsets has type float32"),
        ({"offsets": None}, "offsets is None"),
        ({"bias": torch.ones(24)}, "bias has dims"),
        ({"gather": torch.tensor(1)}, "gather has shape"),
        ({"scatter": torch.arange(9)}, "one entry for each of the 70 rows"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_bad_arguments_of_grouped_matmul_are_named(arguments, message):
    with pytest.raises(treadle.InvalidArgumentError, match=message):
        treadle.grouped_matmul(**grouped_arrays(float32) | arguments)


@with_pytorch
@pytest.mark.parametrize("kind", [{}, {"backward": True}, {"fp8": True}], ids=str)
def test_the_benchmarks_work_agrees_with_its_peer(kind):
    work, result = bench.Work(128, 4, 2, 128, 128, skew=0.3, **kind), Result("row")
    entries = bench.entries(work, ["torch", "cudnn"], work.inputs(device.NAME, 0))
    (bench.time_fp8 if work.fp8 else time_contenders)(
        result, entries, Schedule(1, 0, 0), device.NAME
    )
    assert (result.error, list(result.differences)) == (None, ["torch"])
    assert bench.random_work(3) == bench.random_work(3) != bench.random_work(4)


@with_pytorch
def test_the_example_learns_and_the_manuals_code_runs():
    assert runpy.run_path(str(ROOT / "examples" / "python" / "moe.py"))["main"]() == 0
    names = {}
    for block in re.findall(
        r"```python\n(.*?)```", (ROOT / "docs" / "moe.md").read_text(), re.DOTALL
    ):
        exec(block.replace('"cuda"', f'"{device.NAME}"'), names)
        assert names.pop("out").isfinite().all()
