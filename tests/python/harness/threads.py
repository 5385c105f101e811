"""Calls on other threads, whose work on a GPU is ordered with this thread's."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch

from harness import device

T = TypeVar("T")


def on_new_threads(calls: Sequence[Callable[[], T]]) -> list[T]:
    """Makes the calls at once. A new thread is outside any green context, on another stream."""

    def finished(call: Callable[[], T]) -> T:
        result = call()
        _wait_for_the_device()
        return result

    _wait_for_the_device()
    with ThreadPoolExecutor(len(calls)) as pool:
        return list(pool.map(finished, calls))


def _wait_for_the_device() -> None:
    if device.NAME == "cuda":
        torch.cuda.synchronize()
