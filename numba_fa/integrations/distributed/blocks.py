"""Cuts the attention of some queries to some keys down to the one call that covers it."""

from bisect import bisect_right
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import attention, attention_backward, attention_varlen
from ...spec.scalars import Window

_SEED_STEP = 0x9E3779B97F4A7C15  # this is odd and large, so nearby seeds share no block's seed


class Block(NamedTuple):
    """One call: its tokens among the given queries and keys, and its own options."""

    rows: slice
    keys: slice
    options: dict[str, Any]
    starts: list[int] | None  # of its documents, if it has several

    def forward(self, q: Tensor, k: Tensor, v: Tensor, **more: Any) -> tuple[Tensor, Tensor]:
        q, k, v, options = q[:, self.rows], k[:, self.keys], v[:, self.keys], self.options | more
        if self.starts is None:
            return attention(q, k, v, return_lse=True, **options)
        out, lse = attention_varlen(
            q[0], k[0], v[0], return_lse=True, **self._packing(q), **options
        )
        return out[None], lse[None]

    def backward(self, dout: Tensor, *saved: Tensor, sinks: Tensor | None) -> tuple[Tensor, ...]:
        """Return its terms of dq, dk, dv and any dsinks, given the `out` and `lse` of all keys."""
        q, k, v, out, lse = saved
        rows, keys = self.rows, self.keys
        arrays = dout[:, rows], q[:, rows], k[:, keys], v[:, keys], out[:, rows], lse[..., rows]
        options: Any = self.options | {"sinks": sinks, "return_dsinks": sinks is not None}
        options["deterministic"] |= torch.are_deterministic_algorithms_enabled()
        if self.starts is None:
            return attention_backward(*arrays, **options)
        made = attention_backward(*(x[0] for x in arrays), **options | self._packing(q))
        return *(x[None] for x in made[:3]), *made[3:]

    def _packing(self, q: Tensor) -> dict[str, Any]:
        starts = torch.tensor(self.starts, dtype=torch.int32).to(q.device, non_blocking=True)
        return {"cu_seqlens_q": starts, "cu_seqlens_k": starts}


class Pattern(NamedTuple):
    """This says which keys each query of the whole sequence sees, and how it attends to them."""

    window: Window  # a causal mask has a right side of 0
    starts: list[int]  # of the documents, and then the sequence's end
    seed: int
    options: dict[str, Any]  # those that all blocks share

    def block(self, rows: range, keys: range, number: int) -> Block | None:
        """Return the call for two runs of tokens that are equal or apart, or None if it is empty.

        Each `number` drops other weights.
        """
        options = self.options | {"seed": (self.seed + number * _SEED_STEP) % 2**64}
        if rows == keys:
            inner = [x - rows.start for x in self.starts if rows.start < x < rows.stop]
            starts = [0, *inner, len(rows)] if inner else None
            return Block(slice(None), slice(None), options | {"window": self.window}, starts)

        # Only the document in which the later run begins can reach into both.
        document = bisect_right(self.starts, max(rows.start, keys.start))
        start, end = self.starts[document - 1 : document + 1]
        left, right = (self.starts[-1] if x is None else x for x in self.window)
        q_start, q_end = max(rows.start, start, keys.start - right), min(rows.stop, end)
        k_start, k_end = max(keys.start, start, q_start - left), min(keys.stop, end)
        q_end, k_end = min(q_end, k_end + left), min(k_end, q_end + right)
        if q_start >= q_end or k_start >= k_end:
            return None
        # A call measures its window from the diagonal that ends in its last query and key.
        shift = q_end - k_end
        options["window"] = (
            left - shift if q_end - 1 - k_start > left else None,
            right + shift if k_end - 1 - q_start > right else None,
        )
        own_rows = slice(q_start - rows.start, q_end - rows.start)
        return Block(own_rows, slice(k_start - keys.start, k_end - keys.start), options, None)
