"""Results as a table, as JSON and as a chart."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from treadle.bench.results import TREADLE, Result, summarise

Suites = Mapping[str, Sequence[Result]]

RECORDED_NOTE = "* recorded on an H100, not measured; scaled by the drift of any peers that ran"


def _figure(value: float | None) -> str:
    if value is None:
        return "-"
    if value >= 100:
        return f"{value:.0f}"
    return f"{value:.2e}" if 0 < value < 0.01 else f"{value:.3g}"


def _cells(result: Result) -> list[str]:
    ratio = "-" if result.ratio is None else f"{result.ratio:.3f}"
    peers = [
        f"{name} {_figure(value)}{'*' if name in result.estimated else ''}"
        for name, value in result.peers.items()
    ]
    peers += [f"{name} refused" for name in result.refused]
    return [
        result.name,
        f"{_figure(result.measured.get(TREADLE))} {result.unit}".strip(),
        _figure(result.tflops),
        ratio + ("*" if result.best_peer in result.estimated else " "),
        ", ".join(peers),
    ]


def table(suite: str, results: Sequence[Result], *, with_summary: bool) -> str:
    rows = [[suite, "Treadle", "TFLOPS", "ratio ", "peers"], *map(_cells, results)]
    if all(result.flops is None for result in results):
        rows = [row[:2] + row[3:] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [
        "  ".join([name.ljust(widths[0]), *map(str.rjust, figures, widths[1:]), peers]).rstrip()
        for name, *figures, peers in rows
    ]
    lines.insert(1, "-" * max(map(len, lines)))
    if with_summary and (summary := summarise(results)):
        lines.append(
            f"geometric mean {summary.geometric_mean:.3f} over {summary.rows} of {len(results)} "
            f"rows; worst {summary.worst_ratio:.3f} ({summary.worst_row})"
        )
    if any(result.estimated for result in results):
        lines.append(RECORDED_NOTE)
    if alone := [x for x in results if x.tflops and not x.differences]:
        lines.append(f"rows with no peer to compare the output with: {len(alone)}")
    lines += [f"FAILED {x.name}: {x.error}" for x in results if x.error]
    return "\n".join(lines)


def _finite(value: Any) -> Any:
    """Replace NaN and infinity, which JSON lacks, with null."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value


def write_json(path: Path, setting: Mapping[str, object], suites: Suites) -> None:
    def describe(results: Sequence[Result]) -> dict[str, object]:
        summary = summarise(results)
        rows = [
            _finite(asdict(x) | {"best_peer": x.best_peer, "ratio": x.ratio, "tflops": x.tflops})
            for x in results
        ]
        return {"summary": asdict(summary) if summary else None, "rows": rows}

    document = {**setting, "suites": {name: describe(rows) for name, rows in suites.items()}}
    path.write_text(json.dumps(document, indent=2) + "\n")


def write_chart(path: Path, title: str, suites: Suites) -> None:
    from matplotlib.figure import Figure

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
    figure.savefig(path, dpi=130)
