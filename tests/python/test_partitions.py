"""Plans for part of a GPU: green contexts, `sm_margin`, and cuDNN's `sm_count`."""

import pytest
import torch

from harness import device, emulator, green
from harness.backward import backward_arguments, check_backward
from harness.case import Case
from harness.check import assert_matches, check, run
from harness.cudnn import Session
from treadle import _tuning

pytestmark = pytest.mark.devices("emulator", "cuda")

SMS = 16 if device.NAME == "cuda" else 2
# Each has more tiles than the whole GPU has room for at once.
HEADS = 160 if device.NAME == "cuda" else 8
CASES = {
    "dense": Case(heads=HEADS),
    "clusters": Case(heads=16, sq=1024, skv=1024, d=128),
    "claimed tiles": Case(heads=HEADS, kv_lengths=(150, 0, 33)),
    "decode": Case(heads=8, k_heads=2, sq=1, skv=9000, kv_lengths=(9000, 70)),
}


def last_launch() -> tuple[int, int]:
    return emulator.counter("last_sms"), emulator.counter("last_blocks")


@pytest.mark.parametrize("name", device.sample(list(CASES), emulator=["dense"]))
def test_a_call_follows_the_green_context_that_is_current(name: str) -> None:
    check(CASES[name])
    with green.current(SMS):
        check(CASES[name])


def test_a_call_follows_a_green_stream() -> None:
    arguments = CASES["dense"].arguments()
    out, lse = run(arguments | {"stream": green.new_stream(SMS)})
    with green.current(SMS):
        pass  # Leaving it waits for the stream.
    assert_matches(arguments, out, lse)


@pytest.mark.devices("emulator")
@pytest.mark.hopper
def test_a_persistent_grid_has_the_size_of_its_context() -> None:
    arguments = CASES["dense"].arguments()
    with green.current(4):
        run(arguments | {"engine": "sm90"})
    _, blocks = last_launch()
    with green.current(2):
        run(arguments | {"engine": "sm90"})
    assert last_launch() == (2, blocks // 2)
    run(arguments | {"engine": "sm90", "stream": green.new_stream(3)})
    assert last_launch() == (3, blocks // 4 * 3)


def test_a_margin_is_taken_from_the_sms_of_the_context() -> None:
    arguments, grids = CASES["dense"].arguments(), []
    # A cluster needs two SMs, so that many are always used.
    for margin in (SMS, 0, 1 << 40):
        with green.current(2 * SMS):
            assert_matches(arguments, *run(arguments | {"sm_margin": margin}))
        if device.NAME == "emulator":
            grids.append(last_launch()[1])
    assert not grids or grids[1] == 2 * grids[0] == 2 * grids[2]


@pytest.mark.hopper
def test_the_backward_pass_keeps_a_margin() -> None:
    case = Case(heads=HEADS)
    # With two passes, the last launch is one of them and not the rounding of dQ.
    with green.current(2 * SMS), _tuning.knobs(single_pass=0):
        check_backward(case, backward_arguments(case) | {"sm_margin": SMS})
    assert device.NAME == "cuda" or last_launch() == (2 * SMS, SMS)


@pytest.mark.devices("emulator")
@pytest.mark.hopper
def test_there_are_no_clusters_beside_a_margin() -> None:
    arguments = Case(batch=1, heads=2, sq=256, skv=64, d=128).arguments()
    for sms, margin, blocks in ((3, 0, 2), (4, 1, 3)):
        run(arguments | {"engine": "sm90", "stream": green.new_stream(sms), "sm_margin": margin})
        assert last_launch() == (sms, blocks)


def test_cudnn_plans_for_the_sms_that_are_asked_for() -> None:
    arguments = Case(heads=HEADS, layout="bhsd").arguments()
    grids = []
    # A cluster needs two, so 1 counts as that.
    for sm_count in (4, 1):
        session = Session(torch.bfloat16, sm_count=sm_count)
        q, k, v = (session.input(arguments[name]) for name in "qkv")
        out, _ = session.graph.sdpa(q, k, v, generate_stats=False, attn_scale=64**-0.5)
        with green.current(2 * SMS):
            assert_matches(arguments, *session.run(out))
        if device.NAME == "emulator":
            grids.append(last_launch()[1])
    if device.NAME == "emulator":
        assert grids[0] == 2 * grids[1]
