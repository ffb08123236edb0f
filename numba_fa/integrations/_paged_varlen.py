"""Packed queries against a paged cache, by way of a batch of equal ones."""

import math
from typing import Any

import torch

from .. import attention_with_kvcache
from ._flash_arguments import check_integers, check_tensor


def attend_to_pages(
    q: Any, k: Any, v: Any, starts_q: Any, starts_k: Any, longest: int, table: Any, **options: Any
) -> tuple[Any, Any]:
    """The output and the log-sum-exp. Padding goes before the queries, which keeps the diagonal."""
    check_tensor("block_table", table, 2)
    batch, tokens = len(table), len(q)
    check_integers("cu_seqlens_q", starts_q, batch + 1, q)
    check_integers("cu_seqlens_k", starts_k, batch + 1, q)
    if not isinstance(longest, int) or longest < 0:
        raise ValueError(f"max_seqlen_q is {longest!r}; use the most queries in a sequence")

    ends = starts_q[1:].long()
    rows = ends[:, None] + torch.arange(-min(longest, tokens), 0, device=q.device)
    out, lse = attention_with_kvcache(
        q[rows.clamp(0, tokens - 1)],
        k,
        v,
        cache_seqlens=starts_k.diff(),
        block_table=table,
        return_lse=True,
        **options,
    )

    # The padding's results all land in one spare row. Tokens after the last sequence get none.
    is_real = (rows >= starts_q[:-1, None].clamp(min=0)) & (rows < tokens)
    rows = rows.where(is_real, tokens)
    packed_out = out.new_zeros((tokens + 1, *out.shape[2:]))
    packed_lse = lse.new_full((tokens + 1, q.shape[1]), -math.inf)
    packed_out[rows], packed_lse[rows] = out, lse.transpose(1, 2)
    return packed_out[:tokens], packed_lse[:tokens].T.contiguous()
