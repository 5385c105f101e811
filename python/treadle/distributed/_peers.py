"""Every message between ranks: their agreement on a call, and its transfers.

NCCL runs a group's transfers one after another, and each waits for its other end. So all ranks
must start theirs in one order, with both ends of a message at the same place in it. A rank may
leave out an exchange in which it has no part.
"""

import contextlib
import functools
import hashlib
import json
import math
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from treadle._errors import Error, InvalidArgumentError

Shape = Sequence[int]
# What all ranks must have alike, by the name that an error gives it.
Facts = Mapping[str, object]

# Keeps Gloo from pairing these messages with the caller's own.
_TAG = 0x7EAD
_REFUSAL = "refusal"
# PyTorch reuses a buffer of NCCL's sends and receives only once the GPU has passed them. So a host
# that ran ahead without limit would take new memory for every step of a ring.
_EXCHANGES_AHEAD = 6


@contextlib.contextmanager
def _reaching_peers() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise Error(
            "a transfer failed: another rank has died, or did not make this call within the "
            f"process group's timeout ({error})"
        ) from error


class Transfer:
    """Messages on their way. It holds their buffers, whose memory must not be reused meanwhile."""

    def __init__(
        self, works: Sequence[Any], sent: Sequence[Tensor], received: Sequence[Tensor], device: Any
    ) -> None:
        self._works, self._sent, self._received, self._device = works, sent, received, device

    def wait(self) -> list[Tensor]:
        """Return what was received, once. With NCCL the current stream waits, and not the host."""
        with _reaching_peers():
            for work in self._works:
                work.wait()
        received = [x.to(self._device, non_blocking=True) for x in self._received]
        self._works = self._sent = self._received = ()
        return received


@dataclass
class History:
    """What outlasts a call on a group."""

    calls: int = 0
    failure: str | None = None
    # Where the stream stood at the latest exchanges.
    events: deque[Any] = field(default_factory=deque)


_histories: weakref.WeakKeyDictionary[Any, History] = weakref.WeakKeyDictionary()


@functools.cache
def _idle_stream(device: Any) -> Any:
    return torch.cuda.Stream(device)


class Peers:
    """The ranks of a process group."""

    def __init__(self, group: Any) -> None:
        if not dist.is_initialized():
            raise InvalidArgumentError(
                "there is no process group; call torch.distributed.init_process_group first"
            )
        self._group = dist.group.WORLD if group is None else group
        if not isinstance(self._group, dist.ProcessGroup):
            raise InvalidArgumentError(
                f"group is {group!r}, but must be None or a ProcessGroup that this rank is in, "
                "such as mesh.get_group(name)"
            )
        self.rank: int = self._group.rank()
        self.size: int = self._group.size()
        pairs = dist.get_backend_config(self._group).split(",")
        self._backends = dict(pair.split(":") for pair in pairs)
        self._history = _histories.setdefault(self._group, History())

    @property
    def calls(self) -> int:
        """The agreements so far, which is the same number on every rank."""
        return self._history.calls

    def agree(self, name: str, like: Any, check: Callable[[], Facts], number: int = 0) -> list[int]:
        """Raise on every rank unless `check` passes on all, with the same facts.

        Returns each rank's `number`. The first message has one size whatever the call, so that
        ranks in different calls still understand each other.
        """
        if self._history.failure is not None:
            raise Error(
                f"an earlier call on this group failed midway ({self._history.failure}), and its "
                "messages could be taken for this one's; make a new process group"
            )
        kind = like.device.type if isinstance(like, Tensor) else None
        refusal = None
        try:
            facts = {"the call": name, **check(), "the device": kind}
            if kind not in self._backends:
                raise InvalidArgumentError(
                    f"the tensors are on {kind}, but the group has backends for {self._backends}"
                )
        except Exception as error:
            refusal, facts = error, {_REFUSAL: error}
        text = json.dumps({key: str(value) for key, value in facts.items()}).encode()
        digest = int.from_bytes(hashlib.sha256(text).digest()[:7], "little")
        with self.transferring():
            digests, lengths, numbers = zip(
                *self._gather([digest, len(text), number], like), strict=True
            )
            texts = [] if len(set(digests)) == 1 else self._gather(text.ljust(max(lengths)), like)
        self._history.calls += 1
        if refusal is not None:
            raise refusal
        if texts:
            raise InvalidArgumentError(_difference([json.loads(bytes(x)) for x in texts]))
        return list(numbers)

    @contextlib.contextmanager
    def transferring(self) -> Iterator[None]:
        """Refuse all later calls if this block fails, as it may leave messages under way."""
        try:
            yield
        except BaseException as error:
            self._history.failure = self._history.failure or repr(error)
            raise

    @contextlib.contextmanager
    def differentiating(self, name: str, call: int, like: Tensor) -> Iterator[None]:
        """Agree that this is the backward pass of that call, and transfer."""
        self.agree(f"the backward pass of {name}", like, lambda: {"the forward call": call})
        with self.transferring():
            yield

    def exchange(
        self,
        sends: Sequence[tuple[int, Tensor]],
        receives: Sequence[tuple[int, Shape]],
        like: Tensor,
    ) -> Transfer:
        """Start messages in the type of `like`. Those between two ranks keep their order."""
        if like.is_cuda:
            self._keep_near_the_gpu(like.device)
        own = (tensor for peer, tensor in sends if peer == self.rank)
        sent = [(peer, self._outgoing(x)) for peer, x in sends if peer != self.rank]
        received = [
            (peer, next(own) if peer == self.rank else self._incoming(shape, like))
            for peer, shape in receives
        ]
        operations = [
            dist.P2POp(operation, tensor, group=self._group, tag=_TAG, group_peer=peer)
            for operation, messages in ((dist.irecv, received), (dist.isend, sent))
            for peer, tensor in messages
            if peer != self.rank and tensor.numel() > 0
        ]
        with _reaching_peers():
            works = dist.batch_isend_irecv(operations) if operations else []
        return Transfer(works, [x for _, x in sent], [x for _, x in received], like.device)

    def all_to_all(
        self, tensors: Sequence[Tensor], sent_rows: list[int], received_rows: list[int]
    ) -> Transfer:
        """Start sending so many rows of each tensor to each rank in turn. All ranks take part."""
        sent = [self._outgoing(x) for x in tensors]
        received = [self._incoming((sum(received_rows), *x.shape[1:]), x) for x in tensors]
        with _reaching_peers():
            works = [
                dist.all_to_all_single(
                    target, source, received_rows, sent_rows, self._group, async_op=True
                )
                for target, source in zip(received, sent, strict=True)
            ]
        return Transfer(works, sent, received, tensors[0].device)

    def _keep_near_the_gpu(self, device: Any) -> None:
        events = self._history.events
        events.append(torch.cuda.current_stream(device).record_event())
        if len(events) > _EXCHANGES_AHEAD:
            events.popleft().synchronize()

    def _is_staged(self, tensor: Tensor) -> bool:
        return bool(tensor.is_cuda) and self._backends["cuda"] == "gloo"

    def _outgoing(self, tensor: Tensor) -> Tensor:
        tensor = tensor.contiguous()
        return (
            self._incoming(tensor.shape, tensor).copy_(tensor)
            if self._is_staged(tensor)
            else tensor
        )

    def _incoming(self, shape: Shape, like: Tensor) -> Tensor:
        if self._is_staged(like):
            return torch.empty(
                shape, dtype=like.dtype, device="cpu", pin_memory=math.prod(shape) > 0
            )
        return like.new_empty(shape)

    def _gather(self, numbers: Sequence[int], like: Any) -> list[list[int]]:
        """Return every rank's numbers, of which all have as many."""
        on_gpu = isinstance(like, Tensor) and like.is_cuda
        device, stream = "cpu", contextlib.nullcontext()
        # By the group alone, so that ranks meet even if their tensors' devices differ. This is also
        # the collective that NCCL needs before an exchange among only some ranks.
        if self._backends.get("cuda", "gloo") != "gloo":
            device = like.device if on_gpu else torch.device("cuda", torch.cuda.current_device())
            # On the current stream, the host would wait for all the kernels that it has queued.
            stream = torch.cuda.stream(_idle_stream(device))
        with stream, _reaching_peers():
            own = torch.tensor(list(numbers), dtype=torch.int64, device=device)
            everyone = own.new_empty(self.size * len(own))
            dist.all_gather_into_tensor(everyone, own, self._group, async_op=True).wait()
            rows: list[list[int]] = everyone.view(self.size, -1).tolist()
        return rows


def peers_of(group: Any) -> Peers:
    """Return the ranks of a call's `group`, which in the benchmark are simulated."""
    return group if isinstance(group, Peers) else Peers(group)


def _difference(facts: Sequence[Mapping[str, str]]) -> str:
    for rank, its in enumerate(facts):
        if _REFUSAL in its:
            return f"rank {rank} refused the call: {its[_REFUSAL]}"
    return next(
        f"the ranks disagree: {key} is {facts[0].get(key)} on rank 0, but {its.get(key)} on "
        f"rank {rank}"
        for rank, its in enumerate(facts)
        for key in {**facts[0], **its}
        if facts[0].get(key) != its.get(key)
    )
