"""Decodes a batch from a paged KV cache, replaying one CUDA graph if there is a GPU.

The model is one attention layer with random weights, whose output is its next input. Sequences
take pages from a shared pool as they grow, and at the end each is checked against PyTorch.
"""

import torch
from torch import Tensor

import treadle

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DTYPE = torch.bfloat16 if DEVICE == "cuda" else torch.float32
Q_HEADS, KV_HEADS, SIZE = 8, 2, 64
WIDTH = Q_HEADS * SIZE
PAGES, PAGE_SIZE, MOST_PAGES = 32, 16, 8
PROMPT_LENGTHS, STEPS = [5, 70, 31], 40
BATCH = len(PROMPT_LENGTHS)

torch.manual_seed(0)
torch.set_default_device(DEVICE)
weights = (torch.randn(WIDTH, (Q_HEADS + 2 * KV_HEADS) * SIZE) / WIDTH**0.5).to(DTYPE)
angles = torch.outer(torch.arange(MOST_PAGES * PAGE_SIZE), 1e-4 ** torch.linspace(0, 1, SIZE // 2))
cos, sin = angles.cos(), angles.sin()

k_pool, v_pool = torch.empty(2, PAGES, PAGE_SIZE, KV_HEADS, SIZE, dtype=DTYPE)
# Rows that meet a page of -1 are dropped, so a slot with no sequence in it does no harm.
page_table = torch.full((BATCH, MOST_PAGES), -1, dtype=torch.int32)
lengths = torch.zeros(BATCH, dtype=torch.int32)
free_pages, pages_held = list(range(PAGES)), [0] * BATCH


def reserve(sequence: int, length: int) -> None:
    """Give a sequence pages until they hold `length` rows."""
    while pages_held[sequence] * PAGE_SIZE < length:
        page_table[sequence, pages_held[sequence]] = free_pages.pop()
        pages_held[sequence] += 1


def project(states: Tensor) -> tuple[Tensor, ...]:
    """Return q, k and v as views of one product."""
    heads = (states @ weights).unflatten(-1, (-1, SIZE))
    return tuple(heads.split([Q_HEADS, KV_HEADS, KV_HEADS], dim=-2))


def layer(states: Tensor, offsets: Tensor | None = None) -> Tensor:
    """Take (batch, rows, width), or packed (tokens, width) with offsets, and advance `lengths`."""
    q, k, v = project(states)
    new_lengths, q = treadle.append_kv(
        k, v, k_pool, v_pool, lengths, page_table=page_table, kv_offsets=offsets,
        cos=cos, sin=sin, q=q, q_offsets=offsets,
    )  # fmt: skip
    out = treadle.attention(
        q, k_pool, v_pool, causal=True, page_table=page_table, kv_lengths=new_lengths,
        q_offsets=offsets,
    )  # fmt: skip
    lengths.copy_(new_lengths)
    return torch.nn.functional.rms_norm(states + out.flatten(-2), (WIDTH,))


def reference(states: Tensor) -> Tensor:
    """Return the layer's last output for one whole sequence, from PyTorch and with no cache."""

    def rotate(rows: Tensor) -> Tensor:
        x, y = rows.chunk(2, dim=-1)
        c, s = cos[: len(states)], sin[: len(states)]
        return torch.cat([x * c - y * s, x * s + y * c], dim=-1)

    q, k, v = (rows.float().transpose(0, 1) for rows in project(states))
    out = torch.nn.functional.scaled_dot_product_attention(
        rotate(q)[:, -1:], rotate(k), v, enable_gqa=True
    )
    return torch.nn.functional.rms_norm(states[-1] + out.flatten(), (WIDTH,))


def main() -> None:
    """Prefill the prompts in one call, decode, and check the last step."""
    prompts = [torch.randn(length, WIDTH, dtype=DTYPE) for length in PROMPT_LENGTHS]
    for sequence, length in enumerate(PROMPT_LENGTHS):
        reserve(sequence, length)
    offsets = torch.tensor([0, *PROMPT_LENGTHS]).cumsum(0)
    current = layer(torch.cat(prompts), offsets)[offsets[1:] - 1, None]

    graph, inputs = None, []
    for step in range(STEPS):
        for sequence, length in enumerate(PROMPT_LENGTHS):
            reserve(sequence, length + step + 1)
        inputs.append(current.clone())
        if graph is not None:
            graph.replay()
            continue
        current.copy_(layer(current))
        if DEVICE == "cuda":
            # The step above compiled the kernels. Lengths and pages are read at each replay.
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                current.copy_(layer(current))

    decoded = torch.cat(inputs, dim=1)
    expected = torch.stack([reference(torch.cat(x)) for x in zip(prompts, decoded, strict=True)])
    tolerance = 2e-2 if DEVICE == "cuda" else 1e-4
    torch.testing.assert_close(current[:, 0].float(), expected, atol=tolerance, rtol=tolerance)
    print(f"engine: {treadle.last_engine()}")
    print(f"lengths: {lengths.tolist()}, in {PAGES - len(free_pages)} pages")
    print(f"steps replayed from a CUDA graph: {0 if graph is None else STEPS - 1}")


if __name__ == "__main__":
    main()
