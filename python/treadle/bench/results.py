"""What a benchmark finds, and the arithmetic on it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from statistics import geometric_mean

TREADLE = "treadle"


@dataclass(frozen=True)
class Limits:
    """A GPU's microseconds for an empty kernel, and the TB/s at which it reads memory."""

    empty_kernel: float
    ceiling: float


@dataclass
class Result:
    """One row's figures, by contender. Lower is better."""

    name: str
    unit: str = "us"
    flops: int | None = None
    # For work that is bound by memory: the least that it must move, and how fast that could be.
    bytes: int | None = None
    limits: Limits | None = None
    # Where the row lies on a curve of time against length.
    length: int | None = None
    # For one rank of many, by estimate: its links' busy time, and the part that no kernel covers.
    transfers: float | None = None
    exposed: float | None = None
    # Its time beside a stand-in for the transfers, and the same if the kernels leave that no SMs.
    step: float | None = None
    step_without_margin: float | None = None
    measured: dict[str, float] = field(default_factory=dict)
    # Peers' times on an H100, from an earlier run.
    recorded: dict[str, float] = field(default_factory=dict)
    # Corrects the records if none of their peers runs in this row.
    expected_drift: float | None = None
    # The recorded times, corrected, of the peers that were not measured.
    estimated: dict[str, float] = field(default_factory=dict)
    refused: dict[str, str] = field(default_factory=dict)
    # Relative L2 distance of each peer's results from Treadle's; the largest, if several.
    differences: dict[str, float] = field(default_factory=dict)
    error: str | None = None

    @property
    def peers(self) -> dict[str, float]:
        """The peers' figures, best first."""
        figures = {**self.estimated, **self.measured}
        return {
            name: figures[name]
            for name in sorted(figures, key=figures.__getitem__)
            if name != TREADLE
        }

    @property
    def best_peer(self) -> str | None:
        return next(iter(self.peers), None)

    @property
    def ratio(self) -> float | None:
        """The best peer's figure over Treadle's. Above 1, Treadle is ahead."""
        if self.best_peer is None or not self.measured.get(TREADLE):
            return None
        return self.peers[self.best_peer] / self.measured[TREADLE]

    @property
    def tflops(self) -> float | None:
        if self.flops is None or TREADLE not in self.measured:
            return None
        return self.flops / self.measured[TREADLE] * 1e-6

    @property
    def floor(self) -> float | None:
        """The microseconds of an empty kernel, and of the bytes at the ceiling."""
        if self.bytes is None or self.limits is None:
            return None
        return self.limits.empty_kernel + self.bytes / self.limits.ceiling * 1e-6

    @property
    def share_of_floor(self) -> float | None:
        if self.floor is None or TREADLE not in self.measured:
            return None
        return self.floor / self.measured[TREADLE]

    @property
    def share_of_ceiling(self) -> float | None:
        if self.bytes is None or self.limits is None or TREADLE not in self.measured:
            return None
        return self.bytes / self.measured[TREADLE] * 1e-6 / self.limits.ceiling


@dataclass(frozen=True)
class Row:
    """Work still to do. `fill` records its figures in the result, as far as it gets."""

    name: str
    fill: Callable[[Result], None]
    # Compiles Treadle's kernel ahead of `fill`. Safe to run beside other rows'.
    warm_up: Callable[[], object] | None = None


@dataclass(frozen=True)
class Summary:
    rows: int
    geometric_mean: float
    worst_ratio: float
    worst_row: str


def first_line(error: BaseException) -> str:
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__


def drifts(result: Result) -> list[float]:
    """Return measured over recorded time, for each peer that has both."""
    both = result.measured.keys() & result.recorded.keys()
    return [result.measured[name] / result.recorded[name] for name in both]


def estimate_absent_peers(results: Sequence[Result]) -> None:
    """Correct the records of peers that did not run by the drift of those that did.

    A row in which no recorded peer ran takes its expected drift, or that of all the rows together.
    """
    overall = [drift for result in results for drift in drifts(result)]
    for result in results:
        fallback = [result.expected_drift] if result.expected_drift else overall
        factor = geometric_mean(drifts(result) or fallback or [1])
        result.estimated = {
            name: time * factor
            for name, time in result.recorded.items()
            if name not in result.measured
        }


def summarise(results: Sequence[Result]) -> Summary | None:
    """Summarise the rows that have a ratio and no error."""
    ratios = [(x.ratio, x.name) for x in results if x.ratio and x.error is None]
    if not ratios:
        return None
    return Summary(len(ratios), geometric_mean(ratio for ratio, _ in ratios), *min(ratios))
