"""What is added to the scores, or beside them: bias, ALiBi and sinks."""

import ml_dtypes
import numpy as np
import pytest

from numba_fa import KernelConfig

from ..support import (
    assert_same_bits,
    attend,
    bfloat16,
    check_attention,
    random_floats,
    random_mask,
    random_qkv,
    small_config,
)
from .cases import cases

BIASES = {
    "keys": lambda: random_floats(21),
    "heads": lambda: random_floats(2, 19, 21),
    "stride 0": lambda: np.broadcast_to(random_floats(2, 1, 1, 21), (2, 2, 19, 21)),
    "transposed": lambda: random_floats(21, 19, 2, 2).T,
    "reversed, with gaps": lambda: random_floats(2, 2, 19, 43)[::-1, :, ::-1, 1::2],
}


@pytest.mark.parametrize(
    ("kernel", "form"),
    [("simple", "transposed"), ("wgmma", "transposed"), *(("mma", x) for x in BIASES)],
)
def test_a_bias_broadcasts_and_has_any_strides(backend, kernel, form):
    q, k, v = random_qkv(19, 21, batch=2, heads=2, kv_heads=1, dim=8)
    check_attention(backend, q, k, v, bias=BIASES[form](), config=small_config(kernel))


@pytest.mark.parametrize("scale", [0, -0.5, 8])
def test_the_scale_leaves_the_bias_alone(backend, kernel, scale):
    q, k, v = random_qkv(19, 21, dim=8)
    options = {"bias": random_floats(19, 21), "scale": scale}
    check_attention(backend, q, k, v, config=small_config(kernel), **options)


@pytest.mark.parametrize("lowest", [-np.inf, np.finfo(np.float32).min, -1e9, -65504])
def test_a_bias_that_serves_as_a_mask(backend, kernel, lowest):
    q, k, v = random_qkv(19, 70, dim=8)
    mask = random_mask(19, 70)
    mask[:6, :48] = mask[6:12, 16:] = False  # whole blocks, before and after the visible ones
    bias = np.where(mask, 0, lowest).astype(np.float32)
    check_attention(backend, q, k, v, bias=bias, config=small_config(kernel))


def test_rows_whose_bias_is_all_as_low_as_can_be(backend, kernel):
    """A finite bias hides nothing. It only swallows the scores, so those rows average V."""
    q, k, v = random_qkv(19, 40, dim=8)
    bias = np.zeros((19, 1), np.float32)
    bias[3], bias[4] = -np.inf, np.finfo(np.float32).min
    out, lse = attend(backend, q, k, v, bias=bias, return_lse=True, config=small_config(kernel))
    assert not out[0, 3].any()
    np.testing.assert_allclose(out[0, 4], v[0].astype(float).mean(axis=0), atol=1e-3)
    np.testing.assert_allclose(lse[0, 0, 3:5], bias[3:5, 0], rtol=1e-5)


def test_a_bias_that_jumps_between_blocks(backend, kernel):
    q, k, v = random_qkv(19, 64, dim=8)
    bias = np.float32([-300, 0, 12, 60]).repeat(16)
    check_attention(backend, q, k, v, bias=bias, config=small_config(kernel))


@pytest.mark.parametrize("dtype", [np.float16, bfloat16, np.float64])
def test_bias_slopes_and_sinks_have_a_dtype_of_their_own(backend, dtype):
    q, k, v = random_qkv(19, 21, heads=2, dim=8)
    options = {
        "bias": random_floats(19, 21, dtype=dtype),
        "alibi_slopes": np.array([0.1, 0.02], dtype),
        "sinks": np.array([1.7, -0.3], dtype),
    }
    options["bias"][:, 5] = ml_dtypes.finfo(dtype).min
    check_attention(backend, q, k, v, config=small_config("mma"), **options)


@cases(
    ("queries", "keys", "per_batch"),
    [(18, 40, False), (18, 40, True), (40, 18, False), (40, 18, True)],
    not_simulated=[(18, 40, False), (40, 18, True)],
)
def test_alibi(backend, kernel, queries, keys, per_batch):
    q, k, v = random_qkv(queries, keys, batch=1 + per_batch, heads=2, kv_heads=1, dim=8)
    slopes = np.float32([[0.5, 0.03], [0, -0.1]]).T
    slopes = slopes if per_batch else slopes[0]
    check_attention(backend, q, k, v, alibi_slopes=slopes, config=small_config(kernel))


def test_sinks_of_any_size(backend, kernel):
    sinks = np.float32([0.5, -np.inf, -1e30, -200, 25, 200, 1e30])
    q, k, v = random_qkv(20, 17, heads=len(sinks), kv_heads=1, dim=8)
    options = {"sinks": sinks, "causal": True, "config": small_config(kernel)}
    out, lse = check_attention(backend, q, k, v, **options)
    assert not out[:, :3].any()  # these rows see no key
    np.testing.assert_allclose(lse[0, :, 0], sinks, rtol=1e-6)


@pytest.mark.parametrize("scale", [0, -2])
def test_the_scale_leaves_the_sinks_alone(backend, kernel, scale):
    q, k, v = random_qkv(20, 17, dim=8)
    options = {"sinks": np.float32([1.5]), "causal": True, "scale": scale}
    check_attention(backend, q, k, v, config=small_config(kernel), **options)


def test_sinks_with_no_keys_at_all(backend, kernel):
    q, k, v = random_qkv(20, 0, heads=2, dim=8)
    options = {"sinks": np.float32([2, -3]), "causal": True, "config": small_config(kernel)}
    out, lse = attend(backend, q, k, v, return_lse=True, **options)
    assert not out.any()
    np.testing.assert_allclose(lse[0].T, [[2, -3]] * 20, rtol=1e-6)


@pytest.mark.parametrize(("block_q", "size"), [(128, 32), (192, 32), (256, 32), (256, 16)])
def test_alibi_where_both_products_have_one_shape(backend, block_q, size):
    """CUDA 13.0's ptxas is then prone to mix up their operands' registers."""
    q, k, v = random_qkv(20, 3 * size, dim=size)
    config = KernelConfig("wgmma", block_q=block_q, block_k=size)
    check_attention(backend, q, k, v, alibi_slopes=np.float32([0.05]), config=config)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("keys", [37, 38])
def test_a_bias_gives_the_same_bits_whether_or_not_it_is_read_in_pairs(
    backend, kernel, dtype, keys
):
    arrays, even = random_qkv(3, keys, dim=8), random_floats(3, 38, dtype=dtype)[:, :keys]
    odd = np.empty((3, 39), dtype)[:, 1 : keys + 1]
    odd[:] = even
    for window in None, (31, None):  # this one's first block starts at an odd key
        how = {"window": window, "config": small_config(kernel)}
        out, _ = check_attention(backend, *arrays, bias=even, **how)
        assert_same_bits(attend(backend, *arrays, bias=odd, **how), out)
