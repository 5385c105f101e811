"""Attention over a KV cache: its name, its traffic and its inputs."""

from dataclasses import dataclass
from itertools import accumulate, groupby

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import treadle
from treadle.bench.attention.work import Inputs

FP8 = torch.float8_e4m3fn


def _runs(values: tuple[int, ...]) -> str:
    """Write (9, 5, 5) as 9+2x5, equal values as one, and many as their range."""
    runs = [(len(list(equal)), value) for value, equal in groupby(values)]
    if len(runs) == 1:
        return str(values[0])
    if len(runs) > 8:
        return f"{min(values)}..{max(values)}"
    return "+".join(f"{count}x{value}".removeprefix("1x") for count, value in runs)


@dataclass(frozen=True)
class CacheWork:
    """Unit-normal bf16 data. A seed gives the same tokens however the cache stores them."""

    # Each sequence's keys, those of its queries among them. They are read on the device.
    lengths: tuple[int, ...]
    heads: int = 32
    kv_heads: int = 8
    size: int = 128
    # If set, V is this many of K's first columns.
    latent: int | None = None
    # The keys that a sequence has room for. By default, those of the longest.
    capacity: int | None = None
    # Of every sequence, or of each. In the second case the queries are packed.
    queries: int | tuple[int, ...] = 1
    causal: bool = True
    page_size: int | None = None
    # A page holds heads, then slots. The dims are always NHD.
    hnd: bool = False
    fp8: bool = False
    batch_invariant: bool = False

    @property
    def q_lengths(self) -> tuple[int, ...]:
        queries = self.queries
        return queries if isinstance(queries, tuple) else (queries,) * len(self.lengths)

    @property
    def name(self) -> str:
        words = [f"B{len(self.lengths)}", f"L{_runs(self.lengths)}"]
        words += [f"of {self.capacity}"] if self.capacity else []
        words += [f"Q{_runs(self.q_lengths)}"] if self.queries != 1 else []
        words += [f"H{self.heads}/{self.kv_heads}", f"D{self.size}"]
        words += [f"latent{self.latent}"] if self.latent else []
        words += [] if self.causal else ["full"]
        words += [f"page{self.page_size}"] if self.page_size else []
        return " ".join(words + [x for x in ("hnd", "fp8", "batch_invariant") if getattr(self, x)])

    @property
    def bytes(self) -> int:
        """The live keys and values, the queries and the output, once each."""
        cache = sum(self.lengths) * self.kv_heads * (1 if self.fp8 else 2)
        columns = self.size + (self.latent or self.size)
        rows = sum(self.q_lengths) * self.heads
        return cache * (self.size if self.latent else columns) + 2 * rows * columns

    @property
    def flops(self) -> int:
        hidden = sum(count * (count - 1) // 2 for count in self.q_lengths) if self.causal else 0
        pairs = sum(map(int.__mul__, self.q_lengths, self.lengths)) - hidden
        return 2 * pairs * self.heads * (self.size + (self.latent or self.size))

    def _tokens(self, device: str, seed: int) -> list[torch.Tensor]:
        """Return Q, K and V, packed."""
        generator = torch.Generator(device).manual_seed(seed)
        q, kv = (sum(self.q_lengths), self.heads), (sum(self.lengths), self.kv_heads)
        tokens = [
            torch.randn(*rows, self.size, generator=generator, dtype=torch.bfloat16, device=device)
            for rows in ((q, kv) if self.latent else (q, kv, kv))
        ]
        return [*tokens, tokens[1][..., : self.latent]] if self.latent else tokens

    def _page_table(self, device: str, seed: int) -> torch.Tensor:
        """Deal out a pool's pages at random. A dense cache is a page for each sequence."""
        if self.page_size is None:
            return torch.arange(len(self.lengths), device=device)[:, None]
        starts = torch.arange(0, self.capacity or max(self.lengths), self.page_size, device=device)
        used = starts < torch.tensor(self.lengths, device=device)[:, None]
        generator = torch.Generator(device).manual_seed(seed)
        pages = torch.randperm(int(used.sum()), generator=generator, device=device)
        return torch.zeros_like(used, dtype=torch.int64).masked_scatter_(used, pages)

    def inputs(self, device: str, seed: int) -> Inputs:
        q, k, v = self._tokens(device, seed)
        table = self._page_table(device, seed)
        slots = self.page_size or self.capacity or max(self.lengths)
        lengths = torch.tensor(self.lengths, device=device)
        sequence = torch.repeat_interleave(lengths)
        position = torch.arange(len(k), device=device) - (lengths.cumsum(0) - lengths)[sequence]

        def stored(tokens: torch.Tensor) -> torch.Tensor:
            cache = tokens.new_zeros(int(table.max()) + 1, slots, self.kv_heads, self.size)
            cache[table[sequence, position // slots], position % slots] = tokens
            if self.hnd:
                cache = cache.transpose(1, 2).contiguous().transpose(1, 2)
            return cache.to(FP8) if self.fp8 else cache

        inputs: Inputs = {"q": q, "k": stored(k), "causal": self.causal}
        inputs["v"] = inputs["k"][..., : self.latent] if self.latent else stored(v)
        inputs["kv_lengths"] = lengths.int()
        if isinstance(self.queries, int):
            inputs["q"] = q.unflatten(0, (-1, self.queries))
        else:
            inputs["q_offsets"] = torch.tensor([0, *accumulate(self.queries)], device=device).int()
            inputs["max_q_length"] = max(self.queries)
        if self.page_size:
            inputs["page_table"] = table.int()
        if self.fp8:
            inputs["k_descale"], inputs["v_descale"] = torch.ones(2, self.kv_heads, device=device)
        if self.batch_invariant:
            inputs["batch_invariant"] = True
        return inputs

    def reference(self, device: str, seed: int) -> torch.Tensor:
        """Return the output by PyTorch's plain arithmetic, a sequence at a time."""

        def attend(*tokens: torch.Tensor) -> torch.Tensor:
            q, k, v = (x.transpose(0, 1)[None] for x in tokens)
            if self.fp8:
                k, v = k.to(FP8).to(q.dtype), v.to(FP8).to(q.dtype)
            seen = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool, device=device)
            mask = seen.tril(k.shape[2] - q.shape[2]) if self.causal else None
            out = torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)
            return out[0].transpose(0, 1)

        q, k, v = self._tokens(device, seed)
        sequences = q.split(self.q_lengths), k.split(self.lengths), v.split(self.lengths)
        with sdpa_kernel(SDPBackend.MATH):
            out = torch.cat(list(map(attend, *sequences)))
        return out.unflatten(0, (-1, self.queries)) if isinstance(self.queries, int) else out

    def warm_up(self, engine: str = "") -> None:
        treadle.attention(**self.inputs("cuda", seed=0), engine=engine or None)
