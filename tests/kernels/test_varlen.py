"""Packed sequences, in every kernel."""

import numpy as np
import pytest

from numba_fa import KernelConfig
from numba_fa.kernels.common.packing import Packing
from numba_fa.language.threads import thread_index

from ..support import (
    Capturing,
    assert_accurate_varlen,
    assert_same_bits,
    attend_varlen,
    check_gradients,
    check_varlen,
    guarded,
    random_floats,
    random_mask,
    random_varlen,
    small_config,
)
from .test_mods import add_from

LENGTHS = {
    "empty sequences": ([0, 0, 40, 0, 5, 24, 0], [3, 0, 20, 9, 0, 24, 0]),
    "uneven": ([1, 140, 1, 2], [50, 20, 1, 17]),
    "whole tiles": ([32, 64], [16, 32]),
    "one query each": ([1, 1, 1], [40, 1, 17]),
    "no keys": ([20, 3], [0, 0]),
    "no queries": ([0, 0], [4, 9]),
    "no sequences": ([], []),
}


@pytest.mark.parametrize("lengths", LENGTHS)
def test_any_lengths(backend, kernel, lengths):
    arrays = random_varlen(*LENGTHS[lengths])
    check_varlen(backend, *arrays, causal=True, config=small_config(kernel))


@pytest.mark.usefixtures("two_multiprocessors")
def test_more_sequences_than_a_warp_has_lanes(backend, kernel):
    lengths = np.zeros(70, int)
    lengths[[0, 31, 32, 63, 64, 69]] = 3, 20, 1, 2, 9, 5
    arrays = random_varlen(lengths, lengths)
    check_varlen(backend, *arrays, causal=True, config=small_config(kernel))


@pytest.mark.parametrize(
    ("causal", "seen"), [(True, [4, 5, 0, 1, 2]), ("top_left", [1, 2, 1, 2, 2])]
)
def test_each_sequence_has_its_own_diagonal(backend, kernel, causal, seen):
    q, *others = random_varlen([2, 3, 17], [5, 2, 1])
    options = {"causal": causal, "return_lse": True, "config": small_config(kernel)}
    _, lse = attend_varlen(backend, 0 * q, *others, **options)
    np.testing.assert_allclose(np.exp(lse[0, :5]), seen, rtol=1e-5)


def test_nan_in_the_neighbours_is_not_seen(backend, kernel):
    q, k, v, *starts = random_varlen([5, 21, 7], [9, 19, 30])
    options = {"causal": True, "config": small_config(kernel)}
    clean = attend_varlen(backend, q, k, v, *starts, **options)
    q[:5] = q[26:] = k[:9] = k[28:] = v[:9] = v[28:] = np.nan
    out = attend_varlen(backend, q, k, v, *starts, **options)
    assert_same_bits(out[5:26], clean[5:26])
    assert np.isnan(out[:5]).all()
    assert np.isnan(out[26:]).all()


def test_rows_past_the_last_sequence(backend, kernel):
    q, *others = random_varlen([20, 3], [7, 18], spare=150)
    out, is_intact = guarded(np.ones_like(q))
    options = {"causal": True, "return_lse": True, "config": small_config(kernel)}
    _, lse = attend_varlen(backend, q, *others, out=out, **options)
    assert not out[23:].any()
    assert (lse[:, 23:] == -np.inf).all()
    assert is_intact()
    assert_accurate_varlen((out, lse), q, *others, causal=True)


def test_views_of_fused_arrays(backend, kernel):
    q, k, v, starts, _ = random_varlen([20, 9], [20, 9], heads=2)
    q, k, v = np.stack([q, k, v], axis=1).swapaxes(0, 1)
    starts = starts.repeat(2)[::2]
    check_varlen(backend, q, k, v, starts, starts, causal=True, config=small_config(kernel))


def test_head_dims_that_need_a_padded_copy(backend):
    arrays = random_varlen([20, 9], [5, 30], dim=5, dim_v=3)
    check_varlen(backend, *arrays, causal=True, config=small_config("mma"))


@pytest.mark.parametrize("longest", [(20, 35), (300, 1000)])
def test_max_seqlen_may_be_exact_or_generous(backend, kernel, longest):
    limits = dict(zip(("max_seqlen_q", "max_seqlen_k"), longest, strict=True))
    arrays = random_varlen([3, 20], [35, 8])
    check_varlen(backend, *arrays, causal=True, config=small_config(kernel), **limits)


def test_masks_and_mods_count_within_the_sequence(backend, kernel):
    shape = 3, 2, 20, 35
    options = {
        "mask": random_mask(*shape),
        "bias": random_floats(*shape),
        "score_mod": Capturing(add_from, random_floats(*shape, seed=1)),
        "alibi_slopes": abs(random_floats(3, 2)) / 8,
        "max_seqlen_q": 20,
        "max_seqlen_k": 35,
    }
    arrays = random_varlen([7, 0, 20], [35, 4, 13], heads=2, kv_heads=1)
    check_varlen(backend, *arrays, config=small_config(kernel), **options)


@pytest.mark.parametrize("is_backward", [False, True])
def test_the_longest_tasks_start_first(monkeypatch, is_backward):
    lengths, found = [3, 70, 0, 40], []
    q, k, v, *starts = random_varlen(lengths, lengths, dim=8)
    find = Packing.find_ranked

    def recording(self, config, *arguments):
        task = find(self, config, *arguments)
        if config.transposed == is_backward and thread_index() == 0:
            found.append(task)
        return task

    monkeypatch.setattr(Packing, "find_ranked", recording)
    if is_backward:
        packing = {"cu_seqlens_q": starts[0], "cu_seqlens_k": starts[1]}
        check_gradients("simulator", q, k, v, **packing, config=small_config("mma"))
    else:
        check_varlen("simulator", q, k, v, *starts, config=small_config("mma"))
    real = [(batch, tile) for batch, tile in found if 32 * tile < [*lengths, 0][batch]]
    tiles = (0, 1, 2, 0, 1, 0) if is_backward else (2, 1, 0, 1, 0, 0)
    assert real == list(zip((1, 1, 1, 3, 3, 0), tiles, strict=True))


def test_more_sequences_than_are_ranked_together(backend):
    lengths = np.zeros(260, int)
    lengths[[0, 5, 127, 128, 200, 256, 259]] = 20, 3, 1, 18, 2, 9, 5
    q, k, v, *starts = random_varlen(lengths, lengths[::-1] + lengths, dim=8)
    config = KernelConfig("mma", block_q=16, block_k=16, warps=1)
    check_varlen(backend, q, k, v, *starts, config=config)
