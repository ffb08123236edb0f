"""The attention formula and its gradients, with every option that changes the scores."""

from collections.abc import Callable, Iterator
from itertools import compress, product
from typing import Any, Literal, TypedDict

import numpy as np

from .dropout import dropout_factors
from .inputs import Array, broadcast, floats

_FAILURES = IndexError, ArithmeticError, ValueError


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
    dropout: float
    seed: int | None
    score_mod_derivative: Callable[[float, int, int, int, int], float] | None
    q_scale: Any
    k_scale: Any
    v_scale: Any
    out_dtype: Any  # these two only choose roundings, and the reference has none
    precision: str | None


class Formula:
    """Attention with checked options, for scores of up to `shape`: (batch, heads, seq_q, seq_k)."""

    def __init__(self, options: Options, shape: tuple[int, int, int, int]) -> None:
        if unknown := options.keys() - Options.__optional_keys__:
            raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
        self.scale, self.precision = options.get("scale"), options.get("precision")
        self._batch, self._scales = shape[0], {x: options.get(f"{x}_scale") for x in "qkv"}
        self.softcap = options.get("softcap")
        self.score_mod, self.mask_mod = options.get("score_mod"), options.get("mask_mod")
        self.score_mod_derivative = options.get("score_mod_derivative")
        self.dropout, self.seed = options.get("dropout", 0.0), options.get("seed")
        if not 0 <= self.dropout <= 1 or (self.dropout and self.seed is None):
            raise ValueError(f"dropout is {self.dropout!r}; use 0 to 1, and pass a seed with it")
        if self.softcap is not None and not 0 < self.softcap < np.inf:
            raise ValueError(f"softcap is {self.softcap!r}; use a finite number above 0, or None")

        causal, window = options.get("causal", False), options.get("window")
        if causal not in (False, True, "bottom_right", "top_left"):
            raise ValueError(f'causal is {causal!r}; use False, True, "bottom_right" or "top_left"')
        self.top_left = causal == "top_left"
        self.left, self.right = _sides(window, bool(causal))

        self.tree: Array | None = None  # a cache's tree mask, as (batch, n, n)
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

    @np.errstate(all="ignore")  # infinities and NaNs are expected
    def attend(
        self, q: Array, k: Array, v: Array, first_batch: int = 0, real_keys: Array | None = None
    ) -> tuple[Array, Array]:
        """Return `out` and `lse` for (batch, heads, seq, head_dim) arrays.

        Batch indices start at `first_batch`. Keys where `real_keys` is False may hold anything.
        """
        indices, (q, k, v) = _indices(q, k, first_batch), self.real_values(q, k, v, first_batch)
        k, v = (_expand_heads(x, q, real_keys) for x in (k, v))
        scores = self._masked(self._scores(q, k, indices)[1], indices, real_keys)
        weights, lse = self._softmax(scores)
        sees_nothing = ~weights.any(axis=-1, keepdims=True)
        return np.where(sees_nothing, 0, weights * self._dropout_factors(indices) @ v), lse

    @np.errstate(all="ignore")
    def differentiate(
        self,
        dout: Array,
        dlse: Array,
        inputs: tuple[Array, Array, Array],
        first_batch: int = 0,
        real_keys: Array | None = None,
    ) -> tuple[Array, Array, Array, Array, Array]:
        """Return the gradients of `attend` for q, k, v, each score's bias, and the sinks."""
        if any(scale is not None for scale in self._scales.values()):
            raise ValueError("attention with q_scale, k_scale or v_scale has no backward pass")
        q, k, v = inputs
        indices, kv_heads = _indices(q, k, first_batch), k.shape[1]
        k, v = (_expand_heads(x, q, real_keys) for x in (k, v))
        capped, biased = self._scores(q, k, indices)
        scores = self._masked(biased, indices, real_keys)
        weights, lse = self._softmax(scores)

        dweights = dout @ v.swapaxes(-1, -2) * self._dropout_factors(indices)
        delta = (weights * dweights).sum(axis=-1) - np.where(lse == -np.inf, 0, dlse)
        dbias = weights * (dweights - delta[..., None])
        if self.score_mod is not None:
            if self.score_mod_derivative is None:
                raise ValueError("score_mod has no gradient by itself; pass score_mod_derivative")
            slopes = _map_scores(self.score_mod_derivative, biased, indices, scores != -np.inf)
            dbias = np.where(weights == 0, 0, dbias * slopes)
        dscores = dbias * self._scale(q)
        if self.softcap is not None:
            dscores = dscores * (1 - (capped / self.softcap) ** 2)
        dsinks = np.zeros(q.shape[1])
        if self.sinks is not None:
            shares = np.where(lse == -np.inf, 0, np.exp(self.sinks[:, None] - lse))
            dsinks = -(shares * delta).sum(axis=(0, 2))

        dk, dv = (
            x.reshape(len(q), kv_heads, q.shape[1] // max(kv_heads, 1), *x.shape[2:]).sum(axis=2)
            for x in (
                dscores.swapaxes(-1, -2) @ q,
                (weights * self._dropout_factors(indices)).swapaxes(-1, -2) @ dout,
            )
        )
        return dscores @ k, dk, dv, dbias, dsinks

    def real_values(self, q: Array, k: Array, v: Array, first_batch: int) -> list[Array]:
        """Return the stored values times their scales."""
        real = []
        for name, x in zip("qkv", (q, k, v), strict=True):
            if self._scales[name] is not None and x.size and k.size:
                scales = self.scales(name, k.shape[1])[first_batch : first_batch + len(x)]
                x = x * scales.repeat(x.shape[1] // k.shape[1], axis=1)[..., None, None]
            real.append(x)
        return real

    def scales(self, name: str, kv_heads: int) -> Array:
        """Return the scales of "q", "k" or "v" as (batch, heads_kv)."""
        scale = 1 if self._scales[name] is None else self._scales[name]
        return broadcast(f"{name}_scale", floats(scale), (self._batch, kv_heads))

    def _softmax(self, scores: Array) -> tuple[Array, Array]:
        """Return the weights and the log-sum-exp."""
        sinks = -np.inf if self.sinks is None else self.sinks[:, None, None]
        peak = np.maximum(scores.max(axis=-1, keepdims=True, initial=-np.inf), sinks)
        shift = np.where(peak == -np.inf, 0, peak)
        weights = np.exp(scores - shift)
        total = weights.sum(axis=-1, keepdims=True) + np.exp(sinks - shift)
        return weights / np.where(total == 0, 1, total), (peak + np.log(total))[..., 0]

    def _dropout_factors(self, indices: tuple[range, ...]) -> Any:
        return dropout_factors(self.dropout, self.seed or 0, indices) if self.dropout else 1.0

    def _scale(self, q: Array) -> float:
        return 1 / np.sqrt(q.shape[-1]) if self.scale is None else self.scale

    def band(self, queries: int, keys: int) -> Array:
        """Return the (queries, keys) mask of the pairs that `causal` and `window` leave visible."""
        ahead = self._ahead_of_diagonal(queries, keys)
        return (-ahead <= self.left) & (ahead <= self.right)

    def _ahead_of_diagonal(self, queries: int, keys: int) -> Array:
        diagonal = np.arange(queries) + (0 if self.top_left else keys - queries)
        return np.arange(keys) - diagonal[:, None]

    def _masked(self, biased: Array, indices: tuple[range, ...], real_keys: Array | None) -> Array:
        """Return the scores after score_mod, with -inf for the hidden ones."""
        visible = np.broadcast_to(self.band(*biased.shape[2:]), biased.shape)
        if self.mask is not None:
            visible = visible & _select(self.mask, indices)
        if self.tree is not None:
            visible = visible & tree_shows(self.tree[indices[0].start], *biased.shape[2:])
        if real_keys is not None:
            visible = visible & real_keys[:, None, None, :]
        scores = np.where(visible, biased, -np.inf)
        if self.score_mod or self.mask_mod:
            for at, place in _pairs(visible, indices):
                scores[at] = self._modified(scores[at], place)
        return scores

    def _modified(self, score: Any, place: tuple[int, ...]) -> Any:
        """Apply both mods to a score. Raise a mod's error only if nothing else hides the pair."""
        error = None
        try:
            if self.mask_mod and not self.mask_mod(*place):
                return -np.inf
        except _FAILURES as failure:
            error = failure
        try:
            # np.float64 is a Python float that stays wide when it meets a captured float32.
            score = self.score_mod(score, *place) if self.score_mod else score
        except _FAILURES as failure:
            error = failure
        if error and score != -np.inf:
            raise error
        return score

    def _scores(self, q: Array, k: Array, indices: tuple[range, ...]) -> tuple[Array, Array]:
        """Return the scores after the soft cap, and those scores with ALiBi and the bias added."""
        scores = self._scale(q) * (q @ k.swapaxes(-1, -2))
        if self.softcap is not None:
            scores = self.softcap * np.tanh(scores / self.softcap)
        capped = scores
        if self.slopes is not None:
            distance = abs(self._ahead_of_diagonal(*scores.shape[2:]))
            scores = scores - _select(self.slopes, indices[:2])[..., None, None] * distance
        if self.bias is not None:
            scores = scores + _select(self.bias, indices)
        return capped, scores


def tree_shows(tree: Array, queries: int, keys: int) -> Array:
    """Return the (queries, keys) mask of a tree. More queries than it holds make a chain."""
    drafts = tree[:queries, :queries] if queries <= len(tree) else np.tri(queries, dtype=bool)
    return np.hstack([np.ones((queries, keys), bool), drafts])[:, queries:]


def _indices(q: Array, k: Array, first_batch: int) -> tuple[range, ...]:
    batch, heads, queries, _ = q.shape
    return range(first_batch, first_batch + batch), *map(range, (heads, queries, k.shape[2]))


def _expand_heads(x: Array, q: Array, real_keys: Array | None) -> Array:
    """Return K or V with zeros for its padding, and a head for each query head."""
    if real_keys is not None:
        x = np.where(real_keys[:, None, :, None], x, 0)
    return x if x.shape[1] == q.shape[1] else x.repeat(q.shape[1] // x.shape[1], axis=1)


def _map_scores(
    function: Callable[..., Any], scores: Array, indices: tuple[range, ...], chosen: Array
) -> Array:
    """Return the function's results for the chosen scores, and 0 for the others."""
    results = np.zeros_like(scores)
    for at, place in _pairs(chosen, indices):
        results[at] = function(scores[at], *place)
    return results


def _pairs(chosen: Array, indices: tuple[range, ...]) -> Iterator[tuple[Any, Any]]:
    """Yield each chosen score's index in `chosen`, and the indices that a mod gets for it."""
    return compress(zip(np.ndindex(chosen.shape), product(*indices), strict=True), chosen.flat)


def _sides(window: tuple[int | None, int | None] | None, causal: bool) -> tuple[float, float]:
    sides = (None, None) if window is None else window
    left, right = (np.inf if side is None else side for side in sides)
    if min(left, right) < 0:
        raise ValueError(f"window is {window!r}; use sides of 0 or more, or None")
    return left, 0 if causal else right


def _per_head(name: str, x: Any, *shapes: tuple[int, ...]) -> Array:
    """Check that `x` has one of the `shapes`, and broadcast it to the first."""
    if np.shape(x) not in shapes:
        raise ValueError(f"{name} is {np.shape(x)}; use {' or '.join(map(str, shapes))}")
    return np.broadcast_to(floats(x), shapes[0])


def _select(x: Array, indices: tuple[range, ...]) -> Array:
    return x[tuple(slice(axis.start, axis.stop) for axis in indices)]
