"""Sorts a target's C++ sources into groups that can each be compiled as one file.

Joined sources share their unnamed namespaces. So a source joins a group only if it mentions none of
the private names that it would see there, and it means the same as when compiled alone. The
patterns rely on clang-format's layout. Each line of the output is a group: its name and its
paths, with tabs between them.
"""

import os
import re
import sys
from dataclasses import dataclass
from pathlib import Path

# Larger groups save little more, and would leave cores idle and make an edit slow to rebuild.
MOST_BYTES = 250_000
COMMENT_OR_TEXT = re.compile(
    r"""//.*|/\*[\s\S]*?\*/|R"(\w*)\([\s\S]*?\)\1"|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])'"""
)
NAMESPACE = re.compile(r"^namespace (?:([\w:]+) )?\{$|^(\})  // namespace", re.MULTILINE)
UNNAMED_NAMESPACE = re.compile(r"^namespace \{$(.*?)^\}  // namespace$", re.MULTILINE | re.DOTALL)
TYPE = re.compile(r"^(?:struct|class|enum class|enum) (?:alignas\(\w+\) )?(\w+)", re.MULTILINE)
VALUE_OR_ALIAS = re.compile(
    r"^(?!using enum|using namespace)[\w[][^(={\n]*? (\w+)(?:[([;{]| =)", re.MULTILINE
)
ENUMERATORS = re.compile(r"^enum (?!class)[^{]*\{([^}]*)\}", re.MULTILINE)
USING = re.compile(r"^using (?:enum|namespace) (?!\S*literals;).*", re.MULTILINE)
UNQUALIFIED_NAME = re.compile(r"(?<![.\w])(?<!->)(?<!std::)[A-Za-z_]\w*")


@dataclass(frozen=True)
class Source:
    path: Path
    size: int
    namespaces: frozenset[str]
    """Those that hold its code, as `::treadle::graph::`."""
    private_namespaces: frozenset[str]
    """Those that hold an unnamed namespace."""
    private: frozenset[str]
    mentioned: frozenset[str]
    usings: frozenset[str]
    """These bring names that the source does not show."""
    stays_alone: bool

    def disturbs(self, later: "Source") -> bool:
        if self.stays_alone or later.stays_alone:
            return True
        scopes = self.namespaces if self.usings else self.private_namespaces
        is_seen = any(x.startswith(y) for x in later.namespaces for y in scopes)
        return is_seen and bool(self.usings - later.usings or self.private & later.mentioned)


def namespaces_of(text: str) -> tuple[frozenset[str], frozenset[str]]:
    """Return the named namespaces that are opened, and those in which an unnamed one is."""
    stack, named, with_unnamed = ["::"], set(), set()
    for name, closes in NAMESPACE.findall(text):
        if closes:
            stack.pop()
        elif name:
            stack.append(f"{stack[-1]}{name}::")
            named.add(stack[-1])
        else:
            with_unnamed.add(stack[-1])
            stack.append(stack[-1])
    return frozenset(named | with_unnamed or {"::"}), frozenset(with_unnamed)


def read(path: Path) -> Source:
    text = path.read_text(encoding="utf-8")
    code = COMMENT_OR_TEXT.sub("", text)
    private = COMMENT_OR_TEXT.sub("", "".join(UNNAMED_NAMESPACE.findall(text)))
    enumerators = UNQUALIFIED_NAME.findall(" ".join(ENUMERATORS.findall(private)))
    leaves_macros = code.count("\n#define") > code.count("\n#undef") or code.startswith("#define")
    return Source(
        path,
        len(text),
        *namespaces_of(text),
        # GoogleTest's printers are overloads, each for a type of its own.
        frozenset(TYPE.findall(private) + VALUE_OR_ALIAS.findall(private) + enumerators)
        - {"PrintTo"},
        frozenset(UNQUALIFIED_NAME.findall(code)),
        frozenset(USING.findall(code)),
        # Vector code is tuned as the compiler inlines it alone.
        leaves_macros or "\nstatic " in code or path.stem.endswith("_baseline"),
    )


def groups_of(sources: list[Source]) -> dict[str, list[Source]]:
    """Each family numbers its own groups, so a new source renames none of the others'."""
    root = os.path.commonpath([source.path.parent for source in sources])

    def family(source: Source) -> str:
        """Sources of one folder instantiate the same templates, which is what joining saves.

        The CPU engines stay apart, since compile_joined.py may optimise the rest less.
        """
        path = source.path.relative_to(root)
        return "".join(path.parent.parts[:1]) + "_cpu" * ("cpu" in str(path))

    def order(source: Source) -> tuple[int, int, Path]:
        """Those that can disturb more come later."""
        return -min(x.count("::") for x in source.namespaces), len(source.usings), source.path

    families: dict[str, list[list[Source]]] = {}
    for source in sorted(sources, key=order):
        groups = families.setdefault(family(source), [])
        for group in groups:
            fits = sum(x.size for x in group) + source.size <= MOST_BYTES
            if fits and not any(x.disturbs(source) for x in group):
                group.append(source)
                break
        else:
            groups.append([source])
    return {
        f"{name}{number}": group
        for name, groups in families.items()
        for number, group in enumerate(groups, 1)
    }


if __name__ == "__main__":
    for name, group in groups_of([read(Path(path)) for path in sys.argv[1:]]).items():
        print(name, *(source.path for source in group), sep="\t")
