"""Native sparse attention, against Treadle's dense causal attention of the same tokens."""

import argparse
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from random import Random
from typing import Any

import torch
from torch import Tensor

import treadle
from treadle.bench.results import TREADLE, Result, Row
from treadle.bench.selection import CHECKED_QUERIES, row_of, with_gradients

_STRIDE, _BLOCK, _BLOCKS, _WINDOW = 32, 64, 16, 512


def _attend(q: Tensor, k: Tensor, v: Tensor, visible: Tensor) -> Tensor:
    """Take one sequence, and a mask (Sq, G or 1, Skv)."""
    logits = torch.einsum("ighd,jgd->ighj", q.unflatten(1, (k.shape[1], -1)), k)
    logits = (logits * q.shape[-1] ** -0.5).masked_fill(~visible[:, :, None], -torch.inf)
    return torch.einsum("ighj,jgd->ighd", logits.softmax(-1), v).flatten(1, 2)


@dataclass(frozen=True)
class NativeSparse:
    """The paper's sizes of blocks and window. Random data makes each query's choice random too."""

    batch: int
    length: int
    heads: int = 64
    groups: int = 4
    size: int = 128
    backward: bool = False

    @property
    def name(self) -> str:
        shape = f"B{self.batch} S{self.length} H{self.heads}/{self.groups} D{self.size}"
        return f"NSA {shape} {'fwd+bwd' if self.backward else 'fwd'}"

    def measure_into(self, result: Result) -> None:
        keys = self.length // _STRIDE // 2 + _BLOCKS * _BLOCK + _WINDOW
        rows = self.batch * self.length * self.heads
        result.flops = rows * keys * self.size * (14 if self.backward else 4)

    def inputs(self, draw: Callable[..., Tensor]) -> list[Tensor]:
        q = draw(self.batch, self.length, self.heads, self.size)
        lengths = [self.length] * 2 + [self.length // _STRIDE] * 2
        keys = [draw(self.batch, length, self.groups, self.size) for length in lengths]
        inputs = [q, *keys, draw(*q.shape[:-1], 3).sigmoid()]
        return [*inputs, draw(q.shape)] if self.backward else inputs

    def contenders(self) -> Mapping[str, Callable[..., Any]]:
        def dense(*inputs: Tensor) -> Any:
            return treadle.attention(*inputs[:3], causal=True)

        sparse = treadle.native_sparse_attention
        if self.backward:
            return {TREADLE: with_gradients(sparse, 6), "dense": with_gradients(dense, 3)}
        return {TREADLE: sparse, "dense": dense}

    def check(self, output: Any, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        last = (-1, slice(-CHECKED_QUERIES, None))
        blocks = treadle.native_sparse_attention(*inputs[:6], return_blocks=True)[1][last]
        k, v, k_compressed, v_compressed = (x[-1].float() for x in inputs[1:5])
        j = torch.arange(self.length, device=k.device)
        i = j[last[1], None, None]
        is_listed = (blocks[..., None] == j // _BLOCK).any(-2)

        def reference(q: Tensor) -> Tensor:
            branches = [
                _attend(q, k_compressed, v_compressed, j[: len(k_compressed)] < (i + 1) // _STRIDE),
                _attend(q, k, v, is_listed & (j <= i)),
                _attend(q, k, v, (j > i - _WINDOW) & (j <= i)),
            ]
            return (torch.stack(branches, -1) * inputs[5][last][:, :, None]).sum(-1)

        q = inputs[0][last].float()
        if self.backward:
            return output[0][last], with_gradients(reference, 1)(q, inputs[-1][last])[0]
        return output[last], reference(q)


def rows(args: argparse.Namespace) -> list[Row]:
    random = Random(args.seed)
    works = [NativeSparse(1, n, backward=x) for n in (65536, 16384) for x in (False, True)]
    for index in range(4):
        shape = (random.randint(1, 2), random.randrange(10000, 50000))
        heads, groups = random.choice([(32, 2), (32, 4), (32, 8), (48, 4)])
        works.append(NativeSparse(*shape, heads, groups, random.choice([64, 128]), index % 2 == 1))
    return [row_of(work, args) for work in works]
