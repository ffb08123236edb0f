import numpy as np
import pytest

from numba_fa import KernelConfig
from numba_fa.engine.program import program_for
from numba_fa.reference.dropout import dropout_factors, philox

from ...support import (
    assert_same_bits,
    attend,
    check_attention,
    check_gradients,
    check_varlen,
    differentiate,
    random_floats,
    random_qkv,
    random_varlen,
    small_config,
)

SEED = 0xFEDCBA9876543210


def kept(rate, seed, *shape):
    return dropout_factors(rate, seed, tuple(map(range, shape))) > 0


def revealing(queries, keys, **sizes):
    """Inputs whose output is the matrix of weights, which are all equal before dropout."""
    q, k, v = (np.zeros_like(x) for x in random_qkv(queries, keys, dim=8, dim_v=keys, **sizes))
    return q, k, v + np.eye(keys, dtype=v.dtype)[:, None]


def test_philox_gives_its_authors_answers():
    word = np.uint64(0xFFFFFFFF)
    assert philox(*[np.uint64(0)] * 3) == (0xFF1DAE59, 0x6CD10DF2)
    assert philox(word, word, word) == (0x2C3F628B, 0xAB4FD7AD)


@pytest.mark.parametrize("rate", [0.01, 0.1, 0.5, 0.9])
def test_the_rate_holds(rate):
    mask = kept(rate, 1, 2, 2, 256, 256)
    assert abs(1 - mask.mean() - rate) < 4 * np.sqrt(rate * (1 - rate) / mask.size)


def test_no_two_places_or_seeds_are_correlated():
    signs = np.concatenate([kept(0.5, seed, 2, 2, 256, 256) for seed in (0, 1, 2**32, 2**32 + 1)])
    signs = 2.0 * signs - 1
    by_offset = np.fft.ifftn(abs(np.fft.fftn(signs)) ** 2).real.ravel()[1:] / np.sqrt(signs.size)
    assert abs(by_offset).max() < 6.5  # in standard deviations, of a million


def test_every_kernel_drops_the_same_weights(backend, kernel):
    arrays = revealing(20, 24, batch=2, heads=2, kv_heads=1)
    out = attend(backend, *arrays, dropout=0.25, seed=SEED, config=small_config(kernel))
    expected = kept(0.25, SEED, 2, 2, 20, 24).swapaxes(1, 2)
    np.testing.assert_allclose(out, expected / 24 / 0.75, rtol=1e-3)


def test_every_backward_kernel_drops_those_too(backend, how):
    q, k, v = revealing(24, 24)
    lse = np.full((1, 1, 24), np.log(24), np.float32)
    _, _, dv = differentiate(backend, v, q, k, v, v, lse, dropout=0.25, seed=SEED, **how)
    np.testing.assert_array_equal(dv[0, :, 0].T > 0, kept(0.25, SEED, 1, 1, 24, 24)[0, 0])


def test_with_other_features_and_default_tiles(backend, kernel):
    queries, keys = (3, 30) if backend == "simulator" else (290, 411)
    options = {"dropout": 0.3, "seed": 5, "window": (17, 3), "sinks": random_floats(1)}
    arrays = random_qkv(queries, keys, dim=8 if backend == "simulator" else 64)
    check_attention(backend, *arrays, config=KernelConfig(kernel), **options)


@pytest.mark.parametrize("band", [{"window": (5, 2)}, {"key_range": np.array([[3, 37]])}], ids=str)
def test_blocks_that_could_start_at_any_key(backend, how, band):
    check_gradients(backend, *random_qkv(40, 43, dim=8), dropout=0.4, seed=9, **how, **band)


def test_packed_sequences_count_from_their_own_start():
    arrays = random_varlen([5, 0, 9], [7, 2, 20])
    check_varlen("simulator", *arrays, dropout=0.5, seed=3, config=small_config("mma"))


@pytest.fixture
def drop(backend):
    arrays = revealing(20, 24, batch=2)
    return lambda **options: attend(backend, *arrays, config=small_config("mma"), **options)


def test_a_seed_can_be_an_array(drop):
    expected = drop(dropout=0.5, seed=SEED)
    for dtype in np.int64, np.uint32:
        assert_same_bits(drop(dropout=0.5, seed=np.array([SEED], np.uint64).view(dtype)), expected)


def test_with_no_seed_each_call_differs(drop):
    assert (drop(dropout=0.5) != drop(dropout=0.5)).any()


def test_a_rate_of_1_drops_all(drop):
    assert not drop(dropout=1, seed=0).any()


def test_a_new_seed_needs_no_new_plan(drop):
    drop(dropout=0.5, seed=1)
    plans = program_for.cache_info()
    drop(dropout=0.5, seed=2)
    assert program_for.cache_info() == plans  # each new plan looks its program up


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"dropout": -0.1}, ValueError, "dropout is -0.1; use a probability"),
        ({"dropout": 1.5}, ValueError, "dropout is 1.5"),
        ({"dropout": float("nan")}, ValueError, "dropout is nan"),
        ({"dropout": True}, TypeError, "dropout is True"),
        ({"dropout": None}, TypeError, "dropout is None"),
        ({"dropout": 0.1, "seed": -1}, ValueError, "seed is -1"),
        ({"dropout": 0.1, "seed": 2**64}, ValueError, "use 0 to 2"),
        ({"dropout": 0.1, "seed": 1.0}, TypeError, "seed is 1.0"),
        ({"dropout": 0.1, "seed": [1]}, TypeError, "seed is a list"),
        ({"dropout": 0.1, "seed": np.zeros(1)}, TypeError, "seed is float64"),
        ({"dropout": 0.1, "seed": np.zeros(1, np.int32)}, ValueError, "one 64-bit integer"),
        ({"dropout": 0.1, "seed": np.zeros(4, np.int32)[::2]}, ValueError, "in a row"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        attend("simulator", *random_qkv(2, 2), **options)
