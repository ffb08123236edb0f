"""Greedy generation with a paged KV cache, by a tiny transformer with random weights.

It needs only CuPy. Without a GPU it uses NumPy and the simulator.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

import numba_fa

VOCABULARY, LAYERS, HEADS, KV_HEADS, HEAD_DIM = 100, 2, 2, 1, 16
WIDTH = HEADS * HEAD_DIM
PAGES, PAGE_SIZE, MAX_TOKENS = 8, 16, 48

# All prompts follow the prefix, which is stored once. The last outgrows its page as it generates.
PREFIX = list(range(PAGE_SIZE))
PROMPTS = [[42, 17, 99], list(range(50, 58)), list(range(70, 85))]

Attend = Callable[[int, Any, Any, Any], Any]
"""(layer, q, k, v) -> attention's result."""


class Transformer:
    def __init__(self, xp: Any) -> None:
        """`xp` is CuPy or NumPy."""
        random = np.random.default_rng(0)

        def weights(*shape: int) -> Any:
            return xp.asarray(random.normal(0, WIDTH**-0.5, shape).astype(np.float32))

        self.xp = xp
        self.of_token, self.of_position = weights(VOCABULARY, WIDTH), weights(MAX_TOKENS, WIDTH)
        self.to_qkv = weights(LAYERS, WIDTH, (HEADS + 2 * KV_HEADS) * HEAD_DIM)
        self.from_heads, self.up, self.down = weights(3, LAYERS, WIDTH, WIDTH)
        self.to_logits = weights(WIDTH, VOCABULARY)

    def logits(self, tokens: Any, positions: Any, attend: Attend) -> Any:
        """(batch, seq) integers in, (batch, seq, VOCABULARY) out."""
        x = self.of_token[tokens] + self.of_position[positions]
        for layer in range(LAYERS):
            qkv = linear(norm(x), self.to_qkv[layer]).astype(np.float16)
            heads = qkv.reshape(*tokens.shape, -1, HEAD_DIM)
            q, k, v = self.xp.split(heads, [HEADS, HEADS + KV_HEADS], axis=2)
            x = x + linear(attend(layer, q, k, v).reshape(x.shape), self.from_heads[layer])
            x = x + linear(self.xp.maximum(linear(norm(x), self.up[layer]), 0), self.down[layer])
        return linear(norm(x), self.to_logits)


def linear(x: Any, weights: Any) -> Any:
    return (x[..., None] * weights).sum(-2)  # CuPy's `@` would need cuBLAS installed


def norm(x: Any) -> Any:
    return x / (x * x).mean(-1, keepdims=True) ** 0.5


class Sequence:
    """How many of its tokens are cached, and in which pages."""

    def __init__(self, shared_pages: list[int]) -> None:
        """Shared pages must be full, since nothing may be appended to them."""
        self.pages = list(shared_pages)
        self.length = len(shared_pages) * PAGE_SIZE


class PagedCache:
    def __init__(self, model: Transformer, backend: Any) -> None:
        self.model, self.backend = model, backend
        self.k, self.v = model.xp.empty(
            (2, LAYERS, PAGES, PAGE_SIZE, KV_HEADS, HEAD_DIM), "float16"
        )
        self.free_pages = list(range(PAGES))

    def extend(self, sequences: list[Sequence], tokens: list[list[int]]) -> Any:
        """Add equally many tokens to each sequence, and return the logits of each one's next."""
        xp, new = self.model.xp, len(tokens[0])
        lengths = xp.asarray([sequence.length for sequence in sequences])
        table = np.zeros((len(sequences), MAX_TOKENS // PAGE_SIZE), np.int32)
        for row, sequence in zip(table, sequences, strict=True):
            sequence.length += new
            while len(sequence.pages) * PAGE_SIZE < sequence.length:
                sequence.pages.append(self.free_pages.pop())
            row[: len(sequence.pages)] = sequence.pages
        block_table = xp.asarray(table)

        def attend(layer: int, q: Any, k: Any, v: Any) -> Any:
            # Writes k and v to the cache, then attends to everything in it.
            return numba_fa.attention_with_kvcache(
                q,
                self.k[layer],
                self.v[layer],
                k=k,
                v=v,
                cache_seqlens=lengths,
                block_table=block_table,
                causal=True,
                backend=self.backend,
            )

        positions = lengths[:, None] + xp.arange(new)
        return self.model.logits(xp.asarray(tokens), positions, attend)[:, -1]


def generate(cache: PagedCache, steps: int) -> Any:
    """The logits, as (prompt, step, VOCABULARY). The largest of each step names its token."""
    xp = cache.model.xp
    prefix = Sequence([])
    cache.extend([prefix], [PREFIX])

    # The prompts differ in length, so they go in one by one. Then all advance together.
    sequences = [Sequence(prefix.pages) for _ in PROMPTS]
    firsts = [cache.extend([s], [prompt]) for s, prompt in zip(sequences, PROMPTS, strict=True)]
    logits = [xp.concatenate(firsts)]
    while len(logits) < steps:
        logits.append(cache.extend(sequences, logits[-1].argmax(-1)[:, None].tolist()))
    return xp.stack(logits, axis=1)


def main() -> None:
    try:
        import cupy

        cupy.cuda.runtime.getDeviceCount()  # raises if there is none
        xp, backend = cupy, "cuda"
    except (ImportError, RuntimeError):
        print("CuPy or a GPU is missing, so this runs in the simulator.")
        xp, backend = np, "simulator"

    cache = PagedCache(Transformer(xp), backend)
    for prompt, tokens in zip(PROMPTS, generate(cache, steps=4).argmax(-1).tolist(), strict=True):
        print(f"The prefix and {len(prompt):2} tokens -> {tokens}")
    print(f"{PAGES - len(cache.free_pages)} pages are in use, one of them by every sequence.")


if __name__ == "__main__":
    main()
