"""Results as a table and as JSON."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from itertools import compress
from pathlib import Path
from typing import Any

from treadle.bench.results import TREADLE, Limits, Result, summarise

Suites = Mapping[str, Sequence[Result]]

RECORDED_NOTE = "* recorded on an H100, not measured; scaled by the drift of any peers that ran"
_OPTIONAL_COLUMNS = ("TFLOPS", "of ceiling", "floor", "of floor")
_DERIVED = ("best_peer", "ratio", "tflops", "floor", "share_of_floor", "share_of_ceiling")


def _figure(value: float | None) -> str:
    if value is None:
        return "-"
    if value >= 100:
        return f"{value:.0f}"
    return f"{value:.2e}" if 0 < value < 0.01 else f"{value:.3g}"


def _share(value: float | None) -> str:
    return "-" if value is None else f"{value:.0%}"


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
        _share(result.share_of_ceiling),
        _figure(result.floor),
        _share(result.share_of_floor),
        ratio + ("*" if result.best_peer in result.estimated else " "),
        ", ".join(peers),
    ]


def table(suite: str, results: Sequence[Result], *, with_summary: bool) -> str:
    rows = [[suite, "Treadle", *_OPTIONAL_COLUMNS, "ratio ", "peers"], *map(_cells, results)]
    shown = [
        heading not in _OPTIONAL_COLUMNS or any(cell != "-" for cell in cells)
        for heading, *cells in zip(*rows, strict=True)
    ]
    rows = [list(compress(row, shown)) for row in rows]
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
        rows = [_finite(asdict(x) | {name: getattr(x, name) for name in _DERIVED}) for x in results]
        return {"summary": asdict(summary) if summary else None, "rows": rows}

    document = {**setting, "suites": {name: describe(rows) for name, rows in suites.items()}}
    path.write_text(json.dumps(document, indent=2) + "\n")


def read_json(path: Path) -> tuple[dict[str, object], Suites]:
    """Return the setting and the suites that `write_json` was given."""

    def restore(row: dict[str, Any]) -> Result:
        fields = {name: value for name, value in row.items() if name not in _DERIVED}
        fields["limits"] = row.get("limits") and Limits(**row["limits"])
        return Result(**fields)

    setting = json.loads(path.read_text())
    suites = setting.pop("suites")
    return setting, {name: list(map(restore, suite["rows"])) for name, suite in suites.items()}
