"""Rotary embedding as a cuDNN Frontend graph. cuDNN has it from 9.24."""

import argparse
import math
from dataclasses import dataclass
from random import Random

import torch

from treadle.bench.contest import Outputs
from treadle.bench.frontend.program import Inputs, Program, row
from treadle.bench.results import Row


@dataclass(frozen=True)
class Work:
    # (B, H, S, D), stored as (B, S, H, D).
    shape: tuple[int, int, int, int]
    # The last columns, which turn. 0 stands for all.
    turned: int = 0
    backward: bool = False

    @property
    def name(self) -> str:
        words = [
            "rope B{} H{} S{} D{}".format(*self.shape),
            f"last {self.turned}" * (self.turned > 0),
        ]
        return " ".join(filter(None, [*words, "backward" * self.backward]))

    @property
    def bytes(self) -> int:
        return 2 * int(torch.bfloat16.itemsize) * math.prod(self.shape)

    def inputs(self, device: str, seed: int) -> Inputs:
        batch, heads, rows, size = self.shape
        width, generator = self.turned or size, torch.Generator(device).manual_seed(seed)
        x = torch.randn(
            (batch, rows, heads, size), generator=generator, dtype=torch.bfloat16, device=device
        )
        rates = 1e4 ** -(torch.arange(width, device=device) % (width // 2) * 2 / width)
        angles = torch.arange(rows, device=device).view(-1, 1, 1, 1) * rates
        return {"x": x.transpose(1, 2), "angles": angles}

    def describe(self, program: Program, inputs: Inputs) -> None:
        turn = program.graph.rope_backward if self.backward else program.graph.rope
        y = turn(*map(program.input, inputs.values()), rope_dim=self.turned)
        program.output("y", y, inputs["x"])

    def reference(self, inputs: Inputs) -> Outputs:
        half = inputs["angles"].shape[-1] // 2
        kept, low, high = inputs["x"].double().split([self.shape[3] - 2 * half, half, half], -1)
        angles = inputs["angles"][:, 0, 0, :half].double() * (-1 if self.backward else 1)
        pairs = torch.complex(low, high) * torch.exp(1j * angles)
        return {"y": torch.cat([kept, pairs.real, pairs.imag], -1)}


def all_work(seed: int) -> list[Work]:
    random, works = (
        Random(seed),
        [Work((4, 32, 4096, 128)), Work((4, 32, 4096, 128), backward=True)],
    )
    works.append(Work((2, 128, 2048, 192), turned=64))
    for size in (64, 96, 256):
        heads, rows = random.choice([2, 8, 28, 40]), round(2 ** random.uniform(7, 13))
        works.append(Work((random.randint(1, 4), heads, rows, size), backward=size == 96))
    return works


def rows(args: argparse.Namespace) -> list[Row]:
    return [row(x, args, bytes_moved=x.bytes, reference=x.reference) for x in all_work(args.seed)]
