"""A piece of attention work: its name, its FLOPs and its inputs."""

from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch

import treadle

# Keyword arguments of `treadle.attention`, q, k and v among them. Absent options are left out.
Inputs = dict[str, Any]


@dataclass(frozen=True)
class Work:
    """Self-attention on unit-normal data, stored BSHD."""

    batch: int
    length: int
    heads: int
    kv_heads: int
    size: int
    value_size: int | None = None
    causal: bool = False
    # With `causal`: the keys that a query sees, its own among them.
    window: int | None = None
    # The lengths of packed sequences, which add up to `length`.
    documents: tuple[int, ...] | None = None
    kv_lengths: tuple[int, ...] | None = None
    bias: bool = False
    softcap: float | None = None
    alibi: bool = False
    sinks: bool = False
    dtype: torch.dtype = torch.bfloat16

    @property
    def name(self) -> str:
        rows = f"B{self.batch} S{self.length}"
        if self.documents:
            rows = f"packed {len(self.documents)} documents T{self.length}"
        mask = f"window{self.window}" if self.window else "causal" if self.causal else "full"
        words = [rows, f"H{self.heads}/{self.kv_heads}", f"D{self.size}/{self.v_size}", mask]
        words += [
            x for x in ("kv_lengths", "bias", "softcap", "alibi", "sinks") if getattr(self, x)
        ]
        if self.dtype != torch.bfloat16:
            words.append(str(self.dtype).removeprefix("torch."))
        return " ".join(words)

    @property
    def v_size(self) -> int:
        return self.value_size or self.size

    @property
    def flops(self) -> int:
        """Both matrix products, over the visible pairs of a query and a key."""
        queries = self.documents or (self.length,) * self.batch
        pairs = sum(map(self._visible_pairs, queries, self.kv_lengths or queries))
        return 2 * pairs * self.heads * (self.size + self.v_size)

    def _visible_pairs(self, queries: int, keys: int) -> int:
        if not self.causal:
            return queries * keys
        return sum(min(max(keys - row, 0), self.window or keys) for row in range(queries))

    def inputs(self, device: str, seed: int) -> Inputs:
        generator = torch.Generator(device).manual_seed(seed)

        def normal(*shape: int) -> torch.Tensor:
            return torch.randn(shape, generator=generator, dtype=self.dtype, device=device)

        def integers(values: tuple[int, ...]) -> torch.Tensor:
            return torch.tensor(values, dtype=torch.int32, device=device)

        rows = (self.length,) if self.documents else (self.batch, self.length)
        inputs: Inputs = {
            "q": normal(*rows, self.heads, self.size),
            "k": normal(*rows, self.kv_heads, self.size),
            "v": normal(*rows, self.kv_heads, self.v_size),
            "causal": self.causal,
        }
        if self.window:
            inputs["window"] = (self.window - 1, 0)
        if self.documents:
            inputs["q_offsets"] = inputs["kv_offsets"] = integers((0, *accumulate(self.documents)))
        if self.kv_lengths:
            inputs["kv_lengths"] = integers(self.kv_lengths)
        if self.bias:
            inputs["bias"] = normal(1, self.heads, self.length, self.length)
        if self.softcap:
            inputs["softcap"] = self.softcap
        if self.alibi:
            inputs["alibi_slopes"] = torch.tensor(treadle.alibi_slopes(self.heads), device=device)
        if self.sinks:
            inputs["sinks"] = normal(self.heads).float()
        return inputs
