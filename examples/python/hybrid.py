"""Run a small Qwen3-Next, whose layers are mostly gated delta nets, on Treadle.

The weights are random. It takes a training step and decodes a few tokens, first on transformers'
own PyTorch code and then on Treadle, and fails unless the two agree.
"""

import sys
from typing import Any

import torch
from transformers import Qwen3NextConfig
from transformers.models.qwen3_next import modeling_qwen3_next as modeling

import treadle
import treadle.fla

PROMPT, DECODED = 70, 4


def convolve(x: Any, weight: Any, bias: Any, activation: Any, **_: Any) -> Any:
    return treadle.causal_conv1d(x, weight, bias, activation=activation)


def convolve_token(x: Any, state: Any, weight: Any, bias: Any, activation: Any) -> Any:
    out = treadle.causal_conv1d_update(x[..., 0], state, weight, bias, activation=activation)
    return out[..., None]


def use_treadle() -> None:
    """Replace the module's functions, so that one process can run both.

    For the delta rule it is enough to call `treadle.fla.install()` before importing the model.
    """
    modeling.causal_conv1d_fn = convolve
    modeling.causal_conv1d_update = convolve_token
    modeling.torch_chunk_gated_delta_rule = treadle.fla.chunk_gated_delta_rule
    modeling.torch_recurrent_gated_delta_rule = treadle.fla.fused_recurrent_gated_delta_rule


def run(model: modeling.Qwen3NextForCausalLM, tokens: torch.Tensor) -> dict[str, torch.Tensor]:
    model.zero_grad()
    trained = model(tokens, labels=tokens, use_cache=False)
    trained.loss.backward()
    with torch.no_grad():
        cache = model(tokens[:, :PROMPT], use_cache=True).past_key_values
        steps = [model(x, past_key_values=cache).logits for x in tokens[:, PROMPT:].split(1, 1)]
    layer = model.model.layers[0].linear_attn
    return {
        "logits": trained.logits.detach(),
        "gradients": torch.cat([weight.grad.flatten() for weight in layer.parameters()]),
        "decoded logits": torch.cat(steps, 1),
    }


def main() -> int:
    config = Qwen3NextConfig(
        vocab_size=256,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        layer_types=["linear_attention", "full_attention"],
        mlp_only_layers=[0, 1],
        num_attention_heads=2,
        num_key_value_heads=1,
        head_dim=32,
        linear_num_key_heads=2,
        linear_num_value_heads=4,
        linear_key_head_dim=32,
        linear_value_head_dim=32,
        initializer_range=0.1,
    )
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = modeling.Qwen3NextForCausalLM(config)
        tokens = torch.randint(config.vocab_size, (2, PROMPT + DECODED))

    stock = run(model, tokens)
    use_treadle()
    ours = run(model, tokens)
    errors = {name: float((ours[name] - x).norm() / x.norm()) for name, x in stock.items()}
    for name, error in errors.items():
        print(f"{name}: relative error {error:.1e}")
    print(f"Treadle's calls: {treadle.engine_calls()}")
    return 0 if all(error < 1e-3 for error in errors.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
