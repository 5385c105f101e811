"""Scatters a dense cache over a pool of pages, with NaN in all that no sequence uses."""

from math import nan

import torch
from torch import Tensor


def paginate(
    rows: Tensor, used: Tensor, size: int, random: torch.Generator
) -> tuple[Tensor, Tensor]:
    """Returns a pool (pages, size, H, D) and a shuffled table for `rows`, which is (B, S, H, D).

    A page with no row in `used`, which is (B, S), gets the entry -1. The first and the last page of
    the pool are all NaN, so an entry that is clamped and followed shows.
    """
    missing = -rows.shape[1] % size
    shape = ((rows.shape[1] + missing) // size, size)
    pages = torch.nn.functional.pad(rows, (0, 0, 0, 0, 0, missing), value=nan).unflatten(1, shape)
    needed = torch.nn.functional.pad(used, (0, missing)).unflatten(1, shape).any(-1)
    count = int(needed.sum())
    table = torch.full(needed.shape, -1)
    table[needed] = 1 + torch.randperm(count + 2, generator=random)[:count]
    pool = rows.new_full((count + 4, *pages.shape[2:]), nan)
    pool[table[needed]] = pages[needed]
    return pool, table
