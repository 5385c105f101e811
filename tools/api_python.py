"""Lists the public names of the Python package and of its command, by importing it."""

import argparse
import enum
import importlib
import importlib.util
import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from api_entries import Entry

# Only `treadle bench` is public, and not the code behind it.
INTERNAL = re.compile(r"\._|^treadle\.bench\b")
# What these modules import cannot be installed on every Python that Treadle supports.
OPTIONAL = {"treadle.jax": "jax", "treadle.onnx": "onnxruntime"}


def _module_names(package: Path) -> list[str]:
    paths = (path.relative_to(package.parent).with_suffix("") for path in package.rglob("*.py"))
    names = (".".join(path.parts).removesuffix(".__init__") for path in paths)
    return sorted(name for name in names if not INTERNAL.search(name))


def _is_ours(value: Any) -> bool:
    return str(getattr(value, "__module__", "")).startswith("treadle")


def _public_names(module: ModuleType) -> Iterator[str]:
    own = vars(module)
    if "__all__" in own:
        yield from own["__all__"]
    else:
        defined = (x for x in own if getattr(own[x], "__module__", None) == module.__name__)
        yield from (name for name in defined if not name.startswith("_"))
    if "__version__" in own:
        yield "__version__"
    # What treadle.cudnn imports at its first use.
    if "_LATE_NAMES" in own:
        yield from ("sdpa_torch", *own["_NAMESPACES"])
        yield from (name for names in own["_LATE_NAMES"].values() for name in names)


def _signature(function: Any, skipped: int = 0) -> str:
    try:
        parameters = list(inspect.signature(function).parameters.values())[skipped:]
    except ValueError:
        return "callable"
    if parameters and parameters[0].kind is inspect.Parameter.VAR_POSITIONAL:
        return "callable"  # It names no argument yet.
    bare = inspect.Signature([x.replace(annotation=x.empty) for x in parameters])
    return re.sub(r" at 0x\w+", "", str(bare))


def _summary(value: Any) -> str:
    return str(value.__doc__ or "").partition("\n")[0]


def _class_entries(name: str, kind: type) -> Iterator[Entry]:
    if issubclass(kind, enum.Enum):
        yield Entry(name, "enum")
        yield from (Entry(f"{name}.{x.name}", f"= {x.value!r}") for x in kind)
        return
    if issubclass(kind, BaseException):
        yield Entry(name, "exception", _summary(kind))
        caught_as = [x for x in kind.__mro__[1:] if issubclass(x, Exception) and x is not Exception]
        yield from (Entry(name, f"is a {base.__name__}") for base in caught_as)
        return
    # The classes of treadle.cudnn's wrappers bind these arguments themselves.
    lists = {"": "_constructor", "execute": "_execute"}
    bound = {
        member: "(" + ", ".join(f"{x}=None" for x in getattr(kind, attribute).split()) + ")"
        for member, attribute in lists.items()
        if isinstance(getattr(kind, attribute, None), str)
    }
    yield Entry(name, (bound.get("") or _signature(kind)) + " class", _summary(kind))
    for member in {x for base in filter(_is_ours, kind.__mro__) for x in vars(base)}:
        if member.startswith("_"):
            continue
        value = getattr(kind, member)
        takes_self = inspect.isfunction(inspect.getattr_static(kind, member))
        text = _signature(value, takes_self) if callable(value) else "attribute"
        yield Entry(f"{name}.{member}", bound.get(member, text))


def python_entries(released: list[Entry]) -> Iterator[Entry]:
    """A module whose optional dependency is absent keeps its released entries."""
    package = Path(str(importlib.import_module("treadle").__file__)).parent
    for module_name in _module_names(package):
        if module_name in OPTIONAL and importlib.util.find_spec(OPTIONAL[module_name]) is None:
            yield from (x for x in released if f"{x.name}.".startswith(f"{module_name}."))
            continue
        module = importlib.import_module(module_name)
        yield Entry(module_name, "module")
        for short_name in _public_names(module):
            name, value = f"{module_name}.{short_name}", getattr(module, short_name)
            if isinstance(value, type):
                yield from _class_entries(name, value)
            elif callable(value):
                yield Entry(name, _signature(value), _summary(value))
            else:
                yield Entry(name, "module" if isinstance(value, ModuleType) else "attribute")


def _parser_entries(parser: argparse.ArgumentParser) -> Iterator[Entry]:
    yield Entry(parser.prog, "command")
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command in action.choices.values():
                yield from _parser_entries(command)
        elif not isinstance(action, argparse._HelpAction):
            kind = "flag" if action.nargs == 0 else "option"
            for name in action.option_strings:
                yield Entry(
                    f"{parser.prog} {name}", f"required {kind}" if action.required else kind
                )
                yield from (
                    Entry(f"{parser.prog} {name} {x}", "choice") for x in action.choices or ()
                )


def command_entries() -> Iterator[Entry]:
    yield from _parser_entries(importlib.import_module("treadle._cli")._parser(with_bench=True))
    for suite in importlib.import_module("treadle.bench")._SUITES:
        yield Entry(f"treadle bench {suite}", "choice")
    for gpu in importlib.import_module("treadle._warm").GPUS:
        yield Entry(f"treadle cache warm --gpu {gpu}", "choice")
