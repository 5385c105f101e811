"""A piece of attention work: its name, its FLOPs and its inputs."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch

import treadle

# Keyword arguments of `treadle.attention`, q, k and v among them. Absent options are left out.
# A training step has `grad_out` too.
Inputs = dict[str, Any]


@dataclass(frozen=True)
class Work:
    """Attention on unit-normal data."""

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
    # Rows of K and V, if not `length`. It goes with no mask, bias or packing.
    keys: int | None = None
    bias: bool = False
    softcap: float | None = None
    alibi: bool = False
    sinks: bool = False
    dropout: float = 0
    dtype: torch.dtype = torch.bfloat16
    # The order in memory. The dims are always BSHD.
    bhsd: bool = False
    # A training step: the forward pass, then the gradients of Q, K and V.
    backward: bool = False

    @property
    def name(self) -> str:
        rows = f"B{self.batch} S{self.length}" + (f" on {self.keys}" if self.keys else "")
        if self.documents:
            rows = f"packed {len(self.documents)} documents T{self.length}"
        mask = f"window{self.window}" if self.window else "causal" if self.causal else "full"
        words = [rows, f"H{self.heads}/{self.kv_heads}", f"D{self.size}/{self.v_size}", mask]
        options = ("kv_lengths", "bias", "softcap", "alibi", "sinks", "dropout", "bhsd")
        words += [name for name in options if getattr(self, name)]
        if self.dtype != torch.bfloat16:
            words.append(str(self.dtype).removeprefix("torch."))
        return " ".join([*words, "fwd+bwd"] if self.backward else words)

    @property
    def v_size(self) -> int:
        return self.value_size or self.size

    @property
    def flops(self) -> int:
        """Two matrix products forward and five backward, over the visible queries and keys."""
        queries = self.documents or (self.length,) * self.batch
        keys = self.kv_lengths or ((self.keys,) * self.batch if self.keys else queries)
        pairs = sum(map(self._visible_pairs, queries, keys))
        return (7 if self.backward else 2) * pairs * self.heads * (self.size + self.v_size)

    def _visible_pairs(self, queries: int, keys: int) -> int:
        if not self.causal:
            return queries * keys
        return sum(min(max(keys - row, 0), self.window or keys) for row in range(queries))

    def inputs(self, device: str, seed: int) -> Inputs:
        generator = torch.Generator(device).manual_seed(seed)

        def normal(*shape: int) -> torch.Tensor:
            return torch.randn(shape, generator=generator, dtype=self.dtype, device=device)

        def tokens(heads: int, size: int, length: int = self.length) -> torch.Tensor:
            batch = () if self.documents else (self.batch,)
            if self.bhsd:
                return normal(*batch, heads, length, size).transpose(-2, -3)
            return normal(*batch, length, heads, size)

        def integers(values: tuple[int, ...]) -> torch.Tensor:
            return torch.tensor(values, dtype=torch.int32, device=device)

        inputs: Inputs = {
            "q": tokens(self.heads, self.size),
            "k": tokens(self.kv_heads, self.size, self.keys or self.length),
            "v": tokens(self.kv_heads, self.v_size, self.keys or self.length),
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
        if self.dropout:
            inputs["dropout"] = self.dropout
        if self.backward:
            inputs["grad_out"] = tokens(self.heads, self.v_size)
        return inputs

    def warm_up(
        self, *, deterministic: bool = False, change: Callable[[Inputs], Inputs] = dict
    ) -> None:
        """Compile Treadle's GPU kernels. Autograd would make all threads compile in turn."""
        inputs = change(self.inputs("cuda", seed=0))
        if self.dropout:
            inputs["rng_state"] = torch.zeros(2, dtype=torch.int64, device="cuda")
        if (grad_out := inputs.pop("grad_out", None)) is None:
            treadle.attention(**inputs)
            return
        out, lse = treadle.attention(**inputs, return_lse=True)
        results = {"out": out, "lse": lse, "grad_out": grad_out}
        treadle.attention_backward(**inputs, **results, deterministic=deterministic)
