"""The reference for sequences of any lengths, packed end to end."""

from typing import Any, Unpack

import numpy as np

from .formula import Formula, Options
from .inputs import Array, floats, integers, shapes_match


def attention_varlen(
    q: Any,
    k: Any,
    v: Any,
    cu_seqlens_q: Any,
    cu_seqlens_k: Any,
    *,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    return_lse: bool = False,
    **options: Unpack[Options],
) -> Any:
    """Compute `numba_fa.attention_varlen`. Each `max_seqlen` defaults to the longest length."""
    q, k, v = as_one_sequence(q, k, v)
    _, heads, total, _ = q.shape
    starts, longest = (cu_seqlens_q, cu_seqlens_k), (max_seqlen_q, max_seqlen_k)
    slices, shape = split_sequences(q, k, starts, longest, options)
    formula = Formula(options, shape)

    out, lse = np.zeros((total, heads, v.shape[3])), np.full((heads, total), -np.inf)
    if formula.sinks is not None:  # also for the queries after the last sequence, which see no key
        lse[:] = formula.sinks[:, None]
    for b, (rows, columns) in enumerate(slices):
        own_out, own_lse = formula.attend(q[:, :, rows], k[:, :, columns], v[:, :, columns], b)
        out[rows], lse[:, rows] = own_out[0].swapaxes(0, 1), own_lse[0]
    return (out, lse) if return_lse else out


def as_one_sequence(q: Any, k: Any, v: Any) -> tuple[Array, Array, Array]:
    """Check q, k and v, and return them as float64 (1, heads, total, head_dim) arrays."""
    q, k, v = map(floats, (q, k, v))
    shapes = f"q is {q.shape}, k is {k.shape} and v is {v.shape}"
    if {q.ndim, k.ndim, v.ndim} != {3}:
        raise ValueError(f"{shapes}; pass all as (total, heads, head_dim)")
    q, k, v = (x.swapaxes(0, 1)[None] for x in (q, k, v))
    if not shapes_match(q, k, v):
        raise ValueError(f"{shapes}, which do not belong together")
    return q, k, v


def split_sequences(
    q: Array,
    k: Array,
    starts: tuple[Any, Any],
    longest: tuple[int | None, int | None],
    options: Any,
) -> tuple[list[tuple[slice, slice]], tuple[int, int, int, int]]:
    """Return each sequence's query and key slices, and a shape that holds all their scores."""
    q_starts = integers("cu_seqlens_q", starts[0], None)
    k_starts = integers("cu_seqlens_k", starts[1], len(q_starts))
    queries = longest_length("q", q_starts, q.shape[2], longest[0], options)
    keys = longest_length("k", k_starts, k.shape[2], longest[1], options)
    batch = len(q_starts) - 1
    slices = [(slice(*q_starts[b : b + 2]), slice(*k_starts[b : b + 2])) for b in range(batch)]
    return slices, (batch, q.shape[1], queries, keys)


def longest_length(side: str, starts: Array, total: int, given: int | None, options: Any) -> int:
    if all(options.get(name) is None for name in ("mask", "bias", "mask_mod")):
        given = None  # without these options, a maximum length is only a hint
    lengths = np.diff(starts)
    if not len(starts) or starts[0] != 0 or (lengths < 0).any() or starts[-1] > total:
        raise ValueError(
            f"cu_seqlens_{side} is {starts}; start at 0, never decrease, and end by {total}"
        )
    longest = int(lengths.max(initial=0))
    if given is not None and given < longest:
        raise ValueError(
            f"max_seqlen_{side} is {given}; use the longest length, {longest}, or more"
        )
    return longest if given is None else given
