"""A bad length or page that no host has checked gives NaN for its sequence, and then an error.

It never leads outside the arrays. The simulator raises at a stray access, and so does
compute-sanitizer. Guard bands show the stray writes that stay within an allocation.
"""

import os

import numpy as np
import pytest

import numba_fa

from ..support import (
    assert_accurate,
    assert_accurate_with_kvcache,
    assert_fault,
    assert_same_bits,
    attend,
    attend_varlen,
    attend_with_kvcache,
    capture_into,
    guarded,
    int32,
    random_cache,
    random_mask,
    random_qkv,
    random_varlen,
    small_config,
)
from .cases import cases

pytestmark = pytest.mark.usefixtures("unchecked")

LOWEST, HIGHEST = -(2**31), 2**31 - 1


def check_that_only_sequence_0_counts(backend, call, argument, **options):
    """The other sequences have no valid slot to append to, and must disturb nothing."""
    expected = {name: x.copy() for name, x in call.items()}
    out, out_is_intact = guarded(call["q"])
    call["k_cache"], k_is_intact = guarded(call["k_cache"])
    call["v_cache"], v_is_intact = guarded(call["v_cache"])
    _, lse = attend_with_kvcache(backend, **call, causal=True, out=out, return_lse=True, **options)
    assert_fault("attention_with_kvcache", argument, "[1-9]")
    assert (out_is_intact(), k_is_intact(), v_is_intact()) == (True, True, True)
    assert np.isnan(out[1:]).all()
    assert np.isnan(lse[1:]).all()

    pool = ("k_cache", "v_cache") if "block_table" in call else ()
    first = {name: x if name in pool else x[:1] for name, x in expected.items()}
    assert_accurate_with_kvcache(out[:1], **first, causal=True)
    for name in "k_cache", "v_cache":
        assert_same_bits(call[name], expected[name])


def without_nan(call):
    """So that a NaN in the result is the check's doing, and not that of a stray read."""
    return call | {name: np.nan_to_num(call[name]) for name in ("k_cache", "v_cache")}


@cases(
    ("page_size", "queries", "num_splits"),
    [(None, 1, 2), (None, 20, 1), (16, 1, 2), (16, 20, 1)],
    not_simulated=[(None, 1, 2)],
)
def test_garbage_cache_lengths(backend, kernel, page_size, queries, num_splits):
    call = without_nan(random_cache(queries, [20] * 6, 32, new=3, page_size=page_size))
    call["cache_seqlens"][1:] = 30, 33, -1, HIGHEST, LOWEST  # the first has room for two tokens
    options = {"num_splits": num_splits, "config": small_config(kernel)}
    check_that_only_sequence_0_counts(backend, call, "cache_seqlens", **options)


@pytest.mark.parametrize("queries", [1, 20])
def test_garbage_page_numbers(backend, kernel, queries):
    call = without_nan(random_cache(queries, [20] * 5, 32, new=1, page_size=16))
    call["block_table"][1:] = [[len(call["k_cache"])], [-1], [HIGHEST], [LOWEST]]
    options = {"num_splits": 1, "config": small_config(kernel)}
    check_that_only_sequence_0_counts(backend, call, "block_table", **options)


@pytest.mark.parametrize(
    ("name", "value"),
    [("cache_seqlens", 2**32 + 5), ("cache_seqlens", 2**63 - 1), ("block_table", 2**32 + 1)],
)
def test_garbage_that_looks_valid_in_its_low_32_bits(backend, name, value):
    call = without_nan(random_cache(1, [20] * 2, 32, new=1, page_size=16, index=np.int64))
    call[name][1] = value
    check_that_only_sequence_0_counts(backend, call, name, num_splits=1)


@pytest.mark.parametrize(
    ("queries", "place", "options"),
    [
        (40, 39, {"causal": True}),  # which only the last tile of queries reads
        (1, 35, {"num_splits": 1}),  # beyond a warp's first look at the table
        (1, 17, {"num_splits": 3}),
        (1, 39, {"causal": "top_left"}),  # which only the new token needs
    ],
)
def test_one_missing_page_spoils_every_row_of_its_sequence(backend, queries, place, options):
    call = without_nan(random_cache(queries, [3, 629], 640, new=1, page_size=16))
    call["block_table"][1, place] = -1
    out = attend_with_kvcache(backend, **call, **options, config=small_config("mma"))
    assert_fault("attention_with_kvcache", "block_table", 1)
    assert np.isfinite(out[0]).all()
    assert np.isnan(out[1]).all()


def test_pages_that_are_not_in_use_are_no_fault(backend, kernel):
    call = random_cache(2, [39], 64, new=1, page_size=16)
    call["block_table"][0, [0, 3]] = -1, HIGHEST
    options = {"causal": True, "window": (20, 0)}
    out = attend_with_kvcache(backend, **call, **options, config=small_config(kernel))
    assert_accurate_with_kvcache(out, **call, **options)


@pytest.mark.parametrize("name", ["cache_seqlens", "block_table"])
def test_an_append_without_queries_reports_too(backend, name):
    call = random_cache(0, [5, 5], 32, new=1, page_size=16)
    call[name][1] = 32
    attend_with_kvcache(backend, **call)
    assert_fault("attention_with_kvcache", name, 1)


@pytest.mark.parametrize("check", ["0", "1"])
@pytest.mark.parametrize(("page", "new"), [(-1, 0), (-1, 1), (-1, 18), (0, 1), (0, 18)])
def test_fillers_are_no_fault(backend, monkeypatch, check, page, new):
    monkeypatch.setenv("NUMBA_FA_CHECK", check)
    call = random_cache(max(new, 1), [5, 0, 0], 32, new=new, page_size=16)
    call["block_table"][1:] = page
    expected = {name: x.copy() for name, x in call.items()}
    out = attend_with_kvcache(backend, **call, causal=True)
    exact = numba_fa.reference.attention_with_kvcache(**expected, causal=True)
    np.testing.assert_allclose(out[0], exact[0], atol=0.002)
    assert np.isfinite(out).all()
    if page == -1:
        assert not out[1:].any()
        assert not exact[1:].any()
    assert_same_bits(call["k_cache"][page + 1 :], expected["k_cache"][page + 1 :])


def test_garbage_key_ranges(backend, kernel):
    key_range = int32([[3, 18], [-5, 20], [0, 21], [15, 4], [LOWEST, HIGHEST], [HIGHEST, LOWEST]])
    q, k, v = random_qkv(18, 20, batch=len(key_range), dim=8)
    out, is_intact = guarded(q)
    attend(backend, q, k, v, key_range=key_range, out=out, config=small_config(kernel))
    assert_fault("attention", "key_range", "[1-5]")
    assert is_intact()
    assert_accurate(out[:1], q[:1], k[:1], v[:1], key_range=key_range[:1])
    assert np.isnan(out[1:]).all()


@pytest.mark.parametrize(
    ("side", "starts", "spoiled"),
    [
        ("q", [0, 4, 22, 26, 31], range(26, 30)),
        ("k", [0, 4, 22, 26, 31], range(26, 30)),
        ("q", [2, 4, 22, 26, 30], range(4)),
        ("k", [-7, 4, 22, 26, 30], range(4)),
        ("q", [0, 4, HIGHEST, 26, 30], range(4, 26)),
        ("k", [0, 4, LOWEST, 26, 30], range(4, 26)),
        ("q", [0, 4, 22, 9, 30], range(22, 30)),  # the last sequence overlaps the second
        ("q", [HIGHEST, LOWEST, HIGHEST, 0, -1], range(30)),
    ],
    ids=str,
)
def test_garbage_cu_seqlens(backend, kernel, side, starts, spoiled):
    q, k, v, good, _ = random_varlen([4, 18, 4, 4], [4, 18, 4, 4])
    both = (int32(starts), good) if side == "q" else (good, int32(starts))
    out, is_intact = guarded(q)
    options = {"out": out, "return_lse": True, "config": small_config(kernel)}
    _, lse = attend_varlen(backend, q, k, v, *both, causal=True, **options)
    assert_fault("attention_varlen", f"cu_seqlens_{side}")
    assert is_intact()
    expected = numba_fa.reference.attention_varlen(q, k, v, good, good, causal=True)
    expected[spoiled] = np.nan
    np.testing.assert_allclose(out, expected, atol=0.003)
    assert np.isnan(lse[0]).nonzero()[0].tolist() == list(spoiled)


def test_a_start_that_falls_is_found_among_hundreds(backend):
    """Each thread of the check takes several of these sequences, most of which are empty."""
    lengths = [3, *[0] * 200, 2, *[0] * 600, 4]
    q, k, v, good, _ = random_varlen(lengths, lengths)
    starts = good.copy()
    starts[230:803] = 4
    out = attend_varlen(backend, q, k, v, starts, good, config=numba_fa.KernelConfig(block_q=16))
    assert_fault("attention_varlen", "cu_seqlens_q")
    expected = numba_fa.reference.attention_varlen(q, k, v, good, good)
    np.testing.assert_allclose(out[:5], expected[:5], atol=0.003)
    assert np.isnan(out[5:]).all()


@pytest.mark.parametrize(("name", "lengths"), [("q", (70, 9)), ("k", (18, 40))])
def test_a_sequence_longer_than_its_mask(backend, kernel, name, lengths):
    q, k, v, *starts = random_varlen([5, lengths[0]], [5, lengths[1]])
    out, is_intact = guarded(q)
    mask = random_mask(2, 1, 18, 9)
    options = {"mask": mask, "max_seqlen_q": 18, "max_seqlen_k": 9, "config": small_config(kernel)}
    attend_varlen(backend, q, k, v, *starts, out=out, **options)
    assert_fault("attention_varlen", f"max_seqlen_{name}", 1)
    assert is_intact()
    assert_accurate(out[None, :5], q[None, :5], k[None, :5], v[None, :5], mask=mask[0, 0, :5, :5])
    assert np.isnan(out[5:]).all()


@pytest.mark.parametrize("check", ["0", "1"])
@pytest.mark.parametrize("hints", [(4, 8), (8, 4), (0, 0)])
def test_too_small_a_max_seqlen_changes_nothing(backend, kernel, monkeypatch, check, hints):
    monkeypatch.setenv("NUMBA_FA_CHECK", check)
    arrays, options = random_varlen([8], [8]), {"causal": True, "window": (6, 0)}
    limits = {"max_seqlen_q": hints[0], "max_seqlen_k": hints[1]}
    out = attend_varlen(backend, *arrays, **options, **limits, config=small_config(kernel))
    assert_same_bits(out, attend_varlen(backend, *arrays, **options, config=small_config(kernel)))
    exact = numba_fa.reference.attention_varlen(*arrays, **options, **limits)
    np.testing.assert_allclose(out, exact, atol=0.003)


def test_the_call_that_raises_writes_nothing(backend):
    bad, good = (random_cache(1, [length], 16, new=1) for length in (16, 3))
    before = good["k_cache"].copy()
    attend_with_kvcache(backend, **bad)
    with pytest.raises(ValueError, match="earlier call"):
        attend_with_kvcache(backend, **good)
    assert_same_bits(good["k_cache"], before)


def test_a_compiled_jax_function_raises_too(jax_on_host):
    jax = jax_on_host
    q, k, v = random_qkv(2, 4, dim=8)
    run = jax.jit(
        lambda x: numba_fa.attention(q=x[0], k=k, v=v, key_range=x[1], backend="simulator")
    )
    assert np.isnan(run((q, int32([[0, 5]])))).all()
    with pytest.raises(Exception, match="bad key_range for sequence 0"):
        run((q, int32([[0, 4]]))).block_until_ready()


@pytest.fixture
def jax_on_host(jax):
    with jax.default_device(jax.devices("cpu")[0]):
        yield jax


@pytest.mark.gpu
def test_a_replayed_graph_reports_each_time(torch):
    host = without_nan(random_cache(1, [5, 6], 32, new=1, page_size=16))
    call = {name: torch.from_numpy(x).cuda() for name, x in host.items()}
    graph = torch.cuda.CUDAGraph()
    with capture_into(graph):
        out = numba_fa.attention_with_kvcache(**call)
    for length in 32, 7, -3:
        call["cache_seqlens"][1] = length
        graph.replay()
        assert out.isnan().flatten(1).all(1).tolist() == [False, length != 7]
        if length != 7:
            assert_fault("attention_with_kvcache", "cache_seqlens", 1)


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_process_can_still_simulate():
    attend_with_kvcache("cuda", **random_cache(1, [5], 16))
    empty = np.zeros((0, 8), np.float16)
    if (child := os.fork()) == 0:
        try:
            numba_fa.attention(empty, empty, empty, backend="simulator")
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
