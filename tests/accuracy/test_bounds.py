"""The accuracy bounds hold on unfriendly inputs, and small mistakes break them."""

import numpy as np
import pytest

from bench import bounds
from numba_fa import reference

from ..support import (
    assert_within_bounds,
    attend,
    bfloat16,
    differentiate,
    random_floats,
    random_qkv,
    small_config,
)

DTYPES = [bfloat16, np.float16, np.float32, np.float64]


def ratios_of(forward, gradients, dout, *arrays, **options):
    """Of out, lse, dq, dk and dv, which are first rounded as a kernel's would be."""
    out, *gradients = (x.astype(dout.dtype) for x in (forward[0], *gradients))
    exact = reference.attention(*arrays, return_lse=True, **options)
    exact += reference.attention_backward(dout, *arrays, **options)
    allowed = bounds.attention(*arrays, **options)
    allowed += bounds.attention_backward(dout, *arrays, out, **options)
    results = out, forward[1].astype(np.float32), *gradients
    return np.array(list(map(bounds.worst_ratio, results, exact, allowed)))


@pytest.mark.parametrize("dtype", [bfloat16, np.float16])
@pytest.mark.parametrize(("name", "tokens"), [("k", 2), ("k", 20), ("q", 20), ("v", 20)])
def test_hold_with_200_added_to_a_column(backend, kernel, name, tokens, dtype):
    # The rounding of `out` reaches dQ times K's offset, though the exact dQ does not depend on it.
    arrays = dict(zip("qkv", random_qkv(tokens, tokens, dtype=dtype), strict=True))
    arrays[name][..., 0] += 200
    q, k, v = arrays.values()
    dout, config = random_floats(*q.shape, dtype=dtype, seed=7), small_config(kernel)
    out, lse = attend(backend, q, k, v, return_lse=True, config=config)
    exact = reference.attention(q, k, v, return_lse=True)
    assert_within_bounds((out, lse), exact, bounds.attention(q, k, v))
    gradients = differentiate(backend, dout, q, k, v, out, lse, config=config)
    exact = reference.attention_backward(dout, q, k, v)
    for given in out, None:
        assert_within_bounds(gradients, exact, bounds.attention_backward(dout, q, k, v, given))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "mistake",
    [
        pytest.param({"key_range": np.array([[0, 511]])}, id="a dropped key"),
        pytest.param({"window": (401, None)}, id="the window's edge"),
        pytest.param({"causal": False, "window": (400, 1)}, id="the causal edge"),
        pytest.param({"scale": 0.125 * 1.05}, id="the scale"),
    ],
)
def test_one_mistake_among_hundreds_of_keys_breaks_every_bound(dtype, mistake):
    arrays = random_qkv(64, 512, heads=16, dim=64, dtype=dtype)
    dout, options = (
        random_floats(1, 64, 16, 64, dtype=dtype, seed=7),
        {"causal": True, "window": (400, None)},
    )

    def ratios(**actual):
        forward = reference.attention(*arrays, return_lse=True, **actual)
        gradients = reference.attention_backward(dout, *arrays, **actual)
        return ratios_of(forward, gradients, dout, *arrays, **options)

    assert ratios(**options).max() <= 1
    assert ratios(**options | mistake).min() > 1


@pytest.mark.parametrize(("dtype", "narrower"), list(zip(DTYPES[1:], DTYPES, strict=False)))
def test_results_of_a_narrower_dtype_break_the_bounds(dtype, narrower):
    arrays = random_qkv(32, 32, dtype=dtype)
    out = reference.attention(*arrays, causal=True)
    bound, _ = bounds.attention(*arrays, causal=True)
    assert bounds.worst_ratio(out.astype(narrower).astype(dtype), out, bound) > 1


def test_a_weight_below_float64s_range_may_still_count():
    """An online softmax reaches e^-800 in two steps, after the weight has met its value."""
    q, k = np.ones((1, 1, 1, 1)), np.reshape([-800.0, 0.0], (1, 2, 1, 1))
    v = np.reshape([1e200, 0.0], k.shape)
    assert reference.attention(q, k, v) == 0
    assert 1e200 * np.exp(-400) * np.exp(-400) < bounds.attention(q, k, v)[0] < 1e-100


def test_a_clear_winner_is_exact_at_any_size_of_score():
    q, k, v = random_qkv(8, 8, dtype=np.float32)
    bound, _ = bounds.attention(q * 3e4, k * 3e4, v)
    assert bound.max() < 1e-5


@pytest.mark.parametrize(
    ("result", "exact", "is_right"),
    [
        (np.nan, 1, False),
        (np.inf, 1, False),
        (np.inf, 1e5, True),
        (-np.inf, 1e5, False),
        (-np.inf, -np.inf, True),
        (-65504, -np.inf, False),
    ],
)
def test_only_a_result_that_must_overflow_may_be_infinite(result, exact, is_right):
    ratio = bounds.worst_ratio(np.float16([result]), np.float64([exact]), np.ones(1))
    assert (ratio <= 1) == is_right
