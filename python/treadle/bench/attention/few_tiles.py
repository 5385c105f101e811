"""Work whose tiles do not fill a GPU, or leave its last round part empty."""

import argparse
from dataclasses import replace
from random import Random

from treadle.bench.attention import speed
from treadle.bench.attention.work import Work
from treadle.bench.results import Row

_PEERS = ["cudnn", "fa2", "fa3"]

LISTED = [
    # Chunks of a prompt on a long cache.
    Work(1, 64, 32, 8, 128, keys=32768),
    Work(1, 640, 32, 8, 128, keys=16384),
    # Diffusion: an image on itself, and a video on its text.
    Work(1, 4352, 24, 24, 128),
    Work(1, 32760, 12, 12, 128, keys=512),
    # One of eight tensor-parallel ranks.
    Work(1, 4096, 4, 1, 128, causal=True),
]


def random_work(seed: int) -> list[Work]:
    random, works = Random(seed), []
    for index in range(9):
        few, many = (round(2 ** random.uniform(*bits)) for bits in ((5, 9.5), (11, 14.5)))
        kv_heads, group = random.choice([1, 2, 3, 5, 8]), random.choice([1, 1, 2, 4])
        size = random.choice([64, 96, 128, 256])
        work = Work(random.choice([1, 2]), many // 2, kv_heads * group, kv_heads, size)
        shapes = [
            replace(work, length=few, keys=many),
            replace(work, length=many, keys=few),
            replace(work, causal=index % 2 == 0),
        ]
        works.append(shapes[index % 3])
    return works


def rows(args: argparse.Namespace, *, backward: bool = False) -> list[Row]:
    works = [replace(x, backward=backward) for x in (*LISTED, *random_work(args.seed))]
    return [speed.timed_row(work, args, _PEERS) for work in works]
