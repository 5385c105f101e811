"""The values that a score function is traced with. Each operation on them adds a step to a program.

python/bindings/score_program.cpp reads the program.
"""

import math
import numbers
import sys
from collections.abc import Callable
from typing import Any, NoReturn

from treadle._errors import InvalidArgumentError, UnsupportedError

_MOST_MULTIPLIED_POWER = 8


class Program:
    """The steps so far, of which no two are alike, and the arrays that they read."""

    def __init__(self, score_type: str) -> None:
        self.score_type = score_type
        self.steps: dict[str, int] = {}
        self.arrays: list[Any] = []
        # Holds each array, so that no other can take its id.
        self._reads: dict[tuple[int, str], tuple[Any, Symbol]] = {}

    def add(self, step: str, kind: type, axis: int | None = None) -> "Symbol":
        """Return the value of a step, which is a bool, an int or a float."""
        return Symbol(self, self.steps.setdefault(step, len(self.steps)), kind, axis)

    def call(self, name: str, kind: type, *values: Any, to: str = "-") -> "Symbol":
        """Apply the pointwise operation of that name."""
        arguments = " ".join([str(self.lift(value).number) for value in values])
        return self.add(f"call {name} {to} {arguments}", kind)

    def lift(self, value: Any) -> "Symbol":
        """Return a symbol for a number, or for an array that broadcasts to the scores."""
        if isinstance(value, Symbol):
            if value.program is not self:
                raise InvalidArgumentError("score_mod uses a value that it kept from another call")
            return value
        if isinstance(value, bool):
            return self.add(f"constant bool {value:d}", bool)
        if isinstance(value, (int, numbers.Integral)):
            value = int(value)
            if abs(value) > 2**53:
                raise UnsupportedError(f"score_mod uses the integer {value}; the limit is 2**53")
            return self.add(f"constant int{32 if abs(value) < 2**31 else 64} {value}", int)
        if isinstance(value, (float, numbers.Real)):
            return self.add(f"constant {self.score_type} {float(value)!r}", float)
        if isinstance(value, _PartlyIndexed):
            raise InvalidArgumentError(
                f"score_mod gives {len(value.index)} indices to a tensor of shape "
                f"{tuple(value.array.shape)}; it needs one for each dim"
            )
        if getattr(value, "ndim", None) == 0 and _is_plain_host_value(value):
            return self.lift(value.item())
        if not hasattr(value, "__dlpack__"):
            raise InvalidArgumentError(
                f"score_mod uses a {type(value).__name__} where a number or an array must be"
            )
        return self.read(value, ())

    def read(self, array: Any, index: tuple[Any, ...]) -> "Symbol":
        """Return the element at positions and integers, or with no index the broadcast array."""
        key = id(array), repr([f"axis {i.axis}" if isinstance(i, Symbol) else i for i in index])
        if key not in self._reads:
            fixed = tuple(slice(None) if isinstance(i, Symbol) else i for i in index)
            axes = "".join([str(i.axis) for i in index if isinstance(i, Symbol)])
            step = f"array {len(self.arrays)} {axes or '-'}"
            self.arrays.append(array if len(axes) == len(index) else array[fixed])
            self._reads[key] = array, self.add(step, _kind_named(str(array.dtype)))
        return self._reads[key][1]


class _PartlyIndexed:
    """What `table[b]` is within `table[b][q_idx]`."""

    def __init__(self, program: Program, array: Any, index: tuple[Any, ...] = ()) -> None:
        self.program, self.array, self.index = program, array, index

    def __getitem__(self, more: Any) -> Any:
        index = self.index + (more if isinstance(more, tuple) else (more,))
        for i in index:
            if not (i.axis is not None if isinstance(i, Symbol) else type(i) is int):
                raise UnsupportedError(
                    "score_mod indexes a tensor with a computed value or a slice, but only b, h, "
                    "q_idx, kv_idx and integers are served; build that tensor outside the function"
                )
        if len(index) > self.array.ndim:
            raise InvalidArgumentError(
                f"score_mod gives {len(index)} indices to a tensor of {self.array.ndim} dims"
            )
        if len(index) < self.array.ndim:
            return _PartlyIndexed(self.program, self.array, index)
        return self.program.read(self.array, index)


class Symbol:
    """A value of one score. It takes PyTorch's and NumPy's functions, and Python's operators."""

    __slots__ = ("axis", "kind", "number", "program")

    def __init__(self, program: Program, number: int, kind: type, axis: int | None) -> None:
        self.program, self.number, self.kind, self.axis = program, number, kind, axis

    @property
    def dtype(self) -> Any:
        """The PyTorch type of such values, or its name without PyTorch."""
        name = {bool: "bool", int: "int32", float: self.program.score_type}[self.kind]
        return getattr(sys.modules.get("torch"), name, name)

    def where(self, condition: Any, other: Any) -> "Symbol":
        """Return this value where the condition holds, and the other elsewhere."""
        return _where(self.program, condition, self, other)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return lambda *values, **options: _apply(name, (self, *values), options)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, values: Any = (), options: Any = None
    ) -> Any:
        return _apply(function.__name__, values, options or {})

    def __array_function__(self, function: Any, types: Any, values: Any, options: Any) -> Any:
        return _apply(function.__name__, values, options)

    def __array_ufunc__(self, function: Any, method: str, *values: Any, **options: Any) -> Any:
        return _apply(function.__name__ if method == "__call__" else method, values, options)

    def __bool__(self) -> NoReturn:
        raise InvalidArgumentError(
            "score_mod branches on a value that differs from score to score; write torch.where or "
            "numpy.where for `if`, and & | ~ for `and`, `or` and `not`"
        )

    def __float__(self) -> NoReturn:
        raise InvalidArgumentError(
            "score_mod takes a traced value for a Python number; use torch's or numpy's functions, "
            "not those of math"
        )

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        raise UnsupportedError(
            "score_mod indexes something other than a PyTorch tensor; use the array whole, shaped "
            "so that it broadcasts to (B, Hq, Sq, Skv)"
        )

    __index__ = __array__


def _is_plain_host_value(array: Any) -> bool:
    if type(array) is getattr(sys.modules.get("torch"), "Tensor", None):
        return bool(array.is_cpu and not array.requires_grad)
    return type(array).__module__ == "numpy"


def _kind_named(type_name: str) -> type:
    return bool if "bool" in type_name else float if "float" in type_name else int


def _kind(p: Program, *values: Any, least: type = int) -> type:
    kinds = [p.lift(value).kind for value in values]
    return float if float in kinds else int if int in kinds else least


def _arithmetic(name: str) -> Callable[..., Symbol]:
    return lambda p, *values: p.call(name, _kind(p, *values), *values)


def _giving(kind: type, name: str) -> Callable[..., Symbol]:
    def operation(p: Program, *values: Any) -> Symbol:
        return p.call(name, kind, *values, to=p.score_type if kind is float else "-")

    return operation


def _bitwise(name: str) -> Callable[..., Symbol]:
    def operation(p: Program, *values: Any) -> Symbol:
        if _kind(p, *values, least=bool) is not bool:
            raise UnsupportedError("score_mod applies & | ^ or ~ to numbers; only bool is served")
        return p.call(name, bool, *values)

    return operation


def _where(p: Program, condition: Any, a: Any, b: Any) -> Symbol:
    return p.call("select", _kind(p, a, b, least=bool), a, b, condition)


def _remainder(p: Program, a: Any, b: Any) -> Any:
    """Give it the sign of b."""
    rest: Any = p.call("mod", _kind(p, a, b), a, b)
    if isinstance(b, (int, float)):
        return _where(p, rest < 0 if b > 0 else rest > 0, rest + b, rest)
    divisor: Any = p.lift(b)
    return _where(p, (rest != 0) & ((rest < 0) != (divisor < 0)), rest + divisor, rest)


def _floor_divide(p: Program, a: Any, b: Any) -> Symbol:
    if _kind(p, a, b) is float:
        return p.call("floor", float, p.call("div", float, a, b))
    return p.call("div", int, p.call("sub", int, a, _remainder(p, a, b)), b)


def _power(p: Program, base: Any, exponent: Any) -> Any:
    if type(exponent) is int and 1 <= exponent <= _MOST_MULTIPLIED_POWER:
        return math.prod([base] * (exponent - 1), start=base)
    if isinstance(base, (int, float)) and base > 0:
        return _OPERATIONS["exp"](p, exponent * math.log(base))
    return p.call("pow", float, base, exponent, to=p.score_type)


def _clamp(p: Program, value: Any, min: Any = None, max: Any = None) -> Any:
    for name, limit in (("max", min), ("min", max)):
        if limit is not None:
            value = _arithmetic(name)(p, value, limit)
    return value


def _convert(p: Program, value: Any, dtype: Any) -> Symbol:
    name = getattr(dtype, "__name__", str(dtype)).removeprefix("torch.")
    name = {"float": p.score_type, "int": "int64"}.get(name, name)
    return p.call("identity", _kind_named(name), value, to=name)


_OPERATIONS: dict[str, Callable[..., Any]] = {
    **{name: _arithmetic(name) for name in ("add", "sub", "mul", "neg", "abs", "floor", "ceil")},
    **{name: _giving(float, name) for name in ("div", "exp", "log", "sqrt", "rsqrt", "reciprocal")},
    **{name: _giving(float, name) for name in ("sin", "cos", "tan", "erf", "tanh", "sigmoid")},
    **{name: _giving(float, name) for name in ("softplus", "gelu")},
    **{
        name: _giving(bool, name)
        for name in ["equal", "not_equal", "less", "less_equal", "greater", "greater_equal"]
    },
    **{name: _giving(bool, name) for name in ("logical_and", "logical_or", "logical_not")},
    "and": _bitwise("logical_and"),
    "or": _bitwise("logical_or"),
    "xor": _bitwise("not_equal"),
    "invert": _bitwise("logical_not"),
    "relu": lambda p, x, inplace=False: _arithmetic("relu")(p, x),
    "silu": lambda p, x, inplace=False: _giving(float, "swish")(p, x),
    "maximum": _arithmetic("max"),
    "minimum": _arithmetic("min"),
    "fmod": _arithmetic("mod"),
    "remainder": _remainder,
    "floordiv": _floor_divide,
    "pow": _power,
    "square": lambda p, x: x * x,
    "exp2": lambda p, x: _power(p, 2, x),
    "log2": lambda p, x: x.log() * (1 / math.log(2)),
    "clamp": _clamp,
    "where": _where,
    "masked_fill": lambda p, x, mask, value: _where(p, mask, value, x),
    "to": _convert,
    "float": lambda p, x: _convert(p, x, "float32"),
    "int": lambda p, x: _convert(p, x, "int32"),
    "long": lambda p, x: _convert(p, x, "int64"),
    "getitem": lambda p, array, index: _PartlyIndexed(p, array)[index],
}
_SYNONYMS = {
    "subtract": "sub", "multiply": "mul", "negative": "neg", "absolute": "abs", "divide": "div",
    "truediv": "div", "true_divide": "div", "floor_divide": "floordiv", "mod": "remainder",
    "power": "pow", "clip": "clamp", "astype": "to", "eq": "equal", "ne": "not_equal",
    "lt": "less", "le": "less_equal", "gt": "greater", "ge": "greater_equal",
    "bitwise_and": "and", "bitwise_or": "or", "bitwise_xor": "xor", "bitwise_not": "invert",
}  # fmt: skip


def _apply(name: str, values: Any, options: dict[str, Any]) -> Any:
    name = name.removeprefix("__").removesuffix("__")
    operation = _OPERATIONS.get(_SYNONYMS.get(name, name))
    if operation is None:
        served = ", ".join(sorted(_OPERATIONS))
        raise UnsupportedError(f"score_mod calls {name}, which is not served; these are: {served}")
    nested = values[1] if name == "getitem" and isinstance(values[1], tuple) else ()
    program = next(
        v.program for v in (*values, *nested, *options.values()) if isinstance(v, Symbol)
    )
    try:
        return operation(program, *values, **options)
    except TypeError as error:
        raise UnsupportedError(
            f"score_mod calls {name} with arguments that are not served"
        ) from error


def _add_operator(name: str, reflected: bool) -> None:
    operation = _OPERATIONS[_SYNONYMS.get(name, name)]
    setattr(Symbol, f"__{name}__", lambda self, *other: operation(self.program, self, *other))
    if reflected:
        setattr(Symbol, f"__r{name}__", lambda self, other: operation(self.program, other, self))


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor"):
    _add_operator(_name, reflected=True)
for _name in ("neg", "abs", "invert", "eq", "ne", "lt", "le", "gt", "ge"):
    _add_operator(_name, reflected=False)
