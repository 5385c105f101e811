"""The formats of quantisation in float64, and graphs that hold quantised tensors."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F  # noqa: N812
from torch import Tensor

from harness import memory
from harness.fusion import Fusion, Value, name_of, rounded

E4M3, E5M2, E2M1, E8M0 = "float8_e4m3fn", "float8_e5m2", "float4_e2m1fn", "float8_e8m0fnu"
WHOLE = 2**63 - 1
RULES = ("nearest", "power_of_two", "ocp")


def _table(name: str) -> Tensor:
    """The value of each code."""
    if name == E2M1:
        sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)
        return torch.cat([sizes, -sizes])
    if name == "int4":
        return (torch.arange(16.0).double() + 8) % 16 - 8
    return torch.arange(256, dtype=torch.uint8).view(getattr(torch, name)).double()


def is_packed(name: str) -> bool:
    return name in (E2M1, "int4")


def decoded(stored: Tensor, name: str) -> Tensor:
    """4-bit codes come one to a byte."""
    return _table(name)[stored.long()] if is_packed(name) else stored.double()


def top_of(name: str) -> float:
    return _table(name).nan_to_num(0, 0, 0).max().item()


def nearest(x: Tensor, name: str) -> Tensor:
    """Saturates, and breaks ties towards the even code."""
    table = _table(name)
    sizes = table[table.isfinite() & ~table.signbit()]
    middles = (sizes[1:] + sizes[:-1]) / 2
    low, high = (torch.bucketize(x.abs().contiguous(), middles, right=r) for r in (False, True))
    return sizes[torch.where(low % 2 == 0, low, high)].copysign(x)


def hadamard(x: Tensor, signs: int) -> Tensor:
    pair = torch.tensor([[1.0, 1.0], [1.0, -1.0]], dtype=torch.float64)
    matrix = pair.kron(pair).kron(pair).kron(pair) / 4
    flips = torch.tensor([1 - 2 * (signs >> i & 1) for i in range(16)])
    return ((x.unflatten(-1, (x.shape[-1] // 16, 16)) * flips) @ matrix).flatten(-2)


def swizzle_order(rows: int, columns: int) -> Tensor:
    """Where each scale of a padded matrix lies."""
    row, column = torch.arange(rows)[:, None], torch.arange(columns)
    tile = row // 128 * (columns // 4) + column // 4
    return 512 * tile + row % 32 * 16 + row % 128 // 32 * 4 + column % 4


@dataclass(frozen=True)
class Format:
    values: str
    scales: str
    block: tuple[int, int]
    rule: str | None = None
    amax_floor: float = 0.0
    is_swizzled: bool = False
    has_global_scale: bool = False
    hadamard_signs: int | None = None

    def __str__(self) -> str:
        sides = "x".join("all" if side == WHOLE else str(side) for side in self.block)
        extras = [name for name, value in list(vars(self).items())[3:] if value]
        return "-".join([self.values, self.scales, sides, *extras])

    @property
    def is_tall(self) -> bool:
        return self.block[0] > self.block[1]

    def transposed(self) -> "Format":
        return replace(self, block=self.block[::-1])

    def scale_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        return (
            *shape[:-2],
            *(-(-n // side) for n, side in zip(shape[-2:], self.block, strict=True)),
        )

    def spread(self, scales: Tensor, shape: Sequence[int]) -> Tensor:
        rows, columns = (torch.arange(n) // s for n, s in zip(shape[-2:], self.block, strict=True))
        return scales[..., rows[:, None], columns]

    def rotated(self, x: Tensor) -> Tensor:
        if self.hadamard_signs is None:
            return x
        axis = -2 if self.is_tall else -1
        return hadamard(x.transpose(axis, -1), self.hadamard_signs).transpose(axis, -1)

    def amax(self, x: Tensor) -> Tensor:
        rows, columns = (max(min(n, s), 1) for n, s in zip(x.shape[-2:], self.block, strict=True))
        *batch, down, across = self.scale_shape(x.shape)
        padded = F.pad(x.abs(), (0, -x.shape[-1] % columns, 0, -x.shape[-2] % rows))
        blocks = padded.reshape(*batch, down, rows, across, columns)
        return blocks.amax((-3, -1)).clamp(min=torch.tensor(self.amax_floor).item())

    def scales_for(self, amax: Tensor, global_scale: Tensor | float = 1.0) -> Tensor:
        top = top_of(self.values)
        if self.scales == E4M3:
            return nearest(amax / (top * global_scale), E4M3)
        if self.rule == "ocp":
            exponent = amax.log2().floor() - math.floor(math.log2(top))
        elif self.rule == "power_of_two" or self.scales == E8M0:
            exponent = (amax / top).log2().ceil()
        else:
            return (amax / top).float().double()
        return exponent.clamp(min=-127).exp2() * ((amax > 0) | (self.scales == E8M0))


FP8_ROWS = Format(E4M3, "float32", (1, 128))
FP8_TILES = Format(E4M3, "float32", (128, 128))
MXFP8 = Format(E4M3, E8M0, (1, 32))
MXFP4 = Format(E2M1, E8M0, (1, 32))
NVFP4 = Format(E2M1, E4M3, (1, 16), has_global_scale=True)


def _order(rank: int, by_columns: bool) -> list[int]:
    return [*range(rank - 2), *((rank - 1, rank - 2) if by_columns else (rank - 2, rank - 1))]


def _padded(shape: Sequence[int], by_columns: bool) -> tuple[int, ...]:
    steps = (4, 128) if by_columns else (128, 4)
    return (*shape[:-2], *(n + -n % step for n, step in zip(shape[-2:], steps, strict=True)))


def _lines(x: Tensor, by_columns: bool) -> Tensor:
    return x.mT if by_columns else x


def drawn_codes(name: str, shape: Sequence[int]) -> Tensor:
    """Finite, and small enough for float16."""
    if is_packed(name):
        return torch.randint(16, tuple(shape), dtype=torch.uint8)
    dtype = getattr(torch, name)
    return rounded(torch.randn(tuple(shape)) * 8, dtype).to(dtype)


def drawn_scales(name: str, shape: Sequence[int]) -> Tensor:
    return (2 ** (torch.rand(tuple(shape)) * 5 - 4)).to(getattr(torch, name))


@dataclass
class Stored:
    """The outputs of a quantisation."""

    format: Format
    values: Tensor
    scales: Tensor
    global_scale: Tensor | None
    shape: tuple[int, ...]
    by_columns: bool

    def read_values(self) -> Tensor:
        values = self.values.cpu()
        if is_packed(self.format.values):
            lines = _lines(values, self.by_columns)
            values = _lines(torch.stack([lines & 15, lines >> 4], -1).flatten(-2), self.by_columns)
        return decoded(values, self.format.values)

    def read_scales(self) -> Tensor:
        """Also checks that any padding is zero."""
        scales, shape = self.scales.cpu(), self.format.scale_shape(self.shape)
        if not self.format.is_swizzled:
            return scales.double()
        bits = _lines(scales, self.format.is_tall).view(_BITS[scales.itemsize])
        bits = _lines(bits.flatten(-2)[..., swizzle_order(*bits.shape[-2:])], self.format.is_tall)
        assert not bits[..., shape[-2] :, :].any()
        assert not bits[..., shape[-1] :].any()
        return bits[..., : shape[-2], : shape[-1]].view(scales.dtype).double()

    def check(self, x: Tensor, given_scale: Tensor | float = 1.0) -> None:
        """Exact, but for near ties under a scale that is no power of two."""
        form, global_scale = self.format, given_scale
        x = form.rotated(x.double())
        if self.global_scale is not None:
            global_scale = self.global_scale.item()
            most = F.pad(x.abs().flatten(), (0, 1)).max()
            assert global_scale == ((most / (448 * top_of(form.values))).float().item() or 1)
        scales, amax = self.read_scales(), form.amax(x)
        slack = 2**-22 if form.has_global_scale else 0
        low, high = (form.scales_for(amax * (1 + e), global_scale) for e in (-slack, slack))
        assert ((scales == low) | (scales == high)).all()

        divisors = form.spread(scales * global_scale, x.shape)
        scaled = x / torch.where(divisors == 0, math.inf, divisors)
        slack = torch.where(divisors.frexp().mantissa == 0.5, 0.0, 2**-22).double()
        low, high = (nearest(scaled * (1 + e), form.values) for e in (-slack, slack))
        values = self.read_values()
        assert ((values == low) | (values == high)).all()
        assert torch.equal(values.signbit(), x.signbit())


_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


class QuantizedFusion(Fusion):
    def codes(
        self, codes: Tensor, name: str, *, by_columns: bool = False, **layout: object
    ) -> Value:
        order = _order(codes.dim(), by_columns)
        if not is_packed(name):
            return self.input(codes, order=order, **layout)
        lines = _lines(codes, by_columns)
        pairs = _lines(lines[..., 0::2] | lines[..., 1::2] << 4, by_columns)
        tensor = memory.placed(pairs, order=order, **layout)
        handle = self.graph.input(name, codes.shape, _doubled(tensor, by_columns), "")
        self._inputs.append((handle, tensor))
        return Value(handle, decoded(codes, name))

    def scales(self, scales: Tensor, form: Format, **layout: object) -> Value:
        if not form.is_swizzled:
            return self.input(scales, **layout)
        lines = _lines(scales, form.is_tall).view(_BITS[scales.itemsize])
        shape = _padded(lines.shape, False)
        tiled = torch.full(shape, -1).to(lines.dtype)
        places = swizzle_order(*shape[-2:])[: lines.shape[-2], : lines.shape[-1]]
        tiled.flatten(-2)[..., places] = lines
        stored = _lines(tiled.view(scales.dtype), form.is_tall)
        placed = self.input(stored, order=_order(scales.dim(), form.is_tall))
        return Value(placed.handle, scales.double())

    def dequantize(
        self,
        values: Value,
        scales: Value,
        form: Format,
        global_scale: Value | None = None,
        dtype: torch.dtype = torch.float32,
    ) -> Value:
        wanted = values.wanted * form.spread(scales.wanted, values.wanted.shape)
        handle = self.graph.dequantize(
            values.handle,
            scales.handle,
            form.block,
            form.is_swizzled,
            global_scale and global_scale.handle,
            name_of(dtype),
        )
        return Value(handle, wanted * (global_scale.wanted if global_scale else 1))

    def drawn(
        self,
        shape: Sequence[int],
        form: Format,
        dtype: torch.dtype = torch.float32,
        **layout: object,
    ) -> Value:
        """A random quantised input, dequantised."""
        values = self.codes(drawn_codes(form.values, shape), form.values, **layout)
        scales = self.scales(drawn_scales(form.scales, form.scale_shape(shape)), form)
        global_scale = None
        if form.has_global_scale:
            global_scale = self.input(torch.rand(*shape[:-2], 1, 1) + 0.3)
        return self.dequantize(values, scales, form, global_scale, dtype)

    def quantize(
        self,
        x: Value,
        form: Format,
        global_scale: Value | None = None,
        *,
        by_columns: bool = False,
        gaps: bool = False,
    ) -> Stored:
        """Makes outputs of the results."""
        handles = self.graph.quantize(
            x.handle,
            form.values,
            form.scales,
            form.block,
            form.is_swizzled,
            form.rule and RULES.index(form.rule),
            form.amax_floor,
            global_scale and global_scale.handle,
            form.has_global_scale and global_scale is None,
            form.hadamard_signs,
        )
        shape = tuple(x.wanted.shape)
        stored, dtype = list(shape), torch.uint8
        if is_packed(form.values):
            stored[-2 if by_columns else -1] //= 2
        else:
            dtype = getattr(torch, form.values)
        values = memory.poisoned(stored, dtype, order=_order(len(shape), by_columns), gaps=gaps)
        strides = _doubled(values, by_columns) if is_packed(form.values) else values.stride()
        scale_shape = form.scale_shape(shape)
        scales = memory.poisoned(
            _padded(scale_shape, form.is_tall) if form.is_swizzled else scale_shape,
            getattr(torch, form.scales),
            order=_order(len(shape), form.is_tall if form.is_swizzled else by_columns),
            gaps=gaps and not form.is_swizzled,
        )
        computed = handles[2] and memory.poisoned([], torch.float32)
        all_strides = (strides, scales.stride(), ())
        for handle, tensor, own in zip(
            handles, (values, scales, computed), all_strides, strict=True
        ):
            if handle is not None:
                self.graph.output(handle, own)
                self._outputs.append((Value(handle, tensor), tensor))
        return Stored(form, values, scales, computed, shape, by_columns)


def _doubled(pairs: Tensor, by_columns: bool) -> list[int]:
    strides = [2 * stride for stride in pairs.stride()]
    strides[-2 if by_columns else -1] = 1
    return strides
