"""Online softmax equals plain softmax, however the keys are split into blocks."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from numba_fa import KernelConfig, learn
from numba_fa.kernels.common.fragments import column_of, round_to_operand, row_of
from numba_fa.kernels.common.softmax import OnlineSoftmax
from numba_fa.language.arithmetic import MINUS_INFINITY, ONE, ZERO
from numba_fa.language.memory import registers
from numba_fa.language.threads import thread_index
from numba_fa.spec.ampere import AmpereSpecialisation

from ..support import attend, attend_with_kvcache, bfloat16, int32, random_qkv, run_kernel


class NoArguments(NamedTuple):
    pass


class Speculating(AmpereSpecialisation):
    speculative_softmax = True


def new_state():
    return [registers((1, 2), x) for x in (MINUS_INFINITY, ZERO, ONE, ZERO)]


def online_softmax(optimized, scores, cuts, scale):
    """With the identity for V, the output is the matrix of weights."""
    keys = scores.shape[1]
    weights, lse = np.zeros((16, keys + 8)), np.zeros(16)

    def warp(config, _):
        state = new_state()
        softmax = OnlineSoftmax(config, np.float32(scale * np.log2(np.e)), *state)
        out = registers((1, keys, 2, 2), ZERO)  # a tile per key, to keep the indexing plain
        for start, stop in pairwise([0, *cuts, keys]):
            block = registers((1, (stop - start + 7) // 8, 2, 2), MINUS_INFINITY)
            mine = [
                (index, start + column_of(index[1], index[3]))
                for index in np.ndindex(block.shape)
                if start + column_of(index[1], index[3]) < stop
            ]
            for index, key in mine:
                block[index] = scores[row_of(0, index[2]), key]
            if softmax.update_max(block):
                softmax.rescale(out)
            softmax.exponentiate(block)
            for index, key in mine:
                out[0, key, index[2], 0] = block[index]
        softmax.rounding[:] = 0  # these weights were not rounded
        softmax.normalise(out)
        for r in range(2):
            weights[row_of(0, r), :keys] += out[0, :, r, 0]
            lse[row_of(0, r)] = softmax.log_sum_exp(0, r)

    config = AmpereSpecialisation("float16", "mma", 16, 16, 1, 16, 16, optimized_softmax=optimized)
    run_kernel("simulator", warp, config, NoArguments(), [])
    return weights[:, :keys], lse


@pytest.mark.parametrize("jump", [-50, 0, 9, 14.9, 15.1, 16.5, 29.9, 30.1, 200, 1e9, np.nan])
@pytest.mark.parametrize("everywhere", [False, True])
@pytest.mark.parametrize(("dtype", "headroom"), [("float16", 15), ("bfloat16", 30)])
def test_the_short_cut_gives_the_same_bits_or_changes_nothing(jump, everywhere, dtype, headroom):
    """`jump` is how far the second block rises above the first, in powers of two."""
    outcomes = []

    def warp(config, _):
        rng = np.random.default_rng(thread_index())
        first, second = -rng.random((2, 1, 4, 2, 2), np.float32) / 100
        if everywhere:
            second += np.float32(jump)
        elif thread_index() == 13:
            second[0, 2, 1, 0] = jump
        states = new_state(), new_state()
        short, long = (OnlineSoftmax(config, ONE, *state) for state in states)
        for softmax in short, long:
            softmax.update_max(first)
            softmax.exponentiate(first.copy())

        limits = registers((2,), config.flat_sum)
        weights, expected = registers((2, 2, 4), np.uint32(0))
        outcomes.append(short.try_weights(second, weights, limits))
        if outcomes[-1]:
            assert not long.update_max(second)
            long.exponentiate(second)
            round_to_operand(config, expected, second)
            np.testing.assert_array_equal(weights, expected)
        np.testing.assert_array_equal(states[0][:3], states[1][:3])

    config = Speculating(dtype, "mma", 16, 32, 1, 16, 16)
    run_kernel("simulator", warp, config, NoArguments(), [])
    assert outcomes == [not jump > headroom] * 32


@settings(max_examples=60)
@given(
    data=st.data(),
    optimized=st.booleans(),
    keys=st.integers(2, 40),
    spread=st.sampled_from([0.01, 1, 10, 300, 1e9]),
    centre=st.sampled_from([0, 170, -170, 1e12]),
    hidden=st.sampled_from([0, 0.5, 0.95]),
    scale=st.sampled_from([0.125, 1.0]),
)
def test_equals_plain_softmax_for_any_split(data, optimized, keys, spread, centre, hidden, scale):
    rng = np.random.default_rng(data.draw(st.integers(0, 999)))
    scores = rng.normal(centre, spread, (16, keys)).astype(np.float32)
    scores[rng.random(scores.shape) < hidden] = -np.inf
    cuts = sorted(data.draw(st.sets(st.integers(1, keys - 1))))

    weights, lse = online_softmax(optimized, scores, cuts, scale)

    scaled = scores.astype(float) * scale
    with np.errstate(all="ignore"):
        plain = np.exp(scaled - scaled.max(axis=1, keepdims=True))
        plain = np.nan_to_num(plain / plain.sum(axis=1, keepdims=True))
    np.testing.assert_allclose(weights, plain, atol=1e-5)
    np.testing.assert_allclose(lse, np.logaddexp.reduce(scaled, axis=1), rtol=1e-6, atol=1e-5)


@pytest.mark.parametrize("dtype", [bfloat16, np.float16])
@pytest.mark.parametrize("num_splits", [1, 2])
def test_peaked_rows_are_as_accurate_as_with_the_true_maximum(backend, kernel, dtype, num_splits):
    """With the true maximum for m, the top weight is 1 and has no rounding error."""
    q, k, v = random_qkv(64, 256, dim=32, dtype=dtype)
    q *= dtype(12)
    scores = q[0, :, 0].astype(float) @ k[0, :, 0].astype(float).T / np.sqrt(32)
    weights, values = np.exp(scores - scores.max(axis=1, keepdims=True)), v[0, :, 0].astype(float)
    total = weights.sum(axis=1, keepdims=True)
    exact = weights @ values / total
    rounded = (weights.astype(dtype).astype(float) @ values / total).astype(dtype)

    how = {"cache_seqlens": int32([256]), "num_splits": num_splits, "config": KernelConfig(kernel)}
    out = attend_with_kvcache(backend, q=q, k_cache=k, v_cache=v, **how)

    errors = [abs(x.astype(float) - exact).mean() for x in (out[0, :, 0], rounded)]
    assert errors[0] < 1.12 * errors[1]


def test_the_rows_that_pad_a_tile_cost_no_search_for_the_maximum():
    q, k, v = random_qkv(1, 256, dtype=bfloat16)
    search = "peak = max_in_lane(scores, 0, r)"
    with pytest.raises(RuntimeError, match="never ran"), learn.edited("softmax.py", search, search):
        attend("simulator", 0 * q, k, v, config=KernelConfig("wgmma", block_q=128, block_k=64))
