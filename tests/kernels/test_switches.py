"""Every valid config of "mma" gives the reference's result."""

from itertools import product

import numpy as np
import pytest
from hypothesis import given, reject, seed, settings
from hypothesis import strategies as st

from numba_fa import LADDER, KernelConfig
from numba_fa.spec.features import Features
from numba_fa.spec.kernel_config import FLAGS, LOAD_TILES

from ..gpus import GPUS
from ..support import assert_accurate, attend, bfloat16, random_qkv
from ..support.planning import specialise
from .cases import cases

FIELDS = st.fixed_dictionaries(
    {
        "block_q": st.sampled_from([64, 128, 32]),
        "block_k": st.sampled_from([32, 64, 128, 48]),
        "warps": st.sampled_from([4, 8, 2]),
        **dict.fromkeys(FLAGS, st.booleans()),
        **dict.fromkeys(LOAD_TILES, st.sampled_from([1, 2, 3, 4, 8, "all"])),
    }
)


@cases(
    ("dims", "causal"),
    product([(64, 64), (128, 128), (24, 40), (96, 8)], [False, True, "top_left"]),
    not_simulated=[((64, 64), "top_left"), ((128, 128), "top_left"), ((96, 8), True)],
)
def test_any_valid_config(backend, dims, causal):
    dim, dim_v = dims

    @seed(f"{backend} {dim} {causal}")
    @settings(max_examples=3 if backend == "simulator" else 8)
    @given(FIELDS, st.randoms(use_true_random=True), st.sampled_from([np.float16, bfloat16]))
    def check(fields, rng, dtype):
        try:
            config = KernelConfig(**fields)
            specialise(config, GPUS["sm_86"], "float16", dim, dim_v, Features())  # the least room
        except ValueError:
            reject()
        blocks = 1 if backend == "simulator" else 4
        queries = rng.randint(1, blocks * config.block_q + 20)
        keys = rng.randint(1, 2 * blocks * config.block_k + 20)
        q, k, v = random_qkv(queries, keys, dim=dim, dim_v=dim_v, dtype=dtype)
        options = {"causal": causal, "scale": rng.choice([None, 1.0])}
        result = attend(backend, q, k, v, return_lse=True, config=config, **options)
        assert_accurate(result, q, k, v, **options)

    check()


@pytest.mark.parametrize("step", list(LADDER))
def test_every_step_of_the_ladder(backend, step):
    queries, keys, dim = (20, 140, 32) if backend == "simulator" else (500, 777, 128)
    if (backend, step) == ("simulator", "simple"):  # the slowest, and its blocks are the shortest
        keys = 40
    q, k, v = random_qkv(queries, keys, dim=dim, dtype=bfloat16)
    assert_accurate(attend(backend, q, k, v, return_lse=True, config=LADDER[step]), q, k, v)


@pytest.mark.parametrize("optimized", [False, True])
def test_descending_keys_when_the_first_block_is_hidden_from_some_rows(backend, optimized):
    q, k, v = random_qkv(70, 50)
    config = KernelConfig(block_q=64, block_k=16, descending_keys=True, optimized_softmax=optimized)
    result = attend(backend, q, k, v, causal=True, return_lse=True, config=config)
    assert_accurate(result, q, k, v, causal=True)
