"""cuDNN's sdpa and sdpa_backward, against the reference of Treadle's own attention."""

from math import inf
from typing import Any

import pytest
import torch
from torch import Tensor

from harness import device, dropout
from harness.check import assert_matches, describe_mismatch
from harness.cudnn import FLOAT, POINTWISE_ENGINE, Session, engines, execute, integers, random
from harness.gradients import expected_gradients
from harness.memory import guards_are_intact, placed, poisoned
from treadle import cudnn

# Lowering is the same for every device, and the emulator compiles slowly.
not_emulated = pytest.mark.devices("cpu", "cuda")

BOTTOM_RIGHT = cudnn.diagonal_alignment.BOTTOM_RIGHT
CUDNN_DEFAULTS = {"layout": "bhsd", "scale": 1.0, "diagonal": "top_left"}


def operands(batch: int = 2, heads: int = 4, sq: int = 40, skv: int = 56) -> dict[str, Tensor]:
    return {
        "q": random(batch, heads, sq, 64) / 4,
        "k": random(batch, 2, skv, 64, seed=1) / 2,
        "v": random(batch, skv, 1, 64, seed=2).transpose(1, 2),
    }


def declare(session: Session, tensors: dict[str, Tensor]) -> dict[str, Any]:
    return {name: session.input(values) for name, values in tensors.items()}


def check(
    session: Session,
    tensors: dict[str, Tensor],
    theirs: Any,
    ours: Any,
    last_engine: str = device.ENGINE,
) -> list[Tensor]:
    results = session.graph.sdpa(**declare(session, tensors), generate_stats=True, **theirs)
    out, stats = session.run(*results)
    assert engines(session.graph)[-1] == last_engine
    assert_matches(CUDNN_DEFAULTS | tensors | ours, out, stats.squeeze(-1))
    assert guards_are_intact(out)
    return [out, stats]


@not_emulated
@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({}, {}),
        ({"attn_scale": 0.25, "use_causal_mask": True}, {"scale": 0.25, "causal": True}),
        ({"use_causal_mask_bottom_right": True}, {"causal": True, "diagonal": "bottom_right"}),
        ({"use_causal_mask": True, "sliding_window_length": 1}, {"window": (0, 0)}),
        (
            {
                "diagonal_alignment": BOTTOM_RIGHT,
                "diagonal_band_left_bound": 7,
                "diagonal_band_right_bound": 3,
            },
            {"diagonal": "bottom_right", "window": (6, 3)},
        ),
    ],
)
def test_the_scale_and_the_band_mean_what_they_do_in_cudnn(theirs: Any, ours: Any) -> None:
    check(Session(), operands(), theirs, ours)


@not_emulated
def test_lengths_come_as_counts_or_as_prefix_sums() -> None:
    session = Session()
    kv_lengths = integers(0, 31)
    theirs = {
        "use_padding_mask": True,
        "cu_seq_len_q": session.input(integers(5, 22, 62, dtype=torch.int64).flatten()),
        "seq_len_kv": session.input(kv_lengths),
    }
    ours = {"q_lengths": integers(17, 40).flatten(), "kv_lengths": kv_lengths.flatten()}
    check(session, operands(), theirs, ours)


@not_emulated
def test_alibi_has_the_papers_slopes_for_heads_that_are_no_power_of_two() -> None:
    slopes = torch.tensor([2.0**-n for n in (2, 4, 6, 8, 1, 3)], device=device.MEMORY)
    theirs = {"use_alibi_mask": True, "use_causal_mask": True}
    check(Session(), operands(heads=6), theirs, {"alibi_slopes": slopes, "causal": True})


def test_a_block_mask_has_a_bit_for_each_block_of_128() -> None:
    session, tensors = Session(), operands(batch=1, heads=2, sq=130, skv=1100)
    bits = torch.tensor([[[[0b101, 1], [0, 0]], [[0b10010, 254], [255, 1]]]], dtype=torch.uint8)
    blocks = (bits[..., None] >> torch.arange(8) & 1).flatten(-2).bool()
    visible = blocks[:, :, torch.arange(130) // 128][..., torch.arange(1100) // 128]
    theirs = {"block_mask": session.input(placed(bits))}
    check(session, tensors, theirs, {"bias": visible.to(device.MEMORY)})


@not_emulated
def test_a_scale_may_lie_on_the_device() -> None:
    session = Session()
    scale = session.input(torch.full((1, 1, 1, 1), 0.5, device=device.MEMORY))
    check(session, operands(), {"attn_scale": scale}, {"scale": 0.5})


def test_a_scale_and_a_seed_in_host_memory_are_read_at_each_execution() -> None:
    session, tensors = Session(), operands()
    scale, seed, offset = session.by_value(0.5), *(session.by_value(0, torch.int64) for _ in "so")
    dump = session.graph.tensor([2, 4, 40, 56], [4 * 40 * 56, 1, 4 * 56, 4], FLOAT)
    o, _ = session.graph.sdpa(
        **declare(session, tensors), is_inference=True, attn_scale=scale,
        dropout=(0.25, seed, offset), rng_dump=dump,
    )  # fmt: skip
    out, mask = session.run(o, dump)
    for value, state in ((0.5, (2**60 + 1, 7)), (0.125, (3, 2**40))):
        for tensor, number in zip((scale, seed, offset), (value, *state), strict=True):
            session.on_host[tensor].fill_(number)
        execute(session.graph, session.pack, session.on_host)
        rng_state = torch.tensor(state, device=device.MEMORY)
        assert torch.equal(mask, dropout.kept(0.25, rng_state, mask.shape).float())
        ours = {"scale": value, "dropout": 0.25, "rng_state": rng_state}
        assert_matches(CUDNN_DEFAULTS | tensors | ours, out)
    assert set(engines(session.graph)) == {device.ENGINE, POINTWISE_ENGINE}


@pytest.mark.parametrize("is_ragged", device.sample([False, True], emulator=[True]))
def test_pages_are_followed(is_ragged: bool) -> None:
    session = Session()
    table = integers(4, 0, 2, 5, 1, 3).view(2, 3)
    tensors = {
        "q": random(2, 4, 24, 64) / 8,
        "k": random(6, 2, 16, 64),
        "v": random(6, 2, 16, 64, seed=1),
    }
    declared = session.input(table.view(2, 1, 3, 1))
    if is_ragged:
        # The second sequence has one page, and the buffer ends with it.
        packed = placed(integers(-1, -1, 4, -1, 0, -1, 2, -1, 5))
        declared = session.input(packed, [2, 1, 3, 1], [99, 1, 2, 1])
        declared.set_ragged_offset(session.input(integers(2, 8, 10)))
    theirs = {
        "use_padding_mask": True,
        "seq_len_q": session.input(integers(24, 24)),
        "seq_len_kv": session.input(integers(33, 7)),
        "paged_attention_k_table": declared,
        "paged_attention_v_table": declared,
        "paged_attention_max_seq_len_kv": 40,
    }
    check(session, tensors, theirs, {"page_table": table, "kv_lengths": integers(33, 7).flatten()})


@pytest.mark.parametrize(
    ("sq", "skv", "wanted"),
    device.sample(
        [(150, 200, "stats max sum"), (150, 200, "max"), (3, 900, "max sum"), (3, 40, "stats sum")],
        emulator=[(70, 90, "max sum"), (3, 900, "stats max sum")],
    ),
)
@pytest.mark.parametrize("has_sink", device.sample([False, True], emulator=[True]))
def test_each_rows_maximum_and_sum(sq: int, skv: int, wanted: str, has_sink: bool) -> None:
    session, tensors = Session(), operands(3, 4, sq, skv)
    q_lengths, kv_lengths = integers(sq, sq - 1, 1), integers(skv, 2, 0)
    sinks = random(1, 4, 1, 1, dtype=torch.float32) * 4
    terms = {
        name: session.input(poisoned((3, 4, sq, 1), torch.float32, order=(0, 2, 1, 3)))
        for name in ("max", "sum")
        if name in wanted
    }
    o, stats = session.graph.sdpa(
        **declare(session, tensors), generate_stats="stats" in wanted, use_padding_mask=True,
        seq_len_q=session.input(q_lengths), seq_len_kv=session.input(kv_lengths),
        sink_token=session.input(sinks) if has_sink else None,
        score_max=terms.get("max"), score_sum_exp=terms.get("sum"),
    )  # fmt: skip
    if stats:
        terms["stats"] = stats.set_stride([4 * sq, 1, 4, 1])
    out, *actual = session.run(o, *terms.values())
    assert engines(session.graph) == [device.DECODE_ENGINE if sq == 3 else device.ENGINE]
    ours = {"q_lengths": q_lengths.flatten(), "kv_lengths": kv_lengths.flatten()}
    assert_matches(
        CUDNN_DEFAULTS | tensors | ours | {"sinks": sinks.flatten() if has_sink else None}, out
    )

    scores = tensors["q"].double() @ tensors["k"].double().repeat_interleave(2, 1).mT
    scores.masked_fill_(torch.arange(skv, device=device.MEMORY) >= kv_lengths, -inf)
    if has_sink:
        scores = torch.cat([scores, sinks.expand(3, 4, sq, 1)], -1)
    scores.masked_fill_(torch.arange(sq, device=device.MEMORY)[:, None] >= q_lengths, -inf)
    most = scores.amax(-1, keepdim=True)
    total = (scores - most).exp().nan_to_num().sum(-1, keepdim=True)
    exact = {"max": most, "sum": total, "stats": most + total.log()}
    for name, values in zip(terms, actual, strict=True):
        # Scores below 16 are sums of 64 products in float32.
        bound = 2**-16 * (total if name == "sum" else torch.ones_like(total))
        assert not describe_mismatch(name, values, exact[name], bound)
        assert guards_are_intact(values)


@not_emulated
def test_row_results_may_have_different_layouts() -> None:
    session = Session()
    most = poisoned((2, 4, 40, 1), torch.float32, order=(0, 2, 1, 3))
    total = poisoned((2, 4, 40, 1), torch.float32, order=(2, 1, 0, 3))
    theirs = {"score_max": session.input(most), "score_sum_exp": session.input(total)}
    _, stats = check(session, operands(), theirs, {}, POINTWISE_ENGINE)
    torch.testing.assert_close(most + total.log(), stats)


def assert_gradients_match(arguments: Any, gradients: dict[str, Tensor]) -> None:
    wanted = expected_gradients(arguments)
    for name, actual in gradients.items():
        value, bound = wanted[name].value, wanted[name].bound
        assert not describe_mismatch(name, actual.reshape(value.shape), value, bound)


@not_emulated
def test_the_backward_pass_gives_every_gradient() -> None:
    tensors = operands() | {"bias": random(1, 4, 40, 56)}
    sinks = random(1, 4, 1, 1, dtype=torch.float32)
    forward = Session()
    ours = {"sinks": sinks.flatten(), "causal": True}
    theirs = {"sink_token": forward.input(sinks), "use_causal_mask": True}
    out, stats = check(forward, tensors, theirs, ours)

    session, grad_out = Session(), random(*out.shape, seed=3)
    saved = declare(
        session, tensors | {"o": out, "stats": stats, "dO": grad_out, "sink_token": sinks}
    )
    wanted = {
        "dBias": session.input(poisoned((1, 4, 40, 56), torch.float16)),
        "dSink_token": session.input(poisoned(sinks.shape, torch.float32)),
    }
    results = session.graph.sdpa_backward(**saved, **wanted, use_causal_mask=True)
    gradients = session.run(*results, *wanted.values())
    assert engines(session.graph) == [device.ENGINE]
    arguments = CUDNN_DEFAULTS | tensors | ours
    arguments |= {"out": out, "lse": stats.squeeze(-1), "grad_out": grad_out}
    assert_gradients_match(
        arguments, dict(zip(("q", "k", "v", "bias", "sinks"), gradients, strict=True))
    )


@not_emulated
def test_dropout_may_come_from_a_mask() -> None:
    tensors = operands() | {"bias": random(1, 4, 40, 56)}
    sinks = random(1, 4, 1, 1, dtype=torch.float32)
    rng_state = torch.tensor([5, 6], device=device.MEMORY)
    mask = dropout.kept(0.25, rng_state, (2, 4, 40, 56)).half()
    lengths = {"seq_len_q": integers(40, 9), "seq_len_kv": integers(0, 31)}

    def keywords(session: Session) -> dict[str, Any]:
        return declare(session, lengths | {"sink_token": sinks}) | {
            "dropout": (session.input(mask), session.by_value(4 / 3), session.by_value(3 / 4)),
            "use_padding_mask": True,
        }

    ours = {"dropout": 0.25, "rng_state": rng_state, "sinks": sinks.flatten()}
    ours |= {"q_lengths": integers(40, 9).flatten(), "kv_lengths": integers(0, 31).flatten()}
    forward = Session()
    out, stats = check(forward, tensors, keywords(forward), ours, last_engine=POINTWISE_ENGINE)

    session, grad_out = Session(), random(*out.shape, seed=3)
    saved = declare(session, tensors | {"o": out, "stats": stats, "dO": grad_out})
    grad_sinks = session.input(poisoned(sinks.shape, torch.float32))
    grad_bias = session.input(poisoned((1, 4, 40, 56), torch.float16))
    results = session.graph.sdpa_backward(
        **saved, **keywords(session), dSink_token=grad_sinks, dBias=grad_bias
    )
    gradients = session.run(*results, grad_sinks, grad_bias)
    arguments = CUDNN_DEFAULTS | tensors | ours
    arguments |= {"out": out, "lse": stats.squeeze(-1), "grad_out": grad_out}
    names = ("q", "k", "v", "sinks", "bias")
    assert_gradients_match(arguments, dict(zip(names, gradients, strict=True)))


@not_emulated
def test_the_gradient_of_the_bias_is_summed_to_its_own_dims() -> None:
    tensors = operands() | {"bias": random(2, 1, 40, 56)}
    out, stats = check(Session(), tensors, {}, {})
    session, grad_out = Session(), random(*out.shape, seed=3)
    saved = declare(session, tensors | {"o": out, "stats": stats, "dO": grad_out})
    summed = session.input(poisoned((1, 4, 40, 56), torch.float32))
    *_, actual = session.run(*session.graph.sdpa_backward(**saved, dBias=summed), summed)
    arguments = (
        CUDNN_DEFAULTS | tensors | {"out": out, "lse": stats.squeeze(-1), "grad_out": grad_out}
    )
    full = expected_gradients(arguments | {"bias": tensors["bias"].float().repeat(1, 4, 1, 1)})[
        "bias"
    ]
    assert not describe_mismatch("dBias", actual[0], full.value.sum(0), full.bound.sum(0))


@not_emulated
@pytest.mark.parametrize(
    ("has_bprop", "is_on_device"), [(True, False), (False, False), (True, True)]
)
def test_score_mod_is_differentiated_only_by_its_bprop(has_bprop: bool, is_on_device: bool) -> None:
    def keywords(session: Session) -> dict[str, Any]:
        three, hidden = session.by_value(3), session.by_value(-inf)
        lengths = session.input(integers(50, 20))

        def score_mod(graph: Any, score: Any) -> Any:
            query, key = graph.gen_index(score, 2), graph.gen_index(score, 3)
            seen = graph.logical_and(graph.cmp_le(key, query), graph.cmp_lt(key, lengths))
            return graph.binary_select(graph.mul(score, three), hidden, seen)

        scale = torch.full((1, 1, 1, 1), 0.25, device=device.MEMORY)
        scale = session.input(scale) if is_on_device else 0.25
        return {"score_mod": score_mod, "attn_scale": scale, "seq_len_kv": lengths}

    tensors, forward = operands(), Session()
    ours = {"scale": 0.75, "causal": True, "kv_lengths": integers(50, 20).flatten()}
    out, stats = check(forward, tensors, keywords(forward), ours)

    session, grad_out = Session(), random(*out.shape, seed=3)
    saved = declare(session, tensors | {"o": out, "stats": stats, "dO": grad_out})
    if has_bprop:
        saved["score_mod_bprop"] = lambda graph, gradient: graph.mul(gradient, session.by_value(3))
    dq, dk, dv = session.run(*session.graph.sdpa_backward(**saved, **keywords(session)))
    assert engines(session.graph) == [device.ENGINE]
    arguments = CUDNN_DEFAULTS | tensors | ours
    arguments |= {"out": out, "lse": stats.squeeze(-1), "grad_out": grad_out}
    factor = 1 if has_bprop else 3
    assert_gradients_match(
        arguments, {"q": dq.double() * factor, "k": dk.double() * factor, "v": dv}
    )


@not_emulated
def test_a_packed_batch_takes_element_offsets_and_junk_batch_strides() -> None:
    starts, lengths, heads = integers(0, 30, 30, 75), integers(30, 0, 45), 2
    tensors = {name: random(75, heads, 64, seed=seed) / 2 for seed, name in enumerate("qkv")}

    def pack(session: Session, values: Tensor, tensor: Any = None) -> Any:
        width = values.shape[-1]
        tensor = tensor or session.input(values)
        session.pack[tensor] = values
        tensor.set_dim([3, heads, 128, width]).set_stride([2**31 - 1, width, heads * width, 1])
        if width > 1:
            return tensor.set_ragged_offset(session.input(starts * heads * width))
        return tensor.set_ragged_offset(session.input(starts)).set_ragged_offset_multiplier(heads)

    def begin(values: dict[str, Tensor]) -> tuple[Session, dict[str, Any]]:
        session = Session()
        counts = session.input(lengths)
        keywords = {"use_padding_mask": True, "seq_len_q": counts, "seq_len_kv": counts}
        return session, keywords | {name: pack(session, x) for name, x in values.items()}

    session, keywords = begin(tensors)
    out, lse = poisoned((75, heads, 64), torch.float16), poisoned((75, heads, 1), torch.float32)
    o, stats = session.graph.sdpa(**keywords, generate_stats=True)
    session.run(pack(session, out, o), pack(session, lse, stats))
    arguments = (
        CUDNN_DEFAULTS | tensors | {"q_offsets": starts.flatten(), "kv_offsets": starts.flatten()}
    )
    assert_matches(arguments, out, lse.squeeze(-1).T)

    grad_out = random(75, heads, 64, seed=5)
    session, keywords = begin(tensors | {"o": out, "stats": lse, "dO": grad_out})
    results = session.graph.sdpa_backward(
        **keywords, max_total_seq_len_q=128, max_total_seq_len_kv=128
    )
    gradients = session.run(*(pack(session, poisoned(out.shape, out.dtype), x) for x in results))
    assert all(map(guards_are_intact, gradients))
    arguments |= {"out": out, "lse": lse.squeeze(-1).T, "grad_out": grad_out}
    assert_gradients_match(arguments, dict(zip("qkv", gradients, strict=True)))


def test_decoding_takes_element_offsets_that_are_not_whole_rows() -> None:
    session, heads, width = Session(), 6, 6 * 64
    tensors = operands(batch=3, heads=heads, sq=2, skv=1600)
    # The second sequence has one query, and room for a part of another.
    starts = [8, 8 + 2 * width, 72 + 3 * width, 72 + 5 * width]
    q_lengths, kv_lengths = integers(2, 1, 2), integers(1600, 3, 90)
    q, out = (poisoned([starts[-1]], torch.float16) for _ in "qo")
    rows = [slice(at, at + n * width) for at, n in zip(starts, (2, 1, 2), strict=False)]
    for own, values in zip(rows, tensors["q"], strict=True):
        q[own] = values.transpose(0, 1).flatten()[: own.stop - own.start]
    dims, strides, offsets = [3, heads, 2, 64], [2 * width, 64, width, 1], integers(*starts)
    o, stats = session.graph.sdpa(
        session.input(q, dims, strides).set_ragged_offset(session.input(offsets)),
        session.input(tensors["k"]), session.input(tensors["v"]), generate_stats=True,
        use_padding_mask=True, seq_len_q=session.input(q_lengths),
        seq_len_kv=session.input(kv_lengths),
    )  # fmt: skip
    session.pack[o.set_dim(dims).set_stride(strides)] = out
    _, lse = session.run(o.set_ragged_offset(session.input(offsets)), stats)
    assert engines(session.graph) == [device.DECODE_ENGINE]
    padded = out.new_zeros(3, 2 * width)
    for own, values in zip(rows, padded, strict=True):
        values[: own.stop - own.start] = out[own]
    lengths = {"q_lengths": q_lengths.flatten(), "kv_lengths": kv_lengths.flatten()}
    dense = padded.view(3, 2, heads, 64).transpose(1, 2)
    assert_matches(CUDNN_DEFAULTS | tensors | lengths, dense, lse.squeeze(-1))
    assert guards_are_intact(out)


@pytest.mark.devices("cuda")
def test_packed_queries_over_a_short_cache_need_little_workspace() -> None:
    session, strides = Session(), [2**16, 64, 64, 1]
    q, k, v = (session.graph.tensor([32, 1, 1024, 64], strides) for _ in "qkv")
    lengths, starts = (session.input(integers(*range(n))) for n in (32, 33))
    o, _ = session.graph.sdpa(
        q.set_ragged_offset(starts), k, v, generate_stats=False,
        use_padding_mask=True, seq_len_q=lengths, seq_len_kv=lengths,
    )  # fmt: skip
    o.set_output(True).set_stride(strides).set_ragged_offset(starts)
    session.graph.build([cudnn.heur_mode.A])
    assert session.graph.get_workspace_size() < 2**16


@not_emulated
def test_virtual_results_feed_pointwise_operations() -> None:
    session, tensors = Session(), operands()
    o, stats = session.graph.sdpa(**declare(session, tensors), generate_stats=True)
    negated = [session.graph.neg(x) for x in (o, stats.set_data_type(FLOAT))]
    out, lse = session.run(negated[0], negated[1].set_data_type(FLOAT))
    assert_matches(CUDNN_DEFAULTS | tensors, -out, -lse.squeeze(-1))


@not_emulated
def test_shapes_can_be_overridden_at_each_execution() -> None:
    session = Session(is_override_shape_enabled=True)
    declared = declare(session, operands())
    o, _ = session.graph.sdpa(**declared, generate_stats=False)
    session.run(o)
    for sizes in ((3, 4, 70, 9), (1, 4, 1, 300), (3, 4, 70, 9)):
        tensors = operands(*sizes)
        out = poisoned(tensors["q"].shape, torch.float16, order=(0, 2, 1, 3))
        pack = {declared[name].get_uid(): placed(x) for name, x in tensors.items()} | {
            o.get_uid(): out
        }
        execute(
            session.graph, pack, override_uids=list(pack),
            override_shapes=[x.shape for x in pack.values()],
            override_strides=[x.stride() for x in pack.values()],
        )  # fmt: skip
        assert_matches(CUDNN_DEFAULTS | tensors, out)


@pytest.mark.devices("cpu")
@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"use_padding_mask": True}, ValueError, "needs seq_len_q"),
        ({"seq_len_q": ...}, ValueError, "padding mask is not set"),
        ({"diagonal_band_left_bound": 0}, ValueError, "counts the diagonal"),
        ({"use_causal_mask": True, "diagonal_band_right_bound": 0}, RuntimeError, "give one"),
        ({"is_inference": True}, ValueError, "exactly one"),
        ({"paged_attention_k_table": ...}, ValueError, "need the padding mask"),
        ({"block_mask": ...}, ValueError, "it must be uint8"),
        ({"use_alibi_mask": True}, cudnn.cudnnGraphNotSupportedError, "causal"),
        (
            {"use_alibi_mask": True, "use_causal_mask_bottom_right": True},
            cudnn.cudnnGraphNotSupportedError,
            "top-left",
        ),
    ],
)
def test_what_cannot_be_honoured_is_refused(keywords: Any, error: type, message: str) -> None:
    session = Session()
    keywords = {k: session.input(integers(1, 1)) if v is ... else v for k, v in keywords.items()}
    with pytest.raises(error, match=message):
        session.run(
            *session.graph.sdpa(**declare(session, operands()), generate_stats=True, **keywords)
        )


@pytest.mark.devices("cpu")
@pytest.mark.parametrize(
    "keywords", [{"use_causal_mask_bottom_right": True}, {"diagonal_band_left_bound": 4}]
)
def test_a_band_over_more_queries_than_keys_is_declined_as_in_cudnn(keywords: Any) -> None:
    with pytest.raises(cudnn.cudnnGraphNotSupportedError, match="40 queries and 8 keys"):
        check(Session(), operands(skv=8), keywords, {})
