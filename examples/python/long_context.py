"""Train a small hybrid model whose tokens and experts are spread over processes.

    torchrun --standalone --nproc-per-node 2 examples/python/long_context.py

Each rank also trains the whole model alone, and the losses must agree. With a GPU for each
process it uses NCCL, and otherwise Gloo.
"""

import os
import sys
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from treadle import distributed
from treadle.distributed import Shards

DOCUMENTS = [150, 37, 9, 60]
VOCABULARY, HEADS, HEAD_SIZE, EXPERTS, STEPS = 32, 2, 64, 6, 6
WIDTH = HEADS * HEAD_SIZE


class Model(nn.Module):  # type: ignore[misc]
    """A convolution, linear attention, softmax attention and a mixture of experts."""

    def __init__(self, group: Any) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.group = group
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.filters = nn.Parameter(torch.randn(WIDTH, 4) / 2)
        self.gates = nn.Linear(WIDTH, 2 * HEADS)
        self.projections = nn.ModuleList(nn.Linear(WIDTH, 3 * WIDTH) for _ in range(2))
        self.router = nn.Linear(WIDTH, EXPERTS)
        self.head = nn.Linear(WIDTH, VOCABULARY)
        self.experts = nn.ParameterList(
            (torch.randn(EXPERTS, WIDTH, columns) * WIDTH**-0.5)
            .tensor_split(dist.get_world_size(group))[dist.get_rank(group)]
            .clone()
            for columns in (2 * WIDTH, WIDTH)
        )

    def forward(self, tokens: Tensor, shards: Shards) -> Tensor:
        def split(projection: nn.Module, x: Tensor) -> Any:
            return projection(x).unflatten(-1, (3, HEADS, HEAD_SIZE)).unbind(2)

        x = self.embedding(tokens)
        mixed = distributed.causal_conv1d(x.mT, self.filters, shards=shards).mT
        beta, decay = self.gates(x).chunk(2, -1)
        q, k, v = split(self.projections[0], mixed)
        x = x + distributed.delta_rule(
            q, k, v, beta, shards=shards, decay=decay, normalize_qk=True,
            beta_activation="sigmoid", decay_activation="softplus",
        ).flatten(2)  # fmt: skip
        q, k, v = split(self.projections[1], x)
        x = x + distributed.attention(q, k, v, shards=shards, causal=True).flatten(2)
        w1, w2 = self.experts
        x = x + distributed.moe(x, w1, w2, group=self.group, logits=self.router(x), top_k=2)
        logits: Tensor = self.head(x)
        return logits


def train(group: Any, device: str) -> list[float]:
    model, shards = Model(group).to(device), Shards(DOCUMENTS, group)
    text = torch.arange(sum(DOCUMENTS) + 1, device=device)[None] ** 2 // 7 % VOCABULARY
    tokens, labels = shards.shard(text[:, :-1]), shards.shard(text[:, 1:])
    replicated = [x for name, x in model.named_parameters() if not name.startswith("experts")]
    losses = []
    for _ in range(STEPS):
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            logits = model(tokens, shards)[0].float()
        # The loss is the sum of the ranks' parts, and so is a replicated weight's gradient.
        loss = nn.functional.cross_entropy(logits, labels[0], reduction="sum") / sum(DOCUMENTS)
        model.zero_grad()
        loss.backward()
        with torch.no_grad():
            for part in (loss, *(x.grad for x in replicated)):
                dist.all_reduce(part, group=group)
            for x in model.parameters():
                x -= 0.3 * x.grad
        losses.append(loss.item())
    return losses


def main() -> int:
    gpus = torch.cuda.device_count()
    if gpus:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % gpus)
    backend = "nccl" if gpus >= int(os.environ["LOCAL_WORLD_SIZE"]) else "gloo"
    dist.init_process_group(backend, timeout=timedelta(minutes=3))
    alone = dist.new_subgroups(1)[0]
    runs = [train(group, "cuda" if gpus else "cpu") for group in (None, alone)]
    losses = list(zip(*runs, strict=True))
    if dist.get_rank() == 0:
        print(f"step  on {dist.get_world_size()} ranks  alone")
        for step, (spread, whole) in enumerate(losses):
            print(f"{step:4}  {spread:10.4f}  {whole:.4f}")
    dist.destroy_process_group()
    return 0 if all(abs(spread - whole) < 0.02 for spread, whole in losses) else 1


if __name__ == "__main__":
    sys.exit(main())
