"""The reference for merging the results of attention over separate parts of the keys."""

from typing import Any

import numpy as np

from .inputs import Array, Layout, check_layout, floats


@np.errstate(all="ignore")  # infinities and NaNs are expected
def merge_attention(
    outs: Any, lses: Any, *, layout: Layout = "bshd", out_dtype: Any = None
) -> tuple[Array, Array]:
    """Compute `numba_fa.merge_attention` on host arrays, with float64 results for any out_dtype."""
    check_layout(layout)
    outs, lses = _stacked("outs", outs), _stacked("lses", lses)
    if outs.ndim not in (3, 4, 5):
        raise ValueError(f"outs holds parts of {outs.shape[1:]}; use parts with 2 to 4 axes")
    heads_follow_queries = outs.ndim == 4 or (outs.ndim == 5 and layout == "bshd")
    query_axis = -3 if heads_follow_queries else -2
    outs = outs.swapaxes(query_axis, -2)
    if lses.shape != outs.shape[:-1]:
        raise ValueError(f"lses is {lses.shape} when stacked, and outs needs {outs.shape[:-1]}")

    lses = np.where(lses == np.inf, -np.inf, lses)  # flash-attn marks an empty row with +inf
    lse = np.logaddexp.reduce(lses, axis=0)
    # exp(lses - lse) would be wrong: a huge lse has no bits left for the logarithm of the sum.
    weights = np.exp(lses - lses.max(axis=0))
    terms = (weights / weights.sum(axis=0))[..., None] * outs
    out = np.where(lses[..., None] == -np.inf, 0, terms).sum(axis=0)
    return np.ascontiguousarray(out.swapaxes(query_axis, -2)), lse


def _stacked(name: str, parts: Any) -> Array:
    parts = [floats(part) for part in parts]
    shapes = [part.shape for part in parts]
    if len(set(shapes)) != 1:
        raise ValueError(f"{name} holds {shapes}; pass one or more parts of one shape")
    return np.stack(parts)
