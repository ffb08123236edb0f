"""Runs SDPA's jagged nested tensors as a packed batch."""

from typing import Any

import torch

from .. import attention_varlen


def attend_jagged(
    query: Any, key: Any, value: Any, enable_gqa: bool, options: dict[str, Any]
) -> Any:
    """Attend to tensors of (batch, heads, jagged seq, head_dim), or of the same without heads."""
    q, k, v = _packed("query", query), _packed("key", key), _packed("value", value)
    if not (query.ndim == key.ndim == value.ndim and key.shape[-2] == value.shape[-2]):
        raise ValueError(
            f"query is {tuple(query.shape)}, key is {tuple(key.shape)} and value is "
            f"{tuple(value.shape)}; use as many axes in each, and the same offsets in key and value"
        )
    if q.shape[1] != k.shape[1] and not enable_gqa:
        raise ValueError(
            f"query has {q.shape[1]} heads and key has {k.shape[1]}; pass enable_gqa=True"
        )
    out = attention_varlen(q, k, v, query.offsets(), key.offsets(), **options)
    # The very same offsets give the result the query's jagged size, so that the two can be added.
    out = torch.nested.nested_tensor_from_jagged(
        out if query.ndim == 4 else out[:, 0],
        query.offsets(),
        min_seqlen=query._maybe_min_seqlen,
        max_seqlen=query._maybe_max_seqlen,
    )
    return out.transpose(1, 2) if query.ndim == 4 else out


def _packed(name: str, x: Any) -> Any:
    """Return the values as (total_tokens, heads, head_dim)."""
    if x.layout != torch.jagged:
        raise TypeError(
            f"{name} has the layout {x.layout}; pass three dense tensors, or three nested ones "
            "with the layout torch.jagged"
        )
    if x.ndim not in (3, 4) or x._ragged_idx != x.ndim - 2:
        raise ValueError(f"{name} is {tuple(x.shape)}; use (batch, heads, jagged seq, head_dim)")
    if x.lengths() is not None:
        raise ValueError(f"{name} has gaps between its sequences; make it contiguous first")
    return x.values().transpose(0, 1) if x.ndim == 4 else x.values()[:, None]
