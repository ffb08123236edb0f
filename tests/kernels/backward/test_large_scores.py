"""Gradients where the float32 lse has few bits left for a weight, or none."""

import numpy as np
import pytest

from numba_fa import KernelConfig, reference

from ...support import (
    Capturing,
    attend,
    bfloat16,
    check_gradients,
    differentiate,
    random_floats,
    random_qkv,
    small_config,
)


def both_passes(backend, dout, q, k, v, *, config=None, deterministic=False, **options):
    """The gradients from the kernels' own `out` and `lse`, as training gets them."""
    forward = {name: x for name, x in options.items() if not name.startswith("return_")}
    kernel = KernelConfig(config and config.kernel)
    results = attend(backend, q, k, v, return_lse=True, config=kernel, **forward)
    how = {"config": config, "deterministic": deterministic}
    return differentiate(backend, dout, q, k, v, *results, **how, **options)


@pytest.mark.parametrize(("value", "dim"), [(3000, 16), (10000, 16), (30000, 16), (60000, 24)])
def test_a_single_key_has_a_weight_of_1(backend, how, value, dim):
    q = np.full((1, 1, 1, dim), value, np.float16)
    dq, dk, dv = both_passes(backend, np.ones_like(q), q, q, q, **how)
    assert (dv == 1).all()
    assert not dq.any()
    assert not dk.any()


@pytest.mark.parametrize(
    ("dtype", "scale", "options"),
    [
        (np.float16, 0.3e6, {}),
        (np.float16, -0.7e8, {"causal": True}),
        (bfloat16, 1.1e9, {"window": (5, 2)}),
        (bfloat16, 1.3e30, {"sinks": np.float32([3])}),
        (np.float16, 0.7e8, {"bias": random_floats(9, 20)}),
    ],
    ids=str,
)
def test_the_top_key_of_each_row_gets_its_dout(backend, how, dtype, scale, options):
    q, k, v = random_qkv(9, 20, dim=8, dtype=dtype)
    dout = random_floats(*q.shape, dtype=dtype, seed=1)
    options = options | {"scale": scale}
    _, _, dv = both_passes(backend, dout, q, k, v, **options, **how)
    exact = reference.attention_backward(dout, q, k, v, **options)[2]
    np.testing.assert_allclose(dv.astype(float), exact, rtol=2**-8, atol=1e-6)


@pytest.mark.parametrize(
    ("value", "keys", "options"),
    [
        (3000, 2, {}),
        (10000, 40, {}),
        (60, 40, {"causal": True}),
        (10000, 40, {"mask": np.arange(40) % 3 > 0}),
        (1000, 3, {"sinks": np.float32([4e6]), "return_dsinks": True}),
    ],
    ids=["two", "many", "causal", "mask", "sink"],
)
def test_equal_keys_share_their_weight(backend, how, value, keys, options):
    """The lse has lost the logarithm of their number, or some of it."""
    q, k = (np.full((1, tokens, 1, 16), value, np.float16) for tokens in (4, keys))
    v, dout = random_floats(*k.shape, dtype=np.float16), np.ones_like(q)
    dq, *others = both_passes(backend, dout, q, k, v, **options, **how)
    exact_dq, *exact = reference.attention_backward(dout, q, k, v, **options)
    np.testing.assert_allclose(dq, exact_dq, atol=value * 2**-8)  # its error grows with |K|
    for gradient, expected in zip(others, exact, strict=True):
        np.testing.assert_allclose(gradient, expected, atol=2**-9 * abs(expected).max())


@pytest.mark.parametrize("score", [1e5, 1e6, 1e7, 3e7])
def test_an_offset_in_the_keys_cancels_in_dq(backend, how, score):
    """It does only if the weights differ from one another exactly as the forward pass's did."""
    q, k, v = random_qkv(8, 40, dim=24)
    q[..., 0] = k[..., 0] = offset = np.sqrt(score * np.sqrt(24)).astype(np.float16)
    dout = random_floats(*q.shape, dtype=np.float16, seed=1)
    dq, _, _ = both_passes(backend, dout, q, k, v, **how)
    assert abs(dq[..., 0]).max() < float(offset) * 2**-9  # the rounding of `out` and dS leaves this


@pytest.mark.parametrize("keys", [0, 3])
def test_a_huge_sink_takes_all_of_dlse(backend, how, keys):
    q, k, v = random_qkv(4, keys, dim=8)
    options = {"sinks": np.float32([1e6]), "scale": 3.0}
    results = attend(backend, q, k, v, return_lse=True, **options)
    options |= {"dlse": np.ones_like(results[1]), "return_dsinks": True}
    *_, dsinks = differentiate(backend, q, q, k, v, *results, **options, **how)
    np.testing.assert_allclose(dsinks, [4], rtol=1e-6)


def test_a_part_of_the_keys_keeps_its_share_of_a_large_lse(backend, how):
    """As in ring attention. Its weights fall short of 1 by more than the lse's rounding."""
    q, k, v = random_qkv(4, 16, dim=8)
    q[..., 0], k[..., 0] = 2**10, 2**9
    out, lse = attend(backend, q, k, v, scale=1.0, return_lse=True)
    dout = random_floats(*q.shape, dtype=np.float16, seed=1)
    _, _, dv = differentiate(backend, dout, q, k[:, :8], v[:, :8], out, lse, scale=1.0, **how)
    exact = reference.attention_backward(dout, q, k, v, scale=1.0)[2]
    np.testing.assert_allclose(dv, exact[:, :8], atol=0.15 * abs(exact).max())


@pytest.mark.gpu
@pytest.mark.parametrize("dim", [64, 128])
def test_equal_keys_in_a_long_call_and_then_ordinary_ones(dim):
    q, k, v = random_qkv(700, 1500, heads=2, dim=dim)
    huge = np.full_like(q, 300), np.full_like(k, 300)
    _, dk, dv = both_passes("cuda", np.ones_like(q), *huge, v)
    assert np.isfinite(dk).all()
    np.testing.assert_allclose(dv, 700 / 1500, rtol=2**-9)
    check_gradients("cuda", q, k, v)


def test_rows_with_large_and_small_scores_share_a_block(backend, how):
    q, k, v = random_qkv(20, 20, dim=8)
    q[0, 1::3] *= 200
    check_gradients(backend, q, k, v, causal=True, **how)


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_split_keys_leave_an_lse_that_the_backward_pass_can_use(backend, dtype):
    q, k, v = random_qkv(2, 512, dim=8, dtype=dtype)
    gradients = both_passes(backend, q, q, k, v, scale=0.9e9)
    exact = reference.attention_backward(q, q, k, v, scale=0.9e9)
    np.testing.assert_allclose(gradients[2], exact[2], rtol=2**-10, atol=1e-6)


@pytest.mark.parametrize("sinks", [None, np.float64([0.5]), np.float64([-1e12])], ids=str)
@pytest.mark.parametrize("level", [-1e12, 1e12, -1e39, 1e300, np.finfo(np.float64).min])
def test_a_float64_row_with_a_huge_bias(backend, level, sinks):
    q, k, v = random_qkv(3, 20, dim=8, dtype=np.float64)
    bias = random_floats(3, 20, dtype=np.float64)
    bias[1] = level
    options = {"bias": bias, "return_dbias": True}
    if sinks is not None:
        options |= {"sinks": sinks, "return_dsinks": True}
    gradients = both_passes(backend, q, q, k, v, config=small_config("simple"), **options)
    exact = reference.attention_backward(q, q, k, v, **options)
    # Near 1e12, float64 itself rounds a score by 1e-4, and the two may round to either side.
    for gradient, expected in zip(gradients, exact, strict=True):
        np.testing.assert_allclose(gradient, expected, atol=1e-3 if abs(level) == 1e12 else 1e-12)


def test_float64_scores_that_are_huge_but_close(backend):
    q, k, v = random_qkv(3, 20, dim=8, dtype=np.float64)
    q[..., 0], k[..., 0] = 2.0**15, 2.0**16
    gradients = both_passes(backend, v[:, :3], q, k, v, config=small_config("simple"))
    exact = reference.attention_backward(v[:, :3], q, k, v)
    np.testing.assert_allclose(gradients[2], exact[2], atol=1e-5)


@pytest.mark.parametrize("kernel", ["mma", "wgmma"])
def test_a_late_top_key_gives_its_value_exactly(backend, kernel):
    """dQ and dK inherit any error of `out`, such as the rounding of a top weight that is not 1."""
    q, k, v = random_qkv(16, 200, dim=8, dtype=bfloat16)
    q[:], k[:] = 0, 0
    q[..., 0], k[..., 0] = 32, 32
    q[0, :, :, 1], k[0, -1, :, 1] = np.linspace(16, 20, 16)[:, None], 1
    out = attend(backend, q, k, v, scale=1.0, config=KernelConfig(kernel))
    assert (out == v[:, -1:]).all()


@pytest.mark.parametrize("precision", [None, "tf32"])
@pytest.mark.parametrize("kernel", ["mma", "wgmma"])
def test_float32_scores_have_the_same_bits_in_both_passes(backend, kernel, precision):
    """Where large products cancel, the order of the small ones shows in a score's last bits."""
    q, k, v = random_qkv(16, 1, dim=64, dtype=np.float32)
    q[..., 32:], k[..., 32:] = -q[..., :32], 1.01 * k[..., :32]
    options = {"scale": 1e9, "precision": precision, "config": small_config(kernel)}
    _, _, dv = both_passes(backend, np.ones_like(v, shape=q.shape), q, k, v, **options)
    np.testing.assert_allclose(dv, 16, rtol=1e-5)  # the only key has all the weight


@pytest.mark.parametrize("level", [-1e4, -1e9, np.finfo(np.float32).min])
@pytest.mark.parametrize("name", ["bias", "score_mod"])
def test_a_16_bit_row_with_a_huge_bias(backend, how, name, level):
    """Padding is often hidden this way. Scores that round to one value share their weight."""
    q, k, v = random_qkv(5, 24, dim=8, dtype=bfloat16)
    q[:, 2] = 0
    bias, dout = np.zeros((5, 24), np.float32), random_floats(*q.shape, dtype=bfloat16, seed=1)
    bias[2] = level
    given = {"bias": bias} if name == "bias" else {"score_mod": Capturing(adding, bias)}
    found = both_passes(backend, dout, q, k, v, **given, **how)
    for gradient, exact in zip(found, reference.attention_backward(dout, q, k, v), strict=True):
        np.testing.assert_allclose(gradient.astype(float), exact, atol=2**-6 * abs(exact).max())


def adding(bias):
    return lambda s, b, h, i, j: s + bias[i, j]
