"""Results as a chart. Only a run that draws one imports this, and with it Matplotlib."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from treadle.bench.report import RECORDED_NOTE, Suites
from treadle.bench.results import TREADLE, Result

_LABELS = {TREADLE: "Treadle", "cudnn": "cuDNN"}


def _ratios(title: str, suites: Suites) -> Any:
    rows = [(suite, x) for suite, results in suites.items() for x in results]
    bars = [(suite, x, x.ratio) for suite, x in rows if x.ratio and x.error is None]
    figure = Figure(figsize=(10, 1.6 + 0.28 * len(bars)), layout="constrained")
    axes = figure.subplots()
    for position, (_, result, ratio) in enumerate(bars):
        recorded = result.best_peer in result.estimated
        colour = "#2a7ab0" if ratio >= 1 else "#d9822b"
        bar = axes.barh(position, ratio, color=colour, hatch="//" * recorded, edgecolor="white")
        axes.bar_label(bar, [f"{ratio:.2f} {result.best_peer}{'*' * recorded}"], padding=3)
    axes.set_yticks(range(len(bars)), [f"{suite}: {x.name}" for suite, x, _ in bars])
    axes.invert_yaxis()
    axes.axvline(1, color="black", linewidth=0.8)
    axes.margins(x=0.2, y=0.02)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set(title=title, xlabel="best peer over Treadle (above 1, Treadle is ahead)")
    if any(x.best_peer in x.estimated for _, x, _ in bars):
        figure.supxlabel(RECORDED_NOTE, fontsize="small")
    return figure


def _curves(title: str, results: Sequence[Result]) -> Any:
    figure = Figure(figsize=(7.5, 4.2), layout="constrained")
    axes = figure.subplots()
    for name in dict.fromkeys(name for x in results for name in x.measured):
        points = [(x.length, x.measured[name]) for x in results if name in x.measured]
        axes.plot(*zip(*points, strict=True), marker=".", label=_LABELS.get(name, name))
    floors = [x.floor for x in results]
    axes.plot([x.length for x in results], floors, "--", color="grey", label="floor")
    axes.set_xscale("log", base=2)
    axes.set_yscale("log")
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter("{x:g}")
    axes.minorticks_off()
    axes.grid(color="#e5e5e5")
    axes.spines[["top", "right"]].set_visible(False)
    axes.set(title=title, xlabel="tokens in the cache", ylabel="microseconds")
    axes.legend(frameon=False)
    return figure


def write(path: Path, title: str, suites: Suites) -> None:
    """Draw time against length if every row has a length, and otherwise the ratios."""
    results = [x for rows in suites.values() for x in rows if x.error is None]
    curves = results and all(x.length for x in results)
    # Text as text and fixed names make an SVG small, and the same each time.
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "treadle"}):
        figure = _curves(title, results) if curves else _ratios(title, suites)
        figure.savefig(path, dpi=130, metadata={"Date": None} if path.suffix == ".svg" else None)
