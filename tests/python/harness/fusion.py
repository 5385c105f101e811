"""Builds a pointwise graph, and beside it the values that it should give, in float64."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F  # noqa: N812
from torch import Tensor

from harness import device, emulator, memory
from treadle import _core

ENGINE = "cpu" if device.NAME == "cpu" else "cuda"
GPU = -1 if device.NAME == "cpu" else 0
FLOAT8 = (torch.float8_e4m3fn, torch.float8_e5m2)


def _relu(x, negative_slope=0.0, lower_clip=0.0, upper_clip=math.inf):
    below = lower_clip + negative_slope * (x - lower_clip) if negative_slope else lower_clip
    return torch.where(x <= lower_clip, below, x).clamp(max=upper_clip)


ACTIVATIONS: dict[str, Callable[..., Tensor]] = {
    "relu": _relu,
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "elu": F.elu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "softplus": lambda x, beta=1.0: F.softplus(x, beta, threshold=500),
    "swish": lambda x, beta=1.0: x * torch.sigmoid(beta * x),
}


def _backward(activation: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def gradient(incoming: Tensor, x: Tensor, **options: float) -> Tensor:
        incoming, x = (t.double().clone() for t in torch.broadcast_tensors(incoming, x))
        return torch.autograd.grad(activation(x.requires_grad_(), **options), x, incoming)[0]

    return gradient


def _divide(a: Tensor, b: Tensor) -> Tensor:
    whole = not (a.is_floating_point() or b.is_floating_point())
    return torch.div(a, b, rounding_mode="trunc" if whole else None)


_SAME_NAMES = "abs neg ceil floor exp log sqrt rsqrt reciprocal sin cos tan erf logical_not"
UNARY = {"identity": torch.clone} | {x: getattr(torch, x) for x in _SAME_NAMES.split()}
BACKWARD = {f"{name}_backward": _backward(function) for name, function in ACTIVATIONS.items()}
# PyTorch's own formula cancels, which shows in float64.
BACKWARD["gelu_tanh_backward"] = _backward(
    lambda x: x * F.logsigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)).exp()
)
BINARY = {
    "add": torch.add,
    "sub": torch.sub,
    "mul": torch.mul,
    "div": _divide,
    "add_square": lambda a, b: a + b * b,
    "max": torch.maximum,
    "min": torch.minimum,
    "mod": torch.fmod,
    "pow": torch.pow,
    "logical_and": torch.logical_and,
    "logical_or": torch.logical_or,
    "equal": torch.eq,
    "not_equal": torch.ne,
    "greater": torch.gt,
    "greater_equal": torch.ge,
    "less": torch.lt,
    "less_equal": torch.le,
}
OPERATIONS = UNARY | ACTIVATIONS | BACKWARD | BINARY
OPERATIONS["select"] = lambda a, b, mask: torch.where(mask != 0, a, b)

# Over the last axis.
REDUCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "sum": lambda x: x.sum(-1),
    "product": lambda x: x.prod(-1),
    "min": lambda x: F.pad(x, (0, 1), value=math.inf if x.is_floating_point() else 2**62).amin(-1),
    "max": lambda x: -REDUCTIONS["min"](-x),
    "abs_max": lambda x: F.pad(x.abs(), (0, 1)).amax(-1),
    "mean": lambda x: x.double().mean(-1),
    "norm1": lambda x: x.abs().sum(-1),
    "norm2": lambda x: x.double().square().sum(-1).sqrt(),
    "product_of_nonzeros": lambda x: torch.where(x == 0, 1, x).prod(-1),
}


def name_of(dtype: torch.dtype | None) -> str | None:
    return None if dtype is None else str(dtype).removeprefix("torch.")


def widened(values: Tensor) -> Tensor:
    return values.double() if values.is_floating_point() else values.long()


def rounded(values: Tensor, dtype: torch.dtype | None) -> Tensor:
    """Converts as Treadle documents: FP8 and integers saturate, and NaN is the integer 0."""
    if dtype is None:
        return widened(values)
    if dtype in FLOAT8:
        values = values.double().clamp(torch.finfo(dtype).min, torch.finfo(dtype).max)
    elif not dtype.is_floating_point and dtype not in (torch.bool, torch.int64):
        values = values.double().nan_to_num(0).clamp(torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    return widened(values.to(dtype))


@dataclass(frozen=True)
class Value:
    handle: _core.GraphTensor
    # In float64 or int64, on the CPU.
    wanted: Tensor


class Fusion:
    # The engine that runs unless another is named. Empty for the best.
    pinned = ""

    def __init__(self) -> None:
        self.graph = _core.Graph()
        self._inputs: list[tuple[_core.GraphTensor, Tensor]] = []
        self._outputs: list[tuple[Value, Tensor]] = []
        # Those that a plan may use.
        self._engines = {ENGINE}
        # How often `run` executes the plan, with nothing cleaned in between.
        self.launches = 1

    def allow_engine(self, name: str) -> None:
        self._engines.add(name)

    def input(self, values: Tensor, *, shift: int = 0, name: str = "", **layout: object) -> Value:
        """`shift` moves the tensor off its alignment by so many elements."""
        tensor = _shifted(memory.poisoned(values.shape, values.dtype, **layout), shift)
        return self.placed(tensor.copy_(values), name)

    def placed(self, tensor: Tensor, name: str = "") -> Value:
        handle = self.graph.input(name_of(tensor.dtype), tensor.shape, tensor.stride(), name)
        self._inputs.append((handle, tensor))
        return Value(handle, widened(tensor.cpu()))

    def constant(self, value: float, dtype: torch.dtype = torch.float32) -> Value:
        wanted = rounded(torch.tensor(value, dtype=torch.float64), dtype)
        return Value(self.graph.constant(value, name_of(dtype)), wanted)

    def host_scalar(self, value: Tensor) -> Value:
        self._inputs.append((self.graph.host_scalar(name_of(value.dtype)), value))
        return Value(self._inputs[-1][0], widened(value))

    def call(
        self, name: str, *arguments: Value, dtype: torch.dtype | None = None, **options: float
    ) -> Value:
        handle = self.graph.pointwise(name, [x.handle for x in arguments], name_of(dtype), options)
        wanted = OPERATIONS[name](*(x.wanted for x in arguments), **options)
        return Value(handle, rounded(wanted, dtype))

    def index(self, like: Value, axis: int, dtype: torch.dtype = torch.int32) -> Value:
        moved = like.wanted.movedim(axis, -1)
        wanted = torch.arange(moved.shape[-1]).expand(moved.shape).movedim(-1, axis)
        return Value(self.graph.index(like.handle, axis, name_of(dtype)), wanted)

    def reduce(
        self, name: str, x: Value, axes: Sequence[int], dtype: torch.dtype | None = None
    ) -> Value:
        shape = x.wanted.shape
        kept = [1 if axis in axes else size for axis, size in enumerate(shape)]
        moved = x.wanted.permute([*(a for a in range(len(shape)) if a not in axes), *axes])
        wanted = REDUCTIONS[name](moved.reshape(*kept, math.prod(shape[a] for a in axes)))
        handle = self.graph.reduce(name, x.handle, axes, name_of(dtype))
        return Value(handle, rounded(wanted, dtype))

    def matmul(
        self, a: Value, b: Value, dtype: torch.dtype | None = None, *, allow_tf32: bool = False
    ) -> Value:
        self._engines |= {device.ENGINE, "sm80", "narrow"}
        wanted = a.wanted.double() @ b.wanted.double()
        handle = self.graph.matmul(a.handle, b.handle, name_of(dtype), allow_tf32)
        return Value(handle, rounded(wanted, dtype))

    def reshape(self, x: Value, dims: Sequence[int]) -> Value:
        return Value(self.graph.reshape(x.handle, dims), x.wanted.reshape(dims))

    def transpose(self, x: Value, order: Sequence[int]) -> Value:
        return Value(self.graph.transpose(x.handle, order), x.wanted.permute(order))

    def slice(self, x: Value, *slices: slice) -> Value:
        wanted = x.wanted
        for axis, one in enumerate(slices):
            taken = torch.tensor(range(wanted.shape[axis])[one], dtype=torch.int64)
            wanted = wanted.index_select(axis, taken)
        return Value(self.graph.slice(x.handle, list(slices)), wanted)

    def concatenate(self, parts: Sequence[Value], axis: int) -> Value:
        handle = self.graph.concatenate([x.handle for x in parts], axis)
        return Value(handle, torch.cat([x.wanted for x in parts], axis))

    def dtype(self, x: Value) -> torch.dtype:
        return getattr(torch, self.graph.describe(x.handle)[0])

    def output(self, x: Value, *, shift: int = 0, **layout: object) -> Tensor:
        assert self.graph.describe(x.handle)[1] == list(x.wanted.shape)
        tensor = _shifted(memory.poisoned(x.wanted.shape, self.dtype(x), **layout), shift)
        self.graph.output(x.handle, tensor.stride())
        self._outputs.append((x, tensor))
        return tensor

    def run(self, engine: str = "", **knobs: int) -> _core.Plan:
        """Builds and runs with poison in the workspace and the outputs."""
        plan = self.graph.build(GPU, engine or self.pinned, knobs)
        assert set() < set(plan.engines()) <= self._engines
        workspace = memory.poisoned([plan.workspace_bytes()], torch.uint8)
        bound = self._inputs + [(x.handle, tensor) for x, tensor in self._outputs]
        for _, tensor in self._outputs:
            memory.storage_bytes(tensor).fill_(memory.POISON)
        with emulator.Registry() as registry:
            for tensor in [workspace, *(x for _, x in bound)] if device.NAME == "emulator" else []:
                registry.add(tensor.untyped_storage())
            addresses = [(handle, tensor.data_ptr()) for handle, tensor in bound]
            for _ in range(self.launches):
                plan.execute(addresses, workspace.data_ptr(), 0)
        assert all(map(memory.guards_are_intact, [workspace, *(x for _, x in self._outputs)]))
        return plan

    def check(self, engine: str = "", *, exact: bool = False, **knobs: int) -> _core.Plan:
        """Runs, and allows a float the last bit of its type, or 8 of them in float32 and 64."""
        plan = self.run(engine, **knobs)
        for number, (x, tensor) in enumerate(self._outputs):
            tolerance = 0.0
            if tensor.is_floating_point() and not exact:
                tolerance = torch.finfo(tensor.dtype).eps * (8 if tensor.itemsize > 2 else 1)
            torch.testing.assert_close(
                widened(tensor.cpu()),
                rounded(x.wanted, tensor.dtype),
                rtol=tolerance,
                atol=min(tolerance, 1e-6),
                equal_nan=True,
                msg=lambda text, number=number: f"output {number}: {text}\n{plan.explain()}",
            )
        return plan


def _shifted(tensor: Tensor, shift: int) -> Tensor:
    return tensor.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset() + shift)
