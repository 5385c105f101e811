"""Train a small mixture of experts, on the GPU if there is one, and then run it in FP8."""

import sys

import torch
from torch import Tensor, nn

import treadle

TOKENS, HIDDEN, WIDTH, EXPERTS, TOP_K, STEPS = 256, 128, 128, 8, 2, 30


class Mixture(nn.Module):  # type: ignore[misc]
    """Each expert's weights lie as those of `nn.Linear` do."""

    def __init__(self) -> None:
        super().__init__()
        self.router = nn.Linear(HIDDEN, EXPERTS, bias=False)
        self.gate_and_up = nn.Parameter(torch.randn(EXPERTS, 2 * WIDTH, HIDDEN) * HIDDEN**-0.5)
        self.down = nn.Parameter(torch.randn(EXPERTS, HIDDEN, WIDTH) * WIDTH**-0.5)

    def forward(self, x: Tensor) -> Tensor:
        w1, w2 = self.gate_and_up.mT, self.down.mT
        out: Tensor = treadle.moe(x, w1, w2, logits=self.router(x), top_k=TOP_K)
        return out


def main() -> int:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    layer, x = Mixture().to(device), torch.randn(TOKENS, HIDDEN, device=device)
    target = x.roll(1, -1).tanh()
    optimizer = torch.optim.Adam(layer.parameters(), lr=3e-3)
    losses = []
    for _ in range(STEPS):
        with torch.autocast(device, torch.bfloat16):
            loss = nn.functional.mse_loss(layer(x).float(), target)
        optimizer.zero_grad()
        torch.autograd.backward(loss)
        optimizer.step()
        losses.append(loss.item())
    print(f"loss: {losses[0]:.3f} at first, {losses[-1]:.3f} after {STEPS} steps on {device}")

    with torch.no_grad():
        weights = layer.gate_and_up, layer.down
        w1, w2 = (treadle.quantize(w, "fp8", block=(128, 128)).mT for w in weights)
        out = treadle.moe(x.bfloat16(), w1, w2, logits=layer.router(x), top_k=TOP_K)
        in_fp8 = nn.functional.mse_loss(out.float(), target).item()
    print(f"loss in FP8: {in_fp8:.3f}")
    return 0 if max(losses[-1], in_fp8) < losses[0] / 4 else 1


if __name__ == "__main__":
    sys.exit(main())
