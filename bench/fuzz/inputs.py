"""Draws what all forms of attention need: Q, K and V, lengths, and NaN where nothing may read."""

from typing import Any

import numpy as np

from numba_fa.reference.formula import Formula
from numba_fa.reference.inputs import Array

from . import data
from .case import Case
from .variants import Random


def draw_inputs(rng: Random, case: Case) -> list[Array]:
    """Return q, k, v and dout as (batch, seq, heads, head_dim), every sequence at its longest."""
    variant, (batch, kv_heads, _, queries, keys) = case.variant, case.sizes
    rows, columns = (batch, queries, case.sizes.heads), (batch, keys, kv_heads)
    q, k = (rng.standard_normal((*x, variant.head_dim)) for x in (rows, columns))
    dout, v = (rng.standard_normal((*x, variant.head_dim_v)) for x in (rows, columns))
    case.notes |= {"scores": rng.pick(*data.SCORES), "values": rng.pick(*data.VALUES)}
    scale = case.arguments.get("scale", variant.head_dim**-0.5)
    data.shape_scores(rng, case.notes["scores"], q, k, scale)
    data.shape_values(rng, case.notes["values"], v, dout, variant.dtype)
    if case.notes["values"] == "huge":  # dropout's gain must not take the exact output out of range
        v *= 1 - case.arguments.get("dropout", 0)
    if variant.is_latent:
        v = k[..., : variant.head_dim_v]
    return [data.rounded(x, variant.dtype) for x in (q, k, v, dout)]


def visible(case: Case, b: int, queries: int, keys: int) -> Array:
    """Return what `causal`, `window` and `key_range` let the queries of sequence `b` see."""
    band: Any = {x: case.arguments[x] for x in ("causal", "window") if x in case.arguments}
    return Formula(band, (1, 1, queries, keys)).band(queries, keys) & in_range(case, b, keys)


def in_range(case: Case, b: int, keys: int) -> Array:
    first, end = case.arguments["key_range"][b] if "key_range" in case.arguments else (0, keys)
    return (first <= np.arange(keys)) & (np.arange(keys) < end)


def with_nan(x: Array, tokens: Array) -> Array:
    x = x.copy()
    x[tokens] = np.nan
    return x


def poison_idle_queries(rng: Random, case: Case, idle: Array) -> None:
    """Put NaN in the queries that see no key, in some cases."""
    if rng.chance(0.3) and idle.any():
        case.notes["nan_in_idle_queries"] = True
        case.actual["q"] = with_nan(case.actual.get("q", case.arguments["q"]), idle)


def draw_lengths(rng: Random, batch: int, shortest: int, longest: int) -> Array:
    def length() -> int:
        near = max(longest - rng.between(0, 20), shortest)
        return rng.pick(longest, longest, near, rng.between(shortest, longest), shortest)

    if batch and rng.chance(0.35):  # one long sequence among short ones gets the most splits
        lengths = [
            shortest + int(rng.log_uniform(1, longest - shortest + 1)) - 1 for _ in range(batch)
        ]
        lengths[rng.integers(batch)] = longest
        return np.array(lengths)
    return np.array([length() for _ in range(batch)], int)


def packed(x: Array, lengths: Array, spare: int) -> tuple[Array, Array]:
    """Return each sequence's first tokens in a row, then padding: once of zeros, once of NaN."""
    tokens = x[np.arange(x.shape[1]) < lengths[:, None]]
    whole = np.concatenate([tokens, np.zeros((spare, *x.shape[2:]), x.dtype)])
    return whole, with_nan(whole, np.arange(len(whole)) >= len(tokens))
