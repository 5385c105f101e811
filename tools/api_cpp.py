"""Lists what the installed C++ headers declare. It reads only as much C++ as they use."""

import os
import re
import subprocess
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from api_entries import Entry, closing, split_list

FOLDERS = ("include", "adapters/cudnn/include", "adapters/cudnn/stand_in")
# Callers of cuDNN Frontend use the getters of its `detail`. The last two are opaque.
INTERNAL = re.compile(
    r"treadle::cudnn::|::detail::(?!get_)|^<cudnn_frontend/|::score_mod(_bprop)?$"
    r"|::State$|^TreadleCudnnHandle"
)
NOISE = re.compile(r"\[\[\w+\]\] |\b(?:inline|explicit|constexpr) ")
NAMESPACE = re.compile(r"(inline )?namespace ([\w:]+)")
RECORD = re.compile(r"(class|struct) (\w+)(?: final)?(?: : (.*))?")
ENUM = re.compile(r"enum (class )?(\w+).*")
FUNCTION = re.compile(r"([^=(]*?)(operator\W+?|~?\w+)\((?!\)\()")
OWN_TYPE = re.compile(r"(?<=-> )(?:Self|auto)(?=&$)")
ACCESS = re.compile(r"(public|protected|private):")


@dataclass
class Scope:
    name: str
    is_record: bool = False
    is_public: bool = True
    bases: list[str] = field(default_factory=list)
    # Named without the scope.
    members: list[Entry] = field(default_factory=list)
    fields: int = 0

    def qualify(self, name: str) -> str:
        return f"{self.name}::{name}" if self.name else name

    def short_name(self) -> str:
        return self.name.rpartition("::")[2]

    def add(self, name: str, declaration: str) -> None:
        if self.is_public:
            self.members.append(Entry(name, declaration))


def _declarations(text: str) -> Iterator[tuple[str, str | None]]:
    """Yield the text of each, and that in its braces unless they are an initialiser."""
    start = position = 0
    while position < len(text):
        character = text[position]
        after = closing(text, position) if character in "({" else position + 1
        if character in ";:{":
            head = text[start:position].strip()
            if character == ";" or (character == ":" and ACCESS.fullmatch(head + ":")):
                yield text[start:after].strip(" ;"), None
                start = after
            elif character == "{" and ("=" not in head or FUNCTION.match(_bare(head))):
                yield head, text[position + 1 : after - 1]
                start = after
        position = after


def _bare(head: str) -> str:
    if head.startswith("template <"):
        head = head[closing(head, len("template ")) :]
    return NOISE.sub("", head.strip() + " ").strip()


def _add_function(scope: Scope, head: str, function: re.Match[str]) -> None:
    end = closing(head, function.end() - 1)
    if function[2].startswith("~") or head.endswith("= delete"):
        return
    parameters = ", ".join(split_list(head[function.end() : end - 1]))
    qualifier = " const" if head[end:].startswith(" const") else ""
    result = f" -> {function[1].strip()}" if function[1] else ""
    scope.add(function[2], f"({parameters}){qualifier}{result}")


def _add_variables(scope: Scope, head: str) -> None:
    """A field's position counts, since C++17 initialises an aggregate in order."""
    kind = ""
    for item in split_list(head):
        declarator, _, value = item.partition(" = ")
        own_kind, _, name = declarator.rpartition(" ")
        kind = own_kind or kind
        text = f"{kind} = {value}" if value else kind
        if scope.is_record and not kind.startswith("static "):
            text = f"field {scope.fields}: {text}"
            scope.fields += 1
        if not INTERNAL.search(kind):
            scope.add(name, text)


def _add_enum(scope: Scope, enum: re.Match[str], body: str) -> None:
    scope.add(enum[2], "enum")
    number = 0
    for item in split_list(body):
        name, _, value = item.partition(" = ")
        number = int(value) if value else number
        scope.add(f"{enum[2]}::{name}" if enum[1] else name, f"= {number}")
        number += 1


def _read(text: str, scope: Scope) -> Iterator[Scope]:
    """Fill the scope, and yield it and those within it."""
    for whole, body in _declarations(text):
        head = _bare(whole)
        if namespace := NAMESPACE.fullmatch(whole):
            name = scope.name if namespace[1] else scope.qualify(namespace[2])
            yield from _read(body or "", Scope(name))
        elif access := ACCESS.fullmatch(head):
            scope.is_public = access[1] == "public"
        elif record := RECORD.fullmatch(head):
            if body is not None and scope.is_public:
                bases = [re.sub(r"public |<.*", "", base) for base in split_list(record[3] or "")]
                public = [base for base in bases if not re.search("detail::|cudnn::", base)]
                scope.add(record[2], " : ".join(["class", *public]))
                inner = Scope(scope.qualify(record[2]), True, record[1] == "struct", bases)
                yield from _read(body, inner)
        elif enum := ENUM.fullmatch(head):
            _add_enum(scope, enum, body or "")
        elif alias := re.fullmatch(r"using (\w+) = (.*)", head):
            scope.add(alias[1], f"alias of {alias[2]}")
        elif not head or head.startswith(("using ", "friend ", "static_assert")):
            continue
        elif (function := FUNCTION.match(head)) and function[1].count("<") == function[1].count(
            ">"
        ):
            _add_function(scope, head, function)
        else:
            _add_variables(scope, head)
    yield scope


def _inherited(scope: Scope, scopes: list[Scope]) -> Iterator[Entry]:
    """Members of the bases in `detail` count as the class's own, wherever they are moved."""
    for base in scope.bases:
        for other in scopes:
            if other.name.endswith(f"::detail::{base.removeprefix('detail::')}"):
                yield from other.members
                yield from _inherited(other, scopes)


def _public(entries: Iterable[Entry]) -> set[Entry]:
    return {entry for entry in entries if not INTERNAL.search(entry.name)}


def declared_in(source: str) -> set[Entry]:
    macros = re.findall(r"^#define (?!TREADLE_)(\w+)", source, re.MULTILINE)
    source = re.sub(r"^#(include|pragma).*", "", source, flags=re.MULTILINE)
    source = re.sub(r"__has_include\(.*?\)", "1", source)
    command = [os.environ.get("CXX", "c++"), "-E", "-P", "-x", "c++", "-"]
    text = subprocess.run(command, input=source, capture_output=True, text=True, check=True).stdout
    text = re.sub(r"\( | \)", lambda match: match[0].strip(), " ".join(text.split()))

    scopes = list(_read(text, Scope("")))
    entries = {
        Entry(scope.qualify(member.name), OWN_TYPE.sub(scope.short_name(), member.declaration))
        for scope in scopes
        for member in (*scope.members, *_inherited(scope, scopes))
    }
    return _public(entries) | {Entry(macro, "macro") for macro in macros}


def cpp_entries(root: Path) -> set[Entry]:
    headers = [
        (root / folder, x) for folder in FOLDERS for x in sorted((root / folder).rglob("*.h"))
    ]
    entries = declared_in("\n".join(path.read_text() for _, path in headers))
    return entries | _public(Entry(f"<{x.relative_to(base)}>", "header") for base, x in headers)
