"""Rewrites the index of the public API and the reference, unless a released entry would be lost."""

import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from api_cpp import cpp_entries
from api_entries import Entry, broken
from api_python import command_entries, python_entries
from api_reference import reference

ROOT = Path(__file__).resolve().parents[1]
INDEX = ROOT / "docs" / "api-index.tsv"
REFERENCE = ROOT / "docs" / "api.md"

Sections = dict[str, list[Entry]]


def _variables(root: Path) -> Iterator[Entry]:
    read = re.compile(r'(?:environment|getenv)\("((?:TREADLE_(?!TEST_)|CUDNN_)\w+)"\)')
    for path in (*(root / "src").rglob("*.cpp"), *(root / "adapters").rglob("*.cpp")):
        yield from (Entry(name, "variable") for name in read.findall(path.read_text()))


def _engines(root: Path) -> Iterator[Entry]:
    """Callers of cuDNN Frontend store an engine by its place in this list."""
    source = (root / "adapters" / "cudnn" / "plans.cpp").read_text()
    names = re.findall(r'"(\w*)"', source.partition("kEngineNames")[2].partition(";")[0])
    return (Entry(name, f"engine {number}") for number, name in enumerate(names) if name)


def _released() -> list[Entry]:
    lines = [line for line in INDEX.read_text().splitlines() if not line.startswith("#")]
    return [Entry(*line.split("\t")) for line in lines]


def current_sections() -> Sections:
    found: dict[str, Iterable[Entry]] = {
        "Python": python_entries(_released()),
        "C++": cpp_entries(ROOT),
        "Commands": command_entries(),
        "Environment variables": _variables(ROOT),
        "Engines": _engines(ROOT),
    }
    return {title: sorted(set(entries)) for title, entries in found.items()}


def files_of(sections: Sections) -> dict[Path, str]:
    lines = [line for title in sections for line in (f"# {title}\t", *map(str, sections[title]))]
    return {INDEX: "\n".join(lines) + "\n", REFERENCE: reference(sections)}


def lost(sections: Sections) -> list[str]:
    """Return the lines of the index whose callers would no longer work."""
    return [str(x) for x in broken(_released(), (x for part in sections.values() for x in part))]


def main() -> int:
    sys.path.insert(0, str(ROOT / "python"))
    sections = current_sections()
    if lines := lost(sections):
        print("These were released, and are gone or changed:", *lines, sep="\n  ", file=sys.stderr)
        return 1
    for path, text in files_of(sections).items():
        path.write_text(text)
    return 0


if __name__ == "__main__":
    sys.exit(main())
