"""Seeded random cases."""

from dataclasses import replace
from itertools import accumulate
from random import Random

import torch

from harness import device
from harness.case import Case

FLOAT8 = [torch.float8_e4m3fn, torch.float8_e5m2]
EDGES = [1, 2, 15, 16, 17, 63, 64, 65, 127, 128, 129, 191, 192, 193, 255, 256, 257]


def draw_kernel(random: Random) -> Case:
    """Draws what is compiled in."""
    sizes = [64, 128, random.randrange(8, 257, 8), random.randrange(8, 257, 8)]
    return Case(
        dtype=random.choice(device.DTYPES),
        d=random.choice(sizes),
        dv=random.choice([None, random.choice(sizes)]),
        heads=random.choice([1, 1, 2, 3, 4, 6, 8]),
        k_heads=1,
        scale=random.choice([None, None, None, 0.2, 0.02, -0.1]),
        softcap=random.choice([None, None, 1.5, 30.0]),
        bias=random.choice([None, None, "bhqk"]),
        bias_dtype=random.choice([None, torch.float32, torch.bool]),
        alibi=random.choice([None, None, None, "h", "bh"]),
    )


def draw_cache_kernel(random: Random) -> Case:
    """Draws what is compiled in for a KV cache. `sq` is the most queries of a sequence."""
    kernel = draw_kernel(random)
    if random.random() < 0.35:
        d, dv = (size + -size % 16 for size in (kernel.d, kernel.dv or kernel.d))
        kernel = replace(kernel, cache_dtype=random.choice(FLOAT8), d=d, dv=dv)
    return replace(
        kernel,
        heads=random.choice([1, 2, 4, 5, 8, 16]),
        sq=random.choice([1, 1, 2, 5, 16, 17, 140]),
        page_size=random.choice([None, 16, 16]),
        dropout=random.choice([0, 0, 0, 0.2]),
        batch_invariant=random.random() < 0.2,
    )


def draw_cache_call(random: Random, kernel: Case) -> Case:
    """Draws the lengths and the pages too."""
    case = draw_call(random, kernel, ragged=False)
    lengths = [
        random.choice([0, 1, *random.sample(EDGES, 3), random.randint(1, 1300)])
        for _ in range(case.batch)
    ]
    queries = [random.choice([kernel.sq, 1, random.randint(0, kernel.sq)]) for _ in lengths]
    case = replace(
        case, sq=kernel.sq, skv=max(lengths) + random.choice([1, 600]), kv_lengths=lengths
    )
    if (form := random.choice(["dense", "padded", "packed"])) == "padded":
        case = replace(case, q_lengths=queries)
    elif form == "packed":
        offsets = [0, *accumulate(queries)]
        case = replace(case, sq=offsets[-1] + 2, q_offsets=offsets, max_q_length=kernel.sq)
    sizes = [1, 3, 16, 16, 48, 64, 256]
    return replace(
        case,
        page_size=kernel.page_size and random.choice(sizes),
        v_page_size=kernel.page_size and random.choice([None, None, random.choice(sizes)]),
        kv_starts=random.choice([None, [random.randint(0, length) for length in lengths]]),
        descales=kernel.cache_dtype and random.choice([None, "", "h", "bh"]),
    )


def draw_side(
    random: Random, batch: int, form: str
) -> tuple[int, list[int] | None, list[int] | None]:
    """Draws the rows, lengths and offsets of the queries or the keys."""
    lengths = [random.choice([random.choice(EDGES), random.randint(1, 420)]) for _ in range(batch)]
    if form == "dense":
        return lengths[0], None, None
    lengths = [0 if random.random() < 0.1 else length for length in lengths]
    if form == "padded":
        return max(lengths) + random.choice([1, 70]), lengths, None
    if form == "packed":
        return sum(lengths), None, [0, *accumulate(lengths)]
    spans = (length + random.choice([0, 3, 140]) for length in lengths)
    offsets = list(accumulate(spans, initial=random.choice([0, 5])))
    return offsets[-1] + random.choice([0, 9]), lengths, offsets


def draw_call(random: Random, kernel: Case, ragged: bool) -> Case:
    """Draws what a compiled kernel reads at run time."""
    batch = random.randint(1, 3)
    groups = random.randint(1, 3)
    forms = ["padded", "packed", "packed with gaps"] if ragged else ["dense"]
    sq, q_lengths, q_offsets = draw_side(
        random, batch, random.choice([*forms, "dense"]) if ragged else "dense"
    )
    skv, kv_lengths, kv_offsets = draw_side(random, batch, random.choice(forms))
    left, right = (random.choice([None, None, 0, random.randrange(200)]) for _ in range(2))
    return replace(
        kernel,
        batch=batch,
        heads=kernel.heads * groups,
        k_heads=groups,
        sq=sq,
        skv=skv,
        q_lengths=q_lengths,
        kv_lengths=kv_lengths,
        q_offsets=q_offsets,
        kv_offsets=kv_offsets,
        index_dtype=random.choice([torch.int32, torch.int64]),
        layout=random.choice(["bshd", "bhsd"]) if q_offsets is kv_offsets is None else "bshd",
        storage=random.choice([None, "bshd", "bhsd", "sbhd"]),
        gaps=random.random() < 0.3,
        causal=random.random() < 0.4,
        diagonal=random.choice(["top_left", "bottom_right"]),
        window=(left, right),
        bias=kernel.bias and random.choice(["bhqk", "qk", "bk", "hqk"]),
        sinks=random.random() < 0.3,
        spread=random.choice([1, 1, 4]),
        seed=random.randrange(1000),
    )
