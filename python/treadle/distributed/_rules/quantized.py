"""Matrices with block scales, which are cut only between blocks."""

import math
from collections.abc import Sequence
from typing import Any

from treadle._quantized import Block, Quantized
from treadle.distributed._rules.notation import WHOLE, Pieces, Rule, Rules, leading
from treadle.torch._quantized import restored

# Swizzled scales lie in order only from one run of so many lines to the next.
_TILE_LINES = 128


def _scales(
    letters: str, shape: Sequence[int], block: Block, swizzled: bool, is_packed: bool
) -> tuple[str, Pieces]:
    """Return the letters of the scales of the values as they are stored, and their pieces."""
    is_tall = (block[0] or math.inf) > (block[1] or math.inf)
    own, pieces = "", []
    for axis, (letter, size, side) in enumerate(zip(letters[-2:], shape[-2:], block, strict=False)):
        own += "." if side is None else letter
        unit = math.lcm(side or 1, 2 if is_packed and axis == 1 else 1)
        if swizzled and side is not None:
            unit = side * _TILE_LINES if axis == is_tall else 0
        if unit != 1:
            pieces.append((letter, size // unit if unit and size % unit == 0 else 1))
    return letters[:-2] + (own[::-1] if swizzled and is_tall else own), pieces


def matrix(a: Any, name: str) -> Any:
    """Return the tensor or the `Quantized` for which several of an operator's arguments stand."""
    parts = ("", "_scales", "_global_scale", "_layout", "_dtype", "_scale_dtype")
    return restored([getattr(a, name + part, None) for part in parts])


def with_matrices(a: Any, rule: Rule, names: Sequence[str]) -> Rule:
    """Complete a rule whose letters for these inputs are those of the matrices they stand for."""
    inputs, pieces = dict(rule.inputs), list(rule.pieces)
    for name in names:
        x, letters = matrix(a, name), str(inputs[name]).rjust(2, ".")
        if not isinstance(x, Quantized):
            continue
        shape = x.shape[-2:]
        if x.transposed:
            letters, shape = letters[:-2] + letters[:-3:-1], shape[::-1]
        scales, own = _scales(letters, shape, x.block, x.swizzled, shape[1] != x.values.shape[-1])
        inputs |= {name: letters, f"{name}_scales": scales}
        inputs[f"{name}_global_scale"] = letters[:-2] + ".."
        pieces += own
    return Rule(inputs, rule.results, rule.kept, pieces)


def _quantize(a: Any) -> Rule:
    letters = leading(a.x.ndim - 2) + "mk"
    block = a.block[0] or None, a.block[1] or None
    scales, pieces = _scales(letters, a.x.shape, block, a.swizzled, a.dtype.startswith("float4"))
    # A scale needs the largest magnitude of all that it covers.
    computes_global = a.scale_dtype == "float8_e4m3fn" and a.global_scale is None
    kept = "".join(x for x in letters if computes_global or x not in scales)
    inputs = {"x": letters, "global_scale": letters[:-2] + ".."}
    return Rule(inputs, [letters, scales, *[WHOLE] * computes_global], kept, pieces)


def _dequantize(a: Any) -> Rule:
    letters = leading(a.x.ndim - 2) + "mk"
    return with_matrices(a, Rule({"x": letters}, [letters]), "x")


RULES: Rules = {"treadle::quantize": _quantize, "treadle::dequantize": _dequantize}
