"""float32 on the tensor cores, as sums of bfloat16 terms."""

import numpy as np
import pytest

from numba_fa import KernelConfig, reference

from ..support import (
    assert_same_bits,
    attend,
    check_attention,
    check_gradients,
    check_kvcache,
    check_varlen,
    random_floats,
    random_qkv,
    random_step,
    random_varlen,
    rotary_tables,
    small_config,
)

pytestmark = pytest.mark.parametrize("kernel", ["mma", "wgmma"], indirect=True)
SINGLE = {"dtype": np.float32}


def config_for(backend, kernel):
    return small_config(kernel) if backend == "simulator" else KernelConfig(kernel)


def test_dense(backend, kernel):
    sizes, dims = ((20, 40), (12, 72)) if backend == "simulator" else ((300, 1100), (32, 64, 128))
    for dim in dims:
        arrays = random_qkv(*sizes, dim=dim, **SINGLE)
        check_attention(backend, *arrays, causal=True, config=config_for(backend, kernel))


def test_packed_with_a_bias(backend, kernel):
    arrays = random_varlen([5, 0, 19], [7, 2, 33], spare=2, **SINGLE)
    options = {"bias": random_floats(19, 33), "max_seqlen_q": 19, "max_seqlen_k": 33}
    check_varlen(backend, *arrays, config=config_for(backend, kernel), **options)


def test_a_paged_step_with_rotary_embedding_and_splits(backend, kernel):
    step = random_step([3, 1], [20, 37], 40, page_size=4, heads=2, kv_heads=1, **SINGLE)
    how = {"config": config_for(backend, kernel), "num_splits": 2}
    check_kvcache(backend, **step, **rotary_tables(40, 4), causal=True, **how)


@pytest.mark.parametrize("options", [{}, {"causal": True, "dropout": 0.2, "seed": 1}], ids=str)
def test_gradients(backend, kernel, options):
    sizes, dim = ((20, 18), 8) if backend == "simulator" else ((300, 700), 64)
    arrays = random_qkv(*sizes, heads=2, kv_heads=1, dim=dim, **SINGLE)
    check_gradients(backend, *arrays, config=config_for(backend, kernel), **options)


def test_one_key_returns_its_value_over_the_whole_range(backend, kernel):
    q, k, v = random_qkv(1, 1, dim=8, **SINGLE)
    largest = np.finfo(np.float32).max
    v[:] = 1 + 2**-16, 1 + 2**-23, largest, -largest, 1e-30, np.pi, 0, 1 / 3
    config = config_for(backend, kernel)
    assert_same_bits(attend(backend, q, k, v, config=config), v)
    coarse = attend(backend, q, k, v / 2, config=config, precision="tf32")
    np.testing.assert_allclose(coarse, v / 2, rtol=2**-15)
    assert (coarse != v / 2).any()
    assert_same_bits(attend(backend, q, k, v, config=config), v)


def test_long_sums_do_not_drift(backend, kernel):
    """Six sums toward zero for every 16 keys would lose several times as much."""
    keys = 1024 if backend == "simulator" else 65536
    q, k, v = random_qkv(2, keys, dim=8, **SINGLE)
    arrays, config = (q / 4, k, 1.5 + v / 8), KernelConfig(kernel, block_k=64)
    errors = attend(backend, *arrays, config=config) - reference.attention(*arrays)
    assert abs(errors.mean()) < 2**-21 * (keys / 1024) ** 0.5
