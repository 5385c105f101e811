"""Fine-tune a small pretrained model on a padded batch, with eager attention and with Treadle.

The first run downloads the model, about 270 MB, from the Hugging Face Hub.
"""

import argparse
import sys
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import treadle
import treadle.transformers

TEXTS = [
    "A treadle is a pedal that drives a loom, a lathe or a sewing machine.",
    "The weaver presses it to lift the warp.",
]
STEPS = 3


def fine_tune(name: str, attention: str, batch: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the pretrained model's logits at the real tokens, and the loss of each step."""
    model = AutoModelForCausalLM.from_pretrained(
        name, dtype=torch.float32, attn_implementation=attention
    )
    model.to(batch.input_ids.device).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-5, fused=True)
    is_real = batch.attention_mask.bool()
    labels = batch.input_ids.masked_fill(~is_real, -100)
    logits, losses = [], []
    for _ in range(STEPS):
        # Treadle's GPU engine takes 16-bit inputs.
        with torch.autocast("cuda", torch.bfloat16, enabled=labels.is_cuda):
            result = model(**batch, labels=labels, use_cache=False)
        result.loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        logits.append(result.logits.detach()[is_real].float())
        losses.append(result.loss.detach())
    return logits[0], torch.stack(losses)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="or a path")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    arguments = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(arguments.model, padding_side="right")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    batch = tokenizer(TEXTS, padding=True, return_tensors="pt").to(arguments.device)
    eager_logits, eager_losses = fine_tune(arguments.model, "eager", batch)
    logits, losses = fine_tune(arguments.model, "treadle", batch)

    print("step   eager loss   treadle loss")
    for step in range(STEPS):
        print(f"{step + 1:4} {eager_losses[step]:12.5f} {losses[step]:14.5f}")
    logit_gap = (logits - eager_logits).abs().max() / eager_logits.abs().max()
    loss_gap = (losses - eager_losses).abs().max() / eager_losses.max()
    allowed = 1e-4 if arguments.device == "cpu" else 5e-2  # float32 and bfloat16
    print(f"largest gap over largest value: logits {logit_gap:.1e}, losses {loss_gap:.1e}")
    print(f"allowed: {allowed:.0e}")
    print(f"Treadle's calls: {treadle.engine_calls()}")
    return 0 if logit_gap <= allowed and loss_gap <= allowed and treadle.engine_calls() else 1


if __name__ == "__main__":
    sys.exit(main())
