"""Tensors surrounded by poison, which shows both stray reads and stray writes."""

import os
from collections.abc import Sequence

import torch
from torch import Tensor

from harness import device

# NaN in every float type, and not the NaN that arithmetic produces.
POISON = 0xFF
# A sanitizer sees only what leaves the allocation, so it needs none.
GUARD_BYTES = int(os.environ.get("TREADLE_TEST_GUARD_BYTES") or 4096)


def poisoned(
    shape: Sequence[int],
    dtype: torch.dtype,
    *,
    order: Sequence[int] | None = None,
    gaps: bool = False,
) -> Tensor:
    """Returns a tensor of poison, with more on both sides and, if `gaps`, along every axis.

    `order` lists the axes from the outermost in memory to the innermost.
    """
    strides, size = [0] * len(shape), 1
    # Keeps the rows of floats aligned to 16 bytes.
    row_gap = 16 if dtype.is_floating_point and dtype.itemsize == 1 else 8
    for depth, axis in enumerate(reversed(order or range(len(shape)))):
        strides[axis] = size
        gap = (1 if depth else row_gap) if gaps else 0
        size *= max(shape[axis], 1) + gap
    # compute-sanitizer takes a cp.async of a few last bytes for one of all 4, 8 or 16.
    total = -(-size * dtype.itemsize // 16) * 16 + 2 * GUARD_BYTES
    buffer = torch.full((total,), POISON, dtype=torch.uint8, device=device.MEMORY)
    return buffer.view(dtype).as_strided(tuple(shape), strides, GUARD_BYTES // dtype.itemsize)


def placed(values: Tensor, *, order: Sequence[int] | None = None, gaps: bool = False) -> Tensor:
    """Copies `values` to the device, into the middle of poison."""
    return poisoned(values.shape, values.dtype, order=order, gaps=gaps).copy_(values)


def storage_bytes(tensor: Tensor) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def is_untouched(tensor: Tensor) -> bool:
    return bool((storage_bytes(tensor) == POISON).all())


def guards_are_intact(tensor: Tensor) -> bool:
    """Says whether every byte of the storage outside the tensor's elements is still poison."""
    copy, width = storage_bytes(tensor).clone(), tensor.element_size()
    strides = [stride * width for stride in tensor.stride()]
    inside = copy.as_strided((*tensor.shape, width), (*strides, 1), tensor.storage_offset() * width)
    inside.fill_(POISON)
    # No byte is greater than the poison.
    return copy.min().item() == POISON
