"""Ranks that disagree, fail or die."""

import contextlib
import functools
import os
import re
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import treadle
from harness import device, ranks
from harness.distributed import (
    DTYPE,
    HEAD,
)
from treadle import distributed
from treadle.distributed import Shards

pytestmark = [pytest.mark.devices("cpu", "cuda"), pytest.mark.timeout(300, method="thread")]


def refusals_on_a_rank():
    """Rank 1 errs in each way. All ranks must raise, and still be in step afterwards."""
    odd, shards = dist.get_rank() == 1, Shards(8 * dist.get_world_size())
    x = torch.ones(1, 8, 2, HEAD, dtype=DTYPE, device=device.MEMORY)
    leaf, w = x.clone().requires_grad_(), x.new_ones(1, HEAD, HEAD)
    routed = {
        "logits": x.new_ones(1, 8, 2, dist.get_world_size()),
        "top_k": 1,
        "activation": "relu",
    }

    def attend(q=x, on=shards, **options):
        return distributed.attention(q, q, q, shards=on, **options)

    def out_of_order():
        outs = [attend(leaf), attend(leaf)]
        outs[odd].sum().backward()

    messages = []
    for call in (
        lambda: attend(x[:, :, : 2 - odd]),
        lambda: attend(x[:, : 8 - odd]),
        lambda: attend(causal=odd),
        lambda: attend(softcap=-1.0 if odd else None),
        lambda: attend(on=Shards(8 * dist.get_world_size(), balanced=not odd)),
        lambda: attend(leaf if odd else x),
        lambda: shards.gather(x) if odd else attend(),
        out_of_order,
        lambda: attend(head_parallel=3),
        lambda: distributed.delta_rule(
            *[x.bfloat16()] * 3, x[..., 0].float(), shards=shards, scale=odd + 1.0
        ),
        lambda: distributed.causal_conv1d(x[:, :, 0].mT, w[0, :, : 3 + odd], shards=shards),
        lambda: distributed.moe(x, w, w[..., : HEAD - 8 * odd], **routed),
    ):
        with pytest.raises(treadle.InvalidArgumentError) as raised:
            call()
        messages.append(str(raised.value))
    assert torch.allclose(attend(), x)
    return messages


def test_ranks_that_disagree_all_raise(pool):
    patterns = [
        r"disagree: q is \S+ \(1, \*, 2, \d+\) on rank 0, but \S+ \(1, \*, 1, \d+\) on rank 1",
        r"its dim 1 must be 8, for the tokens of rank 1",
        r"causal is False on rank 0, but True on rank 1",
        r"softcap",
        r"balanced=True.* on rank 0, but .*balanced=False",
        r"with a gradient on rank 1",
        r"the call is attention on rank 0, but gather on rank 1",
        r"the forward call is \d+ on rank 0",
        r"head_parallel is 3",
        r"scale is 1.0 on rank 0, but 2.0",
        r"weight is .* on rank 1",
        r"w2 is .* on rank 1",
    ]
    for messages in pool.run(refusals_on_a_rank):
        for pattern, message in zip(patterns, messages, strict=True):
            assert re.search(pattern, message), message


def failure_on_a_rank(failure):
    """Returns the messages of the two calls that the other ranks make."""
    x = torch.ones(1, 8, 2, HEAD, dtype=DTYPE, device=device.MEMORY, requires_grad=True)
    attend = functools.partial(distributed.attention, x, x, x)
    # Kernels compile under the pool's long timeout.
    attend(shards=Shards(8 * dist.get_world_size())).sum().backward()
    dist.barrier()
    shards = Shards(8 * dist.get_world_size(), dist.new_group(timeout=timedelta(seconds=4)))
    out = attend(shards=shards)
    midway = contextlib.nullcontext()
    if dist.get_rank() == 1:
        if failure == "stays away":
            # The group outlives the call, so its connections stay open.
            return None
        fail = (lambda *_, **__: os._exit(1)) if failure == "dies" else MemoryError
        midway = mock.patch.object(treadle, "attention_backward", side_effect=fail)
    messages = []
    for call in (out.sum().backward, lambda: attend(shards=shards)):
        with midway, pytest.raises((treadle.Error, MemoryError)) as raised:
            call()
        messages.append(str(raised.value))
    return messages


@pytest.mark.skipif(ranks.BACKEND != "gloo", reason="NCCL's watchdog ends the process instead")
@pytest.mark.parametrize("failure", ["stays away", "raises midway", "dies"])
def test_a_rank_that_fails_gives_the_others_an_error(pool, failure):
    found = pool.outcomes(failure_on_a_rank, failure)
    faulty = found.pop(1)
    assert isinstance(faulty, ranks.Died) == (failure == "dies")
    assert failure != "raises midway" or "failed midway" in faulty[1]
    for messages in found:
        assert isinstance(messages, list), messages
        assert "another rank has died" in messages[0]
        assert "failed midway" in messages[1]
