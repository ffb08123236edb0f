"""Packed queries against a paged cache, by way of a batch of equal ones."""

import math
import numbers
import os
from itertools import pairwise
from typing import Any, NamedTuple

import torch

from .. import attention_with_kvcache
from ._flash_arguments import check_integers, check_tensor


class Packing(NamedTuple):
    starts: Any
    longest: Any

    def check(self, side: str, batch: int, q: Any, total: float) -> None:
        """The values as `attention_varlen` checks them: where that is free, or asked for."""
        check_integers(f"cu_seqlens_{side}", self.starts, batch + 1, q)
        if not isinstance(self.longest, numbers.Integral) or int(self.longest) < 0:
            raise ValueError(f"max_seqlen_{side} is {self.longest!r}; use the longest length")
        if q.is_cuda and os.environ.get("NUMBA_FA_CHECK", "") in ("", "0"):
            return
        starts = self.starts.tolist()
        fits = all(0 <= end - start <= int(self.longest) for start, end in pairwise(starts))
        if starts[0] or starts[-1] > total or not fits:
            raise ValueError(
                f"cu_seqlens_{side} is {starts}; start at 0, stay within {side}, and take steps of "
                f"0 to max_seqlen_{side}, which is {self.longest}"
            )


def attend_to_pages(
    q: Any, k: Any, v: Any, queries: Packing, keys: Packing, table: Any, **options: Any
) -> tuple[Any, Any]:
    """The output and the log-sum-exp. Padding goes before the queries, which keeps the diagonal."""
    check_tensor("block_table", table, 2)
    batch, tokens = len(table), len(q)
    queries.check("q", batch, q, tokens)
    keys.check("k", batch, q, math.inf)  # the pages limit each sequence, and not their sum

    ends = queries.starts[1:].long()
    rows = ends[:, None] + torch.arange(-min(int(queries.longest), tokens), 0, device=q.device)
    out, lse = attention_with_kvcache(
        q[rows.clamp(0, tokens - 1)],
        k,
        v,
        cache_seqlens=keys.starts.diff(),
        block_table=table,
        return_lse=True,
        **options,
    )

    # The padding's results all land in one spare row. Tokens after the last sequence get none.
    is_real = (rows >= queries.starts[:-1, None].clamp(min=0)) & (rows < tokens)
    rows = rows.where(is_real, tokens)
    packed_out = out.new_zeros((tokens + 1, *out.shape[2:]))
    packed_lse = lse.new_full((tokens + 1, q.shape[1]), -math.inf)
    packed_out[rows], packed_lse[rows] = out, lse.transpose(1, 2)
    return packed_out[:tokens], packed_lse[:tokens].T.contiguous()
