"""Checks lengths and page numbers on the host, before anything is written.

For arrays on a GPU that takes a wait, so by default the kernels' own checks stand in for it.
"""

import os
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..plan.buffers import SizedCall
from ..runtime.faults import OWN_PAGE_ADVICE
from ..spec.launch import Runner
from ..spec.layout import HOST, Layout

Integers = NDArray[np.int64]


def checks_on_host(by_default: bool) -> bool:
    setting = os.environ.get("NUMBA_FA_CHECK")
    return setting != "0" if setting else by_default


def with_checks(run: Runner, call: SizedCall, by_default: bool) -> Runner:
    """Return `run` with the checks before it. NUMBA_FA_CHECK, if set, overrules `by_default`."""

    def check_and_run(addresses: list[int], stream: int) -> None:
        if checks_on_host(by_default):
            _check(call, lambda x: _fetch(call.layout(x), addresses[call[x].number], stream))
        run(addresses, stream)

    return check_and_run


def _check(call: SizedCall, read: Callable[[str], Integers]) -> None:
    ranges, tokens = np.array([[0, call.keys]]), np.full(call.batch, call.tokens)
    if call.spec.features.has_key_range:
        first, end = (ranges := read("key_range")).T
        is_bad = (first < 0) | (first > end) | (end > call.keys)
        _refuse("key_range", ranges, is_bad, f"use 0 <= first <= end <= {call.keys}")
    if call.spec.queries == "packed":
        _check_starts("q", starts := read("cu_seqlens_q"), call.q.layout.shape[1], call.tokens)
        tokens = np.diff(starts)
    if call.spec.keys == "packed":
        _check_starts("k", read("cu_seqlens_k"), call.k.layout.shape[1], call.keys)
    if call.spec.features.cached:
        before, is_packed = read("cache_seqlens"), call.spec.queries == "packed"
        new = tokens * call.spec.appends if is_packed else np.full(call.batch, call.appended)
        if "cu_seqlens_k" in call.spec.inputs:
            _check_starts("k", starts := read("cu_seqlens_k"), call.appended, call.appended)
            new = np.diff(starts)
        added = "its" if is_packed else call.appended
        advice = f"it must be 0 or more, and with {added} new tokens fit the cache's {call.keys}"
        _refuse("cache_seqlens", before, (before < 0) | (before > call.keys - new), advice)
        if call.spec.keys == "paged":
            _check_pages(call, read("block_table"), ranges, tokens, before, new)


def _check_starts(name: str, starts: Integers, total: int, longest: int) -> None:
    label, lengths = f"cu_seqlens_{name}", np.diff(starts, prepend=0)
    _refuse(label, starts, starts[:1] != 0, "the first sequence must start at 0")
    _refuse(label, starts, (starts < 0) | (starts > total), f"{name} has {total} tokens")
    _refuse(label, starts, lengths < 0, "it must not be less than the one before")
    advice = f"that ends a sequence longer than max_seqlen_{name}, which is {longest}"
    _refuse(label, starts, lengths > longest, advice)


def _check_pages(
    call: SizedCall,
    table: Integers,
    ranges: Integers,
    tokens: Integers,
    before: Integers,
    new: Integers,
) -> None:
    (pages, page_size, _, _), (left, right) = call.k.layout.shape, call.scalars.window
    starts = page_size * np.arange(table.shape[1])

    def pages_of(first: Any, end: Any) -> Any:
        return (
            (starts + page_size > first[:, None]) & (starts < end[:, None]) & (first < end)[:, None]
        )

    keys, queries = before + new, np.maximum(tokens, 1)  # an append alone protects one query's keys
    diagonal = 0 * keys if call.spec.top_left else keys - queries
    first = 0 * keys if left is None else diagonal - min(left, 2**40)
    end = keys if right is None else np.minimum(keys, diagonal + queries + min(right, 2**40))
    first, end = np.maximum(first, ranges[:, 0]), np.minimum(end, ranges[:, 1]) * (tokens + new > 0)
    is_used = pages_of(first, end * (tokens > 0)) | pages_of(before, keys)
    has_no_page = (before == 0) & (table[:, :1] == -1).any(axis=1)  # a filler
    is_used[has_no_page] = False
    is_bad = is_used & ((table < 0) | (table >= pages))
    _refuse("block_table", table, is_bad, f"that page is in use, and the cache has {pages} pages")
    if (new := new * ~has_no_page).any():
        old = first, np.minimum(end, before)
        _check_slots(table.clip(-1, pages), page_size, old, before, new)


def _check_slots(
    table: Integers, page_size: int, old: tuple[Integers, Integers], before: Integers, new: Integers
) -> None:
    """Refuse two new tokens in one slot, or one in the slot of an `old` key that is read."""
    writers = np.arange(len(before)).repeat(new)
    positions = np.arange(len(writers)) + (before + new - new.cumsum())[writers]
    slots = table[writers, positions // page_size] * page_size + positions % page_size
    order = slots.argsort(kind="stable")
    slots, writers, places = slots[order], writers[order], positions[order] // page_size
    # Empty sequences may be fillers, which share their page and may list it twice in a row.
    is_real, returns = before[writers] > 0, (np.diff(writers) == 0) & (np.diff(places) > 1)
    for slot in slots[1:][(np.diff(slots) == 0) & (is_real[1:] | is_real[:-1] | returns)]:
        raise ValueError(
            f"block_table sends two new tokens to one slot of page {slot // page_size}; "
            f"{OWN_PAGE_ADVICE}"
        )

    def shared_by(batch: int) -> NDArray[np.bool_]:
        """Return whose new tokens a sequence shares, as `kernels.passes.key_uses` defines it."""
        last, everyone = before[batch] - 1, np.arange(len(before))
        place = np.minimum(np.maximum(before, old[0][batch]), last) // page_size
        shares = table[everyone, place] == table[batch, place]
        has_last = table[:, last // page_size] == table[batch, last // page_size]
        return shares & (shares & has_last & (before <= last) & (last < before + new)).any()

    starts = page_size * np.arange(table.shape[1])
    low, high = (
        slots.searchsorted(table * page_size + np.clip(x[:, None] - starts, 0, page_size))
        for x in old
    )
    is_lost = low < high
    for batch in np.flatnonzero(is_lost.any(axis=1)).tolist():
        may_share = shared_by(batch)
        for place in np.flatnonzero(is_lost[batch]):
            tokens = slice(low[batch, place], high[batch, place])
            is_shared = may_share[writers[tokens]] & (places[tokens] == place)
            is_lost[batch, place] = not is_shared.all()
    advice = f"a new token would overwrite a key in that page; {OWN_PAGE_ADVICE}"
    _refuse("block_table", table, is_lost, advice)


def _refuse(name: str, values: Integers, is_bad: Any, advice: str) -> None:
    for index in np.argwhere(is_bad)[:1]:
        raise ValueError(f"{name}{index.tolist()} is {values[tuple(index)].tolist()}; {advice}")


def _fetch(layout: Layout, address: int, stream: int) -> Integers:
    if layout.device != HOST:
        from ..runtime import driver

        copy = np.empty(len(layout.span), np.uint8)
        with driver.on_device(layout.device):
            driver.download(copy.ctypes.data, address + layout.span.start, len(copy), stream)
        address = copy.ctypes.data - layout.span.start
    return layout.view(address).view(layout.dtype).astype(np.int64)
