"""Processes that form a group over the loopback interface, and run the functions sent to them.

They fork from one server that has imported PyTorch, so starting them costs little.
"""

import contextlib
import faulthandler
import functools
import multiprocessing
import os
import pickle
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator
from datetime import timedelta
from multiprocessing import forkserver
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist

BACKEND = os.environ.get("TREADLE_TEST_BACKEND", "gloo")
_PRELOADED = ["torch._dynamo", "pytest", "treadle.distributed", "harness.ranks"]
_ANSWER_SECONDS = 280


class Died(Exception):  # noqa: N818
    """Stands for the result of a rank whose process has ended."""


@functools.cache
def _context() -> Any:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_PRELOADED)
    with mock.patch.dict(os.environ, PYTHONPATH=os.pathsep.join(sys.path)):
        forkserver.ensure_running()
    return context


def _serve(pipe: Any, rank: int, size: int, store: str, on_gpu: bool) -> None:
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo", TREADLE_NUM_THREADS="1")
    faulthandler.enable()
    torch.set_num_threads(1)
    if on_gpu:
        gpus = torch.cuda.device_count()
        torch.cuda.set_device(rank % gpus)
        if size > gpus:
            # NCCL lets two ranks share a GPU only if it takes them for different hosts.
            os.environ.update(NCCL_HOSTID=f"host{rank // gpus}", NCCL_IB_DISABLE="1")
    else:
        # It fills every new empty tensor with NaN.
        torch._C._set_deterministic_algorithms(True)
    timeout = timedelta(seconds=_ANSWER_SECONDS - 20)
    dist.init_process_group(BACKEND, f"file://{store}", timeout, size, rank)
    while True:
        function, arguments = pickle.loads(pipe.recv_bytes())
        try:
            result = function(*arguments)
        except Exception as error:
            error.args = (f"{error}\n\nOn rank {rank}: {traceback.format_exc()}",)
            result = error
        pipe.send_bytes(pickle.dumps(result))


class Ranks(contextlib.ExitStack):
    """The processes start at the first call, and again after any call that failed."""

    def __init__(self, size: int, on_gpu: bool) -> None:
        super().__init__()
        self.size, self._on_gpu, self._pipes = size, on_gpu, []

    def _start(self) -> None:
        store = os.path.join(self.enter_context(tempfile.TemporaryDirectory()), "store")
        self.callback(self._pipes.clear)
        for rank in range(self.size):
            ours, theirs = _context().Pipe()
            arguments = theirs, rank, self.size, store, self._on_gpu
            process = _context().Process(target=_serve, args=arguments, daemon=True)
            process.start()
            theirs.close()
            self._pipes.append(self.enter_context(ours))
            self.callback(process.join)
            self.callback(process.kill)

    def outcomes(self, function: Callable[..., Any], *arguments: Any) -> list[Any]:
        """Returns what the function returned or raised on each rank."""
        if not self._pipes:
            self._start()
        for pipe in self._pipes:
            pipe.send_bytes(pickle.dumps((function, arguments)))
        found = []
        for pipe in self._pipes:
            try:
                is_there = pipe.poll(_ANSWER_SECONDS)
                found.append(pickle.loads(pipe.recv_bytes()) if is_there else TimeoutError("hung"))
            except (EOFError, ConnectionError):
                found.append(Died())
        if any(isinstance(x, Exception) for x in found):
            self.close()
        return found

    def run(self, function: Callable[..., Any], *arguments: Any) -> list[Any]:
        """Returns each rank's result, and fails if any raised."""
        found = self.outcomes(function, *arguments)
        errors = [f"{type(x).__name__}: {x}" for x in found if isinstance(x, Exception)]
        assert not errors, "\n".join(errors)
        return found


@functools.cache
def group_of(size: int) -> Any:
    """On a rank: its group of that size. Smaller groups take ranks that are not neighbours."""
    world = dist.get_world_size()
    if size == world:
        return None
    members = [list(range(first, world, world // size)) for first in range(world // size)]
    return dist.new_subgroups_by_enumeration(members)[0]


@contextlib.contextmanager
def in_order() -> Iterator[None]:
    """On a rank: ends each exchange before the next starts, as NCCL does. Gloo has no such rule."""
    start = dist.batch_isend_irecv

    def finish(operations: Any) -> list[Any]:
        for work in start(operations):
            work.wait()
        return []

    with mock.patch.object(dist, "batch_isend_irecv", finish):
        yield
