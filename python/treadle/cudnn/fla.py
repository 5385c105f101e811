"""Puts Treadle's functions in the place of those of an installed flash-linear-attention (FLA)."""

import functools
import importlib
import sys
from collections.abc import Callable, Iterable
from typing import Any

import treadle.fla
from treadle._errors import InvalidArgumentError, UnsupportedError

__all__ = ["accelerate_fla", "is_accelerated", "last_path", "restore_fla"]

Function = Callable[..., Any]

# FLA's module and function, which `treadle.fla` has under the same name.
_TARGETS = {
    "gated_delta_rule": ("fla.ops.gated_delta_rule", "chunk_gated_delta_rule"),
    "kda": ("fla.ops.kda", "chunk_kda"),
    "short_conv": ("fla.modules.conv.triton.ops", "causal_conv1d_update"),
}
_USUAL = ("gated_delta_rule", "kda")
_ALIASES = {"gdn": "gated_delta_rule", "mlp": "gated_mlp", "shortconv": "short_conv"}

# By target: FLA's function, and the one in its place.
_patches: dict[str, tuple[Function, Function]] = {}
_last_path: str | None = None


def _targets(given: str | Iterable[str]) -> list[str]:
    names = [_ALIASES.get(x, x) for x in ([given] if isinstance(given, str) else given)]
    if not names or not set(names) <= {*_TARGETS, "gated_mlp"}:
        raise InvalidArgumentError(f"targets is {given!r}, but must be some of {list(_TARGETS)}")
    return list(dict.fromkeys(names))


def _replacement(ours: Function, theirs: Function) -> Function:
    @functools.wraps(theirs)
    def call(*arguments: Any, **keywords: Any) -> Any:
        global _last_path
        try:
            results = ours(*arguments, **keywords)
        except UnsupportedError as error:
            _last_path = f"fallback:{error}"
            return theirs(*arguments, **keywords)
        _last_path = "native"
        return results

    return call


def _rebind(target: str, old: Function, new: Function) -> None:
    """Reach the modules that have imported the function by name too."""
    name = _TARGETS[target][1]
    for module in list(sys.modules.values()):
        # `getattr` would wake lazy modules.
        if getattr(module, "__dict__", {}).get(name) is old:
            setattr(module, name, new)


def accelerate_fla(verbose: bool = True, *, targets: str | Iterable[str] | None = None) -> None:
    """Patch FLA for the whole process. A call that Treadle does not serve still goes to FLA.

    `targets` are "gated_delta_rule" and "kda", which are the default, and "short_conv".
    """
    names = [x for x in _targets(_USUAL if targets is None else targets) if x not in _patches]
    if "gated_mlp" in names:
        raise ImportError("the target gated_mlp is not served; call treadle.gated_mlp in the model")
    if sys.modules.get("fla") is treadle.fla:
        raise ImportError("there is no FLA to patch: treadle.fla.install() has taken its name")
    # All are found before any is patched.
    found = [getattr(importlib.import_module(_TARGETS[x][0]), _TARGETS[x][1]) for x in names]
    for name, theirs in zip(names, found, strict=True):
        _patches[name] = theirs, _replacement(getattr(treadle.fla, _TARGETS[name][1]), theirs)
        _rebind(name, *_patches[name])
    if verbose and names:
        print(f"[cudnn.fla] Treadle serves FLA's {', '.join(names)}")


def restore_fla(*, targets: str | Iterable[str] | None = None) -> None:
    """Undo `accelerate_fla`, by default for every target."""
    for name in list(_patches) if targets is None else _targets(targets):
        if name in _patches:
            _rebind(name, *reversed(_patches.pop(name)))


def is_accelerated(target: str | None = None) -> bool:
    """Tell whether this target is patched, or by default any."""
    return bool(_patches) if target is None else _targets(target)[0] in _patches


def last_path() -> str | None:
    """Return "native" or "fallback:<reason>" for the latest patched call, or None before any."""
    return _last_path
