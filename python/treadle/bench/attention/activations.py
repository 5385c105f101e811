"""Q, K and V as a pretrained model's layers see them, with their outliers and sharp peaks."""

from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch

from treadle.bench.attention.work import Inputs

SAMPLES = 4
TOKENS = 1536

# By a name for the layer, from first to last.
Activations = dict[str, Inputs]


def record(model_name: str) -> Activations:
    """Run a causal language model on the CPU over some of Python's manual; keep a few layers."""
    import transformers
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    layers: list[Inputs] = []

    def spy(module: Any, q: Any, k: Any, v: Any, *rest: Any, **options: Any) -> Any:
        tensors = (x.transpose(1, 2).to(torch.bfloat16).contiguous() for x in (q, k, v))
        scale = options.get("scaling")
        layers.append({**dict(zip("qkv", tensors, strict=True)), "causal": True, "scale": scale})
        return sdpa_attention_forward(module, q, k, v, *rest, **options)

    transformers.AttentionInterface.register("treadle_spy", spy)
    model = transformers.AutoModel.from_pretrained(
        model_name, attn_implementation="treadle_spy", dtype=torch.float32
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_name)
    limit = min(TOKENS, getattr(model.config, "max_position_embeddings", TOKENS))
    tokens = tokenizer(topics["types"], truncation=True, max_length=limit, return_tensors="pt")
    with torch.no_grad():
        model(input_ids=tokens.input_ids, use_cache=False)
    if not layers:
        raise ValueError("its layers do not use the attention interface of transformers")
    kept = [round(sample * (len(layers) - 1) / (SAMPLES - 1)) for sample in range(SAMPLES)]
    return {f"{Path(model_name).name} layer {index}": layers[index] for index in kept}


def save(activations: Activations, path: Path) -> None:
    torch.save(activations, path)


def load(path: Path) -> Activations:
    activations: Activations = torch.load(path, map_location="cpu", weights_only=True)
    return activations
