"""A user's function gives Python's results, in the simulator and on a GPU.

Each function here packs many cases, chosen by the key, because each costs a compile.
"""

import math
import sys
import traceback
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

from ..support import bfloat16
from .user_probe import in_python, run

SETTINGS = SimpleNamespace(window=5, cap=2.5, mode="cap", bias=None, edges=(1, 2.5))
SLOPES = (1, 0.5, 0.25, 0.125, 2)


def operators(score, batch, head, q, k):
    d = 5 * q - k
    total = 0
    for i in range(q):
        total += score * i
    for i, weight in enumerate(SLOPES):
        total += i * weight
    return (
        score * 0.1 + 1 - d,
        d / 3 + score / 30 + q / (k + 1) + int(41 * k / 41) + ((math.inf if q else 0) / 3 > 1),
        d // 3 + d % 3 + d // 4 + d % 4 + d // -5 + d % (head + 2),
        score // 0.3 + score % 0.3,
        2**-head + 2**q + 2.0**score,
        head**q + head**-q + d**2 + head**-2,
        abs(score) ** 1.5 + score**3 + score**-1,
        (d & 6 | k ^ 3) + (k << 35 >> 33) + (d >> 1) + (d >> k + 40) + ~d,
        score if d > 0 else 0,
        total,
        2 * (score > 0.5) + ((d < 0.5) + (0 < q <= 2)) - (not q),
        (q and score) or -1,
        -score + (+d) + abs(d) + -(q > 1),
        (q in (1, 3)) + 2 * (q not in {0, 1}) + 4 * (score in (0, 0.5)),
        SLOPES[q] + SLOPES[-q] + SLOPES[1] + ((1, 2), (3, 0.5))[q % 2][1],
        (k + 2**31 - 1) * 2**20 % 1000 + (k <= q + (2**31 - 1)),
    )[k % 16]


def functions(score, batch, head, q, k):
    return (
        min(score, 0) + max(score, 0, q) + max((q, 1.5)) + min(q, k),
        math.sqrt(k) + math.log(k + 1) + math.log(k + 1, 3) + math.log2(k) if k else 0,
        math.exp(score) + math.tanh(score) + math.erf(score) + math.atan2(score, k),
        float(q) + int(3 * score) + round(3 * score) + bool(q) + divmod(k, 3)[1],
        math.floor(3 * score) + 10 * math.ceil(3 * score) + np.floor(score),
        np.exp(score) + np.abs(score) + np.maximum(score, 0) + np.minimum(q, 1),
        np.where(q > 1, score, 0) + np.clip(score, -0.5, 0.5) + np.sign(score),
        np.float32(q) / np.int32(k + 1) + math.pow(q, 2) + math.radians(k),
        -math.inf if q else float("-inf"),
        math.isnan(score) + math.isfinite(score) + np.logical_and(q, k),
        max(score, np.finfo(np.float32).min) / math.sqrt(64),
        sum((score, q)) + 2 * any((q, k > 20)) + 4 * all((q, k > 20)),
    )[k % 12]


def soft_cap(x, cap=SETTINGS.cap, *, shift=0):
    return cap * math.tanh(x / cap) + shift


def split(k):
    return k // 8, k % 8


def apply(function, *arguments):
    return function(*arguments)


def structure(score, batch, head, q, k, settings=SETTINGS, *, gain=2):
    def near(distance):
        return abs(q - k) <= distance + SETTINGS.window

    if settings.bias is not None:
        score += settings.bias[q, k]
    if settings.mode == "cap":
        score = soft_cap(score) + soft_cap(score, shift=q, cap=4) + apply(soft_cap, k, 30)
    elif settings.mode == "other":
        return [score]
    row, column = split(k)
    low, high = settings.edges
    while column > high:
        column -= low
    if not near(row):
        return -1
    return gain * score + column


def with_floats(gain, score, batch, head, q, k, *, tiny, huge, zero):
    capped = CAPPED if isinstance(gain, float) else None
    return (
        score / gain + capped(score) + gain**head + int(gain * 10),
        int(41 * k / (gain * 41 / gain)) + (6 * (k + 1)) / (k + 1),
        tiny / (2 * tiny) + zero / tiny + huge / (huge / 2) + huge * score / -huge,
        score / (huge * huge) + ((math.inf if q else 0) / gain > 1),
        score / gain if zero else score,
        gain**0.5 + (k + 1) ** -0.5,
    )[k % 6]


CAPPED = partial(soft_cap, cap=4.0, shift=np.float64(0.5))


def every_dtype():
    rng = np.random.default_rng(0)
    signed = rng.integers(-128, 128, 4)
    i8, i16, i32, i64 = (signed.astype(f"i{n}") << 8 * n - 8 for n in (1, 2, 4, 8))
    u8, u16, u32 = (x.view(f"u{x.itemsize}") for x in (i8, i16, i32))
    u64 = u32.astype(np.uint64) << 8
    f16, bf16, f32, f64 = (rng.standard_normal(4).astype(t) for t in ("e", bfloat16, "f", "d"))
    flags = np.array([True, False, False, True])

    def score_mod(score, batch, head, q, k):
        whole = i8[q], i16[q], i32[q], i64[q], u8[q], u16[q], u32[q], u64[q], flags[q]
        return whole[k] * 1.0 if k < 9 else (f16[q], bf16[q], f32[q], f64[q])[k % 4]

    return score_mod


def every_dividend():
    near_zero = [-113, -112, -57, -56, -55, -8, -7, -6, -1, 0, 1, 6, 7, 55, 56, 57]
    i32, i64 = (
        np.array([*near_zero, *range(x.min, x.min + 8), *range(x.max - 7, x.max + 1)], x.dtype)
        for x in map(np.iinfo, (np.int32, np.int64))
    )

    def score_mod(score, batch, head, q, k):
        x, y = i32[k], i64[k]
        quotients = x // 7 ^ x // 56, x // (2**24 - 1), y // 7 ^ y // 56, y // (2**40 + 1)
        remainders = x % 7 ^ x % 56, x % (2**24 - 1), y % 7 ^ y % 56, y % (2**40 + 1)
        return quotients[q] % 101 + 101 * (remainders[q] % 103)  # small enough for a float32

    return score_mod


def every_index():
    rng = np.random.default_rng(0)
    big = rng.standard_normal((2, 5, 64, 4), np.float32).swapaxes(2, 3)[..., ::2]
    model = SimpleNamespace(table=rng.standard_normal((4, 32), np.float32))
    order, gain = rng.permutation(32), np.array(1.5, np.float32)
    pair = np.broadcast_to(np.float32(7), (32,)), np.arange(4, dtype=np.int32)

    def last(row):
        return row[len(row) - 1] * gain[()]

    def score_mod(score, batch, head, q, k, order=order):
        def corner(sign):
            if sign < 0:
                return model.table[0, 1] * gain[()]
            return order[2] + q

        return (
            big[batch, head, q, k] + corner(score),
            big[batch][head, q][k],
            model.table[head, q - k],
            model.table[-1, -32] + model.table[q][order[k]],
            big.shape[1] + big.shape[-1] + big.shape[q] + len(order) + big.ndim,
            last(model.table[q]) + last(order),
            pair[0][k] + pair[1][q],
        )[k % 7]

    return score_mod


def documents():
    document = np.arange(64, dtype=np.int32).reshape(2, 32) // 3
    allowed = np.arange(32) % 5 == 0

    def both(first, second):
        return lambda *indices: first(*indices) or second(*indices)

    return both(
        lambda b, h, q, k: (document[b, q] == document[b, k]) & (q >= k),
        lambda b, h, q, k: allowed[k] and not allowed[q],
    )


BY_NAME = {"gain": 1.5, "reach": 3, 7: np.arange(32, dtype=np.float32)}


def reads_a_dict(score, batch, head, q, k):
    return score * BY_NAME["gain"] + BY_NAME[7][k] * (k - q < BY_NAME["reach"])


CASES = {
    "dict": (reads_a_dict, "score_mod", np.float32),
    "operators": (operators, "score_mod", np.float32),
    "functions": (functions, "score_mod", np.float32),
    "functions in float64": (functions, "score_mod", np.float64),
    "structure": (structure, "score_mod", np.float32),
    "floats": (
        partial(with_floats, 1.5, tiny=2.0**-140, huge=1e38, zero=0.0),
        "score_mod",
        np.float32,
    ),
    "dtypes": (every_dtype(), "score_mod", np.float32),
    "dtypes in float64": (every_dtype(), "score_mod", np.float64),
    "dividends": (every_dividend(), "score_mod", np.float32),
    "indices": (every_index(), "score_mod", np.float32),
    "mask": (documents(), "mask_mod", np.float32),
}


@pytest.mark.parametrize("case", CASES)
def test_results_are_pythons(backend, case):
    function, name, real = CASES[case]
    tolerance = 50 * np.finfo(real).eps
    result, expected = run(backend, function, name, real), in_python(function, name)
    np.testing.assert_allclose(result, expected, rtol=tolerance, atol=tolerance)


def test_an_index_out_of_range_fails(backend, unchecked):
    table = np.arange(8, dtype=np.float32)

    def score_mod(score, batch, head, q, k):
        if q < 2:
            return table[(k - 16) * 2**40] if q else table[k - 16]
        return SLOPES[k - 16] if q == 2 else 6 // (k - 16)

    expected = np.full((4, 32), np.nan)
    expected[0, 8:24], expected[1, 16], expected[2, 11:21] = [*table, *table], 0, SLOPES * 2
    expected[3] = [6 // x if x else np.nan for x in range(-16, 16)]
    np.testing.assert_array_equal(run(backend, score_mod), expected)


def test_sums_of_int32_values_do_not_wrap_around(backend):
    no_limit, far = np.full(4, 2**31 - 1, np.int32), 2**30 - 1

    def mask_mod(batch, head, q, k):
        return k <= q + no_limit[head] and -no_limit[q] - k < 1 and k < q + far + far + far

    assert run(backend, mask_mod, "mask_mod").all()


def test_the_simulator_blames_the_line_of_a_bad_index():
    table = np.zeros(8)

    def score_mod(score, batch, head, q, k):
        return table[k]

    with pytest.raises(IndexError, match=r"out of range for shape \(8,\)") as caught:
        run("simulator", score_mod)
    assert "return table[k]" in [frame.line for frame in traceback.extract_tb(caught.tb)]


def test_the_simulator_runs_the_users_own_code(monkeypatch):
    def score_mod(score, batch, head, q, k):
        breakpoint()
        return score

    seen = set()
    monkeypatch.setattr(sys, "breakpointhook", lambda: seen.add(id(sys._getframe(1).f_code)))
    run("simulator", score_mod)
    assert seen == {id(score_mod.__code__)}


TABLE = np.zeros((4, 32), np.float32)


def writes(score, batch, head, q, k):
    TABLE[q, k] = score


@pytest.mark.parametrize(
    ("function", "name", "message"),
    [
        (lambda s, b, h, q, k: None, "score_mod", "score_mod must return a number, but .* None"),
        (lambda s, b, h, q, k: q > k, "score_mod", "must return a number"),
        (lambda b, h, q, k: q - k, "mask_mod", "mask_mod must return a bool"),
        (lambda s, b, h, q, k: TABLE[q, k / 2], "score_mod", "must be an integer"),
        (lambda s, b, h, q, k: TABLE[q, :], "score_mod", "must be an integer"),
        (lambda b, h, q, k: TABLE[q] == 0, "mask_mod", "one element"),
        (lambda b, h, q, k: k < TABLE[q], "mask_mod", "one element"),
        (lambda b, h, q, k: k - TABLE[q] > 0, "mask_mod", "one element"),
        (lambda s, b, h, q, k: -TABLE[q], "score_mod", "one element"),
        (writes, "score_mod", "read-only"),
    ],
)
def test_the_simulator_refuses_what_a_gpu_does(function, name, message):
    with pytest.raises(TypeError, match=message):
        run("simulator", function, name)
