"""Packed queries on a cache: prompts, drafts and single tokens in one call."""

import numpy as np
import pytest

import numba_fa

from ..support import (
    Capturing,
    assert_accurate_with_kvcache,
    assert_fault,
    assert_same_bits,
    attend_with_kvcache,
    check_kvcache,
    guarded,
    int32,
    random_cache,
    random_floats,
    random_mask,
    random_step,
    random_tree,
    random_varlen,
    rotary_tables,
    small_config,
)
from .cases import cases

GQA = {"heads": 3, "kv_heads": 1}


def causal(kernel):
    return {"causal": True, "config": small_config(kernel)}


@cases(("page_size",), [(None,), (1,), (3,), (16,), (48,)], not_simulated=[(None,), (48,)])
@pytest.mark.usefixtures("two_multiprocessors")
def test_a_mixed_step(backend, kernel, page_size):
    call = random_step([1, 0, 23, 3], [40, 7, 0, 14], 48, spare=2, page_size=page_size, **GQA)
    check_kvcache(backend, **call, **causal(kernel))


def test_a_mixed_step_on_a_contiguous_cache_with_split_keys(backend):
    call = random_step([2, 1], [30, 47], 48, appends=False, spare=1, heads=4, kv_heads=2)
    check_kvcache(backend, **call, sinks=random_floats(4), num_splits=2, **causal("mma"))


@pytest.mark.usefixtures("two_multiprocessors")
@pytest.mark.parametrize("num_splits", [1, 2])
def test_a_group_that_fills_two_warpgroups_and_a_second_tile(backend, num_splits):
    call = random_step([45], [3], 48, page_size=4, **GQA)
    check_kvcache(backend, **call, window=(9, 0), num_splits=num_splits, **causal("wgmma"))


def test_the_longest_length_is_only_a_hint(backend):
    call = random_step([1, 18], [9, 2], 20, page_size=5)
    out, _ = check_kvcache(backend, **call, max_seqlen_q=1, causal=True)
    assert_same_bits(out, attend_with_kvcache(backend, **call, max_seqlen_q=2**20, causal=True))


def test_a_prompt_on_the_kernel_for_decoding(backend):
    """The host takes many sequences with few tokens in all for single tokens."""
    call = random_step([0] * 17 + [18], [0] * 17 + [2], 20, page_size=5)
    check_kvcache(backend, **call, causal=True)


def test_heads_may_come_first_in_the_caches(backend):
    call = random_step([2, 5], [9, 2], 12, page_size=4, heads=2)
    call |= {name: call[name].swapaxes(1, 2) for name in ("k_cache", "v_cache")}
    check_kvcache(backend, **call, layout="bhsd", **causal("mma"))


def step_with_own_keys(page_size):
    """Sequence 1 only appends, 2 only attends, and 3 does neither. K ends with padding."""
    call = random_step([2, 0, 3, 0, 1], [5, 6, 7, 2, 0], 16, page_size=page_size)
    _, k, v, _, starts = random_varlen([0] * 5, [4, 3, 0, 0, 6], spare=2, seed=1)
    return call | {"k": k, "v": v, "cu_seqlens_k": starts}


@pytest.mark.parametrize(("page_size", "rotates"), [(None, False), (4, False), (2, True)])
def test_new_tokens_may_be_packed_by_their_own_starts(backend, page_size, rotates):
    call = step_with_own_keys(page_size) | (rotary_tables(16, 2) if rotates else {})
    check_kvcache(backend, **call, **causal("mma"))


@pytest.mark.parametrize(
    ("argument", "index", "value", "bad", "rows"),
    [
        ("cu_seqlens_k", 5, 99, 4, [5]),
        ("cu_seqlens_k", 0, 1, 0, [0, 1]),
        ("cache_seqlens", 1, 14, 1, []),
        ("cache_seqlens", 2, 17, 2, [2, 3, 4]),
        ("block_table", (1, 2), -1, 1, []),
    ],
    ids=str,
)
def test_a_fault_among_such_tokens(backend, monkeypatch, argument, index, value, bad, rows):
    call = step_with_own_keys(4)
    own_pages = call["block_table"][bad].copy()
    call[argument][index], before = value, call["k_cache"][own_pages]
    monkeypatch.setenv("NUMBA_FA_CHECK", "1")
    with pytest.raises(ValueError, match=rf"^{argument}\["):
        attend_with_kvcache(backend, **call, **causal("mma"))
    monkeypatch.setenv("NUMBA_FA_CHECK", "0")
    out = attend_with_kvcache(backend, **call, **causal("mma"))
    assert_fault("attention_with_kvcache", argument, bad)
    assert np.flatnonzero(np.isnan(out).any(axis=(1, 2))).tolist() == rows
    assert_same_bits(call["k_cache"][own_pages], before)


def by_distance(table):
    return lambda score, batch, head, i, j: score + table[batch, j] - 0.1 * i


@pytest.mark.usefixtures("two_multiprocessors")
def test_every_feature_at_once(backend, kernel):
    call = random_step([4, 1, 7], [20, 9, 0], 24, spare=1, page_size=2, heads=2, kv_heads=1)
    features = {
        "max_seqlen_q": 7,
        "window": (18, 0),
        "key_range": int32([[3, 24], [0, 9], [1, 24]]),
        "tree_mask": random_tree(3, 4),
        "mask": random_mask(3, 2, 7, 24),
        "mask_mod": lambda batch, head, i, j: (i + j + batch) % 5 != 0,
        "bias": random_floats(2, 7, 24),
        "alibi_slopes": random_floats(3, 2),
        "sinks": random_floats(2),
        "softcap": 3.0,
        "score_mod": Capturing(by_distance, random_floats(3, 24)),
    }
    check_kvcache(backend, **call, **features, **rotary_tables(24, 3), **causal(kernel))


def test_pages_that_only_another_sequences_queries_would_reach_may_hold_nan(backend, kernel):
    call = random_step([20, 1], [20, 40], 48, appends=False, page_size=16)
    for name in "k_cache", "v_cache":
        call[name][call["block_table"][1, :2]] = np.nan
    out = attend_with_kvcache(backend, **call, window=(7, 0), **causal(kernel))
    call |= {name: np.nan_to_num(call[name]) for name in ("k_cache", "v_cache")}
    assert_accurate_with_kvcache(out, **call, window=(7, 0))


def test_pages_outside_a_key_range_need_not_exist(backend, kernel):
    call = random_cache(1, [20], 20, page_size=4)
    call["block_table"][0, [0, 4]] = -1
    check_kvcache(backend, **call, key_range=int32([[5, 16]]), **causal(kernel))


@pytest.mark.parametrize("queries", [[], [0, 0]])
def test_a_step_with_no_tokens(backend, queries):
    call = random_step([0, 0], [3, 4], 8, page_size=4)
    call["cu_seqlens_q"] = call["cu_seqlens_q"][: len(queries) + 1]
    call |= {name: call[name][: len(queries)] for name in ("cache_seqlens", "block_table")}
    out, lse = attend_with_kvcache(backend, **call, return_lse=True)
    assert (out.shape, lse.shape) == ((0, 1, 8), (1, 0))


def test_fillers_among_packed_sequences(backend):
    call = random_step([3, 1, 1, 1], [5, 0, 0, 0], 8, page_size=4)
    call["block_table"][1], call["block_table"][2:] = -1, 0
    out = attend_with_kvcache(backend, **call, **causal("mma"))
    assert_accurate_with_kvcache(
        out[:3],
        **call
        | {name: call[name][:3] for name in "qkv"}
        | {"cu_seqlens_q": int32([0, 3, 3, 3, 3])},
        causal=True,
    )
    assert not out[3].any()
    assert np.isfinite(out).all()


def spoil_length(call):
    call["cache_seqlens"][1] = 14


def spoil_page(call):
    call["block_table"][1, 0] = 99


def spoil_start(call):
    call["cu_seqlens_q"][3] = 99


@pytest.mark.usefixtures("unchecked")
@pytest.mark.parametrize(
    ("spoil", "argument", "bad"),
    [
        (spoil_length, "cache_seqlens", 1),
        (spoil_page, "block_table", 1),
        (spoil_start, "cu_seqlens_q", 2),
    ],
)
@pytest.mark.parametrize("kernel", ["mma", "wgmma"])
def test_a_bad_value_spoils_only_its_own_sequence(backend, kernel, spoil, argument, bad):
    call = random_step([2, 3, 1], [5, 6, 7], 16, page_size=2)
    good = {name: x.copy() for name, x in call.items()}
    rows, own_pages = slice(*good["cu_seqlens_q"][bad : bad + 2]), good["block_table"][bad]
    (call["k_cache"], k_is_intact), before = guarded(call["k_cache"]), call["k_cache"]
    spoil(call)
    out = attend_with_kvcache(backend, **call, **causal(kernel))
    assert_fault("attention_with_kvcache", argument, bad)

    expected = attend_with_kvcache(backend, **good, **causal(kernel))
    if argument == "cu_seqlens_q":  # no sequence owns those rows now
        assert not np.nan_to_num(out[rows]).any()
    else:
        assert np.isnan(out[rows]).all()
    assert_same_bits(np.delete(out, rows, axis=0), np.delete(expected, rows, axis=0))
    good["k_cache"][own_pages] = before[own_pages]  # nothing of it was appended
    assert_same_bits(call["k_cache"], good["k_cache"])
    assert k_is_intact()


@pytest.mark.usefixtures("unchecked")
@pytest.mark.parametrize("n", [0, 14])
def test_neither_side_of_a_fall_in_the_starts_appends(backend, n):
    """Entry n + 2 should be n + 3. As it is, sequence n + 1 would run on into another's page.

    After 14 other sequences, those two have their pages checked by different thread blocks.
    """
    call = random_step([1] * n + [1, 2, 2, 4, 1], [1] * n + [1, 1, 1, 0, 2], 8, page_size=4)
    table, before = call["block_table"], call["k_cache"].copy()
    table[n + 1, 1], call["cu_seqlens_q"][n + 2] = table[n + 4, 0], n + 8
    out = attend_with_kvcache(backend, **call, **causal("mma"))
    assert_fault("attention_with_kvcache", "cu_seqlens_q")
    assert np.isnan(out).any(axis=(1, 2)).tolist() == [False] * (n + 1) + [True] * 8 + [False]
    before[table[: n + 1, 0], 1], before[table[n + 4, 0], 2] = call["k"][: n + 1], call["k"][n + 9]
    assert_same_bits(call["k_cache"], before)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (spoil_length, r"cache_seqlens\[1\] is 14"),
        (spoil_page, r"block_table\[1, 0\] is 99"),
        (spoil_start, r"cu_seqlens_q\[3\] is 99"),
    ],
)
def test_the_host_refuses_a_bad_value_before_any_write(spoil, message):
    call = random_step([2, 3, 1], [5, 6, 7], 16, page_size=2)
    before = call["k_cache"].copy()
    spoil(call)
    with pytest.raises(ValueError, match=message):
        attend_with_kvcache("simulator", **call)
    assert_same_bits(call["k_cache"], before)


@pytest.mark.usefixtures("unchecked")
@pytest.mark.parametrize("place", [0, 255, 256, 600])
def test_a_missing_page_is_found_anywhere_in_a_long_table(backend, place):
    call = random_cache(1, [601], 1100, page_size=1)
    call["block_table"][0, place] = -1
    assert np.isnan(attend_with_kvcache(backend, **call, num_splits=1)).all()
    assert_fault("attention_with_kvcache", "block_table", 0)


STEP = random_step([2, 3], [5, 6], 16, page_size=4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"q": STEP["q"][None]}, r"total_tokens, heads, head_dim\), but the caches as"),
        ({"k": STEP["k"][:4], "v": STEP["v"][:4]}, "a token for each of q's"),
        ({"cu_seqlens_q": int32([[0, 2, 5]])}, r"use \(batch \+ 1,\)"),
        ({"cu_seqlens_q": int32([0, 5])}, r"block_table is \(2, 4\); use \(1,"),
        ({"cu_seqlens_k": int32([0, 5])}, r"both need \(batch \+ 1,\)"),
        ({"cu_seqlens_k": int32([0, 2, 5]), "k": None, "v": None}, "but k is None"),
        ({"cu_seqlens_k": int32([0, 2, 5]), "cu_seqlens_q": None}, "but cu_seqlens_q is None"),
        ({"cache_seqlens": int32([5])}, r"cache_seqlens is \(1,\)"),
        ({"block_table": None}, "the same batch size"),
        ({"bias": np.zeros(16, np.float32)}, "pass max_seqlen_q with it"),
        ({"cu_seqlens_q": None, "max_seqlen_q": 3}, "it is for packed queries"),
        ({"tree_mask": np.ones((3, 3), bool)}, r"tree_mask is \(3, 3\)"),
        ({"tree_mask": np.ones((3, 3, 3), bool)}, r"use \(2 or 1, n, n\)"),
        ({"tree_mask": np.ones((1, 3, 3))}, "tree_mask is float64; use bool"),
        ({"tree_mask": random_tree(1, 3), "causal": "top_left"}, "use causal=True"),
        ({"rotary_cos": np.ones((16, 2))}, "rotary_sin is None"),
        ({"rotary_interleaved": True}, "rotary_cos is None"),
        (rotary_tables(15, 2), "each of the cache's 16 positions"),
        (rotary_tables(16, 5), "at most head_dim / 2 = 4 columns"),
        (rotary_tables(16, 2) | {"rotary_sin": np.ones((16, 2))}, "use one dtype"),
        (rotary_tables(16, 2) | {"rotary_interleaved": 1}, "use True or False"),
        ({"batch_invariant": True, "num_splits": 2}, "splits no keys"),
        ({"batch_invariant": "yes"}, "use True or False"),
    ],
)
def test_bad_arguments(change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        numba_fa.attention_with_kvcache(**STEP | change, backend="simulator")
