"""Unchecked lengths and page numbers never lead outside the arrays.

The simulator raises at a stray access, and so does compute-sanitizer. Guard bands show the stray
writes that stay within an allocation.
"""

import numpy as np
import pytest

from ..support import (
    assert_accurate,
    assert_accurate_with_kvcache,
    assert_same_bits,
    attend,
    attend_varlen,
    attend_with_kvcache,
    guarded,
    int32,
    random_cache,
    random_mask,
    random_qkv,
    random_varlen,
    small_config,
)
from .cases import cases

LOWEST, HIGHEST = -(2**31), 2**31 - 1


@pytest.fixture(autouse=True)
def unchecked(monkeypatch):
    monkeypatch.delenv("NUMBA_FA_CHECK", raising=False)
    monkeypatch.setattr("numba_fa.api._device_values.check", lambda *a: None)


def check_that_only_sequence_0_counts(backend, call, **options):
    """The other sequences have no valid slot to append to, and must disturb nothing."""
    expected = {name: x.copy() for name, x in call.items()}
    out, out_is_intact = guarded(call["q"])
    call["k_cache"], k_is_intact = guarded(call["k_cache"])
    call["v_cache"], v_is_intact = guarded(call["v_cache"])
    attend_with_kvcache(backend, **call, causal=True, out=out, **options)
    assert (out_is_intact(), k_is_intact(), v_is_intact()) == (True, True, True)

    pool = ("k_cache", "v_cache") if "block_table" in call else ()
    first = {name: x if name in pool else x[:1] for name, x in expected.items()}
    assert_accurate_with_kvcache(out[:1], **first, causal=True)
    for name in "k_cache", "v_cache":
        assert_same_bits(call[name], expected[name])


@cases(
    ("page_size", "queries", "num_splits"),
    [(None, 1, 2), (None, 20, 1), (16, 1, 2), (16, 20, 1)],
    not_simulated=[(None, 1, 2)],
)
def test_garbage_cache_lengths(backend, kernel, page_size, queries, num_splits):
    call = random_cache(queries, [20] * 6, 32, new=1, page_size=page_size)
    call["cache_seqlens"][1:] = 32, 33, -1, HIGHEST, LOWEST  # the first of these is a full cache
    config = small_config(kernel)
    check_that_only_sequence_0_counts(backend, call, num_splits=num_splits, config=config)


@pytest.mark.parametrize("queries", [1, 20])
def test_garbage_page_numbers(backend, kernel, queries):
    call = random_cache(queries, [20] * 5, 32, new=1, page_size=16)
    call["block_table"][1:] = [[len(call["k_cache"])], [-1], [HIGHEST], [LOWEST]]
    check_that_only_sequence_0_counts(backend, call, num_splits=1, config=small_config(kernel))


def test_garbage_that_looks_valid_in_its_low_32_bits(backend):
    call = random_cache(1, [20] * 4, 32, new=1, page_size=16, index=np.int64)
    call["cache_seqlens"][1:3] = 2**32 + 5, 2**63 - 1
    call["block_table"][3] += 2**32
    check_that_only_sequence_0_counts(backend, call, num_splits=1, config=small_config("mma"))


def test_garbage_length_whose_append_runs_over_the_end(backend):
    call = random_cache(1, [31, 5], 32, new=3)
    before = call["k_cache"].copy()
    attend_with_kvcache(backend, **call, causal=True, num_splits=1, config=small_config("mma"))
    assert_same_bits(call["k_cache"][0, :31], before[0, :31])
    assert_same_bits(call["k_cache"][1, :5], before[1, :5])


def test_garbage_key_ranges(backend, kernel):
    key_range = int32([[3, 18], [-5, 21], [15, 4], [LOWEST, HIGHEST], [HIGHEST, LOWEST], [30, 90]])
    q, k, v = random_qkv(18, 20, batch=len(key_range), dim=8)
    out, is_intact = guarded(q)
    attend(backend, q, k, v, key_range=key_range, out=out, config=small_config(kernel))
    assert is_intact()
    assert_accurate(out[:1], q[:1], k[:1], v[:1], key_range=key_range[:1])


@pytest.mark.parametrize(
    "starts", [[0, 20, 31, 60], [-7, 25, 3, 30], [HIGHEST, LOWEST, HIGHEST, 0]]
)
@pytest.mark.parametrize("side", [0, 1], ids=["q", "k"])
def test_garbage_cu_seqlens(backend, kernel, side, starts):
    q, k, v, *both = random_varlen([20, 4, 6], [20, 4, 6])
    both[side] = int32(starts)
    out, is_intact = guarded(q)
    attend_varlen(backend, q, k, v, *both, causal=True, out=out, config=small_config(kernel))
    assert is_intact()


def test_garbage_max_seqlens_do_not_lead_outside_the_mask(backend, kernel):
    q, *others = random_varlen([5, 70], [5, 40])
    out, is_intact = guarded(q)
    options = {"mask": random_mask(2, 1, 18, 9), "max_seqlen_q": 18, "max_seqlen_k": 9}
    attend_varlen(backend, q, *others, out=out, config=small_config(kernel), **options)
    assert is_intact()
