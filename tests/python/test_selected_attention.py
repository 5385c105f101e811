"""treadle.selected_attention."""

import random

import pytest
import torch
from torch import bfloat16, float16, float32, float64, nan

import treadle
from harness import device, selection
from harness.selection import assert_near, integers, widened
from treadle import _tuning
from treadle._selection import Request

with_pytorch = pytest.mark.devices("cpu", "cuda")

# Ways to lay out 40 queries and 230 keys.
LAYOUTS = {
    "causal": {"q_positions": integers(190, -3)},
    "open": {"causal": False, "kv_lengths": integers(100, 0)},
    "packed": {
        "q_offsets": integers(1, 2, 2, 20, 39),
        "kv_offsets": integers(3, 70, 75, 75, 229),
        "q_positions": integers(66, 0, 0, 120),
    },
}


def draw(heads, groups, sizes, block, layout, *, dtype=bfloat16, slots=4, seed=0, **fields):
    """The lists have repeats and entries out of range, and padding holds NaN."""
    generator = torch.Generator().manual_seed(seed)
    fields = {**LAYOUTS.get(layout, {}), **fields}
    queries, keys = fields.pop("lengths", (40, 230))
    batch = () if "q_offsets" in fields else (2,)
    shapes = [(queries, heads, sizes[0]), (keys, groups, sizes[0]), (keys, groups, sizes[1])]
    q, k, v = (torch.randn(*batch, *shape, generator=generator).to(dtype) for shape in shapes)
    for entry, length in enumerate(fields.get("kv_lengths", ())):
        k[entry, length:] = v[entry, length:] = nan
    shape = (*batch, queries, groups, slots)
    blocks = torch.randint(-1, keys // block + 2, shape, generator=generator).int()
    return Request(q, k, v, indices=blocks, form="selected_attention", block=block, **fields)


def wanted_gradients(wanted, leaves, out, grad_out):
    """The backward pass is given the rounded output. The change that this makes to each row's
    delta is that of a gradient at the LSE."""
    shifts = ((wanted[0].detach() - out) * grad_out).sum(-1)
    return torch.autograd.grad(wanted, leaves, (grad_out.double(), shifts))


def check(request, backward=True, **knobs):
    dtype = request.q.dtype
    wide = widened(request)
    leaves = [x.requires_grad_() for x in wide[:3]]
    wanted = selection.attention(wide)
    with _tuning.knobs(**(knobs if device.ENGINE == "sm90" else {})):
        out, lse = selection.run(request, wanted, [dtype, torch.promote_types(dtype, float32)])
        assert_near(out, wanted[0], dtype, "out")
        assert_near(lse, wanted[1], lse.dtype, "lse")
        if not backward:
            return
        noise = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).to(dtype)
        gradients = wanted_gradients(wanted, leaves, out, noise)
        request = request._replace(
            form="selected_attention_backward", out=out, lse=lse, gradient=noise
        )
        found = selection.run(request, gradients, [dtype] * 3)
    for name, ours, theirs in zip("qkv", found, gradients, strict=True):
        assert_near(ours, theirs, dtype, name)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("block", "deterministic"), [(64, False), (24, True), (100, False)])
def test_both_passes(layout, block, deterministic):
    request = draw(12, 2, (80, 48), block, layout, deterministic=deterministic)
    check(request, chunk_rows=40 if block == 64 else 17, item_steps=1)


@with_pytorch
@pytest.mark.parametrize(
    ("heads", "sizes", "dtype"),
    device.sample(
        [(32, (128, 128), bfloat16), (2, (192, 128), float16), (144, (64, 64), bfloat16)],
        emulator=[],
        cpu=[(2, (5, 3), float64), (4, (8, 8), float32), (6, (16, 8), float16)],
    ),
    ids=str,
)
def test_shapes_and_types(heads, sizes, dtype):
    check(draw(heads, 2, sizes, 32, "causal", dtype=dtype, slots=11, scale=-0.1))


@pytest.mark.devices("cuda")
def test_the_widest_heads():
    check(draw(8, 1, (256, 256), 64, "causal"), backward=False)


@with_pytorch
@pytest.mark.parametrize("seed", range(4))
def test_random_batches(seed):
    rng = random.Random(seed)
    count, queries, keys = rng.randrange(1, 6), rng.randrange(1, 1500), rng.randrange(1, 600)
    queries = queries if device.NAME == "cuda" else queries // 20 + 1
    q_offsets, kv_offsets = (
        integers(*sorted(rng.randrange(end + 1) for _ in range(count + 1)))
        for end in (queries, keys)
    )
    request = draw(
        12, 2, (80, 48), rng.randrange(1, 130), "", seed=seed, slots=rng.randrange(1, 20),
        lengths=(queries, keys), q_offsets=q_offsets, kv_offsets=kv_offsets, causal=seed % 2 == 0,
    )  # fmt: skip
    check(request)


def test_no_blocks_no_keys_and_no_queries():
    check(draw(12, 2, (80, 48), 64, "causal", slots=0))
    for lengths in [(3, 0), (0, 9)]:
        check(draw(12, 2, (80, 48), 64, "", lengths=lengths))


def test_offsets_that_decrease_or_overrun_stay_inside_the_tensors():
    request = draw(12, 2, (80, 48), 16, "packed")._replace(
        q_offsets=integers(0, 20, 9, 10**9, 30), kv_offsets=integers(100, 999, -7, 150, 230)
    )
    selection.run(request, [torch.empty(40, 12, 48), torch.empty(40, 12)], [bfloat16, float32])


@with_pytorch
def test_autograd_repeats_bit_for_bit_under_torch_compile():
    request = draw(12, 2, (80, 48), 64, "", lengths=(2000 if device.NAME == "cuda" else 90, 130))
    leaves = [x.to(device.MEMORY).requires_grad_() for x in request[:3]]
    compiled = torch.compile(treadle.selected_attention, fullgraph=True, backend="aot_eager")

    def results(function):
        out = function(*leaves, request.indices.to(device.MEMORY), deterministic=True)
        return [x.detach().cpu() for x in (out, *torch.autograd.grad(out.sum(), leaves))]

    out, *found = results(compiled)
    torch.compiler.reset()
    assert all(map(torch.equal, (out, *found), results(treadle.selected_attention)))
    wide = widened(request)
    wide_leaves = [x.requires_grad_() for x in wide[:3]]
    wanted = selection.attention(wide)
    assert_near(out, wanted[0], bfloat16, "out")
    gradients = wanted_gradients(wanted, wide_leaves, out, torch.ones_like(out))
    for name, ours, theirs in zip("qkv", found, gradients, strict=True):
        assert_near(ours, theirs, bfloat16, name)


@pytest.mark.devices("cpu")
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"v": torch.zeros(1, 6, 1, 8)}, "v has dims"),
        ({"v": None}, "v is None"),
        ({"blocks": torch.zeros(1, 4, 2, 3).int()}, "blocks has dims"),
        ({"blocks": torch.zeros(1, 4, 3).int()}, "blocks has shape"),
        ({"block_size": 0}, "block_size is 0"),
    ],
)
def test_bad_arguments(change, message):
    k, blocks = torch.zeros(1, 5, 1, 8), torch.zeros(1, 4, 1, 3).int()
    good = {"q": torch.zeros(1, 4, 2, 8), "k": k, "v": k, "blocks": blocks}
    with pytest.raises(treadle.InvalidArgumentError, match=message):
        treadle.selected_attention(**{**good, **change})
