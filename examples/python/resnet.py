"""Run a pretrained ResNet's convolutions and pooling on Treadle, and compare its logits.

Each batch norm is folded into its convolution, whose kernel also adds the shortcut and applies the
ReLU. It needs transformers, and runs in float16 on a GPU and in float32 without one.
"""

import argparse
import copy
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
import transformers
from torch import Tensor

import treadle

Layer = Callable[..., Tensor]


def folded(module: Any, dtype: torch.dtype, activation: str | None = "relu") -> Layer:
    conv, norm = module.convolution, module.normalization
    scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
    weight = (conv.weight * scale[:, None, None, None]).to(dtype, memory_format=torch.channels_last)
    bias = norm.bias - norm.running_mean * scale
    options = {"stride": conv.stride, "padding": conv.padding, "activation": activation}
    return lambda x, residual=None: treadle.conv(x, weight, bias, residual=residual, **options)


def block(module: Any, dtype: torch.dtype) -> Layer:
    *layers, last = (folded(layer, dtype) for layer in module.layer)
    projects = not isinstance(module.shortcut, torch.nn.Identity)
    shortcut = folded(module.shortcut, dtype, None) if projects else module.shortcut

    def forward(x: Tensor) -> Tensor:
        residual = shortcut(x)
        for layer in layers:
            x = layer(x)
        return last(x, residual)

    return forward


def on_treadle(model: Any, dtype: torch.dtype) -> Layer:
    stem = folded(model.resnet.embedder.embedder, dtype)
    blocks = [block(x, dtype) for stage in model.resnet.encoder.stages for x in stage.layers]

    def forward(images: Tensor) -> Tensor:
        x = treadle.max_pool(stem(images.to(dtype)), 3, stride=2, padding=1)
        for one in blocks:
            x = one(x)
        logits: Tensor = model.classifier(treadle.avg_pool(x, x.shape[2:]).float())
        return logits

    return forward


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="microsoft/resnet-50", help="a hub name or a folder")
    parser.add_argument("--tiny", action="store_true", help="a small model with random weights")
    args = parser.parse_args(arguments)
    torch.manual_seed(0)
    kind: Any = transformers.ResNetForImageClassification
    if args.tiny:
        sizes: dict[str, Any] = {"embedding_size": 16, "hidden_sizes": [32, 64], "depths": [1, 2]}
        model = kind(transformers.ResNetConfig(**sizes))
    else:
        model = kind.from_pretrained(args.model)
    model.eval().requires_grad_(False)

    # Smooth noise, which keeps the activations in the range that photographs give.
    side = 64 if args.tiny else 224
    images = torch.nn.functional.interpolate(torch.randn(2, 3, 16, 16), side, mode="bicubic")
    wanted = model(images).logits
    on_gpu = torch.cuda.is_available()
    device, dtype = ("cuda", torch.float16) if on_gpu else ("cpu", torch.float32)
    logits = on_treadle(copy.deepcopy(model).to(device), dtype)(images.to(device)).cpu()

    error = float((logits - wanted).abs().max() / wanted.abs().max())
    print(f"classes: {logits.argmax(1).tolist()}, and with PyTorch {wanted.argmax(1).tolist()}")
    print(f"greatest error of a logit: {error:.1e} of the greatest, in {dtype}")
    print(f"calls: {treadle.engine_calls()}")
    return 0 if error < (2e-2 if on_gpu else 1e-4) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
