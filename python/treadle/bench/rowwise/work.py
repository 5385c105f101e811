"""An append or a merge: its name, its bytes, its inputs, and how each contender does it."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import treadle
from treadle.bench.contest import Outputs

# A sequence holds fewer rows than this before the append.
_MOST_HELD = 256


@dataclass(frozen=True)
class AppendWork:
    """New rows for a paged cache with a shuffled table."""

    batch: int
    rows: int
    kv_heads: int = 8
    size: int = 128
    page_size: int = 16
    # Unless it is 0, K is rotated, and a Q with this many heads.
    q_heads: int = 0
    fp8: bool = False

    @property
    def name(self) -> str:
        heads = f"{self.q_heads}/{self.kv_heads}" if self.q_heads else self.kv_heads
        shape = f"B{self.batch} S{self.rows} H{heads} D{self.size} page{self.page_size}"
        return shape + " rotary" * bool(self.q_heads) + " fp8" * self.fp8

    @property
    def bytes(self) -> int:
        """Each new row read and written once. Sequences share the angles, which do not count."""
        column = 2 * self.kv_heads * (3 if self.fp8 else 4) + 4 * self.q_heads
        return self.batch * self.rows * self.size * column

    def inputs(self, device: str, seed: int) -> dict[str, Tensor]:
        drawn: dict[str, Any] = {"generator": torch.Generator(device).manual_seed(seed)}
        drawn["device"] = device
        pages = -(-(_MOST_HELD + self.rows) // self.page_size)
        pool = (self.batch * pages, self.page_size, self.kv_heads, self.size)
        cached = torch.float8_e4m3fn if self.fp8 else torch.bfloat16

        def normal(heads: int) -> Tensor:
            shape = (self.batch, self.rows, heads, self.size)
            return torch.randn(shape, dtype=torch.bfloat16, **drawn)

        inputs = {name: normal(self.kv_heads) for name in "kv"}
        inputs |= {f"{x}_cache": torch.zeros(pool, dtype=cached, device=device) for x in "kv"}
        inputs["kv_lengths"] = torch.randint(_MOST_HELD, (self.batch,), **drawn).int()
        inputs["page_table"] = torch.randperm(pool[0], **drawn).int().view(self.batch, pages)
        if self.q_heads:
            angles = torch.randn(pages * self.page_size, self.size // 2, **drawn)
            inputs |= {"q": normal(self.q_heads), "cos": angles.cos(), "sin": angles.sin()}
        return inputs

    @staticmethod
    def with_treadle(**inputs: Any) -> Outputs:
        results = treadle.append_kv(**inputs)
        caches = {"K": inputs["k_cache"], "V": inputs["v_cache"]}
        return caches | ({"Q": results[1]} if "q" in inputs else {})

    def with_pytorch(self, **inputs: Tensor) -> Outputs:
        lengths = inputs["kv_lengths"]
        places = lengths[:, None] + torch.arange(self.rows, device=lengths.device)
        pages, slots = (
            inputs["page_table"].gather(1, places // self.page_size),
            places % self.page_size,
        )
        new = {"K": inputs["k"], "V": inputs["v"]}
        if self.q_heads:
            cos, sin = (inputs[name][places][:, :, None] for name in ("cos", "sin"))
            for name in "KQ":
                x, y = inputs[name.lower()].chunk(2, -1)
                new[name] = torch.cat([x * cos - y * sin, x * sin + y * cos], -1)
        outputs = {"Q": new["Q"].bfloat16()} if self.q_heads else {}
        for name in "KV":
            cache = outputs[name] = inputs[f"{name.lower()}_cache"]
            cache[pages, slots] = new[name].to(cache.dtype)
        return outputs


@dataclass(frozen=True)
class MergeWork:
    """Partial results in bf16."""

    parts: int
    batch: int
    rows: int
    heads: int = 32
    size: int = 128

    @property
    def name(self) -> str:
        return f"{self.parts} parts B{self.batch} S{self.rows} H{self.heads} D{self.size}"

    @property
    def bytes(self) -> int:
        return (self.parts + 1) * self.batch * self.rows * self.heads * (2 * self.size + 4)

    def inputs(self, device: str, seed: int) -> dict[str, Tensor]:
        drawn: dict[str, Any] = {"generator": torch.Generator(device).manual_seed(seed)}
        drawn["device"] = device
        shape = (self.parts, self.batch, self.rows, self.heads, self.size)
        return {
            "outputs": torch.randn(shape, dtype=torch.bfloat16, **drawn),
            "lses": torch.randn(self.parts, self.batch, self.heads, self.rows, **drawn),
        }

    @staticmethod
    def with_treadle(outputs: Tensor, lses: Tensor) -> Outputs:
        out, lse = treadle.merge_attention(outputs.unbind(), lses.unbind())
        return {"the output": out, "the LSE": lse}

    @staticmethod
    def with_pytorch(outputs: Tensor, lses: Tensor) -> Outputs:
        out = (lses.softmax(0).mT[..., None] * outputs).sum(0)
        return {"the output": out.to(outputs.dtype), "the LSE": lses.logsumexp(0)}
