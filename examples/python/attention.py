"""Run causal attention on the GPU if there is one, else on the CPU, and check it in float64."""

import importlib.util
import sys
from typing import Any

import numpy as np

import treadle

BATCH, ROWS, HEADS, KV_HEADS, SIZE = 2, 384, 8, 2, 64


def reference(q: Any, k: Any, v: Any) -> Any:
    """Causal attention over (batch, rows, heads, size) NumPy arrays, by its definition."""
    q, k, v = (x.astype(np.float64).transpose(0, 2, 1, 3) for x in (q, k, v))
    k, v = (np.repeat(x, HEADS // KV_HEADS, axis=1) for x in (k, v))
    scores = q @ k.transpose(0, 1, 3, 2) / np.sqrt(SIZE)
    scores = np.where(np.tri(ROWS, dtype=bool), scores, -np.inf)
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
    return (weights / weights.sum(axis=-1, keepdims=True) @ v).transpose(0, 2, 1, 3)


def on_gpu(q: Any, k: Any, v: Any) -> Any:
    """Return the result from the GPU, or None after saying why there is none."""
    if importlib.util.find_spec("torch") is None:
        print("Using the CPU: this example needs PyTorch to put arrays on a GPU.")
        return None
    import torch

    if not torch.cuda.is_available():
        print("Using the CPU: PyTorch sees no GPU.")
        return None
    q, k, v = (torch.from_numpy(x).cuda() for x in (q, k, v))
    try:
        return treadle.attention(q, k, v, causal=True).cpu().numpy()
    except treadle.UnsupportedError as error:
        print(f"Using the CPU: {error}")
        return None


def main() -> int:
    random = np.random.default_rng(0)
    q, k, v = (
        random.standard_normal((BATCH, ROWS, heads, SIZE)).astype(np.float16)
        for heads in (HEADS, KV_HEADS, KV_HEADS)
    )
    out = on_gpu(q, k, v)
    if out is None:
        out = treadle.attention(q, k, v, causal=True)

    expected = reference(q, k, v)
    error = np.abs(out - expected).max()
    # One rounding of the weights and one of the result, each by at most half of float16's epsilon.
    allowed = float(np.finfo(np.float16).eps) * float(np.abs(v).max())
    print(f"Causal attention, q {q.shape}, k and v {k.shape}, float16")
    print(f"engine: {treadle.last_engine()}")
    print(f"largest error against float64: {error:.2e} (allowed: {allowed:.2e})")
    return 0 if error <= allowed else 1


if __name__ == "__main__":
    sys.exit(main())
