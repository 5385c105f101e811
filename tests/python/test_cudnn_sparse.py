"""cuDNN Frontend's flex, block-sparse and HSTU entry points."""

from dataclasses import replace

import pytest
import torch

from harness import device, hstu
from harness.autograd import check_autograd, leaves, noise_like
from harness.backward import assert_gradients_match
from harness.case import Case, packed
from harness.check import assert_matches, poisoned_results
from harness.masks import interval_mask, listed, random_intervals
from harness.memory import placed, poisoned
from treadle import InvalidArgumentError, cudnn

pytestmark = pytest.mark.devices("cpu", "cuda")

DENSE = Case(batch=2, heads=4, k_heads=2, sq=200, skv=333, d=128)
PACKED = replace(packed((1, 129, 0, 200), (70, 300, 5, 200)), d=128)


@pytest.mark.parametrize("case", [DENSE, PACKED], ids=["dense", "packed"])
def test_flex_attention(case: Case) -> None:
    arguments, mask = case.arguments(), interval_mask(case, batch=2, heads=case.heads)
    q, k, v = (arguments[x] for x in "qkv")
    intervals, packing = mask.plan._intervals, {}
    if case.q_offsets is None:
        intervals = intervals.transpose(0, 1).flatten(1, 2)
    else:
        packing = {"cu_seqlens_q": arguments["q_offsets"], "cu_seqlens_k": arguments["kv_offsets"]}
        packing |= {"max_seqlen_q": 200, "max_seqlen_k": 300}
    plan = cudnn.create_mask_plan(intervals.transpose(1, 2).contiguous(), q, k, v, **packing)
    reference = mask.as_bias(arguments) | {"scale": 0.2}
    check_autograd(
        reference,
        lambda x: cudnn.flex_attn_func(
            x["q"], x["k"], x["v"], mask_plan=plan, softmax_scale=0.2, return_lse=True
        ),
    )

    out, lse, _ = poisoned_results(arguments).values()
    forward = cudnn.FlexAttentionFwd(q, k, v, out, plan, lse)
    assert forward.check_support()
    forward.compile()
    assert out.isnan().all()
    forward.execute(q, k, v, out, plan, lse, softmax_scale=0.2)
    assert_matches(reference, out, lse)
    grad_out, gradients = noise_like(out), {x: poisoned(arguments[x].shape, q.dtype) for x in "qkv"}
    tensors = (q, k, v, out, grad_out, lse, *gradients.values(), plan)
    cudnn.FlexAttentionBwd(*tensors).execute(*tensors, workspace=None, softmax_scale=0.2)
    assert_gradients_match(reference | {"out": out, "lse": lse, "grad_out": grad_out}, gradients)


@pytest.mark.parametrize(("layout", "size"), [("bhsd", None), ("bshd", 128)])
def test_block_sparse_attention(layout: str, size: int | None) -> None:
    arguments, block = replace(DENSE, layout=layout).arguments(), size or 64
    random, shape = torch.Generator().manual_seed(0), (2, 4, -(-200 // block))
    blocks = torch.rand(*shape, -(-333 // block), generator=random).argsort().int()
    counts = torch.randint(3, shape, generator=random).int() if size else torch.full(shape, 2)
    filled = torch.randint(1, block + 1, (2, 4, blocks.shape[-1]), generator=random).int()
    j = torch.arange(333)
    visible = listed(blocks, counts, (block, block), 200, 333) & (
        j % block < filled[:, :, None, j // block]
    )
    reference = arguments | {"bias": visible.to(device.MEMORY)}
    q, k, v = (arguments[x] for x in "qkv")
    lists = (placed(blocks), 2, placed(filled), placed(counts) if size else None)
    options = {"sparse_block_size": size, "layout": layout}

    out, lse = cudnn.BSA.block_sparse_attention_forward(q, k, v, *lists, **options)
    assert_matches(reference, out, lse)
    grad_out = noise_like(out)
    results = cudnn.block_sparse_attention_backward(grad_out, q, k, v, out, lse, *lists, **options)
    gradients = {x: results[f"d{x}_tensor"] for x in "qkv"}
    assert_gradients_match(reference | {"out": out, "lse": lse, "grad_out": grad_out}, gradients)


@pytest.mark.parametrize("window", [(-1, 0), (20, 5), None])
def test_hstu(window: tuple[int, int] | None) -> None:
    arguments = hstu.hstu_arguments(PACKED, 200) | {"scale": 0.1}
    tensors = [arguments[x] for x in ("q", "k", "v", "q_offsets", "kv_offsets")]
    func = None
    if window is None:
        intervals = random_intervals((1, PACKED.sq, 3), 300, PACKED.seed)
        func = placed(torch.nn.functional.pad(intervals.transpose(1, 2), (0, 256)))
        arguments = interval_mask(PACKED).as_bias(arguments)
    else:
        arguments["window"] = tuple(None if side < 0 else side for side in window)
    numbers = (200, 300, window or (-1, -1), 0.1)
    grad_out = hstu.arriving_gradient(arguments)

    out = cudnn.hstu_attention_forward(*tensors, *numbers, func_tensor=func)["o_tensor"]
    gradients = cudnn.hstu_attention_backward(grad_out, *tensors, *numbers, func_tensor=func)
    hstu.assert_results_match(
        arguments, dict(zip("qkv", gradients, strict=True)) | {"out": out}, grad_out
    )

    inputs = leaves(arguments)
    out = cudnn.hstu_attention.hstu_attn_varlen_func(
        *inputs.values(), *tensors[3:], 200, 300, window_size=numbers[2], alpha=0.1, func=func
    )
    gradients = torch.autograd.grad(out, list(inputs.values()), grad_out)
    hstu.assert_results_match(
        arguments, dict(zip("qkv", gradients, strict=True)) | {"out": out}, grad_out
    )


def test_hstu_classes_and_pages() -> None:
    from treadle.cudnn.hstu.hstu_attention import HSTUBwdSm100, HSTUFwdSm100

    arguments = hstu.hstu_arguments(replace(PACKED, causal=True), 50) | {"scale": 1.0}
    q, k, v, *offsets = (arguments[x] for x in ("q", "k", "v", "q_offsets", "kv_offsets"))
    lengths = offsets[1].diff().tolist()
    starts = torch.tensor([0, 1, 4, 5, 7], dtype=torch.int32)
    ids = torch.tensor([3, 0, 6, 2, 5, 1, 4], dtype=torch.int32)
    pool = poisoned((7, 2, 128, 2, 128), q.dtype)
    pieces = [page for rows in torch.stack([k, v]).split(lengths, 1) for page in rows.split(128, 1)]
    for page, rows in zip(ids.tolist(), pieces, strict=True):
        pool[page, :, : rows.shape[1]] = rows
    out, pages = poisoned(q.shape, q.dtype), (pool, placed(ids), placed(starts))
    numbers = (200, 300, (-1, 0), 1.0, 50)

    forward = HSTUFwdSm100(q, k, v, out, *offsets, *numbers, None, *pages)
    forward.compile()
    forward.execute(q, k * 0, v * 0, out, *offsets, None, *pages)
    grad_out, gradients = (
        hstu.arriving_gradient(arguments),
        {x: poisoned(arguments[x].shape, q.dtype, gaps=True) for x in "qkv"},
    )
    tensors = (grad_out, q, k, v, *gradients.values(), *offsets)
    HSTUBwdSm100(*tensors, *numbers).execute(*tensors)
    hstu.assert_results_match(arguments, gradients | {"out": out}, grad_out)


def test_bad_input() -> None:
    q, k, v = (DENSE.arguments()[x] for x in "qkv")
    ends = placed(torch.zeros(1, 2, 400, dtype=torch.int32))
    with pytest.raises(InvalidArgumentError, match="an odd number, 400"):
        cudnn.create_mask_plan(ends, q, k, v)
    with pytest.raises(InvalidArgumentError, match="mask_func is a function"):
        cudnn.create_mask_plan(lambda b, h, i, j: j <= i, q, k, v)
    with pytest.raises(InvalidArgumentError, match="give all of"):
        cudnn.create_mask_plan(ends, q, k, v, max_seqlen_q=200)
    with pytest.raises(InvalidArgumentError, match="must come from create_mask_plan"):
        cudnn.flex_attn_func(q, k, v, None)
    with pytest.raises(InvalidArgumentError, match="have 400 slots"):
        cudnn.block_sparse_attention_forward(q, k, v, ends[None], 401)
