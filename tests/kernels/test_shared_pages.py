"""Sequences may share pages, but a new token must not take a slot that another token needs."""

from contextlib import nullcontext

import numpy as np
import pytest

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
    out = attend_with_kvcache(backend, **call)
    assert (np.isnan(out) == clashes).all()
    if clashes:
        assert_fault("attention_with_kvcache", "block_table", "[01]")
    monkeypatch.setenv("NUMBA_FA_CHECK", "1")
    with pytest.raises(ValueError, match="one slot") if clashes else nullcontext():
        attend_with_kvcache(backend, **call)


@pytest.mark.parametrize(("one", "other"), [(0, 69), (31, 32), (64, 68)])
def test_a_shared_slot_is_found_in_a_large_batch(backend, one, other):
    call = random_cache(0, [3] * 70, 16, new=1, page_size=16)
    call["block_table"][other] = call["block_table"][one]
    attend_with_kvcache(backend, **call)
    assert_fault("attention_with_kvcache", "block_table", other)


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


def test_a_call_with_no_heads_appends_and_reads_nothing(monkeypatch):
    """The drop-ins append so, and their window is unknown to that call."""
    monkeypatch.setenv("NUMBA_FA_CHECK", "1")
    call = step(1, [9, 9], [[1, 2, 1], [-1, 4, 5]])
    attend_with_kvcache("simulator", **call | {"q": call["q"][:, :, :0]})
    assert_same_bits(call["k_cache"][[1, 5], 1], call["k"][:, 0])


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
