"""Draws calls on a cache: contiguous or paged, with dense or packed queries."""

from typing import Any, NamedTuple

import numpy as np

from numba_fa.reference.inputs import Array, floats

from ..bounds.analysis import Rounding
from ..bounds.rotary import rotation
from .case import Case
from .inputs import (
    draw_inputs,
    draw_lengths,
    in_range,
    packed,
    poison_idle_queries,
    visible,
    with_nan,
)
from .quantising import stored
from .sizes import FEW_QUERIES, SIZED_BY_LONGEST
from .variants import Random

_USUAL_PAGES = 1, 16, 64, 128, 256


class Lengths(NamedTuple):
    """Each array has an entry for each sequence."""

    queries: Array
    new: Array  # the tokens in `k`
    before: Array  # the tokens in the cache before the call
    ends: Array  # and after it
    appended: int | None  # the length of a dense `k`; None if the call has no `k`
    is_filler: Array
    fillers_have_pages: bool  # they share them; otherwise their first page is -1


def draw_cache(rng: Random, case: Case) -> None:
    variant, capacity = case.variant, case.sizes.keys
    q, k, v, _ = draw_inputs(rng, case)
    if "rotary" in variant.features:  # a rotated value can be √2 times as large
        limit = Rounding(variant.dtype).largest / 2
        q, k = (x.astype(float).clip(-limit, limit).astype(x.dtype) for x in (q, k))
    lengths = _draw_lengths(rng, case)
    for x in k, v:  # fillers that share a slot then write the same value, in any order
        x[lengths.is_filler] = x[lengths.is_filler][:1]
    places = np.arange(capacity)
    is_new = (places >= lengths.before[:, None]) & (places < lengths.ends[:, None])
    is_used, idle = _find_used(rng, case, lengths)
    is_used |= is_new

    tokens = {"q": stored(rng, case, "q", q)}
    if "q" in variant.fp8:  # then the new tokens are fp8 already
        k, v = _stored_keys(rng, case, k, v, lengths)
    if lengths.appended is not None:
        last = lengths.before[:, None] + np.arange(lengths.appended)
        chosen = np.arange(len(q))[:, None], np.minimum(last, capacity - 1)
        tokens |= {"k": k[chosen], "v": v[chosen]}
    case.arguments["cache_seqlens"] = lengths.before
    if variant.packs_queries:
        idle = _pack(rng, case, tokens, lengths, idle)
    else:
        case.arguments |= tokens
    poison_idle_queries(rng, case, idle)
    if "rotary" in variant.features and "k" in tokens:
        _rotate_new_keys(case, k, lengths)
    if variant.fp8 == "kv":
        k, v = _stored_keys(rng, case, k, v, lengths)
    for name, x in ("k_cache", k), ("v_cache", v):
        case.arguments[name] = x
        case.actual[name] = with_nan(x, ~is_used | is_new)
        case.caches[name] = with_nan(x, ~is_used)

    splits = rng.pick(2, 3, rng.between(2, 8 if capacity < 100 else 40))
    splits = 1 if "batch_invariant" in variant.features else splits
    case.actual["num_splits"] = rng.pick(None, None, None, 1, splits)
    if variant.form == "paged":
        _cut_into_pages(rng, case, is_used, lengths)


def _stored_keys(rng: Random, case: Case, k: Array, v: Array, lengths: Lengths) -> list[Array]:
    k, v = (stored(rng, case, name, x, lengths.is_filler) for name, x in (("k", k), ("v", v)))
    if (slack := case.slack.get("k_cache")) is not None:  # a key near a tie may move by a step
        slack[slack > 0] = abs(floats(k[slack > 0])) / 8 + 2**-9
    return [k, v]


def _draw_lengths(rng: Random, case: Case) -> Lengths:
    batch, _, _, longest, capacity = case.sizes
    is_filler = rng.random(batch) < rng.pick(0, 0, 0.5) * (
        case.variant.form == "paged" and capacity > 0
    )
    appends = not case.variant.is_latent
    if case.variant.packs_queries:
        appended = min(longest, capacity) if rng.chance(0.7) and appends else None
        queries = draw_lengths(rng, batch, 0, longest if appended is None else appended)
        queries = np.where(rng.random(batch) < rng.pick(0, 0.5), np.minimum(queries, 1), queries)
        queries[is_filler] = queries[is_filler][:1]
        new = queries * (appended is not None)
        if appended is not None and rng.chance(0.3):
            new = draw_lengths(rng, batch, 0, appended)
            new[is_filler] = new[is_filler][:1]
    else:
        appended = (
            min(rng.pick(0, longest, longest, rng.between(0, 20)), capacity) * appends or None
        )
        queries, new = np.full(batch, longest), np.full(batch, appended or 0)
    before = np.minimum(draw_lengths(rng, batch, 0, capacity), capacity - new) * ~is_filler
    have_pages = rng.chance(0.5)
    ends = before + new * (have_pages | ~is_filler)
    case.notes["fillers"] = np.flatnonzero(is_filler)
    return Lengths(queries, new, before, ends, appended, is_filler, have_pages)


def _find_used(rng: Random, case: Case, lengths: Lengths) -> tuple[Array, Array]:
    """Return which slots must hold real tokens, and which queries see no key."""
    batch, _, _, longest, capacity = case.sizes
    is_used, idle = np.zeros((batch, capacity), bool), np.zeros((batch, longest), bool)
    poisons_early_keys = "window" in case.variant.features and rng.chance(0.5)
    case.notes["nan_before_window"] = poisons_early_keys
    for b, (queries, end) in enumerate(zip(lengths.queries, lengths.ends, strict=True)):
        seen = visible(case, b, queries, end)
        idle[b, :queries] = ~seen.any(axis=1)
        reached = np.logical_or.accumulate(seen.any(axis=0)) if poisons_early_keys else True
        is_used[b, :end] = reached & in_range(case, b, end)
    return is_used, idle


def _pack(
    rng: Random, case: Case, tokens: dict[str, Array], lengths: Lengths, idle: Array
) -> Array:
    """Add the tokens packed, with padding and a hint. Return `idle` packed too."""
    queries, longest = lengths.queries, case.sizes.queries
    # Few tokens would choose other kernels than the variant's, which takes time to compile.
    fewest = 0 if case.variant.few_queries else FEW_QUERIES + len(queries)
    spare = max(rng.pick(0, 0, rng.between(1, 20)), fewest - queries.sum())
    of_queries = of_keys = queries, spare
    if "k" in tokens and (lengths.new != queries).any():
        of_keys = lengths.new, rng.pick(0, 0, rng.between(1, 20))
        case.arguments["cu_seqlens_k"] = np.cumsum([0, *lengths.new])
    for name, x in tokens.items():
        side = of_queries if name == "q" else of_keys
        case.arguments[name], case.actual[name] = packed(x, *side)
    case.arguments["cu_seqlens_q"] = np.cumsum([0, *queries])
    if SIZED_BY_LONGEST & case.arguments.keys():
        case.arguments["max_seqlen_q"] = longest
    elif rng.chance(0.6):
        case.actual["max_seqlen_q"] = rng.pick(1, 2**20, longest, rng.between(0, 2 * longest))
    return np.concatenate([idle[np.arange(longest) < queries[:, None]], np.zeros(spare, bool)])


def _rotate_new_keys(case: Case, k: Array, lengths: Lengths) -> None:
    """Rotate them in `k`, and leave the append to numba_fa alone.

    Its keys may differ from these by a rounding, so the reference gets them from its cache.
    """
    case.slack["k_cache"] = slack = np.full(k.shape, np.nan)
    for b, (first, end) in enumerate(zip(lengths.before, lengths.ends, strict=True)):
        results = rotation(k[b, first:end].swapaxes(0, 1), first, case.arguments)
        k[b, first:end], slack[b, first:end] = (x.swapaxes(0, 1) for x in results)
    for name in case.arguments.keys() & ("k", "v", "cu_seqlens_k", "cache_seqlens"):
        case.actual.setdefault(name, case.arguments.pop(name))
    case.arguments["cache_seqlens"] = lengths.ends


def _cut_into_pages(rng: Random, case: Case, is_used: Array, lengths: Lengths) -> None:
    """Split the caches into whole, shuffled pages. Unused pages may get invalid numbers."""
    batch, capacity = is_used.shape
    sizes = [n for n in range(1, 513) if capacity % n == 0]
    page_size = rng.pick(*rng.pick(sizes, [n for n in sizes if n in _USUAL_PAGES]))
    pages, is_filler = capacity // page_size, lengths.is_filler
    table = rng.permutation(batch * pages + 2)[2:].reshape(batch, pages)
    table[is_filler] = table[is_filler][:1]
    for arrays in case.arguments, case.actual, case.caches, case.slack:
        for name in arrays.keys() & ("k_cache", "v_cache"):
            cut = arrays[name].reshape(batch, pages, page_size, *arrays[name].shape[2:])
            arrays[name] = np.full((table.size + 2, *cut.shape[2:]), np.nan, cut.dtype)
            arrays[name][table] = cut
    if not lengths.fillers_have_pages:
        table[is_filler, :1] = -1
    is_needed: Any = is_used.reshape(batch, pages, page_size).any(axis=-1)
    is_needed[is_filler, :1] = True
    unneeded: Any = rng.pick(table, -1, 10**6)
    case.arguments["block_table"] = table
    case.actual["block_table"] = np.where(is_needed, table, unneeded)
