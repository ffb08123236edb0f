"""Sequences may share pages, but a new token must not take a slot that another token needs."""

from collections import defaultdict
from contextlib import nullcontext
from itertools import groupby

import numpy as np
import pytest

from numba_fa.reference.kvcache import Step

from ..support import (
    assert_accurate_with_kvcache,
    assert_fault,
    assert_same_bits,
    attend_with_kvcache,
    int32,
    random_cache,
    random_step,
    small_config,
)

pytestmark = pytest.mark.usefixtures("unchecked")


def with_table(call, table):
    """No slot holds NaN, so that a NaN in the result is the check's doing."""
    caches = {name: np.nan_to_num(call[name], nan=0.5) for name in ("k_cache", "v_cache")}
    return call | caches | {"block_table": int32(table)}


def step(new, lengths, table):
    """Return a call on pages of 4. If `new` is a list, the queries are packed."""
    if isinstance(new, list):
        return with_table(random_step(new, lengths, 12, page_size=4), table)
    return with_table(random_cache(new, lengths, 12, new=new, page_size=4), table)


def copy_of(call):
    return {name: x.copy() for name, x in call.items()}


@pytest.mark.parametrize(
    ("lengths", "new", "table", "clashes"),
    [
        ([5, 5], 1, [[1, 2], [1, 3]], True),  # a fork that did not copy its last page
        ([5, 6], 1, [[1, 2], [1, 3]], False),
        ([5, 7], 3, [[1, 2], [1, 3]], True),
        ([15, 14], 3, [[1, 3], [2, 3]], True),  # in the second page of each
        ([16, 16], 1, [[1, 2], [1, 3]], False),  # a shared prefix
        ([16, 0], 1, [[1, 2], [2, 3]], True),  # a filler's page is in use
        ([5, 0], 18, [[1, 2], [-1, 2]], False),  # this one appends nothing
    ],
    ids=str,
)
def test_two_new_tokens_in_one_slot(backend, monkeypatch, lengths, new, table, clashes):
    call = with_table(random_cache(1, lengths, 32, new=new, page_size=16), table)
    old = call["k_cache"].copy()
    out = attend_with_kvcache(backend, **call)
    assert (np.isnan(out) == clashes).all()
    if clashes:
        assert_same_bits(call["k_cache"], old)
        assert_fault("attention_with_kvcache", "block_table", "[01]")
    monkeypatch.setenv("NUMBA_FA_CHECK", "1")
    with pytest.raises(ValueError, match="one slot") if clashes else nullcontext():
        attend_with_kvcache(backend, **call)


@pytest.mark.parametrize(("one", "other"), [(0, 69), (31, 32), (64, 68)])
def test_a_shared_slot_is_found_in_a_large_batch(backend, one, other):
    call = random_cache(0, [3] * 70, 16, new=1, page_size=16)
    call["block_table"][other] = call["block_table"][one]
    attend_with_kvcache(backend, **call)
    assert_fault("attention_with_kvcache", "block_table", f"({one}|{other})")


@pytest.mark.parametrize("page_size", [1, 4])
def test_two_packed_tokens_in_one_slot(backend, monkeypatch, page_size):
    call = random_step([1, 37, 2], [3, 2, 9], 40, page_size=page_size)
    call["block_table"][2, 10 // page_size] = call["block_table"][1, 38 // page_size]
    call = with_table(call, call["block_table"])
    out = attend_with_kvcache(backend, **call, causal=True, config=small_config("mma"))
    assert_fault("attention_with_kvcache", "block_table", "[12]")
    assert np.isfinite(out[:1]).all()
    assert np.isnan(out[1:]).all()
    monkeypatch.setenv("NUMBA_FA_CHECK", "1")
    with pytest.raises(ValueError, match="two new tokens to one slot"):
        attend_with_kvcache(backend, **call)


@pytest.mark.parametrize(
    ("new", "lengths", "table", "options"),
    [
        (1, [1, 3], [[1, 2, 3], [1, 4, 5]], {}),  # a rollback that did not copy its page
        (1, [5, 9], [[1, 2, 3], [1, 2, 5]], {}),  # the other has moved on to a page of its own
        (1, [0, 6], [[1, 1, 1], [1, 4, 5]], {}),  # a filler's page holds real keys
        (5, [2, 6], [[1, 2, 3], [1, 4, 5]], {}),  # the other's last key is in its own page
        (3, [0, 6], [[1, 2, 3], [1, 4, 5]], {"window": (4, 0)}),  # it reads only the third slot
        (4, [2, 8], [[1, 2, 3], [-1, 2, 5]], {"window": (4, 0)}),  # it has freed the first page
        ([2, 1], [4, 8], [[1, 2, 3], [1, 2, 5]], {}),
        (1, [1, 6], [[4, 2, 3], [1, 4, 5]], {}),  # the other lists the page elsewhere
        (3, [3, 9], [[1, 2, 3], [4, 2, 5]], {}),  # only the append's second page is shared
    ],
    ids=str,
)
def test_an_append_over_an_old_key_is_refused(backend, monkeypatch, new, lengths, table, options):
    call, options = step(new, lengths, table), options | {"causal": True}
    expected, first_rows = copy_of(call), new[0] if isinstance(new, list) else 1
    with monkeypatch.context() as patch:
        patch.setenv("NUMBA_FA_CHECK", "1")
        with pytest.raises(ValueError, match=r"block_table\[1, \d\] .* would overwrite a key"):
            attend_with_kvcache(backend, **call, **options)
    out = attend_with_kvcache(backend, **call, **options, config=small_config("mma"))
    assert_fault("attention_with_kvcache", "block_table", 0)
    assert np.isnan(out[:first_rows]).all()

    expected["cache_seqlens"][0], expected["block_table"][0] = 0, -1  # so it appends nothing
    out[:first_rows] = 0
    assert_accurate_with_kvcache(out, **expected, **options)
    for name in "k_cache", "v_cache":
        assert_same_bits(call[name], expected[name])


@pytest.mark.parametrize(
    ("new", "lengths", "table", "options"),
    [
        (1, [6, 4, 5, 7], [[1, 2, 3]] * 4, {}),  # a sequence for each draft
        ([9, 2], [0, 4], [[1, 2, 3], [1, 4, 5]], {}),  # a prefix that this call writes
        ([1, 4, 4], [8, 0, 4], [[1, 4, 5], [1, 2, 3], [1, 4, 6]], {}),  # and one in two parts
        (1, [0, 9], [[0, 0, 0], [0, 4, 5]], {"window": (4, 0)}),  # a freed page is the fillers'
        ([1, 0], [1, 7], [[1, 2, 3], [1, 4, 5]], {}),  # an idle row still lists a freed page
        (1, [9, 1], [[1, 2, 1], [3, 4, 5]], {"window": (7, 0)}),  # a ring buffer
    ],
    ids=str,
)
def test_sharing_that_loses_no_key(backend, monkeypatch, new, lengths, table, options):
    monkeypatch.setenv("NUMBA_FA_CHECK", "1")
    call, options = step(new, lengths, table), options | {"causal": True}
    expected = copy_of(call)
    out = attend_with_kvcache(backend, **call, **options, config=small_config("mma"))
    assert_accurate_with_kvcache(out, **expected, **options)
    assert_same_bits(call["k_cache"], expected["k_cache"])


@pytest.mark.parametrize(
    ("new", "lengths", "table", "argument"),
    [
        ([1, 1, 1], [4, 5, 2], [[-1, 2, 3], [1, 2, 3], [4, 5, 6]], "block_table"),
        ([4, 1, 1], [2, 6, 8], [[1, 2, 3], [1, 2, 3], [1, 4, 5]], "block_table"),
        ([4, 1, 1], [9, 10, 4], [[1, 2, 3], [1, 2, 3], [1, 4, 5]], "(cache_seqlens|block_table)"),
    ],
    ids=str,
)
def test_sharing_tokens_that_are_not_appended_is_a_fault(backend, new, lengths, table, argument):
    call = step(new, lengths, table)
    expected = copy_of(call)
    out = attend_with_kvcache(backend, **call, causal=True, config=small_config("mma"))
    assert_fault("attention_with_kvcache", argument, "[01]")
    assert np.isnan(out[:-1]).all()
    expected["cache_seqlens"][:2], expected["block_table"][:2] = 0, -1
    out[:-1] = 0
    assert_accurate_with_kvcache(out, **expected, causal=True)


def test_a_faulty_sequence_gives_no_other_the_right_to_overwrite(backend):
    call = step([1, 1, 12], [1, 7, 1], [[1, 2, 3]] * 3)
    old = call["k_cache"][1].copy()
    assert np.isnan(attend_with_kvcache(backend, **call, causal=True)).all()
    assert_fault("attention_with_kvcache", "(block_table|cache_seqlens)")
    assert_same_bits(call["k_cache"][1], old)


@pytest.mark.parametrize(("pages", "clashes"), [([1, 2, 1], True), ([1, 2, 2], False)], ids=str)
def test_a_first_prompt_must_not_lap_its_ring_buffer(backend, monkeypatch, pages, clashes):
    call, options = step([10], [0], [pages]), {"window": (3, 0), "config": small_config("mma")}
    assert (np.isnan(attend_with_kvcache(backend, **call, **options)) == clashes).all()
    if clashes:
        assert_fault("attention_with_kvcache", "block_table", 0)
    monkeypatch.setenv("NUMBA_FA_CHECK", "1")
    with pytest.raises(ValueError, match="one slot") if clashes else nullcontext():
        attend_with_kvcache(backend, **call, **options)


def test_the_host_ignores_huge_numbers_in_unused_pages(monkeypatch):
    monkeypatch.setenv("NUMBA_FA_CHECK", "1")
    call = random_cache(2, [9], 12, new=2, page_size=3) | {"key_range": int32([[3, 9]])}
    call["block_table"] = np.array([[2**63 - 1, 0, 0, 1]])
    attend_with_kvcache("simulator", **call, causal="top_left", window=(3, 0))
    assert_same_bits(call["k_cache"][1, :2], call["k"][0])


@pytest.mark.parametrize("check", ["0", "1"])
def test_an_append_with_no_queries_keeps_the_keys_of_its_window(backend, monkeypatch, check):
    monkeypatch.setenv("NUMBA_FA_CHECK", check)
    call = step(1, [9, 9], [[1, 2, 1], [-1, 4, 5]])
    call["q"], old = call["q"][:, :0], call["k_cache"][1].copy()
    with pytest.raises(ValueError, match="overwrite a key") if check == "1" else nullcontext():
        attend_with_kvcache(backend, **call)
    if check == "0":
        assert_fault("attention_with_kvcache", "block_table", 0)
    assert_same_bits(call["k_cache"][1], old)
    attend_with_kvcache(backend, **call, window=(7, 0))
    assert_same_bits(call["k_cache"][[1, 5], 1], call["k"][:, 0])


def faulty_sequences(call, new, reach):
    """Return who must not append and who shares their tokens, by going through every slot."""
    table, before, size = call["block_table"], call["cache_seqlens"], call["k_cache"].shape[1]
    first = np.maximum(before - reach, 0)
    claims, refused = defaultdict(list), set()

    def slot(b, key):
        return table[b, key // size], key % size

    def shares(b, writer):
        key = max(before[writer], first[b])
        return key < min(before[b], before[writer] + new[writer]) and slot(b, key) == slot(
            writer, key
        )

    def follows(b, writer):
        last = claims[slot(b, before[b] - 1)]
        return shares(b, writer) and any(x == before[b] - 1 and shares(b, w) for w, x in last)

    for b, count in enumerate(new):
        for key in range(before[b], before[b] + count):
            claims[slot(b, key)].append((b, key))
    for b in np.flatnonzero(before == 0):
        pages = [page for page, _ in groupby(table[b, : -(-new[b] // size)])]
        refused |= {b} if len(set(pages)) < len(pages) else set()
    for b in np.flatnonzero(before):
        for key in range(first[b], before[b] + new[b]):
            for writer, position in claims[slot(b, key)]:
                if key >= before[b] and (writer, position) != (b, key):
                    refused |= {b, writer}
                elif key < before[b] and not (position == key and follows(b, writer)):
                    refused.add(writer)
    return refused, {b for b in np.flatnonzero(before) for w in refused if follows(b, w)}


def tangled_step(rng, batch, capacity, size, longest):
    """Return a packed step in which some sequences fork from others, and a few pages are wrong."""
    new = rng.integers(1, rng.choice([2, 2, 3, longest + 1], batch))
    lengths = rng.integers(capacity - longest + 1, size=batch)
    call = random_step(list(new), lengths, capacity, page_size=size, heads=1, kv_heads=1)
    call = with_table(call, call["block_table"])
    table, lengths = call["block_table"], call["cache_seqlens"]
    for child, parent in rng.integers(batch, size=(rng.integers(1, 2 + batch // 8), 2)):
        if rng.random() < 0.7:
            lengths[child] = min(lengths[parent] + new[parent], capacity - new[child])
        pages = -(-lengths[child] // size)
        table[child, :pages] = table[parent, :pages]
    for b in rng.integers(batch, size=rng.integers(2 + batch // 16)):
        other = rng.integers(batch)
        key = rng.integers(lengths[other] + new[other])
        table[b, (lengths[b] + rng.integers(new[b])) // size] = table[other, key // size]
    return call, new


def check_tangled_step(backend, monkeypatch, seed, *sizes):
    rng = np.random.default_rng(seed)
    (call, new), reach = tangled_step(rng, *sizes), int(rng.choice([2, 9, 10**6]))
    refused, spoiled = faulty_sequences(call, new, reach)
    expected, options = copy_of(call), {"window": (reach, 0), "config": small_config("mma")}
    out = attend_with_kvcache(backend, **call, **options)
    if refused:
        assert_fault("attention_with_kvcache", "block_table")
    owners = np.arange(len(new)).repeat(new)
    assert set(owners[np.isnan(out).all(axis=(1, 2))]) == refused | spoiled
    assert not np.isnan(out[~np.isin(owners, [*refused, *spoiled])]).any()

    monkeypatch.setenv("NUMBA_FA_CHECK", "1")
    with pytest.raises(ValueError, match="own page") if refused else nullcontext():
        attend_with_kvcache(backend, **copy_of(expected) | {"q": call["q"][:, :0]}, **options)
    monkeypatch.setenv("NUMBA_FA_CHECK", "0")
    pages = expected["block_table"][owners[expected["cache_seqlens"][owners] == 0]]
    expected["cache_seqlens"][[*refused]], expected["block_table"][[*refused]] = 0, -1
    Step(**expected, window=(reach, 0)).append()
    # Two empty sequences that share a page are fillers, and either may be the last to write it.
    is_decided = ~np.isin(np.arange(len(call["k_cache"])), pages)
    assert_same_bits(call["k_cache"][is_decided], expected["k_cache"][is_decided])


@pytest.mark.parametrize("seed", range(6))
def test_tangled_tables(backend, monkeypatch, seed):
    check_tangled_step(backend, monkeypatch, seed, 4, 12, (4, 2, 1)[seed % 3], 5)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "sizes",
    [(5, 12, 2, 5), (70, 64, 16, 20), (3, 3000, 1, 2500), (600, 32, 4, 9), (2100, 8, 4, 2)],
    ids=str,
)
def test_many_tangled_tables(monkeypatch, sizes):
    """These take several blocks, several sequences per thread, and more claims than fit at once."""
    for seed in range(100 // sizes[0] + 3):
        check_tangled_step("cuda", monkeypatch, seed, *sizes)


@pytest.mark.gpu
@pytest.mark.parametrize("capacity", [16, 16384])  # one warp checks a sequence, or several do
@pytest.mark.parametrize(("writer", "holder"), [(0, 149), (149, 0), (31, 32), (70, 100)])
def test_an_append_over_an_old_key_is_found_in_a_large_batch(capacity, writer, holder):
    call = random_cache(1, [9] * 150, capacity, new=1, page_size=16)
    call["cache_seqlens"][writer], page = 3, call["block_table"][holder, 0]
    call["block_table"][writer, 0], old = page, call["k_cache"][page, :9].copy()
    out = attend_with_kvcache("cuda", **call)
    assert_fault("attention_with_kvcache", "block_table", writer)
    assert np.isnan(out[writer]).all()
    assert np.isfinite(np.delete(out, writer, axis=0)).all()
    assert_same_bits(call["k_cache"][page, :9], old)
