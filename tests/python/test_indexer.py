"""Scores of keys, their top-k and their gradients."""

import random

import pytest
import torch
from torch import bfloat16, float16, float32, float64, inf, nan

import treadle
from harness import device, selection
from harness.selection import assert_near, integers, on_grid, widened
from treadle import _tuning
from treadle._selection import Request

FLOAT8 = torch.float8_e4m3fn
with_pytorch = pytest.mark.devices("cpu", "cuda")

# Ways to lay out 70 queries and 200 keys.
LAYOUTS = {
    "causal": {"q_positions": integers(130, -20)},
    "ratio": {"ratio": 4, "q_positions": integers(700, 2), "kv_lengths": integers(150, 999)},
    "open": {"causal": False, "kv_lengths": integers(0, 65), "max_kv_length": 130},
    "packed": {
        "q_offsets": integers(2, 3, 3, 40, 66),
        "kv_offsets": integers(1, 67, 70, 70, 199),
        "q_positions": integers(65, 0, 0, 100),
        "max_kv_length": 131,
    },
}


def draw(heads, size, layout, *, dtype=bfloat16, groups=None, listed=0, seed=0, **fields):
    """Padding of k holds NaN."""
    generator = torch.Generator().manual_seed(seed)
    fields = {**LAYOUTS.get(layout, {}), **fields}
    queries, keys = fields.pop("lengths", (70, 200))
    batch = () if "q_offsets" in fields else (2,)
    by_group = () if groups is None else (groups,)
    k = on_grid(generator, *batch, keys, *by_group, size, dtype=float32)
    for entry, length in enumerate(fields.get("kv_lengths", ()) if batch else ()):
        k[entry, length:] = nan
    if listed:
        shape = (*batch, queries, *by_group, listed)
        fields["indices"] = torch.randint(-9, keys + 9, shape, generator=generator).int()
    weights = on_grid(
        generator, *batch, queries, heads, dtype=float64 if dtype == float64 else float32
    )
    q = on_grid(generator, *batch, queries, heads, size, dtype=dtype)
    return Request(q, k.to(dtype), weights=weights, **fields)


def as_attention(request):
    lse = request.weights.abs() + 3
    lse[..., 5, 0], lse[..., 6, :] = inf, -inf
    return request._replace(weights=None, lse=lse)


def wide_type(request):
    return float64 if request.q.dtype == float64 else float32


def check_scores(request):
    wanted, _ = selection.scores(widened(request))
    (found,) = selection.run(request, [wanted], [wide_type(request)])
    assert_near(found, wanted, found.dtype)
    return found


def check_top_k(request, k, reserved=(0, 0), **knobs):
    """It must be the top-k of the very scores that the engine gives."""
    scores = check_scores(request)
    scores[..., : reserved[0]] = -inf
    request = request._replace(
        form="top_keys", top_k=k, reserved_first=reserved[0], reserved_last=reserved[1]
    )
    wanted = selection.top_k(scores, k, selection.scores(widened(request))[1])
    with _tuning.knobs(**(knobs if device.ENGINE == "sm90" else {})):
        found = selection.run(request, wanted, [x.dtype for x in wanted])
    torch.testing.assert_close(found, list(wanted), rtol=0, atol=0)


def check_gradients(request, **knobs):
    wide = widened(request)
    leaves = [x.requires_grad_() for x in (wide.q, wide.k, wide.weights)]
    scores, _ = selection.scores(wide)
    noise = torch.randn(scores.shape, generator=torch.Generator().manual_seed(1)) * 1e-9
    wanted = torch.autograd.grad(scores, leaves, noise.double())
    request = request._replace(
        form="key_scores_backward",
        gradient=noise.masked_fill(scores == -inf, nan).to(wide_type(request)),
    )
    with _tuning.knobs(**(knobs if device.ENGINE == "sm90" else {})):
        found = selection.run(request, wanted, [request.q.dtype] * 2 + [request.weights.dtype])
    for name, ours, theirs in zip(("q", "k", "weights"), found, wanted, strict=True):
        assert_near(ours, theirs, request.q.dtype, name)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_scores(layout):
    check_scores(draw(20, 72, layout, scale=-0.5))


@pytest.mark.parametrize(
    ("heads", "size", "dtype"),
    device.sample(
        [(64, 128, bfloat16), (1, 8, float16), (128, 192, float16), (200, 64, bfloat16)],
        emulator=[],
        cpu=[(3, 5, float64), (8, 16, float32), (4, 8, float16)],
    ),
    ids=str,
)
@with_pytorch
def test_shapes_and_types(heads, size, dtype):
    check_scores(draw(heads, size, "causal", dtype=dtype))


@pytest.mark.parametrize("listed", device.sample([0, 70], emulator=[0]))
def test_float8_with_descales(listed):
    request = draw(64, 128, "packed", dtype=FLOAT8, listed=listed)
    generator = torch.Generator().manual_seed(2)
    q_descale, k_descale = (torch.rand(x.shape[:-1], generator=generator) for x in request[:2])
    check_scores(request._replace(q_descale=q_descale, k_descale=k_descale))


@with_pytorch
@pytest.mark.parametrize("dtype", [bfloat16, FLOAT8], ids=str)
def test_values_that_do_not_sum_exactly(dtype):
    torch.manual_seed(0)
    q, k, weights = torch.randn(1, 40, 64, 128), torch.randn(1, 300, 128), torch.randn(1, 40, 64)
    request = Request(q.to(dtype), k.to(dtype), weights=weights.bfloat16(), causal=False)
    wanted, _ = selection.scores(widened(request))
    (found,) = selection.run(request, [wanted], [float32])
    # FP8's tensor cores keep about 14 bits of a sum, more than float16 has.
    assert_near(found, wanted, float16 if dtype == FLOAT8 else float32)


@pytest.mark.parametrize("layout", ["ratio", "packed"])
@pytest.mark.parametrize(
    ("heads", "size"), device.sample([(8, 384), (128, 576)], emulator=[(8, 384)], cpu=[(8, 384)])
)
def test_attention_weights_of_listed_keys(heads, size, layout):
    check_scores(as_attention(draw(heads, size, layout, listed=130, scale=0.02)))


@pytest.mark.parametrize("pool", device.sample([1, 2, 8, 16], emulator=[2], cpu=[2, 3]))
def test_pooled_weights_of_groups_and_their_top_k(pool):
    for layout in ("ratio", "packed"):
        request = as_attention(draw(32, 64, layout, groups=2, block=pool))
        check_top_k(request, 5, (1, 2), chunk_rows=33, top_k_threads=32, capacity=32)


@pytest.mark.parametrize(("layout", "k"), [("causal", 64), ("open", 2048), ("packed", 3)])
def test_top_k_in_chunks(layout, k):
    knobs = {"chunk_rows": 16 if k < 99 else 70, "top_k_threads": 32, "capacity": 32}
    check_top_k(draw(20, 72, layout), k, split_steps=2, **knobs)


@with_pytorch
def test_one_query_and_no_keys():
    check_top_k(draw(64, 128, "", lengths=(1, 5000), causal=False), 100)
    check_top_k(draw(20, 72, "", lengths=(70, 0)), 4)
    check_scores(draw(20, 72, "", lengths=(0, 9)))
    check_gradients(draw(12, 48, "", lengths=(5, 0)))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("listed", [0, 70])
def test_gradients(layout, listed):
    request = draw(12, 48, layout, listed=listed, scale=0.3, deterministic=listed > 0)
    check_gradients(request, splits=3)


@with_pytorch
@pytest.mark.parametrize(
    ("heads", "groups", "listed", "deterministic"),
    [(64, None, 70, False), (64, None, 0, False), (200, 2, 0, True), (200, 2, 9, False)],
)
def test_gradients_of_many_heads(heads, groups, listed, deterministic):
    size = 128 if device.NAME == "cuda" else 8
    check_gradients(
        draw(heads, size, "packed", groups=groups, listed=listed, deterministic=deterministic)
    )


@with_pytorch
@pytest.mark.parametrize("seed", range(6))
def test_random_batches(seed):
    rng = random.Random(seed)
    count, queries, keys = rng.randrange(6), rng.randrange(1, 150), rng.randrange(1, 400)
    q_offsets, kv_offsets = (
        integers(*sorted(rng.randrange(end + 1) for _ in range(count + 1)))
        for end in (queries, keys)
    )
    request = draw(
        12, 48, "", seed=seed, lengths=(queries, keys), q_offsets=q_offsets, kv_offsets=kv_offsets,
        ratio=rng.randrange(1, 4), q_positions=integers(*rng.sample(range(-9, 99), count)),
    )  # fmt: skip
    check_top_k(request, rng.randrange(1, 99), chunk_rows=rng.randrange(1, 99))
    if count:
        check_gradients(request)


def test_offsets_that_decrease_or_overrun_stay_inside_the_tensors():
    request = draw(20, 72, "packed")._replace(
        q_offsets=integers(60, -4, 10**9, 3, 50), kv_offsets=integers(190, 500, -7, 150, 20)
    )
    selection.run(request, [torch.empty(70, 131)], [float32])


@with_pytorch
def test_the_loss_trains_through_the_top_k_under_torch_compile():
    request = draw(12, 48, "", scale=0.01)
    target = torch.rand(2, 70, 8, generator=torch.Generator().manual_seed(3))

    def loss(q, k, weights, target):
        values, indices = treadle.indexer_top_k(q, k, weights, 8, scale=0.01, ratio=2)
        return treadle.indexer_loss(values, target), indices

    leaves = [x.to(device.MEMORY).requires_grad_() for x in (request.q, request.k, request.weights)]
    compiled = torch.compile(loss, fullgraph=True, backend="aot_eager")
    found, indices = compiled(*leaves, target.to(device.MEMORY))
    torch.compiler.reset()
    wide = widened(request._replace(indices=indices.cpu(), ratio=2))
    wide_leaves = [x.requires_grad_() for x in (wide.q, wide.k, wide.weights)]
    # The first query sees nothing, and adds 0.
    scores, is_seen = selection.scores(wide)[0][:, 1:], indices.cpu()[:, 1:] >= 0
    shares = torch.nn.functional.normalize(target[:, 1:].double() * is_seen, p=1, dim=-1)
    wanted = (shares * (shares.log() - scores.log_softmax(-1)).where(is_seen, 0)).sum() / 140
    assert_near(found, wanted, float32)
    gradients = torch.autograd.grad(found, leaves), torch.autograd.grad(wanted, wide_leaves)
    for ours, theirs in zip(*gradients, strict=True):
        assert_near(ours, theirs, bfloat16)


@pytest.mark.devices("cuda")
def test_70000_queries_repeat_bit_for_bit():
    torch.manual_seed(0)
    shapes = [(1, 70000, 12, 48), (1, 70000, 48), (1, 70000, 12)]
    leaves = [torch.randn(x, device="cuda", dtype=bfloat16).requires_grad_() for x in shapes]
    # Many queries add to the same few keys.
    indices = torch.randint(69900, 70000, (1, 70000, 64), device="cuda", dtype=torch.int32)
    noise = torch.randn(indices.shape, device="cuda")

    def gradients(deterministic):
        scores = treadle.indexer_scores(
            *leaves, indices=indices, causal=False, deterministic=deterministic
        )
        return torch.autograd.grad(scores, leaves, noise)

    first = gradients(True)
    assert all(map(torch.equal, first, gradients(True)))
    q, k, weights = (x.detach()[0].double().requires_grad_() for x in leaves)
    products = torch.einsum("ihd,jd->ihj", q, k[69900:]).relu()
    scores = (weights[..., None] * products).sum(1).gather(-1, indices[0].long() - 69900)
    wanted = torch.autograd.grad(scores, k, noise[0].double())[0].cpu()
    for found in (first, gradients(False)):
        assert_near(found[1][0], wanted, bfloat16)


@pytest.mark.devices("cpu")
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"q": torch.zeros(4, 2, 8)}, "q has shape"),
        ({"k": torch.zeros(1, 5, 7)}, "k has dims"),
        ({"k": torch.zeros(1, 5, 3, 8)}, "3 heads; that must divide"),
        ({"k": torch.zeros(1, 5, 8).double()}, "k has type float64"),
        ({"weights": torch.zeros(1, 4, 3)}, "weights has dims"),
        ({"weights": None}, "exactly one of weights and lse"),
        ({"indices": torch.zeros(1, 4, 2).long()}, "indices has type int64"),
        ({"ratio": 0}, "ratio is 0"),
        ({"ratio": 2, "causal": False}, "causal mask, which is off"),
        ({"scale": nan}, "scale is nan"),
        ({"kv_lengths": integers(1, 2)}, "kv_lengths has dims"),
        ({"kv_offsets": integers(0, 2)}, "given together"),
    ],
)
def test_bad_arguments(change, message):
    good = {
        "q": torch.zeros(1, 4, 2, 8),
        "k": torch.zeros(1, 5, 8),
        "weights": torch.zeros(1, 4, 2),
    }
    with pytest.raises(treadle.InvalidArgumentError, match=message):
        treadle.indexer_scores(**{**good, **change})


@pytest.mark.devices("emulator", "cuda")
@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ({"heads": 8, "size": 20}, "multiple of 8"),
        ({"heads": 8, "size": 256, "dtype": FLOAT8}, "up to 128"),
        ({"heads": 264, "size": 576}, "at most 256"),
        ({"heads": 8, "size": 8, "dtype": float32}, "float16 or bfloat16"),
    ],
)
def test_what_the_gpu_declines(shape, message):
    request = draw(layout="", lengths=(1, 1), **shape)
    with pytest.raises(treadle.UnsupportedError, match=message):
        selection.run(request, [torch.empty(2, 1, 1)], [float32])
