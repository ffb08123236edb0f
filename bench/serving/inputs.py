"""Random tensors for a step, as the keywords of numba_fa's call."""

from itertools import accumulate
from typing import Any

import torch

from .cases import HEAD_DIM, Step

Arguments = dict[str, Any]


def random_arguments(
    step: Step, device: str, head_dim: int = HEAD_DIM, dtype: Any = torch.bfloat16
) -> Arguments:
    """Return those of `attention_with_kvcache`, or of `attention` if the step has no pages."""

    def normal(*shape: int) -> Any:
        return torch.randn(*shape, head_dim, dtype=dtype, device=device)

    def integers(values: list[int]) -> Any:
        return torch.tensor(values, dtype=torch.int32, device=device)

    batch, queries, keys = len(step.requests), max(step.queries), max(step.keys)
    if step.page_size is None:
        k, v = (normal(batch, keys, step.kv_heads) for _ in "kv")
        return {"q": normal(batch, queries, step.heads), "k": k, "v": v}

    counts = [-(-n // step.page_size) for n in step.keys]
    table = torch.zeros(batch, max(counts), dtype=torch.int32, device=device)
    is_used = torch.arange(max(counts), device=device) < integers(counts)[:, None]
    table[is_used] = torch.randperm(sum(counts), dtype=torch.int32, device=device)
    return {
        "q": normal(sum(step.queries), step.heads),
        "k_cache": normal(sum(counts), step.page_size, step.kv_heads),
        "v_cache": normal(sum(counts), step.page_size, step.kv_heads),
        "cache_seqlens": integers(step.keys),
        "block_table": table,
        "cu_seqlens_q": integers([0, *accumulate(step.queries)]),
        "max_seqlen_q": queries,
        "causal": True,
    }


def as_append(step: Step, arguments: Arguments) -> Arguments:
    """Return the keywords that append the queries' own keys again, which changes no result."""
    own = [  # a view would keep each sequence's gathered keys in memory
        [x[0, -queries:].clone() for x in sequence(step, arguments, b)[1:]]
        for b, queries in enumerate(step.queries)
    ]
    k, v = map(torch.cat, zip(*own, strict=True))
    before = arguments["cache_seqlens"] - arguments["cu_seqlens_q"].diff()
    return {"k": k, "v": v, "cache_seqlens": before}


def layers(arguments: Arguments, count: int) -> list[Arguments]:
    """Return the same call so many times, each with K and V at other addresses."""
    names = arguments.keys() & ("k", "v", "k_cache", "v_cache")
    copies = ({name: arguments[name].clone() for name in names} for _ in range(count - 1))
    return [arguments, *(arguments | own for own in copies)]


def sequence(step: Step, arguments: Arguments, b: int) -> list[Any]:
    """Return one sequence's q, k and v as (1, seq, heads, head_dim)."""
    if step.page_size is None:
        return [arguments[name][b : b + 1] for name in "qkv"]
    pages = arguments["block_table"][b].long()
    k, v = (arguments[x][pages].flatten(0, 1)[: step.keys[b]] for x in ("k_cache", "v_cache"))
    return [x[None] for x in (rows_of(step, arguments["q"], b), k, v)]


def rows_of(step: Step, x: Any, b: int) -> Any:
    """Return one sequence's part of q or of the output, as (seq, heads, head_dim)."""
    return x.flatten(0, -3).split(step.queries)[b]
