"""The mask that kernels/attention/dropout.h defines, written a second time."""

from collections.abc import Sequence

import torch
from torch import Tensor

WORD = 2**32 - 1
GOLDEN_RATIO = 0x9E3779B9


def multiply(a: Tensor, b: Tensor | int) -> tuple[Tensor, Tensor]:
    """Returns the high and low words of a product. Overflow of int64 keeps the right bits."""
    product = a * b
    return (product >> 32) & WORD, product & WORD


def philox(counter: Sequence[Tensor], key: Sequence[int]) -> tuple[Tensor, ...]:
    """Philox 4x32-10, on words held in int64."""
    a, b, c, d = counter
    for step in range(10):
        first, second = (key[0] + step * GOLDEN_RATIO) & WORD, (key[1] + step * 0xBB67AE85) & WORD
        (a_high, a_low), (c_high, c_low) = multiply(a, 0xD2511F53), multiply(c, 0xCD9E8D57)
        a, b, c, d = c_high ^ b ^ first, c_low, a_high ^ d ^ second, a_low
    return a, b, c, d


def kept(probability: float, rng_state: Tensor, shape: Sequence[int]) -> Tensor:
    """Says which of the (B, Hq, Sq, Skv) weights survive."""
    batch, heads, sq, skv = shape
    seed, offset = ((number & WORD, (number >> 32) & WORD) for number in rng_state.tolist())
    head, query, key = (torch.arange(n, device=rng_state.device) for n in (batch * heads, sq, skv))
    place = [*head.new_tensor(offset), query[:, None], head.view(batch, heads, 1, 1)]
    start, mask, *_ = philox(place, seed)
    counter = (start + key * GOLDEN_RATIO) & WORD
    high, low = multiply(counter, 0xD2511F53)
    return multiply(high ^ low ^ mask, 0xCD9E8D57)[1] >= int(probability * 2**32)
