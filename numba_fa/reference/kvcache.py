"""The reference for attention over a cache of keys and values, contiguous or paged."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple, Unpack

import numpy as np
from ml_dtypes import float8_e4m3fn

from .formula import Formula, Options
from .inputs import (
    Array,
    Layout,
    broadcast,
    check_layout,
    floats,
    integers,
    keys_in_range,
    shapes_match,
    swapped,
)
from .rotary import Rotary
from .varlen import longest_length


def attention_with_kvcache(
    q: Any,
    k_cache: Any,
    v_cache: Any,
    *,
    cache_seqlens: Any,
    k: Any = None,
    v: Any = None,
    block_table: Any = None,
    cu_seqlens_q: Any = None,
    cu_seqlens_k: Any = None,
    max_seqlen_q: int | None = None,
    tree_mask: Any = None,
    rotary_cos: Any = None,
    rotary_sin: Any = None,
    rotary_interleaved: bool = False,
    batch_invariant: bool = False,
    key_range: Any = None,
    layout: Layout = "bshd",
    return_lse: bool = False,
    **options: Unpack[Options],
) -> Any:
    """Compute `numba_fa.attention_with_kvcache`. To append in place it needs NumPy caches.

    Each sequence is computed alone, so `batch_invariant` has nothing to change.
    """
    if k is not None and not all(isinstance(x, np.ndarray) for x in (k_cache, v_cache)):
        raise TypeError("k_cache and v_cache are written in place; pass NumPy arrays")
    step = Step(
        q,
        k_cache,
        v_cache,
        cache_seqlens=cache_seqlens,
        k=k,
        v=v,
        block_table=block_table,
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k=cu_seqlens_k,
        max_seqlen_q=max_seqlen_q,
        tree_mask=tree_mask,
        rotary_cos=rotary_cos,
        rotary_sin=rotary_sin,
        rotary_interleaved=rotary_interleaved,
        key_range=key_range,
        layout=layout,
        **options,
    )
    step.append()  # all appends come first, since sequences may share pages
    out, lse = step.join([x.formula.attend(*x.qkv, x.batch, x.real_keys) for x in step.sequences()])
    return (out, lse) if return_lse else out


class Sequence(NamedTuple):
    batch: int
    qkv: tuple[Array, Array, Array]  # each is (1, heads, tokens, head_dim)
    real_keys: Array
    formula: Formula


class Step:
    """The checked arguments of `attention_with_kvcache`, taken apart into sequences."""

    def __init__(
        self, q: Any, k_cache: Any, v_cache: Any, *, layout: Layout = "bshd", **given: Any
    ) -> None:
        check_layout(layout)
        self._layout, self._starts = layout, given.pop("cu_seqlens_q", None)
        q, k_cache, v_cache = map(np.asarray, (q, k_cache, v_cache))
        shapes = f"q is {q.shape}, k_cache is {k_cache.shape} and v_cache is {v_cache.shape}"
        if {q.ndim + (self._starts is not None), k_cache.ndim, v_cache.ndim} != {4}:
            raise ValueError(f"{shapes}; pass all with four axes, or a packed q with three")
        self._q, self._caches = (
            self._heads_first(q),
            [swapped(x, layout) for x in (k_cache, v_cache)],
        )
        self._places, longest = self._find_places(given.pop("max_seqlen_q", None), given)
        batch, (pages, _, page_size, dim) = len(self._places), self._caches[0].shape
        table = given.pop("block_table", None)
        if not shapes_match(self._q, *self._caches) or (table is None and pages != batch):
            raise ValueError(f"{shapes}, which do not belong together in layout {layout!r}")

        # A contiguous cache is one long page for each sequence.
        table = np.arange(batch)[:, None] if table is None else table
        self._page_of = integers("block_table", table, batch, None).repeat(page_size, axis=1)
        self._has_page = (self._page_of >= 0) & (self._page_of < pages)
        capacity = self._page_of.shape[1]
        self._new = self._new_tokens(*(given.pop(x, None) for x in ("k", "v", "cu_seqlens_k")))
        self._before = integers("cache_seqlens", given.pop("cache_seqlens"), batch)
        self._ends = self._before + np.array([k.shape[1] for k, _ in self._new], int)
        if (self._before < 0).any() or (np.maximum(self._before, self._ends) > capacity).any():
            raise ValueError(
                f"cache_seqlens is {self._before}; with any new tokens, use 0 to {capacity}"
            )
        self._ends[(self._before == 0) & (self._page_of[:, :1] == -1).any(axis=1)] = 0  # fillers
        in_range = keys_in_range(given.pop("key_range", None), batch, capacity)
        self._in_range = np.ones((batch, capacity), bool) if in_range is None else in_range
        cos, sin, tree = (given.pop(x, None) for x in ("rotary_cos", "rotary_sin", "tree_mask"))
        self._rotary = Rotary(cos, sin, given.pop("rotary_interleaved", False), capacity, dim)
        self._formula = Formula(given, (batch, self._q.shape[1], longest, capacity))  # type: ignore[arg-type]
        if self._formula.top_left and not (cos is None and tree is None):
            raise ValueError('causal is "top_left" with rotary_cos or tree_mask; use causal=True')
        if tree is not None:
            size = longest if self._starts is None else np.shape(tree)[-1]
            self._formula.tree = broadcast("tree_mask", np.asarray(tree, bool), (batch, size, size))
        for b, (start, end) in enumerate(zip(self._before, self._ends, strict=True)):
            seen = self._formula.band(self._q[self._places[b]].shape[1], end).any(axis=0)
            needed = seen & self._in_range[b, :end] | (np.arange(end) >= start)
            if not self._has_page[b, :end][needed].all():
                raise ValueError(f"block_table[{b}] is {table[b]}; use pages from 0 to {pages - 1}")

    def append(self) -> None:
        for b, (k, v) in enumerate(self._new):
            if len(keys := np.arange(self._before[b], self._ends[b])):
                new = self._rotary.rotate(k, keys[0]), v
                for name, cache, x in zip("kv", self._caches, new, strict=True):
                    if cache.dtype == float8_e4m3fn != x.dtype:
                        x = quantised(x, self._formula.scales(name, len(x))[b, :, None, None])
                    cache[self._page_of[b, keys], :, keys % cache.shape[2]] = x.swapaxes(0, 1)

    def sequences(self) -> Iterator[Sequence]:
        """Yield each sequence. Packed queries after the last count as one more, with no keys."""
        for b, end in enumerate(self._ends):
            q, has_page = self._q[self._places[b]], self._has_page[b, :end]
            k, v = (_gather(cache, self._page_of[b, :end], has_page) for cache in self._caches)
            q = floats(self._rotary.rotate(q, end - q.shape[1]))[None]
            yield Sequence(b, (q, k, v), (has_page & self._in_range[b, :end])[None], self._formula)
        if self._starts is not None:
            q = floats(self._q[:, :, int(np.asarray(self._starts)[-1]) :])
            k, v = (np.zeros((1, x.shape[1], 0, x.shape[3])) for x in self._caches)
            formula = Formula({"sinks": self._formula.sinks}, (1, q.shape[1], q.shape[2], 0))
            yield Sequence(0, (q, k, v), np.ones((1, 0), bool), formula)

    def join(self, results: list[tuple[Array, Array]]) -> tuple[Array, Array]:
        """Return the sequences' outputs and log-sum-exps in the shapes of the call's own."""
        if self._starts is not None:
            out, lse = (np.concatenate(x, axis=2)[0] for x in zip(*results, strict=True))
            return np.ascontiguousarray(out.swapaxes(0, 1)), lse
        out, lse = (
            np.zeros((*self._q.shape[:3], self._caches[1].shape[3])),
            np.zeros(self._q.shape[:3]),
        )
        for b, result in enumerate(results):
            out[[b]], lse[[b]] = result
        return np.ascontiguousarray(swapped(out, self._layout)), lse

    def _heads_first(self, x: Array) -> Array:
        return swapped(x, self._layout) if self._starts is None else x.swapaxes(0, 1)[None]

    def _find_places(self, hint: int | None, options: Any) -> tuple[list[Any], int]:
        """Return each sequence's index into q, and the length that stands for seq_q."""
        entries, _, tokens, _ = self._q.shape
        if self._starts is None:
            return list(range(entries)), tokens
        starts = integers("cu_seqlens_q", self._starts, None)
        longest = longest_length("q", starts, tokens, hint, options)
        return _between(starts), longest

    def _new_tokens(self, k: Any, v: Any, starts: Any) -> list[tuple[Array, ...]]:
        """Return each sequence's new K and V, as (heads_kv, tokens, head_dim)."""
        if (k is None) != (v is None):
            raise ValueError("only one of k and v was given; pass both or neither")
        if starts is not None and (k is None or self._starts is None):
            raise ValueError("cu_seqlens_k was given; it needs k and cu_seqlens_q")
        if k is None:
            none = tuple(np.zeros((x.shape[1], 0, x.shape[3])) for x in self._caches)
            return [none] * len(self._places)
        if np.ndim(k) == np.ndim(v) == 4 - (self._starts is not None):
            new, places = [self._heads_first(np.asarray(x)) for x in (k, v)], self._places
            tokens = (self._q if self._starts is not None and starts is None else new[0]).shape[2]
            if starts is not None:
                starts = integers("cu_seqlens_k", starts, len(places) + 1)
                longest_length("k", starts, tokens, None, {})  # this checks them
                places = _between(starts)
            expected = [(len(self._q), x.shape[1], tokens, x.shape[3]) for x in self._caches]
            if [x.shape for x in new] == expected:
                return [tuple(x[place] for x in new) for place in places]
        raise ValueError(
            f"k is {np.shape(k)} and v is {np.shape(v)}; use q's batch size or packing, one number "
            "of tokens, and the caches' heads and head_dims"
        )


def _between(starts: Array) -> list[Any]:
    """Return each sequence's index into a packed array whose heads come first."""
    return [np.s_[0, :, start:end] for start, end in pairwise(starts)]


@np.errstate(all="ignore")
def quantised(x: Array, scale: Any) -> Array:
    """Return x / scale, computed in float32, as the nearest fp8 value."""
    return (
        (x.astype(np.float32) / np.asarray(scale, np.float32)).clip(-448, 448).astype(float8_e4m3fn)
    )


def _gather(cache: Array, page_of: Array, has_page: Array) -> Array:
    """Return one sequence as (1, heads_kv, seq, head_dim), with zeros where it has no page."""
    _, heads, page_size, dim = cache.shape
    tokens = np.zeros((len(page_of), heads, dim))
    (keys,) = has_page.nonzero()
    tokens[keys] = cache[page_of[keys], :, keys % page_size]
    return tokens.swapaxes(0, 1)[None]
