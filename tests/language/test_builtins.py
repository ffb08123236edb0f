"""The language means the same in the simulator and on a GPU."""

import ml_dtypes
import numpy as np
import pytest

from numba_fa.language import arithmetic, threads
from numba_fa.language.memory import load_vector, ptr, reinterpret, store_vector
from numba_fa.language.threads import block_index, thread_index

from ..probes import Arrays, Probe, probe
from ..support import assert_same_bits, bfloat16


def cooperation_kernel(config: Probe, arrays: Arrays):
    thread = thread_index()
    row = 4 * (block_index() * config.threads + thread)
    value = arrays.source[thread]
    arrays.target[row] = threads.from_lane(value, (3 * thread + 1) % 32)
    arrays.target[row + 1] = threads.from_lane_xor(value, 5)
    threads.sync_warp()
    arrays.target[row + 2] = threads.any_lane(thread == 40)
    arrays.target[row + 3] = threads.block_count()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_shuffles_votes_and_indices(backend, dtype):
    values, thread = np.random.default_rng(0).random(64).astype(dtype), np.arange(64)
    result = probe(backend, cooperation_kernel, Probe(dtype, threads=64), values, (3, 64, 4), 3)
    columns = values[thread // 32 * 32 + (3 * thread + 1) % 32], values[thread ^ 5], thread >= 32
    np.testing.assert_array_equal(result, [np.column_stack([*columns, np.full(64, 3)])] * 3)


def float_kernel(config: Probe, arrays: Arrays):
    lane = thread_index()
    x = arrays.source[lane]
    arrays.target[lane] = arithmetic.exp2(x)
    arrays.target[32 + lane] = arithmetic.log2(x)
    arrays.target[64 + lane] = arithmetic.reciprocal(x)
    arrays.target[96 + lane] = arithmetic.fma(x, x, x)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_float_functions_keep_infinities_and_nans(backend, dtype):
    values = np.linspace(-30, 30, 32).astype(dtype)
    values[:5] = -np.inf, np.inf, np.nan, 0, 1
    result = probe(backend, float_kernel, Probe(dtype), values, (4, 32))
    x = values.astype(float)
    with np.errstate(all="ignore"):
        expected = np.exp2(x), np.log2(x), 1 / x, x * x + x
    np.testing.assert_allclose(result, expected, rtol=4 * np.finfo(dtype).eps)


def integer_kernel(config: Probe, arrays: Arrays):
    lane = thread_index()
    quotient, remainder = arithmetic.divide(int(arrays.source[lane]), lane + 1)
    arrays.target[lane], arrays.target[32 + lane] = quotient, remainder
    arrays.target[64 + lane] = arithmetic.int32(int(arrays.source[lane]) * 3)


def test_integers(backend):
    values = np.random.default_rng(0).integers(0, 2**31, 32)
    result = probe(backend, integer_kernel, Probe(np.int64), values, (3, 32))
    expected = *divmod(values, np.arange(1, 33)), (3 * values).astype(np.int32)
    np.testing.assert_array_equal(result, expected)


def conversion_kernel(config: Probe, arrays: Arrays):
    lane, halves = thread_index(), reinterpret(arrays.target, np.uint16)
    halves[lane] = half = arithmetic.to_float16(arrays.source[lane])
    halves[32 + lane] = brain = arithmetic.to_bfloat16(arrays.source[lane])
    arrays.target[32 + lane] = arithmetic.from_float16(half)
    arrays.target[64 + lane] = arithmetic.from_bfloat16(brain)


def test_conversions_round_to_nearest_even(backend):
    values = np.random.default_rng(0).standard_normal(32).astype(np.float32)
    ties = [
        1 + n * float(ml_dtypes.finfo(t).eps) for t in (np.float16, bfloat16) for n in (0.5, 1.5)
    ]
    values[:11] = np.nan, np.inf, -0.0, 1e-6, 1e-40, 65520, -3.4e38, *ties
    result = probe(backend, conversion_kernel, Probe(np.float32), values, (3, 32))
    for i, dtype in enumerate((np.float16, bfloat16)):
        with np.errstate(over="ignore"):
            expected = values[1:].astype(dtype)
        assert_same_bits(result[0].view(dtype).reshape(2, 32)[i, 1:], expected)
        assert_same_bits(result[1 + i, 1:], expected.astype(np.float32))
        assert np.isnan(result[1 + i, 0])


def vector_kernel(config: Probe, arrays: Arrays):
    first = 4 * thread_index()
    a, b, c, d = load_vector(ptr(arrays.source, first), 4)
    store_vector(ptr(arrays.target, first), (d, c))
    store_vector(ptr(arrays.target, first + 2), (b, a))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_vectors(backend, dtype):
    values = np.arange(128, dtype=dtype)
    result = probe(backend, vector_kernel, Probe(dtype), values, (32, 4))
    np.testing.assert_array_equal(result, values.reshape(32, 4)[:, ::-1])


def misaligned_kernel(config: Probe, arrays: Arrays):
    load_vector(ptr(arrays.source, 1), 2)


def test_a_misaligned_vector_is_refused():
    with pytest.raises(ValueError, match="misaligned"):
        probe("simulator", misaligned_kernel, Probe(np.float32), np.zeros(4, np.float32), (1,))
