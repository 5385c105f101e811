"""Calls of every function that takes DTensors, with the placements of their inputs."""

import importlib
from functools import partial

import torch
from torch import float32

import treadle
from harness.distributed import ON_GPU
from harness.dtensor import case, integers
from treadle import MaskPlan, flash_attn, flash_attn2
from treadle.cudnn import flex_attention
from treadle.cudnn.block_sparse_attention import BSA
from treadle.cudnn.deepseek_sparse_attention import DSA
from treadle.cudnn.hstu import hstu_attention, hstu_lmsd
from treadle.cudnn.linear_attention import ops as linear
from treadle.cudnn.native_sparse_attention import NSA
from treadle.cudnn.sdpa.fwd import torch_op

FUSED = {"normalize_qk": True, "decay_activation": "softplus", "beta_activation": "sigmoid"}
SIZE = 64 if ON_GPU else 8
OFFSETS = integers([0, 2, 6])


def rows_of(heads, *dims, batch=3, tokens=6):
    return ((batch, tokens, heads, SIZE), *dims)


def each(names, value):
    return dict.fromkeys(names.split(), value)


def below(limit, shape, *dims):
    return integers(torch.randint(limit, shape, generator=torch.Generator().manual_seed(1)), *dims)


def merged(q, k, v):
    parts = [treadle.attention(q, k * x, v, return_lse=True, layout="bhsd") for x in (1, -1)]
    return treadle.merge_attention(*zip(*parts, strict=True), layout="bhsd")[0]


def masked(plan):
    return lambda q, k, v, **rest: treadle.attention(q, k, v, mask=plan(q, **rest))


def indexer_loss(q, k, weights, lse):
    target = treadle.attention_weights(q, k, lse)
    return treadle.indexer_loss(treadle.indexer_scores(q, k, weights), target) + 0 * lse.sum()


def two_segments(k, v, beta):
    first = treadle.delta_rule_transition(k, v, beta, normalize_qk=True, beta_activation="sigmoid")
    return first.then(first).offset


def quantized_product(a, bias=None, *, b, **options):
    """The weights are integers, and so have no gradient."""
    return treadle.matmul(a, treadle.quantize(b.float(), "fp8", **options).T, bias)


ATTENTION = {
    "attention": case(
        partial(treadle.attention, causal=True), "S(0)S(2)",
        q=rows_of(4, 0, 2), k=rows_of(2, 0, 2), v=rows_of(1, 0, None), grad=rows_of(4),
        bias=((4, 6, 6), None, 0), sinks=((4,), None, 0), kv_lengths=integers([6, 3, 5]),
    ),
    # Two heads of keys cannot be cut in four, nor can causal tokens be cut at all.
    "attention that must move": case(
        partial(treadle.attention, causal=True), None,
        q=rows_of(4, 2, 1), k=rows_of(2, 2, 2), v=rows_of(2, 1, 2), grad=rows_of(4, 1, 1),
    ),
    "attention by queries": case(
        treadle.attention, "S(1)S(2)",
        q=rows_of(3, 1, 2, tokens=5), **each("k v", rows_of(3, None, 2)), bias=((5, 6), 0, None),
        grad=rows_of(3, tokens=5),
    ),
    "packed attention": case(
        treadle.attention, "RS(1)",
        **each("q_offsets kv_offsets", OFFSETS), **each("q k v grad", ((6, 2, SIZE), None, 1)),
    ),
    "score function": case(
        partial(treadle.attention, score_mod=lambda x, b, h, i, j: x + (i - j) / 3), "S(0)S(2)",
        **each("q k v grad", rows_of(2, 0, 2)),
    ),
    "score function of positions": case(
        partial(treadle.attention, score_mod=lambda x, b, h, i, j: x * (b + 2 * h)), None,
        **each("q k v grad", rows_of(2, 0, 2)),
    ),
    "dropout": case(
        partial(treadle.attention, dropout=0.5), None,
        **each("q k v grad", rows_of(2, 0, 2)), rng_state=(torch.tensor([5, 7]),),
    ),
    "hstu": case(
        partial(treadle.hstu_attention, divisor=6.0), "S(0)S(2)",
        **each("q k v grad", rows_of(2, 0, 2)),
    ),
    "merge": case(merged, "S(0)S(1)", **each("q k v grad", rows_of(3, 0, 1))),
    "plan of intervals": case(
        masked(lambda _, ends: MaskPlan.from_intervals(ends, 6)), "S(0)S(2)",
        **each("q k v grad", rows_of(4, 0, 2)), ends=below(7, (3, 2, 6, 3), 0, 1),
    ),
    "plan of booleans": case(
        masked(lambda _, bits: MaskPlan.from_dense(bits > 0)), "S(0)S(2)",
        **each("q k v grad", rows_of(2, 0, 2)), bits=below(2, (3, 1, 6, 6), 0, None),
    ),
    "plan of blocks": case(
        masked(lambda _, **lists: MaskPlan.from_blocks(q_length=6, kv_length=6, **lists)),
        "S(0)S(2)", **each("q k v grad", rows_of(2, 0, 2)),
        filled=integers([[4], [2], [5]], 0, None),
        blocks=below(1, (3, 2, 1, 1), 0, 1), counts=below(2, (3, 2, 1), 0, 1),
    ),
    "plan of plain tensors": case(
        masked(lambda q: MaskPlan.from_intervals(below(7, (3, 2, 6, 1))[0].to(q.device), 6)),
        "S(0)S(2)", **each("q k v grad", rows_of(2, 0, 2)),
    ),
    "plan of targets": case(
        masked(lambda _, at, **counts: MaskPlan.from_targets(at, at, 6, 6, **counts)), "RS(1)",
        **each("q k v grad", ((6, 2, SIZE), None, 1)), at=OFFSETS, targets=integers([1, 2]),
    ),
    "FlashAttention's chunks": case(
        partial(flash_attn.flash_attn_qkvpacked_func, attention_chunk=4), "S(0)S(2)",
        qkv=((3, 6, 3, 2, SIZE), 0, 3), grad=rows_of(2),
    ),
    "delta rule": case(
        partial(treadle.delta_rule, **FUSED), "S(0)S(2)", float32,
        **each("q k", rows_of(2, 0, 2)), v=rows_of(4, 0, 2), grad=rows_of(4),
        **each("beta decay", ((3, 6, 4), 0, 2)), a_log=((4,), None, 0),
    ),
    "transitions": case(
        two_segments, "S(0)S(1)", float32,
        **each("k v", rows_of(3, 0, 2)), beta=((3, 6, 3), 0, 2), grad=((3, 3, SIZE, SIZE),),
    ),
}  # fmt: skip

NATIVE = partial(treadle.native_sparse_attention, stride=2, block_size=2, block_count=5, window=3)
SELECTION = {
    "top-k": case(
        lambda scores: treadle.top_k(scores, 2)[0], "S(0)S(1)",
        scores=((3, 5, 7), 0, 1), grad=((3, 5, 2),),
    ),
    "sparse attention": case(
        treadle.sparse_attention, "S(0)S(1)", indices=below(5, (5, 3)),
        q=((5, 2, SIZE), 0, 1), kv=((5, SIZE),), sinks=((2,), None, 0), grad=((5, 2, SIZE),),
    ),
    "indexer by heads": case(
        partial(treadle.indexer_scores, causal=False), "S(0)P", indices=below(6, (3, 6, 2)),
        q=rows_of(3, 0, 2), k=((3, 6, SIZE), 0, None), weights=((3, 6, 3), 0, 2), grad=((3, 6, 2),),
    ),
    "top keys by queries": case(
        lambda **x: treadle.indexer_top_k(**x, top_k=2, causal=False)[0], "S(1)S(2)",
        q=rows_of(4, 1, 2, tokens=5), k=rows_of(2, None, 2), weights=((3, 5, 4), 1, 2),
        grad=((3, 5, 2, 2),),
    ),
    "top keys whose heads must meet": case(
        lambda **x: treadle.indexer_top_k(**x, top_k=1)[0], None,
        q=rows_of(4, 1, 2), k=((3, 6, SIZE),), weights=((3, 6, 4), 1, 2), grad=((3, 6, 1),),
    ),
    "indexer's loss": case(
        indexer_loss, None,
        q=rows_of(2, 0, 2), k=((3, 6, SIZE), 0, None), **each("weights lse", ((3, 6, 2), 0, 2)),
        grad=((),),
    ),
    "native sparse attention": case(
        NATIVE, "S(0)S(2)",
        **each("q grad", rows_of(4, 0, 2, tokens=14)), **each("k v", rows_of(2, 0, 2, tokens=14)),
        **each("k_compressed v_compressed", rows_of(2, 0, 2, tokens=7)),
        gates=((3, 14, 4, 3), 0, 2),
    ),
    "packed native sparse attention": case(
        NATIVE, "RS(1)",
        **each("q grad", ((16, 2, SIZE), None, 1)), **each("k v", ((16, 2, SIZE), None, 1)),
        **each("k_compressed v_compressed", ((8, 2, SIZE), None, 1)),
        gates=((16, 2, 3), None, 1),
        offsets=integers([0, 14, 16]), compressed_offsets=integers([0, 7, 8]),
    ),
}  # fmt: skip

GROUPS = {"offsets": integers([0, 2, 2, 7]), "grad": ((7, 6),)}
MATMUL = {
    "matmul by columns": case(
        partial(treadle.matmul, activation="gelu"), "S(1)S(2)",
        a=((2, 5, 8), 1, None), b=((8, 7), None, 1), bias=((7,), None, 0), grad=((2, 5, 7),),
    ),
    "matmul by depth": case(
        treadle.matmul, "S(0)P", a=((3, 2, 7), 0, 2), b=((7, 6), None, 0), grad=((3, 2, 6),)
    ),
    # Each rank would round its own part of the sum.
    "matmul into integers": case(
        lambda a, b: treadle.matmul(9 * a, b, dtype=torch.int32), None, float32,
        a=((4, 8), None, 1), b=((8, 4), None, 0),
    ),
    "quantised matmul by columns": case(
        partial(quantized_product, block=(16, 16)), "S(0)S(1)", float32,
        a=((5, 32), 0, None), b=below(99, (32, 32), None, 0), bias=((32,),), grad=((5, 32),),
    ),
    "quantised matmul by depth": case(
        partial(quantized_product, block=(1, 16)), "S(1)P", float32,
        a=((5, 64), None, 1), b=below(99, (7, 64), 0, 1), grad=((5, 7),),
    ),
    "interleaved mlp": case(
        partial(treadle.gated_mlp, interleaved=True), "S(0)P",
        x=((5, 8), 0, None), w1=((8, 12), None, 1), w2=((6, 8), None, 0), grad=((5, 8),),
    ),
    "mlp whose halves must meet": case(
        treadle.gated_mlp, None,
        x=((6, 8), 0, None), w1=((8, 12), None, 1), w2=((6, 8), None, 0), grad=((6, 8),),
    ),
    "grouped matmul by columns": case(
        treadle.grouped_matmul, "RS(1)", **GROUPS,
        a=((7, 8),), b=((3, 8, 6), None, 2), bias=((3, 6), None, 1),
    ),
    "grouped matmul by depth": case(
        treadle.grouped_matmul, "RP", **GROUPS,
        a=((4, 7), None, 1), b=((3, 7, 6), None, 1), gather=below(4, (7,)),
    ),
    "moe": case(
        partial(treadle.moe, top_k=2), "S(0)S(0)",
        **each("x grad", ((7, 3, 8), 0, 0)), logits=((7, 3, 5), 0, 0), w1=((5, 8, 12),),
        w2=((5, 6, 8),), bias2=((5, 8),),
    ),
    "moe by width": case(
        lambda w1, **x: treadle.moe(w1=w1.mT, **x, interleaved=True), "S(0)P",
        **each("x grad", ((5, 8), 0, None)), experts=below(3, (5, 2), 0, None),
        scores=((5, 2), 0, None), w1=((3, 12, 8), None, 1), bias1=((3, 12), None, 1),
        w2=((3, 6, 8), None, 1),
    ),
}  # fmt: skip

LMSD = {**each("x u grad", ((7, 8), 0, 0)), **each("weight bias", ((8,),))}
LAYERS = {
    "norm": case(
        treadle.layer_norm, "S(0)S(1)",
        x=((2, 5, 8), 0, 1), weight=((2, 1, 8), 0, None), bias=((8,),), grad=((2, 5, 8),),
    ),
    "norm of cut rows": case(
        lambda **tensors: torch.mul(*treadle.rms_norm(**tensors)), None,
        x=((4, 8), 1, 1), residual=((4, 8), 0, None), weight=((8,), 0, None), grad=((4, 8),),
    ),
    "lmsd": case(treadle.lmsd, "S(0)S(0)", **LMSD),
    "lmsd with dropout": case(
        partial(treadle.lmsd, dropout=0.5), None, **LMSD, rng_state=(torch.tensor([5, 7]),)
    ),
    "conv1d": case(
        treadle.causal_conv1d, "S(0)S(1)",
        x=((3, 5, 9), 0, 1), weight=((5, 3), None, 0), bias=((5,), None, 0), grad=((3, 5, 9),),
    ),
    "conv and pooling": case(
        lambda **tensors: treadle.max_pool(treadle.conv(**tensors, activation="relu"), 2),
        "S(0)S(1)",
        x=((3, 3, 6, 6), 0, None), weight=((5, 3, 3, 3), None, 0), bias=((5,),),
        grad=((3, 5, 2, 2),),
    ),
    "conv by groups": case(
        treadle.conv, "S(0)S(1)",
        x=((3, 4, 6), 0, 1), weight=((6, 2, 3), None, 0), grad=((3, 6, 4),),
    ),
    "conv whose groups must stay whole": case(
        treadle.conv, None, x=((1, 6, 6), 1, 1), weight=((6, 2, 3), None, 0), grad=((1, 6, 4),)
    ),
}  # fmt: skip


def round_trip(format, **options):
    def run(x, **given):
        made = treadle.quantize(x, format, **options, **given)
        return made.values, made.scales, treadle.dequantize(made.mT)

    return run


def quantized_moe(w1, w2, **rest):
    w1, w2 = (treadle.quantize(w, "mxfp4").mT for w in (w1, w2))
    return [treadle.moe(w1=w1, w2=w2, **rest, top_k=2, interleaved=True)]


QUANTIZED = {
    "mxfp8": case(round_trip("mxfp8"), "S(1)S(2)", float32, x=((2, 5, 128), 1, 2)),
    "nvfp4": case(
        round_trip("nvfp4", hadamard_signs=0xD7E8), "S(0)S(2)", float32,
        x=((3, 2, 32), 0, 2), global_scale=(torch.tensor([[[1.0]], [[0.5]], [[0.3]]]),),
    ),
    "nvfp4 with a scale over all": case(round_trip("nvfp4"), None, float32, x=((4, 32), 0, 1)),
    "a scale for each row": case(
        round_trip("fp8", block=(1, None)), "S(0)S(0)", float32, x=((7, 32), 0, 0)
    ),
    "blocks that are cut": case(round_trip("mxfp4"), None, float32, x=((4, 96), 0, 1)),
    "swizzled": case(round_trip("mxfp8", swizzled=True), "RS(0)", float32, x=((256, 64), None, 0)),
    "swizzled by columns": case(
        round_trip("mxfp8", block=(32, 1), swizzled=True), "RS(1)", float32, x=((64, 256), None, 1)
    ),
    "swizzled tiles that are cut": case(
        round_trip("mxfp8", swizzled=True), None, float32, x=((128, 256), 0, 1)
    ),
    "one scale for all shards": case(
        lambda x, scale: [treadle.dequantize(treadle.Quantized(x, scale, (None, None)))],
        "S(0)S(1)", float32, x=((5, 7), 0, 1), scale=((1, 1),),
    ),
    "4-bit values that must move": case(
        lambda a, b: [treadle.matmul(a, treadle.quantize(b, "mxfp4").T, activation="relu")],
        None, float32, a=((5, 64),), b=((3, 64), 0, 1),
    ),
    "quantised experts": case(
        quantized_moe, "S(0)P", float32, x=((5, 32), 0, None), logits=((5, 3), 0, None),
        w1=((3, 128, 32), None, 1), w2=((3, 8, 64), None, 2),
    ),
}  # fmt: skip


def decode(q, k_cache, v_cache, **new):
    pages = {"page_table": new["page_table"]} if "page_table" in new else {}
    lengths, q = treadle.append_kv(k_cache=k_cache, v_cache=v_cache, q=q, **new)
    out = treadle.attention(q, k_cache, v_cache, kv_lengths=lengths, causal=True, **pages)
    return out, k_cache, v_cache, lengths


def delta_step(initial_state, **rest):
    out = treadle.delta_rule(initial_state=initial_state, **rest, **FUSED, update_state=True)
    return out, initial_state


def conv_step(state, **rest):
    return treadle.causal_conv1d_update(state=state, **rest), state


def flash_step(k_cache, v_cache, cache_seqlens=2, **rest):
    out = flash_attn2.flash_attn_with_kvcache(
        k_cache=k_cache, v_cache=v_cache, cache_seqlens=cache_seqlens, **rest
    )
    return out, k_cache, v_cache


def into_buffers(q, out, grad_k, product):
    lse = treadle.attention(q, q, q, out=out, return_lse=True)[1]
    treadle.attention_backward(q, q, q, out, lse, q, grad_k=grad_k)
    treadle.matmul(q, q.mT, out=product)
    return out, grad_k, product


def step_of(*dims):
    new = {"q": rows_of(4, *dims, tokens=1), **each("k v", rows_of(2, *dims, tokens=1))}
    return new | {"kv_lengths": integers([2, 0, 5]), **each("cos sin", ((6, SIZE // 2),))}


def caches(*dims, heads=2, batch=3):
    return each("k_cache v_cache", rows_of(heads, *dims, batch=batch))


def delta_of(*dims):
    return each("q k v", rows_of(3, *dims, tokens=1)) | each("beta decay", ((3, 1, 3), *dims))


PAGES, SLOTS = integers([[3], [0], [2]]), integers([3, 0, 2])
FLASH = each("q k v", rows_of(2, 0, 2, tokens=1))
CONV = {"x": ((3, 5), 0, 1), "weight": ((5, 3), None, 0)}
UPDATES = {
    "decode": case(decode, "S(0)S(2)", **step_of(0, 2), **caches(0, 2)),
    "paged decode": case(
        decode, "RS(2)", **step_of(None, 2), **caches(None, 2, batch=4), page_table=PAGES
    ),
    "decode from shards into replicas": case(
        decode, None, **step_of(0, 2), **caches(batch=4), page_table=PAGES
    ),
    "decode with one head of keys": case(
        decode, "S(0)S(2)", **step_of(0, 2) | each("k v", rows_of(1, 0, None, tokens=1)),
        **caches(0, None, heads=1),
    ),
    "FlashAttention's decode": case(flash_step, "S(0)S(2)", **FLASH, **caches(0, 2)),
    "FlashAttention's rows of a cache": case(
        flash_step, None, **FLASH, **caches(None, 2, batch=2), cache_batch_idx=SLOTS,
        block_table=integers([[1], [-1], [-1], [0]]),
    ),
    "delta step": case(
        delta_step, "S(0)S(2)", float32, **delta_of(0, 2), initial_state=((3, 3, SIZE, SIZE), 0, 1)
    ),
    "delta step in slots": case(
        delta_step, None, float32, **delta_of(0, 2), state_slots=SLOTS,
        initial_state=((4, 3, SIZE, SIZE), None, 1),
    ),
    "conv1d step": case(conv_step, "S(0)S(1)", **CONV, state=((3, 5, 2), 0, 1)),
    "conv1d step in slots": case(conv_step, None, **CONV, state=((4, 5, 2), None, 1), slots=SLOTS),
    "conv1d step with spare slots": case(conv_step, None, **CONV, state=((4, 5, 2),)),
    "given results": case(
        into_buffers, "S(0)S(2)", q=rows_of(2, 0, None), **each("out grad_k", rows_of(2, 0, 2)),
        product=((3, 6, 2, 2), 0, 1),
    ),
    "given results that lie elsewhere": case(
        into_buffers, None, q=rows_of(2, 0, 2), out=rows_of(2, 1, 3), grad_k=rows_of(2),
        product=((3, 6, 2, 2), 3, None),
    ),
}  # fmt: skip

LOST = {
    "k_cache is placed .* one of the dims \\[0, 2\\]": case(
        decode, None, **step_of(), **caches(None, 1)
    ),
    "one of the dims \\[2\\], and place v_cache alike": case(
        decode, None, **step_of(), **caches(None, 0, batch=4), page_table=PAGES
    ),
    "and v_cache is placed as": case(
        decode, None, **step_of(), **caches(None, 0) | {"v_cache": rows_of(2, None, 2)}
    ),
    "k_cache is sharded by sequences": case(flash_step, None, **FLASH, **caches(None, 0, batch=4)),
    "replicate initial_state, or": case(
        delta_step, None, float32, **delta_of(), state_slots=SLOTS,
        initial_state=((4, 3, SIZE, SIZE), None, 0),
    ),
    "replicate state, or": case(conv_step, None, **CONV, state=((4, 5, 2), None, 0)),
}  # fmt: skip


def train_indexer(q, k, w, out, lse):
    scores = DSA.indexer_forward_wrapper(q, k, w, ratio=1, out=out, return_lse=True)
    chosen = DSA.indexer_forward_top_k_wrapper(q, k, w, 2, ratio=1)
    listed = {"topk_indices": chosen["indices"], "topk_indices_global": True}
    predict = DSA.sparse_indexer_score_recompute_wrapper(q, k, w, **listed)["predict"]
    target = DSA.sparse_attn_score_recompute_wrapper(q, k, lse, softmax_scale=0.1, **listed)[0]
    sparse = DSA.indexer_backward_wrapper(q, w, k, target, predict, grad_loss=1.0, **listed)
    weights = DSA.dense_attn_score_recompute_wrapper(q, k, lse, 0.1)
    dense = DSA.dense_indexer_backward_wrapper(q, w, k, *weights, *scores, 1.0)
    return out, *chosen, *sparse, *dense, *DSA.compactify_wrapper(chosen["indices"])


def packed_wrappers(q, k, at, lengths):
    top = DSA.indexer_forward_top_k_wrapper(
        q, k[:, 0], q[..., 0], 2, ratio=1, cu_seqlens_q=at, cu_seqlens_k=at
    )
    out, lse = NSA.compression_attention_wrapper(q, k, k, at, at, enable_lse=True)
    blocks = NSA.topk_reduction_wrapper(q, k, lse, at, at, k_value=1, is_causal=False)[1]
    selected = NSA.selection_attention_wrapper(q, k, k, blocks * 0, blocks[..., 0] * 0 + 1, at)
    sliding = NSA.sliding_window_attention_wrapper(q, k, k, lengths, lengths, left_bound=2)
    return *top, out, blocks, *selected, *sliding


def packed_sdpa(q, k, v, at):
    packing = {"cu_seqlens_q": at, "cu_seqlens_kv": at}
    out, lse = torch_op.sdpa(q, k, v, scale=0.3, return_lse=True, **packing)
    padded = torch_op.thd_lse_to_padded(lse, at, 4)
    return torch.ops.cudnn.sdpa_bwd(out, q, k, v, out, padded, 0.3, **packing)


def sparse_wrappers(q, blocks, ends, scores, lengths):
    plan = flex_attention.create_mask_plan(ends, q, q, q)
    return (
        flex_attention.flex_attn_func(q, q, q, plan),
        *BSA.block_sparse_attention_forward(q, q, q, blocks, 1, layout="bshd"),
        *DSA.indexer_top_k_wrapper(scores, lengths, 2),
    )


def cudnn_lmsd(x, u, weight, bias, dx):
    flags = {"apply_u_silu": True, "concat_u": True, "concat_x": False, "dropout_ratio": 0.0}
    y, mean, rstd, _ = hstu_lmsd.hstu_lmsd_forward(x, u, weight, bias, **flags)
    inputs = y, x, u, weight, bias, mean, rstd
    return dx, *hstu_lmsd.hstu_lmsd_backward(*inputs, dx_tensor=dx, **flags)


def paged_hstu(q, pool, at, ids, starts):
    pages = {"paged_kv_tensor": pool, "page_ids_tensor": ids, "page_indptrs_tensor": starts}
    return hstu_attention.hstu_attention_forward(q, q, q, at, at, 4, 4, **pages)


def delta_summaries(q, k, g, at):
    options = {
        "use_qk_l2norm_in_kernel": True,
        "use_beta_sigmoid_in_kernel": True,
        "safe_gate": True,
    }
    results = linear.gated_delta_net(
        q, k, q, g, g, at, output_final_state=True, checkpoint_every_n_tokens=2, **options
    )
    summary = linear.gated_delta_net_summary(k, q, g, g, at, initial_state=results[1], **options)
    return *results, *summary, linear.gated_delta_net_summary_bwd(q, k, g, g, q, at, **options)


def cudnn_experts(**inputs):
    # Defined after DTensor got the other rules.
    return [importlib.import_module("treadle.cudnn.experimental.ops").moe_grouped_matmul(**inputs)]


PACKED = ((6, 2, SIZE), None, 1)
CUDNN = {
    "cuDNN's indexer": case(
        train_indexer, None, q=rows_of(2, 0, 2), k=((3, 6, SIZE), 0, None),
        **each("w lse", ((3, 6, 2), 0, 2)), out=((3, 6, 6), 0, 1),
    ),
    "cuDNN's packed wrappers": case(
        packed_wrappers, None, q=PACKED, k=PACKED, at=OFFSETS, lengths=integers([2, 4])
    ),
    "cuDNN's sparse wrappers": case(
        sparse_wrappers, "S(0)S(2)", q=rows_of(2, 0, 2), blocks=below(1, (3, 2, 1, 1), 0, 1),
        ends=below(7, (2, 1, 18), None, 0), scores=((3, 8), 0, None), lengths=integers([8, 1, 5]),
    ),
    "cuDNN's sdpa": case(packed_sdpa, "RS(1)", **each("q k v", PACKED), at=OFFSETS),
    "cuDNN's lmsd": case(
        cudnn_lmsd, "S(0)S(0)", **each("x u dx", ((7, 8), 0, 0)), **each("weight bias", ((8,),))
    ),
    "cuDNN's hstu": case(
        paged_hstu, "RS(1)", q=PACKED, pool=((3, 2, 2, 2, SIZE), None, 3), at=OFFSETS,
        ids=integers([2, 0, 1]), starts=integers([0, 1, 3]),
    ),
    "cuDNN's delta rule": case(
        delta_summaries, None, float32, q=PACKED, k=PACKED, g=((6, 2), None, 1), at=OFFSETS
    ),
    "cuDNN's experts": case(
        cudnn_experts, "S(2)P", float32, token=((1, 7, 8), None, 2), weight=((3, 8, 5), 2, 1),
        first_token_offset=integers([[[0]], [[2]], [[2]]]),
    ),
}  # fmt: skip

CASES = ATTENTION | SELECTION | MATMUL | LAYERS | QUANTIZED | UPDATES | CUDNN
