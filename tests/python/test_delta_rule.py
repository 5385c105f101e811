"""The delta rule's token-by-token engines. The emulator gets few cases, as it compiles slowly."""

import math

import pytest
import torch
from torch import bfloat16, float16, float32

import treadle
from harness import delta_rule as rule
from harness import device

real = pytest.mark.devices("cpu", "cuda")


def assert_same_bits(found, wanted):
    for name in found.keys() & wanted.keys() - {"grad_a_log", "grad_dt_bias"}:
        assert torch.equal(found[name], wanted[name]), name


@real
@pytest.mark.parametrize("seed", range(15))
def test_any_combination(seed):
    sizes = (1, 6, 20, 32, 50) if device.NAME == "cpu" else (6, 32, 60, 64, 128, 200, 256)
    case = rule.draw_any(seed, sizes=sizes, dtypes=(bfloat16, float16, float32), longest=80)
    rule.check(case, gaps=seed % 3 == 0)


@pytest.mark.parametrize("variant", device.sample(["gdn", "kda", "gdn2"], emulator=["kda"]))
def test_every_activation_in_a_packed_batch(variant):
    fused = {"normalize_qk": True, "beta_activation": "doubled_sigmoid"}
    case = rule.draw(
        variant, [35, 0, 3], packed=True, margins=(2, 1), heads=(1, 2), sizes=(32, 24),
        decay_activation="softplus", updates_per_token=2, **fused,
    )  # fmt: skip
    rule.check(case)


@real
def test_gates_per_head_may_differ():
    case = rule.draw("gdn", [9], sizes=(32, 32))
    rule.check(case | {"write": case["beta"].flip(1)})


@real
def test_alike_keys():
    rule.check(rule.alike_keys("gdn", 100))
    case = rule.alike_keys("gdn", 8192)
    found = rule.run(case, backward=device.NAME == "cuda")
    torch.testing.assert_close(found["out"], case["v"], rtol=0, atol=1e-5)
    assert all(x.isfinite().all() for x in found.values())


@real
@pytest.mark.parametrize("decays", [[-5.0], [-100.0], [0.0, -30.0], [0.0, -math.inf]])
def test_strong_decay(decays):
    rule.check(rule.strong_decay("kda", decays, size=32))


@real
@pytest.mark.parametrize("size", device.sample([32, 128], cpu=[32], emulator=[]))
def test_each_sequence_has_the_bits_that_it_has_alone(size):
    for lengths in ([64, 1, 0, 65, 3], [3, 65, 0, 1, 64]):
        case = rule.draw("kda", lengths, packed=True, sizes=(size, size), batch_invariant=True)
        found = rule.check(case)
        assert torch.equal(found["final_state"][2], case["initial_state"][2])
        for index in range(len(lengths)):
            assert_same_bits(rule.run(rule.alone(case, index)), rule.alone(case, index, found))


@real
def test_offsets_are_clamped():
    case = rule.draw("gdn", [4, 5, 0], packed=True, sizes=(32, 32))
    rule.check(case | {"offsets": torch.tensor([-(2**40), 4, 2**40, 2**41])})


@pytest.mark.devices("cpu")
def test_threads_change_no_bit():
    case = rule.draw("kda", [9, 4], packed=True, heads=(2, 4), decay_activation="softplus")
    first, second = (rule.run(case, threads=threads) for threads in (1, 3))
    assert all(map(torch.equal, first.values(), second.values()))


@pytest.mark.parametrize("transposed", device.sample([False, True], emulator=[True]))
@pytest.mark.parametrize("variant", device.sample(["gdn", "kda"], emulator=["gdn"]))
def test_decode_updates_slots_of_a_pool(variant, transposed):
    case = rule.draw(
        variant, [1] * 5, heads=(1, 2), sizes=(128, 128), transposed_states=transposed,
        normalize_qk=True, decay_activation="softplus", beta_activation="sigmoid",
    )  # fmt: skip
    slots, kept = torch.tensor([3, -1, 0, 4, 2]), [0, 2, 4]
    pool = torch.full_like(case["initial_state"][:4], 7.0)
    pool[slots[kept]] = case["initial_state"][kept]
    case["initial_state"][[1, 3]] = 0
    wanted = rule.expected(case, backward=False)
    wanted["final_state"] = pool.double().index_copy(0, slots[kept], wanted["final_state"][kept])
    update = {"initial_state": pool, "state_slots": slots, "update_state": True}
    found = rule.run(case | update, backward=False, force=False)
    rule.assert_close(found, wanted)
    assert torch.equal(found["final_state"][1], pool[1])


@pytest.mark.devices("cuda")
@pytest.mark.parametrize("warps", [2, 8])
def test_any_number_of_warps(warps):
    rule.check(rule.draw("kda", [20], sizes=(128, 128)), warps=warps)


@pytest.mark.devices("cuda")
@pytest.mark.parametrize("engine", ["cuda", None])
def test_offsets_past_32_bits(engine):
    """Entry 16 starts at element 2^31."""
    x = torch.randn(17, 32768, 32, 128, dtype=bfloat16, device="cuda")
    beta = torch.rand(x.shape[:3], device="cuda")

    def last_entry(x, beta):
        out = treadle.delta_rule(
            x, x, x, beta, decay=-beta, normalize_qk=True, batch_invariant=True, engine=engine
        )
        return out[-1]

    assert torch.equal(last_entry(x, beta), last_entry(x[16:], beta[16:]))
