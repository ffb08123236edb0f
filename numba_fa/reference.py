"""Attention by its definition, in float64 NumPy: what the kernels are held against."""

from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

__all__ = ["attention"]


def attention(
    q: Any,
    k: Any,
    v: Any,
    *,
    scale: float | None = None,
    causal: bool | Literal["bottom_right", "top_left"] = False,
    layout: Literal["bshd", "bhsd"] = "bshd",
    return_lse: bool = False,
) -> Any:
    """`numba_fa.attention` for host arrays, with float64 results. It stores all the scores."""
    if layout not in ("bshd", "bhsd"):
        raise ValueError(f'layout is {layout!r}; use "bshd" or "bhsd"')
    if causal not in (False, True, "bottom_right", "top_left"):
        raise ValueError(f'causal is {causal!r}; use False, True, "bottom_right" or "top_left"')
    q, k, v = (np.asarray(x).astype(np.float64, casting="same_kind") for x in (q, k, v))
    shapes = f"q is {q.shape}, k is {k.shape} and v is {v.shape}"
    if {q.ndim, k.ndim, v.ndim} not in ({2}, {4}):
        raise ValueError(f"{shapes}; pass all with four axes, or all as (seq, head_dim)")

    one_head = q.ndim == 2
    if one_head:
        q, k, v = (x[None, None] for x in (q, k, v))
    elif layout == "bshd":
        q, k, v = (x.swapaxes(1, 2) for x in (q, k, v))
    group = q.shape[1] // max(k.shape[1], 1)
    expected_q = k.shape[0], group * k.shape[1], q.shape[2], k.shape[3]
    if q.shape != expected_q or k.shape[:3] != v.shape[:3]:
        raise ValueError(f"{shapes}, which do not belong together in layout {layout!r}")

    k, v = (x.repeat(group, axis=1) for x in (k, v))
    scale = 1 / np.sqrt(q.shape[-1]) if scale is None else scale
    out, lse = _attend(q, k, v, scale, _visible(q.shape[2], k.shape[2], causal))

    if one_head:
        out, lse = out[0, 0], lse[0, 0]
    elif layout == "bshd":
        out = np.ascontiguousarray(out.swapaxes(1, 2))
    return (out, lse) if return_lse else out


def _visible(queries: int, keys: int, causal: bool | str) -> NDArray[np.bool_]:
    if not causal:
        return np.ones((queries, keys), bool)
    return np.tri(queries, keys, 0 if causal == "top_left" else keys - queries, dtype=bool)


@np.errstate(all="ignore")  # infinities and NaNs have their meanings here
def _attend(q: Any, k: Any, v: Any, scale: float, visible: NDArray[np.bool_]) -> tuple[Any, Any]:
    scores = np.where(visible, scale * (q @ k.swapaxes(-1, -2)), -np.inf)
    peak = scores.max(axis=-1, keepdims=True, initial=-np.inf)
    sees_nothing = peak == -np.inf
    weights = np.exp(scores - np.where(sees_nothing, 0, peak))
    total = weights.sum(axis=-1, keepdims=True)
    out = np.where(sees_nothing, 0, weights @ v / total)
    return out, (peak + np.log(total))[..., 0]
