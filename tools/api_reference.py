"""Writes the manual's reference from the entries of the API index."""

import textwrap
from collections.abc import Iterable, Iterator

from api_entries import Entry

INTRODUCTION = """\
# API reference

<!-- `make api` writes this page. -->

Everything here stays in later releases. [The index](api-index.tsv) has every argument, default,
field and enumerator, and [a test](contributing.md#the-public-api) holds each release to it. Any
name that it lacks is internal, as are knobs.
"""


def _members(entries: list[Entry], scope: str, separator: str) -> list[str]:
    prefix = scope + separator
    inside = (x.name for x in entries if x.name.startswith(prefix) and x.declaration != "module")
    names = {name.removeprefix(prefix) for name in inside}
    return sorted(name for name in names if separator not in name)


def _listed(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def _table(heading: str, rows: Iterable[tuple[str, str]]) -> Iterator[str]:
    yield from ("", heading, "|---|---|")
    for left, right in rows:
        if right:
            yield "| " + " | ".join(cell.replace("|", r"\|") for cell in (left, right)) + " |"


def _python(entries: list[Entry]) -> Iterator[str]:
    yield "## Python"
    main = [x for x in entries if x.name.count(".") == 1 and x.summary]
    rows = [
        (f"`{x.name.removeprefix('treadle.')}{x.declaration}`", x.summary)
        if x.declaration.endswith(")")
        else (f"`{x.name.removeprefix('treadle.')}`", x.summary)
        for x in main
    ]
    yield from _table("| In `treadle` | Purpose |", rows)
    modules = [x.name for x in entries if x.declaration == "module" and x.name != "treadle"]
    yield from _table(
        "| Module | Names |", ((f"`{x}`", _listed(_members(entries, x, "."))) for x in modules)
    )


def _cpp(entries: list[Entry]) -> Iterator[str]:
    yield from ("", "## C++", "", "[The C++ API](cpp.md) and the headers' comments explain these.")
    scopes = (
        "treadle",
        "treadle::Graph",
        "treadle::Plan",
        "cudnn_frontend",
        "cudnn_frontend::graph",
    )
    yield from _table(
        "| Scope | Names |", ((f"`{x}`", _listed(_members(entries, x, "::"))) for x in scopes)
    )


def _commands(entries: list[Entry]) -> Iterator[str]:
    yield from ("", "## Commands")
    options = [x for x in entries if x.declaration != "choice" and " --" in x.name]
    rows = [
        (f"`{x.name}`", _listed(_members(options, x.name, " ")) or "None")
        for x in entries
        if x.declaration == "command"
    ]
    yield from _table("| [Command](cli.md) | Options |", rows)


def reference(sections: dict[str, list[Entry]]) -> str:
    lines = [INTRODUCTION, *_python(sections["Python"]), *_cpp(sections["C++"])]
    lines += _commands(sections["Commands"])
    for title in ("Environment variables", "Engines"):
        names = _listed(entry.name for entry in sections[title])
        lines += ["", f"## {title}", "", textwrap.fill(names, 100)]
    return "\n".join(lines) + "\n"
