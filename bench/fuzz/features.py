"""Draws random values for the keywords that change masks and scores."""

from collections.abc import Callable
from typing import Any

import numpy as np

from numba_fa.reference.inputs import Array

from ..running import Capturing
from .data import rounded
from .sizes import Sizes
from .variants import Random, Variant


def draw_features(rng: Random, variant: Variant, sizes: Sizes) -> dict[str, Any]:
    batch, _, _, queries, keys = sizes
    features, heads = variant.features, sizes.heads
    options: dict[str, Any] = {}
    if rng.chance(0.3):
        options["scale"] = rng.pick(1.0, -0.3, 0.0, rng.log_uniform(0.01, 2), rng.uniform(0, 0.2))
    if "window" in features or "causal" in features:
        left = _side(rng, keys) if "window" in features else None
        right = None
        if "causal" in features and rng.chance(0.25):  # a right side takes the causal kernel
            right = _side(rng, keys)
        elif "causal" in features:
            is_at_end = {"tree_mask", "rotary"} & set(features)  # these refuse "top_left"
            options["causal"] = rng.pick(True, True, True if is_at_end else "top_left")
        if (left, right) != (None, None):
            options["window"] = left, right
    if "key_range" in features:
        ends = np.sort(rng.integers(0, keys + 1, (batch, 2)))
        options["key_range"] = np.where(rng.random((batch, 2)) < 0.3, [0, keys], ends)
    if "softcap" in features:
        options["softcap"] = rng.pick(0.5, 5.0, 30.0, 50.0, 1e4)
    if "alibi_slopes" in features:
        slopes = 2 ** rng.uniform(-9, 0, rng.pick((heads,), (batch, heads)))
        options["alibi_slopes"] = rounded(slopes, variant.logit_dtype)
    if "sinks" in features:
        options["sinks"] = rounded(rng.normal(0, rng.pick(1, 5, 40), heads), variant.logit_dtype)
    if "mask" in features:
        options["mask"] = _pattern(rng, _broadcast_shape(rng, sizes))
    if "bias" in features:
        bias = rng.normal(rng.pick(0, 0, -1e4), rng.pick(1, 1, 10), _broadcast_shape(rng, sizes))
        if rng.chance(0.4):
            bias[~_pattern(rng, bias.shape)] = rng.pick(-np.inf, -1e4, -1e9)
        options["bias"] = rounded(bias, variant.logit_dtype)
    if "score_mod" in features:
        gains, table = (rng.uniform(-2, 2, n).astype(np.float32) for n in (heads, 16))
        gains = abs(gains) if "bias" in features else gains  # a bias of -inf must stay -inf
        options["score_mod"] = Capturing(_score_mod, gains, table)
        if variant.backward or "rotary" in features:  # it scales a rotated query's error too
            options["score_mod_derivative"] = Capturing(_score_mod_derivative, gains)
    if "mask_mod" in features:
        ranks = (rng.integers(0, 4, (batch + 1, n + 1), np.int32) for n in (queries, keys))
        options["mask_mod"] = Capturing(_mask_mod, *map(np.sort, ranks))
    if "dropout" in features:
        options["dropout"] = rng.pick(0.1, 0.5, 0.9)
        options["seed"] = int(rng.integers(2**64, dtype=np.uint64))
    if "tree_mask" in features:
        size = queries
        if variant.packs_queries:  # shorter sequences take a corner, and longer ones are chains
            size = max(rng.pick(queries, rng.between(1, 8), rng.between(0, queries + 3)), 1)
        options["tree_mask"] = _trees(rng, rng.pick(1, batch), size)
    if "rotary" in features:
        most = variant.head_dim // 2
        shape = max(keys, 1) + rng.pick(0, 5), rng.pick(most, most, most // 2, rng.between(0, most))
        angles = rng.uniform(0, 2 * np.pi, shape)  # so that a position that is off by one shows
        options["rotary_cos"] = rounded(np.cos(angles), variant.rotary_dtype)
        options["rotary_sin"] = rounded(np.sin(angles), variant.rotary_dtype)
        options["rotary_interleaved"] = rng.chance(0.5)
    if "batch_invariant" in features:
        options["batch_invariant"] = True
    return options | {x: y for x in ("precision", "out_dtype") if (y := getattr(variant, x))}


def _trees(rng: Random, count: int, size: int) -> Array:
    """Return masks in which each draft sees itself and its ancestors, or else any pattern."""
    if rng.chance(0.3):
        return _pattern(rng, (count, size, size))
    trees = np.tile(np.eye(size, dtype=bool), (count, 1, 1))
    for draft in range(1, size):
        trees[:, draft] |= trees[np.arange(count), rng.integers(draft, size=count)]
    return trees


def _side(rng: Random, keys: int) -> int:
    return rng.pick(0, rng.between(0, 20), rng.between(0, keys), rng.between(0, keys))


def _broadcast_shape(rng: Random, sizes: Sizes) -> tuple[int, ...]:
    whole = sizes.batch, sizes.heads, sizes.queries, sizes.keys
    chances = 0.5, 0.5, 0.2, 0.05
    shape = tuple(1 if rng.chance(p) else n for n, p in zip(whole, chances, strict=True))
    return shape[rng.pick(0, 0, 0, 1, 2) :]


def _pattern(rng: Random, shape: tuple[int, ...]) -> Array:
    """Return booleans in squares of one size, so that whole blocks are shown or hidden too."""
    side = rng.pick(1, 1, 7, 64, 100)
    coarse = rng.random((*shape[:-2], shape[-2] // side + 1, shape[-1] // side + 1))
    rows, columns = np.ix_(np.arange(shape[-2]) // side, np.arange(shape[-1]) // side)
    return coarse[..., rows, columns] < rng.pick(0.1, 0.5, 0.9)


def _score_mod(gains: Any, table: Any) -> Callable[..., Any]:
    return lambda score, b, h, i, j: score * gains[h] + table[(b + i + 3 * j) % 16]


def _score_mod_derivative(gains: Any) -> Callable[..., Any]:
    return lambda score, b, h, i, j: gains[h]


def _mask_mod(q_ranks: Any, k_ranks: Any) -> Callable[..., Any]:
    return lambda b, h, i, j: q_ranks[b, i] >= k_ranks[b, j] + h % 2
