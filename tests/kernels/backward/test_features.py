"""Gradients with masks, biases and the rest."""

import random

import numpy as np
import pytest

from numba_fa import KernelConfig, block_summary, reference

from ...support import (
    Capturing,
    assert_fault,
    assert_same_bits,
    bfloat16,
    check_gradients,
    differentiate,
    int32,
    random_floats,
    random_mask,
    random_qkv,
    random_varlen,
    rounded_forward,
    small_config,
)
from ..test_combinations import Draw

# Those of the first kind take registers, so that a pass of its own often makes dQ.
MODIFIERS = "bias", "score_mod", "softcap"
OTHERS = "causal", "window", "key_range", "mask", "mask_mod", "alibi_slopes", "sinks", "dropout"


def wavy(table):
    def score_mod(score, batch, head, q_index, k_index):
        return score + table[(batch + head) % 4, (q_index + 2 * k_index) % 16] * np.sin(score)

    return score_mod


def wavy_derivative(table):
    def derivative(score, batch, head, q_index, k_index):
        return 1 + table[(batch + head) % 4, (q_index + 2 * k_index) % 16] * np.cos(score)

    return derivative


def options_for(draw, queries, keys):
    options = draw.options(queries, keys)
    if "score_mod" in options:
        table = random_floats(4, 16, seed=draw.seed()) / 4
        options["score_mod"] = Capturing(wavy, table)
        options["score_mod_derivative"] = Capturing(wavy_derivative, table)
    if "dropout" in draw.features:
        options |= {"dropout": draw.rng.choice([0.1, 0.5]), "seed": draw.rng.getrandbits(64)}
    return options | {f"return_d{name}": True for name in ("bias", "sinks") if name in options}


def dense(backend, how, draw):
    keys = draw.rng.randint(draw.longest_k // 4, draw.longest_k)
    q, k, v = random_qkv(draw.queries, keys, batch=draw.batch, **draw.sizes)
    options = options_for(draw, draw.queries, keys) | draw.key_range([keys] * draw.batch, k, v)
    dlse = random_floats(draw.batch, draw.heads, draw.queries, seed=draw.seed())
    call = draw.in_any_layout({"q": q, "k": k, "v": v})
    check_gradients(backend, **call, dlse=dlse, **how, **options)


def varlen(backend, how, draw):
    q_lengths, k_lengths = draw.lengths(draw.queries), draw.lengths(draw.longest_k)
    b = draw.rng.randrange(draw.batch)
    q_lengths[b], k_lengths[b] = draw.queries, max(k_lengths[b], draw.longest_k // 2)
    q, k, v, *starts = random_varlen(
        q_lengths, k_lengths, spare=draw.rng.choice([0, 3]), **draw.sizes
    )
    options = options_for(draw, draw.queries, draw.longest_k)
    options |= {"cu_seqlens_q": starts[0], "max_seqlen_q": draw.queries}
    options |= {"cu_seqlens_k": starts[1], "max_seqlen_k": draw.longest_k}
    dlse = random_floats(len(q), draw.heads, seed=draw.seed()).T
    check_gradients(backend, q, k, v, dlse=dlse, **how, **options)


def run(entry, backend, how, features, dtype):
    slow_reference = features & {"score_mod", "mask_mod"}
    for i in range(1 if backend == "simulator" else 3 if slow_reference else 20):
        seed = f"{entry.__name__} {how} {sorted(features)} {i}"
        print("seed:", seed)
        sizes = small_config("simple" if backend == "simulator" else "wgmma")
        entry(backend, how, Draw(seed, backend, sizes, features, dtype))


@pytest.mark.parametrize("half", [0, 1])
@pytest.mark.parametrize("entry", [dense, varlen])
def test_any_combination(backend, how, entry, half):
    pool = OTHERS + (
        MODIFIERS if how.get("deterministic") or how["config"].kernel == "simple" else ()
    )
    features = set(random.Random(f"{entry.__name__} {how}").sample(pool, len(pool))[half::2])
    run(entry, backend, how, features, bfloat16 if half else np.float16)


@pytest.mark.usefixtures("adds_dq")
@pytest.mark.parametrize("features", [{"bias", "causal", "sinks"}, {"score_mod", "mask"}], ids=min)
def test_modified_scores_while_adding_up_dq(features):
    how = {"config": KernelConfig("mma", block_q=32, block_k=32, warps=2)}
    run(dense, "simulator", how, features, np.float16)


@pytest.mark.parametrize(("entry", "dtype"), [(dense, np.float64), (varlen, np.float32)])
def test_wide_dtypes_keep_their_precision_with_everything_on(backend, entry, dtype):
    run(entry, backend, {"config": small_config("simple")}, {*OTHERS, *MODIFIERS}, dtype)


@pytest.mark.parametrize("kernel", ["mma", "wgmma"])
def test_a_soft_cap_with_default_tiles(backend, adds_dq, kernel):
    lengths = (9, 20) if backend == "simulator" else (300, 420)
    q, k, v = random_qkv(*lengths, dim=64)
    check_gradients(backend, q, k, v, softcap=2, window=(150, 0), config=KernelConfig(kernel))


def test_hidden_blocks_are_skipped_for_each_head(backend, how):
    """A group's first head sees nothing, and its second only the last queries and keys."""
    q, k, v = random_qkv(140, 70, heads=2, kv_heads=1, dim=8)
    mask = np.zeros((2, 140, 70), bool)
    mask[1, 131:, 65:] = True
    dq, dk, dv = check_gradients(backend, q, k, v, mask=mask, **how)
    assert not any(x.any() for x in (dq[:, :131], dk[:, :65], dv[:, :65]))


def test_a_block_summary():
    q, k, v = random_qkv(20, 70, dim=8)
    mask = random_mask(20, 70) & (np.arange(70) > 40)
    options = {"config": small_config("mma"), "deterministic": True}
    expected = check_gradients("simulator", q, k, v, dout=q, mask=mask, **options)
    options["block_summary"] = block_summary(q, k, mask=mask, backend="simulator")
    given = differentiate("simulator", q, q, k, v, *rounded_forward(q, k, v, mask=mask), **options)
    for a, b in zip(given, expected, strict=True):
        assert_same_bits(a, b)


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("shape", [(2, 2, 9, 17), (2, 9, 17), (2, 1, 1, 17), (2, 1, 1)], ids=str)
def test_a_bias_gradient_has_the_biass_shape(backend, shape, deterministic):
    arrays = random_qkv(9, 17, batch=2, heads=2, dim=8)
    options = {"bias": random_floats(*shape, dtype=np.float16), "return_dbias": True}
    options |= {"config": small_config("mma"), "deterministic": deterministic}
    check_gradients(backend, *arrays, **options)


def test_a_row_whose_whole_bias_is_the_lowest_number(backend, kernel):
    """Its weights are equal, and its lse has no room to say how many there are."""
    q, k, v = random_qkv(4, 20, dim=8)
    bias = np.zeros((4, 1), np.float32)
    bias[1], bias[2] = np.finfo(np.float32).min, -np.inf
    dout = np.zeros_like(q)
    dout[:, 1:3] = 1
    forward = rounded_forward(q, k, v, bias=bias)
    dq, _, dv = differentiate(
        backend, dout, q, k, v, *forward, bias=bias, config=small_config(kernel)
    )
    np.testing.assert_allclose(dv, 1 / 20, rtol=2e-3)
    assert not dq[:, 2].any()


@pytest.mark.parametrize("lowest", [-1e12, -1e20, -1e30, np.finfo(np.float64).min])
def test_in_float64_such_a_row_spoils_no_other(lowest):
    q, k, v = random_qkv(3, 10, dim=8, dtype=np.float64)
    dout = q * np.array([1, 0, 1])[:, None, None]
    bias = np.array([[0], [lowest], [0]])
    with np.errstate(over="ignore"):
        check_gradients("simulator", q, k, v, dout=dout, bias=bias, config=small_config("simple"))


def test_dout_after_the_last_sequence_reaches_no_sink():
    q, k, v, *starts = random_varlen([5, 4], [6, 3], spare=2)
    options = {"cu_seqlens_q": starts[0], "cu_seqlens_k": starts[1], "sinks": random_floats(1)}
    options |= {"return_dsinks": True, "config": small_config("mma")}
    check_gradients("simulator", q, k, v, dout=q, **options)  # whose spare rows are NaN


def test_sinks_with_no_keys():
    arrays, sinks = random_qkv(3, 0, heads=2, dim=8), np.array([1, -np.inf], np.float32)
    options = {"sinks": sinks, "return_dsinks": True, "dlse": np.ones((1, 2, 3), np.float32)}
    forward = rounded_forward(*arrays, sinks=sinks)
    *_, dsinks = differentiate("simulator", arrays[0], *arrays, *forward, **options)
    np.testing.assert_allclose(dsinks, [3, 0], rtol=1e-6)


@pytest.mark.parametrize(
    ("side", "starts", "right"),
    [
        ("q", [0, 6, 12, 99], 2),
        ("q", [0, 6, 3, 20], 1),
        ("k", [0, 6, 3, 20], 1),
        ("k", [0, 6, -(2**31), 2**31 - 1], 1),
        ("k", [2, 6, 12, 20], 0),
    ],
    ids=str,
)
def test_bad_cu_seqlens_make_nan_gradients_and_an_error(
    backend, how, unchecked, side, starts, right
):
    """The first `right` sequences are as they should be. The simulator raises at a stray access."""
    q, k, v, good, _ = random_varlen([6, 6, 8], [6, 6, 8])
    packing = {"cu_seqlens_q": good, "cu_seqlens_k": good, "causal": True}
    out, lse = reference.attention_varlen(q, k, v, **packing, return_lse=True)
    arrays = q, q, k, v, out.astype(q.dtype), lse.astype(np.float32)
    exact = reference.attention_backward(q, q, k, v, **packing)
    gradients = differentiate(
        backend, *arrays, **packing | {f"cu_seqlens_{side}": int32(starts)}, **how
    )
    assert_fault("attention_backward", f"cu_seqlens_{side}")
    for gradient, expected in zip(gradients, exact, strict=True):
        np.testing.assert_allclose(gradient[: good[right]], expected[: good[right]], atol=0.01)
        assert np.isnan(gradient[good[right] : good[right + 1]]).all()


def test_a_bad_key_range_makes_nan_gradients_and_an_error(backend, how, unchecked):
    q, k, v = random_qkv(5, 9, batch=2, dim=8)
    arrays = q, q, k, v, *rounded_forward(q, k, v)
    gradients = differentiate(backend, *arrays, key_range=int32([[0, 9], [0, 10]]), **how)
    assert_fault("attention_backward", "key_range", 1)
    exact = reference.attention_backward(q, q, k, v)
    for gradient, expected in zip(gradients, exact, strict=True):
        np.testing.assert_allclose(gradient[0], expected[0], atol=0.01)
        assert np.isnan(gradient[1]).all()
