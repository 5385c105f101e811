"""One `sdpa` or `sdpa_backward` graph, with the options that cuDNN's callers use."""

from dataclasses import dataclass, fields, replace
from itertools import accumulate
from random import Random
from typing import Any, Literal

import torch
from torch import Tensor

from treadle.bench.contest import Outputs
from treadle.bench.frontend.program import Inputs, Program


def _alibi_slopes(heads: int) -> Tensor:
    """A geometric series for a power of two, and then values in between for the other heads."""
    whole = 1 << heads.bit_length() - 1
    steps = [*range(2, 2 * whole + 1, 2), *range(1, 2 * (heads - whole), 2)]
    return torch.tensor([2 ** (-4 * step / whole) for step in steps])


@dataclass(frozen=True)
class Sdpa:
    batch: int
    queries: int
    keys: int
    heads: int
    kv_heads: int
    size: int
    value_size: int | None = None
    # The axes in memory, outermost first.
    order: str = "bshd"
    # The diagonal is bottom-right, and `window` counts it.
    causal: bool = False
    window: int | None = None
    # Unless `dense`, each sequence has from a quarter of its keys to all of them.
    batching: Literal["dense", "padded", "ragged", "paged"] = "dense"
    page: int | None = None
    # Of "bhqk", the axes that the bias has.
    bias: str = ""
    dbias: bool = False
    alibi: bool = False
    sinks: bool = False
    softcap: float | None = None
    dropout: float = 0
    deterministic: bool = False
    dtype: torch.dtype = torch.bfloat16
    backward: bool = False

    @property
    def name(self) -> str:
        words = [
            f"B{self.batch} S{self.queries}" + f" on {self.keys}" * (self.keys != self.queries),
            f"H{self.heads}/{self.kv_heads} D{self.size}",
        ]
        for option in fields(self)[6:]:
            if (value := getattr(self, option.name)) == option.default:
                continue
            if option.name in ("order", "batching", "dtype"):
                words.append(str(value).removeprefix("torch."))
            else:
                words.append(option.name if value is True else f"{option.name}={value}")
        return " ".join(words)

    @property
    def lengths(self) -> list[tuple[int, int]]:
        """Each sequence's queries and keys."""
        if self.batching == "dense":
            return [(self.queries, self.keys)] * self.batch
        random = Random(self.batch)
        least = -(-self.keys // 4) if self.queries >= self.keys else self.queries
        keys = [random.randint(max(least, self.keys // 4), self.keys) for _ in range(self.batch)]
        return [(count if self.queries == self.keys else self.queries, count) for count in keys]

    @property
    def flops(self) -> int:
        def pairs(queries: int, keys: int) -> int:
            if not self.causal:
                return queries * keys
            return sum(min(max(keys - row, 0), self.window or keys) for row in range(queries))

        sizes = self.size + (self.value_size or self.size)
        visible = sum(pairs(*lengths) for lengths in self.lengths)
        return (5 if self.backward else 2) * visible * self.heads * sizes

    def inputs(self, device: str, seed: int) -> Inputs:
        generator = torch.Generator(device).manual_seed(seed)

        def normal(*shape: int) -> Tensor:
            return torch.randn(shape, generator=generator, dtype=self.dtype, device=device)

        def tokens(*dims: int) -> Tensor:
            stored = normal(*(dims["bhsd".index(axis)] for axis in self.order))
            return stored.permute([self.order.index(axis) for axis in "bhsd"])

        def integers(values: list[int], dtype: torch.dtype = torch.int32) -> Tensor:
            return torch.tensor(values, dtype=dtype, device=device).view(-1, 1, 1, 1)

        pages = self.batch * -(-self.keys // self.page) if self.page else self.batch
        cache, v_size = (pages, self.kv_heads, self.page or self.keys), self.value_size or self.size
        inputs = {
            "q": tokens(self.batch, self.heads, self.queries, self.size),
            "k": tokens(*cache, self.size),
            "v": tokens(*cache, v_size),
            "dO": tokens(self.batch, self.heads, self.queries, v_size),
        }
        queries, keys = map(list, zip(*self.lengths, strict=True))
        if self.batching != "dense":
            inputs |= {"seq_len_q": integers(queries), "seq_len_kv": integers(keys)}
        if self.batching == "ragged":
            for name, counts in (("q", queries), ("k", keys), ("v", keys), ("dO", queries)):
                starts = [row * inputs[name].stride(2) for row in (0, *accumulate(counts))]
                inputs[f"{name} offsets"] = integers(starts, torch.int64)
        if self.page:
            table = torch.randperm(pages, generator=generator, device=device, dtype=torch.int32)
            inputs["table"] = table.view(self.batch, 1, -1, 1)
        if self.bias:
            dims = zip("bhqk", (self.batch, self.heads, self.queries, self.keys), strict=True)
            inputs["bias"] = normal(*(dim if axis in self.bias else 1 for axis, dim in dims))
        if self.sinks:
            inputs["sink_token"] = normal(1, self.heads, 1, 1).float()
        if self.dropout:
            inputs |= {name: integers([7], torch.int64) for name in ("seed", "offset")}
        return inputs

    def describe(self, program: Program, inputs: Inputs) -> None:
        if self.backward:
            self._describe_backward(program, inputs)
        else:
            self._describe_forward(program, inputs, with_stats=False)

    def _operands(self, program: Program, inputs: Inputs) -> dict[str, Any]:
        """Return the keywords that both passes take."""
        given = ("q", "k", "v", "seq_len_q", "seq_len_kv", "bias", "sink_token")
        options = {name: program.input(inputs[name]) for name in given if name in inputs}
        for name in "qkv":
            self._pack(program, inputs, options[name], name)
        options["attn_scale"] = self.size**-0.5
        options["use_padding_mask"] = self.batching != "dense"
        options["use_alibi_mask"] = self.alibi
        if self.causal:
            options["diagonal_band_right_bound"] = 0
            options["diagonal_band_left_bound"] = self.window
        if self.causal and self.queries != self.keys:
            options["diagonal_alignment"] = program.cudnn.diagonal_alignment.BOTTOM_RIGHT
        if self.dropout:
            seed, offset = (program.input(inputs[name]) for name in ("seed", "offset"))
            options["dropout"] = (self.dropout, seed, offset)
        return options

    def _pack(self, program: Program, inputs: Inputs, tensor: Any, like: str) -> Any:
        if self.batching == "ragged":
            tensor.set_ragged_offset(program.input(inputs[f"{like} offsets"]))
        return tensor

    def _describe_forward(self, program: Program, inputs: Inputs, *, with_stats: bool) -> None:
        options = self._operands(program, inputs)
        if self.page:
            for name in "kv":
                options[f"paged_attention_{name}_table"] = program.input(inputs["table"])
        if self.softcap:
            cap = program.input(torch.full((1, 1, 1, 1), self.softcap))
            options["score_mod"] = lambda graph, x: graph.mul(graph.tanh(graph.div(x, cap)), cap)
        out, stats = program.graph.sdpa(**options, generate_stats=with_stats)
        program.output("o", self._pack(program, inputs, out, "dO"), inputs["dO"])
        if with_stats:
            rows = torch.empty(self.batch, self.heads, self.queries, 1, device="meta")
            program.output("stats", stats, rows)

    def _forward_results(self, program: Program, inputs: Inputs) -> Outputs:
        """Each library draws its own dropout, so its backward pass follows its own forward."""
        forward = Program(program.cudnn, program.device)
        self._describe_forward(forward, inputs, with_stats=True)
        return dict(forward.build()())

    def _describe_backward(self, program: Program, inputs: Inputs) -> None:
        saved, options = self._forward_results(program, inputs), self._operands(program, inputs)
        options["stats"] = program.input(saved["stats"])
        for name, array in (("o", saved["o"]), ("dO", inputs["dO"])):
            options[name] = self._pack(program, inputs, program.input(array), "dO")
        if self.batching == "ragged":
            totals = map(sum, zip(*self.lengths, strict=True))
            options["max_total_seq_len_q"], options["max_total_seq_len_kv"] = totals
        wanted = {"dBias": "bias"} if self.dbias else {}
        for name, like in (wanted | ({"dSink_token": "sink_token"} if self.sinks else {})).items():
            options[name] = program.graph.tensor_like(inputs[like])
            # dSink is float32, but only as exact as the 16-bit O that it is made from.
            program.output(name, options[name], inputs[like], compared=like == "bias")
        gradients = program.graph.sdpa_backward(
            **options, use_deterministic_algorithm=self.deterministic
        )
        for name, gradient in zip("qkv", gradients, strict=True):
            program.output(f"d{name}", self._pack(program, inputs, gradient, name), inputs[name])

    @property
    def trusts_cudnn(self) -> bool:
        """cuDNN 9.19 gets ALiBi wrong in a CUDA graph, and gradients under a bias of keys alone."""
        return not self.alibi and not (self.backward and self.bias and "q" not in self.bias)

    def reference(self, inputs: Inputs) -> Outputs:
        """PyTorch's plain arithmetic, for a dense batch without dropout."""
        leaves = {name: inputs[name].float().requires_grad_() for name in "qkv"}
        keys = torch.arange(self.keys, device=inputs["q"].device)
        queries = torch.arange(self.keys - self.queries, self.keys, device=keys.device)
        ahead = keys - queries[:, None]
        with torch.enable_grad():
            k, v = (leaves[x].repeat_interleave(self.heads // self.kv_heads, 1) for x in "kv")
            scores = leaves["q"] @ k.mT * self.size**-0.5 + inputs.get("bias", 0)
            if self.softcap:
                scores = (scores / self.softcap).tanh() * self.softcap
            if self.alibi:
                scores = scores + _alibi_slopes(self.heads).to(keys.device).view(-1, 1, 1) * ahead
            if self.causal:
                is_hidden = (ahead > 0) | (ahead <= -(self.window or self.keys))
                scores = scores.masked_fill(is_hidden, -torch.inf)
            out = scores.softmax(-1) @ v
            if not self.backward:
                return {"o": out.detach()}
            gradients = torch.autograd.grad(out, list(leaves.values()), inputs["dO"].float())
        return {f"d{name}": gradient for name, gradient in zip("qkv", gradients, strict=True)}

    def both_passes(self) -> list["Sdpa"]:
        """Return the forward pass and, where cuDNN has one, the backward pass."""
        forward = replace(self, dbias=False, deterministic=False)
        is_inference = self.page or self.softcap or self.queries == 1
        return [forward] if is_inference else [forward, replace(self, backward=True)]
