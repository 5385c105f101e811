"""An entry of the API index, and what it takes for a later one to keep its callers working."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field


@dataclass(frozen=True, order=True)
class Entry:
    name: str
    # For a function, its parameters in parentheses and then anything else.
    declaration: str
    summary: str = field(default="", compare=False)

    def __str__(self) -> str:
        return f"{self.name}\t{self.declaration}"


def closing(text: str, start: int) -> int:
    """Return the position just after the bracket that closes the one at `start`."""
    opener = text[start]
    closer, depth = ")]}>"["([{<".index(opener)], 0
    for position in range(start, len(text)):
        depth += (text[position] == opener) - (text[position] == closer)
        if depth == 0:
            return position + 1
    raise ValueError(f"nothing closes {text[start : start + 60]}")


def split_list(text: str) -> list[str]:
    """Split at the commas that are outside all brackets."""
    items, start, position = [], 0, 0
    while position < len(text):
        if text[position] == ",":
            items.append(text[start:position])
            start = position + 1
        position = closing(text, position) if text[position] in "([{<" else position + 1
    return [item.strip() for item in (*items, text[start:]) if item.strip()]


def _parameters(declaration: str) -> tuple[list[str], list[str], str]:
    """Return those that a position reaches, those that only a name does, and what follows them."""
    end = closing(declaration, 0)
    items = [item for item in split_list(declaration[1 : end - 1]) if item != "/"]
    star = next((i for i, item in enumerate(items) if item.startswith("*")), len(items))
    return items[:star], [item for item in items[star:] if item != "*"], declaration[end:]


def _keeps_parameter(old: str, new: str) -> bool:
    """It may gain a default, and in C++ a name. A constant reference is as good as a value."""
    old, new = (re.sub(r"^const (.*?)&", r"\1", text) for text in (old, new))
    (old_head, _, old_default), (new_head, _, new_default) = old.partition("="), new.partition("=")
    is_same = re.fullmatch(re.escape(old_head.strip()) + r"( \w+)?", new_head.strip())
    return is_same is not None and old_default in ("", new_default)


def _keeps(old: str, new: str) -> bool:
    if not (old.startswith("(") and new.startswith("(")):
        return old == new or (old == "callable" and new.startswith("("))
    (old_placed, old_named, old_rest), (placed, named, rest) = _parameters(old), _parameters(new)
    if rest != old_rest or len(placed) < len(old_placed):
        return False
    added = placed[len(old_placed) :] + named
    for parameter in old_named:
        kept = [other for other in added if _keeps_parameter(parameter, other)]
        if not kept:
            return False
        added.remove(kept[0])
    return all(map(_keeps_parameter, old_placed, placed)) and all(
        "=" in parameter or parameter.startswith("*") for parameter in added
    )


def broken(released: Iterable[Entry], current: Iterable[Entry]) -> list[Entry]:
    """Return the released entries that no current one stands in for."""
    declarations: dict[str, list[str]] = {}
    for entry in current:
        declarations.setdefault(entry.name, []).append(entry.declaration)
    return [
        entry
        for entry in released
        if not any(_keeps(entry.declaration, new) for new in declarations.get(entry.name, ()))
    ]
