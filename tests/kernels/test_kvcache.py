"""Contiguous and paged caches, appending, and keys split across blocks."""

from dataclasses import replace
from functools import partial
from itertools import product

import numpy as np
import pytest

from numba_fa import KernelConfig, attention_varlen, attention_with_kvcache

from ..gpus import GPUS
from ..support import (
    assert_accurate,
    assert_same_bits,
    attend_with_kvcache,
    check_attention,
    check_kvcache,
    check_varlen,
    int32,
    paged,
    random_cache,
    random_qkv,
    random_varlen,
    small_config,
)
from ..support.planning import launches_of
from .cases import cases

both_caches = pytest.mark.parametrize("page_size", [None, 16], ids=["contiguous", "paged"])


def causal(kernel, num_splits=1):
    """The options of most tests here, so that they share their compiled kernels."""
    return {"causal": True, "num_splits": num_splits, "config": small_config(kernel)}


@both_caches
def test_nan_in_unused_slots_gives_the_same_as_zeros(backend, kernel, page_size):
    call = random_cache(1, [32, 64, 96, 48], 128, page_size=page_size)
    out, _ = check_kvcache(backend, **call, **causal(kernel))
    zeroed = {name: np.nan_to_num(call[name]) for name in ("k_cache", "v_cache")}
    assert_same_bits(out, attend_with_kvcache(backend, **call | zeroed, **causal(kernel)))


@cases(
    ("page_size", "queries", "new"),
    [(page_size, *sizes) for page_size, sizes in product([None, 16], [(1, 1), (20, 20), (2, 20)])],
    not_simulated=[(16, 20, 20), (None, 2, 20)],
)
def test_appending(backend, kernel, page_size, queries, new):
    lengths = [0, 15, 48 - new]
    call = random_cache(queries, lengths, 48, new=new, page_size=page_size)
    check_kvcache(backend, **call, **causal(kernel))
    assert call["cache_seqlens"].tolist() == lengths


@cases(
    ("queries", "num_splits", "is_padded"),
    [(1, 2, False), (1, 2, True), (20, 1, True)],
    not_simulated=[(1, 2, True)],
)
def test_one_page_of_any_size_for_each_sequence(backend, kernel, queries, num_splits, is_padded):
    call = paged(random_cache(queries, [36, 22], 37, new=1), 37)
    if is_padded:
        call["key_range"] = int32([[19, 37], [3, 37]])
        for (page,), (first, _) in zip(call["block_table"], call["key_range"], strict=True):
            call["k_cache"][page, :first] = call["v_cache"][page, :first] = np.nan
    check_kvcache(backend, **call, **causal(kernel, num_splits))


def test_decoding_token_by_token_equals_one_causal_call(backend, kernel):
    q, k, v = random_qkv(4, 4, heads=2, kv_heads=1, dim=8, seed=5)
    call = random_cache(1, [14], 32, heads=2, kv_heads=1)
    prompt = [call[name][:, :14].copy() for name in ("k_cache", "v_cache")]
    call, outs = paged(call, 16), []
    for i in range(4):
        call |= {"q": q[:, [i]], "k": k[:, [i]], "v": v[:, [i]], "cache_seqlens": int32([14 + i])}
        outs.append(attend_with_kvcache(backend, **call, **causal(kernel)))
    k, v = (np.concatenate(parts, axis=1) for parts in zip(prompt, (k, v), strict=True))
    assert_accurate(np.concatenate(outs, axis=1), q, k, v, causal=True)


@pytest.mark.usefixtures("two_multiprocessors")
@pytest.mark.parametrize(("group", "queries"), [(3, 1), (7, 5), (3, 16)])
def test_groups_of_heads_that_do_not_fill_a_tile(backend, kernel, group, queries):
    call = random_cache(queries, [19], 32, heads=2 * group, kv_heads=2)
    check_kvcache(backend, **call, **causal(kernel))


def test_a_group_of_heads_larger_than_a_tile(backend):
    call = random_cache(1, [19], 32, heads=71, kv_heads=1)
    check_kvcache(backend, **call, **causal("mma"))


def test_k_and_v_interleaved_in_one_buffer(backend, kernel):
    call = random_cache(1, [20, 5], 32, new=1, page_size=16, heads=2)
    fused = np.stack([call["k_cache"], call["v_cache"]], axis=2)
    call |= {"k_cache": fused[:, :, 0], "v_cache": fused[:, :, 1]}
    call["block_table"] = np.asfortranarray(call["block_table"])
    call["cache_seqlens"] = call["cache_seqlens"].repeat(2)[::2]
    check_kvcache(backend, **call, **causal(kernel))


@both_caches
def test_caches_that_cannot_be_read_in_place_are_still_appended_to(backend, page_size):
    call = random_cache(1, [20, 5], 32, new=1, page_size=page_size, dim=5, dim_v=3)
    check_kvcache(backend, **call, **causal("mma"))


@pytest.mark.parametrize("page_size", [1, 7, 48, 64, 256])
def test_pages_smaller_and_larger_than_a_block(backend, kernel, page_size):
    capacity = page_size * max(3, 100 // page_size)
    lengths = [max(page_size, 70) + 3] + [capacity, 1] * (backend == "cuda")
    call = random_cache(2, lengths, capacity, page_size=page_size)
    config = replace(small_config(kernel), block_k=64)
    check_kvcache(backend, **call, window=(70, 0), num_splits=1, config=config)


@pytest.mark.parametrize(
    ("page_size", "block_k"), [(8, 64), (24, 48), (48, 80), (128, 64), (12, 48)]
)
def test_the_tma_loads_pages_in_boxes_of_eight_rows_or_a_multiple(backend, page_size, block_k):
    call = random_cache(2, [203, 8, 0], 384, page_size=page_size)
    options = {"num_splits": 2, "config": replace(small_config("wgmma"), block_k=block_k)}
    launches = launches_of(partial(attention_with_kvcache, **call, **options), GPUS["sm_90"])
    assert launches[1].config.maps_keys == (page_size % 8 == 0)
    check_kvcache(backend, **call, **options)


@pytest.mark.parametrize("unused", [-1, 2**31 - 1])
def test_table_entries_that_no_query_sees(backend, kernel, unused):
    call = random_cache(2, [0, 17, 110], 128, page_size=16)
    table = call["block_table"]
    table[0] = table[1, 2:] = table[2, 7:] = unused
    table[2, :2] = unused  # freed, because the window has passed them
    config = replace(small_config(kernel), block_k=64)
    check_kvcache(backend, **call, window=(70, 0), num_splits=1, config=config)


def test_table_entries_past_a_top_left_diagonal(backend, kernel):
    call = random_cache(17, [48], 48, page_size=16)
    call["block_table"][0, 2] = -1
    config = replace(small_config(kernel), block_k=64)
    check_kvcache(backend, **call, causal="top_left", num_splits=1, config=config)


@pytest.mark.parametrize("block_k", [8, 24])
def test_splits_that_start_inside_a_page(backend, block_k):
    call = random_cache(1, [64], 64, page_size=16)
    config = replace(small_config("simple"), block_k=block_k)
    check_kvcache(backend, **call, num_splits=4, config=config)


def test_shared_pages(backend, kernel):
    call = random_cache(1, [40, 32, 35], 48, new=1, page_size=16)
    call["block_table"][1:, :2] = call["block_table"][0, :2]
    call["block_table"][2, 1] = call["block_table"][2, 0]
    check_kvcache(backend, **call, **causal(kernel))


@pytest.mark.parametrize("lengths", [[], [0, 0]], ids=["no sequences", "no keys"])
def test_an_empty_cache(backend, kernel, lengths):
    call = random_cache(1, lengths or [0], 16)
    call = {name: x[: len(lengths)] for name, x in call.items()}
    out, lse = attend_with_kvcache(backend, **call, **causal(kernel, 2), return_lse=True)
    assert out.shape == call["q"].shape
    assert not out.any()
    assert (lse == -np.inf).all()


def test_appending_with_no_queries(backend):
    check_kvcache(backend, **random_cache(0, [3, 15], 32, new=2), **causal("mma"))


@pytest.mark.parametrize("num_splits", [None, 2, 3, 7])
def test_any_number_of_splits(backend, kernel, num_splits):
    check_kvcache(backend, **random_cache(2, [1, 50], 64), **causal(kernel, num_splits))


def test_far_more_splits_than_blocks(backend):
    num_splits = 40 if backend == "simulator" else 1024
    check_kvcache(backend, **random_cache(1, [40], 64), **causal("mma", num_splits))


@pytest.mark.parametrize("scale", [3e4, -3e4, 1e25])
def test_huge_equal_scores_across_splits(backend, kernel, scale):
    """Such an lse has no bits left for the number of keys in its split, and the splits differ."""
    call = random_cache(1, [37], 64)
    call["q"][:] = call["k_cache"][:, :37] = 100
    call["v_cache"][:, 32:37] = 8
    out = attend_with_kvcache(backend, **call, scale=scale, **causal(kernel, 4))
    mean = call["v_cache"][0, :37].astype(float).mean(axis=0)
    np.testing.assert_allclose(out[0, 0], mean, atol=2e-3)


def test_one_split_that_outweighs_the_others(backend, kernel):
    call = random_cache(1, [64], 64)
    call["q"][:], call["k_cache"][:, 20] = 200, 200
    out = attend_with_kvcache(backend, **call, **causal(kernel, 4))
    assert_same_bits(out[0, 0], call["v_cache"][0, 20])


def test_a_nan_key_survives_the_joining_of_splits(backend, kernel):
    call = random_cache(1, [40, 40], 64)
    call["k_cache"][0, 20] = np.nan
    out, lse = attend_with_kvcache(backend, **call, **causal(kernel, 3), return_lse=True)
    assert np.isnan(out[0]).all()
    assert np.isnan(lse).ravel().tolist() == [True, False]
    assert np.isfinite(out[1]).all()


def test_a_sink_counts_once_however_many_splits(backend):
    call = random_cache(1, [0, 50], 64, heads=2, kv_heads=1)
    sinks = np.float32([3, 200])
    _, lse = check_kvcache(backend, **call, sinks=sinks, **causal("mma", 3))
    np.testing.assert_allclose(lse[0, :, 0], sinks, rtol=1e-6)


def test_plain_attention_with_few_queries_and_many_keys(backend):
    keys = 1100 if backend == "simulator" else 40_000
    q, k, v = random_qkv(2, keys, heads=3, kv_heads=1, dim=8)
    check_attention(backend, q, k, v, causal=True)


@pytest.mark.parametrize(
    ("queries", "length", "left", "num_splits"),
    [(1, 60, 9, 1), (1, 60, 20, 1), (1, 60, 40, 3), (3, 58, 4, 2), (20, 64, 9, 1)],
)
def test_paged_keys_before_the_window_may_be_nan(
    backend, kernel, queries, length, left, num_splits
):
    call = random_cache(queries, [length], 64)
    for name in "k_cache", "v_cache":
        call[name][0, : length - queries - left] = np.nan
    options = {"window": (left, 0), "num_splits": num_splits, "config": small_config(kernel)}
    out = attend_with_kvcache(backend, **paged(call, 16), **options)
    k, v = (np.nan_to_num(call[name][:, :length]) for name in ("k_cache", "v_cache"))
    assert_accurate(out, call["q"], k, v, window=(left, 0))


@pytest.mark.usefixtures("two_multiprocessors")
def test_a_dense_group_shares_the_hopper_kernels_tiles(backend):
    q, k, v = random_qkv(17, 20, heads=5, kv_heads=1, dim=8, batch=1 if backend != "cuda" else 60)
    check_attention(backend, q, k, v, causal=True, config=small_config("wgmma"))


@cases(("kernel",), [("simple",), ("mma",), ("wgmma",)], not_simulated=[("simple",), ("wgmma",)])
def test_packed_keys_are_split_when_the_queries_are_few(backend, kernel):
    arrays = random_varlen([2, 0, 1], [1500, 3, 40], spare=1, heads=2, kv_heads=1)
    config = KernelConfig(kernel, block_k=64)
    assert len(launches_of(partial(attention_varlen, *arrays, config=config), GPUS["sm_90"])) == 3
    check_varlen(backend, *arrays, config=config)
