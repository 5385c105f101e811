"""Train one Llama twice from the same seed: on PyTorch's attention, and on Treadle.

The full size has the layers of Llama 3.2 1B and needs a GPU. `--tiny` runs on the CPU.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

import treadle
import treadle.transformers

FULL = {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 32000,
    "max_position_embeddings": 8192,
}
TINY = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 256,
    "max_position_embeddings": 64,
}
WARM_UP_STEPS = 20
PHRASE_LENGTH = 8


def start_timer(device: str) -> Callable[[], float]:
    """Return a function that waits for the device and gives the milliseconds since this call."""
    if device == "cpu":
        began = time.perf_counter()
        return lambda: 1000 * (time.perf_counter() - began)
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()

    def stop() -> float:
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end))

    return stop


class Run:
    """A model and its optimizer, with the loss and the time of each step so far."""

    def __init__(self, attention: str, size: dict[str, int], device: str) -> None:
        torch.manual_seed(0)
        with torch.device(device):
            self.model = AutoModelForCausalLM.from_config(
                LlamaConfig(**size, use_cache=False),
                dtype=torch.bfloat16 if device == "cuda" else torch.float32,
                attn_implementation=attention,  # The one line that differs between the runs.
            ).train()
        # Low, so that the runs' different rounding errors do not grow into different curves.
        rate = 0.2 / size["hidden_size"]
        self.optimizer = torch.optim.AdamW(
            self.model.parameters(), lr=rate, betas=(0.9, 0.95), fused=True
        )
        self.schedule = torch.optim.lr_scheduler.LambdaLR(
            self.optimizer, lambda step: min((step + 1) / WARM_UP_STEPS, 1.0)
        )
        self.losses: list[float] = []
        self.milliseconds: list[float] = []

    def step(self, tokens: torch.Tensor) -> None:
        stop_timer = start_timer(tokens.device.type)
        loss = self.model(tokens, labels=tokens).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()
        self.schedule.step()
        self.optimizer.zero_grad()
        self.milliseconds.append(stop_timer())
        self.losses.append(loss.item())


def make_batches(steps: int, length: int, vocabulary: int) -> torch.Tensor:
    """Return (steps, 1, length) tokens: phrases from a fixed list, so that there is a lesson."""
    generator = torch.Generator().manual_seed(1)
    count = length // PHRASE_LENGTH
    phrases = torch.randint(vocabulary, (count, PHRASE_LENGTH), generator=generator)
    return phrases[torch.randint(count, (steps, 1, count), generator=generator)].flatten(2)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="train a tiny model on the CPU")
    parser.add_argument("--steps", type=int, default=50)
    arguments = parser.parse_args()
    if arguments.steps < 1:
        parser.error("--steps must be positive")
    if not arguments.tiny and not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU; use --tiny")
    size, device = (TINY, "cpu") if arguments.tiny else (FULL, "cuda")
    length = size["max_position_embeddings"]

    stock, ours = Run("sdpa", size, device), Run("treadle", size, device)
    where = torch.cuda.get_device_name() if device == "cuda" else "the CPU"
    print(f"{stock.model.num_parameters():,} parameters, {length} tokens a step, on {where}")
    print("step   sdpa loss   treadle loss   sdpa ms   treadle ms")
    batches = make_batches(arguments.steps, length, size["vocab_size"]).to(device)
    for step, tokens in enumerate(batches):
        # The runs take turns, so that a GPU whose clock drifts slows both alike.
        for run in (stock, ours) if step % 2 == 0 else (ours, stock):
            run.step(tokens)
        print(
            f"{step + 1:4} {stock.losses[-1]:11.4f} {ours.losses[-1]:14.4f} "
            f"{stock.milliseconds[-1]:9.1f} {ours.milliseconds[-1]:12.1f}",
            flush=True,
        )

    gap = (torch.tensor(stock.losses) - torch.tensor(ours.losses)).abs().max()
    before, after = (statistics.median(run.milliseconds) for run in (stock, ours))
    print(f"largest gap between the losses: {gap:.2e}")
    print(f"median step: sdpa {before:.1f} ms, treadle {after:.1f} ms ({before / after:.3f}x)")
    print(f"Treadle's calls: {treadle.engine_calls()}")
    return 0 if gap.isfinite() and treadle.engine_calls() else 1


if __name__ == "__main__":
    sys.exit(main())
