"""cuDNN Frontend's wrappers of the indexer and of LMSD."""

import pytest
import torch
from torch import bfloat16, float32, inf

import treadle
from harness import device, selection
from harness.selection import assert_near, integers, on_grid, widened
from treadle import cudnn
from treadle._selection import Request

pytestmark = pytest.mark.devices("cpu", "cuda")
DSA = cudnn.DSA


def draw(*shapes, dtype=bfloat16):
    generator = torch.Generator().manual_seed(0)
    return [on_grid(generator, *shape, dtype=dtype) for shape in shapes]


def moved(*tensors):
    return [x.to(device.MEMORY) for x in tensors]


def test_scores_default_to_a_ratio_of_4_and_the_top_k_to_global_indices():
    q, k, w = draw((2, 40, 16, 64), (2, 30, 1, 64), (2, 40, 16))
    offsets = integers(70, 0)
    request = Request(q, k[:, :, 0], weights=w, ratio=4, scale=0.5, q_positions=offsets)
    wanted, _ = selection.scores(widened(request))
    *inputs, offsets = moved(q, k, w, offsets)
    options = {"sm_scale": 0.5, "q_causal_offsets": offsets}
    scores, lse = DSA.indexer_forward_wrapper(*inputs, return_lse=True, **options)
    assert_near(scores, wanted, float32)
    assert_near(lse, wanted.logsumexp(-1), float32)

    logits, indices = selection.top_k(wanted, 6)
    for return_lse in (False, True):
        found = DSA.indexer_forward_top_k_wrapper(*inputs, 6, return_lse=return_lse, **options)
        assert list(found.keys()) == ["indices", "logits", "softmax", "lse"][: 3 + return_lse]
        assert (
            found["indices"]
            .cpu()
            .equal((indices + integers(0, 30)[:, None, None]).where(indices >= 0, -1))
        )
        assert_near(found["softmax"], logits.softmax(-1).nan_to_num(0), float32)


@pytest.mark.parametrize("is_prescaled", [False, True])
def test_packed_float8_scores(is_prescaled):
    q, k = draw((40, 16, 64), (30, 1, 64), dtype=torch.float8_e4m3fn)
    w, q_scale, k_scale = (x.abs() for x in draw((40, 16), (40, 16), (30, 1), dtype=float32))
    bounds = integers(0, 9, 40), integers(0, 18, 30)
    request = Request(
        q, k[:, 0], weights=w, q_descale=q_scale, k_descale=k_scale[:, 0], scale=0.5,
        q_offsets=bounds[0], kv_offsets=bounds[1], max_kv_length=18,
    )  # fmt: skip
    w = w * q_scale * 0.5 if is_prescaled else w.bfloat16()
    *inputs, q_scale, k_scale, cu_q, cu_k = moved(q, k, w, q_scale, k_scale, *bounds)
    (scores,) = DSA.indexer_forward_wrapper(
        *inputs, 1, sm_scale=0.5, cu_seqlens_q=cu_q, cu_seqlens_k=cu_k, max_seqlen_q=31,
        max_seqlen_k=18, precision="fp8", q_scale=q_scale, k_scale=k_scale,
    )  # fmt: skip
    assert_near(scores, selection.scores(widened(request))[0], float32)


def test_top_k_of_draft_tokens_as_a_class():
    scores, lengths = moved(torch.arange(20.0).view(4, 5), integers(5, 1))
    operation = DSA.IndexerTopK(scores, lengths, top_k=2, next_n=2)
    assert operation.check_support()
    indices, values = operation.execute(scores, lengths)
    assert indices.tolist() == [[2, 3], [3, 4], [-1, -1], [0, -1]]
    assert values.tolist() == [[2, 3], [8, 9], [-inf, -inf], [15, -inf]]
    assert DSA.indexer_top_k_wrapper(scores, lengths, 2, 2, return_val=False)["values"] is None


def test_indices_are_made_global_and_compact():
    local, cu_q, cu_k = moved(
        integers(-1, 2, 0, -5, -1, -1, 4, -1, 1).view(3, 3),
        integers(0, 1, 1, 3),
        integers(0, 10, 12, 20),
    )
    (indices,) = DSA.local_to_global_wrapper(local, 0, cu_q, cu_k)
    assert indices.tolist() == [[-1, 2, 0], [-1, -1, -1], [16, -1, 13]]
    packed, lengths = DSA.compactify_wrapper(indices[None])
    assert packed.tolist() == [[2, 0, -1], [-1, -1, -1], [16, 13, -1]]
    assert lengths.tolist() == [2, 0, 2]


@pytest.mark.parametrize("is_sparse", [False, True])
def test_the_recomputed_scores_give_the_gradients_of_the_loss(is_sparse):
    q, k, w, main_q, main_k, lse = draw(
        (2, 40, 12, 48), (2, 30, 48), (2, 40, 12), (2, 40, 16, 64), (2, 30, 64), (2, 40, 16)
    )
    w, lse = w / 16, lse.float()
    indices = torch.randint(-1, 30, (2, 40, 7), generator=torch.Generator().manual_seed(1)).int()
    lengths = torch.arange(80).view(2, 40).int() % 9
    listed = indices.masked_fill(torch.arange(7) >= lengths[..., None], -1)
    mask = {"indices": listed, "causal": False} if is_sparse else {"ratio": 2}
    wide = widened(Request(q, k, weights=w, **mask))
    leaves = [x.requires_grad_() for x in (wide.q, wide.weights, wide.k)]
    sums, _ = selection.scores(widened(Request(main_q, main_k, lse=lse, scale=0.1, **mask)))
    loss = treadle.indexer_loss(selection.scores(wide)[0], sums)
    wanted = torch.autograd.grad(6 * loss, leaves)

    q, k, w, main_q, main_k, lse, two = moved(q, k, w, main_q, main_k, lse, torch.tensor([2.0]))
    if is_sparse:
        indices, lengths = moved(indices, lengths)
        (indices,) = DSA.local_to_global_wrapper(indices, 30)
        options = {"topk_length": lengths, "topk_indices_global": True}
        (predict,) = DSA.sparse_indexer_score_recompute_wrapper(q, k, w, indices, **options)
        (target,) = DSA.sparse_attn_score_recompute_wrapper(
            main_q, main_k, lse, indices, 0.1, **options
        )
        found = DSA.indexer_backward_wrapper(
            q, w, k, target, predict, indices, 2.0, loss_coeff=3, topk_indices_global=True
        )
    else:
        predict = DSA.dense_indexer_score_recompute_wrapper(q, k[:, :, None], w, ratio=2)
        target = DSA.dense_attn_score_recompute_wrapper(
            main_q, main_k[:, :, None], lse, 0.1, ratio=2
        )
        found = [torch.empty_like(x) for x in (q, w, k)]
        arguments = (q, w, k, *found, *target, *predict)
        operation = DSA.DenseIndexerBackward(*arguments, ratio=2)
        operation.compile()
        operation.execute(*arguments, two, loss_coeff=3)
    for ours, theirs in zip(found, wanted, strict=True):
        assert_near(ours, theirs, bfloat16)


def test_the_classes_fill_buffers_with_the_wrappers_results():
    q, k, w, lse = moved(*draw((2, 40, 16, 64), (2, 30, 64), (2, 40, 16), (2, 40, 16)))
    lse, indices = lse.float(), moved(torch.arange(560).view(2, 40, 7).int() % 31)[0]
    for kind, wrapper, inputs, options in [
        (DSA.IndexerForward, DSA.indexer_forward_wrapper, (q, k, w), {"ratio": 2}),
        (DSA.DenseIndexerScoreRecompute, DSA.dense_indexer_score_recompute_wrapper, (q, k, w), {}),
        (DSA.DenseAttnScoreRecompute, DSA.dense_attn_score_recompute_wrapper, (q, k, lse),
         {"softmax_scale": 0.1}),
        (DSA.SparseIndexerScoreRecompute, DSA.sparse_indexer_score_recompute_wrapper,
         (q, k, w, indices), {}),
        (DSA.SparseAttnScoreRecompute, DSA.sparse_attn_score_recompute_wrapper,
         (q, k, lse, indices), {"softmax_scale": 0.1}),
        (cudnn.HSTULMSDFwd, cudnn.hstu_lmsd_forward, (*k, *k[0, :2]), {"dropout_ratio": 0.5}),
    ]:  # fmt: skip
        wanted = wrapper(*inputs, **options)
        buffers = [torch.full_like(x, 99) for x in wanted]
        operation = kind(*inputs, *buffers, **options)
        operation.compile()
        operation(*inputs, *buffers)
        assert all(map(torch.equal, buffers, wanted)), kind

    scores = (indices / 100, indices / 200, indices)
    wanted = DSA.indexer_backward_wrapper(q, w, k, *scores, 2.0)
    arguments = (q, w, k, *(torch.full_like(x, 99) for x in wanted), *scores)
    DSA.IndexerBackward(*arguments)(*arguments, 2.0)
    for ours, theirs in zip(arguments[3:6], wanted, strict=True):
        assert_near(ours, theirs.cpu().double(), bfloat16)


@pytest.mark.devices("cpu")
def test_arguments_that_do_not_go_together():
    q, k, w, scores = draw((2, 4, 2, 8), (2, 3, 8), (2, 4, 2), (2, 4, 3), dtype=float32)
    indices, lmsd = scores.int(), (k[0], k[0], k[0], k[0, 0], k[0, 0], k[0, :, 0], k[0, :, 0])
    for call, message in [
        (lambda: DSA.local_to_global_wrapper(indices[0], 0, integers(0, 1, 4), integers(0, 3)),
         "cu_seqlens_k has"),
        (lambda: DSA.local_to_global_wrapper(indices, 2**30 + 1), "too many for int32"),
        (lambda: DSA.indexer_backward_wrapper(q, w, k, scores[..., :1], scores, indices, 1.0),
         "attn_score has shape"),
        (lambda: treadle.indexer_loss(scores, scores[..., :1]), "of one shape"),
        (lambda: cudnn.hstu_lmsd_backward(*lmsd, k[0].char(), 0), "dropout_ratio is 0"),
        (lambda: cudnn.hstu_lmsd_backward(*lmsd, dweight_tensor=k[1, 0], compute_dweight=False),
         "compute_dweight is False"),
    ]:  # fmt: skip
        with pytest.raises(treadle.InvalidArgumentError, match=message):
            call()


def test_lmsd_concatenates_by_default_and_its_backward_fills_buffers():
    leaves = [x.requires_grad_() for x in moved(*draw((9, 64), (9, 64), (64,), (64,)))]
    y, mean, rstd, mask = cudnn.hstu_lmsd_forward(*leaves, seed=7)
    rng_state = torch.tensor([7, 7], device=device.MEMORY)
    own = treadle.lmsd(*leaves, dropout=0.1, concat_u=True, concat_x=True, rng_state=rng_state)
    assert y.equal(own) and mask.dtype == torch.int8
    assert cudnn.hstu_lmsd_forward(*leaves, dropout_ratio=0)["mask_tensor"] is None
    found = [torch.empty_like(x) for x in leaves]
    arguments = (y, *leaves, mean, rstd, mask, *found)
    cudnn.HSTULMSDBwd(*arguments).execute(*arguments)
    assert all(map(torch.equal, found, torch.autograd.grad(own, leaves, y)))
    with pytest.raises(treadle.InvalidArgumentError, match="dropout is None"):
        cudnn.hstu_lmsd_backward(*arguments[:8])
