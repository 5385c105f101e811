"""The chunked delta rule. A case compiles up to nine kernels, so the emulator gets few.

These run on sm90, or on sm80 under TREADLE_TEST_SHARED_KIB. One names sm80, for every run.
"""

import math

import pytest
import torch
from torch import bfloat16, float16

import treadle
from harness import delta_rule as rule
from harness import device
from harness.device import ENGINE

pytestmark = pytest.mark.devices("emulator", "cuda")
on_gpu = pytest.mark.devices("cuda")
FUSED = {"normalize_qk": True, "decay_activation": "softplus", "beta_activation": "sigmoid"}


def assert_same_bits(found, wanted):
    for name in found.keys() & wanted.keys() - {"grad_a_log", "grad_dt_bias"}:
        assert torch.equal(found[name], wanted[name]), name


def test_a_packed_batch_of_grouped_heads_with_every_activation():
    case = rule.draw(
        "kda", [70, 0, 3], packed=True, margins=(2, 1), heads=(1, 2), sizes=(32, 32), **FUSED
    )
    rule.check(case, ENGINE, force=False)


def test_sm80():
    """Its scans take keys wider than a slot in two, and go round their ring."""
    case = rule.draw(
        "kda", [43, 0, 3], packed=True, margins=(2, 1), heads=(1, 2), sizes=(144, 16),
        updates_per_token=3, normalize_qk=True,
    )  # fmt: skip
    rule.check(case, "sm80")


@on_gpu
@pytest.mark.parametrize("variant", ["gdn", "gdn2"])
def test_sm80_serves_a_large_group_of_the_widest_heads(variant):
    case = rule.draw(variant, [100], heads=(1, 5), sizes=(256, 256), **FUSED)
    rule.check(case, "sm80", forward=False, force=False)


@pytest.mark.parametrize("engine", device.sample([ENGINE, "sm80"], emulator=[ENGINE]))
@pytest.mark.parametrize("segment_chunks", device.sample([0, 1], emulator=[0]))
def test_the_gradient_of_the_initial_state_alone(engine, segment_chunks):
    case = rule.draw(
        "kda", [70, 0, 3], packed=True, margins=(2, 1), heads=(1, 2), sizes=(32, 32), **FUSED
    )
    case["dt_bias"] -= 3
    rule.check(case, engine, forward=False, only=["initial_state"], segment_chunks=segment_chunks)


def test_the_stream_of_gradients():
    """Three updates to a token, and in the emulator more groups of heads than SMs."""
    case = rule.draw(
        "gdp", [30, 0, 3], packed=True, margins=(2, 1), heads=(2, 4), sizes=(80, 32),
        updates_per_token=3, **FUSED,
    )  # fmt: skip
    rule.check(case, ENGINE, forward=False)


@on_gpu
@pytest.mark.parametrize(
    ("sizes", "dtype"), [((128, 128), float16), ((32, 112), bfloat16), ((96, 192), bfloat16)]
)
def test_a_write_gate_per_head_in_a_large_group(sizes, dtype):
    case = rule.draw("gdn", [150], heads=(1, 6), sizes=sizes, dtype=dtype, **FUSED)
    rule.check(case | {"write": case["beta"].flip(1)}, ENGINE)


@on_gpu
@pytest.mark.parametrize("variant", ["gdn", "kda"])
def test_gradients_of_a_log_and_dt_bias_over_many_heads(variant):
    """One head's is a sum that may cancel to nothing. Over many, no allowance is made for that."""
    case = rule.draw(variant, [200], heads=(16, 16), sizes=(128, 128), **FUSED)
    found, wanted = rule.run(case, ENGINE), rule.expected(case)
    for name in ("grad_a_log", "grad_dt_bias", "grad_decay"):
        assert (found[name] - wanted[name]).norm() <= 0.02 * wanted[name].norm(), name


@pytest.mark.parametrize("variant", device.sample(["gdn", "kda", "gdn2", "gdp"], emulator=["gdp"]))
def test_segments(variant):
    is_small = device.NAME == "emulator"
    case = rule.draw(
        variant,
        [70, 0, 3] if is_small else [330, 0, 128, 65],
        packed=True,
        sizes=(32, 32) if is_small else (128, 128),
        **FUSED,
    )
    # A state that lasts, so that every segment depends on those before it.
    case["dt_bias"] -= 3
    case["beta"] -= 2
    rule.check(case, ENGINE, backward=not is_small, segment_chunks=1 if is_small else 2)


@on_gpu
@pytest.mark.parametrize("seed", range(5))
def test_any_combination(seed):
    case = rule.draw_any(seed, sizes=(32, 48, 64, 96))
    rule.check(case, ENGINE if case["q"].numel() else "cuda")


@on_gpu
@pytest.mark.parametrize("variant", ["gdn", "kda"])
def test_more_blocks_than_sms_and_more_chunks_than_stages(variant):
    case = rule.draw(variant, [270] * 2, heads=(1, 2), sizes=(128, 128), **FUSED)
    found = rule.check(case, ENGINE)
    copies = {
        name: x.repeat(40, *[1] * (x.dim() - 1))
        for name, x in case.items()
        if getattr(x, "ndim", 0) > 2
    }
    many = case | copies
    assert_same_bits(rule.alone(many, 79, rule.run(many, ENGINE)), rule.alone(case, 1, found))


@on_gpu
@pytest.mark.parametrize(
    ("variant", "sizes"),
    [("gdn", (256, 256)), ("kda", (192, 64)), ("gdn", (160, 64)), ("kda", (208, 48))],
)
def test_wide_keys(variant, sizes):
    rule.check(rule.draw(variant, [200], sizes=sizes, normalize_qk=True), ENGINE, segment_chunks=2)


@on_gpu
def test_wide_values_and_a_large_group():
    case = rule.draw("gdn", [100], heads=(1, 6), sizes=(32, 256), dtype=float16, normalize_qk=True)
    rule.check(case | {"write": case["beta"].flip(1)}, ENGINE)


@on_gpu
@pytest.mark.parametrize("variant", ["gdn", "kda"])
def test_alike_keys(variant):
    rule.check(rule.alike_keys(variant, 200), ENGINE)
    case = rule.alike_keys(variant, 8192)
    found = rule.run(case, ENGINE)
    rule.assert_close({"out": found["out"]}, {"out": case["v"].double()}, ENGINE)
    assert all(x.isfinite().all() for x in found.values())


@on_gpu
@pytest.mark.parametrize("variant", ["gdn", "kda"])
@pytest.mark.parametrize("decays", [[-5.0], [-100.0], [0.0, -30.0], [0.0, -math.inf]])
def test_strong_decay(variant, decays):
    rule.check(rule.strong_decay(variant, decays, size=128), ENGINE)


@on_gpu
@pytest.mark.parametrize("variant", ["gdn", "kda"])
def test_rare_strong_decays_keep_their_small_gradients(variant):
    """The paths that do not cross such a step must cancel exactly, as a_log magnifies the rest."""
    case = rule.draw(variant, [200], heads=(4, 4), dtype=float16, **FUSED)
    lasts = torch.rand(case["decay"].shape, generator=torch.Generator().manual_seed(0)) < 0.9
    case["decay"][lasts] = -1000
    case["a_log"].fill_(math.log(16))
    case["dt_bias"].fill_(1)
    found, wanted = (x["grad_decay"] for x in (rule.run(case, ENGINE), rule.expected(case)))
    assert (found - wanted).norm() <= 0.002 * wanted.norm()


@on_gpu
@pytest.mark.parametrize("size", [32, 128])
def test_each_sequence_has_the_bits_that_it_has_alone(size):
    for lengths in ([64, 1, 0, 65, 3], [3, 65, 0, 1, 64]):
        case = rule.draw("gdn", lengths, packed=True, sizes=(size, size), batch_invariant=True)
        found = rule.check(case, ENGINE, force=False)
        assert torch.equal(found["final_state"][2], case["initial_state"][2])
        for index in (0, 1, 3, 4):
            part = rule.run(rule.alone(case, index), ENGINE, force=False)
            assert_same_bits(part, rule.alone(case, index, found))


@on_gpu
def test_a_cuda_graph_reads_new_lengths_from_the_same_buffers():
    first, second = (
        rule.draw("gdn", lengths, packed=True, sizes=(128, 128), seed=lengths[0])
        for lengths in ([64, 1, 0, 65, 3], [3, 65, 0, 1, 64])
    )
    buffers = {name: x.cuda() for name, x in first.items() if torch.is_tensor(x)}

    def step():
        leaves = {
            x: buffers[x].detach().requires_grad_() for x in rule.DIFFERENTIABLE if x in first
        }
        results = treadle.delta_rule(**leaves, offsets=buffers["offsets"], return_state=True)
        upstream = [buffers["grad_out"], buffers["grad_final_state"]]
        gradients = torch.autograd.grad(results, list(leaves.values()), upstream)
        names = ["out", "final_state", *(f"grad_{name}" for name in leaves)]
        return dict(zip(names, (*results, *gradients), strict=True))

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = step()
    assert treadle.last_engine() == ENGINE
    for case in (first, second):
        for name, buffer in buffers.items():
            buffer.copy_(case[name])
        graph.replay()
        on_host = {name: x.detach().cpu() for name, x in found.items()}
        rule.assert_close(on_host, rule.expected(case), ENGINE)


@on_gpu
@pytest.mark.parametrize("segment_chunks", [0, 1])
def test_prefill_updates_slots_of_a_pool(segment_chunks):
    case = rule.draw("gdn", [130, 70, 9], packed=True, sizes=(128, 128), transposed_states=True)
    slots, kept = torch.tensor([3, -1, 0]), [0, 2]
    pool = torch.full((4, *case["initial_state"].shape[1:]), 7.0)
    pool[slots[kept]] = case["initial_state"][kept]
    case["initial_state"][1] = 0
    wanted = rule.expected(case, backward=False)
    wanted["final_state"] = pool.double().index_copy(0, slots[kept], wanted["final_state"][kept])
    update = {"initial_state": pool, "state_slots": slots, "update_state": True}
    found = rule.run(case | update, ENGINE, backward=False, segment_chunks=segment_chunks)
    rule.assert_close(found, wanted, ENGINE)


@on_gpu
def test_offsets_past_32_bits():
    """Entry 16 starts at element 2^31. The others have no memory of their own to fill."""
    case = rule.draw("gdn", [70], heads=(2, 2), sizes=(128, 128), states=False)
    memory = torch.zeros(2**31 + 4 * case["q"].numel(), dtype=bfloat16, device="cuda")
    wide = {}
    for i, name in enumerate(("q", "k", "v")):
        x = case[name]
        wide[name] = memory.as_strided((17, *x.shape[1:]), (2**27, *x.stride()[1:]), i * x.numel())
        wide[name][16] = x[0]
    gates = {name: case[name].cuda().expand(17, -1, -1) for name in ("beta", "decay")}
    out = treadle.delta_rule(**wide, **gates, engine=ENGINE)
    rule.assert_close({"out": out[16:].cpu()}, rule.expected(case, backward=False), ENGINE)


@pytest.mark.parametrize(
    ("how", "reason"),
    [
        ({"sizes": (168, 64)}, "head size is 168"),
        ({"sizes": (64, 40)}, "head size is 40"),
        ({"dtype": torch.float32}, "float32"),
    ],
)
def test_declines_by_name(how, reason):
    with pytest.raises(treadle.UnsupportedError, match=reason):
        rule.run(rule.draw("gdn", [5], **how), ENGINE, backward=False)
