"""treadle.distributed against one process. All ranks of a GPU's run share that GPU."""

import contextlib
import functools
import random
import re
from collections import Counter
from dataclasses import dataclass, field, replace
from itertools import accumulate
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import bfloat16, float32, float64
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import treadle
from harness import delta_rule, device, process, ranks
from harness.distributed import (
    DTYPE,
    HEAD,
    ON_GPU,
    SIZES,
    STRETCH,
    assert_as_one_process,
    both_passes,
    few_on_a_gpu,
    normal,
)
from treadle import distributed
from treadle.bench import scaling
from treadle.bench.results import Result
from treadle.distributed import Shards
from treadle.distributed._layout import spread
from treadle.distributed._ring_plan import RingPlan

pytestmark = [pytest.mark.devices("cpu", "cuda"), pytest.mark.timeout(300, method="thread")]
on_cpu = pytest.mark.devices("cpu")

ROOT = Path(__file__).resolve().parents[2]


@dataclass(frozen=True)
class Case:
    """A call on a whole sequence. `dims` gives the tokens' dim of the tensors that have one."""

    operation: str
    lengths: list[int]
    tensors: dict
    dims: dict
    options: dict
    balanced: bool = True
    how: dict = field(default_factory=dict)
    checkpointed: bool = False

    def alone(self, **tensors):
        function, options = getattr(treadle, self.operation), self.options
        if len(self.lengths) == 1:
            return function(**tensors, **options)
        where = next(iter(tensors.values())).device
        offsets = torch.tensor([0, *accumulate(self.lengths)], dtype=torch.int32, device=where)
        if self.operation != "attention":
            return function(**tensors, offsets=offsets, **options)
        tensors |= {name: tensors[name][0] for name in "qkv"}
        return function(**tensors, q_offsets=offsets, kv_offsets=offsets, **options)[None]

    def places(self, name, tokens):
        """The dim and the indices of a rank's part of a tensor, which may have several a token."""
        name = "grad" if name == "out" else name
        each = self.tensors[name].shape[self.dims[name]] // max(sum(self.lengths), 1)
        return self.dims[name], (tokens[:, None] * each + torch.arange(each)).flatten()


def on_a_rank(case, size, in_order):
    shards = Shards(case.lengths, ranks.group_of(size), balanced=case.balanced)
    tokens = shards.shard(torch.arange(sum(case.lengths)), 0)
    tensors = {
        name: x.index_select(*case.places(name, tokens)) if name in case.dims else x
        for name, x in case.tensors.items()
    }
    function = getattr(distributed, case.operation)
    function = functools.partial(function, shards=shards, **case.options, **case.how)
    if case.checkpointed:
        function = functools.partial(checkpoint, function, use_reentrant=False)
    before = Counter(treadle.engine_calls())
    with ranks.in_order() if in_order else contextlib.nullcontext():
        return tokens, both_passes(function, tensors), Counter(treadle.engine_calls()) - before


def check(pool, case, size, in_order=False):
    """Returns the operations and engines that ran."""
    results = pool.run(on_a_rank, case, size, in_order)[:: pool.size // size]
    tokens, parts, calls = zip(*results, strict=True)
    order, found = torch.cat(tokens), {}
    assert sorted(order.tolist()) == list(range(sum(case.lengths)))
    for name, first in parts[0].items():
        if name == "out" or name in case.dims:
            dim, index = case.places(name, order)
            found[name] = torch.cat([x[name] for x in parts], dim).index_select(
                dim, index.argsort()
            )
        else:
            found[name] = sum(x[name].double() for x in parts).to(first.dtype)
    widest = float32 if case.operation == "delta_rule" else float64
    assert_as_one_process(found, case.alone, case.tensors, widest)
    ran = set(sum(calls, Counter()))
    assert all((engine == "cpu") != ON_GPU for _, engine in ran)
    return ran


def attention_case(lengths, batch=1, heads=(8, 4), dtype=DTYPE, sinks=False, **options):
    own = {name: options.pop(name) for name in ("balanced", "checkpointed") if name in options}
    how = {"head_parallel": options.pop("head_parallel", 1)}
    rows, values = (batch, sum(lengths)), HEAD if ON_GPU else HEAD + 4
    tensors = normal(
        len(lengths),
        dtype,
        q=(*rows, heads[0], HEAD),
        k=(*rows, heads[1], HEAD),
        v=(*rows, heads[1], values),
        grad=(*rows, heads[0], values),
    )
    dims = dict.fromkeys(tensors, 1)
    tensors |= normal(0, float32 if ON_GPU else dtype, sinks=heads[:1]) if sinks else {}
    return Case("attention", lengths, tensors, dims, options, how=how, **own)


def stretched(*lengths):
    return [x * STRETCH if x > 1 else x for x in lengths]


DOCUMENTS = stretched(5, 0, 71, 1, 13, 9, 30)
ATTENTION = {
    "causal": {"lengths": stretched(67), "batch": 2, "causal": True},
    "in bfloat16": {"lengths": stretched(131), "causal": True, "dtype": bfloat16},
    "unmasked": {"lengths": stretched(41), "balanced": False, "scale": 0.2},
    "window": {
        "lengths": stretched(75),
        "causal": True,
        "window": (22 * STRETCH, None),
        "balanced": False,
    },
    "window with sinks": {"lengths": stretched(75), "window": (9, 4), "sinks": True},
    "packed": {"lengths": DOCUMENTS, "causal": True, "checkpointed": True},
    "packed window": {
        "lengths": DOCUMENTS,
        "causal": True,
        "window": (7 * STRETCH, None),
        "balanced": False,
    },
    "many documents": {"lengths": [x * 7 % 5 for x in range(90)], "causal": True},
    "empty shards": {"lengths": [1], "causal": True},
}


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize(
    "name", few_on_a_gpu(ATTENTION, "causal", "window with sinks", "packed", "empty shards")
)
def test_attention_by_ring_and_by_heads(pool, name, size):
    for team in {1, 2, size}:
        ran = check(pool, attention_case(**ATTENTION[name], head_parallel=team), size)
        assert {("attention", device.ENGINE), ("attention_backward", device.ENGINE)} <= ran


@pytest.mark.parametrize("size", SIZES)
def test_ranks_share_a_head_of_keys(pool, size):
    case = attention_case(stretched(50), heads=(4, 1), causal=True, head_parallel=size)
    check(pool, case, size)


def modes_on_a_rank():
    """One fused float32 tensor without a batch dim, under autocast and in several modes."""
    shards, where = Shards(DOCUMENTS), device.MEMORY.type
    whole = normal(0, float32, qkv=(sum(DOCUMENTS), 3, 4, HEAD))["qkv"]
    fused = shards.shard(whole.to(where), 0).requires_grad_()

    def attend(x):
        with torch.autocast(where, bfloat16):
            return 2 * distributed.attention(*x.unbind(1), shards=shards, causal=True)

    # What the first call keeps must serve the later ones.
    with torch.inference_mode():
        first = attend(fused)
    saved = [torch.ops.treadle.attention.default]
    selective = functools.partial(create_selective_checkpoint_contexts, saved)
    outs = [
        attend(fused),
        torch.compile(attend, backend="eager")(fused),
        checkpoint(attend, fused, use_reentrant=False, context_fn=selective),
    ]
    gradients = [torch.autograd.grad(out.sum(), fused)[0] for out in outs]
    assert first.dtype == bfloat16
    assert all(torch.equal(out, first) for out in outs)
    assert all(torch.equal(x, gradients[0]) for x in gradients)
    assert gradients[0].dtype == float32


@on_cpu
def test_autocast_inference_compilation_and_selective_checkpoints(pool):
    pool.run(modes_on_a_rank)


def delta_case(variant, lengths, batch=1, **options):
    own = {name: options.pop(name) for name in ("balanced", "checkpointed") if name in options}
    dtype = options.pop("dtype", bfloat16 if ON_GPU else float32)
    sizes = (HEAD, HEAD if ON_GPU else HEAD + 4)
    drawn = delta_rule.draw(
        variant,
        [sum(lengths)] * batch,
        heads=options.pop("heads", (1, 2)),
        sizes=sizes,
        dtype=dtype,
        states=False,
        **options,
    )
    drawn["grad"] = drawn.pop("grad_out")
    tensors = {name: x for name, x in drawn.items() if isinstance(x, torch.Tensor)}
    dims = dict.fromkeys(tensors.keys() - {"a_log", "dt_bias"}, 1)
    options = {name: x for name, x in drawn.items() if name not in tensors}
    return Case("delta_rule", lengths, tensors, dims, options, **own)


FUSED = {"normalize_qk": True, "decay_activation": "softplus", "beta_activation": "sigmoid"}
DELTA = {
    "gdn": dict(variant="gdn", lengths=stretched(45), batch=2, **FUSED),
    "gdn packed": dict(variant="gdn", lengths=DOCUMENTS, checkpointed=True, **FUSED),
    "gdn in stretches": dict(variant="gdn", lengths=stretched(4, 50, 3), balanced=False, **FUSED),
    "gdn on empty shards": dict(variant="gdn", lengths=[1], **FUSED),
    # Without a decay, a state lasts through every piece.
    "ungated": {"variant": "ungated", "lengths": stretched(19)},
    "gdn2": {"variant": "gdn2", "lengths": stretched(40), "dtype": bfloat16},
    "gdp": {"variant": "gdp", "lengths": stretched(3, 33)},
}


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("name", few_on_a_gpu(DELTA, "gdn packed", "gdn on empty shards"))
def test_linear_attention(pool, name, size):
    ran = check(pool, delta_case(**DELTA[name]), size)
    assert ("delta_rule", device.ENGINE) in ran or "empty" in name


def conv_case(lengths, batch=1, width=4, **own):
    rows = (batch, sum(lengths), 16)
    tensors = normal(width, x=rows, weight=(16, width), bias=(16,), grad=rows)
    tensors |= {name: tensors[name].mT for name in ("x", "grad")}
    return Case(
        "causal_conv1d", lengths, tensors, {"x": 2, "grad": 2}, {"activation": "silu"}, **own
    )


CONV = {
    "balanced": {"lengths": stretched(33), "batch": 2},
    "packed": {"lengths": DOCUMENTS, "checkpointed": True},
    "in stretches": {"lengths": stretched(30), "batch": 3, "balanced": False},
    "pieces shorter than the filter": {"lengths": [7]},
    "empty shards": {"lengths": [1]},
    "one tap": {"lengths": [9], "width": 1},
}


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("name", few_on_a_gpu(CONV, "balanced", "packed", "empty shards"))
def test_conv1d(pool, name, size):
    check(pool, conv_case(**CONV[name]), size)


@on_cpu
@pytest.mark.parametrize("seed", range(24))
def test_random_layouts_never_wait_out_of_order(pool, seed):
    dice = random.Random(seed)
    lengths = [dice.choice([0, 1, 3, 8, dice.randint(2, 60)]) for _ in range(dice.randint(1, 6))]
    window = tuple(dice.choice([None, 0, dice.randint(1, 25)]) for _ in range(2))
    balanced, team = dice.random() < 0.6, dice.choice([1, 1, 2, 4])
    softcap = dice.choice([None, 2.0])
    for case in (
        attention_case(lengths, window=window, softcap=softcap, head_parallel=team, sinks=seed % 2),
        delta_case("kda", lengths, heads=(2, 2)),
        conv_case(lengths, width=dice.randint(2, 9)),
    ):
        check(pool, replace(case, balanced=balanced), 4, in_order=True)


ROUTINGS = ["logits", "given", "one rank's experts"]


def experts_on_a_rank(tensors, options, tokens, held, checkpointed):
    group = ranks.group_of(len(held))
    rank = dist.get_rank(group)
    own = {
        name: x.split(held if name in ("w1", "w2", "bias1", "bias2") else tokens)[rank]
        for name, x in tensors.items()
    }
    function = functools.partial(distributed.moe, group=group, **options)
    if checkpointed:
        function = functools.partial(checkpoint, function, use_reentrant=False)
    return both_passes(function, own)


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("routing", few_on_a_gpu(ROUTINGS, "logits", "one rank's experts"))
def test_experts(pool, routing, size):
    tokens = {2: [37, 22], 4: [20, 0, 35, 4]}[size]
    held = {2: [2, 5], 4: [1, 4, 0, 2]}[size]
    if routing == "one rank's experts":
        tokens, held = [0] * (size - 1) + [59], [7] + [0] * (size - 1)
    tensors = normal(0, x=(59, 64), w1=(7, 64, 64), w2=(7, 32, 64), grad=(59, 64))
    tensors |= {"w1": tensors["w1"].mT / 8, "w2": tensors["w2"] / 4}
    wide, options = float32 if ON_GPU else DTYPE, {}
    if routing != "given":
        tensors, options = tensors | normal(1, wide, logits=(59, 7)), {"top_k": 2}
    else:
        # Expert 3 gets nothing, and -1 and 7 are none.
        experts = torch.randint(-1, 8, (59, 3), generator=torch.Generator().manual_seed(0))
        tensors |= normal(1, wide, scores=(59, 3), bias1=(7, 64), bias2=(7, 64))
        tensors["experts"] = experts.where(experts != 3, 5)
    parts = pool.run(experts_on_a_rank, tensors, options, tokens, held, routing != "logits")
    found = {name: torch.cat([x[name] for x in parts[:: pool.size // size]]) for name in parts[0]}
    assert_as_one_process(found, functools.partial(treadle.moe, **options), tensors)
    assert routing != "given" or not found["w1"][3].any()


def quantised_on_a_rank(tensors):
    x, w1, w2, logits = (y.to(device.MEMORY) for y in tensors.values())
    own = [y.tensor_split(dist.get_world_size())[dist.get_rank()] for y in (x, w1, w2, logits)]

    def run(layer, x, w1, w2, logits):
        weights = [treadle.quantize(w, "fp8", block=(128, 128)).mT for w in (w1, w2)]
        return layer(x, *weights, logits=logits, top_k=1)

    whole = run(treadle.moe, x, w1, w2, logits).tensor_split(dist.get_world_size())
    # With one choice for each token, nothing is rounded twice.
    assert torch.equal(run(distributed.moe, *own), whole[dist.get_rank()])


@on_cpu
def test_experts_may_be_quantised(pool):
    shapes = {"x": (9, 128), "w1": (3, 256, 128), "w2": (3, 128, 128), "logits": (9, 3)}
    pool.run(quantised_on_a_rank, normal(0, bfloat16, **shapes))


def gathered_on_a_rank(lengths):
    shards, whole = (
        Shards(lengths),
        torch.arange(2.0 * sum(lengths), device=device.MEMORY).view(2, sum(lengths)),
    )
    part = shards.shard(whole, -1).requires_grad_()
    again = shards.gather(part, -1)
    assert torch.equal(again, whole)
    again.backward(whole * (dist.get_rank() + 1))
    assert torch.equal(part.grad, part * sum(range(dist.get_world_size() + 1)))
    return shards.gather(shards.positions().to(device.MEMORY), 0).tolist()


@pytest.mark.parametrize("lengths", [DOCUMENTS, [*range(90)], [1], [0], []])
def test_gathering_undoes_sharding(pool, lengths):
    positions = [place for length in lengths for place in range(length)]
    assert pool.run(gathered_on_a_rank, lengths) == [positions] * pool.size


@on_cpu
def test_layouts_balance_tokens_and_causal_work():
    dice = random.Random(0)
    for lengths in (
        [100_003],
        [60_000, *(dice.randint(1, 3000) for _ in range(60))],
        [*range(400)],
    ):
        layout = spread(lengths, 8, balanced=True)
        assert max(layout.counts) - min(layout.counts) <= 1
        starts = [0, *accumulate(lengths)]
        work = [
            sum(x.length * (x.start + x.stop - 2 * starts[x.document]) for x in held)
            for held in layout.held
        ]
        assert max(work) < 1.03 * min(work)


@on_cpu
def test_only_keys_that_are_seen_travel():
    def received(window, balanced):
        plan = RingPlan(spread([8000], 8, balanced), 5, range(8), window, "cpu")
        return [step.received for step in plan.steps]

    assert received((100, 0), balanced=False) == [100]
    assert received((1500, 30), balanced=False) == [1000, 500, 30]
    assert received((None, 0), balanced=True) == [500] * 5 + [1000] * 2


@on_cpu
@pytest.mark.parametrize(("team", "transfers", "bare"), [(1, 3 * 15, 0), (16, 16, 4)])
def test_a_kernel_covers_every_transfer_but_a_teams_first_and_last(
    monkeypatch, team, transfers, bare
):
    monkeypatch.setattr(scaling, "_QUERY_HEADS", 64)
    monkeypatch.setattr(scaling, "_KEY_HEADS", 64)
    rank, step = scaling.Attention(16, 64, team=team).prepare("cpu")
    rank.transfer_sms = 1
    # The clock counts kernels.
    with mock.patch.object(rank, "_now", lambda: sum(treadle.engine_calls().values())):
        passages = rank.record(step)[1]
    assert len(passages) == transfers
    assert sum(x.awaited == x.started for x in passages) == bare


@on_cpu
@pytest.mark.parametrize(
    ("how", "given", "margin"),
    [
        ({}, None, 4),
        ({}, 0, 0),
        ({"window": 2}, None, 0),
        ({"window": 2}, 6, 6),
        ({"team": 2}, None, 0),
        ({"team": 2}, 6, 6),
    ],
)
def test_kernels_leave_a_margin_where_many_keys_travel(how, given, margin):
    rank, step = scaling.Attention(2, 32, **how).prepare("cpu")
    rank.sm_margin = given
    with (
        mock.patch.object(treadle, "attention", wraps=treadle.attention) as forward,
        mock.patch.object(treadle, "attention_backward", wraps=treadle.attention_backward) as back,
    ):
        step()
    # The first call only checks the arguments.
    calls = forward.call_args_list[1:] + back.call_args_list
    assert {x.kwargs["sm_margin"] for x in calls} == {margin}


@on_cpu
def test_the_suite_prints_an_estimate_for_each_kind_of_layer(monkeypatch):
    monkeypatch.setattr(scaling, "_HIDDEN", 16)
    results = []
    for work in (
        scaling.DeltaNet(16, 32, 16),
        scaling.Attention(16, 32, team=8),
        scaling.Convolution(16, 32),
        scaling.Experts(16, 32),
    ):
        results.append(Result(work.name))
        work.fill(results[-1], 1, "cpu")
        assert 0 <= results[-1].exposed <= results[-1].transfers > 0
    printed = "\n".join(scaling.remarks(results))
    assert "ESTIMATE" in printed
    assert re.search(r"ring of teams of 8, 16 GPUs, T32 +(\S+ ms *){5}", printed)


def test_the_example_runs_under_torchrun():
    variables = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    variables |= {} if ON_GPU else {"CUDA_VISIBLE_DEVICES": ""}
    printed = process.output(
        *("-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"),
        *("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--rdzv-conf=is_host=1"),
        str(ROOT / "examples" / "python" / "long_context.py"),
        **variables,
    )
    losses = [
        [float(x) for x in line] for line in re.findall(r"^ *\d+ +(\S+) +(\S+)$", printed, re.M)
    ]
    together, alone = zip(*losses, strict=True)
    assert together == pytest.approx(alone, rel=0.01 if ON_GPU else 1e-3)
    assert together[-1] < 0.8 * together[0]
