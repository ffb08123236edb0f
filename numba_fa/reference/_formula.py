"""The formula, with every option that shapes the scores."""

from collections.abc import Callable
from itertools import product, starmap
from typing import Any, Literal, TypedDict

import numpy as np

from ._inputs import Array, broadcast, floats


class Options(TypedDict, total=False):
    """The keywords that mean the same in every kind of attention."""

    scale: float | None
    causal: bool | Literal["bottom_right", "top_left"]
    window: tuple[int | None, int | None] | None
    mask: Any
    bias: Any
    softcap: float | None
    alibi_slopes: Any
    sinks: Any
    score_mod: Callable[[float, int, int, int, int], float] | None
    mask_mod: Callable[[int, int, int, int], Any] | None


class Formula:
    """Checked options, for scores of at most `shape`: (batch, heads, seq_q, seq_k)."""

    def __init__(self, options: Options, shape: tuple[int, int, int, int]) -> None:
        if unknown := options.keys() - Options.__optional_keys__:
            raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
        self.scale = options.get("scale")
        self.softcap = options.get("softcap")
        self.score_mod, self.mask_mod = options.get("score_mod"), options.get("mask_mod")
        if self.softcap is not None and not 0 < self.softcap < np.inf:
            raise ValueError(f"softcap is {self.softcap!r}; use a finite number above 0, or None")

        causal, window = options.get("causal", False), options.get("window")
        if causal not in (False, True, "bottom_right", "top_left"):
            raise ValueError(f'causal is {causal!r}; use False, True, "bottom_right" or "top_left"')
        self.top_left = causal == "top_left"
        self.left, self.right = _sides(window, bool(causal))

        self.mask = self.bias = self.slopes = self.sinks = None
        if (mask := options.get("mask")) is not None:
            self.mask = broadcast("mask", np.asarray(mask), shape)
            if self.mask.dtype != bool:
                raise TypeError(f"mask is {self.mask.dtype}; use bool, or pass it as bias")
        if (bias := options.get("bias")) is not None:
            self.bias = broadcast("bias", floats(bias), shape)
        if (slopes := options.get("alibi_slopes")) is not None:
            self.slopes = _per_head("alibi_slopes", slopes, shape[:2], shape[1:2])
        if (sinks := options.get("sinks")) is not None:
            self.sinks = _per_head("sinks", sinks, shape[1:2])

    @np.errstate(all="ignore")  # infinities and NaNs have their meanings here
    def attend(
        self, q: Array, k: Array, v: Array, first_batch: int = 0, real_keys: Array | None = None
    ) -> tuple[Array, Array]:
        """`out` and `lse` of (batch, heads, seq, head_dim) arrays: sequences from `first_batch` on.

        Keys that are not among the (batch, seq_k) `real_keys` are hidden, whatever they hold.
        """
        batch, heads, queries, _ = q.shape
        keys = k.shape[2]
        indices = range(first_batch, first_batch + batch), *map(range, (heads, queries, keys))
        visible = self._visible(indices)
        if real_keys is not None:
            visible = visible & real_keys[:, None, None, :]
            v = np.where(real_keys[:, None, :, None], v, 0)
        if k.shape[1] != heads:
            k, v = (x.repeat(heads // x.shape[1], axis=1) for x in (k, v))
        scores = np.where(visible, self._scores(q, k, indices), -np.inf)

        sinks = -np.inf if self.sinks is None else self.sinks[:, None, None]
        peak = scores.max(axis=-1, keepdims=True, initial=-np.inf)
        sees_nothing = peak == -np.inf
        peak = np.maximum(peak, sinks)
        shift = np.where(peak == -np.inf, 0, peak)
        weights = np.exp(scores - shift)
        total = weights.sum(axis=-1, keepdims=True) + np.exp(sinks - shift)
        out = np.where(sees_nothing, 0, weights @ v / total)
        return out, (peak + np.log(total))[..., 0]

    def band(self, queries: int, keys: int) -> Array:
        """What `causal` and `window` leave visible."""
        ahead = self._ahead_of_diagonal(queries, keys)
        return (-ahead <= self.left) & (ahead <= self.right)

    def _ahead_of_diagonal(self, queries: int, keys: int) -> Array:
        diagonal = np.arange(queries) + (0 if self.top_left else keys - queries)
        return np.arange(keys) - diagonal[:, None]

    def _visible(self, indices: tuple[range, ...]) -> Array:
        shape = tuple(map(len, indices))
        visible = self.band(*shape[2:])
        if self.mask is not None:
            visible = visible & _part(self.mask, indices)
        if self.mask_mod is not None:
            kept = np.fromiter(starmap(self.mask_mod, product(*indices)), bool)
            visible = visible & kept.reshape(shape)
        return visible

    def _scores(self, q: Array, k: Array, indices: tuple[range, ...]) -> Array:
        scale = 1 / np.sqrt(q.shape[-1]) if self.scale is None else self.scale
        scores = scale * (q @ k.swapaxes(-1, -2))
        if self.softcap is not None:
            scores = self.softcap * np.tanh(scores / self.softcap)
        if self.slopes is not None:
            distance = abs(self._ahead_of_diagonal(*scores.shape[2:]))
            scores = scores - _part(self.slopes, indices[:2])[..., None, None] * distance
        if self.bias is not None:
            scores = scores + _part(self.bias, indices)
        if self.score_mod is not None:
            # np.float64 is a Python float that stays wide when it meets a captured float32.
            pairs = zip(scores.flat, product(*indices), strict=True)
            modified = (self.score_mod(score, *index) for score, index in pairs)
            scores = np.fromiter(modified, np.float64).reshape(scores.shape)
        return scores


def _sides(window: tuple[int | None, int | None] | None, causal: bool) -> tuple[float, float]:
    sides = (None, None) if window is None else window
    left, right = (np.inf if side is None else side for side in sides)
    if min(left, right) < 0:
        raise ValueError(f"window is {window!r}; use sides of 0 or more, or None")
    return left, 0 if causal else right


def _per_head(name: str, x: Any, *shapes: tuple[int, ...]) -> Array:
    """Broadcast to the first of the `shapes` that it may have."""
    if np.shape(x) not in shapes:
        raise ValueError(f"{name} is {np.shape(x)}; use {' or '.join(map(str, shapes))}")
    return np.broadcast_to(floats(x), shapes[0])


def _part(x: Array, indices: tuple[range, ...]) -> Array:
    return x[tuple(slice(axis.start, axis.stop) for axis in indices)]
