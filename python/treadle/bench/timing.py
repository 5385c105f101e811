"""Times calls against each other. Knows nothing of what they compute."""

import functools
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import torch

Call = Callable[[], Any]

# Several times any GPU's L2 cache.
EVICTION_BYTES = 192 << 20


@dataclass(frozen=True)
class Schedule:
    """A GPU lowers its clock within milliseconds of hard work, so it is timed in short bursts."""

    rounds: int = 6
    burst_seconds: float = 0.025
    rest_seconds: float = 0.15


class Timer(Protocol):
    """A call that has been warmed up. `output` is what it returned."""

    output: Any

    def burst(self, seconds: float) -> list[float]:
        """Repeats the call for about `seconds`, and returns each run's microseconds."""


class HostTimer:
    """Times a call by the wall clock."""

    def __init__(self, call: Call) -> None:
        self._call = call
        self.output = call()

    def burst(self, seconds: float) -> list[float]:
        times: list[float] = []
        while not times or sum(times) < seconds * 1e6:
            start = time.perf_counter()
            self._call()
            times.append((time.perf_counter() - start) * 1e6)
        return times


@functools.cache
def _capture_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


@functools.cache
def _eviction_buffer() -> torch.Tensor:
    return torch.zeros(EVICTION_BYTES // 4, dtype=torch.float32, device="cuda")


class ReplayTimer:
    """Times replays of a CUDA graph on the current stream, on a cold L2 cache."""

    def __init__(self, replay: Call, output: Any) -> None:
        self._launch, self.output = replay, output
        # The first replay uploads the graph.
        self._replay(1)
        self._cycle_seconds = min(cycle for cycle, _ in self._replay(2)) * 1e-6

    def burst(self, seconds: float) -> list[float]:
        return [replay for _, replay in self._replay(max(round(seconds / self._cycle_seconds), 1))]

    def _replay(self, count: int) -> list[tuple[float, float]]:
        """Returns each replay's microseconds, with and without the eviction before it."""
        buffer, stream = _eviction_buffer(), torch.cuda.current_stream()
        starts = [torch.cuda.Event(enable_timing=True) for _ in range(count)]
        ends = [torch.cuda.Event(enable_timing=True) for _ in range(count + 1)]
        ends[0].record(stream)
        for start, end in zip(starts, ends[1:], strict=True):
            # Reading leaves no dirty lines for the call to write back. It also keeps the GPU
            # busy while the host queues the replay, so that launch latency is not timed.
            buffer.sum()
            start.record(stream)
            self._launch()
            end.record(stream)
        torch.cuda.synchronize()
        return [
            (previous.elapsed_time(end) * 1e3, start.elapsed_time(end) * 1e3)
            for previous, start, end in zip(ends, starts, ends[1:], strict=False)
        ]


class GraphTimer(ReplayTimer):
    """Captures a call in a CUDA graph, and times its replays."""

    def __init__(self, call: Call) -> None:
        # The graph uses the call's tensors by address, so they must stay alive.
        self._call = call
        self._graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        with torch.cuda.stream(_capture_stream()):
            call()
            torch.cuda.synchronize()
            self._graph.capture_begin()
            try:
                output = call()
            finally:
                self._graph.capture_end()
        super().__init__(self._graph.replay, output)


def make_timer(call: Call, device: str) -> Timer:
    return HostTimer(call) if device == "cpu" else GraphTimer(call)


def race(timers: Mapping[str, Timer], schedule: Schedule) -> dict[str, float]:
    """Returns each timer's median microseconds, taking turns in an order that rotates."""
    names = list(timers)
    samples: dict[str, list[float]] = {name: [] for name in names}
    for first in range(schedule.rounds):
        for turn in range(len(names)):
            name = names[(first + turn) % len(names)]
            time.sleep(schedule.rest_seconds)
            samples[name] += timers[name].burst(schedule.burst_seconds)
    return {name: statistics.median(times) for name, times in samples.items()}


def measure(
    calls: Mapping[str, Call],
    *,
    rounds: int = Schedule.rounds,
    burst: float = Schedule.burst_seconds,
    rest: float = Schedule.rest_seconds,
    device: str = "cuda",
) -> dict[str, float]:
    """Returns each call's median microseconds. `burst` and `rest` are in seconds."""
    timers = {name: make_timer(call, device) for name, call in calls.items()}
    return race(timers, Schedule(rounds, burst, rest))
