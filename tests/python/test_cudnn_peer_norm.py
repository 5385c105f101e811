"""Batch norm over several GPUs, whose parts run in turn on one.

A first round records what each part sends. In the second, each finds the others' letters waiting.
"""

import contextlib
import ctypes
from collections.abc import Callable, Iterator
from typing import Any

import pytest
import torch
import torch.nn.functional as F  # noqa: N812
from torch import Tensor
from torch.testing import assert_close

import treadle
from harness import device, emulator
from harness.cudnn import FLOAT, Session, engines, random
from harness.memory import guards_are_intact, placed
from treadle import cudnn

EPSILON, MOMENTUM = 0.25, 0.5
# Ranks, one rank's dims, and the type.
SMALL = (3, (2, 136, 3, 1), torch.float32)
CASES = device.sample(
    [SMALL, (2, (4, 32, 16, 16), torch.float16), (4, (1, 7, 1, 1), torch.float32)],
    emulator=[SMALL],
)

AddNorm = Callable[[Session, int, list[Any]], list[Any]]


@contextlib.contextmanager
def held_by_another_gpu(mailboxes: list[Tensor]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for mailbox in mailboxes:
            address = ctypes.c_void_p(mailbox.data_ptr())
            emulator.library().treadle_emulator_register(address, ctypes.c_size_t(1), 1)
            stack.callback(emulator.library().treadle_emulator_unregister, address)
        yield


def empty_mailboxes(ranks: int, channels: int) -> list[Tensor]:
    return [placed(torch.zeros(ranks, 4 * channels, 1, 1)) for _ in range(ranks)]


def run_part(add: AddNorm, part: int, letters: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
    """Returns what the part sent, and its results."""
    # Only the emulator can place mailboxes on another GPU, which gives a rank other than 0.
    rank = part if device.NAME == "emulator" else 0
    others = letters[:part] + letters[part + 1 :]
    mailboxes = empty_mailboxes(len(letters), len(letters[0]) // 4)
    for slot, letter in enumerate(others):
        mailboxes[rank][slot + (slot >= rank)] = letter
    wanted = [mailbox.clone() for mailbox in mailboxes]

    session = Session(FLOAT)
    with held_by_another_gpu(mailboxes[:rank]):
        results = session.run(*add(session, part, [session.input(box) for box in mailboxes]))
    assert set(engines(session.graph)) == {"cuda"}
    sent = mailboxes[rank][rank]
    assert sent[1::2].view(torch.int32).all()
    for mailbox, expected in zip(mailboxes, wanted, strict=True):
        expected[rank] = sent
        assert torch.equal(mailbox.view(torch.int32), expected.view(torch.int32))
        assert guards_are_intact(mailbox)
    return sent, results


def run_parts(add: AddNorm, ranks: int, channels: int) -> list[list[Tensor]]:
    letters = [torch.ones(4 * channels, 1, 1, device=device.MEMORY)] * ranks
    letters = [run_part(add, part, letters)[0] for part in range(ranks)]
    return [run_part(add, part, letters)[1] for part in range(ranks)]


def batch(ranks: int, dims: Any, dtype: torch.dtype, seed: int = 0) -> Tensor:
    """Its parts have different means."""
    parts = [random(*dims, dtype=dtype, seed=seed + part) + part for part in range(ranks)]
    return torch.cat(parts).contiguous(memory_format=torch.channels_last)


def per_channel(channels: int, count: int) -> list[Tensor]:
    return [random(1, channels, 1, 1, dtype=torch.float32, seed=seed) for seed in range(count)]


def statistics(x: Tensor) -> list[Tensor]:
    variance, mean = torch.var_mean(x.double(), (0, 2, 3), correction=0, keepdim=True)
    return [mean, (variance + EPSILON).rsqrt()]


def assert_all_close(actual: list[Tensor], wanted: list[Tensor]) -> None:
    for values, reference in zip(actual, wanted, strict=True):
        tolerance = 1e-3 if values.dtype == torch.float16 else 2e-5
        assert_close(values.double(), reference, rtol=tolerance, atol=tolerance)


@pytest.mark.devices("emulator", "cuda")
@pytest.mark.parametrize(("ranks", "dims", "dtype"), CASES)
def test_the_forward_pass_is_that_of_the_whole_batch(ranks: int, dims: Any, dtype: Any) -> None:
    x, vectors = batch(ranks, dims, dtype), per_channel(dims[1], 4)
    scale, bias, *running = (values.double().flatten() for values in vectors)
    y = F.batch_norm(x.double(), *running, scale, bias, True, MOMENTUM, EPSILON)
    shared = [*statistics(x), *(values.view(1, -1, 1, 1) for values in running)]

    def add(session: Session, part: int, peers: list[Any]) -> list[Any]:
        copies = [placed(values) for values in vectors]
        inputs = [session.input(values) for values in (x.chunk(ranks)[part], *copies)]
        scalars = session.by_value(EPSILON), session.by_value(MOMENTUM)
        output, *others = session.graph.batchnorm(*inputs, *scalars, peers)
        # The running statistics are updated in place.
        session.pack |= dict(zip(others[2:], copies[2:], strict=True))
        return [output.set_data_type(dtype), *others]

    for actual, wanted in zip(run_parts(add, ranks, dims[1]), y.chunk(ranks), strict=True):
        assert_all_close(actual, [wanted, *shared])


@pytest.mark.devices("emulator", "cuda")
@pytest.mark.parametrize(("ranks", "dims", "dtype"), CASES)
def test_the_backward_pass_is_that_of_the_whole_batch(ranks: int, dims: Any, dtype: Any) -> None:
    x, grad = batch(ranks, dims, dtype), batch(ranks, dims, dtype, seed=9)
    scale, bias = per_channel(dims[1], 2)
    leaves = [values.double().requires_grad_() for values in (x, scale, bias)]
    y = F.batch_norm(leaves[0], None, None, *(v.flatten() for v in leaves[1:]), True, 0, EPSILON)
    grad_x, *totals = torch.autograd.grad(y, leaves, grad.double())
    saved = [values.float() for values in statistics(x)]

    def add(session: Session, part: int, peers: list[Any]) -> list[Any]:
        inputs = (grad.chunk(ranks)[part], x.chunk(ranks)[part], scale, *saved)
        output, *others = session.graph.batchnorm_backward(*map(session.input, inputs), peers)
        return [output.set_data_type(dtype), *others]

    for actual, wanted in zip(run_parts(add, ranks, dims[1]), grad_x.chunk(ranks), strict=True):
        assert_all_close(actual, [wanted, *(total / ranks for total in totals)])


def run_backward(mailboxes: list[Tensor], dtype: torch.dtype = torch.float32) -> None:
    session = Session(FLOAT)
    x = session.input(random(2, 4, 1, 1, dtype=dtype))
    vectors = map(session.input, per_channel(4, 3))
    peers = [session.input(mailbox) for mailbox in mailboxes]
    session.run(session.graph.batchnorm_backward(x, x, *vectors, peers)[2])


@pytest.mark.devices("emulator")
def test_a_peer_that_never_sends_ends_the_kernel() -> None:
    with pytest.raises(treadle.Error, match="trapped"):
        run_backward(empty_mailboxes(2, 4))


@pytest.mark.devices("emulator")
def test_one_mailbox_must_be_on_the_plans_gpu() -> None:
    mailboxes = empty_mailboxes(2, 4)
    with held_by_another_gpu(mailboxes), pytest.raises(ValueError, match="no mailbox"):
        run_backward(mailboxes)


@pytest.mark.devices("cpu")
def test_what_cannot_be_exchanged_is_refused() -> None:
    with pytest.raises(ValueError, match=r"contiguous float32 .2, 16."):
        run_backward(empty_mailboxes(2, 3))
    with pytest.raises(cudnn.cudnnGraphNotSupportedError, match="DOUBLE"):
        run_backward(empty_mailboxes(2, 4), torch.float64)
    with pytest.raises(cudnn.cudnnGraphNotSupportedError, match="CUDA device"):
        run_backward(empty_mailboxes(2, 4))
