"""Trains a small GPT twice from the same weights and batches: on numba_fa, and on PyTorch's SDPA.

It needs PyTorch. Without a GPU it takes a few steps of a tiny model in the simulator.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn import functional

import numba_fa

TEXT = (
    b"Attention compares each query with every key before it, and mixes their values. "
    b"FlashAttention does so a tile at a time, and never stores the scores. "
    b"Its backward pass works them out again from one number for each query. "
) * 8
VOCABULARY = 128

Attend = Callable[[Any, Any, Any], Any]
"""(q, k, v) -> causal attention's result. All are (batch, seq, heads, head_dim)."""


class Setup(NamedTuple):
    device: str
    layers: int
    heads: int
    head_dim: int
    batch: int
    seq: int
    steps: int
    learning_rate: float


ON_GPU = Setup("cuda", 2, 4, 64, batch=16, seq=128, steps=300, learning_rate=5e-4)
SIMULATED = Setup("cpu", 1, 1, 16, batch=1, seq=64, steps=3, learning_rate=3e-2)


def flash(q: Any, k: Any, v: Any) -> Any:
    return numba_fa.attention(q, k, v, causal=True, backend="cuda" if q.is_cuda else "simulator")


def sdpa(q: Any, k: Any, v: Any) -> Any:
    heads_first = (x.transpose(1, 2) for x in (q, k, v))
    return functional.scaled_dot_product_attention(*heads_first, is_causal=True).transpose(1, 2)


class Gpt:
    def __init__(self, setup: Setup, attend: Attend) -> None:
        width = setup.heads * setup.head_dim

        def normed(*layers: Any) -> Any:
            return nn.Sequential(nn.LayerNorm(width), *layers)

        def block() -> Any:
            to_qkv = normed(nn.Linear(width, 3 * width))
            mlp = normed(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
            return nn.ModuleList([to_qkv, nn.Linear(width, width), mlp])

        self.attend, self.heads = attend, setup.heads
        self.of_token = nn.Embedding(VOCABULARY, width)
        self.of_position = nn.Embedding(setup.seq, width)
        self.blocks = [block() for _ in range(setup.layers)]
        self.to_logits = normed(nn.Linear(width, VOCABULARY))
        parts = [self.of_token, self.of_position, *self.blocks, self.to_logits]
        self.parameters = list(nn.ModuleList(parts).to(setup.device).parameters())

    def logits(self, tokens: Any) -> Any:
        """(batch, seq) integers in, (batch, seq, VOCABULARY) out."""
        x = self.of_token(tokens) + self.of_position.weight
        for to_qkv, from_heads, mlp in self.blocks:
            q, k, v = to_qkv(x).unflatten(-1, (3, self.heads, -1)).unbind(2)
            x = x + from_heads(self.attend(q, k, v).flatten(2))
            x = x + mlp(x)
        return self.to_logits(x)


def train(setup: Setup, attend: Attend) -> list[float]:
    """The loss at each step."""
    torch.manual_seed(0)
    model = Gpt(setup, attend)
    optimizer = torch.optim.AdamW(model.parameters, setup.learning_rate)
    starts = torch.randint(len(TEXT) - setup.seq, (setup.steps, setup.batch, 1))
    batches = torch.tensor(list(TEXT))[starts + torch.arange(setup.seq + 1)].to(setup.device)

    losses = []
    for tokens in batches:
        with torch.autocast(setup.device, torch.bfloat16):
            logits = model.logits(tokens[:, :-1])
        loss = functional.cross_entropy(logits.float().flatten(0, 1), tokens[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return torch.stack(losses).tolist()


def main() -> None:
    setup = ON_GPU if torch.cuda.is_available() else SIMULATED
    if setup is SIMULATED:
        print("PyTorch has no GPU, so a tiny model trains in the simulator.")
    ours, theirs = train(setup, flash), train(setup, sdpa)
    print("step  numba_fa    SDPA")
    for step in sorted({*range(0, setup.steps, max(setup.steps // 15, 1)), setup.steps - 1}):
        print(f"{step:4}  {ours[step]:8.4f}  {theirs[step]:6.4f}")


if __name__ == "__main__":
    main()
