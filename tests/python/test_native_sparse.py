"""treadle.native_sparse_attention, and cuDNN Frontend's wrappers of its branches."""

import math

import pytest
import torch
from torch import bfloat16, float32, inf

import treadle
from harness import device, selection
from harness.selection import assert_near, integers, masked_attention
from treadle import cudnn
from treadle._selection import Request

pytestmark = pytest.mark.devices("cpu", "cuda")
STRIDE, BLOCK, COUNT, WINDOW = 4, 8, 7, 20
SIZES = {"stride": STRIDE, "block_size": BLOCK, "block_count": COUNT, "window": WINDOW}


def draw(*lengths, seed=0):
    """Returns packed q, k, v, their summaries and gates."""
    generator = torch.Generator().manual_seed(seed)
    tokens, summaries = sum(lengths), sum(n // STRIDE for n in lengths)
    shapes = [(tokens, 8, 32), *[(n, 2, size) for n in (tokens, summaries) for size in (32, 16)]]
    tensors = [torch.randn(shape, generator=generator) for shape in shapes]
    return [x.bfloat16() for x in (*tensors, torch.rand(tokens, 8, 3, generator=generator))]


def moved(*tensors):
    return [x.to(device.MEMORY) for x in tensors]


def compressed(q, k, v):
    i = torch.arange(len(q))[:, None, None]
    return masked_attention(q, k, v, torch.arange(len(k)) < (i + 1) // STRIDE, None)


def block_scores(q, k, lead=0):
    """Of one sequence, with -inf for the blocks that do not compete. cuDNN has a `lead` of 1."""
    lse = compressed(q, k, k)[1]
    request = Request(q[None], k[None], lse=lse[None], ratio=STRIDE, block=BLOCK // STRIDE)
    scores = selection.scores(request)[0][0].detach()
    n, i = torch.arange(scores.shape[-1]), torch.arange(len(q))[:, None, None]
    return scores.masked_fill((n == 0) | (n >= (i + lead) // BLOCK - 2), -inf)


def assert_are_best(blocks, scores):
    """Blocks that nearly tie may change places."""
    wanted = selection.top_k(scores, blocks.shape[-1])[0]
    found = torch.nn.functional.pad(scores, (1, 0), value=-inf).gather(-1, blocks.long() + 1)
    assert_near(found.sort().values.float(), wanted.sort().values, float32)


def reference(q, k, v, k_compressed, v_compressed, gates, blocks):
    j = torch.arange(len(k))
    i = j[:, None, None]
    assert_are_best(blocks[..., 1:-3], block_scores(q, k_compressed))
    is_listed = (blocks[..., 1:-3, None] == j // BLOCK).any(-2)
    is_listed = is_listed | (j < BLOCK) | (j // BLOCK >= i // BLOCK - 2)
    branches = [
        compressed(q, k_compressed, v_compressed)[0],
        masked_attention(q, k, v, is_listed & (j <= i), None)[0],
        masked_attention(q, k, v, (j > i - WINDOW) & (j <= i), None)[0],
    ]
    return (torch.stack(branches, -1) * gates[:, :, None]).sum(-1)


@pytest.mark.parametrize("is_packed", [False, True], ids=["dense and compiled", "packed"])
def test_both_passes(is_packed):
    lengths = (131, 0, 3, 70) if is_packed else (131, 131)
    summaries = [n // STRIDE for n in lengths]
    inputs = draw(*lengths)
    leaves = [x.detach().requires_grad_() for x in moved(*inputs)]
    function, given, options = treadle.native_sparse_attention, leaves, {}
    if is_packed:
        bounds = moved(*(integers(0, *counts).cumsum(0) for counts in (lengths, summaries)))
        options = {"offsets": bounds[0], "compressed_offsets": bounds[1], "max_length": 131}
    else:
        function = torch.compile(function, fullgraph=True, backend="aot_eager")
        given = [x.unflatten(0, (2, -1)) for x in leaves]
    out, blocks = (
        x.flatten(0, -3) for x in function(*given, return_blocks=True, **SIZES, **options)
    )
    torch.compiler.reset()

    wide = [x.double().requires_grad_() for x in inputs]
    parts = [
        x.split(summaries if n in (3, 4) else lengths) for n, x in enumerate([*wide, blocks.cpu()])
    ]
    wanted = torch.cat([reference(*one) for one in zip(*parts, strict=True)])
    assert_near(out, wanted, bfloat16)
    noise = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).bfloat16()
    found = torch.autograd.grad(out, leaves, *moved(noise))
    for n, gradient in enumerate(torch.autograd.grad(wanted, wide, noise.double())):
        assert_near(found[n], gradient, bfloat16, f"input {n}")


def test_every_branch_follows_autocast():
    inputs = [x[None] for x in moved(*draw(70))]
    wanted = treadle.native_sparse_attention(*inputs, **SIZES)
    with torch.autocast(device.MEMORY.type, bfloat16):
        found = treadle.native_sparse_attention(inputs[0].float(), *inputs[1:], **SIZES)
    assert found.dtype == bfloat16 and found.equal(wanted)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"block_count": 4}, "block_count is 4"),
        ({"block_size": 6}, "must be a multiple"),
        ({"offsets": integers(0, 9)}, "given together"),
        ({"stride": 2}, "k_compressed has 2 rows"),
        ({"k_window": torch.zeros(1, 8, 2, 32)}, "k_window has shape"),
        ({"k_window": [1]}, "must be a PyTorch tensor"),
    ],
)
def test_bad_arguments(change, message):
    with pytest.raises(treadle.InvalidArgumentError, match=message):
        treadle.native_sparse_attention(*(x[None] for x in draw(9)), **{**SIZES, **change})


@pytest.mark.parametrize("is_packed", [False, True])
def test_cudnns_compression_and_its_choice_of_blocks(is_packed):
    q, _, _, k, v, _ = draw(96)
    out, lse = compressed(q.double(), k.double(), v.double())
    scores = block_scores(q.double(), k.double(), lead=1)

    def theirs(x):
        return x if is_packed else x[None].transpose(1, 2)

    def ours(x):
        return (x if is_packed else x.transpose(1, 2)[0]).cpu()

    q, k, v = map(theirs, moved(q, k, v))
    bounds = moved(integers(0, 96), integers(0, 24)) if is_packed else []
    found = cudnn.NSA.compression_attention_wrapper(q, k, v, *bounds, enable_lse=True, scale_v=2)
    assert_near(ours(found["o_tensor"]), 2 * out, bfloat16)
    assert_near(ours(found["lse_tensor"]).squeeze(-1), lse, float32)
    values, blocks = cudnn.NSA.topk_reduction_wrapper(
        q, k, found["lse_tensor"] / -math.log(2), *bounds, k_value=3,
        selection_block_size=BLOCK, compress_stride=STRIDE,
    )  # fmt: skip
    assert_are_best(ours(blocks), scores)
    assert ours(values).isneginf().equal(ours(blocks) < 0)

    buffers = [torch.empty_like(x) for x in (*found, values, blocks)]
    arguments = (q, k, v, *buffers[:2], *bounds)
    cudnn.NSA.CompressionAttention(*arguments, scale_v=2)(*arguments)
    arguments = (q, k, buffers[1] / -math.log(2), *buffers[2:], *bounds)
    sizes = {"k_value": 3, "selection_block_size": BLOCK, "compress_stride": STRIDE}
    cudnn.NSA.TopKReduction(*arguments, **sizes)(*arguments)
    assert all(map(torch.equal, buffers, (*found, values, blocks)))


def test_cudnns_selection_is_not_causal_and_its_window_counts_the_query():
    q, k, v = (x.double() for x in draw(50)[:3])
    blocks, counts = integers(6, 2, 0).expand(50, 2, 3), torch.arange(100).view(50, 2).int() % 4
    j = torch.arange(50)
    is_listed = ((blocks[..., None] == j // BLOCK) & (j[:3] < counts[..., None])[..., None]).any(-2)
    out, lse = masked_attention(q, k, v, is_listed, None)
    inputs = moved(q.bfloat16(), k.bfloat16(), v.bfloat16())
    results = moved(out.bfloat16() * 0, torch.zeros(50, 8, 1), torch.zeros(50, 8, 1))
    arguments = (*inputs, *results, *moved(blocks, counts, integers(0, 50), integers(0, 50)))
    operation = cudnn.NSA.SelectionAttention(*arguments, block_size=BLOCK)
    assert operation.check_support()
    operation.execute(*arguments)
    assert_near(results[0], out, bfloat16)
    assert_near((results[2] + results[1].log())[..., 0], lse, float32)

    i = j[:, None, None]
    out, lse = masked_attention(q, k, v, (j > i - 5) & (j <= i) & ((j < 20) == (i < 20)), None)
    lengths = moved(integers(20, 30).view(2, 1, 1, 1)) * 2
    found, stats = cudnn.NSA.sliding_window_attention_wrapper(*inputs, *lengths, left_bound=5)
    assert_near(found, out, bfloat16)
    assert_near(stats[..., 0], lse, float32)
    arguments = (*inputs, *results[:2])
    cudnn.NSA.SlidingWindowAttention(*arguments, 5, 0, *lengths)(*arguments, *lengths)
    assert all(map(torch.equal, results, (found, stats)))
