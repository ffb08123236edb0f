"""Sliding windows and soft caps, alone and together, in every kernel."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

import numba_fa
from numba_fa import KernelConfig, learn

from ..support import assert_accurate, assert_same_bits, attend, bfloat16, random_qkv, small_config
from .cases import cases

CONFIGS = [
    *map(small_config, ("simple", "mma", "wgmma")),
    replace(small_config("mma"), descending_keys=True),
    replace(small_config("wgmma"), block_q=192, block_k=32),
    replace(small_config("wgmma"), block_q=256),
]


@pytest.mark.parametrize("config", CONFIGS, ids=repr)
def test_any_combination(backend, config):
    simulated = 4 if config.kernel == "wgmma" else 8

    @seed(repr(config))  # or all would get the same few examples
    @settings(max_examples=simulated if backend == "simulator" else 100)
    @given(st.randoms(use_true_random=True))
    def check(rng):
        longest = config.block_q + 30 if backend == "simulator" else 900
        queries, keys = rng.randint(1, longest), rng.randint(1, longest)
        left, right = (rng.choice([None, 0, 3, rng.randint(0, longest)]) for _ in range(2))
        options = {
            "causal": rng.choice([False, False, True, "top_left"]),
            "window": (left, right),
            "softcap": rng.choice([None, None, 0.5, 30]),
            "scale": rng.choice([None, 1.0, -0.4]),
        }
        q, k, v = random_qkv(queries, keys, dim=8, seed=rng.randint(0, 99))
        result = attend(backend, q, k, v, return_lse=True, config=config, **options)
        assert_accurate(result, q, k, v, **options)

    check()


@cases(("kernel", "dim"), product(["mma", "wgmma"], [64, 128, 256]), not_simulated=[("mma", 256)])
def test_default_tiles(backend, kernel, dim):
    queries, heads = (140, 1) if backend == "simulator" else (1500, 40)
    q, k, v = random_qkv(queries, queries + 70, heads=heads, kv_heads=1, dim=dim, dtype=bfloat16)
    options = {"causal": True, "window": (queries // 7, 0), "softcap": 2.0}
    out = attend(backend, q, k, v, config=KernelConfig(kernel), **options)
    assert_accurate(out, q, k, v, **options)


def test_a_window_of_2_and_0_sees_three_keys(backend, kernel):
    q, k, _ = random_qkv(40, 40)
    v = np.eye(40, dtype=np.float16)[None, :, None]
    out = attend(backend, 0 * q, k, v, window=[2, 0], config=small_config(kernel))[0, :, 0]
    np.testing.assert_array_equal(out > 0, np.tri(40, dtype=bool) & ~np.tri(40, k=-3, dtype=bool))


def test_queries_whose_window_is_past_the_keys(backend, kernel):
    q, k, v = random_qkv(140, 10)
    options = {"causal": "top_left", "window": (4, None)}
    out, lse = attend(backend, q, k, v, return_lse=True, config=small_config(kernel), **options)
    assert not out[:, 14:].any()
    assert (lse[..., 14:] == -np.inf).all()
    assert_accurate((out, lse), q, k, v, **options)


def test_a_window_wider_than_any_integer_hides_nothing(backend, kernel):
    q, k, v = random_qkv(20, 35)
    config = small_config(kernel)
    wide = attend(backend, q, k, v, window=(2**70, 2**70), config=config)
    assert_same_bits(wide, attend(backend, q, k, v, config=config))


def test_a_nan_key_outside_the_window_is_not_seen(backend, kernel):
    q, k, v = random_qkv(30, 30)
    k[:, 5] = np.nan
    out = attend(backend, q, k, v, window=(3, 0), softcap=9, config=small_config(kernel))
    assert np.isnan(out).any(axis=(0, 2, 3)).nonzero()[0].tolist() == [5, 6, 7, 8]


def test_blocks_outside_the_window_are_neither_loaded_nor_multiplied(kernel):
    def count(keys, **options):
        q, k, v = random_qkv(16, keys, dim=8)
        with learn.simulation() as counts:
            numba_fa.attention(q, k, v, config=small_config(kernel), backend="simulator", **options)
        return counts.bytes_read, counts.tensor_instructions

    assert count(100_000, window=(16, 0)) == count(32)


@cases(
    ("softcap", "scale"),
    product([1e-45, 1e-3, 50, 1e9], [0, 0.3, 1e30]),
    not_simulated=[(1e-3, 0), (50, 0), (1e-45, 0.3), (1e-3, 1e30)],  # every corner stays
)
def test_any_soft_cap_and_scale(backend, kernel, softcap, scale):
    q, k, v = random_qkv(5, 20, dim=8)
    options = {"softcap": softcap, "scale": scale}
    out = attend(backend, q, k, v, config=small_config(kernel), **options)
    np.testing.assert_allclose(out, numba_fa.reference.attention(q, k, v, **options), atol=4e-3)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_wide_dtypes_keep_their_precision(backend, dtype):
    q, k, v = random_qkv(20, 30, dtype=dtype)
    options = {"window": (7, 2), "softcap": 1.5}
    assert_accurate(attend(backend, q, k, v, return_lse=True, **options), q, k, v, **options)
