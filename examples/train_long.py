"""Trains a small GPT on sequences that are spread over several processes.

    torchrun --nproc-per-node 2 examples/train_long.py

Each process takes a GPU, and they talk through NCCL. Without GPUs a tiny model takes a few steps on
gloo, in the simulator. The losses are the same for any number of processes, but for rounding.
"""

import os
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional

from numba_fa.integrations.distributed import context_parallel_attention, shard

TEXT = b"No GPU holds this whole sequence, yet each query sees every key before it. "
VOCABULARY = 128


class Setup(NamedTuple):
    layers: int
    heads: int
    head_dim: int
    seq: int  # this must be a multiple of twice the number of processes
    steps: int
    learning_rate: float


ON_GPUS = Setup(2, 4, 64, seq=24_576, steps=30, learning_rate=1e-3)
SIMULATED = Setup(1, 2, 8, seq=24, steps=6, learning_rate=3e-2)


class Gpt(nn.Module):  # type: ignore[misc]
    def __init__(self, setup: Setup) -> None:
        super().__init__()
        self.heads, width = setup.heads, setup.heads * setup.head_dim

        def normed(*layers: Any) -> Any:
            return nn.Sequential(nn.LayerNorm(width), *layers)

        def block() -> Any:
            mlp = normed(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
            return nn.ModuleList(
                [normed(nn.Linear(width, 3 * width)), nn.Linear(width, width), mlp]
            )

        self.of_token = nn.Embedding(VOCABULARY, width)
        self.of_position = nn.Embedding(setup.seq, width)
        self.blocks = nn.ModuleList(block() for _ in range(setup.layers))
        self.to_logits = normed(nn.Linear(width, VOCABULARY))

    def forward(self, tokens: Any, positions: Any) -> Any:
        """Only attention looks beyond a token, so all else works on this process's shard."""
        x = self.of_token(tokens) + self.of_position(positions)
        for to_qkv, from_heads, mlp in self.blocks:
            q, k, v = to_qkv(x).unflatten(-1, (3, self.heads, -1)).unbind(2)
            backend = "cuda" if q.is_cuda else "simulator"
            heads = context_parallel_attention(q, k, v, causal=True, backend=backend)
            x = x + from_heads(heads.flatten(2))
            x = x + mlp(x)
        return self.to_logits(x)


def train(setup: Setup, device: str) -> None:
    torch.manual_seed(0)  # every process makes the same weights and the same batches
    # Each process's loss is the mean over its tokens, so their gradients are averaged.
    model = nn.parallel.DistributedDataParallel(Gpt(setup).to(device))
    optimizer = torch.optim.AdamW(model.parameters(), setup.learning_rate)
    text, positions = (
        torch.tensor(list(TEXT), device=device),
        torch.arange(setup.seq, device=device),
    )
    for step, start in enumerate(torch.randint(len(TEXT), (setup.steps,)).tolist()):
        tokens, labels = (text[(start + positions + i) % len(TEXT)][None] for i in (0, 1))
        with torch.autocast(device, torch.bfloat16):
            logits = model(shard(tokens), shard(positions, dim=0))
        loss = functional.cross_entropy(logits[0].float(), shard(labels)[0])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        dist.all_reduce(total := loss.detach())
        if dist.get_rank() == 0:
            print(f"step {step:2}  loss {total.item() / dist.get_world_size():.4f}")


def main() -> None:
    if has_gpus := torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if has_gpus else "gloo")
    if not has_gpus and dist.get_rank() == 0:
        print("PyTorch has no GPU, so a tiny model trains in the simulator.")
    train(ON_GPUS if has_gpus else SIMULATED, "cuda" if has_gpus else "cpu")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
