"""Inputs that have broken other attention libraries."""

import numpy as np
import pytest

import numba_fa
from numba_fa import KernelConfig, reference

from ..support import (
    assert_accurate,
    assert_same_bits,
    attend,
    bfloat16,
    random_qkv,
    small_config,
)


@pytest.mark.parametrize(("queries", "keys"), [(5, 2), (150, 2)])
def test_queries_that_see_no_key(backend, kernel, queries, keys):
    q, k, v = random_qkv(queries, keys)
    out, lse = attend(backend, q, k, v, causal=True, return_lse=True, config=small_config(kernel))
    assert not out[:, :-keys].any()
    assert (lse[..., :-keys] == -np.inf).all()
    assert_accurate((out, lse), q, k, v, causal=True)


def test_queries_that_see_no_key_ignore_infinite_values(backend, kernel):
    q, k, v = random_qkv(5, 2)
    v[0, 1] = np.inf
    assert not attend(backend, q, k, v, causal=True, config=small_config(kernel))[:, :3].any()


@pytest.mark.parametrize(
    ("causal", "seen"), [(True, [4, 5]), ("bottom_right", [4, 5]), ("top_left", [1, 2])]
)
def test_causal_alignment(backend, kernel, causal, seen):
    q, k, v = random_qkv(2, 5)
    _, lse = attend(
        backend, 0 * q, k, v, causal=causal, return_lse=True, config=small_config(kernel)
    )
    np.testing.assert_allclose(np.exp(lse[0, 0]), seen, rtol=1e-5)


@pytest.mark.parametrize("sign", [1, -1])
def test_huge_equal_scores(backend, kernel, sign):
    x = np.full((1, 128, 1, 128), 133120, bfloat16)
    q = x[:, :16] if (backend, kernel) == ("simulator", "simple") else x
    out = attend(backend, (sign * q).astype(bfloat16), x, x, config=KernelConfig(kernel))
    assert (out.astype(float) == 133120).all()


@pytest.mark.parametrize(("dtype", "largest"), [(np.float16, 6e4), (bfloat16, 1e20)])
@pytest.mark.parametrize("jump", [14.5, 29.5, 31])
def test_large_values_under_scores_that_jump(backend, kernel, dtype, largest, jump):
    """Weights grow while m trails the maximum. `jump` is in powers of two."""
    q, k = np.zeros((2, 1, 64, 1, 16), dtype)
    q[..., 0], k[:, 32:, :, 0] = 1, jump
    v = np.full_like(k, largest)
    out = attend(backend, q[:, :2], k, v, scale=np.log(2), config=small_config(kernel))
    assert_accurate(out, q[:, :2], k, v, scale=np.log(2))


@pytest.mark.parametrize(("queries", "keys"), [(1, 17), (20, 17), (1, 520)])
@pytest.mark.parametrize("value", [1e30, -3e38, 1e-30])
def test_bfloat16_values_at_the_ends_of_their_range(backend, kernel, value, queries, keys):
    """The last score is 20 above the maximum that the softmax has assumed until then."""
    q, k = np.ones((1, queries, 1, 8), bfloat16), np.zeros((1, keys, 1, 8), bfloat16)
    k[0, -1, 0, 0] = 20
    v = np.full_like(k, value)
    v[0, :-1] /= 1024 if abs(value) > 1e35 else 1  # or their plain sum would overflow too
    out = attend(backend, q, k, v, scale=1.0, config=small_config(kernel))
    assert (out == v[0, -1]).all()


def test_a_nan_query_spoils_its_own_row_only(backend, kernel):
    q, k, v = random_qkv(20, 40)
    clean = attend(backend, q, k, v, config=small_config(kernel))
    q[0, 7] = np.nan
    out, lse = attend(backend, q, k, v, return_lse=True, config=small_config(kernel))
    assert np.isnan(out[0, 7]).all()
    assert np.isnan(lse[0, 0, 7])
    assert_same_bits(np.delete(out, 7, axis=1), np.delete(clean, 7, axis=1))


@pytest.mark.parametrize("key", [0, 1, 18])
def test_a_nan_key_spoils_the_rows_that_see_it(backend, kernel, key):
    q, k, v = random_qkv(24, 24)
    clean = attend(backend, q, k, v, causal=True, config=small_config(kernel))
    k[0, key, 0, 3] = np.nan
    out = attend(backend, q, k, v, causal=True, config=small_config(kernel))
    assert np.isnan(out[:, key:]).all()
    assert_same_bits(out[:, :key], clean[:, :key])


def test_a_view_one_element_into_its_buffer(backend, kernel):
    shape = {"batch": 6, "heads": 4, "dim": 64} if backend == "cuda" else {"batch": 2}
    tokens = 64 if backend == "cuda" else 20
    aligned = random_qkv(tokens, tokens, **shape)
    shifted = [np.append(x.dtype.type(0), x)[1:].reshape(x.shape) for x in aligned]
    assert all(x.ctypes.data % 16 == 2 for x in shifted)
    config = KernelConfig(kernel)
    assert_same_bits(
        attend(backend, *shifted, config=config), attend(backend, *aligned, config=config)
    )


def test_fused_and_transposed_views(backend, kernel):
    q, k, v = random_qkv(20, 20, batch=2, heads=2)
    fused = np.stack([q, k, v], axis=2)
    views = fused[:, :, 0], *(np.ascontiguousarray(x.swapaxes(1, 2)).swapaxes(1, 2) for x in (k, v))
    config = small_config(kernel)
    assert_same_bits(
        attend(backend, *views, config=config), attend(backend, q, k, v, config=config)
    )


@pytest.mark.parametrize("dim", [16, 5])
@pytest.mark.parametrize(("batch", "queries", "keys"), [(0, 3, 3), (2, 0, 3), (2, 3, 0), (1, 0, 0)])
def test_empty_arrays(backend, kernel, batch, queries, keys, dim):
    q, k, v = random_qkv(queries, keys, batch=batch, heads=2, dim=dim)
    out, lse = attend(backend, q, k, v, return_lse=True, config=small_config(kernel))
    assert_same_bits(out, np.zeros_like(q))
    assert_same_bits(lse, np.full((batch, 2, queries), -np.inf, np.float32))


def test_no_heads(backend):
    q = np.zeros((1, 3, 0, 16), np.float16)
    assert attend(backend, q, q, q).shape == q.shape


def test_float32_is_not_rounded_down(backend):
    q, k, v = random_qkv(16, 40, dim=64, dtype=np.float32)
    out = attend(backend, q, k, v)
    assert_accurate(out, q, k, v)
    assert np.abs(out - numba_fa.reference.attention(q, k, v)).max() < 1e-6


@pytest.mark.gpu
@pytest.mark.parametrize(("batch", "heads"), [(80_000, 1), (1, 80_000)])
def test_more_sequences_than_a_grid_axis_holds(kernel, batch, heads):
    q, k, v = random_qkv(16, 16, batch=batch, heads=heads)
    out = attend("cuda", q, k, v, out=np.full_like(q, np.nan), config=KernelConfig(kernel))
    assert_accurate(out, q, k, v)


@pytest.mark.gpu
@pytest.mark.parametrize("offset", [0, 1], ids=["in place", "copied"])
def test_offsets_past_2_to_the_31(cupy, kernel, offset):
    if cupy.cuda.runtime.memGetInfo()[0] < 16 * 2**30:
        pytest.skip("needs 16 GB of free GPU memory")
    last, _, _ = random_qkv(10496, 1, heads=4, dim=128)
    k, v = (cupy.asarray(x) for x in random_qkv(1, 128, batch=400, heads=4, dim=128)[1:])
    q = cupy.zeros(400 * last.size + offset, np.float16)[offset:].reshape(400, *last.shape[1:])
    q[-1:] = cupy.asarray(last)
    assert q.size > 2**31
    options = {"return_lse": True, "config": KernelConfig(kernel)}
    together = [x[-1:].get() for x in numba_fa.attention(q, k, v, **options)]
    alone = [x.get() for x in numba_fa.attention(q[-1:], k[-1:], v[-1:], **options)]
    del q
    cupy.get_default_memory_pool().free_all_blocks()
    for a, b in zip(together, alone, strict=True):
        assert_same_bits(a, b)


@pytest.mark.parametrize("place", [0, 21, None], ids=["first key", "later key", "sinks"])
def test_float16_keeps_the_small_weights_beside_a_sink(backend, kernel, place):
    """Each is 2^-25 of the sink's, which float16 would round to 0."""
    queries, keys = (20, 64) if backend == "simulator" else (300, 131_072)
    q, k = (np.zeros((1, n, 1, 16), np.float16) for n in (queries, keys))
    q[..., 0], v, options = 1, np.full_like(k, 1000), {"scale": 1.0}
    if place is None:
        options["sinks"] = np.array([17.5], np.float32)
    else:
        k[0, place, 0, 0], v[0, place] = 17.5, 0
    out = attend(backend, q, k, v, config=small_config(kernel), **options)
    np.testing.assert_allclose(out, reference.attention(q, k, v, **options), rtol=0.01)
