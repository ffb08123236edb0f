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
    window: tuple[int | None, int | None] | None = None,
    softcap: float | None = None,
    layout: Literal["bshd", "bhsd"] = "bshd",
    return_lse: bool = False,
) -> Any:
    """`numba_fa.attention` for host arrays, with float64 results. It stores all the scores."""
    if layout not in ("bshd", "bhsd"):
        raise ValueError(f'layout is {layout!r}; use "bshd" or "bhsd"')
    if causal not in (False, True, "bottom_right", "top_left"):
        raise ValueError(f'causal is {causal!r}; use False, True, "bottom_right" or "top_left"')
    left, right = (None, None) if window is None else window
    if any(side is not None and side < 0 for side in (left, right)):
        raise ValueError(f"window is {window!r}; use sides of 0 or more, or None")
    if softcap is not None and not 0 < softcap < np.inf:
        raise ValueError(f"softcap is {softcap!r}; use a finite number above 0, or None")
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
    visible = _visible(q.shape[2], k.shape[2], causal == "top_left", left, 0 if causal else right)
    out, lse = _attend(q, k, v, scale, softcap, visible)

    if one_head:
        out, lse = out[0, 0], lse[0, 0]
    elif layout == "bshd":
        out = np.ascontiguousarray(out.swapaxes(1, 2))
    return (out, lse) if return_lse else out


def _visible(
    queries: int, keys: int, top_left: bool, left: int | None, right: int | None
) -> NDArray[np.bool_]:
    diagonal = np.arange(queries) + (0 if top_left else keys - queries)
    ahead = np.arange(keys) - diagonal[:, None]
    return (-ahead <= (np.inf if left is None else left)) & (
        ahead <= (np.inf if right is None else right)
    )


@np.errstate(all="ignore")  # infinities and NaNs have their meanings here
def _attend(
    q: Any, k: Any, v: Any, scale: float, softcap: float | None, visible: NDArray[np.bool_]
) -> tuple[Any, Any]:
    scores = scale * (q @ k.swapaxes(-1, -2))
    if softcap is not None:
        scores = softcap * np.tanh(scores / softcap)
    scores = np.where(visible, scores, -np.inf)
    peak = scores.max(axis=-1, keepdims=True, initial=-np.inf)
    sees_nothing = peak == -np.inf
    weights = np.exp(scores - np.where(sees_nothing, 0, peak))
    total = weights.sum(axis=-1, keepdims=True)
    out = np.where(sees_nothing, 0, weights @ v / total)
    return out, (peak + np.log(total))[..., 0]
